"""Each step's samples, loaded while the device still works on the step before."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from torch import Tensor

from dndfnet.data.loading import Batch
from dndfnet.data.sampler import Sampler
from dndfnet.errors import LoadingFailed
from dndfnet.runtime.distributed import Ranks
from dndfnet.runtime.stopwatch import Stopwatch

log = logging.getLogger(__name__)


@dataclass
class Loaded:
    """A step's samples on this rank, and how all ranks fared with theirs."""

    batches: list[Batch]
    failure: LoadingFailed | None = None
    any_failed: bool = False
    unreadable: int = 0  # on all ranks


class Feed:
    """A rank loads all of a step's samples before the step begins, so no outage can interrupt one.

    All that the ranks must agree on between two steps travels in one message, along with the last
    step's figures. The host therefore waits for a GPU only once.
    """

    def __init__(
        self, stream: Iterator[Batch], sampler: Sampler, ranks: Ranks, clock: Stopwatch
    ) -> None:
        self.stream = stream
        self.sampler = sampler
        self.ranks = ranks
        self.clock = clock
        self.raised: list[bool] = []  # for each of the last flags, whether any rank raised it
        self._next: Loaded | None = None

    @property
    def has_begun(self) -> bool:
        return self._next is not None

    def load(self, step: int) -> None:
        """Loads this rank's samples. A failure is kept until every rank can know of it."""
        with self.clock("loading"):
            self._next = self._samples(step)

    def agree(self, flags: Sequence[bool], figures: Tensor | None) -> list[float]:
        """All-reduces `flags` and the outcome of `load`. Returns `figures`, read off the device."""
        loaded = self._next
        assert loaded
        unreadable = sum(len(batch.unreadable) for batch in loaded.batches)
        counts = [loaded.failure is not None, unreadable, *flags]
        values, (failures, unreadable, *votes) = self.ranks.read(figures, counts)
        loaded.any_failed = failures > 0
        loaded.unreadable = unreadable
        self.raised = [count > 0 for count in votes]
        return values

    def take(self) -> Loaded:
        """Returns what was loaded. If any rank has failed, all raise its error."""
        loaded = self._next
        assert loaded
        if loaded.any_failed:
            raise next(failure for failure in self.ranks.gather(loaded.failure) if failure)
        for batch in loaded.batches:
            for image in batch.unreadable:
                # At a level that every rank prints, since only this one knows.
                log.error(f"Skipping the unreadable {image.name} ({image.reason}).")
        return loaded

    def _samples(self, step: int) -> Loaded:
        if step >= self.sampler.last_step:
            return Loaded([])
        count = len(self.sampler.micro_batches(self.sampler.batch(step)))
        try:
            return Loaded(list(islice(self.stream, count)))
        except LoadingFailed as error:
            return Loaded([], error)
