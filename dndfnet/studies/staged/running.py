"""Running a study's stages in turn, or as one Slurm job a part of one stage."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import Event

from dndfnet.data.checks.survey import describe, in_both
from dndfnet.data.packs.writing import write_pack
from dndfnet.data.splits import open_everything
from dndfnet.errors import Outage, UserError
from dndfnet.files import write_text
from dndfnet.planning.preflight import open_samples
from dndfnet.runtime.distributed import Ranks, join_ranks
from dndfnet.runtime.journal import Journal
from dndfnet.studies.grid import WHOLE
from dndfnet.studies.staged import pilot
from dndfnet.studies.staged.budget import Budget
from dndfnet.studies.staged.report import evaluate_study, side_of
from dndfnet.studies.staged.study import StagedStudy, of_stage
from dndfnet.studies.sweep_dir import SweepDir
from dndfnet.studies.training import train_fairly
from dndfnet.training.trainer import train

log = logging.getLogger(__name__)


class NotStarted(UserError):
    """A stage lacks the budget, or the stages before it."""


def begin(study: StagedStudy, budget: Budget) -> None:
    """Refuse whatever can be known to fail, and only then write to the folder."""
    study.check()
    samples = open_samples(study.config.data, staged=False)
    for name in filter(study.jobs_left, study.file.in_order()):
        if (data := study.configs(name)[0].data).holdout_per_class:  # which may be too large
            with of_stage(name):
                open_samples(data, staged=False)
    if faults := [*budget.faults()]:
        raise UserError("\n".join(faults))
    study.save(" ".join(each.fingerprint for each in samples))
    for name in study.file.stages:  # each gets another try, so what halted it is past
        study.note(name).unlink(missing_ok=True)


def run_study(study: StagedStudy, ranks: Ranks, stop: Event) -> bool:
    """False if it was stopped. A failure costs only the stages that wait for that one."""
    budget, failures = Budget(study, ranks), []
    ranks.on_first(partial(begin, study, budget))
    for name in study.file.in_order():
        try:
            if not run_stage(study, name, WHOLE, ranks, stop, budget):
                return False
        except Outage:
            raise
        except NotStarted as error:
            log.info(str(error))
        except UserError as error:
            log.warning(f"The stage {name} has failed.")
            failures.append(str(error))
    evaluate_study(study, None, ranks)
    if failures:
        raise UserError("\n".join(failures))
    return True


def run_job(folder: Path, name: str, part: slice, stop: Event) -> bool:
    """Of a study that has begun, on the ranks of one Slurm job."""
    if not (study := StagedStudy.open(folder)) or name not in study.file.stages:
        raise UserError(f"{folder} holds no study with a stage {name}.")
    config = study.configs(name)[0]
    device = config.device if study.gpus(name) else "cpu"
    with join_ranks(device, config.cluster.timeout_minutes) as ranks:
        return run_stage(study, name, part, ranks, stop, Budget(study))


def run_stage(
    study: StagedStudy, name: str, part: slice, ranks: Ranks, stop: Event, budget: Budget
) -> bool:
    """False if it was stopped. `part` picks from the stage's jobs."""
    stage = study.file.stages[name]
    jobs = sorted({*range(stage.jobs)[part]} & {*ranks.on_first(partial(study.jobs_left, name))})
    if ranks.any(stop.is_set())[0]:
        return False
    with _noting_errors(study.note(name), ranks):
        if jobs:
            ranks.on_first(partial(_require_its_turn, study, name, budget))
            log.info(f"\nStage {name}")
        for job in jobs:
            if not _KINDS[stage.kind](study, name, job, ranks, stop):
                return False
            ranks.on_first(partial(write_text, study.mark(name, job), ""))
    if closed := ranks.on_first(partial(study.closed_gate, name)):
        raise UserError(closed)
    return True


@contextmanager
def _noting_errors(note: Path, ranks: Ranks) -> Iterator[None]:
    ranks.on_first(partial(note.unlink, missing_ok=True))
    try:
        yield
    except UserError as error:
        if ranks.is_first and not isinstance(error, Outage):
            with suppress(OSError, UserError):
                write_text(note, f"{error}\n")
        raise


def _require_its_turn(study: StagedStudy, name: str, budget: Budget) -> None:
    for each in study.file.lineage(name)[:-1]:
        if study.jobs_left(each):
            raise NotStarted(f"The stage {name} is not started, as {each} has not finished.")
        if study.closed_gate(each):
            raise NotStarted(f"The stage {name} is not started, as {each} has stopped the study.")
    if reason := budget.objection(name):
        raise NotStarted(reason)


@contextmanager
def _counted(folder: Path, gpus: int, ranks: Ranks) -> Iterator[None]:
    """Training keeps a journal of its own."""
    with Journal(folder, gpus) as journal:
        ranks.on_first(journal.begin)
        yield


def _pack(study: StagedStudy, name: str, _job: int, ranks: Ranks, _stop: Event) -> bool:
    def check_and_pack() -> None:
        data = study.configs(name)[0].data.model_copy(update={"stage_dir": None})
        splits = open_everything(data)
        for split, images in splits.items():
            log.info("\n".join(describe(split, images)))
        if {"train", "val"} <= splits.keys() and (
            copies := in_both(splits["train"], splits["val"], data.cache_dir)
        ):
            log.warning(f"{len(copies):,} validation images are also training images.")
        if not any(images.pixels for images in splits.values()):  # or they are decoded already
            records = write_pack(data, study.pack(name)).manifest.parts.values()
            if count := sum(len(record.unreadable) for record in records):
                log.warning(f"{count:,} images are unreadable. `dndfnet-data check` names them.")

    with _counted(study.folder / name, min(study.gpus(name), ranks.size), ranks):
        ranks.on_first(check_and_pack)
    return True


def _tune(study: StagedStudy, name: str, job: int, ranks: Ranks, stop: Event) -> bool:
    def conclude() -> None:
        if (sweep := SweepDir.open(study.folder / name)) and pilot.is_over(sweep):
            study.record_pilot(name, pilot.outcome_of(sweep, stage.gate))

    stage = study.file.stages[name]
    share = ranks.on_first(partial(study.sweep, name, slice(job, None, stage.jobs)))
    try:
        if not train_fairly(share, ranks, stop):
            return False
    except Outage:
        raise
    except UserError:
        # That no trial of a head has learnt is a result, which is for the gate to judge.
        sweep = ranks.on_first(partial(SweepDir.open, study.folder / name))
        if not (sweep and ranks.on_first(partial(pilot.has_a_dead_head, sweep))):
            raise
    ranks.on_first(conclude)
    return True


def _train(study: StagedStudy, name: str, job: int, ranks: Ranks, stop: Event) -> bool:
    if not train(ranks.on_first(partial(study.configs, name))[job], ranks, stop):
        return False
    if any(row.stage == name for row in study.file.rows.values()):  # while it has its GPUs
        return not ranks.any(stop.is_set())[0] and _score(study, name, job, ranks, stop)
    return True


def _score(study: StagedStudy, name: str, _job: int, ranks: Ranks, _stop: Event) -> bool:
    with _counted(study.folder / name, ranks.size, ranks):
        side_of(study, name, ranks)
    return True


_KINDS: dict[str, Callable[[StagedStudy, str, int, Ranks, Event], bool]] = {
    "pack": _pack,
    "tune": _tune,
    "train": _train,
    "score": _score,
}
