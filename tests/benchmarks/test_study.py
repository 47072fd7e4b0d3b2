"""The study trains for real, keeps each result, and tabulates only what was measured."""

import pytest

from benchmarks.pages import END, mark
from benchmarks.study.__main__ import MANUAL, STAGES, study
from benchmarks.study.stages import Results, Stage, read_stages, trial_id
from dndfnet.cli.overrides import run_config
from dndfnet.errors import UserError
from tests.helpers import SMALL, report

LEARNS, DIVERGES = ["head=softmax"], ["train.lr=1e30", "train.warmup_epochs=0"]


def test_trials_are_run_once_and_reach_the_page(pictures, tmp_path):
    stage, page, runs = Stage("toy", SMALL, [LEARNS, DIVERGES]), tmp_path / "toy.md", tmp_path / "r"
    page.write_text(f"Before\n{mark('benchmarks.study: toy')}\nstale\n{END}\nAfter\n")
    study([stage], None, page, runs, jobs=1)
    assert page.read_text().count("not run") == 2

    study([stage], pictures, page, runs, jobs=2)
    text, scored = page.read_text(), report(runs / trial_id(stage.overrides(LEARNS)))
    assert f"| `head=softmax` | {scored['top1_error']:.1f} |" in text
    assert "warmup_epochs=0` |  | diverged at step" in text
    assert text.startswith("Before\n")
    assert text.endswith("\nAfter\n")

    study([stage], tmp_path / "no images", page, tmp_path / "unused", jobs=1)
    assert page.read_text() == text


def test_a_trial_that_cannot_run_leaves_no_result(pictures, tmp_path):
    stage = Stage("toy", SMALL, [["forest.depth=40"]])
    with pytest.raises(UserError, match=r"forest\.depth"):
        study([stage], pictures, tmp_path / "toy.md", tmp_path / "runs", jobs=1)
    assert not (tmp_path / "toy").exists()


def test_the_studys_trials_are_valid_and_none_is_tuned_on_the_validation_images():
    for stage in read_stages(STAGES).values():
        for trial in stage.trials:
            assert run_config([*stage.overrides(trial), "data.root=x"]).data.holdout_per_class


def test_the_manuals_tables_are_those_of_the_kept_results(tmp_path):
    page, stages = tmp_path / MANUAL.name, list(read_stages(STAGES).values())
    page.write_text(MANUAL.read_text())
    kept, copy = Results(MANUAL.with_suffix("")), Results(page.with_suffix(""))
    for overrides in (stage.overrides(trial) for stage in stages for trial in stage.trials):
        if result := kept.of(overrides):
            copy.keep(overrides, result)
    study(stages, None, page, tmp_path, jobs=1)
    assert page.read_text() == MANUAL.read_text()
