"""Which samples a network is scored on, and whether a stored result will do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from dndfnet.config.evaluation import EvalConfig
from dndfnet.data.contents import contents, differ
from dndfnet.data.decoding.rendering import any_denied
from dndfnet.data.decoding.views import view_of
from dndfnet.data.finding.class_names import is_imagenet_a_or_r
from dndfnet.data.splits import Dataset, held_out_split, open_dataset, require_width, uncropped
from dndfnet.errors import Outage, UserError
from dndfnet.evaluation.results import Result
from dndfnet.evaluation.rows import Run
from dndfnet.evaluation.unseen import seen_among, without_seen
from dndfnet.formats import FORMER_SETTINGS
from dndfnet.inference.origin import origin_of, training_samples
from dndfnet.inference.sources import short_hash, source_of
from dndfnet.runtime.distributed import Ranks
from dndfnet.runtime.identity import Identity, edited_plugins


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

    @property
    def samples(self) -> tuple[str, tuple[str, ...]]:
        """Equal for all the tasks that are on one set."""
        return self.fingerprint, self.run.classes


def open_task(run: Run, settings: EvalConfig, ranks: Ranks) -> Task:
    config = run.config
    split = settings.split or ("val" if settings.data["val_root"] else held_out_split(config.data))
    # Settings that were added later must not rename the results from before.
    own = config.result_settings()
    data = {key: own[key] for key in own.keys() - FORMER_SETTINGS if key.startswith("data.")}
    places = config.data.root, config.data.val_root
    key = short_hash(run.digest, config.precision, data, places)
    step = f"step-{run.step:08d}" if run.saved else "pretrained"
    how = f"{settings.crops}crop" + (f"_{run.paths}paths" if run.paths else "")
    path = run.directory.eval / "results" / f"{step}_{split}_{how}_{key}.npz"
    stored = None if settings.rescore else ranks.on_first(lambda: _stored_result(run, path))
    try:
        images = open_dataset(config.data, split, run.classes)
    except UserError as error:
        place = (split == "val" and config.data.val_root) or config.data.root
        if not (stored and place) or isinstance(error, Outage) or Path(place).exists():
            raise
        if settings.among and (settings.among == "present") != bool(stored.among):
            raise
        return Task(run, settings, split, path, error, stored, stored.fingerprint, stored.source)
    if split == "holdout":
        _require_own_training_set(run)
    require_width(images, config.backbone.inputs)
    if images.vectors and settings.crops > 1:
        raise UserError("Vectors have no crops. Leave crops=10 out.")
    return Task(run, settings, split, path, images, stored, images.fingerprint)


def _stored_result(run: Run, path: Path) -> Result | None:
    """None if a plug-in has been edited since. One that is not installed leaves it good."""
    stored = Result.read(path)
    if stored and edited_plugins(stored.code or run.identity.code, Identity.of(run.config).code):
        return None
    return stored


def seen_in(task: Task) -> np.ndarray | bool:
    """Which of its samples the run has trained on."""
    run, data = task.run, task.run.config.data
    if run.saved and isinstance(task.images, Dataset):
        if origin := origin_of(run.saved, data):
            return seen_among(task.images, origin, run.config)
        is_in_place = data.root == run.saved.config.data.root and not data.val_root
        if is_in_place and training_samples(data):
            raise UserError(
                f"The training samples in {data.root} have changed, and {run.name} has no "
                "record of its own, so it may have seen the validation samples there. Train it "
                "again, or give samples that it has not seen as data.val_root."
            )
    return False


def on_unseen(task: Task, seen: np.ndarray | bool, ranks: Ranks) -> Task:
    if isinstance(task.images, UserError):
        return task
    run, stored, settings = task.run, task.stored, task.settings
    images = without_seen(task.images, np.asarray(seen), run.config, task.split)
    crops: object = 1
    if settings.crops > 1:  # only now, since a pack's pixels cannot be matched with files
        images, crops = (
            uncropped(images, run.config.data),
            view_of(run.config.data, "ten_crop").crop,
        )
    how = crops, run.paths, classes_among(images, settings) is None
    source = ranks.on_first(lambda: source_of(images, run.config, run.digest, how))
    reasons = [image.reason for image in stored.scores.unreadable] if stored else []
    if stored and stored.source == source and not any_denied(reasons):
        stored = replace(stored, assumptions=[*images.assumptions])
    else:
        stored = None
    return replace(
        task, images=images, stored=stored, fingerprint=images.fingerprint, source=source
    )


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
            f"{data.root} does not hold the images that {run.name} was trained on, so it "
            "lacks that run's hold-out. Give split=val to score its validation images."
        )
