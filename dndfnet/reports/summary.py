"""The content of report.json. Tables, figures and the page are all drawn from it."""

from typing import Any

import numpy as np

from dndfnet.config.run import differences
from dndfnet.data.finding.class_names import class_names, imagenet_classes
from dndfnet.evaluation import published
from dndfnet.evaluation.metrics import Outcomes
from dndfnet.evaluation.results import Result
from dndfnet.evaluation.runs import Run, Side
from dndfnet.evaluation.statistics import error_interval
from dndfnet.reports.comparison import compare
from dndfnet.reports.verdict import against_paper, alone, changes_to_the_prediction, on_models

FORMAT_VERSION = 1

Report = dict[str, Any]


def summarize(ours: Side, theirs: Side | None = None) -> Report:
    """Of a model or an ensemble, and its baseline."""
    comparison = compare(ours, theirs, as_models=True) if theirs else None
    report = {
        **what_was_scored(ours, theirs),
        **_as_a_model(ours),
        "baseline": theirs and _as_a_model(theirs),
        "comparison": comparison,
        "per_class": _per_class(ours, theirs),
    }
    finding = on_models(ours, theirs, comparison) if theirs and comparison else alone(ours)
    return finding.opening(*against_paper(report, report["runs"], len(ours.runs))) | report


def ks(report: Report) -> tuple[int, ...]:
    """The top-k errors that are worth showing. Five guesses among five classes never miss."""
    return (1, 5) if report["among"] > 5 else (1,)


def what_was_scored(ours: Side, *others: Side | None) -> Report:
    """The samples, and the published figures that the errors may or may not stand beside."""
    config, result = ours.first.config, ours.results[0]
    benchmark = published.benchmark_of(config)
    reasons = obstacles(result, benchmark, config.unit)
    runs = [run for side in (ours, *others) if side for run in side.runs]
    of_forests = {
        "paths": next((run.paths for run in runs if run.paths), None),
        "temperature": next((run.temperature for run in runs if run.temperature != 1), None),
    }
    reasons += changes_to_the_prediction(of_forests)
    is_the_papers = benchmark is not published.IMAGENET or published.is_of_imagenet(
        result.classes, config.unit
    )
    return {
        "format_version": FORMAT_VERSION,
        "images": len(result.labels),
        "unit": config.unit,
        "classes": len(result.classes),
        "split": result.split,
        "crops": result.crops,
        **of_forests,
        "fingerprint": result.fingerprint,
        "decided_by": f"top{ours.k}_error",
        "among": result.among or len(result.classes),
        "assumptions": result.assumptions,
        "comparable": not reasons,
        "not_comparable_because": reasons,
        "benchmark": benchmark.name if is_the_papers else None,
        "published": [
            {"model": model, "models": models, "crops": crops, f"top{benchmark.k}_error": error}
            for model, models, crops, error in (benchmark.rows if is_the_papers else ())
        ],
    }


def _errors(outcomes: Outcomes) -> dict[str, float]:
    return {f"top{k}_error": outcomes.error(k) for k in (1, 5)}


def _measures(outcomes: Outcomes) -> dict[str, Any]:
    return {
        **_errors(outcomes),
        **{f"top{k}_interval": error_interval(outcomes.errors(k)) for k in (1, 5)},
        "log_loss": outcomes.log_loss(),
        "calibration_error": outcomes.calibration_error(),
    }


def _as_a_model(side: Side) -> dict[str, Any]:
    scores = side.result.scores
    predictors = {name: _measures(outcomes) for name, outcomes in scores.predictors.items()}
    return {
        "name": side.name,
        "label": side.label,
        "subject": side.subject,
        "head": side.head,
        "predicts_with": scores.predicts_with,
        **predictors[scores.predicts_with],
        **{f"balanced_top{k}_error": side.as_one_model().balanced_error(k) for k in (1, 5)},
        "heads": {name: _errors(outcomes) for name, outcomes in scores.heads.items()},
        "predictors": predictors,
        "by_trees": [
            {"trees": size, **_errors(outcomes)} for size, outcomes in scores.by_forest_size.items()
        ],
        "unreadable": [{"name": image.name, "reason": image.reason} for image in scores.unreadable],
        "runs": each_run(side),
        "across_runs": _across(side) if side.ensemble else None,
    }


def over_seeds(side: Side) -> dict[str, Any]:
    """Means over the runs, and standard deviations where there are several."""
    found: dict[str, Any] = {"name": side.name, "label": side.label, "head": side.head}
    found["seeds"] = len(side.runs)
    for k in (1, 5):
        found[f"top{k}_error"], found[f"top{k}_deviation"] = side.spread(k)
        found[f"top{k}_interval"] = error_interval(side.errors(k).mean(0))
        found[f"balanced_top{k}_error"] = side.balanced_error(k)
    steps = [run.config.forest.steps_a_tree(run.step) for run in side.runs if run.config.has_trees]
    return found | {
        "log_loss": side.log_loss,
        "head_cost": side.results[0].head_cost,
        "hours": float(np.mean([run.seconds / 3600 for run in side.runs])),
        "steps_a_tree": float(np.mean(steps)) if steps else None,
        "runs": [run.name for run in side.runs],
    }


def each_run(side: Side) -> list[dict[str, Any]]:
    return [*map(_run, side.runs, side.results)]


def _run(run: Run, result: Result) -> dict[str, Any]:
    backbone, pretraining = run.config.backbone, []
    if backbone.pretrained:
        pretraining.append(f"timm's weights for {backbone.name}, which may have seen these classes")
    if backbone.init_from:
        pretraining.append(f"the backbone of {backbone.init_from}")
    if run.config.init_from:
        pretraining.append(f"the weights and leaves of {run.config.init_from}")
    found = {
        "name": run.name,
        "directory": str(run.directory.path),
        **_errors(result.scores.prediction),
        "pretraining": pretraining,
        "head_cost": result.head_cost,
        "leaves_in_use": result.leaves_in_use,
        "by_level": result.by_level,
        "by_paths": result.path_use.get("by_paths", []),
        "scored": result.provenance | {"precision": run.config.precision},
        **{f"train_top{k}_error": error for k, error in (run.training_errors or {}).items()},
        "config": run.trained_with.model_dump(mode="json"),
        "training": None,
        "departures": {},
    }
    if run.saved:
        starts = run.directory.read_provenance()["starts"]
        found["departures"] = published.departures(run.trained_with, run.training_images)
        found["training"] = {
            "checkpoint": str(run.saved.checkpoint.path),
            "step": run.step,
            "total_steps": run.total_steps,
            "hours": run.seconds / 3600,
            "starts": [start for start in starts if start["step"] < run.step],
        }
    return found


def _across(side: Side) -> dict[str, Any]:
    varied = {key for run in side.runs for key in differences(side.first.config, run.config)}
    return {"differ_in": sorted(varied)} | {
        f"top{k}_error": dict(zip(("mean", "deviation"), side.spread(k), strict=True))
        for k in (1, 5)
    }


def _per_class(ours: Side, theirs: Side | None) -> list[dict[str, Any]]:
    classes, labels = ours.result.classes, ours.result.labels
    images = np.bincount(labels, minlength=len(classes))
    wrong = {
        f"{prefix}top{k}_error": np.bincount(labels, side.result.scores.prediction.errors(k))
        for prefix, side in (("", ours), ("baseline_", theirs))
        if side
        for k in (1, 5)
    }
    return [
        {"class": classes[label], "name": name, "images": int(images[label])}
        | {key: 100 * float(counts[label] / images[label]) for key, counts in wrong.items()}
        for label, name in enumerate(class_names(classes))
        if images[label]
    ]


def obstacles(
    result: Result, benchmark: published.Benchmark = published.IMAGENET, unit: str = "images"
) -> list[str]:
    """Why these errors cannot be set beside the published ones."""
    images, classes = len(result.labels), result.classes
    sizes = tuple(np.bincount(result.labels, minlength=len(classes)).tolist())
    reasons = []
    if (images, len(classes)) != (benchmark.samples, benchmark.classes):
        reasons.append(
            f"it was scored on {images:,} {unit} of {np.count_nonzero(sizes):,} classes, and not "
            "on the paper's validation set"
        )
    elif benchmark is not published.IMAGENET:
        if not {result.contents, result.fingerprint} & set(benchmark.digests):
            reasons.append(f"its {unit} are not the paper's split, {benchmark.scored_on}")
    elif set(classes) != set(imagenet_classes()):
        reasons.append("its classes are not named by ImageNet's WordNet ids")
    elif np.ptp(sizes):
        reasons.append("it was not scored on 50 images of each class")
    if among := result.among:
        reasons.append(f"it predicted among only those {among:,} classes")
    if result.split != "val":
        reasons.append(f"its {unit} were held out from the training set")
    if unreadable := len(result.scores.unreadable):
        reasons.append(f"{unreadable:,} of its images could not be read and count as errors")
    return reasons
