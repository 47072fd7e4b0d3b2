"""The number of ranks changes the speed and nothing else."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from benchmarks.runs import free_port, rank_environments
from dndfnet import Forest
from dndfnet.errors import UserError
from dndfnet.runtime.device import require_working
from dndfnet.runtime.distributed import Launch, slurm_port
from tests.helpers import NO_BATCH_NORM, REPOSITORY, assert_same_run, metrics, report, succeed
from tests.processes import PATIENCE, Job, succeed_on

TOLERANCE = 1e-3  # of a tensor's largest entry


@pytest.mark.parametrize(
    "overrides",
    [
        "forest.leaf_schedule=online",
        # The floor keeps the loss of a lone image, fitted to itself, above the rounding of log(1).
        "forest.leaf_schedule=batch forest.trees_per_step=one forest.inputs_per=node "
        "forest.floor=0.01",
        "forest.leaf_schedule=epoch forest.trees_per_step=one",
        "head=softmax train.clip_norm=0.5",
    ],
)
def test_one_two_and_three_ranks_give_the_same_run(small, tmp_path, overrides):
    # Batches of 10, 10 and 1: the shares are uneven, and in every third step some are empty.
    common = [*small, *NO_BATCH_NORM, "data.flip=true", *overrides.split()]
    succeed("train", *common, f"run_dir={tmp_path}/1")
    for ranks in (2, 3):
        succeed_on(ranks, "train", *common, f"run_dir={tmp_path}/{ranks}")
        assert_same_run(tmp_path / str(ranks), tmp_path / "1", TOLERANCE)


def test_a_run_continues_on_other_numbers_of_ranks_and_under_torchrun(small, tmp_path):
    common = [*small, *NO_BATCH_NORM]
    succeed("train", *common, f"run_dir={tmp_path}/whole")
    pieces = [*common, f"run_dir={tmp_path}/pieces"]
    succeed_on(3, "train", *pieces, "train.max_steps=2")
    succeed("train", *pieces, "train.max_steps=4")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    subprocess.run([*torchrun, *meeting, REPOSITORY / "train.py", *pieces], check=True)
    assert_same_run(tmp_path / "pieces", tmp_path / "whole", TOLERANCE)


def test_with_batch_norm_the_same_ranks_continue_bit_for_bit(small, tmp_path):
    succeed_on(2, "train", *small, f"run_dir={tmp_path}/whole")
    for stop in (2, "null"):
        succeed_on(2, "train", *small, f"train.max_steps={stop}", f"run_dir={tmp_path}/pieces")
    assert_same_run(tmp_path / "pieces", tmp_path / "whole")


def test_five_images_give_one_report_on_any_number_of_ranks(small, tmp_path):
    succeed("train", *small, f"run_dir={tmp_path}")
    reports = []
    for ranks in (1, 2, 3, 4, 8):
        succeed_on(ranks, "eval", f"run={tmp_path}", "rescore=true", "train.micro_batch_size=1")
        reports.append(report(tmp_path))
        for row in (reports[-1], *reports[-1]["rows"]):
            assert row["runs"][0].pop("scored")["ranks"] == ranks
    assert all(each == reports[0] for each in reports)
    assert reports[0]["images"] == 5
    assert reports[0]["top1_error"] == metrics(tmp_path)[-1]["held_out_top1_error"]


def fitted_and_differentiated(share):
    """A user's own loop: `Forest` under DDP, with `fit_leaves` over the group."""
    torch.manual_seed(0)
    forest = model = Forest(9, 5, trees=2, depth=4, split_inputs=4)
    features, labels = torch.randn(30, 9), torch.arange(30) % 5
    group, mine, even = None, slice(None), slice(None)
    if share:
        dist.init_process_group("gloo")
        group, rank = dist.group.WORLD, dist.get_rank()
        model = torch.nn.parallel.DistributedDataParallel(forest, find_unused_parameters=True)
        mine, even = [slice(0, 23), slice(0, 0), slice(23, 30)][rank], slice(rank, None, 3)
    forest.fit_leaves(features[mine], labels[mine], group=group)
    model(features[even], labels[even], tree=1).backward()
    assert forest.trees[0].splits.weight.grad is None
    return forest.leaf_distributions(0).numpy(), forest.trees[1].splits.weight.grad.numpy()


def test_the_forest_works_under_ddp_and_fits_leaves_over_a_group():
    expected = fitted_and_differentiated(share=False)
    for result in Job(3, fitted_and_differentiated, True).results():
        torch.testing.assert_close(result, expected)


LEAVING = """
import contextlib, pathlib, sys
from dndfnet.runtime.distributed import join_ranks

def has_threads():
    names = pathlib.Path("/proc/self/task").glob("*/comm")
    return any("gloo" in name.read_text() for name in names)

with contextlib.suppress(KeyError), join_ranks("cpu", 1) as ranks:
    import timm  # as a run does, once it has joined
    assert has_threads()
    {"finished": None}[sys.argv[1]]
assert not has_threads()
"""


@pytest.mark.parametrize("ending", ["finished", "failed"])
def test_no_thread_of_gloo_is_left_to_abort_the_exit(ending):
    ranks = [
        subprocess.Popen([sys.executable, "-c", LEAVING, ending], env=os.environ | environment)
        for environment in rank_environments(2)
    ]
    assert [rank.wait(PATIENCE) for rank in ranks] == [0, 0]


def test_a_lone_process_in_an_allocation_is_one_rank():
    allocation = {"SLURM_NTASKS": "12", "SLURM_PROCID": "0"}
    assert Launch.read(allocation) == Launch()
    step = {"SLURM_STEP_NUM_TASKS": "12", "SLURM_STEP_NUM_NODES": "3", "SLURM_LOCALID": "1"}
    assert Launch.read(allocation | step | {"SLURM_PROCID": "5"}) == Launch(5, 12, 1, 4)


def test_neighbouring_jobs_get_different_ports_below_the_ephemeral_range():
    ports = {slurm_port(job) for job in range(5_990_000, 6_010_000)}
    assert len(ports) == 20_000
    assert 1024 <= min(ports) <= max(ports) < 32_768


def test_a_device_that_cannot_run_a_kernel_is_explained():
    with pytest.raises(UserError, match=r"cannot drive cuda:99(.|\n)*device=cpu"):
        require_working(torch.device("cuda", 99))
