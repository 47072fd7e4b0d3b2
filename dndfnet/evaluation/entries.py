"""Scoring one network or an ensemble, or finding that it has been done."""

import hashlib
import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event
from typing import Literal

import numpy as np

from dndfnet.config.evaluation import EvalConfig
from dndfnet.config.run import Config
from dndfnet.data.finding.class_names import is_imagenet_a_or_r
from dndfnet.data.loading import any_is_readable
from dndfnet.data.sets import ImageSet, held_out_split, open_images, require_width
from dndfnet.errors import Outage, UserError
from dndfnet.evaluation.candidates import Candidate
from dndfnet.evaluation.ensemble import Ensemble
from dndfnet.evaluation.examples import examples
from dndfnet.evaluation.feature_store import NoRoomForFeatures, can_store, with_stored_features
from dndfnet.evaluation.path_use import path_use
from dndfnet.evaluation.published import benchmark_of
from dndfnet.evaluation.results import Pass, Result
from dndfnet.evaluation.scoring import score, warn_about_unreadable
from dndfnet.evaluation.tally import tally
from dndfnet.models.classifier import Classifier
from dndfnet.models.network import Network
from dndfnet.runtime.device import prepare
from dndfnet.runtime.provenance import circumstances
from dndfnet.runtime.ranks import Ranks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Runs:
    """Networks that were each scored on the same samples, such as the seeds of one setting."""

    members: list[Candidate]
    member_results: list[Result]

    @classmethod
    def of(cls, entries: Sequence["Entry"]) -> "Runs":
        return Runs([entry.first for entry in entries], [entry.result for entry in entries])

    @property
    def first(self) -> Candidate:
        return self.members[0]

    @property
    def name(self) -> str:
        others = len(self.members) - 1
        return f"{self.first.name} and {others} more" if others else self.first.name

    @property
    def head(self) -> str:
        return "+".join(sorted({member.config.head for member in self.members}))

    @property
    def k(self) -> int:
        """Verdicts and figures go by the top-k error."""
        return benchmark_of(self.first.config).deciding_k(len(self.first.classes))

    def errors(self, k: int) -> np.ndarray:
        """Each run's error on each sample: [runs, samples]."""
        return np.stack([result.tally.prediction.errors(k) for result in self.member_results])

    def shares_samples_with(self, other: "Runs") -> bool:
        ours, theirs = self.member_results[0].about, other.member_results[0].about
        return (ours.fingerprint, ours.classes) == (theirs.fingerprint, theirs.classes)


@dataclass(frozen=True)
class Entry(Runs):
    """One side of a report. With several members, `result` is their ensemble's."""

    result: Result


@dataclass(frozen=True)
class _Task:
    candidate: Candidate
    split: Literal["val", "holdout"]
    path: Path  # of the stored result
    images: ImageSet | UserError  # the error, if the data is gone but a result is stored
    stored: Result | None
    fingerprint: str


def score_entries(
    sides: Sequence[Sequence[Candidate]], settings: EvalConfig, ranks: Ranks
) -> list[Entry]:
    """All sides must be on the same images, which is checked before any is scored."""
    tasks = [[_task(candidate, settings, ranks) for candidate in side] for side in sides]
    first = tasks[0][0]
    for task in (task for side in tasks for task in side):
        same_classes = task.candidate.classes == first.candidate.classes
        if task.fingerprint != first.fingerprint or not same_classes:
            raise UserError(
                f"{first.candidate.directory.path} and {task.candidate.directory.path} "
                + (
                    "would be scored on different images, so they cannot be paired. "
                    "Give data.root=DIR and split=val to score both on one set."
                    if same_classes
                    else "have different classes, so they cannot be paired."
                )
            )
    return [_entry(side, settings, ranks) for side in tasks]


def _task(candidate: Candidate, settings: EvalConfig, ranks: Ranks) -> _Task:
    config = candidate.config
    split = settings.split or ("val" if settings.data["val_root"] else held_out_split(config.data))
    data = {key: value for key, value in config.substance().items() if key.startswith("data.")}
    places = config.data.root, config.data.val_root
    key = _key(candidate.digest, config.precision, data, places)
    step = f"step-{candidate.training.step:08d}" if candidate.training else "pretrained"
    how = f"{settings.crops}crop" + (f"_{candidate.paths}paths" if candidate.paths else "")
    path = candidate.directory.eval / "results" / f"{step}_{split}_{how}_{key}.npz"
    stored = None if settings.rescore else ranks.on_first(lambda: Result.read(path))
    try:
        images = open_images(config.data, split, candidate.classes)
        if split == "holdout":
            _require_own_training_set(candidate)
    except UserError as error:
        if stored is None or isinstance(error, Outage):
            raise
        return _Task(candidate, split, path, error, stored, stored.about.fingerprint)
    require_width(images, config.backbone.inputs)
    if images.vectors and settings.crops > 1:
        raise UserError("Vectors have no crops. Leave crops=10 out.")
    among = _among(images, settings)
    protocol = images.fingerprint, None if among is None else int(among.sum())
    if stored and (stored.about.fingerprint, stored.about.among) != protocol:
        stored = None
    failed = [image.index for image in stored.tally.unreadable] if stored else []
    if ranks.on_first(lambda: any_is_readable(images, failed, config.data)):
        log.info(f"The stored results of {candidate.name} lack images that can now be read.")
        stored = None
    if stored:  # an earlier release kept none
        stored = replace(stored, about=replace(stored.about, assumptions=[*images.assumptions]))
    return _Task(candidate, split, path, images, stored, images.fingerprint)


def _among(images: ImageSet, settings: EvalConfig) -> np.ndarray | None:
    """The classes that may be predicted, unless that is all of them."""
    present = np.bincount(images.labels, minlength=len(images.classes)) > 0
    if present.all() or settings.among == "all":
        return None
    names = [name for name, is_there in zip(images.classes, present, strict=True) if is_there]
    return present if settings.among or is_imagenet_a_or_r(names) else None


def _require_own_training_set(candidate: Candidate) -> None:
    """A hold-out cut from other images would be neither the run's nor a whole validation set."""
    data = candidate.config.data
    found = open_images(data, "train", candidate.classes).fingerprint
    if candidate.training and found != candidate.training.fingerprint:
        raise UserError(
            f"{data.root} does not hold the images that {candidate.name} was trained on, so it "
            "lacks that run's hold-out. Give split=val to score its validation images."
        )


def _entry(tasks: list[_Task], settings: EvalConfig, ranks: Ranks) -> Entry:
    members = [task.candidate for task in tasks]
    if len(tasks) == 1:
        result = _reused(tasks[0]) or _score(tasks[0], settings, ranks, None)
        return Entry(members, [result], result)

    if len({(member.directory.path.resolve(), member.digest) for member in members}) < len(members):
        raise UserError("An ensemble lists one checkpoint twice. Give each run once.")
    config = members[0].config
    for key in ("backbone.taps", "network.predict"):
        if len({str(member.config.substance()[key]) for member in members}) > 1:
            raise UserError(f"The runs of an ensemble must agree in {key}. Leave the others out.")
    path = tasks[0].path.with_name(f"ensemble_{_key([task.path.name for task in tasks])}.npz")
    stored = ranks.on_first(lambda: Result.read(path))
    if stored and all(
        task.stored
        and (stored.about.fingerprint, stored.about.among)
        == (task.fingerprint, task.stored.about.among)
        and task.stored.tally.unreadable == stored.tally.unreadable
        for task in tasks
    ):
        return Entry(members, list(filter(None, map(_reused, tasks))), stored)

    ensemble, results = Ensemble(), []
    for task in tasks:
        # The same micro-batches give the same blocks.
        own = task.candidate.config.model_copy(update={"train": config.train})
        task = replace(task, candidate=replace(task.candidate, config=own))
        results.append(_score(task, settings, ranks, ensemble))
    first = results[0]
    together = tally(
        ensemble.mean_blocks(),
        first.labels,
        classes=len(first.about.classes),
        heads=len(first.tally.heads),
        sizes=[],
        predict=config.network.predict,
        ranks=ranks,
    )
    result = replace(first, tally=together)
    _store(result, path, ranks)
    return Entry(members, results, result)


def _reused(task: _Task) -> Result | None:
    if task.stored:
        log.info(f"Reusing the stored results of {task.candidate.name}; rescore=true scores again.")
        warn_about_unreadable(task.stored.tally)
    return task.stored


def _score(task: _Task, settings: EvalConfig, ranks: Ranks, ensemble: Ensemble | None) -> Result:
    candidate, images, config = task.candidate, task.images, task.candidate.config
    if isinstance(images, UserError):
        raise images
    log.info(f"Scoring {candidate.name} on {len(images):,} {config.unit}.")
    prepare(ranks.device, config.precision)
    network = candidate.build(ranks.device)
    tap = ensemble.add if ensemble else iter
    samples = _features_or_images(images, network, config, settings, ranks)
    among = _among(images, settings)
    outcome, use = score(network, config, samples, ranks, settings.crops, tap, among)
    named = zip(outcome.heads, network.heads, strict=True)
    forests = {name: head.trees for name, head in named if head.trees}
    about = Pass(
        split=task.split,
        crops=settings.crops,
        fingerprint=images.fingerprint,
        classes=list(images.classes),
        leaves_in_use={name: [*map(use.leaves_in_use, trees)] for name, trees in forests.items()},
        by_level={name: use.by_level(trees) for name, trees in forests.items()},
        examples=examples(network, config, images, ranks.device) if ranks.is_first else [],
        circumstances=circumstances(ranks),
        assumptions=[*images.assumptions],
        among=None if among is None else int(among.sum()),
        paths=candidate.paths,
        path_use=path_use(network, config, samples, ranks.device, among) if ranks.is_first else {},
    )
    names = np.array([images.name(index) for index in range(len(images))])
    result = Result(about, names, images.labels, outcome)
    _store(result, task.path, ranks)
    return result


def _features_or_images(
    images: ImageSet, network: Classifier, config: Config, settings: EvalConfig, ranks: Ranks
) -> ImageSet:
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


def _key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:10]
