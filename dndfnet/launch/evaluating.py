"""From eval.py's settings to the networks to score, and on to the report."""

import logging
import textwrap
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dndfnet import outages
from dndfnet.config.evaluation import EvalConfig
from dndfnet.config.run import Config
from dndfnet.config.validation import checked
from dndfnet.data.finding.class_names import imagenet_classes
from dndfnet.errors import UserError
from dndfnet.evaluation.runs import Run, Side
from dndfnet.evaluation.sides import score_sides
from dndfnet.evaluation.training_error import with_training_errors
from dndfnet.inference.exported import forest_options, require_forest
from dndfnet.inference.saved_run import SavedRun
from dndfnet.inference.sources import weights_digest
from dndfnet.launch.run_names import folder_name
from dndfnet.launch.settings import run_config
from dndfnet.outputs import InTheWay
from dndfnet.reports.folder import ReportFolder
from dndfnet.reports.naming import require_names
from dndfnet.reports.writing import write_report
from dndfnet.runtime.distributed import Ranks
from dndfnet.runtime.run_dir import RunDir
from dndfnet.runtime.wandb_mirror import mirrored_to_wandb

log = logging.getLogger(__name__)


def evaluate_runs(settings: EvalConfig, ranks: Ranks) -> Path:
    """One run or an ensemble, and any baseline. Gives the report's folder."""
    require_names(settings.names, 2 if settings.baseline else 1)
    if settings.timm:
        sides = [[_timm_run(settings.timm, settings)]]
    else:
        sides = [[open_run(path, settings.checkpoint, settings, ranks) for path in settings.run]]
    if settings.baseline:
        sides.append(open_baseline(settings, ranks))
    of_forests = forest_options(settings.paths, settings.temperature)
    require_forest([each.config for side in sides for each in side], of_forests)
    run, *others = score_sides(sides, settings, ranks)
    if others:
        run, *others = (with_training_errors(side, ranks) for side in (run, *others))
    folder = Path(settings.out) if settings.out else _folder_of(run)
    if not ranks.is_first:
        return folder

    baseline = others[0] if others else None
    if baseline and not (_folder_of(baseline) / "report.json").exists():
        try:
            write_report(ReportFolder(_folder_of(baseline)), baseline, None)
        except (OSError, InTheWay) as error:
            log.warning(f"The baseline gets no report of its own: {error}")
    publish(write_report, (run, baseline), folder, settings)
    directory = run.first.directory
    if folder == directory.eval and not of_forests and run.first.saved:
        mode = run.first.config.wandb.mode if directory.config_file.exists() else "disabled"
        with mirrored_to_wandb(directory, mode, run.first.steps_per_epoch):
            pass
    return folder


def runs_in(folder: Path) -> list[Path]:
    """The runs of a sweep's folder; none if it is a run itself."""
    if RunDir(folder).config_file.exists() or RunDir(folder).checkpoints.exists():
        return []
    return sorted(config.parent for config in folder.glob("*/config.yaml"))


def open_baseline(settings: EvalConfig, ranks: Ranks) -> list[Run]:
    """A sweep over seeds stands for the list of its runs."""
    paths = [run for given in settings.baseline for run in runs_in(Path(given)) or [Path(given)]]
    runs = [open_run(path, None, settings, ranks) for path in paths]
    is_a_sweep = paths != [*map(Path, settings.baseline)]
    if is_a_sweep and len({repr(each.setting) for each in runs}) > 1:
        raise UserError(
            "The baseline is a sweep over more than seeds. Give the runs of one setting, "
            "as in 'baseline=[A,B,C]'."
        )
    return runs


def open_run(
    path: str | Path, step: int | None, settings: EvalConfig, ranks: Ranks, hold: bool = True
) -> Run:
    saved = ranks.on_first(lambda: SavedRun.open(path, step))
    outages.remember(saved.directory.path)
    if hold:
        saved = replace(saved, checkpoint=saved.checkpoint.held_open())
    config = _with_replacements(saved.config.model_dump(), settings)
    return Run.of(saved, config).tempered(settings.temperature).following(settings.paths)


def _timm_run(name: str, settings: EvalConfig) -> Run:
    from dndfnet.models.timm_classifier import TimmClassifier

    classes = tuple(imagenet_classes())
    network = TimmClassifier(name, len(classes))
    values = run_config(["experiment=baseline", "wandb.mode=disabled"]).model_dump()
    values["backbone"] |= {"name": name, "pretrained": True, "taps": 1}
    values["data"] |= network.preprocessing()
    directory = RunDir(Path("runs", folder_name(["timm", name])).absolute())
    config = _with_replacements(values, settings)
    digest = weights_digest(network)
    return Run(directory, config, classes, digest, lambda device: network.to(device), None)


def _with_replacements(values: dict[str, Any], settings: EvalConfig) -> Config:
    if settings.data["root"]:
        values["data"]["val_root"] = None  # it would win over the new root
        if settings.split == "val" and settings.data["root"] != values["data"]["root"]:
            values["data"]["holdout_per_class"] = 0  # so that a root without splits is scored whole
    for group in ("train", "data", "wandb"):
        given = getattr(settings, group).items()
        values[group] |= {key: value for key, value in given if value is not None}
    values["precision"] = settings.precision or values["precision"]
    return checked(Config, values)


def _folder_of(side: Side) -> Path:
    folder = side.first.directory.eval
    return folder / "ensemble" if len(side.runs) > 1 else folder


def publish(write: Callable, contents: tuple, usual: Path, settings: EvalConfig) -> Path:
    """Write any kind of report, and print its verdict. Gives its folder."""
    folder = Path(settings.out or usual)
    try:
        report, tables = write(ReportFolder(folder, settings.overwrite), *contents, settings.names)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Give out=DIR.") from error
    for table in tables:
        log.info(f"\n{table.text()}")
    fill = partial(textwrap.fill, width=100, break_on_hyphens=False)
    log.info(f"\n{fill(report['verdict'])}")
    for caution in report["cautions"]:
        log.info(fill(caution, initial_indent="- ", subsequent_indent="  "))
    log.info(f"\nReport: {folder / 'report.html'}")
    return folder
