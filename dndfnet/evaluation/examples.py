"""A few images for the report, each with its likeliest path through one tree."""

import base64
import io
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dndfnet.config.run import Config
from dndfnet.data.loading import Request, load
from dndfnet.data.sets import ImageSet
from dndfnet.forest.tree import Tree
from dndfnet.models.classifier import Classifier

_EXAMPLES = 6
_THUMBNAIL_PIXELS = 160


@torch.no_grad()
def examples(
    network: Classifier, config: Config, images: ImageSet, device: torch.device
) -> list[dict[str, Any]]:
    """Evenly spaced through the set, so that they are not picked to flatter."""
    if images.vectors:
        return []
    chosen = np.unique((2 * np.arange(_EXAMPLES) + 1) * len(images) // (2 * _EXAMPLES))
    with load(images, [Request(0, chosen)], config.data, view="eval", device=device) as batches:
        batch = next(batches)
    found: list[dict[str, Any]] = [
        {"index": index, "jpeg": _thumbnail(pixels), "path": None}
        for index, pixels in zip(batch.indices.tolist(), batch.images, strict=True)
    ]
    if found and (trees := network.heads[-1].trees):
        features = network.features(batch.images.to(device))[-1]
        logits = trees[0].logits(trees[0].splits.inputs(features), trees[0].splits.matrix())
        for example, f in zip(found, logits[:, : len(trees[0].splits.bias)], strict=True):
            example["path"] = likeliest_path(trees[0], f) if f.isfinite().all() else None
    return found


def likeliest_path(tree: Tree, logits: Tensor) -> dict[str, Any]:
    """The leaf with the greatest μ for one sample, and each turn's probability on the way."""
    mu = tree.kernels.route(logits[None])[0]
    reach, leaf = float(mu.max()), int(mu.argmax())
    turns = []
    for level in range(len(logits).bit_length()):
        width = 2**level
        left = logits[width - 1 + leaf % width].sigmoid().item()
        turns.append(("right", 1 - left) if leaf >> level & 1 else ("left", left))
    share, label = (value.item() for value in tree.leaves[:, leaf].max(0))
    return {"turns": turns, "leaf": leaf, "reach": reach, "label": label, "share": share}


def _thumbnail(pixels: Tensor) -> str:
    picture, file = Image.fromarray(pixels.numpy()), io.BytesIO()
    picture.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    picture.save(file, "JPEG", quality=92)
    return base64.b64encode(file.getvalue()).decode()
