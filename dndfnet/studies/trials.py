"""A fair sweep's trials: all that its folder has seen, its grid, and as many for every variant."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from dndfnet.config.overrides import parse
from dndfnet.config.run import Config, is_operational
from dndfnet.config.study import ONE_VALUE
from dndfnet.errors import UserError
from dndfnet.launch.run_names import folder_name
from dndfnet.runtime.outcome import digest_of
from dndfnet.runtime.run_dir import RunDir, runs_in
from dndfnet.studies.grid import MAX_RUNS, TOO_MANY, placed, with_values
from dndfnet.studies.search import Plan, Search, Trial
from dndfnet.studies.variants import Variants

Trials = dict[str, list[Config]]  # of each variant


def trials_of(variants: Variants, holdout: Mapping[str, Any]) -> Trials:
    """The same lists before and after training starts, so that the jobs of an array agree."""
    folder = Path(variants.config.run_dir)
    begun = ended_runs(folder)  # first, since another job saves its plan before any trial
    stored = Search.open(folder) if begun else None
    for name, values in stored.plan.variants.items() if stored else ():
        if stored and variants.values.get(name) != values:
            raise UserError(
                f"The sweep in {folder} has {stored.subject(name)} as a side, which this command "
                "leaves out or changes. A sweep can only gain sides, so choose another run_dir."
            )
    width = next((config.backbone.inputs for config in begun.values()), None)
    given = parse([f"{key}={value}" for key, value in holdout.items()], ())
    trials = {}
    for variant, asked in variants.grids.items():
        asked = [
            replace(c, fixed=c.fixed + given, config=with_values(c.config, holdout)) for c in asked
        ]
        grid = [config.for_vectors(width) for config in placed(asked)]
        by_settings: dict[str, Config] = {}
        for config in _earlier(variant, grid[0], begun, stored.plan if stored else None):
            by_settings.setdefault(repr(_tunable(config)), config)
        by_folder = {config.run_dir: config for config in by_settings.values()}
        # Where a folder holds other settings than the grid's, training refuses it.
        by_folder |= {c.run_dir: c for c in grid if repr(_tunable(c)) not in by_settings}
        trials[variant] = list(by_folder.values())
    most = max(map(len, trials.values()))
    if most * len(trials) > MAX_RUNS:
        raise UserError(f"{TOO_MANY} The earlier trials in {folder} count too.")
    for variant, own in trials.items():
        while len(own) < most:
            own.append(_in_the_widest_gap(variants, variant, own))
    return trials


def one_more_each(variants: Variants, trials: Trials, search: Search) -> Trials | None:
    """Beyond the edge at which a winner lies, and for the others in a gap. None if none can."""
    beyond = {name: _beyond_the_edge(variants, name, own, search) for name, own in trials.items()}
    if not any(beyond.values()):
        return None
    return {
        name: [*own, beyond[name] or _in_the_widest_gap(variants, name, own)]
        for name, own in trials.items()
    }


def as_planned(configs: Sequence[Config], grown: set[str]) -> list[Trial]:
    tuned = _tuned_keys(configs)
    return [
        Trial(
            name=(name := Path(config.run_dir).name),
            settings={key: config.result_settings()[key] for key in tuned},
            digest=digest_of(config),
            is_grown=name in grown,
        )
        for config in configs
    ]


def ended_runs(folder: Path) -> dict[str, Config]:
    """By name, the runs that have an outcome, with the epochs that they began with."""
    found = {}
    for run in map(RunDir, runs_in(folder)):
        if run.outcome_file.exists():
            config = run.read_config()
            train = config.train.model_copy(update={"epochs": run.lengths()[0]})
            found[run.path.name] = config.model_copy(update={"train": train})
    return found


def _tuned_keys(trials: Sequence[Config]) -> list[str]:
    values = defaultdict(set)
    for key, value in (item for config in trials for item in _tunable(config).items()):
        values[key].add(repr(value))
    return [key for key in values if len(values[key]) > 1]


def _tunable(config: Config) -> dict[str, Any]:
    """Another seed, precision or micro-batch does not make another try."""
    left_out = {"seed", "precision", "train.micro_batch_size", *ONE_VALUE}
    settings = config.effective().items()
    return {key: value for key, value in settings if not (key in left_out or is_operational(key))}


def _earlier(
    variant: str, usual: Config, begun: Mapping[str, Config], plan: Plan | None
) -> Iterator[Config]:
    """With the seed of `usual`. The plan also knows those that were removed."""
    planned = {each.name: each for each in plan.trials.get(variant, ())} if plan else {}
    unplanned = []
    if not plan or all(values == {"head": name} for name, values in plan.variants.items()):
        # A head's trials can be told without a plan, and the first version lists only the last.
        unplanned = [n for n in begun.keys() - planned if begun[n].head == usual.head == variant]
    for name in [*planned, *sorted(unplanned, key=lambda n: (begun[n].seed != usual.seed, n))]:
        if name in begun:
            settings, seed = _tunable(begun[name]), begun[name].seed
        else:
            assert plan
            settings, seed = planned[name].settings, plan.seeds[0]
            # A plan of version 1 has null for a setting that is without effect.
            rest = _changed(usual, {k: v for k, v in settings.items() if v is not None}, name)
            settings = {k: v for k, v in settings.items() if k not in rest.idle_keys()}
        if seed != usual.seed:
            name = re.sub(r"_seed-\d+$", "", name) + f"_seed-{usual.seed}"
        yield _changed(usual, settings, name)


def _beyond_the_edge(
    variants: Variants, variant: str, trials: Sequence[Config], search: Search
) -> Config | None:
    winner = next(c for c in trials if Path(c.run_dir).name == search.winner(variant).name)
    for key, edge in search.open_edges(variant).items():
        tried = {_tunable(config).get(key) for config in trials} - {None, 0}
        last, *inner = sorted(tried, reverse=edge == "highest")  # type: ignore[type-var]
        step = variants.settings.ratio ** (1 if edge == "highest" else -1)
        if inner and key != winner.rate_key:  # whose gaps may have been filled
            step = last / inner[0]  # type: ignore[operator]
        with suppress(UserError):  # it may be past what the setting allows
            return _new_trial(variants, variant, trials, winner, key, float(f"{last * step:.3g}"))  # type: ignore[operator]
    return None


def _in_the_widest_gap(variants: Variants, variant: str, trials: Sequence[Config]) -> Config:
    """A rate, for those of the other settings that have had the fewest."""
    key, groups = trials[0].rate_key, defaultdict(list)
    for config in trials:
        groups[repr(_tunable(config) | {key: None})].append(config)
    group = min(groups.values(), key=len)
    rates = sorted(_tunable(config)[key] for config in group)
    gaps = [*itertools.pairwise(rates)] or [(rates[0], rates[0] * variants.settings.ratio**2)]
    low, high = max(gaps, key=lambda gap: gap[1] / gap[0])
    rounded = (float(f"{math.sqrt(low * high):.{digits}g}") for digits in range(3, 18))
    rate = next(rate for rate in rounded if low < rate < high)
    return _new_trial(variants, variant, trials, group[0], key, rate)


def _new_trial(
    variants: Variants, variant: str, trials: Sequence[Config], like: Config, key: str, value: float
) -> Config:
    settings = _tunable(like) | {key: value}
    named = [*([] if variants.are_named else variants.values[variant]), *_tuned_keys(trials), key]
    labels = [f"{each}-{settings[each]}" for each in dict.fromkeys(named) if each in settings]
    name = folder_name([*[variant] * variants.are_named, *labels, f"seed-{like.seed}"])
    return _changed(like, settings, name)


def _changed(config: Config, settings: Mapping[str, Any], name: str) -> Config:
    own = config.result_settings()
    changed = {key: value for key, value in settings.items() if own[key] != value}
    given = {*getattr(config, "overridden", ()), *changed}
    return with_values(
        config, changed | {"run_dir": str(Path(config.run_dir).with_name(name))}, given
    )
