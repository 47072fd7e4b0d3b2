"""From eval.py's settings to the networks to score, and on to the report."""

import logging
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from dndfnet import outages
from dndfnet.config.evaluation import EvalConfig
from dndfnet.config.run import Config
from dndfnet.config.validation import checked
from dndfnet.data.finding.class_names import imagenet_classes
from dndfnet.errors import UserError
from dndfnet.evaluation.rows import Row, Run, without_repeats
from dndfnet.evaluation.score_rows import Request, score_rows, with_training_errors
from dndfnet.inference.exported import forest_options, require_forest
from dndfnet.inference.saved_run import SavedRun
from dndfnet.inference.sources import weights_digest
from dndfnet.launch.run_names import folder_name
from dndfnet.launch.settings import run_config
from dndfnet.outputs import InTheWay
from dndfnet.reports.comparison import Pair
from dndfnet.reports.folder import ReportFolder
from dndfnet.reports.naming import named, require_names
from dndfnet.reports.summary import Outline
from dndfnet.reports.writing import write_report
from dndfnet.runtime.distributed import Ranks
from dndfnet.runtime.run_dir import RunDir, runs_in
from dndfnet.runtime.wandb_mirror import mirrored_to_wandb

log = logging.getLogger(__name__)

_PRINTED_OF_A_RUN = "heads", "comparison", "over_seeds"
_PRINTED = "grid", "settings", "chosen", "table2", "gain", "race"


def evaluate_runs(settings: EvalConfig, ranks: Ranks) -> Path:
    """One run or an ensemble, and any baseline. Gives the report's folder."""
    require_names(settings.names, 2 if settings.baseline else 1)
    if settings.timm:
        runs = [[_timm_run(settings.timm, settings)]]
    else:
        runs = [[open_run(path, settings.checkpoint, settings, ranks) for path in settings.run]]
    if settings.baseline:
        runs.append(open_baseline(settings, ranks))
    of_forests = forest_options(settings.paths, settings.temperature)
    require_forest([run.config for side in runs for run in side], of_forests)
    requests = [Request(side, settings, as_ensemble=True) for side in runs]
    rows = cast(list[Row], score_rows(requests, ranks, paired=True))
    run = rows[0]
    if settings.baseline:
        rows = [with_training_errors(row, ranks) for row in rows]
    folder = Path(settings.out) if settings.out else _folder_of(run)
    if not ranks.is_first:
        return folder

    for baseline in rows[1:]:
        if not (_folder_of(baseline) / "report.json").exists():
            try:
                write_report(ReportFolder(_folder_of(baseline)), _outline([baseline], ()))
            except (OSError, InTheWay) as error:
                log.warning(f"The baseline gets no report of its own: {error}")
    publish(_outline(rows, settings.names), folder, settings)
    directory = run.first.directory
    if folder == directory.eval and not of_forests and run.first.saved:
        mode = run.first.config.wandb.mode if directory.config_file.exists() else "disabled"
        with mirrored_to_wandb(directory, mode, run.first.steps_per_epoch):
            pass  # which sends the report
    return folder


def _outline(rows: Sequence[Row], names: Sequence[str]) -> Outline:
    rows = named(rows, names)
    title = " against ".join(row.name for row in rows)
    return Outline("run", title, rows, [Pair(rows[0], each) for each in rows[1:]])


def open_baseline(settings: EvalConfig, ranks: Ranks) -> list[Run]:
    """A sweep over seeds stands for the list of its runs."""
    paths = [run for given in settings.baseline for run in runs_in(Path(given)) or [Path(given)]]
    runs = without_repeats([open_run(path, None, settings, ranks) for path in paths])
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
    saved = ranks.on_first(lambda: SavedRun.open_for_a_report(path, step))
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


def _folder_of(row: Row) -> Path:
    folder = row.first.directory.eval
    return folder / "ensemble" if len(row.runs) > 1 else folder


def publish(outline: Outline, usual: Path, settings: EvalConfig) -> Path:
    """Write the report, and print its main tables and its verdict. Gives its folder."""
    folder = Path(settings.out or usual)
    try:
        report, tables = write_report(ReportFolder(folder, settings.overwrite), outline)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Give out=DIR.") from error
    printed = _PRINTED_OF_A_RUN if outline.kind == "run" else _PRINTED
    for table in (table for table in tables if table.name in printed):
        log.info(f"\n{table.text()}")
        if table.name == "race":
            log.info(table.note)
    fill = partial(textwrap.fill, width=100, break_on_hyphens=False)
    log.info(f"\n{fill(report['verdict'])}")
    for caution in report["cautions"]:
        log.info(fill(caution, initial_indent="- ", subsequent_indent="  "))
    for forest in report["paper_figures"]:
        if forest["splits"] is not None:
            log.info(f"\n{fill(forest['sentence'])}")
    log.info(f"\nReport: {folder / 'report.html'}")
    return folder
