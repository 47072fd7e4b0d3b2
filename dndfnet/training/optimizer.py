"""SGD with momentum, and its rate at each step."""

import math

import torch
from torch import Tensor

from dndfnet.config.training import TrainConfig
from dndfnet.models.network import Network


def learning_rate(config: TrainConfig, step: int, steps_per_epoch: int) -> float:
    warmup = config.warmup_epochs * steps_per_epoch
    if step + 1 < warmup:
        return config.lr * (step + 1) / warmup
    if config.schedule == "step":
        return config.lr * config.step_factor ** (step // steps_per_epoch // config.step_epochs)
    if config.schedule == "cosine" and step > warmup:
        done = (step - warmup) / (config.epochs * steps_per_epoch - warmup)
        return config.lr * (1 + math.cos(math.pi * done)) / 2
    return config.lr


class Optimizer:
    """A parameter without a gradient is skipped whole, so an idle tree does not move."""

    def __init__(self, network: Network, config: TrainConfig) -> None:
        groups = [(network.shared_parameters(), 1.0)]
        groups += [(list(head.parameters()), head.lr_multiplier) for head in network.heads]
        self._sgd = torch.optim.SGD(
            [
                # Dividing keeps the shrinkage per step the same in every group.
                {"params": own, "multiplier": factor, "weight_decay": config.weight_decay / factor}
                for own, factor in groups
            ],
            momentum=config.momentum,
            fused=True,  # one pass over the splits, where the default makes four
        )
        # Allocated now, so that a run that is too big fails at once and not at the 30th tree.
        self.momentum: dict[str, Tensor] = {}
        for name, parameter in network.named_parameters():
            if parameter.requires_grad and config.momentum:
                self.momentum[name] = torch.zeros_like(parameter)
                self._sgd.state[parameter]["momentum_buffer"] = self.momentum[name]

    def step(self, rate: float) -> None:
        for group in self._sgd.param_groups:
            group["lr"] = rate * group["multiplier"]
        self._sgd.step()
        self._sgd.zero_grad()
