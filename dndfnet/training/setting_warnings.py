"""Settings that are possible, but unlikely to give what the user is after."""

from collections.abc import Iterator

from dndfnet.config.run import Config
from dndfnet.data.sampler import Sampler
from dndfnet.models.forest_head import ForestHead
from dndfnet.models.network import Network
from dndfnet.runtime.device import has_bfloat16

_SLOWER = {
    "split_logits": "its split_logits sends every sample through all nodes, under autograd",
    "penalty": "its penalty routes the batch twice more, through all nodes",
    "leaf_rule": "its leaf_rule fits every class to every leaf",
}


def setting_warnings(
    config: Config, network: Network, sampler: Sampler, classes: int
) -> Iterator[str]:
    batch = min(config.train.batch_size, sampler.images)
    if network.trees and (leaves := 2**config.forest.depth) < classes:
        yield (
            f"A tree has {leaves:,} leaves for {classes:,} classes, so it cannot give each class a "
            f"leaf of its own. Give at least forest.depth={(classes - 1).bit_length()}."
        )
    is_scaled = config.network.standardize_features or config.network.normalize_features
    if network.trees and config.forest.leaf_schedule == "batch" and not is_scaled:
        yield (
            "Like the paper, this run does not standardize its features, so the trees learn slowly "
            "and may collapse. To depart from the paper, give network.standardize_features=true in "
            "a new run."
        )
    if isinstance(head := network.heads[0], ForestHead):
        slower = [why for method, why in _SLOWER.items() if head.changes(method)]
        if slower:
            yield f"head={config.head} is slower than head=forest: {'; '.join(slower)}."
    alone = min(config.train.micro_batch_size, -(-batch // sampler.ranks)) == 1
    if alone and network.train().training_norms():
        yield (
            "With one image at a time, batch norm has no statistics and does nothing. "
            "Raise train.micro_batch_size, or each rank's share of train.batch_size."
        )
    if config.precision == "bfloat16" and not has_bfloat16(next(network.parameters()).device):
        yield "This CPU has no bfloat16, and imitating it is very slow. Give precision=float32."
    backbone = config.backbone
    if backbone.frozen and not (backbone.pretrained or backbone.init_from or config.init_from):
        yield "The frozen backbone has random weights. See backbone.pretrained and init_from."
