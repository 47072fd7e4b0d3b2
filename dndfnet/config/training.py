"""Settings of training, saving, the cluster and wandb."""

from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from dndfnet.config.base import Settings, setting
from dndfnet.config.model import BelowOne

# train.lr, where a command changes the preset's optimiser and gives no rate.
USUAL_RATES = {"sgd": 0.05, "adamw": 1e-3, "lamb": 3e-3, "lars": 0.05}


class TrainConfig(Settings):
    epochs: PositiveInt = setting(10, "Passes over the training set", role="adjustable")
    max_steps: PositiveInt | None = setting(
        None, "Stop early, under the same schedule", role="operational"
    )
    batch_size: PositiveInt = setting(100, "Samples in a step, over all ranks")
    micro_batch_size: PositiveInt = setting(
        100, "The most samples that a rank takes at a time", role="adjustable"
    )
    optimizer: Literal["sgd", "adamw", "lamb", "lars"] = setting(
        "sgd", "Choosing another without train.lr brings its usual rate", formerly="sgd"
    )
    lr: PositiveFloat = setting(0.05, "The highest learning rate")
    momentum: BelowOne = setting(0.9, "β₁ for adamw and lamb")
    weight_decay: NonNegativeFloat = setting(5e-4, "A head's is divided by its lr_multiplier")
    decay_biases: bool = setting(
        False, "Decay the biases too", formerly=True, when=lambda c: c.train.weight_decay
    )
    bias_lr_multiplier: PositiveFloat = setting(1.0, "Biases' rate over the weights'", formerly=1.0)
    weight_decay_samples: PositiveInt | None = setting(
        None,
        "Scale the decay by this over the training samples, by 10 at most",
        formerly=None,
        when=lambda c: c.train.weight_decay,
    )
    warmup_share: BelowOne = setting(
        0.1,
        "The share of the run in which the rate rises linearly",
        formerly=0.0,
        when=lambda c: c.train.warmup_epochs is None,
    )
    warmup_epochs: NonNegativeFloat | None = setting(None, "Or this many epochs, if it is given")
    schedule: Literal["cosine", "step", "sqrt", "constant"] = setting(
        "cosine", "How the rate falls; sqrt is the root of the share of steps that is left"
    )
    step_epochs: PositiveInt = setting(
        8, "How often the step schedule lowers the rate", when=lambda c: c.train.schedule == "step"
    )
    step_factor: float = setting(
        0.96,
        "What it multiplies the rate by",
        gt=0,
        le=1,
        when=lambda c: c.train.schedule == "step",
    )
    clip_norm: PositiveFloat | None = setting(None, "The largest norm of the whole gradient")
    eval_every: PositiveInt = setting(1, "Epochs between held-out scores", role="operational")
    eval_train_images: NonNegativeInt = setting(
        1000, "Training samples to score with them", role="operational"
    )
    stop_if_dead: bool = setting(
        True, "Stop a run that does not learn", formerly=True, role="operational"
    )

    @property
    def warmup(self) -> float:
        """In epochs."""
        return self.warmup_share * self.epochs if self.warmup_epochs is None else self.warmup_epochs


class CheckpointConfig(Settings):
    every_minutes: PositiveFloat = setting(30, "Minutes between saves")
    every_steps: PositiveInt | None = setting(None, "Also save this often")
    keep: int = setting(2, "How many of the newest checkpoints to keep", ge=2)
    keep_every_epochs: PositiveInt | None = setting(
        None, "Also keep one of every N-th epoch for good", formerly=None
    )
    background: bool = setting(True, "Write from a copy, if host memory has room for one")


class ClusterConfig(Settings):
    memory_gib: PositiveFloat | None = setting(None, "A rank's memory; null asks the device")
    timeout_minutes: PositiveFloat = setting(30, "How long a rank waits for the others")
    layout: Literal["auto", "channels_last", "channels_first"] = setting(
        "auto", "Of feature maps; auto is channels_first for float32 on a GPU", formerly="auto"
    )


class WandbConfig(Settings):
    mode: Literal["online", "offline", "disabled"] = setting(
        "${oc.env:WANDB_MODE,offline}", "Online falls back to offline"
    )
    project: str = setting("${oc.env:WANDB_PROJECT,dndfnet}", "The project's name")
    entity: str | None = setting("${oc.env:WANDB_ENTITY,null}", "The user or team")
    every_steps: PositiveInt = setting(1, "Steps between rows; held-out scores are always sent")
