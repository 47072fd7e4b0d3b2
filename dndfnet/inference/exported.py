"""Models to keep: one safetensors file with the weights, the settings and the class names.

Format version 1 holds an exact model. Version 2 holds a routed one: its header has `paths`, and
its leaves are those of `SparseLeaves`.
"""

import json
import os
from collections.abc import Sequence
from datetime import datetime
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from dndfnet import outages
from dndfnet.config.registry import is_plugin_head
from dndfnet.config.run import ADJUSTABLE, Config, differences
from dndfnet.data.finding.class_names import class_names
from dndfnet.errors import UserError
from dndfnet.files import replacing_with_folder
from dndfnet.forest.checks import require_whole
from dndfnet.formats import upgraded
from dndfnet.inference import onnx_file
from dndfnet.inference.model import Model
from dndfnet.inference.saved_run import SavedRun
from dndfnet.models.network import Network
from dndfnet.outputs import InTheWay

_METADATA_KEY = "dndfnet"


def export(
    saved: SavedRun, path: Path, paths: int | None, temperature: float, overwrite: bool
) -> list[Path]:
    """As ONNX if the name ends in .onnx. Gives the files that it made."""
    write, files = _write_safetensors, [path]
    if path.suffix == ".onnx":
        onnx_file.require_onnx()
        write, files = onnx_file.write, [path, path.with_name(f"{path.name}.data")]
    present = [*filter(os.path.lexists, files)]
    if present and not (overwrite or _is_export_of(saved, path)):
        raise InTheWay(present[0], "this run's model")
    require_forest([saved.config], forest_options(paths, temperature))
    model = _model_of(saved)
    model.network.temper(temperature)
    model = _ready(model, "cpu", paths)
    header: dict[str, Any] = {
        "format_version": 2 if paths else 1,  # an exact model stays open to earlier releases
        "step": saved.checkpoint.step,
        "run": _identity(saved),
        "classes": model.classes,
        "class_names": model.class_names,
        "config": saved.config.model_dump(mode="json"),
        **({"paths": paths} if paths else {}),
        **({"temperature": temperature} if temperature != 1 else {}),  # already in the weights
    }
    if ":" in (name := saved.config.backbone.source):
        from dndfnet.models.timm_backbone import definition_of  # timm is slow to import

        header["backbone"] = definition_of(name)
    try:
        outages.writing(lambda: write(model, path, {_METADATA_KEY: json.dumps(header)}), path)
    except (SafetensorError, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot write {path}: {cause}. Make room, or give another out.") from error
    return [*filter(Path.exists, files)]


def _is_export_of(saved: SavedRun, path: Path) -> bool:
    """At any step of that run, and not of an earlier run in the same folder."""
    try:
        header = _header(path)
        config = Config.from_stored(header["config"])
        if "run" in header:
            is_same = header["run"] == _identity(saved)
        else:
            began = saved.directory.read_provenance()["starts"][0]["time"]
            is_same = datetime.fromisoformat(began).timestamp() < path.stat().st_mtime
    except (SafetensorError, OSError, LookupError, TypeError, ValueError):
        return False
    changed = differences(config, saved.config).keys() - ADJUSTABLE
    return is_same and config.run_dir == saved.config.run_dir and not changed


def _identity(saved: SavedRun) -> list[str | None]:
    run = saved.directory
    own = run.read_provenance()["id"] if run.provenance_file.exists() else None
    return [own, saved.checkpoint.header["training_fingerprint"]]


def load(
    path: str | PathLike[str], device: str | torch.device = "cpu", paths: int | None = None
) -> Model:
    """Load an exported model, a run directory or a checkpoint, ready for inference.

    With `paths`, each tree follows only that many. The module is in eval mode and its parameters
    do not require gradients. No code from the file is run, and nothing is downloaded.
    """
    path = Path(path).expanduser()
    if paths is not None:
        require_whole("paths", paths, 1)
    if not path.exists():
        raise UserError(
            f"{path} does not exist. Give only the path of an exported model or of a run directory."
        )
    if path.suffix == ".onnx":
        raise UserError(f"{path} is for an ONNX runtime. Give the run, or a .safetensors export.")
    with torch.random.fork_rng(devices=[]):  # building a network draws weights
        is_exported = path.is_file() and path.suffix != ".npz"
        model = _read_exported(path) if is_exported else _model_of(SavedRun.open(path))
    return _ready(model, device, paths)


def forest_options(paths: int | None, temperature: float = 1.0) -> list[str]:
    """Those that change how a forest predicts, as they are typed."""
    given = {f"paths={paths}": paths, f"temperature={temperature:g}": temperature != 1}
    return [option for option, is_given in given.items() if is_given]


def require_forest(configs: Sequence[Config], options: Sequence[str]) -> None:
    if options and not any(config.has_trees for config in configs):
        head = configs[0].head
        raise UserError(f"{options[0]} needs a forest, and this has a {head}. Leave it out.")


def _model_of(saved: SavedRun) -> Model:
    network = saved.network(torch.device("cpu"))
    return Model(network, saved.config, saved.classes, class_names(saved.classes))


def _ready(model: Model, device: str | torch.device, paths: int | None) -> Model:
    if paths:
        require_forest([model.config], forest_options(paths))
        model.network.follow_only(paths)
    return model.to(device).eval().requires_grad_(False)


def _write_safetensors(model: Model, path: Path, metadata: dict[str, str]) -> None:
    tensors = {name: tensor.contiguous() for name, tensor in model.network.state_dict().items()}
    with replacing_with_folder(path) as partial:
        partial.touch()
        by_umask = partial.stat().st_mode  # safetensors makes a file that only its owner reads
        save_file(tensors, partial, metadata)
        partial.chmod(by_umask)


def _header(path: Path) -> dict[str, Any]:
    if path.suffix == ".onnx":
        return json.loads(onnx_file.metadata(path)[_METADATA_KEY])
    with safe_open(path, "pt") as file:
        return json.loads((file.metadata() or {})[_METADATA_KEY])


def _read_exported(path: Path) -> Model:
    try:
        header = upgraded("export", _header(path), path)
        config, paths = Config.from_stored(header["config"]), header.get("paths")
        # A routed model's dense leaves never take any memory, unless a plug-in builds it.
        is_empty = paths and not is_plugin_head(config.head)
        network = Network(
            config,
            len(header["classes"]),
            head_device="meta" if is_empty else "cpu",
            definition=header.get("backbone"),
        )
        if paths:
            network.follow_only(paths)
        if is_empty:
            network.classifiers.to_empty(device="cpu")
        network.load_state_dict(load_file(path))
    except (SafetensorError, KeyError, ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(
            f"{path} is damaged, or not a model from dndfnet-export ({cause}). Export it again."
        ) from error
    return Model(network, config, header["classes"], header["class_names"])
