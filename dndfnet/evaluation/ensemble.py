"""The mean probabilities of several networks, of which only one is in memory at a time."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dndfnet.evaluation.predictions import Block


class Ensemble:
    """Sums the members' blocks in a temporary file. All must come with the same bounds."""

    def __init__(self) -> None:
        self._sums = tempfile.TemporaryFile()  # noqa: SIM115  # closed by `mean_blocks`
        self._blocks: list[Block] = []
        self._members = 0

    def add(self, blocks: Iterator[Block]) -> Iterator[Block]:
        """Pass one member's blocks on, adding each to the sums."""
        self._sums.seek(0)
        for block in blocks:
            total, start = block.heads, self._sums.tell()
            if self._members:
                total = total + np.load(self._sums)
                self._sums.seek(start)
            else:
                nothing = np.empty((len(total), 0, total.shape[2]), total.dtype)
                self._blocks.append(replace(block, heads=nothing, by_forest_size=nothing))
            np.save(self._sums, total)
            yield block
        self._members += 1

    def mean_blocks(self) -> Iterator[Block]:
        with self._sums:
            self._sums.seek(0)
            for block in self._blocks:
                yield replace(block, heads=np.load(self._sums) / self._members)
