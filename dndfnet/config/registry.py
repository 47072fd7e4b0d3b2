"""Heads and backbones by name. A stored file holds such a name, and never a module to import."""

import hashlib
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from importlib.metadata import entry_points
from typing import Any, TypeVar, get_type_hints

from pydantic import PositiveFloat, create_model

from dndfnet.config.base import Settings, setting
from dndfnet.config.model import EnsembleConfig, ForestConfig, MlpConfig, SoftmaxConfig
from dndfnet.errors import UserError

T = TypeVar("T", bound=Callable[..., Any])

HEADS: dict[str, Callable[..., Any]] = {}  # from a width, the classes and its groups of settings
BACKBONES: dict[str, Callable[..., Any]] = {}
# Ours are declared ahead of their heads, so that a typo is refused without waiting for torch.
_OURS: dict[str, type[Settings]] = {
    "forest": ForestConfig,
    "softmax": SoftmaxConfig,
    "ensemble": EnsembleConfig,
    "mlp": MlpConfig,
}
_GROUPS = "sweep", "study", "stages"
_SETTINGS = dict(_OURS)
_FORESTS = {"forest"}
_CODE: dict[str, str] = {}  # a digest of each plug-in, by the override that chooses it


def register_head(name: str) -> Callable[[T], T]:
    """Make a `dndfnet.Head` available as head=NAME.

    Its constructor takes the width of the features and the number of classes. Its further
    arguments, and `lr_multiplier`, become the settings NAME.*. A `dndfnet.ForestHead` takes the
    forest.* settings as its third argument, and has their rate.
    """

    def register(kind: T) -> T:
        from dndfnet.config.run import Config

        if name in _OURS and name not in HEADS and kind.__module__.startswith("dndfnet."):
            HEADS[name] = kind
            return kind
        if not name.isidentifier() or name in {
            *dir(Config),
            *Config.model_fields,
            *_OURS,
            *_GROUPS,
        }:
            raise UserError(f"A head cannot be called {name!r}. Give one word that is no setting.")
        is_a_forest = getattr(kind, "takes_forest_settings", False)
        own = _arguments(kind, ["width", "classes", *["forest"] * is_a_forest])
        rate = PositiveFloat, setting(getattr(kind, "lr_multiplier", 1.0), "Its rate over train.lr")
        fields: dict[str, Any] = own if is_a_forest else {"lr_multiplier": rate} | own
        _SETTINGS[name] = create_model(name, __base__=Settings, **fields)
        _CODE[f"head={name}"] = _digest(kind)
        (_FORESTS.add if is_a_forest else _FORESTS.discard)(name)
        HEADS[name] = lambda width, classes, given, *forest: kind(
            width, classes, *forest, **{key: getattr(given, key) for key in own}
        )
        return kind

    return register


def register_backbone(name: str) -> Callable[[T], T]:
    """Make a module available as backbone.name=NAME. docs/api.md says what it takes and gives."""

    def register(kind: T) -> T:
        if name in ("googlenet", "lenet") and not kind.__module__.startswith("dndfnet."):
            raise UserError(f"A backbone cannot be called {name!r}, as dndfnet has one.")
        BACKBONES[name] = kind
        if not kind.__module__.startswith("dndfnet."):
            _CODE[f"backbone.name={name}"] = _digest(kind)
        return kind

    return register


def head_names() -> list[str]:
    load_plugins()
    return [*_SETTINGS]


def is_forest_head(name: str) -> bool:
    """Whether it takes the forest.* settings."""
    load_plugins()
    return name in _FORESTS


def is_plugin_head(name: str) -> bool:
    return name not in _OURS


def is_plugin_backbone(name: str) -> bool:
    load_plugins()
    return name in BACKBONES.keys() - {"googlenet", "lenet"}


def head_settings(name: str) -> type[Settings]:
    if name not in head_names():
        raise UserError(
            f"There is no head named {name!r}, only {', '.join(head_names())}. If it is a "
            "plug-in's, install that; in Python, register it first."
        )
    return _SETTINGS[name]


def plugin_code(head: str, backbone: str) -> dict[str, str]:
    """A digest of each of the two that is a plug-in, if its source can be read."""
    load_plugins()
    chosen = f"head={head}", f"backbone.name={backbone}"
    return {each: _CODE[each] for each in chosen if _CODE.get(each)}


@cache
def load_plugins() -> None:
    for plugin in entry_points(group="dndfnet.plugins"):
        try:
            plugin.load()
        except Exception as error:  # it is someone else's code
            raise UserError(
                f"The plug-in {plugin.value} failed to load: {error} Mend or uninstall it."
            ) from error


def _digest(kind: Any) -> str:
    """Of its methods and constants, and those of its bases in its package, without comments."""
    package, lines = kind.__module__.partition(".")[0], []
    bases = [c for c in getattr(kind, "__mro__", ()) if c.__module__.partition(".")[0] == package]
    members = [item for each in bases for item in sorted(vars(each).items())] or [("", kind)]
    for name, member in members:
        code = member.func if isinstance(member, cached_property) else member
        code = inspect.unwrap(getattr(code, "fget", code))
        if inspect.isfunction(code):
            with suppress(OSError):  # it has no source
                source = inspect.getsource(code)
                lines += re.sub(r'(?s)""".*?"""|#[^\n]*', "", source).splitlines()
        elif not name.startswith("__"):
            lines.append(f"{name} = {_spelt(member)}")
    text = "\n".join(line.rstrip() for line in lines if line.strip())
    return text and hashlib.sha256(text.encode()).hexdigest()[:16]


def _spelt(value: Any) -> str:
    """In full, and alike in every process: without addresses, and with sets in order."""
    if isinstance(value, dict):
        value = [*value.items()]
    elif hasattr(type(value), "tolist"):  # an array or a tensor
        value = value.tolist()
    if isinstance(value, set | frozenset):
        return str(sorted(map(_spelt, value)))
    if isinstance(value, list | tuple):
        return str([*map(_spelt, value)])
    return re.sub(r" at 0x\w+", "", repr(value))


def _arguments(kind: Any, given: list[str]) -> dict[str, Any]:
    """The type and the declaration of each argument after those that dndfnet gives."""
    types, found = get_type_hints(kind.__init__), {}
    arguments = [*inspect.signature(kind).parameters.values()]
    if "forest" in given and (len(arguments) < 3 or arguments[2].default is not arguments[2].empty):
        raise UserError(
            f"The constructor of {kind.__name__} must begin with ({', '.join(given)}), and pass "
            "those on to ForestHead's."
        )
    for each in arguments[len(given) :]:
        if each.default is each.empty:
            raise UserError(f"Give the argument {each.name} of {kind.__name__} a default value.")
        untyped = bool if isinstance(each.default, bool) else Any
        found[each.name] = types.get(each.name, untyped), setting(each.default, each.name)
    return found


def head_in_words(head: str) -> str:
    """A name without a vowel is an abbreviation."""
    return head if {*head} & {*"aeiouy"} else head.upper()


def the_head(head: str) -> str:
    """A plug-in's name may be an adjective, as in "the balanced head"."""
    return f"the {head_in_words(head)}" + ("" if head in _OURS else " head")
