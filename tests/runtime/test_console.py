"""Losing the console never loses the run, and every polite signal saves it."""

import os
import pty
import signal
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import dndfnet
from dndfnet.cli.command import run_command
from dndfnet.errors import Outage
from dndfnet.outages import STOP_SIGNALS
from dndfnet.runtime.checkpoints import list_checkpoints
from dndfnet.runtime.console import unfailing_console
from dndfnet.training.step import TrainingStep
from tests.helpers import ON_VECTORS, REPOSITORY, assert_same_run, metrics, succeed, write_vectors
from tests.processes import PATIENCE, Job

has_a_full_disk = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return writer


def closed_terminal():
    window, terminal = pty.openpty()
    os.close(window)
    return terminal


def full_disk():
    return os.open("/dev/full", os.O_WRONLY)


LOSSES = [closed_pipe, closed_terminal, pytest.param(full_disk, marks=has_a_full_disk)]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    data = write_vectors(tmp_path_factory.mktemp("vectors") / "x.npz")
    return ["experiment=probe", *ON_VECTORS, data, "train.epochs=2", "head=softmax"]


@pytest.fixture(scope="module")
def calm(settings, tmp_path_factory):
    run = tmp_path_factory.mktemp("calm")
    succeed("train", *settings, f"run_dir={run}")
    return run


def in_the_third_step(action):
    run = TrainingStep.run

    def disturbed(self, step, *arguments):
        if step == 2:
            action()
        print("as a plug-in might", flush=True)
        return run(self, step, *arguments)

    TrainingStep.run = disturbed


def status_of(name, *arguments):
    sys.argv = [name, *map(str, arguments)]
    with pytest.raises(SystemExit) as ending:
        import_module(f"dndfnet.cli.{name}").main()
    sys.stdout.flush()  # as the interpreter does, whose status would become 120
    sys.stderr.flush()
    return ending.value.code


def lose_console(lose):
    for descriptor in (1, 2):
        os.dup2(lose(), descriptor)


def train_while(lose, number, arguments):
    def disturb():
        if lose:
            lose_console(lose)
        if number:
            os.killpg(0, number)

    os.environ["DNDFNET_PROGRESS_MARK"] = "saved"
    in_the_third_step(disturb)
    return status_of("train", *arguments)


@pytest.mark.parametrize("lose", LOSSES)
def test_a_run_goes_on_without_its_console(lose, settings, calm, tmp_path):
    assert Job(1, train_while, lose, None, [*settings, f"run_dir={tmp_path}"]).results() == [0]
    assert_same_run(tmp_path, calm)


@pytest.mark.parametrize("number", STOP_SIGNALS)
def test_a_signal_that_also_ends_the_reader_saves(number, settings, calm, tmp_path):
    arguments = [*settings, f"run_dir={tmp_path}"]
    assert Job(1, train_while, closed_pipe, number, arguments).results() == [75]
    assert [path.name for path in list_checkpoints(tmp_path / "checkpoints")] == [
        "step-00000003.npz"
    ]
    succeed("train", *arguments)
    assert_same_run(tmp_path, calm)


def test_loader_workers_outlive_a_hangup(small, tmp_path):
    arguments = [*small, "head=softmax", "data.workers=1", "train.epochs=9", f"run_dir={tmp_path}"]
    assert Job(1, train_while, None, signal.SIGHUP, arguments).results() == [75]
    assert "held_out_loss" in metrics(tmp_path)[2]  # which they decoded after the signal


def train_under_nohup(arguments):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    return train_while(None, signal.SIGHUP, arguments)


def test_under_nohup_a_hangup_changes_nothing(settings, tmp_path):
    assert Job(1, train_under_nohup, [*settings, f"run_dir={tmp_path}"]).results() == [0]


def call_from_python(has_a_handler, arguments):
    heard = []
    signal.signal(signal.SIGTERM, (lambda *_: heard.append(1)) if has_a_handler else signal.SIG_DFL)
    in_the_third_step(lambda: signal.raise_signal(signal.SIGTERM))
    dndfnet.train(*arguments)
    return heard


def test_a_signal_that_ends_a_calling_program_saves_first(settings, tmp_path):
    (process,) = Job(1, call_from_python, False, [*settings, f"run_dir={tmp_path}"]).processes
    process.join(PATIENCE)
    assert process.exitcode == -signal.SIGTERM
    assert list_checkpoints(tmp_path / "checkpoints")[-1].name == "step-00000003.npz"


def test_a_calling_program_keeps_its_own_handler(settings, calm, tmp_path):
    assert Job(1, call_from_python, True, [*settings, f"run_dir={tmp_path}"]).results() == [[1]]
    assert_same_run(tmp_path, calm)


@has_a_full_disk
def test_a_log_goes_on_once_its_disk_has_room(tmp_path, monkeypatch):
    with (tmp_path / "log").open("w") as log:
        monkeypatch.setattr(sys, "stdout", log)
        with_room = os.dup(log.fileno())
        with unfailing_console():
            print("before", flush=True)
            os.dup2(full_disk(), log.fileno())
            print("lost", flush=True)
            os.dup2(with_room, log.fileno())
            print("after")
    assert (tmp_path / "log").read_text() == "before\nafter\n"


@has_a_full_disk
def test_a_result_that_is_printed_is_not_cut_short_in_silence():
    command = [sys.executable, REPOSITORY / "train.py", "--cfg"]
    ended = subprocess.run(command, stdout=full_disk(), stderr=subprocess.PIPE, text=True)
    assert ended.returncode and "error: [Errno 28] No space left on device" in ended.stderr


def meet_an_outage():
    def work(_):
        raise Outage("The disk is away.")

    lose_console(closed_pipe)
    with pytest.raises(SystemExit) as ending:
        run_command(work, None)
    return ending.value.code


def test_an_outage_keeps_its_status_without_a_console():
    assert Job(1, meet_an_outage).results() == [75]
