"""Say how a run, a sweep or a study is going. It reads only logs, so a login node will do.

  dndfnet-status DIR

The errors are the last on held-out samples, and the time left goes by the last 100 steps, without
the first 20 of each start. A run counts as stopped once its job has been silent for five minutes.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

from dndfnet.cli.command import run_command
from dndfnet.errors import UserError
from dndfnet.studies.status import overview

log = logging.getLogger(__name__)


def main() -> None:
    run_command(_work, __doc__)


def _work(arguments: Sequence[str]) -> None:
    if not arguments:
        raise UserError("Give the folder of a run, a sweep or a study: dndfnet-status DIR")
    for each in arguments:
        folder = each.removeprefix("run_dir=").removeprefix("run=")
        log.info(overview(Path(folder).expanduser()))
