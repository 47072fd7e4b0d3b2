"""How sure an error or a difference is. Errors are per cent, and intervals are at 95%."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtr, betaincinv, ndtri, stdtrit  # scipy.stats is slow to import

_CHANCE = 0.05  # that an interval misses the truth
_POWER = 0.8


def error_interval(errors: np.ndarray, chance: float = _CHANCE) -> tuple[float, float]:
    """Clopper and Pearson's exact interval, from each image's error. Ties widen it outward."""
    total = round(float(errors.sum()), 6)
    n, least, most = len(errors), np.floor(total), np.ceil(total)
    low = betaincinv(least, n - least + 1, chance / 2) if least else 0
    high = betaincinv(most + 1, n - most, 1 - chance / 2) if most < n else 1
    return 100 * float(low), 100 * float(high)


def margin(samples: int, *errors: float) -> float:
    """What luck may add to one error, or to the difference of two."""
    return 1.96 * float(np.sqrt(sum(error * (100 - error) for error in errors) / samples))


@dataclass(frozen=True)
class Paired:
    difference: float  # ours less theirs: negative is better
    interval: tuple[float, float]
    only_ours_wrong: int
    only_theirs_wrong: int
    mcnemar_p: float
    chance: float = _CHANCE

    @property
    def is_clear(self) -> bool:
        """The test and the interval can disagree on few images; then nothing is claimed."""
        return self.mcnemar_p < self.chance and self.interval[0] * self.interval[1] > 0


def paired(ours: np.ndarray, theirs: np.ndarray, comparisons: int = 1) -> Paired:
    """Student's interval on the per-image differences, and McNemar's exact test.

    Where classes tie, the test's two counts are those expected if each model drew lots.
    """
    gaps, chance = 100 * (ours - theirs), _CHANCE / comparisons
    only_ours = round(float(ours @ (1 - theirs)))
    only_theirs = round(float(theirs @ (1 - ours)))
    p = min(1.0, 2 * float(bdtr(min(only_ours, only_theirs), only_ours + only_theirs, 0.5)))
    mean = float(gaps.mean())
    if len(gaps) > 1 and gaps.std() > 0:
        low, high = _student(mean, gaps.var(ddof=1) / len(gaps), len(gaps) - 1, chance)
    else:
        # No spread to go by. Images of another kind may yet exist, in up to this share.
        unseen = error_interval(np.zeros(len(gaps)), chance)[1] / 100
        low, high = mean - unseen * (100 + mean), mean + unseen * (100 - mean)
    return Paired(mean, _possible(low, high), only_ours, only_theirs, p, chance)


@dataclass(frozen=True)
class OverSeeds:
    difference: float  # of the mean errors, ours less theirs
    seed_interval: tuple[float, float] | None  # for these very samples; None without any spread
    sample_interval: tuple[float, float]  # for these very models
    interval: tuple[float, float]  # for other seeds and other samples

    @property
    def is_clear(self) -> bool:
        return self.interval[0] * self.interval[1] > 0

    @property
    def detectable(self) -> float:
        """The true difference that would be found about four times in five, given this spread."""
        half = (self.interval[1] - self.interval[0]) / 2
        return min(half * float(1 + ndtri(_POWER) / ndtri(1 - _CHANCE / 2)), 100)


def over_seeds(
    ours: np.ndarray,
    theirs: np.ndarray,
    comparisons: int = 1,
    partners: Sequence[int] | None = None,
) -> OverSeeds:
    """From each run's error on each sample, [runs, samples].

    If the runs are paired, `partners` has the place in `theirs` of each of our runs' partner.

    Seeds of a convex model hardly differ, and any luck in the choice of samples would then pass
    for a clear difference. So the two margins are added, in quadrature as Zou and Donner do.
    The intervals of several `comparisons` share the 5% chance of a miss, by Bonferroni's rule.
    """
    chance = _CHANCE / comparisons
    by_sample = paired(ours.mean(0), theirs.mean(0), comparisons)
    by_seed = None
    if min(len(ours), len(theirs)) > 1:
        our_runs, their_runs = 100 * ours.mean(1), 100 * theirs.mean(1)
        if partners is None:
            by_seed = welch_interval(our_runs, their_runs, chance)
        else:
            by_seed = paired_interval(our_runs, their_runs[list(partners)], chance)
    gap = by_sample.difference
    below, above = np.hypot(np.subtract(by_sample.interval, gap), np.subtract(by_seed or gap, gap))
    interval = _possible(gap - below, gap + above)
    return OverSeeds(gap, by_seed and _possible(*by_seed), by_sample.interval, interval)


def _possible(low: float, high: float) -> tuple[float, float]:
    return max(float(low), -100.0), min(float(high), 100.0)


def spread(errors: ArrayLike) -> tuple[float, float]:
    """The mean and the sample standard deviation of several runs' errors."""
    errors = np.asarray(errors)
    return float(errors.mean()), float(errors.std(ddof=1))


def welch_interval(
    ours: ArrayLike, theirs: ArrayLike, chance: float = _CHANCE
) -> tuple[float, float] | None:
    """For the difference between two sets of runs. None if neither set has any spread."""
    sides = np.asarray(ours), np.asarray(theirs)
    variances = np.array([side.var(ddof=1) / len(side) for side in sides])
    if variances.sum() < 1e-20:
        return None
    freedom = variances.sum() ** 2 / (variances**2 / [len(side) - 1 for side in sides]).sum()
    gap = sides[0].mean() - sides[1].mean()
    return _student(gap, variances.sum(), freedom, chance)


def paired_interval(
    ours: ArrayLike, theirs: ArrayLike, chance: float = _CHANCE
) -> tuple[float, float] | None:
    """Student's interval on the differences between partners. None if those are all equal."""
    gaps = np.subtract(ours, theirs)
    variance = gaps.var(ddof=1) / len(gaps)
    if variance < 1e-20:
        return None
    return _student(gaps.mean(), variance, len(gaps) - 1, chance)


def _student(mean: float, variance: float, freedom: float, chance: float) -> tuple[float, float]:
    half = stdtrit(freedom, 1 - chance / 2) * np.sqrt(variance)
    return float(mean - half), float(mean + half)
