"""Which kind of study a command means, or a folder holds."""

from collections.abc import Sequence
from pathlib import Path

from dndfnet.config.overrides import without_flags
from dndfnet.config.run import Config
from dndfnet.config.study import StudyConfig
from dndfnet.errors import UserError
from dndfnet.launch.settings import MULTIRUN, group_settings, names_a_study_file
from dndfnet.runtime.run_dir import runs_in
from dndfnet.studies.fair import FairSweep
from dndfnet.studies.grid import Grid
from dndfnet.studies.recorded import readable
from dndfnet.studies.search import Search
from dndfnet.studies.staged import StagedStudy
from dndfnet.studies.study import Study, Sweep


def study_of(arguments: Sequence[str]) -> Study:
    overrides = [each for each in without_flags(arguments) if each not in MULTIRUN]
    if names_a_study_file(overrides):
        return StagedStudy.of(overrides)
    overrides = [f"study.{each}" if each.startswith("card=") else each for each in overrides]
    settings, _, overrides = group_settings(StudyConfig, "study", overrides)
    groups = {each.lstrip("+").partition("=")[0].partition(".")[0] for each in overrides}
    if "stages" in groups or not ("sweep" in groups or MULTIRUN & {*arguments}):
        raise UserError("Name the study, as in study=table2, or give its run_dir.")
    return Sweep.of((FairSweep if "sweep" in groups else Grid).of(overrides), settings)


def open_study(folder: Path) -> Study | None:
    """None if the folder holds one run, or nothing."""
    if staged := StagedStudy.open(folder):
        return readable(staged)
    settings, *_ = group_settings(StudyConfig, "study", [])
    if Search.open(folder):
        return Sweep.of(FairSweep(folder, None), settings)
    return Sweep.of(Grid.open(folder, runs), settings) if (runs := runs_in(folder)) else None


def listed_runs(study: Study) -> list[Config]:
    """Those that are known before any has been trained."""
    study.check()
    trained = [name for name, stage in study.file.stages.items() if stage.kind == "train"]
    by_folder = {config.run_dir: config for name in trained for config in study.work(name).listed()}
    return [*by_folder.values()]
