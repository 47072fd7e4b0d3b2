"""The one place that decides which of a run's classes a label means.

A label may be a class's own name, a WordNet id, one of ImageNet's descriptions, or a number.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from dndfnet.data.finding.class_names import imagenet_classes
from dndfnet.data.finding.index import WORDNET_ID
from dndfnet.data.finding.layouts.scan import a_few
from dndfnet.errors import UserError

_NAMING = "Name the labels in a classes.txt there, with one class a line in label order."


@dataclass(frozen=True)
class Match:
    names: tuple[str, ...]  # for each label, the run's class, or else a name that it lacks
    assumption: str | None = None
    is_superset: bool = False  # the labels are ImageNet's, and the run has only some of them


def match(labels: Sequence[str], classes: Sequence[str], where: str) -> Match:
    """`classes` are in the order that numbers would count them in."""
    if set(labels) <= set(classes):
        return Match(tuple(labels))
    if all(label.isdecimal() for label in labels):
        return _by_number([*map(int, labels)], classes, where)
    if all(name.isdecimal() for name in classes) and len(classes) == len(imagenet_classes()):
        assumption = "The run's classes are numbers, which were taken for ImageNet's indices."
        by_id = dict(zip(imagenet_classes(), classes, strict=True))
        ids = _by_meaning(labels, list(by_id), where)
        if set(ids) <= set(by_id):
            return Match(tuple(by_id[each] for each in ids), assumption)
    return Match(_by_meaning(labels, classes, where))


def as_imagenet_ids(names: Sequence[str]) -> list[str] | None:
    """For a list of all ImageNet's descriptions in label order, a few of them perhaps reworded."""
    if len(names) != 1000:
        return None
    ids = list(imagenet_classes())
    unnumbered = (re.sub(r"^\W*\d+\W+", "", name) for name in names)
    agreeing = sum(one in _ids_of(name) for one, name in zip(ids, unnumbered, strict=True))
    return ids if agreeing >= 800 else None


def _by_number(numbers: list[int], classes: Sequence[str], where: str) -> Match:
    most, last = max(numbers), len(classes) - 1
    if all(name.isdecimal() for name in classes):  # 007 is 7
        own = {int(name): name for name in classes}
        if len(own) == len(classes) and (set(numbers) <= set(own) or max(own) > last):
            return Match(tuple(own.get(number, str(number)) for number in numbers))
    if last < most < 1000 and all(map(WORDNET_ID.fullmatch, classes)):
        ids = list(imagenet_classes())
        named = tuple(ids[number] for number in numbers)
        if set(classes) <= set(named) or set(named) <= set(classes):
            assumption = f"The numbers that label {where} were taken for ImageNet's indices."
            return Match(named, assumption, is_superset=True)
    beyond = tuple(classes[n] if n <= last else f"label {n}" for n in numbers)
    assumption = (
        f"The labels in {where} are only numbers. They were taken to count the {len(classes):,} "
        f"classes in sorted order, from 0 for {classes[0]}."
    )
    for number, name in enumerate(classes):
        if (own_number := re.fullmatch(r"\D*(\d{1,5})", name)) and int(own_number[1]) > number + 1:
            assumption += f" So {number} is {name}, whatever its name suggests. {_NAMING}"
            break
    if most < last:
        assumption += (
            f" They go only from {min(numbers)} to {most}, so if this is a subset with a numbering "
            f"of its own, the scores are wrong. {_NAMING}"
        )
    return Match(beyond, assumption)


def _by_meaning(labels: Sequence[str], classes: Sequence[str], where: str) -> tuple[str, ...]:
    own, class_of_id = set(classes), dict[str, str]()
    for name in classes:
        if len(ids := _ids_of(name)) == 1:
            class_of_id.setdefault(min(ids), name)
    names = []
    for label in labels:
        meant = {class_of_id[each] for each in _ids_of(label) if each in class_of_id}
        if label not in own and len(meant) > 1:
            raise UserError(
                f"{label!r} in {where} could be {a_few(meant)}. Call it by one of those names."
            )
        names.append(label if label in own or not meant else min(meant))
    return tuple(names)


def _ids_of(name: str) -> set[str]:
    """The id in a name, or else ImageNet's classes that it may describe."""
    if found := WORDNET_ID.search(name.lower()):
        return {found[0]}
    whole, first = _plain(name), _plain(name.partition(",")[0])
    for index in _descriptions():
        if ids := index.get(whole):
            return ids
    return _descriptions()[1].get(first, set()) if "," in name else set()


@cache
def _descriptions() -> list[dict[str, set[str]]]:
    """Ids by their whole description, by its first word or phrase, and by any of them."""
    whole, first, any_of = (defaultdict[str, set[str]](set) for _ in range(3))
    for wordnet_id, description in imagenet_classes().items():
        phrases = description.split(",")
        first[_plain(phrases[0])].add(wordnet_id)
        if len(phrases) > 1:  # "maillot" alone is also how "maillot, tank suit" is shortened
            whole[_plain(description)].add(wordnet_id)
        for phrase in phrases:
            any_of[_plain(phrase)].add(wordnet_id)
    return [dict(whole), dict(first), dict(any_of)]


def _plain(text: str) -> str:
    return re.sub(r"[\W_]+", "", text.lower())
