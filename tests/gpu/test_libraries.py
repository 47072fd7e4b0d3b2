"""NCCL, and DALI's decoding on the GPU. Without a GPU, the same code runs on CPUs."""

import numpy as np
import pytest
import torch
from PIL import Image

from dndfnet.data.loading import Request, load, try_loader
from dndfnet.data.splits import image_files
from dndfnet.launch.settings import run_config
from dndfnet.runtime.distributed import Ranks, try_collectives
from tests.helpers import ON_A_GPU
from tests.processes import Job

DEVICES = ["cpu", pytest.param("cuda", marks=ON_A_GPU)]


def collectives(kind):
    torch.distributed.init_process_group("nccl" if kind == "cuda" else "gloo")
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    if kind == "cuda":
        torch.cuda.set_device(rank)
    device = torch.device("cuda", rank) if kind == "cuda" else torch.device("cpu")
    ranks = Ranks(device, rank, size, size, are_joined=True)
    try_collectives(ranks)
    return ranks.gather(rank)


@pytest.mark.parametrize("kind", DEVICES)
def test_every_kind_of_collective_works_over_all_the_nodes_gpus(kind):
    size = torch.cuda.device_count() if kind == "cuda" else 2
    assert Job(size, collectives, kind).results() == [[*range(size)]] * size


@pytest.mark.parametrize("kind", DEVICES)
def test_dali_gives_pillows_pixels(kind, tmp_path):
    pytest.importorskip("nvidia.dali")
    colours = np.random.default_rng(0).integers(256, size=(4, 4, 3), dtype=np.uint8)
    Image.fromarray(colours).resize((200, 150)).save(tmp_path / "a.jpg", quality=95)
    images, pixels = image_files([tmp_path]), []
    for loader in ("dali", "torch"):
        data = run_config(["experiment=paper", f"data.loader={loader}", "data.workers=0"]).data
        try_loader(images, data, torch.device(kind))
        requests = [Request(0, np.arange(1))]
        with load(images, requests, data, view="eval", device=torch.device(kind)) as batches:
            pixels.append(next(batches).images.float())
    assert (pixels[0] - pixels[1]).abs().mean() < 2
