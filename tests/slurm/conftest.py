import os
import subprocess
import sys

import pytest

pytest.register_assert_rewrite("tests.slurm.harness")

from tests.slurm.harness import HERE, Cluster, fresh_clone  # noqa: E402


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """It ends when the relay's input closes, so it cannot outlive even a killed pytest."""
    errors = tmp_path_factory.mktemp("cluster") / "errors"
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("DNDFNET_", "MASTER_", "OMP_"))
    }
    command = ["bash", HERE / "cluster.sh", sys.executable, HERE / "relay.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        errors.open("w") as stderr,
        subprocess.Popen(command, env=inherited, stderr=stderr, **pipes) as relay,
    ):
        if relay.stdout.readline() != "ready\n":
            give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
            give_up(errors.read_text().strip())
        yield Cluster(relay)


@pytest.fixture
def clone(tmp_path):
    return fresh_clone(tmp_path)
