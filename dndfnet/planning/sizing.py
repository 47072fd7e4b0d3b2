"""Choosing the micro-batch and the routing cache to suit a GPU."""

import math
from collections.abc import Callable
from typing import Any

from dndfnet.config.run import Config
from dndfnet.planning.memory import MemoryPlan, total
from dndfnet.planning.shapes import GIB, Shapes

# Sizes grow only within this share of a GPU, which leaves room for cuDNN's workspaces.
_COMFORTABLE_SHARE = 0.85
_MICRO_BATCHES = (1024, 768, 512, 384, 256, 192, 128, 96, 64, 48, 32, 24, 16, 8)


def sized_for(plan: MemoryPlan, limit: int) -> MemoryPlan:
    """With the settings that `config.planned` names as large as suits a GPU of this size."""
    if not plan.on_gpu:
        return plan
    planned, shapes = plan.config.planned, plan.shapes
    if "train.micro_batch_size" in planned and shapes.plan.treats_samples_alone:
        sizes = [min(size, shapes.share) for size in _MICRO_BATCHES]
        plan = _largest(plan, "train.micro_batch_size", sizes, Shapes.gradient_pass, limit)
    if "forest.routing_cache_gib" in planned and shapes.schedule == "batch":
        # Ranks fit whole classes, so one may get a few more samples than its share.
        whole = math.ceil(110 * shapes.share * shapes.route / GIB) / 100
        caches = [round(whole * tenths / 10, 2) for tenths in range(10, -1, -1)]
        plan = _largest(plan, "forest.routing_cache_gib", caches, Shapes.leaf_fit, limit)
    return plan


def sized_settings(config: Config) -> dict[str, Any]:
    return {key: value for key, value in config.effective().items() if key in config.planned}


def _largest(
    plan: MemoryPlan, key: str, values: list[int] | list[float], phase: Callable, limit: int
) -> MemoryPlan:
    """Above the preset's value only with room to spare, and below it only out of need."""
    group, name = key.split(".")
    settings, fixed = getattr(plan.config, group), plan.fixed_bytes
    preset = getattr(settings, name)
    for value in sorted({*values, preset}, reverse=True):
        changed = {group: settings.model_copy(update={name: value})}
        shapes = plan.shapes.resized(plan.config.model_copy(update=changed))
        if fixed + total(phase(shapes)) <= limit * (_COMFORTABLE_SHARE if value > preset else 1):
            return MemoryPlan(shapes, plan.on_gpu)
    return plan
