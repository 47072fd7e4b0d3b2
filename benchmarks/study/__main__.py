"""Run the trials of stages.yaml that have no result yet, and write the tables of docs/results.md.

It can be interrupted and started again. To repeat the whole study, give a --page of your own.
"""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from benchmarks.runs import REPOSITORY
from benchmarks.study.page import write_stage, write_variables
from benchmarks.study.results import Results, trial_id
from benchmarks.study.stages import Stage, all_runs, read_stages
from benchmarks.study.trial import TrialSetup, run_trial
from dndfnet.errors import UserError

STAGES = Path(__file__).with_name("stages.yaml")
MANUAL = REPOSITORY / "docs/results.md"


def study(stages: list[Stage], page: Path, setup: TrialSetup | None = None, jobs: int = 1) -> None:
    """Results are kept in a folder beside the page. Without a setup, nothing is trained."""
    results = Results(page.with_suffix(""))

    def write_page() -> None:
        if variables := stages[0].variables:
            write_variables(page, variables)
        for stage in stages:
            write_stage(page, stage, results)

    write_page()  # a page that cannot be written should fail before hours of training
    runs = all_runs(stages)
    missing = [each for each in runs if not results.of(each)]
    print(f"{len(runs) - len(missing)} of {len(runs)} runs have a result in {results.folder}.")
    if not (setup and missing):
        return
    print(f"Training the rest, {jobs} at a time. Their runs are in {setup.runs}.", flush=True)
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("forkserver"))
    try:
        started = {pool.submit(run_trial, each, setup): each for each in missing}
        for count, trial in enumerate(as_completed(started), 1):
            results.keep(started[trial], trial.result())
            print(f"{count} of {len(started)}: {' '.join(started[trial])}", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
        write_page()


def runs_folder(page: Path, precision: str) -> Path:
    """No other page or precision shares it, or a repeat of the study would only read the first."""
    return Path("runs", f"study_{page.stem}_{trial_id([str(page.resolve()), precision])}")


def parse_arguments(stages: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.study", description=__doc__)
    parser.add_argument("--data", type=Path, help="Tiny ImageNet; without it, nothing is trained")
    parser.add_argument("--only", nargs="+", choices=stages, default=stages)
    parser.add_argument("--page", type=Path, default=MANUAL, help="default: docs/results.md")
    parser.add_argument("--jobs", type=int, default=2, help="trials at a time; default: 2")
    parser.add_argument(
        "--precision",
        choices=["float32", "bfloat16"],
        default="float32",
        help="bfloat16 is faster on hardware that has it, and far slower elsewhere",
    )
    arguments = parser.parse_args()
    if arguments.page.suffix != ".md" or arguments.jobs < 1:
        parser.error("give --page a .md file, and --jobs at least 1")
    return arguments


def main() -> None:
    try:
        stages = read_stages(STAGES)
        arguments = parse_arguments(list(stages))
        runs = runs_folder(arguments.page, arguments.precision)
        threads = max(1, len(os.sched_getaffinity(0)) // arguments.jobs)
        setup = arguments.data and TrialSetup(arguments.data, runs, threads, arguments.precision)
        arguments.page.parent.mkdir(parents=True, exist_ok=True)
        study([stages[name] for name in arguments.only], arguments.page, setup, arguments.jobs)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command continues the study.")
    print(f"Wrote {arguments.page}")


if __name__ == "__main__":
    main()
