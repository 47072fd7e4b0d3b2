"""Settings of `sweep=fair` and of `study=NAME`, and what a study's file holds."""

import shlex
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from dndfnet.config.base import Settings, setting
from dndfnet.config.cards import known_card
from dndfnet.config.evaluation import MAX_RUNS, Name

# With several values of these, the trials would not be scored on the same samples.
ONE_VALUE = {
    "experiment",
    "data",
    "data.builtin",
    "data.classes",
    "data.first_classes",
    "data.holdout_per_class",
    "data.holdout_share",
    "data.val_per_class",
}


class FairConfig(Settings):
    rates: int = setting(
        7,
        "How many values of the head's lr_multiplier are tried, around the experiment's.",
        ge=1,
        le=50,
    )
    ratio: float = setting(3.0, "The ratio of neighbouring rates.", ge=1.1, le=100)
    growth: int = setting(
        4,
        "The most trials that each side gains while a winner lies at the edge of its grid. With "
        "0, the grids stay as given.",
        ge=0,
        le=50,
    )
    compare: tuple[str, ...] | None = setting(
        None,
        "The listed settings whose values are compared, and not tuned. By default they are all of "
        "them if you give one head, and otherwise only the head.",
    )
    variants: dict[str, str] = setting(
        {}, "Sides with names of your own, each given as sweep.variants.NAME='KEY=VALUE KEY=VALUE'."
    )
    seeds: int = setting(
        3,
        "How many runs each winner gets, with seeds that count up from `seed`. More seeds can "
        "show a smaller difference.",
        ge=2,
        le=MAX_RUNS,
    )
    holdout_share: float = setting(
        0.2,
        "The share of each class that is held out, unless you give data.holdout_per_class.",
        gt=0,
        le=0.5,
    )
    holdout_most: PositiveInt = setting(
        50000, "The most samples that are held out in all, unless you give data.holdout_per_class."
    )


class StudyConfig(Settings):
    gpu_hours: PositiveFloat | None = setting(
        None, "The budget of a study or a sweep. On CPUs, a rank counts as a GPU."
    )
    ignore_gate: bool = setting(
        False, "Goes on although the pilot's forest is dead or clearly behind its control."
    )
    card: Annotated[str, AfterValidator(known_card)] | None = setting(
        None,
        "The GPU to plan for until a speed has been measured, by default a100. You can also give "
        "it as card=NAME.",
    )
    gpus: PositiveInt | None = setting(
        None, "The GPUs of each job that has use for several. By default the study's file decides."
    )
    gpus_at_once: PositiveInt | None = setting(
        None, "The most GPUs that all the jobs of a study use at one time.", le=100_000
    )
    gpus_per_node: PositiveInt = setting(1, "The most GPUs that a job asks for on one node.")
    gpu_type: str | None = setting(
        None, "Slurm's name for the GPUs, such as the a100 in --gpus-per-node=a100:4."
    )


def _splits(text: str) -> str:
    shlex.split(text)
    return text


Words = Annotated[str, AfterValidator(_splits)]  # as on a command line
_ONLY_FOR = {
    "tuned_by": "train",
    "seeds": "train",
    "tasks": "tune",
    "gate": "tune",
    "ensemble": "score",
}


class Stage(Settings):
    """conf/study/table2.yaml explains each field."""

    kind: Literal["pack", "tune", "train", "score"] = "train"
    settings: Words = ""
    keeps: tuple[str, ...] = ()
    published: bool = False
    after: tuple[str, ...] = ()
    reads: str | None = None
    tuned_by: str | None = None
    models: tuple[str, ...] = ()
    ensemble: bool = True
    seeds: tuple[NonNegativeInt, ...] = Field((), max_length=MAX_RUNS)
    tasks: int = Field(1, ge=1, le=MAX_RUNS)
    gate: float | None = Field(None, ge=1)
    gpus: NonNegativeInt = 1
    sbatch: Words = ""

    @property
    def needs(self) -> list[str]:
        return [
            *filter(None, dict.fromkeys([*self.after, self.reads, self.tuned_by, *self.models]))
        ]

    @property
    def jobs(self) -> int:
        return len(self.seeds) or self.tasks

    def is_more_seeds_of(self, other: "Stage") -> bool:
        """As the further members of an ensemble are."""
        same = {"kind", "settings", "keeps", "published", "reads", "tuned_by"}
        is_later = min(self.seeds, default=0) > max(other.seeds, default=0)
        return is_later and self.model_dump(include=same) == other.model_dump(include=same)

    @model_validator(mode="after")
    def _suits_its_kind(self) -> Self:
        for key, kind in _ONLY_FOR.items():
            if self.kind != kind and getattr(self, key) != Stage.model_fields[key].default:
                raise ValueError(f"only a stage of kind {kind} has {key}")
        if (self.kind == "score") != bool(self.models):
            raise ValueError("a stage of kind score needs models, and no other has them")
        if self.kind != "pack" and not self.gpus:
            raise ValueError("give at least 1 as gpus, which under device=cpu counts ranks")
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("seeds names one twice")
        return self


class Row(Settings):
    stage: str
    predict: Literal["mean", "last"] | None = None  # in place of the run's network.predict
    published: float | None = None  # top-5 error
    note: str = ""


class StudyFile(Settings):
    settings: Words = ""
    scoring: Words = ""
    stages: dict[str, Stage] = Field(min_length=1, max_length=MAX_RUNS)
    rows: dict[Name, Row] = Field(min_length=1)
    differences: dict[Name, tuple[str, str]] = Field({})
    smaller: tuple[Words, ...] = Field((), max_length=MAX_RUNS)

    @property
    def pair(self) -> list[str]:
        """The stages of the difference that gives the verdict."""
        rows = next(iter(self.differences.values()), ())
        return [*dict.fromkeys(self.rows[name].stage for name in rows)]

    @property
    def verdicts_stages(self) -> list[str]:
        """The pair, with all that it waits for."""
        return [*dict.fromkeys(each for name in self.pair for each in self.lineage(name))]

    def in_order(self) -> list[str]:
        """The verdict's first, and then as in the file, with each after those that it needs."""
        names = [*self.pair, *self.stages]
        return [*dict.fromkeys(each for name in names for each in self.lineage(name))]

    def lineage(self, name: str) -> list[str]:
        """All that a stage waits for, and last the stage itself."""
        found: list[str] = []

        def visit(each: str) -> None:
            if each not in found:
                for need in self.stages[each].needs:
                    visit(need)
                found.append(each)

        visit(name)
        return found

    @model_validator(mode="after")
    def _names_lead_somewhere(self) -> Self:
        def require(name: str | None, whose: str, *kinds: str) -> None:
            suiting = [key for key, each in self.stages.items() if each.kind in kinds or not kinds]
            if name and name not in suiting:
                kind = f" of kind {' or '.join(kinds)}" if kinds else ""
                raise ValueError(f"{whose} names {name}, which is no stage{kind}")

        for name, stage in self.stages.items():
            if not (name.isidentifier() and name.isascii()) or name in ("eval", "logs", "report"):
                raise ValueError(f"a stage cannot be called {name!r}. Choose another single word")
            require(stage.reads, f"stages.{name}.reads", "pack")
            require(stage.tuned_by, f"stages.{name}.tuned_by", "tune")
            for each in stage.models:
                require(each, f"stages.{name}.models", "train")
            for each in stage.after:
                require(each, f"stages.{name}.after")
        try:
            TopologicalSorter({name: each.needs for name, each in self.stages.items()}).prepare()
        except CycleError as error:
            cycle = " → ".join(error.args[1])
            raise ValueError(f"these stages wait for each other in a cycle: {cycle}") from None
        for name, row in self.rows.items():
            require(row.stage, f"the row {name!r}", "train", "score")
        for name, pair in self.differences.items():
            if unknown := set(pair) - self.rows.keys():
                raise ValueError(f"the difference {name!r} names {min(unknown)!r}, which is no row")
        return self
