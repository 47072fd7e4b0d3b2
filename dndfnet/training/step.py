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
        self.catches_up = bool(network.shared_parameters())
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
    ) -> StepResult:
        """`batches` are this rank's micro-batches, possibly none; `labels` are all ranks'."""
        # The one moment at which the host waits for a GPU.
        totals, heads = read(self.enqueue(step, batches, labels, rate)), len(self.network.heads)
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
        self, step: int, batches: Sequence[Batch], labels: np.ndarray, rate: float
    ) -> Tensor:
        """The step's work. Gives the heads' summed losses, the images and the gradient's norms."""
        network = self.network.train()
        for number, head in enumerate(network.heads):
            head.activate(random_number(self.config.seed, Purpose.TREES, step, number))
        work = Accumulation(network, self.config, self.ranks, self.clock, step, len(labels))
        self._fit_and_accumulate(work, batches, labels)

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

    def _fit_and_accumulate(
        self, work: Accumulation, batches: Sequence[Batch], labels: np.ndarray
    ) -> None:
        network, config = self.network, self.config
        work.seed_backbone()
        self.leaves.before_step(labels)
        needs_the_batch = network.standardizes_by_batch or network.heads[0].has_a_penalty
        if not (needs_the_batch or self.leaves.fits_to_batch):
            work.independent(batches)
            return
        kept_from = self._first_to_keep(batches, len(labels))
        first = first_pass(network, batches, config.precision, self.ranks, self.clock, kept_from)
        if self.leaves.fits_to_batch:
            self.leaves.before_gradient(first, work.step)
            self._catch_up(work, first)
        work.heads_first(batches, first)

    def _first_to_keep(self, batches: Sequence[Batch], samples: int) -> float:
        """From this micro-batch on, activations are kept, so the backbone need not run again.

        They are the last ones, so that the others draw the same random numbers both times.
        """
        network, train = self.network, self.config.train
        if not network.shared_parameters():
            return math.inf
        is_alone = (
            network.standardizes_by_batch and samples <= self.ranks.size * train.micro_batch_size
        )
        kept = int(
            (np.cumsum([len(each.labels) for each in batches[::-1]]) <= train.kept_samples).sum()
        )
        if is_alone or kept == len(batches):
            return 0
        # Batch norm's running statistics must meet the micro-batches in their order.
        return math.inf if network.training_norms() else len(batches) - kept

    def _catch_up(self, work: Accumulation, first: FirstPass) -> None:
        """Train the drawn splits alone, so that the backbone does not learn from a tree that lags.

        These are plain steps, as long as those that momentum would reach at the full rate.
        """
        network, train = self.network, self.config.train
        steps = self.config.forest.catch_up_steps_at(work.step)
        for repeat in range(steps if self.catches_up else 0):
            work.heads_alone(first, repeat)
            for head in network.heads:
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
