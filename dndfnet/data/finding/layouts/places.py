"""Finding where under a root the training and the validation images are, by what folders hold."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

from dndfnet.data.decoding.storage import IMAGE_SUFFIXES
from dndfnet.errors import UserError

Part = Literal["train", "val", "unsplit"]

KAGGLE_TREE = ("ILSVRC", "Data", "CLS-LOC")
ARCHIVE_SUFFIXES = (".tar", ".parquet")
TABLE_SUFFIXES = (".txt", ".csv", ".tsv")
MOST_TABLES = 50  # with more, they are the images' captions
STRAY_IMAGES = 3  # so few beside an archive or a folder are a cover or a sample, and not the data

_COMPRESSED_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".zip")
_SPLIT_WORDS: dict[Part, set[str]] = {
    "train": {"train", "training"},
    "val": {"val", "valid", "validation"},
}
_CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "lost+found", "$RECYCLE.BIN"}
_CLUTTER |= {"Thumbs.db", "desktop.ini"}
# Published beside the images, with a split's name in theirs.
_NOT_IMAGES = re.compile(r"devkit|bbox|_t3\b|(?<![a-z])test(?![a-z])", re.IGNORECASE)
# What describes the images, and is no loss when it is not read.
_COMPANIONS = re.compile(
    r"(readme|licen[cs]e|loc_|wnids|words|classes|synset|dataset_info|_?info\.|train\.|val\.).*"
    r"(?<!\.tar)|.*(devkit|bbox|_boxes\.txt|val_annotations\.txt).*|annotations|imagesets",
    re.IGNORECASE,
)
# Companions that may choose or label images. Tables of these names are compared with the images.
_LISTS = re.compile(r"(wnids|classes|train\.|val\.).*|annotations|imagesets", re.IGNORECASE)
# Text that labels no image, or that has the boxes of only some.
_NO_LISTS = re.compile(r"(readme|licen[cs]e|loc_train_solution).*|.*_boxes\.txt", re.IGNORECASE)
_MOST_WRAPPERS = 8
_MOST_COUNTED = 1000


@dataclass(frozen=True)
class Place:
    """A folder of images, or some archives in a folder."""

    folder: Path
    archives: tuple[str, ...] = ()

    def __str__(self) -> str:
        return str(self.folder / self.archives[0] if len(self.archives) == 1 else self.folder)

    @property
    def split(self) -> Part | None:
        """As its own name, or that of the nearest folder above it, suggests."""
        names = (*self.archives[:1], self.folder.name, self.folder.parent.name)
        return next(filter(None, map(split_named, names)), None)


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def is_companion(name: str) -> bool:
    return _COMPANIONS.fullmatch(name) is not None


def is_table(name: str) -> bool:
    return name.lower().endswith(TABLE_SUFFIXES) and not _NO_LISTS.fullmatch(name)


def needs_no_mention(path: Path) -> bool:
    """A companion needs none, unless it may be a list in a form that is not read, such as JSON."""
    is_packed = path.name.lower().endswith(_COMPRESSED_SUFFIXES)
    if _LISTS.fullmatch(path.name) and not (is_table(path.name) or is_packed):
        return path.parent.joinpath(*KAGGLE_TREE[1:]).is_dir()  # where they only have boxes
    return is_companion(path.name)


def folders_near(folder: Path, place: Path) -> list[Path]:
    """From the images' folder to the one above the place, and on to the top of Kaggle's tree."""
    near = [each for each in (folder, *folder.parents) if each.is_relative_to(place.parent)]
    while near[-1].name in (*KAGGLE_TREE, "images", "data") and near[-1].parent != near[-1]:
        near.append(near[-1].parent)
    return near


def tables_near(place: Place) -> list[Path]:
    """Those beside its archives, or above a folder that is a part of a data set."""
    folders = [place.folder] if place.archives else []
    if is_below_root(place.folder) or place.folder.name.lower() == "images":
        folders += folders_near(place.folder, place.folder)[1:]
    tables = []
    for folder in folders:
        with suppress(PermissionError):  # a folder may be passed through and not listed
            names = [name for name in _names_in(folder) if is_table(name)]
            if len(names) > MOST_TABLES:
                names = [name for name in names if _LISTS.fullmatch(name)]
            tables += [folder / name for name in names if (folder / name).is_file()]
    return tables


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def split_named(name: str) -> Part | None:
    """The split whose word stands in the name, as in imagenet21k_train or trainBlurred."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    in_name = {*re.findall("[a-z]+", spaced)}
    found = [p for p, words in _SPLIT_WORDS.items() if words & in_name]
    return found[-1] if found else None


def is_below_root(folder: Path) -> bool:
    """Whether the name is one that a data set gives to a folder of its own."""
    return folder.name.lower() == "data" or split_named(folder.name) is not None


def find_places(root: Path) -> dict[Part, Place]:
    """The splits under `root`, or else the root itself as one set of images."""
    if not root.is_dir():
        if not root.name.lower().endswith(ARCHIVE_SUFFIXES):
            raise UserError(
                f"{root} is not a folder, a plain .tar or a .parquet file. "
                "If it is a compressed archive, unpack it first. Vectors must be in an .npz file."
            )
        return {"unsplit": Place(root.parent, (root.name,))}
    # Kaggle's and the Hub's trees have other folders beside the one that leads to the images.
    known = [root.joinpath(*KAGGLE_TREE[start:]) for start in range(len(KAGGLE_TREE))]
    for folder in (root, *known, root / "data"):
        if folder.is_dir() and (places := _splits_in(folder)):
            return places
    folder = root
    for _ in range(_MOST_WRAPPERS):
        if (inner := _only_content(folder)) is None:
            break
        for folder in (inner, inner.joinpath(*KAGGLE_TREE), inner / "data"):
            if folder.is_dir() and (places := _splits_in(folder)):
                return places
        folder = inner
    return {"unsplit": _place_at(root)}


def left_out(root: Path, places: dict[Part, Place], expected: bool = False) -> list[str]:
    """What lies on the way from the root to the places, and belongs to none of them.

    What data sets are known to ship there, such as a test set, is listed apart, under `expected`.
    """
    used = {p.folder / name for p in places.values() for name in p.archives or ("",)}
    above = {folder for path in used for folder in path.parents if folder.is_relative_to(root)}
    real = {path.resolve() for path in used | above}
    found = []
    for path in sorted(path for folder in above for path in folder.iterdir()):
        if is_clutter(path.name) or needs_no_mention(path) or Path(os.path.realpath(path)) in real:
            continue
        if expected != bool(_NOT_IMAGES.search(path.name)):
            continue
        name = str(path.relative_to(root))
        if not path.is_dir():
            found.append(name)
        elif count := _count_files(path):
            number = f"{count:,}" if count < _MOST_COUNTED else f"{_MOST_COUNTED:,} or more"
            found.append(f"{name}/ ({number} files)")
    return found


def holds_images(folder: Path) -> bool:
    return _depth_of_data(folder, suffixes=()) is not None


def _names_in(folder: Path) -> list[str]:
    """Everything but clutter and images, of which there may be a million."""
    with os.scandir(folder) as listing:
        return sorted(
            item.name
            for item in listing
            if not is_clutter(item.name) and (not is_image(item.name) or item.is_dir())
        )


def _splits_in(folder: Path) -> dict[Part, Place]:
    names, places, named = _names_in(folder), {}, {}
    for part in _SPLIT_WORDS:
        own = [n for n in names if split_named(n) == part and not _NOT_IMAGES.search(n)]
        exact = [*filter(_is_exactly_a_split, own)]
        for link in (folder / name for name in exact):
            if not link.exists():
                raise UserError(f"{link} links to {link.readlink()}, which does not exist.")
        folders = [folder / name for name in exact if _has_content(folder / name)]
        archives = _archives_among(own)
        if not (folders or archives):
            folders = [folder / name for name in own if _depth_of_data(folder / name) is not None]
        if folders:
            named[part] = folders
        elif archives:
            places[part] = Place(folder, archives)
    if named and not places and _are_classes(folder, names, named):
        return {}
    for part, folders in named.items():
        if len({path.resolve() for path in folders}) > 1:
            raise UserError(
                f"Both {folders[0]} and {folders[1]} could be the {part} split. Rename one, or "
                "name the folders themselves as data.root and data.val_root."
            )
        places[part] = _place_at(folders[0])
    return places


def _are_classes(folder: Path, names: list[str], named: dict[Part, list[Path]]) -> bool:
    """Whether train/ or bullet_train/ holds pictures of trains, beside folders such as bus/."""
    exact = {part for part, (first, *_) in named.items() if _is_exactly_a_split(first.name)}
    candidates = [path for paths in named.values() for path in paths]
    if "val" in exact or (len(named) == 2 and _share_classes(candidates[0], candidates[-1])):
        return False
    depth = _depth_of_data(candidates[0])
    if depth is None or (exact and depth):
        return False
    others = (folder / name for name in names if not _NOT_IMAGES.search(name))
    return any(path not in candidates and _depth_of_data(path) == depth for path in others)


def _is_exactly_a_split(name: str) -> bool:
    return any(name.lower().removeprefix("ilsvrc2012_img_") in own for own in _SPLIT_WORDS.values())


def _share_classes(first: Path, second: Path) -> bool:
    return sum((second / name).is_dir() for name in _names_in(first)[:50]) > 1


def _has_content(folder: Path) -> bool:
    if not folder.is_dir():
        return False
    with os.scandir(folder) as listing:
        return any(not is_clutter(item.name) for item in listing)


def _has_images(folder: Path, at_least: int = 1) -> bool:
    with os.scandir(folder) as listing:
        images = (item for item in listing if is_image(item.name) and not is_clutter(item.name))
        return len(list(islice(images, at_least))) == at_least


def _depth_of_data(folder: Path, suffixes: tuple[str, ...] = ARCHIVE_SUFFIXES) -> int | None:
    """How many folders down the first image or archive lies, if there is any."""
    seen = set()
    for path, subfolders, files in os.walk(folder, followlinks=True):
        if any(not is_clutter(f) and (is_image(f) or f.lower().endswith(suffixes)) for f in files):
            return len(Path(path).relative_to(folder).parts)
        real = os.path.realpath(path)
        is_new = real not in seen and Path(real) not in folder.resolve().parents
        subfolders[:] = sorted(name for name in subfolders if is_new and not is_clutter(name))
        seen.add(real)
    return None


def _only_content(folder: Path) -> Path | None:
    """The one subfolder that holds data, if this folder only wraps it."""
    names = _names_in(folder)
    if _archives_among(names) or _has_images(folder, STRAY_IMAGES + 1):
        return None
    inner = (folder / n for n in names if not (_NOT_IMAGES.search(n) or is_companion(n)))
    holding = list(islice((path for path in inner if _depth_of_data(path) is not None), 2))
    return holding[0] if len(holding) == 1 else None


def _place_at(folder: Path) -> Place:
    """Unpacked images win over any archive that was left beside them."""
    names = _names_in(folder)
    archives = _archives_among(names)
    if _has_images(folder, at_least=len(archives) + STRAY_IMAGES if archives else 1):
        return Place(folder)
    subfolders = (folder / name for name in names if not _NOT_IMAGES.search(name))
    if any(map(holds_images, subfolders)):
        return Place(folder)
    if not archives and (inner := _only_content(folder)):
        return _place_at(inner)
    if not archives and (packed := [n for n in names if n.lower().endswith(_COMPRESSED_SUFFIXES)]):
        raise UserError(
            f"{folder} has no images, and compressed archives such as {packed[-1]} cannot be read "
            "in place. Decompress them first: a plain .tar will do."
        )
    return Place(folder, archives)


def _count_files(folder: Path) -> int:
    def files() -> Iterator[str]:
        for _, subfolders, names in os.walk(folder):
            subfolders[:] = [name for name in subfolders if not is_clutter(name)]
            yield from (name for name in names if not is_clutter(name))

    return len(list(islice(files(), _MOST_COUNTED)))


def _archives_among(names: list[str]) -> tuple[str, ...]:
    usable = [name for name in names if not _NOT_IMAGES.search(name)]
    for suffix in ARCHIVE_SUFFIXES:
        if archives := tuple(name for name in usable if name.lower().endswith(suffix)):
            return archives
    return ()
