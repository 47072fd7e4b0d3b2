"""What the fourth release began goes on as it would have, whatever becomes of the presets.

Commit 2b6ba91 wrote everything in fourth/, all under experiment=paper. The run stopped at step 2,
the grid and the sweep after one run, and the study during its control. The plug-in's run finished
and was scored. expected.json has what that release gave when it went on. Never write these again.
"""

import json
import runpy
import shutil
from pathlib import Path
from unittest import mock

import pytest

from dndfnet.config import registry
from tests.helpers import metrics, refusal, report, succeed
from tests.studies.helpers import small_copy, whole_report

STORED = Path(__file__).with_name("fourth")
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "project"))
    shutil.copy(STORED.with_name("second") / "vectors.npz", ".")


def log_losses(folder):
    logs = Path(folder).rglob("metrics.jsonl")
    return {str(log.parent): metrics(log.parent)[-1]["held_out_loss"] for log in logs}


@pytest.mark.parametrize("name", ["run", "grid", "fair", "study"])
def test_it_ends_with_the_same_numbers_and_trains_nothing_twice(name, change_presets):
    change_presets()
    saved = {path: path.read_bytes() for path in Path(name).rglob("step-00000006.npz")}
    succeed("train", *EXPECTED[name]["command"])
    assert log_losses(name) == pytest.approx(EXPECTED[name]["log_losses"], rel=1e-3)
    assert saved == {path: path.read_bytes() for path in saved}
    if name == "study":
        errors = {row["name"]: row["top1_error"] for row in report(name)["rows"]}
        assert errors == pytest.approx(EXPECTED[name]["top1_errors"])


def test_the_finished_stages_of_its_study_are_still_finished(change_presets):
    change_presets()
    assert succeed("status", "study").count("finished") == 2


def test_a_plug_ins_run_is_still_finished_and_scored_until_its_class_is_edited():
    command = EXPECTED["plugin"]["command"]
    with (
        mock.patch.dict(registry.HEADS),
        mock.patch.dict(registry._SETTINGS),
        mock.patch.dict(registry._CODE),
    ):
        runpy.run_path("idea.py")
        assert "Reusing the stored results" in succeed("eval", "run=plugin")
        assert "already finished" in succeed("train", *command)
        Path("edited.py").write_text(Path("idea.py").read_text().replace("SCALE *", "-SCALE *"))
        runpy.run_path("edited.py")
        assert "the code of head=scaled was edited" in refusal("train", *command)


def test_after_one_report_its_study_needs_neither_weights_nor_data(tmp_path):
    succeed("train", *EXPECTED["study"]["command"])
    before = whole_report(Path("study"))
    copy = small_copy(Path("study"), tmp_path / "elsewhere")
    Path("vectors.npz").unlink()
    succeed("eval", f"run={copy}")
    assert whole_report(copy) == before
