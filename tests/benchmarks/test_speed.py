"""The benchmarks compare like with like, and run. No test here looks at a time."""

import json
import sys

import pytest
import torch

from benchmarks import gpu
from benchmarks.pages import END, mark
from benchmarks.speed import rivals
from benchmarks.speed.__main__ import measure
from benchmarks.speed.page import missed_targets, write_page
from benchmarks.speed.suite import RACES, RATIOS
from benchmarks.speed.timing import Bench, Measured
from benchmarks.speed.trees import FLOOR, OURS, TEXTBOOK
from dndfnet.errors import UserError
from dndfnet.forest import reference
from tests.helpers import HAS_A_GPU

pytestmark = pytest.mark.renders


@pytest.mark.parametrize("rival", [rivals.textbook, rivals.bottom_up])
def test_a_rival_gives_the_references_loss_and_gradient(rival):
    torch.manual_seed(0)
    f, leaves = torch.randn(5, 63, requires_grad=True), torch.randn(4, 64).softmax(0)
    y = torch.tensor([0, 3, 1, 1, 2])
    loss = rival(f, y, leaves)
    loss.backward()
    torch.testing.assert_close(loss, reference.loss(f, leaves.T, y).mean().float())
    torch.testing.assert_close(f.grad, reference.split_gradient(f, leaves.T, y).float() / 5)


def test_every_race_runs_and_reaches_the_page(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # it takes minutes
    page = tmp_path / "speed.md"
    page.write_text(f"Before\n{mark('benchmarks.speed')}\nstale\n{END}\nAfter\n")
    measure(Bench.toy(torch.device("cpu")), list(RACES), page)
    text = page.read_text()
    assert text.startswith("Before\n")
    assert text.endswith("\nAfter\n")
    assert "stale" not in text
    assert "toy sizes" in text
    assert RATIOS["routed"].title in text
    titles = [event.title for name, event in RATIOS.items() if not name.startswith("bfloat16")]
    assert [title for title in titles if title not in page.with_suffix(".csv").read_text()] == []
    races = json.loads(page.with_suffix(".json").read_text())["races"]
    assert races.keys() == RACES.keys()
    assert {"backbone", "heads"} <= races["step-paper"][OURS]["phases"].keys()
    assert "| Backbone | Heads |" in text
    assert page.with_suffix(".png").exists()


@pytest.mark.parametrize("kept", ['{"machine": "another", "races": {}}', '{"mine": 1}', "[1]", "x"])
def test_a_partial_run_overwrites_nothing_that_it_did_not_measure(tmp_path, kept):
    (tmp_path / "speed.json").write_text(kept)
    with pytest.raises(UserError, match="--page"):
        measure(Bench.toy(torch.device("cpu")), ["overheads"], tmp_path / "speed.md")
    assert [file.read_text() for file in tmp_path.iterdir()] == [kept]


def test_a_target_is_judged_by_the_median_of_the_rounds_ratios(tmp_path):
    seconds = {OURS: [1.2, 2.4, 1.0], FLOOR: [1.0, 2.0, 1.0], TEXTBOOK: [6.0, 6.0, 6.0]}
    race = {way: Measured(each, 0) for way, each in seconds.items()}
    write_page(tmp_path / "page.md", "paper", False, {"tree": race})
    text = (tmp_path / "page.md").read_text()
    assert "| floor | 1.20 (1.00 to 1.20) |\n" in text
    assert [*missed_targets({"tree": race}, False)] == [
        "One tree, forward and backward, beside floor: a ratio of 1.2 (target 1.15, missed)"
    ]
    assert '"textbook",0.2,0.167,0.4,"0.333",' in (tmp_path / "page.csv").read_text()


@pytest.mark.parametrize("rest", ["", f"{mark('another')}\n{END}\n"])
def test_a_passage_without_its_end_costs_no_prose(rest, tmp_path):
    page, text = tmp_path / "toy.md", f"{mark('benchmarks.speed')}\nBy hand\n{rest}"
    page.write_text(text)
    with pytest.raises(UserError, match="has no end"):
        write_page(page, "a machine", False, {})
    assert page.read_text() == text


def test_the_gpu_check_goes_on_after_a_failure_and_records_it(tmp_path):
    commands = {"First": gpu.Part(["no_such_module"]), "Second": gpu.Part(["platform"])}
    assert not gpu.check(tmp_path / "gpu.md", "a card", commands)
    first, second = (tmp_path / "gpu.md").read_text().split("### ")[1:]
    assert first.startswith("First: **failed**")
    assert "No module named no_such_module" in first
    assert second.startswith("Second\n")
    assert "Linux" in second


@pytest.mark.skipif(HAS_A_GPU, reason="needs a machine without a GPU")
def test_the_gpu_check_does_not_pass_without_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gpu", "--page", f"{tmp_path}/gpu.md"])
    with pytest.raises(SystemExit, match="sees no GPU"):
        gpu.main()
    assert not list(tmp_path.iterdir())
