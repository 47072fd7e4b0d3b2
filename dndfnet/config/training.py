"""Settings of training, saving, the cluster and wandb."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from dndfnet.config.base import Settings, setting
from dndfnet.config.limits import FEWEST_TO_STANDARDIZE
from dndfnet.config.model import BelowOne
from dndfnet.config.passes import plan_passes

# train.lr, where a command changes the preset's optimiser and gives no rate.
USUAL_RATES = {"sgd": 0.05, "adamw": 1e-3, "lamb": 3e-3, "lars": 0.05}


def _statistics_samples_act(config: Any) -> bool:
    """They do not if there are no more samples in a batch than that."""
    plan = plan_passes(config)
    takes_all = config.train.statistics_samples is None
    return plan.measures_a_part or (plan.can_measure_a_part and takes_all)


class TrainConfig(Settings):
    epochs: PositiveInt = setting(
        10,
        "The passes over the training set. The warm-up and the schedule stretch to fit.",
        role="adjustable",
    )
    max_steps: PositiveInt | None = setting(
        None,
        "Stops after this many steps, without changing the schedule. Use it to try a run.",
        role="operational",
    )
    batch_size: PositiveInt = setting(100, "The samples in one step, over all ranks.")
    micro_batch_size: PositiveInt = setting(
        100,
        "The most samples that a rank processes at a time. Lower it if memory runs out.",
        role="adjustable",
    )
    statistics_samples: Annotated[int, Field(ge=FEWEST_TO_STANDARDIZE)] | None = setting(
        None,
        "How many samples of a batch give the statistics that standardize its features. Only "
        "these go through the backbone twice. With null all do, as they always do under batch "
        "norm or on a backbone other than googlenet and lenet.",
        when=_statistics_samples_act,
    )
    optimizer: Literal["sgd", "adamw", "lamb", "lars"] = setting(
        "sgd", "The optimiser. If you change it and give no train.lr, you get its usual rate."
    )
    lr: PositiveFloat = setting(0.05, "The highest learning rate. Lower it if a run diverges.")
    momentum: BelowOne = setting(0.9, "The momentum of sgd and lars, and β₁ of adamw and lamb.")
    weight_decay: NonNegativeFloat = setting(
        5e-4, "How fast weights shrink, whatever their lr_multiplier. Raise it if a run overfits."
    )
    decay_biases: bool = setting(
        False, "Lets the biases decay as well.", when=lambda c: c.train.weight_decay
    )
    bias_lr_multiplier: PositiveFloat = setting(
        1.0, "The biases' learning rate, as a multiple of their weights'. Caffe's is 2."
    )
    weight_decay_samples: PositiveInt | None = setting(
        None,
        "The number of training samples for which train.weight_decay is meant. With fewer, the "
        "decay grows in proportion, up to ten times; with more it falls.",
        when=lambda c: c.train.weight_decay,
    )
    warmup_share: BelowOne = setting(
        0.1,
        "The share of the run over which the rate rises from zero. Raise it if a run diverges "
        "early.",
        when=lambda c: c.train.warmup_epochs is None,
    )
    warmup_epochs: NonNegativeFloat | None = setting(
        None, "The length of the warm-up in epochs. If given, it replaces train.warmup_share."
    )
    schedule: Literal["cosine", "step", "sqrt", "constant"] = setting(
        "cosine",
        "How the rate falls after the warm-up. sqrt follows the square root of the share of steps "
        "that is left.",
    )
    step_epochs: PositiveInt = setting(
        8,
        "How many epochs pass before the step schedule lowers the rate.",
        when=lambda c: c.train.schedule == "step",
    )
    step_factor: float = setting(
        0.96,
        "What the step schedule multiplies the rate by.",
        gt=0,
        le=1,
        when=lambda c: c.train.schedule == "step",
    )
    clip_norm: PositiveFloat | None = setting(
        None, "The largest norm of the whole gradient. Give it if the loss has spikes."
    )
    eval_every: PositiveInt = setting(
        1,
        "The epochs between two scores on held-out samples. Raise it if scoring takes long.",
        role="operational",
    )
    eval_train_images: NonNegativeInt = setting(
        1000,
        "How many training samples are scored each time, to show overfitting.",
        role="operational",
    )
    stop_if_dead: bool = setting(
        True, "Stops a run that has no gradient or stays at chance.", role="operational"
    )

    @property
    def warmup(self) -> float:
        """In epochs."""
        return self.warmup_share * self.epochs if self.warmup_epochs is None else self.warmup_epochs


class CheckpointConfig(Settings):
    every_minutes: PositiveFloat = setting(
        30, "The minutes between two saves, and so the most work that a crash can cost."
    )
    every_steps: PositiveInt | None = setting(None, "Also saves after every so many steps.")
    keep: int = setting(2, "How many of the newest checkpoints stay on disk.", ge=2)
    keep_every_epochs: PositiveInt | None = setting(
        None, "Also keeps the checkpoint of every N-th epoch for good."
    )
    background: bool = setting(
        True, "Lets training go on during a save, if host memory has room for a copy."
    )


class ClusterConfig(Settings):
    memory_gib: PositiveFloat | None = setting(
        None, "The memory that a rank may use. By default it is what the device has."
    )
    timeout_minutes: PositiveFloat = setting(
        30,
        "How long a rank waits for the others. Raise it if one step or one scoring takes longer.",
    )
    layout: Literal["auto", "channels_last", "channels_first"] = setting(
        "auto",
        "The order of feature maps in memory, which changes only the speed. `train.py --check` "
        "times both.",
    )


class WandbConfig(Settings):
    mode: Literal["online", "offline", "disabled"] = setting(
        "${oc.env:WANDB_MODE,offline}",
        "Whether wandb gets the metrics. online falls back to offline without a login or a "
        "network.",
    )
    project: str = setting("${oc.env:WANDB_PROJECT,dndfnet}", "The name of the wandb project.")
    entity: str | None = setting("${oc.env:WANDB_ENTITY,null}", "The wandb user or team.")
    every_steps: PositiveInt = setting(
        1, "The steps between two rows that wandb gets. Held-out scores are always sent."
    )
