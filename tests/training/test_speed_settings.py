"""What makes a step fast must not change it: queueing, compiling, saving in the background."""

import os
import shutil
import threading
from contextlib import closing, nullcontext

import numpy as np
import pytest
import torch

from dndfnet.data.loading import Batch
from dndfnet.launch.settings import run_config
from dndfnet.models.necks import _pool_to_4x4
from dndfnet.models.network import Network
from dndfnet.runtime.checkpoints import save_checkpoint
from dndfnet.runtime.device import layout_for, set_determinism
from dndfnet.runtime.distributed import Ranks
from dndfnet.training.saving import Saver
from dndfnet.training.step import TrainingStep
from tests.helpers import NO_BATCH_NORM, ON_A_GPU, SMALL, assert_same_run, metrics, succeed

SCHEDULES = pytest.mark.parametrize(
    "schedule",
    [
        "forest.leaf_schedule=online forest.online_refresh=1",
        "forest.leaf_schedule=batch forest.trees_per_step=one forest.inputs_per=node",
    ],
)
CUDA = pytest.param("cuda", marks=ON_A_GPU)


@pytest.fixture(autouse=True)
def leave_determinism_off():
    yield
    set_determinism(False)


@SCHEDULES
@pytest.mark.parametrize("device", ["meta", CUDA])
def test_a_step_never_reads_a_value_back_from_the_device(device, schedule, monkeypatch):
    """A meta tensor has no values, so reading one raises."""
    config = run_config([*SMALL, *schedule.split(), "train.clip_norm=1"])
    if device == "meta":  # which has no autocast
        monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    training_step = TrainingStep(Network(config, 3).to(device), config, Ranks(torch.device(device)))
    labels = torch.tensor([0, 2, 1, 2])
    batch = Batch(torch.zeros(4, 32, 32, 3, dtype=torch.uint8), labels, torch.arange(4), [])
    if device == "meta":  # which has no fused optimiser
        for group in training_step.optimizer._optimizer.param_groups:
            group["fused"] = False
    else:
        training_step.run(0, [batch], labels.numpy(), 0.1)  # cuDNN and Triton start up
        torch.cuda.set_sync_debug_mode("error")
    try:
        totals = training_step.enqueue(1, [batch], labels.numpy(), 0.1)
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert (totals.device.type, len(totals)) == (device, 5 + len(list(training_step._parts())))


@SCHEDULES
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_deterministic_run_continues_bit_for_bit(small, tmp_path, device, schedule):
    common = [*small, *schedule.split(), f"device={device}", "deterministic=true"]
    common += ["network.side_layers=true"]
    succeed("train", *common, f"run_dir={tmp_path}/whole")
    assert torch.are_deterministic_algorithms_enabled()
    for stop in (2, "null"):
        succeed("train", *common, f"train.max_steps={stop}", f"run_dir={tmp_path}/pieces")
    assert_same_run(tmp_path / "pieces", tmp_path / "whole")


@SCHEDULES
@pytest.mark.parametrize("device", [CUDA])
def test_a_gpu_trains_and_scores_as_the_cpu_does(small, tmp_path, device, schedule):
    for where in ("cpu", device):
        settings = [*small, *NO_BATCH_NORM, *schedule.split(), f"device={where}"]
        succeed("train", *settings, "evaluate=true", f"run_dir={tmp_path}/{where}")
    losses = [[row["loss"] for row in metrics(tmp_path / where)] for where in ("cpu", device)]
    np.testing.assert_allclose(*losses, rtol=1e-2)
    assert metrics(tmp_path / device)[-1]["peak_gpu_gib"] > 0


@pytest.mark.parametrize("side", [2, 7, 9])
def test_the_deterministic_pool_is_the_usual_one(side):
    maps = torch.randn(2, 3, side, side)
    usual = _pool_to_4x4(maps)
    set_determinism(True)
    torch.testing.assert_close(_pool_to_4x4(maps), usual)


def test_the_layout_follows_the_device_and_changes_only_the_rounding(small, tmp_path):
    configs = [run_config([f"precision={each}"]) for each in ("float32", "tf32", "bfloat16")]
    on_a_gpu = [layout_for(torch.device("cuda"), config) for config in configs]
    assert on_a_gpu == ["channels_first", "channels_last", "channels_last"]
    train = ["train", *small, *NO_BATCH_NORM, "train.max_steps=2", "data.workers=0"]
    succeed(*train, f"run_dir={tmp_path}/last")
    succeed(*train, f"run_dir={tmp_path}/first", "cluster.layout=channels_first")
    assert_same_run(tmp_path / "first", tmp_path / "last", tolerance=1e-3)


@pytest.mark.skipif(not (shutil.which("g++") or os.environ.get("CI")), reason="needs g++")
def test_a_compiled_backbone_changes_only_the_rounding(small, tmp_path):
    common = [*small, "train.batch_size=7", "train.micro_batch_size=7", "train.lr=0.002"]
    common += ["train.epochs=1", "backbone.taps=1"]
    torch._dynamo.utils.counters.clear()
    for wanted in ("false", "true"):
        assert not torch._dynamo.utils.counters["stats"]["unique_graphs"]
        succeed("train", *common, f"backbone.compile={wanted}", f"run_dir={tmp_path}/{wanted}")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    losses = [[row["loss"] for row in metrics(tmp_path / run)] for run in ("false", "true")]
    np.testing.assert_allclose(*losses, rtol=1e-3)


@pytest.mark.parametrize(
    ("override", "in_background"),
    [("seed=0", True), ("checkpoint.background=false", False), ("cluster.memory_gib=0.01", False)],
)
def test_a_save_holds_the_state_at_its_start(tmp_path, monkeypatch, override, in_background):
    changed, loop = threading.Event(), threading.current_thread()
    writers = []

    def save_late(*arguments, **options):
        writers.append(threading.current_thread())
        assert writers == [loop] or changed.wait(60)
        return save_checkpoint(*arguments, **options)

    monkeypatch.setattr("dndfnet.training.saving.save_checkpoint", save_late)
    weight = torch.ones(3)
    with closing(Saver(tmp_path, run_config([override]), Ranks(torch.device("cpu")))) as saver:
        saver.save({"step": 1}, {"weight": weight}, wait=False)
        weight.zero_()
        changed.set()
        saver.wait()
    assert (writers != [loop]) == in_background
    assert np.load(tmp_path / "step-00000001.npz")["weight"].tolist() == [1, 1, 1]
