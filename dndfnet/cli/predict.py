"""Print the likeliest classes of image files, or of the images in folders.

  dndfnet-predict MODEL IMAGE_OR_FOLDER...

MODEL is a .safetensors file from dndfnet-export, a run directory or a checkpoint.

  k=5                  how many classes to give for each image
  format=csv           or jsonl, or text, which is the default
  out=FILE.csv         or .jsonl or .txt: write to that file, in the format of its name
  paths=16             follow only that many paths through each tree, which is faster
  explain=FILE.html    tell each tree's vote and what its turns decided, for up to 100 images
  overwrite=true       replace those files even if they are not as dndfnet wrote them
  device=auto

The exit status is 1 if an image could not be read.
"""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from dndfnet.cli.command import run_command
from dndfnet.config.base import Settings
from dndfnet.config.overrides import take_own
from dndfnet.config.run import Device
from dndfnet.config.validation import checked
from dndfnet.errors import UserError
from dndfnet.files import encoded
from dndfnet.outputs import Output
from dndfnet.reports.predictions import FORMATS

log = logging.getLogger(__name__)

_MOST_EXPLAINED = 100
_FORMAT_OF = {".txt": "text", ".csv": "csv", ".jsonl": "jsonl"}


class _Options(Settings):
    device: Device = "auto"
    k: PositiveInt = 5
    format: Literal["text", "csv", "jsonl"] | None = None
    out: Annotated[str, Field(min_length=1)] | None = None
    paths: PositiveInt | None = None
    explain: Annotated[str, Field(min_length=1)] | None = None
    overwrite: bool = False


def main() -> None:
    run_command(_work, __doc__)


def _work(arguments: Sequence[str]) -> int:
    own, given = take_own(arguments, _Options.model_fields)
    options = checked(_Options, own)
    for argument in given:
        if re.match(r"[\w.]+=", argument) and not Path(argument).exists():
            raise UserError(f"There is no option or file {argument}. --help lists the options.")
    if len(given) < 2 or given[-1].endswith(".safetensors"):
        raise UserError("Give a model and then some images: dndfnet-predict MODEL IMAGE_OR_FOLDER")
    if options.out and Path(options.out).suffix not in _FORMAT_OF:
        raise UserError(f"out={options.out} is not possible: it must end in .csv, .jsonl or .txt.")
    if options.out and options.format not in (None, _FORMAT_OF[Path(options.out).suffix]):
        raise UserError(f"format={options.format} contradicts out={options.out}. Give only one.")
    if options.explain and not options.explain.endswith(".html"):
        raise UserError(f"explain={options.explain} is not possible: it must end in .html.")
    with (
        _output(options.out, options.overwrite) as write,
        _output(options.explain, options.overwrite) as write_page,
    ):
        return _predict(given[0], [*map(Path, given[1:])], options, write, write_page)


@contextmanager
def _output(out: str | None, overwrite: bool) -> Iterator[Callable[[str], object]]:
    if out:
        with Output(Path(out).expanduser(), overwrite).streaming() as file:
            yield lambda text: file.write(encoded(text))
    else:
        yield lambda text: log.info(text.removesuffix("\n"))


def _predict(
    source: str, places: list[Path], options: _Options, write: Callable, write_page: Callable
) -> int:
    from dndfnet.data.splits import image_files
    from dndfnet.inference import exported
    from dndfnet.launch.predicting import predict
    from dndfnet.reports.explanations import explanations_page
    from dndfnet.runtime.device import choose_device, prepare
    from dndfnet.studies.search import refuse_a_sweep

    refuse_a_sweep(Path(source))
    images = image_files(places)
    if options.explain and len(images) > _MOST_EXPLAINED:
        raise UserError(
            f"explain draws at most {_MOST_EXPLAINED} images, not {len(images):,}. Give fewer."
        )
    device = choose_device(options.device)
    prepare(device, "float32")
    model = exported.load(source, device, options.paths)
    if model.config.backbone.inputs:
        raise UserError(f"{source} takes vectors, not images. Use dndfnet.load in Python.")
    if options.explain:
        exported.require_forest([model.config], ["explain"])

    heading, lines_of = FORMATS[options.format or _FORMAT_OF[Path(options.out or "_.txt").suffix]]
    if heading:
        write(heading)
    cards = []
    for file, guesses, card in predict(model, images, device, options.k, bool(options.explain)):
        write(lines_of(file, guesses))
        cards.append(card)
    if options.explain:
        write_page(explanations_page(cards, model.paths))
    return int(len(cards) < len(images))
