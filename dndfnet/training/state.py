"""How far a run has come."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from dndfnet.training.watchdog import Symptoms


@dataclass
class State:
    """A checkpoint's header has these fields."""

    step: int = 0
    seconds: float = 0.0  # spent in steps
    unreadable: int = 0  # training images in this epoch
    symptoms: Symptoms = field(default_factory=Symptoms)
    # The last step's row, while its held-out scores are still owed and so it is not in the log.
    unlogged: dict[str, Any] | None = None

    @classmethod
    def from_header(cls, header: Mapping[str, Any]) -> Self:
        stored = {known.name: header[known.name] for known in fields(cls) if known.name in header}
        stored["symptoms"] = Symptoms(**stored.get("symptoms", {}))
        return cls(**stored)
