import pytest
import torch

from benchmarks import swapped_heads
from dndfnet.errors import UserError
from dndfnet.inference.saved_run import SavedRun
from tests.helpers import succeed


@pytest.mark.parametrize("rank", [1, 3, 8])
def test_equal_spread_in_some_directions_counts_as_that_many_dimensions(rank):
    torch.manual_seed(rank)
    directions = torch.linalg.qr(torch.randn(20, rank, dtype=torch.float64)).Q.T
    features = torch.cat([directions, -directions]) + 5
    assert swapped_heads.dimensions(features) == pytest.approx(rank)


def test_a_runs_features_have_a_row_for_each_label(small, tmp_path):
    succeed("train", *small, f"run_dir={tmp_path}/run")
    features, labels = swapped_heads.features_of(SavedRun.open(tmp_path / "run"), "val")
    assert labels.tolist() == [0, 0, 1, 1, 2]
    assert len(features.unique(dim=0)) == 5


def test_a_stopped_run_is_refused(small, tmp_path):
    succeed("train", *small, f"run_dir={tmp_path}/run", "train.max_steps=1")
    with pytest.raises(UserError, match="has not finished"):
        swapped_heads.measure(tmp_path / "run")
