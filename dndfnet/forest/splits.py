"""The linear functions f_n of one tree's split nodes, each over a random subset of the inputs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dndfnet.forest.kernels import Kernels, plain
from dndfnet.forest.kernels.choice import kernels_for
from dndfnet.forest.products import add_linear_, linear


def draw_mask(nodes: int, in_features: int, split_inputs: int) -> Tensor:
    """Choose `split_inputs` inputs for each node, as one bit an input, lowest bit first."""
    chosen = torch.zeros(nodes, -(-in_features // 8) * 8, dtype=torch.bool)
    if not chosen.is_meta:
        # Floyd's sampling, for all nodes at once. Sorting random keys takes several times longer.
        for last in range(in_features - split_inputs, in_features):
            pick = torch.randint(last + 1, (nodes, 1))
            chosen.scatter_(1, pick.masked_fill(chosen.gather(1, pick), last), True)
    bits = 1 << torch.arange(8, dtype=torch.uint8)
    return (chosen.view(nodes, -1, 8) * bits).sum(2, dtype=torch.uint8)


class Splits(nn.Module):
    """Stores `split_inputs` weights a node, and which inputs they belong to.

    With inputs per tree, `columns` picks them out of the features. With inputs per node, `mask`
    spreads the weights to a dense matrix, because one dense product is faster than a sparse one.
    """

    columns: Tensor | None
    mask: Tensor | None

    def __init__(
        self,
        in_features: int,
        nodes: int,
        split_inputs: int,
        inputs_per: str,
        scale: float,
        kernel: str,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.kernel = kernel
        deviation = scale / split_inputs**0.5
        self.weight = nn.Parameter(torch.empty(nodes, split_inputs).normal_(std=deviation))
        self.bias = nn.Parameter(torch.zeros(nodes))
        columns = mask = None
        if split_inputs < in_features and inputs_per == "tree":
            columns = torch.randperm(in_features)[:split_inputs].sort().values
        elif split_inputs < in_features:
            mask = draw_mask(nodes, in_features, split_inputs)
        self.register_buffer("columns", columns)
        self.register_buffer("mask", mask)
        self._held_matrix: Tensor | None = None
        self._held_gradient: Tensor | None = None

    def kernels_for(self, tensor: Tensor) -> Kernels:
        return kernels_for(tensor, self.kernel, depth=len(self.weight).bit_length())

    def inputs(self, features: Tensor) -> Tensor:
        return features if self.columns is None else features.index_select(1, self.columns)

    def matrix(self, weight: Tensor | None = None) -> Tensor:
        """`weight`, by default the splits' own, as a [nodes, inputs] matrix outside autograd."""
        if self._held_matrix is not None:
            return self._held_matrix
        weight = (self.weight if weight is None else weight).detach()
        if self.mask is None:
            return weight
        return self.kernels_for(weight).expand(weight, self.mask, self.in_features)

    def forward(self, features: Tensor) -> Tensor:
        """f, [samples, nodes], under autograd."""
        weight: Tensor = self.weight
        if self.mask is not None:
            weight = plain.expand(weight, self.mask, self.in_features)
        return nn.functional.linear(self.inputs(features).to(weight.dtype), weight, self.bias)

    def weight_gradient(self, logit_gradient: Tensor, inputs: Tensor) -> Tensor | None:
        """∂L/∂weight, or None inside `held`, which collects it instead."""
        if self._held_matrix is None:
            return self._gather(linear(logit_gradient.T, inputs.T))
        if self._held_gradient is None:
            self._held_gradient = linear(logit_gradient.T, inputs.T).to(self.weight.dtype)
        else:
            add_linear_(self._held_gradient, logit_gradient.T, inputs.T)
        return None

    @contextmanager
    def held(self) -> Iterator[None]:
        """Expand the weights once for many micro-batches, and set their gradient at the end."""
        self._held_matrix = self.matrix()
        try:
            yield
            self._held_matrix = None
            if self._held_gradient is not None:
                self.weight.grad = self._gather(self._held_gradient)
        finally:
            self._held_matrix = self._held_gradient = None

    def _gather(self, dense: Tensor) -> Tensor:
        dense = dense.to(self.weight.dtype)
        if self.mask is None:
            return dense
        return self.kernels_for(dense).gather(dense, self.mask, self.weight.shape[1])
