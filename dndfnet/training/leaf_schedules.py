"""When the leaves are updated, and from which samples."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from itertools import chain
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from dndfnet.config.run import Config
from dndfnet.data.loading import Batch
from dndfnet.forest.by_class import Support
from dndfnet.forest.fitting import fit_tree, refresh_tree
from dndfnet.forest.sharding import dealer
from dndfnet.forest.tree import Tree
from dndfnet.models.forest_head import ForestHead
from dndfnet.models.network import Network
from dndfnet.runtime.device import autocast, release_freed_memory, send
from dndfnet.runtime.distributed import Ranks
from dndfnet.runtime.stopwatch import Stopwatch
from dndfnet.training.first_pass import FirstPass, first_pass

Pass = AbstractContextManager[Iterable[Batch]]

_LARGE_FIT = 2**27  # samples × leaves, from which a fit is a CPU's peak of memory


class RankSamples(NamedTuple):
    """This rank's samples of a step, in the order of its micro-batches."""

    labels: Tensor
    leading: int  # how many of them, from the first on, come before all others in the whole batch


class LeafSchedule:
    """The moments at which a schedule may act. Without leaves to fit there is nothing to do."""

    def __init__(self, network: Network, config: Config, ranks: Ranks, clock: Stopwatch) -> None:
        self.network = network
        self.config = config
        self.ranks = ranks
        self.clock = clock

    @property
    def forests(self) -> list[ForestHead]:
        return cast(list[ForestHead], self.network.heads)

    def suit_to(self, labels: np.ndarray) -> None:
        """`labels` are those of the whole training set."""

    def before_epoch(self, training_set: Callable[[], Pass]) -> None:
        pass

    def before_step(self, labels: np.ndarray) -> None:
        """`labels` are those of all ranks."""

    def before_gradient(self, first: FirstPass, samples: RankSamples, step: int) -> None:
        pass

    def after_update(self, features: list[Tensor], samples: RankSamples, step: int) -> None:
        pass

    def after_step(self, labels: np.ndarray) -> None:
        pass

    def tensors(self) -> dict[str, Tensor]:
        """What a checkpoint must hold besides the leaves."""
        return {}

    @torch.no_grad()
    def fit(
        self,
        raw: list[Tensor],
        labels: Tensor,
        trees_of_each_head: list[list[Tree]],
        memory: float = 0.0,
        leading: int | None = None,
    ) -> None:
        """Applies eq. 12 to the samples of all ranks. `raw` has each head's features here."""
        settings = self.config.forest
        classes = len(self.network.trees[0].leaves)
        if self.ranks.device.type == "cpu" and len(labels) * 2**settings.depth > _LARGE_FIT:
            release_freed_memory()
        with self.clock("communication"):
            deal = dealer(labels, classes, self.ranks.group, like=raw[0], leading=leading)
        for number, trees in enumerate(trees_of_each_head):
            features = self.network.standardize(number, raw[number])
            with self.clock("communication"):
                shard = deal(features)
            del features  # the shard is a copy
            for tree in trees:
                with self.clock("heads"), autocast(self.ranks.device, self.config.precision):
                    fit_tree(
                        tree,
                        shard,
                        iterations=settings.leaf_iterations,
                        reset=settings.fit_from == "uniform",
                        cache_bytes=int(settings.routing_cache_gib * 2**30),
                        scouts=settings.scouts,
                        memory=memory,
                        rule=self.forests[number].own_leaf_rule,
                    )


class EveryEpoch(LeafSchedule):
    """Algorithm 1: before each epoch, fit every tree to the whole training set."""

    def before_epoch(self, training_set: Callable[[], Pass]) -> None:
        with training_set() as batches:
            first = first_pass(self.network, batches, self.config.precision, self.ranks, self.clock)
        self.fit(first.features, first.labels, [head.trees for head in self.network.heads])


class EveryBatch(LeafSchedule):
    """The paper's ImageNet run: in each step, fit the active trees to that step's batch.

    A batch has only a few samples a leaf. Leaves that were just fitted to it reward any routing
    that tells those samples apart, whatever their classes. Hence `forest.fit_when=after`.

    A fit also forgets the classes that its batch lacks. So where a batch is small, the leaves are
    a running mean of the fits to several.
    """

    _batches_in_the_mean = 1.0

    def suit_to(self, labels: np.ndarray) -> None:
        rarest = np.unique(labels, return_counts=True)[1].min()
        batches_an_epoch = len(labels) / self.config.train.batch_size
        share_of_an_epoch = min(1.0, self.config.forest.fit_per_class / rarest)
        self._batches_in_the_mean = max(1.0, batches_an_epoch * share_of_an_epoch)

    def before_gradient(self, first: FirstPass, samples: RankSamples, step: int) -> None:
        if self.network.passes.fit_when == "before":
            self._fit_active_trees(first.features, samples, step)
        if self.forests[0].can_go_by_class:
            self._find_supports(samples.labels)

    def _find_supports(self, labels: Tensor) -> None:
        """Lets the gradient go by class in each forest whose leaves make that pay."""
        active = [head.active_trees for head in self.forests]
        with self.clock("heads"):
            found = iter(Support.of_each([tree.leaves for tree in chain(*active)], labels))
        for trees in active:
            supports = [next(found) for _ in trees]
            for tree, support in zip(trees, supports, strict=True):
                tree.support = support if all(supports) else None

    def after_update(self, features: list[Tensor], samples: RankSamples, step: int) -> None:
        for tree in self.network.trees:
            tree.support = None
        if self.network.passes.fit_when == "after":
            self._fit_active_trees(features, samples, step)

    def _fit_active_trees(self, features: list[Tensor], samples: RankSamples, step: int) -> None:
        fits_so_far = self.config.forest.steps_a_tree(step) + 1  # the initial leaves count as one
        memory = min(fits_so_far, self._batches_in_the_mean - 1)
        active = [head.active_trees for head in self.network.heads]
        self.fit(features, samples.labels, active, memory, samples.leading)


class Online(LeafSchedule):
    """Each loss adds its ξ to running class counts, from which the leaves are set now and then."""

    def __init__(self, network: Network, config: Config, ranks: Ranks, clock: Stopwatch) -> None:
        super().__init__(network, config, ranks, clock)
        refresh = config.forest.online_refresh
        # Uniform leaves give no gradient, so they are refreshed after their first step.
        head_start = refresh if config.forest.initial_leaves == "uniform" else 0
        self.seen = {tree: torch.tensor(head_start) for tree in network.trees}
        self.counts = {}
        for tree in network.trees:
            # The initial leaves weigh as much as one refresh's samples.
            self.counts[tree] = tree.leaves * (refresh / tree.leaves.shape[1])
            tree.running_counts = self.counts[tree]

    def before_step(self, labels: np.ndarray) -> None:
        # Only the first rank keeps the history in the rows that are about to be summed.
        if not self.ranks.is_first:
            rows = self._rows(labels)
            for tree in self._active_trees():
                self.counts[tree].index_fill_(0, rows, 0)

    def after_step(self, labels: np.ndarray) -> None:
        rows = self._rows(labels)
        for head in self.forests:
            for tree in head.active_trees:
                self._sum_over_ranks(self.counts[tree], rows)
                self.seen[tree] += len(labels)
                if self.seen[tree] >= self.config.forest.online_refresh:
                    self._refresh(tree, head)

    def _sum_over_ranks(self, counts: Tensor, rows: Tensor) -> None:
        """Only the `rows` of the batch's classes have changed, so only those travel."""
        if self.ranks.size > 1:
            with self.clock("communication"):
                touched = counts[rows]
                self.ranks.sum_([touched])
                counts[rows] = touched

    def _refresh(self, tree: Tree, head: ForestHead) -> None:
        decay = self.config.forest.online_decay
        with self.clock("heads"):
            refresh_tree(tree, self.counts[tree], decay, head.own_leaf_rule)
        self.seen[tree].zero_()

    def tensors(self) -> dict[str, Tensor]:
        return {
            f"online/{kind}.{number}": by_tree[tree]
            for number, tree in enumerate(self.network.trees)
            for kind, by_tree in (("counts", self.counts), ("seen", self.seen))
        }

    def _rows(self, labels: np.ndarray) -> Tensor:
        return send(torch.from_numpy(np.unique(labels)), self.ranks.device)

    def _active_trees(self) -> list[Tree]:
        return [tree for head in self.network.heads for tree in head.active_trees]


def leaf_schedule(network: Network, config: Config, ranks: Ranks, clock: Stopwatch) -> LeafSchedule:
    kinds = {"epoch": EveryEpoch, "batch": EveryBatch, "online": Online, "gradient": LeafSchedule}
    kind = kinds[config.forest.leaf_schedule] if network.trees else LeafSchedule
    return kind(network, config, ranks, clock)
