"""The memory, traffic and arithmetic of a step, from the network's shapes and a few samples."""

import copy
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from dndfnet.config.passes import StepPasses
from dndfnet.config.run import Config
from dndfnet.errors import UserError
from dndfnet.evaluation.predictions import MICRO_BATCHES_A_BLOCK
from dndfnet.forest.by_class import pays
from dndfnet.forest.kernels import BLOCK_ELEMENTS
from dndfnet.inference.feature_store import can_store
from dndfnet.models.forest_head import ForestHead
from dndfnet.models.heads import forest_sizes
from dndfnet.models.network import Network
from dndfnet.planning.measuring import forward_flops, forward_launches, moved_bytes, saved_bytes
from dndfnet.runtime.optimizers import state_layout

GIB = 2**30
_FLOAT = 4
# Gradients in flight and the allocator's slack, over the activations that autograd saves.
_ACTIVATION_FACTOR = 1.25
# A class's nodes in a tree that trains by class, over its even share of the leaves.
_NODES_A_LEAF = 10
_TABLES_UNDER_AUTOGRAD = 8  # of a sample's routing, in a forest that a subclass has changed
_MICRO_BATCH, _SHARE = "train.micro_batch_size", "train.batch_size, or add ranks"
# A study's plan asks for the costs of one GoogLeNet many times, and each takes passes to find.
_COSTS_OF_GOOGLENET: dict[tuple[object, ...], int] = {}


@dataclass(frozen=True)
class Need:
    what: str
    size: int
    lower: str  # the settings that shrink it
    lasting: bool = False  # part of the model's state, rather than of one phase of a step


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


class Shapes:
    """The sizes of one configuration, phase by phase."""

    def __init__(self, config: Config, images: int, classes: int, ranks: int) -> None:
        self.config, self.images, self.classes, self.ranks = config, images, classes, ranks
        # One tree stands for each forest, and the counts below scale it up.
        one_tree = config.model_copy(
            update={"forest": config.forest.model_copy(update={"trees": 1})}
        )
        with torch.random.fork_rng(devices=[]):
            self.network = Network(one_tree, classes, head_device="meta")
        self.forest_size = config.forest.trees if self.network.trees else 1
        self.active_in_a_forest = self.forest_size if config.forest.trees_per_step == "all" else 1
        self.trees = len(self.network.trees) * self.forest_size
        self.active_trees = len(self.network.trees) * self.active_in_a_forest
        self._takes_vectors = config.backbone.inputs or can_store(config, self.network)
        self.batch = min(config.train.batch_size, images)
        self.share = -(-self.batch // ranks)
        self.plan = self.network.passes
        # The samples that give the statistics.
        self.measured = min(self.batch, self.plan.statistics_samples or self.batch)
        self.schedule = config.forest.leaf_schedule if self.network.trees else None
        # How many of a rank's samples the leaves are fitted to at a time.
        self.fitted = {"batch": self.share, "epoch": -(-images // ranks)}.get(
            self.schedule or "", 0
        )
        self.features = _FLOAT * sum(self.network.widths)  # of one sample
        # One sample's μ in one tree, and one tree's π.
        self.route = _FLOAT * 2**config.forest.depth if self.network.trees else 0
        self.table = self.route * classes
        # Of each forest, a tree's weights spread out over all of the head's features.
        self.matrices = [
            self.route * width * any(tree.splits.mask is not None for tree in head.trees)
            for head, width in zip(self.network.heads, self.network.widths, strict=True)
        ]
        self.activations = self._saved_by_the_backbone()
        # Trees are too large to run here, so their costs are worked out. Other heads are measured.
        self.head_activations = self.route * self.active_in_a_forest or saved_bytes(
            self._run_heads, config.precision
        )
        first = self.network.heads[0]
        if isinstance(first, ForestHead) and (first.has_a_penalty or not first.can_go_by_class):
            self.head_activations *= _TABLES_UNDER_AUTOGRAD
        self.head_size = "forest.depth" if self.trees else f"the size of head={config.head}"

    def random_samples(self, count: int) -> Tensor:
        """As a step gets them: vectors, a frozen backbone's stored features, or images."""
        side, random = self.config.data.image_size, torch.Generator().manual_seed(0)
        if self._takes_vectors:
            return torch.randn(count, sum(self.network.backbone.channels), generator=random)
        return torch.randint(256, (count, side, side, 3), dtype=torch.uint8, generator=random)

    def resized(self, config: Config) -> "Shapes":
        """For another micro-batch or routing cache, without building the network again."""
        other = copy.copy(self)
        other.config = config
        return other

    @property
    def micro_batch(self) -> int:
        most = self.config.train.micro_batch_size
        if self.measured < self.batch:  # the sampler then fills its micro-batches
            return min(self.share, most)
        return -(-self.share // -(-self.share // most))

    @property
    def late_step(self) -> StepPasses:
        """The passes of a step, once the trees no longer catch up."""
        return self.plan.of_step(sys.maxsize, self.share, self.config.train.micro_batch_size)

    @property
    def second_passes(self) -> float:
        """The share of a late step's samples that go through the backbone twice."""
        passes = self.late_step
        if passes.first_pass == "none" or passes.keeps_graphs or not self.plan.features_learn:
            return 0
        return 1 if passes.first_pass == "all" else self.measured / self.batch

    def model_bytes(self) -> int:
        """Weights and leaves, without the optimiser's state."""
        of_heads = _size(self.network.classifiers.state_dict().values())
        return _size(self.network.state_dict().values()) + (self.forest_size - 1) * of_heads

    def flops(self) -> float:
        """Of a step on all ranks, in convolutions and matrix products as they are computed.

        That is once the trees are past their first few turns.
        """
        forest = self.config.forest
        learns = self.plan.features_learn
        # Backward costs twice as much as forward.
        passes = (3 if learns else 1) + self.second_passes
        if self.schedule == "epoch":
            passes += 1
        heads = self._flops_of_heads(self._nodes_a_sample())
        products: float = self.active_in_a_forest * (3 if learns else 2)
        if self.fitted:
            routing = self.fitted * _FLOAT * self._nodes_a_sample()
            uncached = max(0.0, 1 - forest.routing_cache_gib * GIB / routing)
            trees = self.active_in_a_forest if self.schedule == "batch" else self.forest_size
            products += trees * (1 + uncached * (forest.leaf_iterations - 1))
        if self.plan.has_a_penalty:
            products += self.active_in_a_forest * (4 if learns else 3)
        return self.batch * (passes * self._flops_of_backbone + products * heads)

    def flops_to_score(self) -> float:
        """Of one sample, which goes through every node and leaf of every tree."""
        leaves = 2**self.config.forest.depth
        heads = self.forest_size * self._flops_of_heads(leaves - 1)
        return self._flops_of_backbone + heads + self.trees * 2 * leaves * self.classes

    @cached_property
    def moved_by_an_image(self) -> int:
        """The bytes that the backbone reads and writes for it, forward and back."""
        if self._takes_vectors:
            return 0

        def features(samples: int) -> list[Tensor]:
            return self.network.raw_features(self.random_samples(samples))

        # Few CPUs have a fast backward pass in bfloat16, so its bytes are taken to be half.
        moved = self._of_the_backbone(moved_bytes, features)
        self.network.zero_grad()
        return moved // 2 if self.config.precision == "bfloat16" else moved

    @cached_property
    def launches_of_a_forward_pass(self) -> int:
        """The kernels that the backbone starts on a GPU."""

        def features(samples: int) -> list[Tensor]:
            return self.network.features(self.random_samples(samples))

        return self._of_the_backbone(forward_launches, features)

    @cached_property
    def _flops_of_backbone(self) -> int:
        if self._takes_vectors:
            return 0
        return self._of_the_backbone(forward_flops, self._run_backbone)

    def _of_the_backbone(self, measure: Callable[..., int], *arguments: object) -> int:
        """Other backbones are measured each time, since their code or their files may change."""
        config = self.config
        if config.backbone.name != "googlenet":
            return measure(*arguments)
        network = config.backbone.model_dump_json(), config.network.model_dump_json()
        key = measure, *network, config.data.image_size, config.precision, self._takes_vectors
        if key not in _COSTS_OF_GOOGLENET:
            _COSTS_OF_GOOGLENET[key] = measure(*arguments)
        return _COSTS_OF_GOOGLENET[key]

    def _flops_of_heads(self, nodes: int) -> int:
        """Of one sample going forward, through so many nodes of one tree in each forest."""
        if not self.trees:
            return forward_flops(self._run_heads)
        flops = 0
        for head, width in zip(self.network.heads, self.network.widths, strict=True):
            splits = head.trees[0].splits
            inputs = width if splits.mask is not None else splits.weight.shape[1]
            flops += 2 * nodes * inputs
        return flops

    def _nodes_a_sample(self) -> int:
        nodes = 2**self.config.forest.depth - 1
        if not self.plan.goes_by_class:
            return nodes
        own = min(nodes, _NODES_A_LEAF * -(-nodes // self.classes))
        samples = np.diff(np.linspace(0, self.share, self.classes + 1).round())
        return own if pays(np.full(self.classes, own), samples, nodes + 1) else nodes

    def parameter_bytes(self) -> int:
        of_heads = _size(self.network.classifiers.parameters())
        return _size(self.network.parameters()) + (self.forest_size - 1) * of_heads

    def gradient_bytes(self) -> int:
        of_heads = _size(self.network.classifiers.parameters())
        return _size(self.network.shared_parameters()) + self.active_in_a_forest * of_heads

    def state(self) -> list[Need]:
        network, copies = self.network, 1 + sum(state_layout(self.config.train).values())
        tables, counts = self.trees * self.table, self.schedule == "online"
        of_one = _size(network.classifiers.state_dict().values())
        of_one += (copies - 1) * _size(network.classifiers.parameters())
        heads = self.forest_size * of_one - tables
        below = sum(_size(part.state_dict().values()) for part in (network.backbone, network.necks))
        below += (copies - 1) * _size(network.shared_parameters())
        smaller = "forest.depth or forest.trees" if self.trees else self.head_size
        lasting = partial(Need, lasting=True)
        return [
            lasting("the backbone's weights and optimiser state", below, "the backbone's size"),
            lasting("the heads' weights and optimiser state", heads, smaller),
            lasting("leaves", tables, smaller),
            lasting("online class counts", tables * counts, smaller),
        ]

    def gradient_pass(self) -> list[Need]:
        one_tree = self.config.forest.trees_per_step == "one"
        matrices = 2 * sum(self.matrices) if one_tree else max(self.matrices)
        a_sample = self.activations * _ACTIVATION_FACTOR + self.head_activations
        if self.schedule == "gradient":  # each loss keeps one table, and makes two more
            matrices += (self.active_in_a_forest + 2) * self.table
        features = 0 if self.late_step.first_pass == "none" else 2 * self.share * self.features
        return [
            Need("activations", int(self.micro_batch * a_sample), _MICRO_BATCH),
            Need("gradients", self.gradient_bytes() + matrices, self.head_size),
            Need("the batch's features and their gradient", features, _SHARE),
        ]

    def leaf_fit(self) -> list[Need]:
        if not (samples := self.fitted):
            return []
        cache = min(samples * self.route, int(self.config.forest.routing_cache_gib * GIB))
        features = 2 * samples * self.features  # in micro-batches, and joined
        by_epoch = "it by adding ranks, or by forest.leaf_schedule=online"
        fewer = _SHARE if self.schedule == "batch" else by_epoch
        tree = 2 * self.table // self.ranks + max(self.matrices) + self._routing(samples)
        holds_graphs = self.late_step.keeps_graphs and self.plan.fit_when == "before"
        kept = self.share if holds_graphs else 0
        return [
            Need("the features that leaves are fitted to", features, fewer),
            Need("cached routing", cache, "forest.routing_cache_gib"),
            Need("the tree being fitted", tree, "forest.depth"),
            Need("activations", kept * self.activations, _MICRO_BATCH),
        ]

    def scoring(self) -> list[Need]:
        block = self.config.train.micro_batch_size * MICRO_BATCHES_A_BLOCK
        predictors = len(self.network.heads) + max(
            len(forest_sizes(self.forest_size)), len(self.network.sizes)
        )
        work = self._routing(block) if self.trees else block * self.head_activations
        size = 3 * block * predictors * self.classes * _FLOAT + work + max(self.matrices)
        return [Need("scoring", size, _MICRO_BATCH)]

    def decoded_images(self) -> list[Need]:
        one = _FLOAT * (self.config.backbone.inputs or 0) or 3 * self.config.data.image_size**2
        # This step's, and with workers the next one's too.
        size = self.share * one * (2 if self.config.data.workers else 1)
        return [Need(f"decoded {self.config.unit}", size, _SHARE)]

    def traffic(self) -> int:
        """A ring all-reduce sends twice its payload, and a gather or exchange once."""
        reduced, moved = self.gradient_bytes(), 0.0
        fit = self.config.forest.leaf_iterations * 2 * self.route + self.table
        if self.schedule == "online":
            present = self.classes * (1 - (1 - 1 / self.classes) ** self.batch)
            reduced += int(self.active_trees * present * self.route)
        elif self.schedule == "batch":
            moved = self.share * self.features + self.active_trees * fit
        elif self.schedule == "epoch":
            moved = self.share * self.features + self.trees * fit * self.batch / self.images
        return int((2 * reduced + moved) * (self.ranks - 1) / self.ranks)

    def _routing(self, samples: int) -> int:
        return 3 * min(samples * self.route, _FLOAT * BLOCK_ELEMENTS)

    def _run_backbone(self, samples: int) -> None:
        side = self.config.data.image_size
        self.network.features(torch.zeros(samples, side, side, 3, dtype=torch.uint8))

    def _run_heads(self, samples: int) -> None:
        for head, width in zip(self.network.heads, self.network.widths, strict=True):
            features = torch.randn(samples, width, requires_grad=True)
            head.loss(features, torch.arange(samples) % self.classes)

    def _saved_by_the_backbone(self) -> int:
        backbone, side = self.config.backbone, self.config.data.image_size
        if backbone.inputs:
            return 4 * _FLOAT * backbone.inputs
        try:
            saved = self._of_the_backbone(saved_bytes, self._run_backbone, self.config.precision)
        except (RuntimeError, AssertionError) as error:
            raise UserError(
                f"backbone.name={backbone.name} cannot take data.image_size={side}: "
                f"{str(error).splitlines()[0]}"
            ) from error
        # A frozen backbone saves nothing, but still needs room for a layer or two.
        return max(saved, 40 * _FLOAT * side**2)
