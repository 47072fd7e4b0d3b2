"""A report's opening: one sentence, the differences to draw beside it, and a list of cautions.

The sentence claims a win only if the test does and the loser was trained.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dndfnet.evaluation.published import BENCHMARKS
from dndfnet.evaluation.runs import Side
from dndfnet.evaluation.statistics import error_interval, over_seeds
from dndfnet.reports.cautions import about_training, at_chance, listing, sentence
from dndfnet.reports.comparison import Comparison, direction, direction_across

_EQUAL_ENOUGH = 2  # the largest class over the smallest


class Gap(NamedTuple):
    """One error less another, in points, with its interval."""

    label: str
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:+z.2f} points, 95% interval {self.low:+z.2f} to {self.high:+z.2f}"


@dataclass(frozen=True)
class Verdict:
    sentence: str
    cautions: Sequence[str] = ()
    gaps: Sequence[Gap] = ()

    def opening(self, *more_cautions: str) -> dict[str, Any]:
        """The first keys of report.json."""
        return {
            "verdict": self.sentence,
            "cautions": [*dict.fromkeys([*self.cautions, *more_cautions])],
            "gaps": [gap._asdict() for gap in self.gaps],
        }


def verdict(ours: Side, rivals: Sequence[tuple[Side, Comparison]], lead: str = "") -> Verdict:
    """On the runs' mean errors, against one rival or several."""
    gaps = [gap_of_means(ours, *rival) for rival in rivals]
    cautions = [caution for _, comparison in rivals for caution in comparison["cautions"]]
    signs = [direction_across(comparison["across_runs"], ours.k) for _, comparison in rivals]
    error = f"{mean_error(ours)} top-{ours.k} error"
    if len(rivals) == 1:
        ((theirs, comparison),) = rivals
        words = (
            f"{_outcome(signs[0], comparison, ours.subject, theirs.subject)}, at {error} against "
            f"{mean_error(theirs)} ({gaps[0]} over {_covered(ours, theirs, comparison)})"
        )
    else:
        by_relation: dict[str, list[str]] = {}
        for sign, (theirs, comparison) in zip(signs, rivals, strict=True):
            own = by_relation.setdefault(_relation(sign, comparison), [])
            own.append(f"{theirs.subject} ({mean_error(theirs)})")
        clauses = (f"{relation} {listing(own)}" for relation, own in by_relation.items())
        words = f"{ours.subject}, at {error} on {_samples(ours)}, {', and '.join(clauses)}"
    return Verdict(
        sentence(lead + words + on_unequal_classes(ours, *(theirs for theirs, _ in rivals))),
        cautions,
        gaps,
    )


def on_models(ours: Side, theirs: Side, comparison: Comparison) -> Verdict:
    """On two models or ensembles. Any other test of theirs is the first caution."""
    k, cautions = ours.k, []
    test = comparison[f"top{k}"]
    gaps = [Gap(f"{ours.label} − {theirs.label}", test["difference"], *test["interval"])]
    errors = [f"{side.result.scores.prediction.error(k):.2f}%" for side in (ours, theirs)]
    outcome = _outcome(direction(test), comparison, _model(ours), _model(theirs))
    words = f"On {_samples(ours)} {outcome}, at {errors[0]} top-{k} error against {errors[1]}"
    if not test["is_clear"] and gaps[0].low * gaps[0].high > 0:
        cautions.append(
            f"The interval leaves out zero, but McNemar's p is {test['mcnemar_p']:.2g}."
        )
    averaged = direction((comparison["means"] or comparison)[f"top{k}"])
    if averaged != direction(test):
        outcome = _outcome(averaged, comparison, _model(ours), _model(theirs))
        cautions.append(f"With the heads of both averaged, {outcome}.")
    if comparison["across_runs"]:
        singly = verdict(ours, [(theirs, comparison)], "Taken one run at a time, ")
        cautions.append(singly.sentence)
        gaps.append(singly.gaps[0]._replace(label="One run at a time"))
    words += f" ({gaps[0]}){on_unequal_classes(ours.as_one_model(), theirs.as_one_model())}"
    return Verdict(f"{words}.", cautions + comparison["cautions"], gaps)


def alone(side: Side) -> Verdict:
    k, prediction = side.k, side.result.scores.prediction
    low, high = error_interval(prediction.errors(k))
    words = (
        f"On {_samples(side)} {_model(side)} has {prediction.error(k):.2f}% top-{k} error "
        f"(95% interval {low:.2f} to {high:.2f})"
    )
    if side.ensemble:
        words += f", and its runs alone have {mean_error(side)}"
    words += on_unequal_classes(side.as_one_model())
    return Verdict(f"{words}.", [*about_training(side), *at_chance(side)])


def on_unequal_classes(*sides: Side) -> str:
    """The end of a verdict, where a low error may come from the classes' sizes alone."""
    labels, k = sides[0].result.labels, sides[0].k
    sizes = np.bincount(labels)
    if sizes.max() <= _EQUAL_ENOUGH * sizes[sizes > 0].min():
        return ""
    balanced = " against ".join(f"{side.balanced_error(k):.2f}%" for side in sides)
    words = f"; the classes are unequal, and the balanced top-{k} error is {balanced}"
    trivial = np.isin(labels, np.argsort(-sizes)[:k], invert=True).astype(float)
    tests = [over_seeds(side.errors(k), trivial[None]) for side in sides]
    if weak := [s.subject for s, test in zip(sides, tests, strict=True) if test.interval[1] >= 0]:
        answer = "the commonest class" if k == 1 else f"the {k} commonest classes"
        words += (
            f"; {listing(weak)} {'are' if weak[1:] else 'is'} not clearly better than always "
            f"naming {answer}, which has {100 * trivial.mean():.2f}% error"
        )
    return words


def mean_error(side: Side) -> str:
    mean, deviation = side.spread(side.k)
    return f"{mean:.2f}%" if deviation is None else f"{mean:.2f} ± {deviation:.2f}%"


def gap_of_means(ours: Side, theirs: Side, comparison: Comparison) -> Gap:
    across, k = comparison["across_runs"], ours.k
    ends = across[f"top{k}_interval_over_both"]
    return Gap(f"{ours.label} − {theirs.label}", across[f"top{k}_difference"], *ends)


def changes_to_the_prediction(scored: dict[str, Any]) -> list[str]:
    """How the trees' votes differ from the paper's equations."""
    wording = {
        "paths": "each tree followed only its likeliest paths (paths={})",
        "temperature": "the splits were rescaled, unlike the paper's (temperature={:g})",
    }
    return [words.format(scored[key]) for key, words in wording.items() if scored.get(key)]


def against_paper(
    scored: dict[str, Any], runs: Sequence[dict[str, Any]], models: int = 1
) -> list[str]:
    """The last cautions: what was assumed of the samples, and how they relate to the paper's.

    `models` is the size of the ensemble, if `runs` are one.
    """
    if not scored["benchmark"]:
        changes = [f"{each.capitalize()}." for each in changes_to_the_prediction(scored)]
        return [*scored["assumptions"], *changes]
    headline = BENCHMARKS[scored["benchmark"]].headline
    paper = "the published " + " and ".join(f"{row.error}% ({row.model})" for row in headline)
    caveats = []
    if scored["crops"] > 1 or models > 1:
        caveats.append("those are for one model and one crop")
    if count := len({key for run in runs for key in run["departures"]}):
        caveats.append(f"this departs from {count} of the published settings")
    if any(run["pretraining"] for run in runs):
        caveats.append("this was pretrained")
    words = f"This stands beside {paper}" + (f", but {' and '.join(caveats)}" if caveats else "")
    if reasons := scored["not_comparable_because"]:
        words = f"This is not comparable with {paper}, because {', and because '.join(reasons)}"
    return [*scored["assumptions"], f"{words}."]


def _relation(sign: int, comparison: Comparison) -> str:
    if not sign:
        return "is not clearly apart from"
    if comparison["undertrained"]:
        return "cannot be judged against"
    return "beats" if sign < 0 else "loses to"


def _outcome(sign: int, comparison: Comparison, ours: str, theirs: str) -> str:
    if not sign:
        return f"there is no clear difference between {ours} and {theirs}"
    if comparison["undertrained"]:
        return f"the comparison of {ours} with {theirs} settles nothing"
    return f"{ours} {_relation(sign, comparison)} {theirs}"


def _covered(ours: Side, theirs: Side, comparison: Comparison) -> str:
    """The luck that an interval allows for. Seeds without any spread add nothing to it."""
    if not comparison["across_runs"][f"top{ours.k}_interval"]:
        return _samples(ours)
    seeds = " or ".join(dict.fromkeys(str(len(side.runs)) for side in (ours, theirs)))
    return f"{seeds} seeds and {_samples(ours)}"


def _model(side: Side) -> str:
    if side.ensemble and side.subject == f"the {side.head}":
        return f"the {side.head} ensemble of {len(side.runs)}"
    return f"the ensemble of {side.name}" if side.ensemble else side.subject


def _samples(side: Side) -> str:
    return f"{len(side.result.labels):,} {side.first.config.unit}"
