"""Scored networks, as a report takes them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dndfnet.evaluation.candidates import Candidate
from dndfnet.evaluation.published import benchmark_of
from dndfnet.evaluation.results import Result


@dataclass(frozen=True)
class Runs:
    """Networks that were each scored on the same samples, such as the seeds of one setting."""

    members: list[Candidate]
    member_results: list[Result]

    @classmethod
    def of(cls, entries: Sequence["Entry"]) -> "Runs":
        return Runs([entry.first for entry in entries], [entry.result for entry in entries])

    @property
    def first(self) -> Candidate:
        return self.members[0]

    @property
    def name(self) -> str:
        others = len(self.members) - 1
        return f"{self.first.name} and {others} more" if others else self.first.name

    @property
    def head(self) -> str:
        return "+".join(sorted({member.config.head for member in self.members}))

    @property
    def k(self) -> int:
        """Verdicts and figures go by the top-k error."""
        return benchmark_of(self.first.config).deciding_k(len(self.first.classes))

    def errors(self, k: int) -> np.ndarray:
        """Each run's error on each sample: [runs, samples]."""
        return np.stack([result.tally.prediction.errors(k) for result in self.member_results])

    def shares_samples_with(self, other: "Runs") -> bool:
        ours, theirs = self.member_results[0].about, other.member_results[0].about
        return (ours.fingerprint, ours.classes) == (theirs.fingerprint, theirs.classes)


@dataclass(frozen=True)
class Entry(Runs):
    """One side of a report. With several members, `result` is their ensemble's."""

    result: Result
