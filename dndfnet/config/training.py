"""Settings of the optimiser and of a run's upkeep. conf/config.yaml says what each one means."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from dndfnet.config.base import Settings
from dndfnet.config.model import BelowOne


class TrainConfig(Settings):
    epochs: PositiveInt
    max_steps: PositiveInt | None
    batch_size: PositiveInt
    micro_batch_size: PositiveInt
    lr: PositiveFloat
    momentum: BelowOne
    weight_decay: NonNegativeFloat
    warmup_epochs: NonNegativeFloat
    schedule: Literal["cosine", "step", "constant"]
    step_epochs: PositiveInt
    step_factor: Annotated[float, Field(gt=0, le=1)]
    clip_norm: PositiveFloat | None
    eval_every: PositiveInt
    eval_train_images: NonNegativeInt
    stop_if_dead: bool = True


class CheckpointConfig(Settings):
    every_minutes: PositiveFloat
    every_steps: PositiveInt | None
    keep: Annotated[int, Field(ge=2)]
    background: bool


class ClusterConfig(Settings):
    memory_gib: PositiveFloat | None
    timeout_minutes: PositiveFloat


class WandbConfig(Settings):
    mode: Literal["online", "offline", "disabled"]
    project: str
    entity: str | None
    every_steps: PositiveInt
