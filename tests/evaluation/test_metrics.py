"""Errors and statistics against cases worked by hand, and against scikit-learn and SciPy."""

import numpy as np
import pytest
from scipy import stats
from sklearn.calibration import calibration_curve
from sklearn.metrics import log_loss, top_k_accuracy_score

from dndfnet.evaluation.metrics import Outcomes
from dndfnet.evaluation.statistics import error_interval, paired, spread, welch_interval


def test_a_case_worked_by_hand():
    probabilities = np.array([[0.7, 0.2, 0.1], [0.7, 0.2, 0.1], [0.4, 0.4, 0.2], [0.05, 0.05, 0.9]])
    outcomes = Outcomes.of(probabilities, np.array([0, 1, 1, 0]))
    assert outcomes.errors(1).tolist() == [0, 1, 0.5, 1]
    assert outcomes.errors(2).tolist() == [0, 0, 0, 0.5]
    assert outcomes.error(5) == 0
    assert outcomes.log_loss() == pytest.approx(-np.log(0.7 * 0.2 * 0.4 * 0.05) / 4)
    assert outcomes.calibration_error() == pytest.approx(100 * (2 * 0.2 + 0.1 + 0.9) / 4)


@pytest.mark.parametrize("label", [0, 999])
def test_uniform_predictions_score_as_chance_despite_rounding(label):
    noise = np.random.default_rng(0).uniform(-1e-6, 1e-6, (8, 1000))
    outcomes = Outcomes.of(((1 + noise) / 1000).astype(np.float32), np.full(8, label))
    assert (outcomes.error(1), outcomes.error(5)) == pytest.approx((99.9, 99.5))


@pytest.mark.parametrize("row", [[np.nan] * 3, [0.9, np.nan, 0.1], [np.inf, 0, 0]])
def test_a_nan_is_an_error(row):
    outcomes = Outcomes.of(np.array([row]), np.array([0]))
    assert outcomes.error(1) == outcomes.error(5) == 100
    assert 40 < outcomes.log_loss() < np.inf


@pytest.mark.parametrize("seed", range(5))
def test_random_cases_match_scikit_learn(seed):
    random = np.random.default_rng(seed)
    probabilities, labels = random.dirichlet(np.full(12, 0.5), 400), random.integers(12, size=400)
    outcomes = Outcomes.of(probabilities, labels)
    for k in (1, 5):
        accuracy = top_k_accuracy_score(labels, probabilities, k=k)
        assert outcomes.error(k) == pytest.approx(100 - 100 * accuracy)
    assert outcomes.log_loss() == pytest.approx(log_loss(labels, probabilities))
    confidence = probabilities.max(1)
    right = probabilities.argmax(1) == labels
    curve = calibration_curve(right, confidence, n_bins=15, strategy="uniform")
    sizes = np.histogram(confidence, np.linspace(0, 1, 16))[0]
    expected = np.average(np.abs(curve[0] - curve[1]), weights=sizes[sizes > 0])
    assert outcomes.calibration_error() == pytest.approx(100 * expected)


def test_statistics_worked_by_hand():
    assert error_interval(np.zeros(10)) == pytest.approx((0, 100 * (1 - 0.025**0.1)))
    ours, theirs = np.array([1] + [0] * 7 + [1, 0]), np.array([0] + [1] * 7 + [1, 0])
    test = paired(ours, theirs)
    assert (test.difference, test.only_ours_wrong, test.only_theirs_wrong) == (-60, 1, 7)
    assert test.mcnemar_p == pytest.approx(2 * (1 + 8) / 2**8)
    assert test.interval[1] < 0
    assert not test.is_clear
    assert spread([1, 2, 3]) == (2, 1)


def test_tied_classes_count_by_their_chance():
    ours, theirs = np.array([1.0] * 12 + [0.0] * 24), np.full(36, 1 / 3)
    test = paired(ours, theirs)
    assert (test.only_ours_wrong, test.only_theirs_wrong, test.mcnemar_p) == (8, 8, 1)


def test_identical_results_are_not_a_certain_tie():
    test = paired(np.zeros(10), np.zeros(10))
    assert (test.difference, test.mcnemar_p, test.is_clear) == (0, 1, False)
    assert test.interval == pytest.approx((-30.85, 30.85), abs=0.01)


@pytest.mark.parametrize("seed", range(5))
def test_random_cases_match_scipy(seed):
    random = np.random.default_rng(seed)
    ours, theirs = (random.binomial(1, rate, 500).astype(float) for rate in (0.2, 0.3))
    wrong = ours.sum()
    exact = np.array(stats.binomtest(int(wrong), 500).proportion_ci())
    assert error_interval(ours) == pytest.approx(100 * exact)
    test = paired(ours, theirs)
    assert test.interval == pytest.approx(
        stats.ttest_rel(100 * ours, 100 * theirs).confidence_interval()
    )
    counts = (ours > theirs).sum(), (ours < theirs).sum()
    assert test.mcnemar_p == pytest.approx(stats.binomtest(int(counts[0]), int(sum(counts))).pvalue)
    a, b = random.normal(10, 1, 3), random.normal(12, 2, 4)
    va, vb = a.var(ddof=1) / 3, b.var(ddof=1) / 4
    freedom = (va + vb) ** 2 / (va**2 / 2 + vb**2 / 3)
    welch = stats.t.interval(0.95, freedom, a.mean() - b.mean(), (va + vb) ** 0.5)
    assert welch_interval(a, b) == pytest.approx(welch)
