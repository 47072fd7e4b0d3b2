"""dndfnet-status, and the report of a run under way."""

import json
import time

import pytest
import yaml

from dndfnet.evaluation import published
from dndfnet.runtime import journal
from dndfnet.runtime.status import Status
from dndfnet.training.trainer import Trainer
from tests.helpers import (
    ON_VECTORS,
    SMALL,
    checkpoints,
    drawn_figures,
    metrics,
    refusal,
    succeed,
    vector_arrays,
    write_class_folders,
    write_vectors,
)


@pytest.fixture
def settings(tmp_path):
    data = write_vectors(tmp_path / "vectors.npz")
    return ["experiment=probe", *ON_VECTORS, data, f"run_dir={tmp_path / 'run'}"]


def test_it_follows_a_run_before_its_first_checkpoint(settings, tmp_path, monkeypatch):
    run, seen, original = tmp_path / "run", {}, Trainer.step

    def step(trainer, *arguments):
        assert not checkpoints(run)
        seen[trainer.state.step] = Status.of(run)
        return original(trainer, *arguments)

    monkeypatch.setattr(Trainer, "step", step)
    succeed("train", *settings, "train.epochs=3", "train.eval_every=1")
    assert {(each.state, each.last_step) for each in seen.values()} == {("running", 12)}
    assert [each.step for each in seen.values()] == [*seen]
    assert (seen[0].hours_left, seen[3].scores, seen[7].scores["step"]) == (None, {}, 4)
    shown = succeed("status", run)
    assert "finished  12 of 12" in shown and "paper" not in shown


def test_a_runs_speed_leaves_out_the_first_steps_of_each_start(settings, tmp_path):
    """The log's speeds are made up: 1 sample a second after a start, and then 50."""
    run = tmp_path / "run"
    for last in (26, 40):
        succeed("train", *settings, "train.epochs=100", f"train.max_steps={last}")
    rows, wanted = metrics(run), Status.of(run).config.train.model_copy(update={"max_steps": None})

    def seconds_left(step):
        with (run / "metrics.jsonl").open("w") as log:
            for row in rows[:step]:
                speed = 50 if 20 < row["step"] <= 26 else 1
                print(json.dumps(row | {"images_per_second": speed}), file=log)
        hours = Status.of(run, wanted).hours_left
        return hours and round(3600 * hours)

    assert [seconds_left(step) for step in (5, 20, 26, 40)] == [None, None, 374, 360]


def test_hours_add_up_over_starts_and_a_failure_and_warnings_are_shown(settings, tmp_path):
    run = tmp_path / "run"
    succeed("train", *settings, "train.max_steps=1")
    stored = journal.read_journal(run) | {"gpu_hours": 7.0, "format_version": 1}
    (run / "status.json").write_text(json.dumps(stored))
    succeed("train", *settings, "train.max_steps=2")
    assert 7 < Status.of(run).gpu_hours < 7.1

    wild = ["forest.lr_multiplier=1e37", "train.lr=100", f"run_dir={tmp_path / 'wild'}"]
    error = refusal("train", *settings, *wild).rpartition("error: ")[2]
    shown = succeed("status", tmp_path)  # as a sweep
    assert "failed" in shown and f"wild: {error}" in shown
    assert "no run, sweep or study" in refusal("status", run / "checkpoints")


def test_a_killed_job_has_counted_its_hours_and_warnings(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "SECONDS_BETWEEN_BEATS", 0.01)
    with journal.Journal(tmp_path, gpus=3600) as open_one:
        open_one.begin()
        journal.logging.getLogger("dndfnet.training").warning("A tree is dead.")
        while (stored := journal.read_journal(tmp_path))["gpu_hours"] < 0.05:
            time.sleep(0.01)
        while not journal.read_journal(tmp_path)["warnings"]:
            time.sleep(0.01)
    assert stored["state"] == "running"


def test_a_run_on_the_papers_schedule_is_set_beside_its_curve(tmp_path):
    """Its log is made up, as no test can take such steps."""
    run = tmp_path / "run"
    run.mkdir()
    config = yaml.safe_load(succeed("train", "--cfg", "experiment=paper"))
    (run / "config.yaml").write_text(yaml.safe_dump(config | {"format_version": 1}))
    with (run / "metrics.jsonl").open("w") as log:
        for step in range(1, 1601):
            row = {"step": step, "epoch": round(step / 13, 6), "images_per_second": 1e5 / 36}
            scores = {"held_out_loss": 3, "held_out_top1_error": 60.0, "held_out_top5_error": 41.5}
            print(json.dumps(row | (scores if step % 65 == 0 else {})), file=log)
    shown = succeed("status", run)
    assert "running  1,600 of 13,000  114.0 h" in shown and "120" in shown and "41.50" in shown
    assert "43% at epoch 100 and 19% at epoch 200" in shown

    silent = {"format_version": 1, "state": "running", "time": time.time() - 600}
    (run / "status.json").write_text(json.dumps(silent))
    assert Status.of(run).state == "stopped"


def test_the_report_of_a_run_under_way_reaches_the_end_of_its_log(tmp_path, monkeypatch):
    # The paper's 13 steps an epoch, with a batch of 50 standing for its 100,000.
    monkeypatch.setattr("dndfnet.evaluation.published.TRAINING_IMAGES", 630)
    monkeypatch.setitem(published._SETTINGS["forest"], "train.batch_size", 50)
    data = write_vectors(tmp_path / "vectors.npz", **vector_arrays(classes=21, train=30, val=3))
    run = tmp_path / "run"
    settings = [*ON_VECTORS, "train.epochs=3", "train.eval_every=1", "checkpoint.every_steps=26"]
    succeed("train", "experiment=probe", *settings, data, f"run_dir={run}")

    def curves(*overrides):
        with drawn_figures() as figures:
            succeed("eval", f"run={run}", *overrides)
        return {
            line.get_gid(): line.get_xydata() for line in figures["error_by_epoch"].axes[0].lines
        }

    assert curves("checkpoint=26")["Forest"][:, 0].tolist() == [1, 2]
    checkpoints(run)[-1].unlink()
    drawn = curves()
    assert drawn["Forest"][:, 0].tolist() == [1, 2, 3]
    assert drawn["The paper, by eye"].tolist() == [[50, 63]]


def test_the_status_keeps_what_was_said_when_the_data_was_opened(tmp_path):
    root = write_class_folders(tmp_path / "data")
    (root / "train.txt").write_text("red/2_0.png red\nblue/0_0.png blue\n")
    run = tmp_path / "run"
    succeed("train", *SMALL, f"data.root={root}", "train.max_steps=1", f"run_dir={run}")
    assert "train.txt lists 2 of the 21 images" in succeed("status", run)
