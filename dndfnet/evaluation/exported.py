"""Models to keep: one safetensors file with the weights, the settings and the class names."""

import json
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import torch
from PIL import Image
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from dndfnet import outages
from dndfnet.config.run import ADJUSTABLE, Config, differences
from dndfnet.data.decoding.rendering import render_picture
from dndfnet.data.decoding.views import view_of
from dndfnet.data.finding.class_names import class_names
from dndfnet.errors import UserError
from dndfnet.evaluation.saved_run import SavedRun
from dndfnet.files import replacing_path
from dndfnet.forest.kernels import NEGLIGIBLE
from dndfnet.models.network import Network

FORMAT_VERSION = 1
_METADATA_KEY = "dndfnet"


class Model(nn.Module):
    """A trained network: images in, log-probabilities out.

    Attributes:
        classes: The class of each output, as the data set spells it.
        class_names: The same, with ImageNet's ids replaced by words.
        image_size: The side of the square that the network was trained on.
    """

    def __init__(
        self, network: Network, config: Config, classes: Sequence[str], names: Sequence[str]
    ) -> None:
        super().__init__()
        self.network = network
        self.classes, self.class_names = list(classes), list(names)
        self.image_size = config.data.image_size
        self._config = config

    def preprocess(self, image: Image.Image) -> Tensor:
        """Resize and crop as evaluation does, to uint8 [3, image_size, image_size]."""
        pixels = render_picture(image, view_of(self._config.data, "eval"))
        return torch.from_numpy(pixels).permute(2, 0, 1)

    def forward(self, images: Tensor) -> Tensor:
        """RGB images of [n, 3, height, width], as uint8 or as floats from 0 to 1.

        A model that was trained on vectors takes those instead, as [n, width].
        """
        if width := self._config.backbone.inputs:
            if images.shape[1:] != (width,):
                raise ValueError(f"vectors must be [n, {width}], not {list(images.shape)}")
            samples = torch.as_tensor(images).to(self.network.backbone.mean)
        elif images.ndim != 4 or images.shape[1] != 3:
            raise ValueError(f"images must be [n, 3, height, width], not {list(images.shape)}")
        else:
            samples = (images * 255 if images.is_floating_point() else images).permute(0, 2, 3, 1)
        return self.network(samples).prediction.clamp_min(NEGLIGIBLE).log()


def export(saved: SavedRun, path: Path) -> None:
    network = saved.network(torch.device("cpu"))
    header = {
        "format_version": FORMAT_VERSION,
        "step": saved.checkpoint.step,
        "classes": saved.classes,
        "class_names": class_names(saved.classes),
        "config": saved.config.model_dump(mode="json"),
    }
    tensors = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}

    def write() -> None:
        with replacing_path(path) as partial:
            partial.touch()
            by_umask = partial.stat().st_mode  # safetensors makes a file that only its owner reads
            save_file(tensors, partial, {_METADATA_KEY: json.dumps(header)})
            partial.chmod(by_umask)

    try:
        outages.writing(write, path)
    except (SafetensorError, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot write {path}: {cause}. Make room, or give another out.") from error


def is_export_of(saved: SavedRun, path: Path) -> bool:
    """At any step of that run."""
    try:
        with safe_open(path, "pt") as file:
            config = Config.model_validate(json.loads(file.metadata()[_METADATA_KEY])["config"])
    except (SafetensorError, OSError, KeyError, TypeError, ValueError):
        return False
    changed = differences(config, saved.config).keys() - ADJUSTABLE
    return config.run_dir == saved.config.run_dir and not changed


def load(path: str | PathLike[str], device: str | torch.device = "cpu") -> Model:
    """Load an exported model, a run directory or a checkpoint, ready for inference.

    The module is in eval mode and its parameters do not require gradients. No code from the file
    is run, and nothing is downloaded.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise UserError(
            f"{path} does not exist. Give only the path of an exported model or of a run directory."
        )
    with torch.random.fork_rng(devices=[]):  # building a network draws weights
        if path.is_file() and path.suffix != ".npz":
            model = _read_exported(path)
        else:
            saved = SavedRun.open(path)
            network = saved.network(torch.device("cpu"))
            model = Model(network, saved.config, saved.classes, class_names(saved.classes))
    return model.to(device).eval().requires_grad_(False)


def config_of(model: Model) -> Config:
    return model._config


def _read_exported(path: Path) -> Model:
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_METADATA_KEY])
            if header["format_version"] > FORMAT_VERSION:
                raise UserError(f"{path} was exported by a newer dndfnet. Upgrade dndfnet.")
            config = Config.model_validate(header["config"])
            network = Network(config, len(header["classes"]))
            for name, tensor in network.state_dict().items():
                tensor.copy_(file.get_tensor(name))
    except (SafetensorError, KeyError, ValueError, RuntimeError) as error:
        raise UserError(
            f"{path} is damaged, or not a model from dndfnet-export ({error}). Export it again."
        ) from error
    return Model(network, config, header["classes"], header["class_names"])
