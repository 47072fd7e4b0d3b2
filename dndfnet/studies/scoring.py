"""Scoring the runs of a grid, or the winners of a fair sweep, for one report."""

import logging
from pathlib import Path

from dndfnet.config.evaluation import EvalConfig
from dndfnet.errors import Outage, UserError
from dndfnet.evaluation.runs import Run, Side
from dndfnet.evaluation.sides import score_sides
from dndfnet.evaluation.training_error import with_training_errors
from dndfnet.launch.evaluating import open_baseline, open_run, publish, runs_in
from dndfnet.reports.naming import require_names
from dndfnet.reports.sweep import write_sweep_report
from dndfnet.runtime.distributed import Ranks
from dndfnet.studies.fair_report import write_fair_report
from dndfnet.studies.sweep_dir import SweepDir

log = logging.getLogger(__name__)


def evaluate_grid(folder: Path, settings: EvalConfig, ranks: Ranks) -> Path:
    baseline = _each_alone(open_baseline(settings, ranks), settings, ranks)
    sides, left_out = [], []
    for path in runs_in(folder):
        try:
            # It is scored at once, and a sweep has too many runs to keep a file open for each.
            run = open_run(path, settings.checkpoint, settings, ranks, hold=False)
            (side,) = score_sides([[run]], settings, ranks)
            sides.append(with_training_errors(side, ranks) if baseline else side)
        except Outage:
            raise
        except UserError as error:
            log.warning(str(error))
            left_out.append(path.name)
    if not sides:
        raise UserError(f"No run in {folder} could be scored; see above.")
    contents = folder.name, sides, left_out, Side.of(baseline) if baseline else None
    return ranks.on_first(lambda: publish(write_sweep_report, contents, folder / "eval", settings))


def evaluate_fair(sweep: SweepDir, settings: EvalConfig, ranks: Ranks) -> Path:
    """Only the winners' runs ever see the validation samples."""
    folder, heads = sweep.folder, sweep.plan.trials
    if settings.baseline or settings.checkpoint or settings.split == "holdout":
        raise UserError(
            f"{folder} is a fair sweep, which compares its own winners, at their last step "
            "and on the validation set. Leave baseline, checkpoint and split out, or give some of "
            "its runs as 'run=[A,B,C]' split=val."
        )
    if settings.temperature != 1:
        raise UserError(
            f"{folder} is a fair sweep, and a temperature would tune only its forest. Leave it "
            "out, or give some of its runs as 'run=[A,B,C]'."
        )
    require_names(settings.names, len(heads), [*heads])
    if not ranks.on_first(sweep.is_finished):
        raise UserError(f"The sweep in {folder} has not finished. Run its training command again.")
    settings = settings.model_copy(update={"split": "val"})
    paths = ranks.on_first(lambda: [path for head in heads for path in sweep.checkpoints(head)])
    sides = _each_alone([open_run(path, None, settings, ranks) for path in paths], settings, ranks)
    contents = sweep, [Side.of([each for each in sides if each.head == head]) for head in heads]
    return ranks.on_first(lambda: publish(write_fair_report, contents, folder / "eval", settings))


def _each_alone(runs: list[Run], settings: EvalConfig, ranks: Ranks) -> list[Side]:
    sides = score_sides([[each] for each in runs], settings, ranks) if runs else []
    return [with_training_errors(side, ranks) for side in sides]
