"""Say what a run will need, before anything is queued.

  dndfnet-plan experiment=paper cluster=k40 ranks=12
  dndfnet-plan experiment=paper data.root=DIR forest.depth=12 ranks=8 trial=true

It takes the overrides of dndfnet-train, and two of its own:

  ranks=N      the number of GPUs or processes (1)
  trial=true   time a few steps on this machine's device, and estimate the run's hours

Without data.root it assumes ImageNet's size. The exit status is 1 if the run does not fit.
"""

import logging
from collections.abc import Sequence

from pydantic import PositiveInt

from dndfnet.cli.command import run_command
from dndfnet.cli.overrides import checked, run_config, take_own
from dndfnet.config.base import Settings
from dndfnet.config.data import DataConfig
from dndfnet.config.run import Config
from dndfnet.errors import UserError

log = logging.getLogger(__name__)


class _Options(Settings):
    ranks: PositiveInt = 1
    trial: bool = False


def main() -> None:
    run_command(_work, __doc__)


def _work(arguments: Sequence[str]) -> int:
    own, overrides = take_own(arguments, _Options.model_fields)
    return _plan(run_config(overrides), checked(_Options, own))


def _plan(config: Config, options: _Options) -> int:
    import torch

    from dndfnet.runtime.device import choose_device, describe, prepare
    from dndfnet.runtime.ranks import Ranks
    from dndfnet.training.planner import GIB, make_plan, memory_limit
    from dndfnet.training.trial import timed_trial

    config, (images, held_out, classes) = _with_data(config)
    # A login node can plan for GPUs that it does not have.
    elsewhere = config.device.startswith("cuda") and not torch.cuda.is_available()
    here = Ranks(choose_device("cpu" if elsewhere and not options.trial else config.device))
    plan = make_plan(config, images, classes, options.ranks, elsewhere or here.device.type != "cpu")

    every = config.checkpoint.keep_every_epochs
    milestones = config.train.epochs // every if every else 0
    _line("Steps", f"{plan.order.last_step:,}, at {plan.order.steps_per_epoch:,} an epoch")
    _line("Parameters", f"{plan.parameters:,}, and {plan.leaf_probabilities:,} leaf probabilities")
    _line(
        "Checkpoint",
        f"{plan.checkpoint_bytes / GIB:,.2f} GiB, and room is needed for "
        f"{config.checkpoint.keep + 1 + milestones}",
    )
    _line("Traffic", f"{plan.traffic_bytes / 1e9:,.2f} GB from each rank in a step")
    _line("Memory", f"{plan.memory_bytes / GIB:,.2f} GiB a rank, with ranks={options.ranks}")
    for need in plan.needs:
        _line("", f"{need.size / GIB:8,.2f}  {need.what}")

    if elsewhere and not config.cluster.memory_gib:
        _line("Fits", "unknown: give the GPU's size as cluster.memory_gib=N")
    else:
        limit = memory_limit(config, here)
        source = "cluster.memory_gib" if config.cluster.memory_gib else "this machine"
        if plan.memory_bytes > limit:
            _line("Fits", f"no: {source} allows {limit / GIB:.2f} GiB. {plan.advice(limit)}")
            return 1
        _line("Fits", f"yes: {source} allows {limit / GIB:.2f} GiB")

    if not options.trial:
        _line("Time", "add trial=true on the hardware that you will use")
        return 0
    prepare(here.device, config.precision, config.cluster.memory_gib)
    timing = timed_trial(config, plan.order, held_out, classes, options.ranks, here)
    _line(
        "Time",
        f"{timing.training_hours + timing.scoring_hours:,.2f} hours on {options.ranks} × "
        f"{describe(here.device)}: {timing.step_seconds:,.2f} s a step, and "
        f"{timing.scoring_hours:,.2f} hours of scoring",
    )
    _line("", "Loading, communication and saving come on top.")
    return 0


def _with_data(config: Config) -> tuple[Config, tuple[int, int, int]]:
    """The settings for this data, and its training samples, held-out samples and classes."""
    from dndfnet.data.sets import held_out_split, open_images

    if config.data.root is None and config.data.builtin is None:
        size, note = _imagenet_size(config.data), " (ImageNet's, as there is no data.root)"
    else:
        images = open_images(config.data, "train")
        held_out = open_images(config.data, held_out_split(config.data), images.classes)
        size, note = (len(images), len(held_out), len(images.classes)), ""
        config = config.for_vectors(images.width)
    text = f"{size[0]:,} training and {size[1]:,} held-out {config.unit} of {size[2]:,} classes"
    _line("Data", text + note)
    return config, size


def _imagenet_size(data: DataConfig) -> tuple[int, int, int]:
    """That of the subset asked for, taking all classes to be of one size."""
    from dndfnet.evaluation.published import CLASSES, TRAINING_IMAGES, VALIDATION_IMAGES

    classes = len(data.classes or ()) or data.first_classes or CLASSES
    training = TRAINING_IMAGES / CLASSES - data.holdout_per_class
    if classes > CLASSES or training < 1:
        raise UserError("ImageNet is too small for that subset or hold-out. Give your data.root.")
    training = min(training, data.train_per_class or training)
    validation = VALIDATION_IMAGES // CLASSES
    held_out = data.holdout_per_class or min(validation, data.val_per_class or validation)
    return round(classes * training), classes * held_out, classes


def _line(label: str, text: str) -> None:
    log.info(f"{label:<12}{text}")
