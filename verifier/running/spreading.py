"""Spread samples over this process, local processes or a Dask cluster. Results come back in order."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass
from typing import Protocol, TypeVar

from partitioner.common.progress import tracked
from verifier.running.cluster import open_cluster
from verifier.running.job import Job
from verifier.running.outcome import Outcome
from verifier.running.pool import Pool
from verifier.running.samples import Sampler
from verifier.running.serial import Serial, Work
from verifier.running.tasks import Task
from verifier.running.workers import Ticket, do_work, in_order, run_task

T = TypeVar("T")


class Executor(Protocol):
    @property
    def workers(self) -> int: ...

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Outcome]]: ...

    def each(self, works: Sequence[Work[T]]) -> Iterator[T]:
        """Do other work on the job, and yield the results in order."""


@contextlib.contextmanager
def open_executor(job: Job, sampler: Sampler, jobs: int, scheduler: str | None) -> Iterator[Executor]:
    if scheduler is not None:
        with open_cluster(job, scheduler) as cluster:
            yield cluster
    elif jobs > 1:
        with Pool(jobs) as pool:
            yield _Processes(job, sampler, pool, jobs)
    else:
        yield Serial(job, sampler)


@dataclass(frozen=True)
class _Processes:
    job: Job
    sampler: Sampler
    pool: Pool
    workers: int

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Outcome]]:
        ticket, remaining = Ticket.of(self.job), iter(tasks)
        window: deque[Task] = deque()
        try:
            yield from in_order(
                lambda task: self.pool.submit(functools.partial(run_task, ticket, task)),
                remaining,
                window,
                self.workers,
            )
        except BrokenExecutor:
            # If a part is what killed the worker, running it here lets the crash be put down to it.
            for task, outcome in Serial(self.job, self.sampler).run(itertools.chain(window, remaining)):
                outcome.warnings.append("a worker process died, so the remaining samples ran in this one")
                yield task, outcome

    def each(self, works: Sequence[Work[T]]) -> Iterator[T]:
        ticket, done = Ticket.of(self.job), 0
        try:
            futures = [self.pool.submit(functools.partial(do_work, ticket, work)) for work in works]
            for future in tracked(futures, "Work in other processes", len(futures)):
                yield future.result()
                done += 1
        except BrokenExecutor:
            yield from Serial(self.job, self.sampler).each(works[done:])
