"""The executors, which evaluate samples in this process, in local worker processes or on a Dask cluster.

Results come back in order. Each worker opens the job for itself, and runs a serial executor on it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

from onnx_seam.chain.loader import load_part
from onnx_seam.graph.storage.hashing import Crc32, FileHasher
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Kind
from onnx_seam.util.progress import with_progress
from verifier.executors.sample_result import SampleEvaluator, SampleResult
from verifier.job.fixed_values import load_source
from verifier.job.job import Job, Setup
from verifier.samples.sampler import Sampler
from verifier.samples.tasks import Task

logger = logging.getLogger(__name__)
T = TypeVar("T")
Work = Callable[[Job, Sampler], T]
_worker_state = threading.local()  # a worker thread's current job, and its sessions


class WorkerWarning(Kind):
    """Trouble with a worker, which did not change the result."""

    DIED = "a worker process died, so the remaining samples ran in this one"


class Executor(Protocol):
    """Runs the samples of one job, and other work on it."""

    @property
    def workers(self) -> int:
        """How many things it can do at once."""

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, SampleResult]]:
        """Evaluate each task, and yield it with its result, in order."""

    def map(self, works: Sequence[Work[T]]) -> Iterator[T]:
        """Do other work on the job, and yield the results in order."""


@contextlib.contextmanager
def open_executor(job: Job, sampler: Sampler, jobs: int, scheduler: str | None) -> Iterator[Executor]:
    """Yield the executor that --scheduler or --jobs asks for, and stop its workers afterwards."""
    if scheduler is not None:
        from verifier.executors.cluster import open_cluster

        with open_cluster(scheduler) as cluster:
            yield _ParallelExecutor(job, sampler, cluster.submit, cluster.count_threads(), "on the cluster")
    elif jobs > 1:
        from verifier.executors.pool import Pool

        with Pool(jobs) as pool:
            yield _ParallelExecutor(
                job, sampler, lambda work, _: pool.submit(work), jobs, "in other processes"
            )
    else:
        yield SerialExecutor(job, sampler)


class SerialExecutor:
    """Runs samples one after another in this process."""

    workers = 1

    def __init__(self, job: Job, sampler: Sampler) -> None:
        self._job, self._sampler, self._evaluator = job, sampler, SampleEvaluator(job)

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, SampleResult]]:
        for task, following in itertools.pairwise(itertools.chain(tasks, [None])):
            assert task is not None
            yield task, self.run_one(task, is_last=following is None)

    def map(self, works: Sequence[Work[T]]) -> Iterator[T]:
        return map(self.do, works)

    def do(self, work: Work[T]) -> T:
        return work(self._job, self._sampler)

    @functools.cached_property
    def _in_default_session(self) -> SerialExecutor:
        assert self._job.in_default_session is not None
        return SerialExecutor(self._job.in_default_session, self._sampler)

    def run_one(self, task: Task, is_last: bool = False) -> SampleResult:
        """Evaluate one task, and export it if asked to. The last one lets each session go after use."""
        if task.is_in_default_session:
            return self._in_default_session.run_one(task._replace(is_in_default_session=False), is_last)
        if task.step is not None:
            from verifier.executors.steps import run_loop

            return run_loop(self._job, self._sampler, self._evaluator, task)
        sample = self._sampler.sample(task)
        if is_last:
            self._sampler.release()
        return self._evaluator.compare(sample, is_generated=task.feeds is None, is_last=is_last)


@dataclass(frozen=True)
class _ParallelExecutor:
    """Sends the work to a pool or a cluster. If the pool breaks, the rest is done in this process."""

    job: Job
    sampler: Sampler
    submit: Callable[[Callable[[], Any], str], Any]  # takes a function and a name for it, and gives a future
    workers: int
    where: str  # for the progress line

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, SampleResult]]:
        """Keep only a few samples in flight, so that memory does not grow with their number."""
        spec, remaining = JobSpec.of(self.job), iter(tasks)
        unfinished, futures = deque[Task](), deque[Any]()
        try:
            while True:
                for task in itertools.islice(remaining, 2 * self.workers + 1 - len(unfinished)):
                    unfinished.append(task)
                    futures.append(
                        self.submit(functools.partial(_run_task, spec, task), f"sample {task.number}")
                    )
                if not unfinished:
                    return
                result = futures.popleft().result()
                yield unfinished.popleft(), result
        except BrokenExecutor:
            # If a part is what killed the worker, running it here lets the crash be put down to it.
            for task, result in self._fall_back().run(itertools.chain(unfinished, remaining)):
                result.evaluation.diagnostics.warn(WorkerWarning.DIED())
                yield task, result

    def map(self, works: Sequence[Work[T]]) -> Iterator[T]:
        spec, done = JobSpec.of(self.job), 0
        try:
            futures = [
                self.submit(functools.partial(_do_work, spec, work), f"share {number} of the work")
                for number, work in enumerate(works)
            ]
            for future in with_progress(futures, f"Work {self.where}", len(futures)):
                yield future.result()
                done += 1
        except BrokenExecutor:
            yield from self._fall_back().map(works[done:])

    def _fall_back(self) -> SerialExecutor:
        logger.info("A worker process died, so the rest runs in this one")
        return SerialExecutor(self.job, self.sampler)


@dataclass(frozen=True)
class JobSpec:
    """What a worker needs to open a job: it reads the same absolute paths, and checks their bytes."""

    id: str
    source: Path
    parts: list[tuple[str, str, Path, Mapping[str, str]]]  # the file, device, path and renames of each
    compiled: list[tuple[Path, ...]]  # likewise
    hashes: dict[Path, str | None]
    setup: Setup

    @classmethod
    def of(cls, job: Job) -> JobSpec:
        models = [job.source.model, *(part.model for part in job.parts)]
        files = [path.absolute() for model in models for path in model.files]
        compiled = [part.compiled for part in job.parts]
        files += itertools.chain.from_iterable(compiled)
        with FileHasher(files, Crc32) as hashes:
            digests = {path: hashes.get(path) for path in files}
        parts = [(part.file, part.device, part.model.path.absolute(), part.renamed) for part in job.parts]
        source = job.source.model.path.absolute()
        return cls(
            id=uuid.uuid4().hex,
            source=source,
            parts=parts,
            compiled=compiled,
            hashes=digests,
            setup=job.setup,
        )

    def open(self) -> SerialExecutor:
        """Load the job in a worker, which must see the same files as the command does."""
        with FileHasher(filter(Path.is_file, self.hashes), Crc32) as hashes:
            for path, digest in self.hashes.items():
                if hashes.get(path) != digest:
                    raise SeamError(
                        f"a worker sees {'another' if path.is_file() else 'no'} file at {path}",
                        "Put the same model and parts at the same paths on every worker, "
                        "as a shared disk does.",
                    )
        parts = [load_part(file, device, path).with_names(names) for file, device, path, names in self.parts]
        parts = [replace(part, compiled=files) for part, files in zip(parts, self.compiled, strict=True)]
        source = self.setup.fixed_inputs.applied_to(load_source(self.source), self.setup.backends.baseline)
        job = Job(source, parts, self.setup)
        return SerialExecutor(job, Sampler(job))


def _worker_executor(spec: JobSpec) -> SerialExecutor:
    """Return this worker thread's executor for a job, which it opens the first time."""
    if getattr(_worker_state, "id", None) != spec.id:
        _worker_state.id = _worker_state.serial = None  # frees the last job's sessions first
        _worker_state.serial, _worker_state.id = spec.open(), spec.id
    serial: SerialExecutor = _worker_state.serial
    return serial


def _run_task(spec: JobSpec, task: Task) -> SampleResult:
    return _worker_executor(spec).run_one(task)


def _do_work(spec: JobSpec, work: Work[T]) -> T:
    return _worker_executor(spec).do(work)
