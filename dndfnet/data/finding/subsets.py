"""Matching a split's classes to the run's, and choosing images within each class."""

import logging
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dndfnet.config.data import DataConfig
from dndfnet.data.dataset import Dataset
from dndfnet.data.finding.index import sorted_classes
from dndfnet.data.finding.layouts.scan import a_few
from dndfnet.data.finding.matching import match
from dndfnet.errors import UserError, counted

log = logging.getLogger(__name__)


def chosen_classes(images: Dataset, config: DataConfig) -> tuple[str, ...]:
    where = images.index.folder
    if config.classes:
        wanted = _spelt_as_in(images.classes, config.classes)
        if not (images.vectors or all(map(str.isdecimal, wanted))):
            wanted = match(wanted, images.classes, "data.classes").names
        if unknown := set(wanted) - set(images.classes):
            raise UserError(
                f"data.classes names {a_few(unknown)}, but the classes of {where} are "
                f"{a_few(images.classes)}."
            )
        return sorted_classes(set(wanted))
    if config.first_classes and config.first_classes > len(images.classes):
        raise UserError(
            f"data.first_classes is {config.first_classes}, but {where} has only "
            f"{len(images.classes)} classes."
        )
    return images.classes[: config.first_classes]


def _spelt_as_in(classes: Sequence[str], names: Sequence[str]) -> tuple[str, ...]:
    """A list from macOS or a web page has other accents and spaces, which look the same."""
    spellings = {unicodedata.normalize("NFKC", name): name for name in classes}
    exact = set(classes)
    return tuple(
        name if name in exact else spellings.get(unicodedata.normalize("NFKC", name), name)
        for name in names
    )


def require_classes(images: Dataset, found: Sequence[str], classes: Sequence[str]) -> None:
    """Refuse a split that has classes that the run lacks."""
    if unknown := set(found) - set(classes):
        numbered = list(classes) == [str(number) for number in range(len(classes))]
        raise UserError(
            f"The classes of {images.index.folder} differ from the run's: it has {a_few(unknown)}, "
            f"which is not among the run's {a_few(classes)}. "
            + (
                "If the training labels are only numbers, name them in a classes.txt."
                if numbered and not images.vectors
                else "Use the run's own data set, or train a new run on this one."
            )
        )


def relabelled(images: Dataset, classes: Sequence[str]) -> Dataset:
    """The images whose class is one of `classes`, labelled by their position in it."""
    if images.classes == tuple(classes):
        return images
    position = {name: number for number, name in enumerate(classes)}
    labels = np.array([position.get(name, -1) for name in images.classes])[images.labels]
    return replace(images, classes=tuple(classes), labels=labels).select(labels >= 0)


def without_suffixes(images: Dataset, suffixes: Sequence[str]) -> Dataset:
    """A class that has no other images goes too."""
    index, skipped = images.index, np.zeros(len(images.index), bool)
    if images.pixels or images.vectors or index.layout == "parquet":
        return images
    for suffix in suffixes:
        ending = np.frombuffer(f".{suffix.lstrip('.')}".lower().encode(), np.uint8)
        rows = np.arange(len(index))
        for back, letter in enumerate(ending[::-1], start=1):
            rows = rows[
                index.name_bytes[np.maximum(index.name_ends[rows] - back, 0)] | 32 == letter
            ]
        skipped[rows] = True
    if not skipped.any():
        return images
    names = map(index.name, np.flatnonzero(skipped).tolist())
    count = counted(int(skipped.sum()), "image")
    log.warning(f"data.skip_suffixes leaves out {count}: {a_few(names)}.")
    kept = images.select(~skipped[images.rows])
    return kept if index.numbered else without_empty_classes(kept)


def without_empty_classes(images: Dataset) -> Dataset:
    return relabelled(images, [images.classes[n] for n in np.unique(images.labels)])


def first_of_each_class(images: Dataset, count: int | None) -> Dataset:
    if count is None:
        return images
    return images.select(_rank_in_class(images.labels, images.rows) < count)


def split_off_holdout(
    images: Dataset, count: int, share: float | None = None
) -> tuple[Dataset, Dataset]:
    """The rest and the hold-out. The images' hashes decide, so no seed or layout changes it."""
    sizes = np.bincount(images.labels, minlength=len(images.classes))
    counts = np.minimum(count, (sizes * share).astype(int)) if share else np.full_like(sizes, count)
    if not counts.any():
        raise UserError(
            f"The largest class has {sizes.max()} samples, too few to hold out {share:.0%} of it. "
            "Give more samples, or a larger share."
        )
    if len(small := np.flatnonzero((sizes > 0) & (sizes <= counts))):
        raise UserError(
            f"data.holdout_per_class={count} leaves no training sample of class "
            f"{images.classes[small[0]]}, which has {sizes[small[0]]}. Hold out fewer."
        )
    ranks = _rank_in_class(images.labels, images.index.identities[images.rows])
    held = ranks < counts[images.labels]
    return images.select(~held), images.select(held)


def _rank_in_class(labels: np.ndarray, keys: np.ndarray) -> np.ndarray:
    order = np.lexsort((keys, labels))
    grouped = labels[order]
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(grouped, grouped)
    return ranks
