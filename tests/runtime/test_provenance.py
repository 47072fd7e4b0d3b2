"""What a run records about the code that made it."""

import numpy as np
import torch

from dndfnet.runtime import provenance
from dndfnet.runtime.distributed import Ranks


def test_a_package_that_is_not_installed_does_not_stop_a_run(monkeypatch):
    monkeypatch.setattr(provenance, "_PACKAGES", ("never-installed", "numpy"))
    versions = provenance.provenance(Ranks(torch.device("cpu")))["versions"]
    assert versions["never-installed"] == "not installed"
    assert versions["numpy"] == np.__version__
