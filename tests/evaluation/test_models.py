"""The models that users keep: loaded, exported, and asked for their reasons."""

import csv
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from safetensors import safe_open

import dndfnet
from dndfnet.forest.splits import Splits
from tests.evaluation.helpers import probabilities, validation
from tests.helpers import REPOSITORY, command, refusal, succeed


@pytest.fixture
def images():
    return torch.rand(5, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def test_an_exported_model_predicts_as_the_run_in_a_fresh_process(runs, pictures, tmp_path):
    out, (files, _) = tmp_path / "kept" / "model.safetensors", validation(pictures)
    succeed("export", f"run={runs / 'forest'}", f"out={out}")
    expected = probabilities(dndfnet.load(runs / "forest"), files)
    shutil.rmtree(runs)
    with safe_open(out, "pt") as file:
        assert not [name for name in list(file.keys()) if "momentum" in name or "online" in name]
    program = (
        "import sys, json, torch, dndfnet; from PIL import Image; m = dndfnet.load(sys.argv[1]);"
        "x = torch.stack([m.preprocess(Image.open(f)) for f in sys.argv[2:]]);"
        "print(json.dumps([m.class_names, m(x / 255).exp().tolist()]))"
    )
    output = subprocess.check_output([sys.executable, "-c", program, out, *files], cwd=out.parent)
    names, found = json.loads(output)
    assert names == ["blue", "green", "red"]
    torch.testing.assert_close(torch.tensor(found), expected)

    (broken := tmp_path / "broken.jpg").write_bytes(b"")
    outcome = command("predict", out, pictures / "val", broken)
    assert outcome.status == 1
    assert "broken.jpg is unreadable" in outcome.output
    for file, row in zip(files, expected, strict=True):
        assert f"{file}\n  {row.max():6.1%}  {names[row.argmax()]}" in outcome.output

    out.write_bytes(out.read_bytes()[:-100])
    assert "Export it again" in refusal("predict", out, files[0])


def test_a_routed_export_predicts_as_the_run_and_can_change_its_paths(runs, images):
    run = runs / "forest"
    succeed("export", f"run={run}", "paths=1")
    out = run / "model-1paths.safetensors"
    assert dndfnet.load(out)(images).equal(dndfnet.load(run, paths=1)(images))
    exact = dndfnet.load(run)(images)
    assert not torch.allclose(dndfnet.load(out)(images), exact, atol=1e-3)
    torch.testing.assert_close(dndfnet.load(out, paths=8)(images), exact, rtol=0, atol=1e-4)
    assert "needs a forest" in refusal("export", f"run={runs / 'softmax'}", "paths=4")


@pytest.fixture(scope="module")
def paper_run(pictures, tmp_path_factory):
    run = tmp_path_factory.mktemp("paper")
    sizes = "forest.trees=1 forest.depth=4 forest.split_inputs=32 train.batch_size=21"
    brief = "device=cpu train.epochs=1 data.workers=0 train.eval_train_images=0"
    sizes += " backbone.width=0.125"
    return dndfnet.train(
        "experiment=paper", *f"{sizes} {brief}".split(), f"data.root={pictures}", f"run_dir={run}"
    )


@pytest.mark.parametrize("paths", [None, 2])
def test_onnxruntime_agrees_on_the_published_network(paper_run, runs, paths, pictures, tmp_path):
    out = tmp_path / "model.onnx"
    succeed("export", f"run={paper_run}", f"out={out}", *([f"paths={paths}"] if paths else []))
    session, model = onnxruntime.InferenceSession(out), dndfnet.load(paper_run, paths=paths)
    images = torch.stack([model.preprocess(Image.open(f)) for f in validation(pictures)[0]]) / 255
    for some in (images, images[:1]):
        (found,) = session.run(None, {"images": some.numpy()})
        np.testing.assert_allclose(found, model(some), rtol=0, atol=1e-4)
    assert "not this run's" in refusal("export", f"run={runs / 'forest'}", f"out={out}")
    assert str(dndfnet.__path__[0]).encode() not in out.read_bytes()


def test_a_loaded_model_takes_the_fast_path_through_its_forests(trained, images):
    model, seen = dndfnet.load(trained / "forest"), []
    for module in model.modules():
        if isinstance(module, dndfnet.Forest):
            module.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0]))
    with mock.patch.object(Splits, "forward", side_effect=AssertionError):
        model(images)
    torch.testing.assert_close(seen, model.features(images))


def test_floats_in_another_range_are_refused(trained, images):
    model = dndfnet.load(trained / "forest")
    for wrong in (images * 255, (images - 0.45) / 0.225):
        with pytest.raises(ValueError, match="from 0 to 1"):
            model(wrong)
    assert model(images * 1.1 - 0.05).isfinite().all()  # as bicubic resizing leaves them


@pytest.mark.parametrize("paths", [None, 2])
def test_the_votes_of_an_explanation_add_up_to_the_prediction(trained, images, paths):
    model = dndfnet.load(trained / "forest", paths=paths)
    explanations = model.explain(images, top=8)
    found = torch.stack([each.probabilities for each in explanations])
    torch.testing.assert_close(found, model(images).exp())
    votes = explanations[0].trees
    assert [(v.head, v.tree) for v in votes] == [(h, t) for h in range(3) for t in range(2)]
    assert len(votes[0].paths) == (4 if paths else 8)
    assert all(0 < sum(branch.probability for branch in v.branches) < 1.0001 for v in votes)
    if not paths:
        of_leaves = sum(path.probability * path.distribution for path in votes[3].paths)
        torch.testing.assert_close(of_leaves, votes[3].probabilities)


def test_every_format_gives_the_same_classes_and_keeps_text_as_text(trained, pictures, tmp_path):
    run, file = trained / "forest", tmp_path / '<b>,"é.png'
    shutil.copy(validation(pictures)[0][0], file)
    shares, labels = probabilities(model := dndfnet.load(run), [file])[0].topk(2)
    expected = [
        (model.classes[c], pytest.approx(s)) for c, s in zip(labels, shares.tolist(), strict=True)
    ]

    rows = [*csv.DictReader(io.StringIO(succeed("predict", run, file, "k=2", "format=csv")))]
    assert [(row["class"], float(row["probability"])) for row in rows] == expected
    out, page = tmp_path / "out.jsonl", tmp_path / "why.html"
    assert not succeed("predict", run, file, "k=2", f"out={out}", f"explain={page}")
    line = json.loads(out.read_text())
    assert [(guess["class"], guess["probability"]) for guess in line["top"]] == expected
    assert line["file"] == rows[0]["file"] == str(file)
    assert page.read_text().count("<svg") == 6 and "&lt;b&gt;,&#34;é.png" in page.read_text()
    for head in dndfnet.evaluate(run)["heads"]:
        assert f"The forest at {head} gives" in page.read_text()

    assert "needs a forest" in refusal("predict", trained / "softmax", file, f"explain={page}")
    assert "at most 100" in refusal("predict", run, *[file] * 101, f"explain={page}", f"out={out}")
    assert "contradicts" in refusal("predict", run, file, "format=csv", f"out={out}")
    assert json.loads(out.read_text()) == line


def test_predict_shows_even_an_old_model_the_picture_that_a_viewer_shows(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(36, 40, 3), dtype=np.uint8)
    pixels[:18] = 255
    Image.fromarray(pixels).save(tmp_path / "plain.png")
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "turned.png", exif=exif)
    clear = np.dstack([pixels, np.full((36, 40), 255, np.uint8)])
    clear[:18] = 0
    Image.fromarray(clear).save(tmp_path / "clear.png")
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "really_on_its_side.png")

    printed = succeed(
        "predict", REPOSITORY / "tests/release/format-1/paper", tmp_path, "format=jsonl"
    )
    shares = {
        Path(line["file"]).stem: [guess["probability"] for guess in line["top"]]
        for line in map(json.loads, printed.splitlines())
    }
    upright = pytest.approx(shares["plain"], abs=1e-6)
    assert [shares[name] == upright for name in ("turned", "clear", "really_on_its_side")] == [
        True,
        True,
        False,
    ]
