"""How far a run has come, from its small files: it reads no weights and no data."""

import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dndfnet.config.run import Config
from dndfnet.config.training import TrainConfig
from dndfnet.runtime.identity import Identity
from dndfnet.runtime.journal import SECONDS_BETWEEN_BEATS, read_journal
from dndfnet.runtime.metrics_log import last_logged_step, read_steps
from dndfnet.runtime.run_dir import RunDir, runs_in
from dndfnet.runtime.run_state import run_state

_RECENT_STEPS, _STEPS_TO_TRUST = 100, 5
# After each start, so many steps go to compiling, timing kernels and filling caches.
_SLOW_STEPS = 20
_SECONDS_OF_SILENCE = 10 * SECONDS_BETWEEN_BEATS


def state_in(journal: dict[str, Any]) -> str:
    """One that is running and has fallen silent was killed."""
    is_silent = time.time() - journal["time"] > _SECONDS_OF_SILENCE
    return "stopped" if journal["state"] == "running" and is_silent else journal["state"]


@dataclass(frozen=True)
class Status:
    folder: Path
    config: Config
    state: str  # running, stopped, failed or finished
    step: int
    last_step: int
    steps_per_epoch: int
    hours_left: float | None  # at its recent speed, once it has one
    gpus: int
    gpu_hours: float | None  # spent, over all starts; the first releases did not count them
    idle_gpu_hours: float  # those of them that were allocated to no rank
    scores: dict[str, Any]  # the last row of the log that has held-out errors
    warnings: list[str]

    @classmethod
    def of(cls, folder: Path, wanted: TrainConfig | None = None) -> "Status":
        """Its end is that of its last command, unless another is `wanted`."""
        run = RunDir(folder)
        config, journal = run.read_config(), read_journal(folder)
        train, step = wanted or config.train, last_logged_step(run.metrics_file)
        recent = read_steps(run.metrics_file, [max(1, step)])
        if not journal:
            written = (run.metrics_file if recent else run.config_file).stat().st_mtime
            journal = {"state": "running", "time": written}
        from_log = round(step / recent[-1]["epoch"]) if recent else 1
        steps_per_epoch = journal.get("steps_per_epoch", from_log)
        last_step = min(train.epochs * steps_per_epoch, train.max_steps or sys.maxsize)

        state, hours_left = state_in(journal), None
        if step >= last_step:
            hours_left = 0.0
            if state != "failed" and _has_saved_its_end(run, config, train, last_step):
                state = "finished"
        elif speed := _settled_speed(run, step):
            a_step = journal.get("samples", train.batch_size * steps_per_epoch) / steps_per_epoch
            hours_left = (last_step - step) * a_step / speed / 3600

        period = train.eval_every * steps_per_epoch
        rows = read_steps(run.metrics_file, [max(1, step - step % period), max(1, step)])
        return cls(
            folder=folder,
            config=config,
            state=state,
            step=step,
            last_step=last_step,
            steps_per_epoch=steps_per_epoch,
            hours_left=hours_left,
            gpus=journal.get("gpus", 1),
            gpu_hours=journal.get("gpu_hours"),
            idle_gpu_hours=journal.get("idle_gpu_hours", 0.0),
            scores=next((row for row in reversed(rows) if "held_out_loss" in row), {}),
            warnings=[*filter(None, [*journal.get("warnings", ()), journal.get("error")])],
        )


def _settled_speed(run: RunDir, step: int) -> float | None:
    """Samples a second in its latest steps on as many ranks as now, but for a start's first."""
    starts = run.read_provenance()["starts"] or [{"step": 0}]
    settled: list[int] = []
    end = step
    for start in reversed(starts):
        if start.get("ranks") == starts[-1].get("ranks"):
            settled += range(end, start["step"] + _SLOW_STEPS, -1)[:_RECENT_STEPS]
        end = min(end, start["step"])
    rows = read_steps(run.metrics_file, settled[:_RECENT_STEPS])
    if len(rows) < _STEPS_TO_TRUST:
        return None
    return max(statistics.median(row["images_per_second"] for row in rows), 0.01)


def _has_saved_its_end(run: RunDir, config: Config, train: TrainConfig, last_step: int) -> bool:
    """The log has the last step before the checkpoint does. Its scores show it as well."""
    wanted = Identity(config.model_copy(update={"train": train, "run_dir": str(run.path)}))
    if run_state(wanted, as_recorded=True).state == "finished":
        return True
    return any(run.eval.glob(f"results/step-{last_step:08d}_*"))


def statuses_in(folder: Path) -> list[Status]:
    """Of a run, or of the runs that have begun in a sweep's folder."""
    is_a_run = RunDir(folder).config_file.exists()
    return [*map(Status.of, [folder] if is_a_run else runs_in(folder))]
