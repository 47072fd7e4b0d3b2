"""Without sbatch the job scripts only check their settings, which needs no Slurm."""

import os
import subprocess
import sys

import pytest

from tests.helpers import succeed, write_vectors
from tests.studies.helpers import STUDY, write_study


def check(clone, script, *overrides, **environment):
    environment = {"PATH": os.environ["PATH"], "DNDFNET_PYTHON": sys.executable} | environment
    command = ["bash", clone / "slurm" / script, *overrides]
    return subprocess.run(command, cwd=clone, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("script", "overrides"),
    [
        ("train.sh", ["data.root=/imagenet"]),
        ("train.sh", ["experiment=demo"]),
        ("sweep.sh", ["data.root=/imagenet", "forest.depth=10,12"]),
    ],
)
def test_valid_settings_start_nothing(clone, script, overrides):
    done = check(clone, script, *overrides)
    assert done.returncode == 0, done.stderr
    assert "Nothing was submitted" in done.stdout
    assert not (clone / "runs").exists()


@pytest.mark.parametrize(
    ("script", "overrides", "environment", "advice"),
    [
        ("train.sh", [], {}, "DNDFNET_DATA"),
        ("train.sh", ["experiment=demo", "experiment=tiny"], {}, "DNDFNET_DATA"),
        ("train.sh", ["experiment=demo", "forest.dept=3"], {}, "Did you mean forest.depth"),
        ("train.sh", ["experiment=papre"], {}, "experiment=papre is not one of"),
        ("train.sh", [], {"DNDFNET_PYTHON": ""}, "make install"),
        ("sweep.sh", ["experiment=demo,tiny"], {"DNDFNET_DATA": "/imagenet"}, "its own images"),
        ("eval.sh", ["run=somewhere"], {}, "put sbatch before"),
    ],
)
def test_a_refusal_says_what_to_do(clone, script, overrides, environment, advice):
    done = check(clone, script, *overrides, **environment)
    assert done.returncode == 1
    assert advice in done.stderr


@pytest.mark.parametrize(
    ("override", "wanted"),
    [
        ("experiment=tiny", True),
        ("experiment=demo", False),
        ("experiment=mnist", False),
        ("data=letter", False),
        ("data.root=/mine", False),
    ],
)
def test_the_sites_images_go_only_to_runs_that_have_none(clone, override, wanted):
    echo = clone / "echo"
    echo.write_text(f'#!/bin/sh\necho "$@" >&2\nexec "{sys.executable}" "$@"\n')
    echo.chmod(0o755)
    done = check(clone, "train.sh", override, DNDFNET_PYTHON=str(echo), DNDFNET_DATA="/imagenet")
    assert done.stderr.split()[-1] == override
    assert ("data.root=/imagenet" in done.stderr) == wanted


@pytest.mark.parametrize("flag", [["--config-dir", "my conf"], ["--config-dir=my conf"]])
def test_experiments_of_ones_own_are_asked_whether_they_have_data(clone, flag):
    (folder := clone / "my conf/experiment").mkdir(parents=True)
    (folder / "my_own.yaml").write_text("# @package _global_\ndata: {root: /mine}")
    (folder / "my_bare.yaml").write_text("# @package _global_\nseed: 1")
    done = check(clone, "sweep.sh", *flag, "experiment=glob(my_*)", DNDFNET_DATA="/imagenet")
    assert "my_own has its own images" in done.stderr


@pytest.mark.parametrize(("root", "wanted"), [("/", False), ("null", False), ("/moved", True)])
def test_an_existing_run_keeps_its_own_experiment_and_data(clone, tmp_path, root, wanted):
    echo = clone / "echo"
    echo.write_text('#!/bin/sh\necho "$@" >&2\n')
    echo.chmod(0o755)
    (tmp_path / "config.yaml").write_text(f"data:\n  root: {root}\n")
    environment = {"DNDFNET_PYTHON": str(echo), "DNDFNET_DATA": "/imagenet"}
    done = check(clone, "train.sh", f"run_dir={tmp_path}", **environment)
    assert "--cfg evaluate=true" in done.stderr and "experiment=" not in done.stderr
    assert ("data.root=/imagenet" in done.stderr) == wanted


def test_another_cluster_is_asked_about_its_own_jobs(tmp_path, monkeypatch):
    """The stand-ins have a queue only on the cluster `far`."""
    programs = {
        "sbatch": 'echo "${3#--job-name=} 7 PENDING" >> "queue$1"; echo "7;far"',
        "squeue": 'echo "CLUSTER: far"; cat "queue$1" 2>/dev/null; true',
    }
    for name, script in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    study = write_study(tmp_path, STUDY), write_vectors(tmp_path / "x.npz"), "run_dir=study"
    for submitted in (4, 0):
        said = succeed("train", "--submit=slurm", "--clusters=far", *study)
        assert said.count("is submitted") == submitted
