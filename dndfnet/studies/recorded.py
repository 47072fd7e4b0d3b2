"""A study that is read where its settings cannot be composed, for want of a plug-in or a preset.

Each report leaves the settings of the study's runs in eval/records/stages.json.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dndfnet.config.run import Config
from dndfnet.errors import Outage, UserError
from dndfnet.formats import read_stored, write_stored
from dndfnet.runtime.run_dir import RunDir
from dndfnet.studies.fair import FairSweep
from dndfnet.studies.grid import Grid
from dndfnet.studies.staged import StagedStudy
from dndfnet.studies.steps import Packing
from dndfnet.studies.study import Work


@dataclass(frozen=True)
class RecordedStudy(StagedStudy):
    """It serves for reports and the status, and cannot be trained."""

    recorded: dict[str, Any] = field(default_factory=dict)  # by stage

    def work(self, name: str) -> Work:
        stage = self.file.stages[name]
        if stage.kind == "tune":
            return FairSweep(self.folder / name, None)
        if stage.kind == "pack":
            return Packing(self.folder / name, self._runs_of(name)[0], stage.gpus)
        return super().work(name)

    def variant(self, name: str) -> str:
        return self.recorded[name]["variant"]

    def needs(self, name: str) -> list[str]:
        return self.recorded[name]["needs"]

    def _grid(self, name: str) -> Grid:
        folder, configs = self.folder / name, self._runs_of(name)
        shared = [run.run_dir for run in configs if not Path(run.run_dir).is_relative_to(folder)]
        return Grid(folder, configs, is_recorded=True, shared=shared)

    def _runs_of(self, name: str) -> list[Config]:
        return [
            Config.from_stored(settings | {"run_dir": str(self.folder / settings["run_dir"])})
            for settings in self.recorded[name]["runs"]
        ]


def record_stages(study: StagedStudy) -> None:
    if isinstance(study, RecordedStudy):
        return
    stages = {}
    for name, stage in study.file.stages.items():
        configs = study.configs(name) if stage.kind in ("pack", "train") else []
        stages[name] = {
            "runs": [_within(study.folder, config) for config in configs],
            "variant": study.variant(name) if stage.tuned_by else None,
            "needs": study.needs(name),
        }
    with suppress(OSError):  # it may be someone else's study
        write_stored("stages", _file(study), {"made_from": _made_from(study), "stages": stages})


def readable(study: StagedStudy) -> StagedStudy:
    """The study itself if its stages can be composed, and otherwise as its last report had it."""
    try:
        study.check()
    except Outage:
        raise
    except UserError:
        stored = read_stored("stages", _file(study), dict, "Remove it.")
        if not stored or stored["made_from"] != _made_from(study):
            raise
        parts = study.folder, study.file, study.settings, study.name, study.overrides, study.stored
        return RecordedStudy(*parts, recorded=stored["stages"])
    return study


def _within(folder: Path, config: Config) -> dict[str, Any]:
    place = Path(config.run_dir).relative_to(folder)
    return config.model_dump(mode="json") | {"run_dir": str(place)}


def _made_from(study: StagedStudy) -> dict[str, Any]:
    return {"file": study.stored["file"], "overrides": study.overrides}


def _file(study: StagedStudy) -> Path:
    return RunDir(study.folder).records / "stages.json"
