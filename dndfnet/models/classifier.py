"""What scoring asks of a network."""

from abc import ABC, abstractmethod
from typing import cast

from torch import Tensor, nn

from dndfnet.forest.tree import Tree
from dndfnet.models.heads import Head


class Classifier(nn.Module, ABC):
    classifiers: nn.ModuleList
    votes: list[float]  # each head's weight in the prediction

    @abstractmethod
    def features(self, images: Tensor) -> list[Tensor]:
        """The input of each head, from images of [n, height, width, 3] grey levels."""

    @property
    def heads(self) -> list[Head]:
        return cast(list[Head], list(self.classifiers))

    @property
    def trees(self) -> list[Tree]:
        return [tree for head in self.heads for tree in head.trees]
