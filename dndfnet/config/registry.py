"""Heads and backbones by name. A stored file holds such a name, and never a module to import."""

import inspect
from collections.abc import Callable
from functools import cache
from importlib.metadata import entry_points
from typing import Any, TypeVar, get_type_hints

from pydantic import PositiveFloat, create_model

from dndfnet.config.base import Settings, setting
from dndfnet.config.model import EnsembleConfig, ForestConfig, MlpConfig, SoftmaxConfig
from dndfnet.errors import UserError

T = TypeVar("T", bound=Callable[..., Any])

HEADS: dict[str, Callable[[int, int, Any], Any]] = {}  # from a width, the classes and its settings
BACKBONES: dict[str, Callable[..., Any]] = {}
# Ours are declared ahead of their heads, so that a typo is refused without waiting for torch.
_OURS: dict[str, type[Settings]] = {
    "forest": ForestConfig,
    "softmax": SoftmaxConfig,
    "ensemble": EnsembleConfig,
    "mlp": MlpConfig,
}
_SETTINGS = dict(_OURS)


def register_head(name: str) -> Callable[[T], T]:
    """Make a `dndfnet.Head` available as head=NAME.

    Its constructor takes the width of the features and the number of classes. Its further
    arguments, and `lr_multiplier`, become the settings NAME.*.
    """

    def register(kind: T) -> T:
        from dndfnet.config.run import Config

        if name in _OURS and name not in HEADS and kind.__module__.startswith("dndfnet."):
            HEADS[name] = kind
            return kind
        if not name.isidentifier() or name in {*dir(Config), *Config.model_fields, *_OURS, "sweep"}:
            raise UserError(f"A head cannot be called {name!r}. Give one word that is no setting.")
        own = _arguments(kind)
        rate = PositiveFloat, setting(getattr(kind, "lr_multiplier", 1.0), "Its rate over train.lr")
        fields: dict[str, Any] = {"lr_multiplier": rate} | own
        _SETTINGS[name] = create_model(name, __base__=Settings, **fields)
        HEADS[name] = lambda width, classes, given: kind(
            width, classes, **{key: getattr(given, key) for key in own}
        )
        return kind

    return register


def register_backbone(name: str) -> Callable[[T], T]:
    """Make a module available as backbone.name=NAME. docs/api.md says what it takes and gives."""

    def register(kind: T) -> T:
        if name in ("googlenet", "lenet") and not kind.__module__.startswith("dndfnet."):
            raise UserError(f"A backbone cannot be called {name!r}, as dndfnet has one.")
        BACKBONES[name] = kind
        return kind

    return register


def head_names() -> list[str]:
    load_plugins()
    return [*_SETTINGS]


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


@cache
def load_plugins() -> None:
    for plugin in entry_points(group="dndfnet.plugins"):
        try:
            plugin.load()
        except Exception as error:  # it is someone else's code
            raise UserError(
                f"The plug-in {plugin.value} failed to load: {error} Mend or uninstall it."
            ) from error


def _arguments(kind: Any) -> dict[str, Any]:
    """The type and the declaration of each argument after the width and the classes."""
    types, found = get_type_hints(kind.__init__), {}
    for each in [*inspect.signature(kind).parameters.values()][2:]:
        if each.default is each.empty:
            raise UserError(f"Give the argument {each.name} of {kind.__name__} a default value.")
        untyped = bool if isinstance(each.default, bool) else Any
        found[each.name] = types.get(each.name, untyped), setting(each.default, each.name)
    return found
