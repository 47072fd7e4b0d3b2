"""A sweep's report: each setting's mean and spread over its seeds, and each against a baseline."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from dndfnet.config.run import as_typed
from dndfnet.errors import UserError
from dndfnet.evaluation.runs import Side
from dndfnet.reports import cautions
from dndfnet.reports.comparison import compare
from dndfnet.reports.figures import report_figures
from dndfnet.reports.folder import ReportFolder
from dndfnet.reports.grid import DEPTH, TREES, Grid, Setting, label, phrases, rank
from dndfnet.reports.naming import called, marked, require_names, spelt
from dndfnet.reports.style import COLOURS
from dndfnet.reports.summary import (
    FORMAT_VERSION,
    Report,
    each_run,
    ks,
    over_seeds,
    what_was_scored,
)
from dndfnet.reports.sweep_figures import sweep_figures
from dndfnet.reports.table import Cell, Estimate, Table, time_unit
from dndfnet.reports.tables import costs_table, error_columns, errors
from dndfnet.reports.verdict import (
    Verdict,
    against_paper,
    gap_of_means,
    mean_error,
    on_unequal_classes,
    verdict,
)
from dndfnet.reports.writing import write_outputs

_SHAPE = {"depth": DEPTH, "trees": TREES}  # None for a head without trees


def write_sweep_report(
    folder: ReportFolder,
    name: str,
    singles: Sequence[Side],
    left_out: Sequence[str],
    baseline: Side | None = None,
    names: Sequence[str] = (),
) -> tuple[Report, list[Table]]:
    """`singles` are the runs, each scored alone."""
    values, sides = _by_setting(singles, name)
    # A baseline among the sweep's own runs stands for their setting, which is then shown once.
    own = [n for n, side in enumerate(sides) if baseline and _digests(baseline) <= _digests(side)]
    shown = [*sides]
    if baseline and not own:
        shown.append(replace(baseline, name="baseline", label="Baseline", subject="the baseline"))
    require_names(names, len(shown), [side.name for side in shown])
    shown = [*map(called, shown, names)] or [*map(marked, shown)]
    sides = shown[: len(sides)]
    control = shown[own[0] if own else -1] if baseline and len(shown) > 1 else None
    rivals = [side for side in sides if side is not control]
    if control and not any(side.shares_samples_with(control) for side in rivals):
        raise UserError(
            "The baseline and the sweep were scored on different samples or classes, so they "
            "cannot be paired. Give data.root=DIR and split=val to score all on one set."
        )
    rows = [_setting(side, each, control) for side, each in zip(shown, [*values, {}], strict=False)]
    notes = [f"Some runs were not scored: {', '.join(left_out)}."] if left_out else []
    if baseline and control and (seeds := len(control.runs)) > len(baseline.runs):
        notes.append(f"The baseline is one of the settings, so all its {seeds} seeds are used.")
    ranked = [row for side, row in zip(shown, rows, strict=True) if side is not control]
    scored = what_was_scored(*shown)
    report: Report = {
        **_opening(rivals, ranked, control, notes),
        "format_version": FORMAT_VERSION,
        **{key: scored[key] for key in ("split", "crops", "paths", "temperature")},
        "settings": rows[: len(sides)],
        "baseline": control and over_seeds(control),
        "sweep": [*_runs(sides, singles)],
    }
    k, grid = sides[0].k, Grid(rows)
    printed = [*filter(None, [grid.table(k), _settings_table(rows, scored, k, control)])]
    tables = [*printed, costs_table(shown), _runs_table(report["sweep"], scored)]
    pictures = sweep_figures(grid, k, named=bool(names))
    if len(shown) <= len(COLOURS):
        pictures += report_figures(shown, in_detail=len(shown) <= 2)
    write_outputs(folder, report, name, tables, pictures)
    return report, printed


def _digests(side: Side) -> set[tuple[str, str]]:
    """Of the weights, and of the samples that they were scored on."""
    return {(run.digest, of.fingerprint) for run, of in zip(side.runs, side.results, strict=True)}


def _by_setting(singles: Sequence[Side], name: str) -> tuple[list[dict[str, Any]], list[Side]]:
    """The values that tell each setting from the others, in their order, and its seeds."""
    groups: dict[str, dict[int, Side]] = defaultdict(dict)
    for single in singles:
        # A second run of one seed, as on other hardware, would make the spread look smaller.
        groups[repr(single.first.setting)].setdefault(single.first.config.seed, single)
    sides = [Side.of([seeds[seed] for seed in sorted(seeds)]) for seeds in groups.values()]
    settings = [side.first.setting for side in sides]
    keys = _telling(settings)
    sides.sort(key=lambda side: [rank(side.first.setting.get(key)) for key in keys])
    settings = [side.first.setting for side in sides]
    values = [{key: each[key] for key in keys if key in each} for each in settings]

    def described(side: Side, own: dict[str, Any]) -> Side:
        traits = phrases(own, keys)
        return replace(
            side,
            name=" ".join(f"{key}={as_typed(value)}" for key, value in own.items()) or name,
            label=label(own or {"head": side.head}, keys),
            subject=f"the {spelt(side.head)}"
            + (f" with {cautions.listing(traits)}" if traits else ""),
        )

    return values, [*map(described, sides, values)]


def _telling(settings: Sequence[dict[str, Any]]) -> list[str]:
    """Without what follows from others: a run's length, or all that a preset brings along."""
    keys = _varied(settings)
    consequences = {*keys} - {"experiment", "head"} if "experiment" in keys else {"step"}
    for key in sorted(consequences, key=lambda key: (key != "step", key)):
        rest = [other for other in keys if other != key]
        if len({repr([*map(each.get, rest)]) for each in settings}) == len(settings):
            keys = rest
    return keys


def _varied(settings: Sequence[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if len({repr(each[key]) for each in settings if key in each}) > 1]


def _setting(side: Side, values: dict[str, Any], control: Side | None) -> Setting:
    shape = {name: side.first.setting.get(key) for name, key in _SHAPE.items()}
    comparison = None
    if control and side.shares_samples_with(control) and not _digests(side) & _digests(control):
        comparison = compare(side, control)
    return over_seeds(side) | shape | {"values": values, "comparison": comparison}


def _runs(sides: Sequence[Side], singles: Sequence[Side]) -> Iterator[dict[str, Any]]:
    varied = _varied([single.first.config.result_settings() for single in singles])
    others = sorted(set(varied) - {"head", *_SHAPE.values()})
    order = [side.first.setting for side in sides]
    for single in sorted(singles, key=lambda each: order.index(each.first.setting)):
        run, own, found = single.first, single.first.config.result_settings(), over_seeds(single)
        assert run.saved, "a sweep's runs are checkpoints"
        yield {
            "name": run.name,
            "label": sides[order.index(run.setting)].label,
            "seed": run.config.seed,
            "images": len(single.result.labels),
            **{f"top{k}_{x}": found[f"top{k}_{x}"] for x in ("error", "interval") for k in (1, 5)},
            **{name: own.get(key) for name, key in _SHAPE.items()},
            "settings": ", ".join(f"{key}={own[key]}" for key in others if key in own),
            "step": run.step,
            "total_steps": run.total_steps,
            "steps_a_tree": found["steps_a_tree"],
            "hours": found["hours"],
            "checkpoint_megabytes": run.saved.checkpoint.path.stat().st_size / 1e6,
        }


def _opening(
    sides: list[Side], settings: list[Setting], control: Side | None, more: Sequence[str]
) -> Report:
    """The best of several settings is not said to win, since these very scores picked it."""
    k, unit = sides[0].k, sides[0].first.config.unit
    ranks = [(each[f"top{k}_error"], each["log_loss"]) for each in settings]
    place = ranks.index(min(ranks))
    best, comparison = sides[place], settings[place]["comparison"]
    figure = mean_error(best) + (f" over {len(best.runs)} seeds" if len(best.runs) > 1 else "")
    words, notes = f"The top-{k} error is {figure}", []
    if len(sides) > 1:
        words = f"Of {len(sides)} settings, {best.subject} has the lowest top-{k} error, {figure}"
        notes.append(f"The best setting was picked on the {unit} that score it, which flatters it.")
        if tied := sum(error == ranks[place][0] for error, _ in ranks) - 1:
            notes.append(f"It ties with {tied} more, none of which has a lower log-loss.")
    if not all(side.shares_samples_with(best) for side in sides):
        notes.append(f"The settings were not all scored on the same {unit}.")
    forests = [side.first for side in sides if side.has_trees]
    notes += cautions.trees_take_turns((run.config.forest, run.step) for run in forests)
    if not (control and comparison):
        finding = Verdict(f"{words}{on_unequal_classes(best)}.")
    elif len(sides) == 1:
        finding = verdict(best, [(control, comparison)])
    else:
        gap = gap_of_means(best, control, comparison)
        words += f", against {mean_error(control)} for {control.subject} ({gap})"
        words += f"{on_unequal_classes(best, control)}."
        finding = Verdict(words, comparison["cautions"], [gap])
    notes += cautions.about_training(*(s for s in sides if s is not best or not comparison))
    paper = against_paper(what_was_scored(best, *sides, control), each_run(best))
    return finding.opening(*notes, *more, *paper)


def _settings_table(
    settings: Sequence[Setting], scored: Report, k: int, control: Side | None
) -> Table:
    unit, scale = time_unit(each["hours"] for each in settings)

    def row(setting: Setting) -> list[Cell]:
        gap, loser = None, ""
        if comparison := setting["comparison"]:
            across = comparison["across_runs"]
            gap = Estimate(across[f"top{k}_difference"], *across[f"top{k}_interval_over_both"])
            if comparison["undertrained"]:
                loser = "the baseline" if gap.value < 0 else "this setting"
        measures = *errors(scored, setting), setting["log_loss"], scale * setting["hours"]
        return [setting["label"], setting["seeds"], *measures, gap, loser]

    columns = ["Setting", "Seeds", *error_columns(scored), "Log-loss"]
    columns += [f"Training {unit}", f"Top-{k} less baseline", "Undertrained"]
    note = (
        "Means over the seeds, and their standard deviations. The time is that of the steps, "
        "on each run's own hardware."
    )
    if control:
        note += (
            f" A difference is from {control.subject}. Its 95% interval covers the choice of "
            "samples, and the luck of training where both sides have several seeds."
        )
    return Table("settings", "The settings", columns, [*map(row, settings)], note)


def _runs_table(runs: Sequence[dict[str, Any]], scored: Report) -> Table:
    unit, scale = time_unit(run["hours"] for run in runs)
    sizes_differ = len({run["images"] for run in runs}) > 1
    columns = ["Setting", "Seed", *error_columns(scored), scored["unit"].capitalize()]
    return Table(
        "sweep",
        "The runs",
        [*columns, "Steps", "Steps a tree", f"Training {unit}", "MB"],
        [
            [
                *(run["label"], run["seed"]),
                *(Estimate(run[f"top{k}_error"], *run[f"top{k}_interval"]) for k in ks(scored)),
                run["images"] if sizes_differ else None,
                *(run["step"], run["steps_a_tree"], scale * run["hours"]),
                run["checkpoint_megabytes"],
            ]
            for run in runs
        ],
        "Errors are per cent, with 95% intervals. Trees that take turns share the steps, and their "
        "mean is given. MB is the size of a checkpoint.",
    )
