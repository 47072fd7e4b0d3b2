"""What `make gpu-check` runs, on a machine that has only what training needs."""

import contextlib
import io
import os
import subprocess
import sys

import pytest

from benchmarks import gpu, published_step
from benchmarks.speed.textbook import TextbookNetwork
from dndfnet.launch.settings import run_config
from dndfnet.models.network import Network
from tests.gpu.stand_in import Card, misfit
from tests.helpers import REPOSITORY
from tests.processes import Job

ABSENT = ["playwright", "hypothesis", "onnxruntime", "wandb", "nvidia.dali"]
TOY = ["backbone.width=0.0625", "data.image_size=32", "data.first_classes=4", "forest.trees=1"]
TOY += ["forest.depth=2", "forest.leaf_iterations=1", "train.batch_size=4"]


def test_the_textbook_network_has_the_softmax_networks_weights():
    ours = Network(run_config(["experiment=baseline"]), 10)
    sizes = [sorted(w.numel() for w in net.parameters()) for net in (ours, TextbookNetwork(10))]
    assert sizes[0] == sizes[1]


def test_the_parts_have_eight_minutes():
    assert sum(part.seconds for part in gpu.parts(["tf32", "bfloat16", "float32"]).values()) <= 480


def test_a_part_that_takes_too_long_is_stopped_and_named(tmp_path):
    slow = gpu.Part(["timeit", "import time; time.sleep(600)"], seconds=1)
    assert not gpu.check(tmp_path / "gpu.md", "a card", {"Slow": slow})
    assert "Slow: **stopped after 1 s**" in (tmp_path / "gpu.md").read_text()


def steps_on_the_stand_in(arguments):
    sys.modules.update(dict.fromkeys(ABSENT))
    Card().plug_in()
    sys.argv = ["published_step", *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        published_step.main()
    return output.getvalue()


@pytest.mark.skipif(bool(misfit()), reason=misfit() or "")
def test_the_steps_are_timed_beside_a_rival_and_the_plan():
    _, *given = gpu.parts(["tf32"])["The step in tf32, within 12 GB"].arguments
    (said,) = Job(1, steps_on_the_stand_in, [*TOY, *given, "--rounds=1"]).results()
    for words in ("late: ", "early: ", "textbook network: ", "and the plan has", "Skipped: "):
        assert words in said


def test_a_test_file_whose_tools_are_absent_is_skipped_by_name():
    program = f"import sys, pytest; sys.modules.update(dict.fromkeys({ABSENT})); "
    program += "sys.exit(pytest.main())"
    files = ["tests/reports/test_outputs.py", "tests/gpu/test_libraries.py"]
    said = subprocess.check_output(
        [sys.executable, "-c", program, "-q", "-m", "gpu", "--collect-only", *files],
        cwd=REPOSITORY,
        env=os.environ | {"CI": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        text=True,
    )
    assert "tests/reports/test_outputs.py needs playwright" in said
    assert "test_libraries.py::test_dali_gives_pillows_pixels[cuda]" in said
