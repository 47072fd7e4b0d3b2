"""Timing several ways to do one job, in turns, with the memory that each takes."""

import re
import statistics
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from dndfnet.runtime.device import release_freed_memory


@dataclass(frozen=True)
class Bench:
    """The sizes that the targets speak of."""

    device: torch.device
    depth: int = 15
    classes: int = 1000
    batch: int = 256
    inputs: int = 500
    trees: int = 10
    backbone: str = "googlenet"
    most_rounds: int = 99

    @classmethod
    def toy(cls, device: torch.device) -> "Bench":
        return cls(device, 3, 4, 4, 6, 2, "test_resnet", 1)


@dataclass(frozen=True)
class Case:
    run: Callable[[], object]
    prepare: Callable[[], object] = lambda: None  # around each run, off the clock
    warm_up: Callable[[], object] | None = None  # in place of a first run that would take long
    times: float = 1  # how many such runs make up the job


@dataclass(frozen=True)
class Measured:
    seconds: list[float]  # of each round
    megabytes: float  # the peak, above what was held before
    phases: dict[str, float] = field(default_factory=dict)  # a training step's mean seconds

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def over(self, other: "Measured") -> list[float]:
        """The ratio in each round."""
        return [ours / theirs for ours, theirs in zip(self.seconds, other.seconds, strict=True)]


Race = dict[str, Measured]


def race(bench: Bench, rounds: int, cases: dict[str, Case]) -> Race:
    """Take turns, so that a change in the machine's speed falls on all cases alike."""
    for case in cases.values():
        case.prepare()
        (case.warm_up or case.run)()
        case.prepare()
    # The first round starts from a trimmed heap, so that its peak can be seen.
    peaks, seconds = {}, {name: list[float]() for name in cases}
    phases = {name: Counter[str]() for name in cases}
    turns, rounds = deque(cases.items()), min(rounds, bench.most_rounds)
    for _ in range(rounds):
        for name, case in turns:
            case.prepare()
            before = None if name in peaks else _reset_peak(bench.device)
            start = _now(bench.device)
            clock = case.run()
            seconds[name].append((_now(bench.device) - start) * case.times)
            phases[name].update(clock if isinstance(clock, Counter) else {})
            del clock  # which in other cases is what they computed
            if before is not None:
                peaks[name] = max(_peak(bench.device) - before, 0) / 1e6
            case.prepare()  # frees what the run left, which the next case would pay for
        turns.rotate()
    return {
        name: Measured(seconds[name], peaks[name], {k: v / rounds for k, v in phases[name].items()})
        for name in cases
    }


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _reset_peak(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        release_freed_memory()
        Path("/proc/self/clear_refs").write_text("5")
    return _peak(device)


def _peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10
