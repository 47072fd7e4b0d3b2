"""What one user could not read is stored for nobody."""

import contextlib
import errno
import json
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from dndfnet.data.contents import contents
from dndfnet.data.loading import Unreadable
from dndfnet.data.packs.reading import Pack
from dndfnet.data.splits import open_dataset
from dndfnet.errors import Denied
from dndfnet.evaluation.results import Result
from dndfnet.launch.settings import run_config
from tests.helpers import assert_same_run, metrics, refusal, succeed


@contextlib.contextmanager
def as_colleague(pattern, number=errno.EACCES):
    """Root may read everything, and chmod would change the dates by which a cache is found."""
    read_bytes = Path.read_bytes

    def read(path):
        if path.match(pattern):
            raise OSError(number, os.strerror(number), str(path))
        return read_bytes(path)

    with mock.patch.object(Path, "read_bytes", read):
        yield


@pytest.fixture
def frozen(small, tmp_path):
    return [*small, "backbone.frozen=true", "data.workers=0", f"data.cache_dir={tmp_path}/cache"]


@pytest.mark.parametrize("number", [errno.EACCES, errno.EPERM])
def test_a_shared_cache_gives_the_run_of_a_private_one(frozen, tmp_path, number):
    succeed("train", *frozen, f"data.cache_dir={tmp_path}/own", f"run_dir={tmp_path}/private")
    for split in ("train", "val"):
        with as_colleague(f"{split}/red/*.png", number):
            said = refusal("train", *frozen, f"run_dir={tmp_path}/{split}")
        assert "no permission to read" in said and f"{split}/red/2_0.png" in said
    succeed("train", *frozen, f"run_dir={tmp_path}/shared")
    assert_same_run(tmp_path / "shared", tmp_path / "private")
    assert metrics(tmp_path / "shared")[-1]["held_out_loss"] == pytest.approx(
        metrics(tmp_path / "private")[-1]["held_out_loss"]
    )


def test_features_that_an_earlier_release_stored_without_permission_are_made_again(
    frozen, tmp_path
):
    common = [*frozen, "evaluate=false"]
    succeed("train", *common, f"run_dir={tmp_path}/first")
    for file in tmp_path.glob("cache/features-*.npy"):
        holes, reasons = np.zeros_like(np.load(file)), json.dumps({0: "Permission denied"})
        np.save(file, holes)
        file.with_suffix(".json").write_text(reasons)
        np.savez(file.with_suffix(".part-0.npz"), rows=holes, unreadable=reasons)
    succeed("train", *common, f"run_dir={tmp_path}/second")
    assert_same_run(tmp_path / "second", tmp_path / "first")


def test_no_result_is_stored_and_files_to_predict_are_only_named(small, pictures, tmp_path):
    succeed("train", *small, "data.workers=0", "evaluate=false", f"run_dir={tmp_path}")
    succeed("eval", f"run={tmp_path}")
    results = {path: path.read_bytes() for path in tmp_path.glob("eval/results/*")}
    with as_colleague("val/red/*.png"):
        said = refusal("eval", f"run={tmp_path}", "rescore=true", "data.workers=0")
        predicted = refusal("predict", tmp_path, pictures / "val")
    assert "no permission to read" in said
    assert results and results == {p: p.read_bytes() for p in tmp_path.glob("eval/results/*")}
    assert "2_0.png is unreadable: Permission denied" in predicted and "1_1.png" in predicted

    (path,) = results
    of_an_earlier_release = Result.read(path)
    of_an_earlier_release.scores.unreadable.append(Unreadable(4, "2_0.png", "Permission denied"))
    of_an_earlier_release.save(path)
    succeed("eval", f"run={tmp_path}")
    assert Result.read(path).scores.unreadable == []


def test_no_pack_or_digest_has_holes_and_check_lists_every_image(pictures, tmp_path):
    data = [f"data.root={pictures}", "data.workers=0", f"data.cache_dir={tmp_path}/cache"]
    images = open_dataset(run_config(data).data, "train")
    with as_colleague("train/red/*.png"):
        assert "no permission to read" in refusal("data", "pack", *data, f"out={tmp_path}/pack")
        with pytest.raises(Denied):
            contents(images, f"{tmp_path}/cache")
        checked = refusal("data", "check", *data, f"out={tmp_path}")
    assert checked.count(".png: Permission denied") == 7
    assert contents(images, f"{tmp_path}/cache").all()
    succeed("data", "pack", *data, f"out={tmp_path}/pack")
    assert Pack.read(tmp_path / "pack").manifest.parts["train"].unreadable == {}
