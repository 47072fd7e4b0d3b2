"""Reading Hydra overrides, and applying them to the presets in conf/."""

import difflib
import json
import math
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from datetime import datetime
from fractions import Fraction
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Glob, Override, Quote, QuotedString
from hydra.errors import HydraException
from hydra.initialize import get_gh_backup, restore_gh_from_backup
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dndfnet import outages
from dndfnet.config.base import Settings
from dndfnet.config.precedence import Layer, Layers, Source
from dndfnet.config.run import Config, flatten
from dndfnet.errors import UserError, counted

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package when it is installed, and beside it in a clone.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.with_name("conf")
MAX_SWEPT = 1000  # runs
_GROUPS = ("experiment", "cluster", "data")
CHOOSING_PRESETS = (*_GROUPS, "config_dir")
_PYTHONS_NULL = "None"  # as f-strings and wandb's agents write it


def without_flags(arguments: Sequence[str]) -> list[str]:
    """With Hydra's `--config-dir DIR` as the override config_dir=DIR, which sweeps pass on."""
    rest, plain = iter(arguments), []
    for argument in rest:
        flag, _, folder = str(argument).partition("=")
        is_the_flag = flag in ("--config-dir", "-cd")
        plain.append(f"config_dir={folder or next(rest, '')}" if is_the_flag else argument)
    return plain


def take_own(arguments: Sequence[str], keys: Collection[str]) -> tuple[dict[str, str], list[str]]:
    """Separate a command's own key=value options from the overrides that it passes on."""
    pairs = [argument.partition("=") for argument in arguments]
    own = {key: value for key, _, value in pairs if key in keys}
    return own, ["".join(pair) for pair in pairs if pair[0] not in keys]


def parse(arguments: Sequence[str], path_keys: Collection[str]) -> list[Override]:
    """The last override of each key. A path needs no quotes for Hydra, whatever it holds."""
    overrides: dict[str, Override] = {}
    for argument in without_flags(arguments):
        if not isinstance(argument, str) or "=" not in argument:
            raise UserError(f"Expected key=value, not {argument!r}. --help shows examples.")
        key, _, value = argument.partition("=")
        if (dotted := re.sub(r"\[(-?\d+)\]", r".\1", key)) != key:
            raise UserError(f"Name a place in a list with a dot, as in {dotted}={value}.")
        if value == _PYTHONS_NULL:
            argument, value = f"{key}=null", "null"
        if key in path_keys or (key == "data.classes" and path_keys):
            if not value:
                raise UserError(f"{key}= is empty. Give a path.")
            if value != "null" and value[0] not in "'\"[":
                argument = f"{key}={QuotedString(value, Quote.single).with_quotes()}"
        try:
            override = _parsed(argument)
        except HydraException as error:
            raise UserError(
                f"Cannot read {argument!r}: {str(error).splitlines()[0]}. "
                "Give each override by itself, and quote unusual text "
                f"""for Hydra, as in "{key}='…'"."""
            ) from error
        overrides.pop(override.key_or_group, None)
        overrides[override.key_or_group] = override
    return list(overrides.values())


@lru_cache(maxsize=4096)
def _parsed(argument: str) -> Override:
    """A study asks for the same few overrides thousands of times."""
    return _parser().parse_overrides([argument])[0]


@cache
def _parser() -> OverridesParser:
    parser = OverridesParser.create()
    parser.functions.functions["range"] = _range
    return parser


def _range(start: float, stop: float | None = None, step: float = 1) -> ChoiceSweep:
    """Hydra's own gathers rounding errors as it counts, and `sort` reverses it to other values."""
    if stop is None:
        start, stop = 0, start
    if not step:
        return ChoiceSweep(list=[])
    kind = int if all(isinstance(number, int) for number in (start, stop, step)) else float
    first, end, stride = (Fraction(str(number)) for number in (start, stop, step))
    count = min(math.ceil((end - first) / stride), MAX_SWEPT + 1)  # one too many is refused too
    return ChoiceSweep(list=[kind(first + number * stride) for number in range(count)])


def swept_values(override: Override, overrides: Sequence[Override]) -> Iterator[str]:
    """In one order for every rank and every task of an array."""
    sweep: Any = override.value()
    if isinstance(sweep, Glob):
        return iter(sweep.filter(choices(override.key_or_group, _config_dir(overrides))))
    sweep.shuffle = False
    return override.sweep_string_iterator()


def choices(group: str, config_dir: str | None) -> list[str]:
    """The presets of a group: ours, and those in the user's folder."""
    folders = [CONF, Path(config_dir)] if config_dir else [CONF]
    return sorted({file.stem for each in folders for file in each.glob(f"{group}/*.yaml")})


def composed(
    kind: type[Settings],
    overrides: Sequence[Override],
    path_keys: Collection[str] = (),
    further: Sequence[Layer] = (),
) -> dict[str, Any]:
    """The defaults, a run's presets, and then the overrides and any `further` layers.

    Interpolations are worked out, and paths are made absolute.
    """
    groups = _GROUPS if kind is Config else ()
    values = deepcopy(kind.defaults())
    config_dir, known = _config_dir(overrides), [*flatten(values)]
    if groups:
        overrides = [override for override in overrides if override.key_or_group != "config_dir"]
    for override in overrides:
        _require_known(override, known, groups, config_dir)
    command: dict[str, Any] = {override.key_or_group: override.value() for override in overrides}
    chosen = {group: command.pop(group) for group in groups if group in command}
    try:
        if groups:
            presets = tuple(f"{group}={name}" for group, name in chosen.items())
            _merge(values, _presets(presets, config_dir, outages.commands if config_dir else 0))
            values["experiment"] = chosen.get("experiment", values["experiment"])
        for key, value in Layers([*further, Layer(Source.COMMAND, command)]).values().items():
            assign(values, key, value)
        _merge(values, _resolved(_interpolated(values), (*os.environ.items(),), outages.commands))
    except (HydraException, OmegaConfBaseException, ValueError, yaml.YAMLError) as error:
        lines = str(error.__cause__ or error).splitlines()
        if full_key := getattr(error, "full_key", None):
            lines = [f"Cannot work out {full_key}:", lines[0]]
        raise UserError(" ".join(lines[:4])) from error
    for key, value in flatten(values).items():
        if key in path_keys and value is not None:
            assign(values, key, _absolute(value))
    return values


def assign(values: dict[str, Any], key: str, value: Any) -> None:
    """By dotted key. Its last part may be a place in a list."""
    name, _, rest = key.partition(".")
    if isinstance(own := values.get(name), list) and rest:
        if rest not in map(str, range(-len(own), len(own))):
            raise UserError(f"There is no {key}, as that list has {counted(len(own), 'value')}.")
        own[int(rest)] = value
    elif rest:
        values[name] = own if isinstance(own, dict) else {}
        assign(values[name], rest, value)
    else:
        _merge(values, {name: value})


def _merge(values: dict[str, Any], others: dict[str, Any]) -> None:
    for name, value in others.items():
        if isinstance(value, dict):
            values[name] = values[name] if isinstance(values.get(name), dict) else {}
            _merge(values[name], value)
        else:  # a recipe, or one of a sweep's values, may have Python's null too
            values[name] = None if value == _PYTHONS_NULL else deepcopy(value)


def _interpolated(values: dict[str, Any]) -> str:
    """As JSON, the values that have a ${…}, and those that they may name.

    OmegaConf takes 20 ms for all the settings, which a study would pay thousands of times.
    """
    text = " ".join(filter(lambda each: "${" in each, map(str, flatten(values).values())))
    named = {*re.findall(r"\w+", text)}

    def part(group: dict[str, Any]) -> dict[str, Any]:
        return {
            name: part(value) if isinstance(value, dict) else value
            for name, value in group.items()
            if isinstance(value, dict) or "${" in str(value) or name in named
        }

    return json.dumps(part(values), default=str)


@lru_cache
def _resolved(values: str, environment: tuple[tuple[str, str], ...], _command: int) -> Any:
    if began := dict(environment).get("DNDFNET_FIRST_START"):  # a requeued job must find its run
        moment = datetime.fromtimestamp(int(began))
        OmegaConf.register_new_resolver("now", lambda form: moment.strftime(form), replace=True)
    return OmegaConf.to_container(OmegaConf.create(json.loads(values)), resolve=True)


def layers(overrides: Sequence[Override], further: Sequence[Layer] = ()) -> Layers:
    """Where each of the values that `composed` gives for a run was written."""
    command = {override.key_or_group: override.value() for override in overrides}
    chosen = tuple(f"{group}={command[group]}" for group in _GROUPS if group in command)
    if config_dir := _config_dir(overrides):
        files = _files(chosen, config_dir, outages.commands)
    else:  # ours can pass for one
        files = [Layer(Source.PRESET, flatten(_presets(chosen, None, 0)))]
    defaults = Layer(Source.DEFAULT, flatten(Config.defaults()))
    return Layers([defaults, *files, *further, Layer(Source.COMMAND, command)])


@lru_cache
def _presets(chosen: tuple[str, ...], config_dir: str | None, _command: int) -> dict[str, Any]:
    """Composing takes a tenth of a second, which a sweep would pay for each of its runs."""
    if config_dir:
        _files(chosen, config_dir, _command)  # which refuses what Hydra would pass over
    with _hydra(config_dir) as search_path:
        presets = compose("config", [*chosen, *search_path])
    if OmegaConf.is_dict(presets.get("experiment")):
        raise UserError("Begin the experiment's file with the line '# @package _global_'.")
    return cast(dict, OmegaConf.to_container(presets))


@lru_cache
def _files(chosen: tuple[str, ...], config_dir: str, _command: int) -> list[Layer]:
    with _hydra(config_dir) as search_path:
        loader = GlobalHydra.instance().config_loader()
        listed = loader.compute_defaults_list("config", [*chosen, *search_path], RunMode.RUN)
    found = []
    for each in listed.defaults:
        name = f"{str(each.config_path).removesuffix('.yaml')}.yaml"
        if file := next((f for f in (CONF / name, Path(config_dir, name)) if f.is_file()), None):
            with file.open("rb") as stream:
                values = _values_of(OmegaConf.load(stream), each.package)
            if any(key.startswith("hydra.") for key in values):
                raise UserError(
                    f"dndfnet cannot follow the hydra: section of {file}. Remove it, and give "
                    "run_dir=DIR, or --multirun with the values to sweep."
                )
            _require_no_group_is_a_value(values, file)
            found.append(Layer(Source.PRESET, values, is_a_recipe=file != CONF / name))
    return found


def _require_no_group_is_a_value(values: dict[str, Any], file: Path) -> None:
    """Hydra would let a later preset replace `cluster: gpu` without a word."""
    for group, own in Config.defaults().items():
        if own and isinstance(own, dict) and group in values:
            fix = f"Write its settings below it, such as {next(iter(own))}"
            if group in _GROUPS:
                fix += f", or choose a preset on the command line, as {group}=NAME"
            raise UserError(f"In {file}, {group} has a value, but it is a group. {fix}.")


@contextmanager
def _hydra(config_dir: str | None) -> Iterator[list[str]]:
    """Yields the overrides that let it find the user's presets."""
    folder = QuotedString(f"file://{config_dir}", Quote.single).with_quotes()
    # Hydra's state is global, and a program that calls dndfnet may have its own.
    theirs = get_gh_backup()
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            yield [f"hydra.searchpath=[{folder}]"] if config_dir else []
    finally:
        restore_gh_from_backup(theirs)


def _values_of(config: Any, package: str | None = None) -> dict[str, Any]:
    values: Any = OmegaConf.to_container(config)
    return flatten(values if isinstance(values, dict) else {}, f"{package}." if package else "")


def _config_dir(overrides: Sequence[Override]) -> str | None:
    values = (each.value() for each in overrides if each.key_or_group == "config_dir")
    given = [_absolute(value) for value in values if value is not None]
    if not given:
        return None
    if not (files := [file for each in _GROUPS for file in Path(given[0]).glob(f"{each}/*.yaml")]):
        raise UserError(f"--config-dir {given[0]} has no experiment/NAME.yaml. Put yours there.")
    for file in files:
        if (ours := CONF / file.parent.name / file.name).exists() and not ours.samefile(file):
            raise UserError(f"{file} has the name of one of dndfnet's presets. Rename it.")
    return given[0]


def _require_known(
    override: Override, known: Collection[str], groups: Collection[str], config_dir: str | None
) -> None:
    key = override.key_or_group
    if override.is_sweep_override():
        raise UserError(
            f"{override.input_line} gives several values. Write a list as [a,b] and a number "
            "without commas. To train a sweep, add --multirun or use slurm/sweep.sh."
        )
    if override.is_delete():
        raise UserError(f"{key} cannot be deleted. Give it a value, or leave it out.")
    if key in groups:
        if override.value() not in (names := choices(key, config_dir)):
            hint = " To name a folder of images, give data.root=DIR." if key == "data" else ""
            raise UserError(f"{override.input_line} is not one of {', '.join(names)}.{hint}")
    elif key not in known and not any(key.startswith(f"{name}.") for name in known):
        similar = [name for name in known if key in name.split(".")][:3]
        similar = similar or difflib.get_close_matches(key, known, 2)
        hint = f"Did you mean {' or '.join(similar)}?" if similar else "See docs/settings.md."
        raise UserError(f"There is no setting named {key}. {hint}")


def _absolute(path: Any) -> Any:
    if isinstance(path, list):
        return [_absolute(one) for one in path]
    return str(Path(str(path)).expanduser().absolute())
