"""Running a kernel on torch's own threads.

After each operation they spin for some milliseconds, waiting for the next. Threads of our own, or
Numba's, would compete with them for the cores, and take twice as long.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

Share = TypeVar("Share")

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# What `#pragma omp parallel` compiles to, in whichever OpenMP library torch is linked with.
_on_every_thread = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def for_each(work: Callable[[Share], None], shares: Sequence[Share]) -> None:
    """`work` must release the GIL to gain from this."""
    remaining, errors = iter(shares), list[BaseException]()

    def take_shares(_: object = None) -> None:
        try:
            for share in remaining:
                work(share)
        except BaseException as error:  # C cannot pass it on
            errors.append(error)

    if _on_every_thread and len(shares) > 1:
        _on_every_thread(_Task(take_shares), None, torch.get_num_threads(), 0)
    else:
        take_shares()
    if errors:
        raise errors[0]
