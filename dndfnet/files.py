"""Writing files so that a crash or a full disk never leaves half of one."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from dndfnet import outages

PARTIAL_SUFFIX = ".partial"


@contextmanager
def replacing_path(path: Path) -> Iterator[Path]:
    """A temporary name whose file takes the place of `path` only once it is whole and on disk."""
    outages.make_folder(path.parent)
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    with replacing_path(path) as partial, partial.open("wb") as file:
        yield file


def write_file(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """`write` is called again if an outage cuts it short."""

    def attempt() -> None:
        with replacing(path) as file:
            write(file)

    try:
        outages.writing(attempt, path)
    except OSError as error:
        error.filename = error.filename or str(path)  # a full disk names none
        raise


def write_bytes(path: Path, content: bytes) -> None:
    write_file(path, lambda file: file.write(content))


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")
