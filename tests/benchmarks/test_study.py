"""The study trains for real, keeps each result, and tabulates only what was measured."""

import pytest

from benchmarks.pages import END, mark
from benchmarks.study.__main__ import MANUAL, STAGES, study
from benchmarks.study.results import Results, trial_id
from benchmarks.study.stages import Stage, all_runs, read_stages
from benchmarks.study.trial import Workshop
from dndfnet.cli.overrides import run_config
from dndfnet.errors import UserError
from tests.helpers import SMALL, report

LEARNS, DIVERGES = ["head=softmax"], ["train.lr=1e30", "train.warmup_epochs=0"]


def test_trials_are_run_once_and_reach_the_page(pictures, tmp_path):
    stage, page, runs = Stage("toy", SMALL, [LEARNS, DIVERGES]), tmp_path / "toy.md", tmp_path / "r"
    page.write_text(f"Before\n{mark('benchmarks.study: toy')}\nstale\n{END}\nAfter\n")
    study([stage], page)
    assert page.read_text().count("not run") == 2

    study([stage], page, Workshop(pictures, runs), jobs=2)
    text, scored = page.read_text(), report(runs / trial_id(stage.as_typed(LEARNS)))
    assert f"| `head=softmax` | {scored['top1_error']:.1f} |" in text
    assert "warmup_epochs=0` |  | diverged at step" in text
    assert text.startswith("Before\n")
    assert text.endswith("\nAfter\n")

    study([stage], page, Workshop(tmp_path / "no images", tmp_path / "unused"))
    assert page.read_text() == text


def test_a_trial_that_cannot_run_leaves_no_result(pictures, tmp_path):
    stage = Stage("toy", SMALL, [["forest.depth=40"]])
    with pytest.raises(UserError, match=r"forest\.depth"):
        study([stage], tmp_path / "toy.md", Workshop(pictures, tmp_path / "runs"))
    assert not (tmp_path / "toy").exists()


def test_the_studys_trials_are_valid_and_none_is_tuned_on_the_validation_images():
    for overrides in all_runs([*read_stages(STAGES).values()]):
        assert run_config([*overrides, "data.root=x"]).data.holdout_per_class


def test_the_manuals_tables_are_those_of_the_kept_results(tmp_path):
    page, stages = tmp_path / MANUAL.name, list(read_stages(STAGES).values())
    page.write_text(MANUAL.read_text())
    kept, copy = Results(MANUAL.with_suffix("")), Results(page.with_suffix(""))
    for overrides in all_runs(stages):
        if result := kept.of(overrides):
            copy.keep(overrides, result)
    study(stages, page)
    assert page.read_text() == MANUAL.read_text()
