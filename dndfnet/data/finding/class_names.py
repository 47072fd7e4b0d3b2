"""What ImageNet's classes are called."""

import pkgutil
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

from dndfnet.data.finding.index import WORDNET_ID


def class_names(classes: Sequence[str]) -> list[str]:
    """A readable name for each WordNet id that timm knows, else the id. Names are not unique."""
    return [_readable(name) for name in classes]


def _readable(name: str) -> str:
    if WORDNET_ID.fullmatch(name):
        return _description(name).partition(",")[0]
    # A folder's name may keep bytes that the locale could not decode, and no font can draw those.
    return name.encode(errors="surrogateescape").decode(errors="replace")


def imagenet_classes() -> dict[str, str]:
    """The thousand ids in label order, each with its full description."""
    return {name: _description(name) for name in _imagenet().label_names()}


def is_imagenet_a_or_r(classes: Collection[str]) -> bool:
    """Each has 200 of ImageNet's classes, and is scored among those alone."""
    if len(classes) != 200:
        return False
    lists = (pkgutil.get_data("timm.data", f"_info/imagenet_{each}_synsets.txt") for each in "ar")
    return any(set(classes) == set((each or b"").decode().split()) for each in lists)


def _description(wordnet_id: str) -> str:
    try:
        return _imagenet().label_name_to_description(wordnet_id)
    except KeyError:
        return wordnet_id


@cache
def _imagenet() -> Any:
    from timm.data import ImageNetInfo  # takes seconds

    return ImageNetInfo()
