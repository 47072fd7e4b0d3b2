"""Printing the package's messages, above any progress bar, on a console that may be lost."""

import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from threading import RLock
from typing import Any, TextIO

import psutil
from tqdm import tqdm

from dndfnet.errors import UserError


class _Forgiving:
    """A stream that drops what it cannot write, and tries again with the next text."""

    _discarding = RLock()

    def __init__(self, stream: TextIO, forgiven: type[OSError]) -> None:
        self._stream, self._forgiven = stream, forgiven

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except self._forgiven:
            self._discard_unwritten()
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except self._forgiven:
            self._discard_unwritten()

    def _discard_unwritten(self) -> None:
        """Python would keep it, fail to write it at the exit, and change the exit status."""
        with self._discarding, suppress(OSError), Path(os.devnull).open("wb") as nowhere:
            descriptor = self._stream.fileno()
            original = os.dup(descriptor)
            try:
                os.dup2(nowhere.fileno(), descriptor)
                self._stream.flush()
            finally:
                os.dup2(original, descriptor)
                os.close(original)


@contextmanager
def unfailing_console(of_stdout: type[OSError] = OSError) -> Iterator[None]:
    """Within it, no print fails because a reader has left, a terminal is closed or a disk is full.

    That includes progress bars and a plug-in's own prints. Standard output forgives `of_stdout`.
    """
    with Path(os.devnull).open("w") as nowhere:  # for a stream that was closed from the start
        stdout: Any = _Forgiving(sys.stdout or nowhere, of_stdout)
        stderr: Any = _Forgiving(sys.stderr or nowhere, OSError)
        try:
            with redirect_stdout(stdout), redirect_stderr(stderr):
                yield
        finally:
            stdout.flush()
            stderr.flush()


class _Console(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        if record.name.startswith("dndfnet.data") and is_warning:  # a command opens its data often
            if record.getMessage() in self._said:
                return
            self._said.add(record.getMessage())
        stream = sys.stderr if is_warning else sys.stdout
        text = ("warning: " if is_warning else "") + record.getMessage()
        encoding = getattr(stream, "encoding", None) or "utf-8"  # Latin-1 has no ★
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), stream)
        stream.flush()


def is_one_of_several(environment: Mapping[str, str] = os.environ) -> bool:
    """Whether a launcher started this process as one of several ranks."""
    if "WORLD_SIZE" in environment and "RANK" in environment:
        rank, size = environment["RANK"], environment["WORLD_SIZE"]
        if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
            raise UserError(f"RANK={rank} and WORLD_SIZE={size} name no rank. Unset them.")
        return int(size) > 1
    # Not SLURM_NTASKS, which a lone process inside an allocation sees too.
    has_several = environment.get("SLURM_STEP_NUM_TASKS", "1") != "1"
    return has_several and not _is_a_bare_shell(environment.get("SLURM_TASK_PID", ""))


def _is_a_bare_shell(process: str) -> bool:
    """As under `srun -n4 --pty bash`, whose other tasks never see what is typed into the first."""
    try:
        program, *arguments = psutil.Process(int(process)).cmdline()
    except (psutil.Error, ValueError):
        return False
    is_a_shell = re.fullmatch(r"(ba|z|t?c|k|da|fi)?sh", Path(program).name.lstrip("-"))
    return bool(is_a_shell) and all(each.startswith("-") for each in arguments)


def is_first_rank() -> bool:
    variable = "RANK" if "WORLD_SIZE" in os.environ and "RANK" in os.environ else "SLURM_PROCID"
    return not is_one_of_several() or os.environ.get(variable, "0") == "0"


@contextmanager
def messages_on_console() -> Iterator[None]:
    log = logging.getLogger("dndfnet")
    level, handlers, propagate = log.level, log.handlers, log.propagate
    log.setLevel(level or (logging.INFO if is_first_rank() else logging.ERROR))
    log.handlers, log.propagate = [_Console()], False
    try:
        # A reader such as `head` may leave. But predictions that a full disk cuts short are lost.
        with unfailing_console(of_stdout=BrokenPipeError):
            yield
    finally:
        log.setLevel(level)
        log.handlers, log.propagate = handlers, propagate
