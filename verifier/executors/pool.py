"""Local worker processes, which leave Ctrl-C to the command and never outlive it.

A new worker imports this module before anything heavy, so it should stay light.
"""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from multiprocessing.connection import Connection, wait
from typing import TypeVar

from onnx_seam.util.processes import end_with_parent
from onnx_seam.util.temporary import remove_abandoned

logger = logging.getLogger(__name__)
T = TypeVar("T")
_POLL_SECONDS = 0.1


class Pool:
    """Runs functions in worker processes, and stops those at once if the block fails.

    Each worker watches a pipe, and ends when this end of it closes: on an error, or on a kill.
    """

    def __init__(self, size: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._worker_end, self._parent_end = context.Pipe(duplex=False)
        # Python tries a temporary folder by writing a file, which a worker that is stopped could leave there.
        with contextlib.suppress(OSError):
            tempfile.gettempdir()
        self._executor = ProcessPoolExecutor(
            size, context, initializer=_start_worker, initargs=(self._worker_end, tempfile.tempdir)
        )
        logger.info("Starting up to %d worker processes", size)

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self._worker_end, self._parent_end:
            if failure:
                self._parent_end.close()
            self._executor.shutdown(cancel_futures=True)
        remove_abandoned()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        with _defer_interrupts():  # this is when workers start
            return self._executor.submit(_run_task, work)


@contextlib.contextmanager
def _defer_interrupts() -> Iterator[None]:
    """Hold SIGINT and SIGTERM back until the block ends.

    A process that starts in the block inherits the blocked SIGINT, so it is safe until it ignores it.
    """
    with contextlib.ExitStack() as undo:
        # Any thread may take the signal instead, and Python would then still interrupt the main one.
        if threading.current_thread() is threading.main_thread():
            undo.enter_context(_defer_handler(signal.SIGINT))
            undo.enter_context(_defer_handler(signal.SIGTERM))
        if hasattr(signal, "pthread_sigmask"):
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        yield


@contextlib.contextmanager
def _defer_handler(number: signal.Signals) -> Iterator[None]:
    """Call this signal's Python handler after the block, if the signal arrives in it."""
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


def _start_worker(pipe: Connection, temporary_folder: str | None) -> None:
    """Set up a new worker to ignore Ctrl-C, and to end with the command or when the pipe closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    end_with_parent()
    tempfile.tempdir = temporary_folder
    _between_tasks.acquire()
    threading.Thread(target=_end_when_closed, args=(pipe,), daemon=True).start()


def _end_when_closed(pipe: Connection) -> None:
    """End this worker once the pipe closes, but not while it sends a result that the parent still reads."""
    wait([pipe])
    parent = multiprocessing.parent_process()
    while parent and parent.is_alive() and not _between_tasks.acquire(timeout=_POLL_SECONDS):
        pass
    os._exit(1)


def _run_task(work: Callable[[], T]) -> T:
    """Run one task in a worker, which may be ended at any point of it."""
    _between_tasks.release()
    try:
        return work()
    finally:
        _between_tasks.acquire()
