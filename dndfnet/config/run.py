"""All the settings of a run, and which of them make it the run that it is."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, model_validator

from dndfnet.config import data
from dndfnet.config.base import Settings, setting
from dndfnet.config.data import DataConfig
from dndfnet.config.model import BackboneConfig, ForestConfig, NetworkConfig, SoftmaxConfig
from dndfnet.config.registry import head_names, head_settings, is_forest_head, is_plugin_backbone
from dndfnet.config.training import CheckpointConfig, ClusterConfig, TrainConfig, WandbConfig
from dndfnet.config.validation import checked
from dndfnet.errors import UserError
from dndfnet.formats import with_former_settings


def _known_device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise ValueError("should be auto, cpu, cuda or cuda:N")
    return name


Device = Annotated[str, AfterValidator(_known_device)]
Precision = Literal["float32", "tf32", "bfloat16"]
Planned = Literal["train.micro_batch_size", "forest.routing_cache_gib"]

PATH_KEYS = {
    "config_dir",
    "run_dir",
    "init_from",
    "backbone.init_from",
    *(f"data.{key}" for key in data.PATH_KEYS),
}


class Config(Settings):
    """Beside these, a run with any other head has a group under that head's name."""

    model_config = ConfigDict(extra="allow")

    experiment: str = setting(
        "demo", "The preset to start from, in conf/experiment or under --config-dir."
    )
    run_dir: str = setting(
        None,
        "The run's folder. By default it is one under runs/, named after the overrides.",
        role="operational",
    )
    init_from: str | None = setting(
        None,
        "A run or checkpoint whose weights and leaves to start from. Use it to go on with other "
        "settings.",
    )
    seed: int = setting(
        0,
        "Decides everything that is random, except which samples are held out. Change it to "
        "repeat a run.",
        ge=0,
        lt=2**32,
    )
    device: Device = setting(
        "auto", "Where to compute: auto, cpu, cuda or cuda:N.", role="operational"
    )
    precision: Precision = setting(
        "float32",
        "The arithmetic of the products. tf32 and bfloat16 are faster on GPUs from the A100 on. "
        "Routing and leaves stay in float32.",
        role="adjustable",
    )
    deterministic: bool = setting(
        False,
        "Makes a GPU repeat a run bit for bit. It is slower, so use it to debug.",
        role="operational",
    )
    head: str = setting(
        "forest",
        "The classifier on the features: forest, softmax, ensemble, mlp or a name that you have "
        "registered.",
    )
    evaluate: bool = setting(
        False, "Writes the report as soon as training finishes.", role="operational"
    )
    planned: tuple[Planned, ...] = setting(
        [],
        "The settings that dndfnet sizes to a GPU's memory, unless you give them yourself.",
        role="operational",
    )
    data: DataConfig
    backbone: BackboneConfig
    network: NetworkConfig
    forest: ForestConfig
    softmax: SoftmaxConfig
    train: TrainConfig
    checkpoint: CheckpointConfig
    cluster: ClusterConfig
    wandb: WandbConfig

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return super().defaults() | {name: head_settings(name).defaults() for name in head_names()}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """As any release wrote them."""
        return cls.model_validate(with_former_settings(stored))

    @model_validator(mode="after")
    def _only_its_own_head(self) -> Self:
        """A run opens without other heads' plug-ins, and without its own until it is built."""
        groups, heads = self.model_extra or {}, head_names()
        if unknown := groups.keys() - {*heads, self.head}:
            raise ValueError(f"there is no setting named {min(unknown)}")
        for name in groups.keys() - {self.head}:
            del groups[name]
        if self.head in groups and self.head in heads:
            groups[self.head] = self.head_settings.model_dump(mode="json")
        return self

    @model_validator(mode="after")
    def _one_start(self) -> Self:
        if self.init_from and self.backbone.init_from:
            raise ValueError("give init_from or backbone.init_from, not both")
        return self

    @model_validator(mode="after")
    def _something_is_trained(self) -> Self:
        if not any(self.network.loss_weights[-self.backbone.taps :]):
            raise ValueError(
                "with these network.loss_weights, nothing would be trained. A single tap, and "
                "data that is vectors, take only the last weight"
            )
        return self

    @property
    def head_settings(self) -> Any:
        if self.head in type(self).model_fields:
            return getattr(self, self.head)
        kind = head_settings(self.head)
        given = (self.model_extra or {}).get(self.head, {})
        return checked(kind, kind.defaults() | given, within=self.head)

    @property
    def has_plugin_backbone(self) -> bool:
        return is_plugin_backbone(self.backbone.name)

    @property
    def has_trees(self) -> bool:
        if self.head in head_names():
            return is_forest_head(self.head)
        # Its plug-in is missing. Every head but a forest has stored a rate of its own.
        return "lr_multiplier" not in getattr(self, self.head, {})

    @property
    def rate_key(self) -> str:
        """The setting that has the head's rate."""
        return f"{'forest' if self.has_trees else self.head}.lr_multiplier"

    @property
    def unit(self) -> str:
        """What messages call the samples."""
        return "vectors" if self.backbone.inputs else "images"

    def for_vectors(self, width: int | None) -> Self:
        """With vectors as its data, any experiment has no backbone and only its last head."""
        if width is None:
            return self
        if not self.network.loss_weights[-1]:
            raise UserError("Vectors train only the last head. Give it a network.loss_weights.")
        none = {"name": "none", "inputs": width, "taps": 1, "batch_norm": False, "compile": False}
        untrained = {"pretrained": False, "frozen": False, "init_from": None}
        return self.model_copy(
            update={"backbone": self.backbone.model_copy(update=none | untrained)}
        )

    def result_settings(self) -> dict[str, Any]:
        """The settings that shape the result, by dotted key."""
        return {
            key: value
            for key, value in flatten(self.model_dump(mode="json")).items()
            if not is_operational(key) and not self.is_of_another_head(key)
        }

    def idle_keys(self) -> set[str]:
        """The settings that the others leave without any effect."""
        idle = {key for key, each in _DECLARED.items() if each.when and not each.when(self)}
        return idle | set(filter(self.is_of_another_head, flatten(self.defaults())))

    def ignored_keys(self) -> set[str]:
        """Idle settings that no other follows, as mlp.depth does forest.depth."""
        idle, defaults = self.idle_keys(), flatten(self.defaults())
        followed = [value for key, value in defaults.items() if key not in idle]
        return {key for key in idle if f"${{{key}}}" not in followed}

    def effective(self) -> dict[str, Any]:
        """All settings but the idle ones, by dotted key."""
        idle = self.idle_keys()
        return {k: v for k, v in flatten(self.model_dump(mode="json")).items() if k not in idle}

    def is_of_another_head(self, key: str) -> bool:
        group = key.partition(".")[0]
        its_groups = self.head, self.rate_key.partition(".")[0]
        return group in head_names() and group not in its_groups


_DECLARED = Config.declarations()
_OPERATIONAL = {key for key, each in _DECLARED.items() if each.role == "operational"}
_OPERATIONAL |= {"config_dir", "checkpoint", "cluster", "wandb"}  # the last three are whole groups
ADJUSTABLE = {key for key, each in _DECLARED.items() if each.role == "adjustable"}


def is_operational(key: str) -> bool:
    return key in _OPERATIONAL or key.partition(".")[0] in _OPERATIONAL


def as_typed(value: Any) -> str:
    """A setting's value as an override would spell it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        key = prefix + name
        if isinstance(value, dict):
            flat |= flatten(value, f"{key}.")
        else:
            flat[key] = value
    return flat


def differences(first: Config, second: Config) -> dict[str, tuple[Any, Any]]:
    """The result settings that both runs have, where they differ and matter to either."""
    ours, theirs = first.result_settings(), second.result_settings()
    unequal = [key for key, value in ours.items() if theirs.get(key, value) != value]
    idle = first.idle_keys() & second.idle_keys() if unequal else set()
    return {key: (ours[key], theirs[key]) for key in unequal if key not in idle}
