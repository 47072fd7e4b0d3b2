"""From the overrides of `sweep=fair` to a grid for each head, all of one size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from hydra.core.override_parser.types import Override

from dndfnet.config.base import Settings
from dndfnet.config.evaluation import MAX_RUNS as MAX_SEEDS
from dndfnet.config.overrides import composed, parse, take_own
from dndfnet.config.registry import head_names
from dndfnet.config.run import Config, flatten, is_operational
from dndfnet.config.sweep import ONE_VALUE, FairConfig
from dndfnet.config.validation import checked
from dndfnet.errors import UserError
from dndfnet.launch.settings import with_inherited
from dndfnet.runtime.run_dir import RunDir
from dndfnet.studies.grid import (
    MAX_RUNS,
    TOO_MANY,
    WHOLE,
    Axes,
    Combination,
    combinations,
    distinct,
    fixed_and_swept,
    with_values,
)

_USUAL_HEADS = ["forest", "softmax"]  # the last is the control of a head that is given alone


class _Sweep(Settings):
    sweep: FairConfig


def is_fair(arguments: Sequence[str]) -> bool:
    return any(str(each).partition("=")[0].partition(".")[0] == "sweep" for each in arguments)


@dataclass(frozen=True)
class FairSweep:
    settings: FairConfig
    seeds: list[int]  # the trials have the first
    grids: dict[str, list[Combination]]  # of each head; the first is set against each of the others
    part: slice  # this job's share of the trials

    @classmethod
    def of(cls, arguments: Sequence[str], part: slice = WHOLE) -> "FairSweep":
        settings, others = _own_settings(arguments)
        fixed, axes = fixed_and_swept(others)
        heads = _heads(fixed, axes.pop("head", []))
        fixed = [each for each in fixed if each.key_or_group != "head"]
        listed_seeds = axes.pop("seed", [])
        for key in axes:
            if key in ONE_VALUE or key == "cluster" or is_operational(key):
                raise UserError(f"sweep=fair cannot tune {key}. Give it one value.")
            if not any(_applies(key, head) for head in heads):
                raise UserError(f"{key} is not of the {' or the '.join(heads)}. Leave it out.")
        # Other heads are another sweep, with a default folder of its own.
        kind = "fair" if sorted(heads) == _USUAL_HEADS else "_".join(["fair", *sorted(heads)])
        usual = {head: distinct(fixed, [[f"head={head}"]], kind)[0].config for head in heads}
        kept = _kept_settings(usual, fixed, axes)
        usual = {head: with_values(config, kept) for head, config in usual.items()}
        equal, grids = _equal_axes(usual, fixed, axes, settings), {}
        seeds = _seeds(fixed, listed_seeds, settings.seeds)
        for head, own in equal.items():
            grid = distinct(fixed, combinations(own | {"seed": [f"seed={seeds[0]}"]}), kind)
            grids[head] = [replace(each, config=with_values(each.config, kept)) for each in grid]
        return cls(settings, seeds, grids, part)

    @property
    def config(self) -> Config:
        """What the trials share. Its run_dir is the sweep's folder."""
        return next(iter(self.grids.values()))[0].config

    @property
    def folder(self) -> Path:
        return Path(self.config.run_dir)


def _own_settings(arguments: Sequence[str]) -> tuple[FairConfig, list[str]]:
    keys = {argument.partition("=")[0] for argument in arguments if is_fair([argument])}
    own, others = take_own(arguments, keys)
    if (name := own.pop("sweep", None)) != "fair":
        wrong = f"sweep={name} is not possible" if name else f"{min(own)} needs a sweep"
        raise UserError(f"{wrong}. Give sweep=fair.")
    overrides = parse([f"{key}={value}" for key, value in own.items()], ())
    return checked(_Sweep, composed(_Sweep, overrides)).sweep, others


def _config(fixed: list[Override], *chosen: str) -> Config:
    return distinct(fixed, [chosen], "fair")[0].config


def _heads(fixed: list[Override], listed: list[str]) -> list[str]:
    given = [str(each.input_line) for each in fixed if each.key_or_group == "head"] or listed
    heads = list(dict.fromkeys(_config([], each).head for each in given))
    if len(heads) == 1:
        heads.append(_USUAL_HEADS[-1])
    if len(set(heads)) == 1:
        raise UserError("sweep=fair compares two or more different heads. Give them as head=A,B.")
    return heads or _USUAL_HEADS


def _seeds(fixed: list[Override], listed: list[str], count: int) -> list[int]:
    if len(listed) > MAX_SEEDS:
        raise UserError(f"sweep=fair takes at most {MAX_SEEDS} seeds. List fewer.")
    first = _config(fixed).seed
    listed = listed or [f"seed={first + number}" for number in range(count)]
    # Composing each one refuses a seed that is out of range now, and not after the trials.
    if len(seeds := list(dict.fromkeys(_config(fixed, seed).seed for seed in listed))) < 2:
        raise UserError("sweep=fair needs at least two different seeds.")
    return seeds


def _applies(key: str, head: str) -> bool:
    return key.partition(".")[0] not in set(head_names()) - {head}


def _kept_settings(usual: dict[str, Config], fixed: list[Override], axes: Axes) -> dict[str, Any]:
    """A sweep that has begun keeps its settings as a run does, also for its later trials."""
    kept: dict[str, Any] = {}
    for head, config in usual.items():
        runs = map(RunDir, sorted(Path(config.run_dir).glob(f"head-{head}_*")))
        if run := next((r for r in runs if r.has_trained() and r.read_config().head == head), None):
            from dndfnet.studies.sweep_dir import epochs_of  # which needs torch

            values = flatten(nested := config.model_dump(mode="json"))
            continued = with_inherited(nested | {"run_dir": str(run.path)}, fixed)
            own = flatten(continued.model_dump(mode="json"))
            if own["train.epochs"] != values["train.epochs"]:  # this trial may have been extended
                own["train.epochs"] = epochs_of(run)[0]
            # The centre of a head's rates is in the trials of the other.
            left_out = {"run_dir", "head", "seed", f"{head}.lr_multiplier", *axes}
            kept |= {key: own[key] for key in own.keys() - left_out if own[key] != values.get(key)}
    return kept


def _equal_axes(
    usual: dict[str, Config], fixed: list[Override], axes: Axes, settings: FairConfig
) -> dict[str, Axes]:
    """Each head's own axes and the shared ones, with as many rates as make the trials equal."""
    own = {
        head: {"head": [f"head={head}"]} | {key: axes[key] for key in axes if _applies(key, head)}
        for head in usual
    }
    listed = [head for head in own if f"{head}.lr_multiplier" in axes]
    rates, most = 1 if listed else settings.rates, MAX_RUNS // len(own)
    if any(math.prod(map(len, each.values())) * rates > most for each in own.values()):
        raise UserError(TOO_MANY)  # before any is composed, which takes a while
    sizes = {head: len(distinct(fixed, combinations(own[head]))) for head in own}
    trials = sizes[listed[0]] if listed else math.lcm(*sizes.values()) * rates
    if trials > most:
        raise UserError(TOO_MANY)
    for head, config in usual.items():
        rates, left = divmod(trials, sizes[head])
        if left or (head in listed and rates != 1):
            counts = " and ".join(f"{size} for the {each}" for each, size in sizes.items())
            raise UserError(
                f"A fair sweep gives all heads equally many trials, and these lists make {counts}."
                " Make them equal, or list no lr_multiplier and let the sweep choose the rates."
            )
        if head not in listed:
            key = f"{head}.lr_multiplier"
            centre = config.result_settings()[key]
            own[head][key] = [f"{key}={rate}" for rate in _rates(centre, rates, settings)]
    return own


def _rates(centre: float, count: int, settings: FairConfig) -> list[float]:
    """More than `settings.rates` values lie closer together, over the same range."""
    reach = settings.ratio ** (min(count - 1, max(settings.rates - 1, 1)) / 2)
    rates = np.geomspace(centre / reach, centre * reach, count).tolist()
    for digits in range(3, 17):
        if len(set(rounded := [float(f"{rate:.{digits}g}") for rate in rates])) == count:
            break
    return rounded
