"""Doing what a study wants: all its stages in turn, or as one Slurm job a part of one stage."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from threading import Event

from dndfnet.config.run import Config
from dndfnet.errors import Outage, RunIsBusy, UserError, counted
from dndfnet.inference.origin import identity_of, training_samples
from dndfnet.launch.running import say_how_to_score
from dndfnet.runtime.device import has_tf32
from dndfnet.runtime.distributed import Ranks
from dndfnet.runtime.identity import Identity
from dndfnet.runtime.run_dir import RunDir, runs_in
from dndfnet.runtime.run_state import require_unchanged_inputs, trained_identity
from dndfnet.studies.plan import Planner
from dndfnet.studies.schedule import in_groups
from dndfnet.studies.steps import counted_in
from dndfnet.studies.study import WHOLE, Study, names_of

log = logging.getLogger(__name__)


class NotStarted(UserError):
    """A stage lacks the stages before it."""


class NotPaid(NotStarted):
    """A stage lacks the budget."""


def begin(study: Study, planner: Planner) -> None:
    """Refuse whatever can be known to fail, and only then write to the folder."""
    study.check()
    if study.is_planned and (faults := [*planner.faults(planner.budget())]):
        raise UserError("\n".join(faults))
    study.begin(planner.estimates)


def run_study(study: Study, ranks: Ranks, stop: Event, part: slice = WHOLE) -> bool:
    """False if it was stopped. A failure costs only the stages that wait for that one."""
    study.assume_precision(has_tf32(ranks.device))
    planner = Planner(study, ranks.size, ranks.device.type == "cpu")
    ranks.on_first(partial(begin, study, planner))
    failures = []
    for group in in_groups(study):
        turns = {name: StageRunner(study, name, planner, ranks, stop).turns(part) for name in group}
        while turns:
            name = ranks.on_first(partial(_furthest_behind, study, [*turns]))
            try:
                if not next(turns[name]):
                    return False
                continue
            except StopIteration:
                pass
            except Outage:
                raise
            except NotStarted as error:
                log.info(str(error))
            except UserError as error:
                failures.append(str(error))
            del turns[name]

    if settings := ranks.on_first(partial(study.report_settings, bool(failures))):
        if ranks.any(stop.is_set())[0]:
            return False
        from dndfnet.studies.reporting import evaluate_study  # which needs matplotlib

        try:
            evaluate_study(study, settings, ranks, after_training=True)
        except Outage:
            raise
        except UserError as error:
            failures.append(str(error))
    elif not failures and ranks.on_first(partial(_has_finished, study)):
        say_how_to_score(study.folder)
    if failures:
        raise UserError("\n".join(failures))
    return True


def _furthest_behind(study: Study, names: list[str]) -> str:
    def runs_done(name: str) -> int:
        work = study.work(name)
        return len(work.runs()) - len(work.wanted())

    return min(names, key=runs_done) if len(names) > 1 else names[0]


def run_job(study: Study, name: str, ranks: Ranks, stop: Event, part: slice) -> bool:
    """Runs a part of one stage of a study that has begun, on the ranks of one Slurm job."""
    ranks.on_first(study.require_begun)
    if study.gpus(name):
        ranks.on_first(partial(study.settle_precision, has_tf32(ranks.device)))
    return all(StageRunner(study, name, Planner(study), ranks, stop).turns(part))


def _has_finished(study: Study) -> bool:
    return all(study.state(name) == "finished" for name in study.file.stages)


@dataclass
class StageRunner:
    """The first rank alone reads and writes the study's files, and tells the others what to do."""

    study: Study
    name: str
    planner: Planner
    ranks: Ranks
    stop: Event
    _earlier_runs: dict[Path, Identity] = field(default_factory=dict)

    def turns(self, part: slice) -> Iterator[bool]:
        """Yields True after each run, or False if it is stopped. `part` is this job's share."""
        study, name, ranks = self.study, self.name, self.ranks
        tried: set[str] = set()
        faults = []
        with self._noting_errors():
            ranks.on_first(self._begin)
            work = ranks.on_first(partial(study.work, name))
            while config := ranks.on_first(partial(self._next, part, tried)):
                if ranks.any(self.stop.is_set())[0]:
                    yield False
                    return
                log.info("" if tried else study.heading(name))
                tried.add(config.run_dir)
                try:
                    if not (work.perform(config, ranks, self.stop) and self._score(config)):
                        yield False
                        return
                except RunIsBusy:
                    log.info(f"Another job is training {config.run_dir}.")
                except Outage:
                    raise
                except UserError as error:
                    log.warning(f"{config.run_dir} failed, and the other runs go on. {error}")
                    faults.append(f"{config.run_dir}: {error}")
                yield True
            if faults:
                message = f"{names_of([name])} has failed in {faults[0]}"
                if len(faults) > 1:
                    message += f" So did {counted(len(faults) - 1, 'more run')}; see above."
                raise UserError(message)
        ranks.on_first(self._end)

    def _begin(self) -> None:
        study, name = self.study, self.name
        study.work(name).complete()
        if study.is_done_with(name):
            return
        for earlier in study.file.lineage(name)[:-1]:
            if not study.has_ended(earlier):
                raise NotStarted(f"The stage {name} is not started, as {earlier} has not finished.")
            if study.obstacle(earlier) or self._has_failed(earlier):
                raise NotStarted(f"The stage {name} is not started, as {earlier} has stopped it.")
        self._require_paid()
        study.work(name).begin()

    def _has_failed(self, name: str) -> bool:
        """A stage with a gate is judged by that."""
        return self.study.work(name).has_failed() and not self.study.file.stages[name].gate

    def _next(self, part: slice, tried: set[str]) -> Config | None:
        if self.study.is_done_with(self.name):
            return None
        work = self.study.work(self.name)
        config = next((run for run in work.wanted(part) if run.run_dir not in tried), None)
        if config is None:
            return None
        if tried:  # the runs so far have measured the speed
            self._require_paid()
        if self.study.file.stages[self.name].kind in ("train", "tune"):
            work.check_before(config)
            self._require_unchanged_inputs(config)
        return config

    def _require_unchanged_inputs(self, config: Config) -> None:
        """Images can be purged, and weights replaced, at any time while a study runs."""
        for stage in self.study.file.stages:
            folder = self.study.folder / stage
            for path in {folder, *runs_in(folder)} - self._earlier_runs.keys():
                if identity := trained_identity(RunDir(path)):
                    self._earlier_runs[path] = identity
        if self._earlier_runs:
            wanted = identity_of(config, training_samples(config.data))
            for path in sorted(self._earlier_runs):
                require_unchanged_inputs(wanted, self._earlier_runs[path], path)

    def _require_paid(self) -> None:
        if self.study.settings.gpu_hours and (reason := self.planner.budget().objection(self.name)):
            raise NotPaid(reason)

    def _score(self, config: Config) -> bool:
        """Scores a row's run while its job has the GPUs. False if it was stopped."""
        ranks = self.ranks
        if scoring := ranks.on_first(partial(self.study.scoring_of_a_run, self.name, config)):
            if ranks.any(self.stop.is_set())[0]:
                return False
            with counted_in(Path(config.run_dir), ranks.size, ranks):
                scoring.score(ranks)
        return True

    def _end(self) -> None:
        study, name = self.study, self.name
        if not study.has_ended(name):
            log.info(f"Other jobs have the rest of {names_of([name]).lower()}.")
            return
        if obstacle := study.obstacle(name):
            raise NotStarted(obstacle) if study.is_cut_short(name) else UserError(obstacle)
        work = study.work(name)
        if self._has_failed(name):
            raise UserError(f"{names_of([name])} has failed. {' '.join(work.failures())}")
        for variant, chosen in work.winners().items():
            log.info(f"The best trial of {variant} has {' '.join(chosen) or 'the only settings'}.")

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        """Leaves a note of a failure, for the status and for a report that another job writes."""
        note = self.study.note(self.name)
        self.ranks.on_first(partial(note.unlink, missing_ok=True))
        try:
            yield
        except UserError as error:
            is_lasting = isinstance(error, NotPaid) or not isinstance(error, Outage | NotStarted)
            if self.ranks.is_first and is_lasting:
                with suppress(OSError, UserError):
                    self.study.leave_note(self.name, str(error))
            raise
