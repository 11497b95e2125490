"""Hand samples to workers, whether they are local processes or a cluster's."""

from __future__ import annotations

import itertools
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from partitioner.common.errors import SeamError
from partitioner.model.storage.hashing import Hashes
from partitioner.parts.loading import load_part
from verifier.running.job import Job, Setup
from verifier.running.outcome import Outcome
from verifier.running.samples import Sampler
from verifier.running.serial import Serial, Work
from verifier.running.source import load_source
from verifier.running.tasks import Task

T = TypeVar("T")


def in_order(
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
class Ticket:
    """What a worker needs to open a job: it reads the same absolute paths, and checks their bytes."""

    id: str
    source: Path
    parts: list[tuple[str, str, Path, Mapping[str, str]]]
    hashes: dict[Path, str | None]
    setup: Setup

    @classmethod
    def of(cls, job: Job) -> Ticket:
        models = [job.source.model, *(part.model for part in job.parts)]
        files = [path.absolute() for model in models for path in model.files]
        with Hashes(files) as hashes:
            digests = {path: hashes.get(path) for path in files}
        parts = [(part.file, part.device, part.model.path.absolute(), part.renamed) for part in job.parts]
        return cls(uuid.uuid4().hex, models[0].path.absolute(), parts, digests, job.setup)

    def open(self) -> Serial:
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
        return Serial(job, Sampler(job))


_held = threading.local()  # a worker thread's current job, and its sessions


def _opened(ticket: Ticket) -> Serial:
    if getattr(_held, "id", None) != ticket.id:
        _held.id = _held.serial = None  # frees the last job's sessions first
        _held.serial, _held.id = ticket.open(), ticket.id
    serial: Serial = _held.serial
    return serial


def run_task(ticket: Ticket, task: Task) -> Outcome:
    return _opened(ticket).run_one(task)


def do_work(ticket: Ticket, work: Work[T]) -> T:
    return _opened(ticket).do(work)
