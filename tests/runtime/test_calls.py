"""A call from Python stands alone, also as one of several ranks."""

import os
import shutil
import signal
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

import dndfnet
from benchmarks.runs import free_port
from dndfnet.errors import UserError
from dndfnet.training.step import TrainingStep
from tests.helpers import ON_VECTORS, write_vectors
from tests.processes import Job


@pytest.fixture
def settings(tmp_path):
    data = write_vectors(tmp_path / "x.npz")
    return ["experiment=probe", *ON_VECTORS, data, "train.epochs=1", "cluster.timeout_minutes=1"]


def several_calls(environment, settings, folder):
    os.environ.update(environment)
    os.environ["DNDFNET_FIRST_START"] = str(10**9 + int(os.environ["RANK"]))
    first = dndfnet.train(*settings, "head=softmax", f"run_dir={folder}/${{now:%S}}")
    if os.environ["RANK"] == "0":
        time.sleep(0.2)  # so that the other finds whatever the last call has left
    reports = [dndfnet.evaluate(first)]
    with pytest.raises(UserError, match=r"train\.lr"):
        dndfnet.train(f"run_dir={first}", "train.lr=0.123")
    second = dndfnet.train(*settings, "head=softmax", "seed=1", f"run_dir={folder}/second")
    reports.append(dndfnet.evaluate(second))
    return first, [report["log_loss"] for report in reports]


@pytest.mark.parametrize("launcher", ["torchrun", "srun"])
def test_ranks_can_make_any_number_of_calls(launcher, settings, tmp_path):
    environment = {}
    if launcher == "torchrun":  # whose agent keeps the store
        agent = dist.TCPStore("127.0.0.1", free_port(), is_master=True, wait_for_workers=False)
        environment = {"MASTER_PORT": str(agent.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    first, second = Job(2, several_calls, environment, settings, tmp_path).results()
    assert first == second
    alone = [dndfnet.evaluate(run, "rescore=true") for run in (first[0], tmp_path / "second")]
    assert first[1] == pytest.approx([report["log_loss"] for report in alone])


def with_a_group_of_its_own(settings):
    dist.init_process_group("gloo", timeout=timedelta(minutes=1))
    dist.barrier()
    with pytest.raises(UserError) as refused:
        dndfnet.train(*settings)
    dist.barrier()
    dist.destroy_process_group()
    return str(refused.value)


def test_a_callers_own_group_is_named_and_left_alone(settings, tmp_path):
    for said in Job(2, with_a_group_of_its_own, [*settings, f"run_dir={tmp_path}/run"]).results():
        assert "destroy_process_group" in said


def test_a_folder_that_an_interrupted_call_knew_may_be_deleted(settings, tmp_path, monkeypatch):
    run, step = tmp_path / "run", TrainingStep.run
    arguments = [*settings, "head=softmax", f"run_dir={run}"]

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return step(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainingStep, "run", interrupted)
        dndfnet.train(*arguments)
    shutil.rmtree(run)
    assert dndfnet.train(*arguments) == run
