"""One tree, and a few, on given features."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from benchmarks.speed import rivals
from benchmarks.speed.timing import Bench, Case, Race, race
from dndfnet import Forest
from dndfnet.forest.products import linear
from dndfnet.forest.tree import Tree
from dndfnet.runtime.device import autocast, has_bfloat16

OURS, FLOOR = "dndfnet", "floor"
TEXTBOOK, COMPILED, TRAFFIC = "textbook", "compiled", "reading and writing its data"
LINEAR = "nn.Linear of that size"


@dataclass
class Job:
    forest: Forest
    features: Tensor
    labels: Tensor
    precision: str = "float32"

    @classmethod
    def of(cls, bench: Bench, trees: int = 1, saturated: bool = False) -> "Job":
        torch.manual_seed(0)
        forest = Forest(bench.inputs, bench.classes, trees, bench.depth).to(bench.device)
        features = torch.randn(bench.batch, bench.inputs, device=bench.device, requires_grad=True)
        job = cls(forest, features, torch.randint(bench.classes, [bench.batch]).to(bench.device))
        if saturated:
            job._train_and_sharpen()
        return job

    def _train_and_sharpen(self) -> None:
        optimizer = torch.optim.SGD(self.forest.parameters(), lr=10.0)
        for _ in range(10):
            self.ours().run()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            for parameter in self.forest.parameters():
                parameter.mul_(30)
        self.forest.fit_leaves(self.features, self.labels)

    @property
    def trees(self) -> list[Tree]:
        return list(self.forest.trees)  # type: ignore[arg-type]

    def ours(self) -> Case:
        return self._with_backward(lambda: self.forest(self.features, self.labels))

    def rival(self, loss: rivals.Loss) -> Case:
        def of_tree(tree: Tree) -> Tensor:
            return loss(tree.splits(self.features), self.labels, tree.leaves)

        return self._with_backward(lambda: torch.stack([*map(of_tree, self.trees)]).mean())

    def floor(self) -> Case:
        """Each tree's three products, with no bias and no change of precision."""
        dtype = getattr(torch, self.precision)
        features = self.features.detach().to(dtype)
        weights = [tree.splits.weight.detach().to(dtype) for tree in self.trees]

        @torch.no_grad()
        def run() -> object:
            each = ((linear(features, weight), weight) for weight in weights)
            return [(linear(f, weight.T), linear(f.T, features.T)) for f, weight in each]

        return Case(run)

    def linear_layer(self) -> Case:
        width = self.trees[0].leaves.shape[1]
        layer = torch.nn.Linear(self.features.shape[1], width, device=self.features.device)
        upstream = self.features.new_ones(len(self.features), width)
        return Case(lambda: layer(self.features).backward(upstream), prepare=layer.zero_grad)

    def _with_backward(self, forward: Callable[[], Tensor]) -> Case:
        def run() -> None:
            with autocast(self.features.device, self.precision):
                loss = forward()
            loss.backward()

        return Case(run, prepare=self.forest.zero_grad)


def one_tree(bench: Bench, precision: str, saturated: bool) -> Race:
    if precision == "bfloat16" and not has_bfloat16(bench.device):
        return {}  # beside an imitation's slow products, any walk would look free
    job = replace(Job.of(bench, saturated=saturated), precision=precision)
    cases = {OURS: job.ours(), FLOOR: job.floor()}
    if precision == "float32":
        cases[LINEAR] = job.linear_layer()
    cases[COMPILED] = job.rival(torch.compile(rivals.bottom_up, dynamic=False))
    cases[TEXTBOOK] = job.rival(rivals.textbook)
    return race(bench, 15, cases)


def walk(bench: Bench, saturated: bool) -> Race:
    """From the logits to the loss and the logits' gradient."""
    job = Job.of(bench, saturated=saturated)
    tree, labels = job.trees[0], job.labels
    logits = tree.splits(job.features).detach().requires_grad_()
    scratch, rows = torch.empty_like(logits), tree.leaves[labels, 1:]
    compiled = torch.compile(rivals.bottom_up, dynamic=False)
    refill = partial(scratch.copy_, logits.detach())
    cases = {
        OURS: Case(lambda: tree.kernels.walk(scratch, labels, tree.leaves, None), refill),
        COMPILED: Case(
            lambda: torch.autograd.grad(compiled(logits, labels, tree.leaves), logits), refill
        ),
        TRAFFIC: Case(lambda: scratch.add_(rows), refill),
    }
    return race(bench, 31, cases)


def leaf_fit(bench: Bench, saturated: bool) -> Race:
    job = Job.of(bench, saturated=saturated)
    job.features = torch.randn_like(job.features.repeat(16, 1)).requires_grad_()
    job.labels = torch.randint_like(job.labels.repeat(16), bench.classes)
    fit = Case(partial(job.forest.fit_leaves, job.features, job.labels, iterations=20))
    return race(bench, 5, {OURS: fit, "forward and backward": job.ours()})


def growth(bench: Bench, axis: str) -> Race:
    """Cases are named "way at value"."""
    values = {
        "depth": [max(1, bench.depth + more) for more in (-7, -5, -3, -1, 0, 2)],
        "trees": [1, 3, bench.trees],
        "classes": [max(2, int(bench.classes * factor)) for factor in (0.01, 0.1, 1, 10)],
        "batch": [int(bench.batch * factor) for factor in (0.25, 1, 4, 10)],
    }
    results: Race = {}
    for value in values[axis]:
        sized = replace(bench, **{"trees": 1, axis: value})  # type: ignore[arg-type]
        job = Job.of(sized, sized.trees)
        cases = {OURS: job.ours(), FLOOR: job.floor(), TEXTBOOK: job.rival(rivals.textbook)}
        results |= {f"{way} at {value}": each for way, each in race(bench, 3, cases).items()}
    return results
