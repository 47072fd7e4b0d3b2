"""Settings of the network."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from dndfnet.config.base import Settings, When, derived, setting
from dndfnet.config.limits import MAX_DEPTH, MAX_TREES

BelowOne = Annotated[float, Field(ge=0, lt=1)]


def _may_have_our_batch_norm(config: Any) -> bool:
    """GoogLeNet's side layers follow it on any backbone, and a plug-in may ask for it."""
    from dndfnet.config.registry import is_plugin_backbone  # which imports this module

    name, has_side_layers = config.backbone.name, config.network.side_layers
    return (
        name == "googlenet"
        or is_plugin_backbone(name)
        or (has_side_layers and _has_three_taps(config))
    )


def _has_three_taps(config: Any) -> bool:
    return config.backbone.taps == 3


def _under(*schedules: str) -> When:
    return lambda config: config.forest.leaf_schedule in schedules


class BackboneConfig(Settings):
    name: str = setting("googlenet", "googlenet, lenet, a registered name or a timm model")
    batch_norm: bool = setting(
        True, "GoogLeNet with batch norm in place of LRN", when=_may_have_our_batch_norm
    )
    pretrained: bool = setting(False, "Start from timm's weights")
    frozen: bool = setting(False, "Train only what follows the backbone")
    frozen_statistics: bool = setting(
        False,
        "The backbone's batch norm keeps its statistics while it trains",
        formerly=False,
        when=lambda c: not c.backbone.frozen,
    )
    init_from: str | None = setting(
        None, "A run, or a file of weights, whose backbone to start from"
    )
    lr_multiplier: PositiveFloat = setting(
        1.0, "The backbone's rate over train.lr", formerly=1.0, when=lambda c: not c.backbone.frozen
    )
    taps: Literal[1, 3] = setting(3, "Heads at three depths, or one at the end")
    compile: bool = setting(
        False, "Use torch.compile, which needs a C++ compiler", role="operational"
    )
    store_features: bool = setting(
        True, "Run a frozen backbone only once", formerly=True, role="operational"
    )
    embedding: bool = setting(
        True,
        "A timm model's last tap is what its classifier reads, and not its last map",
        formerly=False,
    )
    inputs: PositiveInt | None = derived(None)  # the width of the data, if it is vectors
    relative_to: str | None = derived(None, "operational")  # where a local-dir: name was given

    @property
    def source(self) -> str:
        """The name, as timm can find it from any folder."""
        kind, _, place = self.name.partition(":")
        if kind == "local-dir" and (folder := Path(self.relative_to or "", place)).is_dir():
            return f"local-dir:{folder}"
        return self.name

    @model_validator(mode="after")
    def _ours_have_no_weights(self) -> Self:
        if self.name == "lenet" and self.taps != 1:
            raise ValueError("lenet has one output, so give backbone.taps=1")
        if self.name in ("googlenet", "lenet") and self.pretrained:
            raise ValueError(
                f"there are no pretrained weights for {self.name}; "
                "name a timm model in backbone.name, or a run or a file in backbone.init_from"
            )
        return self


class NetworkConfig(Settings):
    star_links: bool = setting(True, "Each head also sees the earlier taps", when=_has_three_taps)
    side_layers: bool = setting(
        False, "GoogLeNet's two layers before the first two heads", when=_has_three_taps
    )
    normalize_features: bool = setting(
        True, "Batch norm before each head, over a micro-batch; off for vectors"
    )
    standardize_features: bool = setting(
        False,
        "The same over the whole batch, so that ranks do not matter; on for vectors",
        formerly=False,
    )
    dropout: tuple[BelowOne, ...] = setting(
        [0.2, 0.2, 0.2],
        "Each head's dropout; a single tap takes the last",
        min_length=3,
        max_length=3,
    )
    loss_weights: tuple[NonNegativeFloat, ...] = setting(
        [0.3, 0.3, 1.0], "Each head's weight in the loss", min_length=3, max_length=3
    )
    predict: Literal["mean", "last"] = setting(
        "mean", "The heads' mean, or the last head", when=_has_three_taps
    )


class ForestConfig(Settings):
    trees: int = setting(10, "Trees in each forest", ge=1, le=MAX_TREES)
    depth: int = setting(8, "A tree has 2^depth leaves", ge=1, le=MAX_DEPTH)
    split_inputs: PositiveInt = setting(500, "Random features that a split reads, at most")
    inputs_per: Literal["node", "tree"] = setting(
        "tree", "Each split draws its own, as in the paper; or each tree, which is cheaper"
    )
    init_scale: PositiveFloat = setting(1.0, "Splits start with this deviation / √split_inputs")
    lr_multiplier: PositiveFloat = setting(10.0, "The splits' rate over train.lr")
    level_gain: float = setting(
        1.0,
        "Under sgd, a level's rate over that of the one above; level 3 has the plain rate",
        formerly=1.0,
        ge=1,
        le=4,
    )
    max_norm: PositiveFloat | None = setting(
        None,
        "The last level's splits have at most this norm, and level k of D has k / D of it",
        formerly=None,
    )
    reference_trees: PositiveInt | None = setting(
        10,
        "When all train, a tree has the rate that the mean loss of this many gives it",
        formerly=None,
        when=lambda c: c.forest.trees_per_step == "all",
    )
    trees_per_step: Literal["one", "all"] = setting(
        "all", "A step trains one drawn tree of each forest, or all"
    )
    catch_up_steps: int = setting(
        0,
        "Under one and batch, steps of the drawn splits alone before the backbone's gradient",
        formerly=0,
        ge=0,
        le=100,
        when=lambda c: c.forest.can_catch_up,
    )
    catch_up_turns: PositiveInt | None = setting(
        None,
        "Only until a tree has had this many turns on average; null is always",
        formerly=None,
        when=lambda c: c.forest.can_catch_up and c.forest.catch_up_steps,
    )
    initial_leaves: Literal["class_blocks", "uniform"] = setting(
        "class_blocks", "Each class owns a run of leaves, or none does"
    )
    leaf_schedule: Literal["epoch", "batch", "online", "gradient"] = setting(
        "online", "Algorithm 1, the paper's ImageNet run, running counts, or the optimiser"
    )
    leaf_iterations: PositiveInt = setting(
        20, "Iterations of eq. 12, under epoch and batch", when=_under("epoch", "batch")
    )
    fit_from: Literal["uniform", "last"] = setting(
        "uniform",
        "The leaves that those iterations start from",
        formerly="uniform",
        when=_under("epoch", "batch"),
    )
    fit_when: Literal["before", "after"] = setting(
        "after",
        "Under batch, fit the leaves before or after the step's update",
        formerly="before",
        when=_under("batch"),
    )
    scouts: NonNegativeInt | None = setting(
        None,
        "A class may enter the likeliest leaves of this many of its samples; null is any leaf",
        formerly=None,
        when=_under("epoch", "batch"),
    )
    online_refresh: PositiveInt = setting(
        1000, "Samples between refreshes of the leaves", when=_under("online")
    )
    online_decay: float = setting(
        0.8, "The share of the counts that outlives one", ge=0, le=1, when=_under("online")
    )
    floor: float = setting(
        1e-4,
        "The uniform distribution's share in each leaf",
        ge=0,
        le=0.5,
        when=_under("epoch", "batch", "online"),
    )
    routing_cache_gib: NonNegativeFloat = setting(
        1.25, "μ that is kept between leaf iterations", role="operational"
    )
    kernel: Literal["auto", "torch"] = setting(
        "auto", "Numba or Triton, or else plain torch", role="operational"
    )

    @property
    def can_catch_up(self) -> bool:
        return self.trees_per_step == "one" and self.leaf_schedule == "batch"

    def catch_up_steps_at(self, step: int) -> int:
        is_young = self.steps_a_tree(step) < (self.catch_up_turns or math.inf)
        return self.catch_up_steps if self.can_catch_up and is_young else 0

    def steps_a_tree(self, steps: int) -> float:
        """In how many of a run's first `steps` a tree trains, on average."""
        return steps / self.trees if self.trees_per_step == "one" else steps


class SoftmaxConfig(Settings):
    lr_multiplier: PositiveFloat = setting(0.05, "The softmax layers' rate over train.lr")
    label_smoothing: BelowOne = setting(0.0, "As in torch's cross_entropy")


class EnsembleConfig(Settings):
    voters: int = setting("${forest.trees}", "Softmax layers in each head", ge=1, le=MAX_TREES)
    inputs: PositiveInt = setting("${forest.split_inputs}", "Random features of a voter, at most")
    voters_per_step: Literal["one", "all"] = setting(
        "${forest.trees_per_step}", "A step trains one drawn voter of each head, or all"
    )
    lr_multiplier: PositiveFloat = setting("${softmax.lr_multiplier}", "Their rate over train.lr")


class MlpConfig(Settings):
    hidden: PositiveInt | None = setting(
        None, "Hidden units; null gives as many weights as the splits of the forest below have"
    )
    trees: int = setting("${forest.trees}", "Of the forest to match", ge=1, le=MAX_TREES)
    depth: int = setting("${forest.depth}", "Likewise", ge=1, le=MAX_DEPTH)
    split_inputs: PositiveInt = setting("${forest.split_inputs}", "Likewise")
    lr_multiplier: PositiveFloat = setting("${softmax.lr_multiplier}", "Its rate over train.lr")
