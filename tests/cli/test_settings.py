import re

import pytest
import yaml
from omegaconf import OmegaConf

from dndfnet.config import overrides
from dndfnet.config.run import Config, differences
from dndfnet.evaluation import published
from dndfnet.launch.settings import run_config
from dndfnet.studies.grid import Grid
from tests.helpers import ON_VECTORS, REPOSITORY, refusal, succeed, write_vectors

EXPERIMENTS = ["demo", "tiny", "modern", "paper", "baseline"]


@pytest.mark.parametrize("experiment", EXPERIMENTS)
@pytest.mark.parametrize("cluster", ["auto", "k40", "gpu", "cpu"])
def test_the_control_differs_only_in_its_head(experiment, cluster):
    forest, softmax = (
        run_config([f"experiment={experiment}", f"cluster={cluster}", f"head={head}"])
        for head in ("forest", "softmax")
    )
    assert differences(forest, softmax) == {"head": ("forest", "softmax")}
    assert forest.backbone.taps == 3


@pytest.mark.parametrize("experiment", ["paper", "baseline"])
def test_the_published_experiments_mark_every_setting_and_depart_only_by_our_rules(experiment):
    lines = (REPOSITORY / "conf" / "experiment" / f"{experiment}.yaml").read_text().splitlines()
    settings = [line for line in lines if re.match(r" *(?!experiment)\w+: [^#]", line)]
    assert len(settings) > 25
    assert [line for line in settings if not re.search("# (published|assumed)", line)] == []
    config = run_config([f"experiment={experiment}"])
    allowed = published.ADDED_RULES if experiment == "paper" else {}
    assert published.departures(config, published.TRAINING_IMAGES).keys() <= allowed.keys()


def test_k40_means_float32_in_12_gb():
    config = run_config(["experiment=paper", "cluster=k40"])
    assert config.precision == "float32"
    assert config.cluster.memory_gib * 2**30 == pytest.approx(12e9, rel=1e-3)


@pytest.mark.parametrize(
    ("argument", "named"),
    [
        ("forest.depth=40", "forest.depth=40 .* 20"),
        ("forest.trees=0", "forest.trees=0 .* 1"),
        ("forest.depht=3", "forest.depht.*Did you mean forest.depth"),
        ("+forest.colour=3", "forest.colour"),
        ("train.batch_size=-5", "train.batch_size=-5"),
        ("train.batch_size=100,000", "without commas"),
        ("train.lr=nan", "train.lr=nan"),
        ("forest.depth=true", "forest.depth"),
        ("network.dropout=[1,0,0]", "network.dropout"),
        ("experiment=papre", "baseline, bvlc, demo"),
        ("data=/somewhere", "data.root=DIR"),
        ("data.root=/no/such/folder", "/no/such/folder does not exist"),
        ("experiment=paper", "data.root=DIR"),
        ("backbone.name=resnet19", "no model named 'resnet19'.*resnet"),
        ("backbone.pretrained=true", "no pretrained weights for googlenet"),
        ("backbone.init_from=/no/such/run", "/no/such/run does not exist"),
        ("device=cuda:7", "device=cpu"),
        ("depth", "key=value"),
        ("--depth=3", "no option --depth"),
    ],
)
def test_bad_input_gets_a_short_message(argument, named, tmp_path):
    message = refusal("train", argument, f"run_dir={tmp_path}").partition("error: ")[2]
    assert re.search(named, message), message
    assert len(message) < 300
    assert not (tmp_path / "config.yaml").exists()


@pytest.mark.parametrize("path", ["/a b/c=d", "/données/[1,2]", "/it's/a\\b", "/x/100"])
def test_paths_need_no_quotes(path):
    assert run_config([f"run_dir={path}", f"data.root={path}"]).data.root == path


def test_the_default_run_directory_follows_what_the_run_computes():
    def folder(*overrides):
        return run_config(overrides).run_dir

    assert folder().endswith("/runs/demo")
    assert folder("seed=1", "head=softmax") == folder("head=softmax", "data.workers=3", "seed=1")
    variants = [[], ["seed=1"], ["data.root=/a"], ["data.root=/b"], ["network.dropout=[0,0,0]"]]
    assert len({folder(*variant) for variant in variants}) == len(variants)


def test_a_sweep_has_a_folder_for_each_combination_and_its_parts_cover_it():
    sweep = ["forest.depth=2,3", "train.epochs=1,2,3"]
    folders = {config.run_dir for config in Grid.of(sweep).configs}
    assert len(folders) == 6
    parts = [succeed("train", "--cfg", "-m", f"--part={part}/4", *sweep) for part in range(4)]
    found = [config["run_dir"] for part in parts for config in yaml.safe_load_all(part)]
    assert sorted(found) == sorted(folders)


@pytest.fixture
def on_vectors(tmp_path):
    return ["experiment=probe", write_vectors(tmp_path / "v.npz"), *ON_VECTORS, "train.epochs=2"]


@pytest.mark.parametrize("scale", [1.0, 0.5])
def test_an_override_that_is_left_out_is_refused_by_name(on_vectors, tmp_path, scale):
    arguments = [*on_vectors, f"run_dir={tmp_path}/run"]
    succeed("train", *arguments, f"forest.init_scale={scale}", "train.max_steps=1")
    assert f"forest.init_scale: was {scale}, now" in refusal("train", *arguments)
    assert "Continuing from step 1" in succeed("train", arguments[-1])


def test_a_run_keeps_its_settings_when_its_presets_change(on_vectors, tmp_path, monkeypatch):
    arguments = [*on_vectors, "data=files", "train.optimizer=adamw", f"run_dir={tmp_path}/run"]
    succeed("train", *arguments, "train.max_steps=1")
    before, presets = run_config(arguments), overrides._presets

    def changed(*choice):
        later = {"forest": {"floor": 0.1}, "train": {"momentum": 0.5}, "data": {"flip": True}}
        return OmegaConf.to_container(OmegaConf.merge(presets(*choice), later))

    monkeypatch.setattr(overrides, "_presets", changed)
    assert run_config([*arguments, f"run_dir={tmp_path}/new"]).forest.floor == 0.1
    assert differences(before, run_config(arguments)) == {}
    assert "train.momentum: was 0.9" in refusal("train", *arguments, "train.momentum=0.5")
    assert "Continuing from step 1" in succeed("train", *arguments)


@pytest.mark.parametrize(
    "given",
    [
        "mlp.depth=${forest.trees} forest.trees=${train.epochs} head=mlp",
        "forest.trees=${.depth} data.cache_dir=/a/${experiment}-${forest.trees}",
        "network.dropout.1=0.5 train.momentum=${network.dropout.1}",
        "network.dropout=[0,'${train.momentum}',0] network.loss_weights=${network.dropout}",
        "seed=${oc.select:nothing,4} wandb.project=${oc.env:A_PROJECT}",
    ],
)
def test_interpolations_give_what_omegaconf_makes_of_all_settings(given, monkeypatch):
    parsed = overrides.parse(given.split(), ())
    for project in ("one", "another"):
        monkeypatch.setenv("A_PROJECT", project)
        whole = OmegaConf.merge(Config.defaults(), overrides._presets((), None, 0))
        for each in parsed:
            OmegaConf.update(whole, each.key_or_group, each.value())
        assert overrides.composed(Config, parsed) == OmegaConf.to_container(whole, resolve=True)


def test_a_place_past_the_end_of_a_list_is_refused():
    assert "has 3 values" in refusal("train", "network.dropout.3=0.5")


def test_a_place_in_brackets_is_answered_with_its_spelling():
    assert "as in network.dropout.1=0.5." in refusal("train", "network.dropout[1]=0.5")


def test_pythons_none_is_null():
    config = run_config(["experiment=paper", "train.clip_norm=None", "data.cache_dir=None"])
    assert config.train.clip_norm is config.data.cache_dir is None
    swept = Grid.of(["experiment=paper", "train.clip_norm=None,2"]).configs
    assert [each.train.clip_norm for each in swept] == [None, 2]


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("head=softmax", "forest.trees and forest.depth have no effect"),
        ("forest.scouts=3", "forest.scouts has no effect"),
        ("train.step_factor=0.5", "train.step_factor has no effect"),
        ("head=mlp", None),
        ("--multirun head=forest,softmax", None),
    ],
)
def test_an_override_without_effect_is_named(on_vectors, tmp_path, command, named):
    said = succeed(
        "train", *on_vectors, *command.split(), "train.max_steps=1", f"run_dir={tmp_path}/r"
    )
    assert named in said if named else "no effect" not in said


def test_settings_without_effect_make_no_other_run(on_vectors, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    succeed("train", *on_vectors, "head=softmax", "forest.depth=3")
    assert "already finished" in succeed("train", *on_vectors, "head=softmax", "forest.depth=5")
    folders = {run_config(["head=mlp", f"forest.depth={depth}"]).run_dir for depth in (3, 5)}
    assert len(folders) == 2


def test_a_fair_sweep_makes_a_hold_out_so_its_share_is_not_idle(small):
    sweep = ["--multirun", "sweep=fair", *small, "data.holdout_share=0.25"]
    assert "no effect" not in succeed("plan", *sweep)
