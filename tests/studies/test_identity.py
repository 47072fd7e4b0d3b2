"""A run is known by all that it was made from: settings, samples, first weights and code."""

import json
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import timm
import torch
from safetensors.torch import save_file

import dndfnet
from dndfnet.config import registry
from dndfnet.errors import UserError
from dndfnet.inference.starting_weights import start_of
from dndfnet.launch.settings import run_config
from dndfnet.runtime.identity import Identity
from dndfnet.runtime.run_dir import RunDir
from dndfnet.runtime.status import Status
from dndfnet.studies import study as studies
from dndfnet.studies.search import Search
from dndfnet.studies.staged import StagedStudy
from dndfnet.training import saving
from tests.helpers import (
    ON_VECTORS,
    cautions,
    refusal,
    report,
    succeed,
    vector_arrays,
    write_vectors,
)
from tests.studies.helpers import STUDY, write_study

pytestmark = pytest.mark.without_figures

PROBE = ["experiment=probe", *ON_VECTORS, "train.epochs=2", "data.root=x.npz"]
FAIR = ["sweep=fair", "sweep.rates=1", "sweep.seeds=2", "sweep.growth=0", *PROBE, "run_dir=s"]
ARRAYS = vector_arrays(separation=1)


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_vectors("x.npz", **ARRAYS)
    with (
        mock.patch.dict(registry.HEADS),
        mock.patch.dict(registry.BACKBONES),
        mock.patch.dict(registry._SETTINGS),
        mock.patch.dict(registry._CODE),
    ):
        yield


def purge():
    write_vectors("x.npz", **ARRAYS | {key: ARRAYS[key][:160] for key in ("x_train", "y_train")})


def repaint():
    write_vectors("x.npz", **ARRAYS | {"x_train": ARRAYS["x_train"] + 0.01})


def assert_no_verdict(found, cause):
    assert "settles nothing" in found["verdict"]
    assert "There is no verdict" in cautions(found) and f"had different {cause}" in cautions(found)
    assert not found["pairs"][0]["undertrained"]


@pytest.mark.parametrize("change", [purge, repaint])
def test_heads_that_had_other_samples_get_no_verdict(change):
    softmax = dndfnet.train(*PROBE, "head=softmax")
    change()
    forest = dndfnet.train(*PROBE)
    assert_no_verdict(dndfnet.evaluate(forest, f"baseline={softmax}"), "training samples")
    again = dndfnet.train(*PROBE, "head=softmax")
    assert "no verdict" not in cautions(dndfnet.evaluate(forest, f"baseline={again}"))


def test_one_head_may_be_compared_across_samples_that_the_settings_choose():
    whole, fewer = dndfnet.train(*PROBE), dndfnet.train(*PROBE, "data.train_per_class=40")
    assert "no verdict" not in cautions(dndfnet.evaluate(whole, f"baseline={fewer}"))
    purge()
    deeper = dndfnet.train(*PROBE, "forest.depth=5")
    assert_no_verdict(dndfnet.evaluate(whole, f"baseline={deeper}"), "training samples")


def after_the_first_run(change):
    record = studies.record_outcome

    def record_and_change(*arguments):
        record(*arguments)
        change()

    return mock.patch.object(studies, "record_outcome", record_and_change)


@pytest.mark.parametrize("change", [purge, repaint])
def test_a_sweep_stops_when_its_samples_change_midway(change):
    with after_the_first_run(change):
        assert "trained on other" in refusal("train", *FAIR, "evaluate=true")
    assert len([*Path("s").glob("*/config.yaml")]) == 1 and not Path("s/eval").exists()


def test_a_study_stops_when_its_samples_change_between_two_stages():
    file = STUDY.replace("tuned_by: pilot", "").replace("      pilot:", "      # pilot:")
    with after_the_first_run(purge):
        said = refusal("train", write_study(Path(), file), "data.root=x.npz", "run_dir=s")
    assert "forest was trained on other vectors" in said and not Path("s/control").exists()


@pytest.mark.parametrize("source", ["backbone.init_from", "local-dir"])
def test_heads_that_started_from_other_weights_get_no_verdict(small, source):
    Path("model").mkdir()
    Path("model/config.json").write_text('{"architecture": "test_resnet", "pretrained_cfg": {}}')
    start = ["backbone.init_from=model/model.safetensors"]
    if source == "local-dir":
        start = ["backbone.name=local-dir:model", "backbone.pretrained=true"]
    command = [*small, *start, "backbone.taps=1", "data.image_size=28", "data.workers=0"]
    command += ["train.epochs=1"]

    def train(seed, head):
        torch.manual_seed(seed)
        save_file(timm.create_model("test_resnet").state_dict(), "model/model.safetensors")
        return dndfnet.train(*command, f"head={head}")

    softmax, forest, again = train(0, "softmax"), train(1, "forest"), train(1, "softmax")
    assert again != softmax
    assert_no_verdict(dndfnet.evaluate(forest, f"baseline={softmax}"), "starting weights")
    assert "no verdict" not in cautions(dndfnet.evaluate(forest, f"baseline={again}"))


def test_the_weights_that_timm_has_fetched_are_part_of_a_start(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))
    config = run_config(["backbone.name=resnet18.a1_in1k", "backbone.pretrained=true"])
    starts = [start_of(config)]
    model = Path("hub/models--timm--resnet18.a1_in1k")
    (model / "refs").mkdir(parents=True)
    for revision in ("one", "two"):
        (model / "refs/main").write_text(revision)
        (model / "snapshots" / revision).mkdir(parents=True)
        (model / "snapshots" / revision / "model.safetensors").write_text(revision)
        starts.append(start_of(config))
    assert starts[0] == "" and len({*starts}) == 3


@pytest.mark.parametrize("copied_at", ["null", "2"])
def test_a_copy_of_a_run_is_no_further_seed(copied_at):
    seeds = ["--multirun", *PROBE, "head=softmax", "seed=0,1", "run_dir=seeds"]
    dndfnet.train(*seeds, f"train.max_steps={copied_at}")
    shutil.copytree("seeds/seed-0", "seeds/seed-0.bak")
    dndfnet.train(*seeds)
    forest = dndfnet.train(*PROBE)
    assert len(dndfnet.evaluate(forest, "baseline=seeds")["baseline"]["runs"]) == 2
    assert [row["seeds"] for row in dndfnet.evaluate("seeds")["settings"]] == [2]
    two = dndfnet.evaluate(["seeds/seed-0", "seeds/seed-1"], "out=two")
    three = dndfnet.evaluate(["seeds/seed-0.bak", "seeds/seed-0", "seeds/seed-1"], "out=three")
    assert (three["verdict"], three["log_loss"]) == (two["verdict"], two["log_loss"])


OVERLAPPING = """
    settings: experiment=probe device=cpu forest.trees=2 forest.depth=3 train.epochs=1
    stages:
      forest: {seeds: [0]}
      seeds: {like: forest, seeds: [1, 2]}
      all: {kind: score, models: [forest, seeds]}
    rows: {Forest: {stage: forest}, 3 models: {stage: all}}
"""


@pytest.mark.parametrize("has_finished", [False, True])
def test_a_run_that_two_stages_want_is_trained_and_counted_once(has_finished):
    command = [write_study(Path(), OVERLAPPING), "data.root=x.npz", "run_dir=s"]
    command += ["stages.forest.forest.depth=2"]
    if has_finished:
        dndfnet.train(*command)
    dndfnet.train(*command, "stages.forest.seeds=[0,1]")
    runs = [RunDir(file.parent).read_config() for file in Path("s").glob("*/*/config.yaml")]
    assert sorted((run.seed, run.forest.depth) for run in runs) == [(0, 2), (1, 2), (2, 2)]
    counts = [(row["name"], row["seeds"], row["models"]) for row in report("s")["rows"]]
    assert counts == [("Forest", 2, 1), ("3 models", 1, 3)]
    assert "Run:" not in succeed("train", "run_dir=s")
    study = StagedStudy.open(Path("s"))
    assert len(study.work("seeds").planned()) == 1 and study.needs("seeds") == ["forest"]


IDEA = """
import dndfnet
import helper

CALLS = []


@dndfnet.register_head("idea")
class Idea(dndfnet.ForestHead):
    def split_logits(self, logits, nodes):
        CALLS.append(1)
        return +scaled(logits)


def scaled(logits):
    return SCALE * OPTIONS["sign"] * helper.GAIN * logits  # a comment


SCALE = 1.0
OPTIONS = {"sign": 1}
UNUSED = 1
"""


def load_idea(old="", new=""):
    """In new files each time, as a new process would find them."""
    folder = Path(f"code{len([*Path().glob('code*')])}").absolute()
    folder.mkdir()
    (folder / "helper.py").write_text("GAIN = 1.0".replace(old, new))
    (folder / "idea.py").write_text(IDEA.replace(old, new))
    sys.modules.pop("helper", None)
    with mock.patch.object(sys, "path", [str(folder), *sys.path]):
        runpy.run_path(str(folder / "idea.py"))


EDITS = [
    ("+scaled", "-scaled"),
    ("SCALE = 1.0", "SCALE = -1.0"),
    ('"sign": 1', '"sign": -1'),
    ("return SCALE", "return -SCALE"),
    ("GAIN = 1.0", "GAIN = -1.0"),
]


def test_any_edit_of_what_a_plug_in_uses_makes_another_run_and_other_scores():
    load_idea()
    run = dndfnet.train(*PROBE, "head=idea")
    error = dndfnet.evaluate(run)["top1_error"]
    for harmless in [("a comment", "another"), ("UNUSED = 1", "UNUSED = 2")]:
        load_idea(*harmless)
        assert dndfnet.train(*PROBE, "head=idea") == run
        assert "Reusing" in succeed("eval", f"run={run}")
    for edit in EDITS:
        load_idea(*edit)
        with pytest.raises(UserError, match="the code of head=idea was edited"):
            dndfnet.train(f"run_dir={run}")
    for edit in EDITS[:2]:
        load_idea(*edit)
        assert dndfnet.evaluate(run)["top1_error"] > error + 30
        load_idea()
        assert dndfnet.evaluate(run)["top1_error"] == error
    load_idea(*EDITS[1])
    assert dndfnet.train(*PROBE, "head=idea") != run


def test_an_ensemble_is_scored_again_after_its_runs_were_under_edited_code():
    load_idea()
    runs = [dndfnet.train(*PROBE, "head=idea", f"seed={seed}") for seed in (0, 1)]
    error = dndfnet.evaluate(runs)["top1_error"]
    load_idea(*EDITS[0])
    for run in runs:
        dndfnet.evaluate(run)
    assert dndfnet.evaluate(runs)["top1_error"] > error + 30


def test_the_features_of_a_backbone_are_stored_anew_after_it_is_edited(small):
    def train(gain):
        @dndfnet.register_backbone("gained")
        class Gained(torch.nn.Conv2d):
            def __init__(self):
                super().__init__(3, 16, 3)

            def forward(self, images):
                return gain * super().forward(images)

        frozen = "backbone.name=gained", "backbone.taps=1", "backbone.frozen=true"
        one_view = "data.train_crop=resize", "data.eval_crop=resize", "data.flip=false"
        dndfnet.train(*small, *frozen, *one_view, "data.cache_dir=cache", "data.workers=0")
        return len([*Path("cache").rglob("features-*.npy")])

    assert [train(1.0), train(2.0)] == [2, 4]


def test_sides_that_differ_in_precision_each_grow_into_folders_of_their_own():
    sides = "head=forest", "precision=float32,bfloat16", "forest.lr_multiplier=0.001,0.01"
    succeed("train", *FAIR, *sides, "sweep.growth=1")
    search = Search.open(Path("s"))
    assert search.is_finished() and len(search.outcomes) == 6
    for variant, trials in search.plan.trials.items():
        precisions = {RunDir(Path("s", trial.name)).read_config().precision for trial in trials}
        assert precisions == {search.plan.variants[variant]["precision"]}


def test_another_micro_batch_leaves_a_sweep_finished():
    dndfnet.train(*FAIR)
    recorded = {file: file.stat().st_mtime_ns for file in Path("s").glob("*/trial.json")}
    said = succeed("train", *FAIR, "train.micro_batch_size=7")
    assert "A fair sweep in" not in said and Search.open(Path("s")).is_finished()
    assert recorded == {file: file.stat().st_mtime_ns for file in Path("s").glob("*/trial.json")}


def test_other_seeds_do_not_let_a_grid_grow_again():
    sweep = [*FAIR, "softmax.lr_multiplier=0.0001,0.001", "sweep.growth=1"]
    for seeds in ("seed=0,1", "seed=4,7"):
        dndfnet.train(*sweep, seeds)
        search = Search.open(Path("s"))
        assert [*map(len, search.plan.trials.values())] == [3, 3]
        assert search.grown == 1 and search.is_finished()


@pytest.mark.parametrize("kind", ["sweep", "study", "job"])
def test_the_same_command_writes_the_outcome_that_a_kill_prevented(kind):
    command = FAIR
    if kind != "sweep":
        command = [write_study(Path(), OVERLAPPING), "data.root=x.npz", "run_dir=s"]
    with mock.patch.object(studies, "record_outcome", side_effect=Killed), pytest.raises(Killed):
        dndfnet.train(*command)
    (run,) = (file.parent for file in Path("s").rglob("config.yaml"))
    assert not (run / "trial.json").exists()
    succeed("train", *(["--stage=forest", "run_dir=s"] if kind == "job" else command))
    assert json.loads((run / "trial.json").read_text())["is_whole"]
    assert len(RunDir(run).read_provenance()["starts"]) == 1


def test_one_stage_of_a_study_that_has_not_begun_is_refused_before_anything_is_written():
    command = [write_study(Path(), OVERLAPPING), "data.root=x.npz", "run_dir=s"]
    assert "without --stage first" in refusal("train", *command, "--stage=forest")
    assert not Path("s").exists()


def test_a_run_that_was_killed_in_its_last_save_is_not_finished():
    command = [*PROBE, "run_dir=run"]
    dndfnet.train(*command, "train.max_steps=4")
    with mock.patch.object(saving, "save_checkpoint", side_effect=Killed), pytest.raises(Killed):
        dndfnet.train(*command)
    status = Status.of(Path("run"))
    assert (status.step, status.last_step, status.state) == (8, 8, "stopped")
    dndfnet.train(*command)
    assert Status.of(Path("run")).state == "finished"


def test_an_identity_is_read_from_two_small_files_wherever_they_lie():
    run = RunDir(dndfnet.train(*PROBE, "run_dir=run"))
    Path("copy").mkdir()
    for file in (run.config_file, run.identity_file):
        shutil.copy(file, "copy")
    repaint()
    other = Identity.read(RunDir(dndfnet.train(*PROBE, "run_dir=other")))
    Path("x.npz").unlink()
    copy = Identity.read(RunDir("copy"))
    assert copy.is_same_run(Identity.read(run))
    assert copy.differences(other).inputs == ["training samples"]
