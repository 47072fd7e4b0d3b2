"""Properties of the leaf update. They are apart, so that the parity tests need no hypothesis."""

import numpy as np
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dndfnet.forest import reference
from tests.forest.test_parity import NOT_INTERPRETED, float64_logits, random_case

QUICK = settings(
    max_examples=15,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@NOT_INTERPRETED
@QUICK
@given(depth=st.integers(1, 8), classes=st.integers(2, 9), seed=st.integers(0, 999))
def test_without_a_floor_the_leaf_update_never_raises_the_risk(
    kernel, device, depth, classes, seed
):
    forest, features, labels = random_case(depth, 40, classes, seed, device, kernel=kernel, floor=0)
    f, y = float64_logits(forest, features)[0].detach(), labels.cpu()
    risks = []
    for _ in range(10):
        risks.append(reference.loss(f, forest.leaf_distributions(0).cpu(), y).mean().item())
        forest.fit_leaves(features, labels, iterations=1, reset=False)
    assert max(np.diff(risks)) < 1e-6
    assert risks[-1] < risks[0]


@NOT_INTERPRETED
@QUICK
@given(depth=st.integers(1, 9), classes=st.integers(2, 30), seed=st.integers(0, 999))
def test_default_fit_stays_within_1e_4_of_twenty_exact_updates(
    kernel, device, depth, classes, seed
):
    forest, features, labels = random_case(depth, 50, classes, seed, device, kernel=kernel)
    f, y = float64_logits(forest, features)[0].detach(), labels.cpu()
    pi = torch.full((2**depth, classes), 1 / classes)
    for _ in range(20):
        pi = reference.leaf_update(f, pi, y)
    forest.fit_leaves(features, labels)
    assert (forest.leaf_distributions(0).cpu() - pi).abs().max() < 1e-4
