"""The gradient of one step's loss on this rank, accumulated over its micro-batches."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from dndfnet.config.run import Config
from dndfnet.data.loading import Batch
from dndfnet.data.randomness import Purpose, dropout, random_number
from dndfnet.forest.by_class import elements_a_block
from dndfnet.models.forest_head import ForestHead
from dndfnet.models.network import Network
from dndfnet.runtime.device import autocast, send
from dndfnet.runtime.distributed import Ranks
from dndfnet.runtime.stopwatch import Stopwatch
from dndfnet.training.first_pass import FirstPass


@dataclass
class Accumulation:
    network: Network
    config: Config
    ranks: Ranks
    clock: Stopwatch
    step: int
    batch_size: int  # on all ranks

    def __post_init__(self) -> None:
        self.loss_sums = torch.zeros(len(self.network.heads), device=self.ranks.device)
        self.images = 0

    def seed_backbone(self) -> None:
        """For timm backbones that draw random numbers of their own."""
        key = random_number(self.config.seed, Purpose.BACKBONE, self.step, self.ranks.rank)
        torch.default_generator.manual_seed(key)  # torch.manual_seed would reach every GPU
        if self.ranks.device.type == "cuda":
            torch.cuda.manual_seed(key)

    def independent(self, batches: Iterable[Batch]) -> None:
        """Each micro-batch goes forward and back by itself."""
        with self._heads_ready():
            for batch in (each for each in batches if len(each.labels)):
                self._single_pass(batch)

    def heads_first(self, batches: Sequence[Batch], first: FirstPass) -> list[Tensor]:
        """Gives each head's raw features of all `batches`, of which `first` has the first ones.

        The heads take those in the order that suits them, and any others make a single pass. The
        backbone's gradient for `first` has to come last: its samples move the statistics that all
        others see, so it needs ∂L/∂statistics.
        """
        network, early = self.network, len(first.sizes)
        standardizers = network.standardizers if network.standardizes_by_batch else []
        with ExitStack() as stack, self._heads_ready():
            of_statistics = [stack.enter_context(each.differentiable()) for each in standardizers]
            with self.clock("heads"):
                direct = [self._head_backward(first, head) for head in range(len(network.heads))]
            later = [self._single_pass(each) for each in batches[early:] if len(each.labels)]
        self.images += len(first.labels)
        with self.clock("communication"):
            self.ranks.sum_([gradient for pair in of_statistics for gradient in pair])

        self.seed_backbone()  # it must draw what it drew in the first pass
        stop = 0
        for number, batch in enumerate(batches[:early] if network.shared_parameters() else ()):
            if not len(batch.labels):
                continue
            own = slice(stop, stop := stop + len(batch.labels))
            features, gradients = ([x[own] for x in each] for each in (first.features, direct))
            for head, standardizer in enumerate(standardizers if number < first.measured else ()):
                gradients[head] += standardizer.through_statistics(
                    features[head], of_statistics[head], cast(Tensor, first.count)
                )
            outputs = first.graphs[number] if first.graphs else self._forward(batch)
            self._backbone_backward(outputs, gradients)
        if not later:
            return first.features
        return [torch.cat(of_head) for of_head in zip(first.features, *later, strict=True)]

    def _single_pass(self, batch: Batch) -> list[Tensor]:
        """One micro-batch forward and back. Gives each head's raw features."""
        features = self._forward(batch)
        with self.clock("loading"):
            sent, indices = (send(x, self.ranks.device) for x in (batch.labels, batch.indices))
        inputs = [each.detach().requires_grad_(each.requires_grad) for each in features]
        # Head by head, so that only one forest's gradient of the logits is alive.
        with self.clock("heads"):
            losses = [
                self._backward(head, raw, batch.labels if self._by_class(head) else sent, indices)
                for head, raw in enumerate(inputs)
            ]
        self.loss_sums.add_(torch.stack(losses), alpha=len(sent))
        self.images += len(sent)
        self._backbone_backward(features, [*map(gradient_of, inputs)])
        return [each.detach() for each in features]

    def _head_backward(self, first: FirstPass, head: int) -> Tensor:
        """Add a head's gradient. Gives ∂L/∂features at fixed statistics, if the backbone learns."""
        network, learns = self.network, bool(self.network.shared_parameters())
        direct = torch.empty_like(first.features[head] if learns else first.features[head][:0])
        for rows, raw, labels, indices in self._parts(first, head):
            loss = self._backward(head, raw.requires_grad_(learns), labels, indices)
            self.loss_sums[head].add_(loss, alpha=len(rows))
            if learns:
                direct.index_copy_(0, rows, gradient_of(raw))
        key = random_number(self.config.seed, Purpose.DROPOUT, self.step, head)
        for rows, raw in self._penalize(first, head, key, network.loss_weights[head], learns):
            direct.index_add_(0, rows, gradient_of(raw))
        return direct

    def heads_alone(self, first: FirstPass, repeat: int) -> None:
        """Only the heads' own gradients, each of its unweighted loss, with dropout drawn anew."""
        with self._heads_ready(), self.clock("heads"):
            for head in (n for n, weight in enumerate(self.network.loss_weights) if weight):
                key = random_number(self.config.seed, Purpose.CATCH_UP, self.step, head, repeat)
                for rows, *samples in self._parts(first, head):
                    (self._loss(head, key, *samples) * (len(rows) / self.batch_size)).backward()
                for _ in self._penalize(first, head, key, 1.0, reaches_the_features=False):
                    pass

    def _penalize(
        self, first: FirstPass, head: int, key: int, weight: float, reaches_the_features: bool
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Add the gradient of a forest's penalty. Yields rows whose features then have theirs.

        The penalty is a function of the whole batch's mean routing. So one pass finds that mean,
        and a second carries the penalty's slope at it back through each micro-batch.
        """
        forest, ranks = cast(ForestHead, self.network.heads[head]), self.ranks
        if not forest.has_a_penalty:
            return
        trees, parts = forest.active_trees, [*self._parts(first, head, in_class_order=False)]

        def routed(raw: Tensor, indices: Tensor) -> Tensor:
            with autocast(ranks.device, self.config.precision):
                features = self._input(head, key, raw, indices)
                return torch.stack([torch.cat([*t.routing_blocks(features)]).sum(0) for t in trees])

        total = trees[0].like_leaves.new_zeros(len(trees), 2**forest.depth)
        samples = total.new_full((1,), len(first.labels))
        with torch.no_grad():
            for _, raw, _, indices in parts:
                total += routed(raw, indices)
        ranks.sum_([total, samples])
        mean = (total / samples.clamp_min(1)).requires_grad_()
        penalty = torch.stack(
            [forest.penalty(*each).sum() for each in zip(trees, mean, strict=True)]
        ).mean()
        forest.log("penalty", penalty)
        if penalty.requires_grad:  # every rank has all of it, and their gradients are summed
            (penalty * (samples[0] * (weight / self.batch_size / ranks.size))).backward()
        for rows, raw, _, indices in parts if mean.grad is not None else ():
            slope = gradient_of(mean) * (ranks.size / samples)
            (routed(raw.requires_grad_(reaches_the_features), indices) * slope).sum().backward()
            if reaches_the_features:
                yield rows, raw

    def _parts(
        self, first: FirstPass, head: int, in_class_order: bool = True
    ) -> Iterator[tuple[Tensor, ...]]:
        """Rows of the first pass, with their features, labels and indices.

        Trees that go by class want few classes at a time, and their labels on the host.
        """
        features, device = first.features[head], self.ranks.device
        if by_class := in_class_order and self._by_class(head):
            size = max(1, elements_a_block(device) // (4 * features.shape[1]))
            parts = first.labels.argsort(stable=True).split(size)
        else:
            parts = torch.arange(len(features)).split(first.sizes)
        for rows in filter(len, parts):
            labels = first.labels[rows]
            places, sent, indices = send(torch.stack([rows, labels, first.indices[rows]]), device)
            yield places, features.index_select(0, places), labels if by_class else sent, indices

    def _by_class(self, head: int) -> bool:
        return any(tree.support for tree in self.network.heads[head].active_trees)

    def _backward(self, head: int, raw: Tensor, labels: Tensor, indices: Tensor) -> Tensor:
        """Add these samples' share of the head's gradient. Gives their mean loss."""
        key = random_number(self.config.seed, Purpose.DROPOUT, self.step, head)
        loss = self._loss(head, key, raw, labels, indices)
        (loss * (self.network.loss_weights[head] * (len(labels) / self.batch_size))).backward()
        return loss.detach()

    def _loss(self, head: int, key: int, raw: Tensor, labels: Tensor, indices: Tensor) -> Tensor:
        with autocast(self.ranks.device, self.config.precision):
            return self.network.heads[head].loss(self._input(head, key, raw, indices), labels)

    def _input(self, head: int, key: int, raw: Tensor, indices: Tensor) -> Tensor:
        return dropout(
            self.network.standardize(head, raw), self.network.dropout[head], key, indices
        )

    @contextmanager
    def _heads_ready(self) -> Iterator[None]:
        with ExitStack() as accumulation:
            with self.clock("heads"):
                for head in self.network.heads:
                    head.accumulate_within(accumulation)
            yield
            with self.clock("heads"):
                accumulation.close()

    def _forward(self, batch: Batch) -> list[Tensor]:
        device = self.ranks.device
        with self.clock("loading"):
            images = send(batch.images, device)
        with self.clock("backbone"), autocast(device, self.config.precision):
            return self.network.raw_features(images)

    def _backbone_backward(self, features: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        trained = [number for number, each in enumerate(features) if each.requires_grad]
        with self.clock("backbone"):
            torch.autograd.backward(
                [features[number] for number in trained], [gradients[number] for number in trained]
            )


def gradient_of(tensor: Tensor) -> Tensor:
    """Zeros on a rank that had no samples, which must still take part in the sum."""
    if tensor.grad is None:
        tensor.grad = torch.zeros_like(tensor)
    return tensor.grad
