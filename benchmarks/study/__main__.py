"""Run the trials of docs/results/stages.yaml that have no result yet, and write trials.csv.

It can be interrupted and started again. To repeat the whole study, give a --page of your own,
such as mine.md. The table then goes there, and the results into the folder mine/.
"""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from benchmarks.pages import write_passage
from benchmarks.runs import REPOSITORY
from benchmarks.study.figures import write_curves
from benchmarks.study.results import Results, trial_id
from benchmarks.study.stages import Stage, all_runs, read_stages
from benchmarks.study.tables import trials_table
from benchmarks.study.trial import TrialSetup, run_trial
from dndfnet.errors import UserError
from dndfnet.files import write_text

STAGES = REPOSITORY / "docs/results/stages.yaml"
MANUAL = REPOSITORY / "docs/results.md"


def tabulate(stages: list[Stage], page: Path) -> None:
    results = Results(page.with_suffix(""))
    table = trials_table(stages, results)
    if page.resolve() != MANUAL:
        write_passage(page, "benchmarks.study", table.markdown_rows())
    write_text(results.folder / "trials.csv", table.csv())
    for stage in stages:
        if stage.figure:
            write_curves(stage, results)


def train(stages: list[Stage], results: Results, setup: TrialSetup, jobs: int = 1) -> None:
    missing = [each for each in all_runs(stages) if not results.of(each)]
    print(f"Training {len(missing)} runs, {jobs} at a time, in {setup.runs}.", flush=True)
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("forkserver"))
    try:
        started = {pool.submit(run_trial, each, setup): each for each in missing}
        for count, trial in enumerate(as_completed(started), 1):
            results.keep(started[trial], trial.result())
            print(f"{count} of {len(started)}: {' '.join(started[trial])}", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)


def runs_folder(page: Path, precision: str) -> Path:
    """No other page or precision shares it, or a repeat of the study would only read the first."""
    return Path("runs", f"study_{page.stem}_{trial_id([str(page.resolve()), precision])}")


def parse_arguments(stages: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.study", description=__doc__)
    parser.add_argument("--data", type=Path, help="Tiny ImageNet; without it, nothing is trained")
    parser.add_argument("--only", nargs="+", choices=stages, default=stages, help="train these")
    parser.add_argument("--page", type=Path, default=MANUAL)
    parser.add_argument("--jobs", type=int, default=2, help="trials at a time; default: 2")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    arguments = parser.parse_args()
    if arguments.page.suffix != ".md" or arguments.jobs < 1:
        parser.error("give --page a .md file, and --jobs at least 1")
    return arguments


def main() -> None:
    try:
        stages = read_stages(STAGES)
        given = parse_arguments(list(stages))
        results = Results(given.page.with_suffix(""))
        tabulate([*stages.values()], given.page)  # if this fails, it should before any training
        if given.data:
            threads = max(1, len(os.sched_getaffinity(0)) // given.jobs)
            runs = runs_folder(given.page, given.precision)
            setup = TrialSetup(given.data, runs, threads, given.precision)
            train([stages[name] for name in given.only], results, setup, given.jobs)
            tabulate([*stages.values()], given.page)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command continues the study.")
    print(f"Wrote {results.folder / 'trials.csv'}")


if __name__ == "__main__":
    main()
