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
from dndfnet.runtime.device import autocast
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
        self.clock = Stopwatch(ranks.device)
        self.optimizer = Optimizer(network, config.train)
        self.leaves = leaf_schedule(network, config, ranks, self.clock)

    def step(
        self, step: int, batches: Iterable[Batch], labels: np.ndarray, rate: float
    ) -> StepResult:
        """`batches` are this rank's micro-batches, possibly none; `labels` are all ranks'."""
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
                    accumulation.enter_context(head.accumulating())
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
            result = self._checked(step, totals, gradients, len(labels))
            self.optimizer.step(rate)
        self.leaves.after_step(labels)
        return result

    def _backward(self, step: int, batch: Batch, share: float) -> Tensor:
        """Add this micro-batch's `share` of the gradient, and return each head's mean loss."""
        network, device, precision = self.network, self.ranks.device, self.config.precision
        with self.clock("loading"):
            images, labels, indices = (tensor.to(device) for tensor in batch[:3])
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

    def _checked(
        self, step: int, totals: Tensor, gradients: list[Tensor], planned_images: int
    ) -> StepResult:
        """Stop if anything is not finite. Otherwise clip, and make up for unreadable images."""
        norm = torch.nn.utils.get_total_norm(gradients)
        *loss_sums, images, norm_value = torch.cat([totals, norm[None]]).tolist()
        head_losses = [loss_sum / max(images, 1) for loss_sum in loss_sums]
        loss = float(np.dot(head_losses, self.network.loss_weights))
        if not math.isfinite(loss + norm_value):
            raise Diverged(
                f"Training diverged at step {step + 1}: the loss or its gradient is not finite."
            )
        scale = planned_images / max(images, 1)
        gradient_norm = norm_value * scale
        if (limit := self.config.train.clip_norm) and gradient_norm > limit:
            scale *= limit / gradient_norm
        if scale != 1:
            for gradient in gradients:
                gradient.mul_(scale)
        return StepResult(loss, head_losses, gradient_norm, round(images))


def _gradient_of(tensor: Tensor) -> Tensor:
    """Zeros on a rank that had no samples, which must still take part in the sum."""
    if tensor.grad is None:
        tensor.grad = torch.zeros_like(tensor)
    return tensor.grad
