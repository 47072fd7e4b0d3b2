"""From the overrides of `sweep=fair` to its variants, each with a grid of the same size."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from hydra.core.override_parser.types import Override

from dndfnet.config.evaluation import MAX_RUNS as MAX_SEEDS
from dndfnet.config.run import Config, as_typed, flatten, is_operational
from dndfnet.config.study import ONE_VALUE, FairConfig
from dndfnet.errors import UserError
from dndfnet.launch.continuing import keys_of
from dndfnet.launch.run_names import folder_name
from dndfnet.launch.settings import group_settings
from dndfnet.runtime.identity import Identity
from dndfnet.runtime.run_dir import RunDir, runs_in
from dndfnet.studies.grid import (
    MAX_RUNS,
    TOO_MANY,
    Axes,
    Combination,
    combinations,
    distinct,
    fixed_and_swept,
)
from dndfnet.studies.presets import KeptPresets
from dndfnet.studies.search import Search

_USUAL_HEADS = ["forest", "softmax"]  # the last is the control of a variant that is given alone
_NAMED = "sweep.variants."
_NO_EFFECT = (
    "whatever sets them apart has no effect here, given the head and the other settings. Compare "
    "a setting that has one."
)


@dataclass(frozen=True)
class Variant:
    values: dict[str, Any]  # the settings that set it apart
    overrides: list[
        Override
    ]  # a named variant's, which its name stands for in those of its folders
    axes: Axes  # what is tuned, after any settings that name it
    prefix: str = ""


@dataclass(frozen=True)
class Variants:
    """The first is set against each of the others."""

    settings: FairConfig
    sets_growth: bool  # or else a sweep that has begun keeps its own
    seeds: list[int]  # the trials have the first
    values: dict[str, dict[str, Any]]
    are_named: bool
    grids: dict[str, list[Combination]]
    listed_keys: set[str]  # of the settings that are tuned, or that set a variant apart

    @classmethod
    def of(cls, arguments: Sequence[str], presets: KeptPresets) -> "Variants":
        settings, named, others = _own_settings(arguments)
        fixed, axes = fixed_and_swept(others)
        if len(listed_seeds := axes.pop("seed", [])) > MAX_SEEDS:
            raise UserError(f"sweep=fair takes at most {MAX_SEEDS} seeds. List fewer.")
        if named:
            variants = _named(named, fixed, axes)
        else:
            variants = _cells(fixed, axes, settings.compare)
            fixed = [each for each in fixed if each.key_or_group != "head"]
        # Other variants are another sweep, with a default folder of its own.
        is_usual = sorted(variants) == _USUAL_HEADS and not named
        kind = "fair" if is_usual else folder_name(["fair", *sorted(variants)])

        def grid(name: str, axes: Axes) -> list[Combination]:
            variant = variants[name]
            return distinct(
                fixed,
                combinations(axes),
                kind=kind,
                unnamed=variant.overrides,
                prefix=variant.prefix,
                presets=presets,
            )

        usual = {}  # each variant's one run, if nothing were tuned
        for name, variant in variants.items():
            naming = {key: axis for key, axis in variant.axes.items() if key in variant.values}
            usual[name] = grid(name, naming)[0]
        configs = {name: run.config for name, run in usual.items()}
        for key in axes.keys() | {key for variant in variants.values() for key in variant.axes}:
            _require_tunable(key, [*configs.values()])
        tuned = {name: _of_its_head(variants[name].axes, configs[name]) for name in variants}
        most = _most(tuned, configs, settings)
        if any(math.prod(map(len, of_one.values())) > most for of_one in tuned.values()):
            raise UserError(TOO_MANY)  # before any is composed, which takes a while

        sizes = {name: len(grid(name, tuned[name])) for name in variants}
        seeds = _seeds(fixed, listed_seeds, settings.seeds)
        grids = {}
        for name, count in _counts_of_rates(configs, tuned, sizes, settings).items():
            key = configs[name].rate_key
            if key not in tuned[name]:
                rates = _rates(usual[name], name, count, settings, presets)
                tuned[name][key] = [f"{key}={rate}" for rate in rates]
            grids[name] = grid(name, tuned[name] | {"seed": [f"seed={seeds[0]}"]})
        sets_growth = any(str(each).lstrip("+").startswith("sweep.growth=") for each in arguments)
        values = {name: each.values for name, each in variants.items()}
        listed = {key for each in variants.values() for key in (*each.values, *each.axes)}
        return cls(settings, sets_growth, seeds, values, bool(named), grids, listed)

    def require_different(self, width: int | None) -> None:
        """Refuses two variants that have the same runs. `width` is the data's, if it is vectors."""
        by_runs: dict[frozenset[str], str] = {}
        for name, grid in self.grids.items():
            identities = [Identity(trial.config.for_vectors(width)) for trial in grid]
            runs = frozenset(repr(identity.settings) for identity in identities)
            if (twin := by_runs.setdefault(runs, name)) != name:
                raise UserError(f"The sides {twin} and {name} are one run: {_NO_EFFECT}")

    @property
    def config(self) -> Config:
        """What the trials share. Its run_dir is the sweep's folder."""
        return next(iter(self.grids.values()))[0].config


def _own_settings(arguments: Sequence[str]) -> tuple[FairConfig, dict[str, str], list[str]]:
    """The sweep's settings, its named variants, and the other overrides."""
    named, rest = {}, []
    for argument in arguments:
        key, _, value = argument.lstrip("+").partition("=")
        if key.startswith(_NAMED):
            is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
            named[key.removeprefix(_NAMED)] = value[1:-1] if is_quoted else value
        else:
            rest.append(argument)
    settings, kind, others = group_settings(FairConfig, "sweep", rest)
    if kind != "fair":
        wrong = f"sweep={kind} is not possible" if kind else "The sweep.* settings need a sweep"
        raise UserError(f"{wrong}. Give sweep=fair.")
    if settings.variants:
        raise UserError(f"Give each variant by itself, as in {_NAMED}soft='forest.max_norm=1'.")
    return settings, named, others


def _named(named: dict[str, str], fixed: list[Override], axes: Axes) -> dict[str, Variant]:
    if len(named) < 2:
        raise UserError(f"sweep=fair compares two or more variants. Add one, as in {_NAMED}stock=")
    if "head" in axes:
        raise UserError("With named variants, give each its head, and not a list of heads to all.")
    variants = {}
    for name, text in named.items():
        if not (name.isidentifier() and name.isascii()):
            raise UserError(f"A variant cannot be called {name!r}. Give one word.")
        try:
            overrides, swept = fixed_and_swept(shlex.split(text))
        except ValueError as error:
            raise UserError(f"Cannot read {_NAMED}{name}: {error}.") from error
        keys = {override.key_or_group for override in overrides}
        for key in keys | swept.keys():
            if key in (*ONE_VALUE, "seed", "cluster") or is_operational(key):
                raise UserError(f"All variants must share {key}. Take it out of {_NAMED}{name}.")
        shared = {key: values for key, values in axes.items() if key not in keys}
        config = distinct(fixed, [[]], unnamed=overrides)[0].config
        values = {key: flatten(config.model_dump(mode="json")).get(key) for key in sorted(keys)}
        variants[name] = Variant({"head": config.head} | values, overrides, shared | swept, name)
    return variants


def _cells(fixed: list[Override], axes: Axes, compared: Sequence[str] | None) -> dict[str, Variant]:
    """One for each head, and for each combination of the `compared` settings that it has."""
    given = [str(each.input_line) for each in fixed if each.key_or_group == "head"]
    heads = axes.pop("head", given) or [f"head={each}" for each in _USUAL_HEADS]
    if compared is None:  # one head's lists can only be meant to be compared
        compared = [key for key in axes if given and not key.endswith(".lr_multiplier")]
    if missing := [key for key in compared if key not in (*axes, "head")]:
        raise UserError(f"sweep.compare names {missing[0]}, so give it several values.")
    sides = {"head": heads} | {key: axes[key] for key in compared if key != "head"}
    others = [each for each in fixed if each.key_or_group != "head"]
    cells = distinct(others, combinations(sides))
    if len(cells) == 1 and (listed := [key for key in compared if key != "head"]):
        raise UserError(f"The sides of {' and '.join(listed)} are one run: {_NO_EFFECT}")
    if len(cells) == 1:
        cells = distinct(others, combinations(sides | {"head": [*heads, "head=softmax"]}))
    if len(cells) == 1:
        raise UserError("sweep=fair compares two or more different heads. Give them as head=A,B.")
    variants = {}
    for cell in cells:
        effective = cell.config.effective()
        chosen = {o.key_or_group: [str(o.input_line)] for o in cell.chosen}
        values = {key: effective[key] for key in chosen if key in effective}
        tuned = {key: each for key, each in axes.items() if key not in chosen}
        traits = (f"{key}={as_typed(value)}" for key, value in values.items() if key != "head")
        name = " ".join([cell.config.head, *traits])
        variants[name] = Variant(values, [], {key: chosen[key] for key in values} | tuned)
    return variants


def _require_tunable(key: str, configs: Sequence[Config]) -> None:
    if key in ONE_VALUE or key == "cluster" or is_operational(key):
        raise UserError(f"sweep=fair cannot tune {key}. Give it one value.")
    if all(config.is_of_another_head(key) for config in configs):
        heads = " or the ".join(dict.fromkeys(config.head for config in configs))
        raise UserError(f"{key} is not of the {heads}. Leave it out.")


def _seeds(fixed: list[Override], listed: list[str], count: int) -> list[int]:
    def seed(*chosen: str) -> int:
        return distinct(fixed, [chosen])[0].config.seed

    first = seed()
    listed = listed or [f"seed={first + number}" for number in range(count)]
    # Composing each one refuses a seed that is out of range now, and not after the trials.
    if len(seeds := list(dict.fromkeys(map(seed, listed)))) < 2:
        raise UserError("sweep=fair needs at least two different seeds.")
    return seeds


def _of_its_head(axes: Axes, config: Config) -> Axes:
    return {key: axis for key, axis in axes.items() if not config.is_of_another_head(key)}


def _most(axes: dict[str, Axes], configs: dict[str, Config], settings: FairConfig) -> float:
    """The most combinations that one variant may have, before its rates."""
    lists_rates = any(configs[name].rate_key in axes[name] for name in axes)
    return MAX_RUNS // len(axes) / (1 if lists_rates else settings.rates)


def _counts_of_rates(
    configs: dict[str, Config], axes: dict[str, Axes], sizes: dict[str, int], settings: FairConfig
) -> dict[str, int]:
    """How many rates each variant needs for all to have equally many trials."""
    listed = [name for name, config in configs.items() if config.rate_key in axes[name]]
    trials = sizes[listed[0]] if listed else math.lcm(*sizes.values()) * settings.rates
    if trials > MAX_RUNS // len(configs):
        raise UserError(TOO_MANY)
    if any(trials % size for size in sizes.values()) or any(sizes[n] != trials for n in listed):
        counts = " and ".join(f"{size} for the {name}" for name, size in sizes.items())
        raise UserError(
            f"A fair sweep gives all sides equally many trials, and these lists make {counts}. "
            "Make them equal, or list no lr_multiplier and let the sweep choose the rates."
        )
    return {name: trials // size for name, size in sizes.items()}


def _rates(
    usual: Combination, variant: str, count: int, settings: FairConfig, presets: KeptPresets
) -> list[float]:
    """Around the rate that the command gives, or else the one that the sweep's presets had."""
    config, overrides = usual.config, usual.fixed + usual.chosen
    key = config.rate_key
    rates = _around(config.result_settings()[key], count, settings)
    if key in keys_of(overrides) or presets.is_known(key, config.run_dir, overrides):
        return rates
    # Each run was given its rate, so only the first grid says where its centre was.
    earlier = _first_rates(Path(config.run_dir), variant, key)
    if not earlier or {*rates} <= earlier:
        return rates
    rates = _around(math.sqrt(min(earlier) * max(earlier)), count, settings)
    # The earlier rates were rounded, and so is a centre that is worked out from them.
    return [next((old for old in earlier if math.isclose(old, r, rel_tol=0.01)), r) for r in rates]


def _first_rates(folder: Path, variant: str, key: str) -> set[float]:
    """Those of a sweep that has begun, without the ones that it has grown by."""
    search = Search.open(folder)
    if not (search and any(RunDir(run).has_trained() for run in runs_in(folder))):
        return set()
    rates = set()
    for trial in search.plan.trials.get(variant, ()):
        run = RunDir(folder / trial.name)
        if trial.is_grown:
            continue
        if key in trial.settings:
            rates.add(trial.settings[key])
        elif run.config_file.exists():
            rates.add(run.read_config().result_settings()[key])
    return rates


def _around(centre: float, count: int, settings: FairConfig) -> list[float]:
    """More than `settings.rates` values lie closer together, over the same range."""
    reach = settings.ratio ** (min(count - 1, max(settings.rates - 1, 1)) / 2)
    rates = np.geomspace(centre / reach, centre * reach, count).tolist()
    for digits in range(3, 17):
        if len(set(rounded := [float(f"{rate:.{digits}g}") for rate in rates])) == count:
            break
    return rounded
