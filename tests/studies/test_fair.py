"""`sweep=fair`: equal tuning on a hold-out, seeds of the winners, and one verdict."""

import itertools
import json
import os
import shutil
import signal
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import dndfnet
from dndfnet.config import registry
from dndfnet.data.splits import open_dataset
from dndfnet.errors import FailedToLearn
from dndfnet.evaluation.results import Result
from dndfnet.evaluation.statistics import over_seeds
from dndfnet.formats import write_stored
from dndfnet.runtime.outcome import Outcome, record_outcome
from dndfnet.runtime.run_dir import RunDir
from dndfnet.studies import grid as sweeps
from dndfnet.studies.opening import listed_runs, study_of
from dndfnet.studies.search import Plan, Search, Trial
from tests.helpers import (
    ON_VECTORS,
    REPOSITORY,
    SMALL,
    cautions,
    drawn_figures,
    metrics,
    refusal,
    report,
    succeed,
    vector_arrays,
    write_chequers,
    write_vectors,
)
from tests.processes import Job, real_command, succeed_on, wait_for_steps

FAIR = ["--multirun", "sweep=fair", "sweep.growth=0", "experiment=probe", *ON_VECTORS]


@pytest.fixture(scope="module")
def small_sweep(tmp_path_factory):
    """Its overrides, and its report when nothing disturbs it."""
    root = tmp_path_factory.mktemp("fair")
    data = write_vectors(root / "x.npz", **vector_arrays(separation=1))
    overrides = [*FAIR, data, "sweep.rates=3", "train.epochs=4"]
    succeed("train", *overrides, f"run_dir={root / 's'}")
    assert not list(root.rglob("eval"))
    succeed("eval", f"run={root / 's'}")
    return overrides, root / "s"


def test_exporting_the_sweep_names_its_winners(small_sweep):
    _, folder = small_sweep
    winners = refusal("export", f"run={folder}").split("winners: ")[1].strip().split(" or ")
    rates = {c.head: getattr(c, c.head).lr_multiplier for c in map(config_of, winners)}
    chosen = report(folder)["chosen"]
    assert rates == {head: chosen[head]["settings"][f"{head}.lr_multiplier"] for head in chosen}


def config_of(run):
    return RunDir(Path(run)).read_config()


def seeds_of(folder, variant):
    return [run.path for run, _ in Search.open(folder).seeds(variant).values()]


def essentials(folder):
    return {h: (each["settings"], each["log_loss"]) for h, each in report(folder)["chosen"].items()}


def test_winners_are_chosen_on_the_hold_out_and_only_they_see_the_validation_set(small_sweep):
    _, folder = small_sweep
    found = report(folder)
    runs = {path.parent: RunDir(path.parent).read_config() for path in folder.glob("*/config.yaml")}
    assert {config.data.holdout_per_class for config in runs.values()} == {10}
    assert (found["split"], found["images"], len(runs)) == ("val", 120, 2 * (3 + 2))
    for head, chosen in found["chosen"].items():
        trials = {p: c for p, c in runs.items() if (c.head, c.seed) == (head, 0)}
        last = {path: metrics(path)[-1] for path in trials}
        best = min(last, key=lambda p: (last[p]["held_out_top1_error"], last[p]["held_out_loss"]))
        key = f"{head}.lr_multiplier"
        assert chosen["settings"] == {key: trials[best].result_settings()[key]}
        assert (chosen["trials"], chosen["seeds"]) == (len(trials), 3) == (3, 3)
        assert [run["config"]["seed"] for run in chosen["runs"]] == [0, 1, 2]
        errors = [run["top1_error"] for run in chosen["runs"]]
        assert chosen["top1_error"] == pytest.approx(np.mean(errors))
    assert len(list(folder.glob("*/eval/results/*"))) == 6
    assert "over 3 seeds and 120 vectors" in found["verdict"]
    assert "Scoring" not in succeed("eval", f"run={folder}")
    assert "tune only its forest" in refusal("eval", f"run={folder}", "temperature=2")


def test_a_killed_sweep_continues_to_the_same_verdict(small_sweep, tmp_path):
    overrides, expected = small_sweep
    job = Job(1, real_command, "train", *overrides, f"run_dir={tmp_path}")
    wait_for_steps(tmp_path / "head-softmax_softmax.lr_multiplier-0.667_seed-0", 1)
    os.killpg(job.processes[0].pid, signal.SIGKILL)
    job.processes[0].join()
    assert "has not finished" in refusal("eval", f"run={tmp_path}")
    assert "Run:      " + str(tmp_path / "head-forest_forest.lr_multiplier-40.0_seed-0") not in (
        succeed("train", *overrides, f"run_dir={tmp_path}", "evaluate=true")
    )
    assert essentials(tmp_path) == essentials(expected)


def test_whichever_part_ends_last_trains_the_seeds_and_writes_the_verdict(small_sweep, tmp_path):
    overrides, expected = small_sweep
    part = [*overrides, f"run_dir={tmp_path}", "evaluate=true"]
    assert "Other jobs have" in succeed("train", "--part=1/2", *part)
    assert not (tmp_path / "eval").exists()
    assert "After 3 trials of each head" in succeed_on(2, "train", "--part=0/2", *part)
    for head, (settings, log_loss) in essentials(expected).items():
        assert essentials(tmp_path)[head] == (settings, pytest.approx(log_loss, rel=1e-3))


def test_other_settings_in_the_same_folder_are_refused_and_spoil_nothing(small_sweep):
    overrides, folder = small_sweep
    plan = (folder / "sweep.json").read_text()
    assert "other settings" in refusal("train", *overrides, f"run_dir={folder}", "train.lr=0.01")
    assert (folder / "sweep.json").read_text() == plan


@pytest.fixture
def copied(small_sweep, tmp_path):
    overrides, original = small_sweep
    folder = shutil.copytree(original, tmp_path / "s")
    return [*overrides, f"run_dir={folder}"], folder


def as_version_1(folder):
    for path in [folder / "sweep.json", *folder.glob("*/trial.json")]:
        stored = json.loads(path.read_text()) | {"format_version": 1}
        later = {"step", "weights", "lowest_errors", "variants", "growth", "holdout_sizes"}
        later |= {"holdout_fingerprint", "holdout_contents", "max_steps", "epochs", "is_whole"}
        path.write_text(json.dumps({key: stored[key] for key in stored.keys() - later}))
    for path in folder.glob("*/checkpoints/trial.npz"):
        path.unlink()


@pytest.mark.parametrize("version", [1, 2])
def test_the_verdict_is_of_the_checkpoints_that_the_sweep_made(copied, version):
    sweep, folder = copied
    before = report(folder)["verdict"], essentials(folder)
    if version == 1:
        as_version_1(folder)
    for run in seeds_of(folder, "forest"):
        succeed("train", f"run_dir={run}", "train.epochs=6", "checkpoint.every_steps=4")
        assert not (run / "checkpoints/step-00000016.npz").exists()
    assert "Run:" not in succeed("train", *sweep, "evaluate=true")
    assert (report(folder)["verdict"], essentials(folder)) == before


def test_a_run_that_the_sweep_did_not_make_never_stands_for_one_of_its_own(copied):
    sweep, folder = copied
    before, (_, second, third) = (
        essentials(folder),
        seeds_of(folder, "softmax"),
    )
    shutil.rmtree(third)
    shutil.copytree(second, third)
    assert "no longer has the checkpoint" in refusal("eval", f"run={folder}")
    shutil.rmtree(third)
    (second / "trial.json").unlink()
    succeed("train", f"run_dir={second}", "train.epochs=5")
    assert "trained past train.epochs=4" in refusal("train", *sweep)
    assert "gone past" in refusal("train", *sweep, "train.max_steps=2")
    shutil.rmtree(second)
    succeed("train", *sweep, "evaluate=true")
    assert essentials(folder) == before


def test_when_one_grid_moves_the_other_head_gets_as_many_trials(copied):
    sweep, folder = copied
    moved = [*sweep, "forest.lr_multiplier=1,2,13.3", "sweep.seeds=2"]
    succeed("train", *sweep, "forest.lr_multiplier=120", "sweep.seeds=2")
    shutil.rmtree(folder / "head-forest_forest.lr_multiplier-360.0_seed-0")  # it still counts
    listed = succeed("train", "--cfg", *moved)
    succeed("train", "--part=1/2", *moved)
    assert succeed("train", "--cfg", *moved) == listed  # so an array's jobs share them out alike
    succeed("train", "--part=0/2", *moved, "evaluate=true")
    assert "After 6 trials of each head" in report(folder)["verdict"]
    runs = [config_of(path.parent) for path in folder.glob("*_seed-0/trial.json")]
    tried = {(run.head, getattr(run, run.head).lr_multiplier) for run in runs}
    assert Counter(head for head, _ in tried) == {"forest": 6, "softmax": 6}

    # The first release's plan forgot the earlier grids.
    plan = json.loads((folder / "sweep.json").read_text())
    for head in plan["trials"]:
        won = Search.open(folder).winner(head).name
        plan["trials"][head] = [each for each in plan["trials"][head] if each["name"] == won]
    (folder / "sweep.json").write_text(json.dumps(plan))
    lost = next(each for each in report(folder)["trials"]["softmax"] if not each["won"])
    shutil.rmtree(folder / lost["name"])
    found = dndfnet.evaluate(folder)
    assert "After 6 trials of the forest and 5 trials of the softmax" in found["verdict"]
    assert "not tuned equally" in cautions(found)


def test_a_setting_that_is_tuned_later_reuses_the_trials_that_had_its_value(copied):
    sweep, _ = copied
    configs = [*yaml.safe_load_all(succeed("train", "--cfg", *sweep, "train.lr=0.05,0.01"))]
    assert (len(configs), sum(Path(each["run_dir"]).exists() for each in configs)) == (12, 6)


@pytest.mark.parametrize(
    ("sizes", "held"),
    [([50, 40, 2, 20], [10, 8, 0, 4]), ([50, 1, 5, 20], [10, 0, 1, 4]), ([3, 4, 2, 3], [1] * 4)],
)
def test_the_hold_out_is_a_share_of_each_class(tmp_path, sizes, held):
    labels = np.arange(4).repeat(sizes)
    rows = np.random.default_rng(0).normal(size=(len(labels), 12))
    data = write_vectors(tmp_path / "x.npz", x_train=rows, y_train=labels)
    config = listed_runs(study_of([*FAIR, data]))[-1]
    assert np.bincount(open_dataset(config.data, "holdout").labels).tolist() == held


@pytest.mark.parametrize(
    ("losses", "found"),
    [([3, 2, 1, None, None], True), ([3, 2, 1], False), ([1, 2, None], False)],
)
def test_a_rate_is_found_when_the_higher_ones_diverge(tmp_path, losses, found):
    trials = []
    for power, loss in enumerate(losses):
        trials.append(Trial(name=str(power), settings={"h.lr_multiplier": 3**power}))
        ended = {"errors": {1: loss}, "log_loss": loss} if loss else {"failure": "diverged"}
        outcome = Outcome(epochs=1, is_whole=bool(loss), **ended)
        write_stored("outcome", tmp_path / f"{power}/trial.json", outcome.model_dump())
    rest = {"k": 1, "seeds": [0], "growth": 0, "holdout_per_class": 1, "fingerprint": ""}
    plan = Plan(variants={"h": {}}, trials={"h": trials}, **rest)
    assert Search(tmp_path, plan).has_found_the_rate("h", "h.lr_multiplier") == found


@pytest.mark.parametrize(
    "axes",
    [
        "seed=range(0,1000000000)",
        "seed=range(0,101)",
        "forest.depth=range(1,15) forest.trees=range(1,11)",
        "forest.lr_multiplier=range(1,502)",
    ],
)
def test_a_sweep_that_is_too_large_is_refused_before_its_runs_are_composed(axes):
    with mock.patch.object(sweeps, "run_values", wraps=sweeps.run_values) as composing:
        assert "at most" in refusal("train", "--multirun", "sweep=fair", *axes.split())
    assert composing.call_count < 5


def test_settings_that_were_added_since_leave_a_released_trial_finished():
    (folder,) = REPOSITORY.glob("tests/release/second/runs/fair*")
    ended = {name for name, outcome in Search.open(folder).outcomes.items() if outcome}
    assert len(ended) == 2 and ended == {path.parent.name for path in folder.glob("*/trial.json")}


def test_tuning_the_number_of_trees_names_the_confound(tmp_path):
    grid = "forest.trees=1,4", "forest.trees_per_step=one", "sweep.rates=1", "sweep.seeds=2"
    data = write_vectors(tmp_path / "x.npz")
    folder = dndfnet.train(*FAIR, data, *grid, "train.epochs=2", f"run_dir={tmp_path / 's'}")
    assert "8.0 steps with forest.trees=1 and 2.0 with" in cautions(dndfnet.evaluate(folder))


def test_a_finished_sweep_is_scored_on_the_validation_set_that_was_named_last(copied, tmp_path):
    sweep, folder = copied
    write_vectors(tmp_path / "other.npz", **vector_arrays(separation=1, val=7))
    assert "Run:" not in succeed("train", *sweep, f"data.val_root={tmp_path / 'other.npz'}")
    assert dndfnet.evaluate(folder)["images"] == 4 * 7


def test_a_sweep_is_refused_after_any_of_its_images_is_painted_over(tmp_path):
    for split, label, number in itertools.product(("train", "val"), range(2), range(2)):
        (tmp_path / f"{split}/{label}").mkdir(parents=True, exist_ok=True)
        colour = (200 * label, 100 * number, len(split))
        Image.new("RGB", (8, 8), colour).save(tmp_path / f"{split}/{label}/{number}.bmp")
    sweep = ["--multirun", "--part=0/2", "sweep=fair", "sweep.rates=1", *SMALL, "data.workers=0"]
    sweep += ["experiment=tiny", "sweep.seeds=2", f"data.root={tmp_path}", f"run_dir={tmp_path}/s"]
    succeed("train", *sweep)
    for file in tmp_path.glob("train/0/*"):  # one is trained on, and the other is held out
        original = file.read_bytes()
        Image.new("RGB", (8, 8), "white").save(file)
        assert "trained on other" in refusal("train", *sweep)
        file.write_bytes(original)
    assert "Run:" not in succeed("train", *sweep)


def test_a_grid_that_misses_the_softmaxs_rate_gives_a_warning_and_no_win(tmp_path):
    data = write_vectors(tmp_path / "x.npz", **vector_arrays(10, separation=2))
    grids = "softmax.lr_multiplier=0.0001,0.001", "forest.lr_multiplier=40,1e38", "seed=3,5"
    folder = dndfnet.train(*FAIR, data, *grids, "train.epochs=6", f"run_dir={tmp_path / 's'}")
    found = dndfnet.evaluate(folder)
    assert found["chosen"]["forest"]["trials"] == 2
    assert "softmax.lr_multiplier=0.001 is the highest value" in cautions(found)
    assert "undertrained" in cautions(found) and "beats" not in found["verdict"]


def test_a_tuned_softmax_that_cannot_fit_the_data_is_beaten(tmp_path):
    data = write_chequers(tmp_path / "x.npz")
    settings = "sweep.rates=3", "train.epochs=8", "forest.online_refresh=50", "evaluate=true"
    settings += "forest.initial_leaves=uniform", "forest.init_scale=2", "train.weight_decay=0"
    succeed("train", *FAIR, data, *settings, f"run_dir={tmp_path / 's'}")
    assert "the forest beats the softmax" in report(tmp_path / "s")["verdict"]
    assert "fits poorly even at its best rate" in cautions(report(tmp_path / "s"))

    sweep = Search.open(tmp_path / "s")
    record_outcome(config_of(seeds_of(sweep.folder, "forest")[2]), FailedToLearn("It diverged."))
    found = dndfnet.evaluate(sweep.folder)
    assert "1 of the 3 seeds of the forest failed" in cautions(found)
    assert "beats" not in found["verdict"]


def test_trials_that_diverge_count_and_are_not_trained_again(tmp_path):
    sweep = [*FAIR, write_vectors(tmp_path / "x.npz"), f"run_dir={tmp_path / 's'}", "seed=0,1"]
    sweep += ["sweep.rates=1", "train.lr=0.05,1e30", "train.epochs=2"]
    assert succeed("train", *sweep).count("did not learn") == 2
    assert "Run:" not in succeed("train", *sweep)
    assert "another schedule" in refusal("train", *sweep, "train.epochs=3")
    outcomes = [json.loads(path.read_text()) for path in tmp_path.glob("s/*/trial.json")]
    assert Counter(each["failure"] is None for each in outcomes) == {True: 4, False: 2}
    write_vectors(tmp_path / "x.npz", **vector_arrays(seed=1))
    assert "trained on other samples" in refusal("train", *sweep)


@pytest.mark.parametrize(
    ("overrides", "trials"),
    [
        ("", 7),
        ("sweep.rates=2 forest.depth=4,6,8", 6),
        ("sweep.rates=1 forest.depth=4,6 softmax.label_smoothing=0,0.1,0.2", 6),
        ("sweep.rates=2 train.lr=0.01,0.1 head=forest,softmax", 4),
        ("forest.lr_multiplier=1,2,3", 3),
        ("sweep.rates=1 head=forest,softmax,mlp forest.depth=4,6 mlp.hidden=4,8,16", 6),
    ],
)
def test_all_heads_get_equally_many_trials(overrides, trials):
    configs = listed_runs(study_of(["--multirun", "sweep=fair", *overrides.split()]))
    heads = ["forest", "softmax", *["mlp"] * ("mlp" in overrides)]
    assert Counter(config.head for config in configs) == dict.fromkeys(heads, trials)
    assert all(config.data.holdout_per_class for config in configs)


@pytest.fixture
def third_head():
    with mock.patch.dict(registry.HEADS), mock.patch.dict(registry._SETTINGS):

        @dndfnet.register_head("third")
        class Third(dndfnet.Head):
            def __init__(self, width, classes, scale=1.0):
                super().__init__()
                self.linear, self.scale = torch.nn.Linear(width, classes), scale

            def forward(self, features):
                return (self.scale * self.linear(features)).log_softmax(1)

        yield


@pytest.mark.parametrize(
    ("given", "heads", "folder"),
    [
        ("forest", "forest softmax", "fair_demo"),
        ("softmax,forest", "softmax forest", "fair_demo"),
        ("third", "third softmax", "fair_softmax_third_demo"),
        ("softmax,third", "softmax third", "fair_softmax_third_demo"),
        ("third,forest", "third forest", "fair_forest_third_demo"),
        ("softmax,third,forest", "softmax third forest", "fair_forest_softmax_third_demo"),
    ],
)
def test_the_first_head_is_set_against_the_others(third_head, given, heads, folder):
    sweep = study_of(["sweep=fair", "sweep.rates=1", f"head={given}"])
    assert (list(sweep.work().variants.grids), sweep.folder.name) == (heads.split(), folder)


def test_a_head_of_ones_own_is_tuned_and_keeps_its_folder(third_head, tmp_path):
    sweep = [*FAIR, write_vectors(tmp_path / "x.npz"), f"run_dir={tmp_path / 's'}"]
    sweep += ["sweep.rates=1", "sweep.seeds=2", "train.epochs=1"]
    own = [*sweep, "head=third,softmax", "third.scale=1,2"]
    succeed("train", *own, "evaluate=true")
    chosen = report(tmp_path / "s")["chosen"]
    assert [(head, [*each["settings"]], each["trials"]) for head, each in chosen.items()] == [
        ("third", ["third.scale"], 2),
        ("softmax", ["softmax.lr_multiplier"], 2),
    ]
    assert "Run:" not in succeed("train", *own)
    assert "has the third head as a side" in refusal("train", *sweep)


def test_one_command_sets_the_forest_against_all_its_controls(tmp_path):
    data = write_vectors(tmp_path / "x.npz", **vector_arrays(separation=1))
    heads = "head=forest,softmax,ensemble,mlp", "sweep.rates=1", "sweep.seeds=2", "train.epochs=2"
    succeed("train", *FAIR, data, *heads, f"run_dir={tmp_path / 's'}", "evaluate=true")
    found, sweep = report(tmp_path / "s"), Search.open(tmp_path / "s")
    assert all(
        f"the {head}" in found["verdict"] for head in ("forest", "softmax", "ensemble", "MLP")
    )
    assert [*found["comparisons"]] == ["softmax", "ensemble", "mlp"]

    def errors(head):
        stored = (next(run.glob("eval/results/*")) for run in seeds_of(sweep.folder, head))
        return np.stack([Result.read(path).scores.prediction.errors(1) for path in stored])

    for gap, head in zip(found["gaps"], found["comparisons"], strict=True):
        expected = over_seeds(errors("forest"), errors(head), comparisons=3).interval
        assert (gap["low"], gap["high"]) == pytest.approx(expected)
    costs = json.loads((tmp_path / "s/eval/tables.json").read_text())["tables"]["costs"]
    assert [row["Weights"] for row in costs] == [2 * 15 * 13, 4 * 13, 2 * 4 * 13, 23 * 17 + 4]
    assert costs[0]["Multiply-adds"] == 2 * (15 * 12 + 16 * 4)


def test_a_sweep_finds_an_experiment_of_ones_own(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/promise.yaml").write_text("# @package _global_\nforest: {depth: 3}")
    fair = study_of(["--config-dir", str(tmp_path), "sweep=fair", "experiment=promise"])
    assert {each.config.forest.depth for each in fair.work().variants.grids["forest"]} == {3}
    grid = study_of(["-m", "--config-dir", str(tmp_path), "experiment=glob(pro*)"])
    assert [config.experiment for config in grid.configs("")] == ["probe", "promise"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            "sweep=fair forest.lr_multiplier=1,2 softmax.lr_multiplier=1,2,3",
            "2 for the forest and 3",
        ),
        ("sweep=fair head=softmax", "two or more different heads"),
        (
            "sweep=fair head=third,softmax forest.depth=3,4",
            "forest.depth is not of the third or the",
        ),
        ("sweep=fair data.first_classes=3,4", "cannot tune data.first_classes"),
        ("sweep=fair sweep.seeds=1", "sweep.seeds=1 is not possible"),
        ("sweep=fair seed=1,1", "two different seeds"),
        ("sweep=fair sweep.rate=3", "Did you mean sweep.rates"),
        ("sweep=unfair", "Give sweep=fair"),
    ],
)
def test_a_sweep_that_cannot_be_fair_is_refused(third_head, overrides, message):
    assert message in refusal("train", "--multirun", *overrides.split())


def rates_tried(folder):
    trials = Search.open(folder).plan.trials
    return {name: [[*each.settings.values()][-1] for each in own] for name, own in trials.items()}


def test_a_grid_grows_while_a_winner_is_at_its_edge_for_all_alike_and_up_to_a_limit(tmp_path):
    data = write_vectors(tmp_path / "x.npz", **vector_arrays(10, separation=2))
    sweep = [*FAIR, data, "softmax.lr_multiplier=0.0001,0.001", "train.epochs=2", "seed=0,1"]
    sweep += [f"run_dir={tmp_path / 's'}", "sweep.growth=2"]
    succeed("train", *sweep, "train.max_steps=2")  # whose winners say nothing
    assert rates_tried(tmp_path / "s")["softmax"] == [0.0001, 0.001]
    succeed("train", "--part=0/2", *sweep)
    succeed("train", "--part=1/2", *sweep)
    tried = rates_tried(tmp_path / "s")
    assert tried["softmax"] == [0.0001, 0.001, 0.003, 0.009] and len({*tried["forest"]}) == 4
    assert "Run:" not in succeed("train", *sweep)
    assert "After 4 trials of each head" in dndfnet.evaluate(tmp_path / "s")["verdict"]

    succeed("train", *sweep, "sweep.growth=12")
    search = Search.open(tmp_path / "s")
    assert search.grown < 12 and not any(map(search.edges, search.plan.trials))


@pytest.mark.parametrize(
    ("overrides", "variants"),
    [
        (
            "head=forest forest.leaf_schedule=batch,gradient",
            ["forest forest.leaf_schedule=batch", "forest forest.leaf_schedule=gradient"],
        ),
        (
            "head=forest,softmax forest.depth=3,2 sweep.compare=[forest.depth] train.lr=0.1,0.2",
            ["forest forest.depth=3", "forest forest.depth=2", "softmax"],
        ),
        ("sweep.variants.b=forest.depth=2,3 +sweep.variants.a=head=softmax", ["b", "a"]),
    ],
)
def test_any_settings_can_be_sides_and_each_is_tuned_equally(overrides, variants):
    grids = study_of(["sweep=fair", *overrides.split()]).work().variants.grids
    assert [*grids] == variants and len({*map(len, grids.values())}) == 1


def test_an_ablation_is_tuned_cell_by_cell_and_says_how(tmp_path):
    data = write_vectors(tmp_path / "x.npz", **vector_arrays(8, separation=2))
    cells = "head=forest", "forest.trees=1,3", "forest.depth=1,5", "sweep.rates=2", "sweep.seeds=2"
    folder = dndfnet.train(*FAIR, data, *cells, "train.epochs=3", f"run_dir={tmp_path / 's'}")
    with drawn_figures() as drawn:
        found = dndfnet.evaluate(folder)
    rows = found["rows"]
    assert [(row["trees"], row["depth"]) for row in rows] == [(1, 1), (1, 5), (3, 1), (3, 5)]
    for row in rows:
        best = min(found["trials"][row["variant"]], key=lambda t: (t["top1_error"], t["log_loss"]))
        used = {run["config"]["forest"]["lr_multiplier"] for run in row["runs"]}
        assert used == {best["settings"]["forest.lr_multiplier"]}
    assert "a tree has 2 leaves for 8 classes" in cautions(found) and "sweep" in drawn
    caption = (folder / "eval/tables/grid.tex").read_text()
    assert all(each in caption for each in ("Top-1 error", "over 2 seeds", "in 2 trials"))


@pytest.mark.parametrize(
    "twins",
    [
        ["sweep.variants.one=", "sweep.variants.two='head=forest forest.depth=4'"],
        ["sweep.variants.one=", "sweep.variants.two=forest.fit_when=before"],
        ["sweep.variants.one=", "sweep.variants.two=network.star_links=false"],  # on vectors
        ["head=forest", "forest.fit_when=before,after"],
    ],
)
def test_sides_that_are_one_run_are_refused(tmp_path, twins):
    sweep = [*FAIR, write_vectors(tmp_path / "x.npz"), *twins, f"run_dir={tmp_path / 's'}"]
    assert "are one run" in refusal("train", *sweep)
    assert not (tmp_path / "s").exists()


def test_named_variants_that_hardly_differ_are_not_told_apart(tmp_path):
    twins = "sweep.variants.one=", "sweep.variants.two='head=forest forest.floor=0.00011'"
    sweep = [*FAIR, write_vectors(tmp_path / "x.npz", **vector_arrays(separation=1)), *twins]
    sweep += ["sweep.rates=2", "sweep.seeds=2", "train.epochs=2", f"run_dir={tmp_path / 's'}"]
    succeed("train", *sweep, "evaluate=true")
    words = "After 2 trials of each variant, there is no clear difference between one and two"
    assert report(tmp_path / "s")["verdict"].startswith(words)
    changed = "sweep.variants.two=forest.depth=3"
    assert "leaves out or changes" in (said := refusal("train", *sweep, changed, "evaluate=true"))
    assert "Report:" not in said

    said = succeed("train", *sweep, "sweep.variants.three=head=softmax", "evaluate=true")
    assert said.count("Run:") == 3  # its two trials, and one more seed
    assert [row["trials"] for row in report(tmp_path / "s")["rows"]] == [2, 2, 2]


def test_a_difference_of_the_detectable_size_is_usually_found():
    random = np.random.default_rng(0)

    def test(gap):
        ours, theirs = (0.3 + each + random.normal(0, 0.02, (3, 1)) for each in (gap, 0))
        return over_seeds(*((random.random((3, 500)) < rate) * 1.0 for rate in (ours, theirs)))

    size = np.mean([test(0).detectable for _ in range(50)])
    assert 0.7 < np.mean([test(size / 100).is_clear for _ in range(100)]) < 0.97


def test_two_noisy_seeds_give_no_figure_beyond_a_hundred_points():
    ours, theirs = (np.arange(100) < np.array(each)[:, None] for each in ([10, 60], [30, 31]))
    test = over_seeds(ours * 1.0, theirs * 1.0)
    assert (test.seed_interval, test.detectable) == ((-100, 100), 100)


def simulated_errors(random, by_sample, by_seed, advantage=0.0):
    """Three seeds on 500 samples. The method has its own luck on each, and so has each seed."""
    own = random.normal(0, by_sample, 500) + random.normal(0, by_seed, (3, 1)) - advantage
    return own + random.normal(0, 0.2, (3, 500))


@pytest.mark.parametrize(("by_sample", "by_seed"), [(0, 0), (0, 0.3), (0.5, 0), (0.5, 0.05)])
def test_of_two_equal_methods_one_is_said_to_win_at_most_one_time_in_twenty(by_sample, by_seed):
    random, wins = np.random.default_rng(0), Counter()
    for advantage in [0] * 400 + [1.5] * 20:
        hardness = random.normal(-0.5, 1, 500)
        ours, theirs = (
            (hardness + simulated_errors(random, by_sample, by_seed, each) > 0).astype(float)
            for each in (advantage, 0)
        )
        wins[advantage] += over_seeds(ours, theirs).is_clear
    assert wins[0] <= 0.06 * 400
    assert wins[1.5] >= 10  # so it is not a test that never finds anything


def test_of_four_equal_methods_any_win_is_claimed_at_most_one_time_in_twenty():
    """Nearly all the luck is in the samples here, which is where the intervals are tightest."""
    random, wins = np.random.default_rng(0), Counter()
    for _ in range(400):
        hardness = random.normal(-0.5, 1, 500)
        ours, *rivals = (
            (hardness + random.normal(0, 0.5, 500) + random.normal(0, 0.002, (3, 500)) > 0) * 1.0
            for _ in range(4)
        )
        if any(over_seeds(ours, theirs).is_clear for theirs in rivals):
            wins["one at a time"] += 1
            wins["together"] += any(over_seeds(ours, theirs, 3).is_clear for theirs in rivals)
    assert wins["together"] <= 0.06 * 400 < 0.09 * 400 < wins["one at a time"]
