"""Heads, backbones and recipes from outside the package, as docs/extending.md shows them."""

import copy
import os
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch

import dndfnet
from dndfnet.config import registry
from dndfnet.config.run import Config
from dndfnet.errors import UserError
from dndfnet.launch.settings import run_config
from dndfnet.models.network import Network
from tests.helpers import REPOSITORY, metrics, refusal, report, succeed, vector_arrays

GUIDE = (REPOSITORY / "docs/extending.md").read_text()
HEAD, BACKBONE = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
PROJECT, RECIPE = re.findall(r"```(?:toml|yaml)\n(.*?)```", GUIDE, re.DOTALL)
COMMANDS = """
import sys
from importlib import import_module
for name, *arguments in {commands!r}:
    sys.argv = [name, *arguments]
    try:
        import_module(f"dndfnet.cli.{{name}}").main()
    except SystemExit as exit:
        assert not exit.code, exit.code
"""


@pytest.fixture(autouse=True)
def registrations_are_undone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tables = registry.HEADS, registry.BACKBONES, registry._SETTINGS, registry._CODE
    before = [dict(table) for table in tables]
    yield
    for table, content in zip(tables, before, strict=True):
        table.clear()
        table.update(content)


def test_an_installed_plug_in_is_planned_trained_scored_and_exported(pictures, tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "my_ideas.py").write_text(HEAD + BACKBONE)
    (source / "pyproject.toml").write_text(PROJECT)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", "site", source], check=True)
    own = ["head=cosine", "cosine.scale=8", "backbone.name=mine", "backbone.taps=1", "device=cpu"]
    own += [f"data.root={pictures}", "train.batch_size=7", "train.epochs=6"]
    commands = [["plan", *own], ["train", *own, "run_dir=run"], ["eval", "run=run"]]
    commands += [["export", "run=run", "out=mine.safetensors"]]
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}/site:{REPOSITORY}"}
    script = COMMANDS.format(commands=commands)
    said = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert "mine, with 1 × cosine" in said and "Fits        yes" in said
    assert report("run")["top1_error"] < 50
    assert report("run")["runs"][0]["config"]["cosine"] == {"lr_multiplier": 1.0, "scale": 8.0}

    with pytest.raises(UserError, match=r"named 'mine'.*plug-in"):
        dndfnet.load("mine.safetensors")
    exec(BACKBONE, {"__name__": "mine"})
    with pytest.raises(UserError, match=r"no head named 'cosine'.*plug-in"):
        dndfnet.load("mine.safetensors")
    exec(HEAD, {"__name__": "mine"})
    images = torch.rand(2, 3, 32, 32)
    assert torch.equal(dndfnet.load("mine.safetensors")(images), dndfnet.load("run")(images))


def test_the_guides_file_ends_in_a_fair_verdict(capsys):
    np.savez("vectors.npz", **vector_arrays())
    exec(
        HEAD.replace('"sweep=fair",', '"sweep=fair", "sweep.rates=2", "sweep.growth=0",'),
        {"__name__": "__main__"},
    )
    *_, verdict = (
        line for line in capsys.readouterr().out.splitlines() if "trials of each" in line
    )
    assert "cosine" in verdict and "softmax" in verdict and "forest" not in verdict


def test_a_heads_settings_are_checked_and_stay_out_of_other_runs():
    exec(HEAD, {"__name__": "mine"})
    assert run_config(["head=cosine", "cosine.lr_multiplier=3"]).head_settings.lr_multiplier == 3
    assert "cosine" not in run_config(["cosine.scale=2"]).model_dump()
    assert "cosine.scale=big is not" in refusal("train", "head=cosine", "cosine.scale=big")
    assert "Did you mean cosine.scale" in refusal("train", "head=cosine", "cosine.scael=2")
    assert "only forest, softmax, ensemble, mlp, cosine" in refusal("train", "head=cosin")


def test_a_run_with_a_head_of_ones_own_continues_from_its_folder_alone():
    exec(HEAD, {"__name__": "mine"})
    np.savez("v.npz", **vector_arrays())
    common = ["experiment=probe", "data.root=v.npz", "head=cosine", "cosine.scale=4"]
    succeed("train", *common, "run_dir=whole")
    succeed("train", *common, "run_dir=parts", "train.max_steps=3")
    assert "cosine.scale: was 4.0, now 5.0" in refusal("train", "run_dir=parts", "cosine.scale=5")
    succeed("train", "run_dir=parts")
    assert metrics("parts")[-1]["held_out_loss"] == metrics("whole")[-1]["held_out_loss"]


def test_a_run_of_a_class_that_was_since_edited_is_not_reused(tmp_path):
    def train(source, *more):
        (file := tmp_path / f"idea{len([*tmp_path.glob('*.py')])}.py").write_text(source)
        runpy.run_path(str(file))
        return dndfnet.train("experiment=probe", "data.root=x.npz", "train.epochs=1", *more)

    np.savez("x.npz", **vector_arrays())
    sweep = "head=cosine,softmax", "sweep=fair", "sweep.rates=1", "sweep.seeds=2", "run_dir=sweep"
    first, edited = train(HEAD, "head=cosine"), HEAD.replace("self.scale * ", "-self.scale * ")
    train(HEAD, *sweep)
    assert train(HEAD.replace("= scale", "= scale  # a comment"), "head=cosine") == first
    assert train(edited, "head=cosine") == first.with_name(f"{first.name}_2")
    for command in (sweep, [f"run_dir={first}", "head=cosine"]):
        with pytest.raises(UserError, match="the code of head=cosine was edited"):
            train(edited, *command)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([1, 2], [1, 3]),
        (None, (0.5,)),
        ({"a": {1, 9}}, {"a": {1}}),
        (torch.zeros(2000), (torch.arange(2000) == 1000).float()),
        (torch.nn.ReLU, torch.nn.GELU),
        (torch.nn.Dropout(0.1), torch.nn.Dropout(0.2)),
    ],
)
def test_any_edited_attribute_of_a_class_is_noticed(before, after):
    def code(value):
        attributes = {"__module__": "mine", "value": value, "marker": object()}
        dndfnet.register_head("edited")(type("Edited", (Linear,), attributes))
        return registry.plugin_code("edited", "lenet")

    assert code(before) == code(copy.deepcopy(before)) != code(after)


def test_mistakes_in_a_plug_in_are_named():
    class Narrow(dndfnet.Head):
        def __init__(self, width, classes):
            super().__init__()
            self.linear = torch.nn.Linear(width, 1)

        def forward(self, features):
            return self.linear(features)

    for taken in (*Config.model_fields, "mlp", "sweep", "my head"):
        with pytest.raises(UserError, match="cannot be called"):
            dndfnet.register_head(taken)(Narrow)
    dndfnet.register_head("narrow")(Narrow)
    with pytest.raises(UserError, match=r"must give \[2, 3\] here, not \[2, 1\]"):
        Network(run_config(["head=narrow"]).for_vectors(4), 3)
    exec(BACKBONE, {"__name__": "mine"})
    with pytest.raises(UserError, match=r"give backbone\.taps=1"):
        Network(run_config(["backbone.name=mine"]), 3)


@pytest.fixture
def recipe(tmp_path):
    (folder := tmp_path / "my conf, v2/experiment").mkdir(parents=True)
    (folder / "my_recipe.yaml").write_text(RECIPE)
    return folder / "my_recipe.yaml"


@pytest.mark.parametrize("flag", ["--config-dir|{}", "--config-dir={}", "-cd|{}"])
def test_a_recipe_outside_the_package_builds_on_one_of_ours(recipe, flag):
    config = run_config([*flag.format(recipe.parents[1]).split("|"), "+experiment=my_recipe"])
    assert (config.forest.depth, config.backbone.name) == (10, "resnet18")
    assert config.run_dir.endswith("/runs/my_recipe")


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("forest: {depth: 3}", "@package _global_"),
        ("# @package _global_\nforest: {dept: 3}", r"forest\.dept"),
        ("# @package _global_\nforrest: {depth: 3}", "no setting named forrest"),
        ("# @package _global_\nforest: {depth: 3", "my_recipe.yaml"),
        ("# @package _global_\ndefaults: [prob]", "experiment/prob"),
        ("# @package _global_\nforest: 3", "my_recipe.yaml, forest has a value"),
        ("# @package _global_\ncluster: gpu", "as cluster=NAME"),
        ("# @package _global_\nseed: ${sead}", "Cannot work out seed: .*'sead' not found$"),
        ("# @package _global_\nhydra: {run: {dir: there}}", "cannot follow the hydra: section"),
        ("# @package _global_\nhydra: {sweeper: {params: {seed: '1,2'}}}", "--multirun"),
    ],
)
def test_a_mistake_in_a_recipe_is_named(recipe, content, named):
    recipe.write_text(content)
    said = refusal("train", "--cfg", f"config_dir={recipe.parents[1]}", "experiment=my_recipe")
    assert re.search(named, said), said


def test_an_edited_recipe_does_not_pass_for_the_run_that_exists(recipe):
    np.savez("v.npz", **vector_arrays())
    command = ["train", f"config_dir={recipe.parents[1]}", "experiment=my_recipe", "head=softmax"]
    command += ["data.root=v.npz", "train.epochs=1", "run_dir=run"]
    assert "keeps" not in succeed(*command)
    recipe.write_text(RECIPE + "train: {lr: 0.5}")
    assert "keeps its own train.lr=0.05" in succeed(*command)


class Linear(dndfnet.Head):
    def __init__(self, width, classes):
        super().__init__()
        self.linear = torch.nn.Linear(width, classes)
        torch.nn.init.zeros_(self.linear.weight)
        self.set_up(width, classes)

    def set_up(self, width, classes): ...

    def forward(self, features):
        return self.linear(features)


class Mixing(Linear):
    def set_up(self, width, _):
        self.mixing = torch.randn(width, width)

    def forward(self, features):
        return self.linear(features @ self.mixing)


class Buffered(Mixing):
    def set_up(self, width, _):
        self.register_buffer("mixing", torch.randn(width, width) / 4)


class Unstored(Mixing):
    def set_up(self, width, _):
        self.register_buffer("mixing", torch.randn(width, width), persistent=False)


class InAList(Linear):
    def set_up(self, width, _):
        self.layers = [torch.nn.Linear(width, width)]

    def forward(self, features):
        return self.linear(self.layers[0](features))


class Centring(Linear):
    def set_up(self, width, _):
        self.centre = torch.zeros(width)

    def forward(self, features):
        if self.training:
            self.centre = self.centre.lerp(features.detach().mean(0), 0.1)
        return self.linear(features - self.centre)


class AlwaysDropping(Linear):
    def forward(self, features):
        return self.linear(torch.nn.functional.dropout(features, 0.2))


class Softmax(Linear):
    def forward(self, features):
        return self.linear(features).softmax(1)


class Sigmoid(Linear):
    def forward(self, features):
        return self.linear(features).sigmoid()


class Unreduced(Linear):
    def loss(self, features, labels):
        return torch.nn.functional.cross_entropy(self(features), labels, reduction="none")


class Wrapping(Linear):
    schedule = "fitted"

    def set_up(self, width, classes):
        self.linear = dndfnet.Forest(width, classes, 2, 3, leaf_schedule=self.schedule)


class WrappingTrainedLeaves(Wrapping):
    schedule = "gradient"


def training_of(head):
    dndfnet.register_head("own")(head)
    np.savez("v.npz", **vector_arrays())
    return "experiment=probe", "data.root=v.npz", "head=own", "train.epochs=2", "run_dir=run"


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (Mixing, "state_dict lacks mixing."),
        (Unstored, "state_dict lacks mixing."),
        (InAList, "state_dict lacks layers."),
        (Centring, "state_dict lacks centre."),
        (AlwaysDropping, "other outputs each time"),
        (Softmax, "gives probabilities"),
        (Sigmoid, "gives probabilities"),
        (Unreduced, "must be one number"),
        (Wrapping, "holds a dndfnet.Forest as linear"),
    ],
)
def test_a_head_that_would_give_a_wrong_number_is_refused_before_it_trains(head, message):
    assert message in refusal("train", *training_of(head))
    assert not os.path.lexists("run/config.yaml")


@pytest.mark.parametrize("head", [Buffered, WrappingTrainedLeaves])
def test_a_head_that_is_stored_whole_scores_as_it_did_in_training(head):
    found = dndfnet.evaluate(dndfnet.train(*training_of(head)))
    assert found["log_loss"] == pytest.approx(metrics("run")[-1]["held_out_loss"])


def test_a_backbone_that_is_not_stored_whole_is_refused(small):
    @dndfnet.register_backbone("shuffling")
    class Shuffling(torch.nn.Conv2d):
        def __init__(self):
            super().__init__(3, 16, 3)
            self.order = np.random.default_rng().permutation(16)

        def forward(self, images):
            return super().forward(images)[:, self.order]

    said = refusal("train", *small, "backbone.name=shuffling", "backbone.taps=1")
    assert "The backbone shuffling gives other outputs" in said and "lacks order." in said


def test_pythons_none_in_a_recipe_is_null(recipe):
    recipe.write_text(RECIPE + "data: {cache_dir: None}\ntrain: {clip_norm: None}")
    config = run_config([f"config_dir={recipe.parents[1]}", "experiment=my_recipe"])
    assert config.data.cache_dir is config.train.clip_norm is None


@pytest.mark.parametrize(
    ("base", "key", "value"),
    [
        ("demo", "train.optimizer", "adamw"),
        ("paper", "train.optimizer", "lamb"),
        ("finetune", "train.optimizer", "sgd"),
        ("letter", "train.optimizer", "adamw"),
        ("paper", "train.micro_batch_size", "20"),
        ("paper", "train.epochs", "10"),
        ("probe", "network.standardize_features", "false"),
    ],
)
def test_a_value_means_the_same_in_a_recipe_and_in_a_command(recipe, base, key, value):
    group, name = key.split(".")
    recipe.write_text(
        f"# @package _global_\ndefaults: [{base}, _self_]\n{group}: {{{name}: {value}}}"
    )
    np.savez("v.npz", **vector_arrays())
    common = "data.root=v.npz", "run_dir=run"
    written = run_config([f"config_dir={recipe.parents[1]}", "experiment=my_recipe", *common])
    typed = run_config([f"experiment={base}", f"{key}={value}", *common])
    assert written.model_dump() | {"experiment": base} == typed.model_dump()


def test_a_recipes_rate_goes_with_the_recipes_optimizer(recipe):
    recipe.write_text(RECIPE + "train: {optimizer: adamw, lr: 0.5}")
    own = f"config_dir={recipe.parents[1]}", "experiment=my_recipe"
    assert run_config(own).train.lr == run_config([*own, "train.optimizer=adamw"]).train.lr == 0.5
    assert run_config([*own, "train.optimizer=sgd"]).train.lr == 0.05
