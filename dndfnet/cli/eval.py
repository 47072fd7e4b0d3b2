"""Score a run, compare it with a baseline, and write a report.

  dndfnet-eval run=RUN_DIR                        single crop, the newest checkpoint
  dndfnet-eval run=RUN_DIR baseline=OTHER_RUN_DIR is the forest better, and how sure is that?
  dndfnet-eval run=RUN_DIR data.root=DIR crops=10 checkpoint=6500
  dndfnet-eval run=RUN_DIR paths=16               with only 16 paths through each tree
  dndfnet-eval run=RUN_DIR temperature=2          with softer splits, if they are overconfident
  dndfnet-eval 'run=[A,B,C]' 'baseline=[D,E,F]'   ensembles, and the spread over their runs
  dndfnet-eval run=SWEEP_DIR                      each setting's mean and spread, or a fair verdict
  dndfnet-eval run=STUDY_DIR                      its table so far
  dndfnet-eval timm=resnet18 data.root=DIR        a known classifier, to check the data

Also: split=val|holdout, among=all|present, out=DIR, 'names=[Ours,Control]', rescore=true,
overwrite=true, device, precision, train.micro_batch_size, wandb.mode, and data.val_root,
val_per_class, loader, workers, cache_dir and stage_dir.
"""

from collections.abc import Sequence

from dndfnet import api
from dndfnet.cli.command import run_command
from dndfnet.launch.settings import eval_config


def main() -> None:
    run_command(_work, __doc__)


def _work(arguments: Sequence[str]) -> None:
    api.score(eval_config(arguments))
