"""What the paper reports, and how a run departs from it. None of these figures is ours."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dndfnet.config.run import Config
from dndfnet.data.dataset import Dataset
from dndfnet.data.finding.index import WORDNET_ID

TRAINING_IMAGES = 1_281_167
VALIDATION_IMAGES = 50_000
CLASSES = 1000


class Published(NamedTuple):
    model: str
    models: int
    crops: int
    error: float


BASELINE = Published("GoogLeNet★", 1, 1, 10.02)
FOREST = Published("dNDF.NET", 1, 1, 7.84)
TABLE_2 = (
    Published("GoogLeNet", 1, 1, 10.07),
    Published("GoogLeNet", 1, 10, 9.15),
    Published("GoogLeNet", 7, 1, 8.09),
    BASELINE,
    FOREST,
    Published("dNDF.NET", 1, 10, 7.08),
    Published("dNDF.NET", 7, 1, 6.38),
)

# By epoch, read off figures 4 and 5 by eye.
_CURVES: dict[str, dict[int, float]] = {
    "held_out_top5_error": {50: 63, 100: 43, 200: 19, 300: 13, 400: 12, 500: 10.5, 1000: 7.84},
    "train_top5_error": {200: 19, 300: 11, 400: 5, 500: 2.5, 1000: 0.2},
}
LEAF_ENTROPY = {100: 8.6, 1000: 3.6}  # in bits

# Only what the sources state. A setting that we had to assume cannot be departed from.
_BOTH: dict[str, Any] = {
    "backbone.name": "googlenet",
    "backbone.width": 1.0,
    "backbone.batch_norm": False,
    "backbone.frozen": False,
    "backbone.taps": 3,
    "network.star_links": True,
    "network.side_layers": True,
    "network.normalize_features": False,
    "train.optimizer": "sgd",
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "forest": {
        "data.train_crop": "resize",
        "data.flip": False,
        "network.predict": "mean",
        "forest.trees": 10,
        "forest.depth": 15,
        "forest.split_inputs": 500,
        "forest.inputs_per": "node",
        "forest.trees_per_step": "one",
        "forest.leaf_schedule": "batch",
        "forest.leaf_iterations": 20,
        "train.epochs": 1000,
        "train.batch_size": 100_000,
    },
    "softmax": {
        "data.image_size": 100,
        "network.dropout": [0.7, 0.7, 0.4],
        "network.loss_weights": [0.3, 0.3, 1.0],
        "softmax.lr_multiplier": 1.0,
        "softmax.label_smoothing": 0.0,
        "train.batch_size": 50,
        "train.lr": 0.01,
        "train.momentum": 0.9,
        "train.weight_decay": 2e-4,
        "train.warmup_epochs": 0,
        "train.schedule": "step",
        "train.step_epochs": 8,
        "train.step_factor": 0.96,
    },
}
# The rules that we added to the paper's method, each with the value that turns it off.
ADDED_RULES: dict[str, Any] = {
    "network.standardize_features": False,
    "train.statistics_samples": None,
    "forest.catch_up_steps": 0,
    "forest.fit_when": "before",
    "forest.fit_from": "uniform",
    "forest.scouts": None,
    "forest.level_gain": 1.0,
    "forest.max_norm": None,
    "forest.initial_leaves": "uniform",
}
# The paper trains from nothing, on all the samples, and all its networks see 100 pixels.
_OF_THE_PROBLEM = {
    *("head", "experiment", "init_from", "backbone.init_from", "backbone.pretrained"),
    *("data.classes", "data.first_classes", "data.train_per_class", "data.val_per_class"),
    *("data.holdout_per_class", "data.builtin", "data.image_size"),
}
_NO_ASSUMPTIONS = {
    *("experiment", "head", "seed", "train.micro_batch_size", "backbone.pretrained"),
    *("backbone.embedding", "backbone.inputs", "backbone.frozen_statistics", "data.builtin"),
    *("data.classes", "data.first_classes", "data.train_per_class", "data.val_per_class"),
    *("data.holdout_per_class", "data.holdout_share"),
}


@dataclass(frozen=True)
class Benchmark:
    """One of the paper's experiments."""

    name: str
    place: str  # in the paper
    scored_on: str
    k: int  # its figures are top-k errors
    rows: tuple[Published, ...]
    headline: tuple[Published, ...]  # the forest, and what it was compared with
    shared: dict[str, Any]  # the settings that its models have in common
    settings: dict[str, dict[str, Any]]  # and those that go with each model's head
    training_samples: int
    samples: int
    classes: int
    # Of its test set: `contents_of` it, and its fingerprint when it is in the published order.
    digests: tuple[str, ...] = ()

    def deciding_k(self, classes: int) -> int:
        """As in the paper, unless five guesses would cover a quarter of the classes or more."""
        return self.k if classes > 20 else 1


IMAGENET = Benchmark(
    name="ImageNet",
    place="table 2",
    scored_on="ImageNet's 50,000 validation images",
    k=5,
    rows=TABLE_2,
    headline=(FOREST, BASELINE),
    shared=_BOTH,
    settings=_SETTINGS,
    training_samples=TRAINING_IMAGES,
    samples=VALIDATION_IMAGES,
    classes=CLASSES,
)

_TABLE_1 = (Published("sNDF", 1, 1, 2.92), Published("Alternating Decision Forest", 1, 1, 3.52))
_LETTER_FOREST = {
    "forest.trees": 70,
    "forest.depth": 10,
    "forest.split_inputs": 8,
    "forest.trees_per_step": "one",
    "forest.leaf_schedule": "epoch",
    "forest.leaf_iterations": 20,
    "forest.fit_from": "uniform",
    "train.batch_size": 500,
    "train.optimizer": "rprop",
}
LETTER = Benchmark(
    name="Letter",
    place="table 1",
    scored_on="Letter's 4,000 test samples",
    k=1,
    rows=_TABLE_1,
    headline=_TABLE_1,
    shared={},
    settings={"forest": _LETTER_FOREST},
    training_samples=16_000,
    samples=4_000,
    classes=26,
    digests=("b48b455e6b7fd607a11e40626b05eef5", "cf10d2aa6beef4d48167470a35f859cf"),
)

_SECTION_5 = (
    Published("LeNet-5 with a forest", 1, 1, 0.7),
    Published("LeNet-5 with a softmax", 1, 1, 0.9),
)
_MNIST_FOREST = {
    "forest.trees": 10,
    "forest.depth": 5,
    "forest.split_inputs": 500,
    "forest.trees_per_step": "one",
    "forest.leaf_schedule": "epoch",
}
MNIST = Benchmark(
    name="MNIST",
    place="section 5.2.1",
    scored_on="MNIST's 10,000 test images",
    k=1,
    rows=_SECTION_5,
    headline=_SECTION_5,
    shared={"backbone.name": "lenet", "backbone.frozen": False},
    settings={"forest": _MNIST_FOREST, "softmax": {}},
    training_samples=60_000,
    samples=10_000,
    classes=10,
    digests=("43623a14afb7af09629f5ebd36d7e226", "b5071cee0c4d831fbe1891c48ade165a"),
)

BENCHMARKS = {benchmark.name: benchmark for benchmark in (IMAGENET, LETTER, MNIST)}


def benchmark_of(config: Config) -> Benchmark:
    """The experiment that a run is held against, which its data decides."""
    by_builtin: dict[str | None, Benchmark] = {"letter": LETTER, "mnist": MNIST}
    return by_builtin.get(config.data.builtin, IMAGENET)


def is_of_imagenet(classes: Sequence[str], unit: str) -> bool:
    """Whether some data may be ImageNet or a part of it, so that table 2 bears on it."""
    return all(map(WORDNET_ID.fullmatch, classes)) or (len(classes), unit) == (CLASSES, "images")


def waypoints(config: Config, steps_per_epoch: int, key: str) -> dict[int, float]:
    """The paper's curve for a key of the log, if its epochs mean the same as this run's."""
    batch = _SETTINGS["forest"]["train.batch_size"]
    schedule = config.has_trees, config.train.batch_size, steps_per_epoch
    return _CURVES.get(key, {}) if schedule == (True, batch, -(-TRAINING_IMAGES // batch)) else {}


def contents_of(samples: Dataset) -> str:
    """A digest of the rows of an array and their labels, whatever their order and their file."""
    checksums = samples.index.sizes[samples.rows]
    pairs = np.sort(samples.labels.astype("<i8") << 32 | checksums.astype("<i8"))
    return hashlib.sha256(pairs.data).hexdigest()[:32]


def departures(config: Config, training_images: int) -> dict[str, dict[str, Any]]:
    """Where a run differs from the published model with its head, our added rules included.

    Any other head is itself a departure.
    """
    found = _departing_settings(config)
    in_the_paper = benchmark_of(config).training_samples
    if training_images != in_the_paper:
        found[f"training {config.unit}"] = {"ours": training_images, "published": in_the_paper}
    return found


def leaves_the_paper(config: Config, key: str) -> bool:
    """Whether overriding `key` has made the run another experiment than the paper's.

    It has not if the value is the paper's, fills a gap in it, or only tunes a rule of ours.
    """
    is_a_departure = key in _departing_settings(config) and key not in ADDED_RULES
    return is_a_departure or key in _OF_THE_PROBLEM


def _departing_settings(config: Config) -> dict[str, dict[str, Any]]:
    benchmark = benchmark_of(config)
    ours = config.result_settings()
    ours["train.warmup_epochs"] = config.train.warmup
    of_the_head = benchmark.settings.get(config.head, {"head": " or ".join(benchmark.settings)})
    effective = config.effective()
    rules = {key: off for key, off in ADDED_RULES.items() if key in effective and key in ours}
    stated = benchmark.shared | of_the_head | rules
    if (
        config.backbone.inputs
    ):  # vectors have no pixels, and the paper does not say how it scales them
        stated = {key: value for key, value in stated.items() if not key.startswith("data.")}
        stated.pop("network.standardize_features", None)
    return {
        key: {"ours": ours[key], "published": value}
        for key, value in stated.items()
        if ours[key] != value
    }


def assumed_settings(config: Config) -> dict[str, Any]:
    """Those that shape the result, and that the sources do not give for the paper's forest."""
    benchmark, effective = benchmark_of(config), config.effective()
    stated = {*benchmark.shared, *benchmark.settings["forest"], *_NO_ASSUMPTIONS}
    return {
        key: value
        for key, value in config.result_settings().items()
        if key in effective and key not in stated and value is not None
    }
