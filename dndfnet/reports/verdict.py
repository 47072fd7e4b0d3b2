"""A report's opening: one sentence, the differences to draw beside it, and a list of cautions.

The sentence claims a win only if the test does and both sides were trained to their end.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dndfnet.config.run import as_typed
from dndfnet.errors import counted
from dndfnet.evaluation.published import BENCHMARKS
from dndfnet.evaluation.rows import Row
from dndfnet.evaluation.statistics import error_interval, over_seeds
from dndfnet.reports.cautions import (
    about_training,
    about_tuning,
    at_chance,
    trees_take_turns,
    unfinished,
)
from dndfnet.reports.comparison import Comparison, Gap, Pair, direction
from dndfnet.reports.words import listing, sentence

_EQUAL_ENOUGH = 2  # the largest class over the smallest


@dataclass(frozen=True)
class Verdict:
    sentence: str
    cautions: Sequence[str] = ()
    gaps: Sequence[Gap] = ()

    def opening(self, *more_cautions: str) -> dict[str, Any]:
        """The first keys of report.json."""
        return {
            "verdict": self.sentence,
            "cautions": list(dict.fromkeys([*self.cautions, *more_cautions])),
            "gaps": [gap._asdict() for gap in self.gaps],
        }


def verdict(rows: Sequence[Row], pairs: Sequence[Pair], is_explored: bool = False) -> Verdict:
    """Judges one row, a pair, or one row against several rivals.

    If the rows were only explored, the best is not said to win, since these very scores pick it.
    """
    if is_explored and len(rows) > 1:
        found = _lowest(rows, pairs)
    elif not pairs:
        found = _alone(rows[0])
    elif len(pairs) > 1:
        found = _against_several(pairs)
    else:
        found = _on_models(pairs[0]) if pairs[0].is_of_models else _on_methods(pairs[0])
    if len(rows) > 2 or (is_explored and len(rows) > 1):
        found = replace(found, cautions=_each_once(found.cautions, rows, pairs))
    return found


def _each_once(cautions: Sequence[str], rows: Sequence[Row], pairs: Sequence[Pair]) -> list[str]:
    """Replaces what each pair says of its own two rows by the same about all rows together."""
    by_pairs: set[str] = set()
    compared: list[Row] = []
    for pair in pairs:
        by_pairs.update(about_tuning(pair.ours, pair.theirs))
        by_pairs.update(about_training(pair.ours, pair.theirs))
        for row in (pair.ours, pair.theirs):
            if not any(row is known for known in compared):
                compared.append(row)
    others = [row for row in rows if not any(row is known for known in compared)]
    kept = [caution for caution in cautions if caution not in by_pairs]
    return [*kept, *about_tuning(*compared), *about_training(*compared, *others)]


def _on_methods(pair: Pair, lead: str = "") -> Verdict:
    """Judges the runs' mean errors. `lead` replaces the sentence's opening words."""
    ours, theirs = pair.ours, pair.theirs
    if not pair.is_of_models:
        ours, theirs = ours.as_one_model(), theirs.as_one_model()
    comparison, gap = pair.comparison, pair.gap(of_means=True)
    outcome = _outcome(pair.sign(of_means=True), pair, ours.subject, theirs.subject)
    words = (
        f"{outcome}, at {mean_error(ours)} top-{ours.k} error against {mean_error(theirs)} "
        f"({gap} over {_covered(ours, theirs, comparison)})"
    )
    words += _stopped_early(ours, theirs) or _power([pair])
    words += on_unequal_classes(ours, theirs)
    opening = lead or _effort([ours, theirs])
    return Verdict(sentence(opening + words), comparison["cautions"], [gap])


def _against_several(pairs: Sequence[Pair]) -> Verdict:
    ours, rivals = pairs[0].ours, [pair.theirs for pair in pairs]
    by_relation: dict[str, list[str]] = {}
    for pair in pairs:
        relation = _relation(pair.sign(), pair)
        rival = f"{pair.theirs.subject} ({mean_error(pair.theirs)})"
        by_relation.setdefault(relation, []).append(rival)
    clauses = [f"{relation} {listing(names)}" for relation, names in by_relation.items()]
    words = (
        f"{ours.subject}, at {mean_error(ours)} top-{ours.k} error on {_samples(ours)}, "
        f"{', and '.join(clauses)}"
    )
    words += _stopped_early(ours, *rivals) or _power(pairs)
    words += on_unequal_classes(ours, *rivals)
    cautions = [caution for pair in pairs for caution in pair.comparison["cautions"]]
    best = min(ours, *rivals, key=lambda row: row.spread(ours.k)[0])
    if best is not ours:
        cautions.insert(
            0,
            f"The lowest mean error is that of {best.subject}. Each side is tested only against "
            "the first, so list another first to test against that one.",
        )
    gaps = [pair.gap() for pair in pairs]
    return Verdict(sentence(_effort([ours, *rivals]) + words), cautions, gaps)


def _effort(rows: Sequence[Row]) -> str:
    """Gives the opening words that count the trials, or nothing unless all rows were tuned."""
    trials = [row.tuning.count for row in rows if row.tuning]
    if len(trials) < len(rows):
        return ""
    if len(set(trials)) > 1:
        efforts = [
            f"{counted(count, 'trial')} of {row.subject}"
            for count, row in zip(trials, rows, strict=True)
        ]
        return f"After {listing(efforts)}, "
    kind = "head" if len({row.head for row in rows}) == len(rows) else "variant"
    return f"After {counted(trials[0], 'trial')} of each {kind}, "


def _stopped_early(*rows: Row) -> str:
    runs = unfinished(*rows)
    return f"; {runs}" if runs else ""


def _power(pairs: Sequence[Pair]) -> str:
    """Gives the clause that says how large a difference the seeds could have shown."""
    sizes = sorted(pair.detectable for pair in pairs if pair.detectable)
    if len(sizes) < len(pairs):
        return ""
    if sizes[-1] >= 100:
        return "; these seeds are too few to be sure of showing any difference, so add more"
    points = " to ".join(dict.fromkeys(f"{size:.1f}" for size in (sizes[0], sizes[-1])))
    return f"; these seeds would usually have shown a true difference of {points} points"


def _on_models(pair: Pair) -> Verdict:
    """Judges two models or ensembles. Any other test of theirs is the first caution."""
    ours, theirs, comparison = pair.ours, pair.theirs, pair.comparison
    k = ours.k
    cautions = []
    gaps = [pair.gap()]
    test = comparison[f"top{k}"]
    errors = [f"{row.result.scores.prediction.error(k):.2f}%" for row in (ours, theirs)]
    outcome = _outcome(pair.sign(), pair, _model(ours), _model(theirs))
    words = f"On {_samples(ours)} {outcome}, at {errors[0]} top-{k} error against {errors[1]}"
    if not test["is_clear"] and gaps[0].low * gaps[0].high > 0:
        cautions.append(
            f"The interval leaves out zero, but McNemar's p is {test['mcnemar_p']:.2g}."
        )
    averaged = direction((comparison["means"] or comparison)[f"top{k}"])
    if averaged != pair.sign() and not _shows_nothing(pair):
        outcome = _outcome(averaged, pair, _model(ours), _model(theirs))
        cautions.append(f"With the heads of both averaged, {outcome}.")
    if comparison["across_runs"]:
        singly = _on_methods(pair, "Taken one run at a time, ")
        cautions.append(singly.sentence)
        gaps.append(singly.gaps[0]._replace(label="One run at a time"))
    words += f" ({gaps[0]}){_stopped_early(ours, theirs)}"
    words += on_unequal_classes(ours.as_one_model(), theirs.as_one_model())
    return Verdict(f"{words}.", cautions + comparison["cautions"], gaps)


def _alone(row: Row) -> Verdict:
    k, whole = row.k, row.as_one_model()
    low, high = error_interval(whole.errors(k).mean(0))
    seeds = "" if row.is_one_model else f" over {len(row.runs)} seeds"
    words = (
        f"On {_samples(row)} {_model(row)} has {mean_error(whole)} top-{k} error{seeds} "
        f"(95% interval {low:.2f} to {high:.2f})"
    )
    if row.ensemble:
        words += f", and its runs alone have {mean_error(row)}"
    words += on_unequal_classes(whole)
    return Verdict(f"{words}.", [*about_training(row), *at_chance(row)])


def _lowest(rows: Sequence[Row], pairs: Sequence[Pair]) -> Verdict:
    k, unit = rows[0].k, rows[0].first.config.unit
    best = min(rows, key=lambda row: (row.spread(k)[0], row.log_loss))
    words = f"Of {len(rows)} settings, {best.subject} has the lowest top-{k} error, "
    words += mean_error(best)
    if not best.is_one_model:
        words += f" over {len(best.runs)} seeds"
    notes = [f"The best setting was picked on the {unit} that score it, which flatters it."]
    tied = [row for row in rows if row is not best and row.spread(k)[0] == best.spread(k)[0]]
    if tied:
        notes.append(f"It ties with {len(tied)} more, none of which has a lower log-loss.")
    if not all(row.shares_samples_with(best) for row in rows):
        notes.append(f"The settings were not all scored on the same {unit}.")
    forests = [row.first for row in rows if row.has_trees]
    notes += trees_take_turns((run.config.forest, run.step) for run in forests)
    if caution := untuned(rows):
        notes.append(caution)
    pair = next((pair for pair in pairs if pair.ours is best), None)
    if not pair:
        return Verdict(f"{words}{on_unequal_classes(best)}.", notes)
    words += f", against {mean_error(pair.theirs)} for {pair.theirs.subject} ({pair.gap()})"
    words += f"{on_unequal_classes(best, pair.theirs)}."
    return Verdict(words, [*pair.comparison["cautions"], *notes], [pair.gap()])


def untuned(rows: Sequence[Row]) -> str:
    """Gives the caution that the rows share their rates, or nothing if they do not."""
    if len(rows) < 2 or any(row.tuning for row in rows):
        return ""
    configs = [row.first.trained_with for row in rows]
    rates = {
        (config.rate_key, config.result_settings()[config.rate_key], config.train.lr)
        for config in configs
    }
    if len(rates) > len({config.rate_key for config in configs}):
        return ""
    shared = listing([f"{key}={as_typed(rate)}" for key, rate, _ in sorted(rates)])
    return (
        f"These settings were not tuned: each has {shared}, which may suit some better than "
        "others. sweep=fair tunes each by itself."
    )


def on_unequal_classes(*rows: Row) -> str:
    """Gives the end of a verdict, where a low error may come from the classes' sizes alone."""
    labels, k = rows[0].result.labels, rows[0].k
    sizes = np.bincount(labels)
    if sizes.max() <= _EQUAL_ENOUGH * sizes[sizes > 0].min():
        return ""
    errors = [row.balanced_error(k) for row in rows]
    balanced = " against ".join(f"{error:.2f}%" for error in errors)
    if len(rows) > 2:
        balanced = f"{errors[0]:.2f}% against {min(errors[1:]):.2f}% to {max(errors[1:]):.2f}%"
    words = f"; the classes are unequal, and the balanced top-{k} error is {balanced}"
    commonest = np.argsort(-sizes)[:k]
    trivial = np.isin(labels, commonest, invert=True).astype(float)  # errors of naming only those
    weak = [
        row.subject for row in rows if over_seeds(row.errors(k), trivial[None]).interval[1] >= 0
    ]
    if weak:
        verb = "are" if len(weak) > 1 else "is"
        answer = "the commonest class" if k == 1 else f"the {k} commonest classes"
        words += (
            f"; {listing(weak)} {verb} not clearly better than always "
            f"naming {answer}, which has {100 * trivial.mean():.2f}% error"
        )
    return words


def mean_error(row: Row) -> str:
    mean, deviation = row.spread(row.k)
    return f"{mean:.2f}%" if deviation is None else f"{mean:.2f} ± {deviation:.2f}%"


def changes_to_the_prediction(scored: dict[str, Any]) -> list[str]:
    """How the trees' votes differ from the paper's equations."""
    wording = {
        "paths": "each tree followed only its likeliest paths (paths={})",
        "temperature": "the splits were rescaled, unlike the paper's (temperature={:g})",
    }
    return [words.format(scored[key]) for key, words in wording.items() if scored.get(key)]


def against_paper(
    scored: dict[str, Any],
    runs: Sequence[dict[str, Any]],
    models: int = 1,
    obstacles: Sequence[str] = (),
) -> list[str]:
    """The last cautions: what was assumed of the samples, and how they relate to the paper's.

    `models` is the size of the ensemble, if `runs` are one.
    """
    if not scored["benchmark"]:
        changes = [f"{change.capitalize()}." for change in changes_to_the_prediction(scored)]
        return [*scored["assumptions"], *changes]
    headline = BENCHMARKS[scored["benchmark"]].headline
    paper = "the published " + " and ".join(f"{row.error}% ({row.model})" for row in headline)
    caveats = []
    if scored["crops"] > 1 or models > 1:
        caveats.append("those are for one model and one crop")
    if count := len({key for run in runs for key in run["departures"]}):
        caveats.append(f"the settings depart from {count} of the published ones")
    if any(run["pretraining"] for run in runs):
        caveats.append("this was pretrained")
    reasons = [*scored["not_comparable_because"], *obstacles]
    if reasons:
        words = f"This is not comparable with {paper}, because {', and because '.join(reasons)}"
    elif caveats:
        words = f"This stands beside {paper}, but {' and '.join(caveats)}"
    else:
        words = f"This stands beside {paper}"
    return [*scored["assumptions"], f"{words}."]


def _settles_nothing(sign: int, pair: Pair) -> bool:
    return _shows_nothing(pair) or bool(sign and pair.comparison["undertrained"])


def _shows_nothing(pair: Pair) -> bool:
    """Runs that stopped early, or had unlike inputs, can show neither a win nor a tie."""
    return bool(unfinished(pair.ours, pair.theirs) or pair.comparison["unlike_inputs"])


def _relation(sign: int, pair: Pair) -> str:
    if _settles_nothing(sign, pair):
        return "cannot be judged against"
    if not sign:
        return "is not clearly apart from"
    return "beats" if sign < 0 else "loses to"


def _outcome(sign: int, pair: Pair, ours: str, theirs: str) -> str:
    if _settles_nothing(sign, pair):
        return f"the comparison of {ours} with {theirs} settles nothing"
    if not sign:
        return f"there is no clear difference between {ours} and {theirs}"
    return f"{ours} {_relation(sign, pair)} {theirs}"


def _covered(ours: Row, theirs: Row, comparison: Comparison) -> str:
    """Names the luck that an interval allows for. Seeds without any spread add none."""
    if not comparison["across_runs"][f"top{ours.k}_interval"]:
        return _samples(ours)
    seeds = " or ".join(dict.fromkeys(str(len(row.results)) for row in (ours, theirs)))
    return f"{seeds} seeds and {_samples(ours)}"


def _model(row: Row) -> str:
    if row.ensemble and row.subject == f"the {row.head}":
        return f"the {row.head} ensemble of {len(row.runs)}"
    if row.ensemble and row.subject == row.name:  # a name of the user's
        return f"the ensemble {row.name}"
    return f"the ensemble of {row.name}" if row.ensemble else row.subject


def _samples(row: Row) -> str:
    return f"{len(row.result.labels):,} {row.first.config.unit}"
