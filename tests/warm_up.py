"""Imported by the fork server, so that its hundreds of children need not each do this."""

import gc

import timm  # noqa: F401
import torch
from numba.core.registry import cpu_target

import dndfnet.forest.kernels.cpu
import dndfnet.studies.reporting
import dndfnet.studies.runner  # noqa: F401
import tests.processes  # noqa: F401
from dndfnet.launch.settings import run_config

cpu_target.target_context.refresh()
torch.empty(1, device="meta").normal_()
for presets in ([], ["experiment=probe"], ["experiment=paper"]):
    run_config([*presets, "data.root=none", "run_dir=none"])
gc.freeze()
