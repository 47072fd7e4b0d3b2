"""What a report calls the runs that it compares, and which runs have the same setting."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dndfnet.config.run import is_operational
from dndfnet.errors import UserError
from dndfnet.evaluation.candidates import Candidate
from dndfnet.evaluation.runs import Runs


@dataclass(frozen=True)
class Side:
    runs: Runs
    name: str  # in tables
    label: str  # in legends
    subject: str  # in sentences


def sides_of(compared: Sequence[Runs], names: Sequence[str] = ()) -> list[Side]:
    """Without the user's `names`, the kind of head is enough where it tells the sides apart."""
    by_head = len({runs.head for runs in compared}) == len(compared)
    # Two runs may have one name, in different folders.
    alike = len({runs.name for runs in compared}) < len(compared)
    sides = []
    for number, runs in enumerate(compared):
        name = f"{runs.name} (baseline)" if alike and number else runs.name
        if names:
            sides.append(Side(runs, names[number], names[number], names[number]))
        elif by_head and runs.first.training:
            sides.append(Side(runs, name, runs.head.capitalize(), f"the {runs.head}"))
        else:
            noun = "model" if len(runs.members) == 1 else "models"
            sides.append(Side(runs, name, name, f"the {noun} {name}"))
    return sides


def require_names(names: Sequence[str], count: int, of: Sequence[str] = ()) -> None:
    if (names and len(set(names)) != count) or len(names) not in (0, count):
        order = f", in this order: {'; '.join(of)}" if of else ""
        raise UserError(f"names needs {count} different names here, as in 'names=[A,B]'{order}.")


def setting_of(candidate: Candidate) -> dict[str, Any]:
    """All that makes a run what it is, but for its seed."""
    config, training = candidate.trained_with, candidate.training
    settings = {k: v for k, v in config.effective().items() if not is_operational(k)}
    del settings["seed"]
    return settings | {
        "data.root": config.data.root,
        "data.val_root": config.data.val_root,
        "step": training and training.step,
    }
