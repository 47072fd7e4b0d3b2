"""From the overrides of `sweep=fair` to equally many trials of each head."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import numpy as np
from hydra.core.override_parser.types import Override

from dndfnet.cli.overrides import composed, parse, take_own
from dndfnet.cli.sweeps import (
    MAX_RUNS,
    Axes,
    Point,
    combinations,
    distinct,
    fixed_and_swept,
    placed,
)
from dndfnet.cli.validation import checked
from dndfnet.config.base import Settings
from dndfnet.config.run import Config, HeadName, flatten, is_operational
from dndfnet.config.sweep import FairConfig
from dndfnet.errors import UserError

HEADS: tuple[str, ...] = get_args(HeadName)

# With several values of these, the trials would not be scored on the same samples.
_ONE_VALUE = {
    "experiment",
    "data",
    "data.builtin",
    "data.classes",
    "data.first_classes",
    "data.holdout_per_class",
    "data.val_per_class",
}


class _Sweep(Settings):
    sweep: FairConfig


def is_fair(arguments: Sequence[str]) -> bool:
    keys = {str(argument).partition("=")[0] for argument in arguments}
    return any(key.partition(".")[0] == "sweep" for key in keys)


@dataclass(frozen=True)
class FairSweep:
    settings: FairConfig
    seeds: list[int]  # the trials have the first
    points: dict[str, list[Point]]  # of each head

    @classmethod
    def of(cls, arguments: Sequence[str]) -> "FairSweep":
        settings, others = _own_settings(arguments)
        fixed, axes = fixed_and_swept(others)
        if any(each.key_or_group == "head" for each in fixed):
            raise UserError("sweep=fair trains both heads. Leave head= out.")
        axes.pop("head", None)
        for key in axes:
            if key in _ONE_VALUE or key == "cluster" or is_operational(key):
                raise UserError(f"sweep=fair cannot tune {key}. Give it one value.")

        seeds = [_point(fixed, seed).config.seed for seed in axes.pop("seed", [])]
        first = _point(fixed).config.seed
        seeds = list(dict.fromkeys(seeds)) or list(range(first, first + settings.seeds))
        if len(seeds) < 2:
            raise UserError("sweep=fair needs at least two different seeds.")
        # Refuses a seed that is out of range now, and not after the trials.
        _point(fixed, f"seed={seeds[-1]}")
        points = {
            head: distinct(fixed, _with_seed(head, grid, seeds[0]), "fair")
            for head, grid in _equal_grids(fixed, axes, settings).items()
        }
        if sum(map(len, points.values())) > MAX_RUNS:
            raise UserError(f"A sweep can have at most {MAX_RUNS} runs. List fewer values.")
        return cls(settings, seeds, points)

    @property
    def config(self) -> Config:
        """What the trials share. Its run_dir is the sweep's folder."""
        return self.points[HEADS[0]][0].config

    @property
    def folder(self) -> Path:
        return Path(self.config.run_dir)

    def with_holdout(self) -> "FairSweep":
        """Reads the data's index, unless a hold-out was given."""
        from dndfnet.data.sets import open_images

        if self.config.data.holdout_per_class:
            return self
        sizes = np.bincount(open_images(self.config.data, "train").labels)
        count = min(
            sizes[sizes > 0].min() * self.settings.holdout_share,
            self.settings.holdout_most / len(sizes),
        )
        count = max(1, int(count))

        def held_out(point: Point) -> Point:
            data = point.config.data.model_copy(update={"holdout_per_class": count})
            given = parse([f"data.holdout_per_class={count}"], ())
            config = point.config.model_copy(update={"data": data})
            return replace(point, fixed=point.fixed + given, config=config)

        return replace(self, points={h: [*map(held_out, own)] for h, own in self.points.items()})

    def trials(self, head: str) -> list[Config]:
        return placed(self.points[head])

    def tuned(self, head: str) -> list[str]:
        """The keys in which this head's trials differ."""
        keys = (each.key_or_group for each in self.points[head][0].chosen)
        settings = [point.config.effective() for point in self.points[head]]
        return [key for key in keys if len({repr(each.get(key)) for each in settings}) > 1]


def _own_settings(arguments: Sequence[str]) -> tuple[FairConfig, list[str]]:
    keys = {argument.partition("=")[0] for argument in arguments if is_fair([argument])}
    own, others = take_own(arguments, keys)
    if (name := own.pop("sweep", None)) != "fair":
        wrong = f"sweep={name} is not possible" if name else f"{min(own)} needs a sweep"
        raise UserError(f"{wrong}. Give sweep=fair.")
    overrides = parse([f"{key}={value}" for key, value in own.items()], ())
    return checked(_Sweep, composed("sweep/fair", overrides, ())).sweep, others


def _point(fixed: list[Override], *chosen: str) -> Point:
    return distinct(fixed, [chosen], "fair")[0]


def _with_seed(head: str, grid: Axes, seed: int) -> list[tuple[str, ...]]:
    return combinations({"head": [f"head={head}"], **grid, "seed": [f"seed={seed}"]})


def _equal_grids(fixed: list[Override], axes: Axes, settings: FairConfig) -> dict[str, Axes]:
    """Each head's own axes and the shared ones, with as many rates as make the trials equal."""
    grids = {
        head: {
            key: values
            for key, values in axes.items()
            if key.partition(".")[0] not in set(HEADS) - {head}
        }
        for head in HEADS
    }
    sizes = {head: len(distinct(fixed, _with_seed(head, grids[head], 0))) for head in HEADS}
    listed = [head for head in HEADS if f"{head}.lr_multiplier" in axes]
    trials = sizes[listed[0]] if listed else math.lcm(*sizes.values()) * settings.rates
    if trials > MAX_RUNS:
        raise UserError(f"A sweep can have at most {MAX_RUNS} runs. List fewer values.")
    centres = flatten(_point(fixed).config.model_dump())
    for head in HEADS:
        rates, left = divmod(trials, sizes[head])
        if left or (head in listed and rates != 1):
            counts = " and ".join(f"{sizes[each]} for the {each}" for each in HEADS)
            raise UserError(
                f"A fair sweep gives both heads equally many trials, and these lists make {counts}."
                " Make them equal, or list no lr_multiplier and let the sweep choose the rates."
            )
        if head not in listed:
            key = f"{head}.lr_multiplier"
            grids[head][key] = [f"{key}={rate}" for rate in _rates(centres[key], rates, settings)]
    return grids


def _rates(centre: float, count: int, settings: FairConfig) -> list[float]:
    """More than `settings.rates` values lie closer together, over the same range."""
    reach = settings.ratio ** (min(count - 1, max(settings.rates - 1, 1)) / 2)
    rates = np.geomspace(centre / reach, centre * reach, count).tolist()
    for digits in range(3, 17):
        if len(set(rounded := [float(f"{rate:.{digits}g}") for rate in rates])) == count:
            break
    return rounded
