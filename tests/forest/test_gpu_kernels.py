"""That the Triton kernels compile, and are only used where they work. Parity is tested beside."""

import logging
import os
import subprocess
import sys

import pytest
import torch

from dndfnet.forest.kernels import choice, plain
from tests.helpers import INTERPRETED, ON_A_GPU, REPOSITORY

SMALL_TREE = choice.Walking(4, counting=True, padded=True)
CPU, MODERN_CARD = torch.device("cpu"), (9, 0)


def test_every_kernel_compiles_for_real_cards():
    targets = ["70:1", "80:8", "90:15"]
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    program = [sys.executable, "-m", "tests.forest.compile_for_gpus", *targets]
    output = subprocess.check_output(program, cwd=REPOSITORY, env=environment, text=True)
    kernels = "_walk", "_route", "_probabilities", "_add_counts", "_respread"
    kernels += "_normalize", "_gradient"
    assert set(output.splitlines()) == {
        f"{target.replace(':', ' ')} {kernel}" for target in targets for kernel in kernels
    }


@INTERPRETED
@pytest.mark.parametrize("variant", [SMALL_TREE, choice.Walking(1), choice.Spreading(4, 11, 4)])
def test_sound_kernels_pass_the_check(variant):
    assert choice.objection_to_triton(CPU, MODERN_CARD, variant) is None


@INTERPRETED
@pytest.mark.parametrize("error", [0.99, torch.nan])
def test_a_wrong_result_fails_the_check(monkeypatch, error):
    monkeypatch.setattr("dndfnet.forest.kernels.gpu.route", lambda f: plain.route(f) * error)
    assert "wrong routing" in choice.objection_to_triton(CPU, MODERN_CARD, SMALL_TREE)


@INTERPRETED
def test_a_kernel_that_raises_fails_the_check(monkeypatch):
    def launch(*_, **__):
        raise RuntimeError("Failed to find\nC compiler")

    monkeypatch.setattr("dndfnet.forest.kernels.gpu.launch", launch)
    assert "Failed to find C compiler" in choice.objection_to_triton(CPU, MODERN_CARD, SMALL_TREE)


@pytest.mark.parametrize(
    ("capability", "depth", "reason"),
    [((3, 5), 15, "this card has 3.5"), (MODERN_CARD, 20, "stop at depth")],
)
def test_an_old_card_or_a_huge_tree_gets_plain_torch_and_is_told_once(
    monkeypatch, capability, depth, reason
):
    said = []
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(logging.getLogger(choice.__name__), "error", said.append)
    for _ in range(2):
        assert choice._gpu_kernels(torch.device("cuda", 99), choice.Walking(depth)) is plain
    (message,) = said
    assert reason in message


@pytest.mark.parametrize("depth", [pytest.param(depth, marks=ON_A_GPU) for depth in (1, 15)])
def test_this_gpu_gets_triton(depth):
    kernels = choice.kernels_for(torch.zeros(1, device="cuda"), "auto", choice.Walking(depth))
    assert kernels.__name__.endswith(".gpu")
