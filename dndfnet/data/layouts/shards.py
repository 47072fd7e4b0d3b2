"""What WebDataset and parquet share: numbered files, and labels that are only integers."""

import re
from collections.abc import Iterator, Sequence

from dndfnet.data.class_names import imagenet_classes
from dndfnet.data.index import WORDNET_ID, Entry
from dndfnet.data.layouts.flat import class_in_name
from dndfnet.data.layouts.label_tables import read_label_file, text_lines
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
    names = _class_list(scan) or _names_from_files(listed) or _as_ids(stored_names)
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
    for folder in (scan.place.folder, scan.place.folder.parent):
        if scan.watch(path := folder / _CLASS_LIST):
            lines = (line.strip(' \t,;"') for line in text_lines(read_label_file(path)))
            names = [line for line in lines if line]
            ids = [found[0] for name in names if (found := WORDNET_ID.search(name.lower()))]
            names = ids if 2 * len(ids) > len(names) and _only_heading(names, ids) else names
            if len(set(names)) < len(names):
                raise UserError(f"{path} names a class twice. Give each label a name of its own.")
            return dict(enumerate(names))
    return {}


def _only_heading(lines: Sequence[str], ids: Sequence[str]) -> bool:
    """Whether the lines without an id all come first, so that dropping them shifts no label."""
    return all(WORDNET_ID.search(line.lower()) for line in lines[-len(ids) :])


def _names_from_files(entries: Sequence[Entry]) -> dict[int, str]:
    """Names such as n01440764_18.JPEG settle what the numbers mean, whatever their order."""
    names: dict[int, str] = {}
    for entry in entries:
        name = class_in_name(entry.name)
        if not name or isinstance(entry.label, str) or names.setdefault(entry.label, name) != name:
            return {}
    return names if len(set(names.values())) == len(names) else {}


def _as_ids(names: Sequence[str]) -> dict[int, str]:
    """The Hub's ImageNet lists descriptions, a few of them reworded, in place of the ids."""
    if len(names) == 1000 and not WORDNET_ID.fullmatch(names[0]):
        known = imagenet_classes()
        if sum(a == b for a, b in zip(names, known.values(), strict=True)) >= 990:
            return dict(enumerate(known))
    return dict(enumerate(names)) if len(set(names)) == len(names) else {}
