"""The study trains for real, keeps each result, and tabulates only what was measured."""

import csv
import json
import re
import shutil

import numpy as np
import pytest

import dndfnet
from benchmarks.pages import END, mark
from benchmarks.study.__main__ import MANUAL, STAGES, runs_folder, tabulate, train
from benchmarks.study.results import Results, scores, trial_id
from benchmarks.study.stages import Stage, all_runs, read_stages
from benchmarks.study.tables import trials_table
from benchmarks.study.trial import ON_VALIDATION, TrialSetup, of_training
from dndfnet.errors import UserError
from dndfnet.evaluation.metrics import Outcomes
from dndfnet.evaluation.tally import Scores, head_names
from dndfnet.launch.settings import run_config
from tests.helpers import REPOSITORY, SMALL, report

LEARNS, DIVERGES = ["head=softmax"], ["train.lr=1e30", "train.warmup_epochs=0"]


def rows(stage, page):
    tabulate([stage], page)
    with (page.with_suffix("") / "trials.csv").open() as file:
        return [*csv.DictReader(file)]


def test_trials_are_run_once_and_reach_the_page(pictures, tmp_path):
    stage, page, runs = Stage("toy", SMALL, [LEARNS, DIVERGES]), tmp_path / "toy.md", tmp_path / "r"
    page.write_text(f"Before\n{mark('benchmarks.study')}\nstale\n{END}\nAfter\n")
    assert [row["Scored on"] for row in rows(stage, page)] == ["not run"] * 2

    train([stage], Results(tmp_path / "toy"), TrialSetup(pictures, runs), jobs=2)
    learnt, diverged = found = rows(stage, page)
    scored = report(runs / trial_id(stage.as_typed(LEARNS)))
    assert float(learnt["Log-loss"]) == round(scored["log_loss"], 2)
    assert diverged["Scored on"].startswith("diverged after step")
    assert re.fullmatch(r"Before\n.*\| head=softmax \|.*\nAfter\n", page.read_text(), re.DOTALL)

    train([stage], Results(tmp_path / "toy"), TrialSetup(tmp_path / "no images", tmp_path / "none"))
    assert rows(stage, page) == found


def test_trials_that_differ_only_in_their_scoring_share_a_run_and_not_a_result(pictures, tmp_path):
    stage = Stage("toy", SMALL, [["head=forest"], ["head=forest", "temperature=3"]], figure=[*"ab"])
    train([stage], Results(tmp_path / "toy"), TrialSetup(pictures, tmp_path / "r"), jobs=2)
    (run,) = (each for each in (tmp_path / "r").iterdir() if each.is_dir())
    kept = [Results(tmp_path / "toy").of(each)["log_loss"] for each in all_runs([stage])]
    assert kept == [dndfnet.evaluate(run, f"temperature={t}")["log_loss"] for t in (1, 3)]
    assert kept[0] != kept[1]
    tabulate([stage], tmp_path / "toy.md")
    assert (tmp_path / "toy" / "toy.png").exists()


def test_the_first_releases_file_for_each_trial_is_read_and_carried_on(tmp_path):
    file = REPOSITORY / "tests/release/trial-format-1.json"
    stored = json.loads(file.read_bytes())
    shutil.copy(file, tmp_path / f"{trial_id(stored['overrides'])}.json")
    Results(tmp_path).keep(LEARNS, {"diverged": True})
    assert Results(tmp_path).of(stored["overrides"]) == stored
    assert Results(tmp_path).of(LEARNS)["diverged"]


def test_a_trial_that_cannot_run_leaves_no_result(pictures, tmp_path):
    stage = Stage("toy", SMALL, [["forest.depth=40"]])
    with pytest.raises(UserError, match=r"forest\.depth"):
        train([stage], Results(tmp_path / "toy"), TrialSetup(pictures, tmp_path / "runs"))
    assert not (tmp_path / "toy").exists()


@pytest.mark.parametrize(
    ("content", "message"), [('{"format_v', "is damaged"), ('{"format_version": 2}', "newer")]
)
def test_a_result_that_cannot_be_read_is_named(content, message, tmp_path):
    (tmp_path / f"{trial_id(LEARNS)}.json").write_text(content)
    with pytest.raises(UserError, match=message):
        Results(tmp_path).of(LEARNS)


@pytest.mark.parametrize("rest", ["", f"{mark('another')}\n{END}\n"])
def test_a_passage_without_its_end_costs_no_prose(rest, tmp_path):
    page, text = tmp_path / "toy.md", f"{mark('benchmarks.study')}\nBy hand\n{rest}"
    page.write_text(text)
    with pytest.raises(UserError, match="has no end"):
        tabulate([Stage("toy", SMALL, [LEARNS])], page)
    assert page.read_text() == text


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
    control, ours = rows(stage, page)
    assert (control["Top-5 error"], control["Its deviation"]) == ("50.0", "14.14")
    # Images: gaps of 0, −50, −100, 4 × −50, 0, 0, +50 give −30 ± 2.262 × 13.33.
    # Seeds: −30 ± 4.303 × 14.14.
    assert gap(ours) == ["-30.0", "(-60.16 to +0.16)", "(-90.85 to +30.85)"]
    assert ours["Top-5 error of each head"] == "100.00 100.00 100.00"


def test_single_runs_are_compared_once_both_are_in(tmp_path):
    stage, page = Stage("toy", ["a=1"], [[], ["a=2"]], compare=True), tmp_path / "toy.md"
    Results(tmp_path / "toy").keep(["a=2"], result_that_misses([0]))
    assert gap(rows(stage, page)[1]) == []
    Results(tmp_path / "toy").keep(["a=1"], result_that_misses([0, 1, 2]))
    # Gaps of 2 × −100 and 8 × 0 give −20 ± 2.262 × 13.33.
    assert gap(rows(stage, page)[1]) == ["-20.0", "(-50.16 to +10.16)"]


def gap(row):
    return [row[key] for key in row if key.startswith(("Less", "Interval"))]


def result_that_misses(wrong):
    def outcomes(missed):
        ones = np.ones(10)
        return Outcomes(5 * np.isin(np.arange(10), missed), ones, ones / 2, ones / 2)

    heads = dict.fromkeys(head_names(3), outcomes(range(10)))
    tally = Scores(heads, outcomes(wrong), {}, "mean", None, None, [])
    return scores(tally, {}) | {"diverged": False, "minutes": 1, "hardware": "none"}


def test_only_final_comparisons_see_the_validation_images():
    listed = {*map(trial_id, all_runs([*read_stages(STAGES).values()]))}
    for stage in read_stages(STAGES).values():
        for overrides in all_runs([stage]):
            assert stage.seeds or config_of(overrides).data.holdout_per_class, overrides
            if ON_VALIDATION in overrides:  # then the hold-out has judged the same run before
                assert trial_id([*set(overrides) - {ON_VALIDATION}]) in listed, overrides


def test_each_trials_command_still_means_the_settings_that_it_was_run_with():
    kept, checked = Results(MANUAL.with_suffix("")), 0
    for overrides in all_runs([*read_stages(STAGES).values()]):
        if then := (kept.of(overrides) or {}).get("settings"):
            now = config_of([*overrides, f"precision={then['precision']}"]).result_settings()
            assert {key: now[key] for key in then} == then, overrides
            checked += 1
    assert checked


def config_of(overrides):
    return run_config([*of_training(overrides), "data.root=x"])


def test_the_manuals_table_is_that_of_the_kept_results():
    kept = Results(MANUAL.with_suffix(""))
    table = trials_table([*read_stages(STAGES).values()], kept)
    assert table.csv().splitlines() == (kept.folder / "trials.csv").read_text().splitlines()
