"""Which settings a command takes from the run that its run_dir already holds."""

import os
from collections.abc import Collection
from typing import Any

from dndfnet.config.run import flatten
from dndfnet.errors import UserError
from dndfnet.runtime.run_dir import RunDir

# What a preset held in an earlier release. A run that was started with these values keeps them.
_FORMER_VALUES: dict[str, dict[str, Any]] = {
    "paper": {
        "network.standardize_features": False,
        "forest.fit_from": "uniform",
        "forest.init_scale": 1.0,
        "forest.lr_multiplier": 10.0,
        "forest.level_gain": 1.0,
    },
    "probe": {
        "softmax.lr_multiplier": 3.0,
        "train.weight_decay": 2e-2,
        "train.weight_decay_samples": None,
    },
}
_VARIABLES = {f"wandb.{key}": f"WANDB_{key.upper()}" for key in ("mode", "project", "entity")}


def inherited(run: RunDir, experiment: str | None, given: Collection[str]) -> dict[str, Any]:
    """By dotted key. `experiment` is None if the command names none, and `given` keys win."""
    if not run.config_file.exists():
        if not experiment and any(run.path.glob("*/config.yaml")):
            raise UserError(
                f"{run.path} holds runs, and is not one. Give one of them as run_dir, or repeat "
                "the sweep's command."
            )
        return {}
    own = flatten(run.read_config().model_dump(mode="json"))
    if experiment:
        former = _FORMER_VALUES.get(experiment, {})
        kept = [key for key, old in former.items() if own[key] == old]
        # Leaving these out of a later command must not prune the milestones, or add images.
        own = {
            key: own[key] for key in [*kept, "checkpoint.keep_every_epochs", "data.skip_suffixes"]
        }
    # train.max_steps ended one job, and not the run.
    left_out = {"run_dir", "train.max_steps", *given}
    left_out |= {key for key, variable in _VARIABLES.items() if variable in os.environ}
    return {key: value for key, value in own.items() if key not in left_out}
