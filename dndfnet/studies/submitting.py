"""Handing a study's stages to Slurm, as jobs that wait for each other.

Nothing is stored about the jobs. Their names say whose they are, so the queue is the only record.
"""

import hashlib
import logging
import os
import re
import shlex
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from dndfnet.errors import UserError
from dndfnet.files import locked
from dndfnet.studies.budget import Budget
from dndfnet.studies.fair import FairSweep
from dndfnet.studies.plan import Planner, Resources
from dndfnet.studies.runner import begin
from dndfnet.studies.schedule import Job, jobs_in_turn, waits_for_gpus
from dndfnet.studies.staged import StagedStudy

log = logging.getLogger(__name__)

_REPORT = "report"
_SECONDS_TO_END = 120
_CLUSTERS = "--clusters", "--cluster"
_OUR_FLAGS = "--nodes", "--ntasks", "--gpus", "--gres", "--array", "--dependency", "--job-name"
# What a job that submits, or torch in this process, has set for itself alone.
_NOT_INHERITED = re.compile(
    r"SLURM_(?!CONF$|CONF_SERVER$|JWT$|WAIT$).*|(SLURMD|SRUN|SQUEUE|TORCHELASTIC|PMI|PMIX)_.*|"
    r"(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
)
_SET_BY_A_JOB = "TMPDIR", "OMP_NUM_THREADS", "MASTER_ADDR", "MASTER_PORT", "TORCHINDUCTOR_CACHE_DIR"


class _Queued(NamedTuple):
    id: str
    task: int
    state: str


def submit(
    arguments: Sequence[str], scripts: str, flags: Sequence[str], environment: Mapping[str, str]
) -> None:
    """Whatever is neither done nor in the queue, and last a job that writes the report.

    `environment` is the command's own, from before any library added to it.
    """
    if short := [flag for flag in flags if not flag.startswith("--")]:
        raise UserError(f"Give sbatch's {short[0]} in its long form, as in --partition=gpu.")
    if ours := [flag for flag in flags if flag.startswith(_OUR_FLAGS)]:
        raise UserError(
            f"Each stage sizes its own jobs, so leave out {ours[0]}. study.gpus, "
            "study.gpus_per_node and study.gpu_type describe your cluster."
        )
    study = StagedStudy.of(arguments)
    begin(study, planner := Planner(study))
    budget = planner.budget()
    log.info(f"{planner.text(budget)}\n")
    (study.folder / "logs").mkdir(exist_ok=True)
    with locked(study.folder / "logs" / ".lock"):
        queue = _Queue(study, flags, environment)
        if obstacle := next(filter(None, map(study.obstacle, study.file.in_order())), None):
            raise UserError(obstacle)
        for name, tasks, earlier in _submissions(study, budget):
            jobs = study.file.stages[name].jobs
            script = [f"{scripts}/stage.sh", str(study.folder), name, str(jobs)]
            waits = ["afterok", *study.needs(name)]
            queue.ensure(name, tasks, waits, planner.resources(name, budget), script, earlier)
        script = [f"{scripts}/stage.sh", str(study.folder), _REPORT, study.config.device]
        queue.ensure(_REPORT, [0], ["afterany", *study.file.stages], Resources.of(study, 1), script)
    log.info(f"\nTo see how it goes: dndfnet-status {shlex.quote(str(study.folder))}")


def _submissions(study: StagedStudy, budget: Budget) -> Iterator[tuple[str, list[int], list[Job]]]:
    """For each call of sbatch: a stage, its tasks, and the jobs whose GPUs they take over."""
    wanted = budget.paid().keys() - budget.ended
    tasks = {name: _tasks(study, name) for name in study.file.in_order() if name in wanted}
    if not study.settings.gpus_at_once:
        for name, of_the_stage in tasks.items():
            yield name, of_the_stage, []
        return
    waits = waits_for_gpus(study, jobs_in_turn(study, tasks), budget.hours_of_a_job("middle"))
    for job, earlier in waits.items():
        yield job.stage, [job.task], earlier


def _tasks(study: StagedStudy, name: str) -> list[int]:
    """Those of the stage's jobs that have something to do."""
    stage, work = study.file.stages[name], study.work(name)
    is_unknown = isinstance(work, FairSweep) and not work.search()
    if is_unknown or (stage.tuned_by and not study.has_ended(stage.tuned_by)):
        return [*range(stage.jobs)]
    return [job for job in range(stage.jobs) if work.wanted(slice(job, None, stage.jobs))] or [0]


class _Queue:
    def __init__(
        self, study: StagedStudy, flags: Sequence[str], environment: Mapping[str, str]
    ) -> None:
        self._study, self._flags = study, flags
        of_this_job = _SET_BY_A_JOB if "SLURM_JOB_ID" in environment else ()
        self._environment = {
            key: value
            for key, value in environment.items()
            if not (_NOT_INHERITED.fullmatch(key) or key in of_this_job)
        }
        # Every command must ask the cluster that the jobs go to.
        self._clusters = [flag for flag in flags if flag.partition("=")[0] in _CLUSTERS]
        if not self._clusters and (
            cluster := environment.get("SBATCH_CLUSTERS") or environment.get("SLURM_CLUSTERS")
        ):
            self._clusters = [f"--clusters={cluster}"]
        if any("," in flag for flag in self._clusters):
            raise UserError("A study's jobs wait for each other, so name only one cluster.")
        self._tag = hashlib.sha256(os.fsencode(study.folder.resolve())).hexdigest()[:8]
        self._renewed: set[str] = set()
        self._jobs = self._listed()
        self._found = {job for jobs in self._jobs.values() for job in jobs}

    def ensure(
        self,
        name: str,
        tasks: list[int],
        waits: list[str],
        size: Resources,
        script: list[str],
        earlier: Sequence[Job] = (),
    ) -> None:
        """`waits` has the kind of dependency, and then the stages. `earlier` jobs need only end."""
        how, *needs = waits
        jobs = self._jobs[name]
        stale = [job for job in jobs if job.state == "PENDING" and job in self._found]
        if stale and self._renewed & {*needs}:
            self._slurm("scancel", *(job.id for job in stale))  # they wait for jobs that have gone
            jobs[:] = [job for job in jobs if job not in stale]
        if not (missing := sorted({*tasks} - {job.task for job in jobs})):
            log.info(f"{self._named(name, tasks)} is in the queue already.")
            return
        stage = self._study.file.stages.get(name)
        is_an_array = bool(stage and stage.jobs > 1)
        logs = str(self._study.folder / "logs").replace("%", "%%")
        ours = [f"--job-name={name}.{self._tag}", "--kill-on-invalid-dep=yes"]
        ours.append(f"--output={logs}/{name}-{'%A_%a' if is_an_array else '%j'}.out")
        if is_an_array:
            ours.append(f"--array={','.join(map(str, missing))}")
        dependencies = [(how, [job.id for each in needs for job in self._jobs[each]])]
        if stage and size.gpus_a_node:
            dependencies.append(("afterany", self._holding_gpus(earlier)))
        if spelt := [":".join([kind, *numbers]) for kind, numbers in dependencies if numbers]:
            ours.append(f"--dependency={','.join(spelt)}")
        given = [*self._flags, *shlex.split(stage.sbatch if stage else "")]
        if not size.gpus_a_node:  # Slurm refuses these without a GPU
            given = [flag for flag in given if "-per-gpu" not in flag]
        flags = [*ours, *self._sizes(size, given), *given]
        try:
            number = self._slurm("sbatch", "--parsable", *flags, *script).strip().partition(";")[0]
        except UserError as error:
            if size.gpus_a_node:
                raise
            hint = f"It asks for no GPU; stages.{name}.sbatch=--partition=NAME sends it elsewhere."
            raise UserError(f"The stage {name} was refused. {hint}\n{error}") from error
        jobs += [_Queued(f"{number}_{n}" if is_an_array else number, n, "PENDING") for n in missing]
        self._renewed.add(name)
        self._study.note(name).unlink(missing_ok=True)
        log.info(f"{self._named(name, tasks)} is submitted as job {number}.")

    def _named(self, name: str, tasks: list[int]) -> str:
        stage = self._study.file.stages.get(name)
        is_a_part = stage and stage.jobs > 1 and len(tasks) == 1
        return f"Job {tasks[0]} of {name}" if is_a_part else name

    def _holding_gpus(self, earlier: Sequence[Job]) -> list[str]:
        """Those jobs, and any that were queued before, since they follow another schedule."""
        if not self._study.settings.gpus_at_once:
            return []
        return [
            job.id
            for name in self._study.file.stages
            for job in self._jobs[name]
            if job in self._found or Job(name, job.task) in earlier
        ]

    def _sizes(self, size: Resources, given: Sequence[str]) -> list[str]:
        """stage.sh asks for nothing itself, so these are all of a job's resources."""
        gpus, kind = size.gpus_a_node, self._study.settings.gpu_type
        sizes = [
            f"--nodes={size.nodes}",
            f"--ntasks-per-node={gpus or 1}",
            f"--time={size.hours}:00:00",
        ]
        if gpus and self._study.config.device != "cpu":
            sizes.append(f"--gpus-per-node={f'{kind}:{gpus}' if kind else gpus}")
        # Slurm refuses these beside --mem-per-cpu or --cpus-per-gpu, which a site may demand.
        for start, flag in {
            "--mem": f"--mem={size.gb_a_node}G",
            "--cpus": f"--cpus-per-task={size.cpus_a_rank}",
        }.items():
            if not any(theirs.startswith(start) for theirs in given):
                sizes.append(flag)
        return sizes

    def _listed(self) -> dict[str, list[_Queued]]:
        """A job that is ending may be cancelled or about to come back, so it is waited for."""
        names = [*self._study.file.stages, _REPORT]
        ours = f"--name={','.join(f'{name}.{self._tag}' for name in names)}"
        for _ in range(_SECONDS_TO_END):
            listing = self._slurm(
                "squeue", "--all", "--array", "--noheader", ours, "--format=%j %i %T"
            )
            if " COMPLETING" not in listing:
                jobs: dict[str, list[_Queued]] = {name: [] for name in names}
                lines = (each for each in listing.splitlines() if not each.startswith("CLUSTER:"))
                for name, number, state in filter(None, map(str.split, lines)):
                    task = int(number.partition("_")[2] or 0)
                    jobs[name.partition(".")[0]].append(_Queued(number, task, state))
                return jobs
            time.sleep(1)
        raise UserError("A job of this study is still ending. Try again when it has gone.")

    def _slurm(self, program: str, *arguments: str) -> str:
        command = [program, *self._clusters, *arguments]
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, env=self._environment, check=False
            )
        except FileNotFoundError:
            raise UserError(f"There is no {program}. Without Slurm, use train.py.") from None
        if done.returncode:
            raise UserError(
                f"{done.stderr.strip()}\nOnce that is put right, the same command goes on."
            )
        return done.stdout
