"""Commands in real processes, forked from a server that has already imported torch."""

import multiprocessing
import os
import time

import pytest

from benchmarks.runs import rank_environments
from tests.helpers import command, skip_rendering

PATIENCE = 300  # seconds; only a hang takes this long

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.warm_up"])


def _in_child(environment, results, function, arguments):
    os.setsid()
    os.environ.update(environment)
    skip_rendering(pytest.MonkeyPatch())
    results.send(function(*arguments))


def real_command(name, *arguments):
    return command(name, *arguments, signals=True)


class Job:
    def __init__(self, ranks, function, *arguments):
        self.processes, self._results = [], []
        for environment in rank_environments(ranks):
            receiver, sender = _context.Pipe(duplex=False)
            task = dict(os.environ) | environment, sender, function, arguments
            self.processes.append(_context.Process(target=_in_child, args=task, daemon=True))
            self.processes[-1].start()
            self._results.append(receiver)

    def result(self, rank):
        assert self._results[rank].poll(PATIENCE), f"rank {rank} hangs"
        outcome = self._results[rank].recv()
        self.processes[rank].join(PATIENCE)
        return outcome

    def results(self):
        return [self.result(rank) for rank in range(len(self.processes))]


def succeed_on(ranks, name, *arguments):
    outcomes = Job(ranks, real_command, name, *arguments).results()
    assert [outcome.status for outcome in outcomes] == [0] * ranks, outcomes
    return outcomes[0].output


def wait_for_steps(run, steps):
    log, deadline = run / "metrics.jsonl", time.monotonic() + PATIENCE
    while not (log.exists() and log.read_bytes().count(b"\n") >= steps):
        assert time.monotonic() < deadline, f"{run} never reached step {steps}"
        time.sleep(0.01)
