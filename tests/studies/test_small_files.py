"""Reports outlive the weights, the data and the plug-ins, and none gives way to a poorer one."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

import dndfnet
from dndfnet.config import registry
from tests.helpers import ON_VECTORS, refusal, report, succeed, vector_arrays, write_vectors
from tests.studies.helpers import STUDY, small_copy, whole_report, write_study

PROBE = ["experiment=probe", *ON_VECTORS, "train.epochs=2", "data.root=x.npz"]
FAIR = ["sweep=fair", "sweep.growth=0", "sweep.rates=1", "sweep.seeds=2"]


class Subclass(dndfnet.ForestHead):
    def __init__(self, width, classes, forest):
        super().__init__(width, classes, forest)


@contextmanager
def with_the_plugin():
    with (
        mock.patch.dict(registry.HEADS),
        mock.patch.dict(registry._SETTINGS),
        mock.patch.dict(registry._CODE),
        mock.patch.object(registry, "_FORESTS", {"forest"}),
    ):
        dndfnet.register_head("mine")(Subclass)
        yield


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_vectors("x.npz")


@pytest.mark.parametrize("kind", ["run", "grid", "fair", "study"])
def test_the_small_files_give_the_same_report(kind, tmp_path):
    file = STUDY.replace("settings: sweep.rates=2", "settings: 'head=mine,softmax sweep.rates=1")
    file = file.replace("share=0.5", "share=0.5'").replace("pilot}", "pilot, settings: head=mine}")
    commands = {
        "run": [*PROBE, "head=mine"],
        "grid": ["-m", *PROBE, "head=mine,softmax"],
        "fair": [*FAIR, *PROBE, "head=mine,softmax"],
        "study": [write_study(tmp_path, file), "data.root=x.npz"],
    }
    with with_the_plugin():
        folder = dndfnet.train(*commands[kind], f"run_dir={tmp_path / kind}")
        dndfnet.evaluate(folder)
        before, shown = whole_report(folder), succeed("status", folder)
    copy = small_copy(folder, tmp_path / "elsewhere")
    shutil.rmtree(folder)
    Path("x.npz").unlink()
    dndfnet.evaluate(copy)
    assert whole_report(copy) == before
    assert succeed("status", copy) == shown


def test_whatever_needs_the_weights_says_so_and_the_report_stays():
    run = dndfnet.train(*PROBE, "run_dir=run", "evaluate=true")
    before = report(run)
    shutil.rmtree(run / "checkpoints")
    write_vectors("x.npz")  # another file, with the same samples
    assert dndfnet.evaluate(run) == before

    write_vectors("other.npz", x_val=vector_arrays(seed=1)["x_val"])
    for name, *arguments in [
        ("export", "run=run"),
        ("predict", "run", "x.npz"),
        ("train", *PROBE, "init_from=run"),
        ("eval", "run=run", "rescore=true"),
        ("eval", "run=run", "temperature=2"),
        ("eval", "run=run", "data.val_root=other.npz"),
    ]:
        assert "no longer has its weights of step 8" in refusal(name, *arguments)
    assert "no checkpoint to continue" in refusal("train", "run_dir=run", "train.epochs=3")
    shutil.move("other.npz", "x.npz")
    assert "no longer has its weights" in refusal("eval", "run=run")
    Path("x.npz").unlink()
    assert "no longer has its weights" in refusal("eval", "run=run", "rescore=true")
    assert report(run) == before


def test_the_results_of_an_earlier_step_do_not_pass_for_the_last():
    run = dndfnet.train(*PROBE, "run_dir=run", "evaluate=true")
    before = report(run)["log_loss"]
    dndfnet.train("run_dir=run", "train.epochs=3", "evaluate=false")
    shutil.rmtree(run / "checkpoints")
    assert "checkpoint=8" in refusal("eval", "run=run")
    assert dndfnet.evaluate(run, "checkpoint=8")["log_loss"] == before


def test_a_report_that_would_lose_a_row_is_refused_or_keeps_the_fuller_one(tmp_path):
    study = dndfnet.train(write_study(tmp_path, STUDY), "data.root=x.npz", "run_dir=study")
    before = report(study)
    for lost in ("checkpoints", "eval"):
        shutil.rmtree(study / "control" / lost)
    assert "control no longer has" in refusal("eval", "run=study")
    assert "control no longer has" in refusal("train", "run_dir=study")
    shutil.rmtree(study / "control")
    assert "The stage control has no runs" in refusal("eval", "run=study")
    assert report(study) == before
    assert "1 of 2 rows" in dndfnet.evaluate(study, "overwrite=true")["verdict"]
    (kept,) = study.glob("eval/earlier/*/report.json")
    assert json.loads(kept.read_text()) == before
