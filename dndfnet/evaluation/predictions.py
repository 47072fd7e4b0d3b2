"""Class probabilities for a set of images, a block at a time, so that memory stays flat."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dndfnet.config.run import Config
from dndfnet.data.loading import Request, Unreadable, load
from dndfnet.data.sampler import even_share
from dndfnet.data.splits import Dataset
from dndfnet.forest.tree import Watcher
from dndfnet.models.classifier import Classifier, Votes
from dndfnet.runtime.device import autocast, send
from dndfnet.runtime.distributed import Ranks
from dndfnet.runtime.progress import progress

# A tree's dense matrix is built once a block, so a block spans several micro-batches.
MICRO_BATCHES_A_BLOCK = 4


@dataclass
class Block:
    indices: np.ndarray  # of the readable images
    heads: np.ndarray  # [images, heads, classes]
    by_forest_size: np.ndarray  # [images, sizes, classes]: the prediction from the first trees
    unreadable: list[Unreadable]


def predict(
    network: Classifier,
    config: Config,
    images: Dataset,
    ranks: Ranks,
    *,
    crops: int = 1,
    watcher: Watcher | None = None,
    in_even_shares: bool = False,
) -> Iterator[Block]:
    """Yields this rank's blocks.

    Their bounds ignore the number of ranks, and so do the results, to the last bit. A small set
    may then have fewer blocks than there are ranks. With `in_even_shares` no rank is idle, and the
    rounding depends on their number.
    """
    micro_batch = max(1, config.train.micro_batch_size // crops)
    size = micro_batch * MICRO_BATCHES_A_BLOCK
    if in_even_shares:
        first, stop = even_share(len(images), ranks.rank, ranks.size)
        starts = range(first, stop, size)
    else:
        stop = len(images)
        starts = range(0, stop, size)[ranks.rank :: ranks.size]
    requests = (Request(0, np.arange(start, min(start + size, stop))) for start in starts)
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
            views = batch.images.flatten(0, 1) if crops > 1 else batch.images
            views = send(views, ranks.device)
            votes = block_votes(network, config, views, len(images.classes), watcher)
            # Joined, so that the host waits for a GPU once a block.
            joined = torch.cat(votes, dim=1).unflatten(0, (-1, crops)).mean(1).cpu().numpy()
            heads, by_size = np.split(joined, [len(network.heads)], axis=1)
            yield Block(batch.indices.numpy(), heads, by_size, batch.unreadable)
            scoring.reach(done, "scoring")


@torch.no_grad()
def block_votes(
    network: Classifier, config: Config, views: Tensor, classes: int, watcher: Watcher | None = None
) -> Votes:
    if not len(views):  # all were unreadable
        shapes = (len(network.heads), classes), (len(network.sizes), classes)
        return Votes(*(torch.zeros(0, *shape) for shape in shapes))
    with autocast(views.device, config.precision):
        return network.all_votes(views, watcher, config.train.micro_batch_size)
