"""What a launcher, or its leftovers in the environment, makes of a command."""

import os

import pytest

from dndfnet.launch.settings import run_config
from tests.helpers import ON_VECTORS, refusal, succeed, write_vectors
from tests.processes import Job, real_command


@pytest.fixture
def train(tmp_path):
    return ["train", "experiment=probe", *ON_VECTORS, write_vectors(tmp_path / "x.npz")]


def with_a_rate_for_each_rank(arguments, folder):
    rank = int(os.environ["RANK"])
    return real_command(*arguments, f"train.lr=0.0{rank + 1}", f"run_dir={folder}/{rank}")


def test_tasks_with_different_commands_are_not_joined_as_ranks(train, tmp_path):
    first, second = Job(2, with_a_rate_for_each_rank, train, tmp_path / "runs").results()
    assert (first.status, second.status) == (1, 1) and not (tmp_path / "runs").exists()
    assert "train.lr=0.01" in first.output and "train.lr=0.02" in first.output
    assert "Waiting for the other 1 rank" in first.output


@pytest.mark.parametrize("variable", ["RANK", "SLURM_PROCID"])
def test_a_lone_process_speaks_whatever_rank_is_left_over(train, tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    assert "Finished" in succeed(*train, "train.epochs=1", f"run_dir={tmp_path}/run")


@pytest.mark.parametrize("rank", ["0", "2", "first"])
def test_ranks_without_a_launcher_are_named(train, monkeypatch, rank):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    assert f"RANK={rank} and WORLD_SIZE=2" in refusal(*train)


def folder_of_a_job_that_began(seconds):
    os.environ["DNDFNET_FIRST_START"] = str(seconds)
    return run_config(["run_dir=/runs/${now:%Y}"]).run_dir


def test_the_time_in_a_jobs_settings_is_that_of_its_first_start():
    assert Job(1, folder_of_a_job_that_began, 10**9).results() == ["/runs/2001"]
