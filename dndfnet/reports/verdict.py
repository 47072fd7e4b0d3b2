"""The report's opening words. They claim a win only if the test does and the loser was trained."""

from collections.abc import Sequence
from typing import Any

from dndfnet.evaluation.published import BENCHMARKS
from dndfnet.reports.cautions import listing, sentence
from dndfnet.reports.comparison import direction, direction_across


def verdict(report: dict[str, Any]) -> str:
    if not report["baseline"]:
        sentences = [_alone(report), *_unfinished(report)]
    else:
        sentences = [*_against_baseline(report), *report["comparison"]["cautions"]]
    return " ".join([*sentences, against_paper(report, report["runs"], len(report["runs"]))])


def deciding_k(report: dict[str, Any]) -> int:
    return BENCHMARKS[report["benchmark"]].deciding_k(report["classes"])


def outcome(sign: int, undertrained: bool, ours: str, theirs: str) -> str:
    if not sign:
        return f"there is no clear difference between {ours} and {theirs}"
    if undertrained:
        return f"the comparison of {ours} with {theirs} settles nothing"
    return f"{ours} beats {theirs}" if sign < 0 else f"{ours} loses to {theirs}"


def mean_and_deviation(mean: float, deviation: float | None) -> str:
    return f"{mean:.2f}%" if deviation is None else f"{mean:.2f} ± {deviation:.2f}%"


def gap_over_seeds(across: dict[str, Any], k: int, unit: str) -> str:
    gap, both = across[f"top{k}_difference"], _range(across[f"top{k}_interval_over_both"])
    if by_seed := across[f"top{k}_interval"]:
        return (
            f"{gap:+.2f} points, 95% interval {_range(by_seed)} over seeds, and {both} over seeds "
            f"and {unit}"
        )
    return f"{gap:+.2f} points, 95% interval {both} over {unit}, with no spread over seeds to go by"


def against_paper(scored: dict[str, Any], runs: Sequence[dict[str, Any]], models: int = 1) -> str:
    """`models` is the size of the ensemble, if `runs` are one."""
    return " ".join([*scored["assumptions"], _beside_the_paper(scored, runs, models)])


def _beside_the_paper(scored: dict[str, Any], runs: Sequence[dict[str, Any]], models: int) -> str:
    headline = BENCHMARKS[scored["benchmark"]].headline
    paper = "the published " + " and ".join(f"{row.error}% ({row.model})" for row in headline)
    if reasons := scored["not_comparable_because"]:
        return f"This is not comparable with {paper}, because {', and because '.join(reasons)}."
    caveats = []
    if scored["crops"] > 1 or models > 1:
        caveats.append("those are for one model and one crop")
    if count := len({key for run in runs for key in run["departures"]}):
        caveats.append(f"this departs from {count} of the published settings")
    if any(run["pretraining"] for run in runs):
        caveats.append("this was pretrained")
    return sentence(
        f"It stands beside {paper}" + (f", but {' and '.join(caveats)}" if caveats else "")
    )


def _range(interval: Sequence[float]) -> str:
    return "{:+.2f} to {:+.2f}".format(*interval)


def _subject(side: dict[str, Any]) -> str:
    models = len(side["runs"])
    if models > 1 and side["subject"] == f"the {side['head']}":
        return f"the {side['head']} ensemble of {models}"
    return f"the ensemble of {side['name']}" if models > 1 else side["subject"]


def _alone(report: dict[str, Any]) -> str:
    k = deciding_k(report)
    error, (low, high) = report[f"top{k}_error"], report[f"top{k}_interval"]
    words = (
        f"On {report['images']:,} {report['unit']} {_subject(report)} has {error:.2f}% "
        f"top-{k} error (95% interval {low:.2f} to {high:.2f})"
    )
    if across := report["across_runs"]:
        words += f", and its runs alone have {mean_and_deviation(**across[f'top{k}_error'])}"
    return sentence(words)


def _unfinished(report: dict[str, Any]) -> list[str]:
    early = [
        f"{run['name']} is only at step {training['step']:,} of {training['total_steps']:,}"
        for run in report["runs"]
        if (training := run["training"]) and training["step"] < training["total_steps"]
    ]
    return [f"Training has not ended: {listing(early)}."] if early else []


def _against_baseline(report: dict[str, Any]) -> list[str]:
    baseline, comparison, k = report["baseline"], report["comparison"], deciding_k(report)
    test, error, undertrained = comparison[f"top{k}"], f"top{k}_error", comparison["undertrained"]
    p = f"= {test['mcnemar_p']:.2g}" if test["mcnemar_p"] >= 1e-4 else "< 0.0001"
    words = (
        f"On {report['images']:,} {report['unit']} "
        f"{outcome(direction(test), undertrained, _subject(report), _subject(baseline))}, "
        f"at {report[error]:.2f}% top-{k} error against {baseline[error]:.2f}% "
        f"({test['difference']:+.2f} points, 95% interval {_range(test['interval'])}, "
        f"McNemar p {p})"
    )
    averaged = direction(comparison["means"][f"top{k}"] if comparison["means"] else test)
    if averaged != direction(test):
        others = {-1: "its error is lower", 0: "there is no clear difference", 1: "it is higher"}
        words += f", but with the heads of both averaged {others[averaged]}"
    sentences = [sentence(words)]
    if across := comparison["across_runs"]:
        sign = direction_across(across, k)
        ours, theirs = (mean_and_deviation(**s["across_runs"][error]) for s in (report, baseline))
        sentences.append(
            "Taken one run at a time, and not as ensembles, "
            f"{outcome(sign, undertrained, report['subject'], baseline['subject'])}, at a mean of "
            f"{ours} against {theirs} ({gap_over_seeds(across, k, report['unit'])})."
        )
    return sentences
