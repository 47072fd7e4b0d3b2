"""The study's trials, as stages.yaml lists them."""

from dataclasses import dataclass, field
from pathlib import Path
from string import Template

import yaml
from pydantic import BaseModel, ValidationError

from dndfnet.errors import UserError
from dndfnet.studies.grid import combinations, fixed_and_swept


@dataclass(frozen=True)
class Stage:
    name: str
    shared: list[str]  # overrides of every trial
    trials: list[list[str]]  # each one's own, which win
    seeds: int = 0  # if any, each trial is run that often and compared with the first
    variables: dict[str, str] = field(default_factory=dict)  # what a $name stands for
    compare: bool = False  # each trial with the first, though there is one run of each
    figure: list[str] = field(default_factory=list)  # its trials' names, if they are to be drawn

    def as_typed(self, trial: list[str]) -> list[str]:
        by_key = {override.partition("=")[0]: override for override in [*self.shared, *trial]}
        return list(by_key.values())

    def runs(self, trial: list[str]) -> list[list[str]]:
        """The overrides of each of a trial's runs."""
        overrides = [Template(each).substitute(self.variables) for each in self.as_typed(trial)]
        return [[*overrides, f"seed={seed}"] for seed in range(self.seeds)] or [overrides]


class _Listed(BaseModel, extra="forbid"):
    shared: list[str]
    trials: list[str]
    seeds: int = 0
    compare: bool = False
    figure: list[str] = []


class _File(BaseModel, extra="forbid"):
    classes: dict[str, list[str]]
    stages: dict[str, _Listed]


def read_stages(file: Path) -> dict[str, Stage]:
    try:
        study = _File.model_validate(yaml.safe_load(file.read_bytes()))
    except yaml.YAMLError as error:
        raise UserError(f"{file} is not valid YAML: {error}") from error
    except ValidationError as error:
        faults = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
        raise UserError(f"Correct {file}. {'; '.join(faults)}.") from error
    variables = {name: f"[{','.join(classes)}]" for name, classes in study.classes.items()}
    stages = {}
    for name, listed in study.stages.items():
        shared = " ".join(listed.shared).split()
        trials = [trial for line in listed.trials for trial in _swept(line.split())]
        stages[name] = Stage(
            name, shared, trials, listed.seeds, variables, listed.compare, listed.figure
        )
        try:
            all_runs([stages[name]])
        except (KeyError, ValueError) as error:
            raise UserError(
                f"In {file}, {name} has a $ that names no `classes`: {error}"
            ) from error
    return stages


def _swept(overrides: list[str]) -> list[list[str]]:
    """One trial for each combination of comma-separated values, as under --multirun."""
    _, axes = fixed_and_swept([each for each in overrides if "$" not in each])
    return [
        [*(each for each in overrides if each.partition("=")[0] not in axes), *chosen]
        for chosen in combinations(axes)
    ]


def all_runs(stages: list[Stage]) -> list[list[str]]:
    """Each run once, though several stages may list it."""
    runs = (run for stage in stages for trial in stage.trials for run in stage.runs(trial))
    return list({frozenset(run): run for run in runs}.values())
