"""One progress display for the long jobs: indexing, checking and packing."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def image_bar(
    title: str, total: int | None = None, done: int = 0, items: Iterable[Any] | None = None
) -> tqdm:
    """A bar on a terminal, and an update every half minute in a log. Short jobs show nothing."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        items,  # type: ignore[arg-type]  # tqdm takes None for "counted by hand"
        desc=title,
        total=total,
        initial=done,
        unit=" images",
        delay=1,
        mininterval=interval,
        maxinterval=max(10, interval),
    )
