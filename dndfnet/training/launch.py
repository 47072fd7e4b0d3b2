"""From settings to a running loop. Every check comes before the first write."""

import logging
from contextlib import ExitStack, closing
from threading import Event

from dndfnet.config.run import Config
from dndfnet.data.loading import check_loader
from dndfnet.data.sets import ImageSet, held_out_split, open_images
from dndfnet.runtime.checkpoints import Checkpoint
from dndfnet.runtime.device import describe, prepare
from dndfnet.runtime.metrics_log import MetricsLog
from dndfnet.runtime.provenance import circumstances
from dndfnet.runtime.ranks import Ranks
from dndfnet.runtime.run_dir import RunDir
from dndfnet.runtime.wandb_mirror import mirrored_to_wandb
from dndfnet.training import state as states
from dndfnet.training.doubts import doubts
from dndfnet.training.loop import Loop
from dndfnet.training.order import SampleOrder
from dndfnet.training.planner import require_room
from dndfnet.training.resuming import checkpoint_to_continue, clear_the_way
from dndfnet.training.saving import Saver

log = logging.getLogger(__name__)


def train(config: Config, ranks: Ranks, stop: Event) -> bool:
    """Start or continue the run. True if it has reached its last step."""
    prepare(ranks.device, config.precision, config.cluster.memory_gib)
    check_loader(config.data)
    images = open_images(config.data, "train")
    held_out = open_images(config.data, held_out_split(config.data), images.classes)
    order = SampleOrder(len(images), config.train, config.seed, ranks.rank, ranks.size)
    run, classes = RunDir(config.run_dir), len(images.classes)

    with ExitStack() as stack:

        def claim() -> Checkpoint | None:
            stack.enter_context(run.locked())
            return checkpoint_to_continue(run, config, images)

        checkpoint = ranks.on_first(claim)
        if checkpoint and checkpoint.step >= order.last_step:
            log.info(f"{run.path} is already finished, at step {checkpoint.step}.")
            return True
        ranks.on_first(lambda: require_room(config, len(images), classes, ranks))
        _announce(config, ranks, images, held_out, order, checkpoint)
        state = (
            states.restore(checkpoint, config, classes, ranks)
            if checkpoint
            else states.begin(config, classes, ranks)
        )
        for doubt in doubts(config, state.trainer.network, order, classes):
            log.warning(doubt)

        metrics = None
        if ranks.is_first:
            clear_the_way(run, checkpoint)
            start = {"step": state.step, "settings": config.substance()} | circumstances(ranks)
            run.record_start(config, start)
            metrics = stack.enter_context(closing(MetricsLog(run.metrics_file, state.step)))
            stack.enter_context(mirrored_to_wandb(run, config.wandb.mode))
        saver = stack.enter_context(closing(Saver(run.checkpoints, config, ranks)))
        loop = Loop(config, ranks, run, images, held_out, order, state, saver, metrics)
        finished = loop.train(stop)
        if finished:
            log.info(f"Finished at step {state.step}.")
        else:
            log.info(f"Stopped and saved at step {state.step}. The same command continues the run.")
        return finished


def _announce(
    config: Config,
    ranks: Ranks,
    images: ImageSet,
    held_out: ImageSet,
    order: SampleOrder,
    checkpoint: Checkpoint | None,
) -> None:
    forest, classes = config.forest, len(images.classes)
    head = f"{forest.trees} trees of depth {forest.depth}" if config.head == "forest" else "softmax"
    watched = "held-out training" if config.data.holdout_per_class else "validation"
    log.info(f"Run:      {config.run_dir}")
    log.info(
        f"Data:     {len(images):,} training and {len(held_out):,} {watched} images "
        f"of {classes} classes, at {config.data.image_size} pixels"
    )
    log.info(f"Network:  {config.backbone.name}, with {config.backbone.taps} × {head}")
    log.info(
        f"Training: {order.last_step:,} steps of up to {config.train.batch_size:,} images, "
        f"on {ranks.size} × {describe(ranks.device)}"
    )
    if checkpoint:
        log.info(f"Continuing from step {checkpoint.step}.")
