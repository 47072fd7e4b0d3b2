"""One rank's share of a published step, on a stand-in GPU without values."""

from collections import Counter
from dataclasses import replace
from itertools import islice
from operator import attrgetter

import numpy as np
import torch

from dndfnet.data.loading import Batch
from dndfnet.data.sampler import Sampler
from dndfnet.evaluation.published import CLASSES, TRAINING_IMAGES
from dndfnet.forest.by_class import Support
from dndfnet.forest.kernels import choice
from dndfnet.forest.sharding import ClassShard
from dndfnet.launch.settings import run_config
from dndfnet.models.network import Network
from dndfnet.models.response_norm import layer as response_norm
from dndfnet.planning.memory import make_plan
from dndfnet.planning.shapes import GIB
from dndfnet.planning.sizing import sized_for
from dndfnet.runtime.distributed import Ranks
from dndfnet.training import leaf_schedules
from dndfnet.training.gradients import Accumulation
from dndfnet.training.step import TrainingStep
from tests.gpu import allocator
from tests.gpu.stand_in import DEVICE, Card


def published_step(gib, capability, ranks, *overrides, step=0, real_passes=None):
    """The first step is dense and catches up; any other goes by class.

    It has no values, so the supports are made up, and it cannot count the host's waits.
    Only the first `real_passes` micro-batches of each kind of pass really go through the network.
    """
    config = run_config(["experiment=paper", *overrides])
    plan = sized_for(make_plan(config, TRAINING_IMAGES, CLASSES, ranks, True), int(gib * GIB))
    config = plan.config
    network = Network(config, CLASSES, head_device="meta")
    own = slice(0, CLASSES // ranks)
    supports = {rows: step and _sparse(rows, config.forest.depth) for rows in {own.stop, CLASSES}}
    card = Card(capability, gib, has_values=False).plug_in()
    Support.of_each = lambda tables, *_: [
        _on_the_card(supports[len(pi)]) if step else None for pi in tables
    ]
    choice.objection_to_triton = lambda *_: None if capability >= choice.OLDEST_GPU else "too old"
    response_norm.objection_after_a_trial = choice.objection_to_triton
    leaf_schedules.dealer = lambda labels, *_, **__: (
        lambda features: ClassShard(features.clone(), labels % own.stop, own, [own], None)
    )
    training_step = TrainingStep(network.to(DEVICE), config, Ranks(DEVICE))
    everything, side = np.arange(config.train.batch_size), config.data.image_size
    order = Sampler(TRAINING_IMAGES, config.train, ranks=ranks, labels=everything % CLASSES)
    parts = order.micro_batches(everything)
    pixels = torch.zeros(max(map(len, parts)), side, side, 3, dtype=torch.uint8, device="meta")
    batches = [
        Batch(pixels[: len(part)], part % CLASSES, part, [])
        for part in map(torch.from_numpy, parts)
    ]
    if real_passes:
        _skip_most_micro_batches(network, real_passes)

    built, card.operations = len(card.allocations), 0
    training_step.enqueue(step, batches, everything, 0.1, order.measured(everything))
    # Later steps meet the blocks that the first has left.
    trace = card.allocations[:built] + 3 * _balanced(card.allocations[built:])
    return {
        "micro_batch": config.train.micro_batch_size,
        "cache_gib": config.forest.routing_cache_gib,
        "planned_gib": plan.memory_bytes / GIB,
        "peak_gib": int(np.cumsum([size for _, size in trace]).max()) / GIB,
        "fits": allocator.fits(trace, plan.allocator_bytes(int(gib * GIB))),
        "operations": card.operations,
        "products": card.products,
    }


def _skip_most_micro_batches(network, passes):
    calls = Counter()

    def mostly_skipped(real, images_of):
        def features(*given):
            calls[kind := (real, torch.is_grad_enabled())] += 1
            if calls[kind] <= passes:
                return real(*given)
            count = len(images_of(given[-1]))
            return [torch.empty(count, width, device=DEVICE) for width in network.widths]

        return features

    network.raw_features = mostly_skipped(network.raw_features, lambda images: images)
    Accumulation._single_pass = mostly_skipped(Accumulation._single_pass, attrgetter("images"))
    parts = Accumulation._parts
    Accumulation._parts = lambda *given: islice(parts(*given), passes)


def _sparse(classes, depth):
    """48 scattered leaves a class, which need more nodes than a trained tree's do."""
    pi = torch.zeros(classes, 2**depth).scatter_(1, torch.randint(2**depth, (classes, 48)), 1.0)
    return Support.of(pi, torch.arange(100 * classes) % classes)


def _on_the_card(support):
    tensors = {name: each for name, each in vars(support).items() if torch.is_tensor(each)}
    moved = {k: torch.empty(x.shape, dtype=x.dtype, device=DEVICE) for k, x in tensors.items()}
    return replace(support, **moved)


def _balanced(allocations):
    """Without what was allocated before them, and with all that they allocate freed at the end."""
    held, kept = {}, []
    for address, size in allocations:
        if size > 0 or held.pop(address, None):
            kept.append((address, size))
        if size > 0:
            held[address] = size
    return kept + [(address, -size) for address, size in held.items()]
