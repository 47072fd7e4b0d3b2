"""What every command does around its work: print messages, and errors without a traceback."""

import atexit
import gc
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from dndfnet import outages
from dndfnet.config.overrides import without_flags
from dndfnet.errors import Outage, SharedError, UserError
from dndfnet.runtime.console import is_first_rank, messages_on_console, unfailing_console

STOPPED = 75  # EX_TEMPFAIL: the work stopped before its end, and the same command continues it
# As torch's allocators, the CUDA runtime and cuBLAS or cuDNN put it.
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|_ALLOC_FAILED|ALLOCATION_FAILED")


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
    gc.set_threshold(*gc.get_threshold()[:2], 1000)  # full collections slow the imports down
    atexit.register(gc.freeze)  # and the last ones would add a second to the exit
    try:
        outages.begin_command()
        with messages_on_console():
            sys.exit(work(without_flags(arguments)))
    except SharedError as error:
        sys.exit(f"error: {error}" if is_first_rank() else 1)
    except (UserError, OSError) as error:
        if isinstance(error, Outage) or (isinstance(error, OSError) and outages.may_pass(error)):
            advice = "Once that is put right, the same command goes on."
            with unfailing_console():  # the status is what has the job requeued
                print(f"error: {error} {advice}", file=sys.stderr)
            sys.exit(STOPPED)
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except (MemoryError, RuntimeError) as error:
        if str(error) == "Could not determine home directory.":  # pathlib's, for a path with ~
            sys.exit("error: The ~ in a path names no home folder. Set HOME, or give a full path.")
        if isinstance(error, RuntimeError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        sys.exit(
            f"error: Out of memory. {str(error).partition('. ')[0]}\n"
            "Lower train.micro_batch_size, forest.depth or forest.trees; dndfnet-plan helps choose."
        )
