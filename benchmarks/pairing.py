"""Simulate verdicts with Welch's interval over seeds and with the paired one.

python -m benchmarks.pairing
"""

import argparse
from typing import NamedTuple

import numpy as np

from dndfnet.evaluation.statistics import over_seeds
from dndfnet.reports.table import Cell, Table

SAMPLES = 2000
# A sample is wrong if its hardness is above zero, so a shift of 0.04 is 1.4 points of error.
SEEDS_DEVIATION = 0.04
GAIN = 3 * SEEDS_DEVIATION
OWN_LUCK = 0.03  # of a method on each sample, and again of each run


class Claims(NamedTuple):
    """The per cent of simulated studies in which each test finds a clear difference."""

    welch: float
    paired: float


def simulated_study(
    random: np.random.Generator, seeds: int, correlation: float, gain: float
) -> list[np.ndarray]:
    """Gives two methods' errors, [seeds, samples]. A seed's luck is in part the same for both."""
    hardness = random.normal(-0.5, 1, SAMPLES)
    shared = random.normal(size=(seeds, 1))
    errors = []
    for advantage in (gain, 0):
        apart = random.normal(size=(seeds, 1))
        of_seeds = SEEDS_DEVIATION * (correlation**0.5 * shared + (1 - correlation) ** 0.5 * apart)
        of_the_method = random.normal(0, OWN_LUCK, SAMPLES)
        of_runs = random.normal(0, OWN_LUCK, (seeds, SAMPLES))
        errors.append((hardness + of_seeds + of_the_method + of_runs > advantage).astype(float))
    return errors


def claims(seeds: int, correlation: float, gain: float, studies: int) -> Claims:
    random = np.random.default_rng([seeds, round(100 * correlation)])
    welch = paired = 0
    for _ in range(studies):
        ours, theirs = simulated_study(random, seeds, correlation, gain)
        welch += over_seeds(ours, theirs).is_clear
        paired += over_seeds(ours, theirs, partners=range(seeds)).is_clear
    return Claims(100 * welch / studies, 100 * paired / studies)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.pairing", description=__doc__)
    parser.add_argument("--studies", type=int, default=1000, help="for each figure")
    studies = parser.parse_args().studies
    rows: list[list[Cell]] = []
    for seeds in (2, 3, 5):
        for correlation in (0.0, 0.5, 0.9):
            level = claims(seeds, correlation, 0, studies)
            power = claims(seeds, correlation, GAIN, studies)
            rows.append([seeds, correlation, *level, *power])
    columns = ["Seeds", "Correlation", "Level, Welch", "Level, paired"]
    columns += ["Power, Welch", "Power, paired"]
    print(Table("", "", columns, rows).text())
    print("Level: the per cent of studies of equal methods that claim a difference.")
    print("Power: the same, for methods that are three deviations of a seed apart.")


if __name__ == "__main__":
    main()
