"""Settings of eval.py."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from dndfnet.config import data
from dndfnet.config.base import Settings, setting
from dndfnet.config.run import Device, Precision

PATH_KEYS = {"run", "baseline", "out", *(f"data.{key}" for key in data.PATH_KEYS)}
MAX_RUNS = 100
_OF_DATA = "root", "val_root", "val_per_class", "loader", "workers", "cache_dir", "stage_dir"


def _listed(given: Any) -> Any:
    return [] if given is None else given if isinstance(given, list | tuple) else [given]


def _one_for_null(given: Any) -> Any:
    return 1.0 if given in (None, "null") else given


Name = Annotated[str, Field(min_length=1, max_length=100)]
Temperature = Annotated[float, Field(ge=0.01, le=100), BeforeValidator(_one_for_null)]
Paths = Annotated[tuple[str, ...], BeforeValidator(_listed), Field(max_length=MAX_RUNS)]


class EvalConfig(Settings):
    run: Paths = setting(
        "runs/demo",
        "What to score: a run, a checkpoint, a sweep, a study, or [A,B,C] for an ensemble.",
        min_length=1,
    )
    baseline: Paths = setting(
        None, "What to compare it with: a run, [A,B,C], or a sweep over seeds."
    )
    timm: str | None = setting(
        None, "Scores this pretrained timm classifier in place of a run. Use it to check your data."
    )
    checkpoint: PositiveInt | None = setting(
        None, "The step to score. By default it is the newest."
    )
    crops: Literal[1, 10] = setting(1, "How many crops of each image are averaged.")
    paths: PositiveInt | None = setting(
        None,
        "Follows only this many paths through each tree, which is faster. By default all count.",
    )
    temperature: Temperature = setting(
        1.0, "Divides each split's logit. Above 1, the splits are softer than they were trained."
    )
    split: Literal["val", "holdout"] | None = setting(
        None, "The samples to score. By default they are those that training watched."
    )
    among: Literal["all", "present"] | None = setting(
        None,
        "The classes to predict among. By default it is those present for ImageNet-A and -R, and "
        "otherwise all.",
    )
    out: str | None = setting(None, "The report's folder. By default it is eval/ in the run.")
    names: Annotated[tuple[Name, ...], BeforeValidator(_listed)] = setting(
        None, "Names for legends and tables, as in [Ours,Control]. The baseline's comes last."
    )
    rescore: bool = setting(False, "Scores again, though results are stored.")
    overwrite: bool = setting(
        False, "Replaces files that dndfnet did not write, or that you have edited."
    )
    device: Device = setting("auto", "Where to compute: auto, cpu, cuda or cuda:N.")
    precision: Precision | None = setting(None, "If given, it replaces the run's own value.")
    train: dict[str, Any] = setting(
        {"micro_batch_size": None}, "If given, it replaces the run's own value."
    )
    data: dict[str, Any] = setting(
        dict.fromkeys(_OF_DATA), "If given, it replaces the run's own value."
    )
    wandb: dict[str, Any] = setting(
        {"mode": "${oc.env:WANDB_MODE,null}"}, "If given, it replaces the run's own value."
    )
