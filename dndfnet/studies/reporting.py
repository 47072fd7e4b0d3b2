"""The rows and pairs of a study's report."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from dndfnet.config.evaluation import EvalConfig
from dndfnet.errors import Outage, UserError
from dndfnet.evaluation.published import TABLE_2
from dndfnet.evaluation.results import Result
from dndfnet.evaluation.rows import Row, Tuning, without_repeats
from dndfnet.evaluation.score_rows import Request, score_rows, with_training_errors
from dndfnet.evaluation.tally import MEAN
from dndfnet.launch.evaluating import open_baseline, open_run, publish
from dndfnet.launch.settings import eval_config
from dndfnet.reports.cautions import listing
from dndfnet.reports.comparison import Pair
from dndfnet.reports.figures import curves_so_far
from dndfnet.reports.grid import rank, varying_settings
from dndfnet.reports.naming import called, described, marked, require_names
from dndfnet.reports.summary import Outline, what_was_scored
from dndfnet.reports.table import Table
from dndfnet.runtime.distributed import Ranks
from dndfnet.runtime.identity import changed_inputs
from dndfnet.runtime.run_dir import runs_in
from dndfnet.studies.fair import FairSweep
from dndfnet.studies.grid import scored_checkpoint
from dndfnet.studies.race import race
from dndfnet.studies.recorded import record_stages
from dndfnet.studies.search import Search
from dndfnet.studies.staged import StagedStudy
from dndfnet.studies.study import Study
from dndfnet.studies.trials import ended_runs

log = logging.getLogger(__name__)

_OUT_OF_REACH = (
    "The paper's absolute errors may be out of reach: we know of no public GoogLeNet near 10.02% "
    "at 100 pixels or without augmentation. A study can settle the difference between heads."
)
_OF_THE_REPORT = {"run", "out", "overwrite", "device", "wandb", "data"}
_MOST_OPEN_FILES = 200


def evaluate_study(
    study: Study, settings: EvalConfig, ranks: Ranks, after_training: bool = False
) -> Path:
    """Gives the report's folder."""
    if isinstance(study, StagedStudy):
        outline = _of_stages(study, settings, ranks, after_training)
        ranks.on_first(partial(record_stages, study))
    elif isinstance(work := study.work(""), FairSweep):
        outline = _of_a_search(work, settings, ranks)
    else:
        outline = _of_a_grid(study.folder, settings, ranks)
    return ranks.on_first(lambda: publish(outline, study.folder / "eval", settings))


def _of_a_grid(folder: Path, settings: EvalConfig, ranks: Ranks) -> Outline:
    """A row for each setting among the folder's runs, each against any baseline."""
    paths, runs, left_out = runs_in(folder), [], {}
    can_hold_all = len(paths) < _MOST_OPEN_FILES
    for path in paths:
        try:
            runs.append(open_run(path, settings.checkpoint, settings, ranks, can_hold_all))
        except Outage:
            raise
        except UserError as error:
            log.warning(str(error))
            left_out[path.name] = str(error)
    requests = {run.directory.path.name: Request([run], settings) for run in without_repeats(runs)}
    outside = [Request(open_baseline(settings, ranks), settings)] if settings.baseline else []
    scored = score_rows([*requests.values(), *outside], ranks, paired=False)
    singles = []
    for name, result in zip([*requests, None], scored, strict=False):
        if isinstance(result, Row):
            singles.append(with_training_errors(result, ranks) if outside else result)
        elif name is None:  # it is the baseline's
            raise result
        else:
            log.warning(str(result))
            left_out[name] = str(result)
    baseline = singles.pop() if outside else None
    if not singles:
        raise UserError(f"No run in {folder} could be scored; see above.")

    rows = _by_setting(singles, folder.name)
    notes = [f"Some runs were not scored: {', '.join(sorted(left_out))}."] if left_out else []
    if changed := changed_inputs([single.first.identity for single in singles]):
        notes.append(
            f"The {listing(changed)} changed between these runs, so their errors say nothing of "
            "their settings."
        )
    outline = partial(
        Outline, "grid", folder.name, has_names=bool(settings.names), missing=[*left_out.values()]
    )
    if baseline is None:
        return outline(_with_names(rows, settings.names), cautions=notes)
    # A baseline among the sweep's own runs stands for their setting, which is then shown once.
    place = next((n for n, row in enumerate(rows) if _digests(baseline) <= _digests(row)), None)
    if place is None:
        place = len(rows)
        named = replace(baseline, name="baseline", label="Baseline", subject="the baseline")
        rows.append(replace(named, facts={"is_outside": True}))
    rows = _with_names(rows, settings.names)
    control = rows[place] if len(rows) > 1 else None
    pairs = _against(control, rows) if control else []
    if control and (seeds := len(control.runs)) > len(baseline.runs):
        notes.append(f"The baseline is one of the settings, so all its {seeds} seeds are used.")
    return outline(rows, pairs, control, cautions=notes)


def _against(control: Row, rows: Sequence[Row]) -> list[Pair]:
    """Each of the rows that was scored on the control's samples, and shares no run with it."""
    alike = [row for row in rows if row is not control and row.shares_samples_with(control)]
    if not alike:
        raise UserError(
            "The baseline and the sweep were scored on different samples or classes, so they "
            "cannot be paired. Give data.root=DIR and split=val to score all on one set."
        )
    rivals = [row for row in alike if not _digests(row) & _digests(control)]
    return [Pair(row, control, comparisons=len(rivals)) for row in rivals]


def _with_names(rows: Sequence[Row], names: Sequence[str]) -> list[Row]:
    require_names(names, len(rows), [row.name for row in rows])
    return [*map(called, rows, names)] or [*map(marked, rows)]


def _digests(row: Row) -> set[tuple[str, str]]:
    """Of the weights, and of the samples that they were scored on."""
    return {(run.digest, of.fingerprint) for run, of in zip(row.runs, row.results, strict=True)}


def _by_setting(singles: Sequence[Row], name: str) -> list[Row]:
    """With their seeds, in the order of the values that tell each from the others."""
    groups: dict[str, dict[int, Row]] = defaultdict(dict)
    for single in singles:
        # A second run of one seed, as on other hardware, would make the spread look smaller.
        groups[repr(single.first.setting)].setdefault(single.first.config.seed, single)
    rows = [Row.of([seeds[seed] for seed in sorted(seeds)]) for seeds in groups.values()]
    keys = varying_settings([row.first.setting for row in rows])
    rows.sort(key=lambda row: [rank(row.first.setting.get(key)) for key in keys])
    for number, row in enumerate(rows):
        setting = row.first.setting
        values = {key: setting[key] for key in keys if key in setting}
        rows[number] = replace(row, values=values, name="" if values else name)
    return described(rows)


def _of_a_search(sweep: FairSweep, settings: EvalConfig, ranks: Ranks) -> Outline:
    """The first variant's winner against each of the others. Only they see the validation set."""
    folder = sweep.folder
    if settings.baseline or settings.checkpoint or settings.split == "holdout":
        raise UserError(
            f"{folder} is a fair sweep, which compares its own winners, at their last step "
            "and on the validation set. Leave baseline, checkpoint and split out, or give some of "
            "its runs as 'run=[A,B,C]' split=val."
        )
    if settings.temperature != 1:
        raise UserError(
            f"{folder} is a fair sweep, and a temperature would tune only its forest. Leave it "
            "out, or give some of its runs as 'run=[A,B,C]'."
        )

    def winners() -> tuple[Search, list[list[Path]]]:
        search = sweep.search()
        if not (search and search.is_finished()):
            unfinished = f"The sweep in {folder} has not finished. Run its training command again."
            raise UserError(" ".join(sweep.failures()) or unfinished)
        require_names(settings.names, len(search.plan.trials), [*search.plan.trials])
        return search, [
            [
                scored_checkpoint(run, outcome, seed).path
                for seed, (run, outcome) in search.seeds(variant).items()
                if outcome and not outcome.failure
            ]
            for variant in search.plan.trials
        ]

    search, paths = ranks.on_first(winners)
    plan, settings = search.plan, settings.model_copy(update={"split": "val"})
    requests = [
        Request([open_run(path, None, settings, ranks) for path in seeds], settings)
        for seeds in paths
    ]
    rows = []
    for variant, row in zip(plan.trials, score_rows(requests, ranks, paired=True), strict=True):
        assert isinstance(row, Row)
        tuning = ranks.on_first(partial(_tuning, search, variant, row))
        row = replace(row, tuning=tuning, failed_seeds=len(plan.seeds) - len(row.runs))
        row = replace(row, values=plan.variants[variant], facts={"variant": variant})
        rows.append(with_training_errors(row, ranks))
    rows = described(rows)
    if plan.are_named:
        rows = [
            called(replace(row, values={}), name)
            for row, name in zip(rows, plan.trials, strict=True)
        ]
    ours, *rivals = rows = _with_names(rows, settings.names)
    share, unit = ours.first.trained_with.data.holdout_share, ours.first.config.unit
    size = f"{plan.holdout_per_class:,}"
    if share:
        size = f"{share:.0%} of each class, up to {size}"
    return Outline(
        "fair",
        f"{ours.label} against {listing([each.label for each in rivals])}, equally tuned",
        rows,
        [Pair(ours, each, comparisons=len(rivals)) for each in rivals],
        has_names=bool(settings.names),
        note=f"No run was trained on the hold-out of {size} {unit} a class.",
        facts={"holdout_per_class": plan.holdout_per_class, "holdout_share": share},
    )


def _tuning(search: Search, variant: str, row: Row) -> Tuning:
    trials, winner = [], search.winner(variant)
    for trial in search.plan.trials[variant]:
        ended = search.outcomes[trial.name]
        assert ended, "only a finished search is scored"
        trials.append(
            {"name": trial.name, "settings": trial.settings, "failure": ended.failure}
            | {f"top{k}_error": ended.errors.get(k) for k in (1, 5)}
            | {"log_loss": ended.log_loss, "won": trial == winner}
        )
    # Every trial in the folder counts, though the plan may not list them all.
    known = {trial.name for trial in search.plan.all_trials}
    unlisted = [
        name
        for name, config in ended_runs(search.folder).items()
        if (config.head, config.seed) == (variant, search.plan.seeds[0]) and name not in known
    ]
    found_the_rate = search.has_found_the_rate(variant, row.first.config.rate_key)
    count = len(trials) + len(unlisted)
    return Tuning(count, trials, winner.settings, search.edges(variant), found_the_rate)


def _of_stages(
    study: StagedStudy, settings: EvalConfig, ranks: Ranks, after_training: bool
) -> Outline:
    """The rows of its file, as far as they are known."""
    file, usual = study.file, eval_config([])
    for key, value in settings:
        if key not in _OF_THE_REPORT and value != getattr(usual, key):
            raise UserError(
                f"A study scores its rows as its file says, so leave out {key}, or score one of "
                f"its runs, as in run={study.folder / next(iter(file.rows.values())).stage}"
            )
    stages = [*dict.fromkeys(row.stage for row in file.rows.values())]
    states = ranks.on_first(lambda: {name: study.state(name) for name in stages})
    requests, found = {}, {}
    for name in (name for name in stages if states[name] == "finished"):
        try:
            scoring = ranks.on_first(partial(study.scoring, name))
            requests[name] = scoring.on(settings.data).request(ranks)
        except Outage:
            raise
        except UserError as error:
            found[name] = error
    results = found | dict(
        zip(requests, score_rows([*requests.values()], ranks, paired=False), strict=True)
    )
    scored = {
        n: with_training_errors(row, ranks) for n, row in results.items() if isinstance(row, Row)
    }
    faults = [
        f"The stage {n} could not be scored. {results[n]}" for n in results if n not in scored
    ]
    if not ranks.is_first:
        return Outline("study", "", [])
    missing = [*faults]
    if not after_training:  # which may have set about replacing such a stage
        missing += [f"The stage {n} has no runs." for n in stages if states[n] == "waiting"]

    rows = {
        name: _as_row(study, name, scored.get(each.stage), states[each.stage])
        for name, each in file.rows.items()
    }
    pairs = []
    for name, (ours, theirs) in file.differences.items():
        if rows[ours].results and rows[theirs].results:
            if rows[ours].shares_samples_with(rows[theirs]):
                pairs.append(Pair(rows[ours], rows[theirs], name))
            else:
                faults.append(f"{ours} and {theirs} were scored on different samples.")
    notes = [row.note for row in file.rows.values() if row.note]
    trained = {}
    for name, each in reversed(file.rows.items()):
        if file.stages[each.stage].kind == "train" and not each.predict:
            trained[each.stage] = name
    logs = {trained[name]: study.work(name).statuses() for name in stages if name in trained}
    has_a_verdict = all(name in scored for name in file.pair)
    side_by_side = None if has_a_verdict else race(study)
    return Outline(
        "study",
        f"The study {study.name}",
        [*rows.values()],
        pairs,
        cautions=[*faults, *_cautions(study, pairs)],
        note=" ".join([*_not_comparable([*rows.values()]), *notes]),
        facts={"study": study.name, "gpu_hours": study.spent(), "pilots": _pilots(study)},
        tables=[*filter(None, [side_by_side]), _hours(study)],
        missing=missing,
        pictures=[*curves_so_far(logs, next((row.k for row in scored.values()), 5))],
    )


def _as_row(study: StagedStudy, name: str, row: Row | None, state: str) -> Row:
    declared = study.file.rows[name]
    facts = {
        "stage": declared.stage,
        "state": "not scored" if state == "finished" and not row else state,
    }
    stage, scoring = study.file.stages[declared.stage], study.scoring(declared.stage)
    facts["trained_in"] = stage.models[0] if stage.models else declared.stage
    if stage.tuned_by:
        facts["tuned_by"] = stage.tuned_by
    wanted = len(scoring.planned())
    models = (len(row.runs) if row else wanted) if scoring.as_ensemble else 1
    # A published figure is for so many models and crops, and stands beside no others.
    protocols = {(each.models, each.crops) for each in TABLE_2 if each.error == declared.published}
    is_its_protocol = not protocols or (models, scoring.settings.crops) in protocols
    name = re.sub(r"\b\d+ models\b", f"{models} models", name) if scoring.as_ensemble else name
    published = declared.published if is_its_protocol else None
    if not row:
        return called(Row([], [], published=published, facts=facts), name)
    if declared.predict:
        head = MEAN if declared.predict == MEAN else [*row.result.scores.heads][-1]
        cost = row.results[0].head_cost if head == row.result.scores.predicts_with else None

        def by_that_head(result: Result) -> Result:
            return replace(
                result, scores=replace(result.scores, predicts_with=head), head_cost=cost
            )

        ensemble = by_that_head(row.ensemble) if row.ensemble else None
        row = replace(row, ensemble=ensemble, results=[*map(by_that_head, row.results)])
    tuning = None
    if stage.tuned_by and (search := study.pilot(stage.tuned_by).search()):
        variant = study.variant(declared.stage)
        tuning = _tuning(search, variant, row) if search.scored(variant) else None
    changes = " ".join(dict.fromkeys(study.changes(declared.stage)))
    obstacles = [f"the command changed its settings ({changes})"] if changes else []
    failed = 0 if scoring.as_ensemble else wanted - len(row.runs)
    row = replace(row, tuning=tuning, failed_seeds=failed, obstacles=obstacles)
    return called(replace(row, published=published, facts=facts), name)


def _not_comparable(rows: Sequence[Row]) -> Iterator[str]:
    by_reason = defaultdict(list)
    for row in rows:
        if row.results and row.published:
            for reason in [*what_was_scored(row)["not_comparable_because"], *row.obstacles][:1]:
                by_reason[reason].append(row.label)
    count = sum(bool(row.results and row.published) for row in rows)
    for reason, labels in by_reason.items():
        which = "This" if len(labels) == count else f"The row of {' and of '.join(labels)}"
        yield f"{which} is not comparable with the published errors, because {reason}."


def _cautions(study: StagedStudy, pairs: Sequence[Pair]) -> Iterator[str]:
    for name in study.file.in_order():
        if obstacle := study.obstacle(name):
            yield obstacle
        elif objection := study.objection(name):
            yield f"The study went on, though in {name} {objection}"
        elif study.state(name) == "halted":
            yield study.note(name).read_text("utf-8").strip()
        elif study.has_ended(name):
            yield from (f"In the stage {name}, {each}" for each in study.work(name).failures())
    for pair in pairs[1:]:
        if pair.unlike_inputs:
            unlike = listing(pair.unlike_inputs)
            yield f"“{pair.name}” settles nothing, as its runs had other {unlike}."
        elif pair.comparison["undertrained"]:
            yield f"“{pair.name}” settles nothing, as one of its models is undertrained."
    if any(row.published for row in study.file.rows.values()):
        yield _OUT_OF_REACH


def _pilots(study: StagedStudy) -> dict[str, object]:
    found: dict[str, object] = {}
    for name in (name for name, each in study.file.stages.items() if each.kind == "tune"):
        if (search := study.pilot(name).search()) and (winners := study.pilot(name).winners()):
            errors = {v: {f"top{k}": e for k, e in search.mean_errors(v).items()} for v in winners}
            found[name] = {"winners": winners, "errors": errors, "objection": study.objection(name)}
    return found


def _hours(study: StagedStudy) -> Table:
    rows = [[name, study.state(name), float(study.spent(name))] for name in study.file.in_order()]
    note = "Over all starts, with loading, scoring and saving. On CPUs, a rank counts as a GPU."
    total = ["In all", "", float(study.spent())]
    return Table("hours", "The hours spent", ["Stage", "State", "GPU-hours"], [*rows, total], note)  # type: ignore[list-item]
