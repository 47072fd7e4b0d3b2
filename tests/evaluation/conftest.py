import shutil

import pytest

from tests.helpers import succeed


@pytest.fixture(scope="session")
def trained(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    for name, overrides in {
        "forest": ["checkpoint.every_steps=3", "forest.inputs_per=node"],
        "reseeded": ["seed=1", "forest.inputs_per=node", "train.micro_batch_size=1"],
        "softmax": ["head=softmax", "network.predict=last"],
    }.items():
        succeed("train", *small, *overrides, f"run_dir={folder / name}")
    return folder


@pytest.fixture
def runs(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "runs")
