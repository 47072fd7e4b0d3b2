"""A run's curves are held against the shapes of the paper's figures 3 to 5."""

import json

import numpy as np
import pytest

import dndfnet
from dndfnet.evaluation import published
from dndfnet.reports import paper_shapes
from tests.helpers import ON_VECTORS, metrics, write_vectors


def histogram(crisp):
    return [crisp / 200, *[(1 - crisp / 100) / 18] * 18, crisp / 200]


@pytest.mark.parametrize(
    ("first", "last", "words"),
    [
        (10, 90, "harden ("),
        (10, 30, "harden only in part"),
        (10, 12, "stay soft"),
        (40, 10, "stay soft"),
        (96, 97, "are hard early"),
    ],
)
def test_splits_harden_if_they_move_to_the_ends_and_mostly_get_there(first, last, words):
    log = {"split_histogram": {3: histogram(first), 30: histogram(last)}}
    found = paper_shapes.splits([log], 3, 30)
    assert words in found.clause and f"{first}% of" in found.clause
    assert found.is_as_published == (words == "harden (")


@pytest.mark.parametrize(
    ("classes", "bits", "words"),
    [
        (1000, published.LEAF_ENTROPY.values(), "entropy falls (from 86% to 36%"),
        (10, (1.57, 0.36), "entropy falls (from 47% to 11%"),
        (10, (0.05, 0.0), "is gone early"),
        (1000, (8.6, 8.0), "hardly falls"),
        (10, (1.0, 2.0), "does not fall"),
    ],
)
def test_entropy_is_judged_as_a_share_of_a_uniform_leafs(classes, bits, words):
    log = {"leaf_entropy/head0": dict(zip((100, 1000), bits, strict=True))}
    found = paper_shapes.entropy([log], 100, 1000, classes)
    assert words in found.clause
    assert found.is_as_published == words.startswith("entropy falls")


@pytest.mark.parametrize(
    ("unseen", "training", "is_alike", "words"),
    [
        ((43, 10.5, 7.84), (43, 2.5, 0.2), True, "falls (from 43.0% to 7.8%)"),
        ((43, 10.5, 7.84), (), True, "no training error logged"),
        ((60, 51, 58), (50, 5, 0), False, "turns upward (from 51.0% at epoch 500 to 58.0%)"),
        ((51, 51, 50.9), (50, 5, 0), False, "does not clearly fall"),
        ((60, 52, 50), (1, 0, 0), False, "is near zero early"),
        ((60, 40, 35), (58, 35, 25), False, "does not near zero"),
    ],
)
def test_errors_fall_to_the_end_and_are_memorised_late(unseen, training, is_alike, words):
    epochs = (100, 500, 1000)
    log = {"held_out_top5_error": dict(zip(epochs, unseen, strict=True))}
    log["train_top5_error"] = dict(zip(epochs, training, strict=False))
    found = paper_shapes.errors([log], 100, 1000, 5, 50_000)
    assert words in found.clause and found.is_as_published == is_alike


def test_a_report_has_a_sentence_for_each_forest_from_its_log(tmp_path):
    shared = ["experiment=probe", *ON_VECTORS, write_vectors(tmp_path / "x.npz"), "train.epochs=10"]
    shared += ["train.eval_every=1", "checkpoint.every_steps=20"]
    run = dndfnet.train(*shared, f"run_dir={tmp_path}/run")
    softmax = dndfnet.train(*shared, "head=softmax", f"run_dir={tmp_path}/softmax")
    rows = metrics(run)
    for row in rows:
        if "held_out_loss" in row:
            row["split_histogram"] = histogram(9 * row["epoch"])
            row["leaf_entropy/head0"] = 0.01
            row["held_out_top1_error"] = float(np.interp(row["epoch"], (1, 10), (60, 10)))
            row["train_top1_error"] = row["held_out_top1_error"] - 10
    (run / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))

    (found,) = dndfnet.evaluate(softmax, f"baseline={run}")["paper_figures"]
    assert (found["splits"], found["entropy"], found["errors"]) == (True, False, True)
    alike, unlike = found["sentence"].split("; unlike them, ")
    assert alike.startswith("Between epochs 1 and 10 of the forest, the splits harden (9% of")
    assert unlike.startswith("the leaves' entropy is gone early")
    assert found["sentence"] in (softmax / "eval/report.md").read_text()
    assert "the splits harden (9% of" in (softmax / "eval/report.html").read_text()

    (halfway,) = dndfnet.evaluate(run, "checkpoint=20")["paper_figures"]
    assert halfway["splits"] is None and "has not ended" in halfway["sentence"]
    assert dndfnet.evaluate(softmax)["paper_figures"] == []
