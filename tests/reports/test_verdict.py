"""A pair of real runs claims only what it shows."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score

import dndfnet
from dndfnet.config.evaluation import EvalConfig
from dndfnet.data.finding.class_names import imagenet_classes
from dndfnet.evaluation.published import IMAGENET
from dndfnet.evaluation.rows import Tuning
from dndfnet.evaluation.score_rows import Request, score_rows, with_training_errors
from dndfnet.launch.evaluating import open_run
from dndfnet.reports.cautions import at_chance
from dndfnet.reports.comparison import Pair
from dndfnet.reports.naming import named
from dndfnet.reports.summary import obstacles
from dndfnet.reports.verdict import _power, against_paper, verdict
from dndfnet.runtime.distributed import join_ranks
from tests.helpers import (
    ON_VECTORS,
    SMALL,
    cautions,
    drawn_figures,
    refusal,
    succeed,
    vector_arrays,
    write_class_folders,
    write_vectors,
)


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """Gives the run with these overrides, on ten classes."""
    folder = tmp_path_factory.mktemp("runs")
    data = write_vectors(folder / "clusters.npz", **vector_arrays(10, separation=2))

    def run(*overrides):
        run_dir = f"run_dir={folder / '_'.join(['run', *overrides])}"
        shared = ["experiment=probe", *ON_VECTORS, data, "train.epochs=10"]
        return dndfnet.train(*shared, *overrides, run_dir)

    return run


SLOW_SOFTMAX = ["head=softmax", "softmax.lr_multiplier=0.01", "softmax.label_smoothing=0.1"]


def test_no_win_is_claimed_over_a_control_that_has_not_fitted_its_samples(train):
    found = dndfnet.evaluate(train(), f"baseline={train(*SLOW_SOFTMAX)}")
    comparison, words = found["comparison"], found["verdict"]
    assert comparison["top1"]["is_clear"] and comparison["top1"]["difference"] < -20
    assert "beats" not in words and "top-1 error" in words
    assert "The softmax is undertrained" in comparison["cautions"][0]
    assert "another softmax.lr_multiplier than 0.01" in comparison["cautions"][0]
    assert comparison["cautions"] == found["cautions"] and ". " not in words
    assert "these two models and not of the methods" in cautions(found)

    settings = comparison["settings"]
    assert (settings["forest.lr_multiplier"]["run"], settings["forest.depth"]["run"]) == (40, 4)
    assert settings["softmax.lr_multiplier"]["baseline"] == 0.01
    assert settings["softmax.label_smoothing"]["baseline"] == 0.1
    assert "softmax.lr_multiplier=0.01 and softmax.label_smoothing=0.1" in cautions(found)


def test_the_forest_can_be_the_undertrained_one_and_its_log_need_not_say_so(train):
    slow = train("forest.lr_multiplier=0.01", "train.eval_train_images=0")
    found = dndfnet.evaluate(slow, f"baseline={train('head=softmax')}")
    assert "The forest is undertrained" in cautions(found)
    assert "loses to" not in found["verdict"]
    assert found["runs"][0]["train_top1_error"] > found["baseline"]["top1_error"]


def test_a_loser_that_has_fitted_its_samples_does_lose(train):
    few = train("head=softmax", "data.train_per_class=1", "train.epochs=60")
    whole = train("head=softmax")
    assert (
        "All beats Few" in dndfnet.evaluate(whole, f"baseline={few}", "names=[All,Few]")["verdict"]
    )
    found = dndfnet.evaluate(few, f"baseline={whole}", "names=[Few,All]")
    assert "Few loses to All" in found["verdict"]

    of_heads = dndfnet.evaluate(train(), f"baseline={few}")
    assert "settles nothing" in of_heads["verdict"]
    assert "besides the head, in train.epochs and data.train_per_class" in cautions(of_heads)


@pytest.mark.parametrize("rival", [("head=softmax", "data.train_per_class=1"), ()])
def test_a_baseline_that_stopped_early_settles_neither_a_win_nor_a_tie(train, rival):
    stopped = train(*rival, "train.epochs=60", f"train.max_steps={15 if rival else 150}")
    words = dndfnet.evaluate(train(), f"baseline={stopped}")["verdict"]
    assert "settles nothing" in words and f"{stopped.name} is only at step 15" in words
    assert "beats" not in words and "no clear difference" not in words


def test_the_report_names_the_set_that_was_scored(train, tmp_path):
    corrupted = tmp_path / "corrupted.npz"
    write_vectors(corrupted, **vector_arrays(10, separation=1))
    found = dndfnet.evaluate(train(), f"data.val_root={corrupted}", f"out={tmp_path}/out")
    assert found["runs"][0]["scored"]["data"] == str(corrupted)
    assert f"validation vectors from {corrupted}." in (tmp_path / "out/report.html").read_text()
    for file in ("report.md", "tables/provenance.csv"):
        assert "corrupted.npz" in (tmp_path / "out" / file).read_text()


def test_ensembles_and_the_means_of_their_runs_get_an_answer_each(train):
    forests = [train("forest.trees=1", f"seed={seed}") for seed in (0, 1)]
    softmaxes = [train("head=softmax", f"seed={seed}") for seed in (0, 1)]
    with drawn_figures() as drawn:
        found = dndfnet.evaluate(
            forests, f"baseline=['{softmaxes[0]}','{softmaxes[1]}']", "names=['_Ours $1$',Control]"
        )
    ours, theirs = (
        [run["top1_error"] for run in side["runs"]] for side in (found, found["baseline"])
    )
    gap = np.mean(ours) - np.mean(theirs)
    assert found["comparison"]["across_runs"]["top1_difference"] == pytest.approx(gap)
    of_ensembles, of_means = found["verdict"], cautions(found)
    assert f"({found['top1_error'] - found['baseline']['top1_error']:+.2f} points" in of_ensembles
    assert f"({gap:+.2f} points" in of_means and "not of the methods" not in of_means
    assert found["gaps"][1]["value"] == pytest.approx(gap)

    axes = drawn["error_by_epoch"].axes[0]
    assert axes.lines[0].get_ydata()[-1] == pytest.approx(np.mean(ours))
    band = axes.collections[0].get_paths()[0].vertices
    assert np.ptp(band[band[:, 0] == 10, 1]) == pytest.approx(2 * np.std(ours, ddof=1))
    for name in ("error_by_epoch", "loss_by_epoch", "reliability"):
        labels = [text.get_text() for text in drawn[name].legends[0].get_texts()]
        assert {"_Ours $1$", "Control"} <= set(labels)


def test_several_rivals_share_one_sentence(train):
    settings = EvalConfig.model_validate(EvalConfig.defaults() | {"wandb": {}})
    few = "head=softmax", "data.train_per_class=1", "train.epochs=60"
    paths = train("head=softmax"), train(*few), train(*SLOW_SOFTMAX), train("head=softmax")
    with join_ranks("cpu", 1) as ranks:
        requests = [Request([open_run(path, None, settings, ranks)], settings) for path in paths]
        rows = [with_training_errors(row, ranks) for row in score_rows(requests, ranks, True)]
    ours, *others = named(rows, "ABCD")
    found = verdict([ours, *others], [Pair(ours, other) for other in others])
    assert re.fullmatch(
        r"A, at .* on 300 vectors, beats B \S+, and cannot be judged against C \S+, and is not "
        r"clearly apart from D \S+",
        found.sentence,
    )
    gaps = [ours.spread(1)[0] - other.spread(1)[0] for other in others]
    assert [gap.value for gap in found.gaps] == pytest.approx(gaps)


def test_many_sides_are_all_named_and_share_their_cautions(train):
    settings = EvalConfig.model_validate(EvalConfig.defaults() | {"wandb": {}})
    with join_ranks("cpu", 1) as ranks:
        run = open_run(train("forest.depth=3"), None, settings, ranks)
        (row,) = score_rows([Request([run], settings)], ranks, True)
    rate = "forest.lr_multiplier"
    row = replace(row, tuning=Tuning(2, [], {rate: 40}, {rate: "highest"}, False))
    ours, *others = rows = named([row] * 9, "ABCDEFGHI")
    found = verdict(rows, [Pair(ours, other) for other in others])
    assert re.findall(r"\b[B-I]\b", found.sentence) == list("BCDEFGHI")
    (edge,) = [caution for caution in found.cautions if "at the edge of its grid" in caution]
    (depth,) = [caution for caution in found.cautions if "8 leaves for 10 classes" in caution]
    assert "each of the 9 sides" in edge and depth.startswith("A, B, C, D, E, F, G, H and I are")


def test_table_2_is_absent_on_other_data_and_one_line_on_a_part_of_imagenet(train, tmp_path):
    found = dndfnet.evaluate(train())
    assert (found["comparable"], found["published"], found["cautions"]) == (False, [], [])
    for file in ("report.md", "tables.json"):
        assert not re.search(
            "NDF|GoogLeNet|ImageNet|ublished", (train() / "eval" / file).read_text()
        )

    data = write_class_folders(tmp_path / "data", ["n01440764", "n01443537"], train=2)
    run = dndfnet.train(*SMALL, f"data.root={data}", "data.workers=0", f"run_dir={tmp_path}/run")
    assert len(dndfnet.evaluate(run)["published"]) == 7
    page = (run / "eval/report.md").read_text()
    (line,) = [line for line in page.splitlines() if "dNDF.NET" in line]
    assert "not comparable with the published 7.84% (dNDF.NET) and 10.02%" in line
    assert "| forest.depth | 3 | 15 |" in page


def test_one_head_has_one_row_and_no_number(train):
    dndfnet.evaluate(train(), f"baseline={train('head=softmax')}")
    tables = json.loads((train() / "eval/tables.json").read_text())["tables"]
    assert [row["Run"] for row in tables["heads"]] == ["Forest", "Softmax"]
    assert not re.search("head0|averaged", (train() / "eval/report.md").read_text())


def test_names_must_fit_the_runs(train):
    assert "needs 1 different" in refusal("eval", f"run={train()}", "names=[a,b]")


@pytest.mark.parametrize(("classes", "k"), [(10, 1), (20, 1), (21, 5), (1000, 5)])
def test_few_classes_are_judged_by_top_1_error(classes, k):
    assert IMAGENET.deciding_k(classes) == k


@pytest.mark.parametrize(
    ("run", "words"),
    [
        ({}, "This stands beside the published 7.84% (dNDF.NET) and 10.02% (GoogLeNet★)."),
        ({"pretraining": ["weights"]}, "but this was pretrained"),
        ({"departures": {"forest.depth": {}}}, "but the settings depart from 1 of"),
    ],
)
def test_a_comparable_run_is_set_beside_the_paper_with_its_caveats(run, words):
    scored = {"benchmark": "ImageNet", "not_comparable_because": [], "crops": 1, "assumptions": []}
    assert words in against_paper(scored, [{"departures": {}, "pretraining": []} | run])[0]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, None),
        ({"labels": np.arange(49_999) % 1000}, "49,999 images"),
        ({"labels": np.arange(50_000) % 500}, "50 images of each class"),
        ({"classes": list(map(str, range(1000)))}, "WordNet"),
        ({"split": "holdout"}, "held out from the training set"),
        ({"unreadable": ["one"]}, "could not be read"),
    ],
)
def test_only_the_whole_validation_set_is_comparable(change, reason):
    full = {"labels": np.arange(50_000) % 1000, "classes": list(imagenet_classes())}
    result = SimpleNamespace(**full | {"split": "val", "unreadable": [], "among": None} | change)
    result.scores = result
    assert [reason in found for found in obstacles(result)] == ([True] if reason else [])


def test_a_model_at_chance_is_called_so_without_a_rival(train):
    untrained = train("head=softmax", "softmax.lr_multiplier=1e-9")
    assert "hardly better than chance" in cautions(dndfnet.evaluate(untrained))
    assert "chance" not in cautions(dndfnet.evaluate(train()))


@pytest.mark.parametrize("signal", [0.0, 3.0])
def test_rare_positives_get_the_balanced_error_and_the_trivial_answer(signal, tmp_path):
    random, arrays = np.random.default_rng(0), {}
    for split in ("train", "val"):
        labels = (np.arange(2000) < 71).astype(int)
        rows = random.normal(size=(2000, 4)) + signal * labels[:, None]
        arrays |= {f"x_{split}": rows, f"y_{split}": labels}
    common = ["experiment=probe", write_vectors(tmp_path / "v.npz", **arrays), "train.epochs=5"]
    sweep = dndfnet.train("-m", *common, "head=softmax,ensemble", f"run_dir={tmp_path}/s")
    run = sweep / "head-softmax"
    guesses = dndfnet.load(run)(torch.from_numpy(arrays["x_val"])).argmax(1)
    balanced = 100 * (1 - balanced_accuracy_score(arrays["y_val"], guesses))
    alone = dndfnet.evaluate(run)
    assert alone["balanced_top1_error"] == pytest.approx(balanced)
    assert f"the balanced top-1 error is {balanced:.2f}%" in alone["verdict"]
    for found in (
        alone,
        dndfnet.evaluate(run, f"baseline={sweep}/head-ensemble"),
        dndfnet.evaluate(sweep),
    ):
        assert "balanced top-1 error" in found["verdict"]
        trivial = "than always naming the commonest class, which has 3.55% error"
        assert (trivial in found["verdict"]) == (not signal)


def test_equal_classes_need_no_balanced_error(train):
    assert "balanced" not in dndfnet.evaluate(train())["verdict"]


def test_the_log_the_status_and_the_report_give_the_last_heads_error(tmp_path):
    data = write_class_folders(tmp_path / "data", "abcdef", train=3, val=(9,))
    own = "head=softmax", "network.predict=last", "train.epochs=1", "data.image_size=32"
    run = tmp_path / "run"
    said = succeed("train", *SMALL, *own, "data.workers=0", f"data.root={data}", f"run_dir={run}")
    found = dndfnet.evaluate(run)
    assert found["top1_error"] != found["predictors"]["mean"]["top1_error"]
    assert f"top-1 error {found['top1_error']:5.2f}%" in said
    assert f"{found['top1_error']:.2f}" in succeed("status", run)


def test_a_verdict_on_the_methods_names_the_difference_that_it_could_have_shown():
    said = _power([SimpleNamespace(detectable=2.04)])
    assert said == "; these seeds would usually have shown a true difference of 2.0 points"


@pytest.mark.parametrize(("log_loss", "error", "said"), [(3.0, 0.6, False), (7.0, 0.99, True)])
def test_chance_is_among_all_of_a_models_classes_and_not_those_that_are_scored(
    log_loss, error, said
):
    result = SimpleNamespace(labels=np.arange(20) % 4, among=None, classes=range(1000))
    row = SimpleNamespace(result=result, log_loss=log_loss, errors=lambda k: np.array([error]))
    row.subject, row.first = "the model", SimpleNamespace(saved=None)
    assert [*at_chance(row)] == ["The model is hardly better than chance. Check the data."] * said
