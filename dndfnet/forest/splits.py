"""The linear functions f_n of one tree's split nodes, each over a random subset of the inputs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dndfnet.forest.kernels import Kernels, plain
from dndfnet.forest.kernels.choice import Spreading, Variant, kernels_for
from dndfnet.forest.modes import is_followed, is_recorded
from dndfnet.forest.products import add_linear_, linear
from dndfnet.forest.replicas import note_sharding

_TENSOR_CORE_MULTIPLE = 8


def draw_mask(nodes: int, in_features: int, split_inputs: int) -> Tensor:
    """Chooses `split_inputs` inputs for each node, as one bit an input, lowest bit first."""
    chosen = torch.zeros(nodes, -(-in_features // 8) * 8, dtype=torch.bool)
    if not chosen.is_meta:
        # Floyd's sampling, for all nodes at once. Sorting random keys takes several times longer.
        for last in range(in_features - split_inputs, in_features):
            pick = torch.randint(last + 1, (nodes, 1))
            chosen.scatter_(1, pick.masked_fill(chosen.gather(1, pick), last), True)
    return plain.pack(chosen)


def plain_logits(inputs: Tensor, weight: Tensor, bias: Tensor, mask: Tensor | None) -> Tensor:
    """f in plain torch. `inputs` may have spare columns."""
    if mask is not None:
        expand = plain.spread if is_followed(weight) else plain.expand
        weight = expand(weight, mask, inputs.shape[1])
    elif inputs.is_cuda:
        inputs = inputs[:, : weight.shape[1]]
    return nn.functional.linear(inputs.to(weight.dtype), weight, bias)


class Splits(nn.Module):
    """Stores `split_inputs` weights a node, and which inputs they belong to.

    With inputs per tree, `columns` picks them out of the features. With inputs per node, `mask`
    spreads the weights to a dense matrix, because one dense product is faster than a sparse one.

    On a GPU the products' operands get spare rows and columns of zeros, since tensor cores want
    multiples of 8, and 32,767 nodes and 500 inputs are not. The parameters have none.
    """

    columns: Tensor | None
    mask: Tensor | None
    # From the linear functions' values and their nodes to f, if those are not f already.
    transform: Callable[[Tensor, Tensor], Tensor] | None = None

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
        self.is_held = False
        self._held_matrix: Tensor | None = None
        self._held_gradient: Tensor | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "weight" and hasattr(value, "device_mesh"):
            note_sharding(self, value.device_mesh)

    @property
    def depth(self) -> int:
        return len(self.weight).bit_length()

    @property
    def spare_rows(self) -> int:
        is_padded = self.weight.is_cuda and len(self.weight) + 1 >= _TENSOR_CORE_MULTIPLE
        return 1 if is_padded else 0

    @property
    def spreading(self) -> Spreading:
        return Spreading(self.depth, self._width + self._spare_columns, self.weight.shape[1])

    def kernels_for(self, tensor: Tensor, variant: Variant | None = None) -> Kernels:
        return kernels_for(tensor, self.kernel, variant or self.spreading)

    def admits_kernels(self, *tensors: Tensor | None) -> bool:
        """False if a tool follows any of the tensors, or computes the weights, as pruning does."""
        parameters = self._parameters.get("weight"), self._parameters.get("bias")
        if is_followed(*tensors, *parameters):
            return False
        return all(isinstance(parameter, nn.Parameter) for parameter in parameters)

    def needs_plain_torch(self, features: Tensor) -> bool:
        """Whether f and μ must do without their kernels, which have no gradient."""
        return not self.admits_kernels() or is_recorded(features, self.weight, self.bias)

    def suits_the_cpu_kernels(self, features: Tensor) -> bool:
        """Whether `kernels.cpu_sparse` may stand in for the products."""
        usable = self.kernel == "auto" and not self.needs_plain_torch(features)
        return usable and self.weight.is_cpu and self.weight.dtype == torch.float32

    @property
    def packed(self) -> tuple[Tensor, Tensor, Tensor]:
        """The weights, biases and mask, as `kernels.cpu_sparse` takes them."""
        mask = torch.empty(0, 0, dtype=torch.uint8) if self.mask is None else self.mask
        return self.weight, self.bias, mask

    def inputs(self, features: Tensor) -> Tensor:
        """The columns that `matrix` multiplies."""
        return _padded(self._chosen(features), 0, self._spare_columns)

    def matrix(self, weight: Tensor | None = None) -> Tensor:
        """`weight`, by default the splits' own, as a [nodes, inputs] matrix outside autograd."""
        if self._held_matrix is not None:
            return self._held_matrix
        weight = (self.weight if weight is None else weight).detach()
        if self.mask is None:
            return _padded(weight, self.spare_rows, self._spare_columns)
        expand = self.kernels_for(weight).expand
        return expand(weight, self.mask, self.spreading.in_features, self.spare_rows)

    def logits(self, inputs: Tensor, matrix: Tensor) -> Tensor:
        """Computes f from `inputs` and `matrix`, in the precision of autocast if that is on."""
        bias = _padded(self.bias[None], 0, self.spare_rows)[0]
        return linear(inputs.to(matrix.dtype), matrix, bias)

    def forward(self, features: Tensor) -> Tensor:
        """f, [samples, nodes], under autograd."""
        logits = plain_logits(self._chosen(features), self.weight, self.bias, self.mask)
        return self.transformed(logits)

    def transformed(self, logits: Tensor, nodes: Tensor | None = None) -> Tensor:
        """Applies `transform` to the logits of these `nodes`, or of all but a spare column."""
        if self.transform is None:
            return logits
        if nodes is not None:
            return self.transform(logits, nodes).to(logits.dtype)
        count = len(self.weight)
        nodes = torch.arange(count, device=logits.device)
        transformed = self.transform(logits[:, :count], nodes).to(logits.dtype)
        return _padded(transformed, 0, logits.shape[1] - count).contiguous()

    def at(self, features: Tensor, nodes: Tensor) -> Tensor:
        """f of only some nodes for each sample, whose numbers `nodes` holds as [samples, k]."""
        weight = self.weight[nodes]
        if self.mask is not None:
            weight = plain.spread(weight, self.mask[nodes], self.in_features)
        products = (weight * self._chosen(features)[:, None].to(weight.dtype)).sum(2)
        return self.transformed(products + self.bias[nodes], nodes)

    def weight_gradient(self, logit_gradient: Tensor, inputs: Tensor) -> Tensor | None:
        """∂L/∂weight, or None inside `held`, which collects it instead."""
        if not self.is_held:
            return self._gather(linear(logit_gradient.T, inputs.T))
        if self._held_gradient is None:
            self._held_gradient = linear(logit_gradient.T, inputs.T).to(self.weight.dtype)
        else:
            add_linear_(self._held_gradient, logit_gradient.T, inputs.T)
        return None

    def weight_gradient_of_rows(self, parts: Iterable[tuple[Tensor, Tensor]]) -> Tensor | None:
        """Does as `weight_gradient`, from pairs of some nodes and their rows' gradient."""
        dense = self._held_gradient
        if dense is None:
            width = self._width + self._spare_columns
            dense = self.weight.new_zeros(len(self.weight) + self.spare_rows, width)
        for nodes, rows in parts:
            dense.index_add_(0, nodes.flatten(), rows.flatten(0, 1).to(dense.dtype))
        if not self.is_held:
            return self._gather(dense)
        self._held_gradient = dense
        return None

    @contextmanager
    def held(self) -> Iterator[None]:
        """Expands the weights once for many micro-batches, and sets their gradient at the end."""
        # Padded copies for all trees would take gigabytes, and are quick to make again.
        self._held_matrix = None if self.mask is None else self.matrix()
        self.is_held = True
        try:
            yield
            self._held_matrix = None
            if self._held_gradient is not None:
                gradient = self._gather(self._held_gradient)
                if self.weight.grad is not None:
                    gradient.add_(self.weight.grad)
                self.weight.grad = gradient
        finally:
            self.is_held = False
            self._held_matrix = None
            self._held_gradient = None

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Weight averaging writes into a state dict's tensors, and would round these to others.
        if not keep_vars:
            for name, choice in self.named_buffers():
                destination[prefix + name] = choice.clone()

    @property
    def _width(self) -> int:
        return self.in_features if self.columns is None else len(self.columns)

    @property
    def _spare_columns(self) -> int:
        return -self._width % _TENSOR_CORE_MULTIPLE if self.spare_rows else 0

    def _chosen(self, features: Tensor) -> Tensor:
        return features if self.columns is None else features.index_select(1, self.columns)

    def _gather(self, dense: Tensor) -> Tensor:
        dense = dense[: len(self.weight)].to(self.weight.dtype)
        if self.mask is None:
            return dense[:, : self._width].contiguous()
        return self.kernels_for(dense).gather(dense, self.mask, self.weight.shape[1])


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    return nn.functional.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix
