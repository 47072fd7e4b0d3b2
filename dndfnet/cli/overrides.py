"""From Hydra overrides to checked settings."""

import copy
import difflib
import hashlib
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, TypeVar, cast

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType, Quote, QuotedString
from hydra.errors import HydraException
from hydra.initialize import get_gh_backup, restore_gh_from_backup
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from dndfnet.cli.continuing import inherited
from dndfnet.config import evaluation
from dndfnet.config.base import Settings
from dndfnet.config.evaluation import EvalConfig
from dndfnet.config.run import ADJUSTABLE, PATH_KEYS, Config, flatten, is_operational
from dndfnet.config.training import USUAL_RATES
from dndfnet.errors import UserError
from dndfnet.runtime.run_dir import RunDir

S = TypeVar("S", bound=Settings)

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package when it is installed, and beside it in a clone.
_CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.with_name("conf")
_GROUPS = ("experiment", "cluster", "data")


def run_config(arguments: Sequence[str]) -> Config:
    """The settings of one training run."""
    overrides = parse(arguments, PATH_KEYS)
    values = run_values(overrides)
    values["run_dir"] = values["run_dir"] or default_run_dir(values["experiment"], overrides)
    return with_inherited(values, overrides)


def eval_config(arguments: Sequence[str]) -> EvalConfig:
    overrides = parse(arguments, evaluation.PATH_KEYS)
    return checked(EvalConfig, composed("eval", overrides, evaluation.PATH_KEYS))


def take_own(arguments: Sequence[str], keys: Collection[str]) -> tuple[dict[str, str], list[str]]:
    """Separate a command's own key=value options from the overrides that it passes on."""
    pairs = [argument.partition("=") for argument in arguments]
    own = {key: value for key, _, value in pairs if key in keys}
    return own, ["".join(pair) for pair in pairs if pair[0] not in keys]


def parse(arguments: Sequence[str], path_keys: Collection[str]) -> list[Override]:
    """The last override of each key. A path needs no quotes for Hydra, whatever it holds."""
    parser = OverridesParser.create()
    overrides: dict[str, Override] = {}
    for argument in arguments:
        if not isinstance(argument, str) or "=" not in argument:
            raise UserError(f"Expected key=value, not {argument!r}. --help shows examples.")
        key, _, value = argument.partition("=")
        if key in path_keys or (key == "data.classes" and path_keys):
            if not value:
                raise UserError(f"{key}= is empty. Give a path.")
            if value != "null" and value[0] not in "'\"[":
                argument = f"{key}={QuotedString(value, Quote.single).with_quotes()}"
        try:
            override = parser.parse_overrides([argument])[0]
        except HydraException as error:
            raise UserError(
                f"Cannot read {argument!r}: {str(error).splitlines()[0]}. "
                "Give each override by itself, and quote unusual text "
                f"""for Hydra, as in "{key}='…'"."""
            ) from error
        overrides.pop(override.key_or_group, None)
        overrides[override.key_or_group] = override
    return list(overrides.values())


def composed(
    config_name: str, overrides: Sequence[Override], path_keys: Collection[str]
) -> dict[str, Any]:
    """Plain values from a config in conf/, with paths made absolute."""
    groups = _GROUPS if config_name == "config" else ()
    plain = [o for o in overrides if o.type is OverrideType.CHANGE and o.key_or_group not in groups]
    try:
        for override in overrides:
            _require_known(override, _known_keys(config_name), groups)
        others = tuple(str(each.input_line) for each in overrides if each not in plain)
        config = copy.deepcopy(_presets(config_name, others))
        for override in plain:
            OmegaConf.update(config, override.key_or_group, override.value(), merge=True)
        for key in path_keys:
            if (path := OmegaConf.select(config, key)) is not None:
                OmegaConf.update(config, key, _absolute(path))
        return cast(dict, OmegaConf.to_container(config, resolve=True))
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(" ".join(str(error.__cause__ or error).splitlines()[:2])) from error


@lru_cache
def _presets(config_name: str, overrides: tuple[str, ...]) -> DictConfig:
    """Composing takes a tenth of a second, which a sweep would pay for each of its runs."""
    with _our_hydra():
        return compose(config_name, list(overrides))


@contextmanager
def _our_hydra() -> Iterator[None]:
    """Hydra's state is global, and a program that calls dndfnet may have its own."""
    theirs = get_gh_backup()
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(_CONF), version_base="1.3"):
            yield
    finally:
        restore_gh_from_backup(theirs)


def checked(kind: type[S], values: dict[str, Any]) -> S:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first_of_each_key = {_key(problem): problem for problem in reversed(error.errors())}
        raise UserError("\n".join(map(_complaint, first_of_each_key.values()))) from error


def run_values(overrides: Sequence[Override]) -> dict[str, Any]:
    """Another optimiser than the preset's brings its usual rate, unless a rate is given."""
    values = composed("config", overrides, PATH_KEYS)
    if isinstance(file := values["data"]["classes"], str):
        values["data"]["classes"] = _classes_in(Path(file).expanduser())
    given = {override.key_or_group for override in overrides}
    if "train.optimizer" in given and "train.lr" not in given:
        preset = composed("config", [o for o in overrides if o.key_or_group == "experiment"], ())
        if (chosen := values["train"]["optimizer"]) != preset["train"]["optimizer"]:
            values["train"]["lr"] = USUAL_RATES.get(str(chosen), values["train"]["lr"])
    return values


def _classes_in(file: Path) -> list[str]:
    from dndfnet.data.finding.layouts.class_lists import read_class_list

    if not file.is_file():
        raise UserError(f"data.classes={file} is not a file. Give one, or a list as in [a,b].")
    return read_class_list(file)


def with_inherited(values: dict[str, Any], overrides: Sequence[Override]) -> Config:
    given = {override.key_or_group: override.value() for override in overrides}
    keys = set(given)
    for group in {"cluster", "data"} & keys:
        spelt = OmegaConf.to_container(OmegaConf.load(_CONF / group / f"{given[group]}.yaml"))
        keys |= set(flatten(cast(dict, spelt))) | set(flatten(values[group], f"{group}."))
    names_only_a_run = "run_dir" in given and "experiment" not in given
    experiment = None if names_only_a_run else values["experiment"]
    for key, value in inherited(RunDir(values["run_dir"]), experiment, keys).items():
        group, _, name = key.rpartition(".")
        (values[group] if group else values)[name] = value
    if isinstance(values["planned"], list | tuple):
        values["planned"] = [key for key in values["planned"] if key not in given]
    return checked(Config, values)


@cache
def _known_keys(config_name: str) -> list[str]:
    return list(flatten(cast(dict, OmegaConf.to_container(_presets(config_name, ())))))


def _key(problem: Any) -> str:
    return ".".join(part for part in problem["loc"] if isinstance(part, str))


def _complaint(problem: Any) -> str:
    key = _key(problem)
    reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if problem["type"] == "tuple_type":
        reason = "should be a list, as in [a,b,c]"
    if isinstance(problem["input"], dict):
        return f"{key}: {reason}." if key else f"{reason}."
    return f"{key}={problem['input']} is not possible: {reason}."


def _require_known(override: Override, known: Collection[str], groups: Collection[str]) -> None:
    key = override.key_or_group
    if override.is_sweep_override():
        raise UserError(
            f"{override.input_line} gives several values. Write a list as [a,b] and a number "
            "without commas. To train a sweep, add --multirun or use slurm/sweep.sh."
        )
    if key in groups:
        choices = sorted(file.stem for file in (_CONF / key).glob("*.yaml"))
        if override.value() not in choices:
            hint = " To name a folder of images, give data.root=DIR." if key == "data" else ""
            raise UserError(f"{override.input_line} is not one of {', '.join(choices)}.{hint}")
    elif key not in known and not any(key.startswith(f"{name}.") for name in known):
        similar = [name for name in known if key in name.split(".")][:3]
        similar = similar or difflib.get_close_matches(key, known, 2)
        flag = "dndfnet-train --cfg" if groups else "dndfnet-eval --help"
        flag = "conf/sweep/fair.yaml" if key.startswith("sweep.") else flag
        hint = f"Did you mean {' or '.join(similar)}?" if similar else f"{flag} lists them."
        raise UserError(f"There is no setting named {key}. {hint}")


def _absolute(path: Any) -> Any:
    if OmegaConf.is_list(path):
        return [_absolute(one) for one in path]
    return str(Path(str(path)).expanduser().absolute())


def default_run_dir(experiment: str, overrides: Sequence[Override]) -> str:
    """The same for every rank and every restart, and different for another configuration."""
    labels = [
        label(override)
        for override in overrides
        if (key := override.key_or_group) == "data.root"
        or not (key == "experiment" or key in ADJUSTABLE or is_operational(key))
    ]
    return str(Path("runs", folder_name([experiment, *sorted(labels)])).absolute())


def label(override: Override) -> str:
    key, value = override.key_or_group, override.value()
    if key == "data.root":
        return Path(os.path.realpath(str(value))).name
    return f"{key}-{value}"


def folder_name(labels: Iterable[str]) -> str:
    name = "_".join(labels)
    safe = re.sub(r"[^\w.+-]+", "-", name, flags=re.ASCII)[:120]
    return (
        name if safe == name else f"{safe}_{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"
    )
