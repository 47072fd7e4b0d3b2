"""One rank's share of the published step at full size, beside its rivals and beside the plan.

An early step sends each sample to every leaf, and a late one goes by class. The images are random,
and the leaves are made up. Overrides of train.py change the step.

    python -m benchmarks.published_step device=cuda precision=tf32 cluster.memory_gib=11.17
"""

import argparse
import math
import sys
from dataclasses import replace
from functools import partial

import torch

from benchmarks.speed.steps import step_of
from benchmarks.speed.textbook import COMPILED, TEXTBOOK, textbook_step
from benchmarks.speed.timing import Bench, Case, race
from dndfnet.config.cards import CARDS, Card
from dndfnet.errors import UserError
from dndfnet.evaluation.published import CLASSES, TRAINING_IMAGES
from dndfnet.forest.tree import Tree
from dndfnet.launch.settings import run_config
from dndfnet.models.network import Network
from dndfnet.planning.memory import MemoryPlan, make_plan
from dndfnet.planning.preflight import claim_room, memory_limit
from dndfnet.planning.shapes import GIB
from dndfnet.planning.sizing import sized_for
from dndfnet.planning.timing import step_seconds
from dndfnet.runtime.device import choose_device, describe, layout_for, prepare
from dndfnet.runtime.distributed import Ranks
from dndfnet.training.step import TrainingStep

RANKS = 12
KINDS = "late", "early", "textbook", "compiled"


def planned_share(overrides: list[str]) -> tuple[MemoryPlan, Ranks]:
    """The plan of a run whose whole batch is one rank's share, sized for this device."""
    published = run_config(["experiment=paper"]).train
    share = [f"train.batch_size={math.ceil(published.batch_size / RANKS)}"]
    share += [f"train.statistics_samples={math.ceil((published.statistics_samples or 0) / RANKS)}"]
    config = run_config(["experiment=paper", *share, *overrides])
    here = Ranks(choose_device(config.device))
    prepare(here.device, config.precision)
    classes = config.data.first_classes or CLASSES
    plan = make_plan(config, TRAINING_IMAGES, classes, 1, here.device.type == "cuda")
    plan = sized_for(plan, memory_limit(config, here))
    claim_room(plan, here)
    return plan, here


def make_dense(tree: Tree) -> None:
    """Every class has some of every leaf, and unlike uniform leaves these give a gradient."""
    tree.leaves.uniform_(0.5, 1.5)
    tree.leaves.div_(tree.leaves.sum(0))


def our_steps(plan: MemoryPlan, here: Ranks) -> dict[str, Case]:
    config, classes = plan.config, plan.shapes.classes
    network = Network(config, classes).to(here.device).lay_out(layout_for(here.device, config))
    training = TrainingStep(network, config, here)
    # The sampler deals a batch to the ranks in order of class.
    labels = torch.randint(max(2, classes // RANKS), (config.train.batch_size,))
    return {"late": step_of(training, labels), "early": step_of(training, labels, make_dense)}


def card_of(device: torch.device) -> Card | None:
    """The known card whose model is in the GPU's name, and whose memory is nearest."""
    if device.type != "cuda":
        return None
    name = describe(device).lower().replace(" ", "")
    gib = torch.cuda.get_device_properties(device).total_memory / GIB
    alike = [card for key, card in CARDS.items() if key.partition("-")[0] in name]
    return min(alike, key=lambda card: abs(card.gib - gib), default=None)


def measure(overrides: list[str], kinds: list[str], rounds: int) -> None:
    plan, here = planned_share(overrides)
    config, shapes, device = plan.config, plan.shapes, here.device
    on_gpu = device.type == "cuda"
    print(
        f"{shapes.batch:,} images in micro-batches of {shapes.micro_batch}, in {config.precision}, "
        f"on {describe(device)}",
        flush=True,
    )
    seconds = {}

    def time_it(name: str, case: Case) -> None:
        if on_gpu:  # cuDNN and Triton must have met every shape
            case = replace(case, warm_up=None)
        seconds[name] = race(Bench(device), rounds, {name: case})[name].median
        print(f"{name}: {seconds[name]:,.2f} s", flush=True)

    if {"late", "early"} & {*kinds}:
        ours = our_steps(plan, here)
        for kind in [kind for kind in ours if kind in kinds]:
            time_it(kind, ours[kind])
            if on_gpu:
                reserved = torch.cuda.max_memory_reserved(device) / GIB
                planned = plan.allocator_bytes(plan.memory_bytes) / GIB
                print(f"  torch reserved {reserved:.2f} GiB, and the plan has {planned:.2f}")
        del ours
    if card := card_of(device):
        least, most = step_seconds(shapes, card)
        print(f"The plan has {least:,.2f} to {most:,.2f} s for a late step on the {card.name}.")
    elif on_gpu:
        print("Skipped: the plan's seconds, as the planner does not know this card.")

    sizes = shapes.batch, shapes.micro_batch, shapes.classes, config.data.image_size
    rival = partial(textbook_step, device, *sizes, config.precision)
    for kind, name in (("textbook", TEXTBOOK), ("compiled", COMPILED)):
        if kind in kinds:
            time_it(name, rival(is_compiled=kind == "compiled"))
            if "late" in seconds:
                print(f"  the late step takes {seconds['late'] / seconds[name]:.2f} of that")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.published_step", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--only", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3)
    arguments = parser.parse_args()
    try:
        measure(arguments.overrides, arguments.only, arguments.rounds)
    except UserError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
