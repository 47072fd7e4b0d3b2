"""Whatever changes a step changes the run's identity, so whatever is called idle is idle."""

from threading import Event
from typing import Literal, get_args, get_origin

import pytest
import torch
from pydantic import ValidationError

from dndfnet.config.run import Config, flatten, is_operational
from dndfnet.launch.settings import run_config
from dndfnet.planning.preflight import open_run
from dndfnet.runtime.distributed import Ranks
from dndfnet.training.trainer import Trainer
from tests.helpers import ON_VECTORS, succeed, write_vectors

STEPS = 3
COMMON = ["device=cpu", "data.workers=0", "train.batch_size=11", "train.micro_batch_size=4"]
COMMON += ["forest.trees=2", "forest.depth=3", "forest.split_inputs=12", "train.epochs=2"]
COMMON += ["forest.online_refresh=10", "forest.leaf_iterations=2", "forest.catch_up_steps=1"]
COMMON += ["train.statistics_samples=5", "forest.initial_leaves=class_blocks", "backbone.width=0.1"]
GOOGLENET = "experiment=paper data.image_size=32 network.standardize_features=true"
LENET = f"{GOOGLENET} backbone.name=lenet backbone.taps=1 data.image_size=28"
FIXED_NORMS = f"{GOOGLENET} backbone.batch_norm=true backbone.frozen_statistics=true"

# Between them, these leave every setting idle that can be.
RUNS = [
    LENET,
    f"{LENET} head=softmax train.weight_decay=0 train.warmup_epochs=1 train.schedule=step",
    f"{LENET} head=ensemble network.normalize_features=true",
    f"{LENET} head=mlp network.standardize_features=false data.holdout_per_class=1",
    f"{LENET} forest.leaf_schedule=online forest.trees_per_step=all data.train_crop=random",
    f"{LENET} forest.leaf_schedule=epoch",
    f"{LENET} forest.leaf_schedule=gradient",
    f"{LENET} backbone.frozen=true",
    f"{LENET} backbone.name=test_resnet data.image_size=32",
    f"{FIXED_NORMS} backbone.taps=1",
    FIXED_NORMS,  # whose side layers still have batch norm
    f"{GOOGLENET} backbone.frozen=true",
]
# These name places or need other software. The tests of each show that it changes no result.
NOT_VARIED = {"run_dir", "device", "deterministic", "backbone.compile", "data.loader"}
NOT_VARIED |= {"data.root", "data.val_root", "data.cache_dir", "data.stage_dir", "data.workers"}
OTHER_VALUES = {
    "planned": [["train.micro_batch_size"]],
    "head": ["softmax", "forest"],
    "data.classes": [["red", "blue"]],
    "data.skip_suffixes": [["gif"]],
    "network.dropout": [[0.1, 0.1, 0.1]],
    "network.loss_weights": [[1, 1, 1]],
    "forest.routing_cache_gib": [0],
    "forest.catch_up_turns": [1],
}


def identity(config):
    return {key: value for key, value in config.effective().items() if not is_operational(key)}


def other_values(config, key):
    """Guesses, of which the settings will refuse some."""
    if key in OTHER_VALUES:
        return OTHER_VALUES[key]
    group, _, name = key.rpartition(".")
    settings = getattr(config, group) if group else config
    if isinstance(settings, dict):
        settings = config.head_settings
    value, kind = getattr(settings, name), type(settings).model_fields[name].annotation
    kinds = [kind, *get_args(kind)]
    if choices := [c for one in kinds if get_origin(one) is Literal for c in get_args(one)]:
        return choices
    if isinstance(value, bool):
        return [not value]
    if str in kinds:
        return ["other"]
    return [value + 3, value / 2, value * 2] if value else [3, 0.25]


def varied(config, key):
    """Returns the settings with another value of `key`, or None if they can have no other."""
    group, _, name = key.rpartition(".")
    for value in other_values(config, key):
        values = config.model_dump(mode="json")
        holder = values[group] if group else values
        if holder[name] != value:
            holder[name] = value
            try:
                return Config.model_validate(values)
            except ValidationError:
                continue
    return None


def typed_keys(config):
    """Lists the settings that this run stores, and that a user can give."""
    can_be_typed = flatten(Config.defaults())
    stored = flatten(config.model_dump(mode="json"))
    return [key for key in stored if key in can_be_typed and key not in NOT_VARIED]


def as_the_same_run(config, keys):
    """Changes as many of `keys` at once as leave the identity as it is. Returns those too."""
    wanted, changed = identity(config), []
    for key in keys:
        other = varied(config, key)
        if other and identity(other) == wanted:
            config = other
            changed.append(key)
    return config, changed


def after_some_steps(config):
    ranks = Ranks(torch.device("cpu"))
    config, images, held_out = open_run(config, ranks)
    trainer = Trainer(config, ranks, images, held_out)
    trainer.store_features(Event())
    with trainer.batches() as feed:
        losses = [trainer.step(feed).loss for _ in range(STEPS)]
    return {"losses": torch.tensor(losses), **trainer.training_step.tensors()}


@pytest.fixture(scope="module")
def configs(pictures, tmp_path_factory):
    places = f"data.root={pictures}", f"run_dir={tmp_path_factory.mktemp('runs')}/none"
    return {run: run_config([*COMMON, *run.split(), *places]) for run in RUNS}


@pytest.mark.parametrize("run", RUNS, ids=range(len(RUNS)))
def test_no_idle_setting_changes_a_bit_of_a_step(configs, run):
    config = configs[run]
    idle = [key for key in typed_keys(config) if key in config.idle_keys()]
    other, changed = as_the_same_run(config, idle)
    assert changed
    ours, theirs = after_some_steps(config), after_some_steps(other)
    torch.testing.assert_close(theirs, ours, rtol=0, atol=0, msg=f"One of {changed} acts.")


@pytest.mark.parametrize("run", [LENET, f"{LENET} backbone.frozen=true"], ids=["learns", "frozen"])
def test_no_operational_setting_changes_more_than_the_rounding(configs, run):
    config = configs[run]
    operational = list(filter(is_operational, typed_keys(config)))
    other, changed = as_the_same_run(config, operational)
    assert changed == operational
    torch.testing.assert_close(
        after_some_steps(other), after_some_steps(config), rtol=1e-3, atol=1e-4
    )


def test_every_setting_changes_the_identity_or_is_tried_above(configs):
    changes_it, tried_as_idle = set(), set()
    for config in configs.values():
        keys, wanted = typed_keys(config), identity(config)
        for key in (wanted.keys() & keys) - changes_it:
            if other := varied(config, key):
                assert identity(other) != wanted, key
                changes_it.add(key)
        idle = config.idle_keys()
        tried_as_idle.update(as_the_same_run(config, [key for key in keys if key in idle])[1])
    declared = Config.declarations()
    shaping = {key for key, one in declared.items() if one.default is not ...}
    shaping = {key for key in shaping if not is_operational(key)}
    assert shaping - changes_it == set()
    assert {key for key in shaping if declared[key].when} - tried_as_idle == set()


def test_statistics_samples_are_idle_exactly_where_the_step_does_not_use_them(configs):
    idle = [run for run in RUNS if "train.statistics_samples" in configs[run].idle_keys()]
    assert idle == [RUNS[number] for number in (2, 3, 7, 8, 10, 11)]


def test_a_holdout_share_without_a_holdout_is_named(tmp_path):
    train = ["experiment=probe", *ON_VECTORS, write_vectors(tmp_path / "x.npz"), "train.epochs=1"]
    train += ["data.holdout_share=0.25"]
    warning = "data.holdout_share has no effect"
    assert warning in succeed("train", *train, f"run_dir={tmp_path}/alone")
    with_one = [*train, "data.holdout_per_class=20", f"run_dir={tmp_path}/with"]
    assert warning not in succeed("train", *with_one)
