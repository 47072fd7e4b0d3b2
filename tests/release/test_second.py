"""What the second release left half done is found by its command, and ends with its numbers.

Commit 7245e60 wrote everything in second/, in default folders. expected.json has each command, and
what that release gave when it went on. Never write these files again.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import dndfnet
from tests.helpers import metrics, report, succeed

STORED = Path(__file__).with_name("second")
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "project"))
    shutil.copytree(STORED.with_name("format-1") / "pictures", "pictures")


@pytest.mark.parametrize("name", ["adamw", "features"])
def test_a_stopped_run_continues_with_the_same_losses(name):
    expected = EXPECTED[name]
    assert "Continuing from step 2" in succeed("train", *expected["command"])
    rows = metrics(expected["folder"])
    assert [row["loss"] for row in rows] == pytest.approx(expected["losses"], rel=1e-3)
    assert rows[-1]["held_out_loss"] == pytest.approx(expected["held_out_loss"], rel=1e-3)


def test_a_half_finished_fair_sweep_ends_with_the_same_trials(monkeypatch):
    # But for this fix: a short last batch now shares evenly with the one before.
    monkeypatch.setattr("dndfnet.data.sampler.LEAST_BATCH", 0)
    folder = Path(EXPECTED["fair"]["folder"])
    finished = {path: path.read_bytes() for path in folder.glob("*/checkpoints/*")}
    succeed("train", *EXPECTED["fair"]["command"], "evaluate=true")
    assert len(finished) == 2 and finished == {path: path.read_bytes() for path in finished}
    losses = {run.name: metrics(run)[-1]["held_out_loss"] for run in folder.glob("head-*")}
    assert losses == pytest.approx(EXPECTED["fair"]["log_losses"], rel=1e-3)
    assert report(folder)["images"] == 24


def test_a_routed_export_predicts_as_it_did():
    rows = torch.from_numpy(np.load("vectors.npz")["x_val"][:4])
    predicted = dndfnet.load("routed.safetensors")(rows)
    torch.testing.assert_close(predicted, torch.tensor(EXPECTED["routed"]), rtol=1e-4, atol=1e-4)


def test_a_new_run_starts_from_a_released_backbone():
    features = EXPECTED["features"]
    start = f"backbone.init_from={features['folder']}"
    assert "The backbone starts from" in succeed("train", *features["command"], start)
