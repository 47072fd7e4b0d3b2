"""All heads behind one interface, so that the control is matched by construction."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dndfnet.config.model import SoftmaxConfig
from dndfnet.config.registry import HEADS, is_plugin_head, register_head
from dndfnet.config.run import Config
from dndfnet.errors import UserError
from dndfnet.forest.tree import Tree, Watcher
from dndfnet.models.backbone import output_of
from dndfnet.models.googlenet import caffe_xavier


class Cost(NamedTuple):
    weights: int  # with the biases; of a forest, those of its splits
    leaf_entries: int
    multiply_adds: int  # in the matrix products of one prediction


class Head(nn.Module):
    """From features to classes. A subclass needs only a constructor and `forward`."""

    lr_multiplier: float = 1.0
    description: str = ""  # for the log; its registered name, unless it sets one
    sizes: Sequence[int] = ()  # numbers of voters with which the error is also reported

    def forward(self, features: Tensor) -> Tensor:
        """Log-probabilities, or logits: [samples, classes]."""
        raise NotImplementedError

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """The mean training loss of the part that is active."""
        return nn.functional.cross_entropy(self(features).float(), labels)

    def probabilities(self, features: Tensor) -> Tensor:
        return torch.stack(list(self.members(features))).mean(0)

    def members(self, features: Tensor, watcher: Watcher | None = None) -> Iterator[Tensor]:
        """The class probabilities of each voter. The head predicts their mean."""
        yield self(features).float().softmax(1)

    def active_parts(self) -> dict[str, Tensor]:
        """The weights of each voter that trains in this step, by a name for messages."""
        return {self.description: max(self.active_parameters(), key=Tensor.numel)}

    @property
    def trees(self) -> list[Tree]:
        return []

    @property
    def active_trees(self) -> list[Tree]:
        return []

    def activate(self, draw: int) -> None:
        """Choose the part that trains in this step, given a random number."""

    def active_parameters(self) -> list[nn.Parameter]:
        return [each for each in self.parameters() if each.requires_grad]

    def accumulate_within(self, step: ExitStack) -> None:
        """Prepare for a step's micro-batches. The gradients are complete once `step` closes."""

    def precondition(self) -> None:
        """Rescale the summed and clipped gradients, just before the update."""

    def constrain(self) -> None:
        """Bring the weights back within their bounds, just after the update."""

    @property
    def has_a_penalty(self) -> bool:
        return False

    @property
    def has_the_stock_loss(self) -> bool:
        """Whether a plug-in's loss is known to take each sample by itself."""
        return False

    def reach(self, progress: float) -> None:
        """The share of the run that is done once the coming step is."""

    def take_logged(self) -> dict[str, float]:
        """What it has logged since it was last asked."""
        return {}

    def cost(self) -> Cost:
        """A prediction is taken to use each entry of each matrix once."""
        matrices = sum(each.numel() for each in self.parameters() if each.ndim > 1)
        return Cost(sum(each.numel() for each in self.parameters()), 0, matrices)


class VotingHead(Head):
    """It has several voters, of which a step trains all, or one that is drawn."""

    def __init__(self, voters: int, per_step: str) -> None:
        super().__init__()
        self.draws_one, self._voters = per_step == "one", voters
        self.active: Sequence[int] = [0] if self.draws_one else range(voters)

    def activate(self, draw: int) -> None:
        if self.draws_one:
            self.active = [draw % self._voters]


@register_head("softmax")
class SoftmaxHead(Head):
    def __init__(self, width: int, classes: int, config: SoftmaxConfig) -> None:
        super().__init__()
        self.label_smoothing = config.label_smoothing
        self.linear = nn.Linear(width, classes)
        caffe_xavier(self.linear, bias=0.0)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(features)

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        logits = self(features).float()
        return nn.functional.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)


def forest_sizes(trees: int) -> list[int]:
    """At most ten, from one tree to all."""
    sizes = range(1, trees + 1) if trees <= 10 else np.geomspace(1, trees, 10).round()
    return sorted(set(map(int, sizes)))


def build_head(config: Config, width: int, classes: int) -> Head:
    groups = [config.head_settings]
    groups += [config.forest] if config.has_trees and is_plugin_head(config.head) else []
    head = HEADS[config.head](width, classes, *groups)
    if not (isinstance(head, Head) and head.active_parameters()):
        raise UserError(f"The head {config.head} must be a dndfnet.Head, with weights to train.")
    head.lr_multiplier, head.description = groups[-1].lr_multiplier, head.description or config.head
    if not head.trees:
        given = output_of(head, torch.zeros(2, width), f"The head {config.head}")
        shape = list(given.shape) if isinstance(given, Tensor) else f"a {type(given).__name__}"
        if shape != [2, classes]:
            raise UserError(f"The head {config.head} must give [2, {classes}] here, not {shape}.")
    return head
