"""Which of a study's jobs wait for which, so that study.gpus_at_once holds whatever their lengths.

The plan and the queue both go by this.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dndfnet.studies.race import rivals
from dndfnet.studies.study import Study


class Job(NamedTuple):
    stage: str
    task: int


@dataclass
class _Gpu:
    jobs: list[Job] = field(default_factory=list)
    free_at: float = 0.0


def jobs_in_turn(study: Study, tasks: Mapping[str, Sequence[int]]) -> list[Job]:
    """Stage by stage, but the verdict's two take turns, so that they train seed by seed."""
    jobs = []
    for group in in_groups(study):
        of_the_group = [Job(name, task) for name in group for task in tasks.get(name, ())]
        jobs += sorted(of_the_group, key=lambda job: job.task)
    return jobs


def in_groups(study: Study) -> list[list[str]]:
    """The stages in order, each by itself but for the verdict's two."""
    order, pair = study.file.in_order(), rivals(study)
    if not pair:
        return [[name] for name in order]
    needed = study.file.verdicts_stages
    before = [[name] for name in needed if name not in pair]
    return [*before, pair, *([name] for name in order if name not in needed)]


def waits_for_gpus(
    study: Study, jobs: Sequence[Job], hours: Mapping[str, float]
) -> dict[Job, list[Job]]:
    """For each job, those that have its GPUs before it. `hours` are of one job of each stage.

    It waits for all of them, since Slurm would let it start as soon as the last was cancelled.
    """
    waits: dict[Job, list[Job]] = {job: [] for job in jobs}
    if not study.settings.gpus_at_once:
        return waits
    gpus = [_Gpu() for _ in range(study.settings.gpus_at_once)]
    ends: dict[Job, float] = {}
    for job in jobs:
        gpus.sort(key=lambda gpu: gpu.free_at)
        taken = gpus[: study.gpus(job.stage)]
        waits[job] = [*dict.fromkeys(earlier for gpu in taken for earlier in gpu.jobs)]
        ends[job] = _start(study, job, waits[job], ends) + hours[job.stage]
        for gpu in taken:
            gpu.jobs.append(job)
            gpu.free_at = ends[job]
    return waits


def longest_chain(
    study: Study, waits: Mapping[Job, list[Job]], hours: Mapping[str, float]
) -> float:
    """The hours on the clock, if every job starts as soon as those that it waits for have ended."""
    ends: dict[Job, float] = {}
    for job, earlier in waits.items():
        ends[job] = _start(study, job, earlier, ends) + hours[job.stage]
    return max(ends.values(), default=0.0)


def _start(study: Study, job: Job, waits: Sequence[Job], ends: Mapping[Job, float]) -> float:
    needs = study.needs(job.stage)
    before = [end for other, end in ends.items() if other in waits or other.stage in needs]
    return max(before, default=0.0)
