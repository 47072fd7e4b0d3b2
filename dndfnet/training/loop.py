"""The training loop: step, score, log, save, and stop between steps when asked to."""

import logging
import time
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from threading import Event
from typing import Any

import numpy as np

from dndfnet.config.run import Config
from dndfnet.data.loading import Batch, Request, load
from dndfnet.data.sets import ImageSet
from dndfnet.errors import FailedToLearn, UserError
from dndfnet.evaluation.tally import head_names
from dndfnet.runtime.checkpoints import list_checkpoints
from dndfnet.runtime.metrics_log import MetricsLog
from dndfnet.runtime.progress import progress
from dndfnet.runtime.ranks import Ranks
from dndfnet.runtime.run_dir import RunDir
from dndfnet.training.monitoring import held_out_scores, peak_gpu_memory, summary
from dndfnet.training.optimizer import learning_rate
from dndfnet.training.order import SampleOrder
from dndfnet.training.randomness import training_sample
from dndfnet.training.saving import Saver
from dndfnet.training.state import State
from dndfnet.training.statistics import measure
from dndfnet.training.step import StepResult
from dndfnet.training.watchdog import Watchdog

log = logging.getLogger(__name__)

_SAMPLES_FOR_STATISTICS = 2000


@dataclass
class Loop:
    config: Config
    ranks: Ranks
    run: RunDir
    images: ImageSet
    held_out: ImageSet
    order: SampleOrder
    state: State
    saver: Saver
    metrics: MetricsLog | None  # on the first rank
    _measured_at: int | None = None
    _first_steps: list[float] = field(default_factory=list)  # their seconds, in this start

    def train(self, stop: Event) -> bool:
        """True at the last step; False if stopped before it. Either way the state is saved."""
        state, order, upkeep = self.state, self.order, self.config.checkpoint
        steps_between_scores = self.config.train.eval_every * order.steps_per_epoch
        saved_at, network = time.monotonic(), state.trainer.network
        labels = self.images.labels, self.held_out.labels
        watchdog = Watchdog(self.config, state.symptoms, *labels, order.steps_per_epoch)
        self._measure_fixed_features()
        with (
            self._load(order.requests(state.step)) as stream,
            progress("step", state.step, order.last_step) as steps,
        ):
            while True:
                result, row = self._step(stream)
                finished = state.step == order.last_step
                if finished or state.step % steps_between_scores == 0:
                    self._update_statistics()
                    row |= held_out_scores(
                        network, self.config, self.images, self.held_out, self.ranks
                    )
                    log.info(summary(row))
                if self.metrics:
                    self.metrics.append(row)
                steps.reach(state.step, f"loss {row['loss']:.3f}")

                overdue = time.monotonic() - saved_at >= 60 * upkeep.every_minutes
                # The next save reports a failed one, on every rank.
                stopping, overdue = self.ranks.any(
                    stop.is_set(), overdue or self.saver.has_failed()
                )
                periods = upkeep.every_steps, self.saver.milestone_steps
                scheduled = any(period and state.step % period == 0 for period in periods)
                fault = self._fault(watchdog.examine(result, row), finished)
                if state.step == order.total_steps:
                    watchdog.at_the_end(row)
                ending = finished or stopping or bool(fault)
                if ending or overdue or scheduled:
                    self._update_statistics()
                    self.ranks.on_first(partial(self._save, wait=ending))
                    saved_at = time.monotonic()
                if fault:
                    raise fault
                if finished or stopping:
                    return finished

    def timed_steps(self) -> Generator[float, None, None]:
        """Take steps, and neither log nor save them. Yields the seconds of each."""
        self._measure_fixed_features()
        with self._load(self.order.requests(self.state.step)) as stream:
            while self.state.step < self.order.last_step:
                started = time.perf_counter()
                self._step(stream)
                yield time.perf_counter() - started

    def _measure_fixed_features(self) -> None:
        network = self.state.trainer.network
        is_new = self.state.step == 0 and not self.config.init_from
        if is_new and network.standardizers and not network.standardizes_by_batch:
            self._measure(np.arange(len(self.images)))

    def _fault(self, cause_of_death: str | None, finished: bool) -> UserError | None:
        """Why the run must not go on, if it must not."""
        state, limit = self.state, self.config.data.max_unreadable
        if state.unreadable > limit:
            return UserError(
                f"{state.unreadable} training images of this epoch were unreadable, more "
                f"than data.max_unreadable={limit}. The run is "
                "saved. `dndfnet-data check` lists them; raise that limit to go on."
            )
        if cause_of_death and self.config.train.stop_if_dead and not finished:
            return FailedToLearn(
                f"The run is not learning: {cause_of_death}\nIt is saved at step {state.step}. "
                "Other settings need a new run_dir; train.stop_if_dead=false goes on with these."
            )
        return None

    def _step(self, stream: Iterator[Batch]) -> tuple[StepResult, dict[str, Any]]:
        state, order, trainer = self.state, self.order, self.state.trainer
        started = time.perf_counter()
        epoch, position = divmod(state.step, order.steps_per_epoch)
        if position == 0:
            state.unreadable = 0
            trainer.leaves.before_epoch(lambda: self._pass(order.epoch(epoch), epoch))

        step_started = time.perf_counter()
        indices = order.batch(state.step)
        batches = (self._next(stream) for _ in order.micro_batches(indices))
        rate = learning_rate(self.config.train, state.step, order.steps_per_epoch)
        try:
            result = trainer.step(state.step, batches, self.images.labels[indices], rate)
        except FailedToLearn as error:
            self.ranks.on_first(self.saver.wait)
            saved = list_checkpoints(self.run.checkpoints)
            raise FailedToLearn(
                f"{error} "
                + (f"The last good checkpoint is {saved[-1]}." if saved else "Nothing was saved.")
                + "\nIn a new run_dir, try a lower train.lr, more train.warmup_epochs, "
                "or train.clip_norm."
                + (" init_from=CHECKPOINT starts it from those weights." if saved else "")
            ) from error

        spent = trainer.clock.take_seconds()
        ended = time.perf_counter()
        seconds = ended - started
        state.step += 1
        state.seconds += seconds - self._start_up_seconds(ended - step_started)
        state.unreadable += len(indices) - result.images
        names = head_names(len(result.head_losses))
        return result, {
            "step": state.step,
            "epoch": round(state.step / order.steps_per_epoch, 6),
            "loss": result.loss,
            **{f"loss/{name}": loss for name, loss in zip(names, result.head_losses, strict=True)},
            "lr": rate,
            "gradient_norm": result.gradient_norm,
            "images_per_second": round(len(indices) / seconds, 2),
            **{f"time_share/{part}": round(span / seconds, 3) for part, span in spent.items()},
            **peak_gpu_memory(self.ranks.device),
        }

    def _start_up_seconds(self, step_seconds: float) -> float:
        """What a start's first step took beyond its second: compiling, and starting loaders.

        Left in, it would make the first run of a sweep, or one that is often requeued, look slow.
        """
        if len(self._first_steps) == 2:
            return 0.0
        self._first_steps.append(step_seconds)
        return max(0.0, self._first_steps[0] - step_seconds)

    def _next(self, stream: Iterator[Batch]) -> Batch:
        with self.state.trainer.clock("loading"):
            batch = next(stream)
        for image in batch.unreadable:
            # At a level that every rank prints, since only this one knows.
            log.error(f"Skipping the unreadable {image.name} ({image.reason}).")
        return batch

    def _update_statistics(self) -> None:
        """A step's statistics are of the weights before it, and too stale to predict with."""
        state = self.state
        if state.trainer.network.standardizes_by_batch and self._measured_at != state.step:
            self._measure(training_sample(len(self.images), _SAMPLES_FOR_STATISTICS))
            self._measured_at = state.step

    def _measure(self, indices: np.ndarray) -> None:
        with self._pass(indices, epoch=0) as batches:
            measure(self.state.trainer.network, batches, self.config.precision, self.ranks)

    def _pass(self, indices: np.ndarray, epoch: int) -> AbstractContextManager[Iterator[Batch]]:
        return self._load(Request(epoch, part) for part in self.order.micro_batches(indices))

    def _load(self, requests: Iterator[Request]) -> AbstractContextManager[Iterator[Batch]]:
        config, device = self.config, self.ranks.device
        return load(
            self.images, requests, config.data, view="train", seed=config.seed, device=device
        )

    def _save(self, wait: bool) -> None:
        if self.metrics:
            self.metrics.sync()  # a checkpoint must never be ahead of the log
        header = self.state.header(self.images, self.order)
        self.saver.save(header, self.state.tensors(), wait)
