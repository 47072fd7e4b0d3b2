"""A run's departures are from the paper, and not from our preset."""

import pytest

from dndfnet.config.run import as_typed
from dndfnet.evaluation import published
from dndfnet.launch.settings import run_config

RULES_ON = {
    "network.standardize_features": True,
    "train.statistics_samples": 2000,
    "forest.catch_up_steps": 3,
    "forest.fit_when": "after",
    "forest.fit_from": "last",
    "forest.scouts": 8,
    "forest.level_gain": 2.0,
    "forest.max_norm": 2.0,
    "forest.initial_leaves": "class_blocks",
}


def with_rules(*overrides):
    rules = [f"{key}={as_typed(value)}" for key, value in RULES_ON.items()]
    return run_config(["experiment=literal", *rules, *overrides])


def departures(config):
    return published.departures(config, published.TRAINING_IMAGES)


def test_the_paper_as_printed_has_none_and_each_rule_of_ours_is_one():
    assert departures(run_config(["experiment=literal"])) == {}
    assert {key: both["ours"] for key, both in departures(with_rules()).items()} == RULES_ON
    assert departures(with_rules())["forest.max_norm"]["published"] is None


def test_a_rule_that_is_off_or_idle_is_no_departure():
    assert "forest.max_norm" not in departures(with_rules("forest.max_norm=null"))
    assert "forest.scouts" not in departures(with_rules("forest.leaf_schedule=online"))
    of_a_softmax = departures(with_rules("head=softmax"))
    assert "network.standardize_features" in of_a_softmax
    assert not [key for key in of_a_softmax if key.startswith("forest.")]


@pytest.mark.parametrize(
    ("override", "leaves"),
    [
        ("forest.max_norm=null", False),
        ("forest.fit_from=uniform", False),
        ("forest.max_norm=4", False),
        ("forest.depth=15", False),
        ("train.lr=0.1", False),
        ("forest.depth=10", True),
        ("backbone.width=0.5", True),
        ("data.train_per_class=10", True),
    ],
)
def test_only_an_override_against_the_paper_leaves_it(override, leaves):
    assert published.leaves_the_paper(with_rules(override), override.partition("=")[0]) == leaves
