"""The study's trials, as stages.yaml lists them."""

from dataclasses import dataclass, field
from pathlib import Path
from string import Template

import yaml


@dataclass(frozen=True)
class Stage:
    name: str
    shared: list[str]  # overrides of every trial
    trials: list[list[str]]  # each one's own, which win
    seeds: int = 0  # if any, each trial is run that often and compared with the first
    variables: dict[str, str] = field(default_factory=dict)  # what a $name stands for
    compare: bool = False  # each trial with the first, though there is one run of each

    def as_typed(self, trial: list[str]) -> list[str]:
        by_key = {override.partition("=")[0]: override for override in [*self.shared, *trial]}
        return list(by_key.values())

    def runs(self, trial: list[str]) -> list[list[str]]:
        """The overrides of each of a trial's runs."""
        overrides = [Template(each).substitute(self.variables) for each in self.as_typed(trial)]
        return [[*overrides, f"seed={seed}"] for seed in range(self.seeds)] or [overrides]


def read_stages(file: Path) -> dict[str, Stage]:
    study = yaml.safe_load(file.read_text())
    variables = {name: f"[{','.join(classes)}]" for name, classes in study["classes"].items()}
    return {
        name: Stage(
            name,
            " ".join(stage["shared"]).split(),
            [*map(str.split, stage["trials"])],
            stage.get("seeds", 0),
            variables,
            stage.get("compare", False),
        )
        for name, stage in study["stages"].items()
    }


def all_runs(stages: list[Stage]) -> list[list[str]]:
    """Each run once, though several stages may list it."""
    runs = (run for stage in stages for trial in stage.trials for run in stage.runs(trial))
    return list({frozenset(run): run for run in runs}.values())


def is_frozen(overrides: list[str]) -> bool:
    return "backbone.frozen=true" in overrides
