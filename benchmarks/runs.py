"""Starting real training processes, and comparing the runs that they leave."""

import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dndfnet.runtime.checkpoints import list_checkpoints
from dndfnet.runtime.metrics_log import read_metrics
from dndfnet.runtime.run_dir import RunDir

REPOSITORY = Path(__file__).resolve().parents[1]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rank_environments(ranks: int) -> list[dict[str, str]]:
    """What torchrun would tell each process."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [meeting | {"RANK": str(rank), "WORLD_SIZE": str(ranks)} for rank in range(ranks)]


def start_training(overrides: Sequence[str], ranks: int = 1) -> list[subprocess.Popen[bytes]]:
    """Each rank leads a process group of its own, which its loader workers join."""
    return [
        subprocess.Popen(
            [sys.executable, REPOSITORY / "train.py", *overrides, "wandb.mode=disabled"],
            env=os.environ | {"OMP_NUM_THREADS": "1"} | environment,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        for environment in rank_environments(ranks)
    ]


def train_to_the_end(overrides: Sequence[str], ranks: int = 1) -> None:
    if any([process.wait() for process in start_training(overrides, ranks)]):  # noqa: C419
        sys.exit("Training failed.")


def largest_differences(run: Path, expected: Path) -> dict[str, float]:
    """For each kind of value, the largest difference as a share of its tensor's largest entry."""
    folders = RunDir(run), RunDir(expected)
    ours, theirs = ([*read_metrics(folder.metrics_file)] for folder in folders)
    if [row["step"] for row in ours] != [row["step"] for row in theirs]:
        sys.exit(f"The logs of {run} and {expected} do not hold the same steps.")
    gaps = {
        "losses": max(abs(a["loss"] / b["loss"] - 1) for a, b in zip(ours, theirs, strict=True))
    }
    first, second = (np.load(list_checkpoints(folder.checkpoints)[-1]) for folder in folders)
    for name in set(second) - {"header.json"}:
        kind = "leaves" if name.endswith(".leaves") else name.partition("/")[0]
        kind = {"network": "weights", "online": "class counts"}.get(kind, kind)
        a, b = first[name].astype(np.float64), second[name].astype(np.float64)
        gaps[kind] = max(gaps.get(kind, 0), np.abs(a - b).max() / (np.abs(b).max() or 1))
    return dict(sorted(gaps.items()))
