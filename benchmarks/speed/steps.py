"""Whole networks, through the code that training and scoring run. The images are random."""

import math
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import torch

from benchmarks.speed.sparse import make_sparse
from benchmarks.speed.textbook import TEXTBOOK, textbook_step
from benchmarks.speed.timing import Bench, Case, Race, race
from benchmarks.speed.trees import FLOOR, OURS
from dndfnet.config.run import Config
from dndfnet.data.loading import Batch
from dndfnet.data.sampler import Sampler
from dndfnet.evaluation.tree_use import TreeUse
from dndfnet.forest.fitting import refresh_tree
from dndfnet.forest.products import linear
from dndfnet.forest.tree import Tree
from dndfnet.launch.settings import run_config
from dndfnet.models.network import Network
from dndfnet.runtime.distributed import Ranks
from dndfnet.training.saving import Saver
from dndfnet.training.step import TrainingStep

SOFTMAX, PER_NODE, ANY_LEAF = "softmax network", "per-node inputs", "forest.scouts=null"
TWO_PASSES = "train.statistics_samples=null"
MODERN = ("experiment=modern", "train.clip_norm=null", "softmax.label_smoothing=0")

# With the textbook network's dropout, so that both do the same work.
LATER_STEP = ("experiment=paper", "forest.trees=1", "network.dropout=[0.7,0.7,0.4]")


def network_of(bench: Bench, *overrides: str, width: int | None = None) -> tuple[Network, Config]:
    sizes = [f"forest.depth={bench.depth}", f"forest.trees={bench.trees}"]
    sizes += [f"forest.split_inputs={bench.inputs}", f"backbone.name={bench.backbone}"]
    config = run_config([*sizes, f"train.batch_size={bench.batch}", *overrides]).for_vectors(width)
    torch.manual_seed(0)
    return Network(config, bench.classes).to(bench.device), config


def _training_step(bench: Bench, *overrides: str, width: int | None = None) -> TrainingStep:
    return TrainingStep(*network_of(bench, *overrides, width=width), Ranks(bench.device))


def _step(bench: Bench, *overrides: str, width: int | None = None) -> Case:
    """On images, or on vectors of that `width`."""
    training = _training_step(bench, *overrides, width=width)
    return step_of(training, torch.randint(bench.classes, (training.config.train.batch_size,)))


def step_of(
    training: TrainingStep, labels: torch.Tensor, set_leaves: Callable[[Tree], None] = make_sparse
) -> Case:
    """On random samples with these labels. Trees that can go by class get made-up leaves first."""
    settings, side = training.config.train, training.config.data.image_size
    width = training.config.backbone.inputs
    known = labels.numpy() if training.network.passes.measures_a_part else None
    order = Sampler(len(labels), settings, labels=known)
    if width:
        images = torch.randn(order.images, width)
    else:
        images = torch.randint(256, (order.images, side, side, 3), dtype=torch.uint8)
    parts = map(torch.from_numpy, order.micro_batches(order.batch(0)))
    batches = [Batch(images[part], labels[part], part, []) for part in parts]
    measured = order.measured(order.batch(0))

    def step(count: int) -> Counter[str]:
        training.run(0, batches[:count], labels.numpy(), rate=1e-6, measured=measured)
        return Counter(training.clock.take_seconds())

    def as_trained() -> None:
        if training.config.forest.scouts is not None:
            for tree in training.network.trees:
                set_leaves(tree)

    return Case(partial(step, len(batches)), as_trained, partial(step, 1))


def one_tree_step(bench: Bench) -> Race:
    """An idle tree costs no time, so these forests have only the drawn one."""
    modern = partial(_step, bench, *MODERN, "forest.trees=1", "forest.trees_per_step=one")
    cases = {OURS: modern(), SOFTMAX: modern("head=softmax")}
    return race(bench, 3, cases | {PER_NODE: modern("forest.inputs_per=node")})


def all_trees_step(bench: Bench) -> Race:
    modern = partial(_step, bench, *MODERN)
    return race(bench, 3, {OURS: modern(), SOFTMAX: modern("head=softmax")})


def paper_step(bench: Bench) -> Race:
    """The same share of this batch gives the statistics as of the published one."""
    batch, published = 16 * bench.batch, run_config(["experiment=paper"]).train
    measured = max(3, math.ceil((published.statistics_samples or 0) / published.batch_size * batch))
    paper = partial(_step, bench, *LATER_STEP, f"train.batch_size={batch}")
    one_pass = paper("head=softmax", "network.standardize_features=false")
    cases = {OURS: paper(f"train.statistics_samples={measured}")}
    cases[TEXTBOOK] = textbook_step(
        bench.device, batch, min(bench.batch, published.micro_batch_size), bench.classes
    )
    return race(bench, 2, cases | {SOFTMAX: one_pass, TWO_PASSES: paper(TWO_PASSES)})


def stored_step(bench: Bench) -> Race:
    """On stored features. The rival's leaves are dense, and its cache holds all of its routing."""
    sizes = [f"train.batch_size={20 * bench.classes}", f"train.micro_batch_size={bench.batch}"]
    sizes += ["forest.routing_cache_gib=3"]
    stored = partial(_step, bench, *LATER_STEP, *sizes, width=bench.inputs + 12)
    return race(bench, 2, {OURS: stored(), ANY_LEAF: stored(ANY_LEAF)})


@torch.no_grad()
def scoring(bench: Bench, inputs_per: str) -> Race:
    """The forests' part of eval.py, with the statistics that it keeps for the report."""
    network, _ = network_of(bench, "experiment=paper", f"forest.inputs_per={inputs_per}")
    use = TreeUse(network.trees, bench.device)
    features = [torch.randn(bench.batch, width, device=bench.device) for width in network.widths]
    heads = list(zip(network.heads, features, strict=True))
    # One dense matrix stands for each forest's: it is far too large to stay in cache.
    matrices = [head.trees[0].splits.matrix() for head, _ in heads]
    mu = torch.rand(bench.batch, 2**bench.depth, device=bench.device)

    def products() -> None:
        for (head, seen), matrix in zip(heads, matrices, strict=True):
            for tree in head.trees:
                linear(tree.splits.inputs(seen), matrix)
                linear(mu, tree.leaves)

    ours = Case(lambda: [sum(head.members(seen, use)) for head, seen in heads])
    return race(bench, 3, {OURS: ours, FLOOR: Case(products)})


def overheads(bench: Bench) -> Race:
    """What a step does to the last forest's tree besides its products and its walk."""
    training = _training_step(bench, "experiment=paper", "forest.trees=1")
    tree = training.network.trees[-1]
    weight, counts = tree.splits.weight, tree.leaves.clone()
    dense = tree.splits.matrix()

    def give_gradient() -> None:
        weight.grad = torch.zeros_like(weight)

    cases = {
        OURS: Case(lambda: weight.detach().clone()),
        "expanding its weights": Case(tree.splits.matrix),
        "gathering their gradient": Case(lambda: tree.splits._gather(dense)),
        "the optimiser's step": Case(lambda: training.optimizer.step(1e-6), give_gradient),
        "refreshing online leaves": Case(lambda: refresh_tree(tree, counts, 1.0)),
    }
    return race(bench, 9, cases)


def saving(bench: Bench) -> Race:
    """How long the loop waits for a checkpoint of three trees a forest."""
    training = _training_step(bench, "experiment=paper", "forest.trees=3")
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Saver(Path(folder), training.config, training.ranks)) as saver,
    ):
        save = partial(saver.save, {"step": 1}, training.tensors())
        cases = {
            OURS: Case(partial(save, wait=False), saver.wait),
            "checkpoint.background=false": Case(partial(save, wait=True), saver.wait),
        }
        return race(bench, 3, cases)
