"""Copies a run directory to wandb, from a process of its own.

The files are the record and wandb only follows them, so nothing that wandb does, or fails to
do, can hold training up.
"""

import json
import logging
import os
import select
import shutil
import signal
import subprocess
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from dndfnet.config.run import Config
from dndfnet.files import locked
from dndfnet.outages import STOP_SIGNALS
from dndfnet.runtime.metrics_log import rows_of, seek_past, whole_rows
from dndfnet.runtime.run_dir import RunDir

log = logging.getLogger(__name__)

_SECONDS_TO_CONNECT = 15
_SECONDS_TO_FINISH = 60


@contextmanager
def mirrored_to_wandb(run: RunDir, mode: str, steps_per_epoch: int = 1) -> Iterator[None]:
    if mode != "online" and "WANDB_SWEEP_ID" in os.environ:
        log.warning(f"Under wandb.mode={mode}, the wandb agent's sweep hears nothing of this run.")
    if mode == "disabled":
        yield
        return
    log_file = run.path / "wandb.log"
    with log_file.open("ab") as output:
        mirror = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(run.path), mode, str(steps_per_epoch)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            # It must outlive a stop signal to the whole job, to send the last steps.
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS),
        )
    try:
        yield
    finally:
        try:
            mirror.communicate(b"finish\n", timeout=_SECONDS_TO_FINISH)
        except subprocess.TimeoutExpired:
            mirror.kill()
        if mirror.wait():
            log.warning(f"wandb did not get the whole run; {log_file} says why. The run is intact.")


class _ServiceEnded(Exception):
    """wandb's own process unblocks SIGTERM, and so dies of the one that Slurm sends to a job."""


def _start(run: RunDir, config: Config, mode: Any) -> Any:
    import wandb

    of_an_agent = os.environ.get("WANDB_SWEEP_ID") and os.environ.get("WANDB_RUN_ID")
    return wandb.init(
        mode=mode,
        id=of_an_agent or run.own_id(),
        resume="allow" if mode == "online" else None,
        name=run.path.name,
        project=config.wandb.project,
        entity=config.wandb.entity,
        config=config.model_dump(mode="json"),
        dir=run.path,
        settings=wandb.Settings(
            init_timeout=_SECONDS_TO_CONNECT, console="off", disable_git=True, x_disable_meta=True
        ),
    )


def _mirror(run: RunDir, mode: str, steps_per_epoch: int) -> None:
    """Follow metrics.jsonl until standard input says to finish, or closes with the trainer."""
    import wandb

    config, ended = run.read_config(), set(psutil.Process().children())
    earlier_offline_copies = list(run.path.glob("wandb/offline-run-*"))
    try:
        remote = _start(run, config, mode)
    except Exception as error:  # no login, no network, or a refusal by the server
        print(f"Logging offline instead: {error}", flush=True)
        wandb.teardown()
        remote = _start(run, config, "offline")

    # Offline runs cannot resume, so each start writes the whole history anew.
    next_step, service = remote.step, set(psutil.Process().children()) - ended
    with run.metrics_file.open("rb") as metrics:

        def send(rows: Iterable[dict[str, Any]]) -> None:
            for row in rows:
                wanted = row["step"] % config.wandb.every_steps == 0 or "held_out_loss" in row
                if wanted and row["step"] >= next_step:
                    remote.log(_as_numbers(row), step=row["step"], commit=True)

        # Of the history, only the rows that may be wanted are read.
        last, periods = seek_past(metrics, sys.maxsize), (config.wandb.every_steps, steps_per_epoch)
        earlier = {step for n in periods for step in range(next_step // n * n or n, last, n)}
        metrics.seek(0)
        send(rows_of(metrics, sorted(earlier)))
        metrics.seek(0)
        seek_past(metrics, last - 1)
        finishing = False
        while not finishing:
            finishing = bool(select.select([sys.stdin], [], [], 1)[0])
            if not all(each.is_running() and each.status() != "zombie" for each in service):
                raise _ServiceEnded
            send(whole_rows(metrics))
    if (run.eval / "report.json").exists():
        _send_report(run, remote)
    folder = Path(remote.dir).parent
    remote.finish()
    for copy in earlier_offline_copies:
        if not copy.samefile(folder):
            shutil.rmtree(copy)


def _as_numbers(row: dict[str, Any]) -> dict[str, Any]:
    """wandb plots numbers and not lists, so each level of a tree gets a key of its own."""
    numbers = {key: value for key, value in row.items() if not isinstance(value, list)}
    for key in row:
        if "_by_level/" in key:
            numbers |= {f"{key}.{level}": value for level, value in enumerate(row[key])}
    return numbers


def _send_report(run: RunDir, remote: Any) -> None:
    import wandb

    report = json.loads((run.eval / "report.json").read_bytes())
    keys = ("verdict", "images", "crops", "split", "top1_error", "top5_error")
    summary = {key: report[key] for key in keys} | {"step": report["runs"][0]["training"]["step"]}
    summary["cautions"] = " ".join(report.get("cautions", ()))  # older verdicts include them
    for name, records in json.loads((run.eval / "tables.json").read_bytes())["tables"].items():
        rows = [list(record.values()) for record in records]
        summary[f"tables/{name}"] = wandb.Table(list(records[0]), rows)
    for figure in sorted(run.eval.glob("figures/*.png")):
        summary[f"figures/{figure.stem}"] = wandb.Image(str(figure))
    # In the summary, not the history, where it would use up a step that training may yet take.
    remote.summary.update({f"eval/{key}": value for key, value in summary.items()})


if __name__ == "__main__":
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    directory = RunDir(sys.argv[1])
    # One at a time: eval.py may be run while training goes on.
    with locked(directory.path / ".wandb.lock", _SECONDS_TO_CONNECT):
        try:
            _mirror(directory, sys.argv[2], int(sys.argv[3]))
        except Exception:
            if sys.argv[4:]:
                raise
            traceback.print_exc()
            # Once more, and afresh: wandb cannot replace its process within this one.
            os.environ.pop("WANDB_SERVICE", None)
            os.execv(sys.executable, [*sys.orig_argv, "again"])
