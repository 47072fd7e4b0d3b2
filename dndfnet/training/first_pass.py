"""A pass through the backbone alone, for whatever needs features ahead of the gradient."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dndfnet.data.loading import Batch
from dndfnet.models.network import Network
from dndfnet.runtime.device import autocast, send
from dndfnet.runtime.distributed import Ranks
from dndfnet.runtime.stopwatch import Stopwatch
from dndfnet.training.feature_statistics import set_statistics


class Samples(NamedTuple):
    """Some samples of a first pass, as one head takes them."""

    rows: Tensor  # their places in the first pass
    features: Tensor  # a copy, not yet standardized
    labels: Tensor
    indices: Tensor  # their places in the training set, which decide their dropout


@dataclass(frozen=True)
class FirstPass:
    """What a first pass has found on this rank."""

    features: list[Tensor]  # of each head; at least float32, and not yet standardized
    labels: Tensor  # on the host, as are the samples' indices
    indices: Tensor
    sizes: list[int]  # of the micro-batches
    measured: int  # how many of those, from the first on, the statistics were set from
    measured_samples: Tensor | None  # how many samples that is, on all ranks
    graphs: list[list[Tensor]]  # each micro-batch's features, if their activations were kept

    def in_micro_batches(self, head: int) -> Iterator[Samples]:
        for rows in torch.arange(len(self.labels)).split(self.sizes):
            if len(rows):
                yield self._samples(head, rows)

    def in_class_order(self, head: int, size: int) -> Iterator[Samples]:
        """Yields `size` samples at a time. Their labels stay on the host."""
        for rows in self.labels.argsort(stable=True).split(size):
            if len(rows):
                yield self._samples(head, rows)._replace(labels=self.labels[rows])

    def _samples(self, head: int, rows: Tensor) -> Samples:
        features = self.features[head]
        in_one_copy = torch.stack([rows, self.labels[rows], self.indices[rows]])
        rows, labels, indices = send(in_one_copy, features.device)
        return Samples(rows, features.index_select(0, rows), labels, indices)


def first_pass(
    network: Network,
    batches: Iterable[Batch],
    precision: str,
    ranks: Ranks,
    clock: Stopwatch,
    *,
    measured: int | None = None,
    keeps_graphs: bool = False,
) -> FirstPass:
    """Finds the features of `batches`, and sets the statistics from the first `measured`, or all.

    If it `keeps_graphs`, this is the training pass too.
    """
    device = ranks.device
    network.ensure_training()
    encode = network.raw_features if keeps_graphs else network.features_for_leaves
    no_features = [torch.empty(0, width, device=device) for width in network.widths]
    micro_batches, graphs, labels, indices = [], [], [], []
    for batch in batches:
        features = no_features
        if len(batch.labels):
            with clock("backbone"), autocast(device, precision):
                features = [_widened(raw) for raw in encode(send(batch.images, device))]
        if keeps_graphs:
            graphs.append(features)
        micro_batches.append([raw.detach() for raw in features])
        labels.append(batch.labels)
        indices.append(batch.indices)

    for_statistics = micro_batches[:measured]
    measured_samples = None
    if network.passes.standardizes_by_batch:
        with clock("communication"):
            measured_samples = set_statistics(network, for_statistics, ranks)
    return FirstPass(
        features=[torch.cat(of_head) for of_head in zip(no_features, *micro_batches, strict=True)],
        labels=_joined(labels),
        indices=_joined(indices),
        sizes=[len(part) for part in labels],
        measured=len(for_statistics),
        measured_samples=measured_samples,
        graphs=graphs,
    )


def labels_of(batches: Iterable[Batch]) -> Tensor:
    return _joined([batch.labels for batch in batches])


def _joined(numbers: list[Tensor]) -> Tensor:
    """A rank may have no micro-batch, and torch.cat takes no empty list."""
    return torch.cat(numbers) if numbers else torch.empty(0, dtype=torch.int64)


def _widened(features: Tensor) -> Tensor:
    return features.to(torch.promote_types(features.dtype, torch.float32))
