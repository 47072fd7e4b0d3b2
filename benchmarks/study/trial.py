"""One trial: a real run of train.py, boiled down to what the tables need."""

import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.runs import REPOSITORY
from benchmarks.study.stages import Result, trial_id
from dndfnet.errors import UserError
from dndfnet.runtime.metrics_log import read_metrics
from dndfnet.runtime.run_dir import RunDir

_REPORTED = ("split", "images", "classes", "top1_error", "top5_error", "top5_interval", "log_loss")
_CURVES = ("step", "loss", "gradient_norm", "held_out_loss", "held_out_top5_error")


def run_trial(overrides: list[str], data: Path, runs: Path, threads: int) -> Result:
    """A trial that was interrupted continues from its checkpoint."""
    run = RunDir(runs / trial_id(overrides))
    runs.mkdir(parents=True, exist_ok=True)
    upkeep = [f"data.root={data}", f"run_dir={run.path}", "evaluate=true", "wandb.mode=disabled"]
    log = run.path.with_suffix(".log")
    with log.open("w") as output:
        status = subprocess.call(
            [sys.executable, REPOSITORY / "train.py", *overrides, *upkeep],
            env=os.environ | {"OMP_NUM_THREADS": str(threads)},
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    _, _, error = log.read_text().rpartition("error: ")
    diverged = status != 0 and error.startswith("Training diverged")
    if status and not diverged:
        raise UserError(f"The trial in {run.path} did not finish: {error.strip()[-500:]}")

    rows = list(read_metrics(run.metrics_file))
    start = run.read_provenance()["starts"][-1]
    result = {
        **{key: start[key] for key in ("hardware", "commit", "versions")},
        "diverged": diverged,
        "steps": len(rows),
        "curves": {
            key: [round(row[key], 4) for row in rows if "held_out_loss" in row] for key in _CURVES
        },
    }
    if diverged:
        return result
    report = json.loads((run.eval / "report.json").read_text())
    minutes = 60 * report["runs"][0]["training"]["hours"]
    return result | {key: report[key] for key in (*_REPORTED, "heads")} | {"minutes": minutes}
