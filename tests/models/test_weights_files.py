"""`backbone.init_from` on the files that other programs save, and `experiment=finetune`."""

import argparse
import os
import pickle
import re

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file

import dndfnet
from dndfnet.errors import UserError
from dndfnet.launch.settings import run_config
from dndfnet.runtime.distributed import Ranks
from dndfnet.training.starting import first_network
from tests.helpers import SMALL, final_tensors, refusal, succeed, write_class_folders


class Trap:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.makedirs, (str(self.folder),)


def weights_of(name="test_resnet", **options):
    state = timm.create_model(name, num_classes=7, **options).state_dict()
    return {k: torch.rand_like(v) if v.is_floating_point() else v for k, v in state.items()}


def under(prefix, weights):
    return {prefix + key: each for key, each in weights.items()}


def started_from(path, name="test_resnet", *overrides):
    settings = ["experiment=finetune", "head=softmax", "data.image_size=32", *overrides]
    config = run_config([*settings, f"backbone.name={name}", f"backbone.init_from={path}"])
    return first_network(config, "ab", Ranks(torch.device("cpu"))).backbone.model.state_dict()


SAVED = {
    "plain.pth": torch.save,
    "model.safetensors": save_file,
    "safetensors.bin": save_file,
    "before_1.6.pth": lambda w, to: torch.save(w, to, _use_new_zipfile_serialization=False),
    "uncounted.pth": lambda w, to: torch.save({k: v for k, v in w.items() if v.ndim}, to),
    "float64.pt": lambda w, to: torch.save({k: v.double() for k, v in w.items()}, to),
    "compiled.pt": lambda w, to: torch.save({"model": under("_orig_mod.module.", w)}, to),
    "compiled_by_block.pt": lambda w, to: torch.save(
        {re.sub(r"^(layer\d\.\d)", r"\1._orig_mod", k): v for k, v in w.items()}, to
    ),
    "sharded.pt": lambda w, to: torch.save(
        {k.replace(".", "._checkpoint_wrapped_module.", 1): v for k, v in w.items()}, to
    ),
    "own_classifier.pt": lambda w, to: torch.save(
        {k.replace("fc.", "top.1."): v for k, v in w.items()}, to
    ),
    "lightning.ckpt": lambda w, to: torch.save(
        {"state_dict": under("net.encoder.", w), "optimizer_states": [{0: torch.ones(1)}]}, to
    ),
    "timm.pth.tar": lambda w, to: torch.save(
        {"args": argparse.Namespace(out=to), "state_dict": w, "metric": np.float64(0.5)}, to
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_layer_is_loaded_from_a_file_as_people_save_it(name, tmp_path):
    SAVED[name](weights := weights_of(), tmp_path / name)
    loaded = started_from(tmp_path / name)
    assert loaded.keys() == weights.keys() - {"fc.weight", "fc.bias"}
    assert all(torch.equal(each, weights[key]) for key, each in loaded.items())


def test_position_embeddings_are_resized(tmp_path):
    torch.save(weights := weights_of("test_vit"), tmp_path / "vit.pth")
    loaded = started_from(tmp_path / "vit.pth", "test_vit")
    assert loaded["pos_embed"].shape[1] == 5 < weights["pos_embed"].shape[1]
    assert torch.equal(loaded["blocks.1.attn.qkv.weight"], weights["blocks.1.attn.qkv.weight"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"conv1.0.weight": None}, "it lacks conv1.0.weight."),
        ({"bn1.bias": torch.ones(3)}, r"another shape for bn1.bias \(\[3\], not \[32\]\)"),
        ({"layer1.1.conv1.weight": torch.ones(3)}, "further layers, with layer1.1.conv1.weight"),
        ({"bn1.bias": torch.full((32,), torch.nan)}, "NaN or infinity in bn1.bias"),
    ],
)
def test_layers_that_do_not_match_are_named(changes, message, tmp_path):
    torch.save(weights_of() | changes, tmp_path / "w.pth")
    with pytest.raises(UserError, match=message):
        started_from(tmp_path / "w.pth")


@pytest.mark.parametrize(
    ("options", "layer"),
    [({"init_values": 0.1}, "blocks.0.ls1.gamma"), ({"pre_norm": True}, "norm_pre.weight")],
)
def test_a_layer_that_the_named_model_lacks_is_not_dropped(options, layer, tmp_path):
    torch.save(weights_of("test_vit", img_size=32, **options), tmp_path / "vit.pth")
    with pytest.raises(UserError, match=f"further layers, with {layer}"):
        started_from(tmp_path / "vit.pth", "test_vit")


def test_layers_past_the_last_map_are_not_needed(tmp_path):
    torch.save(weights := weights_of("test_efficientnet"), tmp_path / "w.pth")
    loaded = started_from(tmp_path / "w.pth", "test_efficientnet", "backbone.embedding=false")
    assert "conv_head.weight" in weights.keys() - loaded
    assert all(torch.equal(each, weights[key]) for key, each in loaded.items())


def test_the_right_weights_under_other_names_are_not_called_another_models(tmp_path):
    layers = [*timm.create_model("test_resnet").children()][:-1]
    torch.save(torch.nn.Sequential(*layers).state_dict(), tmp_path / "sequential.pth")
    torch.save(torchvision.models.efficientnet_b0().state_dict(), tmp_path / "b0.pth")
    for file, name in (("sequential.pth", "test_resnet"), ("b0.pth", "efficientnet_b0")):
        with pytest.raises(UserError, match="only the names differ"):
            started_from(tmp_path / file, name)
    with pytest.raises(UserError, match="that these weights are of"):
        started_from(tmp_path / "b0.pth")


def test_nothing_in_a_file_is_run(tmp_path):
    torch.save(weights_of(), tmp_path / "cut.pth")
    os.truncate(tmp_path / "cut.pth", 5000)
    (tmp_path / "empty.pth").touch()
    (tmp_path / "pickle.pth").write_bytes(pickle.dumps(Trap(tmp_path / "ran"), protocol=2))
    torch.save({"state_dict": weights_of(), "hook": Trap(tmp_path / "ran")}, tmp_path / "hook.pth")
    torch.save(timm.create_model("test_resnet"), tmp_path / "whole.pth")
    for path in tmp_path.glob("*.pth"):
        with pytest.raises(UserError, match=r"torch.save\(model.state_dict\(\)"):
            started_from(path)
    assert not (tmp_path / "ran").exists()


def test_finetuning_a_file_at_the_backbones_own_rate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = timm.create_model("test_resnet").state_dict()
    torch.save({"state_dict": weights, "ema": weights_of()}, "mine.pth")
    common = ["experiment=finetune", *SMALL, f"data.root={write_class_folders(tmp_path / 'd')}"]
    common += ["data.workers=0", "data.image_size=32", "train.max_steps=1", "train.weight_decay=0"]
    assert "backbone.init_from takes" in refusal("train", *common, "init_from=mine.pth")
    common += ["backbone.init_from=mine.pth", "train.warmup_epochs=0", "train.lr=0.01"]
    said = succeed("train", *common, "backbone.lr_multiplier=0.1")
    assert "takes state_dict.*, and not ema.*" in said and "its fc.weight, fc.bias, ema.*" in said
    first = dndfnet.train(*common, "backbone.lr_multiplier=0.1")
    trained = final_tensors(first)
    assert not trained["network/backbone.model.bn1.running_mean"].any()
    moved = trained["network/backbone.model.bn1.bias"] - weights["bn1.bias"].numpy()
    assert np.abs(moved).max() == pytest.approx(0.001, rel=1e-3)  # AdamW's first step is its rate

    succeed("export", f"run={first}", "out=export.safetensors")
    (tmp_path / "export.safetensors").replace("mine.pth")
    assert dndfnet.train(*common, "backbone.lr_multiplier=0.1") != first
