"""What the presets were when a sweep began, so that its later runs get the same.

A study stores them. A sweep's runs show them: each has the presets' values, but for those that it
was given and those that were derived from the given ones.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.override_parser.types import Override

from dndfnet.config.overrides import CHOOSING_PRESETS
from dndfnet.config.precedence import Layer, Source, begun_with
from dndfnet.config.run import Config, as_typed, flatten
from dndfnet.config.validation import checked
from dndfnet.errors import Outage, UserError
from dndfnet.launch.continuing import given_to, keys_of, presets_in
from dndfnet.launch.settings import run_values
from dndfnet.runtime.run_dir import RunDir, runs_in
from dndfnet.studies.search import Search

log = logging.getLogger(__name__)


class Shown(NamedTuple):
    """What runs show of their presets."""

    keys: set[str]
    changed: dict[str, Any]  # those values that today's presets would not give


@dataclass
class KeptPresets:
    """The layer `Source.BEGUN_WITH` for the runs of one command."""

    of_the_study: Mapping[str, Any] | None = None  # None for a sweep by itself
    _shown: dict[tuple[str, ...], Shown] = field(default_factory=dict)

    def values(self, folder: str, overrides: Sequence[Override]) -> dict[str, Any]:
        return self._shown_in(folder, overrides).changed | dict(self.of_the_study or {})

    def is_known(self, key: str, folder: str, overrides: Sequence[Override]) -> bool:
        """False if every run that has begun was given a value of its own."""
        return self.of_the_study is not None or key in self._shown_in(folder, overrides).keys

    def _shown_in(self, folder: str, overrides: Sequence[Override]) -> Shown:
        choices = [override for override in overrides if override.key_or_group in CHOOSING_PRESETS]
        place = folder, *(str(choice.input_line) for choice in choices)
        if place not in self._shown:
            shown = self._shown[place] = _shown_by_the_runs(Path(folder), choices)
            if shown.changed and self.of_the_study is None:
                kept = " ".join(f"{key}={as_typed(value)}" for key, value in shown.changed.items())
                log.warning(
                    f"{folder} keeps its own {kept}. For the values that the experiment has now, "
                    "give a new run_dir."
                )
        return self._shown[place]


def _shown_by_the_runs(folder: Path, choices: Sequence[Override]) -> Shown:
    """Where they disagree, the run that began first decides."""
    search = Search.open(folder)
    tuned = {key for trial in search.plan.all_trials for key in trial.settings} if search else None
    runs = [run for run in map(RunDir, runs_in(folder)) if run.has_trained()]
    together = Shown(set(), {})
    for run in sorted(runs, key=_start_time):
        try:
            shown = _shown_by(run, choices, tuned, together.keys)
        except Outage:
            raise
        except UserError:  # such as a run whose plug-in is not installed
            continue
        together.keys.update(shown.keys)
        together.changed.update(shown.changed)
    return together


def _start_time(run: RunDir) -> str:
    with suppress(IndexError):
        return run.read_provenance()["starts"][0]["time"]
    return ""


def _shown_by(
    run: RunDir, choices: Sequence[Override], tuned: set[str] | None, known: Collection[str]
) -> Shown:
    """Sets the run beside what its own overrides would give today. `tuned` is a fair sweep's."""
    config = run.read_config()
    stored = flatten(config.model_dump(mode="json"))
    given = given_to(run) | {"head", "seed"}
    if tuned is not None:
        given |= {config.rate_key, *tuned}
    then = presets_in(run, given, keys_of(choices))
    then = {key: value for key, value in then.items() if key not in known}
    if not then:
        return Shown(set(), {})

    typed = {key: stored[key] for key in stored if key in given and key != "experiment"}
    values = run_values(choices, Layer(Source.COMMAND, typed))
    if values["experiment"] != config.experiment:
        return Shown(set(), {})
    today = checked(Config, values | {"run_dir": ""}).for_vectors(config.backbone.inputs)
    if "train.optimizer" in given:  # its rate may be that optimiser's usual one
        of_the_preset = run_values(choices)["train"]["optimizer"]
        if config.train.optimizer != of_the_preset:
            then.pop("train.lr", None)
    return Shown({*then}, begun_with(then, flatten(today.model_dump(mode="json"))))
