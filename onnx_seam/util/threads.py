"""Work on several items at once, where most of the work is in onnxruntime or NumPy and so frees the GIL."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
# One more than the cores, as one is mostly waiting for the GIL; and few, as each holds a run's tensors.
THREADS = min((os.cpu_count() or 1) + 1, 4)


def in_threads(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Yield each item's result, in order. The caller's thread draws the items, only a few ahead.

    With one thread, that is the caller's, so nothing at all runs at the same time.
    """
    if threads == 1:
        yield from map(function, items)
        return
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
