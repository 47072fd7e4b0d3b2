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
from dndfnet.evaluation.tally import tally
from dndfnet.evaluation.tasks import (
    Task,
    classes_among,
    on_unseen,
    open_task,
    require_same_samples,
    seen_in,
)
from dndfnet.inference.feature_store import NoRoomForFeatures, can_store, with_stored_features
from dndfnet.inference.sources import short_hash
from dndfnet.models.classifier import Classifier
from dndfnet.models.network import Network
from dndfnet.runtime.device import prepare
from dndfnet.runtime.distributed import Ranks
from dndfnet.runtime.identity import Identity
from dndfnet.runtime.metrics_log import read_steps
from dndfnet.runtime.provenance import provenance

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
    stored = ranks.on_first(lambda: Result.read(path))
    members = [task.stored for task in tasks if task.stored]
    if stored and len(members) == len(tasks):
        is_of_these_samples = stored.fingerprint == tasks[0].fingerprint
        if is_of_these_samples and stored.source == _source_of_an_ensemble(members):
            return Row(runs, list(filter(None, map(_reused, tasks))), stored)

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
    result = replace(first, source=_source_of_an_ensemble(results), scores=together)
    _store(result, path, ranks)
    return Row(runs, results, result)


def _source_of_an_ensemble(members: Sequence[Result]) -> str:
    return "".join(member.source + "".join(member.code.values()) for member in members)


def _reused(task: Task) -> Result | None:
    if task.stored:
        log.info(f"Reusing the stored results of {task.run.place}; rescore=true scores again.")
        warn_about_unreadable(task.stored.scores)
    return task.stored


def _score(task: Task, ranks: Ranks, ensemble: Ensemble | None) -> Result:
    run, images, config, settings = task.run, task.images, task.run.config, task.settings
    if isinstance(images, UserError):
        raise images
    log.info(f"Scoring {run.place} on {len(images):,} {config.unit}.")
    prepare(ranks.device, config.precision)
    network = run.build(ranks.device)
    tap = ensemble.add if ensemble else iter
    samples = _features_or_images(images, network, config, settings, ranks)
    among = classes_among(images, settings)
    scores, use = score(network, config, samples, ranks, settings.crops, tap, among)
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
