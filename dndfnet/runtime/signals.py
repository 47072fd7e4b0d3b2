"""Signals that ask a run to stop. They only set a flag, which the loop reads between steps."""

import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

from dndfnet import outages


def listen_for_stop(
    numbers: Iterable[int] = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT),
) -> threading.Event:
    requested = threading.Event()
    outages.heed(requested)

    def note(number: int, _: FrameType | None) -> None:
        requested.set()
        if number == signal.SIGINT:  # a second Ctrl-C does not wait
            signal.signal(signal.SIGINT, signal.default_int_handler)
            os.write(2, b"\nStopping after this step. Ctrl-C again stops without saving.\n")

    for number in numbers:
        signal.signal(number, note)
    return requested


@contextmanager
def interrupt_as_stop() -> Iterator[threading.Event]:
    """For a call from someone else's program, whose other signals are its own."""
    if threading.current_thread() is not threading.main_thread():  # only that one hears signals
        yield threading.Event()
        return
    theirs = signal.getsignal(signal.SIGINT)
    try:
        yield listen_for_stop([signal.SIGINT])
    finally:
        signal.signal(signal.SIGINT, theirs)
