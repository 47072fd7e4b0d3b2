"""What the first release stored still opens, scores and continues with the same numbers.

Commit 95fbe9c wrote everything in format-1/. Each run stopped at step 2 of 4 and was scored there,
and expected.json has what that release gave when it went on. Never write these files again.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

import dndfnet
from dndfnet.formats import FORMER_SETTINGS
from tests.helpers import metrics, report, succeed

STORED = Path(__file__).with_name("format-1")
EXPECTED = json.loads((STORED / "expected.json").read_text())
PICTURES = f"data.root={STORED / 'pictures'}"


@pytest.fixture(params=["paper", "frozen"])
def run(request, tmp_path):
    return shutil.copytree(STORED / request.param, tmp_path / request.param)


@pytest.mark.parametrize("command", ["as it was typed", "with run_dir alone"])
def test_a_stopped_run_continues_with_the_same_losses(run, command, monkeypatch):
    # But for this fix: leaves now rest on more samples than these batches have.
    monkeypatch.setitem(FORMER_SETTINGS, "forest.fit_per_class", 0)
    expected = EXPECTED[run.name]
    overrides = expected["overrides"] if command == "as it was typed" else []
    succeed("train", *overrides, PICTURES, f"run_dir={run}")
    assert [row["loss"] for row in metrics(run)] == pytest.approx(expected["losses"], rel=1e-3)
    assert metrics(run)[-1]["held_out_loss"] == pytest.approx(expected["held_out_loss"], rel=1e-3)


def test_stored_results_and_a_new_pass_give_the_stored_report(run):
    stored = report(run)
    assert "Reusing the stored results" in succeed("eval", f"run={run}")
    assert report(run)["predictors"] == {
        name: {key: pytest.approx(value) for key, value in scores.items()}
        for name, scores in stored["predictors"].items()
    }
    assert stored.keys() <= report(run).keys()
    assert "Scoring" in succeed("eval", f"run={run}", PICTURES)
    assert report(run)["log_loss"] == pytest.approx(stored["log_loss"], rel=1e-4)


@pytest.mark.parametrize("path", ["model.safetensors", "paper"])
def test_an_export_and_its_run_predict_as_they_did(path):
    model = dndfnet.load(STORED / path)
    files = sorted(STORED.glob("pictures/val/*/*"))
    predicted = model(torch.stack([model.preprocess(Image.open(file)) for file in files]))
    torch.testing.assert_close(predicted, torch.tensor(EXPECTED["exported"]), rtol=1e-4, atol=1e-4)
