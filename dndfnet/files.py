"""Reading and writing files. Outages are waited out here.

A crash, a full disk or a second writer never leaves half of a file.
"""

import fcntl
import hashlib
import json
import math
import os
import re
import shutil
import socket
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import TIMEOUT_MAX, Lock
from typing import IO, Any, TypeVar

from dndfnet import outages

T = TypeVar("T")

PARTIAL_SUFFIX = ".partial"
_PARTIAL = re.compile(r"\..+\.\w+\.(?P<process>\d{1,9})(@(?P<host>\w{8}))?\.partial")
_HOST = f"{zlib.crc32(socket.gethostname().encode()):08x}"
_SECONDS_UNTOUCHED = 3600  # after which a writer on another machine counts as dead
_held_here: dict[Path, Lock] = {}


@contextmanager
def locked(path: Path, seconds: float = math.inf) -> Iterator[bool]:
    """Keep other threads, processes and nodes out. Gives False if the file system has no locks.

    It is a POSIX lock, since on GPFS `flock` holds only within a node. It ends with the process,
    and is not inherited. If another still holds it after `seconds`, it raises BlockingIOError.
    """
    deadline, taken = time.monotonic() + seconds, BlockingIOError(f"{path} is locked")
    here = _held_here.setdefault(path.resolve(), Lock())  # POSIX cannot tell threads apart
    if not here.acquire(timeout=min(seconds, TIMEOUT_MAX)):
        raise taken
    try:
        with path.open("ab") as file:
            yield _lock(file, deadline, taken)
    finally:
        here.release()


def _lock(file: IO[bytes], deadline: float, taken: OSError) -> bool:
    while True:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except (BlockingIOError, PermissionError) as error:  # POSIX allows either
            if time.monotonic() >= deadline:
                raise taken from error
        except OSError:
            return False
        time.sleep(0.05)


def _partial_name(path: Path) -> Path:
    """It names its writer, so that the next one in the folder can clear up after a kill."""
    outages.make_folder(path.parent)
    with suppress(OSError):
        for other in path.parent.glob(f".*{PARTIAL_SUFFIX}"):
            with suppress(OSError):  # it may be another user's
                if _is_abandoned(other):
                    (shutil.rmtree if other.is_dir() else os.unlink)(other)
    return path.with_name(f".{path.name}.{os.getpid()}@{_HOST}{PARTIAL_SUFFIX}")


def _is_abandoned(partial: Path) -> bool:
    if not (writer := _PARTIAL.fullmatch(partial.name)):
        return False
    if writer["host"] not in (_HOST, None):
        return time.time() - partial.stat().st_mtime > _SECONDS_UNTOUCHED
    try:
        os.getpgid(int(writer["process"]))
    except ProcessLookupError:
        return True
    return False


@contextmanager
def replacing_with_folder(path: Path) -> Iterator[Path]:
    """As `replacing_path`, for a library that makes files of its own beside the one it is given."""
    folder = _partial_name(path)
    try:
        shutil.rmtree(folder, ignore_errors=True)  # a killed writer may have had this process id
        folder.mkdir()
        yield folder / path.name
        for file in sorted(folder.iterdir(), reverse=True):  # `path` itself is the last
            _put_in_place(file, path.with_name(file.name))
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _put_in_place(partial: Path, path: Path) -> None:
    with partial.open("r+b") as file:
        os.fsync(file.fileno())
    partial.replace(path)


@contextmanager
def replacing_path(path: Path) -> Iterator[Path]:
    """A temporary name whose file takes the place of `path` only once it is whole and on disk."""
    partial = _partial_name(path)
    try:
        yield partial
        _put_in_place(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    with replacing_path(path) as partial, partial.open("wb") as file:
        yield file


def read_bytes(path: Path) -> bytes:
    return outages.reading(path.read_bytes, path)


def read_file(path: Path, read: Callable[[IO[bytes]], T]) -> T:
    """`read` is called again if an outage cuts it short."""

    def attempt() -> T:
        with path.open("rb") as file:
            return read(file)

    return outages.reading(attempt, path)


def checksum(path: Path) -> str:
    return read_file(path, lambda file: hashlib.file_digest(file, "sha256").hexdigest())  # type: ignore[call-overload]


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
    write_bytes(path, encoded(text))


def write_json(path: Path, content: Any) -> None:
    write_text(path, as_json(content))


def encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def as_json(content: Any) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n"
