"""What the runner, the budget and the status ask of any study."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any, NamedTuple

from dndfnet.config.run import Config
from dndfnet.config.study import Stage, StudyConfig, StudyFile
from dndfnet.errors import FailedToLearn
from dndfnet.runtime.journal import JOURNAL, read_journal
from dndfnet.runtime.outcome import record_outcome
from dndfnet.runtime.status import state_in

if TYPE_CHECKING:
    from dndfnet.runtime.distributed import Ranks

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
        """All that it has taken and will take."""

    @abstractmethod
    def wanted(self, part: slice = WHOLE) -> list[Config]:
        """What the job that has this `part` can do next, given what is done."""

    @abstractmethod
    def has_ended(self) -> bool:
        pass

    def failures(self) -> list[str]:
        """The runs that did not learn, if any of its results rests on them."""
        return []

    def has_failed(self) -> bool:
        """So that nothing can be made from it."""
        return False

    def check(self) -> None:  # noqa: B027
        """Refuse whatever is known to fail, without writing anything."""

    def begin(self) -> None:
        self.check()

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
        return [each.config for each in self.work(name).planned()]

    def begin(self, estimates: dict[str, Any]) -> None:  # noqa: B027
        """Check all its stages, and only then write to the folder."""

    def obstacle(self, name: str) -> str | None:
        """Why nothing may follow this stage, though it has ended."""
        return None

    def has_ended(self, name: str) -> bool:
        return self.work(name).has_ended()

    def gpus(self, name: str) -> int:
        """Of one job, on whole nodes. A stage that has use for several takes all that it may."""
        own, most, a_node = (
            self.file.stages[name].gpus,
            self.settings.gpus,
            self.settings.gpus_per_node,
        )
        if own <= 1:
            return own
        if most:
            return most - most % a_node if most > a_node else most
        return own + -own % a_node if own > a_node else own

    def note(self, name: str) -> Path:
        """It says why the stage last failed, or was not paid for."""
        return self.folder / "logs" / f"{name}.txt"

    def state(self, name: str) -> str:
        """waiting, running, stopped, finished, failed, or halted for the reason in its note."""
        if self.has_ended(name):
            return "failed" if self.work(name).has_failed() else "finished"
        states = {*map(state_in, self._journals(name))}
        if "running" in states:
            return "running"
        return "halted" if self.note(name).exists() else "stopped" if states else "waiting"

    def spent(self, *names: str) -> float:
        """GPU-hours, of these stages or of all that the folder has."""
        return sum(each["gpu_hours"] for name in names or ["*"] for each in self._journals(name))

    def _journals(self, name: str) -> list[dict[str, Any]]:
        patterns = (str(Path(name, *below, JOURNAL)) for below in ((), ("*",)))
        files = (file for pattern in patterns for file in self.folder.glob(pattern))
        return [*filter(None, (read_journal(file.parent) for file in files))]


@dataclass(frozen=True)
class Sweep(Study):
    """A grid or a fair sweep by itself: a study whose one stage has no name and no subfolder."""

    only: Work

    @classmethod
    def of(cls, work: Work, settings: StudyConfig) -> "Sweep":
        return cls(
            work.folder,
            StudyFile.model_construct(stages={"": Stage.model_validate({})}, rows={}),
            settings,
            work,
        )

    def work(self, name: str = "") -> Work:
        return self.only


def names_of(stages: Sequence[str]) -> str:
    """For a message."""
    if not any(stages):
        return "The sweep"
    return f"The stage{'s' * (len(stages) > 1)} {' and '.join(stages)}"
