"""The races, and the targets that they are held to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from benchmarks.speed import inference, sparse, steps, textbook, trees
from benchmarks.speed.inference import DENSE, EXACT
from benchmarks.speed.sparse import ALL_NODES, SOFTMAX_LAYER
from benchmarks.speed.steps import ANY_LEAF, SOFTMAX
from benchmarks.speed.timing import Bench, Race
from benchmarks.speed.trees import COMPILED, FLOOR, LINEAR, TEXTBOOK, TRAFFIC


@dataclass(frozen=True)
class Event:
    title: str
    run: Callable[[Bench], Race]
    # For a rival, the most that dndfnet may take as a multiple of its time.
    targets: dict[str, float] = field(default_factory=dict)
    gpu_targets: dict[str, float] | None = None  # where they differ


def _fresh_and_saturated(
    name: str,
    title: str,
    run: Callable[..., Race],
    targets: dict[str, float],
    gpu_targets: dict[str, float] | None = None,
) -> dict[str, Event]:
    return {
        name: Event(title, partial(run, saturated=False), targets, gpu_targets),
        f"{name}-saturated": Event(
            f"{title}, saturated", partial(run, saturated=True), targets, gpu_targets
        ),
    }


RATIOS = {
    **_fresh_and_saturated(
        "tree",
        "One tree, forward and backward",
        partial(trees.one_tree, precision="float32"),
        {FLOOR: 1.15, LINEAR: 1.25, TEXTBOOK: 1 / 3},
    ),
    **_fresh_and_saturated(
        "bfloat16",
        "One tree in bfloat16",
        partial(trees.one_tree, precision="bfloat16"),
        {FLOOR: 1.5, TEXTBOOK: 1 / 3},
    ),
    **_fresh_and_saturated(
        "walk", "The walk alone", trees.walk, {COMPILED: 1 / 8}, {COMPILED: 1 / 2, TRAFFIC: 2}
    ),
    **_fresh_and_saturated(
        "leaves", "20 leaf iterations on 4,096 samples", trees.leaf_fit, {"forward and backward": 2}
    ),
    "by-class": Event(
        "One tree's gradient by class, on 100,000 samples",
        sparse.by_class,
        {SOFTMAX_LAYER: 1.5, ALL_NODES: 0.05},
    ),
    "step-stored": Event("A step on 20,000 stored features", steps.stored_step, {ANY_LEAF: 0.1}),
    "step-one": Event(
        "A step at 224 pixels, one tree a forest", steps.one_tree_step, {SOFTMAX: 1.1}
    ),
    "step-all": Event("A step at 224 pixels, all 30 trees", steps.all_trees_step, {SOFTMAX: 1.5}),
    "step-paper": Event(
        "The published step on 4,096 images",
        steps.paper_step,
        {SOFTMAX: 1.15, textbook.TEXTBOOK: 0.6},
        {SOFTMAX: 1.15, textbook.TEXTBOOK: 0.5},
    ),
    **{
        f"scoring-{unit}": Event(
            f"Evaluating 30 trees, inputs per {unit}",
            partial(steps.scoring, inputs_per=unit),
            {FLOOR: 1.3},
        )
        for unit in ("node", "tree")
    },
    "saving": Event("Waiting for a checkpoint of 9 trees", steps.saving),
    "overheads": Event("Copying one tree's weights", steps.overheads),
    "routed-one": Event("One image, whole model, 16 paths", inference.whole_model, {SOFTMAX: 2}),
    "routed": Event("256 images, 30 trees, 16 paths", inference.forests, {EXACT: 1 / 3}),
    "exact-one": Event("One image, 30 trees, exact", inference.one_image, {DENSE: 1 / 3}),
}
GROWTH = ("depth", "trees", "classes", "batch")

RACES: dict[str, Callable[[Bench], Race]] = {
    **{name: event.run for name, event in RATIOS.items()},
    **{axis: partial(trees.growth, axis=axis) for axis in GROWTH},
}
