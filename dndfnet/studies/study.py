"""What the runner, the budget and the status ask of any study."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any, NamedTuple

from dndfnet.config.evaluation import EvalConfig
from dndfnet.config.run import Config
from dndfnet.config.study import Stage, StudyConfig, StudyFile
from dndfnet.errors import FailedToLearn
from dndfnet.runtime.journal import JOURNAL, read_journal
from dndfnet.runtime.outcome import record_outcome
from dndfnet.runtime.status import Status, state_in, statuses_in

if TYPE_CHECKING:
    from dndfnet.runtime.distributed import Ranks
    from dndfnet.studies.steps import Scoring

log = logging.getLogger(__name__)

WHOLE = slice(None)  # the part of a job that shares its stage with no other


class Planned(NamedTuple):
    """One run's worth of work. Until its settings are known, a like run's stand in."""

    config: Config
    folder: Path | None = None
    is_certain: bool = True


class Work(ABC):
    """The runs of one stage. What is done is read from their folders, and from nowhere else."""

    folder: Path

    @abstractmethod
    def planned(self) -> list[Planned]:
        """The work that it has done and will do."""

    @abstractmethod
    def wanted(self, part: slice = WHOLE) -> list[Config]:
        """What the job that has this `part` can do next, given what is done."""

    @abstractmethod
    def has_ended(self) -> bool:
        pass

    def runs(self) -> list[Config]:
        """The settings of its runs, or of like ones where those are not known yet."""
        return [planned.config for planned in self.planned()]

    def listed(self) -> list[Config]:
        """The runs that are known before any has been trained."""
        return self.runs()

    def statuses(self) -> list[Status]:
        """Of its runs that have begun."""
        return statuses_in(self.folder)

    def progress(self) -> str:
        """How many of its runs are done, in a few words. It is empty if it trains none."""
        return ""

    def winners(self) -> dict[str, list[str]]:
        """If it is a search that has ended, the overrides that it chose for each variant."""
        return {}

    def errors_of_winners(self) -> dict[str, dict[int, float]]:
        """If it is a search that has ended, each winner's mean top-k errors on the hold-out."""
        return {}

    def report_settings(self) -> EvalConfig | None:
        """If it is a study by itself, how to write the report that it now owes, if any."""
        return None

    def failures(self) -> list[str]:
        """The runs that did not learn, if any of its results rests on them."""
        return []

    def has_failed(self) -> bool:
        """Whether so few runs learnt that nothing can be made from it."""
        return False

    def check(self) -> None:  # noqa: B027
        """Refuse whatever is known to fail, without writing anything."""

    def begin(self) -> None:
        self.check()

    def check_before(self, config: Config) -> None:  # noqa: B027
        """Refuse to go on with this run, if its data is no longer that of the others."""

    def complete(self) -> None:  # noqa: B027
        """Write whatever a kill has kept its finished runs from recording."""

    def perform(self, config: Config, ranks: "Ranks", stop: Event) -> bool:
        """False if it was stopped. That a run does not learn is an outcome, and not a fault."""
        from dndfnet.training.trainer import train

        failure = None
        try:
            if not train(config, ranks, stop):
                return False
        except FailedToLearn as error:
            log.warning(f"{config.run_dir} did not learn. {error}")
            failure = error
        ranks.on_first(lambda: record_outcome(config, failure))
        return True


@dataclass(frozen=True)
class Study(ABC):
    """What is said here holds for a sweep. A study with a file differs wherever it overrides."""

    folder: Path
    file: StudyFile
    settings: StudyConfig

    @abstractmethod
    def work(self, name: str) -> Work:
        """Of a stage, as it follows from the stages that have ended."""

    @property
    def config(self) -> Config:
        """Of the first stage, which says where the data is and what the device."""
        return self.configs(self.file.in_order()[0])[0]

    def configs(self, name: str) -> list[Config]:
        return self.work(name).runs()

    def needs(self, name: str) -> list[str]:
        """The stages whose jobs must end before this stage's begin."""
        return self.file.stages[name].needs

    @property
    def is_planned(self) -> bool:
        """Whether its plan must fit before it begins."""
        return bool(self.settings.gpu_hours or self.settings.card)

    @property
    def estimates(self) -> dict[str, Any]:
        """The planner's, as they were stored when it began."""
        return {}

    def check(self) -> None:  # noqa: B027
        """Refuse any mistake in its settings, without reading the data."""

    def begin(self, estimates: dict[str, Any]) -> None:  # noqa: B027
        """Check all its stages, and only then write to the folder."""

    def require_begun(self) -> None:  # noqa: B027
        """Refuse to run one stage alone, if the folder lacks what `begin` stores for it."""

    def assume_precision(self, has_tf32: bool) -> None:  # noqa: B027
        """Go by this process's device, unless the study has decided already."""

    def settle_precision(self, has_tf32: bool) -> None:  # noqa: B027
        """Decide by this job's device for all its jobs, unless another has."""

    def is_done_with(self, name: str) -> bool:
        """Whether the runner may skip the stage. A sweep's command may add to one that ended."""
        return False

    def heading(self, name: str) -> str:
        """What the log says before a stage's first run."""
        return ""

    def scoring_of_a_run(self, name: str, config: Config) -> "Scoring | None":
        """How a run is scored as soon as it has been trained, if it is."""
        return None

    @abstractmethod
    def report_settings(self, has_failures: bool) -> EvalConfig | None:
        """How to write the report that the training command owes, if it owes one."""

    def is_cut_short(self, name: str) -> bool:
        """Whether the command has asked to stop the stage before it can name winners."""
        return False

    def obstacle(self, name: str) -> str | None:
        """Why nothing may follow this stage, though it has ended."""
        return None

    def has_ended(self, name: str) -> bool:
        return self.work(name).has_ended()

    def gpus(self, name: str) -> int:
        """Of one job, on whole nodes. A stage that has use for several takes all that it may."""
        gpus, a_node = self.file.stages[name].gpus, self.settings.gpus_per_node
        if gpus <= 1:
            return gpus
        if self.settings.gpus:
            gpus = self.settings.gpus
        elif gpus > a_node:
            gpus = math.ceil(gpus / a_node) * a_node
        gpus = min(gpus, self.settings.gpus_at_once or gpus)
        return gpus if gpus <= a_node else gpus // a_node * a_node

    def gpus_of_a_whole_node(self) -> int | None:
        """How many Slurm allocated on each node of the latest job, if that used fewer."""
        journals = [journal for journal in self._journals("*") if journal["gpus"]]
        if not journals:
            return None
        return max(journals, key=lambda journal: journal["time"])["whole_node"]

    def note(self, name: str) -> Path:
        """It says why the stage last failed, or was not paid for."""
        return self.folder / "logs" / f"{name}.txt"

    def leave_note(self, name: str, text: str) -> None:  # noqa: B027
        """A sweep leaves none, as its own job prints the reason."""

    def state(self, name: str) -> str:
        """waiting, running, stopped, finished, failed, or halted for the reason in its note."""
        if self.has_ended(name):
            return "failed" if self.work(name).has_failed() else "finished"
        states = {*map(state_in, self._journals(name))}
        if "running" in states:
            return "running"
        if self.note(name).exists():
            return "halted"
        return "stopped" if states else "waiting"

    def spent(self, *names: str) -> float:
        """GPU-hours, of these stages or of all that the folder has."""
        journals = [journal for name in names or ["*"] for journal in self._journals(name)]
        return sum(journal["gpu_hours"] for journal in journals)

    def _journals(self, name: str) -> list[dict[str, Any]]:
        patterns = str(Path(name, JOURNAL)), str(Path(name, "*", JOURNAL))
        files = (file for pattern in patterns for file in self.folder.glob(pattern))
        return [*filter(None, (read_journal(file.parent) for file in files))]


@dataclass(frozen=True)
class Sweep(Study):
    """A grid or a fair sweep by itself: a study whose one stage has no name and no subfolder."""

    only: Work

    @classmethod
    def of(cls, work: Work, settings: StudyConfig) -> "Sweep":
        file = StudyFile.model_construct(stages={"": Stage.model_validate({})}, rows={})
        return cls(work.folder, file, settings, work)

    def work(self, name: str = "") -> Work:
        return self.only

    def report_settings(self, has_failures: bool) -> EvalConfig | None:
        """After a failure there is none, as it would be the report of an earlier command."""
        return None if has_failures else self.only.report_settings()


def names_of(stages: Sequence[str]) -> str:
    """The subject of a message about these stages."""
    if not any(stages):
        return "The sweep"
    noun = "stages" if len(stages) > 1 else "stage"
    return f"The {noun} {' and '.join(stages)}"
