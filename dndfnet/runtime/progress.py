"""A bar with the time left on a terminal; a plain line now and then in a log file."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30


class Progress:
    def __init__(self, unit: str, done: int, total: int, bar: "tqdm | None") -> None:
        self._unit, self._first, self._total, self._bar = unit, done, total, bar
        self._start = self._last_line = time.monotonic()

    def reach(self, done: int, status: str = "") -> None:
        now = time.monotonic()
        if self._bar is not None:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(done - self._bar.n)
        elif now - self._last_line >= _SECONDS_BETWEEN_LINES and done > self._first:
            self._last_line = now
            left = (now - self._start) * (self._total - done) / (done - self._first)
            parts = (
                f"{self._unit} {done}/{self._total}",
                status,
                f"{tqdm.format_interval(left)} left",
            )
            log.info("  ".join(filter(None, parts)))


@contextmanager
def progress(unit: str, done: int, total: int) -> Iterator[Progress]:
    if not (sys.stdout.isatty() and sys.stderr.isatty() and log.isEnabledFor(logging.INFO)):
        yield Progress(unit, done, total, None)
        return
    with tqdm(total=total, initial=done, unit=unit, leave=False, dynamic_ncols=True) as bar:
        yield Progress(unit, done, total, bar)
