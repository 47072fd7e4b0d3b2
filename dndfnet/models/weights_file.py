"""A backbone's weights, from a file that some other program saved."""

import logging
import re
import sys
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from dndfnet import outages
from dndfnet.errors import UserError
from dndfnet.files import checksum
from dndfnet.models.backbone import Backbone

log = logging.getLogger(__name__)

Weights = dict[str, Tensor]

_MOST_NAMED = 4
# What torch.compile, DistributedDataParallel, FSDP and activation checkpointing add to a name.
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
_CLASSIFIER = re.compile(r"(aux\w*|(last_)?(heads?|classifier|fc|logits|linear)(_dist)?)\.", re.I)


def file_digest(path: Path) -> str:
    try:
        return checksum(path)[:16]
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def load_backbone(backbone: Backbone, path: Path, name: str) -> None:
    """The file must have the same layers, under any one prefix, and may have a classifier too."""
    model = getattr(backbone, "model", backbone)
    state = model.state_dict()
    # The pixels' statistics are ours, and older files do not count batch norm's batches.
    ours = ("mean", "std") if model is backbone else ()
    keys = {_unwrapped(k): k for k in state if k not in ours and "num_batches_tracked" not in k}
    needed = {plain: state[key] for plain, key in keys.items()}
    copies = _by_prefix(stored := _read(path), needed)
    prefix = max(copies, key=lambda each: len(copies[each].keys() & needed.keys()))
    weights = copies[prefix]
    if _faults(weights, needed, backbone):
        with suppress(Exception):  # timm expects weights that are right
            if not _faults(converted := _as_timm_converts(weights, model), needed, backbone):
                weights = converted
    if faults := _faults(weights, needed, backbone):
        fix = "Give the backbone.name that these weights are of."
        if _differ_only_in_names(stored, needed):
            fix = (
                "It has a tensor of each shape that is needed, so probably only the names differ. "
                "Save the weights under the backbone's names, or register their own model."
            )
        raise UserError(f"{path} does not fit the backbone {name}: {'; '.join(faults)}. {fix}")
    if broken := [key for key in needed if not weights[key].float().isfinite().all()]:
        raise UserError(f"{path} holds NaN or infinity in {_some(broken)}. Give other weights.")
    if others := [each for each, own in copies.items() if own.keys() >= needed.keys()][1:]:
        log.warning(
            f"{path} holds the backbone more than once. This run takes {prefix}*, and not "
            f"{_some([f'{each}*' for each in others])}. To take another, save it alone."
        )
    model.load_state_dict(state | {key: weights[plain] for plain, key in keys.items()})
    unused = [key for key in weights if key not in state and key not in needed]
    beside = (key for key in stored if not key.startswith(prefix))
    unused += dict.fromkeys(".".join(key.split(".")[: prefix.count(".")]) + ".*" for key in beside)
    but = f", without its {_some(unused)}" if unused else ""
    log.info(f"The backbone starts from {path}{but}")


class _Inert:
    """Stands in for whatever else a checkpoint holds, such as its program's arguments."""

    def __init__(self, *given: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


def _read(path: Path) -> Weights:
    """By its contents, whatever its suffix. Nothing that the file names is imported or called."""

    def parse() -> Any:
        with path.open("rb") as file:
            if file.read(9)[8:] == b"{":
                return safetensors.torch.load_file(path)
            foreign: list[str] = []
            with suppress(ValueError):  # the format before torch 1.6 cannot be asked
                foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            file.seek(0)
            with torch.serialization.safe_globals([(_Inert, each) for each in foreign]):
                return torch.load(file, map_location="cpu", weights_only=True)

    try:
        with warnings.catch_warnings(action="ignore"):
            weights = dict(_flat(outages.parsing(parse, path, (Exception,))))
    except UserError:
        raise
    except Exception:  # the unpickler raises many kinds, and advises running the pickle
        weights = {}
    if not weights:
        raise UserError(
            f"{path} has no weights that can be read without running code from it. It may be cut "
            "short, or be a whole pickled model. Give a .safetensors file, or one from "
            "torch.save(model.state_dict(), FILE)."
        )
    return weights


def _flat(stored: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """A wrapper such as {"state_dict": …} becomes one more prefix."""
    if isinstance(stored, Tensor):
        yield _unwrapped(name.removesuffix(".")), stored.detach()
    elif isinstance(stored, Mapping | list | tuple):
        for key, each in stored.items() if isinstance(stored, Mapping) else enumerate(stored):
            yield from _flat(each, f"{name}{key}.")


def _by_prefix(stored: Weights, needed: Collection[str]) -> dict[str, Weights]:
    """What lies under each prefix that one of the needed names follows, in the file's order."""
    cuts = ((key, cut.end()) for key in stored for cut in re.finditer(r"^|\.", key))
    found = dict.fromkeys(key[:cut] for key, cut in cuts if key[cut:] in needed)
    return {
        prefix: {k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix)}
        for prefix in found or [""]
    }


def _unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _faults(weights: Weights, needed: Weights, backbone: Backbone) -> list[str]:
    found = {
        "it lacks": [key for key in needed if key not in weights],
        "it has another shape for": [
            f"{key} ({list(weights[key].shape)}, not {list(each.shape)})"
            for key, each in needed.items()
            if key in weights and weights[key].shape != each.shape
        ],
        "it has further layers, with": _further(weights, needed, backbone),
    }
    return [f"{fault} {_some(keys)}" for fault, keys in found.items() if keys]


def _further(weights: Weights, needed: Weights, backbone: Backbone) -> list[str]:
    """What the file's model has before its classifier, and the backbone would go without."""
    model = getattr(backbone, "model", backbone)
    buffers = {_unwrapped(name) for name, _ in model.named_buffers()}  # some are not stored now
    known = needed.keys() | buffers | backbone.past_the_last_tap()
    extra = [key for key, each in weights.items() if key not in known and each.ndim]
    # Under any other name, a classifier is a part of its own with a matrix on the last features.
    own, width = {key.partition(".")[0] for key in needed}, backbone.channels[-1]
    readers = (key for key in extra if "." in key and weights[key].shape[1:] == (width,))
    classifiers = {key.partition(".")[0] for key in readers} - own
    return [k for k in extra if not (_CLASSIFIER.match(k) or k.partition(".")[0] in classifiers)]


def _differ_only_in_names(weights: Weights, needed: Weights) -> bool:
    theirs, ours = (Counter(x.shape for x in own.values() if x.ndim) for own in (weights, needed))
    classifier = 2
    return (
        bool(needed.keys() - weights) and ours <= theirs and (theirs - ours).total() <= classifier
    )


def _as_timm_converts(weights: Weights, model: nn.Module) -> Weights:
    """timm knows the names of a model's original release, and resizes position embeddings."""
    return sys.modules[type(model).__module__].checkpoint_filter_fn(dict(weights), model)


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")
