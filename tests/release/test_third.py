"""A study that the third release began goes on under the plan that it stored.

Commit b783983 wrote everything in third/. Its study stopped during the control, and expected.json
has what that release gave when it went on. table2/ has only begun. Never write these files again.
"""

import json
import shutil
from pathlib import Path

import pytest

import dndfnet
from dndfnet.studies.staged import StagedStudy
from tests.helpers import metrics, refusal, report, succeed

STORED = Path(__file__).with_name("third")
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "project"))
    shutil.copy(STORED.with_name("second") / "vectors.npz", ".")


@pytest.mark.parametrize(
    "command", [EXPECTED["command"], ["run_dir=study", "data.root=vectors.npz"]]
)
def test_a_stopped_study_ends_with_the_same_numbers(command):
    assert succeed("status", "study").count("finished") == 2
    output = succeed("train", *command)
    assert "Continuing from step 2" in output and "Stage pilot" not in output
    losses = {run: metrics(f"study/{run}")[-1]["held_out_loss"] for run in EXPECTED["log_losses"]}
    assert losses == pytest.approx(EXPECTED["log_losses"], rel=1e-3)
    found = report("study")
    assert {row["name"]: row["top1_error"] for row in found["rows"]} == pytest.approx(
        EXPECTED["top1_errors"]
    )
    assert found["pilots"]["pilot"]["winners"] == EXPECTED["winners"]


def test_its_table_so_far_opens_without_its_data():
    assert dndfnet.evaluate("study")["rows"][0]["top1_error"] == EXPECTED["top1_errors"]["Forest"]


def test_table_2_keeps_its_stages_its_precision_and_its_presets(change_presets):
    change_presets()
    study = StagedStudy.of(["study=table2", "run_dir=table2", "card=a100"])
    (forest,), seeds = study.configs("forest"), study.configs("seeds")
    assert [each.seed for each in seeds] == [*range(1, 7)]
    for each in (forest, *seeds):
        own = each.precision, each.forest.max_norm, each.forest.fit_when, each.train.warmup
        assert own == ("float32", None, "before", 20)
        assert (each.train.lr, each.train.weight_decay, each.forest.level_gain) == (0.05, 2e-4, 2)
        assert (each.backbone.width, each.backbone.lr_multiplier) == (1, 1)
    pilot = study.pilot("pilot").variants
    assert (len(pilot.grids["forest"]), pilot.settings.growth) == (5, 0)


def test_the_trials_that_the_benchmarks_kept_are_still_shown(tmp_path):
    shutil.copy(STORED.with_name("trial-format-1.json"), tmp_path / "0123456789ab.json")
    assert "50.45" in succeed("status", tmp_path)
    (tmp_path / "trials.jsonl").write_text('{"format_version": 2}')
    assert "newer dndfnet" in refusal("status", tmp_path)
