"""Running the real commands on small generated inputs."""

import contextlib
import io
import json
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from dndfnet.reports import figures, row_figures

REPOSITORY = Path(__file__).parents[1]

HAS_A_GPU = torch.cuda.device_count() > 0  # is_available() would keep CUDA from forked processes
ON_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not HAS_A_GPU, reason="needs a GPU")]
INTERPRETED = pytest.mark.skipif(HAS_A_GPU, reason="Triton runs on the GPU instead")
COMPILED_PATHS = [
    "numba",
    "torch",
    pytest.param("triton-on-a-gpu", marks=ON_A_GPU),
    pytest.param("torch-on-a-gpu", marks=ON_A_GPU),
]

# A real network that takes a step in milliseconds.
SMALL = [
    "device=cpu",
    "backbone.name=test_resnet",
    "forest.trees=2",
    "forest.depth=3",
    "forest.split_inputs=12",
    "forest.online_refresh=20",
    "train.epochs=2",
    "train.batch_size=10",
    "train.micro_batch_size=4",
    "train.eval_train_images=4",
]
# It spares a new interpreter the import of timm, which is half of its start.
ON_LENET = ["backbone.name=lenet", "backbone.taps=1", "data.image_size=28"]
# Without batch norm, ranks and micro-batches change only the rounding.
NO_BATCH_NORM = [
    "backbone.name=test_convnext",
    "network.normalize_features=false",
    "train.lr=0.002",
]


@dataclass
class Outcome:
    status: int
    output: str


def command(name, *arguments, signals=False):
    """Run dndfnet-NAME in this process. Anything that would print a traceback raises."""
    main, output = import_module(f"dndfnet.cli.{name}").main, io.StringIO()
    with (
        mock.patch.object(sys, "argv", [f"dndfnet-{name}", *map(str, arguments)]),
        contextlib.nullcontext() if signals else mock.patch("signal.signal"),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        try:
            main()
        except SystemExit as exit:
            status = exit.code
    if isinstance(status, str):
        return Outcome(1, output.getvalue() + status)
    return Outcome(status or 0, output.getvalue())


def succeed(name, *arguments):
    outcome = command(name, *arguments)
    assert outcome.status == 0, outcome.output
    return outcome.output


def refusal(name, *arguments):
    outcome = command(name, *arguments)
    assert outcome.status == 1, outcome.output
    return outcome.output


def write_class_folders(root, classes=("blue", "green", "red"), train=7, val=(2, 2, 1), seed=0):
    """Noisy pictures whose colour gives their class away."""
    random = np.random.default_rng(seed)
    for label, name in enumerate(classes):
        colour = np.random.default_rng(label).uniform(40, 215, 3)
        for split, count in (("train", train), ("val", val[label % len(val)])):
            folder = Path(root, split, name)
            folder.mkdir(parents=True)
            for number in range(count):
                pixels = random.normal(colour, 40, (36, 40, 3)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(folder / f"{label}_{number}.png")
    return Path(root)


def metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def report(run):
    return json.loads(Path(run, "eval", "report.json").read_text())


def cautions(found):
    return " ".join(found["cautions"])


def checkpoints(run):
    return sorted(Path(run, "checkpoints").glob("step-*.npz"))


def final_tensors(run):
    with np.load(checkpoints(run)[-1]) as archive:
        return {name: archive[name] for name in archive if name != "header.json"}


def assert_same_run(run, expected, tolerance=0.0):
    """The same losses, weights, momentum and leaves: bit for bit, or to a share of their size."""
    ours, theirs = metrics(run), metrics(expected)
    assert [row["step"] for row in ours] == list(range(1, len(theirs) + 1))
    losses = [[row["loss"] for row in rows] for rows in (ours, theirs)]
    np.testing.assert_allclose(*losses, rtol=tolerance)
    ours, theirs = final_tensors(run), final_tensors(expected)
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        # Some biases have no true gradient, and hold only rounding.
        bound = tolerance * max(np.abs(tensor).max(), 1e-4) if tensor.dtype.kind == "f" else 0
        assert np.abs(ours[name] - tensor).max() <= bound, name


def vector_arrays(classes=4, train=50, val=30, width=12, separation=3.0, seed=0):
    """The arrays of an .npz file: noisy rows around a centre for each class."""
    random = np.random.default_rng(seed)
    centres = separation * random.normal(size=(classes, width)) / 2
    arrays = {}
    for split, count in (("train", train), ("val", val)):
        labels = random.permutation(np.arange(classes).repeat(count))
        arrays[f"x_{split}"] = centres[labels] + random.normal(size=(len(labels), width))
        arrays[f"y_{split}"] = labels
    return arrays


def write_vectors(path, **changes):
    np.savez(path, **(vector_arrays() | changes))
    return f"data.root={path}"


def write_chequers(path):
    """Two classes in opposite quadrants, which no linear model can tell apart."""
    random, arrays = np.random.default_rng(0), {}
    for split in ("train", "val"):
        x = random.choice([-1, 1], (300, 2)) + random.normal(0, 0.3, (300, 2))
        arrays |= {f"x_{split}": x, f"y_{split}": (x.prod(1) > 0).astype(int)}
    np.savez(path, **arrays)
    return f"data.root={path}"


def skip_rendering(patch):
    """Figures are still built. Rendering them is most of a small report's time."""
    patch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@contextlib.contextmanager
def drawn_figures():
    """Yields the matplotlib figures of the reports that are written inside, by name."""
    drawn, original = {}, figures.picture

    def keep(name, caption, figure):
        drawn[name] = figure
        return original(name, caption, figure)

    with (
        mock.patch.object(figures, "picture", keep),
        mock.patch.object(row_figures, "picture", keep),
    ):
        yield drawn


# A forest on vectors, for which a step takes a millisecond.
ON_VECTORS = ["device=cpu", "forest.trees=2", "forest.depth=4", "train.batch_size=50"]


def always_by_class(monkeypatch, room=None):
    """Even where the dense kernels would be faster. `room` is the size of a block."""
    monkeypatch.setattr("dndfnet.forest.by_class._LEAST_DENSE_LOGITS", 0)
    monkeypatch.setattr("dndfnet.forest.by_class._SLOWER_A_NODE", 1e-9)
    if room:
        monkeypatch.setattr("dndfnet.forest.by_class.elements_a_block", lambda _: room)
