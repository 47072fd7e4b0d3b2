"""Which settings a command takes from the run that its run_dir already holds.

A run keeps its own settings, whatever becomes of the presets. Only overrides can differ from them:
those that the command gives, and those of the run's earlier commands that it leaves out.
"""

import os
import shlex
from collections.abc import Iterable, Set
from typing import Any, cast

from omegaconf import OmegaConf

from dndfnet.config.overrides import CONF
from dndfnet.config.run import ADJUSTABLE, Config, flatten, is_operational
from dndfnet.errors import UserError
from dndfnet.runtime.run_dir import RunDir

_VARIABLES = {f"wandb.{key}": f"WANDB_{key.upper()}" for key in ("mode", "project", "entity")}
# Leaving these out of a later command must not prune the milestones, or add images.
_KEPT = {"checkpoint.keep_every_epochs", "data.skip_suffixes"}


def overridden_keys(arguments: Iterable[str]) -> set[str]:
    """The keys that the arguments override. A choice of preset stays whole, as in cluster=gpu."""
    pairs = (argument.lstrip("+~").partition("=") for argument in arguments if "=" in argument)
    return {f"{key}={value}" if key in ("cluster", "data") else key for key, _, value in pairs}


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
    own = flatten(run.read_config().model_dump(mode="json"))
    if names_only_the_run:
        # train.max_steps ended one job, and not the run.
        left_out = {"train.max_steps", *given, *_set_by_presets(given)}
        left_out |= {key for key, variable in _VARIABLES.items() if variable in os.environ}
    elif own["experiment"] == experiment and run.has_trained():
        earlier = _given_to(run)
        left_out = {*given, *earlier, *_set_by_presets(given ^ earlier)}
        left_out = (left_out | set(filter(is_operational, own))) - (_KEPT - given)
    else:
        return {}
    return {key: value for key, value in own.items() if key not in left_out}


def _given_to(run: RunDir) -> set[str]:
    keys: set[str] = set()
    for start in run.read_provenance()["starts"]:
        if not start["step"]:
            keys.clear()
        if "given" in start:
            keys.update(start["given"])
        else:  # the first releases kept only the command line, which in Python has no overrides
            typed = overridden_keys(shlex.split(start["command"]))
            keys |= typed if typed & {"experiment", "run_dir"} else typed | ADJUSTABLE
    return keys


def _set_by_presets(given: Iterable[str]) -> set[str]:
    keys: set[str] = set()
    for group, _, name in (choice.partition("=") for choice in given):
        if name:
            keys |= {*flatten(Config.defaults()[group], f"{group}.")}
            if (file := CONF / group / f"{name}.yaml").exists():
                keys |= {*flatten(cast(dict, OmegaConf.to_container(OmegaConf.load(file))))}
    return keys
