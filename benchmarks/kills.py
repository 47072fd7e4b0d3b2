"""Kill a run at random moments, finish it, and compare it with one that was left alone."""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from subprocess import Popen

from benchmarks.runs import largest_differences, start_training, train_to_the_end
from dndfnet.files import PARTIAL_SUFFIX
from dndfnet.runtime.run_dir import RunDir

# The demo's GoogLeNet★, with batch norm, dropout, flips, drawn trees and online leaves.
OVERRIDES = [
    "device=cpu",
    "data.train_per_class=4",
    "data.val_per_class=1",
    "data.flip=true",
    "data.workers=1",
    "forest.trees=3",
    "forest.trees_per_step=one",
    "forest.inputs_per=node",
    "forest.online_refresh=30",
    "train.epochs=1000",
    "train.batch_size=12",
    "train.micro_batch_size=5",
    "train.lr=0.005",
    "train.eval_train_images=0",
    "checkpoint.every_steps=2",
]
MOMENTS = [
    ("a save", signal.SIGKILL),
    ("training", signal.SIGTERM),
    ("training", signal.SIGKILL),
    ("a save", signal.SIGUSR1),
    ("start-up", signal.SIGKILL),
]


def wait_for(condition: Callable[[], bool], processes: Sequence[Popen[bytes]]) -> None:
    while not condition():
        if any(process.poll() is not None for process in processes):
            sys.exit("The run ended before it could be killed.")
        time.sleep(0.002)


def logged_steps(run: RunDir) -> int:
    return run.metrics_file.read_bytes().count(b"\n") if run.metrics_file.exists() else 0


def interrupt(
    run: RunDir, overrides: list[str], ranks: int, moment: str, how: signal.Signals
) -> str:
    def partial_files() -> list[Path]:
        return list(run.checkpoints.glob(f".*{PARTIAL_SUFFIX}"))

    furthest = logged_steps(run) + random.randint(1, 3)
    processes = start_training([*overrides, f"run_dir={run.path}"], ranks)
    if moment == "start-up":
        time.sleep(random.uniform(0, 6))
    else:
        wait_for(lambda: logged_steps(run) >= furthest, processes)
        if moment == "a save":
            wait_for(lambda: bool(partial_files()), processes)
        time.sleep(random.uniform(0, 0.03 if moment == "a save" else 0.5))
    # SIGKILL goes to one rank, and the others must notice; the rest go to every process.
    for process in [random.choice(processes)] if how == signal.SIGKILL else processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, how)
    if moment == "start-up":  # nobody has met it yet, so the launcher would end the others
        for process in processes:
            process.kill()
    statuses = [process.wait(timeout=300) for process in processes]
    return f"{how.name} during {moment}, after step {logged_steps(run)}: exit {statuses}" + (
        ", leaving half a checkpoint" if partial_files() else ""
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("overrides", nargs="*", help="of train.py")
    arguments = parser.parse_args()
    overrides = [*OVERRIDES, *arguments.overrides]
    with tempfile.TemporaryDirectory() as folder:
        killed, calm = Path(folder, "killed"), Path(folder, "calm")
        for moment, how in islice(cycle(MOMENTS), arguments.kills):
            print(interrupt(RunDir(killed), overrides, arguments.ranks, moment, how), flush=True)
        steps = logged_steps(RunDir(killed)) + 2
        for run in (killed, calm):
            ending = [f"run_dir={run}", f"train.max_steps={steps}"]
            train_to_the_end([*overrides, *ending], arguments.ranks)
        gaps = largest_differences(killed, calm)
    if any(gaps.values()):
        sys.exit(f"The runs differ after {steps} steps: {gaps}")
    print(f"Equal bit for bit after {steps} steps: {', '.join(gaps)}")


if __name__ == "__main__":
    main()
