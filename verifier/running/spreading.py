"""Spread samples over this process, local processes or a Dask cluster. Results come back in order."""

from __future__ import annotations

import contextlib
import functools
import itertools
import multiprocessing
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from partitioner.common.errors import SeamError, import_extra
from partitioner.model.storage.hashing import Hashes
from partitioner.model.tensors import Values
from partitioner.parts.loading import load_part, load_source
from partitioner.runtime.backend import brief
from verifier.running.comparing import Comparer
from verifier.running.walk import Outcome, Setup

Task = tuple[int, Values | None]  # a sample's index, and its inputs unless they are to be generated
CONNECT_SECONDS = 15
WORKER_WAIT_SECONDS = 120


class Executor(Protocol):
    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Outcome]]: ...


@contextlib.contextmanager
def open_executor(comparer: Comparer, jobs: int, scheduler: str | None) -> Iterator[Executor]:
    if scheduler is not None:
        distributed = import_extra("distributed", "cluster")
        try:
            client = distributed.Client(scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise SeamError(
                f"cannot reach the scheduler {scheduler}: {brief(error)}", "Check the address."
            ) from error
        with client:
            yield _Cluster(comparer, client, distributed)
    elif jobs > 1:
        pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
        try:
            yield _Processes(comparer, pool, jobs)
        finally:
            pool.shutdown(cancel_futures=True)
    else:
        yield _Serial(comparer)


@dataclass(frozen=True)
class _Serial:
    comparer: Comparer

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Outcome]]:
        for task, following in itertools.pairwise(itertools.chain(tasks, [None])):
            assert task is not None
            yield task, self.comparer.compare(*task, is_last=following is None)


@dataclass(frozen=True)
class _Processes:
    comparer: Comparer
    pool: ProcessPoolExecutor
    jobs: int

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Outcome]]:
        job, remaining = _Job.of(self.comparer), iter(tasks)
        window: deque[Task] = deque()
        try:
            yield from _in_order(
                lambda task: self.pool.submit(_work, job, task), remaining, window, self.jobs
            )
        except BrokenExecutor:
            # If a part is what killed the worker, running it here lets the crash be put down to it.
            for task, outcome in _Serial(self.comparer).run(itertools.chain(window, remaining)):
                outcome.warnings.append("a worker process died, so the remaining samples ran in this one")
                yield task, outcome


@dataclass(frozen=True)
class _Cluster:
    comparer: Comparer
    client: Any
    distributed: Any

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Outcome]]:
        job = _Job.of(self.comparer)

        def submit(task: Task) -> Any:
            # Wrapped, so that Dask does not look for keys of its own inside the sample.
            return _ClusterFuture(
                self, self.client.submit(functools.partial(_work, job, task), key=f"seam-{job.id}-{task[0]}")
            )

        self.wait_for_a_worker()
        threads = sum(self.client.nthreads().values())
        yield from _in_order(submit, iter(tasks), deque(), threads)

    def wait_for_a_worker(self) -> None:
        try:
            self.client.wait_for_workers(1, timeout=WORKER_WAIT_SECONDS)
        except TimeoutError as error:
            raise SeamError("the cluster has no workers", "Start some with: dask worker ADDRESS") from error


@dataclass(frozen=True)
class _ClusterFuture:
    """Dask itself runs a task again when its worker dies."""

    cluster: _Cluster
    future: Any

    def result(self) -> Outcome:
        while True:
            try:
                outcome: Outcome = self.future.result(timeout=CONNECT_SECONDS)
                return outcome
            except TimeoutError:
                self.cluster.wait_for_a_worker()
            except self.cluster.distributed.KilledWorker as error:
                raise SeamError(
                    f"sample {str(self.future.key).rpartition('-')[2]} killed every worker that ran it",
                    "Run it without --scheduler to see which part is at fault.",
                ) from error


def _in_order(
    submit: Callable[[Task], Any], tasks: Iterator[Task], window: deque[Task], workers: int
) -> Iterator[tuple[Task, Outcome]]:
    """Keep a bounded number of samples in flight. `window` holds those that are not finished."""
    futures: deque[Any] = deque()
    while True:
        for task in itertools.islice(tasks, 2 * workers + 1 - len(window)):
            window.append(task)
            futures.append(submit(task))
        if not window:
            return
        outcome = futures.popleft().result()
        yield window.popleft(), outcome


@dataclass(frozen=True)
class _Job:
    """Workers read the models from the same absolute paths, and check that they hold the same bytes."""

    id: str
    source: Path
    parts: list[tuple[str, str, Path]]
    hashes: dict[Path, str | None]
    setup: Setup

    @classmethod
    def of(cls, comparer: Comparer) -> _Job:
        models = [comparer.source.model, *(part.graph.model for part in comparer.parts)]
        files = [path.absolute() for model in models for path in model.files]
        with Hashes(files) as hashes:
            digests = {path: hashes.get(path) for path in files}
        parts = [(part.file, part.device, part.graph.model.path.absolute()) for part in comparer.parts]
        return cls(uuid.uuid4().hex, models[0].path.absolute(), parts, digests, comparer.setup)

    def open(self) -> Comparer:
        with Hashes(filter(Path.is_file, self.hashes)) as hashes:
            for path, digest in self.hashes.items():
                if hashes.get(path) != digest:
                    raise SeamError(
                        f"a worker sees {'another' if path.is_file() else 'no'} file at {path}",
                        "Put the same model and parts at the same paths on every worker, "
                        "as a shared disk does.",
                    )
        return Comparer(load_source(self.source), [load_part(*entry) for entry in self.parts], self.setup)


_held = threading.local()  # a worker thread's current job, and its sessions


def _work(job: _Job, task: Task) -> Outcome:
    if getattr(_held, "id", None) != job.id:
        _held.id = _held.comparer = None  # frees the last job's sessions first
        _held.comparer, _held.id = job.open(), job.id
    outcome: Outcome = _held.comparer.compare(*task)
    return outcome
