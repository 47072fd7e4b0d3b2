"""Training this job's share of a grid, or of a fair sweep's trials and its winners' seeds."""

import logging
import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from threading import Event

import numpy as np

from dndfnet.config.evaluation import EvalConfig
from dndfnet.config.run import Config, as_typed
from dndfnet.data.contents import contents, differ
from dndfnet.data.splits import held_out_split, open_dataset
from dndfnet.errors import FailedToLearn, Outage, RunIsBusy, UserError, counted
from dndfnet.evaluation.published import benchmark_of
from dndfnet.launch.settings import eval_config
from dndfnet.runtime.checkpoints import checkpoint_path, list_checkpoints
from dndfnet.runtime.distributed import Ranks
from dndfnet.runtime.run_dir import RunDir
from dndfnet.studies.fair import FairSweep
from dndfnet.studies.grid import Grid
from dndfnet.studies.sweep_dir import (
    Plan,
    SweepDir,
    Trial,
    digest_of,
    epochs_of,
    keep_checkpoint,
    record_outcome,
    trial_runs,
)
from dndfnet.studies.trials import holdout_of, trials_of, tuned_keys
from dndfnet.training.resuming import require_same_run, require_same_settings
from dndfnet.training.trainer import train

log = logging.getLogger(__name__)


def train_grid(grid: Grid, ranks: Ranks, stop: Event) -> bool:
    """False if it was stopped."""
    failures, is_one_run = 0, len(grid.configs) == 1
    for config in grid.configs:
        try:
            ranks.on_first(partial(keep_checkpoint, RunDir(config.run_dir)))
            more_to_do = config.evaluate or config is not grid.configs[-1]
            if not train(config, ranks, stop) or (more_to_do and ranks.any(stop.is_set())[0]):
                return False
            if config.evaluate:
                from dndfnet.launch.evaluating import evaluate_runs  # which needs matplotlib

                evaluate_runs(_eval_config(config, held_out_split(config.data)), ranks)
            elif is_one_run:
                _say_how_to_score("it", config.run_dir)
        except UserError as error:
            if is_one_run or isinstance(error, Outage):
                raise
            log.warning(f"{config.run_dir} failed, and the sweep goes on. {error}")
            failures += 1
    if not is_one_run:
        _say_how_to_score("the sweep", grid.folder)
    if failures:
        raise UserError(f"{failures} of the sweep's {len(grid.configs)} runs failed; see above.")
    return True


def train_fairly(sweep: FairSweep, ranks: Ranks, stop: Event) -> bool:
    """False if it was stopped. The first rank alone reads and writes the sweep's files."""
    stored, trials = ranks.on_first(lambda: _begin(sweep))
    waiting = _waiting_runs(stored, trials, sweep.part)
    while config := ranks.on_first(lambda: next(waiting, None)):
        if ranks.any(stop.is_set())[0]:
            return False
        ranks.on_first(partial(_require_as_planned, config))
        ranks.on_first(partial(keep_checkpoint, RunDir(config.run_dir)))
        log.info("")
        name, failure = Path(config.run_dir).name, None
        try:
            if not train(config, ranks, stop):
                return False
        except FailedToLearn as error:
            failure = str(error).splitlines()[0]
            log.warning(f"{name} did not learn, and the sweep goes on. {failure}")
        except RunIsBusy:
            if config.seed == sweep.seeds[0]:  # a trial belongs to one job, but a seed to any
                raise
            log.info(f"Another job is training {name}.")
            continue
        ranks.on_first(partial(record_outcome, config, failure))
    # Asked afresh, since another job may have finished what this one had to leave to it.
    if not ranks.on_first(stored.is_finished):
        return True
    if not sweep.config.evaluate:
        _say_how_to_score("it", sweep.folder)
    elif ranks.any(stop.is_set())[0]:
        return False
    else:
        from dndfnet.studies.scoring import evaluate_fair  # which needs matplotlib

        evaluate_fair(stored, _eval_config(sweep.config, "val"), ranks)
    return True


def _begin(sweep: FairSweep) -> tuple[SweepDir, dict[str, list[Config]]]:
    """Check what would otherwise fail after hours of trials, and write the plan."""
    trials = trials_of(sweep, holdout_of(sweep))
    data, folder = next(iter(trials.values()))[0].data, sweep.folder
    samples = open_dataset(data, "train")
    trials = {head: [c.for_vectors(samples.width) for c in own] for head, own in trials.items()}
    open_dataset(data, "val", samples.classes)
    holdout = open_dataset(data, "holdout", samples.classes)
    digests = contents(holdout, data.cache_dir)
    if (earlier := SweepDir.open(folder)) and (
        earlier.plan.fingerprint != samples.fingerprint
        or earlier.plan.holdout_fingerprint not in (None, holdout.fingerprint)
        or (
            (known := earlier.plan.holdout_contents)
            and differ(np.frombuffer(bytes.fromhex(known), np.uint64), digests)
        )
    ):
        raise UserError(
            f"The trials in {folder} were trained on other samples than these, or had another "
            "hold-out. Give their data, or choose another run_dir."
        )
    plan = Plan(
        k=benchmark_of(sweep.config.for_vectors(samples.width)).deciding_k(len(samples.classes)),
        seeds=sweep.seeds,
        holdout_per_class=data.holdout_per_class,
        fingerprint=samples.fingerprint,
        holdout_fingerprint=holdout.fingerprint,
        holdout_contents=digests.tobytes().hex(),
        trials={head: _as_trials(own) for head, own in trials.items()},
    )
    stored = SweepDir(folder, plan)
    for head, own in trials.items():
        for trial, config in zip(plan.trials[head], own, strict=True):
            if not stored.outcome(trial):
                _require_as_planned(config)
            require_same_run(RunDir(config.run_dir), config, samples)
    stored.save()
    for name in trial_runs(folder):
        RunDir(folder / name).record_places(data)
    log.info(
        f"A fair sweep in {folder}: {counted(len(own), 'trial')} of each head on a hold-out of up "
        f"to {plan.holdout_per_class} a class, and then {counted(len(plan.seeds), 'seed')} of each "
        "winner."
    )
    return stored, trials


def _as_trials(configs: Sequence[Config]) -> list[Trial]:
    tuned, trials = tuned_keys(configs), []
    for config in configs:
        name, settings = Path(config.run_dir).name, {k: config.result_settings()[k] for k in tuned}
        trials.append(Trial(name=name, settings=settings, digest=digest_of(config)))
    return trials


def _waiting_runs(
    stored: SweepDir, trials: Mapping[str, Sequence[Config]], part: slice
) -> Iterator[Config]:
    """Each must be trained before the next is asked for, as the seeds follow from the trials."""
    configs = {Path(config.run_dir).name: config for own in trials.values() for config in own}
    unfinished = {trial.name for head in trials for trial in stored.unfinished(head)}
    yield from (configs[name] for name in list(configs)[part] if name in unfinished)
    # Whichever job finds a head's trials complete trains its seeds, so that none waits.
    for head in trials:
        if left := stored.unfinished(head):
            log.info(f"Other jobs have {counted(len(left), 'trial')} of the {head} left.")
            continue
        winner = stored.winner(head)
        chosen = " ".join(f"{key}={as_typed(value)}" for key, value in winner.settings.items())
        log.info(f"\nThe {head}'s best trial on the hold-out has {chosen or 'the only settings'}.")
        for key, edge in stored.edges(head).items():
            log.warning(f"That is the {edge} {key} that was tried.")
        for seed, folder in stored.folders_of_seeds(head).items():
            if not stored.outcome(winner, folder):
                yield configs[winner.name].model_copy(update={"seed": seed, "run_dir": str(folder)})


def _require_as_planned(config: Config) -> None:
    """A run that has had more steps, or another schedule, cannot stand for this one."""
    require_same_settings(run := RunDir(config.run_dir), config)
    if not (run.config_file.exists() and run.has_trained()):
        return
    if others := set(epochs_of(run)) - {config.train.epochs}:
        cause = f"has trained for {max(others)} epochs, on another schedule than the sweep's"
    elif (most := config.train.max_steps) and any(
        path > checkpoint_path(run.checkpoints, most) for path in list_checkpoints(run.checkpoints)
    ):
        cause = f"has gone past train.max_steps={most}"
    else:
        return
    raise UserError(f"{run.path} {cause}. Move it out of the sweep, or choose another run_dir.")


def _eval_config(config: Config, split: str) -> EvalConfig:
    """With the data where it is now, which may have moved since the last checkpoint was saved."""
    settings = eval_config([])
    here = {key: getattr(config.data, key) for key in settings.data}
    own = {"run": (config.run_dir,), "data": here, "wandb": {"mode": config.wandb.mode}}
    return settings.model_copy(update=own | {"split": split})


def _say_how_to_score(what: str, folder: str | Path) -> None:
    log.info(f"To score {what}: dndfnet-eval {shlex.quote(f'run={folder}')}")
