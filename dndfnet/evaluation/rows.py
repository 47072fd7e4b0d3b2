"""What is scored: a run, and a row of a report, which is runs with their results."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from dndfnet.config.run import ADJUSTABLE, Config
from dndfnet.evaluation.published import benchmark_of
from dndfnet.evaluation.results import Result
from dndfnet.inference.saved_run import SavedRun
from dndfnet.inference.sources import short_hash
from dndfnet.models.classifier import Classifier
from dndfnet.runtime.identity import Identity
from dndfnet.runtime.run_dir import RunDir

log = logging.getLogger(__name__)

_PROGRESS = ("step", "total_steps", "steps_per_epoch", "training_images", "seconds")


@dataclass(frozen=True)
class Run:
    """A run at one checkpoint, or a pretrained classifier, with the settings to score it by."""

    directory: RunDir
    config: Config  # with evaluation's replacements
    classes: tuple[str, ...]
    digest: str  # of the weights
    build: Callable[[torch.device], Classifier]
    saved: SavedRun | None  # None for a timm classifier
    step: int = 0
    total_steps: int = 0
    steps_per_epoch: int = 0
    training_images: int = 0
    seconds: float = 0
    training_errors: dict[int, float] | None = None  # top-k, once `with_training_errors` has them
    paths: int | None = None  # that each tree follows, if not all
    temperature: float = 1.0  # of its splits
    # True in a study, whose samples are those that the run was trained with, wherever they are now.
    follows_its_data: bool = False

    @classmethod
    def of(cls, saved: SavedRun, config: Config) -> "Run":
        progress = {key: saved.checkpoint.header[key] for key in _PROGRESS}
        digest = saved.checkpoint.digest
        return cls(saved.directory, config, saved.classes, digest, saved.network, saved, **progress)

    def tempered(self, temperature: float) -> "Run":
        """That gives it other weights, and so results of its own."""
        if temperature == 1 or not self.config.has_trees:
            return self
        return replace(
            self,
            temperature=temperature,
            digest=short_hash(self.digest, temperature),
            build=lambda on: self.build(on).temper(temperature),
        )

    def following(self, paths: int | None) -> "Run":
        """A run without trees stays as it is, so that its stored results serve."""
        if not paths or not self.config.has_trees:
            return self
        return replace(self, paths=paths, build=lambda on: self.build(on).follow_only(paths))

    @property
    def name(self) -> str:
        return self.directory.path.resolve().name

    @property
    def place(self) -> str:
        """Its name in a sentence. A stage's runs are named only by their seeds."""
        folder = self.directory.path.resolve()
        return f"{folder.parent.name}/{self.name}" if self.name.isdecimal() else self.name

    @property
    def trained_with(self) -> Config:
        return (self.saved or self).config

    @property
    def identity(self) -> Identity:
        return self.saved.identity if self.saved else Identity(self.config)

    @property
    def has_weights(self) -> bool:
        return not self.saved or self.saved.checkpoint.has_weights

    @property
    def can_be_built(self) -> bool:
        """False if its weights or one of its plug-ins are gone."""
        if self.saved is None:
            return True
        has_its_plugins = self.identity.code.keys() <= Identity.of(self.config).code.keys()
        return self.has_weights and has_its_plugins

    @property
    def setting(self) -> dict[str, Any]:
        """What a report tells runs apart by: the settings but the seed, the data and the step."""
        settings = {key: value for key, value in self.identity.settings.items() if key != "seed"}
        data = self.trained_with.data
        return settings | {
            "data.root": data.root,
            "data.val_root": data.val_root,
            "step": self.step,
        }

    def repeats(self, other: "Run") -> bool:
        """Whether it is the other run in a second folder: a copy, or the same one trained twice."""
        ours, theirs = self.directory, other.directory
        if ours.path.resolve() == theirs.path.resolve():
            return False
        if ours.read_provenance()["id"] == theirs.read_provenance()["id"]:
            # The copy may be from before the run ended, or before it was extended.
            return self.identity.is_same_run(other.identity, apart_from=ADJUSTABLE)
        return self.step == other.step and self.identity.is_same_run(other.identity)


def without_repeats(runs: Sequence[Run]) -> list[Run]:
    """Each run once, in the folder where it has come furthest. A repeat is no further seed."""
    kept: list[Run] = []
    places: dict[str, list[int]] = defaultdict(list)  # in `kept`, by what a repeat must share
    for run in runs:
        settings = [item for item in run.identity.settings.items() if item[0] not in ADJUSTABLE]
        alike = places[repr(settings)]
        place = next((number for number in alike if run.repeats(kept[number])), None)
        if place is None:
            alike.append(len(kept))
            kept.append(run)
            continue
        log.warning(
            f"{run.directory.path} and {kept[place].directory.path} hold the same run, which "
            "counts once."
        )
        if run.step > kept[place].step:
            kept[place] = run
    return kept


@dataclass(frozen=True)
class Tuning:
    """How a search on a hold-out chose a row's settings."""

    count: int  # of trials
    trials: list[dict[str, Any]]  # as far as the search lists them
    settings: dict[str, Any]  # the winner's
    edges: dict[str, str]  # those of them that are the "lowest" or the "highest" that was tried
    found_the_rate: bool


@dataclass(frozen=True)
class Row:
    """The runs of one setting over its seeds, or those of an ensemble. It is empty until scored."""

    runs: list[Run]
    results: list[Result]
    ensemble: Result | None = None  # if their probabilities were averaged
    # What a report calls it in report.json, in tables and legends, and in sentences.
    name: str = ""
    label: str = ""
    subject: str = ""
    values: dict[str, Any] = field(default_factory=dict)  # that tell it from the other rows
    tuning: Tuning | None = None
    failed_seeds: int = 0
    published: float | None = None  # the top-5 error that it reproduces
    obstacles: Sequence[str] = ()  # to comparing it with that, besides how it was scored
    facts: dict[str, Any] = field(default_factory=dict)  # more for report.json

    @classmethod
    def of(cls, singles: Sequence["Row"]) -> "Row":
        return cls([each.first for each in singles], [each.result for each in singles])

    @property
    def is_one_model(self) -> bool:
        return bool(self.ensemble) or len(self.runs) == 1

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def result(self) -> Result:
        return self.ensemble or self.results[0]

    @property
    def head(self) -> str:
        return "+".join(sorted({run.config.head for run in self.runs}))

    @property
    def has_trees(self) -> bool:
        return all(run.config.has_trees for run in self.runs)

    @property
    def k(self) -> int:
        """Verdicts and figures go by the top-k error."""
        return benchmark_of(self.first.config).deciding_k(len(self.first.classes))

    @property
    def log_loss(self) -> float:
        return float(np.mean([result.scores.prediction.log_loss() for result in self.results]))

    def as_one_model(self) -> "Row":
        """With an ensemble's result in place of its runs'."""
        return replace(self, results=[self.ensemble]) if self.ensemble else self

    def errors(self, k: int) -> np.ndarray:
        """Each run's error on each sample: [runs, samples]."""
        return np.stack([result.scores.prediction.errors(k) for result in self.results])

    def balanced_error(self, k: int) -> float:
        return float(
            np.mean([r.scores.prediction.balanced_error(k, r.labels) for r in self.results])
        )

    def spread(self, k: int) -> tuple[float, float | None]:
        """The runs' mean error, per cent, and its standard deviation if there are several."""
        errors = 100 * self.errors(k).mean(1)
        return float(errors.mean()), float(errors.std(ddof=1)) if len(errors) > 1 else None

    def shares_samples_with(self, other: "Row") -> bool:
        ours, theirs = self.result, other.result
        return (ours.fingerprint, ours.classes) == (theirs.fingerprint, theirs.classes)
