"""What a run needs beside its device's memory: disk, a staged pack, locks, time and a card."""

import errno
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from dndfnet import outages
from dndfnet.config.cards import CARDS
from dndfnet.errors import Outage
from dndfnet.files import locked
from dndfnet.launch.settings import run_config
from dndfnet.planning.forecast import Forecast
from dndfnet.planning.memory import make_plan
from dndfnet.runtime.device import is_in_memory, missing_compiler
from tests.helpers import ON_VECTORS, checkpoints, refusal, succeed, write_vectors


@pytest.fixture
def vectors(tmp_path):
    return ["experiment=probe", *ON_VECTORS, write_vectors(tmp_path / "x.npz"), "train.epochs=2"]


@pytest.mark.parametrize(("milestones", "kept"), [("null", 3), ("1", 5)])
def test_the_disk_must_hold_every_checkpoint_that_is_kept(
    vectors, tmp_path, monkeypatch, milestones, kept
):
    settings = [*vectors, f"checkpoint.keep_every_epochs={milestones}", "checkpoint.every_steps=1"]
    train = ["train", *settings, f"run_dir={tmp_path}/run"]
    one = make_plan(run_config(settings).for_vectors(12), 200, 4, 1, False).checkpoint_bytes

    def leave_free(size):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size))

    leave_free(kept * one - 1)
    assert f"holds up to {kept}" in refusal(*train)
    leave_free(kept * one)
    succeed(*train, "train.max_steps=6")
    leave_free(one)  # those that it has written count as room
    succeed(*train)
    assert len(checkpoints(tmp_path / "run")) < kept


@pytest.mark.skipif(not is_in_memory(Path("/dev/shm")), reason="needs a tmpfs")
def test_a_pack_that_would_not_fit_in_a_tmpfs_is_not_copied(small, tmp_path, monkeypatch):
    succeed("data", "pack", *small, "data.workers=0", f"out={tmp_path}/pack")
    with (tmp_path / "pack/train.npy").open("ab") as array:
        array.truncate(8 << 20)
    settings = [*small, f"data.root={tmp_path}/pack", f"run_dir={tmp_path}/run"]
    own = make_plan(run_config(settings), 21, 3, 1, False).memory_bytes
    monkeypatch.setenv("SLURM_MEM_PER_NODE", str((own >> 20) + 4))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as stage:
        message = refusal("train", *settings, f"data.stage_dir={stage}")
        assert f"{stage} is in memory" in message and "--mem=" in message
        assert not [*Path(stage).iterdir()]
    succeed("train", *settings, "train.max_steps=1")


def test_a_lock_is_of_the_kind_that_holds_across_nodes(tmp_path):
    other = "import fcntl; fcntl.lockf(open('lock', 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"

    def another_process_gets_it():
        return not subprocess.run([sys.executable, "-Sc", other], cwd=tmp_path).returncode

    with locked(tmp_path / "lock"):
        with pytest.raises(BlockingIOError), locked(tmp_path / "lock", seconds=0):
            pass
        assert not another_process_gets_it()
    assert another_process_gets_it()


@pytest.mark.skipif(sys.platform != "linux", reason="an error of Linux's")
def test_a_fault_of_the_file_server_is_an_outage(tmp_path):
    def read():
        raise OSError(errno.EREMOTEIO, "Remote I/O error")

    with pytest.raises(Outage):
        outages.once(read, tmp_path / "a.jpg")


@pytest.mark.parametrize(
    ("card", "ranks", "note"),
    [
        ("k40", 1, "nearest working relative is card=p100-12gb"),
        ("m40", 2, "cannot start. NCCL has no code"),
        ("m40", 1, "make install-cuda12"),
        ("p100-12gb", 2, "make install-cuda12"),
        ("h200", 2, "a C compiler and Python.h"),
        ("b200", 2, "a C compiler and Python.h"),
    ],
)
def test_the_plan_says_what_a_card_needs(vectors, card, ranks, note):
    lines = Forecast(run_config(vectors), ranks, CARDS[card]).lines()
    (said,) = (text for label, text in lines if label == "Card")
    assert note in said


def test_missing_headers_of_pythons_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr("sysconfig.get_paths", lambda _: {"include": tmp_path})
    assert f"{tmp_path}/Python.h" in missing_compiler()
    (tmp_path / "Python.h").touch()
    assert missing_compiler() is None


def test_the_help_names_every_card():
    assert set(CARDS) <= set(re.findall(r"[\w-]+", succeed("plan", "--help")))


def test_no_card_is_faster_than_its_launches_or_its_loader(small):
    config = run_config([*small, "train.epochs=100000", "data.workers=1"])
    forecast = Forecast(config, 1, CARDS["b200"])
    assert forecast.hours[0] > 210_000 * 0.002 / 3600  # 2 ms for each full batch
    config = run_config(["experiment=baseline", "backbone.name=lenet", "backbone.taps=1",
                         "data.image_size=28", "network.side_layers=false"])  # fmt: skip
    lines = dict(Forecast(config, 1, CARDS["b200"]).lines())
    assert f"At least {250 * 1_281_167 / 1560 / 3600:.1f} hours from files" in lines["Loading"]
