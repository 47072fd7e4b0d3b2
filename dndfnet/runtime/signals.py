"""Signals that ask a run to stop. They only set a flag, which the loop reads between steps."""

import os
import signal
import threading
from types import FrameType


def listen_for_stop() -> threading.Event:
    requested = threading.Event()

    def note(number: int, _: FrameType | None) -> None:
        requested.set()
        if number == signal.SIGINT:  # a second Ctrl-C does not wait
            signal.signal(signal.SIGINT, signal.default_int_handler)
            os.write(2, b"\nStopping after this step. Ctrl-C again stops without saving.\n")

    for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, note)
    return requested
