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
        """This rank's share, in parts of even size so that batch norm gets no tiny one."""
        share = np.array_split(indices, self.ranks)[self.rank]
        parts = -(-len(share) // self.config.micro_batch_size)
        return np.array_split(share, parts) if parts else []

    def requests(self, first_step: int) -> Iterator[Request]:
        for step in range(first_step, self.last_step):
            for indices in self.micro_batches(self.batch(step)):
                yield Request(step // self.steps_per_epoch, indices)


@lru_cache(maxsize=2)  # the loader runs ahead into the next epoch
def _shuffled(images: int, seed: int, epoch: int) -> np.ndarray:
    return generator(seed, Purpose.ORDER, epoch).permutation(images)
