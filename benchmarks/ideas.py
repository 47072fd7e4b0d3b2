"""The three forests of docs/changing.md, in one fair sweep with the stock forest and the softmax.

python -m benchmarks.ideas data.root=TINY_IMAGENET
"""

import sys
from typing import Any

import torch
from torch import Tensor

import dndfnet


@dndfnet.register_head("balanced")
class Balanced(dndfnet.ForestHead):
    def __init__(self, width: int, classes: int, forest: Any, strength: float = 0.1) -> None:
        super().__init__(width, classes, forest)
        self.strength = strength

    def penalty(self, tree: Any, routing: Tensor) -> Tensor:
        """How far the leaves' shares of the batch are from even, as a KL divergence."""
        divergence = (routing * (routing * len(routing)).clamp_min(1e-12).log()).sum()
        self.log("divergence", divergence)
        return self.strength * divergence


@dndfnet.register_head("annealed")
class Annealed(dndfnet.ForestHead):
    def __init__(self, width: int, classes: int, forest: Any, start: float = 3.0) -> None:
        super().__init__(width, classes, forest)
        self.start = start

    def split_logits(self, logits: Tensor, nodes: Tensor) -> Tensor:
        """The temperature falls from `start` to 1 over the run."""
        return logits / torch.pow(self.start, 1 - self.progress)


@dndfnet.register_head("smoothed")
class Smoothed(dndfnet.ForestHead):
    def __init__(self, width: int, classes: int, forest: Any, prior: float = 1.0) -> None:
        super().__init__(width, classes, forest)
        self.prior = prior

    def leaf_rule(self, counts: Tensor) -> Tensor:
        """Each leaf begins with `prior` samples, spread evenly over the classes."""
        return counts + self.prior / counts.shape[1]


if __name__ == "__main__":
    sweep = "sweep=fair", "head=forest,balanced,annealed,smoothed,softmax", "sweep.rates=3"
    data = "data.first_classes=25", "data.train_per_class=100", "data.holdout_per_class=50"
    dndfnet.train(
        *sweep, "experiment=probe", *data, "data.image_size=64", "evaluate=true", *sys.argv[1:]
    )
