"""One step of training, in the order of reference.py, but in micro-batches and on several ranks."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import methodcaller
from typing import NamedTuple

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
from dndfnet.training.first_pass import FirstPass, first_pass, labels_of
from dndfnet.training.gradients import Accumulation, gradient_of
from dndfnet.training.leaf_schedules import RankSamples, leaf_schedule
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


class _ActivePart(NamedTuple):
    name: str
    head: int
    loss_weight: float
    weights: Tensor


class TrainingStep:
    """The network with all that a step needs: its pass plan, optimiser, leaf schedule and clock."""

    def __init__(self, network: Network, config: Config, ranks: Ranks) -> None:
        self.network = network
        self.config = config
        self.ranks = ranks
        set_determinism(config.deterministic)
        if config.backbone.compile:
            network.backbone.compile()
        self.plan = network.passes
        self.clock = Stopwatch(ranks.device)
        self.optimizer = Optimizer(network, config.train)
        self.leaves = leaf_schedule(network, config, ranks, self.clock)
        with autocast(ranks.device, config.precision):
            for head in network.heads:
                if head.trees:
                    head.trees[0].warm_up()  # a forest's trees all need the same kernels

    def tensors(self) -> dict[str, Tensor]:
        """Returns all that a checkpoint holds, by name."""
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
        """Takes one step, and waits for its result.

        Args:
            step: Its number, from 0.
            batches: This rank's micro-batches, possibly none.
            labels: Those of the whole batch, on all ranks.
            rate: The learning rate.
            read: Fetches the step's figures from the device. The host waits for a GPU there.
            measured: How many of `batches`, from the first on, give the features' statistics.
                With None, all do.
        """
        figures = read(self.enqueue(step, batches, labels, rate, measured))
        heads = len(self.network.heads)
        images, norm, *part_norms = figures[heads:]
        head_losses = [loss_sum / max(images, 1) for loss_sum in figures[:heads]]
        loss = float(np.dot(head_losses, self.network.loss_weights))
        if not math.isfinite(loss + norm):
            raise FailedToLearn(
                f"Training diverged at step {step + 1}: the loss or its gradient is not finite."
            )
        parts = [
            Part(part.name, part.head, part_norm / part.loss_weight)
            for part, part_norm in zip(self._parts(), part_norms, strict=True)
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
        """Gives the device the step's work. The numbered stages are those of reference.py.

        Returns each head's summed loss, the number of images, and the gradient's norm before
        clipping: in all, and then in each active part.
        """
        network, config, ranks = self.network.ensure_training(), self.config, self.ranks
        most_a_rank = math.ceil(len(labels) / ranks.size)
        passes = self.plan.of_step(step, most_a_rank, config.train.micro_batch_size)
        rank_samples = RankSamples(labels_of(batches), leading=len(labels_of(batches[:measured])))
        accumulation = Accumulation(network, config, ranks, self.clock, step, len(labels))
        accumulation.seed_backbone()

        # 1. Draw the trees that train in this step.
        for number, head in enumerate(network.heads):
            head.activate(random_number(config.seed, Purpose.TREES, step, number))
        self.leaves.before_step(labels)

        if passes.first_pass == "none":
            # 2 and 4 at once, since nothing needs any features ahead of the gradient.
            accumulation.add_in_one_pass(batches)
            features = []
        else:
            # 2. The first pass gives the features that are needed early, and their statistics.
            first = first_pass(
                network,
                batches if passes.first_pass == "all" else batches[:measured],
                config.precision,
                ranks,
                self.clock,
                measured=measured,
                keeps_graphs=passes.keeps_graphs,
            )
            # 3. Fit the leaves, if that comes before the update. Then young trees catch up.
            self.leaves.before_gradient(first, rank_samples, step)
            for repeat in range(passes.catch_up_steps):
                self._catch_up(accumulation, first, repeat)
            # 4. The gradient of this rank's samples.
            features = accumulation.add_after_first_pass(batches, first)
            del first  # the update and a leaf fit need its room
        gradients = [gradient_of(parameter) for parameter in network.active_parameters()]
        totals = self._sum_over_ranks(accumulation, gradients)

        # 5. Update the backbone and the active parts. Then fit the leaves, if that comes after.
        norms = self._update(gradients, rate, batch_size=len(labels), readable=totals[-1])
        del gradients  # a leaf fit needs their room
        self.leaves.after_update(features, rank_samples, step)
        self.leaves.after_step(labels)
        return torch.cat([totals, norms])

    def _catch_up(self, accumulation: Accumulation, first: FirstPass, repeat: int) -> None:
        """Trains the drawn splits alone, so that the backbone does not learn from a tree that lags.

        It is a plain step, as long as those that momentum would reach at the full rate.
        """
        train = self.config.train
        accumulation.add_for_heads_alone(first, repeat)
        for head in self.network.heads:
            parameters = head.active_parameters()
            with self.clock("communication"):
                self.ranks.sum_([gradient_of(parameter) for parameter in parameters])
            with self.clock("update"), torch.no_grad():
                head.precondition()
                rate = train.lr * head.lr_multiplier / (1 - train.momentum)
                for parameter in parameters:
                    parameter.sub_(gradient_of(parameter), alpha=rate)
                    parameter.grad = None
                head.constrain()

    def _sum_over_ranks(self, accumulation: Accumulation, gradients: list[Tensor]) -> Tensor:
        """All-reduces the gradient. Returns each head's summed loss, and the number of images."""
        with self.clock("communication"):
            images = accumulation.loss_sums.new_full((1,), accumulation.images)
            totals = torch.cat([accumulation.loss_sums, images])
            self.ranks.sum_([totals, *gradients])
            if self.ranks.size > 1:
                self._average_batch_norm(rank_share=accumulation.images / totals[-1])
        return totals

    def _average_batch_norm(self, rank_share: Tensor) -> None:
        """Keeps one set of running statistics, so that every rank holds the same network."""
        statistics = [
            buffer
            for norm in self.network.training_norms()
            for buffer in norm.buffers(recurse=False)
            if buffer.is_floating_point()
        ]
        rank_share = rank_share.nan_to_num(1 / self.ranks.size)  # if no rank had an image
        for buffer in statistics:
            buffer.mul_(rank_share)
        self.ranks.sum_(statistics)

    def _update(
        self, gradients: list[Tensor], rate: float, batch_size: int, readable: Tensor
    ) -> Tensor:
        """Clips the gradient and takes the optimiser's step. Returns the norms before clipping."""
        with self.clock("update"):
            part_norms = [gradient_of(part.weights).norm() for part in self._parts()]
            # Each sample's loss was divided by the batch size, which counts unreadable images too.
            scale = readable.new_full((), batch_size) / readable.clamp_min(1)
            norm = torch.nn.utils.get_total_norm(gradients) * scale
            if limit := self.config.train.clip_norm:
                scale = scale * (limit / norm).clamp_max(1)
            if not scale.is_cpu or scale != 1:  # reading it from a GPU would cost a wait
                torch._foreach_mul_(gradients, scale)
            for head in self.network.heads:
                head.precondition()
            self.optimizer.step(rate)
            for head in self.network.heads:
                head.constrain()
        return torch.stack([norm, *part_norms])

    def _parts(self) -> list[_ActivePart]:
        """Lists the trees, or whole heads, that train in this step."""
        network, parts = self.network, []
        for number, head_name in enumerate(head_names(len(network.heads))):
            if not network.loss_weights[number]:
                continue
            active = network.heads[number].active_parts()
            loss_weight = network.loss_weights[number] / len(active)
            for name, weights in active.items():
                parts.append(_ActivePart(f"{head_name}'s {name}", number, loss_weight, weights))
        return parts
