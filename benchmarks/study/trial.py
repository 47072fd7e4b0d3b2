"""One trial: a real run of train.py, boiled down to what the tables need."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.runs import REPOSITORY
from benchmarks.study.results import Result, scores, trial_id
from dndfnet.errors import UserError
from dndfnet.evaluation import results as passes
from dndfnet.runtime.metrics_log import read_metrics
from dndfnet.runtime.run_dir import RunDir

_CURVES = ("step", "loss", "gradient_norm", "held_out_loss", "held_out_top5_error")


@dataclass(frozen=True)
class Workshop:
    """Where and how trials are run. None of it tells one trial from another."""

    data: Path
    runs: Path
    threads: int = 1
    precision: str = "float32"


def run_trial(overrides: list[str], workshop: Workshop) -> Result:
    """A trial that was interrupted continues from its checkpoint."""
    run = RunDir(workshop.runs / trial_id(overrides))
    upkeep = [f"data.root={workshop.data}", f"run_dir={run.path}", "evaluate=true"]
    upkeep += [f"precision={workshop.precision}", "wandb.mode=disabled"]
    command = [str(REPOSITORY / "train.py"), *overrides, *upkeep]
    error = _call(command, run.path.with_suffix(".log"), workshop.threads)
    diverged = error is not None and error.startswith("Training diverged")
    dead = error is not None and error.startswith("The run is not learning")
    if error is not None and not (diverged or dead):
        raise UserError(f"The trial in {run.path} did not finish: {error.strip()[-500:]}")

    rows = list(read_metrics(run.metrics_file))
    start = run.read_provenance()["starts"][-1]
    result = {
        **{key: start[key] for key in ("hardware", "commit", "versions", "settings")},
        "diverged": diverged or dead,  # either way it has no scores
        "dead": dead,
        "steps": len(rows),
        "curves": {
            key: [round(row[key], 4) for row in rows if "held_out_loss" in row] for key in _CURVES
        },
    }
    if diverged or dead:
        return result
    report = json.loads((run.eval / "report.json").read_text())
    scored = passes.Result.read(max(run.eval.glob("results/*.npz"), key=os.path.getmtime))
    assert scored, "the report was made from it"
    return result | {
        "minutes": 60 * report["runs"][0]["training"]["hours"],
        "split": report["split"],
        **scores(scored.tally, scored.about.leaves_in_use),
    }


def _call(arguments: list[str], log: Path, threads: int) -> str | None:
    """Run Python, and give its error message if it fails."""
    log.parent.mkdir(parents=True, exist_ok=True)
    paths = [str(REPOSITORY), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(paths)}
    with log.open("w") as output:
        status = subprocess.call(
            [sys.executable, *arguments],
            env=os.environ | environment,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    return log.read_text().rpartition("error: ")[2] if status else None
