"""Decoding processes that live exactly as long as their parent wants them.

They are new interpreters, not forks: a fork would keep a copy of every page of the model that
the parent goes on to change. They hold no index, because each job says where its images are.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue
from typing import Any

import numpy as np

from dndfnet.data.decoding.rendering import Failures, Job, Renderer, render
from dndfnet.errors import LoadingFailed, Outage
from dndfnet.outages import STOP_SIGNALS

_SECONDS_TO_DIE = 2
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from dndfnet.data.decoding.workers import serve; serve(int(sys.argv[1]))"
)


@contextmanager
def worker_processes(count: int) -> Iterator[Renderer]:
    """A renderer that `count` threads may call at once, each served by its own process."""
    idle: SimpleQueue[tuple[subprocess.Popen, socket.socket]] = SimpleQueue()

    def render_in_worker(job: Job, out: np.ndarray) -> Failures:
        process, channel = idle.get()
        try:
            _send(channel, (job, out.shape))
            if isinstance(failures := _receive(channel), Outage):
                raise failures
            _receive_into(channel, out.data.cast("B"))
            return failures
        except (EOFError, ConnectionError):
            raise LoadingFailed(
                f"A data loader worker ended with status {process.wait()}. If it was killed for "
                "lack of memory (status -9), lower data.workers or ask for more memory."
            ) from None
        finally:
            idle.put((process, channel))

    with ExitStack() as stack:
        for _ in range(count):
            idle.put(stack.enter_context(_worker()))
        yield render_in_worker


@contextmanager
def _worker() -> Iterator[tuple[subprocess.Popen, socket.socket]]:
    ours, theirs = socket.socketpair()
    with ours:
        # The trainer needs its workers to finish the step. A blocked signal stays blocked across
        # exec, which leaves no unguarded moment.
        blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            )
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked_before)
        try:
            yield process, ours
        finally:
            process.kill()
            with suppress(subprocess.TimeoutExpired):  # a dead file system may hold on to it
                process.wait(_SECONDS_TO_DIE)
            with suppress(OSError):
                ours.shutdown(socket.SHUT_RDWR)  # frees a thread that still waits for it


def serve(descriptor: int) -> None:
    """A worker's whole life. However the parent ends, its end of the socket closes."""
    with socket.socket(fileno=descriptor) as channel, suppress(EOFError, ConnectionError):
        while True:
            job, shape = _receive(channel)
            pixels = np.zeros(shape, np.uint8)
            try:
                _send(channel, render(job, pixels))
                channel.sendall(pixels.data)
            except Outage as outage:
                _send(channel, outage)


def _send(channel: socket.socket, message: Any) -> None:
    content = pickle.dumps(message)
    channel.sendall(len(content).to_bytes(8) + content)


def _receive(channel: socket.socket) -> Any:
    length = bytearray(8)
    _receive_into(channel, memoryview(length))
    content = bytearray(int.from_bytes(length))
    _receive_into(channel, memoryview(content))
    return pickle.loads(content)


def _receive_into(channel: socket.socket, buffer: memoryview) -> None:
    while buffer:
        # Waiting for all of it in one call leaves the GIL to the training loop.
        received = channel.recv_into(buffer, 0, socket.MSG_WAITALL)
        if not received:
            raise EOFError
        buffer = buffer[received:]
