"""A sweep trains each setting once, in its own folder, and its report understands seeds."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import dndfnet
from dndfnet.errors import UserError
from dndfnet.studies.grid import Grid
from dndfnet.training import trainer
from tests.helpers import (
    ON_VECTORS,
    cautions,
    drawn_figures,
    refusal,
    report,
    succeed,
    vector_arrays,
    write_vectors,
)

QUICK = ["--multirun", "experiment=probe", *ON_VECTORS, "train.epochs=2"]
RENDER = Figure.savefig  # the real one, which a fixture replaces


def folders(*overrides):
    return [Path(config.run_dir).name for config in Grid.of(overrides).configs]


@pytest.mark.parametrize(
    ("overrides", "runs"),
    [
        ("head=forest,softmax forest.depth=4,6", 3),
        ("head=forest,softmax forest.depth=4,6 softmax.label_smoothing=0,0.1 seed=0,1", 8),
        ("head=softmax forest.depth=4,6", 1),
        ("experiment=tiny forest.scouts=4,8", 1),
        ("experiment=paper forest.scouts=4,8", 2),
        ("experiment=paper backbone.name=resnet18 backbone.batch_norm=true,false", 2),
        ("backbone.name=resnet18 backbone.batch_norm=true,false", 1),
        ("train.lr=0.1,0.10,1e-1", 1),
        ("forest.leaf_schedule=online,batch forest.online_decay=0.5,0.8", 3),
        ("train.schedule=step,cosine train.step_factor=0.5,0.9", 3),
        ("data.root='clean/imagenet','blurred/imagenet'", 2),
        ("data.root='a/x','b/x' seed=0,1", 4),
        ("train.max_steps=1,2", 2),
    ],
)
def test_equal_settings_are_one_run_and_different_ones_have_a_folder_each(overrides, runs):
    names = folders(*overrides.split())
    assert len(set(names)) == len(names) == runs


@pytest.mark.parametrize(
    "axes",
    [
        "seed=range(0,1000000000000)",
        "seed=shuffle(range(0,1000000000000))",
        "train.lr=range(0.1,1,1e-12)",
        "seed=range(0,100) train.epochs=range(1,100)",
    ],
)
def test_a_sweep_that_is_too_large_is_refused_at_once(axes):
    with pytest.raises(UserError, match="at most 1000 runs"):
        Grid.of(axes.split())


def test_a_sweep_that_an_earlier_release_began_continues_in_its_folders(tmp_path):
    data = write_vectors(tmp_path / "x.npz")
    former = tmp_path / "s/head-softmax_forest.depth-2"
    succeed("train", *QUICK[1:], data, "head=softmax", f"run_dir={former}", "train.max_steps=1")
    axes = "head=forest,softmax", "forest.depth=2,3"
    assert "Continuing from step 1" in succeed(
        "train", *QUICK, data, *axes, f"run_dir={former.parent}"
    )
    assert len(list(former.parent.iterdir())) == 3


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    data = write_vectors(root / "x.npz", **vector_arrays(separation=1))
    axes = "head=forest,softmax", "forest.depth=10,2", "seed=0,1"
    assert succeed("train", *QUICK, data, *axes, f"run_dir={root / 's'}").count("Finished") == 6
    succeed("train", *QUICK, data, "head=softmax", "seed=5,6", f"run_dir={root / 'control'}")
    return root / "s"


def test_each_setting_has_its_mean_and_spread_and_is_set_against_the_baseline(sweep, monkeypatch):
    monkeypatch.setattr(Figure, "savefig", RENDER)
    succeed("eval", f"run={sweep}", f"baseline={sweep.with_name('control')}")
    found = report(sweep)
    names = [setting["name"] for setting in found["settings"]]
    assert names == ["head=forest forest.depth=2", "head=forest forest.depth=10", "head=softmax"]
    errors = {run["name"]: run["top1_error"] for run in found["sweep"]}
    for setting in found["settings"]:
        own = [errors[name] for name in setting["runs"]]
        assert (setting["seeds"], setting["top1_error"]) == (2, pytest.approx(np.mean(own)))
        assert setting["top1_deviation"] == pytest.approx(np.std(own, ddof=1))
        gap = setting["comparison"]["across_runs"]["top1_difference"]
        assert gap == pytest.approx(np.mean(own) - found["baseline"]["top1_error"])
    best = min(found["settings"], key=lambda setting: setting["top1_error"])
    subject = f"forest with depth {best['depth']}" if best["depth"] else "softmax"
    assert f"{subject} has the lowest top-1 error, {best['top1_error']:.2f} ±" in found["verdict"]
    assert "seed-" not in found["verdict"]
    assert (sweep / "eval/figures/sweep.pdf").stat().st_size


def test_a_report_under_another_protocol_is_marked_and_replaces_none(sweep, tmp_path):
    command = f"run={sweep}", f"out={tmp_path}/eval"
    succeed("eval", *command)
    plain = report(tmp_path)
    succeed("eval", *command, "temperature=2")
    found = report(tmp_path)
    assert (plain["temperature"], found["temperature"]) == (None, 2)
    assert ["temperature=2" in each["name"] for each in found["settings"]] == [True, True, False]
    (kept,) = tmp_path.glob("eval/earlier/*/report.json")
    assert json.loads(kept.read_text()) == plain
    assert "Scoring" not in succeed("eval", *command, "temperature=null")


def test_a_sweep_over_seeds_alone_names_no_winner(sweep, tmp_path):
    control = shutil.copytree(sweep.with_name("control"), tmp_path / "control")
    neither_weights_nor_results = shutil.ignore_patterns("checkpoints", "eval")
    shutil.copytree(control / "seed-5", control / "broken", ignore=neither_weights_nor_results)
    succeed("eval", f"run={control}", f"baseline={sweep / 'head-softmax_seed-0'}", "names=[A,B]")
    found = report(control)
    assert "comparison of A with B" in found["verdict"] and "lowest" not in found["verdict"]
    assert "not of the methods" in cautions(found) and "not scored: broken" in cautions(found)


def tables_of(folder):
    return json.loads((folder / "eval/tables.json").read_text())["tables"]


def test_a_sweeps_own_runs_as_its_baseline_are_shown_once(sweep):
    found = dndfnet.evaluate(sweep, f"baseline={sweep / 'head-softmax_seed-0'}")
    assert [bool(each["comparison"]) for each in found["settings"]] == [True, True, False]
    assert found["baseline"]["runs"] == found["settings"][2]["runs"]
    assert "for the softmax" in found["verdict"] and "all its 2 seeds" in cautions(found)
    labels = [row["Model"] for row in tables_of(sweep)["settings"]]
    assert labels == ["Forest, depth 2", "Forest, depth 10", "Softmax"]


def test_names_change_the_words_of_a_sweeps_figures_and_nothing_else(sweep):
    with drawn_figures() as plain:
        dndfnet.evaluate(sweep)
    with drawn_figures() as named:
        dndfnet.evaluate(sweep, "names=[Shallow,Deep,Linear]")
    for name in ("sweep", "cost"):
        before, after = plain[name].axes[0], named[name].axes[0]
        assert before.get_xlabel() == after.get_xlabel()
        for one, other in zip(before.lines, after.lines, strict=True):
            np.testing.assert_array_equal(one.get_xydata(), other.get_xydata())
        words = {text.get_text() for text in (*after.texts, *named[name].legends[0].texts)}
        assert {"Shallow", "Deep", "Linear"} <= words


def test_trees_by_depth_make_a_grid_with_the_control_beside_it(tmp_path):
    axes = "head=forest,softmax", "forest.trees=1,3", "forest.depth=2,3", "seed=0,1"
    data = write_vectors(tmp_path / "x.npz", **vector_arrays(separation=1))
    sweep = dndfnet.train(*QUICK, data, "train.max_steps=2", *axes, f"run_dir={tmp_path}/s")
    with drawn_figures() as drawn:
        found = dndfnet.evaluate(sweep)
    grid = {row["Model"]: row for row in tables_of(sweep)["grid"]}
    rows = {1: "1 tree", 3: "3 trees", None: "Softmax"}
    assert [*grid] == [*rows.values()]
    points = {line.get_gid(): line.get_xydata().tolist() for line in drawn["cost"].axes[0].lines}
    for each in found["settings"]:
        trees, depth = each["trees"], each["depth"]
        errors = [run["top1_error"] for run in found["sweep"] if run["name"] in each["runs"]]
        row, column = grid[rows[trees]], f"Depth {depth or 2}"
        assert row[column] == pytest.approx(np.mean(errors))
        assert row[f"{column} SD"] == pytest.approx(np.std(errors, ddof=1))
        cost = trees * ((2**depth - 1) * 12 + 2**depth * 4) if trees else 12 * 4
        assert [cost, each["top1_error"]] in points[rows[trees]]
    assert r"Softmax & \multicolumn{2}{c}" in (sweep / "eval/tables/grid.tex").read_text()
    tables = (sweep / "eval/report.md").read_text().partition("## ")[2]
    assert "forest." not in tables and "Training seconds" in tables and "Top-5" not in tables


def test_a_baseline_must_be_one_setting(sweep):
    assert "more than seeds" in refusal("eval", f"run={sweep}", f"baseline={sweep}")


def test_a_slow_first_step_is_not_counted_in_a_runs_hours(tmp_path, monkeypatch):
    # Each step reads the clock four times, and the first seems to take an hour more.
    readings = (second + 3600 * (second >= 3) for second in itertools.count())
    clock = type("Clock", (), {"perf_counter": readings.__next__, "monotonic": lambda: 0})
    monkeypatch.setattr(trainer, "time", clock)
    data = write_vectors(tmp_path / "x.npz")
    succeed("train", *QUICK[1:], data, f"run_dir={tmp_path / 'run'}", "evaluate=true")
    assert report(tmp_path / "run")["runs"][0]["training"]["hours"] == pytest.approx(8 * 3 / 3600)


@pytest.mark.parametrize("depths", ["2", "2,2"])
def test_a_sweep_of_one_run_gives_its_own_folder(tmp_path, depths):
    data, folder = write_vectors(tmp_path / "x.npz"), tmp_path / "runs/depths"
    assert dndfnet.train(*QUICK, data, f"forest.depth={depths}", f"run_dir={folder}") == folder


@pytest.mark.parametrize(("turns", "steps"), [("one", [8, 2]), ("all", [8, 8])])
def test_a_sweep_over_trees_gives_their_steps_and_names_the_confound(tmp_path, turns, steps):
    axes = "head=forest,softmax", "forest.trees=1,4", f"forest.trees_per_step={turns}"
    sweep = dndfnet.train(*QUICK, write_vectors(tmp_path / "x.npz"), *axes, f"run_dir={tmp_path}/s")
    found = dndfnet.evaluate(sweep)
    assert [setting["steps_a_tree"] for setting in found["settings"]] == [*steps, None]
    assert ("2.0 with forest.trees=4" in cautions(found)) == (turns == "one")
    assert "Steps a tree" in (sweep / "eval/report.md").read_text()


def test_a_grid_whose_runs_went_further_is_refused_before_any_is_touched(tmp_path):
    grid = [*QUICK, write_vectors(tmp_path / "x.npz"), f"run_dir={tmp_path / 's'}"]
    succeed("train", *grid, "seed=1,2", "train.epochs=3")
    assert "trained past train.epochs=2" in refusal("train", *grid, "seed=0,1,2")
    assert "gone past" in refusal("train", *grid, "seed=0,1", "train.epochs=3", "train.max_steps=1")
    assert not (tmp_path / "s/seed-0").exists()


def test_an_untuned_grid_says_so_and_one_bad_cell_does_not_flatten_its_figure(tmp_path):
    data = write_vectors(tmp_path / "x.npz", **vector_arrays(8, separation=3))
    axes = "forest.depth=1,5,6,7", "forest.trees=1", "train.epochs=4"
    with drawn_figures() as drawn:
        found = dndfnet.evaluate(dndfnet.train(*QUICK, data, *axes, f"run_dir={tmp_path}/s"))
    assert "were not tuned" in cautions(found) and "2 leaves for 8 classes" in cautions(found)
    assert "were not tuned" in (tmp_path / "s/eval/tables/settings.tex").read_text()
    bad, *others = (row["top1_error"] for row in found["rows"])
    assert max(others) < drawn["sweep"].axes[0].get_ylim()[1] < bad
    assert f"↑ {bad:.1f}" in [text.get_text() for text in drawn["sweep"].axes[0].texts]
