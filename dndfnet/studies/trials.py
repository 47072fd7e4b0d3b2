"""A fair sweep's trials: all that its folder has seen, its grid, and as many for every variant."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dndfnet.config.overrides import parse
from dndfnet.config.run import Config
from dndfnet.config.study import ONE_VALUE
from dndfnet.errors import UserError
from dndfnet.launch.run_names import folder_name
from dndfnet.runtime.identity import Identity
from dndfnet.runtime.run_dir import RunDir, runs_in
from dndfnet.studies.grid import MAX_RUNS, TOO_MANY, Combination, placed, with_values
from dndfnet.studies.search import Plan, Search, Trial, stem_of
from dndfnet.studies.variants import Variants

_OF_THE_HARDWARE = {"precision", "train.micro_batch_size"}


@dataclass(frozen=True)
class VariantTrials:
    """The trials of one variant, and how it gets a further one."""

    variants: Variants
    name: str
    configs: list[Config]

    @property
    def folders(self) -> list[str]:
        return [Path(config.run_dir).name for config in self.configs]

    def with_trial(self, config: Config) -> "VariantTrials":
        return replace(self, configs=[*self.configs, config])

    def as_planned(self, grown: set[str]) -> list[Trial]:
        """`grown` has the stems of the trials that were added for an edge, under any seed."""
        tuned, trials = self._tuned_keys(), []
        for folder, config in zip(self.folders, self.configs, strict=True):
            values = config.result_settings()
            settings = {key: values[key] for key in tuned}
            trials.append(Trial(name=folder, settings=settings, is_grown=stem_of(folder) in grown))
        return trials

    def beyond_the_edge(self, search: Search) -> Config | None:
        """A trial past the edge at which the winner lies. None if there is no such value."""
        winner = self.configs[self.folders.index(search.winner(self.name).name)]
        for key, edge in search.open_edges(self.name).items():
            tried = {self._settings(config).get(key, 0) for config in self.configs} - {None, 0}
            last, *inner = sorted(tried, reverse=edge == "highest")
            factor = self.variants.settings.ratio ** (1 if edge == "highest" else -1)
            if inner and key != winner.rate_key:  # whose gaps may have been filled
                factor = last / inner[0]
            with suppress(UserError):  # it may be past what the setting allows
                return self._new_trial(winner, key, float(f"{last * factor:.3g}"))
        return None

    def in_the_widest_gap(self) -> Config:
        """A trial of a new rate, with those of the other settings that have had the fewest."""
        key = self.configs[0].rate_key
        groups = defaultdict(list)
        for config in self.configs:
            groups[repr(self._settings(config) | {key: None})].append(config)
        group = min(groups.values(), key=len)
        rates = sorted(self._settings(config)[key] for config in group)
        above_the_only = rates[0], rates[0] * self.variants.settings.ratio**2
        gaps = [*itertools.pairwise(rates)] or [above_the_only]
        low, high = max(gaps, key=lambda gap: gap[1] / gap[0])
        rounded = (float(f"{math.sqrt(low * high):.{digits}g}") for digits in range(3, 18))
        return self._new_trial(group[0], key, next(rate for rate in rounded if low < rate < high))

    def _new_trial(self, like: Config, key: str, value: float) -> Config:
        settings = self._settings(like) | {key: value}
        keys = [*self._tuned_keys(), key]
        if self.variants.are_named:
            labels = [self.name]
        else:
            labels, keys = [], [*self.variants.values[self.name], *keys]
        labels += [f"{key}-{settings[key]}" for key in dict.fromkeys(keys) if key in settings]
        return _changed(like, settings, folder_name([*labels, f"seed-{like.seed}"]))

    def _tuned_keys(self) -> list[str]:
        values = defaultdict(set)
        for config in self.configs:
            for key, value in self._settings(config).items():
                values[key].add(repr(value))
        return [key for key in values if len(values[key]) > 1]

    def _settings(self, config: Config) -> dict[str, Any]:
        return _of_a_trial(self.variants, config)


Trials = dict[str, VariantTrials]


def trials_of(variants: Variants, holdout: Mapping[str, Any]) -> Trials:
    """The same lists before and after training starts, so that the jobs of an array agree."""
    folder = Path(variants.config.run_dir)
    ended = ended_runs(folder)  # first, since another job saves its plan before any trial
    search = Search.open(folder) if ended else None
    if search:
        _require_its_sides(variants, search)
    width = next((config.backbone.inputs for config in ended.values()), None)
    trials: Trials = {}
    taken: set[str] = set()  # folders, by the variants so far
    for name, asked in variants.grids.items():
        grid = [config.for_vectors(width) for config in placed(_with_holdout(asked, holdout))]
        earlier = _earlier(variants, name, grid[0], ended, search.plan if search else None)
        configs = _joined(variants, [old for old in earlier if old.run_dir not in taken], grid)
        taken |= {config.run_dir for config in configs}
        trials[name] = VariantTrials(variants, name, configs)

    most = max(len(of_a_variant.configs) for of_a_variant in trials.values())
    if most * len(trials) > MAX_RUNS:
        raise UserError(f"{TOO_MANY} The earlier trials in {folder} count too.")
    for name in trials:
        while len(trials[name].configs) < most:
            trials[name] = trials[name].with_trial(trials[name].in_the_widest_gap())
    return trials


def one_more_each(trials: Trials, search: Search) -> Trials | None:
    """Beyond the edge at which a winner lies, and for the others in a gap. None if none can."""
    beyond = {name: so_far.beyond_the_edge(search) for name, so_far in trials.items()}
    if not any(beyond.values()):
        return None
    return {
        name: so_far.with_trial(beyond[name] or so_far.in_the_widest_gap())
        for name, so_far in trials.items()
    }


def ended_runs(folder: Path) -> dict[str, Config]:
    """By name, the runs that have an outcome, with the epochs that they began with."""
    found = {}
    for run in map(RunDir, runs_in(folder)):
        if run.outcome_file.exists():
            config = run.read_config()
            train = config.train.model_copy(update={"epochs": run.lengths()[0]})
            found[run.path.name] = config.model_copy(update={"train": train})
    return found


def _of_a_trial(variants: Variants, config: Config) -> dict[str, Any]:
    """Its identity's settings. Another seed makes no other trial, nor does unlisted hardware."""
    left_out = {"seed", *ONE_VALUE, *(_OF_THE_HARDWARE - variants.listed_keys)}
    return {key: value for key, value in Identity(config).settings.items() if key not in left_out}


def _require_its_sides(variants: Variants, search: Search) -> None:
    for name, values in search.plan.variants.items():
        if variants.values.get(name) != values:
            raise UserError(
                f"The sweep in {search.folder} has {search.subject(name)} as a side, which this "
                "command leaves out or changes. A sweep can only gain sides, so choose another "
                "run_dir."
            )


def _with_holdout(grid: Sequence[Combination], holdout: Mapping[str, Any]) -> list[Combination]:
    given = parse([f"{key}={value}" for key, value in holdout.items()], ())
    return [
        replace(trial, fixed=trial.fixed + given, config=with_values(trial.config, holdout))
        for trial in grid
    ]


def _joined(variants: Variants, earlier: list[Config], grid: list[Config]) -> list[Config]:
    """The earlier trials, and then those of the grid that are new."""
    by_settings: dict[str, Config] = {}
    for config in earlier:
        by_settings.setdefault(repr(_of_a_trial(variants, config)), config)
    by_folder = {config.run_dir: config for config in by_settings.values()}
    for config in grid:
        # Where a folder holds other settings than the grid's, training refuses it.
        if repr(_of_a_trial(variants, config)) not in by_settings:
            by_folder[config.run_dir] = config
    return [*by_folder.values()]


def _earlier(
    variants: Variants, variant: str, usual: Config, ended: Mapping[str, Config], plan: Plan | None
) -> Iterator[Config]:
    """The variant's trials from earlier commands, with the seed of `usual`."""
    planned = {trial.name: trial for trial in plan.trials.get(variant, ())} if plan else {}
    unplanned = []
    if not plan or all(values == {"head": name} for name, values in plan.variants.items()):
        # A head's trials can be told without the plan, which may not list them all.
        unplanned = [n for n in ended.keys() - planned if ended[n].head == usual.head == variant]
    unplanned.sort(key=lambda name: (ended[name].seed != usual.seed, name))
    for name in [*planned, *unplanned]:
        if name in ended:
            settings, seed = _of_a_trial(variants, ended[name]), ended[name].seed
        else:  # it has not ended, or was removed
            assert plan
            settings, seed = _that_act(planned[name], usual), plan.seeds[0]
        hardware = _OF_THE_HARDWARE & variants.values[variant].keys() & settings.keys()
        if any(settings[key] != variants.values[variant][key] for key in hardware):
            continue  # the folder holds another side's trial
        folder = name if seed == usual.seed else f"{stem_of(name)}_seed-{usual.seed}"
        yield _changed(usual, settings, folder)


def _that_act(trial: Trial, usual: Config) -> dict[str, Any]:
    """A plan may have null for a tuned setting that is without effect in this trial."""
    known = {key: value for key, value in trial.settings.items() if value is not None}
    idle = _changed(usual, known, trial.name).idle_keys()
    return {key: value for key, value in trial.settings.items() if key not in idle}


def _changed(config: Config, settings: Mapping[str, Any], name: str) -> Config:
    """With these settings, in the sweep's folder of that name."""
    before = config.result_settings()
    changed = {key: value for key, value in settings.items() if before[key] != value}
    given = {*getattr(config, "overridden", ()), *changed}
    run_dir = str(Path(config.run_dir).with_name(name))
    return with_values(config, changed | {"run_dir": run_dir}, given)
