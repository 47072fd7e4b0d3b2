"""Write a run's network to one safetensors file, with its settings and class names.

  dndfnet-export run=RUN_DIR [out=FILE.safetensors] [checkpoint=STEP] [overwrite=true]

The file, by default model.safetensors in the run, has no optimiser state. An earlier export of
the same run is replaced; any other file only with overwrite=true.
dndfnet.load and dndfnet-predict read it.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

from pydantic import PositiveInt

from dndfnet.cli.command import run_command
from dndfnet.cli.overrides import checked, take_own
from dndfnet.config.base import Settings
from dndfnet.errors import UserError

log = logging.getLogger(__name__)


class _Options(Settings):
    run: str
    out: str | None = None
    checkpoint: PositiveInt | None = None
    overwrite: bool = False


def main() -> None:
    run_command(_work, __doc__)


def _work(arguments: Sequence[str]) -> None:
    own, unknown = take_own(arguments, _Options.model_fields)
    if unknown or not own.get("run"):
        cause = f"There is no option {unknown[0]}. " if unknown else ""
        raise UserError(f"{cause}Give run=RUN_DIR, and out=FILE or checkpoint=STEP if you wish.")
    options = checked(_Options, own)
    if options.out and not options.out.endswith(".safetensors"):
        raise UserError(f"out={options.out} is not possible: the name must end in .safetensors.")

    from dndfnet.evaluation.exported import export, is_export_of
    from dndfnet.evaluation.saved_run import SavedRun

    saved = SavedRun.open(Path(options.run).expanduser(), options.checkpoint)
    out = Path(options.out or saved.directory.path / "model.safetensors").expanduser()
    if out.exists() and not (options.overwrite or is_export_of(saved, out)):
        raise UserError(f"{out} is not this run's model. Give another out, or overwrite=true.")
    export(saved, out)
    log.info(f"Exported step {saved.checkpoint.step} to {out} ({out.stat().st_size / 1e6:,.0f} MB)")
