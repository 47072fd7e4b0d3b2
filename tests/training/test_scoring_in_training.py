"""Scoring between the steps keeps every rank at work, and seldom makes the host wait."""

import pytest

from dndfnet.evaluation import predictions
from dndfnet.training import trainer
from tests.gpu.stand_in import Card, misfit
from tests.helpers import ON_VECTORS, metrics, succeed, write_vectors
from tests.processes import Job


@pytest.fixture
def one_step(tmp_path):
    """It scores 120 validation and 50 training samples, each of which one block could hold."""
    settings = ["experiment=probe", *ON_VECTORS, write_vectors(tmp_path / "x.npz")]
    settings += ["train.max_steps=1", "train.micro_batch_size=50", "train.eval_train_images=50"]
    return settings


def sizes_of_blocks(arguments):
    sizes, votes = [], predictions.block_votes

    def watched(network, config, views, *others):
        sizes.append(len(views))
        return votes(network, config, views, *others)

    predictions.block_votes = watched
    succeed("train", *arguments)
    return sizes


def test_every_rank_scores_its_share_and_the_scores_are_one_ranks(one_step, tmp_path):
    succeed("train", *one_step, f"run_dir={tmp_path}/one")
    job = Job(3, sizes_of_blocks, [*one_step, f"run_dir={tmp_path}/three"])
    assert job.results() == [[40, 17], [40, 17], [40, 16]]
    (one,), (three,) = metrics(tmp_path / "one"), metrics(tmp_path / "three")
    for key in ("held_out_loss", "held_out_top1_error", "train_top1_error", "split_histogram"):
        assert three[key] == pytest.approx(one[key], abs=1e-4), key


def waits_of_scorings(commands):
    card, scores, waits = Card((6, 0)).plug_in(), trainer.held_out_scores, []

    def watched(*arguments):
        before = card.waits
        row = scores(*arguments)
        waits.append(card.waits - before)
        return row

    trainer.held_out_scores = watched
    for arguments in commands:
        succeed("train", *arguments, "device=cuda")
    return waits


@pytest.mark.skipif(bool(misfit()), reason=misfit() or "")
def test_the_hosts_waits_do_not_grow_with_the_forest(one_step, tmp_path):
    small = [*one_step, "forest.trees=1", "forest.depth=2", f"run_dir={tmp_path}/small"]
    large = [*one_step, "forest.trees=3", "forest.depth=5", f"run_dir={tmp_path}/large"]
    ((of_small, of_large),) = Job(1, waits_of_scorings, [small, large]).results()
    assert of_small == of_large <= 16
