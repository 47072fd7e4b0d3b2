"""Kill a run or close its console, finish it, and compare it with one that was left alone."""

import argparse
import os
import pty
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from subprocess import Popen

from benchmarks.runs import (
    REPOSITORY,
    largest_differences,
    rank_environments,
    start_training,
    train_to_the_end,
)
from dndfnet.cli.command import STOPPED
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
    "train.eval_every=1",
    "train.eval_train_images=0",
    "checkpoint.every_steps=2",
]
STEPS_TO_PRINT = 5  # an epoch's line comes within so many
PIPE, TERMINAL, DISOWNED = "its pipe", "its terminal", "a disowned job's terminal"
# The signal that follows. A job's own terminal sends it SIGHUP by closing.
CONSOLES = [(PIPE, signal.SIGINT), (TERMINAL, None), (DISOWNED, signal.SIGTERM)]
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


def start_on(console: str, overrides: list[str], rank: dict[str, str]) -> tuple[Popen[bytes], int]:
    """Gives the process, and the end of its console that a reader holds."""
    reader, writer = os.pipe() if console == PIPE else pty.openpty()
    process = Popen(
        [sys.executable, REPOSITORY / "train.py", *overrides, "wandb.mode=disabled"],
        env=os.environ | {"OMP_NUM_THREADS": "1"} | rank,
        stdout=writer,
        stderr=writer,
        preexec_fn=partial(os.login_tty, writer) if console == TERMINAL else os.setsid,
    )
    os.close(writer)
    os.set_blocking(reader, False)
    return process, reader


def close_console(
    run: RunDir, overrides: list[str], ranks: int, console: str, how: signal.Signals | None
) -> str:
    overrides = [*overrides, f"run_dir={run.path}"]
    furthest = logged_steps(run) + random.randint(1, 3)
    started = [start_on(console, overrides, rank) for rank in rank_environments(ranks)]
    processes, readers = zip(*started, strict=True)

    def is_far_enough() -> bool:
        for reader in readers:  # or the run would wait for room to print
            with suppress(OSError):
                os.read(reader, 1 << 16)
        return logged_steps(run) >= furthest

    wait_for(is_far_enough, processes)
    for reader in readers:
        os.close(reader)
    closed_at = logged_steps(run)
    if console == DISOWNED:
        wait_for(lambda: logged_steps(run) >= closed_at + STEPS_TO_PRINT, processes)
    if how:
        for process in processes:
            os.killpg(process.pid, how)
    statuses = [process.wait(timeout=300) for process in processes]
    outcome = (
        f"Closed {console} after step {closed_at}, then {(how or signal.SIGHUP).name}: "
        f"exit {statuses} after step {logged_steps(run)}"
    )
    if set(statuses) != {STOPPED}:
        sys.exit(f"{outcome}, so it was not saved.")
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("overrides", nargs="*", help="of train.py")
    arguments = parser.parse_args()
    overrides = [*OVERRIDES, *arguments.overrides]
    with tempfile.TemporaryDirectory() as folder:
        killed, calm = Path(folder, "killed"), Path(folder, "calm")
        for console, then in CONSOLES:
            outcome = close_console(RunDir(killed), overrides, arguments.ranks, console, then)
            print(outcome, flush=True)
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
