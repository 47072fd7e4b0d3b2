"""Centring and scaling a head's features.

A split is linear in its inputs, so this changes how it trains and not what it can express.
Without it the features share a mean several times their spread, along which a split saturates
for all images at once; docs/method.md has the account.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_EPSILON = 1e-5


class Standardizer(nn.Module):
    """z = (x − mean) / deviation, by statistics that training sets from outside."""

    mean: Tensor
    variance: Tensor

    def __init__(self, width: int, learnt: bool) -> None:
        """`learnt` says whether training changes the features."""
        super().__init__()
        self.learnt = learnt
        self.register_buffer("mean", torch.zeros(width))
        # Data may come at any scale, whose square can lie outside float32's range.
        self.register_buffer("variance", torch.ones(width, dtype=None if learnt else torch.float64))

    def forward(self, features: Tensor) -> Tensor:
        if self.learnt:
            # Halfway to the layer's mean, so that a ReLU that seldom fires is not blown up.
            variance = (self.variance + self.variance.mean()) / 2 + _EPSILON
        else:
            variance = self.variance.masked_fill(self.variance == 0, 1)
        return (features - self.mean) * variance.rsqrt().to(self.mean.dtype)

    @contextmanager
    def differentiable(self) -> Iterator[list[Tensor]]:
        """Yields ∂L/∂mean and ∂L/∂variance, to which each backward pass inside adds."""
        plain = self.mean, self.variance
        self.mean, self.variance = (each.clone().requires_grad_() for each in plain)
        gradients = [torch.zeros_like(each) for each in plain]
        self.mean.grad, self.variance.grad = gradients
        try:
            yield gradients
        finally:
            self.mean, self.variance = plain

    def through_statistics(self, features: Tensor, gradients: list[Tensor], n: Tensor) -> Tensor:
        """The part of ∂L/∂x that is due to x being one of the `n` samples that were measured.

        ∂mean/∂x = 1/n and ∂variance/∂x = 2 (x − mean)/n.
        """
        of_mean, of_variance = gradients
        return (of_mean + 2 * of_variance * (features - self.mean)) / n
