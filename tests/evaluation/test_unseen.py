"""No error is over samples that the model has trained on."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import dndfnet
from dndfnet.data import contents
from dndfnet.evaluation import published
from tests.evaluation.bitmaps import ON_BITMAPS, write_bitmaps
from tests.helpers import (
    ON_VECTORS,
    cautions,
    metrics,
    refusal,
    report,
    succeed,
    vector_arrays,
    write_vectors,
)

pytestmark = pytest.mark.without_figures

PROBE = ["experiment=probe", *ON_VECTORS, "head=softmax", "train.epochs=1", "data.root=x.npz"]
ARRAYS = vector_arrays(separation=1)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_vectors("x.npz", **ARRAYS)


def write_leaking(count):
    """The first validation rows are training rows."""
    leaks = {
        f"{c}_val": np.r_[ARRAYS[f"{c}_train"][:count], ARRAYS[f"{c}_val"][count:]] for c in "xy"
    }
    write_vectors("x.npz", **ARRAYS | leaks)


@pytest.mark.parametrize("has_a_record", [True, False])
def test_a_hold_out_that_an_ancestor_trained_on_is_refused(has_a_record):
    dndfnet.train(*PROBE, "run_dir=first")
    dndfnet.train(*PROBE, "run_dir=second", "init_from=first", "data.train_per_class=2")
    if has_a_record:
        shutil.rmtree("first")
    else:
        Path("first/origin.npz").unlink()
        Path("second/origin.npz").unlink()
    third = "run_dir=third", "init_from=second", "data.holdout_per_class=5"
    assert "trained on all of the 20 held-out" in refusal("train", *PROBE, *third)


def test_a_hold_out_is_scored_where_the_parent_held_it_out_too():
    parent = dndfnet.train(*PROBE, "data.holdout_per_class=2")
    run = dndfnet.train(*PROBE, "data.holdout_per_class=5", f"init_from={parent}", "evaluate=true")
    assert report(run)["images"] == 8
    assert "12 of the 20 held-out vectors were trained on" in cautions(report(run))


def test_after_a_new_split_only_the_unseen_rows_are_scored():
    run = dndfnet.train(*PROBE)
    before, order = dndfnet.evaluate(run), np.random.default_rng(0).permutation(320)
    x, y = (np.r_[ARRAYS[f"{c}_train"], ARRAYS[f"{c}_val"]] for c in "xy")
    val = np.r_[order[order < 200][:50], order[order >= 200]]
    write_vectors("x.npz", x_train=x[:150], y_train=y[:150], x_val=x[val], y_val=y[val])
    after = dndfnet.evaluate(run)
    assert (after["images"], after["log_loss"]) == (120, pytest.approx(before["log_loss"]))
    (run / "origin.npz").unlink()
    assert "may have seen" in refusal("eval", f"run={run}")


def test_validation_rows_that_are_training_rows_are_left_out_for_both_of_a_pair():
    write_leaking(100)
    run, fewer = dndfnet.train(*PROBE), dndfnet.train(*PROBE, "data.train_per_class=5")
    assert dndfnet.evaluate(run)["log_loss"] == metrics(run)[-1]["held_out_loss"]
    assert dndfnet.evaluate(fewer, f"baseline={run}")["images"] == report(run)["images"] == 20
    write_leaking(120)
    assert "trained on all" in refusal("train", *PROBE, "seed=1")


@pytest.mark.parametrize(("copies", "scored"), [(12, 120), (60, 60)])
def test_a_published_test_set_keeps_its_few_duplicates(monkeypatch, copies, scored):
    monkeypatch.setattr(published, "IMAGENET", replace(published.IMAGENET, samples=120, classes=4))
    write_leaking(copies)
    found = dndfnet.evaluate(dndfnet.train(*PROBE))
    assert found["images"] == scored and f"{copies} of the 120 validation" in cautions(found)


def test_a_tuning_run_is_scored_on_its_hold_out():
    run = dndfnet.train(*PROBE, "data.holdout_per_class=5", "data.val_root=x.npz", "evaluate=true")
    assert (report(run)["split"], report(run)["images"]) == ("holdout", 20)


@pytest.mark.parametrize("is_large", [False, True])
def test_images_are_seen_by_their_contents_and_not_by_a_shared_name(monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(contents, "_MOST_IMAGES", 2)
    root, settings = write_bitmaps("data"), [*ON_BITMAPS, "data.root=data"]
    run = dndfnet.train(*settings)
    succeed("data", "pack", *settings, "out=pack")
    assert dndfnet.evaluate(run, "data.root=pack")["images"] == 8
    for place in ("data", "pack"):
        child = f"data.root={place}", f"backbone.init_from={run}", "data.holdout_per_class=2"
        assert "trained on all" in refusal("train", *settings, *child)
    (root / "train/0/2.bmp").replace(root / "val/0/2.bmp")
    assert dndfnet.evaluate(run)["images"] == 7


@pytest.mark.parametrize(
    ("trained_on", "scored_on"),
    [
        ("pack", "data.root=data"),
        ("pack", "data.val_root=data/val"),
        ("data", "data.root=pack"),
        ("data", "data.val_root=pack"),
    ],
)
def test_a_renamed_copy_is_left_out_between_files_and_their_pack(trained_on, scored_on):
    root = write_bitmaps("data")
    shutil.copy(root / "train/0/2.bmp", root / "val/0/renamed.bmp")
    succeed("data", "pack", *ON_BITMAPS, "data.root=data", "out=pack")
    run = dndfnet.train(*ON_BITMAPS, f"data.root={trained_on}")
    assert dndfnet.evaluate(run, scored_on)["images"] == 8


def test_a_run_goes_on_without_scores_once_its_validation_rows_are_all_training_rows():
    run = dndfnet.train(*PROBE, "train.max_steps=1", "run_dir=run")
    write_leaking(120)
    assert "so none is scored" in succeed("train", *PROBE, "run_dir=run")
    assert len(metrics(run)) > 1 and not any("held_out_loss" in row for row in metrics(run)[1:])
    assert "trained on all" in refusal("eval", f"run={run}")
