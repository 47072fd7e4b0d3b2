"""A tree's log-loss, with the gradient written by hand."""

from collections.abc import Callable
from itertools import chain, compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from dndfnet.forest import by_class
from dndfnet.forest.by_class import Support, rows_of, to_device_of
from dndfnet.forest.kernels import Kernels, plain
from dndfnet.forest.leaves import softmax_leaves
from dndfnet.forest.modes import is_followed
from dndfnet.forest.products import linear
from dndfnet.forest.splits import Splits, plain_logits

Gradients = tuple[Tensor | None, ...]
_NO_GRADIENTS = (None,) * 4  # for the last four arguments of `LogLoss`


class Walk(NamedTuple):
    """What a loss needs of its tree besides the splits, none of which autograd follows."""

    leaves: Tensor  # π
    running_counts: Tensor | None  # if given, the samples' ξ is added to it
    kernels: Callable[[], Kernels]  # asked only for a dense walk, as a GPU first checks them


class LogLoss(torch.autograd.Function):
    """The splits' linear layer and the walk as one operation: over a `support`, or over all nodes.

    The walk yields ∂L/∂f along with the loss. Owning the linear layer too lets backward scale the
    small matrices rather than that large one. A backward pass that is itself recorded or followed
    starts again in plain torch.
    """

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor,
        leaf_logits: Tensor | None,
        splits: Splits,
        walk: Walk,
        labels: Tensor,
        support: Support | None,
    ) -> Tensor:
        matrix = splits.matrix()
        of_leaves = None
        if support:
            dtype = torch.promote_types(weight.dtype, torch.float32)
            for_inputs = torch.zeros_like(inputs, dtype=dtype) if ctx.needs_input_grad[0] else None
            losses, blocks = by_class.walk(
                support, inputs.to(matrix.dtype), labels, matrix, bias, for_inputs
            )
            of_logits = [for_inputs, *chain(*blocks)]
        else:
            logits = splits.logits(inputs, matrix)
            losses, of_f, of_leaves = _dense_walk(walk, logits, labels, leaf_logits is not None)
            of_logits = [of_f]
        # Not the dense matrix: 30 of those would take gigabytes, and it is quick to make again.
        ctx.save_for_backward(inputs, weight, bias, leaf_logits, of_leaves, *of_logits)
        # Saving the leaves would forbid a fit before backward, which usually does not need them.
        ctx.leaves = walk.leaves
        ctx.labels = labels
        ctx.versions = _versions(labels, walk.leaves)
        ctx.splits = splits
        ctx.weight = weight
        ctx.mask = splits.mask
        ctx.through_the_splits = _by_class if support else _dense
        return losses.mean()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        inputs, weight, bias, leaf_logits, of_leaves, *of_logits = ctx.saved_tensors
        needs = ctx.needs_input_grad
        # `functional_call` has put the module's own tensors back by now.
        is_swapped = ctx.splits.weight is not ctx.weight or ctx.splits.mask is not ctx.mask
        if torch.is_grad_enabled() or is_followed(upstream) or is_swapped:
            return *_plain(ctx, upstream, inputs, weight, bias, leaf_logits), *_NO_GRADIENTS
        scale = upstream / max(len(inputs), 1)
        of_splits = ctx.through_the_splits(ctx.splits, needs, scale, inputs, weight, *of_logits)
        of_leaf_logits = of_leaves * scale if needs[3] else None
        return *of_splits, of_leaf_logits, *_NO_GRADIENTS


class LossOfLogits(torch.autograd.Function):
    """The walk alone, for logits that come from autograd."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        leaf_logits: Tensor | None,
        walk: Walk,
        labels: Tensor,
        spare_columns: int,
    ) -> Tensor:
        padded = pad(logits, (0, spare_columns))  # a copy, which the walk overwrites
        losses, of_f, of_leaves = _dense_walk(walk, padded, labels, leaf_logits is not None)
        ctx.save_for_backward(of_f[:, : logits.shape[1]], of_leaves)
        return losses.mean()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        of_f, of_leaves = ctx.saved_tensors
        scale = upstream / max(len(of_f), 1)
        of_leaf_logits = None if of_leaves is None else of_leaves * scale
        return of_f * scale, of_leaf_logits, None, None, None


def _dense_walk(
    walk: Walk, logits: Tensor, labels: Tensor, leaves_are_trained: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns each sample's loss, and their sum's gradient for f and for any trained leaves."""
    leaves, kernels = walk.leaves, walk.kernels()
    if not leaves_are_trained:
        losses, of_f = kernels.walk(logits, labels, leaves, walk.running_counts)
        return losses, of_f, None
    counts = torch.zeros_like(leaves)
    losses, of_f = kernels.walk(logits, labels, leaves, counts)
    # ∂L/∂log π_ℓy = −ξ_ℓ, so through the softmax ∂L/∂θ_ℓc = ξ_ℓ (π_ℓc − [c = y]).
    return losses, of_f, leaves.mul_(counts.sum(0)).sub_(counts)


def _dense(
    splits: Splits, needs: list[bool], scale: Tensor, inputs: Tensor, weight: Tensor, of_f: Tensor
) -> Gradients:
    for_inputs = for_weight = for_bias = None
    if needs[0]:
        for_inputs = linear(of_f, splits.matrix(weight).to(of_f.dtype).T) * scale
    if needs[1]:
        for_weight = splits.weight_gradient(of_f, (inputs * scale).to(of_f.dtype))
    if needs[2]:
        for_bias = of_f.sum(0)[: len(weight)] * scale
    return for_inputs, for_weight, for_bias


def _by_class(
    splits: Splits,
    needs: list[bool],
    scale: Tensor,
    inputs: Tensor,
    weight: Tensor,
    of_inputs: Tensor,
    *saved: Tensor,
) -> Gradients:
    """`saved` has each block's samples, nodes and ∂L/∂f, one after another."""
    blocks = list(zip(saved[::3], saved[1::3], saved[2::3], strict=True))
    dtype = torch.promote_types(weight.dtype, torch.float32)
    for_inputs = for_weight = for_bias = None
    if needs[0]:
        for_inputs = of_inputs * scale
    if needs[1]:
        scaled = inputs.to(dtype) * scale
        for_weight = splits.weight_gradient_of_rows(
            (nodes, torch.bmm(of_f, rows_of(scaled, samples))) for samples, nodes, of_f in blocks
        )
    if needs[2]:
        for_bias = weight.new_zeros(len(weight), dtype=dtype)
        for _, nodes, of_f in blocks:
            for_bias.index_add_(0, nodes.flatten(), of_f.sum(2).flatten())
        for_bias *= scale
    return for_inputs, for_weight, for_bias


def _plain(ctx: Any, upstream: Tensor, *operands: Any) -> list[Tensor | None]:
    """Computes the loss again in plain torch, and lets autograd differentiate that."""
    if ctx.versions != _versions(ctx.labels, ctx.leaves):
        raise RuntimeError(
            "the leaves or labels have changed since this loss was computed, and this kind of "
            "backward pass needs them: call fit_leaves after it"
        )
    is_recorded, needs = torch.is_grad_enabled(), ctx.needs_input_grad[:4]
    with torch.enable_grad():
        # Views, or a gradient would also run through inputs that depend on these weights.
        views: list[Any] = [None if x is None else x.view_as(x) for x in operands]
        inputs, weight, bias, leaf_logits = views
        leaves = ctx.leaves if leaf_logits is None else softmax_leaves(leaf_logits)
        logits = plain_logits(inputs, weight, bias, ctx.mask)
        loss = plain.loss(logits, to_device_of(inputs, ctx.labels), leaves)
    wanted = list(compress(views, needs))
    gradients = iter(torch.autograd.grad(loss, wanted, create_graph=is_recorded))
    return [next(gradients) * upstream if need else None for need in needs]


def _versions(*tensors: Tensor) -> list[int]:
    return [tensor._version for tensor in tensors if not tensor.is_inference()]
