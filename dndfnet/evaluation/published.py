"""What the paper reports, and how a run departs from it. None of these figures is ours."""

from typing import Any, NamedTuple

from dndfnet.config.run import Config

TRAINING_IMAGES = 1_281_167
VALIDATION_IMAGES = 50_000
CLASSES = 1000


class Published(NamedTuple):
    model: str
    models: int
    crops: int
    top5_error: float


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

# Only what the sources state. A setting that we had to assume cannot be departed from.
_BOTH: dict[str, Any] = {
    "backbone.name": "googlenet",
    "backbone.batch_norm": False,
    "backbone.frozen": False,
    "backbone.taps": 3,
    "network.star_links": True,
    "network.side_layers": True,
    "network.normalize_features": False,
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "forest": _BOTH
    | {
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
    "softmax": _BOTH
    | {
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


def departures(config: Config, training_images: int) -> dict[str, dict[str, Any]]:
    """A forest is held against dNDF.NET's settings, and a softmax against GoogLeNet★'s."""
    ours = config.substance() | {"training images": training_images}
    stated = _SETTINGS[config.head] | {"training images": TRAINING_IMAGES}
    return {
        key: {"ours": ours[key], "published": value}
        for key, value in stated.items()
        if ours[key] != value
    }
