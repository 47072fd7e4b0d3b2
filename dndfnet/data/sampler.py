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
        start, stop = self._even_share(len(indices))
        return self._cut(indices[start:stop])

    @property
    def _measures_a_part(self) -> bool:
        count = self.config.statistics_samples or self.images
        return self.labels is not None and count < min(self.config.batch_size, self.images)

    def _groups(self, indices: np.ndarray) -> list[np.ndarray]:
        """Returns this rank's samples: in one group, or those that are measured and the others.

        Both groups are dealt in order of class, since a tree is cheapest on few classes at a time.
        A rank gets as many of each in every full batch, so its micro-batches keep their sizes.
        """
        start, stop = self._even_share(len(indices))
        count = self.config.statistics_samples or len(indices)
        if self.labels is None or len(indices) <= count:
            return [indices[start:stop]]
        # A stable sort keeps the batch's order within a class, which decides a leaf fit's scouts.
        measured, others = (
            group[np.argsort(self.labels[group], kind="stable")]
            for group in (indices[:count], indices[count:])
        )
        measured_start, measured_stop = self._even_share(count)
        return [
            measured[measured_start:measured_stop],
            others[start - measured_start : stop - measured_stop],
        ]

    def _even_share(self, count: int) -> tuple[int, int]:
        return even_share(count, self.rank, self.ranks)

    def _cut(self, share: np.ndarray) -> list[np.ndarray]:
        """Cuts samples into micro-batches of few sizes, since cuDNN tunes itself anew for each."""
        size = self.config.micro_batch_size
        if self._measures_a_part:  # so there is no batch norm, and a tiny remainder does no harm
            return [share[start : start + size] for start in range(0, len(share), size)]
        parts = -(-len(share) // size)
        return np.array_split(share, parts) if parts else []

    def requests(self, first_step: int) -> Iterator[Request]:
        for step in range(first_step, self.last_step):
            for indices in self.micro_batches(self.batch(step)):
                yield Request(step // self.steps_per_epoch, indices)


def even_share(count: int, rank: int, ranks: int) -> tuple[int, int]:
    """Returns where a rank's share of `count` things starts and stops. The first get any extra."""
    size, extra = divmod(count, ranks)
    return rank * size + min(rank, extra), (rank + 1) * size + min(rank + 1, extra)


@lru_cache(maxsize=2)  # the loader runs ahead into the next epoch
def _shuffled(images: int, seed: int, epoch: int) -> np.ndarray:
    return generator(seed, Purpose.ORDER, epoch).permutation(images)
