"""Telling "this file is bad" from "it cannot be reached just now", and waiting out the second.

Every reader and writer goes through here, so that no outage is ever stored as a result.
"""

import errno
import logging
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from threading import Event
from typing import TypeVar

from dndfnet.errors import Outage, UserError

log = logging.getLogger(__name__)

T = TypeVar("T")

# A terminal, a scheduler or a limit on CPU time sends these, often to every process of a job.
STOP_SIGNALS = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXCPU,
)

_SECONDS = "DNDFNET_OUTAGE_SECONDS"
_PASSING = {
    errno.EAGAIN,
    errno.EBUSY,
    errno.ECONNABORTED,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.EIO,
    errno.ENODEV,
    errno.ENOTCONN,
    errno.ESHUTDOWN,  # Lustre, when it has evicted a client
    errno.ESTALE,
    errno.ETIMEDOUT,
    getattr(errno, "EREMOTEIO", errno.EIO),  # Linux, when an NFS server reports a fault of its own
}

_known_folders: set[Path] = set()
_stop = Event()
commands = 0  # begun so far; what an earlier one listed is listed again


def begin_command() -> None:
    global commands
    commands += 1
    patience()
    _known_folders.clear()
    heed(Event())


def heed(stop: Event) -> None:
    """Once it is set, a read no longer waits. A write still does, since a stop must save."""
    global _stop
    _stop = stop


def is_stopping() -> bool:
    return _stop.is_set()


def patience() -> float:
    """For how many seconds a failed read or write is tried again."""
    try:
        if 0 <= (seconds := float(os.environ.get(_SECONDS, 60))) <= 86_400:
            return seconds
    except ValueError:
        pass
    raise UserError(f"{_SECONDS} must be a number of seconds from 0 to 86400.")


def note_progress() -> None:
    """Tell a job script that work is saved, since it gives up on a job that never saves any."""
    if mark := os.environ.get("DNDFNET_PROGRESS_MARK"):
        print(f"{mark}\n", end="", file=sys.stderr, flush=True)  # in one write, as ranks share it


def remember(folder: Path) -> None:
    """From now on its absence is an outage, and it is never made anew."""
    _known_folders.add(folder.absolute())


def make_folder(folder: Path) -> None:
    """Level by level, since `mkdir -p` would replace a folder that is away for a moment."""
    folder = folder.absolute()
    if folder in _known_folders:
        folder.stat()
    elif not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)


def may_pass(error: OSError) -> bool:
    return error.errno in _PASSING


def once(action: Callable[[], T], path: Path | str, *, among_others: bool = False) -> T:
    """Act on `path`. Raises `Outage` if a failure may pass, and otherwise its OSError.

    `among_others` says that its folder had files in it. A file is then gone for good only if it
    fails twice while that folder is plainly there.
    """
    for last in (False, True):
        try:
            return action()
        except OSError as error:
            if may_pass(error) or not _surroundings_are_there(Path(path), among_others):
                raise Outage(f"Cannot reach {path}: {error.strerror or error}.") from error
            if last or error.errno not in (errno.ENOENT, errno.EACCES):
                raise
    raise AssertionError


def patiently(action: Callable[[], T], *, is_saving: bool = False) -> T:
    """Repeat it for as long as it raises `Outage`, and patience lasts."""
    started, pause = None, 0.05
    while True:
        try:
            return action()
        except Outage as outage:
            if started is None:
                started = time.monotonic()
                log.error(f"{outage} Trying again for {patience():g} seconds.")  # on every rank
            if time.monotonic() - started >= patience() or (is_stopping() and not is_saving):
                raise
        time.sleep(pause)
        pause = min(2 * pause, 1.0)


def reading(action: Callable[[], T], path: Path | str, *, among_others: bool = False) -> T:
    return patiently(lambda: once(action, path, among_others=among_others))


def writing(action: Callable[[], T], path: Path) -> T:
    return patiently(lambda: once(action, path), is_saving=True)


def parsing(parse: Callable[[], T], path: Path, wrong: tuple[type[Exception], ...]) -> T:
    """Lets one of the errors `wrong` out only once every byte has been read, and is still wrong.

    Parsers such as zipfile report a failed read as a malformed file.
    """

    def attempt() -> T:
        try:
            return parse()
        except wrong:
            with path.open("rb") as file:
                while file.read(1 << 24):
                    pass
            return parse()

    return reading(attempt, path)


def _surroundings_are_there(path: Path, among_others: bool) -> bool:
    try:
        for folder in _known_folders.intersection(path.absolute().parents):
            folder.stat()
        if among_others:
            # Through links, and not empty, as the place of a file system that is unmounted is.
            with os.scandir(Path(os.path.realpath(path)).parent) as listing:
                return next(listing, None) is not None
    except OSError:
        return False
    return True
