"""A timm backbone is the whole of the model that was named, up to its classifier."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file

import dndfnet
from dndfnet.errors import UserError
from dndfnet.launch.settings import run_config
from dndfnet.models.network import Network
from tests.helpers import SMALL, succeed, write_class_folders

FAMILIES = [
    "test_resnet",
    "test_convnext",
    "test_efficientnet",
    "test_vit",
    "swin_tiny_patch4_window7_224",
    "mobilenetv3_small_050",  # has a layer after its pool
    "dla46x_c",  # has no forward_intermediates
]


def saved(model, folder, name, prefix=""):
    folder.mkdir()
    config = {"architecture": name, "num_classes": 1000, "pretrained_cfg": model.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))
    weights = {prefix + key: each.contiguous() for key, each in model.state_dict().items()}
    save_file(weights, folder / "model.safetensors")
    return f"backbone.name='local-dir:{folder}'"


def probe(*overrides):
    settings = ["experiment=probe", "head=softmax", "data.image_size=64", *overrides]
    return Network(run_config(settings), 2, pretrained=True).eval()


@pytest.mark.parametrize("name", FAMILIES)
def test_the_last_tap_is_what_timms_classifier_reads(name, tmp_path):
    sized = {"img_size": 64} if timm.get_pretrained_cfg(name).fixed_input_size else {}
    model, read = timm.create_model(name, **sized).eval(), []
    model.get_classifier().register_forward_pre_hook(lambda _, given: read.append(given[0]))
    pixels = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)
    backbone = saved(model, tmp_path / "model", name)
    for taps in (1, 3):
        network = probe(backbone, f"backbone.taps={taps}", "network.star_links=false")
        with torch.no_grad():
            model(network.backbone.standardize(pixels))
            features = network.raw_features(pixels)
        assert len(features) == taps
        torch.testing.assert_close(features[-1], read[-1].flatten(1))


@pytest.mark.parametrize("embedding", ["true", "false"])
def test_weights_under_other_names_are_refused(embedding, tmp_path):
    backbone = saved(timm.create_model("test_resnet"), tmp_path / "model", "test_resnet", "model.")
    with pytest.raises(UserError, match="do not fit its layers"):
        probe(backbone, f"backbone.embedding={embedding}")


@pytest.mark.parametrize(("name", "embedding"), [("test_vit", "true"), ("test_resnet", "false")])
def test_an_export_needs_nothing_but_itself(name, embedding, tmp_path):
    arguments = {"depth": 2} if name == "test_vit" else {"stem_width": 8}
    backbone = saved(timm.create_model(name, **arguments), tmp_path / "model", name)
    config = json.loads((tmp_path / "model/config.json").read_text()) | {"model_args": arguments}
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    settings = ["experiment=finetune", *SMALL, backbone, f"backbone.embedding={embedding}"]
    settings += [f"data.root={write_class_folders(tmp_path / 'data')}", "data.workers=0"]
    run = dndfnet.train(*settings, "data.image_size=32", "train.epochs=1", f"run_dir={tmp_path}/r")
    succeed("export", f"run={run}", f"out={tmp_path}/m.safetensors")
    pixels = torch.rand(2, 3, 32, 32)
    expected = dndfnet.load(run)(pixels)
    shutil.rmtree(tmp_path / "model")
    torch.testing.assert_close(dndfnet.load(tmp_path / "m.safetensors")(pixels), expected)
    with pytest.raises(UserError, match="Put its folder back"):
        dndfnet.load(run)


def test_a_run_with_a_relative_local_dir_opens_and_goes_on_from_elsewhere(
    small, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    backbone = saved(timm.create_model("test_resnet"), Path("model"), "test_resnet")
    own = backbone, "backbone.pretrained=true", "data.workers=0", "train.max_steps=1"
    run, images = dndfnet.train(*small, *own, "run_dir=run"), torch.rand(2, 3, 32, 32)
    expected = dndfnet.load(run)(images)
    monkeypatch.chdir(run)
    assert torch.equal(dndfnet.load(run)(images), expected)
    assert "Continuing from step 1" in succeed("train", f"run_dir={run}", "train.max_steps=2")
