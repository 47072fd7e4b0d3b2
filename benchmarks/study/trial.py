"""One trial: a run of dndfnet, boiled down to what the tables need."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

import dndfnet
from benchmarks.study.results import Result, scores, trial_id
from benchmarks.study.thousand_classes import write_thousand_classes
from dndfnet.errors import FailedToLearn
from dndfnet.evaluation import results as passes
from dndfnet.files import locked
from dndfnet.runtime.metrics_log import read_metrics
from dndfnet.runtime.run_dir import RunDir

ON_VALIDATION, ON_THOUSAND_CLASSES = "split=val", "data.root=THOUSAND"
_CURVES = (
    "step",
    "loss",
    "gradient_norm",
    "held_out_loss",
    "held_out_top1_error",
    "held_out_top5_error",
    "leaf_entropy/head0",
)


@dataclass(frozen=True)
class TrialSetup:
    """Where and how trials are run. None of it tells one trial from another."""

    data: Path
    runs: Path
    threads: int = 1
    precision: str = "float32"


def of_training(overrides: list[str]) -> list[str]:
    """The others are eval.py's. Trials that differ only in those share a run."""
    return [each for each in overrides if not each.startswith(("split=", "temperature="))]


def run_trial(overrides: list[str], setup: TrialSetup) -> Result:
    """A trial that was interrupted continues from its checkpoint."""
    torch.set_num_threads(setup.threads)
    logging.getLogger("dndfnet").setLevel(logging.WARNING)
    run = RunDir(setup.runs / trial_id(of_training(overrides)))
    setup.runs.mkdir(parents=True, exist_ok=True)
    with locked(run.path.with_suffix(".lock")):
        return _train_and_score(run, overrides, setup)


def _train_and_score(run: RunDir, overrides: list[str], setup: TrialSetup) -> Result:
    training, data = of_training(overrides), setup.data
    if ON_THOUSAND_CLASSES in overrides:
        write_thousand_classes(setup.data, data := setup.runs / "thousand_classes")
    places = [f"data.root={data}", f"run_dir={run.path}", f"precision={setup.precision}"]
    failure = ""
    try:
        dndfnet.train(*training, *places, "wandb.mode=disabled")
    except FailedToLearn as error:
        failure = str(error)

    rows = list(read_metrics(run.metrics_file))
    scored = [row for row in rows if "held_out_loss" in row]
    start = run.read_provenance()["starts"][-1]
    result = {
        **{key: start[key] for key in ("hardware", "commit", "versions", "settings")},
        "diverged": bool(failure),  # or died: either way it has no scores
        "dead": failure.startswith("The run is not learning"),
        "steps": len(rows),
        "curves": {key: [round(row[key], 4) for row in scored if key in row] for key in _CURVES},
    }
    if failure:
        return result
    if histogram := scored[-1].get("split_histogram"):
        result["crisp"] = 100 * (histogram[0] + histogram[-1])
    # Other trials may have scored this run, and only this one's result must be found below.
    shutil.rmtree(run.eval / "results", ignore_errors=True)
    report = dndfnet.evaluate(run.path, *set(overrides) - set(training))
    result_of_pass = passes.Result.read(*run.eval.glob("results/*.npz"))
    assert result_of_pass, "the report was made from it"
    return result | {
        "minutes": 60 * report["runs"][0]["training"]["hours"],
        "split": report["split"],
        **scores(result_of_pass.scores, result_of_pass.leaves_in_use),
    }
