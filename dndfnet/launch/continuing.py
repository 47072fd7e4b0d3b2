"""Which settings a command takes from the run that its run_dir already holds.

A run keeps its own settings, whatever becomes of the presets. Only overrides can differ from them:
those that the command gives, and those of the run's earlier commands that it leaves out.
"""

import os
from collections.abc import Iterable, Set
from typing import Any, cast

from hydra.core.override_parser.types import Override
from omegaconf import OmegaConf

from dndfnet.config.overrides import CONF
from dndfnet.config.run import Config, flatten, is_operational
from dndfnet.errors import UserError
from dndfnet.runtime.run_dir import RunDir

_VARIABLES = {f"wandb.{key}": f"WANDB_{key.upper()}" for key in ("mode", "project", "entity")}
# Leaving these out of a later command must not prune the milestones, or add images.
_KEPT = {"checkpoint.keep_every_epochs", "data.skip_suffixes"}


def keys_of(overrides: Iterable[Override]) -> set[str]:
    """The keys that they override. A choice of preset stays whole, as in cluster=gpu."""
    keys = set()
    for override in overrides:
        key = override.key_or_group
        keys.add(f"{key}={override.value()}" if key in ("cluster", "data") else key)
    return keys


def given_to(run: RunDir) -> set[str]:
    """The keys that its commands have overridden since step 0, as `keys_of` gives them."""
    return {key for start in run.starts() for key in start["given"]}


def inherited(run: RunDir, experiment: str, given: Set[str]) -> dict[str, Any]:
    """By dotted key. A command that names only the run also takes how it is carried out."""
    names_only_the_run = "run_dir" in given and "experiment" not in given
    if not run.config_file.exists():
        if names_only_the_run and any(run.path.glob("*/config.yaml")):
            raise UserError(
                f"{run.path} holds runs, and is not one. Give one of them as run_dir, or repeat "
                "the sweep's command."
            )
        return {}
    stored = flatten(run.read_config().model_dump(mode="json"))
    if names_only_the_run:
        # train.max_steps ended one job, and not the run.
        left_out = {"train.max_steps", *given, *_set_by_presets(given)}
        left_out |= {key for key, variable in _VARIABLES.items() if variable in os.environ}
    elif stored["experiment"] == experiment and run.has_trained():
        earlier = given_to(run)
        left_out = {*given, *earlier, *_set_by_presets(given ^ earlier)}
        left_out |= set(filter(is_operational, stored))
        left_out -= _KEPT - given
    else:
        return {}
    return {key: value for key, value in stored.items() if key not in left_out}


def presets_in(run: RunDir, given: Set[str], chosen: Set[str]) -> dict[str, Any]:
    """The run's values that were not `given` to it, for a command that has `chosen` its presets."""
    stored = flatten(run.read_config().model_dump(mode="json"))
    lists = {key.rpartition(".")[0] for key in given}  # of which a place was given
    left_out = {*given, *lists, *_set_by_presets(given ^ chosen), *filter(is_operational, stored)}
    left_out -= _KEPT - given
    values = {key: value for key, value in stored.items() if key not in left_out}
    starts = run.starts()
    if starts and "train.epochs" not in starts[0]["given"]:  # it may have been extended since
        values["train.epochs"] = run.lengths()[0]
    return values


def _set_by_presets(given: Iterable[str]) -> set[str]:
    keys: set[str] = set()
    for group, _, name in (choice.partition("=") for choice in given):
        if name:
            keys |= {*flatten(Config.defaults()[group], f"{group}.")}
            if (file := CONF / group / f"{name}.yaml").exists():
                keys |= {*flatten(cast(dict, OmegaConf.to_container(OmegaConf.load(file))))}
    return keys
