"""Deep Neural Decision Forests. The names in `__all__` are the whole public Python interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dndfnet import errors as errors

if TYPE_CHECKING:
    from dndfnet.api import evaluate, train
    from dndfnet.config.registry import register_backbone, register_head
    from dndfnet.forest.forest import Forest
    from dndfnet.inference.exported import load
    from dndfnet.models.forest_head import ForestHead
    from dndfnet.models.heads import Head

__all__ = [
    "Forest",
    "ForestHead",
    "Head",
    "evaluate",
    "load",
    "register_backbone",
    "register_head",
    "train",
]

# Loaded on first use, so that the commands can refuse bad input before torch is imported.
_HOMES = {
    "Forest": "dndfnet.forest.forest",
    "ForestHead": "dndfnet.models.forest_head",
    "Head": "dndfnet.models.heads",
    "evaluate": "dndfnet.api",
    "load": "dndfnet.inference.exported",
    "register_backbone": "dndfnet.config.registry",
    "register_head": "dndfnet.config.registry",
    "train": "dndfnet.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dndfnet' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
