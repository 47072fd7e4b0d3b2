"""What a GPU cluster's faults look like to the user, and the plans that need no GPU."""

import os
import re
import shutil
import subprocess

import pytest
import torch

from dndfnet.launch.settings import run_config
from dndfnet.planning.memory import make_plan
from dndfnet.planning.shapes import GIB
from dndfnet.planning.sizing import sized_for
from dndfnet.runtime import distributed as ranks
from tests.helpers import HAS_A_GPU, REPOSITORY, command, refusal, succeed
from tests.processes import Job

WITHOUT_A_GPU = pytest.mark.skipif(HAS_A_GPU, reason="needs a machine without a GPU")


def raising(monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr("dndfnet.launch.running.train", fail)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes."),
    ],
)
def test_running_out_of_memory_is_called_that(monkeypatch, error):
    raising(monkeypatch, error)
    assert "Out of memory" in refusal("train", "device=cpu")


def test_an_illegal_memory_access_keeps_its_traceback(monkeypatch):
    raising(monkeypatch, RuntimeError("CUDA error: an illegal memory access was encountered"))
    with pytest.raises(RuntimeError, match="illegal"):
        command("train", "device=cpu")


def test_the_last_line_of_an_nccl_error_is_shown():
    error = "NCCL error in: NCCLUtils.cpp:94, unhandled cuda error\nLast error:\n"
    message = str(ranks._lost_contact(3, error + "Cuda failure 'out of memory'"))
    assert "Cuda failure 'out of memory'" in message and "MASTER_ADDR" not in message


@WITHOUT_A_GPU
def test_a_job_with_gpus_never_falls_back_to_cpus(small, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "1")
    arguments = [*small, f"run_dir={tmp_path}", "train.max_steps=1"]
    assert "make install-cuda12" in refusal("train", *arguments, "device=auto")
    succeed("train", *arguments, "device=cpu")


def train_on_a_node(arguments, folder):
    os.environ["SLURMD_NODENAME"] = f"node{os.environ['RANK']}"
    os.chdir(folder / "mounted" if os.environ["RANK"] == "0" else folder)
    return command("train", *arguments, "data.root=images")


def test_one_message_names_the_nodes_that_lack_the_data(small, pictures, tmp_path):
    shutil.copytree(pictures, tmp_path / "mounted/images")
    first, *others = Job(
        3, train_on_a_node, [*small, f"run_dir={tmp_path}/run"], tmp_path
    ).results()
    assert "\nerror: On node1, node2: " in first.output and f"{tmp_path}/images" in first.output
    assert [(each.status, each.output) for each in others] == [(1, "")] * 2


def sized(gib, *overrides):
    config = run_config(["experiment=paper", *overrides])
    return sized_for(make_plan(config, 1_281_167, 1000, 12, True), int(gib * GIB))


def test_the_planner_sizes_only_what_cannot_change_the_result_and_was_not_given():
    assert sized(80).config.train.micro_batch_size >= 512
    for override in ("train.micro_batch_size=50", "backbone.batch_norm=true"):
        assert sized(80, override).config.train.micro_batch_size == 50
    with_dali = sized(11.1, "data.loader=dali")
    assert with_dali.config.train.micro_batch_size < 50
    assert with_dali.memory_bytes <= 11.1 * GIB
    assert with_dali.allocator_bytes(11 * GIB) < 9.7 * GIB


def test_a_named_card_gives_flops_and_hours_that_are_marked_as_an_estimate():
    output = succeed("plan", "experiment=baseline", "data.image_size=224", "card=A100")
    # GoogLeNet has 1.6 billion multiply-adds before its LRN, and backward takes twice as many.
    gigaflop = float(re.search(r"([\d.]+) GFLOP in a step", output)[1])
    assert gigaflop == pytest.approx(50 * 3 * 2 * 1.6, rel=0.1)
    assert re.search(r"hours on 1 × A100 40 GB: an estimate", output)
    assert "one of k40" in refusal("plan", "card=voodoo")


@WITHOUT_A_GPU
def test_a_trial_without_its_gpu_still_prints_the_plan():
    output = refusal("plan", "cluster=gpu", "trial=true")
    assert output.index("Memory") < output.index("error:")


def test_the_gpu_check_installs_nothing():
    commands = subprocess.check_output(["make", "-nB", "gpu-check"], cwd=REPOSITORY, text=True)
    assert "benchmarks.gpu" in commands and "pip" not in commands
