"""Stopping and continuing, and all that can go wrong with a run's directory."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from tests.helpers import (
    ON_LENET,
    REPOSITORY,
    assert_same_run,
    checkpoints,
    metrics,
    refusal,
    succeed,
    write_class_folders,
)
from tests.processes import Job, real_command, wait_for_steps


@pytest.fixture(scope="module")
def settings(small):
    return [*small, "data.flip=true", "data.train_crop=random", "checkpoint.every_steps=1"]


@pytest.fixture(scope="module")
def whole(settings, tmp_path_factory):
    run = tmp_path_factory.mktemp("whole")
    succeed("train", *settings, f"run_dir={run}")
    return run


@pytest.fixture
def partway(settings, tmp_path):
    """A run stopped after step 4 of 6, and the arguments that continue it."""
    arguments = [*settings, f"run_dir={tmp_path}/run"]
    succeed("train", *arguments, "train.max_steps=4")
    return tmp_path / "run", arguments


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("schedule", ["online", "batch", "epoch"])
def test_continuing_in_mid_epoch_changes_no_bit(settings, tmp_path, schedule):
    common = [*settings, f"forest.leaf_schedule={schedule}", "forest.trees_per_step=one"]
    succeed("train", *common, f"run_dir={tmp_path}/whole")
    for stop in (2, 3, "null"):
        succeed("train", *common, f"train.max_steps={stop}", f"run_dir={tmp_path}/pieces")
    assert_same_run(tmp_path / "pieces", tmp_path / "whole")


def test_a_finished_run_is_left_alone_and_keeps_only_its_newest_checkpoints(settings, whole):
    before = contents(whole)
    assert "already finished" in succeed("train", *settings, f"run_dir={whole}")
    assert contents(whole) == before
    assert [path.stem for path in checkpoints(whole)] == ["step-00000005", "step-00000006"]


def test_other_settings_or_images_are_named_and_overwrite_nothing(partway, tmp_path):
    run, arguments = partway
    before = contents(run)
    message = refusal("train", *arguments, "forest.depth=4", "seed=1")
    assert "forest.depth: was 3, now 4" in message
    assert "seed: was 0, now 1" in message
    other = write_class_folders(tmp_path / "other", train=8)
    assert "other images" in refusal("train", *arguments, f"data.root={other}")
    assert contents(run) == before


def test_moved_data_and_more_epochs_are_accepted(partway, pictures, tmp_path):
    run, arguments = partway
    moved = shutil.copytree(pictures, tmp_path / "moved")
    output = succeed("train", *arguments, f"data.root={moved}", "train.epochs=3")
    assert "train.epochs: was 2, now 3" in output
    assert len(metrics(run)) == 9
    starts = json.loads((run / "provenance.json").read_text())["starts"]
    assert [(s["step"], s["settings"]["train.epochs"]) for s in starts] == [(0, 2), (4, 3)]


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl"])
def test_a_folder_with_someone_elses_files_is_refused(settings, tmp_path, name):
    (tmp_path / name).write_text("mine: true\n")
    assert name in refusal("train", *settings, f"run_dir={tmp_path}")
    assert (tmp_path / name).read_text() == "mine: true\n"


def cut_short(data):
    return data[: len(data) // 2]


def flip_a_bit(data):
    start = data.index(b"\x93NUMPY", len(data) // 2)
    return data[: start + 129] + bytes([data[start + 129] ^ 1]) + data[start + 130 :]


@pytest.mark.parametrize("damage", [cut_short, flip_a_bit])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(partway, whole, damage):
    run, arguments = partway
    newest = checkpoints(run)[-1]
    newest.write_bytes(damage(newest.read_bytes()))
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 5, "lo')
    output = succeed("train", *arguments)
    assert f"{newest} is damaged" in output
    assert "Continuing from step 3" in output
    assert_same_run(run, whole)


def test_with_only_damaged_checkpoints_nothing_is_touched(partway):
    run, arguments = partway
    for path in checkpoints(run):
        path.write_bytes(b"")
    before = contents(run)
    assert "is damaged" in refusal("train", *arguments)
    assert "is damaged" in refusal("eval", f"run={run}")
    assert contents(run) == before


def test_without_checkpoints_the_run_starts_again_and_keeps_its_old_log(partway, whole):
    run, arguments = partway
    shutil.rmtree(run / "checkpoints")
    old_log = (run / "metrics.jsonl").read_bytes()
    assert "starts again" in succeed("train", *arguments)
    assert (run / "metrics.discarded.jsonl").read_bytes() == old_log
    assert_same_run(run, whole)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def rewrite(path, replacement):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            with archive.open(name, "w") as member:
                replacement(name, content, member)


def test_a_checkpoint_never_runs_code(partway, tmp_path):
    run, _ = partway

    def pickled(name, content, member):
        if name.endswith(".leaves.npy"):
            np.save(member, np.array([Trap(tmp_path / "sprung")]))
        else:
            member.write(content)

    rewrite(checkpoints(run)[-1], pickled)
    assert "is damaged" in refusal("eval", f"run={run}")
    assert not (tmp_path / "sprung").exists()


def test_a_newer_format_asks_for_an_upgrade(partway):
    run, arguments = partway
    newer = b'"format_version": 1', b'"format_version": 2'
    rewrite(checkpoints(run)[-1], lambda _, content, member: member.write(content.replace(*newer)))
    assert "Upgrade dndfnet" in refusal("train", *arguments)


def train_with_little_room(room, *arguments):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    return real_command("train", *arguments)


def test_a_save_that_runs_out_of_room_costs_no_checkpoint(partway, whole):
    run, arguments = partway
    before = contents(run / "checkpoints")
    room = checkpoints(run)[-1].stat().st_size // 2
    outcome = Job(1, train_with_little_room, room, *arguments).result(0)
    assert "Could not save" in outcome.output
    assert contents(run / "checkpoints") == before
    succeed("train", *arguments)
    assert_same_run(run, whole)


def test_a_second_job_is_kept_out_and_a_signal_to_every_process_saves_once(small, tmp_path):
    arguments = [*small, "train.epochs=100000", "data.workers=2", f"run_dir={tmp_path}"]
    job = Job(2, real_command, "train", *arguments)
    wait_for_steps(tmp_path, 2)
    assert "Another job is training" in refusal("train", *arguments)
    for process in job.processes:
        os.killpg(process.pid, signal.SIGTERM)
    assert [outcome.status for outcome in job.results()] == [75, 75]
    (saved,) = checkpoints(tmp_path)

    # A stop does not wait for a slow loader, so the last step's row may be in the checkpoint only.
    step = int(saved.stem.removeprefix("step-"))
    assert step - len(metrics(tmp_path)) in (0, 1)
    succeed("train", *arguments, "data.workers=0", f"train.max_steps={step + 1}")
    assert [row["step"] for row in metrics(tmp_path)] == list(range(1, step + 2))


def test_checkpoints_by_wall_time_outlive_a_kill_and_the_other_ranks_exit(small, tmp_path):
    arguments = [
        *small,
        "train.epochs=100000",
        "checkpoint.every_minutes=1e-6",
        "cluster.timeout_minutes=1",  # which ends a rank that does not notice the lost connection
        f"run_dir={tmp_path}",
    ]
    job = Job(3, real_command, "train", *arguments)
    wait_for_steps(tmp_path, 3)
    job.processes[1].kill()
    for rank in (0, 2):
        outcome = job.result(rank)
        assert outcome.status == 75 and "no contact with the other ranks" in outcome.output
    end = f"train.max_steps={len(metrics(tmp_path)) + 1}"
    assert "Continuing from step" in succeed("train", *arguments, end)


def test_a_run_killed_at_random_moments_ends_bit_for_bit_the_same():
    program = [sys.executable, "-m", "benchmarks.kills", "--kills", "3"]
    program += ON_LENET
    output = subprocess.check_output(program, cwd=REPOSITORY, text=True)
    assert output.count(" during ") == 3
    assert "Equal bit for bit" in output
