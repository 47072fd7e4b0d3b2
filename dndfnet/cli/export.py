"""Write a run's network to a file, with its settings and class names.

  dndfnet-export run=RUN_DIR                    model.safetensors in the run
  dndfnet-export run=RUN_DIR paths=16           smaller and faster: each tree follows 16 paths
  dndfnet-export run=RUN_DIR out=model.onnx     for an ONNX runtime, with or without paths

Also: out=FILE.safetensors, checkpoint=STEP, temperature=2 for softer splits, and overwrite=true.
The default name shows paths and temperature.
An earlier export of the same run is replaced; any other file only with overwrite=true.
dndfnet.load and dndfnet-predict read the .safetensors files.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

from pydantic import PositiveInt

from dndfnet.cli.command import run_command
from dndfnet.config.base import Settings
from dndfnet.config.evaluation import Temperature
from dndfnet.config.overrides import take_own
from dndfnet.config.validation import checked
from dndfnet.errors import UserError

log = logging.getLogger(__name__)


class _Options(Settings):
    run: str
    out: str | None = None
    checkpoint: PositiveInt | None = None
    paths: PositiveInt | None = None
    temperature: Temperature = 1.0
    overwrite: bool = False


def main() -> None:
    run_command(_work, __doc__)


def _work(arguments: Sequence[str]) -> None:
    own, unknown = take_own(arguments, _Options.model_fields)
    if unknown or not own.get("run"):
        cause = f"There is no option {unknown[0]}. " if unknown else ""
        raise UserError(
            f"{cause}Give run=RUN_DIR, and out, paths, temperature or checkpoint if you wish."
        )
    options = checked(_Options, own)
    if options.out and not options.out.endswith((".safetensors", ".onnx")):
        raise UserError(f"out={options.out} is not possible: it must end in .safetensors or .onnx.")

    from dndfnet.inference.exported import export
    from dndfnet.inference.saved_run import SavedRun
    from dndfnet.studies.search import refuse_a_sweep

    refuse_a_sweep(run := Path(options.run).expanduser())
    saved = SavedRun.open(run, options.checkpoint)
    name = f"model-{options.paths}paths" if options.paths else "model"
    name += f"-temperature{options.temperature:g}" if options.temperature != 1 else ""
    out = Path(options.out or saved.directory.path / f"{name}.safetensors").expanduser()
    files = export(saved, out, options.paths, options.temperature, options.overwrite)
    size = sum(file.stat().st_size for file in files) / 1e6
    where = " and ".join(map(str, files))
    log.info(f"Exported step {saved.checkpoint.step} to {where} ({size:,.1f} MB)")
