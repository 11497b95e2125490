"""Spread samples over this process, local processes or a Dask cluster. Results come back in order."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, CancelledError
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from partitioner.common.errors import SeamError, import_extra
from partitioner.common.progress import tracked
from partitioner.common.quoting import command_line
from partitioner.model.storage.hashing import Hashes
from partitioner.parts.loading import load_part, load_source
from partitioner.runtime.backend import brief
from verifier.running.board import export_inputs, export_part
from verifier.running.comparing import Comparer
from verifier.running.ideal import ideal_steps
from verifier.running.job import Job, Setup
from verifier.running.outcome import Outcome
from verifier.running.pool import Pool
from verifier.running.samples import Sampler
from verifier.running.tasks import Task

CONNECT_SECONDS = 15
WORKER_WAIT_SECONDS = 120


T = TypeVar("T")
Work = Callable[[Job, Sampler], T]


class Executor(Protocol):
    @property
    def workers(self) -> int: ...

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Outcome]]: ...

    def each(self, works: Sequence[Work[T]]) -> Iterator[T]:
        """Do other work on the job, and yield the results in order."""


@contextlib.contextmanager
def open_executor(job: Job, sampler: Sampler, jobs: int, scheduler: str | None) -> Iterator[Executor]:
    if scheduler is not None:
        distributed = import_extra("distributed", "cluster")
        try:
            client = distributed.Client(scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise SeamError(
                f"cannot reach the scheduler {scheduler}: {brief(error)}", "Check the address."
            ) from error
        with _without_logged_errors(), client:
            yield _Cluster(job, scheduler, client, distributed)
    elif jobs > 1:
        with Pool(jobs) as pool:
            yield _Processes(job, sampler, pool, jobs)
    else:
        yield _Serial(job, sampler)


@contextlib.contextmanager
def _without_logged_errors() -> Iterator[None]:
    """A Dask client logs tracebacks as it fails to reconnect. The error that we raise says it all."""
    logger = logging.getLogger("distributed.client")

    def is_no_error(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    logger.addFilter(is_no_error)
    try:
        yield
    finally:
        logger.removeFilter(is_no_error)


class _Serial:
    workers = 1

    def __init__(self, job: Job, sampler: Sampler) -> None:
        self._job, self._sampler, self._comparer = job, sampler, Comparer(job)

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Outcome]]:
        for task, following in itertools.pairwise(itertools.chain(tasks, [None])):
            assert task is not None
            yield task, self.run_one(task, is_last=following is None)

    def each(self, works: Sequence[Work[T]]) -> Iterator[T]:
        return map(self.do, works)

    def do(self, work: Work[T]) -> T:
        return work(self._job, self._sampler)

    def run_one(self, task: Task, is_last: bool = False) -> Outcome:
        if task.step is not None:
            from verifier.running.loop.course import run_loop

            return run_loop(self._job, self._sampler, self._comparer, task)
        sample = self._sampler.sample(task)
        if is_last:
            self._sampler.release()
        if root := self._job.setup.export:
            folder = export_inputs(root, sample.number, sample.seed, self._job.source, sample.feeds)
            for step in ideal_steps(self._job, sample):
                export_part(folder, *step)
        return self._comparer.compare(sample, is_last)


@dataclass(frozen=True)
class _Processes:
    job: Job
    sampler: Sampler
    pool: Pool
    workers: int

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Outcome]]:
        ticket, remaining = _Ticket.of(self.job), iter(tasks)
        window: deque[Task] = deque()
        try:
            yield from _in_order(
                lambda task: self.pool.submit(functools.partial(_work, ticket, task)),
                remaining,
                window,
                self.workers,
            )
        except BrokenExecutor:
            # If a part is what killed the worker, running it here lets the crash be put down to it.
            for task, outcome in _Serial(self.job, self.sampler).run(itertools.chain(window, remaining)):
                outcome.warnings.append("a worker process died, so the remaining samples ran in this one")
                yield task, outcome

    def each(self, works: Sequence[Work[T]]) -> Iterator[T]:
        ticket, done = _Ticket.of(self.job), 0
        try:
            futures = [self.pool.submit(functools.partial(_do, ticket, work)) for work in works]
            for future in tracked(futures, "Work in other processes", len(futures)):
                yield future.result()
                done += 1
        except BrokenExecutor:
            yield from _Serial(self.job, self.sampler).each(works[done:])


@dataclass(frozen=True)
class _Cluster:
    job: Job
    address: str
    client: Any
    distributed: Any

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Outcome]]:
        ticket = _Ticket.of(self.job)

        def submit(task: Task) -> Any:
            return self._submit(functools.partial(_work, ticket, task), ticket, f"sample {task.number}")

        yield from _in_order(submit, iter(tasks), deque(), self.workers)

    def each(self, works: Sequence[Work[T]]) -> Iterator[T]:
        ticket = _Ticket.of(self.job)
        futures = [
            self._submit(functools.partial(_do, ticket, work), ticket, f"share {number} of the work")
            for number, work in enumerate(works)
        ]
        return (future.result() for future in tracked(futures, "Work on the cluster", len(futures)))

    @property
    def workers(self) -> int:
        self.wait_for_a_worker()
        with self.connected():
            return int(sum(self.client.nthreads().values()))

    def _submit(self, work: Callable[[], object], ticket: _Ticket, name: str) -> _ClusterFuture:
        """`work` takes no arguments, so that Dask does not look for keys of its own inside a sample."""
        with self.connected():
            return _ClusterFuture(self, self.client.submit(work, key=f"seam-{ticket.id}-{name}"), name)

    def wait_for_a_worker(self) -> None:
        with self.connected():
            try:
                self.client.wait_for_workers(1, timeout=WORKER_WAIT_SECONDS)
            except TimeoutError as error:
                start = command_line("dask", "worker", self.address)
                raise SeamError("the cluster has no workers", f"Start some with: {start}") from error

    @contextlib.contextmanager
    def connected(self, future: Any = None) -> Iterator[None]:
        """Explain the many ways in which a client fails without its scheduler."""
        try:
            yield
        except Exception as error:
            is_the_tasks_own = future is not None and future.status == "error"
            is_lost = isinstance(error, OSError | CancelledError) or self.client.status != "running"
            if is_the_tasks_own or isinstance(error, SeamError) or not is_lost:
                raise
            raise SeamError(
                f"lost the connection to the scheduler {self.address}",
                "Check that it is still running, and run again; or leave out --scheduler.",
            ) from error


@dataclass(frozen=True)
class _ClusterFuture:
    """Dask itself runs a task again when its worker dies."""

    cluster: _Cluster
    future: Any
    name: str

    def result(self) -> Any:
        with self.cluster.connected(self.future):
            while True:
                try:
                    return self.future.result(timeout=CONNECT_SECONDS)
                except TimeoutError:
                    self.cluster.wait_for_a_worker()
                except self.cluster.distributed.KilledWorker as error:
                    raise SeamError(
                        f"{self.name} killed every worker that ran it",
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
class _Ticket:
    """What a worker needs to open a job: it reads the same absolute paths, and checks their bytes."""

    id: str
    source: Path
    parts: list[tuple[str, str, Path, Mapping[str, str]]]
    hashes: dict[Path, str | None]
    setup: Setup

    @classmethod
    def of(cls, job: Job) -> _Ticket:
        models = [job.source.model, *(part.model for part in job.parts)]
        files = [path.absolute() for model in models for path in model.files]
        with Hashes(files) as hashes:
            digests = {path: hashes.get(path) for path in files}
        parts = [(part.file, part.device, part.model.path.absolute(), part.renamed) for part in job.parts]
        return cls(uuid.uuid4().hex, models[0].path.absolute(), parts, digests, job.setup)

    def open(self) -> _Serial:
        with Hashes(filter(Path.is_file, self.hashes)) as hashes:
            for path, digest in self.hashes.items():
                if hashes.get(path) != digest:
                    raise SeamError(
                        f"a worker sees {'another' if path.is_file() else 'no'} file at {path}",
                        "Put the same model and parts at the same paths on every worker, "
                        "as a shared disk does.",
                    )
        parts = [load_part(file, device, path).with_names(names) for file, device, path, names in self.parts]
        source = self.setup.fixing.applied_to(load_source(self.source), self.setup.backends.baseline)
        job = Job(source, parts, self.setup)
        return _Serial(job, Sampler(job))


_held = threading.local()  # a worker thread's current job, and its sessions


def _opened(ticket: _Ticket) -> _Serial:
    if getattr(_held, "id", None) != ticket.id:
        _held.id = _held.serial = None  # frees the last job's sessions first
        _held.serial, _held.id = ticket.open(), ticket.id
    serial: _Serial = _held.serial
    return serial


def _work(ticket: _Ticket, task: Task) -> Outcome:
    return _opened(ticket).run_one(task)


def _do(ticket: _Ticket, work: Work[T]) -> T:
    return _opened(ticket).do(work)
