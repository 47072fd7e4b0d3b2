"""The kernels fused with Triton, for a GPU. None of them makes the host wait.

One program takes one sample. Its lanes are the slots of the level that ends the tree's *crown*,
and each lane goes depth-first through its own subtree below that. Since the children of slot j are
j and j + width, neighbouring lanes always touch neighbouring addresses.

`Kernels` documents the functions at the end. The Triton ones share these arguments:
    logits, gradient: Pointers to f and ∂L/∂f, of all samples in a kernel and of one in a helper.
    leaves, counts: Pointers to π and the sums of ξ. `pi` points to one class's row.
    slot, mu: Each lane's place in its level, and the μ that has reached it. In a kernel, `mu`
        points to [samples, leaves].
    CROWN: How many levels the crown has.
    WIDTH, LEAVES: How many nodes the present level has, and how many leaves the tree has.
    ROW: The length of a row of logits, which is LEAVES − 1, or LEAVES with a spare column.
    COUNT: Whether to add ξ to `counts`.
    BLOCK: How many leaves or inputs a program takes at a time.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from dndfnet.forest.kernels import NEGLIGIBLE, plain

_NEGLIGIBLE = constexpr(NEGLIGIBLE)
_LEAST_CROWN_LEVELS = 8
_MOST_SUBTREE_LEVELS = 3  # unrolled: with one more, depth 15 spills its registers
_BLOCK = 1024


@triton.jit
def _flush(value: tensor) -> tensor:
    return tl.where(tl.abs(value) <= _NEGLIGIBLE, 0.0, value)


@triton.jit
def _decisions(logits: tensor) -> tuple[tensor, tensor]:
    """d and 1 − d, each to full relative precision."""
    f = tl.load(logits).to(tl.float32)
    odds = tl.exp(-tl.abs(f))
    likely = 1 / (1 + odds)
    unlikely = _flush(odds * likely)
    return tl.where(f > 0, likely, unlikely), tl.where(f > 0, unlikely, likely)


@triton.jit
def _descend_crown(logits: tensor, CROWN: constexpr) -> tuple[tensor, tensor]:
    slot = tl.arange(0, 1 << CROWN).to(tl.int64)
    mu = tl.full((1 << CROWN,), 1.0, tl.float32)
    for level in tl.static_range(CROWN):
        left, right = _decisions(logits + ((1 << level) - 1) + (slot & ((1 << level) - 1)))
        mu = _flush(mu * tl.where((slot & (1 << level)) == 0, left, right))
    return slot, mu


@triton.jit
def _store_routing(
    logits: tensor, out: tensor, slot: tensor, mu: tensor, WIDTH: constexpr, LEAVES: constexpr
) -> None:
    if WIDTH == LEAVES:
        tl.store(out + slot, mu)
    else:
        left, right = _decisions(logits + (WIDTH - 1) + slot)
        _store_routing(logits, out, slot, _flush(mu * left), 2 * WIDTH, LEAVES)
        _store_routing(logits, out, slot + WIDTH, _flush(mu * right), 2 * WIDTH, LEAVES)


@triton.jit
def _joint(
    logits: tensor, pi: tensor, slot: tensor, mu: tensor, WIDTH: constexpr, LEAVES: constexpr
) -> tensor:
    """The sum of μ π over the leaves under each slot."""
    if WIDTH == LEAVES:
        total = mu * tl.load(pi + slot)
    else:
        left, right = _decisions(logits + (WIDTH - 1) + slot)
        total = _joint(logits, pi, slot, _flush(mu * left), 2 * WIDTH, LEAVES)
        total += _joint(logits, pi, slot + WIDTH, _flush(mu * right), 2 * WIDTH, LEAVES)
    return total


@triton.jit
def _ascend(
    logits: tensor,
    pi: tensor,
    counts: tensor,
    gradient: tensor,
    scale: tensor,
    slot: tensor,
    mu: tensor,
    COUNT: constexpr,
    WIDTH: constexpr,
    LEAVES: constexpr,
) -> tensor:
    """A of each slot, writing the gradient of every node at or under it. `scale` is 1 / P.

    A is the sum of ξ = μ π / P over the leaves below. Raising f scales μ by 1 − d on the node's
    left and by −d on its right, so the gradient of −log P is d A_right − (1 − d) A_left.
    """
    if WIDTH == LEAVES:
        below = _flush(mu * tl.load(pi + slot) * scale)
        if COUNT:
            tl.atomic_add(counts + slot, below, sem="relaxed")
    else:
        node = (WIDTH - 1) + slot
        left, right = _decisions(logits + node)
        mu_left, mu_right = _flush(mu * left), _flush(mu * right)
        a_left = _ascend(
            logits, pi, counts, gradient, scale, slot, mu_left, COUNT, 2 * WIDTH, LEAVES
        )
        a_right = _ascend(
            logits, pi, counts, gradient, scale, slot + WIDTH, mu_right, COUNT, 2 * WIDTH, LEAVES
        )
        tl.store(gradient + node, _flush(left * a_right - right * a_left))
        below = a_left + a_right
    return below


@triton.jit
def _ascend_crown(logits: tensor, gradient: tensor, below: tensor, WIDTH: constexpr) -> None:
    a_left, a_right = tl.split(tl.trans(tl.reshape(below, (2, WIDTH))))
    node = (WIDTH - 1) + tl.arange(0, WIDTH)
    left, right = _decisions(logits + node)
    tl.store(gradient + node, _flush(left * a_right - right * a_left))
    if WIDTH > 1:
        _ascend_crown(logits, gradient, a_left + a_right, WIDTH // 2)


@triton.jit
def _at_least_negligible(probability: tensor) -> tensor:
    return tl.where(probability < _NEGLIGIBLE, _NEGLIGIBLE, probability)  # keeps a NaN


@triton.jit
def _route(logits: tensor, mu: tensor, CROWN: constexpr, LEAVES: constexpr, ROW: constexpr) -> None:
    sample = tl.program_id(0).to(tl.int64)
    logits += sample * ROW
    slot, reach = _descend_crown(logits, CROWN)
    _store_routing(logits, mu + sample * LEAVES, slot, reach, 1 << CROWN, LEAVES)


@triton.jit(do_not_specialize_on_alignment=["labels"])  # or a slice of them compiles it again
def _walk(
    logits: tensor,
    labels: tensor,
    leaves: tensor,
    counts: tensor,
    gradient: tensor,
    losses: tensor,
    COUNT: constexpr,
    CROWN: constexpr,
    LEAVES: constexpr,
    ROW: constexpr,
) -> None:
    sample = tl.program_id(0).to(tl.int64)
    logits += sample * ROW
    gradient += sample * ROW
    if ROW == LEAVES:
        tl.store(gradient + (ROW - 1), 0.0)
    row = tl.load(labels + sample) * LEAVES
    pi = leaves + row
    slot, mu = _descend_crown(logits, CROWN)
    # μ of a whole tree would not fit in registers, so the second pass works it out again.
    probability = _at_least_negligible(tl.sum(_joint(logits, pi, slot, mu, 1 << CROWN, LEAVES)))
    tl.store(losses + sample, -tl.log(probability))
    below = _ascend(
        logits, pi, counts + row, gradient, 1 / probability, slot, mu, COUNT, 1 << CROWN, LEAVES
    )
    _ascend_crown(logits, gradient, below, 1 << (CROWN - 1))


@triton.jit(do_not_specialize_on_alignment=["labels"])
def _probabilities(
    mu: tensor, labels: tensor, leaves: tensor, out: tensor, BLOCK: constexpr, LEAVES: constexpr
) -> None:
    sample = tl.program_id(0).to(tl.int64)
    pi = leaves + tl.load(labels + sample) * LEAVES
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, LEAVES, BLOCK):
        leaf = start + tl.arange(0, BLOCK)
        total += tl.load(mu + sample * LEAVES + leaf) * tl.load(pi + leaf)
    tl.store(out + sample, _at_least_negligible(tl.sum(total)))


@triton.jit
def _add_counts(
    mu: tensor,
    probabilities: tensor,
    order: tensor,
    starts: tensor,
    leaves: tensor,
    counts: tensor,
    BLOCK: constexpr,
    LEAVES: constexpr,
) -> None:
    """One program a class and block of leaves, so that each count is summed in one order.

    `order` sorts the samples by class, `starts` has each class's first place in it, and
    `probabilities` has each sample's P.
    """
    label = tl.program_id(0).to(tl.int64)
    position, end = tl.load(starts + label), tl.load(starts + label + 1)
    if position < end:
        leaf = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        pi = tl.load(leaves + label * LEAVES + leaf)
        total = tl.zeros((BLOCK,), tl.float32)
        while position < end:
            sample = tl.load(order + position)
            joint = tl.load(mu + sample * LEAVES + leaf) * pi
            total += _flush(joint * (1 / tl.load(probabilities + sample)))
            position += 1
        row = counts + label * LEAVES + leaf
        total += tl.load(row)
        tl.debug_barrier()  # in a small block several warps read the count that one writes
        tl.store(row, total)


@triton.jit
def _respread(
    weight: tensor,
    mask: tensor,
    dense: tensor,
    nodes: tensor,
    WEIGHTS: constexpr,
    INPUTS: constexpr,
    EXPAND: constexpr,
    ROWS: constexpr,
    BLOCK: constexpr,
) -> None:
    """Copy ROWS nodes from `weight`, [nodes, WEIGHTS], to `dense`, [nodes, INPUTS], or back."""
    node = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    before = tl.zeros((ROWS, 1), tl.int32)
    for start in range(0, INPUTS, BLOCK):
        column = (start + tl.arange(0, BLOCK))[None, :]
        inside = (node < nodes) & (column < INPUTS)
        byte = tl.load(mask + node * ((INPUTS + 7) // 8) + column // 8, inside, 0).to(tl.int32)
        chosen = (byte >> (column % 8)) & 1
        number = before + tl.cumsum(chosen, 1) - chosen
        used = (chosen == 1) & (number < WEIGHTS)
        packed, spread = weight + node * WEIGHTS + number, dense + node * INPUTS + column
        if EXPAND:
            tl.store(spread, tl.load(packed, used, 0.0), inside)
        else:
            tl.store(packed, tl.load(spread, used), used)
        before += tl.sum(chosen, 1, keep_dims=True)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, **constants)


def _tree_shape(logits: Tensor) -> dict[str, int]:
    row = logits.shape[1]
    depth = (row + 1).bit_length() - 1
    crown = max(min(depth, _LEAST_CROWN_LEVELS), depth - _MOST_SUBTREE_LEVELS)
    warps = min(max(2**crown // 64, 1), 32)
    return {"CROWN": crown, "LEAVES": 2**depth, "ROW": row, "num_warps": warps}


def route(logits: Tensor) -> Tensor:
    shape = _tree_shape(logits)
    mu = logits.new_empty(len(logits), shape["LEAVES"], dtype=torch.float32)
    launch(_route, (len(logits),), logits.contiguous(), mu, **shape)
    return mu


def walk(
    logits: Tensor, labels: Tensor, leaves: Tensor, counts: Tensor | None
) -> tuple[Tensor, Tensor]:
    if counts is not None and torch.are_deterministic_algorithms_enabled():
        add_counts(route(logits), labels, leaves, counts)  # atomic sums have no fixed order
        counts = None
    logits, labels = logits.contiguous(), labels.contiguous()
    # Not in place: one warp may still be reading the logit whose gradient another writes.
    losses, gradient = leaves.new_empty(len(logits)), torch.empty_like(logits)
    tensors = logits, labels, leaves, leaves if counts is None else counts, gradient, losses
    launch(_walk, (len(logits),), *tensors, COUNT=counts is not None, **_tree_shape(logits))
    return losses, gradient


def add_counts(mu: Tensor, labels: Tensor, leaves: Tensor, counts: Tensor) -> None:
    classes, width = leaves.shape
    shape = {"BLOCK": min(width, _BLOCK), "LEAVES": width}
    probabilities = mu.new_empty(len(mu))
    launch(_probabilities, (len(mu),), mu, labels.contiguous(), leaves, probabilities, **shape)
    ordered, order = labels.sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(classes + 1, device=labels.device))
    grid = classes, width // shape["BLOCK"]
    launch(_add_counts, grid, mu, probabilities, order, starts, leaves, counts, **shape)


def _copy(weight: Tensor, mask: Tensor, dense: Tensor, expanding: bool) -> None:
    nodes, inputs = dense.shape
    block = min(triton.next_power_of_2(inputs), 256)
    rows = 2 * _BLOCK // block
    shape = {"WEIGHTS": weight.shape[1], "INPUTS": inputs, "ROWS": rows, "BLOCK": block}
    grid = (triton.cdiv(nodes, rows),)
    launch(_respread, grid, weight, mask, dense, nodes, EXPAND=expanding, **shape)


def expand(weight: Tensor, mask: Tensor, in_features: int, spare_rows: int = 0) -> Tensor:
    dense = weight.new_empty(len(weight) + spare_rows, in_features)
    dense[len(weight) :].zero_()
    _copy(weight.contiguous(), mask, dense[: len(weight)], expanding=True)
    return dense


def gather(dense: Tensor, mask: Tensor, split_inputs: int) -> Tensor:
    weight = dense.new_empty(len(dense), split_inputs)
    _copy(weight, mask, dense.contiguous(), expanding=False)
    return weight


count_below = plain.count_below  # only scoring asks for it
