"""From a model and image files to their likeliest classes."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from dndfnet.data.decoding.batches import in_requests
from dndfnet.data.loading import load
from dndfnet.data.splits import Dataset
from dndfnet.inference.model import Model
from dndfnet.reports.explanations import card
from dndfnet.reports.predictions import Guess

log = logging.getLogger(__name__)


def predict(
    model: Model, images: Dataset, device: torch.device, k: int, explain: bool
) -> Iterator[tuple[str, list[Guess], Any]]:
    """For each readable image: its name, its classes, and its card if it is to be explained."""
    data = model.config.data.model_copy(update={"loader": "torch", "workers": 0, "as_viewed": True})
    requests = in_requests(np.arange(len(images)), model.config.train.micro_batch_size)
    with load(images, requests, data, view="eval") as batches:
        for batch in batches:
            for image in batch.unreadable:
                log.warning(f"{image.name} is unreadable: {image.reason}")
            if not len(batch.indices):
                continue
            pixels = batch.images.to(device).permute(0, 3, 1, 2)
            ranked = model(pixels).exp().sort(descending=True, stable=True)
            shares, labels = (each[:, :k].tolist() for each in ranked)
            why = model.explain(pixels) if explain else None
            for row, file in enumerate(map(images.name, batch.indices.tolist())):
                top = zip(labels[row], shares[row], strict=True)
                guesses = [Guess(model.classes[c], model.class_names[c], s) for c, s in top]
                explanation = card(model, file, batch.images[row], why[row], k) if why else None
                yield file, guesses, explanation
