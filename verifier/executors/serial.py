"""Run samples one after another in this process, which is also what each worker does."""

from __future__ import annotations

import itertools
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from onnx_seam.chain.loader import load_part
from onnx_seam.graph.storage.model import FileHasher
from onnx_seam.util.errors import SeamError
from verifier.executors.sample_result import SampleEvaluator, SampleResult
from verifier.job.board import export_inputs, export_part
from verifier.job.fixed_values import load_source
from verifier.job.job import Job, Setup
from verifier.samples.sampler import Sampler, error_free_steps
from verifier.samples.tasks import Task

T = TypeVar("T")
Work = Callable[[Job, Sampler], T]
_held = threading.local()  # a worker thread's current job, and its sessions


class SerialExecutor:
    workers = 1

    def __init__(self, job: Job, sampler: Sampler) -> None:
        self._job, self._sampler, self._evaluator = job, sampler, SampleEvaluator(job)

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, SampleResult]]:
        for task, following in itertools.pairwise(itertools.chain(tasks, [None])):
            assert task is not None
            yield task, self.run_one(task, is_last=following is None)

    def each(self, works: Sequence[Work[T]]) -> Iterator[T]:
        return map(self.do, works)

    def do(self, work: Work[T]) -> T:
        return work(self._job, self._sampler)

    def run_one(self, task: Task, is_last: bool = False) -> SampleResult:
        """After the last task, sessions are let go as soon as they have run."""
        if task.step is not None:
            from verifier.executors.steps import run_loop

            return run_loop(self._job, self._sampler, self._evaluator, task)
        sample = self._sampler.sample(task)
        if is_last:
            self._sampler.release()
        if root := self._job.setup.export:
            folder = export_inputs(root, sample.number, sample.seed, self._job.source, sample.feeds)
            for step in error_free_steps(self._job, sample):
                export_part(folder, *step)
        return self._evaluator.compare(sample, is_generated=task.feeds is None, is_last=is_last)


def in_order(
    submit: Callable[[Task], Any], tasks: Iterator[Task], window: deque[Task], workers: int
) -> Iterator[tuple[Task, SampleResult]]:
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
class JobSpec:
    """What a worker needs to open a job: it reads the same absolute paths, and checks their bytes."""

    id: str
    source: Path
    parts: list[tuple[str, str, Path, Mapping[str, str]]]
    hashes: dict[Path, str | None]
    setup: Setup

    @classmethod
    def of(cls, job: Job) -> JobSpec:
        models = [job.source.model, *(part.model for part in job.parts)]
        files = [path.absolute() for model in models for path in model.files]
        with FileHasher(files) as hashes:
            digests = {path: hashes.get(path) for path in files}
        parts = [(part.file, part.device, part.model.path.absolute(), part.renamed) for part in job.parts]
        return cls(uuid.uuid4().hex, models[0].path.absolute(), parts, digests, job.setup)

    def open(self) -> SerialExecutor:
        with FileHasher(filter(Path.is_file, self.hashes)) as hashes:
            for path, digest in self.hashes.items():
                if hashes.get(path) != digest:
                    raise SeamError(
                        f"a worker sees {'another' if path.is_file() else 'no'} file at {path}",
                        "Put the same model and parts at the same paths on every worker, "
                        "as a shared disk does.",
                    )
        parts = [load_part(file, device, path).with_names(names) for file, device, path, names in self.parts]
        source = self.setup.fixed_inputs.applied_to(load_source(self.source), self.setup.backends.baseline)
        job = Job(source, parts, self.setup)
        return SerialExecutor(job, Sampler(job))


def _opened(ticket: JobSpec) -> SerialExecutor:
    if getattr(_held, "id", None) != ticket.id:
        _held.id = _held.serial = None  # frees the last job's sessions first
        _held.serial, _held.id = ticket.open(), ticket.id
    serial: SerialExecutor = _held.serial
    return serial


def run_task(ticket: JobSpec, task: Task) -> SampleResult:
    return _opened(ticket).run_one(task)


def do_work(ticket: JobSpec, work: Work[T]) -> T:
    return _opened(ticket).do(work)
