"""metrics.jsonl: one JSON object a step, in order. It is searched, as it can have millions."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from dndfnet import outages
from dndfnet.errors import UserError
from dndfnet.files import read_file

_BYTES_WORTH_A_SEARCH = 1 << 13
_STEPS_WORTH_A_SEARCH = 50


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


def seek_past(file: IO[bytes], step: int) -> int:
    """Go on to the end of the last row up to `step`. Gives that row's step, or 0 if none came."""
    low, high, found = file.tell(), file.seek(0, os.SEEK_END), 0
    while high - low > _BYTES_WORTH_A_SEARCH:
        middle = file.seek((low + high) // 2)
        file.readline()
        if (row := next(whole_rows(file), None)) and row["step"] <= step:
            low, found = file.tell(), row["step"]
        else:
            high = middle
    file.seek(low)
    for row in whole_rows(file):
        if row["step"] > step:
            break
        low, found = file.tell(), row["step"]
    file.seek(low)
    return found


def rows_of(file: IO[bytes], steps: Iterable[int]) -> Iterator[dict[str, Any]]:
    """Those that the log has. `steps` must ascend."""
    row: dict[str, Any] | None = {"step": 0}
    for step in steps:
        if row and step - row["step"] > _STEPS_WORTH_A_SEARCH:
            seek_past(file, step - 1)
        while row and row["step"] < step:
            row = next(whole_rows(file), None)
        if row is None:
            return
        if row["step"] == step:
            yield row


def read_steps(path: Path, steps: Iterable[int]) -> list[dict[str, Any]]:
    wanted = sorted(set(steps))
    try:
        return read_file(path, lambda file: list(rows_of(file, wanted)))
    except FileNotFoundError:
        return []


def last_logged_step(path: Path) -> int:
    try:
        return read_file(path, lambda file: seek_past(file, sys.maxsize))
    except FileNotFoundError:
        return 0


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    if path.exists():
        with path.open("rb") as file:
            yield from whole_rows(file)


class MetricsLog:
    """Rows stay in memory until they are synced, so an outage between two saves costs nothing."""

    def __init__(self, path: Path, last_step: int) -> None:
        """Drop the rows after `last_step`: their steps were not saved, and will be taken again."""
        self._path, self._unsynced = path, bytearray()
        self._error: OSError | None = None
        with path.open("a+b") as file:
            file.seek(0)
            seek_past(file, last_step)
            self._synced = file.truncate()
        self._file = path.open("ab")

    def append(self, row: Mapping[str, Any]) -> None:
        line = json.dumps(row).encode() + b"\n"
        self._unsynced += line
        if not self._error:
            try:
                self._file.write(line)
                self._file.flush()
            except OSError as error:
                self._error = error

    def has_failed(self) -> bool:
        """For good, as on a full disk. `sync` then says why."""
        return bool(self._error and not outages.may_pass(self._error))

    def sync(self) -> None:
        try:
            outages.writing(self._sync, self._path)
        except OSError as error:
            raise UserError(
                f"Cannot write {self._path}: {error.strerror}. The checkpoints are intact. "
                "Put that right, and run the same command again."
            ) from error
        self._synced += len(self._unsynced)
        self._unsynced.clear()

    def close(self) -> None:
        with suppress(OSError):  # what matters has been synced
            self._file.close()

    def _sync(self) -> None:
        try:
            if self._error:
                self.close()
                os.truncate(self._path, self._synced)
                self._file = self._path.open("ab")
                self._file.write(self._unsynced)
                self._file.flush()
            os.fsync(self._file.fileno())
            self._error = None
        except OSError as error:
            self._error = error
            raise
