"""A run from top to bottom: set up, and then step, score, log and save until it ends or stops."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import islice
from threading import Event
from typing import Any

import numpy as np
from torch import Tensor

from dndfnet import outages
from dndfnet.config.limits import FEWEST_TO_STANDARDIZE
from dndfnet.config.registry import plugin_code
from dndfnet.config.run import Config
from dndfnet.data.loading import Batch, Request, load
from dndfnet.data.randomness import training_sample
from dndfnet.data.sampler import Sampler
from dndfnet.data.splits import Dataset
from dndfnet.errors import FailedToLearn, LoadingFailed, NotLearning, UserError
from dndfnet.evaluation.tally import head_names
from dndfnet.inference.feature_store import can_store, with_stored_features
from dndfnet.inference.origin import Origin
from dndfnet.models.network import Network
from dndfnet.models.plugin_checks import check_plugins
from dndfnet.planning.preflight import fit_to_ranks, open_run
from dndfnet.planning.sizing import sized_settings
from dndfnet.runtime.checkpoints import Checkpoint
from dndfnet.runtime.device import layout_for
from dndfnet.runtime.distributed import Ranks
from dndfnet.runtime.journal import Journal
from dndfnet.runtime.metrics_log import MetricsLog
from dndfnet.runtime.progress import progress
from dndfnet.runtime.provenance import provenance
from dndfnet.runtime.run_dir import RunDir
from dndfnet.runtime.wandb_mirror import mirrored_to_wandb
from dndfnet.training.first_pass import measure_statistics
from dndfnet.training.monitoring import announce, held_out_scores, peak_gpu_memory, summary
from dndfnet.training.optimizer import learning_rate
from dndfnet.training.saving import Saver
from dndfnet.training.setting_warnings import setting_warnings
from dndfnet.training.starting import (
    checkpoint_to_continue,
    clear_the_way,
    first_network,
    origin_and_unseen,
)
from dndfnet.training.step import StepResult, TrainingStep
from dndfnet.training.watchdog import Symptoms, Watchdog

log = logging.getLogger(__name__)

_SAMPLES_FOR_STATISTICS = 2000


def train(config: Config, ranks: Ranks, stop: Event) -> bool:
    """Start or continue the run. True at its last step. Every check comes before any write."""
    config, images, held_out = open_run(config, ranks)
    run = RunDir(config.run_dir)
    with ExitStack() as stack:
        ranks.on_first(lambda: stack.enter_context(run.locked()))
        checkpoint, is_finished = ranks.on_first(lambda: checkpoint_to_continue(config, images))
        if checkpoint and is_finished:
            ranks.on_first(lambda: run.record_places(config.data))
            log.info(f"{run.path} is already finished, at step {checkpoint.step}.")
            return True
        journal = stack.enter_context(Journal(run.path, ranks.size))
        trainer, origin = set_up(config, ranks, images, held_out, checkpoint)
        ranks.on_first(lambda: clear_the_way(run, checkpoint))
        ranks.on_first(lambda: trainer.open_log(run, origin, stack))
        sizes = {"samples": len(images), "steps_per_epoch": trainer.sampler.steps_per_epoch}
        ranks.on_first(lambda: journal.begin(**sizes))
        if not trainer.store_features(stop):
            log.info("Stopped while storing features. The same command completes them.")
            return False
        finished, step = trainer.train(stop), trainer.state.step
        if finished:
            log.info(f"Finished at step {step}.")
        else:
            log.info(f"Stopped and saved at step {step}. The same command continues the run.")
        return finished


def set_up(
    config: Config, ranks: Ranks, images: Dataset, held_out: Dataset, last: Checkpoint | None
) -> tuple["Trainer", Origin]:
    """All of a start that writes nothing, which `--check` goes through too."""
    origin, held_out = origin_and_unseen(config, images, held_out, last, ranks)
    trainer = Trainer(fit_to_ranks(config, images, ranks), ranks, images, held_out, last, config)
    ranks.on_first(lambda: check_plugins(config, trainer.network, len(images.classes)))
    announce(trainer.config, trainer.network, ranks, images, held_out)
    if last:
        log.info(f"Continuing from step {last.step}.")
    classes = len(images.classes)
    for warning in setting_warnings(trainer.config, trainer.network, trainer.sampler, classes):
        log.warning(warning)
    return trainer, origin


@dataclass
class State:
    """How far the run has come. A checkpoint's header has these fields."""

    step: int = 0
    seconds: float = 0.0  # spent in steps
    unreadable: int = 0  # training images in this epoch
    symptoms: Symptoms = field(default_factory=Symptoms)
    # Of the last step, while its held-out scores are still owed and so it is not in the log.
    unlogged: dict[str, Any] | None = None


@dataclass
class Loaded:
    """A step's samples on this rank, and how all ranks fared with theirs."""

    batches: list[Batch]
    failure: LoadingFailed | None = None
    any_failed: bool = False
    unreadable: int = 0


class Trainer:
    def __init__(
        self,
        config: Config,
        ranks: Ranks,
        images: Dataset,
        held_out: Dataset,
        checkpoint: Checkpoint | None = None,
        given: Config | None = None,
    ) -> None:
        self.config, self.ranks, self.images, self.held_out = config, ranks, images, held_out
        # The run stores the settings before the planner sized any: its next device may be another.
        self.given = given or config
        if checkpoint:
            self.network = Network(config, len(images.classes)).to(ranks.device)
        else:
            self.network = first_network(config, images.classes, ranks)
        self.network.lay_out(layout_for(ranks.device, config))
        if self.network.standardizes_by_batch and config.train.batch_size < FEWEST_TO_STANDARDIZE:
            raise UserError(
                f"A batch of {config.train.batch_size} is too small to standardize features by. "
                f"Give at least train.batch_size={FEWEST_TO_STANDARDIZE}, or "
                "network.standardize_features=false."
            )
        labels = images.labels if self.network.measures_a_part else None
        self.sampler = Sampler(
            len(images), config.train, config.seed, ranks.rank, ranks.size, labels
        )
        self.training_step = TrainingStep(self.network, config, ranks)
        self.training_step.optimizer.suit_decay_to(len(images))
        self.training_step.leaves.suit_to(images.labels)
        self.state = State()
        if checkpoint:
            checkpoint.load_into(self.training_step.tensors())
            stored = {k: v for k, v in checkpoint.header.items() if k in vars(self.state)}
            stored["symptoms"] = Symptoms(**stored.get("symptoms", {}))
            self.state = State(**stored)
        folder = RunDir(config.run_dir).checkpoints
        self.saver = Saver(folder, config, ranks, self.sampler.steps_per_epoch)
        self.metrics: MetricsLog | None = None  # on the first rank
        self.step_seconds = self.fit_seconds = 0.0  # the last step alone, and an epoch's leaf fit
        self._votes: list[bool] = []  # whether any rank has each of the last step's wishes
        self._next: Loaded | None = None
        self._first_steps: list[float] = []  # their seconds, in this start
        self._saved_step, self._measured_step = self.state.step, -1

    def open_log(self, run: RunDir, origin: Origin, stack: ExitStack) -> None:
        config, state = self.config, self.state
        origin.save(run)
        start = {"step": state.step, "settings": config.result_settings()} | provenance(self.ranks)
        start["code"] = plugin_code(config.head, config.backbone.name)
        run.record_start(self.given, start | {"planned": sized_settings(config)})
        opening = partial(MetricsLog, run.metrics_file, state.step - bool(state.unlogged))
        self.metrics = stack.enter_context(closing(outages.writing(opening, run.metrics_file)))
        stack.enter_context(mirrored_to_wandb(run, config.wandb.mode, self.sampler.steps_per_epoch))

    def store_features(self, stop: Event) -> bool:
        """Put a frozen backbone's features in place of the images. False if stopped before that."""
        if can_store(self.config, self.network):
            images, held_out = (
                with_stored_features(each, self.network, self.config, self.ranks, stop)
                if len(each)
                else each
                for each in (self.images, self.held_out)
            )
            if images is None or held_out is None:
                return False
            self.images, self.held_out = images, held_out
        return True

    def train(self, stop: Event) -> bool:
        """True at the last step; False if stopped before it. Either way the state is saved."""
        try:
            return self._loop(stop)
        except LoadingFailed as error:
            # All ranks are here, and no step is half done: each loads its samples before it starts.
            if self.state.step > self._saved_step:
                self.ranks.on_first(partial(self._save, wait=True))
            self.ranks.on_first(self.saver.wait)
            saved = f"The run is saved at step {self.state.step}." if self.state.step else ""
            raise type(error)(f"{error} {saved}".strip()) from error
        finally:
            self.saver.close()

    def _loop(self, stop: Event) -> bool:
        state, sampler, saving = self.state, self.sampler, self.config.checkpoint
        labels = self.images.labels, self.held_out.labels
        watchdog = Watchdog(self.config, state.symptoms, *labels, sampler.steps_per_epoch)
        saved_at = time.monotonic()

        def wishes() -> tuple[bool, bool]:
            """To stop, and to save. A save reports a failed write, on every rank."""
            overdue = time.monotonic() - saved_at >= 60 * saving.every_minutes
            has_failed = any(each and each.has_failed() for each in (self.saver, self.metrics))
            return stop.is_set(), overdue or has_failed

        with self.batches() as stream, progress("step", state.step, sampler.last_step) as steps:
            while True:
                try:
                    result = StepResult() if state.unlogged else self.step(stream, wishes)
                except FailedToLearn as error:
                    way_back = self.ranks.on_first(partial(self.saver.way_back, state.step))
                    raise FailedToLearn(f"{error} {way_back}") from error
                finished = state.step >= sampler.last_step
                row = self._log(is_last=finished)
                steps.reach(state.step, f"loss {row.get('loss', np.nan):.3f}")

                are_stale = "held_out_loss" in row or not self._votes  # scoring takes long
                stopping, overdue = self.ranks.any(*wishes()) if are_stale else self._votes
                periods = saving.every_steps, self.saver.milestone_steps
                scheduled = any(period and state.step % period == 0 for period in periods)
                cause_of_death = watchdog.examine(result, row)
                is_dead = bool(cause_of_death) and self.config.train.stop_if_dead and not finished
                if state.step == sampler.total_steps:
                    watchdog.at_the_end(row)
                ending = finished or stopping or is_dead
                if ending or overdue or scheduled:
                    self._update_statistics()
                    self.ranks.on_first(partial(self._save, wait=ending))
                    saved_at, self._saved_step = time.monotonic(), state.step
                if is_dead:
                    raise NotLearning(
                        f"The run is not learning: {cause_of_death}\nIt is saved at step "
                        f"{state.step}. Other settings need a new run_dir; "
                        "train.stop_if_dead=false goes on with these."
                    )
                if ending:
                    return finished

    def batches(self) -> AbstractContextManager[Iterator[Batch]]:
        """Get ready to step. The next step's samples are decoded while this one computes."""
        network, sampler = self.network, self.sampler
        if not self.state.step and network.standardizers and not network.standardizes_by_batch:
            self._measure(np.arange(len(self.images)))
        ahead = len(sampler.micro_batches(sampler.batch(0)))
        return self._load(sampler.requests(self.state.step), ahead)

    def step(self, stream: Iterator[Batch], wishes: Callable[[], Sequence[bool]]) -> StepResult:
        """It leaves its row of the log in `state.unlogged`, and has the ranks vote on `wishes`."""
        state, sampler, training_step = self.state, self.sampler, self.training_step
        started = time.perf_counter()
        epoch, position = divmod(state.step, sampler.steps_per_epoch)
        indices = sampler.batch(state.step)
        if self._next is None:
            self._look_ahead(stream, state.step, wishes, None)
        batches, unreadable = self._take_loaded()
        in_this_epoch = unreadable + (state.unreadable if position else 0)
        if unreadable and in_this_epoch > (limit := self.config.data.max_unreadable):
            raise LoadingFailed(
                f"{in_this_epoch} training images of this epoch were unreadable, more than "
                f"data.max_unreadable={limit}. `dndfnet-data check` lists them; raise that limit "
                "to go on."
            )
        loaded = time.perf_counter()
        for head in self.network.heads:
            head.reach((state.step + 1) / sampler.total_steps)
        if position == 0:
            training_step.leaves.before_epoch(lambda: self._pass(sampler.epoch(epoch), epoch))
        fitting = time.perf_counter() - loaded

        rate = learning_rate(self.config.train, state.step, sampler.steps_per_epoch)

        def read(totals: Tensor | None) -> list[float]:
            batches.clear()  # the next ones need the room
            return self._look_ahead(stream, state.step + 1, wishes, totals)

        if unreadable < len(indices):
            labels, measured = self.images.labels[indices], sampler.measured(indices)
            result = training_step.run(state.step, batches, labels, rate, read, measured)
        else:
            result = StepResult()
            read(None)

        spent = training_step.clock.take_seconds()
        seconds = time.perf_counter() - started
        self.step_seconds = seconds - fitting
        self.fit_seconds = self.fit_seconds if position else fitting
        state.step += 1
        state.seconds += seconds - self._start_up_seconds()
        state.unreadable = in_this_epoch
        losses = zip(head_names(len(result.head_losses)), result.head_losses, strict=True)
        state.unlogged = {
            "step": state.step,
            "epoch": round(state.step / sampler.steps_per_epoch, 6),
            **({"loss": result.loss} if result.images else {}),
            **{f"loss/{name}": loss for name, loss in losses},
            **result.logged,
            "lr": rate,
            "gradient_norm": result.gradient_norm,
            "images_per_second": round(len(indices) / seconds, 2),
            **{f"time_share/{part}": round(span / seconds, 3) for part, span in spent.items()},
            **peak_gpu_memory(self.ranks.device),
        }
        return result

    def _look_ahead(
        self,
        stream: Iterator[Batch],
        step: int,
        wishes: Callable[[], Sequence[bool]],
        totals: Tensor | None,
    ) -> list[float]:
        """Load a step's samples while a GPU still works on the step before, and read its `totals`.

        All that the ranks must agree on between two steps comes with them, so the host waits once.
        """
        with self.training_step.clock("loading"):
            self._next = own = self._samples(stream, step)
        unreadable = sum(len(batch.unreadable) for batch in own.batches)
        counts = own.failure is not None, unreadable, *wishes()
        values, (failures, own.unreadable, *votes) = self.ranks.read(totals, counts)
        own.any_failed, self._votes = bool(failures), [*map(bool, votes)]
        return values

    def _samples(self, stream: Iterator[Batch], step: int) -> Loaded:
        if step >= self.sampler.last_step:
            return Loaded([])
        count = len(self.sampler.micro_batches(self.sampler.batch(step)))
        try:
            return Loaded(list(islice(stream, count)))
        except LoadingFailed as error:
            return Loaded([], error)

    def _take_loaded(self) -> tuple[list[Batch], int]:
        """This rank's micro-batches, and how many samples of all ranks are unreadable."""
        loaded = self._next
        assert loaded
        if loaded.any_failed:
            raise next(filter(None, self.ranks.gather(loaded.failure)))
        for image in (image for batch in loaded.batches for image in batch.unreadable):
            # At a level that every rank prints, since only this one knows.
            log.error(f"Skipping the unreadable {image.name} ({image.reason}).")
        return loaded.batches, loaded.unreadable

    def _start_up_seconds(self) -> float:
        """What a start's first step took beyond its second: compiling, and starting loaders.

        Left in, it would make the first run of a sweep, or one that is often requeued, look slow.
        """
        if len(self._first_steps) == 2:
            return 0.0
        self._first_steps.append(self.step_seconds)
        return max(0.0, self._first_steps[0] - self.step_seconds)

    def _log(self, is_last: bool) -> dict[str, Any]:
        """Write the last step's row, with held-out scores if they are due."""
        config, state, row = self.config, self.state, dict(self.state.unlogged or {})
        period = config.train.eval_every * self.sampler.steps_per_epoch
        if len(self.held_out) and (is_last or state.step % period == 0):
            self._update_statistics()
            row |= held_out_scores(self.network, config, self.images, self.held_out, self.ranks)
            log.info(summary(row))
        if self.metrics:
            self.metrics.append(row)
        state.unlogged = None
        return row

    def _save(self, wait: bool) -> None:
        if self.metrics:
            self.metrics.sync()  # a checkpoint must never be ahead of the log
        header = asdict(self.state) | {
            "steps_per_epoch": self.sampler.steps_per_epoch,
            "total_steps": self.sampler.total_steps,
            "training_images": len(self.images),
            "training_fingerprint": self.images.fingerprint,
            "classes": self.images.classes,
            "config": self.given.model_dump(mode="json"),
        }
        self.saver.save(header, self.training_step.tensors(), wait)

    def _update_statistics(self) -> None:
        """A step's statistics are of the weights before it, and too stale to predict with."""
        if self.network.standardizes_by_batch and self._measured_step != self.state.step:
            self._measure(training_sample(len(self.images), _SAMPLES_FOR_STATISTICS))
            self._measured_step = self.state.step

    def _measure(self, indices: np.ndarray) -> None:
        with self._pass(indices, epoch=0) as batches:
            measure_statistics(self.network, batches, self.config.precision, self.ranks)

    @contextmanager
    def _pass(self, indices: np.ndarray, epoch: int) -> Iterator[Iterator[Batch]]:
        requests = (Request(epoch, part) for part in self.sampler.share(indices))
        with self._load(requests) as batches:
            yield self.ranks.all_or_none(batches)

    def _load(
        self, requests: Iterator[Request], ahead: int = 0
    ) -> AbstractContextManager[Iterator[Batch]]:
        data, seed, device = self.config.data, self.config.seed, self.ranks.device
        return load(
            self.images, requests, data, view="train", seed=seed, device=device, ahead=ahead
        )
