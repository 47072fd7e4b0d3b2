"""The study's trials, and the results that are kept of them."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from dndfnet.files import write_text

FORMAT_VERSION = 1

Result = dict[str, Any]


@dataclass(frozen=True)
class Stage:
    name: str
    shared: list[str]  # overrides of every trial
    trials: list[list[str]]  # each one's own, which win

    def overrides(self, trial: list[str]) -> list[str]:
        by_key = {override.partition("=")[0]: override for override in [*self.shared, *trial]}
        return list(by_key.values())


def read_stages(file: Path) -> dict[str, Stage]:
    return {
        name: Stage(name, " ".join(stage["shared"]).split(), [*map(str.split, stage["trials"])])
        for name, stage in yaml.safe_load(file.read_text()).items()
    }


def trial_id(overrides: list[str]) -> str:
    return hashlib.sha256(" ".join(sorted(overrides)).encode()).hexdigest()[:12]


class Results:
    """One small file a trial, named by its overrides, so that an edited trial is a new one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def of(self, overrides: list[str]) -> Result | None:
        file = self._file(overrides)
        return json.loads(file.read_text()) if file.exists() else None

    def keep(self, overrides: list[str], result: Result) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        kept = {"format_version": FORMAT_VERSION, "overrides": overrides, **result}
        write_text(self._file(overrides), json.dumps(kept) + "\n")

    def _file(self, overrides: list[str]) -> Path:
        return self.folder / f"{trial_id(overrides)}.json"
