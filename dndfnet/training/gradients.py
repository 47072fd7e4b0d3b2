"""The gradient of one step's loss on this rank, accumulated over its micro-batches."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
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
from dndfnet.training.first_pass import FirstPass, Samples
from dndfnet.training.penalty import add_penalty_gradient


@dataclass
class Accumulation:
    """Its `add_` methods add to the parameters' `.grad`. Heads are given by their numbers."""

    network: Network
    config: Config
    ranks: Ranks
    clock: Stopwatch
    step: int
    batch_size: int  # on all ranks

    def __post_init__(self) -> None:
        heads = len(self.network.heads)
        self.loss_sums = torch.zeros(heads, device=self.ranks.device)
        self.images = 0
        self._dropout_keys = [
            random_number(self.config.seed, Purpose.DROPOUT, self.step, head)
            for head in range(heads)
        ]

    def seed_backbone(self) -> None:
        """Seeds torch's generators, for timm backbones that draw random numbers of their own."""
        key = random_number(self.config.seed, Purpose.BACKBONE, self.step, self.ranks.rank)
        torch.default_generator.manual_seed(key)  # torch.manual_seed would reach every GPU
        if self.ranks.device.type == "cuda":
            torch.cuda.manual_seed(key)

    def add_in_one_pass(self, batches: Iterable[Batch]) -> None:
        """Sends each micro-batch forward and back by itself."""
        with self._heads_ready():
            for batch in batches:
                if len(batch.labels):
                    self._single_pass(batch)

    def add_after_first_pass(self, batches: Sequence[Batch], first: FirstPass) -> list[Tensor]:
        """Returns each head's raw features of all `batches`, of which `first` has the first ones.

        The backbone's gradient for `first` has to come last. Its samples move the statistics that
        all others see, so it needs the whole batch's ∂L/∂statistics.
        """
        network, early = self.network, len(first.sizes)
        standardizers = network.standardizers if network.passes.standardizes_by_batch else []
        with ExitStack() as stack, self._heads_ready():
            of_statistics = [stack.enter_context(one.differentiable()) for one in standardizers]
            with self.clock("heads"):
                of_features = [self._add_head(first, head) for head in range(len(network.heads))]
            later = [self._single_pass(batch) for batch in batches[early:] if len(batch.labels)]
        self.images += len(first.labels)
        with self.clock("communication"):
            self.ranks.sum_([gradient for pair in of_statistics for gradient in pair])
        if network.passes.features_learn:
            self._second_pass(batches[:early], first, of_features, of_statistics)
        if not later:
            return first.features
        return [torch.cat(of_head) for of_head in zip(first.features, *later, strict=True)]

    def add_for_heads_alone(self, first: FirstPass, repeat: int) -> None:
        """Adds only each head's own gradient, of its unweighted loss, with dropout drawn anew."""
        with self._heads_ready(), self.clock("heads"):
            for head, loss_weight in enumerate(self.network.loss_weights):
                if not loss_weight:
                    continue
                key = random_number(self.config.seed, Purpose.CATCH_UP, self.step, head, repeat)
                for samples in self._parts(first, head):
                    loss = self._loss(head, key, samples.features, samples.labels, samples.indices)
                    (loss * (len(samples.rows) / self.batch_size)).backward()
                self._add_penalty(first, head, key, loss_weight=1.0, reaches_the_features=False)

    def _single_pass(self, batch: Batch) -> list[Tensor]:
        """Sends one micro-batch forward and back. Returns each head's raw features."""
        features = self._forward(batch)
        with self.clock("loading"):
            labels_on_device = send(batch.labels, self.ranks.device)
            indices = send(batch.indices, self.ranks.device)
        # Head by head, so that only one forest's gradient of the logits is alive.
        losses, of_features = [], []
        with self.clock("heads"):
            for head, raw in enumerate(features):
                head_input = raw.detach().requires_grad_(raw.requires_grad)
                labels = batch.labels if self._goes_by_class(head) else labels_on_device
                losses.append(self._add_loss(head, head_input, labels, indices))
                of_features.append(gradient_of(head_input))
        self.loss_sums.add_(torch.stack(losses), alpha=len(batch.labels))
        self.images += len(batch.labels)
        self._backbone_backward(features, of_features)
        return [raw.detach() for raw in features]

    def _add_head(self, first: FirstPass, head: int) -> Tensor:
        """Returns ∂L/∂features at fixed statistics, which is empty if the features cannot learn."""
        features, features_learn = first.features[head], self.network.passes.features_learn
        of_features = torch.empty_like(features if features_learn else features[:0])
        for samples in self._parts(first, head):
            samples.features.requires_grad_(features_learn)
            loss = self._add_loss(head, samples.features, samples.labels, samples.indices)
            self.loss_sums[head].add_(loss, alpha=len(samples.rows))
            if features_learn:
                of_features.index_copy_(0, samples.rows, gradient_of(samples.features))
        key, loss_weight = self._dropout_keys[head], self.network.loss_weights[head]
        from_the_penalty = self._add_penalty(first, head, key, loss_weight, features_learn)
        if from_the_penalty is not None:
            of_features += from_the_penalty
        return of_features

    def _second_pass(
        self,
        batches: Sequence[Batch],
        first: FirstPass,
        of_features: list[Tensor],
        of_statistics: list[list[Tensor]],
    ) -> None:
        """Carries each head's ∂L/∂features for the first pass's samples through the backbone."""
        self.seed_backbone()  # it must draw what it drew in the first pass
        features = [of_head.split(first.sizes) for of_head in first.features]
        gradients = [of_head.split(first.sizes) for of_head in of_features]
        for number, batch in enumerate(batches):
            if not len(batch.labels):
                continue
            if first.measured_samples is not None and number < first.measured:
                for head, standardizer in enumerate(self.network.standardizers):
                    from_the_statistics = standardizer.through_statistics(
                        features[head][number], of_statistics[head], first.measured_samples
                    )
                    gradients[head][number].add_(from_the_statistics)
            outputs = first.graphs[number] if first.graphs else self._forward(batch)
            self._backbone_backward(outputs, [of_head[number] for of_head in gradients])

    def _add_penalty(
        self, first: FirstPass, head: int, key: int, loss_weight: float, reaches_the_features: bool
    ) -> Tensor | None:
        if not self.network.passes.has_a_penalty:
            return None
        return add_penalty_gradient(
            cast(ForestHead, self.network.heads[head]),
            list(first.in_micro_batches(head)),
            partial(self._head_input, head, key),
            weight_a_sample=loss_weight / self.batch_size,
            reaches_the_features=reaches_the_features,
            ranks=self.ranks,
            precision=self.config.precision,
        )

    def _parts(self, first: FirstPass, head: int) -> Iterator[Samples]:
        """Cuts the first pass up as suits the head. Going by class wants few classes at a time."""
        if not self._goes_by_class(head):
            return first.in_micro_batches(head)
        size = elements_a_block(self.ranks.device) // (4 * self.network.widths[head])
        return first.in_class_order(head, max(1, size))

    def _goes_by_class(self, head: int) -> bool:
        return any(tree.support for tree in self.network.heads[head].active_trees)

    def _add_loss(self, head: int, raw: Tensor, labels: Tensor, indices: Tensor) -> Tensor:
        """Adds these samples' share of the head's gradient. Returns their mean loss."""
        loss = self._loss(head, self._dropout_keys[head], raw, labels, indices)
        share = len(labels) / self.batch_size
        (loss * (self.network.loss_weights[head] * share)).backward()
        return loss.detach()

    def _loss(self, head: int, key: int, raw: Tensor, labels: Tensor, indices: Tensor) -> Tensor:
        with autocast(self.ranks.device, self.config.precision):
            return self.network.heads[head].loss(self._head_input(head, key, raw, indices), labels)

    def _head_input(self, head: int, key: int, raw: Tensor, indices: Tensor) -> Tensor:
        features = self.network.standardize(head, raw)
        return dropout(features, self.network.dropout[head], key, indices)

    @contextmanager
    def _heads_ready(self) -> Iterator[None]:
        """Lets the heads prepare for many micro-batches. Their gradients are whole afterwards."""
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
        trained = [head for head, raw in enumerate(features) if raw.requires_grad]
        with self.clock("backbone"):
            torch.autograd.backward(
                [features[head] for head in trained], [gradients[head] for head in trained]
            )


def gradient_of(tensor: Tensor) -> Tensor:
    """Returns `.grad`, or zeros on a rank without samples, which must still join in the sum."""
    if tensor.grad is None:
        tensor.grad = torch.zeros_like(tensor)
    return tensor.grad
