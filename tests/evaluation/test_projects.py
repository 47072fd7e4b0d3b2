"""Whatever has been done to a project, each number is that of a start with nothing stored."""

import json
import re
import shutil
import tempfile
from contextlib import chdir, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import ClassVar

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import dndfnet
from dndfnet.errors import UserError
from tests.evaluation.bitmaps import ON_BITMAPS, paint, write_bitmaps
from tests.helpers import report, vector_arrays, write_vectors

pytestmark = pytest.mark.without_figures

CHANGES = ["train.epochs=2", "train.epochs=1", "data.interpolation=bicubic", "train.lr=0.01"]


def scores(run, *overrides):
    found = dndfnet.evaluate(run, *overrides)
    return found["images"], found["log_loss"], found["top1_error"]


@contextmanager
def hidden(path):
    elsewhere = path.rename(path.with_name("hidden"))
    try:
        yield
    finally:
        elsewhere.rename(path)


class Project(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(dir="."), "project").absolute()
        self.data = write_bitmaps(self.folder / "0" / "data")
        self.changes, self.painted = [], 100

    def command(self):
        return [*ON_BITMAPS, *self.changes, f"data.root={self.data}", "data.cache_dir=cache"]

    def both_ways(self, work):
        """Gives what it makes in the project, which must score as what it makes elsewhere."""
        outcomes = []
        for folder in (tempfile.mkdtemp(dir=self.folder.parent), self.folder):
            with chdir(folder):
                made = work()
                runs = sorted(file.parent for file in made.rglob("config.yaml"))
                outcomes.append([scores(run) for run in runs])
        assert outcomes[0] == outcomes[1]
        return made

    @initialize()
    def begin(self):
        with chdir(self.folder):
            self.run = dndfnet.train(*self.command())
            scores(self.run)

    @rule()
    def train(self):
        self.run = self.both_ways(lambda: dndfnet.train(*self.command()))

    @rule()
    def extend(self):
        def work():
            return dndfnet.train(f"run_dir={dndfnet.train(*self.command())}", "train.epochs=3")

        self.run = self.both_ways(work)

    @rule()
    def sweep(self):
        self.both_ways(lambda: dndfnet.train("--multirun", *self.command(), "seed=0,1"))

    @rule()
    def evaluate(self):
        bare = Path(tempfile.mkdtemp(dir=self.folder.parent))
        shutil.copytree(self.run, bare / "run", ignore=shutil.ignore_patterns("eval"))
        where = f"data.root={self.data}"
        assert scores(self.run, where) == scores(bare / "run", where, f"data.cache_dir={bare}")

    @rule(gone=st.sampled_from([["checkpoints"], ["data"], ["checkpoints", "data"]]))
    def evaluate_a_copy_without(self, gone):
        where = f"data.root={self.data}"
        known = scores(self.run, where)
        copy = Path(tempfile.mkdtemp(dir=self.folder.parent), "run")
        shutil.copytree(self.run, copy, ignore=shutil.ignore_patterns(*gone))
        with hidden(self.data) if "data" in gone else nullcontext():
            assert scores(copy, where) == known

    @rule()
    def evaluate_without_weights_whatever_has_changed(self):
        where = f"data.root={self.data}"
        found = None
        with hidden(self.run / "checkpoints"):
            try:
                found = scores(self.run, where)
            except UserError as error:
                assert re.search("weights|no checkpoint", str(error))
        assert found in (None, scores(self.run, where, "rescore=true"))

    @rule(split=st.sampled_from(["val", "train"]), number=st.integers(2, 4))
    def overwrite_or_add_an_image(self, split, number):
        self.painted += 1
        paint(self.data / split / "0" / f"{number}.bmp", self.painted)

    @rule()
    def move_the_data(self):
        moved = shutil.copytree(self.data, Path(tempfile.mkdtemp(dir=self.folder), "data"))
        shutil.rmtree(self.data)
        self.data = moved

    @rule(change=st.sampled_from(CHANGES))
    def change_a_setting(self, change):
        self.changes.append(change)


STUDY = """
stages:
  pilot: {kind: tune, settings: sweep.rates=2 sweep.seeds=2 sweep.growth=1 sweep.holdout_share=0.5}
  forest: {tuned_by: pilot}
  control: {like: forest, settings: head=softmax}
  both: {kind: score, models: [forest, control]}
rows: {Forest: {stage: forest}, Control: {stage: control}, Both: {stage: both}}
settings: experiment=probe device=cpu forest.trees=2 forest.depth=3 train.epochs=2
  train.batch_size=20
"""
EDITS = [("", ""), ("head=softmax", "head=softmax train.lr=0.2")]
REFUSALS = "other settings|other samples|other vectors|another schedule|gone past|trained past"
REFUSALS += "|no longer has|no checkpoint"


def figures(found):
    return [(row["top1_error"], row.get("log_loss")) for row in found["rows"]]


class Study(RuleBasedStateMachine):
    """A refusal names a folder. Moving that away, as it advises, must lead on."""

    fresh: ClassVar[dict] = {}

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(dir=".")).absolute()
        self.study, self.edit, self.changes, self.seeds = self.folder / "a", 0, (), (0, 0)

    def train(self, folder, *more):
        (self.folder / "mine.yaml").write_text(STUDY.replace(*EDITS[self.edit], 1))
        training, validation = (vector_arrays(2, 10, 10, 3, 1, seed) for seed in self.seeds)
        arrays = training | {key: validation[key] for key in ("x_val", "y_val")}
        data = write_vectors(self.folder / "x.npz", **arrays)
        study = f"study={self.folder / 'mine.yaml'}"
        dndfnet.train(study, data, f"run_dir={folder}", *self.changes, *more)
        return figures(report(folder))

    @initialize()
    def begin(self):
        self.known = set()
        self.train(self.study, "stages.control.train.max_steps=1")

    @rule(stage=st.sampled_from(["", "stages.forest."]))
    def cut_short(self, stage):
        with suppress(UserError):
            self.train(self.study, f"{stage}train.max_steps=1")

    @rule(stage=st.sampled_from(["pilot", "forest", "both"]))
    def remove_a_stage(self, stage):
        shutil.rmtree(self.study / stage, ignore_errors=True)

    @rule(stage=st.sampled_from(["*", "forest", "control"]), with_the_data=st.booleans())
    def delete_weights(self, stage, with_the_data):
        before = None
        with suppress(UserError):
            before = figures(dndfnet.evaluate(self.study))
        for folder in list(self.study.glob(f"{stage}/**/checkpoints")):
            shutil.rmtree(folder)
        if with_the_data:
            (self.folder / "x.npz").unlink(missing_ok=True)
        if before:
            assert figures(dndfnet.evaluate(self.study)) == before

    @invariant()
    def a_report_knows_less_only_if_the_fuller_one_is_kept(self):
        reports = [json.loads(file.read_text()) for file in self.study.glob("eval/**/report.json")]
        rows = [row for found in reports for row in found["rows"]]
        known = {row["name"] for row in rows if row["top1_error"] is not None}
        assert self.known <= known
        self.known = known

    @rule()
    def move_the_study(self):
        self.study = self.study.rename(self.study.with_name(f"{self.study.name}a"))

    @rule(edit=st.sampled_from([0, 1]))
    def edit_the_file(self, edit):
        self.edit = edit

    @rule(seeds=st.sampled_from([(0, 1), (1, 0)]))
    def change_the_samples(self, seeds):
        self.seeds = seeds

    @rule(change=st.sampled_from(["train.epochs=3", "forest.depth=2"]))
    def change_a_setting(self, change):
        self.changes = (change,)

    @rule()
    def extend_a_run(self):
        with suppress(UserError):
            if (self.study / "forest/config.yaml").exists():
                dndfnet.train(f"run_dir={self.study / 'forest'}", "train.epochs=4")

    def teardown(self):
        for _ in range(4):
            try:
                found = self.train(self.study)
                break
            except UserError as error:
                assert re.search(REFUSALS, str(error))
                shutil.rmtree(re.search(rf"{self.study}/(?!eval)[a-z]+", str(error))[0])
        if (key := (self.edit, self.changes, self.seeds)) not in self.fresh:
            self.fresh[key] = self.train(self.folder / "fresh")
        assert found == self.fresh[key]


def test_histories_that_delete_weights_and_data(tmp_path, monkeypatch):
    """The few drawn histories need not reach these rules."""
    monkeypatch.chdir(tmp_path)
    project = Project()
    project.begin()
    for gone in (["checkpoints"], ["checkpoints", "data"]):
        project.evaluate_a_copy_without(gone)
    project.overwrite_or_add_an_image("val", 2)
    project.evaluate_without_weights_whatever_has_changed()

    study = Study()
    study.begin()
    study.train(study.study)
    study.delete_weights("forest", with_the_data=False)
    study.move_the_study()
    study.delete_weights("*", with_the_data=True)
    study.a_report_knows_less_only_if_the_fuller_one_is_kept()
    study.change_the_samples((0, 1))
    study.teardown()
    study.a_report_knows_less_only_if_the_fuller_one_is_kept()


@pytest.mark.parametrize(("machine", "histories", "steps"), [(Project, 3, 12), (Study, 4, 5)])
def test_every_number_is_that_of_a_fresh_start(tmp_path, monkeypatch, machine, histories, steps):
    monkeypatch.chdir(tmp_path)
    quick = settings(
        max_examples=histories,
        stateful_step_count=steps,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(0)(machine), settings=quick)
