"""A container's or a session's limit on memory counts, as Slurm's does."""

from functools import partial

import pytest
import torch

from dndfnet.runtime import device

GIB = 2**30
UNLIMITED = 9223372036854771712  # as version 1 says it


@pytest.mark.parametrize(
    ("listing", "files"),
    [
        ("0::/", {"memory.max": GIB}),
        ("0::/user/job", {"user/memory.max": GIB, "user/job/memory.max": "max"}),
        ("0::/user/job", {"user/memory.max": 2 * GIB, "user/job/memory.max": GIB}),
        ("4:memory:/docker/a:b\n1:cpu:/\n0::/", {"memory/memory.limit_in_bytes": GIB}),
        (
            "4:hugetlb,memory:/job",
            {"memory/memory.limit_in_bytes": UNLIMITED, "memory/job/memory.limit_in_bytes": GIB},
        ),
    ],
)
def test_ranks_share_the_least_that_a_cgroup_allows(listing, files, tmp_path, monkeypatch):
    texts = {f"sys/fs/cgroup/{name}": limit for name, limit in files.items()}
    texts |= {"sys/fs/cgroup/other/memory.max": 1, "proc/self/cgroup": listing}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(device, "cgroup_limits", partial(device.cgroup_limits, tmp_path))
    assert device.memory_bytes(torch.device("cpu"), 2) == GIB // 2


def test_a_system_without_cgroups_sets_no_limit(tmp_path):
    assert device.cgroup_limits(tmp_path) == []
