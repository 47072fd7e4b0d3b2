"""One network on one set of images. Training and eval.py both score through here."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from dndfnet.config.run import Config
from dndfnet.data.splits import Dataset
from dndfnet.errors import counted
from dndfnet.evaluation.predictions import Block, predict
from dndfnet.evaluation.tally import Scores, tally
from dndfnet.evaluation.tree_use import TreeUse
from dndfnet.models.classifier import Classifier
from dndfnet.runtime.distributed import Ranks

log = logging.getLogger(__name__)


def score(
    network: Classifier,
    config: Config,
    images: Dataset,
    ranks: Ranks,
    crops: int = 1,
    tap: Callable[[Iterator[Block]], Iterator[Block]] = iter,
    among: np.ndarray | None = None,
    in_even_shares: bool = False,
) -> tuple[Scores, TreeUse]:
    """The blocks of probabilities pass through `tap`, where an ensemble can keep them.

    With a mask `among`, each head predicts as if only those classes existed. With
    `in_even_shares`, every rank gets as many images, as `predict` explains.
    """
    use = TreeUse(network.trees, ranks.device)
    blocks = predict(
        network.eval(),
        config,
        images,
        ranks,
        crops=crops,
        watcher=use,
        in_even_shares=in_even_shares,
    )
    if among is not None:
        blocks = (_among(block, among) for block in blocks)
    result = tally(
        tap(ranks.all_or_none(blocks)),
        images.labels,
        classes=len(images.classes),
        heads=len(network.heads),
        sizes=network.sizes,
        predict=config.network.predict,
        ranks=ranks,
    )
    use.sum_over(ranks)
    warn_about_unreadable(result)
    if unusable := int((result.prediction.tied == 0).sum()) - len(result.unreadable):
        log.warning(f"The prediction is NaN for {counted(unusable, 'image')}. A NaN is an error.")
    return result, use


def _among(block: Block, classes: np.ndarray) -> Block:
    def renormalised(probabilities: np.ndarray) -> np.ndarray:
        kept = np.where(classes, np.maximum(probabilities, np.finfo(np.float32).tiny), 0)
        return kept / kept.sum(-1, keepdims=True)

    return replace(
        block, heads=renormalised(block.heads), by_forest_size=renormalised(block.by_forest_size)
    )


def warn_about_unreadable(result: Scores) -> None:
    for image in result.unreadable[:20]:
        log.warning(f"{image.name} is unreadable ({image.reason}) and counts as an error.")
    if more := result.unreadable[20:]:
        log.warning(f"So do {len(more)} more; `dndfnet-data check` lists them.")
