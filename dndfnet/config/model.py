"""Settings of the network."""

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
    has_side_layers = config.network.side_layers and _has_three_taps(config)
    return config.backbone.name == "googlenet" or config.has_plugin_backbone or has_side_layers


def _has_three_taps(config: Any) -> bool:
    return config.backbone.taps == 3


def _under(*schedules: str) -> When:
    return lambda config: config.forest.leaf_schedule in schedules


class BackboneConfig(Settings):
    name: str = setting(
        "googlenet",
        "The network below the heads: googlenet, lenet, a timm model or a name that you have "
        "registered.",
    )
    batch_norm: bool = setting(
        True,
        "Gives GoogLeNet batch norm in place of local response normalisation. The paper has none.",
        when=_may_have_our_batch_norm,
    )
    width: float = setting(
        1.0,
        "A factor on GoogLeNet's channels and side layers. Lower it along with the data, so that "
        "a small copy of the problem has a small copy of the network.",
        ge=0.01,
        le=4,
        when=lambda c: c.backbone.name == "googlenet",
    )
    pretrained: bool = setting(False, "Starts from timm's weights, which are downloaded once.")
    frozen: bool = setting(False, "Trains only what follows the backbone, which is far faster.")
    frozen_statistics: bool = setting(
        False,
        "Keeps the statistics of the backbone's batch norm while it trains. It helps fine-tuning "
        "on images unlike the original ones.",
        when=lambda c: not c.backbone.frozen,
    )
    init_from: str | None = setting(
        None, "A run, or a file of weights, whose backbone to start from."
    )
    lr_multiplier: PositiveFloat = setting(
        1.0,
        "The backbone's learning rate, as a multiple of train.lr. Lower it to fine-tune gently.",
        when=lambda c: not c.backbone.frozen,
    )
    taps: Literal[1, 3] = setting(
        3,
        "How many heads there are: three at different depths, as in GoogLeNet, or one at the end.",
    )
    compile: bool = setting(
        False,
        "Compiles the backbone with torch.compile, which needs a C++ compiler.",
        role="operational",
    )
    store_features: bool = setting(
        True,
        "Runs a frozen backbone only once, and trains on its stored features.",
        role="operational",
    )
    embedding: bool = setting(
        True,
        "Gives the last head what a timm model's own classifier reads. Otherwise it gets the mean "
        "of the last feature map.",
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
    star_links: bool = setting(
        True,
        "Lets each head also see the feature maps of the earlier heads, as in GoogLeNet★.",
        when=_has_three_taps,
    )
    side_layers: bool = setting(
        False,
        "Puts GoogLeNet's convolution and hidden layer before the first two heads.",
        when=_has_three_taps,
    )
    normalize_features: bool = setting(
        True,
        "Applies batch norm to each head's features, over a micro-batch. It is off for vectors.",
    )
    standardize_features: bool = setting(
        False,
        "Standardizes each head's features over the whole batch, so that ranks and micro-batches "
        "do not matter. It is on for vectors.",
    )
    dropout: tuple[BelowOne, ...] = setting(
        [0.2, 0.2, 0.2],
        "The dropout before each head. A single head takes the last value.",
        min_length=3,
        max_length=3,
    )
    loss_weights: tuple[NonNegativeFloat, ...] = setting(
        [0.3, 0.3, 1.0],
        "The weight of each head in the loss. A single head takes the last value.",
        min_length=3,
        max_length=3,
    )
    predict: Literal["mean", "last"] = setting(
        "mean",
        "Whether the network predicts with the mean of its heads, or with the last.",
        when=_has_three_taps,
    )


class ForestConfig(Settings):
    trees: int = setting(
        10, "The trees in each forest. Memory grows in proportion.", ge=1, le=MAX_TREES
    )
    depth: int = setting(
        8,
        "The levels of splits in a tree, which has 2^depth leaves. Give each class at least a few "
        "leaves.",
        ge=1,
        le=MAX_DEPTH,
    )
    split_inputs: PositiveInt = setting(
        500, "How many randomly chosen features a split reads, at most."
    )
    inputs_per: Literal["node", "tree"] = setting(
        "tree",
        "Whether each node draws its own features, as in the paper, or each tree does, which "
        "costs half as much.",
    )
    init_scale: PositiveFloat = setting(
        1.0,
        "The size of a split's first weights, whose deviation is this over √split_inputs. Raise "
        "it if the splits stay near one half.",
    )
    lr_multiplier: PositiveFloat = setting(
        10.0,
        "The splits' learning rate, as a multiple of train.lr. Tune it first; a fair sweep does.",
    )
    level_gain: float = setting(
        1.0,
        "How many times faster each level of splits learns than the one above it, under sgd. "
        "Level 3 has the plain rate. Deep trees need more than 1.",
        ge=1,
        le=4,
    )
    max_norm: PositiveFloat | None = setting(
        None,
        "The largest norm of the last level's splits, which shrinks evenly toward the root. Give "
        "it, or lower it, if a long run gets worse.",
    )
    reference_trees: PositiveInt | None = setting(
        10,
        "Makes a tree learn as fast in a forest of any size as it does in a forest of this many, "
        "when all trees train in each step. With null, more trees each learn more slowly.",
        when=lambda c: c.forest.trees_per_step == "all",
    )
    trees_per_step: Literal["one", "all"] = setting(
        "all",
        "Whether a step trains one drawn tree of each forest, as in the paper, or all of them.",
    )
    catch_up_steps: int = setting(
        0,
        "Extra steps that a young drawn tree takes alone before the backbone learns from it. They "
        "matter in short runs with leaves fitted to each batch.",
        ge=0,
        le=100,
        when=lambda c: c.forest.can_catch_up,
    )
    catch_up_turns: PositiveInt | None = setting(
        None,
        "In how many of its first turns a tree catches up. With null it always does.",
        when=lambda c: c.forest.can_catch_up and c.forest.catch_up_steps,
    )
    initial_leaves: Literal["class_blocks", "uniform"] = setting(
        "class_blocks",
        "Whether each class begins by owning a run of leaves, or all leaves begin uniform, as in "
        "the paper.",
    )
    leaf_schedule: Literal["epoch", "batch", "online", "gradient"] = setting(
        "online",
        "When the leaves learn: before each epoch (Algorithm 1), from each batch (the paper's "
        "ImageNet run), from running counts, or by gradient. Choose online for small batches.",
    )
    leaf_iterations: PositiveInt = setting(
        20, "The iterations of eq. 12 in each fit of the leaves.", when=_under("epoch", "batch")
    )
    fit_from: Literal["uniform", "last"] = setting(
        "uniform",
        "Whether a fit starts from uniform leaves, as in Algorithm 1, or from the tree's last "
        "ones.",
        when=_under("epoch", "batch"),
    )
    fit_when: Literal["before", "after"] = setting(
        "after",
        "Whether leaves are fitted to a batch before the step's update or after it. Fitting first "
        "lets a backbone memorise the batch.",
        when=_under("batch"),
    )
    fit_per_class: NonNegativeInt = setting(
        50,
        "The fewest samples of each class that leaves rest on. If a batch has fewer, the leaves "
        "are a running mean of the fits to several. With 0 they never are.",
        when=_under("batch"),
    )
    scouts: NonNegativeInt | None = setting(
        None,
        "Lets a class enter only the likeliest leaves of this many of its samples in a fit, which "
        "makes deep trees far cheaper. With null it may enter any leaf.",
        when=_under("epoch", "batch"),
    )
    online_refresh: PositiveInt = setting(
        1000,
        "How many samples pass between two refreshes of online leaves. About 25 for each class "
        "works well.",
        when=_under("online"),
    )
    online_decay: float = setting(
        0.8,
        "The share of the running counts that outlives a refresh.",
        ge=0,
        le=1,
        when=_under("online"),
    )
    floor: float = setting(
        1e-4,
        "The share of the uniform distribution in each leaf, which keeps the loss finite.",
        ge=0,
        le=0.5,
        when=_under("epoch", "batch", "online"),
    )
    routing_cache_gib: NonNegativeFloat = setting(
        1.25,
        "The memory for routing that is kept between the iterations of a fit. Lower it if a fit "
        "runs out of memory.",
        role="operational",
    )
    kernel: Literal["auto", "torch"] = setting(
        "auto",
        "Whether trees use fused kernels (Numba or Triton) or plain torch. Choose torch to rule "
        "the kernels out as a cause.",
        role="operational",
    )

    @property
    def can_catch_up(self) -> bool:
        return self.trees_per_step == "one" and self.leaf_schedule == "batch"

    def steps_a_tree(self, steps: int) -> float:
        """In how many of a run's first `steps` a tree trains, on average."""
        return steps / self.trees if self.trees_per_step == "one" else steps


class SoftmaxConfig(Settings):
    lr_multiplier: PositiveFloat = setting(
        0.05,
        "The softmax layers' learning rate, as a multiple of train.lr. Tune it first; a fair "
        "sweep does.",
    )
    label_smoothing: BelowOne = setting(
        0.0,
        "The share of each label that is spread over all classes. It can help a softmax that "
        "overfits.",
    )


class EnsembleConfig(Settings):
    voters: int = setting(
        "${forest.trees}",
        "The softmax layers in each head, which vote as trees do.",
        ge=1,
        le=MAX_TREES,
    )
    inputs: PositiveInt = setting(
        "${forest.split_inputs}", "How many randomly chosen features a voter reads, at most."
    )
    voters_per_step: Literal["one", "all"] = setting(
        "${forest.trees_per_step}",
        "Whether a step trains one drawn voter of each head, or all of them.",
    )
    lr_multiplier: PositiveFloat = setting(
        "${softmax.lr_multiplier}", "The voters' learning rate, as a multiple of train.lr."
    )


class MlpConfig(Settings):
    hidden: PositiveInt | None = setting(
        None,
        "The hidden units. With null there are as many weights as the splits of a matching forest "
        "have.",
    )
    trees: int = setting(
        "${forest.trees}", "The trees of the forest whose size it matches.", ge=1, le=MAX_TREES
    )
    depth: int = setting(
        "${forest.depth}", "The depth of the forest whose size it matches.", ge=1, le=MAX_DEPTH
    )
    split_inputs: PositiveInt = setting(
        "${forest.split_inputs}", "The inputs of each split in the forest whose size it matches."
    )
    lr_multiplier: PositiveFloat = setting(
        "${softmax.lr_multiplier}", "Its learning rate, as a multiple of train.lr."
    )
