"""A run's identity: the settings that act, its samples, its first weights and its plug-ins' code.

Whoever needs to know whether two runs are the same, or in what they differ, asks this. It holds no
place of the run's own, and is read from config.yaml and identity.json, without data or torch.
"""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from dndfnet.config.registry import plugin_code
from dndfnet.config.run import Config, differences, is_operational
from dndfnet.formats import former_identity, read_stored, write_stored
from dndfnet.runtime.checkpoints import Checkpoint
from dndfnet.runtime.run_dir import RunDir

_BLOCKS = 64
_CHOOSING_THE_SAMPLES = (
    "root",
    "builtin",
    "first_classes",
    "classes",
    "train_per_class",
    "holdout_per_class",
    "holdout_share",
    "skip_suffixes",
)


@dataclass(frozen=True)
class Samples:
    """A training set, wherever it lies and whether or not it is packed."""

    fingerprint: str  # of the samples' names, lengths and labels
    count: int
    classes: tuple[str, ...]
    # A digest of what each block of samples holds, under a key that says which of them were read,
    # and whether as files or as pixels. Only blocks that were read alike can be compared.
    contents: Mapping[str, str] = field(default_factory=dict)

    def with_contents(self, digests: np.ndarray) -> "Samples":
        """`digests` are those of `data.contents`: 0 if not read, and the form in the last byte."""
        contents = {}
        for number, block in enumerate(np.array_split(digests.astype("<u8"), _BLOCKS)):
            if block.any():
                how_read = np.where(block == 0, -1, block.astype(np.uint8).astype("<i2"))
                contents[f"{number}-{_digest(how_read)}"] = _digest(block)
        return replace(self, contents=contents)

    def differ_from(self, other: "Samples") -> bool:
        if (self.fingerprint, self.classes) != (other.fingerprint, other.classes):
            return True
        return bool(unequal_digests(self.contents, other.contents))


@dataclass(frozen=True)
class Differences:
    """What sets two runs apart. A part that is unknown of either sets nothing apart."""

    settings: dict[str, tuple[Any, Any]]  # the first run's value, and the second's
    samples: bool
    start: bool
    code: list[str]  # the plug-ins that were edited, as in head=mine

    @property
    def inputs(self) -> list[str]:
        """In words, all but the settings."""
        words = [f"code of {plugin}" for plugin in self.code]
        if self.start:
            words.insert(0, "starting weights")
        if self.samples:
            words.insert(0, "training samples")
        return words


@dataclass(frozen=True)
class Identity:
    config: Config
    samples: Samples | None = None
    start: str = ""  # a digest of the first weights, unless those are random or unknown
    code: Mapping[str, str] = field(default_factory=dict)  # as `plugin_code` gives it

    @classmethod
    def of(cls, config: Config) -> "Identity":
        """Of the run that these settings would train now. `origin.identity_of` adds its inputs."""
        return cls(config, code=plugin_code(config.head, config.backbone.name))

    @classmethod
    def read(
        cls, run: RunDir, checkpoint: Checkpoint | None = None, in_full: bool = True
    ) -> "Identity":
        """Of the run in a folder. A checkpoint speaks for itself if the folder has another run.

        Unless `in_full`, a run without identity.json is spared reading its large origin.npz.
        """
        remedy = "Restore or remove it."
        stored = read_stored("identity", run.identity_file, _parsed, remedy)
        if checkpoint is None:
            return cls(run.read_config(), **(stored or {"code": former_identity(run.path).code}))

        header = checkpoint.header
        classes = tuple(header["classes"])
        samples = Samples(header["training_fingerprint"], header["training_images"], classes)
        if stored is None:
            former = former_identity(run.path, samples.fingerprint if in_full else "")
            samples = samples.with_contents(former.contents[: samples.count])
            return cls(checkpoint.config, samples, former.start, former.code)
        if stored["samples"].differ_from(samples):
            return cls(checkpoint.config, samples)
        return cls(checkpoint.config, **stored)

    def save(self, run: RunDir) -> None:
        """The settings are in config.yaml."""
        assert self.samples
        stored = {"samples": asdict(self.samples), "start": self.start, "code": self.code}
        write_stored("identity", run.identity_file, stored)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Those that have an effect on the result, by dotted key."""
        acting = self.config.effective()
        return {key: value for key, value in acting.items() if not is_operational(key)}

    def differences(self, other: "Identity") -> Differences:
        settings = differences(self._beside(other).config, other._beside(self).config)
        return replace(self.differences_in_inputs(other), settings=settings)

    def differences_in_inputs(self, other: "Identity") -> Differences:
        ours, theirs = self._beside(other), other._beside(self)
        samples_differ = False
        if ours.samples and theirs.samples:
            samples_differ = ours.samples.differ_from(theirs.samples)
        if ours.start and theirs.start:
            starts_differ = ours.start != theirs.start
        else:
            starts_differ = ours._starts_at_random != theirs._starts_at_random
        return Differences(
            {}, samples_differ, starts_differ, edited_plugins(ours.code, theirs.code)
        )

    def _beside(self, other: "Identity") -> "Identity":
        """Until its samples have been opened, they are taken to be vectors if the other's are."""
        if self.samples or self.config.backbone.inputs or not other.config.backbone.inputs:
            return self
        return replace(self, config=self.config.for_vectors(other.config.backbone.inputs))

    def is_same_run(self, other: "Identity", apart_from: Collection[str] = ()) -> bool:
        """`apart_from` has the settings that may differ. Unknown samples go by their place."""
        found = self.differences(other)
        if found.inputs or found.settings.keys() - {*apart_from}:
            return False
        are_known = bool(self.samples and other.samples)
        return are_known or self._source_of_samples == other._source_of_samples

    def changes_since(self, earlier: "Identity") -> Differences:
        """The inputs that differ though both name them alike, as after a file was replaced."""
        found = earlier.differences_in_inputs(self)
        return Differences(
            settings={},
            samples=found.samples and self._source_of_samples == earlier._source_of_samples,
            start=found.start and self._source_of_weights == earlier._source_of_weights,
            code=found.code,
        )

    @property
    def _sources(self) -> tuple[list[Any], str | None]:
        return self._source_of_samples, self._source_of_weights

    @property
    def _source_of_samples(self) -> list[Any]:
        return [getattr(self.config.data, key) for key in _CHOOSING_THE_SAMPLES]

    @property
    def _source_of_weights(self) -> str | None:
        backbone = self.config.backbone
        pretrained = backbone.source if backbone.pretrained else None
        return self.config.init_from or backbone.init_from or pretrained

    @property
    def _starts_at_random(self) -> bool:
        return self._source_of_weights is None


def unequal_digests(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    """The keys that both have, with different digests."""
    return [key for key, digest in ours.items() if theirs.get(key, digest) != digest]


def edited_plugins(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Each as the override that chooses it, which is the first word of its digests' keys."""
    return [*dict.fromkeys(key.split()[0] for key in unequal_digests(then, now))]


def changed_inputs(runs: Sequence[Identity]) -> list[str]:
    """In words, whatever was replaced or edited between any two of these runs."""
    unlike = {repr((run.samples, run.start, run.code, run._sources)): run for run in runs}
    changes = [later.changes_since(earlier) for earlier, later in combinations(unlike.values(), 2)]
    return [*dict.fromkeys(words for change in changes for words in change.inputs)]


def _parsed(stored: dict[str, Any]) -> dict[str, Any]:
    samples = stored["samples"] | {"classes": tuple(stored["samples"]["classes"])}
    return {"samples": Samples(**samples), "start": stored["start"], "code": dict(stored["code"])}


def _digest(array: np.ndarray) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()[:12]
