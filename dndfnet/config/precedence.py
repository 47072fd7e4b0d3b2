"""Where a setting's value can come from, and which of those places wins."""

from collections.abc import Iterable, Mapping
from enum import IntEnum, auto
from typing import Any, NamedTuple

from dndfnet.config.training import USUAL_RATES


class Source(IntEnum):
    """From the weakest to the strongest."""

    DEFAULT = auto()
    PRESET = auto()  # an experiment, a cluster or a data set: ours, or a recipe of the user's
    BEGUN_WITH = auto()  # what those presets were when the run, sweep or study began
    STUDY_FILE = auto()
    SEARCHED_FROM = auto()  # an override that a pilot took as the centre of its search
    WINNER = auto()  # what that pilot chose
    COMMAND = auto()
    AIMED = auto()  # stages.NAME.KEY=VALUE


class Layer(NamedTuple):
    """The values that were written in one place, by dotted key."""

    source: Source
    values: Mapping[str, Any]
    is_a_recipe: bool = False


class Layers:
    """Of two layers with one source, the later wins."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        self._layers = sorted(layers, key=lambda layer: layer.source)

    def values(self) -> dict[str, Any]:
        """The value that wins for each key, with those of the strongest layers last."""
        values: dict[str, Any] = {}
        for layer in self._layers:
            for key, value in layer.values.items():
                values.pop(key, None)
                values[key] = value
        return values

    def source_of(self, key: str) -> Source | None:
        return max((layer.source for layer in self._layers if key in layer.values), default=None)

    def given_keys(self) -> set[str]:
        """Those that the user wrote. No value is derived in place of theirs."""
        return {
            key
            for layer in self._layers
            if layer.is_a_recipe or layer.source > Source.BEGUN_WITH
            for key in layer.values
        }

    def derived_rate(self, optimizer: str) -> float | None:
        """The optimiser's usual rate, if train.lr was last written for another optimiser."""
        in_force = of_the_rate = None
        for layer in self._layers:
            in_force = layer.values.get("train.optimizer", in_force)
            if "train.lr" in layer.values:
                of_the_rate = in_force
        return None if optimizer == of_the_rate else USUAL_RATES.get(optimizer)


def begun_with(then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """The values of the layer that turns today's presets back into what they were."""
    changed = {key: value for key, value in then.items() if now.get(key, value) != value}
    if "train.optimizer" in changed and "train.lr" in then:  # a rate belongs to its optimiser
        changed["train.lr"] = then["train.lr"]
    return changed
