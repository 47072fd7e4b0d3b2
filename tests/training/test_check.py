"""`train.py --check` times a run's early and late steps, and gives the hours that follow."""

import itertools
import re

import pytest

from dndfnet.training import check, trainer
from dndfnet.training.gradients import Accumulation
from tests.helpers import always_by_class, succeed
from tests.training.test_single_pass import LENET


@pytest.mark.parametrize(
    ("overrides", "early_steps", "kinds"),
    [
        ("forest.catch_up_steps=3 forest.catch_up_turns=12", 12, ["catches up", "by class"]),
        ("forest.catch_up_steps=0", 10, ["plain", "by class"]),
        (
            "forest.catch_up_steps=3 forest.catch_up_turns=4 forest.scouts=null",
            4,
            ["catches up", "plain"],
        ),
        ("head=softmax", 0, ["plain"]),
    ],
)
def test_the_hours_follow_from_each_kind_of_step(
    pictures, tmp_path, monkeypatch, overrides, early_steps, kinds
):
    """The clock is made up, and goes on by what a step of each kind is said to cost."""
    cost = {"catches up": 7200, "plain": 3600, "by class": 360}
    seen, now, step = [], [0.0], trainer.TrainingStep.run
    catch_up, goes_by_class = Accumulation.add_for_heads_alone, Accumulation._goes_by_class

    def timed_step(*arguments):
        seen.append("plain")
        result = step(*arguments)
        now[0] += cost[seen[-1]]
        return result

    def watched_catch_up(*arguments):
        catch_up(*arguments)
        seen[-1] = "catches up"

    def watched_goes_by_class(*arguments):
        if (answer := goes_by_class(*arguments)) and seen[-1] == "plain":
            seen[-1] = "by class"
        return answer

    def sparse_enough_to_pay(tree):
        always_by_class(monkeypatch)
        make_sparse(tree)

    make_sparse = check.make_sparse
    monkeypatch.setattr(check, "make_sparse", sparse_enough_to_pay)
    monkeypatch.setattr(check, "_MOST_PASSES", 1)
    monkeypatch.setattr(trainer, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
    monkeypatch.setattr(trainer.TrainingStep, "run", timed_step)
    monkeypatch.setattr(Accumulation, "add_for_heads_alone", watched_catch_up)
    monkeypatch.setattr(Accumulation, "_goes_by_class", watched_goes_by_class)
    settings = [*LENET, "train.epochs=100", *overrides.split(), f"data.root={pictures}"]
    output = succeed("train", "--check", *settings, f"run_dir={tmp_path}/run")

    assert [kind for kind, _ in itertools.groupby(seen)] == kinds
    seconds = early_steps * cost[kinds[0]] + (100 - early_steps) * cost[kinds[-1]]
    hours = float(re.search(r"([\d.]+) hours on 1", output)[1])
    assert hours == pytest.approx(seconds / 3600, abs=0.02)
    assert (f"for the first {early_steps} steps" in output) == (len(kinds) == 2)
