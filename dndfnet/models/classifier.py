"""What scoring asks of a network."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from dndfnet.forest.tree import Tree, Watcher
from dndfnet.models.forest_head import ForestHead, RoutedHead
from dndfnet.models.heads import Cost, Head


class Votes(NamedTuple):
    """Class probabilities."""

    heads: Tensor  # [samples, heads, classes]
    by_size: Tensor  # [samples, sizes, classes]: the prediction from each head's first voters


class Classifier(nn.Module, ABC):
    classifiers: nn.ModuleList
    votes: list[float]  # each head's weight in the prediction

    @abstractmethod
    def features(self, images: Tensor) -> list[Tensor]:
        """The input of each head, from images of [n, height, width, 3] grey levels."""

    def forward(self, samples: Tensor) -> Tensor:
        """The prediction, as class probabilities."""
        inputs = zip(self.heads, self.features(samples), strict=True)
        return self._vote([head.probabilities(features) for head, features in inputs])

    def all_votes(
        self, samples: Tensor, watcher: Watcher | None = None, at_a_time: int | None = None
    ) -> Votes:
        """The backbone takes `at_a_time` samples, and the heads take all of them at once."""
        parts = [self.features(part) for part in samples.split(at_a_time or len(samples) or 1)]
        heads, partial = [], []
        for head, of_parts in zip(self.heads, zip(*parts, strict=True), strict=True):
            totals = accumulate(head.members(torch.cat(of_parts), watcher))
            kept = []
            for count, total in enumerate(totals, 1):
                mean = total / count
                if count in head.sizes:
                    kept.append(mean)
            heads.append(mean)
            partial.append(torch.stack(kept, 1) if kept else mean[:, None][:, :0])
        return Votes(torch.stack(heads, 1), self._vote(partial))

    @torch.no_grad()
    def temper(self, temperature: float) -> Self:
        """Make each split σ(f / temperature), in its weights, which every way to predict reads."""
        for tree in self.trees:
            for parameter in tree.splits.parameters():
                parameter.div_(temperature)
        return self

    def follow_only(self, paths: int) -> Self:
        """Make each forest a routed one. Only one at a time is in memory twice."""
        for number in range(len(self.classifiers)):
            head = self.classifiers[number]
            if isinstance(head, ForestHead):
                self.classifiers[number] = RoutedHead(head, paths)
            elif isinstance(head, RoutedHead):
                head.forest.paths = paths
        return self

    def cost_of_heads(self) -> Cost:
        """Of those that have a vote."""
        costs = [head.cost() for head, vote in zip(self.heads, self.votes, strict=True) if vote]
        return Cost(*map(sum, zip(*costs, strict=True)))

    def _vote(self, of_heads: list[Tensor]) -> Tensor:
        weighted = (vote * each for vote, each in zip(self.votes, of_heads, strict=True) if vote)
        return cast(Tensor, sum(weighted))

    @property
    def sizes(self) -> Sequence[int]:
        return self.heads[0].sizes

    @property
    def heads(self) -> list[Head]:
        return cast(list[Head], list(self.classifiers))

    @property
    def trees(self) -> list[Tree]:
        return [tree for head in self.heads for tree in head.trees]
