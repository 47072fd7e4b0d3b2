"""Train a network, or continue a run that was stopped.

  dndfnet-train                                   the demo: handwritten digits, minutes on a CPU
  dndfnet-train experiment=paper data.root=DIR    dNDF.NET as published
  dndfnet-train experiment=tiny data.root=DIR forest.trees=5 forest.depth=12
  dndfnet-train experiment=tiny data.root=DIR head=softmax        its matched control
  dndfnet-train experiment=probe data.root=DIR    a head on a pretrained backbone, or on FILE.npz
  dndfnet-train run_dir=RUN train.epochs=20       go on with a run, under its own settings
  dndfnet-train --multirun sweep=fair experiment=probe data.root=DIR      tune and compare the heads
  dndfnet-train study=table2 data.root=DIR        all of table 2; study=miniature does it on a CPU

Arguments are Hydra overrides. Experiments: demo, tiny, modern, paper, baseline, bvlc, probe,
finetune, letter and mnist.

  --cfg        print every setting with its value, and stop
  --check      make every start-up check, time a few real steps, print the run's hours, and stop
  --multirun   train each combination of values such as forest.depth=6,8, one after another
  sweep=fair   tune several sides equally on a hold-out, and train each winner over three seeds;
               they are the forest and the softmax, those of head=A,B, or with one head the values
               of its lists, as in head=forest forest.depth=6,8
  --part=I/N   with --multirun, take only every N-th combination, starting at number I from 0
  --stage=NAME only this stage of a study that has begun, as slurm/reproduce.sh's jobs do
  --prefer-tf32      a new run uses TF32 if its GPUs have it, as slurm/train.sh's does
  --config-dir DIR   also look in DIR/experiment/ and DIR/study/
"""

import os
import re
import sys
from collections.abc import Sequence
from typing import Any

import yaml

from dndfnet import api
from dndfnet.cli.command import STOPPED, run_command
from dndfnet.config.run import Config
from dndfnet.errors import UserError
from dndfnet.launch.settings import MULTIRUN, chooses_a_precision
from dndfnet.runtime.signals import listen_for_stop


def main() -> None:
    run_command(_work, __doc__)


def _work(arguments: Sequence[str]) -> int:
    flags = [each for each in arguments if each.startswith("-") and each not in MULTIRUN]
    values = dict(flag.partition("=")[::2] for flag in flags)
    # Hydra's own spelling is `--cfg job`.
    overrides = [each for each in arguments if each not in (*flags, "job")]
    if "--submit" in values:  # from slurm/reproduce.sh, with its folder and then sbatch's flags
        environment = dict(os.environ)
        from dndfnet.studies.submitting import submit

        submit(overrides, values["--submit"], flags[1:], environment)
        return 0
    stop = listen_for_stop()  # first of all: Slurm's warning would otherwise kill a starting rank
    part, stage = _part(flags), values.get("--stage")
    wanted = api.compose([*overrides, "--multirun"] if "--part" in values else overrides)
    if stage and (isinstance(wanted, Config) or stage not in wanted.file.stages):
        raise UserError(f"Give the run_dir of a study that has begun and has a stage {stage}.")
    if set(flags) <= {"--check", "--prefer-tf32"}:  # the jobs of an array would all repeat it
        api.name_ignored_overrides(arguments, wanted)
    prefers_tf32 = (
        "--prefer-tf32" in flags
        and isinstance(wanted, Config)
        and not chooses_a_precision(overrides)
    )
    if "--cfg" in flags:
        settings = [config.model_dump(mode="json") for config in _runs(wanted)[part]]
        yaml.safe_dump_all(settings, sys.stdout, sort_keys=False, allow_unicode=True)
    elif "--check" in flags:
        from dndfnet.launch.running import in_tf32_if_possible
        from dndfnet.runtime.distributed import join_ranks
        from dndfnet.training.check import check

        for config in _runs(wanted)[part][:1]:
            with join_ranks(config.device, config.cluster.timeout_minutes, arguments) as ranks:
                check(in_tf32_if_possible(config, ranks) if prefers_tf32 else config, ranks, stop)
    else:
        _, is_done = api.train_on_ranks(wanted, arguments, stop, part, stage, prefers_tf32)
        return 0 if is_done else STOPPED
    return 0


def _runs(wanted: Any) -> list[Config]:
    if isinstance(wanted, Config):
        return [wanted]
    from dndfnet.studies.opening import listed_runs

    return listed_runs(wanted)


def _part(flags: Sequence[str]) -> slice:
    part = slice(None)
    for flag in flags:
        if match := re.fullmatch(r"--part=(\d+)/([1-9]\d*)", flag):
            part = slice(int(match[1]), None, int(match[2]))
        elif flag not in ("--cfg", "--check", "--prefer-tf32") and not flag.startswith("--stage="):
            raise UserError(f"There is no option {flag}. Settings are given as key=value.")
    return part
