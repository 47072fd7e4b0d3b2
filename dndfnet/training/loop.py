"""The training loop: step, score, log, save, and stop between steps when asked to."""

import logging
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from threading import Event
from typing import Any

from dndfnet.config.run import Config
from dndfnet.data.loading import Batch, Request, load
from dndfnet.data.sets import ImageSet
from dndfnet.errors import UserError
from dndfnet.evaluation.tally import head_names
from dndfnet.runtime.checkpoints import list_checkpoints
from dndfnet.runtime.metrics_log import MetricsLog
from dndfnet.runtime.progress import progress
from dndfnet.runtime.ranks import Ranks
from dndfnet.runtime.run_dir import RunDir
from dndfnet.training.monitoring import held_out_scores, peak_gpu_memory, summary
from dndfnet.training.optimizer import learning_rate
from dndfnet.training.order import SampleOrder
from dndfnet.training.saving import Saver
from dndfnet.training.state import State
from dndfnet.training.step import Diverged

log = logging.getLogger(__name__)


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

    def train(self, stop: Event) -> bool:
        """True at the last step; False if stopped before it. Either way the state is saved."""
        state, order, upkeep = self.state, self.order, self.config.checkpoint
        steps_between_scores = self.config.train.eval_every * order.steps_per_epoch
        saved_at = time.monotonic()
        with (
            self._load(order.requests(state.step)) as stream,
            progress("step", state.step, order.last_step) as steps,
        ):
            while True:
                row = self._step(stream)
                finished = state.step == order.last_step
                if finished or state.step % steps_between_scores == 0:
                    row |= held_out_scores(
                        state.trainer.network, self.config, self.images, self.held_out, self.ranks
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
                scheduled = upkeep.every_steps and state.step % upkeep.every_steps == 0
                over_budget = state.unreadable > self.config.data.max_unreadable
                ending = finished or stopping or over_budget
                if ending or overdue or scheduled:
                    self.ranks.on_first(partial(self._save, wait=ending))
                    saved_at = time.monotonic()
                if over_budget:
                    raise UserError(
                        f"{state.unreadable} training images of this epoch were unreadable, more "
                        f"than data.max_unreadable={self.config.data.max_unreadable}. The run is "
                        "saved. `dndfnet-data check` lists them; raise that limit to go on."
                    )
                if finished or stopping:
                    return finished

    def _step(self, stream: Iterator[Batch]) -> dict[str, Any]:
        state, order, trainer = self.state, self.order, self.state.trainer
        started = time.perf_counter()
        epoch, position = divmod(state.step, order.steps_per_epoch)
        if position == 0:
            state.unreadable = 0
            trainer.leaves.before_epoch(lambda: self._whole_training_set(epoch))

        indices = order.batch(state.step)
        batches = (self._next(stream) for _ in order.micro_batches(indices))
        rate = learning_rate(self.config.train, state.step, order.steps_per_epoch)
        try:
            result = trainer.step(state.step, batches, self.images.labels[indices], rate)
        except Diverged as error:
            self.ranks.on_first(self.saver.wait)
            saved = list_checkpoints(self.run.checkpoints)
            raise UserError(
                f"{error} "
                + (f"The last good checkpoint is {saved[-1]}." if saved else "Nothing was saved.")
                + "\nIn a new run_dir, try a lower train.lr, more train.warmup_epochs, "
                "or train.clip_norm."
            ) from error

        spent = trainer.clock.take_seconds()
        seconds = time.perf_counter() - started
        state.step += 1
        state.seconds += seconds
        state.unreadable += len(indices) - result.images
        names = head_names(len(result.head_losses))
        return {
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

    def _next(self, stream: Iterator[Batch]) -> Batch:
        with self.state.trainer.clock("loading"):
            batch = next(stream)
        for image in batch.unreadable:
            # At a level that every rank prints, since only this one knows.
            log.error(f"Skipping the unreadable {image.name} ({image.reason}).")
        return batch

    def _whole_training_set(self, epoch: int) -> AbstractContextManager[Iterator[Batch]]:
        parts = self.order.micro_batches(self.order.epoch(epoch))
        return self._load(Request(epoch, indices) for indices in parts)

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
