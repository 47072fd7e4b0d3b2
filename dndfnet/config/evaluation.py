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
        "runs/demo", "A run, a checkpoint, a sweep, or [A,B,C] for an ensemble", min_length=1
    )
    baseline: Paths = setting(None, "A run, [A,B,C] or a sweep over seeds, to compare with")
    timm: str | None = setting(None, "Score this pretrained timm classifier instead of a run")
    checkpoint: PositiveInt | None = setting(None, "The step to score; null is the newest")
    crops: Literal[1, 10] = setting(1, "Crops to average for each image")
    paths: PositiveInt | None = setting(None, "Paths to follow in each tree; null is all")
    temperature: Temperature = setting(1.0, "Splits predict with σ(f / this); above 1 is softer")
    split: Literal["val", "holdout"] | None = setting(
        None, "The samples to score; null is those that training watched"
    )
    among: Literal["all", "present"] | None = setting(
        None, "The classes to predict among; null is present for ImageNet-A and -R, and else all"
    )
    out: str | None = setting(None, "The report's folder; null is eval/ in the run")
    names: Annotated[tuple[Name, ...], BeforeValidator(_listed)] = setting(
        None, "Names for legends and tables, as in [Ours,Control]; the baseline's comes last"
    )
    rescore: bool = setting(False, "Ignore stored results")
    overwrite: bool = setting(False, "Replace files that are not as dndfnet wrote them")
    device: Device = setting("auto", "auto, cpu, cuda or cuda:N")
    precision: Precision | None = setting(None, "Replaces the run's own value")
    train: dict[str, Any] = setting({"micro_batch_size": None}, "Replaces the run's own value")
    data: dict[str, Any] = setting(dict.fromkeys(_OF_DATA), "Replaces the run's own value")
    wandb: dict[str, Any] = setting(
        {"mode": "${oc.env:WANDB_MODE,null}"}, "Replaces the run's own value"
    )
