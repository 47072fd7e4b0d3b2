"""What a study will need, by a card's data sheet: hours, disk and the resources of each job."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from shlex import join, split
from tempfile import gettempdir
from typing import NamedTuple

from dndfnet.config.cards import CARDS, Card
from dndfnet.config.run import Config, differences
from dndfnet.planning.forecast import COMPILING_IS_NOT_COUNTED, Forecast
from dndfnet.planning.shapes import GIB
from dndfnet.planning.timing import IMAGENET_FILE_BYTES, loading_rate, scoring_seconds
from dndfnet.reports.cautions import listing
from dndfnet.reports.table import Cell, Table
from dndfnet.studies.budget import Budget, Cost, cost_key, spelt
from dndfnet.studies.staged import StagedStudy, of_stage
from dndfnet.studies.study import Study, names_of
from dndfnet.studies.study_file import aim_of

_A_CORE = Card("core of a CPU", (0, 0), 1e6, 20, float32=0.15, tf32=0.15, bfloat16=0.15)
_CPUS_A_GPU, _GB_A_GPU, _GB_A_NODE = 6, 24, 24
_SHORTEST_JOB, _LONGEST_JOB = 2, 24  # hours; a job that needs more requeues itself


class Resources(NamedTuple):
    """Of one job."""

    nodes: int
    gpus_a_node: int  # under device=cpu, ranks
    cpus_a_rank: int
    gb_a_node: int
    hours: int

    @classmethod
    def of(cls, study: Study, gpus: int, workers: int = 0, hours: float = 0) -> "Resources":
        each = min(gpus, study.settings.gpus_per_node)
        cpus, memory = _CPUS_A_GPU if gpus else workers or 1, _GB_A_NODE + _GB_A_GPU * (each or 1)
        limit = min(max(math.ceil(1.25 * hours), _SHORTEST_JOB), _LONGEST_JOB)
        return cls(gpus // each if gpus else 1, each, cpus, memory, limit)


class Planner:
    """With `ranks`, all the stages run on so many, and not each in a job of its own."""

    def __init__(self, study: Study, ranks: int | None = None, on_cpu: bool | None = None) -> None:
        self.study, self.ranks = study, ranks
        self._on_cpu = study.config.device == "cpu" if on_cpu is None else on_cpu
        name = study.settings.card
        self.card = CARDS[name] if name else _A_CORE if self._on_cpu else CARDS["a100"]
        self.estimates: dict[str, Cost] = {}
        self._forecasts: dict[str, Forecast] = {}

    def budget(self) -> Budget:
        return Budget(self.study, self._estimate, self.ranks)

    def resources(self, name: str, budget: Budget) -> Resources:
        hours = budget.hours_of_a_job("most")[name]
        workers = self.study.configs(name)[0].data.workers
        return Resources.of(self.study, self.study.gpus(name), workers, hours)

    def faults(self, budget: Budget) -> Iterator[str]:
        """Why the study should not begin at all."""
        study = self.study
        for name, stage in study.file.stages.items():
            if study.settings.card and stage.kind in ("tune", "train"):
                forecasts = (self._forecast(name, config) for config in study.configs(name))
                if large := next((each for each in forecasts if each.is_too_large), None):
                    yield (
                        f"{names_of([name])} does not fit in the memory of {large.source}. "
                        f"{large.plan.advice(large.limit)}"
                    )
        wanted = {row.stage for row in study.file.rows.values()} or {*study.file.stages}
        if study.file.pair and not {*study.file.pair} <= budget.paid().keys():
            yield self._what_buys_a_verdict(budget)
        elif not wanted & budget.paid().keys():
            least = min(budget.gpu_hours(*study.file.lineage(name)).least for name in wanted)
            what = (
                "no row of the table: the cheapest" if study.file.rows else "too little: the sweep"
            )
            yield (
                f"study.gpu_hours={study.settings.gpu_hours:g} pays for {what} takes at least "
                f"{spelt(study.spent() + least)} GPU-hours. {self._basis(budget)}"
            )

    def text(self, budget: Budget) -> str:
        """For an application for hours."""
        study, has_stages = self.study, isinstance(self.study, StagedStudy)
        paid = budget.paid()
        wall = budget.wall_clock(paid or None)
        parts = [self._hours(budget).text(), self._basis(budget)]
        if has_stages and not self.ranks:
            parts = [self._jobs(budget).text(), *self._about_the_jobs(), "", *parts]
        configs = [study.configs(name)[0] for name in budget.hours]
        if not budget.is_measured and any(config.backbone.compile for config in configs):
            parts.append(COMPILING_IS_NOT_COUNTED)
        part = (
            "the stages that it pays for take" if 0 < len(paid) < len(budget.hours) else "it takes"
        )
        parts.append(f"Without waiting in a queue, {part} {wall.spelt()} hours on the clock.")
        if study.settings.gpu_hours and study.file.pair and {*study.file.pair} <= paid.keys():
            parts.append(self._what_buys_a_verdict(budget))
        if isinstance(study, StagedStudy):
            parts += [*_reach_of_overrides(study), *_about_the_verdict(study)]
        return "\n".join(parts)

    def _jobs(self, budget: Budget) -> Table:
        rows: list[list[Cell]] = []
        for name in budget.hours:
            stage, own = self.study.file.stages[name], self.resources(name, budget)
            precision = "" if stage.kind == "pack" else self.study.configs(name)[0].precision
            cpus = own.nodes * max(own.gpus_a_node, 1) * own.cpus_a_rank
            gpus = own.nodes * own.gpus_a_node
            rows.append([name, stage.jobs, own.nodes, gpus, cpus, own.gb_a_node])
            rows[-1] += [f"{own.hours}:00:00", precision]
        columns = [
            "Stage",
            "Jobs",
            "Nodes a job",
            "Ranks a job" if self._on_cpu else "GPUs a job",
            "CPUs a job",
            "GB a node",
            "--time",
        ]
        return Table("jobs", "", [*columns, "Precision"], rows)

    def _about_the_jobs(self) -> Iterator[str]:
        study, most = self.study, self.study.settings.gpus
        if most and most > 1 and (single := [n for n in study.file.stages if study.gpus(n) == 1]):
            yield (
                f"The jobs of {listing(single)} take one GPU each, as their batches are too small "
                "to gain from more. stages.NAME.gpus=2 gives a stage study.gpus too."
            )
        if most and (used := max(map(study.gpus, study.file.stages))) not in (most, 1):
            yield f"A job takes {used} of the {most} GPUs, as all its nodes need the same number."
        for name, stage in study.file.stages.items():
            if stage.reads and isinstance(study, StagedStudy) and not study.reads_a_pack(name):
                yield f"The stage {name} reads the original files, as the pack has other pixels."

    def _hours(self, budget: Budget) -> Table:
        study, paid, sure = self.study, budget.paid(), budget.paid("most")
        rows: list[list[Cell]] = []
        for name, hours in budget.hours.items():
            cost = budget.gpu_hours(name)
            answer = "yes" if name in sure else "at the low estimate" if name in paid else "no"
            answer = "done" if name in budget.ended else answer if study.settings.gpu_hours else ""
            runs = sum(each.is_certain for each in study.work(name).planned())
            clock = hours.times(1 / (1 if self.ranks else study.file.stages[name].jobs)).spelt()
            is_trained = study.file.stages[name].kind in ("train", "tune")
            rows.append(
                [name or "sweep", runs if is_trained else None, *_cells(cost), clock, answer]
            )
        if rows[1:]:
            rows.append(["In all", None, *_cells(budget.gpu_hours(*budget.hours)), "", ""])
        columns = ["Stage", "Runs", "GPU-hours, least", "most", "Disk, GiB", "Hours on the clock"]
        return Table("plan", "", [*columns, "Within the budget"], rows)

    def _basis(self, budget: Budget) -> str:
        if budget.is_measured:
            return (
                "The hours are those still to come, corrected by the speed that was measured. "
                f"{spelt(self.study.spent())} GPU-hours are spent."
            )
        hint = "" if self.study.settings.card else " Name your GPU as card=NAME."
        return f"The hours are estimates for the {self.card.name}, not measurements.{hint}"

    def _what_buys_a_verdict(self, budget: Budget) -> str:
        study, names = self.study, self.study.file.verdicts_stages
        needed, limit = budget.gpu_hours(*names), study.settings.gpu_hours
        left = spelt(max(budget.left, 0))
        needs = f"the stages {listing(names)} need {needed.spelt()} GPU-hours; {left} are left."
        if needed.most <= budget.left:
            return f"The budget buys the verdict: {needs}"
        if needed.least <= budget.left:
            words = (
                f"The budget buys the verdict only at the low end of the estimate: {needs} The "
                f"stages {listing(study.file.pair)} start only if, at the speed that has been "
                "measured by then, the budget pays for both."
            )
        else:
            words = f"study.gpu_hours={limit:g} buys no verdict: {needs}"
        return f"{words} {self._offer(max(budget.left, 0))}".strip()

    def _offer(self, hours: float) -> str:
        """The largest of the file's smaller versions that is sure to fit."""
        if not isinstance(study := self.study, StagedStudy):
            return ""
        nowhere, versions = Path(gettempdir(), "dndfnet-unbegun"), {}
        for words in study.file.smaller:
            version = study.with_overrides(split(words), nowhere)
            undoes_no_override = version.overrides.items() >= study.overrides.items()
            has_the_precision = getattr(self.card, version.overrides.get("precision", "float32"))
            if undoes_no_override and has_the_precision:
                versions[join(split(words))] = version

        @cache
        def needed(words: str) -> Cost:
            planner = Planner(versions[words], self.ranks, self._on_cpu)
            stages = versions[words].file.verdicts_stages
            return Budget(planner.study, planner._estimate, self.ranks, stages).gpu_hours(*stages)

        listed = [*versions]
        place = bisect_left(listed, True, key=lambda words: needed(words).most <= hours)
        if place == len(listed):
            return f"The smallest version needs {needed(listed[-1]).spelt()}." if listed else ""
        offered = listed[place]
        text = ""
        comparable = [w for w in listed if not any(map(versions[w].changes, study.file.pair))]
        if comparable and offered not in comparable and needed(comparable[-1]).least <= hours:
            cheapest = comparable[-1]
            text += f"A comparable verdict may still fit, as it needs {needed(cheapest).spelt()} "
            text += f"with `{cheapest}`. "
        text += "Of the study's smaller versions, the largest that is sure to fit needs "
        text += needed(offered).spelt()
        if offered not in comparable:
            text += ", and is not comparable with the paper"
        text += ". For it, add these overrides"
        if study.spent():
            text += ", with a new run_dir"
        return f"{text}:\n  {offered}"

    def _forecast(self, name: str, config: Config) -> Forecast:
        study = self.study
        if models := study.file.stages[name].models:
            name = next((each for each in models if config in study.configs(each)), models[0])
        if (key := cost_key(name, config)) not in self._forecasts:
            packed = study.reads_a_pack(name) if isinstance(study, StagedStudy) else None
            gpus = self.ranks or study.gpus(name) or 1
            with of_stage(name) if name else nullcontext():
                self._forecasts[key] = Forecast(
                    config, gpus, self.card, packed, study.settings.gpus_per_node
                )
        return self._forecasts[key]

    def _estimate(self, name: str, config: Config) -> Cost:
        if (key := cost_key(name, config)) not in self.estimates:
            self.estimates[key] = self._by_the_data_sheet(name, config)
        return self.estimates[key]

    def _by_the_data_sheet(self, name: str, config: Config) -> Cost:
        study, forecast = self.study, self._forecast(name, config)
        kind, plan = study.file.stages[name].kind, forecast.plan
        if kind == "pack":
            images = plan.shapes.images + forecast.held_out
            hours = (
                images
                / loading_rate(config.data, forecast.file_bytes or IMAGENET_FILE_BYTES)
                / 3600
            )
            return Cost(hours, 3 * hours, images * 3 * config.data.image_size**2)
        if kind == "score" and isinstance(study, StagedStudy):
            crops = forecast.held_out * study.scoring(name).settings.crops
            seconds = Cost(*scoring_seconds(plan.shapes, self.card, crops))
            return seconds.times(plan.sampler.ranks / (self.ranks or study.gpus(name)) / 3600)
        return Cost(*forecast.hours, plan.checkpoint_bytes * plan.checkpoints_kept)


def _cells(cost: Cost) -> list[Cell]:
    return [float(cost.least), float(cost.most), cost.disk / GIB]


def _reach_of_overrides(study: StagedStudy) -> Iterator[str]:
    trained = [name for name, each in study.file.stages.items() if each.kind != "score"]
    for typed, value in study.overrides.items():
        if typed in study.shaping_overrides():
            key = aim_of(typed)[1]
            reached = [
                name
                for name, stage in study.file.stages.items()
                if typed in study.keys_reaching(name)
                and (stage.kind != "pack" or key.startswith("data"))
                and (stage.kind == "tune" or not key.startswith("sweep."))
                and any(key not in config.idle_keys() for config in study.configs(name))
            ]
            where = "every stage" if {*trained} <= {*reached} else ", ".join(reached) or "no stage"
            yield f"{typed}={value} reaches {where}."
        elif stage_name := aim_of(typed)[0]:
            yield f"{typed}={value} reaches {stage_name}."


def _about_the_verdict(study: StagedStudy) -> Iterator[str]:
    pair = study.file.pair
    given = {key for name in pair for key in study.reaching(name)} - {"head", "seed"}
    configs = [study.configs(name)[0] for name in pair]
    if unequal := configs[1:] and sorted(given & differences(*configs).keys()):
        yield (
            f"The stages {listing(pair)} now differ in {listing(unequal)}, so the verdict would "
            "not be on the heads alone. An override that names no stage changes both."
        )
    published = {row.stage for row in study.file.rows.values() if row.published}
    if any(study.changes(name) for name in pair if name in published):
        yield "With these overrides, the errors are not comparable with the paper's."
