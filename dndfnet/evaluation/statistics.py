"""How sure an error or a difference is. Errors are per cent, and intervals are at 95%."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats


def error_interval(errors: np.ndarray) -> tuple[float, float]:
    """Clopper and Pearson's exact interval, from each image's error. Ties widen it outward."""
    total = round(float(errors.sum()), 6)
    low = stats.binomtest(int(np.floor(total)), len(errors)).proportion_ci().low
    high = stats.binomtest(int(np.ceil(total)), len(errors)).proportion_ci().high
    return 100 * float(low), 100 * float(high)


@dataclass(frozen=True)
class Paired:
    difference: float  # ours less theirs: negative is better
    interval: tuple[float, float]
    only_ours_wrong: int
    only_theirs_wrong: int
    mcnemar_p: float

    @property
    def is_clear(self) -> bool:
        """The test and the interval can disagree on few images; then nothing is claimed."""
        return self.mcnemar_p < 0.05 and self.interval[0] * self.interval[1] > 0


def paired(ours: np.ndarray, theirs: np.ndarray) -> Paired:
    """Student's interval on the per-image differences, and McNemar's exact test.

    Where classes tie, the test's two counts are those expected if each model drew lots.
    """
    gaps = 100 * (ours - theirs)
    only_ours = round(float(ours @ (1 - theirs)))
    only_theirs = round(float(theirs @ (1 - ours)))
    discordant = only_ours + only_theirs
    p = float(stats.binomtest(only_ours, discordant).pvalue) if discordant else 1.0
    mean = float(gaps.mean())
    if len(gaps) > 1 and gaps.std() > 0:
        low, high = stats.t.interval(0.95, len(gaps) - 1, mean, stats.sem(gaps))
    else:
        # No spread to go by. Images of another kind may yet exist, in up to this share.
        unseen = error_interval(np.zeros(len(gaps)))[1] / 100
        low, high = mean - unseen * (100 + mean), mean + unseen * (100 - mean)
    interval = max(float(low), -100.0), min(float(high), 100.0)
    return Paired(mean, interval, only_ours, only_theirs, p)


def spread(errors: Sequence[float]) -> tuple[float, float]:
    """The mean and the sample standard deviation of several runs' errors."""
    return float(np.mean(errors)), float(np.std(errors, ddof=1))


def welch_interval(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float] | None:
    """For the difference between two sets of runs. None if neither set has any spread."""
    if not (np.ptp(ours) or np.ptp(theirs)):
        return None
    low, high = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval()
    return float(low), float(high)
