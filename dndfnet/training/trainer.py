"""A run from top to bottom: set up, and then step, score, log and save until it ends or stops."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from threading import Event
from typing import Any

import numpy as np
from torch import Tensor

from dndfnet.config.run import Config
from dndfnet.data.loading import Batch, Request, load
from dndfnet.data.randomness import training_sample
from dndfnet.data.sampler import Sampler
from dndfnet.data.splits import Dataset
from dndfnet.errors import FailedToLearn, LoadingFailed, NotLearning
from dndfnet.inference.feature_store import can_store, with_stored_features
from dndfnet.inference.origin import Origin
from dndfnet.models.plugin_checks import check_plugins
from dndfnet.planning.preflight import fit_to_ranks, open_run
from dndfnet.runtime.checkpoints import Checkpoint
from dndfnet.runtime.device import layout_for
from dndfnet.runtime.distributed import Ranks
from dndfnet.runtime.journal import Journal
from dndfnet.runtime.metrics_log import MetricsLog
from dndfnet.runtime.progress import progress
from dndfnet.runtime.run_dir import RunDir
from dndfnet.training import run_folder
from dndfnet.training.feature_statistics import measure_statistics, require_enough_samples
from dndfnet.training.feeding import Feed
from dndfnet.training.monitoring import announce, held_out_scores, step_row, summary
from dndfnet.training.optimizer import learning_rate
from dndfnet.training.saving import Saver
from dndfnet.training.setting_warnings import setting_warnings
from dndfnet.training.state import State
from dndfnet.training.step import StepResult, TrainingStep
from dndfnet.training.watchdog import Watchdog

log = logging.getLogger(__name__)

_SAMPLES_FOR_STATISTICS = 2000


def train(config: Config, ranks: Ranks, stop: Event) -> bool:
    """Starts or continues the run, and returns whether it has reached its last step.

    Every check comes before any write.
    """
    folder = RunDir(config.run_dir).path
    with Journal(folder, ranks.size) as journal, ExitStack() as stack:
        config, images, held_out = open_run(config, ranks)
        checkpoint, is_finished = run_folder.claim(config, images, ranks, stack)
        if checkpoint and is_finished:
            log.info(f"{folder} is already finished, at step {checkpoint.step}.")
            return True
        stack.push(journal)  # so that it ends while this job still has the run's lock
        trainer, origin = set_up(config, ranks, images, held_out, checkpoint)
        state, sampler = trainer.state, trainer.sampler

        def open_logs() -> None:
            trainer.metrics = run_folder.open_log(config, state, sampler, stack)
            journal.begin(samples=len(images), steps_per_epoch=sampler.steps_per_epoch)

        run_folder.record_start(config, trainer.config, origin, checkpoint, state.step, ranks)
        ranks.on_first(open_logs)
        if not trainer.store_features(stop):
            log.info("Stopped while storing features. The same command completes them.")
            return False
        if trainer.train(stop):
            log.info(f"Finished at step {state.step}.")
            return True
        log.info(f"Stopped and saved at step {state.step}. The same command continues the run.")
        return False


def set_up(
    config: Config, ranks: Ranks, images: Dataset, held_out: Dataset, last: Checkpoint | None
) -> tuple["Trainer", Origin]:
    """Does all of a start that writes nothing, which `--check` goes through too."""
    classes = len(images.classes)
    origin, held_out = run_folder.find_origin(config, images, held_out, last, ranks)
    sized = fit_to_ranks(config, images, ranks)
    trainer = Trainer(sized, ranks, images, held_out, last, given=config)
    ranks.on_first(lambda: check_plugins(config, trainer.network, classes))
    announce(sized, trainer.network, ranks, images, held_out)
    if last:
        log.info(f"Continuing from step {last.step}.")
    for warning in setting_warnings(sized, trainer.network, trainer.sampler, classes):
        log.warning(warning)
    return trainer, origin


class Trainer:
    """Repeats the step on one rank, and scores, logs and saves between the steps."""

    def __init__(
        self,
        config: Config,
        ranks: Ranks,
        images: Dataset,
        held_out: Dataset,
        checkpoint: Checkpoint | None = None,
        given: Config | None = None,
    ) -> None:
        self.config = config
        # The run stores the settings before the planner sized any: its next device may be another.
        self.given = given or config
        self.ranks = ranks
        self.images = images
        self.held_out = held_out
        self.network = run_folder.starting_network(config, images.classes, checkpoint, ranks)
        self.network.lay_out(layout_for(ranks.device, config))
        require_enough_samples(self.network, config.train.batch_size)
        labels = images.labels if self.network.passes.measures_a_part else None
        self.sampler = Sampler(
            len(images), config.train, config.seed, ranks.rank, ranks.size, labels
        )
        self.training_step = TrainingStep(self.network, config, ranks)
        self.training_step.optimizer.suit_decay_to(len(images))
        self.training_step.leaves.suit_to(images.labels)
        self.state = State()
        if checkpoint:
            checkpoint.load_into(self.training_step.tensors())
            self.state = State.from_header(checkpoint.header)
        folder = RunDir(config.run_dir).checkpoints
        self.saver = Saver(folder, config, ranks, self.sampler.steps_per_epoch)
        self.metrics: MetricsLog | None = None  # on the first rank
        self.step_seconds = 0.0  # of the last step, without an epoch's leaf fit
        self.fit_seconds = 0.0  # of the last such fit
        self._first_step_seconds: list[float] = []  # of this start's first two steps
        self._saved_step = self.state.step
        self._measured_step = -1

    def store_features(self, stop: Event) -> bool:
        """Puts a frozen backbone's features in place of the images. Returns False if stopped."""
        if not can_store(self.config, self.network):
            return True

        def stored(samples: Dataset) -> Dataset | None:
            if not len(samples):
                return samples
            return with_stored_features(samples, self.network, self.config, self.ranks, stop)

        images, held_out = stored(self.images), stored(self.held_out)
        if images is None or held_out is None:
            return False
        self.images, self.held_out = images, held_out
        return True

    def train(self, stop: Event) -> bool:
        """Returns True at the last step, and False if stopped before. Either way it has saved."""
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
        state, sampler = self.state, self.sampler
        watchdog = Watchdog(
            self.config,
            state.symptoms,
            self.images.labels,
            self.held_out.labels,
            sampler.steps_per_epoch,
        )
        saved_at = time.monotonic()

        def wishes() -> tuple[bool, bool]:
            """Says whether this rank asks to stop, and whether it asks to save."""
            is_overdue = time.monotonic() - saved_at >= 60 * self.config.checkpoint.every_minutes
            # A save reports a failed write, and does so on every rank.
            has_failed = self.saver.has_failed() or bool(self.metrics and self.metrics.has_failed())
            return stop.is_set(), is_overdue or has_failed

        with self.batches() as feed, progress("step", state.step, sampler.last_step) as steps:
            while True:
                try:
                    # A run that stopped while it was scoring first makes up for that.
                    result = StepResult() if state.unlogged else self.step(feed, wishes)
                except FailedToLearn as error:
                    way_back = self.ranks.on_first(partial(self.saver.way_back, state.step))
                    raise FailedToLearn(f"{error} {way_back}") from error
                is_finished = state.step >= sampler.last_step
                row = self._log(is_last=is_finished)
                steps.reach(state.step, f"loss {row.get('loss', np.nan):.3f}")

                if "held_out_loss" in row or not feed.raised:  # scoring takes long, so ask again
                    must_stop, must_save = self.ranks.any(*wishes())
                else:
                    must_stop, must_save = feed.raised
                cause_of_death = watchdog.examine(result, row)
                is_dead = cause_of_death and self.config.train.stop_if_dead and not is_finished
                if state.step == sampler.total_steps:
                    watchdog.at_the_end(row)

                is_ending = bool(is_finished or must_stop or is_dead)
                if is_ending or must_save or self.saver.is_scheduled(state.step):
                    self._update_statistics()
                    self.ranks.on_first(partial(self._save, wait=is_ending))
                    saved_at = time.monotonic()
                    self._saved_step = state.step
                if is_dead:
                    raise NotLearning(
                        f"The run is not learning: {cause_of_death}\nIt is saved at step "
                        f"{state.step}. Other settings need a new run_dir; "
                        "train.stop_if_dead=false goes on with these."
                    )
                if is_ending:
                    return is_finished

    @contextmanager
    def batches(self) -> Iterator[Feed]:
        """Gets ready to step. The next step's samples are decoded while this one computes."""
        network, sampler = self.network, self.sampler
        # Features that training cannot change are measured once, on the whole training set.
        if self.state.step == 0 and network.standardizers and not network.passes.features_learn:
            self._measure(np.arange(len(self.images)))
        ahead = len(sampler.micro_batches(sampler.batch(0)))
        with self._load(sampler.requests(self.state.step), ahead) as stream:
            yield Feed(stream, sampler, self.ranks, self.training_step.clock)

    def step(self, feed: Feed, wishes: Callable[[], Sequence[bool]] = tuple) -> StepResult:
        """Takes the next step, and leaves its row of the log in `state.unlogged`.

        The flags that `wishes` returns are all-reduced into `feed.raised`.
        """
        state, sampler, training_step = self.state, self.sampler, self.training_step
        started = time.perf_counter()
        epoch, position = divmod(state.step, sampler.steps_per_epoch)
        indices = sampler.batch(state.step)
        if not feed.has_begun:
            feed.load(state.step)
            feed.agree(wishes(), figures=None)
        loaded = feed.take()
        unreadable_in_epoch = loaded.unreadable + (state.unreadable if position else 0)
        if loaded.unreadable:
            self._require_few_unreadable(unreadable_in_epoch)

        fit_started = time.perf_counter()
        for head in self.network.heads:
            head.reach((state.step + 1) / sampler.total_steps)
        if position == 0:
            training_step.leaves.before_epoch(lambda: self._pass(sampler.epoch(epoch), epoch))
        fit_seconds = time.perf_counter() - fit_started

        def load_next_and_read(figures: Tensor | None) -> list[float]:
            loaded.batches.clear()  # the next ones need the room
            feed.load(state.step + 1)
            return feed.agree(wishes(), figures)

        rate = learning_rate(self.config.train, state.step, sampler.steps_per_epoch)
        if loaded.unreadable < len(indices):
            result = training_step.run(
                state.step,
                loaded.batches,
                self.images.labels[indices],
                rate,
                load_next_and_read,
                sampler.measured(indices),
            )
        else:
            result = StepResult()
            load_next_and_read(None)

        spent = training_step.clock.take_seconds()
        seconds = time.perf_counter() - started
        self.step_seconds = seconds - fit_seconds
        if position == 0:
            self.fit_seconds = fit_seconds
        state.step += 1
        state.seconds += seconds - self._start_up_seconds()
        state.unreadable = unreadable_in_epoch
        when = {"step": state.step, "epoch": round(state.step / sampler.steps_per_epoch, 6)}
        row = step_row(result, rate, len(indices), seconds, spent, self.ranks.device)
        state.unlogged = when | row
        return result

    def _require_few_unreadable(self, count: int) -> None:
        limit = self.config.data.max_unreadable
        if count > limit:
            raise LoadingFailed(
                f"{count} training images of this epoch were unreadable, more than "
                f"data.max_unreadable={limit}. `dndfnet-data check` lists them; raise that limit "
                "to go on."
            )

    def _start_up_seconds(self) -> float:
        """Returns, at a start's second step, how much longer its first took; and otherwise 0.

        That went into compiling and starting the loaders. Left in, it would make the first run of
        a sweep, or one that is often requeued, look slow.
        """
        if len(self._first_step_seconds) == 2:
            return 0.0
        self._first_step_seconds.append(self.step_seconds)
        return max(0.0, self._first_step_seconds[0] - self.step_seconds)

    def _log(self, is_last: bool) -> dict[str, Any]:
        """Writes the last step's row, with held-out scores if they are due, and returns it."""
        config, state = self.config, self.state
        row = dict(state.unlogged or {})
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
        header = run_folder.checkpoint_header(self.given, self.state, self.images, self.sampler)
        self.saver.save(header, self.training_step.tensors(), wait)

    def _update_statistics(self) -> None:
        """A step's statistics are of the weights before it, and too stale to predict with."""
        if self.network.passes.standardizes_by_batch and self._measured_step != self.state.step:
            self._measure(training_sample(len(self.images), _SAMPLES_FOR_STATISTICS))
            self._measured_step = self.state.step

    def _measure(self, indices: np.ndarray) -> None:
        with self._pass(indices, epoch=0) as batches:
            measure_statistics(self.network, batches, self.config.precision, self.ranks)

    @contextmanager
    def _pass(self, indices: np.ndarray, epoch: int) -> Iterator[Iterator[Batch]]:
        """Loads this rank's share of some training samples, apart from any step."""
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
