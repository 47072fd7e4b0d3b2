"""Batches of tensors, for the samples and in the order that the caller asks for."""

import importlib.util
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import numpy as np
import torch

from dndfnet import outages
from dndfnet.config.data import DataConfig
from dndfnet.data.dataset import Dataset, Vectors
from dndfnet.data.decoding.batches import (
    Batcher,
    Decoder,
    Rendered,
    Request,
    Unreadable,
    default_decoder,
    readable_only,
)
from dndfnet.data.decoding.crops import View
from dndfnet.data.decoding.views import ViewName, require_view, view_of
from dndfnet.errors import UserError

_CPU = torch.device("cpu")


class Batch(NamedTuple):
    images: torch.Tensor  # uint8, [n, H, W, 3], or [n, 10, H, W, 3] for ten crops; or vectors
    labels: torch.Tensor
    indices: torch.Tensor
    unreadable: list[Unreadable]  # asked for, but absent from the tensors


def check_loader(config: DataConfig) -> None:
    if config.loader == "dali" and not (
        importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali")
    ):
        raise UserError(
            "data.loader=dali needs NVIDIA DALI, which is not installed. In dndfnet's folder run "
            "pip install '.[dali-cuda13]' (or '.[dali-cuda12]' for CUDA 12), "
            "or use data.loader=torch."
        )


def try_loader(images: Dataset, config: DataConfig, device: torch.device) -> None:
    check_loader(config)
    if config.loader == "dali" and not (images.pixels or images.vectors):
        from dndfnet.data.decoding.dali_loader import try_dali

        try_dali(view_of(config, "eval"), _gpu_number(device))


@contextmanager
def load(
    images: Dataset,
    requests: Iterable[Request],
    config: DataConfig,
    *,
    view: ViewName,
    seed: int = 0,
    device: torch.device = _CPU,
    ahead: int = 0,
) -> Iterator[Iterator[Batch]]:
    """One batch for each request, in order and in host memory.

    `requests` is read a few ahead of the batches, or `ahead` if that is more. Crops and flips
    depend only on the seed, the request's epoch and the image's index. DALI decodes on `device` if
    that is a GPU.
    """

    def as_tensors(rendered: Rendered) -> Batch:
        arrays = rendered.pixels, images.labels[rendered.indices], rendered.indices
        pixels, labels, indices = map(torch.from_numpy, arrays)
        return Batch(pixels, labels, indices, rendered.unreadable)

    if vectors := images.vectors:
        yield (as_tensors(_taken(images, vectors, request)) for request in requests)
        return
    check_loader(config)
    require_view(images, config, view)
    crops = view_of(config, view)
    are_unlabelled = not images.classes  # they are only predicted, so nothing is stored of them
    batcher = Batcher(images, crops, crops.shape, seed, ahead, skips_denied=are_unlabelled)
    with (
        _decoder(images, config, crops, device) as decoder,
        batcher.batches(requests, decoder) as batches,
    ):
        yield map(as_tensors, batches)


def _taken(images: Dataset, vectors: Vectors, request: Request) -> Rendered:
    indices = np.array(request.indices, dtype=np.int64)
    rows, known = images.rows[indices], vectors.unreadable
    places = zip(indices.tolist(), vectors.positions[rows].tolist(), strict=True)
    failures = {index: known[position] for index, position in places if position in known}
    return readable_only(images, indices, outages.patiently(lambda: vectors.take(rows)), failures)


def _decoder(
    images: Dataset, config: DataConfig, view: View, device: torch.device
) -> AbstractContextManager[Decoder]:
    if config.loader == "torch" or images.pixels:
        return default_decoder(images, config.workers)

    from dndfnet.data.decoding.dali_loader import dali_decoder

    return dali_decoder(view, config.workers, _gpu_number(device))


def _gpu_number(device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    return torch.cuda.current_device() if device.index is None else device.index
