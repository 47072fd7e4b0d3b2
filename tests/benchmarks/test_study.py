"""The study trains for real, keeps each result, and tabulates only what was measured."""

import numpy as np
import pytest

from benchmarks.pages import END, mark
from benchmarks.study.__main__ import MANUAL, STAGES, runs_folder, study
from benchmarks.study.results import Results, scores, trial_id
from benchmarks.study.stages import Stage, all_runs, read_stages
from benchmarks.study.trial import ON_VALIDATION, TrialSetup
from dndfnet.cli.settings import run_config
from dndfnet.errors import UserError
from dndfnet.evaluation.metrics import Outcomes
from dndfnet.evaluation.tally import Tally, head_names
from tests.helpers import SMALL, report

LEARNS, DIVERGES = ["head=softmax"], ["train.lr=1e30", "train.warmup_epochs=0"]


def test_trials_are_run_once_and_reach_the_page(pictures, tmp_path):
    stage, page, runs = Stage("toy", SMALL, [LEARNS, DIVERGES]), tmp_path / "toy.md", tmp_path / "r"
    page.write_text(f"Before\n{mark('benchmarks.study: toy')}\nstale\n{END}\nAfter\n")
    study([stage], page)
    assert page.read_text().count("not run") == 2

    study([stage], page, TrialSetup(pictures, runs), jobs=2)
    text, scored = page.read_text(), report(runs / trial_id(stage.as_typed(LEARNS)))
    assert f"| `head=softmax` | {scored['top1_error']:.1f} |" in text
    assert "warmup_epochs=0` |  | diverged at step" in text
    assert text.startswith("Before\n")
    assert text.endswith("\nAfter\n")

    study([stage], page, TrialSetup(tmp_path / "no images", tmp_path / "unused"))
    assert page.read_text() == text


def test_a_trial_that_cannot_run_leaves_no_result(pictures, tmp_path):
    stage = Stage("toy", SMALL, [["forest.depth=40"]])
    with pytest.raises(UserError, match=r"forest\.depth"):
        study([stage], tmp_path / "toy.md", TrialSetup(pictures, tmp_path / "runs"))
    assert not (tmp_path / "toy").exists()


@pytest.mark.parametrize(
    ("content", "message"), [('{"format_v', "is damaged"), ('{"format_version": 2}', "newer")]
)
def test_a_result_that_cannot_be_read_is_named(content, message, tmp_path):
    (tmp_path / f"{trial_id(LEARNS)}.json").write_text(content)
    with pytest.raises(UserError, match=message):
        Results(tmp_path).of(LEARNS)


@pytest.mark.parametrize("rest", ["", f"{mark('another')}\n{END}\n"])
def test_a_passage_without_its_end_costs_no_prose_and_no_training(rest, pictures, tmp_path):
    page, text = tmp_path / "toy.md", f"{mark('benchmarks.study: toy')}\nBy hand\n{rest}"
    page.write_text(text)
    with pytest.raises(UserError, match="has no end"):
        study([Stage("toy", SMALL, [LEARNS])], page, TrialSetup(pictures, tmp_path / "runs"))
    assert page.read_text() == text
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("stage", "named"),
    [
        ("{shared: [a=1], trails: [b=1]}", "trails"),
        ("{shared: [a=1]}", "mine.trials"),
        ("{shared: [a=1], trials: [b=1], seed: 3}", "mine.seed:"),
        ("{shared: a=1, trials: [b=1]}", "mine.shared"),
        ("{shared: [a=1], trials: [[b=1]]}", "mine.trials.0"),
        ("{shared: [a=1], trials: [b=[0,0]]}", "line 3"),
        ("{shared: [a=$fourty], trials: [b=1]}", "mine .*fourty"),
    ],
)
def test_a_mistake_in_a_stage_is_named(stage, named, tmp_path):
    file = tmp_path / "stages.yaml"
    file.write_text(f"classes: {{forty: [n1]}}\nstages:\n  mine: {stage}\n")
    with pytest.raises(UserError, match=named):
        read_stages(file)


def test_a_repeat_on_another_page_or_in_another_precision_has_its_own_runs(tmp_path):
    mine, again = tmp_path / "mine/results.md", tmp_path / "again/results.md"
    first = runs_folder(mine, "float32")
    assert first == runs_folder(tmp_path / "again/../mine/results.md", "float32")
    assert first not in (runs_folder(again, "float32"), runs_folder(mine, "bfloat16"))


def test_a_run_that_two_stages_list_is_trained_once():
    first = Stage("first", ["a=1", "b=$x"], [["c=1"], ["c=2"]], variables={"x": "2"})
    second = Stage("second", ["c=2", "b=2", "a=0"], [["a=1"]])
    assert all_runs([first, second]) == [["a=1", "b=2", "c=1"], ["c=2", "b=2", "a=1"]]


def test_seeds_are_compared_image_by_image_and_seed_by_seed(tmp_path):
    stage, page = Stage("toy", [], [["control"], ["ours"]], seeds=2), tmp_path / "toy.md"
    wrong_of_ten = {"control": [[0, 1, 2, 3], [0, 1, 2, 4, 5, 6]], "ours": [[0], [0, 1, 9]]}
    for trial in stage.trials:
        for overrides, wrong in zip(stage.runs(trial), wrong_of_ten[trial[0]], strict=True):
            Results(tmp_path / "toy").keep(overrides, result_that_misses(wrong))
    study([stage], page)
    text = page.read_text()
    assert "| 50.00 ± 14.14 | 40.00, 60.00 |" in text
    # Images: gaps of 0, −50, −100, 4 × −50, 0, 0, +50 give −30 ± 2.262 × 13.33.
    # Seeds: −30 ± 4.303 × 14.14.
    assert "| `ours` | -30.00 | -60% | -60.16 to +0.16 | -90.85 to +30.85 |" in text
    assert "| 20.00 ± 14.14 | -80.00 ± 14.14 |" in text  # the mean, and that less the last head


def test_single_runs_are_compared_once_both_are_in(tmp_path):
    stage, page = Stage("toy", ["a=1"], [[], ["a=2"]], compare=True), tmp_path / "toy.md"
    Results(tmp_path / "toy").keep(["a=1"], result_that_misses([0, 1, 2]))
    study([stage], page)
    assert "| Nothing more | 30.0 | 30.0 " in page.read_text()
    assert "Interval over" not in page.read_text()

    Results(tmp_path / "toy").keep(["a=2"], result_that_misses([0]))
    study([stage], page)
    # Gaps of 2 × −100 and 8 × 0 give −20 ± 2.262 × 13.33.
    assert "| `a=2` | -20.00 | -67% | -50.16 to +10.16 |\n" in page.read_text()
    assert "over seeds" not in page.read_text()


def result_that_misses(wrong):
    def outcomes(missed):
        ones = np.ones(10)
        return Outcomes(5 * np.isin(np.arange(10), missed), ones, ones / 2, ones / 2)

    heads = dict.fromkeys(head_names(3), outcomes(range(10)))
    tally = Tally(heads, outcomes(wrong), {}, "mean", None, None, [])
    return scores(tally, {}) | {"diverged": False, "minutes": 1, "hardware": "none"}


def test_only_final_comparisons_see_the_validation_images():
    for stage in read_stages(STAGES).values():
        for overrides in all_runs([stage]):
            is_final = stage.seeds or stage.name in ("ladder", "top_rung")
            tunes = config_of(overrides).data.holdout_per_class and ON_VALIDATION not in overrides
            assert tunes or is_final, overrides


def test_each_trials_command_still_means_the_settings_that_it_was_run_with():
    kept, checked = Results(MANUAL.with_suffix("")), 0
    for overrides in all_runs([*read_stages(STAGES).values()]):
        if then := (kept.of(overrides) or {}).get("settings"):
            now = config_of([*overrides, f"precision={then['precision']}"]).result_settings()
            assert {key: now[key] for key in then} == then, overrides
            checked += 1
    assert checked


def config_of(overrides):
    return run_config([*(each for each in overrides if each != ON_VALIDATION), "data.root=x"])


def test_the_manuals_tables_are_those_of_the_kept_results(tmp_path):
    page, stages = tmp_path / MANUAL.name, list(read_stages(STAGES).values())
    page.write_text(MANUAL.read_text())
    kept, copy = Results(MANUAL.with_suffix("")), Results(page.with_suffix(""))
    for overrides in all_runs(stages):
        if result := kept.of(overrides):
            copy.keep(overrides, result)
    study(stages, page)
    assert page.read_text() == MANUAL.read_text()
