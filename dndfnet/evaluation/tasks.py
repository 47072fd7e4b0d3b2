"""Which samples a network is scored on, and whether a stored result will do."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from dndfnet.config.evaluation import EvalConfig
from dndfnet.data.contents import contents, differ
from dndfnet.data.decoding.rendering import any_denied
from dndfnet.data.decoding.views import is_cropped, view_of
from dndfnet.data.finding.class_names import is_imagenet_a_or_r
from dndfnet.data.splits import Dataset, held_out_split, open_dataset, require_width, uncropped
from dndfnet.errors import Outage, UserError
from dndfnet.evaluation.results import Result
from dndfnet.evaluation.rows import Run
from dndfnet.evaluation.stored import Shelf, Stored, is_gone, keep_up_to_date, place_of
from dndfnet.evaluation.unseen import seen_among, without_seen
from dndfnet.inference.origin import origin_of, training_samples
from dndfnet.inference.saved_run import weights_are_gone
from dndfnet.inference.sources import source_of
from dndfnet.runtime.distributed import Ranks
from dndfnet.runtime.identity import Samples, unequal_digests


@dataclass(frozen=True)
class Task:
    run: Run
    settings: EvalConfig
    split: Literal["val", "holdout"]
    path: Path  # of the stored result
    images: Dataset | UserError  # the error, if the data is gone but a result is stored
    stored: Result | None
    fingerprint: str
    source: str = ""
    blocks: dict[str, str] = field(default_factory=dict)  # what its samples hold
    can_be_scored: bool = True  # False if weights, plug-ins or samples that it needs are gone

    @property
    def shelf(self) -> Shelf:
        return Shelf(self.run, self.split, self.settings.crops)

    @property
    def samples(self) -> tuple[str, tuple[str, ...]]:
        """Equal for all the tasks that are on one set."""
        return self.fingerprint, self.run.classes


def open_task(run: Run, settings: EvalConfig, ranks: Ranks) -> Task:
    config = run.config
    split = settings.split or ("val" if settings.data["val_root"] else held_out_split(config.data))
    shelf = Shelf(run, split, settings.crops)

    def without_images(stored: Stored, error: UserError) -> Task:
        path, result = stored.path, stored.result
        return Task(
            run, settings, split, path, error, result, result.fingerprint, can_be_scored=False
        )

    if of_the_pack := ranks.on_first(partial(_of_a_lost_pack, shelf, settings)):
        lost = UserError("The study's pack is gone. Its training command makes that again.")
        return without_images(of_the_pack, lost)
    try:
        images = open_dataset(config.data, split, run.classes)
    except Outage:
        raise
    except UserError as error:
        stored = ranks.on_first(lambda: _without_the_samples(shelf, settings))
        if stored is None and settings.rescore and not run.has_weights:  # images would not help
            raise weights_are_gone(run.directory, run.step, "rescore=true needs them") from error
        if stored is None:
            raise
        return without_images(stored, error)
    if split == "holdout":
        _require_own_training_set(run)
    require_width(images, config.backbone.inputs)
    if images.vectors and settings.crops > 1:
        raise UserError("Vectors have no crops. Leave crops=10 out.")
    return Task(run, settings, split, shelf.path, images, None, images.fingerprint)


def _without_the_samples(shelf: Shelf, settings: EvalConfig) -> Stored | None:
    """None if the samples are still there, since a stored result must not hide a fault in them."""
    if not is_gone(shelf.places[0]):
        return None
    here = (stored for stored in _alike(shelf, settings) if shelf.is_of_this_place(stored.result))
    return next(here, None)


def _of_a_lost_pack(shelf: Shelf, settings: EvalConfig) -> Stored | None:
    """A study keeps the scores on its pack once that is deleted, though the files are there."""
    run = shelf.run
    if not (run.follows_its_data and is_gone(place_of(run.trained_with.data, shelf.split))):
        return None
    files = shelf.places[0]
    packed = (stored for stored in _alike(shelf, settings) if stored.result.pack_origin == files)
    return next(packed, None)


def _alike(shelf: Shelf, settings: EvalConfig) -> Iterator[Stored]:
    """The results that were made as the settings ask, as far as that shows without the samples."""
    if settings.rescore:
        return
    for stored in shelf.results():
        is_among_present = bool(stored.result.among)
        is_among_others = settings.among and (settings.among == "present") != is_among_present
        if stored.result.recipe == shelf.recipe and not is_among_others:
            yield stored


def seen_in(task: Task) -> np.ndarray | bool:
    """Which of its samples the run has trained on."""
    run, data = task.run, task.run.config.data
    if run.saved and isinstance(task.images, Dataset):
        if origin := origin_of(run.saved, data):
            return seen_among(task.images, origin, run.config)
        is_in_place = data.root == run.saved.config.data.root and not data.val_root
        if is_in_place and training_samples(data):
            raise UserError(
                f"The training samples in {data.root} have changed, and {run.place} has no "
                "record of its own, so it may have seen the validation samples there. Train it "
                "again, or give samples that it has not seen as data.val_root."
            )
    return False


def on_unseen(task: Task, seen: np.ndarray | bool, ranks: Ranks) -> Task:
    """With the samples that are left to score, and any stored result of those."""
    if isinstance(task.images, UserError):
        return task
    run, settings = task.run, task.settings
    unseen = images = without_seen(task.images, np.asarray(seen), run.config, task.split)
    blocks = ranks.on_first(lambda: _blocks_of(unseen, run.config.data.cache_dir))
    crops: object = 1
    can_be_scored = run.can_be_built
    if settings.crops > 1:  # only now, since a pack's pixels cannot be matched with files
        images = uncropped(unseen, run.config.data)
        crops = view_of(run.config.data, "ten_crop").crop
        if is_cropped(images) and is_gone(task.shelf.pack_origin or task.shelf.places[0]):
            can_be_scored = False
    how = crops, run.paths, classes_among(images, settings) is None
    task = replace(
        task,
        images=images,
        fingerprint=images.fingerprint,
        source=ranks.on_first(lambda: source_of(images, run.config, run.digest, how)),
        blocks=blocks,
        can_be_scored=can_be_scored,
    )
    stored = None if settings.rescore else ranks.on_first(lambda: _stored_for(task, images))
    return replace(task, path=stored.path, stored=stored.result) if stored else task


def _blocks_of(images: Dataset, cache_dir: str | None) -> dict[str, str]:
    samples = Samples(images.fingerprint, len(images), images.classes)
    return dict(samples.with_contents(contents(images, cache_dir)).contents)


def _stored_for(task: Task, images: Dataset) -> Stored | None:
    """One of these very files; or, if nothing can be scored, one of samples that look the same."""
    shelf = task.shelf
    candidates = shelf.results()
    for stored in candidates:
        result = stored.result
        reasons = [image.reason for image in result.scores.unreadable]
        if result.source == task.source and not any_denied(reasons):
            now = replace(
                result,
                assumptions=[*images.assumptions],
                recipe=shelf.recipe,
                places=[*dict.fromkeys([*result.places, *shelf.places])],
                pack_origin=shelf.pack_origin,
                blocks=task.blocks,
            )
            keep_up_to_date(stored.path, now)
            return Stored(stored.path, now)
    if task.can_be_scored:
        return None
    is_among_all = classes_among(images, task.settings) is None
    for stored in candidates:
        result = stored.result
        is_alike = result.recipe == shelf.recipe and is_among_all == (result.among is None)
        # A pack's pixels cannot be compared with files, so there the place has to tell.
        is_known = result.blocks == task.blocks or shelf.is_of_this_place(result)
        if is_alike and is_known and has_samples(result, task.fingerprint, task.blocks):
            return stored
    return None


def has_samples(result: Result, fingerprint: str, blocks: dict[str, str]) -> bool:
    return result.fingerprint == fingerprint and not unequal_digests(result.blocks, blocks)


def require_same_samples(tasks: Sequence[Task]) -> None:
    def read(task: Task) -> np.ndarray | None:
        images, cache = task.images, task.run.config.data.cache_dir
        return contents(images, cache) if isinstance(images, Dataset) else None

    first, *others = tasks
    ours = read(first) if others else None
    for task in others:
        both = f"{first.run.directory.path} and {task.run.directory.path}"
        if task.run.classes != first.run.classes:
            raise UserError(f"{both} have different classes, so they cannot be paired.")
        if task.fingerprint != first.fingerprint or (
            ours is not None and (theirs := read(task)) is not None and differ(ours, theirs)
        ):
            raise UserError(
                f"{both} would be scored on different images, so they cannot be paired. "
                "Give data.root=DIR and split=val to score both on one set."
            )


def classes_among(images: Dataset, settings: EvalConfig) -> np.ndarray | None:
    """The classes that may be predicted, unless that is all of them."""
    present = np.bincount(images.labels, minlength=len(images.classes)) > 0
    if present.all() or settings.among == "all":
        return None
    names = [name for name, is_there in zip(images.classes, present, strict=True) if is_there]
    return present if settings.among or is_imagenet_a_or_r(names) else None


def _require_own_training_set(run: Run) -> None:
    """A hold-out cut from other images would be neither the run's nor a whole validation set."""
    data = run.config.data
    found = open_dataset(data, "train", run.classes).fingerprint
    if run.saved and found != run.saved.fingerprint:
        raise UserError(
            f"{data.root} does not hold the images that {run.place} was trained on, so it "
            "lacks that run's hold-out. Give split=val to score its validation images."
        )
