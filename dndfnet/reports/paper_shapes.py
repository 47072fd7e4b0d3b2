"""Whether a forest's training has the shapes of the paper's figures 3 to 5.

Runs come in all sizes, so no figure is held against the paper's own. Each curve is read at a tenth
of the run and at its end, which stand for the paper's epochs 100 and 1000.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from dndfnet.evaluation import published
from dndfnet.evaluation.rows import Row
from dndfnet.evaluation.statistics import margin
from dndfnet.reports.curves import Curve, History, history
from dndfnet.reports.words import listing, sentence

_FIGURES = "the paper's figures 3 to 5"
_LATEST_EARLY_SCORE = 0.25  # of the run: a later score cannot stand for its first tenth

# The limits are ours, and are loose: the paper's curves pass each of them by far.
_LEAST_HARDENING = 5  # points, in the per cent of split outputs that are crisp
_MOSTLY_CRISP = 50  # per cent
_ENTROPY_GONE = 10  # per cent of a uniform leaf's
_MOST_ENTROPY_KEPT = 0.7  # at the end, as a share of that after a tenth
_MEMORISED = 0.25  # the training error, as a share of the error on unseen samples


class Finding(NamedTuple):
    is_as_published: bool
    clause: str


def against_the_figures(row: Row) -> dict[str, Any]:
    """Gives a forest's entry in report.json. What cannot be judged is None."""
    logs = [history(run) for run in row.runs]
    histograms = Curve.of(logs, "split_histogram")
    entry: dict[str, Any] = {"row": row.label, "splits": None, "entropy": None, "errors": None}
    if obstacle := _obstacle(row, histograms.epochs):
        words = f"{row.subject} cannot be held against {_FIGURES}, because {obstacle}"
        return entry | {"sentence": sentence(words)}

    early, end = histograms.nearest(0.1), histograms.epochs[-1]
    samples = logs[0].get("held_out_samples", {}).get(end, len(row.result.labels))
    findings = {
        "splits": splits(logs, early, end),
        "entropy": entropy(logs, early, end, len(row.first.classes)),
        "errors": errors(logs, early, end, row.k, samples),
    }
    entry |= {name: finding.is_as_published for name, finding in findings.items()}
    words = f"Between epochs {early:g} and {end:g} of {row.subject}, "
    return entry | {"sentence": f"{words}{_in_words(list(findings.values()))}."}


def _obstacle(row: Row, epochs: Sequence[float]) -> str | None:
    if any(run.step < run.total_steps for run in row.runs):
        return "its training has not ended"
    if not epochs or epochs[0] > _LATEST_EARLY_SCORE * epochs[-1]:
        return "its log has no scores from the first quarter of its training"
    return None


def _in_words(findings: Sequence[Finding]) -> str:
    alike = [finding.clause for finding in findings if finding.is_as_published]
    unlike = [finding.clause for finding in findings if not finding.is_as_published]
    if not unlike:
        return f"{listing(alike)}, all as in {_FIGURES}"
    if not alike:
        return f"{listing(unlike)}, all unlike {_FIGURES}"
    return f"{listing(alike)}, as in {_FIGURES}; unlike them, {listing(unlike)}"


def splits(logs: Sequence[History], early: float, end: float) -> Finding:
    """In figure 3 the outputs move toward 0 and 1, where nearly all of them end."""
    histograms = Curve.of(logs, "split_histogram")

    def crisp(epoch: float) -> float:
        shares = histograms.mean_at(epoch)
        return 100 * float(shares[0] + shares[-1])

    first, last = crisp(early), crisp(end)
    figures = f"({first:.0f}% of their outputs are crisp at first, and {last:.0f}% in the end)"
    if last - first < _LEAST_HARDENING:
        state = "stay soft" if last < _MOSTLY_CRISP else "are hard early and harden no further"
        return Finding(False, f"the splits {state} {figures}")
    if last < _MOSTLY_CRISP:
        return Finding(False, f"the splits harden only in part {figures}")
    return Finding(True, f"the splits harden {figures}")


def entropy(logs: Sequence[History], early: float, end: float, classes: int) -> Finding:
    """In figure 4 the leaves keep most of their entropy at first, and lose it over the run."""
    forests = [Curve.of(logs, key) for key in logs[0] if key.startswith("leaf_entropy/")]

    def per_cent_of_uniform(epoch: float) -> float:
        bits = sum(float(forest.mean_at(epoch)) for forest in forests) / len(forests)
        return 100 * bits / math.log2(max(classes, 2))

    first, last = per_cent_of_uniform(early), per_cent_of_uniform(end)
    in_the_paper = " to ".join(
        f"{bits / math.log2(published.CLASSES):.0%}" for bits in published.LEAF_ENTROPY.values()
    )
    figures = (
        f"(from {first:.0f}% to {last:.0f}% of a uniform leaf's; the paper has {in_the_paper})"
    )
    if first < _ENTROPY_GONE:
        return Finding(False, f"the leaves' entropy is gone early {figures}")
    if last > _MOST_ENTROPY_KEPT * first:
        state = "hardly falls" if last < first else "does not fall"
        return Finding(False, f"the leaves' entropy {state} {figures}")
    return Finding(True, f"the leaves' entropy falls {figures}")


def errors(logs: Sequence[History], early: float, end: float, k: int, samples: int) -> Finding:
    """In figure 5 the error falls to the end, and the training error nears zero only late."""
    unseen = Curve.of(logs, f"held_out_top{k}_error")
    first, last = float(unseen.mean_at(early)), float(unseen.mean_at(end))
    lowest_at = min(unseen.epochs, key=lambda epoch: float(unseen.mean_at(epoch)))
    lowest = float(unseen.mean_at(lowest_at))
    if last - lowest > margin(samples, last):
        course = f"turns upward (from {lowest:.1f}% at epoch {lowest_at:g} to {last:.1f}%)"
        falls = False
    else:
        falls = first - last > margin(samples, last)
        course = "falls" if falls else "does not clearly fall"
        course += f" (from {first:.1f}% to {last:.1f}%)"
    clause = f"the top-{k} error {course}"

    training = Curve.of(logs, f"train_top{k}_error")
    if not {early, end} <= set(training.epochs):
        return Finding(falls, f"{clause} with no training error logged")
    first_fit, last_fit = float(training.mean_at(early)), float(training.mean_at(end))
    if first_fit <= _MEMORISED * first:
        fit = f"is near zero early ({first_fit:.1f}% at first)"
        return Finding(False, f"{clause} while the training error {fit}")
    if last_fit > _MEMORISED * last:
        fit = f"does not near zero ({last_fit:.1f}% in the end)"
        return Finding(False, f"{clause} while the training error {fit}")
    return Finding(falls, f"{clause} while the training error ends far lower ({last_fit:.1f}%)")
