"""Print the five likeliest classes of image files, or of the images in folders.

  dndfnet-predict MODEL IMAGE_OR_FOLDER... [device=auto]

MODEL is a file from dndfnet-export, a run directory or a checkpoint.
The exit status is 1 if an image could not be read.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

from dndfnet.cli.command import run_command
from dndfnet.cli.overrides import checked, take_own
from dndfnet.config.base import Settings
from dndfnet.config.run import Device
from dndfnet.errors import UserError

log = logging.getLogger(__name__)


class _Options(Settings):
    device: Device = "auto"


def main() -> None:
    run_command(_work, __doc__)


def _work(arguments: Sequence[str]) -> int:
    own, paths = take_own(arguments, _Options.model_fields)
    options = checked(_Options, own)
    if len(paths) < 2 or paths[-1].endswith(".safetensors"):
        raise UserError("Give a model and then some images: dndfnet-predict MODEL IMAGE_OR_FOLDER")

    import numpy as np

    from dndfnet.data.decoding.batches import in_requests
    from dndfnet.data.loading import load
    from dndfnet.data.sets import image_files
    from dndfnet.evaluation import exported
    from dndfnet.runtime.device import choose_device, prepare

    images = image_files([Path(path) for path in paths[1:]])
    device = choose_device(options.device)
    prepare(device, "float32")
    model = exported.load(paths[0], device)
    config = exported.config_of(model)
    if config.backbone.inputs:
        raise UserError(f"{paths[0]} takes vectors, not images. Use dndfnet.load in Python.")
    data = config.data.model_copy(update={"loader": "torch", "workers": 0})
    requests = in_requests(np.arange(len(images)), config.train.micro_batch_size)
    status = 0
    with load(images, requests, data, view="eval") as batches:
        for batch in batches:
            for image in batch.unreadable:
                log.warning(f"{image.name} is unreadable: {image.reason}")
                status = 1
            if not len(batch.indices):
                continue
            probabilities = model(batch.images.to(device).permute(0, 3, 1, 2)).exp()
            top = probabilities.sort(descending=True, stable=True)
            for row, index in enumerate(batch.indices.tolist()):
                log.info(images.name(index))
                for share, label in zip(top.values[row, :5], top.indices[row, :5], strict=True):
                    name, spelt = model.class_names[label], model.classes[label]
                    log.info(f"  {share:6.1%}  {name if name == spelt else f'{name} ({spelt})'}")
    return status
