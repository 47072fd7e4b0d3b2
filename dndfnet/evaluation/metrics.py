"""Errors and losses from class probabilities."""

from dataclasses import dataclass

import numpy as np

from dndfnet.forest.kernels import NEGLIGIBLE

# Probabilities this close, relative to their size, differ only by float32's rounding.
TIE_TOLERANCE = 1e-5
CALIBRATION_BINS = 15


@dataclass(frozen=True)
class Outcomes:
    """Where one predictor put each image's true class.

    An image without a usable prediction, because it is unreadable or gave a NaN, is all zeros.
    """

    above: np.ndarray  # classes judged likelier than the true one
    tied: np.ndarray  # classes judged as likely, the true one included
    probability: np.ndarray  # of the true class
    confidence: np.ndarray  # of the likeliest class

    @classmethod
    def of(cls, probabilities: np.ndarray, labels: np.ndarray) -> "Outcomes":
        usable = np.isfinite(probabilities).all(1)
        probabilities = np.where(usable[:, None], probabilities, 0)
        true = np.take_along_axis(probabilities, labels[:, None], axis=1)
        above = (probabilities > true * (1 + TIE_TOLERANCE)).sum(1)
        tied = (probabilities >= true * (1 - TIE_TOLERANCE)).sum(1) - above
        return cls(above, tied * usable, true[:, 0], probabilities.max(1))

    def errors(self, k: int) -> np.ndarray:
        """Each image's top-k error: 0 or 1, or its expected value if a tie is broken by lot."""
        hits = np.clip((k - self.above) / np.maximum(self.tied, 1), 0, 1)
        return 1 - hits * (self.tied > 0)

    def error(self, k: int) -> float:
        """Per cent."""
        return 100 * float(self.errors(k).mean())

    def balanced_error(self, k: int, labels: np.ndarray) -> float:
        """The mean of the classes' own errors, per cent."""
        sizes = np.bincount(labels)
        return 100 * float(
            np.mean(np.bincount(labels, self.errors(k))[sizes > 0] / sizes[sizes > 0])
        )

    def log_loss(self) -> float:
        return float(-np.log(np.maximum(self.probability.astype(np.float64), NEGLIGIBLE)).mean())

    def calibration_error(self) -> float:
        """The expected gap between confidence and accuracy, per cent, over equal-width bins."""
        samples, confidence, hits = self.by_confidence()
        return 100 * float(np.abs(confidence - hits).sum() / samples.sum())

    def by_confidence(self) -> np.ndarray:
        """Each bin's samples, their summed confidence and their top-1 hits: [3, bins]."""
        bins = np.clip(np.ceil(self.confidence * CALIBRATION_BINS), 1, CALIBRATION_BINS)
        weights = np.ones(len(bins)), self.confidence, 1 - self.errors(1)
        return np.stack([np.bincount(bins.astype(int) - 1, w, CALIBRATION_BINS) for w in weights])
