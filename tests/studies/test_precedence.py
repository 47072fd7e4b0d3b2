"""Presets, a study's file, a pilot's winners and overrides have one order of precedence."""

from pathlib import Path

import pytest

import dndfnet
from dndfnet.runtime.identity import Identity
from dndfnet.runtime.run_dir import RunDir
from dndfnet.studies.grid import Grid
from dndfnet.studies.opening import listed_runs, study_of
from dndfnet.studies.staged import StagedStudy
from tests.helpers import ON_VECTORS, refusal, succeed, write_vectors
from tests.studies.helpers import STUDY, write_study

pytestmark = pytest.mark.without_figures

SMALL = [*ON_VECTORS, "train.epochs=1", "data.root=x.npz"]
FAIR = ["sweep=fair", "sweep.rates=2", "sweep.seeds=2", "sweep.growth=0"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_vectors("x.npz")


def wanted(*command):
    """The settings of each run that the command wants, by its folder's name."""
    runs = listed_runs(study_of(command))
    return {Path(run.run_dir).name: Identity(run.for_vectors(12)).settings for run in runs}


@pytest.mark.parametrize("optimizers", ["adamw,sgd", "sgd,lamb"])
def test_a_sweep_that_goes_on_gives_each_optimiser_its_own_rate(optimizers):
    sweep = [*FAIR, "experiment=probe", *SMALL, f"train.optimizer={optimizers}", "run_dir=s"]
    unbroken = wanted(*sweep)
    assert len({run["train.lr"] for run in unbroken.values()}) == 2
    succeed("train", "--part=0/100", *sweep)
    assert wanted(*sweep) == unbroken


@pytest.mark.parametrize(
    "sweep",
    [
        "experiment=paper seed=0,1,2",
        "experiment=literal seed=0,1 head=forest,softmax",
        "experiment=paper train.optimizer=sgd,adamw forest.depth=2,3",
        f"experiment=paper {' '.join(FAIR)}",
        f"experiment=paper {' '.join(FAIR)} head=forest forest.depth=2,3",
    ],
)
def test_a_sweep_goes_on_under_the_presets_that_it_began_with(sweep, change_presets):
    command = ["--multirun", *SMALL, *sweep.split()]
    succeed("train", "--part=0/100", *command, "run_dir=s")
    before = wanted(*command, "run_dir=s")
    change_presets()
    assert wanted(*command, "run_dir=s") == before != wanted(*command, "run_dir=new")


def test_an_override_beats_the_presets_that_a_grid_began_with(change_presets):
    command = ["--multirun", "experiment=paper", *SMALL, "run_dir=s"]
    succeed("train", *command, "seed=0,1", "--part=0/2")
    began = RunDir("s/seed-0").read_config().train
    change_presets()
    (run, _) = Grid.of([*command[1:], "seed=1,2", "train.weight_decay=0.5"]).configs
    assert (run.train.lr, run.train.weight_decay) == (began.lr, 0.5)


def test_a_study_of_ones_own_keeps_its_base_and_its_presets_and_takes_edits(change_presets):
    text = "base: table2\nstages: {control: {settings: train.optimizer=adamw}}"
    command = [write_study(Path(), text), "run_dir=s", "data.root=x.npz"]
    began = StagedStudy.of(command)
    with pytest.MonkeyPatch.context() as patch:  # these vectors are too few for its pilot
        patch.setattr("dndfnet.planning.preflight.open_samples", lambda *_, **__: None)
        began.begin({})
    before = {name: began.configs(name) for name in began.file.stages}
    change_presets()
    study = StagedStudy.of(command)
    assert {name: study.configs(name) for name in study.file.stages} == before
    assert study.configs("control")[0].train.lr == 1e-3
    write_study(Path(), text.replace("adamw", "lamb"))
    assert StagedStudy.of(command).configs("control")[0].train.optimizer == "lamb"
    assert "later" in StagedStudy.of([*command, "run_dir=new"]).file.stages


def test_overrides_and_a_pilots_winners_have_their_order():
    file = STUDY.replace("sweep.rates=2", "sweep.rates=1")
    command = [write_study(Path(), file), "data.root=x.npz", "run_dir=s", "study.ignore_gate=true"]
    command += ["stages.pilot.forest.max_norm=1,2", "forest.lr_multiplier=20"]
    command += ["stages.pilot.softmax.lr_multiplier=1,2,3,4"]
    dndfnet.train(*command, "stages.forest.forest.max_norm=8")
    forest = RunDir("s/forest").read_config().forest
    assert forest.max_norm == 8
    assert forest.lr_multiplier in (11.5, 34.6)  # the pilot searched around the command's 20

    def bound(*more):
        return StagedStudy.of([*command, *more]).configs("forest")[0].forest.max_norm

    assert bound("forest.max_norm=5") == 5  # which the pilot did not start from
    assert bound("forest.max_norm=5", "stages.forest.forest.max_norm=6") == 6
    Path("s/forest").rename("forest")
    assert bound() in (1, 2)


@pytest.mark.parametrize(
    "entry",
    [
        "stages: {pilot: {settings: forest.max_norm=0.5,1,2}}",
        "stages: {pilot: {settings: head=forest,softmax forest.depth=3}}",
        "stages: {pilot: {settings: forest.max_norm=1,null}}",
        "stages: {mine: {like: pilot, settings: forest.depth=3,4}}",
        "rows: {Control: {note: one thing, and another}}",
    ],
)
def test_a_value_that_yaml_splits_at_its_commas_is_refused(entry):
    assert "quote a value" in refusal("plan", write_study(Path(), f"base: table2\n{entry}"))


@pytest.mark.parametrize(
    ("sweep", "values"),
    [
        ("range(0.1,0.4,0.1)", [0.1, 0.2, 0.3]),
        ("range(0.9,0.3,-0.3)", [0.9, 0.6]),
        ("sort(range(4,11,4),reverse=true)", [8, 4]),
        ("sort(range(10,3,-4))", [6, 10]),
        ("shuffle(range(start=1,stop=3))", [1, 2]),
    ],
)
def test_a_range_has_the_values_that_one_would_count_by_hand(sweep, values):
    assert [run.train.lr for run in Grid.of([f"train.lr={sweep}"]).configs] == values


@pytest.mark.parametrize("sweep", ["range(1,3,0)", "range(3,3)"])
def test_a_range_without_values_is_refused(sweep):
    assert "has no values" in refusal("train", "--multirun", f"seed={sweep}")
