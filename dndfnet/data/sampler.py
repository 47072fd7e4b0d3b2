"""Which images each step takes, and on which rank.

It all follows from the seed and the step number, so a run can continue on any number of ranks.
Steps count from 0 here; a log's step n is the state after n of them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from dndfnet.config.training import TrainConfig
from dndfnet.data.loading import Request
from dndfnet.data.randomness import Purpose, generator

LEAST_BATCH = 0.5  # as a share of train.batch_size


@dataclass(frozen=True)
class Sampler:
    images: int
    config: TrainConfig
    seed: int = 0
    rank: int = 0
    ranks: int = 1
    # Of all images, if a step may take its samples class by class, and measure only some of them.
    labels: np.ndarray | None = None

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.images // self.config.batch_size)

    @property
    def total_steps(self) -> int:
        return self.config.epochs * self.steps_per_epoch

    @property
    def last_step(self) -> int:
        return min(self.total_steps, self.config.max_steps or self.total_steps)

    def epoch(self, epoch: int) -> np.ndarray:
        return _shuffled(self.images, self.seed, epoch)

    def batch(self, step: int) -> np.ndarray:
        """The step's images on all ranks.

        An epoch's last batch takes what is left. If that is under half a batch, which is too few
        for leaves, statistics or a full-size step, the last two batches share theirs evenly.
        """
        epoch, position = divmod(step, self.steps_per_epoch)
        size, order = self.config.batch_size, self.epoch(epoch)
        last_but_one = self.steps_per_epoch - 2
        if 0 <= last_but_one <= position and 0 < self.images % size < LEAST_BATCH * size:
            return np.array_split(order[last_but_one * size :], 2)[position - last_but_one]
        return order[position * size : (position + 1) * size]

    def micro_batches(self, indices: np.ndarray) -> list[np.ndarray]:
        """This rank's share of a step's batch. The samples that give the statistics come first."""
        return [part for group in self._groups(indices) for part in self._cut(group)]

    def measured(self, indices: np.ndarray) -> int | None:
        """How many of those micro-batches give the statistics. None if the whole batch does."""
        first, *others = self._groups(indices)
        return len(self._cut(first)) if others else None

    def share(self, indices: np.ndarray) -> list[np.ndarray]:
        """This rank's micro-batches for a pass over any images, in their order."""
        return self._cut(np.array_split(indices, self.ranks)[self.rank])

    def _groups(self, indices: np.ndarray) -> list[np.ndarray]:
        count = self.config.statistics_samples or len(indices)
        if self.labels is None or len(indices) <= count:
            return [np.array_split(indices, self.ranks)[self.rank]]
        # A tree is cheapest on few classes at a time. Within a class the order stays the batch's,
        # on any number of ranks, and so the scouts of a leaf fit are the same.
        by_class = np.argsort(self.labels[indices], kind="stable")
        own = np.array_split(by_class, self.ranks)[self.rank]
        return [indices[own[own < count]], indices[own[own >= count]]]

    def _cut(self, share: np.ndarray) -> list[np.ndarray]:
        """In parts of even size, so that batch norm gets no tiny one."""
        parts = -(-len(share) // self.config.micro_batch_size)
        return np.array_split(share, parts) if parts else []

    def requests(self, first_step: int) -> Iterator[Request]:
        for step in range(first_step, self.last_step):
            for indices in self.micro_batches(self.batch(step)):
                yield Request(step // self.steps_per_epoch, indices)


@lru_cache(maxsize=2)  # the loader runs ahead into the next epoch
def _shuffled(images: int, seed: int, epoch: int) -> np.ndarray:
    return generator(seed, Purpose.ORDER, epoch).permutation(images)
