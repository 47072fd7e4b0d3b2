"""The checked settings of a run or of an evaluation, from its command line."""

import logging
import os
from collections.abc import Sequence
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from hydra.core.override_parser.types import Override
from pydantic import create_model

from dndfnet.config import evaluation
from dndfnet.config.base import Settings
from dndfnet.config.evaluation import EvalConfig
from dndfnet.config.overrides import assign, composed, layers, parse, take_own
from dndfnet.config.precedence import Layer, begun_with
from dndfnet.config.registry import head_settings
from dndfnet.config.run import PATH_KEYS, Config, as_typed, flatten
from dndfnet.config.validation import checked
from dndfnet.errors import UserError
from dndfnet.launch.continuing import inherited, keys_of
from dndfnet.launch.run_names import default_folders, difference_from, next_free_folder
from dndfnet.runtime.identity import Identity
from dndfnet.runtime.run_dir import OverriddenConfig, RunDir

log = logging.getLogger(__name__)

S = TypeVar("S", bound=Settings)

MULTIRUN = {"--multirun", "-m"}
STUDY_FILE = "study.json"
_OF_SCALING = {"network.normalize_features", "network.standardize_features"}


def is_a_study(arguments: Sequence[str]) -> bool:
    """A grid and a fair sweep count too."""
    groups = {str(each).lstrip("+").partition("=")[0].partition(".")[0] for each in arguments}
    return bool(groups & {*MULTIRUN, "sweep", "study", "stages"}) or names_a_study_file(arguments)


def names_a_study_file(arguments: Sequence[str]) -> bool:
    given = dict(str(each).lstrip("+").partition("=")[::2] for each in arguments)
    has_one = "run_dir" in given and Path(given["run_dir"], STUDY_FILE).expanduser().is_file()
    return "study" in given or has_one


def group_settings(
    kind: type[S], group: str, arguments: Sequence[str]
) -> tuple[S, str | None, list[str]]:
    """Those under GROUP.*, the value of GROUP itself, and the other overrides."""
    keys = {
        key
        for each in arguments
        if (key := each.partition("=")[0]).lstrip("+").partition(".")[0] == group
    }
    of_the_group, others = take_own(arguments, keys)
    name = of_the_group.pop(group, None)
    holder = _holder(kind, group)
    values = composed(holder, parse([f"{key}={value}" for key, value in of_the_group.items()], ()))
    return getattr(checked(holder, values), group), name, others


@cache
def _holder(kind: type[Settings], group: str) -> type[Settings]:
    fields: dict[str, Any] = {group: (kind, ...)}
    return create_model(group, __base__=Settings, **fields)


def run_config(arguments: Sequence[str], *further: Layer) -> Config:
    """The settings of one training run."""
    overrides = parse(arguments, PATH_KEYS)
    values = run_values(overrides, *further)
    if values["run_dir"]:
        return with_inherited(values, overrides)
    return _in_default_folder(values, overrides)


def _in_default_folder(values: dict[str, Any], overrides: Sequence[Override]) -> Config:
    """It continues a run only if that is the one which it would train from nothing."""

    def placed(folder: Path) -> Config:
        return with_inherited(deepcopy(values) | {"run_dir": str(folder)}, overrides)

    ignored = checked(Config, values | {"run_dir": ""}).ignored_keys()
    *taken, new = default_folders(values["experiment"], overrides, ignored)
    difference = None
    for folder in taken:
        config = placed(folder)
        difference = difference_from(config)
        if not difference:
            return config
    folder = next_free_folder(taken, new)
    if folder == new and difference:
        log.warning(f"This is a new run, because {taken[-1]} {difference}")
    return placed(folder)


def eval_config(arguments: Sequence[str]) -> EvalConfig:
    overrides = parse(arguments, evaluation.PATH_KEYS)
    return checked(EvalConfig, composed(EvalConfig, overrides, evaluation.PATH_KEYS))


def scoring_of(config: Config, *overrides: str) -> EvalConfig:
    """With the data where it is now, which may have moved since the last checkpoint was saved."""
    settings = eval_config(overrides)
    data = {k: getattr(config.data, k) if v is None else v for k, v in settings.data.items()}
    of_the_run = {"run": (config.run_dir,), "data": data, "wandb": {"mode": config.wandb.mode}}
    return settings.model_copy(update=of_the_run)


def run_values(overrides: Sequence[Override], *further: Layer) -> dict[str, Any]:
    """Composed first and interpreted afterwards, so that a recipe and a command mean the same."""
    values = composed(Config, overrides, PATH_KEYS, further)
    written = layers(overrides, further)
    head_settings(str(values["head"]))
    if isinstance(file := values["data"]["classes"], str):
        values["data"]["classes"] = _classes_in(Path(file).expanduser())
    if str(values["backbone"]["name"]).startswith("local-dir:"):
        values["backbone"]["relative_to"] = str(Path.cwd())
    if rate := written.derived_rate(str(values["train"]["optimizer"])):
        values["train"]["lr"] = rate
    given = written.given_keys()
    if _are_vectors(values["data"]) and not given & _OF_SCALING:  # they may come at any scale
        values["network"] |= {"normalize_features": False, "standardize_features": True}
    is_chosen = "wandb.mode" in given or "WANDB_MODE" in os.environ
    if "WANDB_SWEEP_ID" in os.environ and not is_chosen:  # its agent waits for the results
        values["wandb"]["mode"] = "online"
    if isinstance(values["planned"], list) and "planned" not in given:
        values["planned"] = [key for key in values["planned"] if key not in given]
    return values


def chooses_a_precision(arguments: Sequence[str]) -> bool:
    """Whether the user has written one, or named a cluster's preset, which has its own."""
    return bool({"precision", "cluster"} & layers(parse(arguments, PATH_KEYS)).given_keys())


def name_ignored(arguments: Sequence[str], configs: Sequence[Config]) -> None:
    """The command's overrides that have no effect on any of these runs."""
    ignored = set.intersection(*(config.ignored_keys() for config in configs))
    given = dict.fromkeys(each.partition("=")[0].lstrip("+") for each in arguments)
    if keys := [key for key in given if key in ignored]:
        verb = "have" if len(keys) > 1 else "has"
        log.warning(
            f"{' and '.join(keys)} {verb} no effect here, given the head and the other settings."
        )


def _are_vectors(data: dict[str, Any]) -> bool:
    if not str(data["root"]).lower().endswith(".npz"):
        return data["builtin"] == "letter"
    from dndfnet.data.finding.arrays.mnist import is_keras_mnist

    return not is_keras_mnist(Path(data["root"]))


def _classes_in(file: Path) -> list[str]:
    from dndfnet.data.finding.layouts.class_lists import read_class_list

    if not file.is_file():
        raise UserError(f"data.classes={file} is not a file. Give one, or a list as in [a,b].")
    if len(classes := read_class_list(file)) < 2:
        raise UserError(
            f"data.classes={file} names {len(classes)} of the two or more classes that a run "
            "needs. List one class a line."
        )
    return classes


def with_inherited(values: dict[str, Any], overrides: Sequence[Override]) -> Config:
    """The checked settings. A run that has begun is its own `Source.BEGUN_WITH`."""
    given = keys_of(overrides)
    start = values["init_from"] or values["backbone"]["init_from"]
    if start and "backbone.embedding" not in given:  # it decides what the weights are called
        from dndfnet.inference.saved_run import SavedRun

        if parent := SavedRun.glance(str(start)):
            values["backbone"]["embedding"] = parent.config.backbone.embedding
    presets = flatten(values)
    kept = inherited(RunDir(values["run_dir"]), values["experiment"], given)
    for key, value in kept.items():
        assign(values, key, value)
    if isinstance(values["planned"], list | tuple):
        values["planned"] = [key for key in values["planned"] if key not in given]
    config = checked(OverriddenConfig, values | {"overridden": sorted(given)})
    if "experiment" in given:
        _name_what_it_keeps(config, begun_with(kept, presets))
    return config


def _name_what_it_keeps(config: Config, kept: dict[str, Any]) -> None:
    settings = Identity(config).settings
    acting = [key for key in kept if key in settings]
    if kept.get("precision") == "tf32":  # which no experiment has, so it came from the GPU
        acting = [key for key in acting if key != "precision"]
    if config.backbone.inputs:  # vectors have no backbone, whatever the experiment says
        acting = [key for key in acting if not key.startswith("backbone.")]
    if acting:
        values = " ".join(f"{key}={as_typed(kept[key])}" for key in acting)
        log.warning(
            f"{config.run_dir} keeps its own {values}. For the values that the experiment has now, "
            "give a new run_dir."
        )
