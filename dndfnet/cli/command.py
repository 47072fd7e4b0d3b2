"""What every command does around its work: print messages, and errors without a traceback."""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from tqdm import tqdm

from dndfnet import outages
from dndfnet.errors import Outage, SharedError, UserError

STOPPED = 75  # EX_TEMPFAIL: the work stopped before its end, and the same command continues it
# As torch's allocators, the CUDA runtime and cuBLAS or cuDNN put it.
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|_ALLOC_FAILED|ALLOCATION_FAILED")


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
        try:
            tqdm.write(("warning: " if is_warning else "") + record.getMessage(), stream)
            stream.flush()
        except BrokenPipeError:  # a reader such as `head` has left, which must not end a run
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _is_first_rank() -> bool:
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"


@contextmanager
def messages_on_console() -> Iterator[None]:
    log = logging.getLogger("dndfnet")
    level, handlers, propagate = log.level, log.handlers, log.propagate
    log.setLevel(level or (logging.INFO if _is_first_rank() else logging.ERROR))
    log.handlers, log.propagate = [_Console()], False
    try:
        yield
    finally:
        log.setLevel(level)
        log.handlers, log.propagate = handlers, propagate


def tune_torch() -> None:
    """Settings that torch reads from the environment once, so they must come before its import."""
    # Huge pages: a tree's arrays are tens of MB each, and faulting them in 4 KB at a time is slow.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Older releases refuse deterministic products on a GPU without this.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def run_command(work: Callable[[Sequence[str]], int | None], usage: str | None) -> NoReturn:
    """Call `work` with the program's arguments and exit with its status."""
    arguments = sys.argv[1:]
    if {"-h", "--help"} & set(arguments):
        print(usage)
        sys.exit(0)
    tune_torch()
    try:
        outages.begin_command()
        with messages_on_console():
            sys.exit(work(arguments))
    except SharedError as error:
        sys.exit(f"error: {error}" if _is_first_rank() else 1)
    except (UserError, OSError) as error:
        if isinstance(error, Outage) or (isinstance(error, OSError) and outages.may_pass(error)):
            print(
                f"error: {error} Once that is put right, the same command goes on.", file=sys.stderr
            )
            sys.exit(STOPPED)
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        sys.exit(
            f"error: Out of memory. {str(error).partition('. ')[0]}\n"
            "Lower train.micro_batch_size, forest.depth or forest.trees; dndfnet-plan helps choose."
        )
