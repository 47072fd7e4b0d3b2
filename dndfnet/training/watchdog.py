"""Noticing that a tree, a head or the whole run has stopped learning.

All ranks see the same losses, norms and scores, so they all come to the same conclusion.
"""

import logging
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dndfnet.config.run import Config
from dndfnet.evaluation.tally import head_names
from dndfnet.forest.kernels import NEGLIGIBLE
from dndfnet.training.step import StepResult

log = logging.getLogger(__name__)

NO_GRADIENT = 1e-4
STEPS_TO_WARN = 5
STEPS_TO_STOP = 20
CHANCE_STEPS, CHANCE_EPOCHS = 100, 5  # a run may stay at chance for the longer of the two
FEWEST_HELD_OUT = 100  # fewer cannot tell a weak model from chance


@dataclass
class Symptoms:
    """Kept in the checkpoint, so that many short jobs notice what one long job would."""

    no_gradient: int = 0  # steps with none in any part, less those since then that had one
    no_gradient_in: dict[str, int] = field(default_factory=dict)  # of each part's own steps
    at_chance_since: dict[str, int] = field(default_factory=dict)  # a step, for each such head


class Watchdog:
    def __init__(
        self,
        config: Config,
        symptoms: Symptoms,
        training_labels: np.ndarray,
        held_out_labels: np.ndarray,
        steps_per_epoch: int,
    ) -> None:
        self.config = config
        self.symptoms = symptoms
        # What a model scores that ignores its input and knows the training set's class shares.
        shares = np.bincount(training_labels, minlength=held_out_labels.max(initial=0) + 1)
        surprise = -np.log(np.maximum(shares / len(training_labels), NEGLIGIBLE))
        self._training_chance = surprise[training_labels].mean()
        self._held_out_chance = surprise[held_out_labels].sum() / max(len(held_out_labels), 1)
        self._held_out_labels = held_out_labels
        self._warm_up = config.train.warmup * steps_per_epoch
        self._most_at_chance = max(CHANCE_STEPS, CHANCE_EPOCHS * steps_per_epoch)
        weights = config.network.loss_weights[-config.backbone.taps :]
        names = head_names(len(weights))
        self._trained = [name for name, weight in zip(names, weights, strict=True) if weight]
        self._warned: set[str] = set()

    def examine(self, result: StepResult, row: dict[str, Any]) -> str | None:
        """Warns of dead parts, given a step and its row. Returns the cause if the run is dead."""
        return self._without_gradient(result) or self._at_chance(row)

    def at_the_end(self, row: dict[str, Any]) -> None:
        """A run can be too short for the stop, and its user must still be told."""
        if len(self._held_out_labels) >= FEWEST_HELD_OUT and all(
            self._is_chance(row, name) for name in self._trained
        ):
            log.warning(f"The run has ended with no head better than chance. {self._advice()}")

    def _without_gradient(self, result: StepResult) -> str | None:
        symptoms, dead = self.symptoms, []
        for part in result.parts:
            if part.gradient_norm >= NO_GRADIENT:
                symptoms.no_gradient_in.pop(part.name, None)
            # What has fitted its samples has no gradient either, but its loss is low.
            elif result.head_losses[part.head] > self._training_chance / 2:
                dead.append(part)
                steps = symptoms.no_gradient_in.get(part.name, 0) + 1
                symptoms.no_gradient_in[part.name] = steps
                if steps >= STEPS_TO_WARN:
                    self._warn(part.name, f"has had no gradient in its last {steps} steps")
        if dead and len(dead) == len(result.parts):
            symptoms.no_gradient += 1
        elif any(part.gradient_norm >= NO_GRADIENT for part in result.parts):
            # Not reset by one step: dropout now and then jolts a saturated split.
            symptoms.no_gradient = max(0, symptoms.no_gradient - 1)
        # A tree with uniform leaves has no gradient when it is first drawn, so one must repeat.
        repeats = max(symptoms.no_gradient_in.values(), default=0)
        if symptoms.no_gradient < STEPS_TO_STOP or repeats < STEPS_TO_WARN:
            return None
        return (
            f"no head has had a gradient for {symptoms.no_gradient} steps, as happens when the "
            f"features are all alike or the heads saturate. {self._advice()}"
        )

    def _at_chance(self, row: dict[str, Any]) -> str | None:
        step, since = row["step"], self.symptoms.at_chance_since
        can_tell = step > self._warm_up and len(self._held_out_labels) >= FEWEST_HELD_OUT
        if "held_out_loss" not in row or not can_tell:
            return None
        for name in self._trained:
            first = since.pop(name, step)
            if self._is_chance(row, name):
                since[name] = first
                if step - first >= self._most_at_chance / 2:
                    self._warn(name, f"has scored no better than chance since step {first}")
        first = max(since.get(name, step) for name in self._trained)
        if step - first < self._most_at_chance:
            return None
        return f"no head has scored better than chance since step {first}. {self._advice()}"

    def _is_chance(self, row: dict[str, Any], head: str) -> bool:
        """A head is at chance only if both its error and its log-loss are.

        Overfitting spoils the log-loss, and uneven classes hide a gain in error.
        """
        top1_error, log_loss = row[f"held_out_top1_error/{head}"], row[f"held_out_loss/{head}"]
        labels = self._held_out_labels
        guess = np.bincount(labels).max() / len(labels)
        margin = 2 * math.sqrt(guess * (1 - guess) / len(labels))
        return 1 - top1_error / 100 <= guess + margin and log_loss >= 0.99 * self._held_out_chance

    def _advice(self) -> str:
        network = self.config.network
        if network.standardize_features or network.normalize_features:
            return (
                "Check that the samples differ and that their labels are right; if so, try "
                f"train.lr={self.config.train.lr / 10:g}. If the loss hardly moved, try a higher "
                "rate or more train.epochs instead."
            )
        return "Try network.standardize_features=true, and check the samples and their labels."

    def _warn(self, name: str, symptom: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            log.warning(f"{name} {symptom}.")
