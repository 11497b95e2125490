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

from onnx_seam.util.messages import Kind
from onnx_seam.util.progress import with_progress
from verifier.executors.cluster import open_cluster
from verifier.executors.pool import Pool
from verifier.executors.sample_result import SampleResult
from verifier.executors.serial import JobSpec, SerialExecutor, Work, do_work, in_order, run_task
from verifier.job.job import Job
from verifier.samples.sampler import Sampler
from verifier.samples.tasks import Task

T = TypeVar("T")


class WorkerWarning(Kind):
    DIED = "a worker process died, so the remaining samples ran in this one"


class Executor(Protocol):
    @property
    def workers(self) -> int: ...

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, SampleResult]]: ...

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
        yield SerialExecutor(job, sampler)


@dataclass(frozen=True)
class _Processes:
    job: Job
    sampler: Sampler
    pool: Pool
    workers: int

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, SampleResult]]:
        ticket, remaining = JobSpec.of(self.job), iter(tasks)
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
            for task, outcome in SerialExecutor(self.job, self.sampler).run(
                itertools.chain(window, remaining)
            ):
                outcome.evaluation.diagnostics.warn(WorkerWarning.DIED())
                yield task, outcome

    def each(self, works: Sequence[Work[T]]) -> Iterator[T]:
        ticket, done = JobSpec.of(self.job), 0
        try:
            futures = [self.pool.submit(functools.partial(do_work, ticket, work)) for work in works]
            for future in with_progress(futures, "Work in other processes", len(futures)):
                yield future.result()
                done += 1
        except BrokenExecutor:
            yield from SerialExecutor(self.job, self.sampler).each(works[done:])
