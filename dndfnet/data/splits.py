"""Opening the images that the settings name."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from dndfnet import outages
from dndfnet.config.data import DataConfig
from dndfnet.data.dataset import Dataset
from dndfnet.data.decoding.views import is_cropped, require_view
from dndfnet.data.finding import subsets
from dndfnet.data.finding.arrays.digits import digits
from dndfnet.data.finding.arrays.letter import letter
from dndfnet.data.finding.arrays.mnist import is_keras_mnist, mnist
from dndfnet.data.finding.arrays.npz import is_npz, vectors
from dndfnet.data.finding.index import IndexEntry, build_index
from dndfnet.data.finding.index_cache import cache_folder, listed
from dndfnet.data.finding.layouts.class_lists import listed_names
from dndfnet.data.finding.layouts.places import Part, Place, find_places, left_out
from dndfnet.data.finding.layouts.scan import Scan, a_few, file_stamp
from dndfnet.data.finding.matching import match
from dndfnet.data.packs.reading import Pack, PackedPart, array_path, is_pack
from dndfnet.errors import Outage, UserError

log = logging.getLogger(__name__)

Split = Literal["train", "val", "holdout"]
Source = Place | PackedPart | Callable[[], Dataset]


def held_out_split(config: DataConfig) -> Literal["val", "holdout"]:
    """What to watch while training: the hold-out if there is one, so tuning never sees `val`."""
    return "holdout" if config.holdout_per_class else "val"


def open_dataset(config: DataConfig, split: Split, classes: Sequence[str] | None = None) -> Dataset:
    """One split. With a run's `classes`, labels index them and other classes are refused."""
    if split == "val":
        images = _open_validation(config, classes)
    elif split == "train":
        images, _ = _open_training(config, classes)
    elif (holdout := _open_training(config, classes)[1]) is not None:
        images = holdout
    else:
        raise UserError("There is no hold-out. Give data.holdout_per_class=N to make one.")
    require_view(images, config, "train" if split == "train" else "eval")
    return images


def uncropped(images: Dataset, config: DataConfig) -> Dataset:
    return as_files(images, config) if is_cropped(images) else images


def as_files(images: Dataset, config: DataConfig) -> Dataset:
    """The same images in the files that their pack was made from, if those are still there."""
    pixels = images.pixels
    if not (pixels and pixels.origin and Path(pixels.origin).exists()):
        return images
    wanted = [(images.index.name(row), images.index.sizes[row]) for row in images.rows.tolist()]
    sources = _sources_in(pixels.origin, "the pack's origin", config)
    for part, source in sources.items():
        if part not in (pixels.part, "unsplit"):  # the other split may have files of these names
            continue
        files = _open(source, config.model_copy(update={"stage_dir": None}))
        index = files.index
        row_of = {(index.name(row), index.sizes[row]): row for row in files.rows.tolist()}
        if all(each in row_of for each in wanted):
            rows = np.array([row_of[each] for each in wanted], np.int32)
            return replace(images, index=index, rows=rows, pixels=None, stamp=files.stamp)
    return images


def require_width(samples: Dataset, width: int | None) -> None:
    """Refuse samples that a network for vectors of this width, or else for images, cannot take."""
    if samples.width != width:
        found, wanted = (
            f"vectors of {n:,} values" if n else "images" for n in (samples.width, width)
        )
        raise UserError(
            f"The held-out samples of {samples.index.folder} are {found}, and the run trains on "
            f"{wanted}. Give samples of the same kind and width."
        )


def open_everything(config: DataConfig) -> dict[Part, Dataset]:
    """All that the settings select, with the hold-out still among the training images."""
    root = config.root or ""
    if config.builtin == "letter" or (is_npz(root) and not is_keras_mnist(Path(root))):
        raise UserError(
            "dndfnet-data works on images, and these are vectors. Training checks them."
        )
    sources = {} if config.val_root and not config.root else _sources_in_root(config)
    found: dict[Part, Dataset] = {}
    if "train" in sources or (
        "unsplit" in sources and (config.val_root or config.holdout_per_class)
    ):
        train, holdout = _open_training(config, None)
        found["train"] = train if holdout is None else _merged(train, holdout)
    elif "unsplit" in sources:
        found["unsplit"] = _open_validation(config, None)
    if "val" in sources or config.val_root:
        found["val"] = _open_validation(
            config, found["train"].classes if "train" in found else None
        )
    return found


def shipped_but_unused(config: DataConfig) -> list[str]:
    """Such as a test set. It is no mistake, so only `check` mentions it."""
    root = Path(config.root or "").expanduser().absolute()
    if (
        config.builtin in ("letter", "mnist")
        or not (config.root and root.is_dir())
        or is_pack(root)
    ):
        return []
    return left_out(root, find_places(root), expected=True)


def image_files(paths: Sequence[Path]) -> Dataset:
    """Files, and the images under folders, in the order given. Every label is -1."""
    files: list[tuple[Path, int]] = []
    for path in paths:
        if path.is_dir():
            scan = Scan(Place(path))
            if not (inside := scan.images_under(path)):
                raise UserError(f"There are no images in {path}.")
            for note in scan.all_notes():
                log.warning(note)
            files += [(path / name, size) for name, size in inside]
        elif path.exists():
            files.append((path, path.stat().st_size))
        else:
            raise UserError(f"{path} does not exist.")
    entries = (
        IndexEntry(str(file.absolute()), 0, size, offset=i) for i, (file, size) in enumerate(files)
    )
    index = replace(build_index(Path(), "files", entries), folder="")
    return Dataset((), np.full(len(index), -1), index, np.argsort(index.offsets))


def _open_training(
    config: DataConfig, classes: Sequence[str] | None
) -> tuple[Dataset, Dataset | None]:
    sources = _sources_in_root(config)
    if (source := sources.get("train") or sources.get("unsplit")) is None:
        raise UserError(
            f"{config.root} has validation images but no training images: no train/ folder, "
            "ILSVRC2012_img_train.tar or train shards. Give a data.root that has them."
        )
    images = _open(source, config)
    if "unsplit" in sources and not (config.val_root or config.holdout_per_class):
        raise _no_validation_split(config)
    if images.index.numbered and classes is not None:
        images = _matched(images, config, classes)[0]
    own = subsets.chosen_classes(images, config)
    if len(own) < 2:
        hint = " data.root should be the folder that holds train/ and val/, or one folder a class."
        raise UserError(
            f"{images.index.folder} has only the class {own[0]}, and training needs two."
            + ("" if images.vectors else hint)
        )
    if classes is not None:
        subsets.require_classes(images, own, classes)
        if missing := set(classes) - set(own):
            raise UserError(
                f"The classes of {images.index.folder} differ from the run's: it lacks "
                f"{a_few(missing)}. Use the run's own data set, or train a new run on this one."
            )
    images, holdout = subsets.relabelled(images, own if classes is None else classes), None
    if config.holdout_per_class:
        images, holdout = subsets.split_off_holdout(
            images, config.holdout_per_class, config.holdout_share
        )
    return subsets.first_of_each_class(images, config.train_per_class), holdout


def _open_validation(config: DataConfig, classes: Sequence[str] | None) -> Dataset:
    images = _open(_validation_source(config), config)
    if classes is None:
        training = _training_images(config)
        classes = subsets.chosen_classes(images if training is None else training, config)
    if images.index.numbered:  # a number that no image has needs no class
        images = subsets.without_empty_classes(images)
    images, is_superset = _matched(_through_class_list(images, classes), config, classes)
    if not (config.classes or config.first_classes or is_superset):
        subsets.require_classes(images, images.classes, classes)
    kept = subsets.relabelled(images, classes)
    if not len(kept):
        subsets.require_classes(images, images.classes, classes)
    if absent := len(classes) - len(np.unique(kept.labels)):
        log.warning(
            f"{images.index.folder} has no image of {absent:,} of the {len(classes):,} classes."
            + (f" Only {len(kept):,} of its images are scored." if len(kept) < len(images) else "")
        )
    return subsets.first_of_each_class(kept, config.val_per_class)


def _through_class_list(images: Dataset, classes: Sequence[str]) -> Dataset:
    """Where only one side's folders are numbered, a classes.txt translates between the two."""
    numbered = [side for side in (images.classes, classes) if all(map(str.isdecimal, side))]
    if images.vectors or images.index.numbered or len(numbered) != 1:
        return images
    scan = Scan(Place(Path(images.index.folder)))
    names = listed_names(scan, max(map(int, numbered[0])))
    if not names.keys() >= set(map(int, numbered[0])):
        return images
    for note in scan.notes:
        log.warning(note)
    if numbered[0] is images.classes:
        return replace(images, classes=tuple(names[int(each)] for each in images.classes))
    number_of = {names[int(each)]: each for each in classes}
    meant = match(images.classes, [*number_of], images.index.folder).names
    return replace(images, classes=tuple(number_of.get(name, name) for name in meant))


def _matched(images: Dataset, config: DataConfig, classes: Sequence[str]) -> tuple[Dataset, bool]:
    """With its labels called as the run calls them, and whether it may have classes to spare."""
    where, are_numbers = images.index.folder, all(map(str.isdecimal, images.classes))
    if are_numbers and config.classes and not set(classes) <= set(images.classes):
        # Numbers count the classes as they were before data.classes picked some.
        if (training := _training_images(config)) is not None:
            classes = training.classes
        elif not match(images.classes, classes, where).is_superset:
            raise UserError(
                f"The labels in {where} are only numbers, so data.classes cannot pick among them. "
                "Put a classes.txt there, with one class a line in label order."
            )
    if images.vectors and not images.index.numbered:
        return images, False
    if config.classes and set(classes) <= set(images.classes):
        return images, False
    found = match(images.classes, classes, where)
    may_have_more = config.first_classes or found.is_superset
    if are_numbers and not may_have_more and set(found.names) - set(classes):
        raise UserError(
            f"The labels in {where} go up to {images.classes[-1]}, but the run has only "
            f"{len(classes):,} classes, which count from 0. Use the run's own data set, or name "
            "the labels in a classes.txt there."
        )
    if found.assumption:
        log.warning(found.assumption)
    assumptions = (found.assumption,) if found.assumption else ()
    return replace(images, classes=found.names, assumptions=assumptions), found.is_superset


def _training_images(config: DataConfig) -> Dataset | None:
    if config.val_root and not config.root:
        return None
    sources = _sources_in_root(config)
    source = sources.get("train") or (sources.get("unsplit") if config.val_root else None)
    return _open(source, config) if source else None


def _validation_source(config: DataConfig) -> Source:
    if config.val_root:
        sources = _sources_in(config.val_root, "data.val_root", config)
        if source := sources.get("val") or sources.get("unsplit"):
            return source
        raise UserError(f"data.val_root={config.val_root} holds only training images.")
    sources = _sources_in_root(config)
    # With a hold-out, a root without splits is what the run trained on.
    unsplit = None if config.holdout_per_class else sources.get("unsplit")
    if source := sources.get("val") or unsplit:
        return source
    raise _no_validation_split(config)


def _no_validation_split(config: DataConfig) -> UserError:
    hint = ", or set training images aside with data.holdout_per_class=N"
    return UserError(
        f"{config.root} has no validation split (val/, ILSVRC2012_img_val.tar or validation "
        f"shards). Give data.val_root=DIR{'' if config.holdout_per_class else hint}."
    )


def _sources_in_root(config: DataConfig) -> dict[Part, Source]:
    root = config.root
    if config.builtin == "letter" and not is_npz(root or ""):
        return _both_splits(partial(letter, root))
    if config.builtin == "mnist" and not is_npz(root or ""):
        return _both_splits(partial(mnist, root, cache=cache_folder(config.cache_dir)))
    if root is not None:
        return _sources_in(root, "data.root", config)
    if config.builtin is None:
        raise UserError("No images were named. Give data.root=DIR; docs/data.md lists the layouts.")
    return _both_splits(digits)


def _both_splits(read: Callable[[str], Dataset]) -> dict[Part, Source]:
    return {"train": partial(read, "train"), "val": partial(read, "val")}


def _sources_in(root: str, key: str, config: DataConfig) -> dict[Part, Source]:
    try:
        path = Path(root).expanduser().absolute()
        if int(os.environ.get("SLURM_RESTART_COUNT") or 0):  # then it was there at the last start
            outages.patiently(lambda: _require_back(path))
        if not outages.reading(path.exists, path):
            wanted = (
                "an .npz file of vectors" if is_npz(root) else "the folder that holds the images"
            )
            raise UserError(f"{key}={root} does not exist. Give {wanted}.")
        if is_npz(root):
            read = mnist if is_keras_mnist(path) else vectors
            return _both_splits(partial(read, path, cache=cache_folder(config.cache_dir)))
        if is_pack(path):
            return {**Pack.read(path).parts()}
        places = find_places(path)
        if path.is_dir() and (unused := left_out(path, places)):
            log.warning(f"Left out of {path} as part of no split: {a_few(unused)}.")
        return {**places}
    except OSError as error:
        kind = Outage if outages.may_pass(error) else UserError
        raise kind(f"Cannot read {key}={root}: {error.strerror}.") from error


def _require_back(root: Path) -> None:
    if not (root.is_file() or (root.is_dir() and any(root.iterdir()))):
        raise Outage(f"{root} is missing or empty.")


def _open(source: Source, config: DataConfig) -> Dataset:
    if callable(source):
        return source()
    if isinstance(source, PackedPart):
        array = file_stamp(str(array_path(source.folder, source.part)))
        images = replace(source.open(config.stage_dir), stamp=str(array))
    else:
        if config.stage_dir:
            log.warning(f"{source} is read in place: data.stage_dir copies only packs.")
        images = listed(source, config.cache_dir)
    for note in images.index.notes:
        log.warning(note)
    return subsets.without_suffixes(images, config.skip_suffixes)


def _merged(first: Dataset, second: Dataset) -> Dataset:
    rows = np.concatenate([first.rows, second.rows])
    labels = np.concatenate([first.labels, second.labels])
    return replace(first, rows=rows, labels=labels).select(np.argsort(rows))
