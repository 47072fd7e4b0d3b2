"""One tree: its splits, its leaves, and its prediction and loss."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from dndfnet.forest.by_class import Support, to_device_of
from dndfnet.forest.kernels import BLOCK_ELEMENTS, NEGLIGIBLE, Kernels, plain
from dndfnet.forest.kernels.choice import Walking, warm_up
from dndfnet.forest.leaves import WideBuffers
from dndfnet.forest.log_loss import LogLoss, LossOfLogits, Walk
from dndfnet.forest.modes import is_traced
from dndfnet.forest.products import linear
from dndfnet.forest.replicas import enrol
from dndfnet.forest.splits import Splits

# For more samples, spreading the weights to a dense matrix first is faster.
_MOST_SAMPLES_WITHOUT_A_MATRIX = 8

# Is shown each block's f and μ, to keep statistics without a second pass.
Watcher = Callable[["Tree", Tensor, Tensor], None]


class Tree(WideBuffers):
    leaves: Tensor  # π, class-major: [classes, leaves]
    # Of the present leaves. While it is set, losses go by class and take labels on the host.
    support: Support | None = None

    def __init__(self, splits: Splits, leaves: Tensor, floor: float) -> None:
        super().__init__()
        self.splits = splits
        self.floor = floor
        self._keep(leaves)
        # If set, like `leaves` in shape, every loss adds its samples' ξ to it.
        self.running_counts: Tensor | None = None
        enrol(self)

    def _keep(self, leaves: Tensor) -> None:
        self.register_buffer("leaves", leaves)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        enrol(self)

    @property
    def trained_leaves(self) -> Tensor | None:
        """The logits of π, which only a `GradientTree` has."""
        return None

    @property
    def like_leaves(self) -> Tensor:
        """A tensor of π's width, type and device, which is free even where π must be computed."""
        return self.leaves

    def distributions(self) -> Tensor:
        """π under autograd."""
        return self.leaves

    @property
    def depth(self) -> int:
        return self.splits.depth

    @property
    def kernels(self) -> Kernels:
        return self.splits.kernels_for(self.like_leaves, self._walking())

    def warm_up(self) -> None:
        """Compiles and checks the kernels that it needs under the present autocast."""
        warm_up(self.like_leaves, self.splits.kernel, self._walking())
        if self.splits.mask is not None:
            warm_up(self.splits.weight, self.splits.kernel, self.splits.spreading)

    def _walking(self) -> Walking:
        kind, dtype = self.like_leaves.device.type, self.splits.weight.dtype
        if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
            dtype = torch.get_autocast_dtype(kind)
        return Walking(self.depth, dtype, self._needs_counts, bool(self.splits.spare_rows))

    @property
    def _needs_counts(self) -> bool:
        return self.running_counts is not None or self.trained_leaves is not None

    def logit_blocks(self, features: Tensor) -> Iterator[Tensor]:
        """Yields f for one block of samples after another, outside autograd."""
        splits = self.splits
        are_few = len(features) <= _MOST_SAMPLES_WITHOUT_A_MATRIX
        if are_few and splits.mask is not None and splits.suits_the_cpu_kernels(features):
            from dndfnet.forest.kernels import cpu_sparse

            yield splits.transformed(cpu_sparse.logits(features, *splits.packed))
            return
        matrix = splits.matrix()
        for block in self._blocks(features):
            yield splits.transformed(splits.logits(splits.inputs(block), matrix))

    def _blocks(self, features: Tensor) -> tuple[Tensor, ...]:
        return features.split(max(1, BLOCK_ELEMENTS // self.like_leaves.shape[1]))

    def routing_blocks(self, features: Tensor, watcher: Watcher | None = None) -> Iterator[Tensor]:
        """Yields μ for one block of samples after another, never in less than float32."""
        if self.splits.needs_plain_torch(features):
            at_once = is_traced() or torch.is_grad_enabled()  # a graph gains nothing from blocks
            blocks = (features,) if at_once else self._blocks(features)
            for block in blocks:
                yield plain.route(self.splits(block).to(self.like_leaves.dtype))
            return
        for logits in self.logit_blocks(features):
            mu = self.kernels.route(logits)
            if watcher:
                watcher(self, logits[:, : mu.shape[1] - 1], mu)
            yield mu

    def forward(
        self, features: Tensor, watcher: Watcher | None = None, labels: Tensor | None = None
    ) -> Tensor:
        """P(y | x) = Σ_ℓ μ_ℓ π_ℓy, [samples, classes]; or the loss, so that hooks see that too."""
        if labels is not None:
            return self.loss(features, labels)
        blocks, leaves = [], self.distributions()
        for mu in self.routing_blocks(features, watcher):
            with torch.autocast(mu.device.type, enabled=False):
                blocks.append(linear(mu, leaves))
        return torch.cat(blocks)

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """The mean of −log P(y | x), or of its expectation if `labels` are class probabilities."""
        splits, trained, like = self.splits, self.trained_leaves, self.like_leaves
        if labels.ndim == 2:
            return -(labels * self.forward(features).clamp_min(NEGLIGIBLE).log()).sum(1).mean()
        if like.requires_grad or not splits.admits_kernels(features, labels, like, trained):
            return plain.loss(splits(features), to_device_of(like, labels), self.distributions())
        walk = Walk(self.leaves, self.running_counts, lambda: self.kernels)
        if splits.transform:
            logits = splits(features).to(self._walking().dtype)
            return LossOfLogits.apply(logits, trained, walk, labels, splits.spare_rows)
        support = self.support
        # Elsewhere, looking at the leaves would stall a GPU or be repeated for each micro-batch.
        if not (support or splits.is_held or self._needs_counts) and like.is_cpu:
            support = Support.of(like, labels)
        inputs = splits.inputs(features)
        return LogLoss.apply(
            inputs, splits.weight, splits.bias, trained, splits, walk, labels, support
        )
