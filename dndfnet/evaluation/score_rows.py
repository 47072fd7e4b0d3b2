"""Scoring the rows of a report. Those on one set of samples all get the same ones."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dndfnet.config.evaluation import EvalConfig
from dndfnet.config.run import Config
from dndfnet.data.splits import Dataset, open_dataset
from dndfnet.errors import Outage, UserError
from dndfnet.evaluation.ensemble import Ensemble
from dndfnet.evaluation.examples import examples
from dndfnet.evaluation.path_use import path_use
from dndfnet.evaluation.published import contents_of
from dndfnet.evaluation.results import Result
from dndfnet.evaluation.rows import Row, Run, without_repeats
from dndfnet.evaluation.scoring import score, warn_about_unreadable
from dndfnet.evaluation.stored import keep_up_to_date
from dndfnet.evaluation.tally import tally
from dndfnet.evaluation.tasks import (
    Task,
    classes_among,
    has_samples,
    on_unseen,
    open_task,
    require_same_samples,
    seen_in,
)
from dndfnet.inference.feature_store import NoRoomForFeatures, can_store, with_stored_features
from dndfnet.inference.saved_run import weights_are_gone
from dndfnet.inference.sources import short_hash
from dndfnet.models.classifier import Classifier
from dndfnet.models.network import Network
from dndfnet.runtime.device import prepare
from dndfnet.runtime.distributed import Ranks
from dndfnet.runtime.identity import Identity
from dndfnet.runtime.metrics_log import read_steps
from dndfnet.runtime.provenance import provenance
from dndfnet.runtime.records import read_record, record

log = logging.getLogger(__name__)


T = TypeVar("T")

_TRAINING_SAMPLES = 1000


class Request(NamedTuple):
    runs: Sequence[Run]
    settings: EvalConfig
    as_ensemble: bool = False


def score_rows(requests: Sequence[Request], ranks: Ranks, paired: bool) -> list[Row | UserError]:
    """A sample that any of the runs has trained on is left out for all.

    If they are `paired`, all must be on one set, and a fault is raised. Otherwise a fault takes
    the place of its row.
    """
    faults: dict[int, UserError] = {}
    tasks: dict[int, list[Task]] = {}
    seen: dict[object, Any] = defaultdict(bool)

    def for_each_row(action: Callable[[int], T]) -> dict[int, T]:
        done = {}
        for number in sorted({*range(len(requests))} - faults.keys()):
            try:
                done[number] = action(number)
            except UserError as error:
                if paired or isinstance(error, Outage):
                    raise
                faults[number] = error
        return done

    def open_tasks(number: int) -> list[Task]:
        request = requests[number]
        own = [open_task(run, request.settings, ranks) for run in without_repeats(request.runs)]
        for task in own:
            seen[task.samples] = seen[task.samples] | ranks.on_first(partial(seen_in, task))
        return own

    def leave_seen_out(number: int) -> list[Task]:
        own = [on_unseen(task, seen[task.samples], ranks) for task in tasks[number]]
        ranks.on_first(partial(require_same_samples, own))
        return own

    tasks = for_each_row(open_tasks)
    tasks = for_each_row(leave_seen_out)
    if paired:
        ranks.on_first(lambda: require_same_samples([own[0] for own in tasks.values()]))
    rows = for_each_row(lambda number: _row(tasks[number], requests[number].as_ensemble, ranks))
    for row in rows.values():
        for run in row.runs:
            ranks.on_first(partial(_record, run))
    return [(rows | faults)[number] for number in range(len(requests))]


def _row(tasks: list[Task], as_ensemble: bool, ranks: Ranks) -> Row:
    runs = [task.run for task in tasks]
    if len(tasks) == 1 or not as_ensemble:
        return Row(runs, [_reused(task) or _score(task, ranks, None) for task in tasks])

    if len({(run.directory.path.resolve(), run.digest) for run in runs}) < len(runs):
        raise UserError("An ensemble lists one checkpoint twice. Give each run once.")
    config = runs[0].config
    for key in ("backbone.taps", "network.predict"):
        if len({str(run.config.result_settings()[key]) for run in runs}) > 1:
            raise UserError(f"The runs of an ensemble must agree in {key}. Leave the others out.")
    path = tasks[0].path.with_name(f"ensemble_{short_hash([task.path.name for task in tasks])}.npz")
    can_be_scored = all(task.can_be_scored for task in tasks)
    if not can_be_scored or all(task.stored for task in tasks):
        members = [task.stored or _score(task, ranks, None) for task in tasks]
        if stored := ranks.on_first(lambda: _stored_ensemble(path, members, can_be_scored)):
            for task in tasks:
                _reused(task)
            return Row(runs, members, stored)

    ensemble, results = Ensemble(), []
    for task in tasks:
        # The same micro-batches give the same blocks.
        own = task.run.config.model_copy(update={"train": config.train})
        task = replace(task, run=replace(task.run, config=own))
        results.append(_score(task, ranks, ensemble))
    first = results[0]
    together = tally(
        ensemble.mean_blocks(),
        first.labels,
        classes=len(first.classes),
        heads=len(first.scores.heads),
        sizes=[],
        predict=config.network.predict,
        ranks=ranks,
    )
    source, recipe = _source_of_an_ensemble(results), _recipe_of_an_ensemble(results)
    result = replace(first, source=source, recipe=recipe, scores=together)
    _store(result, path, ranks)
    return Row(runs, results, result)


def _stored_ensemble(usual: Path, members: Sequence[Result], can_be_scored: bool) -> Result | None:
    """One of these very results; or, if nothing can be scored, one of these models and samples."""
    first = members[0]
    source, recipe = _source_of_an_ensemble(members), _recipe_of_an_ensemble(members)
    for path in dict.fromkeys([usual, *sorted(usual.parent.glob("ensemble_*.npz"))]):
        result = Result.read(path)
        if not (result and has_samples(result, first.fingerprint, first.blocks)):
            continue
        is_of_these = result.source == source and (bool(source) or path == usual)
        is_of_this_place = not {*result.places}.isdisjoint(first.places)
        is_alike = result.recipe == recipe and (is_of_this_place or result.blocks == first.blocks)
        if is_of_these or (is_alike and not can_be_scored):
            now = replace(result, recipe=recipe, assumptions=first.assumptions)
            now = replace(now, places=first.places, blocks=first.blocks)
            if is_of_these:
                keep_up_to_date(path, now)
            return now
    return None


def _recipe_of_an_ensemble(members: Sequence[Result]) -> str:
    return short_hash([(member.recipe, member.code, member.among) for member in members], length=24)


def _source_of_an_ensemble(members: Sequence[Result]) -> str:
    return "".join(member.source + "".join(member.code.values()) for member in members)


def _reused(task: Task) -> Result | None:
    if task.stored:
        log.info(f"Reusing the stored results of {task.run.place}.")
        warn_about_unreadable(task.stored.scores)
    return task.stored


def _score(task: Task, ranks: Ranks, ensemble: Ensemble | None) -> Result:
    run, images, config, settings = task.run, task.images, task.run.config, task.settings
    if isinstance(images, UserError):
        raise images
    if not run.has_weights:
        need = f"Scoring these {config.unit} in this way needs them"
        raise weights_are_gone(run.directory, run.step, need)
    log.info(f"Scoring {run.place} on {len(images):,} {config.unit}.")
    prepare(ranks.device, config.precision)
    network = run.build(ranks.device)
    tap = ensemble.add if ensemble else iter
    samples = _features_or_images(images, network, config, settings, ranks)
    among = classes_among(images, settings)
    scores, use = score(network, config, samples, ranks, settings.crops, tap, among)
    if task.stored:  # it was scored only for its ensemble, and other reports cite the stored one
        return task.stored
    named = zip(scores.heads, network.heads, strict=True)
    forests = {name: head.trees for name, head in named if head.trees}
    result = Result(
        names=np.array([images.name(index) for index in range(len(images))]),
        labels=images.labels,
        scores=scores,
        split=task.split,
        crops=settings.crops,
        fingerprint=images.fingerprint,
        classes=list(images.classes),
        leaves_in_use={name: [*map(use.leaves_in_use, trees)] for name, trees in forests.items()},
        by_level={name: use.by_level(trees) for name, trees in forests.items()},
        examples=examples(network, config, images, ranks.device) if ranks.is_first else [],
        provenance=provenance(ranks),
        assumptions=[*images.assumptions],
        among=None if among is None else int(among.sum()),
        paths=run.paths,
        head_cost=network.cost_of_heads()._asdict() if run.saved else None,
        contents=contents_of(images),
        source=task.source,
        recipe=task.shelf.recipe,
        places=task.shelf.places,
        pack_origin=task.shelf.pack_origin,
        blocks=task.blocks,
        code=dict(Identity.of(config).code),
        path_use=path_use(network, config, samples, ranks.device, among) if ranks.is_first else {},
    )
    _store(result, task.path, ranks)
    return result


def _features_or_images(
    images: Dataset, network: Classifier, config: Config, settings: EvalConfig, ranks: Ranks
) -> Dataset:
    """The runs of a sweep share a frozen backbone, which need not be run for each of them."""
    plain = settings.crops == 1 and not settings.rescore
    if plain and isinstance(network, Network) and can_store(config, network):
        with suppress(NoRoomForFeatures):  # the run's cache may be someone else's
            return with_stored_features(images, network, config, ranks, Event()) or images
    return images


def _store(result: Result, path: Path, ranks: Ranks) -> None:
    if ranks.is_first:
        try:
            result.save(path)
        except OSError as error:  # someone else's run, perhaps
            log.warning(f"Cannot keep the results in {path.parent}: {error.strerror}.")


def _record(run: Run, **training_errors: dict[int, float]) -> None:
    if run.saved:
        with suppress(OSError):  # `_store` has said so, if there was anything to keep
            record(run.directory, run.saved.checkpoint, **training_errors)


def with_training_errors(row: Row, ranks: Ranks) -> Row:
    """They tell a weak model from a slow one, where the log or the training samples give them."""
    runs = [replace(run, training_errors=_training_errors(run, ranks)) for run in row.runs]
    return replace(row, runs=runs)


def _training_errors(run: Run, ranks: Ranks) -> dict[int, float] | None:
    if not run.saved:
        return None
    for row in ranks.on_first(lambda: [*read_steps(run.directory.metrics_file, [run.step])]):
        if "train_top1_error" in row:
            return {k: row[f"train_top{k}_error"] for k in (1, 5)}
    how = short_hash(run.digest, run.paths, run.config.precision)
    errors = _on_training_samples(run, ranks) if run.can_be_built else None
    if errors:
        ranks.on_first(lambda: _record(run, **{how: errors}))
        return errors
    recorded = ranks.on_first(lambda: read_record(run.directory, run.step))
    return recorded.training_errors.get(how) if recorded else None


def _on_training_samples(run: Run, ranks: Ranks) -> dict[int, float] | None:
    assert run.saved
    # Evaluation may have been given another copy of the data, or only validation samples.
    for config in (run.config, run.saved.config):
        try:
            samples = open_dataset(config.data, "train", run.classes)
        except UserError:
            continue
        if samples.fingerprint == run.saved.fingerprint:
            some = np.random.default_rng(0).permutation(len(samples))[:_TRAINING_SAMPLES]
            network = run.build(ranks.device)
            result, _ = score(network, config, samples.select(np.sort(some)), ranks)
            return {k: result.prediction.error(k) for k in (1, 5)}
    return None
