"""All heads behind one interface, so that the control is matched by construction."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from dndfnet.config.model import ForestConfig, SoftmaxConfig
from dndfnet.config.registry import HEADS, register_head
from dndfnet.config.run import Config
from dndfnet.errors import UserError, counted
from dndfnet.forest.forest import Forest
from dndfnet.forest.routed import RoutedTree
from dndfnet.forest.tree import Tree, Watcher
from dndfnet.models.backbone import output_of
from dndfnet.models.googlenet import caffe_xavier

# Not the root, so that an lr_multiplier that suits a shallow tree means about the same at any gain.
_LEVEL_AT_THE_PLAIN_RATE = 3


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


def _levels(depth: int) -> Tensor:
    """Of each split. The root's is 0."""
    return torch.cat([torch.full((2**level,), float(level)) for level in range(depth)])


def level_rates(depth: int, gain: float) -> Tensor:
    """Each split's rate, relative to the forest's.

    A node's gradient is a sum over the samples that reach it, so it halves with each level. A
    gain of 2 makes up for that, and one setting then suits every depth.
    """
    return gain ** (_levels(depth) - _LEVEL_AT_THE_PLAIN_RATE)


def level_bounds(depth: int, max_norm: float) -> Tensor:
    """The largest norm of each split's weights, which rises evenly from the root to the last level.

    Unbounded splits harden until a sample reaches one leaf, and the last ones then memorise their
    few samples. Soft splits near the root let many subtrees vote instead.
    """
    return max_norm * (_levels(depth) + 1) / depth


@register_head("forest")
class ForestHead(VotingHead):
    split_rates: Tensor | None  # of each node, relative to the forest's
    split_bounds: Tensor | None

    def __init__(self, width: int, classes: int, config: ForestConfig) -> None:
        super().__init__(config.trees, config.trees_per_step)
        self.description = f"{counted(config.trees, 'tree')} of depth {config.depth}"
        self.sizes = forest_sizes(config.trees)
        self.forest = Forest(
            width,
            classes,
            config.trees,
            config.depth,
            min(config.split_inputs, width),
            inputs_per=config.inputs_per,
            initial_leaves=config.initial_leaves,
            init_scale=config.init_scale,
            floor=config.floor,
            kernel=config.kernel,
            leaf_schedule="gradient" if config.leaf_schedule == "gradient" else "fitted",
        )
        rates = level_rates(config.depth, config.level_gain)
        # The loss is the trees' mean, which is right for the features and would slow each tree.
        reference = None if self.draws_one else config.reference_trees
        rates *= (size := config.trees / (reference or config.trees))
        # Leaves that the optimiser trains are the level below the last.
        self.leaf_rate = size * config.level_gain ** (config.depth - _LEVEL_AT_THE_PLAIN_RATE)
        is_plain = config.level_gain == size == 1
        self.register_buffer("split_rates", None if is_plain else rates, persistent=False)
        bounds = level_bounds(config.depth, config.max_norm) if config.max_norm else None
        self.register_buffer("split_bounds", bounds, persistent=False)

    @property
    def trees(self) -> list[Tree]:
        return cast(list[Tree], list(self.forest.trees))

    @property
    def active_trees(self) -> list[Tree]:
        return [cast(Tree, self.forest.trees[number]) for number in self.active]

    def forward(self, features: Tensor) -> Tensor:
        return self.forest(features)

    def probabilities(self, features: Tensor) -> Tensor:
        return self(features).exp()

    def members(self, features: Tensor, watcher: Watcher | None = None) -> Iterator[Tensor]:
        return (tree(features, watcher) for tree in self.trees)

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        return torch.stack([tree.loss(features, labels) for tree in self.active_trees]).mean()

    def active_parts(self) -> dict[str, Tensor]:
        trees = zip(self.active, self.active_trees, strict=True)
        return {f"tree {number}": tree.splits.weight for number, tree in trees}

    def active_parameters(self) -> list[nn.Parameter]:
        return [parameter for tree in self.active_trees for parameter in tree.parameters()]

    def accumulate_within(self, step: ExitStack) -> None:
        for tree in self.active_trees:
            # Dense matrices for all trees at once would not fit, so those are made when needed.
            if self.draws_one or tree.splits.mask is None:
                step.enter_context(tree.splits.held())

    def precondition(self) -> None:
        if self.split_rates is not None:
            for tree in self.active_trees:
                cast(Tensor, tree.splits.weight.grad).mul_(self.split_rates[:, None])
                cast(Tensor, tree.splits.bias.grad).mul_(self.split_rates)
                if tree.trained_leaves is not None:
                    cast(Tensor, tree.trained_leaves.grad).mul_(self.leaf_rate)

    @torch.no_grad()
    def constrain(self) -> None:
        if self.split_bounds is not None:
            for weight in (tree.splits.weight for tree in self.active_trees):
                weight.mul_((self.split_bounds / weight.norm(dim=1)).clamp_max_(1)[:, None])

    def cost(self) -> Cost:
        splits = self.trees[0].splits
        trees, entries = len(self.trees), self.forest.classes * 2**self.forest.depth
        weights = splits.weight.numel()
        return Cost(
            trees * (weights + len(splits.bias)), trees * entries, trees * (weights + entries)
        )


class RoutedHead(Head):
    """A trained forest that follows only its likeliest paths."""

    def __init__(self, head: ForestHead, paths: int) -> None:
        super().__init__()
        self.sizes = head.sizes
        self.forest = head.forest.routed(paths)
        self._exact, self._depth, self._classes = (
            head.cost(),
            head.forest.depth,
            head.forest.classes,
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.forest(features)

    def probabilities(self, features: Tensor) -> Tensor:
        return self(features).exp()

    def members(self, features: Tensor, watcher: Watcher | None = None) -> Iterator[Tensor]:
        return (tree(features, self.forest.paths)[0] for tree in self.forest.trees)

    def cost(self) -> Cost:
        """At most, with a vote for every class from each dropped node and each reached leaf."""
        inputs = cast(RoutedTree, self.forest.trees[0]).splits.weight.shape[1]
        nodes = sum(min(2**level, self.forest.paths) for level in range(self._depth))
        of_one = nodes * inputs + (nodes + 1) * self._classes
        return self._exact._replace(multiply_adds=len(self.forest.trees) * of_one)


def build_head(config: Config, width: int, classes: int) -> Head:
    settings = config.head_settings
    head = HEADS[config.head](width, classes, settings)
    if not (isinstance(head, Head) and head.active_parameters()):
        raise UserError(f"The head {config.head} must be a dndfnet.Head, with weights to train.")
    head.lr_multiplier, head.description = settings.lr_multiplier, head.description or config.head
    if not head.trees:
        given = output_of(head, torch.zeros(2, width), f"The head {config.head}")
        shape = list(given.shape) if isinstance(given, Tensor) else f"a {type(given).__name__}"
        if shape != [2, classes]:
            raise UserError(f"The head {config.head} must give [2, {classes}] here, not {shape}.")
    return head
