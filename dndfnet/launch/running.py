"""One run, from its settings to its report."""

import logging
import shlex
from pathlib import Path
from threading import Event

from dndfnet.config.run import Config
from dndfnet.data.splits import held_out_split
from dndfnet.launch.settings import scoring_of
from dndfnet.runtime.distributed import Ranks
from dndfnet.training.trainer import train

log = logging.getLogger(__name__)


def train_and_evaluate(config: Config, ranks: Ranks, stop: Event) -> bool:
    """False if it was stopped. It is evaluated only under evaluate=true."""
    if not train(config, ranks, stop) or (config.evaluate and ranks.any(stop.is_set())[0]):
        return False
    if config.evaluate:
        from dndfnet.launch.evaluating import evaluate_runs  # which needs matplotlib

        evaluate_runs(scoring_of(config, f"split={held_out_split(config.data)}"), ranks)
    return True


def say_how_to_score(folder: str | Path) -> None:
    log.info(f"To score it: dndfnet-eval {shlex.quote(f'run={folder}')}")
