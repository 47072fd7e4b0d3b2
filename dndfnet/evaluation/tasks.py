"""What one network is to be scored on, and whether a stored result will do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from dndfnet.config.data import DataConfig
from dndfnet.config.evaluation import EvalConfig
from dndfnet.data.contents import contents, differ
from dndfnet.data.decoding.views import view_of
from dndfnet.data.finding.class_names import is_imagenet_a_or_r
from dndfnet.data.splits import Dataset, held_out_split, open_dataset, require_width, uncropped
from dndfnet.errors import Outage, UserError
from dndfnet.evaluation.results import Result
from dndfnet.evaluation.runs import Run
from dndfnet.evaluation.unseen import seen_among, without_seen
from dndfnet.inference.origin import origin_of, training_samples
from dndfnet.inference.sources import short_hash, source_of
from dndfnet.runtime.distributed import Ranks


@dataclass(frozen=True)
class Task:
    run: Run
    split: Literal["val", "holdout"]
    path: Path  # of the stored result
    images: Dataset | UserError  # the error, if the data is gone but a result is stored
    stored: Result | None
    fingerprint: str
    source: str = ""


def tasks_of(runs: Sequence[Run], settings: EvalConfig, ranks: Ranks) -> list[Task]:
    """All are on the same samples, which none of them has trained on."""
    tasks = [_opened(run, settings, ranks) for run in runs]
    present = [(task, task.images) for task in tasks if isinstance(task.images, Dataset)]

    def seen_by_any() -> np.ndarray:
        read = [contents(images, task.run.config.data.cache_dir) for task, images in present]
        for (task, _), own in zip(present, read, strict=True):
            _require_pair(present[0][0], task, (read[0], own))
        return np.any([_seen(task, images) for task, images in present], axis=0)

    seen = ranks.on_first(seen_by_any)
    tasks = [_on_unseen(task, seen, settings, ranks) for task in tasks]
    for task in tasks:
        _require_pair(tasks[0], task)
    return tasks


def _opened(run: Run, settings: EvalConfig, ranks: Ranks) -> Task:
    config = run.config
    split = settings.split or ("val" if settings.data["val_root"] else held_out_split(config.data))
    # Settings that were added later have defaults, and must not rename the results from before.
    first = {f"data.{key}" for key, field in DataConfig.model_fields.items() if field.is_required()}
    data = {key: value for key, value in config.result_settings().items() if key in first}
    places = config.data.root, config.data.val_root
    key = short_hash(run.digest, config.precision, data, places)
    step = f"step-{run.step:08d}" if run.saved else "pretrained"
    how = f"{settings.crops}crop" + (f"_{run.paths}paths" if run.paths else "")
    path = run.directory.eval / "results" / f"{step}_{split}_{how}_{key}.npz"
    stored = None if settings.rescore else ranks.on_first(lambda: Result.read(path))
    try:
        images = open_dataset(config.data, split, run.classes)
    except UserError as error:
        place = (split == "val" and config.data.val_root) or config.data.root
        if not (stored and place) or isinstance(error, Outage) or Path(place).exists():
            raise
        if settings.among and (settings.among == "present") != bool(stored.among):
            raise
        return Task(run, split, path, error, stored, stored.fingerprint, stored.source)
    if split == "holdout":
        _require_own_training_set(run)
    require_width(images, config.backbone.inputs)
    if images.vectors and settings.crops > 1:
        raise UserError("Vectors have no crops. Leave crops=10 out.")
    if settings.crops > 1:
        images = uncropped(images, config.data)
    return Task(run, split, path, images, stored, images.fingerprint)


def _seen(task: Task, images: Dataset) -> np.ndarray:
    run, data = task.run, task.run.config.data
    if run.saved:
        if origin := origin_of(run.saved, data):
            return seen_among(images, origin, run.config)
        is_in_place = data.root == run.saved.config.data.root and not data.val_root
        if is_in_place and training_samples(data):
            raise UserError(
                f"The training samples in {data.root} have changed, and {run.name} has no "
                "record of its own, so it may have seen the validation samples there. Train it "
                "again, or give samples that it has not seen as data.val_root."
            )
    return np.zeros(len(images), bool)


def _on_unseen(task: Task, seen: np.ndarray, settings: EvalConfig, ranks: Ranks) -> Task:
    if isinstance(task.images, UserError):
        return task
    run, stored = task.run, task.stored
    images = without_seen(task.images, seen, run.config, task.split)
    crops = settings.crops if settings.crops == 1 else view_of(run.config.data, "ten_crop").crop
    how = crops, run.paths, classes_among(images, settings) is None
    source = ranks.on_first(lambda: source_of(images, run.config, run.digest, how))
    if stored and stored.source == source:
        stored = replace(stored, assumptions=[*images.assumptions])
    else:
        stored = None
    return Task(run, task.split, task.path, images, stored, images.fingerprint, source)


def _require_pair(first: Task, task: Task, digests: Sequence[np.ndarray] = ()) -> None:
    both = f"{first.run.directory.path} and {task.run.directory.path}"
    if task.run.classes != first.run.classes:
        raise UserError(f"{both} have different classes, so they cannot be paired.")
    if task.fingerprint != first.fingerprint or (digests and differ(*digests)):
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
            f"{data.root} does not hold the images that {run.name} was trained on, so it "
            "lacks that run's hold-out. Give split=val to score its validation images."
        )
