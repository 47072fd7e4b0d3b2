"""Runs that are all known at once. From overrides with several values, each setting is one."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any

from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from dndfnet.config.overrides import MAX_SWEPT, assign, parse, swept_values
from dndfnet.config.precedence import Layer, Source
from dndfnet.config.run import PATH_KEYS, Config
from dndfnet.config.validation import checked
from dndfnet.errors import UserError, counted
from dndfnet.launch.run_names import default_run_dir, folder_name, label
from dndfnet.launch.settings import run_values, with_inherited
from dndfnet.runtime.checkpoints import Checkpoint
from dndfnet.runtime.identity import Identity
from dndfnet.runtime.outcome import Outcome, record_outcome
from dndfnet.runtime.records import newest_known
from dndfnet.runtime.run_dir import OverriddenConfig, RunDir, runs_in
from dndfnet.runtime.run_state import Kind, RunState, run_state
from dndfnet.runtime.status import Status, statuses_in
from dndfnet.studies.presets import KeptPresets
from dndfnet.studies.study import WHOLE, Planned, Work

if TYPE_CHECKING:
    from dndfnet.runtime.distributed import Ranks

MAX_RUNS = MAX_SWEPT
TOO_MANY = f"A sweep can have at most {MAX_RUNS} runs. List fewer values."

Axes = dict[str, list[str]]  # for each swept key, one override a value


@dataclass
class Grid(Work):
    """The runs of `--multirun`, or of a stage with its seeds."""

    folder: Path  # with no setting swept, it holds the one run itself
    configs: list[Config]
    # If true, use the result in trial.json, even if the run was extended later.
    is_recorded: bool = False
    # The folders of those of its runs that an earlier stage wants too, and pays for.
    shared: Collection[str] = ()

    @classmethod
    def of(cls, arguments: Sequence[str]) -> "Grid":
        fixed, axes = fixed_and_swept(arguments)
        found = distinct(fixed, combinations(axes), presets=KeptPresets())
        return cls(Path(found[0].config.run_dir), placed(found))

    @classmethod
    def open(cls, folder: Path, runs: Sequence[Path]) -> "Grid":
        stored = [
            RunDir(run).read_config().model_copy(update={"run_dir": str(run)}) for run in runs
        ]
        return cls(folder, stored)

    def planned(self) -> list[Planned]:
        to_pay = [config for config in self.configs if config.run_dir not in self.shared]
        return [Planned(config, Path(config.run_dir)) for config in to_pay]

    def runs(self) -> list[Config]:
        return self.configs

    def statuses(self) -> list[Status]:
        """With those of its runs that lie in another stage's folder."""
        folders = (Path(config.run_dir) for config in self.configs)
        elsewhere = [folder for folder in folders if not folder.is_relative_to(self.folder)]
        return [status for folder in (self.folder, *elsewhere) for status in statuses_in(folder)]

    def wanted(self, part: slice = WHOLE) -> list[Config]:
        if not self.is_recorded:  # a finished run may still owe a report of its own
            return self.configs[part]
        return [config for config in self.configs[part] if not self._has_ended(config)]

    def has_ended(self) -> bool:
        return all(map(self._has_ended, self.configs))

    def progress(self) -> str:
        done = sum(map(self._has_ended, self.configs))
        return f"{done} of {counted(len(self.configs), 'run')}"

    def failures(self) -> list[str]:
        outcomes = [self._state(config).outcome for config in self.configs]
        return [
            f"{config.run_dir} did not learn. {outcome.failure}"
            for config, outcome in zip(self.configs, outcomes, strict=True)
            if outcome and outcome.failure
        ]

    def has_failed(self) -> bool:
        return len(self.failures()) == len(self.configs)

    def checkpoints(self) -> list[Checkpoint]:
        """Of the runs that have finished."""
        return [scored_checkpoint(found.run, found.outcome) for found in self._finished()]

    def digests(self) -> dict[Path, str | None]:
        """Of those checkpoints, by their runs' folders, even if they are gone."""
        digests: dict[Path, str | None] = {}
        for found in self._finished():
            outcome = found.outcome
            if outcome and outcome.weights:
                digests[found.run.path] = outcome.weights
            else:
                last = outcome.checkpoint(found.run) if outcome else newest_known(found.run)
                digests[found.run.path] = last.digest if last else None
        return digests

    def _finished(self) -> list[RunState]:
        return [found for found in map(self._state, self.configs) if found.state == "finished"]

    def check(self) -> None:
        if self.is_recorded:
            self._require_same_layout()
        require_as_wanted(self.configs, self.is_recorded)

    def _require_same_layout(self) -> None:
        """A stage's folder is either its one run, or has a run for each seed."""
        has_seeds = Path(self.configs[0].run_dir) != self.folder
        if has_seeds and RunDir(self.folder).has_trained():
            begun = "without"
        elif not has_seeds and runs_in(self.folder):
            begun = "with"
        else:
            return
        raise UserError(
            f"{self.folder} was begun {begun} a list of seeds. Move it away, or give only the "
            "study's run_dir to go on as before."
        )

    def complete(self) -> None:
        """A kill may have come between a run's last checkpoint and its trial.json."""
        if self.is_recorded:
            for config in self.configs:
                if not self._state(config).outcome and self._has_ended(config):
                    record_outcome(config)

    def perform(self, config: Config, ranks: "Ranks", stop: Event) -> bool:
        from dndfnet.launch.running import train_and_evaluate

        if self.is_recorded:
            return super().perform(config, ranks, stop)
        return train_and_evaluate(config, ranks, stop)

    def _state(self, config: Config) -> RunState:
        return run_state(Identity.of(config), as_recorded=self.is_recorded)

    def _has_ended(self, config: Config) -> bool:
        found = self._state(config)
        is_as_wanted = not found.mismatch(*_tolerated(self.is_recorded))
        return is_as_wanted and found.state in ("finished", "failed")


def _tolerated(is_recorded: bool) -> tuple[Kind, ...]:
    return ("adjusted",) if is_recorded else ("adjusted", "schedule")


def require_as_wanted(configs: Sequence[Config], as_recorded: bool) -> None:
    """A run that has had other settings, samples or steps cannot stand for the wanted one."""
    from dndfnet.inference.origin import identity_of, training_samples

    samples_of = cache(training_samples)
    for config in configs:
        if Path(config.run_dir).exists():
            wanted = identity_of(config, samples_of(config.data))
            run_state(wanted, as_recorded=as_recorded).require(*_tolerated(as_recorded))


def scored_checkpoint(run: RunDir, outcome: Outcome | None, seed: int | None = None) -> Checkpoint:
    """The one with which the run ended in its study."""
    found = outcome.checkpoint(run) if outcome else newest_known(run)
    if not found or seed not in (None, found.config.seed):
        raise UserError(
            f"{run.path} no longer has the checkpoint that the sweep or study made, nor its "
            "results. Restore it, or move that folder out and repeat the training command."
        )
    return found


def fixed_and_swept(arguments: Sequence[str]) -> tuple[list[Override], Axes]:
    overrides = parse(arguments, PATH_KEYS)
    fixed = [each for each in overrides if not each.is_sweep_override()]
    return fixed, {o.key_or_group: _axis(o, fixed) for o in overrides if o.is_sweep_override()}


def combinations(axes: Axes) -> list[tuple[str, ...]]:
    found = list(itertools.islice(itertools.product(*axes.values()), MAX_RUNS + 1))
    if len(found) > MAX_RUNS:
        raise UserError(TOO_MANY)
    return found


def _axis(override: Override, fixed: list[Override]) -> list[str]:
    try:
        values = list(itertools.islice(swept_values(override, fixed), MAX_RUNS + 1))
    except (HydraException, ValueError) as error:
        raise UserError(f"Cannot sweep {override.input_line}: {error}") from error
    if len(values) > MAX_RUNS:
        raise UserError(TOO_MANY)
    if not values:
        hint = " A range leaves out its end." if "range(" in str(override.input_line) else ""
        raise UserError(f"{override.input_line} has no values.{hint}")
    return [f"{override.get_key_element()}={value}" for value in values]


@dataclass(frozen=True)
class Combination:
    """One value of each swept setting, before it has a folder."""

    fixed: list[Override]
    chosen: list[Override]
    config: Config  # its run_dir is the sweep's folder
    prefix: str = ""

    def names(self) -> tuple[str, str, str]:
        """For its folder: without the idle settings, with them, and with data.root in full."""
        idle = self.config.idle_keys()
        start = [self.prefix] if self.prefix else []
        acting = [override for override in self.chosen if override.key_or_group not in idle]
        in_full = [f"{override.key_or_group}-{override.value()}" for override in self.chosen]
        short = folder_name([*start, *map(label, acting)])
        usual = folder_name([*start, *map(label, self.chosen)])
        full = folder_name([*start, *in_full])
        return short or usual, usual, full

    def holds(self, name: str) -> bool | None:
        """Whether that folder has this run, or None if it has no run."""
        if not (run := RunDir(Path(self.config.run_dir, name))).config_file.exists():
            return None
        # Only a swept data.root is shortened in a name, which may then stand for another.
        if not any(each.key_or_group == "data.root" for each in self.chosen):
            return True
        root = run.read_config().data.root
        return root == self.config.data.root or not Path(root or "").exists()  # it may have moved


def distinct(
    fixed: list[Override],
    choices: Iterable[Sequence[str]],
    *,
    kind: str = "sweep",
    unnamed: Sequence[Override] = (),
    prefix: str = "",
    presets: KeptPresets | None = None,
) -> list[Combination]:
    """The first of each set of combinations that differ only in settings without effect.

    The `unnamed` overrides are in no folder's name, where the `prefix` stands for them.
    """
    found: dict[str, Combination] = {}
    for choice in choices:
        chosen = parse(choice, PATH_KEYS)
        overrides = [*fixed, *unnamed, *chosen]
        values = run_values(overrides)
        folder = values["run_dir"] or default_run_dir(f"{kind}_{values['experiment']}", fixed)
        if presets and (kept := presets.values(folder, overrides)):
            values = run_values(overrides, Layer(Source.BEGUN_WITH, kept))
        config = checked(Config, values | {"run_dir": folder})
        # A grid may also list how or where its runs are carried out, which no identity holds.
        run = repr(config.effective())
        found.setdefault(run, Combination([*fixed, *unnamed], chosen, config, prefix))
    return list(found.values())


def with_values(config: Config, values: Mapping[str, Any], given: Iterable[str] = ()) -> Config:
    """A checked copy with these values, by dotted key."""
    nested = config.model_dump(mode="json")
    for key, value in values.items():
        assign(nested, key, value)
    return checked(OverriddenConfig, nested | {"overridden": sorted(given)})


def placed(grid: Sequence[Combination]) -> list[Config]:
    """Gives each combination its folder, and what a run that has begun there keeps."""
    # A sweep that was begun with other axes may have the run under a longer name.
    begun = [next(filter(run.holds, run.names()), None) for run in grid]
    wanted = [name or run.names()[0] for name, run in zip(begun, grid, strict=True)]
    claims = Counter(zip((run.config.run_dir for run in grid), wanted, strict=True))
    configs: dict[str, Config] = {}
    for run, has_begun, name in zip(grid, begun, wanted, strict=True):
        folder = run.config.run_dir
        is_anothers = claims[folder, name] > 1 or run.holds(name) is False
        if is_anothers and not has_begun:
            name = run.names()[-1]
        run_dir = str(Path(folder, name))
        if run_dir in configs:
            raise UserError(f"Two runs of this sweep would share {run_dir}. Give another run_dir.")
        values = run.config.model_dump(mode="json") | {"run_dir": run_dir}
        configs[run_dir] = with_inherited(values, run.fixed + run.chosen)
    return list(configs.values())
