"""The hours of a run, from a few steps of the real trainer. No run is written."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from threading import Event

import numpy as np
import torch

from dndfnet.config.run import Config
from dndfnet.data.sampler import Sampler
from dndfnet.errors import UserError, counted
from dndfnet.evaluation.predictions import MICRO_BATCHES_A_BLOCK
from dndfnet.evaluation.scoring import score
from dndfnet.forest.tree import Tree
from dndfnet.planning.forecast import Forecast
from dndfnet.planning.preflight import open_run
from dndfnet.runtime.device import autocast, describe, layout_for
from dndfnet.runtime.distributed import Ranks
from dndfnet.training import run_folder
from dndfnet.training.feeding import Feed
from dndfnet.training.monitoring import peak_gpu_memory
from dndfnet.training.trainer import Trainer, set_up

log = logging.getLogger(__name__)

_MOST_STEPS, _ENOUGH_SECONDS = 50, 60  # for each kind of step
_SCORED_BY_A_RANK = 2048
# By its tenth turn, a tree of the published size took a twentieth of the time of its first ones.
_DENSE_TURNS = 10
_MOST_PASSES, _SECONDS_A_LAYOUT = 20, 2


def check(config: Config, ranks: Ranks, stop: Event) -> None:
    """`--check`: the run's own start-up and steps, on all its ranks."""
    config, images, held_out = open_run(config, ranks)
    run_folder.look_into(config, images, ranks)
    trainer, _ = set_up(config, ranks, images, held_out, None)
    log.info("Every rank has passed the start-up checks.")
    if not trainer.store_features(stop):
        raise UserError("Stopped while storing features. The same command completes them.")
    hours = _hours(trainer, trainer.sampler, len(trainer.held_out), stop)
    if peak := peak_gpu_memory(ranks.device):
        log.info(f"Memory:   torch has reserved {peak['peak_gpu_gib']:.2f} GiB on the first rank")
    log.info(f"Time:     {hours}. Loading and communication are included.")
    if not trainer.images.vectors and not stop.is_set():
        log.info(f"Layout:   {_compare_layouts(trainer)}")


def trial(forecast: Forecast) -> str:
    """`trial=true`: one rank's steps on random samples, so it needs no data and no other rank."""
    config, here, samples = forecast.one_rank()
    a_block = np.arange(len(samples))[: MICRO_BATCHES_A_BLOCK * config.train.micro_batch_size]
    trainer = Trainer(config, here, samples, samples.select(a_block))
    return _hours(trainer, forecast.plan.sampler, forecast.held_out, Event())


def _hours(trainer: Trainer, run: Sampler, held_out: int, stop: Event) -> str:
    """Scales the trainer's seconds up from its samples and ranks to those of the whole `run`."""
    ranks = trainer.ranks
    for_the_ranks = ranks.size / run.ranks
    samples_a_step = run.images / run.steps_per_epoch
    early_steps = min(_early_steps(trainer), run.last_step)
    late_steps = run.last_step - early_steps

    def a_step(seconds_a_sample: float) -> float:
        epochs_fit = trainer.fit_seconds / len(trainer.images)
        return (seconds_a_sample + epochs_fit) * samples_a_step * for_the_ranks

    at_hand = trainer.sampler.last_step
    with trainer.batches() as feed:
        if early_steps and late_steps and at_hand > 1:
            early = a_step(_seconds_a_sample(trainer, feed, min(early_steps, at_hand // 2), stop))
            log.info("The next steps are made like those of a trained forest.")
            late = a_step(_seconds_a_late_sample(trainer, feed, at_hand - trainer.state.step, stop))
            steps = (
                f"{early:,.2f} s a step for the first {counted(early_steps, 'step')}, "
                f"{late:,.2f} s a step after that"
            )
        else:
            early = late = a_step(_seconds_a_sample(trainer, feed, at_hand, stop))
            steps = f"{late:,.2f} s a step"
    training = early_steps * early + late_steps * late

    scored = held_out + min(run.config.eval_train_images, run.images)
    scorings = math.ceil(run.last_step / (run.steps_per_epoch * run.config.eval_every))
    scoring = scorings * scored * _seconds_to_score(trainer) * for_the_ranks
    return (
        f"{(training + scoring) / 3600:,.2f} hours on {run.ranks} × {describe(ranks.device)}: "
        f"{steps}, and {scoring / 3600:,.2f} hours of scoring"
    )


def _early_steps(trainer: Trainer) -> int:
    """Counts a run's first steps, in which trees catch up or cannot yet go by class."""
    plan, forest = trainer.training_step.plan, trainer.config.forest
    steps = 0.0
    if plan.goes_by_class:
        steps = _DENSE_TURNS / forest.steps_a_tree(1)
    if plan.catch_up_steps and math.isfinite(plan.catch_up_ends):
        steps = max(steps, plan.catch_up_ends)
    return round(steps)


def _seconds_a_late_sample(trainer: Trainer, feed: Feed, most_steps: int, stop: Event) -> float:
    """Times steps whose trees have finished catching up, and have sparse leaves if they ever do."""
    plan, network = trainer.training_step.plan, trainer.network
    if math.isfinite(plan.catch_up_ends):
        trainer.training_step.plan = replace(plan, catch_up_steps=0)
    if not plan.goes_by_class:
        return _seconds_a_sample(trainer, feed, most_steps, stop)
    for tree in network.trees:
        make_sparse(tree)

    def undo_the_fit() -> None:
        for head in network.heads:
            for tree in head.active_trees:
                make_sparse(tree)

    return _seconds_a_sample(trainer, feed, most_steps, stop, after_each=undo_the_fit)


def make_sparse(tree: Tree) -> None:
    """Gives each leaf one random class. A class then has about a trained tree's nodes."""
    classes, leaves = tree.leaves.shape
    owners = torch.randint(classes, (1, leaves), generator=torch.Generator().manual_seed(0))
    floor = tree.floor / classes
    tree.leaves.fill_(floor)
    tree.leaves.scatter_(0, owners.to(tree.leaves.device), floor + 1 - tree.floor)


def _seconds_a_sample(
    trainer: Trainer,
    feed: Feed,
    most_steps: int,
    stop: Event,
    after_each: Callable[[], None] | None = None,
) -> float:
    """Times the trainer's next steps, with all ranks at work."""
    seconds, sizes = [], []
    for _ in range(min(most_steps, _MOST_STEPS)):
        sizes.append(len(trainer.sampler.batch(trainer.state.step)))
        trainer.step(feed)
        seconds.append(trainer.step_seconds)
        if len(seconds) <= 3:  # something to go by, should the time run out
            log.info(f"Step {trainer.state.step} took {seconds[-1]:,.2f} s.")
        if after_each:
            after_each()
        if trainer.ranks.any(sum(seconds[1:]) > _ENOUGH_SECONDS or stop.is_set())[0]:
            break
    # The first step of a kind compiles kernels, and the very first also starts the loaders.
    return sum(seconds[1:] or seconds) / sum(sizes[1:] or sizes)


def _seconds_to_score(trainer: Trainer) -> float:
    """Times one sample's share, with all ranks at work. A first call loads the kernels."""
    for most in (trainer.ranks.size, _SCORED_BY_A_RANK * trainer.ranks.size):
        samples = trainer.held_out.select(np.arange(min(len(trainer.held_out), most)))
        started = time.perf_counter()
        score(trainer.network, trainer.config, samples, trainer.ranks, in_even_shares=True)
    return (time.perf_counter() - started) / len(samples)


def _compare_layouts(trainer: Trainer) -> str:
    chosen = layout_for(trainer.ranks.device, trainer.config)
    other = "channels_first" if chosen == "channels_last" else "channels_last"
    seconds = {layout: _seconds_in_the_backbone(trainer, layout) for layout in (chosen, other)}
    gains = seconds[other] < 0.9 * seconds[chosen]
    return (
        f"the backbone takes {1000 * seconds[chosen]:,.1f} ms a micro-batch in {chosen}, and "
        f"{1000 * seconds[other]:,.1f} ms in {other}. "
        + (f"Give cluster.layout={other}." if gains else "Keep the first.")
    )


def _seconds_in_the_backbone(trainer: Trainer, layout: str) -> float:
    """The best of a few passes, forward and back. In the first, cuDNN chooses its algorithms."""
    config, device, sampler = trainer.config, trainer.ranks.device, trainer.sampler
    network, side = trainer.network.lay_out(layout).train(), config.data.image_size
    size = max(map(len, sampler.micro_batches(sampler.batch(0))), default=1)
    images = torch.randint(256, (size, side, side, 3), dtype=torch.uint8).to(device)
    seconds: list[float] = []
    while len(seconds) < _MOST_PASSES and sum(seconds[1:]) < _SECONDS_A_LAYOUT:
        started = time.perf_counter()
        with autocast(device, config.precision):
            total = torch.cat(network.raw_features(images), 1).sum()
        if total.requires_grad:
            total.backward()
        total.item()  # which waits for a GPU
        seconds.append(time.perf_counter() - started)
        network.zero_grad()
    return min(seconds)
