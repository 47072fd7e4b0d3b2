"""A run's default folder, named after its overrides."""

import hashlib
import os
import re
from collections.abc import Container, Iterable, Sequence
from functools import lru_cache
from itertools import count, filterfalse
from pathlib import Path

from hydra.core.override_parser.types import Override

from dndfnet import outages
from dndfnet.config.run import ADJUSTABLE, Config, is_operational
from dndfnet.runtime.run_dir import RunDir, runs_in
from dndfnet.runtime.run_state import RunState, run_state


def default_folders(
    experiment: str, overrides: Sequence[Override], ignored: Container[str] = ()
) -> list[Path]:
    """The folders that may hold the command's work, and last of all one that is free."""
    named = _named(experiment, overrides, without=ignored)
    # A run may also have been named after all its overrides, or without the adjustable ones.
    folders = []
    for stem in (_named(experiment, overrides), named):
        folders += [stem, *sorted(stem.parent.glob(f"{stem.name}_[0-9]*"))]
    folders.append(_named(experiment, overrides, without=ADJUSTABLE))
    numbered = (Path(f"{named}_{number}") if number > 1 else named for number in count(1))
    return [*filter(_run_in, dict.fromkeys(folders)), next(filterfalse(_run_in, numbered))]


def default_run_dir(experiment: str, overrides: Sequence[Override]) -> str:
    """A sweep's folder: the one that has its runs on these samples, or else a new one."""
    *taken, new = default_folders(experiment, overrides)
    values = {each.key_or_group: each.value() for each in overrides}
    given = tuple((key, str(values[key])) for key in {*ADJUSTABLE, "data.root"} & values.keys())
    suiting = (folder for folder in taken if _suits(folder, given, outages.commands))
    return str(next(suiting, None) or next_free_folder(taken, new))


def next_free_folder(taken: Sequence[Path], new: Path) -> Path:
    """Where no folder suits. A requeued job goes on or is refused, and never begins anew."""
    if taken and int(os.environ.get("SLURM_RESTART_COUNT") or 0) and not new.exists():
        return max(taken, key=lambda folder: folder.stat().st_mtime)
    return new


def difference_from(config: Config) -> str | None:
    """What sets its folder apart from the run that these settings would train from nothing."""
    if runs_in(Path(config.run_dir)):
        return "is a sweep."
    found = _state_with_inputs(config).mismatch("schedule")
    if found is None:
        return None
    return found.cause if "\n" in found.cause else f"{found.cause}."


def _state_with_inputs(config: Config) -> RunState:
    """Samples that are out of reach count as the same, and training will then name them."""
    from dndfnet.inference.origin import identity_of, training_samples  # which needs torch

    return run_state(identity_of(config, training_samples(config.data)))


@lru_cache  # a sweep asks for each of its runs
def _suits(folder: Path, given: tuple[tuple[str, str], ...], _command: int) -> bool:
    run, settings = _run_in(folder), dict(given)
    assert run
    config = run.read_config()
    if root := settings.pop("data.root", None):
        data = config.data.model_copy(update={"root": str(Path(root).expanduser())})
        there = config.model_copy(update={"data": data, "run_dir": str(run.path)})
        if _state_with_inputs(there).mismatch("adjusted", "schedule", "max_steps", "start"):
            return False
    starts = run.read_provenance()["starts"]
    first = starts[0]["settings"] if starts else config.result_settings()
    return all(str(first.get(key, value)) == value for key, value in settings.items())


def _run_in(folder: Path) -> RunDir | None:
    runs = [folder, *runs_in(folder)]
    return next((r for r in map(RunDir, runs) if r.config_file.exists() and r.has_trained()), None)


def _named(experiment: str, overrides: Sequence[Override], without: Container[str] = ()) -> Path:
    labels = []
    for override in overrides:
        key = override.key_or_group
        is_left_out = key == "experiment" or key in without or is_operational(key)
        if key == "data.root" or not is_left_out:
            labels.append(label(override))
    return Path("runs", folder_name([experiment, *sorted(labels)])).absolute()


def label(override: Override) -> str:
    key, value = override.key_or_group, override.value()
    if key == "data.root":
        return Path(os.path.realpath(str(value))).name
    return f"{key}-{value}"


def folder_name(labels: Iterable[str]) -> str:
    name = "_".join(labels)
    safe = re.sub(r"[^\w.+-]+", "-", name, flags=re.ASCII)[:120]
    if safe == name:
        return name
    return f"{safe}_{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"
