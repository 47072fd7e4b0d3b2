"""The content of report.json. Tables, figures and the page are all drawn from it."""

from dataclasses import asdict
from typing import Any

import numpy as np

from dndfnet.config.run import differences
from dndfnet.data.class_names import class_names, imagenet_classes
from dndfnet.evaluation import published
from dndfnet.evaluation.candidates import Candidate
from dndfnet.evaluation.entries import Entry
from dndfnet.evaluation.metrics import Outcomes
from dndfnet.evaluation.results import Result
from dndfnet.evaluation.statistics import error_interval, paired, spread, welch_interval
from dndfnet.evaluation.tally import MEAN
from dndfnet.reports.verdict import verdict

FORMAT_VERSION = 1

Report = dict[str, Any]


def summarize(run: Entry, baseline: Entry | None) -> Report:
    result, benchmark = run.result, published.benchmark_of(run.first.config)
    report = {
        "format_version": FORMAT_VERSION,
        "images": len(result.labels),
        "unit": run.first.config.unit,
        "classes": len(result.about.classes),
        "split": result.about.split,
        "crops": result.about.crops,
        "fingerprint": result.about.fingerprint,
        **_side(run),
        "baseline": baseline and _side(baseline),
        "comparison": baseline and _comparison(run, baseline),
        "per_class": _per_class(run, baseline),
        "not_comparable_because": obstacles(result, benchmark, run.first.config.unit),
        "benchmark": benchmark.name,
        "published": [
            {"model": model, "models": models, "crops": crops, f"top{benchmark.k}_error": error}
            for model, models, crops, error in benchmark.rows
        ],
    }
    report["comparable"] = not report["not_comparable_because"]
    return {"verdict": verdict(report), **report}


def _errors(outcomes: Outcomes) -> dict[str, float]:
    return {f"top{k}_error": outcomes.error(k) for k in (1, 5)}


def _scores(outcomes: Outcomes) -> dict[str, Any]:
    return {
        **_errors(outcomes),
        **{f"top{k}_interval": error_interval(outcomes.errors(k)) for k in (1, 5)},
        "log_loss": outcomes.log_loss(),
        "calibration_error": outcomes.calibration_error(),
    }


def _side(entry: Entry) -> dict[str, Any]:
    tally = entry.result.tally
    scores = {name: _scores(outcomes) for name, outcomes in tally.predictors.items()}
    runs = [_member(*pair) for pair in zip(entry.members, entry.member_results, strict=True)]
    return {
        "name": entry.name,
        "head": "+".join(sorted({member.config.head for member in entry.members})),
        "predicts_with": tally.predicts_with,
        **scores[tally.predicts_with],
        "heads": {name: _errors(outcomes) for name, outcomes in tally.heads.items()},
        "predictors": scores,
        "by_trees": [
            {"trees": size, **_errors(outcomes)} for size, outcomes in tally.by_forest_size.items()
        ],
        "unreadable": [{"name": image.name, "reason": image.reason} for image in tally.unreadable],
        "runs": runs,
        "across_runs": _across(entry, runs) if len(runs) > 1 else None,
    }


def _member(candidate: Candidate, result: Result) -> dict[str, Any]:
    backbone, training = candidate.config.backbone, candidate.training
    pretraining = []
    if backbone.pretrained:
        pretraining.append(f"timm's weights for {backbone.name}, which may have seen these classes")
    if backbone.init_from:
        pretraining.append(f"the backbone of {backbone.init_from}")
    if candidate.config.init_from:
        pretraining.append(f"the weights and leaves of {candidate.config.init_from}")
    member = {
        "name": candidate.name,
        "directory": str(candidate.directory.path),
        **_errors(result.tally.prediction),
        "pretraining": pretraining,
        "leaves_in_use": result.about.leaves_in_use,
        "by_level": result.about.by_level,
        "scored": result.about.circumstances | {"precision": candidate.config.precision},
        "config": (training or candidate).config.model_dump(mode="json"),
        "training": None,
        "departures": {},
    }
    if training:
        starts = candidate.directory.read_provenance()["starts"]
        member["departures"] = published.departures(training.config, training.images)
        member["training"] = {
            "checkpoint": training.checkpoint,
            "step": training.step,
            "total_steps": training.total_steps,
            "hours": training.seconds / 3600,
            "starts": [start for start in starts if start["step"] < training.step],
        }
    return member


def _across(entry: Entry, runs: list[dict[str, Any]]) -> dict[str, Any]:
    first = entry.first.config
    varied = {key for member in entry.members for key in differences(first, member.config)}
    across: dict[str, Any] = {"differ_in": sorted(varied)}
    for key in ("top1_error", "top5_error"):
        mean, deviation = spread([run[key] for run in runs])
        across[key] = {"mean": mean, "deviation": deviation}
    return across


def _comparison(run: Entry, baseline: Entry) -> dict[str, Any]:
    ours, theirs = run.result.tally, baseline.result.tally

    def pair(first: Outcomes, second: Outcomes) -> dict[str, Any]:
        tests = {f"top{k}": paired(first.errors(k), second.errors(k)) for k in (1, 5)}
        return {name: asdict(test) | {"is_clear": test.is_clear} for name, test in tests.items()}

    configs = [(entry.first.training or entry.first).config for entry in (run, baseline)]
    comparison = {
        **pair(ours.prediction, theirs.prediction),
        "means": None,
        "across_runs": None,
        "settings": {
            key: {"run": first, "baseline": second}
            for key, (first, second) in differences(*configs).items()
        },
    }
    # Averaging three heads helps either kind of head, so it must not pass for the forest's gain.
    if {ours.predicts_with, theirs.predicts_with} != {MEAN}:
        comparison["means"] = pair(ours.mean, theirs.mean)
    if len(run.members) > 1 and len(baseline.members) > 1:
        first, second = (
            [result.tally.prediction.error(5) for result in entry.member_results]
            for entry in (run, baseline)
        )
        comparison["across_runs"] = {
            "top5_difference": float(np.mean(first) - np.mean(second)),
            "top5_interval": welch_interval(first, second),
        }
    return comparison


def _per_class(run: Entry, baseline: Entry | None) -> list[dict[str, Any]]:
    classes, labels = run.result.about.classes, run.result.labels
    images = np.bincount(labels, minlength=len(classes))
    sides = {"": run} | ({"baseline_": baseline} if baseline else {})
    wrong = {
        f"{prefix}top{k}_error": np.bincount(labels, entry.result.tally.prediction.errors(k))
        for prefix, entry in sides.items()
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
    images, classes = len(result.labels), result.about.classes
    sizes = tuple(np.bincount(result.labels, minlength=len(classes)).tolist())
    reasons = []
    if (images, len(classes)) != (benchmark.samples, benchmark.classes):
        reasons.append(
            f"it was scored on {images:,} {unit} of {len(classes):,} classes, "
            f"not on {benchmark.name}'s {benchmark.samples:,} of {benchmark.classes:,}"
        )
    elif benchmark is not published.IMAGENET:
        if sizes != (benchmark.class_sizes or sizes):
            reasons.append(f"its classes are not of the sizes of {benchmark.name}'s")
    elif set(classes) != set(imagenet_classes()):
        reasons.append("its classes are not named by ImageNet's WordNet ids")
    elif np.ptp(sizes):
        reasons.append("it was not scored on 50 images of each class")
    if result.about.split != "val":
        reasons.append(f"its {unit} were held out from the training set")
    if unreadable := len(result.tally.unreadable):
        reasons.append(f"{unreadable:,} of its images could not be read and count as errors")
    return reasons
