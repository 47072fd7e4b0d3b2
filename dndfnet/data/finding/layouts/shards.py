"""Numbered files, as WebDataset and parquet have them, of which none may be missing."""

import re

from dndfnet.data.finding.layouts.scan import Scan, a_few
from dndfnet.errors import UserError

_COUNTED_SHARD = re.compile(r"(?P<head>.*?)(?P<number>\d+)(?P<tail>-of-(?P<total>\d+))(.*)")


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
