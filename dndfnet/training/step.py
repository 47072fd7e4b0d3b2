"""One step of training: leaves, gradients by accumulation, their sum over the ranks, the update."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import methodcaller

import numpy as np
import torch
from torch import Tensor

from dndfnet.config.run import Config
from dndfnet.data.loading import Batch
from dndfnet.data.randomness import Purpose, random_number
from dndfnet.errors import FailedToLearn
from dndfnet.evaluation.tally import head_names
from dndfnet.inference.saved_run import stored_tensors
from dndfnet.models.network import Network
from dndfnet.runtime.device import autocast, set_determinism
from dndfnet.runtime.distributed import Ranks
from dndfnet.runtime.stopwatch import Stopwatch
from dndfnet.training.first_pass import FirstPass, first_pass
from dndfnet.training.gradients import Accumulation, gradient_of
from dndfnet.training.leaf_schedules import leaf_schedule
from dndfnet.training.optimizer import Optimizer


@dataclass(frozen=True)
class Part:
    """A tree, or a head that has no such parts, that trained in a step."""

    name: str
    head: int
    gradient_norm: float  # of its own loss, whatever weight that has in the sum


@dataclass(frozen=True)
class StepResult:
    """The defaults are those of a step without samples."""

    loss: float = 0.0  # the heads' losses, weighted and added
    head_losses: Sequence[float] = ()
    gradient_norm: float = 0.0
    images: int = 0  # that could be read
    parts: Sequence[Part] = ()
    logged: Mapping[str, float] = field(default_factory=dict)  # by the heads themselves


class TrainingStep:
    """The network with all that a step needs: its optimiser, leaf schedule and clock."""

    def __init__(self, network: Network, config: Config, ranks: Ranks) -> None:
        self.network, self.config, self.ranks = network, config, ranks
        set_determinism(config.deterministic)
        if config.backbone.compile:
            network.backbone.compile()
        self.clock = Stopwatch(ranks.device)
        self.optimizer = Optimizer(network, config.train)
        self.leaves = leaf_schedule(network, config, ranks, self.clock)
        self.catches_up = self.leaves.fits_to_batch and bool(network.shared_parameters())
        with autocast(ranks.device, config.precision):
            for head in network.heads:
                for tree in head.trees[:1]:
                    tree.warm_up()

    def tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint holds, by name."""
        return stored_tensors(self.network) | self.optimizer.tensors | self.leaves.tensors()

    def run(
        self,
        step: int,
        batches: Sequence[Batch],
        labels: np.ndarray,
        rate: float,
        read: Callable[[Tensor], list[float]] = methodcaller("tolist"),
        measured: int | None = None,
    ) -> StepResult:
        """`batches` are this rank's micro-batches, possibly none; `labels` are all ranks'.

        The first `measured` micro-batches give the features' statistics, or all do.
        """
        # The one moment at which the host waits for a GPU.
        totals = read(self.enqueue(step, batches, labels, rate, measured))
        heads = len(self.network.heads)
        images, norm, *of_parts = totals[heads:]
        head_losses = [loss_sum / max(images, 1) for loss_sum in totals[:heads]]
        loss = float(np.dot(head_losses, self.network.loss_weights))
        if not math.isfinite(loss + norm):
            raise FailedToLearn(
                f"Training diverged at step {step + 1}: the loss or its gradient is not finite."
            )
        parts = [
            Part(name, head, of_part / weight)
            for (name, head, weight, _), of_part in zip(self._parts(), of_parts, strict=True)
        ]
        logged = {
            f"{self.config.head}/{key}/{name}": value
            for name, head in zip(head_names(heads), self.network.heads, strict=True)
            for key, value in head.take_logged().items()
        }
        return StepResult(loss, head_losses, norm, round(images), parts, logged)

    def enqueue(
        self,
        step: int,
        batches: Sequence[Batch],
        labels: np.ndarray,
        rate: float,
        measured: int | None = None,
    ) -> Tensor:
        """The step's work. Gives the heads' summed losses, the images and the gradient's norms."""
        network = self.network.train()
        for number, head in enumerate(network.heads):
            head.activate(random_number(self.config.seed, Purpose.TREES, step, number))
        work = Accumulation(network, self.config, self.ranks, self.clock, step, len(labels))
        own = torch.cat([torch.empty(0, dtype=torch.int64), *(each.labels for each in batches)])
        work.seed_backbone()
        self.leaves.before_step(labels)
        features = self._accumulate(work, batches, own, measured)

        with self.clock("communication"):
            gradients = [gradient_of(parameter) for parameter in network.active_parameters()]
            totals = torch.cat([work.loss_sums, work.loss_sums.new_full((1,), work.images)])
            self.ranks.sum_([totals, *gradients])
            self._average_batch_norm(work.images / totals[-1])

        with self.clock("update"):
            of_parts = [gradient_of(weights).norm() for *_, weights in self._parts()]
            norm = self._rescale(
                gradients, totals.new_full((), len(labels)) / totals[-1].clamp_min(1)
            )
            for head in network.heads:
                head.precondition()
            self.optimizer.step(rate)
            for head in network.heads:
                head.constrain()
        del gradients  # a leaf fit needs their room
        self.leaves.after_update(features, own, step)
        self.leaves.after_step(labels)
        return torch.cat([totals, torch.stack([norm, *of_parts])])

    def _parts(self) -> Iterator[tuple[str, int, float, Tensor]]:
        """The name, head, weight in the loss and weights of each part that trains in this step."""
        network = self.network
        for number, name in enumerate(head_names(len(network.heads))):
            parts = network.heads[number].active_parts()
            if weight := network.loss_weights[number] / len(parts):
                for part, weights in parts.items():
                    yield f"{name}'s {part}", number, weight, weights

    def _accumulate(
        self, work: Accumulation, batches: Sequence[Batch], labels: Tensor, measured: int | None
    ) -> list[Tensor]:
        """This rank's gradient. Gives each head's raw features, if the leaves may need them."""
        network, config, leaves = self.network, self.config, self.leaves
        has_a_penalty = network.heads[0].has_a_penalty
        if not (network.standardizes_by_batch or has_a_penalty or leaves.fits_to_batch):
            work.independent(batches)
            return []
        repeats = config.forest.catch_up_steps_at(work.step) * self.catches_up
        fits_first = leaves.fits_to_batch and config.forest.fit_when == "before"
        # With no more than a micro-batch on each rank, the backbone need not run twice.
        is_small = work.batch_size <= self.ranks.size * config.train.micro_batch_size
        keeps = is_small and network.standardizes_by_batch
        early = batches if has_a_penalty or repeats or fits_first or keeps else batches[:measured]
        first = first_pass(
            network, early, config.precision, self.ranks, self.clock, measured, keeps
        )
        leaves.before_gradient(first, labels, work.step)
        for repeat in range(repeats):
            self._catch_up(work, first, repeat)
        return work.heads_first(batches, first)

    def _catch_up(self, work: Accumulation, first: FirstPass, repeat: int) -> None:
        """Train the drawn splits alone, so that the backbone does not learn from a tree that lags.

        It is a plain step, as long as those that momentum would reach at the full rate.
        """
        train = self.config.train
        work.heads_alone(first, repeat)
        for head in self.network.heads:
            splits = head.active_parameters()
            with self.clock("communication"):
                self.ranks.sum_([gradient_of(each) for each in splits])
            with self.clock("update"), torch.no_grad():
                head.precondition()
                rate = train.lr * head.lr_multiplier / (1 - train.momentum)
                for each in splits:
                    each.sub_(gradient_of(each), alpha=rate).grad = None
                head.constrain()

    def _average_batch_norm(self, share: Tensor) -> None:
        """Keep one set of running statistics, so that every rank holds the same network."""
        if self.ranks.size > 1:
            statistics = [
                buffer.copy_(torch.where(share.isnan(), 1 / self.ranks.size, share) * buffer)
                for norm in self.network.training_norms()
                for buffer in norm.buffers(recurse=False)
                if buffer.is_floating_point()
            ]
            self.ranks.sum_(statistics)

    def _rescale(self, gradients: list[Tensor], for_unreadable: Tensor) -> Tensor:
        """Make up for unreadable images, and clip. Gives the norm before clipping."""
        norm = torch.nn.utils.get_total_norm(gradients) * for_unreadable
        scale = for_unreadable
        if limit := self.config.train.clip_norm:
            scale = scale * (limit / norm).clamp_max(1)
        if not scale.is_cpu or scale != 1:
            torch._foreach_mul_(gradients, scale)
        return norm
