"""The update of a network's weights, and the rate at each step."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from dndfnet.config.training import TrainConfig
from dndfnet.models.network import Network
from dndfnet.runtime.optimizers import OPTIMIZERS, state_layout

_MOST_DECAY = 10  # times train.weight_decay, so that a step on a tiny set cannot overshoot zero


def learning_rate(config: TrainConfig, step: int, steps_per_epoch: int) -> float:
    warmup = config.warmup * steps_per_epoch
    if step + 1 < warmup:
        return config.lr * (step + 1) / warmup
    if config.schedule == "step":
        return config.lr * config.step_factor ** (step // steps_per_epoch // config.step_epochs)
    if config.schedule == "constant" or step <= warmup:
        return config.lr
    done = (step - warmup) / (config.epochs * steps_per_epoch - warmup)
    if config.schedule == "sqrt":
        return config.lr * math.sqrt(1 - done)
    return config.lr * (1 + math.cos(math.pi * done)) / 2


class Optimizer:
    """A parameter without a gradient is skipped whole, so an idle tree does not move."""

    def __init__(self, network: Network, config: TrainConfig) -> None:
        self._config = config
        trained = {name: p for name, p in network.named_parameters() if p.requires_grad}
        multipliers = dict.fromkeys(network.backbone.parameters(), network.backbone_lr_multiplier)
        for head in network.heads:
            multipliers |= dict.fromkeys(head.parameters(), head.lr_multiplier)
        # Fitted leaves are not drawn toward the uniform distribution, so nor are trained ones.
        spared = ("leaf_logits",) if config.decay_biases else ("leaf_logits", "bias")
        groups = defaultdict(list)
        for name, parameter in trained.items():
            multiplier = multipliers.get(parameter, 1.0)
            if name.endswith("bias"):
                multiplier *= config.bias_lr_multiplier
            decays = not name.endswith(spared)
            groups[multiplier, decays].append(parameter)
        self._optimizer = OPTIMIZERS[config.optimizer](
            [
                {"params": parameters, "multiplier": multiplier, "decays": decays}
                for (multiplier, decays), parameters in groups.items()
            ],
            config.momentum,
        )
        self._set_decay(config.weight_decay)
        # Allocated now, so that a run that is too big fails at once and not at the 30th tree.
        self.tensors: dict[str, Tensor] = {}  # by their names in a checkpoint
        for key, is_large in state_layout(config).items():
            group = "momentum" if key == "momentum_buffer" else f"optimizer/{key}"
            for name, parameter in trained.items():
                zeros = torch.zeros_like(parameter) if is_large else parameter.new_zeros(())
                self._optimizer.state[parameter][key] = zeros
                self.tensors[f"{group}/{name}"] = zeros

    def suit_decay_to(self, samples: int) -> None:
        """A fixed prior on the weights counts for less against the mean loss of more samples."""
        share = min(_MOST_DECAY, (self._config.weight_decay_samples or samples) / samples)
        self._set_decay(share * self._config.weight_decay)

    def _set_decay(self, decay: float) -> None:
        for group in self._optimizer.param_groups:
            # Dividing keeps the shrinkage per step the same in every group.
            group["weight_decay"] = decay / group["multiplier"] if group["decays"] else 0.0

    def step(self, rate: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = rate * group["multiplier"]
        self._optimizer.step()
        self._optimizer.zero_grad()
