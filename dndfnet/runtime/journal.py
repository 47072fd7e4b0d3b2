"""status.json: what a log of steps cannot say. It has the hours, the warnings and any failure."""

import json
import logging
import os
import time
from contextlib import suppress
from pathlib import Path
from threading import Event, Thread
from typing import Any, Self

from dndfnet.errors import Outage, UserError
from dndfnet.files import as_json, encoded, replacing
from dndfnet.formats import stamp, upgraded

log = logging.getLogger(__name__)

JOURNAL = "status.json"
SECONDS_BETWEEN_BEATS = 30
_MOST_WARNINGS = 10


def read_journal(folder: Path) -> dict[str, Any]:
    """Empty if there is none, as in the first releases."""
    try:
        return upgraded("status", json.loads((folder / JOURNAL).read_bytes()), folder)
    except (OSError, KeyError, TypeError, ValueError):
        return {}


class Journal(logging.Handler):
    """It hears warnings from its entry on, and writes nothing before `begin`.

    A thread keeps the file fresh, so a job that is killed has still counted its hours.
    """

    def __init__(self, folder: Path, gpus: int) -> None:
        super().__init__(logging.WARNING)
        self._folder, self._gpus, self._entered = folder, gpus, time.monotonic()
        self._gpus_a_node = int(os.environ.get("DNDFNET_ALLOCATED_GPUS_A_NODE") or 0)
        allocated = self._gpus_a_node * int(os.environ.get("SLURM_JOB_NUM_NODES") or 1)
        self._idle_gpus = max(allocated - gpus, 0)
        self._stored: dict[str, Any] = {}
        self._warnings: list[str] = []
        self._ended, self._heart = Event(), Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        logging.getLogger("dndfnet").addHandler(self)
        return self

    def begin(self, **facts: Any) -> None:
        empty = {"gpu_hours": 0.0, "idle_gpu_hours": 0.0, "warnings": []}
        self._stored = empty | read_journal(self._folder) | facts
        if self._idle_gpus:
            log.warning(
                f"Slurm allocated {self._gpus + self._idle_gpus} GPUs to this job, which uses "
                f"{self._gpus}. All of them count as spent. To fill the nodes, give sbatch "
                f"--gpus-per-node={self._gpus_a_node}, or a study "
                f"study.gpus_per_node={self._gpus_a_node}."
            )
        self._write("running")
        self._heart.start()

    def emit(self, record: logging.LogRecord) -> None:
        self._warnings = [*self._warnings[-_MOST_WARNINGS:], record.getMessage()]

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        logging.getLogger("dndfnet").removeHandler(self)
        if self._stored and not self._ended.is_set():
            self._ended.set()
            self._heart.join(SECONDS_BETWEEN_BEATS)
            has_failed = isinstance(error, Exception) and not isinstance(error, Outage)
            self._write("failed" if has_failed else "stopped", str(error or ""))

    def _beat(self) -> None:
        while not self._ended.wait(SECONDS_BETWEEN_BEATS):
            self._write("running")

    def _write(self, state: str, error: str = "") -> None:
        hours = (time.monotonic() - self._entered) / 3600
        warnings = [*dict.fromkeys([*self._stored["warnings"], *self._warnings])]
        content = self._stored | {
            **stamp("status"),
            "state": state,
            "error": error,
            "time": time.time(),
            "gpus": self._gpus,
            "gpu_hours": self._stored["gpu_hours"] + hours * (self._gpus + self._idle_gpus),
            "idle_gpu_hours": self._stored["idle_gpu_hours"] + hours * self._idle_gpus,
            "whole_node": self._gpus_a_node if self._idle_gpus else None,
            "warnings": warnings[-_MOST_WARNINGS:],
        }
        # No run may fail for this file's sake.
        with suppress(OSError, UserError), replacing(self._folder / JOURNAL) as file:
            file.write(encoded(as_json(content)))
