"""A drawn tree's splits train alone before the backbone learns from it."""

import copy

import pytest
import torch

from dndfnet.data.loading import Batch
from dndfnet.forest.kernels import plain
from dndfnet.launch.settings import run_config
from dndfnet.models.forest_head import level_rates
from dndfnet.models.network import Network
from dndfnet.runtime.distributed import Ranks
from dndfnet.training.step import TrainingStep
from tests.helpers import NO_BATCH_NORM, SMALL, assert_same_run, succeed
from tests.processes import succeed_on

DRAWN = [*NO_BATCH_NORM, "network.standardize_features=true", "forest.trees_per_step=one"]
DRAWN += ["forest.leaf_schedule=batch", "forest.inputs_per=node", "forest.level_gain=2"]
DRAWN += ["forest.catch_up_steps=2", "forest.catch_up_turns=2"]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(("step", "repeats"), [(3, 2), (4, 0)])
def test_only_young_drawn_trees_take_the_plain_steps_that_float64_gives(step, repeats, when):
    config = run_config([*SMALL, *DRAWN, "network.dropout=[0,0,0]", f"forest.fit_when={when}"])
    torch.manual_seed(0)
    network = Network(config, 3)
    before = copy.deepcopy(network).double()
    images, labels = torch.randint(256, (9, 32, 32, 3), dtype=torch.uint8), torch.arange(9) % 3
    parts = zip(*(each.split(4) for each in (images, labels, torch.arange(9))), strict=True)
    training = TrainingStep(network, config, Ranks(torch.device("cpu")))
    training.run(step, [Batch(*part, []) for part in parts], labels.numpy(), rate=0.0)

    rates = level_rates(3, 2).double() * 0.002 * config.forest.lr_multiplier / (1 - 0.9)
    for head, old, features in zip(
        network.heads, before.heads, network.features(images), strict=True
    ):
        splits = old.trees[head.active[0]].splits
        leaves = (head if when == "before" else old).trees[head.active[0]].leaves.double()
        for _ in range(repeats):
            mu = plain.route(splits(features.detach().double()))
            loss = -(mu * leaves[labels]).sum(1).log().mean()
            of_weight, of_bias = torch.autograd.grad(loss, [splits.weight, splits.bias])
            splits.weight.data -= rates[:, None] * of_weight
            splits.bias.data -= rates * of_bias
        for ours, exact in zip(head.parameters(), old.parameters(), strict=True):
            torch.testing.assert_close(ours.double(), exact, atol=1e-5, rtol=0)


def test_ranks_micro_batches_and_stops_do_not_change_the_run(small, tmp_path):
    common = [*small, *DRAWN, "train.batch_size=11"]
    succeed("train", *common, "train.micro_batch_size=11", f"run_dir={tmp_path}/one")
    succeed_on(2, "train", *common, "train.max_steps=2", f"run_dir={tmp_path}/many")
    succeed("train", *common, f"run_dir={tmp_path}/many")
    assert_same_run(tmp_path / "many", tmp_path / "one", tolerance=5e-3)
