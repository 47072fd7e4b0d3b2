"""Steps on copies of a changed forest, which show whether any ranks would train it alike."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import cast

import torch
from torch import Tensor, nn

from dndfnet.errors import UserError
from dndfnet.models.forest_head import ForestHead
from dndfnet.models.heads import Head

_MOMENTS = 0.01, 0.5, 1.0  # shares of the run, since an idea may act only early or late


def require_same_on_any_ranks(
    build: Callable[[], Head], features: Tensor, labels: Tensor, leaf_schedule: str, what: str
) -> None:
    for progress in _MOMENTS:
        # Each rank draws other numbers, so two copies with the same weights stand for two ranks.
        ours, theirs = _copy_at(progress, build), _copy_at(progress, build)
        theirs.load_state_dict(ours.state_dict())
        results = [_results_of_a_step(head, features, labels) for head in (ours, theirs)]
        for method, result in results[0].items():
            if not torch.allclose(result, results[1][method], atol=1e-7, equal_nan=True):
                raise UserError(
                    f"{what}'s {method} draws random numbers, so the run would depend on its "
                    "ranks. A changed forest must draw nothing; network.dropout adds noise."
                )
        _require_only_active_trees(_copy_at(progress, build), features, labels, what)
        _require_a_mean(_copy_at(progress, build), features, labels, what)
        if leaf_schedule == "online":
            _require_counted_once(_copy_at(progress, build), features, labels, what)


@torch.no_grad()
def nudge(module: nn.Module) -> None:
    """Move the weights as training would: at zero, they may hide the rest."""
    for parameter in module.parameters():
        size = parameter.float().square().mean().sqrt().clamp_min(0.1)
        parameter.add_((0.1 * size * torch.randn(parameter.shape)).to(parameter.dtype))


def _copy_at(progress: float, build: Callable[[], Head]) -> ForestHead:
    """It is the same each time, and leaves torch's generator where it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        head = cast(ForestHead, build()).train()
        nudge(head)
        for tree in head.trees:
            if tree.trained_leaves is None:  # uniform leaves would give every sample one loss
                tree.leaves.copy_(torch.randn(tree.leaves.shape).softmax(0))
    head.reach(progress)
    head.activate(1)
    return head


def _results_of_a_step(head: ForestHead, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """By the method that gave each."""
    tree, leaves = head.active_trees[0], 2**head.depth
    logits = torch.linspace(-3, 3, leaves - 1).repeat(len(features), 1)
    routing = torch.linspace(-1, 1, leaves).softmax(0).requires_grad_()
    results = {
        "split_logits": head.split_logits(logits, torch.arange(leaves - 1)),
        "penalty": head.penalty(tree, routing),
        "leaf_rule": head.leaf_rule(tree.leaves.T.clone()),
        "loss": _backward(head, features, labels),
    }
    weights = head.active_parameters()
    for weight in weights:
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
    head.precondition()
    results["precondition"] = torch.cat([cast(Tensor, each.grad).flatten() for each in weights])
    head.constrain()
    results["constrain"] = torch.cat([each.flatten() for each in weights])
    return results


def _backward(head: ForestHead, features: Tensor, labels: Tensor) -> Tensor:
    with ExitStack() as step:
        head.accumulate_within(step)
        loss = head.loss(features.clone().requires_grad_(), labels)
        loss.backward()
    return loss.detach()


def _require_only_active_trees(
    head: ForestHead, features: Tensor, labels: Tensor, what: str
) -> None:
    """The gradients of the others are neither summed over the ranks nor cleared."""
    _backward(head, features, labels)
    for weight in set(head.parameters()) - set(head.active_parameters()):
        if weight.grad is not None:
            raise UserError(
                f"{what}'s loss uses trees that this step does not train. Use only "
                "self.active_trees, as super().loss does, or give forest.trees_per_step=all."
            )


def _require_a_mean(head: ForestHead, features: Tensor, labels: Tensor, what: str) -> None:
    sizes = [1, len(labels) // 3, len(labels) - len(labels) // 3 - 1]
    whole = head.loss(features, labels)
    in_parts = torch.zeros_like(whole)
    for part, part_labels in zip(features.split(sizes), labels.split(sizes), strict=True):
        in_parts = in_parts + head.loss(part, part_labels) * len(part) / len(labels)
    if not torch.allclose(whole, in_parts, rtol=1e-4, equal_nan=True):
        raise UserError(
            f"{what}'s loss is not a plain mean over the samples, so the run would depend on its "
            "ranks and micro-batches. Put what needs the whole batch in penalty."
        )


def _require_counted_once(head: ForestHead, features: Tensor, labels: Tensor, what: str) -> None:
    """Online leaves are set from the ξ that the trees' own losses add up."""
    counts = [torch.zeros_like(tree.leaves) for tree in head.active_trees]
    for tree, running in zip(head.active_trees, counts, strict=True):
        tree.running_counts = running
    _backward(head, features, labels)
    for running in counts:
        samples_a_class = labels.bincount(minlength=len(running)).to(running.dtype)
        if not torch.allclose(running.sum(1), samples_a_class, atol=0.01):
            raise UserError(
                f"{what}'s loss does not show each sample once to each tree's own loss, which is "
                "what fits the leaves under forest.leaf_schedule=online. Call "
                "super().loss(features, labels) once, or give another forest.leaf_schedule."
            )
