"""The paper's forest as a head, and the methods by which a subclass changes it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import cast

import torch
from torch import Tensor, nn

from dndfnet.config.model import ForestConfig
from dndfnet.config.registry import register_head
from dndfnet.errors import counted
from dndfnet.forest.forest import Forest
from dndfnet.forest.routed import RoutedTree
from dndfnet.forest.tree import Tree, Watcher
from dndfnet.models.heads import Cost, Head, VotingHead, forest_sizes

# Not the root, so that an lr_multiplier that suits a shallow tree means about the same at any gain.
_LEVEL_AT_THE_PLAIN_RATE = 3


def _levels(depth: int) -> Tensor:
    """The level of each split. The root's is 0."""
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
    """A subclass may override `split_logits`, `penalty` and `leaf_rule`, as in docs/changing.md.

    Those that it leaves alone are never called, so they cost nothing and change no bit.
    """

    takes_forest_settings = True
    progress: Tensor  # the share of the run that is done once the present step is
    split_rates: Tensor | None  # of each node, relative to the forest's
    split_bounds: Tensor | None

    def __init__(self, width: int, classes: int, config: ForestConfig) -> None:
        super().__init__(config.trees, config.trees_per_step)
        self.depth = config.depth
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
        # The loss is the trees' mean, which is right for the features and would slow each tree.
        for_size = 1.0
        if config.reference_trees and not self.draws_one:
            for_size = config.trees / config.reference_trees
        rates = level_rates(config.depth, config.level_gain) * for_size
        # Leaves that the optimiser trains are the level below the last.
        self.leaf_rate = for_size * config.level_gain ** (config.depth - _LEVEL_AT_THE_PLAIN_RATE)
        is_plain = config.level_gain == 1 and for_size == 1
        self.register_buffer("split_rates", None if is_plain else rates, persistent=False)
        bounds = level_bounds(config.depth, config.max_norm) if config.max_norm else None
        self.register_buffer("split_bounds", bounds, persistent=False)
        # Only the logits can make a prediction depend on it.
        self.register_buffer("progress", torch.zeros(()), persistent=self.changes("split_logits"))
        self._logged: dict[str, list[Tensor]] = defaultdict(list)
        if self.changes("split_logits"):
            for tree in self.trees:
                tree.splits.transform = self.split_logits

    def split_logits(self, logits: Tensor, nodes: Tensor) -> Tensor:
        """f_n, from the linear functions' values, in training and in prediction alike.

        `nodes` has each one's node, in a shape that broadcasts. Level k begins at node 2^k − 1.
        """
        return logits

    def penalty(self, tree: Tree, routing: Tensor) -> Tensor:
        """What is added to a tree's loss. `routing` is the mean of μ over the whole batch."""
        return routing.new_zeros(())

    def leaf_rule(self, counts: Tensor) -> Tensor:
        """What each leaf's distribution is proportional to, from eq. 12's sums of ξ.

        Both are [leaves, classes].
        """
        return counts

    def log(self, name: str, value: float | Tensor) -> None:
        """Put a number in the step's row of metrics.jsonl. Several calls give their mean."""
        if self.training:
            self._logged[name].append(torch.as_tensor(value).detach().float().mean())

    def changes(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(ForestHead, method)

    @property
    def has_a_penalty(self) -> bool:
        return self.changes("penalty")

    @property
    def has_the_stock_loss(self) -> bool:
        return not self.changes("loss")

    @property
    def own_leaf_rule(self) -> Callable[[Tensor], Tensor] | None:
        """A subclass's `leaf_rule`, for class-major counts, as the trees keep them."""
        if not self.changes("leaf_rule"):
            return None
        return lambda counts: self.leaf_rule(counts.T).T

    @property
    def can_go_by_class(self) -> bool:
        return self.has_the_stock_loss and not self.changes("split_logits")

    def reach(self, progress: float) -> None:
        self.progress.fill_(progress)

    def take_logged(self) -> dict[str, float]:
        logged, self._logged = self._logged, defaultdict(list)
        return {name: sum(map(float, values)) / len(values) for name, values in logged.items()}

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
        of_trees = [parameter for tree in self.active_trees for parameter in tree.parameters()]
        return of_trees + [added for added in self._added_parameters() if added.requires_grad]

    def _added_parameters(self) -> list[nn.Parameter]:
        """Lists those that a subclass has beside the forest."""
        return [p for name, p in self.named_parameters() if not name.startswith("forest.")]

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
            for tree in self.active_trees:
                weight = tree.splits.weight
                shrinking = (self.split_bounds / weight.norm(dim=1)).clamp_max_(1)
                weight.mul_(shrinking[:, None])

    def cost(self) -> Cost:
        splits = self.trees[0].splits
        trees = len(self.trees)
        weights = splits.weight.numel()
        entries = self.forest.classes * 2**self.forest.depth
        added = sum(parameter.numel() for parameter in self._added_parameters())
        return Cost(
            weights=trees * (weights + len(splits.bias)) + added,
            leaf_entries=trees * entries,
            multiply_adds=trees * (weights + entries),
        )


class RoutedHead(Head):
    """A trained forest that follows only its likeliest paths."""

    def __init__(self, head: ForestHead, paths: int) -> None:
        super().__init__()
        self.sizes = head.sizes
        self.forest = head.forest.routed(paths)
        self._exact = head.cost()
        self._depth = head.forest.depth
        self._classes = head.forest.classes
        if head.changes("split_logits"):  # which may have weights of its own
            del head.forest
            self.rules = head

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
