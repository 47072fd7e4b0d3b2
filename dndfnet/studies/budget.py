"""What each stage will still cost, and which of them the budget pays for.

A run under way goes by its own speed. One that has not begun goes by an estimate, times the ratio
of measured to estimated hours in the study's runs that are most like it.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from dndfnet.config.run import Config
from dndfnet.runtime.run_dir import RunDir
from dndfnet.runtime.status import Status
from dndfnet.studies.schedule import jobs_in_turn, longest_chain, waits_for_gpus
from dndfnet.studies.study import Planned, Study, names_of


class Cost(NamedTuple):
    least: float = 0.0  # hours of one job, summed over the runs
    most: float = 0.0
    disk: float = 0.0  # bytes

    @classmethod
    def total(cls, costs: Iterable["Cost"]) -> "Cost":
        costs = list(costs)
        return cls(
            least=sum(cost.least for cost in costs),
            most=sum(cost.most for cost in costs),
            disk=sum(cost.disk for cost in costs),
        )

    @property
    def middle(self) -> float:
        return math.sqrt(self.least * self.most)

    def times(self, factor: float) -> "Cost":
        return Cost(factor * self.least, factor * self.most, self.disk)

    def spelt(self) -> str:
        return " to ".join(dict.fromkeys(spelt(each) for each in (self.least, self.most)))


Estimate = Callable[[str, Config], Cost]  # of one of a stage's runs


def spelt(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{round(hours, 4):.3g}"


def cost_key(name: str, config: Config) -> str:
    """Runs that differ only in seeds, rates and other real numbers cost the same."""
    settings = config.result_settings().items()
    sizes = [(k, v) for k, v in settings if k not in ("seed", "precision") and type(v) is not float]
    return f"{name}/{hashlib.sha256(repr(sizes).encode()).hexdigest()[:12]}"


class Budget:
    """As things stand when it is made. With `ranks`, all the stages run on so many, in turn."""

    def __init__(
        self, study: Study, estimate: Estimate, ranks: int | None = None, only: Sequence[str] = ()
    ) -> None:
        self.study, self.ranks, self._estimate = study, ranks, estimate
        self.left = (study.settings.gpu_hours or math.inf) - study.spent()
        self._whole_node = None if ranks else study.gpus_of_a_whole_node()
        planned = {name: study.work(name).planned() for name in only or study.file.in_order()}
        self.ended = {*filter(study.has_ended, planned)}
        self._still_needed: dict[Path, float] = {}  # GPU-hours, of each run that has a speed
        self._speeds: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
        for name, runs in planned.items():
            for run in runs:
                self._measure(name, run)
        self.is_measured = bool(self._speeds)
        self.hours = {
            name: Cost.total(self._hours(name, run) for run in runs)
            for name, runs in planned.items()
        }

    def _measure(self, name: str, run: Planned) -> None:
        if not (run.folder and RunDir(run.folder).config_file.exists()):
            return
        status = Status.of(run.folder, run.config.train)
        if status.state == "failed" and RunDir(run.folder).outcome_file.exists():
            self._still_needed[run.folder] = 0
        elif status.hours_left is not None and status.gpu_hours:
            left = self._still_needed[run.folder] = status.gpus * status.hours_left
            estimated = self.gpus(name) * self._estimate(name, run.config).middle
            used = status.gpu_hours - status.idle_gpu_hours
            self._speeds[_kind(run.config)].append((used + left, estimated))

    def _hours(self, name: str, run: Planned) -> Cost:
        cost, gpus, speeds = self._estimate(name, run.config), self.gpus(name), self._speeds
        alike = speeds.get(_kind(run.config)) or [each for own in speeds.values() for each in own]
        real = sum(hours for hours, _ in alike)
        estimated = sum(hours for _, hours in alike)
        if name in self.ended:
            return cost.times(0)
        if run.folder in self._still_needed:
            hours = self._still_needed[run.folder] / gpus
            return Cost(hours, hours, cost.disk)
        if gpus and estimated:
            hours = cost.middle * real / estimated
            cost = Cost(hours, hours, cost.disk)
        return cost if run.is_certain else cost._replace(least=0.0)

    def gpus(self, name: str) -> int:
        own = self.study.gpus(name)
        return own and (self.ranks or own)

    def gpu_hours(self, *names: str) -> Cost:
        return Cost.total(self.hours[name].times(self._allocated(name)) for name in names)

    def _allocated(self, name: str) -> int:
        """The GPUs that a job is charged for. A site that allocates whole nodes charges for all."""
        gpus = self.gpus(name)
        nodes = math.ceil(gpus / self.study.settings.gpus_per_node)
        return max(gpus, nodes * (self._whole_node or 0))

    def hours_of_a_job(self, end: str) -> dict[str, float]:
        """For each stage, by its `least`, `middle` or `most` hours."""
        stages = self.study.file.stages
        return {name: getattr(cost, end) / stages[name].jobs for name, cost in self.hours.items()}

    def purchases(self) -> list[list[str]]:
        """In the order of payment. The verdict's stages go together, with all that they need."""
        file, first = self.study.file, self.study.file.verdicts_stages
        return [*filter(None, [first]), *([name] for name in file.in_order() if name not in first)]

    def paid(self, end: str = "least") -> dict[str, float]:
        """By their `least` or their `most` hours: the stages that fit, and what each leaves."""
        left = self.left
        paid: dict[str, float] = {}
        for names in self.purchases():
            hours = getattr(self.gpu_hours(*names), end)
            needs = {need for name in names for need in self.study.needs(name)} - {*names}
            # Nothing else is bought with hours that a verdict still lacks.
            needs |= {*self.study.file.pair} - {*names}
            if {*names} <= self.ended or (hours <= left and needs <= {*paid, *self.ended}):
                left -= hours
                paid |= dict.fromkeys(names, left)
        return paid

    def objection(self, name: str) -> str | None:
        """Why the stage must not start, or go on."""
        paid, order = self.paid(), self.study.file.in_order()
        if name in paid or name in self.ended:
            return None
        names = [n for n in next(x for x in self.purchases() if name in x) if n not in self.ended]
        left = min((paid[n] for n in order[: order.index(name)] if n in paid), default=self.left)
        if (needed := self.gpu_hours(*names)).least <= left:
            return f"{names_of([name])} is not started, as the budget lacks a stage before it."
        trained = [each for each in names if self.gpus(each)]
        return (
            f"{names_of(trained)} {'are' if trained[1:] else 'is'} not started: that needs "
            f"{needed.spelt()} more GPU-hours, and study.gpu_hours="
            f"{self.study.settings.gpu_hours:g} leaves {spelt(max(left, 0))}. Raise it to go on."
        )

    def wall_clock(self, names: Iterable[str] | None = None) -> Cost:
        """Without waiting in a queue: the longest chain of jobs, or on `ranks` the stages' sum."""
        study, chosen = self.study, {*(self.hours if names is None else names)}
        if self.ranks:
            return Cost.total(self.hours[name] for name in chosen)
        tasks = {name: range(study.file.stages[name].jobs) for name in chosen - self.ended}
        waits = waits_for_gpus(study, jobs_in_turn(study, tasks), self.hours_of_a_job("middle"))
        return Cost(
            least=longest_chain(study, waits, self.hours_of_a_job("least")),
            most=longest_chain(study, waits, self.hours_of_a_job("most")),
        )


def _kind(config: Config) -> tuple[str, str]:
    return config.experiment, config.head
