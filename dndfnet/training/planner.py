"""What a run will need, worked out from the network's shapes before anything large is built."""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from dndfnet.config.run import Config
from dndfnet.errors import UserError
from dndfnet.evaluation.predictions import MICRO_BATCHES_A_BLOCK
from dndfnet.forest.tree import BLOCK_ELEMENTS
from dndfnet.models.heads import forest_sizes
from dndfnet.models.network import Network
from dndfnet.runtime.device import autocast, memory_bytes
from dndfnet.runtime.ranks import Ranks
from dndfnet.training.optimizer import state_layout
from dndfnet.training.order import SampleOrder

GIB = 2**30
_FLOAT = 4
# Python with its libraries on a CPU, or CUDA's context on a GPU.
_RUNTIME_BYTES = int(0.9 * GIB)
# Gradients in flight and the allocator's slack, over the activations that autograd saves.
_ACTIVATION_FACTOR = 1.25


@dataclass(frozen=True)
class Need:
    what: str
    size: int
    lower: str  # the settings that shrink it
    lasting: bool = False  # part of the model's state, rather than of one phase of a step


@dataclass(frozen=True)
class Plan:
    order: SampleOrder
    parameters: int
    leaf_probabilities: int
    needs: list[Need]  # at a rank's peak
    checkpoint_bytes: int
    traffic_bytes: int  # that one rank sends in a step, on average

    @property
    def memory_bytes(self) -> int:
        return sum(need.size for need in self.needs)

    def advice(self, limit: int) -> str:
        """Suggest another model only if this one's state alone is too much."""
        lasting = _RUNTIME_BYTES + self.checkpoint_bytes > limit
        choices = (need for need in self.needs if need.lower and need.lasting == lasting)
        largest = max(choices, key=lambda need: need.size)
        return f"{largest.size / GIB:,.1f} GiB go to {largest.what}: lower {largest.lower}."


def make_plan(config: Config, images: int, classes: int, ranks: int, on_gpu: bool) -> Plan:
    shapes = _Shapes(config, images, classes, ranks)
    state = shapes.state()
    phases = shapes.gradient_pass(), shapes.leaf_fit(), shapes.scoring()
    peak = max(phases, key=lambda needs: sum(need.size for need in needs))
    needs = [Need("the runtime", _RUNTIME_BYTES, ""), *state, *peak]
    if not on_gpu:
        needs += shapes.decoded_images()
    return Plan(
        order=SampleOrder(images, config.train),
        parameters=shapes.parameter_bytes() // _FLOAT,
        leaf_probabilities=shapes.trees * shapes.table // _FLOAT,
        needs=[need for need in needs if need.size],
        checkpoint_bytes=sum(need.size for need in state),
        traffic_bytes=shapes.traffic(),
    )


def memory_limit(config: Config, ranks: Ranks) -> int:
    if config.cluster.memory_gib:
        return int(config.cluster.memory_gib * GIB)
    return memory_bytes(ranks.device, ranks.on_this_node)


def require_room(config: Config, images: int, classes: int, ranks: Ranks) -> None:
    plan = make_plan(config, images, classes, ranks.size, ranks.device.type == "cuda")
    if plan.memory_bytes > (limit := memory_limit(config, ranks)):
        raise UserError(
            f"This run needs about {plan.memory_bytes / GIB:,.1f} GiB a rank, and a rank has "
            f"{limit / GIB:.1f}. {plan.advice(limit)} dndfnet-plan gives the details, and "
            "cluster.memory_gib sets the limit."
        )
    if plan.checkpoint_bytes > (free := shutil.disk_usage(Path(config.run_dir)).free):
        raise UserError(
            f"A checkpoint takes {plan.checkpoint_bytes / GIB:.1f} GiB, and only {free / GIB:.1f} "
            f"are free in {config.run_dir}. Make room, or choose another run_dir."
        )


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


class _Shapes:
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
        self.batch = min(config.train.batch_size, images)
        self.share = -(-self.batch // ranks)
        self.micro_batch = -(-self.share // -(-self.share // config.train.micro_batch_size))
        self.schedule = config.forest.leaf_schedule if self.network.trees else None
        # One sample's μ in one tree, and one tree's π.
        self.route = _FLOAT * 2**config.forest.depth if self.network.trees else 0
        self.table = self.route * classes
        # Of each forest, a tree's weights spread out over all of the head's features.
        self.matrices = [
            self.route * width * any(tree.splits.mask is not None for tree in head.trees)
            for head, width in zip(self.network.heads, self.network.widths, strict=True)
        ]
        self.activations = self._saved_for_one_image()

    def parameter_bytes(self) -> int:
        of_heads = _size(self.network.classifiers.parameters())
        return _size(self.network.parameters()) + (self.forest_size - 1) * of_heads

    def gradient_bytes(self) -> int:
        of_heads = _size(self.network.classifiers.parameters())
        return _size(self.network.shared_parameters()) + self.active_in_a_forest * of_heads

    def state(self) -> list[Need]:
        network, copies = self.network, 1 + sum(state_layout(self.config.train).values())
        tables = self.trees * self.table
        heads = _size(network.classifiers.buffers()) + copies * _size(
            network.classifiers.parameters()
        )
        heads = self.forest_size * heads - tables
        below = _size(
            [*network.backbone.state_dict().values(), *network.necks.state_dict().values()]
        )
        below += (copies - 1) * _size(network.shared_parameters())
        forest_size = "forest.depth or forest.trees"
        return [
            Need(
                "the backbone's weights and optimiser state",
                below,
                "the backbone's size",
                lasting=True,
            ),
            Need("the heads' weights and optimiser state", heads, forest_size, lasting=True),
            Need("leaves", tables, forest_size, lasting=True),
            Need(
                "online class counts",
                tables * (self.schedule == "online"),
                forest_size,
                lasting=True,
            ),
        ]

    def gradient_pass(self) -> list[Need]:
        one_tree = self.config.forest.trees_per_step == "one"
        logits = self.micro_batch * self.route * self.active_in_a_forest
        return [
            Need(
                "activations",
                int(self.micro_batch * self.activations * _ACTIVATION_FACTOR) + logits,
                "train.micro_batch_size",
            ),
            Need(
                "gradients",
                self.gradient_bytes()
                + (2 * sum(self.matrices) if one_tree else max(self.matrices)),
                "forest.depth",
            ),
            Need(
                "the batch's features and their gradient",
                2
                * self.share
                * _FLOAT
                * sum(self.network.widths)
                * self.network.standardizes_by_batch,
                "train.batch_size, or add ranks",
            ),
        ]

    def leaf_fit(self) -> list[Need]:
        if self.schedule not in ("batch", "epoch"):
            return []
        samples = self.share if self.schedule == "batch" else -(-self.images // self.ranks)
        cache = int(self.config.forest.routing_cache_gib * GIB)
        widths = self.network.widths
        return [
            Need(
                "the features that leaves are fitted to",
                2 * samples * _FLOAT * sum(widths),  # in micro-batches, and joined
                "train.batch_size, or add ranks"
                if self.schedule == "batch"
                else "it by adding ranks, or by forest.leaf_schedule=online",
            ),
            Need("cached routing", min(samples * self.route, cache), "forest.routing_cache_gib"),
            Need(
                "the tree being fitted",
                2 * self.table // self.ranks + max(self.matrices) + self._routing(samples),
                "forest.depth",
            ),
            Need(
                "activations",  # of a rank's only micro-batch, which are kept from the first pass
                self.share
                * self.activations
                * (self.share == self.micro_batch)
                * self.network.standardizes_by_batch,
                "train.micro_batch_size",
            ),
        ]

    def scoring(self) -> list[Need]:
        block = self.config.train.micro_batch_size * MICRO_BATCHES_A_BLOCK
        predictors = len(self.network.heads) + len(forest_sizes(self.forest_size))
        size = 3 * block * predictors * self.classes * _FLOAT + self._routing(block)
        return [Need("scoring", size + max(self.matrices), "train.micro_batch_size")]

    def decoded_images(self) -> list[Need]:
        two_passes = self.schedule == "batch" or self.network.standardizes_by_batch
        one = _FLOAT * (self.config.backbone.inputs or 0) or 3 * self.config.data.image_size**2
        size = (self.share if two_passes else self.micro_batch) * one
        return [Need(f"decoded {self.config.unit}", size, "train.batch_size, or add ranks")]

    def traffic(self) -> int:
        """A ring all-reduce sends twice its payload, and a gather or exchange once."""
        reduced, moved = self.gradient_bytes(), 0.0
        features = _FLOAT * sum(self.network.widths)
        fit = self.config.forest.leaf_iterations * 2 * self.route + self.table
        if self.schedule == "online":
            present = self.classes * (1 - (1 - 1 / self.classes) ** self.batch)
            reduced += int(self.active_trees * present * self.route)
        elif self.schedule == "batch":
            moved = self.share * features + self.active_trees * fit
        elif self.schedule == "epoch":
            moved = self.share * features + self.trees * fit * self.batch / self.images
        return int((2 * reduced + moved) * (self.ranks - 1) / self.ranks)

    def _routing(self, samples: int) -> int:
        return 3 * min(samples * self.route, _FLOAT * BLOCK_ELEMENTS)

    def _saved_for_one_image(self) -> int:
        """Run the real backbone on two images, and count what autograd keeps for backward."""
        if width := self.config.backbone.inputs:
            return 4 * _FLOAT * width
        saved: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            if tensor.ndim and len(tensor) == 2:
                saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        side = self.config.data.image_size
        try:
            with (
                torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
                autocast(torch.device("cpu"), self.config.precision),
            ):
                self.network.features(torch.zeros(2, side, side, 3, dtype=torch.uint8))
        except (RuntimeError, AssertionError) as error:
            raise UserError(
                f"backbone.name={self.config.backbone.name} cannot take data.image_size={side}: "
                f"{str(error).splitlines()[0]}"
            ) from error
        # A frozen backbone saves nothing, but still needs room for a layer or two.
        return max(sum(saved.values()) // 2, 40 * _FLOAT * side**2)
