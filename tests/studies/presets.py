"""A fixture that changes the presets and table2.yaml, as a later release may."""

import shutil

import pytest
from omegaconf import OmegaConf

from dndfnet.config import overrides

LATER_PAPER = {
    "backbone": {"width": 0.5, "lr_multiplier": 0.3},
    "forest": {"lr_multiplier": 9.0, "level_gain": 1.5, "max_norm": 3.0, "catch_up_steps": 1},
    "softmax": {"lr_multiplier": 0.1},
    "train": {"lr": 0.2, "weight_decay": 0.01},
}
LATER_TABLE_2 = {
    "settings": "train.momentum=0.5",
    "stages": {"later": {"like": "forest", "settings": "forest.trees=1"}},
    "rows": {"Later": {"stage": "later"}},
}


@pytest.fixture
def change_presets(tmp_path_factory, monkeypatch):
    """Gives a function that makes the change, in a copy of conf/ that is in use from the start."""
    conf = shutil.copytree(overrides.CONF, tmp_path_factory.mktemp("presets") / "conf").resolve()
    for module in ("config.overrides", "launch.continuing", "studies.study_file"):
        monkeypatch.setattr(f"dndfnet.{module}.CONF", conf)

    def change():
        for name, later in {"experiment/paper": LATER_PAPER, "study/table2": LATER_TABLE_2}.items():
            file = conf / f"{name}.yaml"
            merged = OmegaConf.merge(OmegaConf.load(file), later)
            file.write_text(f"# @package _global_\n{OmegaConf.to_yaml(merged)}")
        overrides._presets.cache_clear()

    yield change
    overrides._presets.cache_clear()
