"""The one dispatch between a run, a grid, a fair sweep and a study, for programs and commands.

Whatever needs torch is imported late, so that a bad setting is refused without waiting for it.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from threading import Event
from typing import Any

from dndfnet import outages
from dndfnet.config.evaluation import MAX_RUNS, EvalConfig
from dndfnet.config.overrides import without_flags
from dndfnet.config.run import Config
from dndfnet.errors import UserError
from dndfnet.launch.settings import eval_config, name_ignored, run_config
from dndfnet.runtime.console import messages_on_console
from dndfnet.runtime.signals import interrupt_as_stop
from dndfnet.studies.fair import FairSweep, is_fair
from dndfnet.studies.grid import WHOLE, Grid
from dndfnet.studies.staged.study import StagedStudy, is_staged

Run = str | PathLike[str]
Study = Grid | FairSweep | StagedStudy

MULTIRUN = {"--multirun", "-m"}
_EVAL_TIMEOUT_MINUTES = 120


def train(*overrides: str) -> Path:
    """Start or continue a run, as `dndfnet-train` does with these overrides. Gives its directory.

    For a sweep or a study, that is the folder of all its runs. An interrupt saves the run after
    the present step and then raises KeyboardInterrupt. The same call continues it.
    """
    study = study_of(overrides)
    with _called_from_python(study.config.device), interrupt_as_stop() as stop:
        name_ignored_overrides(overrides, study)
        if not train_study(study, stop):
            raise KeyboardInterrupt(f"{study.folder} is saved, and the same call continues it.")
    return study.folder


def evaluate(run: Run | Sequence[Run], *overrides: str) -> dict[str, Any]:
    """Score a run, or a list of them as an ensemble, and write the report. Gives report.json."""
    runs = [run] if isinstance(run, str | PathLike) else run
    paths = tuple(str(Path(each).expanduser().absolute()) for each in runs)
    if not 1 <= len(paths) <= MAX_RUNS:
        raise UserError(f"Give from 1 to {MAX_RUNS} runs, not {len(paths)}.")
    settings = eval_config(overrides).model_copy(update={"run": paths})
    with _called_from_python(settings.device):
        return json.loads((score(settings) / "report.json").read_bytes())


def study_of(arguments: Sequence[str], part: slice = WHOLE) -> Study:
    """`part` is this job's share of the runs."""
    overrides = [each for each in without_flags(arguments) if each not in MULTIRUN]
    if is_staged(overrides):
        return StagedStudy.of(overrides)
    if is_fair(overrides):
        return FairSweep.of(overrides, part)
    if MULTIRUN & set(arguments):
        return Grid.of(overrides, part)
    config = run_config(overrides)
    return Grid(Path(config.run_dir), [config][part])


def configs_of(study: Study) -> list[Config]:
    """This job's runs. A fair sweep's winners, and so their further seeds, are not yet known."""
    if isinstance(study, Grid):
        return study.configs
    if isinstance(study, StagedStudy):
        study.check()
        trained = (name for name, each in study.file.stages.items() if each.kind == "train")
        return [config for name in trained for config in study.configs(name)]
    from dndfnet.studies.trials import holdout_of, trials_of

    holdout = {}
    with suppress(UserError):  # the data may be out of this node's reach
        holdout = holdout_of(study)
    return [config for own in trials_of(study, holdout).values() for config in own][study.part]


def name_ignored_overrides(arguments: Sequence[str], study: Study) -> None:
    if isinstance(study, FairSweep):  # whose hold-out need not be read for this
        configs = [each.config for grid in study.grids.values() for each in grid]
    else:
        configs = configs_of(study)
    if configs:
        name_ignored(arguments, configs)


def train_study(study: Study, stop: Event) -> bool:
    """False if it was stopped before this job's share was done."""
    from dndfnet.runtime.distributed import join_ranks
    from dndfnet.studies.training import train_fairly, train_grid

    if isinstance(study, Grid) and not study.configs:  # an array may have more jobs than runs
        return True
    with join_ranks(study.config.device, study.config.cluster.timeout_minutes) as ranks:
        if isinstance(study, Grid):
            return train_grid(study, ranks, stop)
        if isinstance(study, FairSweep):
            return train_fairly(study, ranks, stop)
        from dndfnet.studies.staged.running import run_study  # which needs matplotlib

        return run_study(study, ranks, stop)


def score(settings: EvalConfig) -> Path:
    """Gives the folder of the report."""
    from dndfnet.launch.evaluating import evaluate_runs, runs_in
    from dndfnet.reports.folder import ReportFolder
    from dndfnet.runtime.distributed import join_ranks
    from dndfnet.studies.scoring import evaluate_fair, evaluate_grid
    from dndfnet.studies.staged.report import evaluate_study
    from dndfnet.studies.sweep_dir import SweepDir

    with join_ranks(settings.device, _EVAL_TIMEOUT_MINUTES) as ranks:
        if settings.out:
            ranks.on_first(ReportFolder(Path(settings.out), settings.overwrite).require_free)
        if not settings.timm and len(settings.run) == 1:
            folder = Path(settings.run[0])
            if study := ranks.on_first(lambda: StagedStudy.open(folder)):
                return evaluate_study(study, settings, ranks)
            if sweep := ranks.on_first(lambda: SweepDir.open(folder)):
                return evaluate_fair(sweep, settings, ranks)
            if runs_in(folder):
                return evaluate_grid(folder, settings, ranks)
        return evaluate_runs(settings, ranks)


@contextmanager
def _called_from_python(device: str) -> Iterator[None]:
    import torch

    from dndfnet.runtime.device import preserved_torch_state

    outages.begin_command()
    with messages_on_console(), preserved_torch_state(device), torch.enable_grad():
        yield
