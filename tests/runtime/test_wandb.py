"""Real wandb, offline or pointed at a socket of the test's own."""

import json
import shutil
import socket
import time
from contextlib import suppress

import psutil
import pytest
from wandb.proto.wandb_internal_pb2 import Record

from dndfnet.launch.settings import run_config
from dndfnet.runtime.run_dir import RunDir
from dndfnet.runtime.wandb_mirror import mirrored_to_wandb
from tests.helpers import metrics, report, succeed
from tests.processes import PATIENCE

pytestmark = pytest.mark.renders

BLOCK, FILE_HEADER, CHUNK_HEADER = 32768, 7, 7


@pytest.fixture(autouse=True)
def no_account(monkeypatch, tmp_path):
    for name in ("WANDB_API_KEY", "WANDB_MODE"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HOME", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    with socket.socket() as closed:  # bound but not listening, so it refuses at once
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield


def records(run):
    """The records of the run's only offline copy, which is a LevelDB log."""
    (path,) = run.glob("wandb/offline-run-*/*.wandb")
    data, position, payload = path.read_bytes(), FILE_HEADER, b""
    while position < len(data):
        if BLOCK - position % BLOCK < CHUNK_HEADER:
            position += BLOCK - position % BLOCK
            continue
        length, kind = (
            int.from_bytes(data[position + 4 : position + 6], "little"),
            data[position + 6],
        )
        position += CHUNK_HEADER + length
        payload += data[position - length : position]
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(payload)
            payload = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_a_continued_run_is_one_wandb_run_with_config_curves_and_report(small, tmp_path):
    run = tmp_path / "run"
    arguments = [*small, "wandb.mode=offline", f"run_dir={run}"]
    succeed("train", *arguments, "train.max_steps=2")
    first_id = next(record.run.run_id for record in records(run) if record.HasField("run"))
    assert "warning" not in succeed("train", *arguments, "evaluate=true")

    found = list(records(run))
    (start,) = (record.run for record in found if record.HasField("run"))
    assert start.run_id == first_id
    assert values(start.config.update)["forest"]["depth"] == 3
    history = [values(record.history.item) for record in found if record.HasField("history")]
    assert [row["loss"] for row in history] == [row["loss"] for row in metrics(run)]
    summary = values(item for record in found for item in record.summary.update)
    assert summary["eval/top1_error"] == report(run)["top1_error"]
    for media in ("eval/tables/heads", "eval/figures/leaf_entropy"):
        assert any(key.startswith(media) for key in summary)


def test_every_row_arrives_though_the_jobs_sigterm_kills_wandbs_own_process(small, tmp_path):
    succeed("train", *small, "wandb.mode=disabled", f"run_dir={tmp_path}/run")
    with mirrored_to_wandb(RunDir(tmp_path / "run"), "offline"):
        deadline = time.monotonic() + PATIENCE
        while not list(tmp_path.glob("run/wandb/offline-run-*/*.wandb")):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        ours = [p for p in psutil.Process().children() if str(tmp_path) in " ".join(p.cmdline())]
        for process in (*ours, *ours[0].children(recursive=True)):
            with suppress(psutil.NoSuchProcess):  # wandb also starts short-lived ones
                process.terminate()
    assert sum(record.HasField("history") for record in records(tmp_path / "run")) == 6


@pytest.mark.parametrize("key", [None, "0" * 40], ids=["no login", "no network"])
def test_online_falls_back_to_offline_and_training_goes_on(small, tmp_path, monkeypatch, key):
    if key:
        monkeypatch.setenv("WANDB_API_KEY", key)
    succeed("train", *small, "wandb.mode=online", f"run_dir={tmp_path}/run")
    assert sum(record.HasField("history") for record in records(tmp_path / "run")) == 6


def test_a_copy_that_trains_on_is_another_run_and_a_moved_one_is_not(small, tmp_path):
    def id_after(name, steps):
        own = "wandb.mode=disabled", f"train.max_steps={steps}", f"run_dir={tmp_path / name}"
        succeed("train", *small, *own)
        return RunDir(tmp_path / name).own_id()

    first = id_after("first", 1)
    copy = RunDir(shutil.copytree(tmp_path / "first", tmp_path / "copy"))
    assert first != copy.own_id() == id_after("copy", 2)
    (tmp_path / "first").rename(tmp_path / "moved")
    assert id_after("moved", 2) == first


def test_under_an_agent_it_is_online_or_says_that_it_is_not(small, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "abc")
    assert run_config(["experiment=tiny"]).wandb.mode == "online"
    own = "wandb.mode=disabled", "train.max_steps=1", f"run_dir={tmp_path / 'run'}"
    assert "sweep hears nothing" in succeed("train", *small, *own)
