"""What a run will need, and whether a rank has it, before anything large is built."""

import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from tqdm import tqdm

from dndfnet.config.run import Config
from dndfnet.errors import UserError
from dndfnet.runtime.device import limit_allocator, memory_bytes
from dndfnet.runtime.ranks import Ranks
from dndfnet.training.order import SampleOrder
from dndfnet.training.shapes import GIB, Need, Shapes

# Python with its libraries on a CPU. On a GPU, CUDA's context and NCCL's buffers.
_RUNTIME_BYTES = int(0.9 * GIB)
# These three are allowances, and have not been measured on a GPU.
_HOST_RUNTIME_BYTES = int(2.5 * GIB)  # with CUDA's libraries loaded
_DALI_BYTES = int(0.5 * GIB)
_WORKER_BYTES = int(0.05 * GIB)
# Blocks that torch's caching allocator holds and cannot reuse.
_FRAGMENTS_BYTES = int(0.25 * GIB)
# Sizes grow only within this share of a GPU, which leaves room for cuDNN's workspaces.
_COMFORTABLE_SHARE = 0.85
_MICRO_BATCHES = (1024, 768, 512, 384, 256, 192, 128, 96, 64, 48, 32, 24, 16, 8)


@dataclass(frozen=True)
class Plan:
    shapes: Shapes
    on_gpu: bool

    @property
    def config(self) -> Config:
        return self.shapes.config

    @property
    def order(self) -> SampleOrder:
        return SampleOrder(self.shapes.images, self.config.train)

    @property
    def needs(self) -> list[Need]:
        """Of the device, at a rank's peak."""
        shapes = self.shapes
        peak = max(shapes.gradient_pass(), shapes.leaf_fit(), shapes.scoring(), key=_total)
        fragments = [Need("the allocator's fragments", _FRAGMENTS_BYTES, "")]
        rest = fragments if self.on_gpu else shapes.decoded_images()
        return [
            need for need in (*self._beside_torch(), *shapes.state(), *peak, *rest) if need.size
        ]

    @property
    def memory_bytes(self) -> int:
        return _total(self.needs)

    @property
    def host_bytes(self) -> int:
        """For a rank with a GPU, whose network is built on the host and then moved."""
        passing = max(self.shapes.model_bytes(), _total(self.shapes.decoded_images()))
        workers = 0 if self.config.backbone.inputs else self.config.data.workers
        return _HOST_RUNTIME_BYTES + passing + workers * _WORKER_BYTES

    @property
    def checkpoint_bytes(self) -> int:
        return _total(self.shapes.state())

    def allocator_bytes(self, limit: int) -> int:
        return limit - _total(self._beside_torch())

    def advice(self, limit: int) -> str:
        """Suggest another model only if this one's state alone is too much."""
        lasting = _RUNTIME_BYTES + self.checkpoint_bytes > limit
        choices = (need for need in self.needs if need.lower and need.lasting == lasting)
        largest = max(choices, key=lambda need: need.size)
        return f"{largest.size / GIB:,.1f} GiB go to {largest.what}: lower {largest.lower}."

    def sized_for(self, limit: int) -> "Plan":
        """With the settings that `config.planned` names as large as suits a GPU of this size."""
        if not self.on_gpu:
            return self
        plan, shapes = self, self.shapes
        if "train.micro_batch_size" in self.config.planned and self._is_free_to_cut_the_batch():
            sizes = [min(size, shapes.share) for size in _MICRO_BATCHES]
            plan = plan._largest("train.micro_batch_size", sizes, Shapes.gradient_pass, limit)
        if "forest.routing_cache_gib" in self.config.planned and shapes.schedule == "batch":
            # Ranks fit whole classes, so one may get a few more samples than its share.
            whole = math.ceil(110 * shapes.share * shapes.route / GIB) / 100
            caches = [round(whole * tenths / 10, 2) for tenths in range(10, -1, -1)]
            plan = plan._largest("forest.routing_cache_gib", caches, Shapes.leaf_fit, limit)
        return plan

    def _largest(
        self, key: str, values: list[int] | list[float], phase: Callable, limit: int
    ) -> "Plan":
        """Above the preset's value only with room to spare, and below it only out of need."""
        group, name = key.split(".")
        settings = getattr(self.config, group)
        preset = getattr(settings, name)
        fixed = _total([*self._beside_torch(), *self.shapes.state()]) + _FRAGMENTS_BYTES
        for value in sorted({*values, preset}, reverse=True):
            changed = {group: settings.model_copy(update={name: value})}
            shapes = self.shapes.resized(self.config.model_copy(update=changed))
            if fixed + _total(phase(shapes)) <= limit * (
                _COMFORTABLE_SHARE if value > preset else 1
            ):
                return Plan(shapes, self.on_gpu)
        return self

    def _is_free_to_cut_the_batch(self) -> bool:
        """Batch norm sees each micro-batch, and so may the dropout of a timm model that trains."""
        backbone = self.config.backbone
        is_ours = backbone.name in ("googlenet", "lenet") or backbone.inputs or backbone.frozen
        return bool(is_ours) and not self.shapes.network.train().training_norms()

    def _beside_torch(self) -> list[Need]:
        decodes = self.on_gpu and self.config.data.loader == "dali"
        return [
            Need("the runtime", _RUNTIME_BYTES, ""),
            Need("DALI's pipelines", _DALI_BYTES * decodes, "it by giving data.loader=torch"),
        ]


def make_plan(config: Config, images: int, classes: int, ranks: int, on_gpu: bool) -> Plan:
    return Plan(Shapes(config, images, classes, ranks), on_gpu)


def memory_limit(config: Config, ranks: Ranks) -> int:
    own = memory_bytes(ranks.device, ranks.on_this_node)
    if not config.cluster.memory_gib:
        return own
    limit = int(config.cluster.memory_gib * GIB)
    return min(limit, own) if ranks.device.type == "cuda" else limit


def claim_room(plan: Plan, ranks: Ranks) -> None:
    """Refuse a run that this rank cannot hold, and keep torch within cluster.memory_gib."""
    config, limit = plan.config, memory_limit(plan.config, ranks)
    if plan.memory_bytes > limit:
        raise UserError(
            f"This run needs about {plan.memory_bytes / GIB:,.1f} GiB a rank, and a rank has "
            f"{limit / GIB:.1f}. {plan.advice(limit)} dndfnet-plan gives the details, and "
            "cluster.memory_gib sets the limit."
        )
    host = memory_bytes(torch.device("cpu"), ranks.on_this_node)
    if plan.on_gpu and plan.host_bytes > host:
        raise UserError(
            f"This run needs about {plan.host_bytes / GIB:,.1f} GiB of host memory a rank, and a "
            f"rank has {host / GIB:.1f}. Under Slurm, give sbatch at least "
            f"--mem={math.ceil(ranks.on_this_node * plan.host_bytes / GIB)}G."
        )
    limit_allocator(
        ranks.device, plan.allocator_bytes(limit) if config.cluster.memory_gib else None
    )


def require_disk(plan: Plan, folder: Path) -> None:
    if plan.checkpoint_bytes > (free := shutil.disk_usage(folder).free):
        needed, left = (tqdm.format_sizeof(n, "iB", 1024) for n in (plan.checkpoint_bytes, free))
        raise UserError(
            f"A checkpoint takes {needed}, and only {left} are free in {plan.config.run_dir}. "
            "Make room, or choose another run_dir."
        )


def _total(needs: list[Need]) -> int:
    return sum(need.size for need in needs)
