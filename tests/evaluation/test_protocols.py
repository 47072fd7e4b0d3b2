"""eval.py's numbers against the same models applied by hand."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torchvision.transforms import v2

import dndfnet
from dndfnet.data.finding.class_names import imagenet_classes
from dndfnet.evaluation.results import Result
from dndfnet.forest import reference
from tests.data.layout_writers import LAYOUTS, small_set
from tests.evaluation.helpers import probabilities, validation
from tests.helpers import (
    SMALL,
    cautions,
    checkpoints,
    metrics,
    refusal,
    report,
    succeed,
    write_class_folders,
)


def assert_scores(found, expected, labels):
    assert found["top1_error"] == pytest.approx(100 * (expected.argmax(1) != labels).numpy().mean())
    assert found["log_loss"] == pytest.approx(
        -expected[range(5), labels].log().mean().item(), rel=1e-4
    )


@pytest.mark.parametrize(("name", "predictor"), [("forest", "mean"), ("softmax", "head2")])
def test_the_report_agrees_with_training_and_with_the_model(runs, pictures, name, predictor):
    output = succeed("eval", f"run={runs / name}")
    found, last = report(runs / name), metrics(runs / name)[-1]
    assert (found["format_version"], found["images"]) == (1, 5)
    assert f"{predictor} (predicts)" in output
    assert found["heads"] == {
        head: {f"top{k}_error": last[f"held_out_top{k}_error/{head}"] for k in (1, 5)}
        for head in ("head0", "head1", "head2")
    }
    assert found["log_loss"] == found["predictors"][predictor]["log_loss"] == last["held_out_loss"]
    files, labels = validation(pictures)
    assert_scores(found, probabilities(dndfnet.load(runs / name), files), labels)


def test_the_error_by_trees_is_that_of_a_forest_cut_short(runs, pictures):
    succeed("eval", f"run={runs / 'forest'}")
    model, (files, labels) = dndfnet.load(runs / "forest"), validation(pictures)
    (stored,) = (runs / "forest/eval/results").iterdir()
    for trees in (2, 1):
        for head in model.network.heads:
            del head.forest.trees[trees:]
        expected = probabilities(model, files)[range(5), labels].numpy()
        assert np.load(stored)[f"trees{trees}/probability"] == pytest.approx(expected, rel=1e-4)
    assert [point["trees"] for point in report(runs / "forest")["by_trees"]] == [1, 2]


def test_ten_crops_average_torchvisions(runs, pictures):
    succeed("eval", f"run={runs / 'forest'}", "crops=10")
    model, (files, labels) = dndfnet.load(runs / "forest"), validation(pictures)
    crop = v2.Compose([v2.Resize((36, 36)), v2.PILToTensor(), v2.TenCrop(32)])
    means = [model(torch.stack(crop(Image.open(file)))).exp().mean(0) for file in files]
    assert_scores(report(runs / "forest"), torch.stack(means), labels)


def test_an_ensemble_averages_its_members_and_gives_their_spread(runs, pictures):
    members = [runs / "forest", runs / "reseeded"]
    arguments = f"run=[{members[0]},{members[1]}]"
    succeed("eval", arguments)
    found = json.loads((members[0] / "eval/ensemble/report.json").read_text())
    files, labels = validation(pictures)
    assert_scores(found, sum(probabilities(dndfnet.load(m), files) for m in members) / 2, labels)
    errors = [metrics(member)[-1]["held_out_top1_error"] for member in members]
    expected = {"mean": np.mean(errors), "deviation": np.std(errors, ddof=1)}
    assert found["across_runs"]["top1_error"] == pytest.approx(expected)
    assert "Scoring" not in succeed("eval", arguments)
    assert "twice" in refusal("eval", f"run=[{members[0]},{members[0]}]")
    assert "network.predict" in refusal("eval", f"run=[{members[0]},{runs / 'softmax'}]")


def test_any_checkpoint_can_be_chosen(runs):
    run = runs / "forest"
    for arguments in ([f"run={run}", "checkpoint=3"], [f"run={checkpoints(run)[0]}"]):
        succeed("eval", *arguments)
        assert report(run)["log_loss"] == metrics(run)[2]["held_out_loss"]
        assert "only at step 3 of 6" in cautions(report(run))
    assert "step-00000003" in refusal("eval", f"run={run}", "checkpoint=4")


def test_a_baseline_is_scored_once_and_compared_without_the_images(runs, pictures, tmp_path):
    data = shutil.copytree(pictures, tmp_path / "data")
    pair = [f"run={runs / 'forest'}", f"baseline={runs / 'softmax'}", f"data.root={data}"]
    assert succeed("eval", *pair).count("Scoring") == 2
    first = report(runs / "forest")
    assert first["baseline"]["log_loss"] == report(runs / "softmax")["log_loss"]
    users = {key: each["used_by"] for key, each in first["comparison"]["settings"].items()}
    assert {key for key in users if len(users[key]) == 2} == {"head", "network.predict"}
    assert (users["forest.depth"], users["softmax.lr_multiplier"]) == (["run"], ["baseline"])
    assert first["comparison"]["means"] is not None
    shutil.rmtree(data)
    assert "Scoring" not in succeed("eval", *pair)
    assert report(runs / "forest") == first


def test_changed_images_are_scored_again_and_an_unreadable_one_is_an_error(
    runs, pictures, tmp_path
):
    data = shutil.copytree(pictures, tmp_path / "data")
    arguments = [f"run={runs / 'forest'}", f"data.root={data}"]
    succeed("eval", *arguments)
    (data / "val/red/2_0.png").write_bytes(b"broken")
    assert "2_0.png is unreadable" in succeed("eval", *arguments)
    found = report(runs / "forest")
    assert (found["images"], found["top5_error"], len(found["unreadable"])) == (5, 20, 1)


def test_runs_on_different_images_or_classes_are_refused(runs, small, tmp_path):
    other = write_class_folders(tmp_path / "other", val=(3,))
    succeed("train", *small, f"data.root={other}", f"run_dir={runs}/other")
    assert "different images" in refusal("eval", f"run={runs}/forest", f"baseline={runs}/other")
    foreign = write_class_folders(tmp_path / "foreign", classes=("cat", "dog"))
    assert "classes" in refusal("eval", f"run={runs}/forest", f"data.root={foreign}")


def test_a_hold_out_is_cut_only_from_the_runs_own_images(small, pictures, tmp_path):
    run, other = tmp_path / "run", write_class_folders(tmp_path / "other", val=(4, 4, 4)) / "val"
    succeed("train", *small, "data.holdout_per_class=1", f"run_dir={run}")
    assert "split=val" in refusal("eval", f"run={run}", f"data.root={other}")
    for arguments, expected in [
        ([f"data.root={shutil.copytree(pictures, tmp_path / 'moved')}"], ("holdout", 3)),
        ([f"data.root={other}", "split=val"], ("val", 12)),
        ([f"data.val_root={other}"], ("val", 12)),
    ]:
        succeed("eval", f"run={run}", *arguments)
        assert (report(run)["split"], report(run)["images"]) == expected


def test_classes_without_an_image_are_pointed_out(runs, pictures, tmp_path):
    shutil.copytree(pictures / "val/red", tmp_path / "few/val/red")
    output = succeed("eval", f"run={runs}/forest", f"data.root={tmp_path}/few")
    assert "no image of 2 of the 3 classes" in output


def test_every_layout_gives_the_same_report(tmp_path, monkeypatch):
    monkeypatch.setattr("dndfnet.reports.writing.report_figures", lambda *_, **__: [])  # slow
    roots = {name: tmp_path / name for name in LAYOUTS}
    for name, root in roots.items():
        LAYOUTS[name](root, small_set())
    run, first = tmp_path / "run", next(iter(roots.values()))
    succeed("train", *SMALL, f"data.root={first}", f"run_dir={run}")
    succeed("data", "pack", f"data.root={first}", f"out={tmp_path}/pack")
    found, assuming = [], []
    for root in [*roots.values(), tmp_path / "pack"]:
        assert "Scoring" in succeed("eval", f"run={run}", f"data.root={root}")
        found.append(report(run))
        for each in (found[-1], *found[-1]["rows"]):
            del each["runs"][0]["scored"]  # which has the time
        for assumption in found[-1].pop("assumptions"):
            assuming.append(root.name)
            found[-1]["cautions"].remove(assumption)
    assert assuming == ["webdataset", "parquet"]  # whose labels are only numbers
    assert len(found) > 8
    assert found[1:] == found[:-1]


def test_a_timm_classifier_scores_as_through_its_own_transform(tmp_path, monkeypatch):
    """The weights are random and stand in for a download; the rest is the real path."""
    torch.manual_seed(0)
    model = timm.create_model("test_resnet").eval()
    torch.nn.init.normal_(model.get_classifier().weight)
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: model)
    monkeypatch.chdir(tmp_path)
    data = write_class_folders(tmp_path / "data", list(imagenet_classes())[10:13], train=0)
    succeed("eval", "timm=test_resnet", f"data.root={data / 'val'}", "data.workers=0")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    files, _ = validation(data)
    expected = model(torch.stack([transform(Image.open(file)) for file in files])).topk(5).indices
    (stored,) = Path("runs/timm_test_resnet/eval/results").iterdir()
    assert np.load(stored)["top_classes"].tolist() == expected.tolist()
    assert np.load(stored)["labels"].tolist() == [10, 10, 11, 11, 12]
    assert report("runs/timm_test_resnet")["runs"][0]["pretraining"]


def test_results_on_paths_are_marked_and_kept_apart(runs, pictures):
    run, (files, labels) = runs / "forest", validation(pictures)
    pair = [f"run={run}", f"baseline={runs / 'softmax'}"]
    succeed("eval", *pair)
    exact = report(run)
    assert succeed("eval", *pair, "paths=1").count("Scoring") == 1
    routed = report(run)
    assert_scores(routed, probabilities(dndfnet.load(run, paths=1), files), labels)
    assert routed["log_loss"] != exact["log_loss"]
    assert (exact["paths"], routed["paths"]) == (None, 1) and "paths=1" in cautions(routed)
    assert exact["runs"][0]["by_paths"] == [
        {"paths": each["paths"], **{key: each[key] for key in ("top1_error", "top5_error")}}
        for each in (routed, exact)
    ]
    assert "Scoring" not in succeed("eval", *pair)
    assert report(run) == exact
    assert "needs a forest" in refusal("eval", f"run={runs / 'softmax'}", "paths=4")


def test_a_temperature_divides_each_split_and_its_results_are_kept_apart(runs, pictures):
    run, (files, labels) = runs / "forest", validation(pictures)
    pair = [f"run={run}", f"baseline={runs / 'softmax'}"]
    succeed("eval", *pair)
    plain = report(run)
    assert succeed("eval", *pair, "temperature=2.5").count("Scoring") == 1
    tempered, model = report(run), dndfnet.load(run)
    features = model.features(torch.stack([model.preprocess(Image.open(f)) for f in files]))
    votes = [
        reference.prediction(tree.splits(seen).double() / 2.5, tree.leaves.T)
        for head, seen in zip(model.network.heads, features, strict=True)
        for tree in head.trees
    ]
    assert_scores(tempered, expected := torch.stack(votes).mean(0).float(), labels)
    assert tempered["log_loss"] != plain["log_loss"]
    assert tempered["baseline"]["log_loss"] == plain["baseline"]["log_loss"]
    assert (plain["temperature"], tempered["temperature"]) == (None, 2.5)
    assert "temperature=2.5" in cautions(tempered) and "(temperature=2.5)" in tempered["verdict"]
    assert plain in [json.loads(f.read_text()) for f in run.glob("eval/earlier/*/report.json")]
    assert "Scoring" not in succeed("eval", *pair) and report(run) == plain

    succeed("export", f"run={run}", "temperature=2.5", "paths=8")
    exported = dndfnet.load(run / "model-8paths-temperature2.5.safetensors")
    torch.testing.assert_close(probabilities(exported, files), expected, rtol=0, atol=1e-4)
    for name in ("eval", "export"):
        assert "needs a forest" in refusal(name, f"run={runs / 'softmax'}", "temperature=2")
        assert "temperature" in refusal(name, f"run={run}", "temperature=0")


def test_the_picture_of_a_tree_shows_where_each_class_goes(runs, pictures):
    succeed("eval", f"run={runs / 'forest'}")
    assert (runs / "forest/eval/figures/tree_top.png").exists()
    model, (files, labels) = dndfnet.load(runs / "forest"), validation(pictures)
    features = model.features(torch.stack([model.preprocess(Image.open(f)) for f in files]))
    mu = model.network.heads[-1].forest.routing(features[-1], 0)
    (stored,) = (runs / "forest/eval/results").iterdir()
    node = Result.read(stored).path_use["top_levels"][2][1]  # right, and then left
    mass = mu[:, [1, 5]].sum(1)
    assert node["share"] == pytest.approx(mass.mean().item(), rel=1e-4)
    expected = {c: (mass[labels == c].sum() / mass.sum()).item() for c in range(3)}
    assert dict(node["classes"]) == pytest.approx(expected, rel=1e-4)


def test_ten_crops_on_a_pack_are_those_of_the_files_that_it_came_from(runs, pictures, tmp_path):
    files, pack = shutil.copytree(pictures, tmp_path / "files"), tmp_path / "pack"
    run = [f"run={runs / 'softmax'}", "crops=10"]
    succeed("data", "pack", f"data.root={files}", "data.val_per_class=1", f"out={pack}")
    succeed("eval", *run, "data.val_per_class=1")
    expected = report(runs / "softmax")
    succeed("eval", *run, f"data.root={pack}")
    found = report(runs / "softmax")
    assert (found["images"], found["log_loss"]) == (3, expected["log_loss"])

    min(files.glob("val/*/*.png")).unlink()
    assert f"no longer in {files}" in refusal("eval", *run, f"data.root={pack}")
