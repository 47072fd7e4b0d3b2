"""Training and scoring, for programs and commands. One run passes through no code for several.

Whatever needs torch is imported late, so that a bad setting is refused without waiting for it.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any

from dndfnet import outages
from dndfnet.config.evaluation import MAX_RUNS, EvalConfig
from dndfnet.config.run import Config, flatten
from dndfnet.errors import UserError
from dndfnet.launch.settings import STUDY_FILE, eval_config, is_a_study, name_ignored, run_config
from dndfnet.runtime.console import messages_on_console, unfailing_console
from dndfnet.runtime.run_dir import runs_in
from dndfnet.runtime.signals import interrupt_as_stop

if TYPE_CHECKING:
    from dndfnet.studies.study import Study

Run = str | PathLike[str]

_EVAL_TIMEOUT_MINUTES = 120


def train(*overrides: str) -> Path:
    """Start or continue a run, as `dndfnet-train` does with these overrides. Gives its directory.

    For a sweep or a study, that is the folder of all its runs. An interrupt saves the run after
    the present step and then raises KeyboardInterrupt. The same call continues it.
    """
    with _called_from_python():
        wanted = compose(overrides)
        config = wanted if isinstance(wanted, Config) else wanted.config
        with _in_our_torch_state(config.device), interrupt_as_stop() as stop:
            name_ignored_overrides(overrides, wanted)
            folder, is_done = train_on_ranks(wanted, overrides, stop)
    if not is_done:
        raise KeyboardInterrupt(f"{folder} is saved, and the same call continues it.")
    return folder


def evaluate(run: Run | Sequence[Run], *overrides: str) -> dict[str, Any]:
    """Score a run, or a list of them as an ensemble, and write the report. Gives report.json."""
    runs = [run] if isinstance(run, str | PathLike) else run
    paths = tuple(str(Path(each).expanduser().absolute()) for each in runs)
    if not 1 <= len(paths) <= MAX_RUNS:
        raise UserError(f"Give from 1 to {MAX_RUNS} runs, not {len(paths)}.")
    with _called_from_python():
        settings = eval_config(overrides).model_copy(update={"run": paths})
        with _in_our_torch_state(settings.device):
            return json.loads((score(settings) / "report.json").read_bytes())


def compose(arguments: Sequence[str]) -> "Config | Study":
    if not is_a_study(arguments):
        return run_config(arguments)
    from dndfnet.studies.opening import study_of

    return study_of(arguments)


def name_ignored_overrides(arguments: Sequence[str], wanted: "Config | Study") -> None:
    if isinstance(wanted, Config):
        name_ignored(arguments, [wanted])
    else:
        works = map(wanted.work, wanted.file.stages)
        name_ignored(arguments, [config for work in works for config in work.listed()])


@unfailing_console()
def train_on_ranks(
    wanted: "Config | Study",
    command: Sequence[str],
    stop: Event,
    part: slice = slice(None),
    stage: str | None = None,
    prefers_tf32: bool = False,
) -> tuple[Path, bool]:
    """Gives the first rank's folder, whose name may have the time in it, and whether it is done.

    A Slurm job has a `part` of a study's runs, or of one `stage`'s.
    """
    from dndfnet.launch.running import in_tf32_if_possible, say_how_to_score, train_and_evaluate
    from dndfnet.runtime.distributed import join_ranks

    config = wanted if isinstance(wanted, Config) else wanted.config
    needs_no_gpu = stage and not (isinstance(wanted, Config) or wanted.gpus(stage))
    device = "cpu" if needs_no_gpu else config.device
    with join_ranks(device, config.cluster.timeout_minutes, command) as ranks:
        if isinstance(wanted, Config):
            place = ranks.on_first(lambda: config.run_dir)
            config = config.model_copy(update={"run_dir": place})
            if prefers_tf32:
                config = in_tf32_if_possible(config, ranks)
            is_done = train_and_evaluate(config, ranks, stop)
            if is_done and not config.evaluate:
                say_how_to_score(config.run_dir)
            return Path(place), is_done
        from dndfnet.studies.runner import run_job, run_study

        ranks.on_first(lambda: _check_plugins(wanted))
        folder = ranks.on_first(lambda: wanted.folder)
        if stage:
            return folder, run_job(wanted, stage, ranks, stop, part)
        return folder, run_study(wanted, ranks, stop, part)


def _check_plugins(study: "Study") -> None:
    from dndfnet.models.plugin_checks import check_plugins_ahead, has_a_plugin

    for name in study.file.in_order():
        configs = [config for config in study.configs(name) if has_a_plugin(config)]
        if configs and not study.has_ended(name):
            check_plugins_ahead(configs)


@unfailing_console()
def score(settings: EvalConfig) -> Path:
    """Gives the folder of the report."""
    from dndfnet.launch.evaluating import evaluate_runs
    from dndfnet.reports.folder import ReportFolder
    from dndfnet.runtime.distributed import join_ranks

    command = [f"{key}={value}" for key, value in flatten(settings.model_dump()).items()]
    with join_ranks(settings.device, _EVAL_TIMEOUT_MINUTES, command) as ranks:
        if settings.out:
            ranks.on_first(ReportFolder(Path(settings.out), settings.overwrite).require_free)
        folder = Path(settings.run[0])
        has_several = (folder / STUDY_FILE).exists() or (folder / "sweep.json").exists()
        if settings.timm or settings.run[1:] or not (has_several or runs_in(folder)):
            return evaluate_runs(settings, ranks)
        from dndfnet.studies.opening import open_study
        from dndfnet.studies.reporting import evaluate_study

        study = ranks.on_first(lambda: open_study(folder))
        assert study
        return evaluate_study(study, settings, ranks)


@contextmanager
def _called_from_python() -> Iterator[None]:
    """A call is a command of its own, and leaves no stop or known folder to what follows it."""
    outages.begin_command()
    try:
        with messages_on_console(), unfailing_console():
            yield
    finally:
        outages.begin_command()


@contextmanager
def _in_our_torch_state(device: str) -> Iterator[None]:
    import torch

    from dndfnet.runtime.device import preserved_torch_state

    with preserved_torch_state(device), torch.enable_grad():
        yield
