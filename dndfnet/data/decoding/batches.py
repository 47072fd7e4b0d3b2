"""Turning requests for images into arrays, in order and ahead of time."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from dndfnet import outages
from dndfnet.data.dataset import Dataset
from dndfnet.data.decoding.crops import View, sample_bits
from dndfnet.data.decoding.rendering import DENIED, Failures, Job, Renderer, render
from dndfnet.data.decoding.storage import denied
from dndfnet.data.decoding.threads import DaemonThreads
from dndfnet.data.decoding.views import is_cropped
from dndfnet.data.decoding.workers import worker_processes
from dndfnet.errors import Outage

_IMAGES_A_JOB = 32
_PACKED_IMAGES_A_JOB = 256
_REQUESTS_AHEAD = 2
# How long a job may take before its loader counts as hung: at least, and once a stop is asked for.
_SECONDS_TO_HANG, _SECONDS_WHEN_STOPPING = 30, 3


class Request(NamedTuple):
    epoch: int
    indices: np.ndarray


class Unreadable(NamedTuple):
    index: int  # type: ignore[assignment]  # hides tuple.index
    name: str
    reason: str


class Rendered(NamedTuple):
    """The readable images of one request."""

    pixels: np.ndarray
    indices: np.ndarray
    unreadable: list[Unreadable]


class Decoder(NamedTuple):
    render: Renderer
    threads: int  # how many may call `render` at once; with 0 the consumer calls it
    images_a_job: int


@contextmanager
def default_decoder(images: Dataset, workers: int) -> Iterator[Decoder]:
    if is_cropped(images):
        yield Decoder(_mirror_packed, workers, _PACKED_IMAGES_A_JOB)
    elif workers == 0:
        yield Decoder(render, 0, _IMAGES_A_JOB)
    else:
        with worker_processes(workers) as render_in_worker:
            yield Decoder(render_in_worker, workers, _IMAGES_A_JOB)


def in_requests(indices: np.ndarray, size: int = 256) -> Iterator[Request]:
    return (Request(0, indices[start : start + size]) for start in range(0, len(indices), size))


def _mirror_packed(job: Job, out: np.ndarray) -> Failures:
    out[:] = job.sources
    for position, random_bits in enumerate(job.random_bits):
        if job.view.mirrors(random_bits):
            # Three plain copies are several times faster than one with a 3-byte inner loop.
            for channel in range(3):
                out[position, :, :, channel] = out[position, :, ::-1, channel]
    return {}


@dataclass(frozen=True)
class Batcher:
    images: Dataset
    view: View
    shape: tuple[int, ...]  # of one image
    seed: int = 0
    ahead: int = 0  # requests to keep under way, if more than a few
    skips_denied: bool = False  # only where nothing is stored, since others may read those images

    @contextmanager
    def batches(
        self, requests: Iterable[Request], decoder: Decoder
    ) -> Iterator[Iterator[Rendered]]:
        if not decoder.threads:
            yield self._in_order(requests, decoder, None)
            return
        threads, is_sound = DaemonThreads(decoder.threads), False
        try:
            yield self._in_order(requests, decoder, threads)
            is_sound = True
        finally:
            # After a failure, a thread may be waiting for a worker or a read that never answers.
            threads.shutdown(wait=is_sound and not outages.is_stopping(), cancel_futures=True)

    def _in_order(
        self, requests: Iterable[Request], decoder: Decoder, threads: DaemonThreads | None
    ) -> Iterator[Rendered]:
        started: deque[tuple[np.ndarray, np.ndarray, list[Callable[[], Failures]]]] = deque()
        for request in requests:
            indices = np.array(request.indices, dtype=np.int64)
            out = np.empty((len(indices), *self.shape), np.uint8)
            results: list[Callable[[], Failures]] = []
            for start in range(0, len(indices), decoder.images_a_job):
                part = slice(start, start + decoder.images_a_job)
                job = partial(self._run, decoder.render, request.epoch, indices[part], out[part])
                results.append(
                    partial(_result, job, threads, threads.submit(job) if threads else None)
                )
            started.append((indices, out, results))
            # Small requests need a longer queue than large ones to keep every thread busy.
            while started and (
                threads is None
                or (
                    len(started) > max(_REQUESTS_AHEAD, self.ahead)
                    and sum(len(jobs) or 1 for *_, jobs in started) > 3 * decoder.threads
                )
            ):
                yield self._finish(*started.popleft())
        while started:
            yield self._finish(*started.popleft())

    def _run(
        self, renderer: Renderer, epoch: int, indices: np.ndarray, out: np.ndarray
    ) -> Failures:
        """Render some images, and return the failures by their index in the set."""
        index, pixels, rows = self.images.index, self.images.pixels, self.images.rows[indices]
        sources = pixels.take(rows) if pixels else [index.location(row) for row in rows.tolist()]
        random_bits = [sample_bits(self.seed, epoch, i) for i in indices.tolist()]
        failures = renderer(Job(sources, random_bits, self.view), out)
        for position, reason in failures.items():
            if reason == DENIED and not self.skips_denied:
                raise denied(index.location(int(rows[position])))
        if pixels and (known := pixels.unreadable):
            failures |= {at: known[row] for at, row in enumerate(rows.tolist()) if row in known}
        return {int(indices[position]): reason for position, reason in failures.items()}

    def _finish(
        self, indices: np.ndarray, out: np.ndarray, results: list[Callable[[], Failures]]
    ) -> Rendered:
        failures = {i: reason for result in results for i, reason in result().items()}
        return readable_only(self.images, indices, out, failures)


def _result(
    job: Callable[[], Failures], threads: DaemonThreads | None, started: Future | None
) -> Failures:
    """Only the consumer waits out an outage, as it may be over by the time the job is needed."""
    if threads is None:
        return outages.patiently(job)
    first = iter([started])

    def attempt() -> Failures | Outage:
        future, since = next(first, None) or threads.submit(job), time.monotonic()
        while not wait([future], timeout=0.2).done:
            limit = max(_SECONDS_TO_HANG, outages.patience())
            limit = _SECONDS_WHEN_STOPPING if outages.is_stopping() else limit
            if time.monotonic() - since > limit:  # returned, so that it is not tried again
                return Outage(f"A data loader has given nothing for {limit:g} seconds.")
        return future.result()

    if isinstance(result := outages.patiently(attempt), Outage):
        raise result
    return result


def readable_only(
    images: Dataset, indices: np.ndarray, samples: np.ndarray, failures: Failures
) -> Rendered:
    """`failures` are by index in the set."""
    if not failures:
        return Rendered(samples, indices, [])
    failed = np.isin(indices, list(failures))
    unreadable = [Unreadable(i, images.name(i), failures[i]) for i in indices[failed].tolist()]
    return Rendered(samples[~failed], indices[~failed], unreadable)
