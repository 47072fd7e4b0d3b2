"""Heads and backbones by name. A stored file holds such a name, and never a module to import."""

import inspect
from collections.abc import Callable
from functools import cache
from importlib.metadata import entry_points
from typing import Any, TypeVar, get_type_hints

from pydantic import PositiveFloat, create_model

from dndfnet.config.base import Settings, setting
from dndfnet.config.model import EnsembleConfig, ForestConfig, MlpConfig, SoftmaxConfig
from dndfnet.config.plugin_code import PluginCode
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
# A head's settings go under its name, so it cannot have that of a run's setting or of a study's.
_TAKEN = {
    *("experiment", "run_dir", "init_from", "seed", "device", "precision", "deterministic"),
    *("head", "evaluate", "planned", "data", "backbone", "network", "train", "checkpoint"),
    *("cluster", "wandb", "config_dir", "sweep", "study", "stages"),
}
_SETTINGS = dict(_OURS)
_FORESTS = {"forest"}
_CODE: dict[str, PluginCode] = {}  # of each plug-in, by the override that chooses it


def register_head(name: str) -> Callable[[T], T]:
    """Make a `dndfnet.Head` available as head=NAME.

    Its constructor takes the width of the features and the number of classes. Its further
    arguments, and `lr_multiplier`, become the settings NAME.*. A `dndfnet.ForestHead` takes the
    forest.* settings as its third argument, and has their rate.
    """

    def register(kind: T) -> T:
        if name in _OURS and name not in HEADS and kind.__module__.startswith("dndfnet."):
            HEADS[name] = kind
            return kind
        if not name.isidentifier() or name in {*_TAKEN, *_OURS, *dir(Settings)}:
            raise UserError(f"A head cannot be called {name!r}. Give one word that is no setting.")
        is_a_forest = getattr(kind, "takes_forest_settings", False)
        if is_a_forest:
            arguments = _arguments(kind, ["width", "classes", "forest"])
            fields = arguments
            _FORESTS.add(name)
        else:
            arguments = _arguments(kind, ["width", "classes"])
            rate = setting(getattr(kind, "lr_multiplier", 1.0), "Its rate over train.lr")
            fields = {"lr_multiplier": (PositiveFloat, rate)} | arguments
            _FORESTS.discard(name)
        _SETTINGS[name] = create_model(name, __base__=Settings, **fields)
        _CODE[f"head={name}"] = PluginCode(kind)
        HEADS[name] = lambda width, classes, given, *forest: kind(
            width, classes, *forest, **{key: getattr(given, key) for key in arguments}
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
            _CODE[f"backbone.name={name}"] = PluginCode(kind)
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
    """Digests of each of the two that is a plug-in: of its class, and of what that uses."""
    load_plugins()
    digests = {}
    for chosen in (f"head={head}", f"backbone.name={backbone}"):
        if code := _CODE.get(chosen):
            if code.of_the_class:  # or else its source cannot be read
                digests[chosen] = code.of_the_class
            digests[f"{chosen} uses"] = code.of_what_it_uses()
    return digests


@cache
def load_plugins() -> None:
    for plugin in entry_points(group="dndfnet.plugins"):
        try:
            plugin.load()
        except Exception as error:  # it is someone else's code
            raise UserError(
                f"The plug-in {plugin.value} failed to load: {error} Mend or uninstall it."
            ) from error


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
