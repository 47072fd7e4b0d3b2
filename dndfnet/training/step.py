"""One step of training: leaves, gradients by accumulation, their sum over the ranks, the update."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dndfnet.config.run import Config
from dndfnet.data.loading import Batch
from dndfnet.errors import UserError
from dndfnet.models.network import Network
from dndfnet.runtime.device import autocast, send, set_determinism
from dndfnet.runtime.ranks import Ranks
from dndfnet.runtime.stopwatch import Stopwatch
from dndfnet.training.leaf_schedules import leaf_schedule
from dndfnet.training.optimizer import Optimizer
from dndfnet.training.randomness import Purpose, dropout, random_number


class Diverged(UserError):
    pass


@dataclass(frozen=True)
class StepResult:
    loss: float  # the heads' losses, weighted and added
    head_losses: list[float]
    gradient_norm: float
    images: int  # that could be read


class Trainer:
    def __init__(self, network: Network, config: Config, ranks: Ranks) -> None:
        self.network, self.config, self.ranks = network, config, ranks
        set_determinism(config.deterministic)
        if config.backbone.compile:
            network.backbone.compile()
        for tree in network.trees[:1]:
            _ = tree.kernels  # a GPU's are checked now, and not in the middle of a step
        self.clock = Stopwatch(ranks.device)
        self.optimizer = Optimizer(network, config.train)
        self.leaves = leaf_schedule(network, config, ranks, self.clock)

    def step(
        self, step: int, batches: Iterable[Batch], labels: np.ndarray, rate: float
    ) -> StepResult:
        """`batches` are this rank's micro-batches, possibly none; `labels` are all ranks'."""
        # The one moment at which the host waits for a GPU.
        *loss_sums, images, norm = self.enqueue(step, batches, labels, rate).tolist()
        head_losses = [loss_sum / max(images, 1) for loss_sum in loss_sums]
        loss = float(np.dot(head_losses, self.network.loss_weights))
        if not math.isfinite(loss + norm):
            raise Diverged(
                f"Training diverged at step {step + 1}: the loss or its gradient is not finite."
            )
        return StepResult(loss, head_losses, norm, round(images))

    def enqueue(
        self, step: int, batches: Iterable[Batch], labels: np.ndarray, rate: float
    ) -> Tensor:
        """The step's work. Gives each head's summed loss, the images and the gradient's norm."""
        network, seed = self.network.train(), self.config.seed
        # For timm backbones that draw random numbers of their own.
        torch.manual_seed(random_number(seed, Purpose.BACKBONE, step, self.ranks.rank))
        for number, head in enumerate(network.heads):
            head.activate(random_number(seed, Purpose.TREES, step, number))

        batches = self.leaves.before_step(batches, labels)

        loss_sums, images = torch.zeros(len(network.heads), device=self.ranks.device), 0
        with ExitStack() as accumulation:
            with self.clock("heads"):
                for head in network.heads:
                    head.accumulate_within(accumulation)
            for batch in batches:
                if count := len(batch.labels):
                    loss_sums += count * self._backward(step, batch, count / len(labels))
                    images += count
            with self.clock("heads"):
                accumulation.close()

        with self.clock("communication"):
            gradients = [_gradient_of(parameter) for parameter in network.active_parameters()]
            totals = torch.cat([loss_sums, loss_sums.new_full((1,), images)])
            self.ranks.sum_([totals, *gradients])
            self._average_batch_norm(images / totals[-1])

        with self.clock("update"):
            norm = self._rescale(
                gradients, totals.new_full((), len(labels)) / totals[-1].clamp_min(1)
            )
            self.optimizer.step(rate)
        self.leaves.after_step(labels)
        return torch.cat([totals, norm[None]])

    def _backward(self, step: int, batch: Batch, share: float) -> Tensor:
        """Add this micro-batch's `share` of the gradient, and return each head's mean loss."""
        network, device, precision = self.network, self.ranks.device, self.config.precision
        with self.clock("loading"):
            images, labels, indices = (send(tensor, device) for tensor in batch[:3])
        with self.clock("backbone"), autocast(device, precision):
            features = network.features(images)

        # Head by head, so that only one forest's gradient of the logits is alive at a time.
        inputs = [each.detach().requires_grad_(each.requires_grad) for each in features]
        losses = []
        with self.clock("heads"):
            for number, head in enumerate(network.heads):
                key = random_number(self.config.seed, Purpose.DROPOUT, step, number)
                with autocast(device, precision):
                    kept = dropout(inputs[number], network.dropout[number], key, indices)
                    loss = head.loss(kept, labels)
                (loss * (network.loss_weights[number] * share)).backward()
                losses.append(loss.detach())

        with self.clock("backbone"):
            trained = [number for number, each in enumerate(features) if each.requires_grad]
            torch.autograd.backward(
                [features[number] for number in trained],
                [_gradient_of(inputs[number]) for number in trained],
            )
        return torch.stack(losses)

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


def _gradient_of(tensor: Tensor) -> Tensor:
    """Zeros on a rank that had no samples, which must still take part in the sum."""
    if tensor.grad is None:
        tensor.grad = torch.zeros_like(tensor)
    return tensor.grad
