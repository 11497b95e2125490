"""Local worker processes, which leave Ctrl-C to the command and never outlive it.

A new worker imports this module before anything heavy, so it should stay light.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from multiprocessing.connection import Connection, wait
from typing import TypeVar

from onnx_seam.util.processes import end_with_parent
from onnx_seam.util.temporary import remove_abandoned

T = TypeVar("T")
_POLL_SECONDS = 0.1


class Pool:
    """Each worker watches a pipe, and ends when this end of it closes: on an error, or on a kill."""

    def __init__(self, size: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._watched, self._lifeline = context.Pipe(duplex=False)
        self._executor = ProcessPoolExecutor(size, context, _start_worker, (self._watched,))

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self._watched, self._lifeline:
            if failure:
                self._lifeline.close()
            self._executor.shutdown(cancel_futures=True)
        remove_abandoned()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        with _interrupts_held_back():  # this is when workers start
            return self._executor.submit(_run, work)


@contextlib.contextmanager
def _interrupts_held_back() -> Iterator[None]:
    """A process that starts in the block inherits the blocked signal, so it is safe until it ignores it."""
    with contextlib.ExitStack() as undo:
        # Any thread may take the signal instead, and Python would then still interrupt the main one.
        if threading.current_thread() is threading.main_thread():
            undo.enter_context(_handled_afterwards(signal.SIGINT))
            undo.enter_context(_handled_afterwards(signal.SIGTERM))
        if hasattr(signal, "pthread_sigmask"):
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        yield


@contextlib.contextmanager
def _handled_afterwards(number: signal.Signals) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if callable(handler := signal.getsignal(number)):
            # The handler takes no lock, since Ctrl-C arrives twice and may interrupt the handler itself.
            arrivals: list[int] = []
            undo.callback(lambda: signal.raise_signal(number) if arrivals else None)
            undo.callback(signal.signal, number, handler)
            signal.signal(number, lambda arrived, _: arrivals.append(arrived))
        yield


# A worker holds this between tasks. If it ended with a result half sent, the pool would wait for the rest.
_between_tasks = threading.Lock()


def _start_worker(lifeline: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    end_with_parent()
    _between_tasks.acquire()
    threading.Thread(target=_end_when_closed, args=(lifeline,), daemon=True).start()


def _end_when_closed(lifeline: Connection) -> None:
    wait([lifeline])
    parent = multiprocessing.parent_process()
    while parent and parent.is_alive() and not _between_tasks.acquire(timeout=_POLL_SECONDS):
        pass
    os._exit(1)


def _run(work: Callable[[], T]) -> T:
    _between_tasks.release()
    try:
        return work()
    finally:
        _between_tasks.acquire()
