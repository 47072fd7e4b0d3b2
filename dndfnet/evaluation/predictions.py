"""Class probabilities for a set of images, a block at a time, so that memory stays flat."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dndfnet.config.run import Config
from dndfnet.data.loading import Request, Unreadable, load
from dndfnet.data.sets import ImageSet
from dndfnet.forest.tree import Watcher
from dndfnet.models.classifier import Classifier
from dndfnet.runtime.device import autocast
from dndfnet.runtime.progress import progress
from dndfnet.runtime.ranks import Ranks

# A tree's dense matrix is built once a block, so a block spans several micro-batches.
MICRO_BATCHES_A_BLOCK = 4


@dataclass
class Block:
    indices: np.ndarray  # of the readable images
    heads: np.ndarray  # [images, heads, classes]
    by_forest_size: np.ndarray  # [images, sizes, classes]: the prediction from the first trees
    unreadable: list[Unreadable]


def forest_sizes(config: Config) -> list[int]:
    """The numbers of trees a forest at which the error is reported: at most ten."""
    trees = config.forest.trees if config.head == "forest" else 0
    sizes = range(1, trees + 1) if trees <= 10 else np.geomspace(1, trees, 10).round()
    return sorted(set(map(int, sizes)))


def predict(
    network: Classifier,
    config: Config,
    images: ImageSet,
    ranks: Ranks,
    *,
    crops: int = 1,
    watcher: Watcher | None = None,
) -> Iterator[Block]:
    """This rank's blocks. Their bounds ignore the number of ranks, and so do the results."""
    micro_batch = max(1, config.train.micro_batch_size // crops)
    size = micro_batch * MICRO_BATCHES_A_BLOCK
    starts = range(0, len(images), size)[ranks.rank :: ranks.size]
    requests = (Request(0, np.arange(start, min(start + size, len(images)))) for start in starts)
    with (
        load(
            images,
            requests,
            config.data,
            view="ten_crop" if crops == 10 else "eval",
            device=ranks.device,
        ) as batches,
        progress("block", 0, len(starts)) as scoring,
    ):
        for done, batch in enumerate(batches, 1):
            views = batch.images.flatten(0, -4).to(ranks.device)
            heads, by_size = (
                each.unflatten(0, (-1, crops)).mean(1).cpu().numpy()
                for each in block_probabilities(
                    network, config, views, len(images.classes), watcher
                )
            )
            yield Block(batch.indices.numpy(), heads, by_size, batch.unreadable)
            scoring.reach(done, "scoring")


@torch.no_grad()
def block_probabilities(
    network: Classifier, config: Config, views: Tensor, classes: int, watcher: Watcher | None = None
) -> tuple[Tensor, Tensor]:
    """`Block.heads` and `Block.by_forest_size` of some images."""
    sizes = forest_sizes(config)
    heads = torch.zeros(len(views), len(network.heads), classes, device=views.device)
    by_size = torch.zeros(len(views), len(sizes), classes, device=views.device)
    if not len(views):
        return heads, by_size
    with autocast(views.device, config.precision):
        parts = [network.features(part) for part in views.split(config.train.micro_batch_size)]
        for number, (head, vote) in enumerate(zip(network.heads, network.votes, strict=True)):
            features = torch.cat([part[number] for part in parts])
            total = heads[:, number]
            for count, member in enumerate(head.members(features, watcher), 1):
                total += member
                if count in sizes:
                    by_size[:, sizes.index(count)] += total * (vote / count)
            total /= count
    return heads, by_size
