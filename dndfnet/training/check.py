"""The hours of a run, from a few steps of the real trainer. No run is written."""

import logging
import time
from dataclasses import replace
from threading import Event

import numpy as np
import torch

from dndfnet.config.run import Config
from dndfnet.data.sampler import Sampler
from dndfnet.errors import UserError
from dndfnet.evaluation.predictions import MICRO_BATCHES_A_BLOCK
from dndfnet.evaluation.scoring import score
from dndfnet.planning.forecast import Forecast
from dndfnet.planning.preflight import open_run
from dndfnet.runtime.device import autocast, describe, layout_for
from dndfnet.runtime.distributed import Ranks
from dndfnet.training import run_folder
from dndfnet.training.monitoring import peak_gpu_memory
from dndfnet.training.trainer import Trainer, set_up

log = logging.getLogger(__name__)

_MOST_STEPS, _ENOUGH_SECONDS = 50, 60
_SCORED_BY_A_RANK = 2048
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
    """Scaled up from the trainer's samples and ranks to those of the whole `run`."""
    ranks, epochs = trainer.ranks, run.last_step / run.steps_per_epoch
    a_sample = _seconds_to_train(trainer, run, stop) + trainer.fit_seconds / len(trainer.images)
    training = epochs * run.images * a_sample * ranks.size / run.ranks
    scored = held_out + min(run.config.eval_train_images, run.images)
    a_scoring = scored * _seconds_to_score(trainer) * ranks.size / run.ranks
    scoring = -(-epochs // run.config.eval_every) * a_scoring
    return (
        f"{(training + scoring) / 3600:,.2f} hours on {run.ranks} × {describe(ranks.device)}: "
        f"{training / run.last_step:,.2f} s a step, and {scoring / 3600:,.2f} hours of scoring"
    )


def _seconds_to_train(trainer: Trainer, run: Sampler, stop: Event) -> float:
    """For one sample, with all ranks at work."""
    seconds, sizes = [], []
    with trainer.batches() as feed:
        for step in range(min(_MOST_STEPS, trainer.sampler.last_step)):
            trainer.step(feed)
            seconds.append(trainer.step_seconds)
            sizes.append(len(trainer.sampler.batch(step)))
            # The first step has shown that catching up works. Time it only if most steps have it.
            plan = trainer.training_step.plan
            if run.last_step // 2 >= plan.catch_up_ends:
                trainer.training_step.plan = replace(plan, catch_up_steps=0)
            if step < 3:  # something to go by, should the time run out
                log.info(f"Step {step + 1} took {seconds[-1]:,.2f} s.")
            if trainer.ranks.any(sum(seconds[1:]) > _ENOUGH_SECONDS or stop.is_set())[0]:
                break
    # The first step compiles kernels and starts the loaders.
    return sum(seconds[1:] or seconds) / sum(sizes[1:] or sizes)


def _seconds_to_score(trainer: Trainer) -> float:
    """For one sample, with all ranks at work. A first call, on one sample, loads the kernels."""
    for most in (1, _SCORED_BY_A_RANK * trainer.ranks.size):
        some = trainer.held_out.select(np.arange(min(len(trainer.held_out), most)))
        started = time.perf_counter()
        score(trainer.network, trainer.config, some, trainer.ranks, in_even_shares=True)
    return (time.perf_counter() - started) / len(some)


def _compare_layouts(trainer: Trainer) -> str:
    own = layout_for(trainer.ranks.device, trainer.config)
    other = "channels_first" if own == "channels_last" else "channels_last"
    seconds = {layout: _seconds_in_the_backbone(trainer, layout) for layout in (own, other)}
    gains = seconds[other] < 0.9 * seconds[own]
    return (
        f"the backbone takes {1000 * seconds[own]:,.1f} ms a micro-batch in {own}, and "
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
