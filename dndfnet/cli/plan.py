"""Say what a run, a sweep or a study will need, before anything is queued.

  dndfnet-plan experiment=paper card=a100 ranks=8
  dndfnet-plan experiment=paper data.root=DIR forest.depth=12 ranks=8 trial=true
  dndfnet-plan --multirun experiment=paper forest.depth=12,15 card=a100
  dndfnet-plan study=table2 card=a100 precision=tf32 study.gpu_hours=2000

It takes the overrides of dndfnet-train, and three of its own:

  ranks=N      the number of GPUs or processes (1)
  card=NAME    plan for a GPU that is not here, and estimate the hours from its data sheet: k40,
               m40, p100-12gb, p100, 1080ti, v100, t4, rtx3090, rtx4090, l40s, a100, a100-80gb,
               h100, h200, b200, b300, rtx5090 or rtxpro6000
  trial=true   time a few steps on this machine's device, and estimate the run's hours

Without data.root it assumes ImageNet's size. The exit status is 1 if the run does not fit.
"""

import logging
from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator, PositiveInt

from dndfnet import api
from dndfnet.cli.command import run_command
from dndfnet.config.base import Settings
from dndfnet.config.cards import CARDS, known_card
from dndfnet.config.overrides import take_own
from dndfnet.config.validation import checked
from dndfnet.errors import UserError
from dndfnet.launch.settings import is_a_study, name_ignored, names_a_study_file, run_config
from dndfnet.studies.opening import study_of

log = logging.getLogger(__name__)


class _Options(Settings):
    ranks: PositiveInt = 1
    trial: bool = False
    card: Annotated[str, AfterValidator(known_card)] | None = None


def main() -> None:
    run_command(_work, __doc__)


def _work(arguments: Sequence[str]) -> int:
    own, overrides = take_own(arguments, _Options.model_fields)
    options = checked(_Options, own)
    if is_a_study(overrides):
        return _several(overrides, options)
    name_ignored(overrides, [config := run_config(overrides)])
    # Imported late, so that a bad setting is refused without waiting for torch.
    from dndfnet.planning.forecast import Forecast
    from dndfnet.training.check import trial

    forecast = Forecast(config, options.ranks, CARDS[options.card] if options.card else None)
    for label, text in forecast.lines():
        _line(label, text)
    if forecast.is_too_large:
        return 1
    if options.card:
        least, most = (options.ranks * each for each in forecast.hours)
        _line("GPU-hours", f"{least:,.1f} to {most:,.1f}")
    if options.trial:
        _line("Time", trial(forecast))
        _line("", "Loading, communication and saving come on top.")
    elif not options.card:
        _line("Time", "add card=NAME for an estimate, or trial=true on the hardware itself")
    return 0


def _several(overrides: Sequence[str], options: _Options) -> int:
    if options.trial:
        raise UserError("trial=true times one run. Leave it out, or plan one of the runs.")
    has_stages = names_a_study_file(overrides)
    if has_stages and "ranks" in options.model_fields_set:
        raise UserError("Each stage has its own ranks. study.gpus=N sets them.")
    study = study_of([*overrides, *([f"card={options.card}"] if options.card else [])])
    api.name_ignored_overrides(overrides, study)
    from dndfnet.studies.plan import Planner  # which needs torch

    planner = Planner(study, None if has_stages else options.ranks)
    faults = [*planner.faults(budget := planner.budget())]
    log.info("\n".join([planner.text(budget), *faults]))
    return int(bool(faults))


def _line(label: str, text: str) -> None:
    log.info(f"{label:<12}{text}")
