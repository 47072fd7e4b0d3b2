"""The report's one sentence. It claims a win only if the paired test does."""

from typing import Any

from dndfnet.evaluation.published import BENCHMARKS


def verdict(report: dict[str, Any]) -> str:
    clauses = [_against_baseline(report) if report["baseline"] else _alone(report)]
    if others := _other_differences(report):
        more = f" and {len(others) - 3} more" if len(others) > 3 else ""
        clauses.append(f"besides the head, the runs differ in {', '.join(others[:3])}{more}")
    sides = [report, report["baseline"]] if report["baseline"] else [report]
    for side in sides:
        for run in side["runs"]:
            if (training := run["training"]) and training["step"] < training["total_steps"]:
                clauses.append(
                    f"{run['name']} is only at step {training['step']:,} "
                    f"of {training['total_steps']:,}"
                )
    return "; ".join([*clauses, against_paper(report)]) + "."


def _other_differences(report: dict[str, Any]) -> list[str]:
    """Settings whose effect would pass for the head's."""
    settings = report["comparison"]["settings"] if report["baseline"] else {}
    others = set(settings) - {"head", "seed", "experiment"} if "head" in settings else set()
    return sorted(others, key=lambda key: (not key.startswith("train."), key))


def p_value(p: float) -> str:
    return f"{p:.2g}" if p >= 1e-4 else "< 0.0001"


def _subject(side: dict[str, Any], by_name: bool = False) -> str:
    models = len(side["runs"])
    if by_name or not side["runs"][0]["training"]:
        return f"the ensemble of {side['name']}" if models > 1 else f"the model {side['name']}"
    return f"the {side['head']} ensemble of {models}" if models > 1 else f"the {side['head']}"


def deciding_k(report: dict[str, Any]) -> int:
    """As in the paper, unless there are so few classes that no model can miss the top five."""
    return BENCHMARKS[report["benchmark"]].k if report["classes"] > 5 else 1


def _alone(report: dict[str, Any]) -> str:
    k = deciding_k(report)
    error, (low, high) = report[f"top{k}_error"], report[f"top{k}_interval"]
    return (
        f"On {report['images']:,} {report['unit']} {_subject(report)} has {error:.2f}% "
        f"top-{k} error (95% interval {low:.2f} to {high:.2f})"
    )


def _against_baseline(report: dict[str, Any]) -> str:
    baseline, comparison = report["baseline"], report["comparison"]
    ours, theirs = (_subject(s, report["head"] == baseline["head"]) for s in (report, baseline))
    k = deciding_k(report)
    test, error = comparison[f"top{k}"], f"top{k}_error"
    outcome = {
        -1: f"{ours} beats {theirs}",
        0: f"there is no clear difference between {ours} and {theirs}",
        1: f"{ours} loses to {theirs}",
    }[_direction(test)]
    low, high = test["interval"]
    p = p_value(test["mcnemar_p"])
    clause = (
        f"On {report['images']:,} {report['unit']} {outcome}, "
        f"at {report[error]:.2f}% top-{k} error "
        f"against {baseline[error]:.2f}% ({test['difference']:+.2f} points, 95% interval "
        f"{low:+.2f} to {high:+.2f}, McNemar p {p if p.startswith('<') else f'= {p}'})"
    )
    averaged = _direction(comparison["means"][f"top{k}"] if comparison["means"] else test)
    if averaged != _direction(test):
        words = {-1: "it wins", 0: "there is no clear difference", 1: "it loses"}
        clause += f", but with the heads of both averaged {words[averaged]}"
    return clause


def _direction(test: dict[str, Any]) -> int:
    return (1 if test["difference"] > 0 else -1) if test["is_clear"] else 0


def against_paper(report: dict[str, Any]) -> str:
    headline = BENCHMARKS[report["benchmark"]].headline
    paper = "the published " + " and ".join(f"{row.error}% ({row.model})" for row in headline)
    if reasons := report["not_comparable_because"]:
        return f"this is not comparable with {paper}, because {' and '.join(reasons)}"
    runs = report["runs"]
    caveats = []
    if report["crops"] > 1 or len(runs) > 1:
        caveats.append("those are for one model and one crop")
    if count := len({key for run in runs for key in run["departures"]}):
        caveats.append(f"this departs from {count} of the published settings")
    if any(run["pretraining"] for run in runs):
        caveats.append("this was pretrained")
    return f"it stands beside {paper}" + (f", but {' and '.join(caveats)}" if caveats else "")
