"""A file system that goes away: nothing made meanwhile is kept, and the same command goes on."""

import errno
import io
import json
import os
import shutil
import signal
import stat
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest

from dndfnet import outages
from dndfnet.data.decoding.storage import Location, read_bytes
from dndfnet.data.packs import writing as packing
from dndfnet.errors import Outage
from dndfnet.evaluation import score_rows
from dndfnet.runtime import checkpoints as saving
from dndfnet.runtime import metrics_log
from dndfnet.training import feeding, leaf_schedules, trainer
from tests.helpers import (
    ON_VECTORS,
    SMALL,
    assert_same_run,
    checkpoints,
    command,
    final_tensors,
    metrics,
    refusal,
    report,
    succeed,
    write_class_folders,
    write_vectors,
)
from tests.processes import Job, real_command, wait_for_steps

STOPPED = 75


@pytest.fixture
def data(tmp_path):
    return write_class_folders(tmp_path / "data")


@contextmanager
def away(folder, owner, name, call=1, seconds=None):
    """From that call of `owner.name` on, until the block ends or for some seconds."""
    original, calls, gone = getattr(owner, name), [], folder.with_suffix(".gone")

    def strike(*arguments, **options):
        calls.append(None)
        if len(calls) == call:
            folder.rename(gone)
            if seconds:
                threading.Timer(seconds, gone.rename, [folder]).start()
        return original(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, strike)
        patch.setenv("DNDFNET_OUTAGE_SECONDS", "60" if seconds else "0.1")
        yield
    assert len(calls) >= call
    if not seconds:
        assert not folder.exists()
        gone.rename(folder)


@pytest.mark.parametrize(
    ("schedule", "moment", "saved"),
    [
        ("batch", (feeding.Feed, "_samples", 3), 2),
        ("epoch", (leaf_schedules.EveryEpoch, "before_epoch", 2), 3),
        ("online", (trainer, "held_out_scores", 1), 3),
        ("online", (trainer, "held_out_scores", 2), 6),
    ],
    ids=["a step", "the leaves' pass", "scoring", "the last scoring"],
)
def test_a_long_outage_stops_before_the_update_and_the_run_goes_on_to_the_same_bits(
    data, tmp_path, schedule, moment, saved
):
    train = ["train", *SMALL, f"data.root={data}", "data.workers=0", "forest.fit_from=last"]
    train += [f"forest.leaf_schedule={schedule}", "forest.leaf_iterations=2"]
    succeed(*train, f"run_dir={tmp_path}/calm")
    with away(data, *moment):
        outcome = command(*train, f"run_dir={tmp_path}/rough")
    assert outcome.status == STOPPED and f"saved at step {saved}." in outcome.output
    succeed(*train, f"run_dir={tmp_path}/rough")
    assert_same_run(tmp_path / "rough", tmp_path / "calm")
    losses = [
        [row.get("held_out_loss") for row in metrics(tmp_path / r)] for r in ("rough", "calm")
    ]
    assert losses[0] == losses[1]


def second_rank_loses_its_data(data, arguments):
    if os.environ["RANK"] == "0":
        os.chdir(data.parents[1])
        return command("train", *arguments)
    os.chdir(data.parent)
    with away(data, feeding.Feed, "_samples", 2):
        return command("train", *arguments)


def test_one_ranks_outage_stops_all_at_the_same_step(data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "other_node/data")
    arguments = [*SMALL, "data.root=data", "data.workers=0", f"run_dir={tmp_path}/run"]
    outcomes = Job(2, second_rank_loses_its_data, copy, arguments).results()
    assert [each.status for each in outcomes] == [STOPPED] * 2
    assert [path.stem for path in checkpoints(tmp_path / "run")] == ["step-00000001"]


@pytest.mark.parametrize("folder", ["data", "rough", "rough/checkpoints"])
def test_a_short_outage_is_waited_out_and_no_folder_is_made_anew(data, tmp_path, folder):
    train = ["train", *SMALL, f"data.root={data}", "data.workers=1", "checkpoint.every_steps=1"]
    train += ["checkpoint.background=false", "train.epochs=1"]
    succeed(*train, f"run_dir={tmp_path}/calm")
    with away(tmp_path / folder, feeding.Feed, "_samples", 2, seconds=1.5):
        assert "Trying again" in succeed(*train, f"run_dir={tmp_path}/rough")
    assert_same_run(tmp_path / "rough", tmp_path / "calm")


def test_a_file_that_is_gone_is_told_from_a_folder_that_is_away(tmp_path):
    outages.begin_command()
    (tmp_path / "unmounted").mkdir()
    (tmp_path / "link.jpg").symlink_to(tmp_path / "elsewhere/a.jpg")
    with pytest.raises(FileNotFoundError):
        read_bytes(Location(f"{tmp_path}/gone.jpg"))
    for name in ("away/a.jpg", "unmounted/a.jpg", "link.jpg"):
        with pytest.raises(Outage, match=name):
            read_bytes(Location(f"{tmp_path}/{name}"))
    with pytest.raises(Outage, match=r"shard\.tar"):
        read_bytes(Location(f"{tmp_path}/shard.tar", 512, 10))


def test_a_step_whose_images_are_all_bad_changes_nothing(data, tmp_path):
    for image in data.glob("train/*/*"):
        image.write_bytes(b"no image")
    train = ["train", *SMALL, f"data.root={data}", "forest.leaf_schedule=batch", "data.workers=0"]
    assert "Skipping the unreadable" in succeed(*train, f"run_dir={tmp_path}/r", "train.epochs=1")
    with np.load(checkpoints(tmp_path / "r")[-1]) as stored:
        assert not any(stored[name].any() for name in stored if name.startswith("momentum"))
    assert not any("loss" in row for row in metrics(tmp_path / "r"))


@contextmanager
def as_released():
    """Every failed read counts against the image."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(outages, "once", lambda action, *_, **__: action())
        yield


@pytest.mark.parametrize("is_released", [False, True])
def test_the_same_command_completes_a_pack_that_met_an_outage(data, tmp_path, is_released):
    pack = ["data", "pack", f"data.root={data}", "data.workers=0", "data.image_size=32"]
    succeed(*pack, f"out={tmp_path}/calm")
    with (
        away(data, packing, "_write_part"),
        as_released() if is_released else pytest.MonkeyPatch.context(),
    ):
        assert command(*pack, f"out={tmp_path}/rough").status == (0 if is_released else STOPPED)
    assert "unreadable" not in succeed(*pack, f"out={tmp_path}/rough")
    for name in ("train.npy", "val.npy", "dndfnet-pack.json"):
        assert (tmp_path / "rough" / name).read_bytes() == (tmp_path / "calm" / name).read_bytes()


def test_scores_from_an_outage_are_not_stored(data, tmp_path):
    run = tmp_path / "run"
    succeed("train", *SMALL, f"data.root={data}", f"run_dir={run}", "data.workers=0")
    with away(data, score_rows, "_score"):
        assert command("eval", f"run={run}").status == STOPPED
    assert not (run / "eval").exists()
    succeed("eval", f"run={run}")
    assert report(run)["top1_error"] == metrics(run)[-1]["held_out_top1_error"] < 100


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL])
def test_a_run_whose_loader_hangs_or_dies_is_saved(small, tmp_path, fault):
    job = Job(1, real_command, "train", *small, "train.epochs=99999", "train.eval_every=99999",
              "data.workers=1", f"run_dir={tmp_path}")  # fmt: skip
    wait_for_steps(tmp_path, 2)
    rank = psutil.Process(job.processes[0].pid)
    (worker,) = rank.children()
    worker.send_signal(fault)
    if fault == signal.SIGSTOP:
        rank.send_signal(signal.SIGUSR1)
    assert job.result(0).status == (STOPPED if fault == signal.SIGSTOP else 1)
    assert [path.stem for path in checkpoints(tmp_path)] == [f"step-{len(metrics(tmp_path)):08d}"]
    assert not worker.is_running()


def test_a_hung_loader_times_out(small, tmp_path, monkeypatch):
    samples = feeding.Feed._samples

    def freeze_the_workers(self, step):
        for child in psutil.Process().children() if step > 1 else ():
            if "workers" in " ".join(child.cmdline()):
                child.suspend()
        return samples(self, step)

    monkeypatch.setattr(feeding.Feed, "_samples", freeze_the_workers)
    monkeypatch.setattr("dndfnet.data.decoding.batches._SECONDS_TO_HANG", 3)
    outcome = command(
        "train", *small, "data.workers=1", "train.eval_every=9", f"run_dir={tmp_path}"
    )
    assert outcome.status == STOPPED and "has given nothing" in outcome.output


@pytest.fixture
def vectors(tmp_path):
    """A run of eight steps, each saved."""
    data = write_vectors(tmp_path / "x.npz")
    saves = "checkpoint.every_steps=1", "checkpoint.background=false", "train.epochs=2"
    return ["experiment=probe", *ON_VECTORS, data, *saves, f"run_dir={tmp_path}/run"]


def second_rank_stays_busy(arguments):
    if os.environ["RANK"] == "1":
        feeding.Feed._samples = lambda *_: threading.Event().wait()
    return command("train", *arguments, "cluster.timeout_minutes=0.05")


def test_a_rank_that_times_out_while_another_works_asks_to_be_requeued(vectors):
    job = Job(2, second_rank_stays_busy, vectors)
    outcome = job.result(0)
    job.processes[1].kill()
    assert outcome.status == STOPPED and "raise cluster.timeout_minutes" in outcome.output


def test_an_io_error_does_not_make_a_sound_checkpoint_damaged(vectors, tmp_path, monkeypatch):
    succeed("train", *vectors, "train.max_steps=2")
    opening, failures = io.open, iter([1])

    class Failing(io.FileIO):
        def read(self, *size):
            if next(failures, 0):
                raise OSError(errno.EIO, "Input/output error")
            return super().read(*size)

    monkeypatch.setattr(
        io,
        "open",
        lambda f, *a, **k: Failing(f) if str(f).endswith("02.npz") else opening(f, *a, **k),
    )
    assert "Continuing from step 2" in succeed("train", *vectors)
    assert next(failures, None) is None and not list(tmp_path.rglob("*.damaged"))


def test_nothing_is_pruned_for_a_checkpoint_that_reads_back_wrong(vectors, tmp_path, monkeypatch):
    succeed("train", *vectors, "train.max_steps=2")
    monkeypatch.setattr(saving, "write_file", lambda path, _: path.write_bytes(b"lost"))
    assert "is damaged" in refusal("train", *vectors)
    assert len(checkpoints(tmp_path / "run")) == 3


def test_eval_scores_the_checkpoint_that_it_chose_though_it_is_pruned(
    vectors, tmp_path, monkeypatch
):
    succeed("train", *vectors)
    live, score = shutil.copytree(tmp_path / "run", tmp_path / "live"), score_rows._score

    def prune_and_score(*arguments):
        shutil.rmtree(live / "checkpoints", ignore_errors=True)
        return score(*arguments)

    monkeypatch.setattr(score_rows, "_score", prune_and_score)
    succeed("eval", f"run={tmp_path}/run", f"baseline={live}")
    assert report(tmp_path / "run")["baseline"]["log_loss"] == report(tmp_path / "run")["log_loss"]


def test_after_a_divergence_a_new_run_starts_from_a_checkpoint_that_works(
    vectors, tmp_path, monkeypatch
):
    softmax = [*vectors, "head=softmax", "train.warmup_epochs=0"]
    with monkeypatch.context() as patch:  # step 3 leaves weights that are finite, and predict NaN
        patch.setattr(trainer, "learning_rate", lambda _, step, __: 5e37 if step == 2 else 0.01)
        message = refusal("train", *softmax)
    assert f"last good checkpoint is {tmp_path}/run/checkpoints/step-00000002.npz" in message
    assert all(np.isfinite(tensor).all() for tensor in final_tensors(tmp_path / "run").values())
    again = [f"run_dir={tmp_path}/new", f"init_from={tmp_path}/run", "train.max_steps=1"]
    succeed("train", *softmax, *again)
    assert np.isfinite(metrics(tmp_path / "new")[0]["loss"])


def test_a_long_log_is_searched_and_not_read(tmp_path, monkeypatch):
    path, parsed, loads = tmp_path / "metrics.jsonl", [], json.loads
    rows = [b'{"step": %d, "loss": 1.0}\n' % step for step in range(1, 200_001)]
    rows[100_000:100_000] = [b"\n", b"\0" * 20_000 + b"\n"]
    path.write_bytes(b"".join(rows) + b'{"step": 2000')
    monkeypatch.setattr(json, "loads", lambda line: parsed.append(line) or loads(line))
    wanted = [1, 2, 99_999, 100_000, 100_001, 150_000, 200_000]
    assert [row["step"] for row in metrics_log.read_steps(path, [*wanted, 200_001])] == wanted
    metrics_log.MetricsLog(path, 123_456).close()
    assert path.read_bytes().endswith(b'{"step": 123456, "loss": 1.0}\n')
    assert len(parsed) < 3000


def test_rows_that_an_outage_lost_are_written_again(tmp_path):
    log = metrics_log.MetricsLog(tmp_path / "metrics.jsonl", 0)
    log.append({"step": 1})
    log.sync()
    log.append({"step": 2})
    with Path("/dev/full").open("wb") as full:
        os.dup2(full.fileno(), log._file.fileno())
    log.append({"step": 3})
    assert log.has_failed()
    log.sync()
    assert [row["step"] for row in metrics(tmp_path)] == [1, 2, 3]


def fill_the_disk(room, name, *arguments):
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    return command(name, *arguments)


def test_a_full_disk_is_named_with_its_file(vectors, tmp_path):
    succeed("train", *vectors, "train.max_steps=1")
    export = Job(1, fill_the_disk, 100, "export", f"run={tmp_path}/run").result(0)
    assert export.status == 1 and f"Cannot write {tmp_path}/run/model.safetensors" in export.output
    longer = [*vectors, "train.epochs=999", "checkpoint.every_steps=null"]
    training = Job(1, fill_the_disk, 20_000, "train", *longer).result(0)
    assert f"Cannot write {tmp_path}/run/metrics.jsonl" in training.output


def test_an_export_replaces_only_its_own_run_and_follows_the_umask(vectors, tmp_path):
    succeed("train", *vectors)
    succeed("train", *vectors, "seed=1", f"run_dir={tmp_path}/other")
    out, umask = tmp_path / "model.safetensors", os.umask(0o027)
    try:
        for _ in range(2):
            succeed("export", f"run={tmp_path}/run", f"out={out}")
    finally:
        os.umask(umask)
    assert stat.S_IMODE(out.stat().st_mode) == 0o640
    assert "overwrite=true" in refusal("export", f"run={tmp_path}/other", f"out={out}")
    succeed("export", f"run={tmp_path}/other", f"out={out}", "overwrite=true")


def test_a_link_to_itself_and_a_huge_number_get_named_errors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    assert "data.root=" in refusal("train", f"data.root={tmp_path}/loop")
    for key in ("forest.online_refresh", "train.batch_size", "train.step_epochs"):
        assert f"{key}={10**22} is not possible" in refusal("train", f"{key}={10**22}")
