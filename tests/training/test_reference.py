"""The fast step gives the reference step's losses, weights, momentum and leaves."""

import pytest
import torch

from dndfnet.forest import by_class
from dndfnet.launch.settings import run_config
from dndfnet.models.network import Network
from dndfnet.runtime.device import has_tf32, preserved_torch_state
from dndfnet.runtime.distributed import Ranks, join_ranks
from dndfnet.training.reference import ReferenceStep
from tests.helpers import ON_A_GPU, always_by_class
from tests.processes import Job
from tests.training.against_reference import NARROW, gaps

STEPS = 6
CLIP_NORM = 0.5
COMMON = [*NARROW, "device=cpu", "train.epochs=8", "train.warmup_share=0.3", "train.lr=0.02"]
COMMON += [f"train.clip_norm={CLIP_NORM}", "train.weight_decay=0.01", "forest.floor=0.01"]
COMMON += ["network.dropout=[0.3,0.3,0.2]", "forest.leaf_iterations=5"]

STANDARDIZED = ["network.standardize_features=true", "train.statistics_samples=9"]
# Named here, so that each stays covered whichever of them `paper` has.
ALL_RULES = [*STANDARDIZED, "forest.catch_up_steps=2", "forest.catch_up_turns=2"]
ALL_RULES += ["forest.fit_when=after", "forest.fit_from=last", "forest.scouts=2"]
ALL_RULES += ["forest.level_gain=2", "forest.max_norm=0.8"]

# Scouts matter only where a class lacks some leaves, and bounds most where no tree catches up.
SPARSE = [*ALL_RULES, "forest.initial_leaves=class_blocks", "forest.floor=0.02"]
SPARSE += ["forest.leaf_iterations=20", "forest.catch_up_steps=0"]
SPARSE += ["forest.init_scale=3", "forest.max_norm=5"]

# The overrides, and the size of the training set. With 60, the leaves are a mean of several fits.
CASES = {
    "paper": (["experiment=paper"], 24),
    "literal": (["experiment=literal"], 24),
    "softmax": (["experiment=paper", "head=softmax", *STANDARDIZED], 60),
    "literal softmax": (["experiment=literal", "head=softmax"], 24),
    "all rules": (["experiment=paper", *ALL_RULES], 24),
    "all rules, small batches": (["experiment=paper", *ALL_RULES], 60),
    "sparse leaves": (["experiment=paper", *SPARSE], 24),
}
FORESTS = ["paper", "literal", "all rules, small batches", "sparse leaves"]


def hold_to_the_reference(case, goes_by_class, ranks):
    overrides, samples = CASES[case]
    walks, walk = [], by_class.walk
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(by_class, "walk", lambda *given: walks.append(1) or walk(*given))
        if goes_by_class:
            always_by_class(patch)
        config = run_config([*COMMON, *overrides])
        found, results = gaps(config, ranks, STEPS, samples, with_supports=case == "sparse leaves")
    assert bool(walks) == goes_by_class, f"{case}: the wrong walk"
    assert max(result.gradient_norm for result in results) > CLIP_NORM, f"{case}: no clipping"
    assert found.pop("losses") < 1e-4, case
    assert max(found.values()) < 1e-3, (case, found)


@pytest.mark.parametrize(
    ("case", "goes_by_class"),
    [*((case, False) for case in CASES), *((case, True) for case in FORESTS)],
)
def test_one_rank_takes_the_reference_step(case, goes_by_class):
    hold_to_the_reference(case, goes_by_class, Ranks(torch.device("cpu")))


@pytest.mark.parametrize("case", ["sparse leaves", "softmax"])
@pytest.mark.parametrize(
    ("kind", "precision", "of_losses", "of_tensors"),
    [
        ("cpu", "bfloat16", 0.05, 0.5),  # the limits for a GPU are guesses from this case
        pytest.param("cuda", "float32", 1e-3, 0.02, marks=ON_A_GPU),
        pytest.param("cuda", "tf32", 0.01, 0.2, marks=ON_A_GPU),
        pytest.param("cuda", "bfloat16", 0.05, 0.5, marks=ON_A_GPU),
    ],
)
def test_each_precision_stays_near_the_reference(case, kind, precision, of_losses, of_tensors):
    device = torch.device(kind, 0) if kind == "cuda" else torch.device(kind)
    if kind == "cuda" and precision != "float32" and not has_tf32(device):
        pytest.skip(f"this card has no {precision}")
    overrides, samples = CASES[case]
    config = run_config([*COMMON, *overrides, f"precision={precision}"])
    with preserved_torch_state(kind):
        found, _ = gaps(config, Ranks(device), 2, samples)
    assert found.pop("losses") < of_losses
    assert max(found.values()) < of_tensors, found


def on_this_rank(cases):
    """Returns the failure, if there is one. All ranks hold the same state, so they fail alike."""
    with join_ranks("cpu", 1) as ranks:
        try:
            for case, goes_by_class in cases:
                hold_to_the_reference(case, goes_by_class, ranks)
        except AssertionError as error:
            return str(error)


def test_three_ranks_take_the_reference_step():
    cases = [("paper", True), ("literal", False), ("softmax", False)]
    cases += [("all rules, small batches", False), ("sparse leaves", True)]
    assert Job(3, on_this_rank, cases).results() == [None] * 3


def test_the_reference_refuses_what_it_leaves_out():
    config = run_config(["experiment=paper", *NARROW, "train.optimizer=adamw"])
    with pytest.raises(ValueError, match=r"train\.optimizer=sgd"):
        ReferenceStep(Network(config, 4), config, torch.arange(4).numpy())
