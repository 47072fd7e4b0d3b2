"""What `dndfnet-plan` says about a run, for data and GPUs that need not be here."""

import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from dndfnet.config.cards import Card
from dndfnet.config.data import DataConfig
from dndfnet.config.run import Config
from dndfnet.data.dataset import Dataset, Vectors
from dndfnet.data.finding.index import IndexEntry, build_index
from dndfnet.errors import UserError
from dndfnet.evaluation.published import CLASSES, TRAINING_IMAGES, VALIDATION_IMAGES
from dndfnet.forest.kernels.choice import OLDEST_GPU
from dndfnet.inference.feature_store import can_store
from dndfnet.planning.memory import make_plan
from dndfnet.planning.preflight import bytes_to_stage, claim_room, memory_limit, open_samples
from dndfnet.planning.shapes import GIB
from dndfnet.planning.sizing import sized_for, sized_settings
from dndfnet.planning.timing import (
    IMAGENET_FILE_BYTES,
    fixed_seconds,
    loading_rate,
    scoring_seconds,
    step_seconds,
)
from dndfnet.runtime.device import NO_NCCL, OLDEST_FOR_NCCL, choose_device, prepare
from dndfnet.runtime.distributed import Ranks

COMPILING_IS_NOT_COUNTED = (
    "The hours count no gain from backbone.compile. slurm/check.sh can measure it."
)
_STEPS_OF_A_TRIAL, _MICRO_BATCHES_OF_A_TRIAL = 6, 20
_OLDEST_FOR_TORCH, _OLDEST_FOR_CUDA_13 = (5, 0), (7, 5)


class Forecast:
    def __init__(
        self,
        config: Config,
        ranks: int,
        card: Card | None,
        packed: bool | None = None,
        gpus_a_node: int = 1,
    ) -> None:
        """`packed` says whether it will read a pack that is still to be made, if that is known."""
        self.card, self.gpus_a_node = card, gpus_a_node
        self.file_bytes: float | None = None  # the mean, if the images are not packed
        self.has_data = config.data.root is not None or config.data.builtin is not None
        if self.has_data:
            training, held_out = open_samples(config.data, staged=False)
            images, self.held_out, classes = len(training), len(held_out), len(training.classes)
            config = config.for_vectors(training.width)
            if not (packed or training.pixels or training.vectors):
                self.file_bytes = float(training.index.sizes[training.rows].mean())
        else:
            images, self.held_out, classes = _imagenet_size(config.data)
            if packed is False:
                self.file_bytes = IMAGENET_FILE_BYTES
        # A login node can plan for GPUs that it does not have.
        elsewhere = card or (config.device.startswith("cuda") and not torch.cuda.is_available())
        here = Ranks(choose_device("cpu" if elsewhere else config.device))
        if (gib := config.cluster.memory_gib) and not (card and card.gib < gib):
            self.source, self.limit = "cluster.memory_gib", int(gib * GIB)
        elif card:
            self.source, self.limit = f"the {card.name}", int(card.gib * GIB)
        else:
            self.source, self.limit = "this machine", 0 if elsewhere else memory_limit(config, here)
        on_gpu = bool(elsewhere) or here.device.type != "cpu"
        plan = make_plan(config, images, classes, ranks, on_gpu)
        self.plan = sized_for(plan, self.limit) if self.limit else plan
        self.is_too_large = 0 < self.limit < self.plan.memory_bytes

    @cached_property
    def hours(self) -> tuple[float, float]:
        """The least and the most on `card`, with the scorings on the way."""
        assert self.card
        shapes, run = self.plan.shapes, self.plan.sampler
        steps, loading = self._whole_steps(), self._loading_hours(self.file_bytes)
        a_step = step_seconds(shapes, self.card, self.gpus_a_node)
        scorings = math.ceil(run.last_step / (run.steps_per_epoch * run.config.eval_every))
        scored = self.held_out + min(run.config.eval_train_images, run.images)
        a_scoring = scoring_seconds(shapes, self.card, scored)
        least, most = (
            max(steps * step / 3600, loading) + scorings * scoring / 3600
            for step, scoring in zip(a_step, a_scoring, strict=True)
        )
        return least, most

    def lines(self) -> Iterator[tuple[str, str]]:
        """Each has a label, unless it continues the one before."""
        plan, card = self.plan, self.card
        config, shapes, run = plan.config, plan.shapes, plan.sampler
        data = f"{shapes.images:,} training and {self.held_out:,} held-out {config.unit}"
        note = "" if self.has_data else " (ImageNet's, as there is no data.root)"
        kept = plan.checkpoints_kept
        leaves, flops = shapes.trees * shapes.table // 4, shapes.flops()
        yield "Data", f"{data} of {shapes.classes:,} classes{note}"
        yield "Steps", f"{run.last_step:,}, at {run.steps_per_epoch:,} an epoch"
        yield "Parameters", f"{shapes.parameter_bytes() // 4:,}, and {leaves:,} leaf probabilities"
        yield "Checkpoint", f"{plan.checkpoint_bytes / GIB:,.2f} GiB, and room is needed for {kept}"
        yield "Arithmetic", f"{flops / 1e9:,.2f} GFLOP in a step, over all ranks"
        if moved := shapes.moved_by_an_image:
            yield "Backbone", f"{moved / 1e6:,.1f} MB read and written for an image"
        yield "Traffic", f"{shapes.traffic() / 1e9:,.2f} GB from each rank in a step"
        if plan.on_gpu:
            if sized := sized_settings(config):
                yield "Sized", " ".join(f"{key}={value}" for key, value in sized.items())
            yield "Host", f"{plan.host_bytes / GIB:,.2f} GiB a rank"
        if config.data.stage_dir:
            pixels = 3 * config.data.image_size**2 * (shapes.images + self.held_out)
            staged = (bytes_to_stage(config.data) if self.has_data else pixels) / GIB
            yield "Staged", f"{staged:,.2f} GiB a node, which on a tmpfs count against --mem"
        yield "Memory", f"{plan.memory_bytes / GIB:,.2f} GiB a rank, with ranks={run.ranks}"
        yield from (("", f"{need.size / GIB:8,.2f}  {need.what}") for need in plan.needs)

        allows = f"{self.source} allows {self.limit / GIB:.2f} GiB"
        unknown = "unknown: name the GPU as card=NAME, or its size as cluster.memory_gib=N"
        if self.is_too_large:
            yield "Fits", f"no: {allows}. {plan.advice(self.limit)}"
            return
        yield "Fits", f"yes: {allows}" if self.limit else unknown
        if card:
            yield from (("Card", note) for note in self._needs_of(card))
            yield from self._time_lines(card)

    def _needs_of(self, card: Card) -> Iterator[str]:
        if card.capability < _OLDEST_FOR_TORCH:
            yield "No current torch drives it. Its nearest working relative is card=p100-12gb."
        elif card.capability < OLDEST_FOR_NCCL and self.plan.sampler.ranks > 1:
            yield f"This run cannot start. {NO_NCCL}"
        elif card.capability < _OLDEST_FOR_CUDA_13:
            yield "It needs `make install-cuda12`."
        if card.capability >= OLDEST_GPU and self.plan.config.has_trees:
            yield "For Triton, every node needs a C compiler and Python.h."

    def _time_lines(self, card: Card) -> Iterator[tuple[str, str]]:
        plan, data, (least, most) = self.plan, self.plan.config.data, self.hours
        hours = f"{least:,.1f} to {most:,.1f} hours on {plan.sampler.ranks} × {card.name}"
        packed = "" if self.has_data else " for packed images"
        yield "Time", f"{hours}: an estimate{packed} from its data sheet, not a measurement"
        fixed = " to ".join(f"{1000 * each:,.0f}" for each in fixed_seconds(plan.shapes))
        yield "", f"It allows {fixed} ms a step for launching kernels, on any card."
        if card.tf32 and plan.config.precision == "float32":
            yield "", "That is in float32. Add precision=tf32, which slurm/train.sh would use here."
        if plan.config.backbone.compile:
            yield "", COMPILING_IS_NOT_COUNTED
        file_bytes = self.file_bytes if self.has_data else IMAGENET_FILE_BYTES
        unpacked = self._loading_hours(file_bytes) if file_bytes else 0
        if 3600 * unpacked > self._whole_steps() * step_seconds(plan.shapes, card)[0]:
            rate = f"data.workers={data.workers} gives {loading_rate(data, file_bytes):,.0f}"
            yield "Loading", f"At least {unpacked:,.1f} hours from files: {rate} images a second."
            can_pack = data.train_crop != "random"
            yield "", "Pack the images with `dndfnet-data pack`." if can_pack else "Add workers."

    def _whole_steps(self) -> float:
        """An epoch's last step may be a part of one."""
        shapes, run = self.plan.shapes, self.plan.sampler
        return shapes.images / shapes.batch * run.last_step / run.steps_per_epoch

    def _loading_hours(self, file_bytes: float | None) -> float:
        config, shapes = self.plan.config, self.plan.shapes
        if config.backbone.inputs or can_store(config, shapes.network):
            return 0.0
        if file_bytes and config.data.loader == "dali":  # its rate on a GPU is not known
            return 0.0
        images = self._whole_steps() * shapes.share * (2 if shapes.schedule == "epoch" else 1)
        return images / loading_rate(config.data, file_bytes) / 3600

    def one_rank(self) -> tuple[Config, Ranks, Dataset]:
        """Settings, a device and random samples for a few steps of one rank's work."""
        config, shapes = self.plan.config, self.plan.shapes
        wants_a_gpu = self.plan.on_gpu and config.device == "auto"
        here = Ranks(choose_device("cuda" if wants_a_gpu else config.device))
        prepare(here.device, config.precision)
        claim_room(self.plan, here)

        most = _MICRO_BATCHES_OF_A_TRIAL * shapes.micro_batch
        batch = min(shapes.share, most)
        rows = np.arange(min(most, shapes.images // shapes.ranks) // batch * batch or batch)
        brief = {"batch_size": batch, "lr": 0.0, "max_steps": _STEPS_OF_A_TRIAL}
        changes = {
            "init_from": None,
            "backbone": config.backbone.model_copy(update={"pretrained": False, "init_from": None}),
            "train": config.train.model_copy(update=brief | {"epochs": _STEPS_OF_A_TRIAL}),
        }
        # One micro-batch of distinct samples is enough, and takes no room.
        distinct = shapes.random_samples(shapes.micro_batch).numpy()
        ready = Vectors(distinct, rows % len(distinct))
        index = build_index(Path(), "random", (IndexEntry(str(row), 0, 0) for row in rows))
        classes = tuple(map(str, range(shapes.classes)))
        samples = Dataset(classes, rows % shapes.classes, index, rows, vectors=ready)
        return config.model_copy(update=changes), here, samples


def _imagenet_size(data: DataConfig) -> tuple[int, int, int]:
    """The subset's training images, held-out images and classes, if all classes are of one size."""
    classes = len(data.classes or ()) or data.first_classes or CLASSES
    training = TRAINING_IMAGES / CLASSES - data.holdout_per_class
    if classes > CLASSES or training < 1:
        raise UserError("ImageNet is too small for that subset or hold-out. Give your data.root.")
    training = min(training, data.train_per_class or training)
    validation = VALIDATION_IMAGES // CLASSES
    held_out = data.holdout_per_class or min(validation, data.val_per_class or validation)
    return round(classes * training), classes * held_out, classes
