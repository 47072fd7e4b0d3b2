"""A run's default folder, named after its overrides."""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from hydra.core.override_parser.types import Override

from dndfnet.config.run import ADJUSTABLE, is_operational


def default_run_dir(experiment: str, overrides: Sequence[Override]) -> str:
    """The same for every rank and every restart, and different for another configuration."""
    labels = [
        label(override)
        for override in overrides
        if (key := override.key_or_group) == "data.root"
        or not (key == "experiment" or key in ADJUSTABLE or is_operational(key))
    ]
    return str(Path("runs", folder_name([experiment, *sorted(labels)])).absolute())


def label(override: Override) -> str:
    key, value = override.key_or_group, override.value()
    if key == "data.root":
        return Path(os.path.realpath(str(value))).name
    return f"{key}-{value}"


def folder_name(labels: Iterable[str]) -> str:
    name = "_".join(labels)
    safe = re.sub(r"[^\w.+-]+", "-", name, flags=re.ASCII)[:120]
    return (
        name if safe == name else f"{safe}_{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"
    )
