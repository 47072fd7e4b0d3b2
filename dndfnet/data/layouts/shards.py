"""What WebDataset and parquet share: numbered files, and labels that are only integers."""

import re
from collections.abc import Iterator, Sequence

from dndfnet.data.class_names import imagenet_classes
from dndfnet.data.index import WORDNET_ID, Entry
from dndfnet.data.layouts.flat import class_in_name
from dndfnet.data.layouts.label_tables import read_label_file, text_lines
from dndfnet.data.layouts.places import is_below_root
from dndfnet.data.layouts.scan import Scan, a_few
from dndfnet.errors import UserError

_COUNTED_SHARD = re.compile(r"(?P<head>.*?)(?P<number>\d+)(?P<tail>-of-(?P<total>\d+))(.*)")
_CLASS_LIST = "classes.txt"


def require_every_shard(scan: Scan) -> None:
    names = scan.place.archives
    if all(map(_COUNTED_SHARD.fullmatch, names)):
        _require_counted(scan)
        return
    numbers = {int(found[1]) for name in names if (found := re.search(r"[-_](\d+)\.\w+$", name))}
    if numbers and (absent := max(numbers) - min(numbers) + 1 - len(numbers)):
        first = next(number + 1 for number in sorted(numbers) if number + 1 not in numbers)
        raise UserError(
            f"The shards in {scan.place.folder} run from {names[0]} to {names[-1]}, but "
            f"{absent} of them are missing, starting with number {first}. Download them again."
        )


def _require_counted(scan: Scan) -> None:
    shards = [match for match in map(_COUNTED_SHARD.fullmatch, scan.place.archives) if match]
    if len({(shard["head"], shard["total"]) for shard in shards}) > 1:
        raise UserError(
            f"{scan.place.folder} holds more than one set of shards, from {shards[0][0]} to "
            f"{shards[-1][0]}. Move all but one set away."
        )
    numbers = {int(shard["number"]) for shard in shards}
    model, total = shards[0], int(shards[0]["total"])
    first = 1 if total in numbers else 0
    suffix = model[0].rpartition(".")[2]
    if missing := [
        f"{model['head']}{number:0{len(model['number'])}d}{model['tail']}.{suffix}"
        for number in range(first, first + total)
        if number not in numbers
    ]:
        raise UserError(f"{scan.place.folder} lacks {a_few(missing)}. Download what is missing.")


def with_class_names(
    scan: Scan, entries: Iterator[Entry], stored_names: Sequence[str] = ()
) -> Iterator[Entry]:
    """Replace integer labels by classes, if the data says anywhere which they are."""
    listed = list(entries)
    names = _class_list(scan) or _as_ids(stored_names) or _names_from_files(scan, listed)
    for entry in listed:
        if not names or isinstance(entry.label, str):
            yield entry
        elif entry.label in names:
            yield entry._replace(label=names[entry.label])
        else:
            raise UserError(
                f"{entry.name} in {scan.place.folder / entry.container} has the label "
                f"{entry.label}, but the class list runs from 0 to {len(names) - 1}. Check "
                f"{_CLASS_LIST} if there is one. A test split has no labels."
            )


def _class_list(scan: Scan) -> dict[int, str]:
    folder = scan.place.folder
    folders = [folder, folder.parent] if is_below_root(folder) else [folder]
    path = next((f / _CLASS_LIST for f in folders if scan.watch(f / _CLASS_LIST)), None)
    if path is None:
        return {}
    lines = (line.strip().strip(' \t,;"') for line in text_lines(read_label_file(path)))
    names = [line for line in lines if line]
    ids = [found[0] for name in names if (found := WORDNET_ID.search(name.lower()))]
    if 2 * len(ids) > len(names):
        # Only a heading may lack an id: dropping any later line would shift the labels.
        if odd := [name for name in names[-len(ids) :] if not WORDNET_ID.search(name.lower())]:
            raise UserError(f"{path}: {odd[0]!r} is not a class id such as n01440764. Correct it.")
        names = ids
    if len(set(names)) < len(names):
        raise UserError(f"{path} names a class twice. Give each label a name of its own.")
    return dict(enumerate(names))


def _names_from_files(scan: Scan, entries: Sequence[Entry]) -> dict[int, str]:
    """Names such as n01440764_18.JPEG show what the numbers mean."""
    names: dict[int, str] = {}
    for entry in entries:
        name = class_in_name(entry.name)
        if not name or isinstance(entry.label, str) or names.setdefault(entry.label, name) != name:
            return {}
    if len(set(names.values())) < len(names):
        return {}
    in_label_order = [names[label] for label in sorted(names)]
    if in_label_order != sorted(in_label_order):
        # The other split may have only the numbers, and would be read in sorted order.
        raise UserError(
            f"The labels in {scan.place.folder} do not follow the sorted order of the class ids "
            f"in the images' names. Put a {_CLASS_LIST} there, with one id a line in label order."
        )
    return names


def _as_ids(names: Sequence[str]) -> dict[int, str]:
    """The Hub's ImageNet lists descriptions, a few of them reworded, in place of the ids."""
    if len(names) == 1000 and not WORDNET_ID.fullmatch(names[0]):
        known = imagenet_classes()
        if sum(a == b for a, b in zip(names, known.values(), strict=True)) >= 990:
            return dict(enumerate(known))
    informative = len(set(names)) == len(names) and list(names) != [*map(str, range(len(names)))]
    return dict(enumerate(names)) if informative else {}
