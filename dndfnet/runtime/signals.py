"""Signals that ask a run to stop. They only set a flag, which the loop reads between steps."""

import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from dndfnet import outages
from dndfnet.outages import STOP_SIGNALS


class Stop(threading.Event):
    """It is set once a signal has asked to stop."""

    def __init__(self) -> None:
        super().__init__()
        self.heard: list[int] = []


def listen_for_stop(numbers: Iterable[int] = STOP_SIGNALS) -> Stop:
    requested = Stop()
    outages.heed(requested)

    def note(number: int, _: FrameType | None) -> None:
        requested.heard.append(number)
        requested.set()
        if number == signal.SIGINT:  # a second Ctrl-C does not wait
            signal.signal(signal.SIGINT, signal.default_int_handler)
            with suppress(OSError):  # the same Ctrl-C may have ended the reader, such as `tee`
                os.write(2, b"\nStopping after this step. Ctrl-C again stops without saving.\n")

    for number in numbers:
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(number, note)
    return requested


@contextmanager
def interrupt_as_stop() -> Iterator[threading.Event]:
    """For a call from someone else's program, which keeps the signals that it handles itself.

    A signal that would have ended the program still does, once the run is saved.
    """
    if threading.current_thread() is not threading.main_thread():  # only that one hears signals
        yield threading.Event()
        return
    theirs = {
        number: signal.getsignal(number)
        for number in STOP_SIGNALS
        if number == signal.SIGINT or signal.getsignal(number) == signal.SIG_DFL
    }
    stop = listen_for_stop(theirs)
    try:
        yield stop
    finally:
        for number, handler in theirs.items():
            signal.signal(number, handler)
        for heard in stop.heard:
            if heard != signal.SIGINT:
                signal.raise_signal(heard)
