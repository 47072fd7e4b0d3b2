"""What ImageNet's classes are called."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from dndfnet.data.index import WORDNET_ID


def class_names(classes: Sequence[str]) -> list[str]:
    """A readable name for each WordNet id that timm knows, else the id. Names are not unique."""
    return [_description(name).partition(",")[0] if _is_id(name) else name for name in classes]


def imagenet_classes() -> dict[str, str]:
    """The thousand ids in label order, each with its full description."""
    return {name: _description(name) for name in _imagenet().label_names()}


def _is_id(name: str) -> bool:
    return WORDNET_ID.fullmatch(name) is not None


def _description(wordnet_id: str) -> str:
    try:
        return _imagenet().label_name_to_description(wordnet_id)
    except KeyError:
        return wordnet_id


@cache
def _imagenet() -> Any:
    from timm.data import ImageNetInfo  # takes seconds

    return ImageNetInfo()
