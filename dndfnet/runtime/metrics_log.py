"""metrics.jsonl: one JSON object a step."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any


def whole_rows(file: IO[bytes]) -> Iterator[dict[str, Any]]:
    """Rows from the present position. It is left before a last line that is still unfinished."""
    while (line := file.readline()).endswith(b"\n"):
        try:
            row = json.loads(line)
        except ValueError:  # a crash can leave zeros in the file, and an editor a blank line
            continue
        if isinstance(row, dict) and "step" in row:
            yield row
    file.seek(-len(line), os.SEEK_CUR)


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    if path.exists():
        with path.open("rb") as file:
            yield from whole_rows(file)


class MetricsLog:
    def __init__(self, path: Path, last_step: int) -> None:
        """Drop the rows after `last_step`: their steps were not saved, and will be taken again."""
        self._file = path.open("a+b")
        end = self._file.seek(0)
        for row in whole_rows(self._file):
            if row["step"] > last_step:
                break
            end = self._file.tell()
        self._file.truncate(end)

    def append(self, row: Mapping[str, Any]) -> None:
        self._file.write(json.dumps(row).encode() + b"\n")
        self._file.flush()

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
