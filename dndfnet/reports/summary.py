"""The content of report.json. Tables, figures and the page are all drawn from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from dndfnet.config.run import differences
from dndfnet.data.finding.class_names import class_names, imagenet_classes
from dndfnet.evaluation import published
from dndfnet.evaluation.metrics import Outcomes
from dndfnet.evaluation.results import Result
from dndfnet.evaluation.rows import Row, Run
from dndfnet.evaluation.statistics import error_interval
from dndfnet.formats import stamp
from dndfnet.reports.cautions import about_training
from dndfnet.reports.comparison import Pair
from dndfnet.reports.paper_shapes import against_the_figures
from dndfnet.reports.style import Drawing
from dndfnet.reports.table import Table
from dndfnet.reports.verdict import Verdict, against_paper, changes_to_the_prediction, verdict

Report = dict[str, Any]


@dataclass(frozen=True)
class Outline:
    """What a report is of: rows, and pairs of them."""

    kind: Literal["run", "grid", "fair", "study"]
    title: str
    rows: Sequence[Row]
    pairs: Sequence[Pair] = ()
    baseline: Row | None = None  # of a grid, among its rows
    has_names: bool = False  # of the user's choosing
    cautions: Sequence[str] = ()
    note: str = ""  # under the table of rows
    # Whatever else only its maker knows.
    facts: Report = field(default_factory=dict)
    tables: Sequence[Table] = ()
    pictures: Sequence[Drawing] = ()
    missing: Sequence[str] = ()  # why rows or runs that should be known are not, in sentences

    @property
    def scored(self) -> list[Row]:
        return [row for row in self.rows if row.results]

    @property
    def deciding(self) -> Sequence[Pair]:
        """The pairs that the verdict is about."""
        return self.pairs[:1] if self.kind == "study" else self.pairs

    @property
    def featured(self) -> list[Row]:
        """The one or two rows that are shown in detail."""
        if self.kind == "study" and self.pairs:
            return [self.pairs[0].ours, self.pairs[0].theirs]
        return self.scored if len(self.scored) <= 2 else []

    @property
    def forests(self) -> list[Row]:
        """The forests that are held against the paper's figures, with the featured ones first.

        Rows that score the same runs in other ways have the same logs, so only one of them counts.
        """
        forests: list[Row] = []
        taken: set[Path] = set()
        for row in [*self.featured, *self.scored]:
            folders = {run.directory.path for run in row.runs}
            is_known = folders <= taken or (row.ensemble and folders & taken)
            if row.has_trees and row.first.saved and not is_known:
                forests.append(row)
                taken |= folders
        return forests


def summarize(outline: Outline) -> Report:
    rows = outline.scored
    report = stamp("report")
    report["rows"] = [_row(row) for row in outline.rows]
    report["pairs"] = [_pair(pair) for pair in outline.pairs]
    report["paper_figures"] = [against_the_figures(row) for row in outline.forests]

    cautions = list(outline.cautions)
    if rows:
        first, *others = outline.featured or rows
        report |= what_was_scored(first, *others)
        models = len(first.runs) if first.ensemble else 1
        cautions += against_paper(report, each_run(first), models, first.obstacles)

    opening = _verdict_of(outline).opening(*cautions)
    further_pairs = outline.pairs[len(outline.deciding) :]
    opening["gaps"] += [pair.gap()._asdict() for pair in further_pairs]
    return opening | report | _by_other_names(outline, report) | outline.facts


def _verdict_of(outline: Outline) -> Verdict:
    rows = outline.scored
    if outline.kind == "study" and not outline.pairs:
        known = f"{len(rows)} of {len(outline.rows)} rows are known."
        return Verdict(known, list(about_training(*rows)))
    rivals = [row for row in rows if row is not outline.baseline] or rows
    return verdict(rivals, outline.deciding, is_explored=outline.kind == "grid")


def _by_other_names(outline: Outline, report: Report) -> Report:
    """The keys under which each kind of report is documented to have its rows and pairs."""
    rows, tests = report["rows"], [pair.comparison for pair in outline.pairs]
    if outline.kind == "run":
        of_the_run = {key: value for key, value in rows[0].items() if key not in report}
        return of_the_run | {
            "baseline": rows[1] if len(rows) > 1 else None,
            "comparison": tests[0] if tests else None,
            "per_class": per_class(*outline.rows),
        }
    if outline.kind == "fair":
        variants = [row["variant"] for row in rows]
        return {
            "chosen": dict(zip(variants, rows, strict=True)),
            "comparison": tests[0],
            "comparisons": dict(zip(variants[1:], tests, strict=True)),
            "trials": {
                row.facts["variant"]: row.tuning.trials for row in outline.rows if row.tuning
            },
        }
    if outline.kind == "grid":
        by_label = {pair.ours.label: pair.comparison for pair in outline.pairs}
        settings = []
        for row in rows:
            names = [run["name"] for run in row["runs"]]
            settings.append(row | {"runs": names, "comparison": by_label.get(row["label"])})
        baseline = outline.baseline.label if outline.baseline else None
        return {
            "settings": [row for row in settings if not row.get("is_outside")],
            "baseline": next((row for row in settings if row["label"] == baseline), None),
            "sweep": [run for row in rows if not row.get("is_outside") for run in row["runs"]],
        }
    return {"differences": report["pairs"]}


def ks(report: Report) -> tuple[int, ...]:
    """The top-k errors that are worth showing. Five guesses among five classes never miss."""
    return (1, 5) if report["among"] > 5 else (1,)


def what_was_scored(ours: Row, *others: Row) -> Report:
    """The samples, and the published figures that the errors may or may not stand beside."""
    config, result = ours.first.config, ours.results[0]
    benchmark = published.benchmark_of(config)
    reasons = obstacles(result, benchmark, config.unit)
    runs = [run for row in (ours, *others) for run in row.runs]
    of_forests = {
        "paths": next((run.paths for run in runs if run.paths), None),
        "temperature": next((run.temperature for run in runs if run.temperature != 1), None),
    }
    reasons += changes_to_the_prediction(of_forests)
    is_the_papers = benchmark is not published.IMAGENET or published.is_of_imagenet(
        result.classes, config.unit
    )
    return {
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


def _errors(outcomes: Sequence[Outcomes]) -> dict[str, float]:
    """Gives the mean top-1 and top-5 errors over the seeds."""
    return {f"top{k}_error": float(np.mean([seed.error(k) for seed in outcomes])) for k in (1, 5)}


def _measures(outcomes: Sequence[Outcomes]) -> dict[str, Any]:
    by_sample = {k: np.mean([seed.errors(k) for seed in outcomes], 0) for k in (1, 5)}
    return {
        **_errors(outcomes),
        **{f"top{k}_interval": error_interval(errors) for k, errors in by_sample.items()},
        "log_loss": float(np.mean([seed.log_loss() for seed in outcomes])),
        "calibration_error": float(np.mean([seed.calibration_error() for seed in outcomes])),
    }


def _row(row: Row) -> dict[str, Any]:
    """The errors are an ensemble's, or else the means over the seeds."""
    found: dict[str, Any] = {"name": row.name, "label": row.label, "subject": row.subject}
    found |= {"values": row.values, "published": row.published, **row.facts}
    if not row.results:
        return found | dict.fromkeys(("top1_error", "top5_error", "comparable"))
    whole = row.as_one_model()
    runs = each_run(row)
    tuning = row.tuning
    first = row.result.scores
    by_seed = [result.scores for result in whole.results]
    predictors = {
        name: _measures([scores.predictors[name] for scores in by_seed])
        for name in first.predictors
    }
    turns = [run["steps_a_tree"] for run in runs if run["steps_a_tree"] is not None]
    return found | {
        "head": row.head,
        **{key: row.first.setting.get(f"forest.{key}") for key in ("trees", "depth")},
        "seeds": len(whole.results),
        "models": len(row.runs) if row.ensemble else 1,
        "comparable": what_was_scored(row)["comparable"] and not row.obstacles,
        "predicts_with": first.predicts_with,
        **predictors[first.predicts_with],
        **{f"top{k}_deviation": whole.spread(k)[1] for k in (1, 5)},
        **{f"balanced_top{k}_error": whole.balanced_error(k) for k in (1, 5)},
        "heads": {
            name: _errors([scores.heads[name] for scores in by_seed]) for name in first.heads
        },
        "predictors": predictors,
        "by_trees": [
            {"trees": size, **_errors([scores.by_forest_size[size] for scores in by_seed])}
            for size in first.by_forest_size
        ],
        "unreadable": [{"name": image.name, "reason": image.reason} for image in first.unreadable],
        "head_cost": row.results[0].head_cost,
        "hours": float(np.mean([run.seconds / 3600 for run in row.runs])),
        "steps_a_tree": float(np.mean(turns)) if turns else None,
        "trials": tuning.count if tuning else None,
        "settings": tuning.settings if tuning else None,
        "at_the_edge": tuning.edges if tuning else None,
        "runs": runs,
        "across_runs": _across(row) if row.ensemble else None,
    }


def _pair(pair: Pair) -> dict[str, Any]:
    ours, theirs = pair.ours.published, pair.theirs.published
    gap = round(ours - theirs, 6) if ours and theirs else None
    found = {"name": pair.label, "of": pair.ours.name, "less": pair.theirs.name, "published": gap}
    return found | pair.comparison


def each_run(row: Row) -> list[dict[str, Any]]:
    return [_run(run, result) for run, result in zip(row.runs, row.results, strict=False)]


def _run(run: Run, result: Result) -> dict[str, Any]:
    backbone = run.config.backbone
    pretraining = []
    if backbone.pretrained:
        pretraining.append(f"timm's weights for {backbone.name}, which may have seen these classes")
    if backbone.init_from:
        pretraining.append(f"the backbone of {backbone.init_from}")
    if run.config.init_from:
        pretraining.append(f"the weights and leaves of {run.config.init_from}")
    found = {
        "name": run.name,
        "directory": str(run.directory.path),
        "seed": run.config.seed,
        "images": len(result.labels),
        **_measures([result.scores.prediction]),
        "steps_a_tree": run.config.forest.steps_a_tree(run.step) if run.config.has_trees else None,
        "pretraining": pretraining,
        "head_cost": result.head_cost,
        "leaves_in_use": result.leaves_in_use,
        "by_level": result.by_level,
        "by_paths": result.path_use.get("by_paths", []),
        "scored": result.provenance | {"precision": run.config.precision, "data": result.places[0]},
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
            "megabytes": run.saved.checkpoint.size / 1e6,
            "step": run.step,
            "total_steps": run.total_steps,
            "hours": run.seconds / 3600,
            "starts": [start for start in starts if start["step"] < run.step],
        }
    return found


def _across(row: Row) -> dict[str, Any]:
    varied = {key for run in row.runs for key in differences(row.first.config, run.config)}
    return {"differ_in": sorted(varied)} | {
        f"top{k}_error": dict(zip(("mean", "deviation"), row.spread(k), strict=True))
        for k in (1, 5)
    }


def per_class(ours: Row, theirs: Row | None = None) -> list[dict[str, Any]]:
    classes, labels = ours.result.classes, ours.result.labels
    images = np.bincount(labels, minlength=len(classes))
    wrong = {
        f"{prefix}top{k}_error": np.bincount(labels, row.as_one_model().errors(k).mean(0))
        for prefix, row in (("", ours), ("baseline_", theirs))
        if row and row.shares_samples_with(ours)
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
