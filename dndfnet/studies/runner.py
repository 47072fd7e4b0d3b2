"""Doing what a study wants: all its stages in turn, or as one Slurm job a part of one stage."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from threading import Event

from dndfnet.config.run import Config
from dndfnet.errors import Outage, RunIsBusy, UserError, counted
from dndfnet.files import write_text
from dndfnet.launch.running import say_how_to_score
from dndfnet.launch.settings import eval_config, scoring_of
from dndfnet.runtime.device import has_tf32
from dndfnet.runtime.distributed import Ranks
from dndfnet.studies.fair import FairSweep
from dndfnet.studies.grid import Grid
from dndfnet.studies.plan import Planner
from dndfnet.studies.staged import StagedStudy
from dndfnet.studies.steps import counted_in
from dndfnet.studies.study import WHOLE, Study, names_of

log = logging.getLogger(__name__)


class NotStarted(UserError):
    """A stage lacks the stages before it."""


class NotPaid(NotStarted):
    """Or the budget."""


def begin(study: Study, planner: Planner) -> None:
    """Refuse whatever can be known to fail, and only then write to the folder."""
    if has_stages := isinstance(study, StagedStudy):
        study.check()
    is_planned = has_stages or study.settings.gpu_hours or study.settings.card
    if is_planned and (faults := [*planner.faults(planner.budget())]):
        raise UserError("\n".join(faults))
    study.begin(planner.estimates)


def run_study(study: Study, ranks: Ranks, stop: Event, part: slice = WHOLE) -> bool:
    """False if it was stopped. A failure costs only the stages that wait for that one."""
    if isinstance(study, StagedStudy) and study.stored["tf32"] is None:
        study.stored["tf32"] = has_tf32(ranks.device)
    planner, failures = Planner(study, ranks.size, ranks.device.type == "cpu"), []
    ranks.on_first(partial(begin, study, planner))
    for name in study.file.in_order():
        try:
            if not StageRunner(study, name, planner, ranks, stop).run(part):
                return False
        except Outage:
            raise
        except NotStarted as error:
            log.info(str(error))
        except UserError as error:
            failures.append(str(error))
    if ranks.any(stop.is_set())[0] and _owes_a_report(study, ranks):
        return False
    if isinstance(study, StagedStudy) or not failures:  # or it would be the last command's report
        _conclude(study, ranks)
    if failures:
        raise UserError("\n".join(failures))
    return True


def run_job(study: Study, name: str, ranks: Ranks, stop: Event, part: slice) -> bool:
    """Of a study that has begun, on the ranks of one Slurm job."""
    if isinstance(study, StagedStudy) and study.gpus(name):
        ranks.on_first(partial(study.settle_precision, has_tf32(ranks.device)))
    return StageRunner(study, name, Planner(study), ranks, stop).run(part)


def _owes_a_report(study: Study, ranks: Ranks) -> bool:
    if isinstance(study, StagedStudy):
        return True
    is_fair = isinstance(work := study.work(""), FairSweep)
    return is_fair and ranks.on_first(
        lambda: study.config.evaluate and work.has_ended() and not work.has_failed()
    )


def _conclude(study: Study, ranks: Ranks) -> None:
    if _owes_a_report(study, ranks):
        from dndfnet.studies.reporting import evaluate_study  # which needs matplotlib

        is_staged = isinstance(study, StagedStudy)
        evaluate_study(study, eval_config([]) if is_staged else scoring_of(study.config), ranks)
    elif ranks.on_first(lambda: study.state("") == "finished"):
        say_how_to_score(study.folder)


@dataclass
class StageRunner:
    """The first rank alone reads and writes the study's files, and tells the others what to do."""

    study: Study
    name: str
    planner: Planner
    ranks: Ranks
    stop: Event

    def run(self, part: slice) -> bool:
        """False if it was stopped. `part` is this job's share of the runs."""
        study, name, ranks = self.study, self.name, self.ranks
        tried: set[str] = set()
        faults, scored = [], []
        with self._noting_errors():
            ranks.on_first(self._begin)
            work = ranks.on_first(partial(study.work, name))
            while config := ranks.on_first(partial(self._next, part, tried)):
                if ranks.any(self.stop.is_set())[0]:
                    return False
                log.info(f"\nStage {name}" if name and not tried else "")
                tried.add(config.run_dir)
                try:
                    if not work.perform(config, ranks, self.stop):
                        return False
                    scored.append(config)
                except RunIsBusy:
                    log.info(f"Another job is training {config.run_dir}.")
                except Outage:
                    raise
                except UserError as error:
                    log.warning(f"{config.run_dir} failed, and the other runs go on. {error}")
                    faults.append(f"{config.run_dir}: {error}")
            if scored and not self._score(scored):
                return False
            if faults:
                more = f" So did {counted(len(faults) - 1, 'more run')}; see above." * bool(
                    faults[1:]
                )
                raise UserError(f"{names_of([name])} has failed in {faults[0]}{more}")
        ranks.on_first(self._end)
        return True

    def _begin(self) -> None:
        study, name = self.study, self.name
        if name and study.has_ended(name):
            return
        for each in study.file.lineage(name)[:-1]:
            if not study.has_ended(each):
                raise NotStarted(f"The stage {name} is not started, as {each} has not finished.")
            if study.obstacle(each) or (
                study.work(each).has_failed() and not study.file.stages[each].gate
            ):
                raise NotStarted(f"The stage {name} is not started, as {each} has stopped it.")
        self._require_paid()
        study.work(name).begin()

    def _next(self, part: slice, tried: set[str]) -> Config | None:
        if self.name and self.study.has_ended(self.name):
            return None
        wanted = self.study.work(self.name).wanted(part)
        config = next((each for each in wanted if each.run_dir not in tried), None)
        if config and tried:  # the runs so far have measured the speed
            self._require_paid()
        return config

    def _require_paid(self) -> None:
        if self.study.settings.gpu_hours and (reason := self.planner.budget().objection(self.name)):
            raise NotPaid(reason)

    def _score(self, configs: list[Config]) -> bool:
        """A row's runs are scored while their job has its GPUs."""
        study, ranks, rows = self.study, self.ranks, self.study.file.rows.values()
        if not (isinstance(study, StagedStudy) and any(row.stage == self.name for row in rows)):
            return True
        for config in configs if study.file.stages[self.name].kind == "train" else ():
            if ranks.any(self.stop.is_set())[0]:
                return False
            one = Grid(study.folder / self.name, [config], is_recorded=True)
            if not ranks.on_first(one.has_failed):
                scoring = ranks.on_first(partial(study.scoring, self.name))
                with counted_in(Path(config.run_dir), ranks.size, ranks):
                    replace(scoring, models=[one]).score(ranks)
        return True

    def _end(self) -> None:
        study, name, work = self.study, self.name, self.study.work(self.name)
        if not study.has_ended(name):
            log.info(f"Other jobs have the rest of {names_of([name]).lower()}.")
            return
        if obstacle := study.obstacle(name):
            is_asked_for = isinstance(study, StagedStudy) and study.is_cut_short(name)
            raise (NotStarted if is_asked_for else UserError)(obstacle)
        if work.has_failed() and not study.file.stages[name].gate:
            raise UserError(f"{names_of([name])} has failed. {' '.join(work.failures())}")
        for variant, chosen in work.winners().items() if isinstance(work, FairSweep) else ():
            log.info(f"The best trial of {variant} has {' '.join(chosen) or 'the only settings'}.")

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        """For the status, and for a report that another job writes."""
        note = self.study.note(self.name)
        self.ranks.on_first(partial(note.unlink, missing_ok=True))
        try:
            yield
        except UserError as error:
            is_lasting = isinstance(error, NotPaid) or not isinstance(error, Outage | NotStarted)
            if self.ranks.is_first and self.name and is_lasting:
                with suppress(OSError, UserError):
                    write_text(note, f"{error}\n")
            raise
