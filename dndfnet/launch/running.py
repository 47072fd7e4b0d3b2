"""One run, from its settings to its report."""

import logging
import shlex
from pathlib import Path
from threading import Event

from dndfnet.config.run import Config
from dndfnet.data.splits import held_out_split
from dndfnet.launch.settings import scoring_of
from dndfnet.runtime.device import has_tf32
from dndfnet.runtime.distributed import Ranks
from dndfnet.runtime.run_dir import RunDir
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


def in_tf32_if_possible(config: Config, ranks: Ranks) -> Config:
    """As a study would train it. A run that has begun keeps its precision."""
    has_begun = ranks.on_first(RunDir(config.run_dir).has_trained)
    lacks_it = ranks.any(not has_tf32(ranks.device))[0]
    if has_begun or lacks_it or config.precision != "float32":
        return config
    log.info("These GPUs have TF32, so the run uses it. precision=float32 turns it off.")
    return config.model_copy(update={"precision": "tf32"})


def say_how_to_score(folder: str | Path) -> None:
    log.info(f"To score it: dndfnet-eval {shlex.quote(f'run={folder}')}")
