"""Finding where under a root the training and the validation images are."""

import os
import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

from dndfnet.data.storage import IMAGE_SUFFIXES
from dndfnet.errors import UserError

Part = Literal["train", "val", "unsplit"]

KAGGLE_TREE = ("ILSVRC", "Data", "CLS-LOC")
ARCHIVE_SUFFIXES = (".tar", ".parquet")

_COMPRESSED_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".zip")
_SPLIT_WORDS: dict[Part, str] = {"train": "train|training", "val": "val|valid|validation"}
_STRAY_IMAGES = 3  # so few beside an archive are not its unpacked content
_CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "lost+found", "$RECYCLE.BIN"}
# Published beside the images, with a split's name in theirs.
_NOT_IMAGES = re.compile(r"devkit|bbox|_t3\b|(?<![a-z])test(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Place:
    """A folder of images, or some archives in a folder."""

    folder: Path
    archives: tuple[str, ...] = ()

    def __str__(self) -> str:
        return str(self.folder / self.archives[0] if len(self.archives) == 1 else self.folder)


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def is_below_root(folder: Path) -> bool:
    """Whether the name is one that a data set gives to a folder of its own."""
    return bool(re.fullmatch("|".join(["data", *_SPLIT_WORDS.values()]), folder.name.lower()))


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def find_places(root: Path) -> dict[Part, Place]:
    """The splits under `root`, or else the root itself as one set of images."""
    if not root.is_dir():
        if not root.name.lower().endswith(ARCHIVE_SUFFIXES):
            raise UserError(
                f"{root} is not a folder, a plain .tar or a .parquet file. "
                "If it is a compressed archive, unpack it first. Vectors must be in an .npz file."
            )
        return {"unsplit": Place(root.parent, (root.name,))}
    names = _names_in(root)
    inner = [root.joinpath(*KAGGLE_TREE[start:]) for start in range(len(KAGGLE_TREE))]
    inner.append(root / "data")  # as on the Hugging Face Hub
    if len(names) == 1:  # an archive unpacked into a folder of its own
        inner.append(root / names[0])
    if places := _splits_in(root, names):
        return places
    for folder in inner:
        if folder.is_dir() and (places := _splits_in(folder, _names_in(folder))):
            return places
    return {"unsplit": _place_at(root, names)}


def _names_in(folder: Path) -> list[str]:
    """Everything but clutter and images, of which there may be a million."""
    with os.scandir(folder) as listing:
        return sorted(
            item.name
            for item in listing
            if not is_clutter(item.name) and (not is_image(item.name) or item.is_dir())
        )


def _splits_in(folder: Path, names: list[str]) -> dict[Part, Place]:
    places = {}
    for part, words in _SPLIT_WORDS.items():
        whole_name = re.compile(rf"(ILSVRC2012_img_)?({words})", re.IGNORECASE)
        in_name = re.compile(rf"(?<![a-z])({words})(?![a-z])", re.IGNORECASE)
        folders = [folder / name for name in names if whole_name.fullmatch(name)]
        for link in folders:
            if not link.exists():
                raise UserError(f"{link} links to {link.readlink()}, which does not exist.")
        folders = [path for path in folders if path.is_dir() and _has_content(path)]
        if len({path.resolve() for path in folders}) > 1:
            raise UserError(
                f"Both {folders[0]} and {folders[1]} could be the {part} split. Rename one, or "
                "name the folders themselves as data.root and data.val_root."
            )
        if folders:
            places[part] = _place_at(folders[0], _names_in(folders[0]))
        elif archives := _archives_among([name for name in names if in_name.search(name)]):
            places[part] = Place(folder, archives)
    return {} if _train_is_a_class(folder, names, places) else places


def _has_content(folder: Path) -> bool:
    with os.scandir(folder) as listing:
        return any(not is_clutter(item.name) for item in listing)


def _has_images(folder: Path, at_least: int = 1) -> bool:
    with os.scandir(folder) as listing:
        images = (item for item in listing if is_image(item.name) and not is_clutter(item.name))
        return len(list(islice(images, at_least))) == at_least


def _train_is_a_class(folder: Path, names: list[str], places: dict[Part, Place]) -> bool:
    """Whether train/ holds pictures of trains, beside folders such as bus/ and tram/."""
    if list(places) != ["train"] or places["train"].archives:
        return False
    others = [folder / name for name in names if name.lower() not in ("train", "test")]
    return _has_images(places["train"].folder) and any(
        path.is_dir() and _has_images(path) for path in others
    )


def _place_at(folder: Path, names: list[str]) -> Place:
    """Unpacked images win over any archive that was left beside them."""
    archives = _archives_among(names)
    subfolders = [
        name for name in names if not _NOT_IMAGES.search(name) and (folder / name).is_dir()
    ]
    if _has_images(folder, at_least=len(archives) + _STRAY_IMAGES if archives else 1):
        return Place(folder)
    if any(_holds_images(folder / name) for name in subfolders):
        return Place(folder)
    if not archives and (packed := [n for n in names if n.lower().endswith(_COMPRESSED_SUFFIXES)]):
        raise UserError(
            f"{folder} has no images, and compressed archives such as {packed[-1]} cannot be read "
            "in place. Decompress them first: a plain .tar will do."
        )
    return Place(folder, archives)


def _holds_images(folder: Path) -> bool:
    return any(any(map(is_image, files)) for _, _, files in os.walk(folder))


def _archives_among(names: list[str]) -> tuple[str, ...]:
    usable = [name for name in names if not _NOT_IMAGES.search(name)]
    for suffix in ARCHIVE_SUFFIXES:
        if archives := tuple(name for name in usable if name.lower().endswith(suffix)):
            return archives
    return ()
