"""The trainer's dealings with the run's folder: whose it is, and what the run was made from.

Every rank calls the functions that take `ranks`, and the first rank alone calls the others.
"""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from typing import Any

from dndfnet import outages
from dndfnet.config.registry import plugin_code
from dndfnet.config.run import Config
from dndfnet.data.sampler import Sampler
from dndfnet.data.splits import Dataset
from dndfnet.inference.origin import Origin
from dndfnet.models.network import Network
from dndfnet.planning.sizing import sized_settings
from dndfnet.runtime.checkpoints import Checkpoint
from dndfnet.runtime.distributed import Ranks
from dndfnet.runtime.metrics_log import MetricsLog
from dndfnet.runtime.provenance import provenance
from dndfnet.runtime.run_dir import RunDir
from dndfnet.runtime.wandb_mirror import mirrored_to_wandb
from dndfnet.training.starting import (
    checkpoint_to_continue,
    clear_the_way,
    first_network,
    origin_and_unseen,
)
from dndfnet.training.state import State


def claim(
    config: Config, images: Dataset, ranks: Ranks, stack: ExitStack
) -> tuple[Checkpoint | None, bool]:
    """Locks the folder until `stack` closes. Returns its checkpoint, and whether it is finished."""
    run = RunDir(config.run_dir)
    ranks.on_first(lambda: stack.enter_context(run.locked()))
    checkpoint, is_finished = look_into(config, images, ranks)
    if checkpoint and is_finished:
        ranks.on_first(lambda: run.record_places(config.data))
    return checkpoint, is_finished


def look_into(config: Config, images: Dataset, ranks: Ranks) -> tuple[Checkpoint | None, bool]:
    """Refuses a folder that holds another run. Returns what `claim` does, but writes nothing."""
    return ranks.on_first(lambda: checkpoint_to_continue(config, images))


def find_origin(
    config: Config, images: Dataset, held_out: Dataset, last: Checkpoint | None, ranks: Ranks
) -> tuple[Origin, Dataset]:
    """Returns what the run is made from, and the held-out samples that are no part of that."""
    return origin_and_unseen(config, images, held_out, last, ranks)


def starting_network(
    config: Config, classes: Sequence[str], last: Checkpoint | None, ranks: Ranks
) -> Network:
    """Builds the network with its first weights, or with any if `last` is about to replace them."""
    if last:
        return Network(config, len(classes)).to(ranks.device)
    return first_network(config, classes, ranks)


def record_start(
    given: Config,
    sized: Config,
    origin: Origin,
    last: Checkpoint | None,
    step: int,
    ranks: Ranks,
) -> None:
    """Makes a start's first writes. `sized` is `given`, as the planner has sized it."""
    run = RunDir(given.run_dir)

    def write() -> None:
        clear_the_way(run, last)
        origin.save(run)
        start = {"step": step, "settings": sized.result_settings()} | provenance(ranks)
        start["code"] = plugin_code(sized.head, sized.backbone.name)
        run.record_start(given, start | {"planned": sized_settings(sized)})

    ranks.on_first(write)


def open_log(config: Config, state: State, sampler: Sampler, stack: ExitStack) -> MetricsLog:
    """Opens metrics.jsonl after the last logged step, and its mirror, until `stack` closes."""
    run = RunDir(config.run_dir)
    last_logged = state.step - 1 if state.unlogged else state.step
    opening = partial(MetricsLog, run.metrics_file, last_logged)
    metrics = stack.enter_context(closing(outages.writing(opening, run.metrics_file)))
    stack.enter_context(mirrored_to_wandb(run, config.wandb.mode, sampler.steps_per_epoch))
    return metrics


def checkpoint_header(
    given: Config, state: State, images: Dataset, sampler: Sampler
) -> dict[str, Any]:
    return asdict(state) | {
        "steps_per_epoch": sampler.steps_per_epoch,
        "total_steps": sampler.total_steps,
        "training_images": len(images),
        "training_fingerprint": images.fingerprint,
        "classes": images.classes,
        "config": given.model_dump(mode="json"),
    }
