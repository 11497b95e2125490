"""Run samples on a Dask cluster."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any, TypeVar

from onnx_seam.util.errors import SeamError
from onnx_seam.util.imports import import_extra
from onnx_seam.util.messages import command_line, one_line
from onnx_seam.util.progress import with_progress
from verifier.executors.sample_result import SampleResult
from verifier.executors.serial import JobSpec, Work, do_work, in_order, run_task
from verifier.job.job import Job
from verifier.samples.tasks import Task

CONNECT_SECONDS = 15
WORKER_WAIT_SECONDS = 120
T = TypeVar("T")


@contextlib.contextmanager
def open_cluster(job: Job, scheduler: str) -> Iterator[Cluster]:
    distributed = import_extra("distributed", "cluster")
    try:
        client = distributed.Client(scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise SeamError(
            f"cannot reach the scheduler {scheduler}: {one_line(error)}", "Check the address."
        ) from error
    with _without_logged_errors(), client:
        yield Cluster(job, scheduler, client, distributed)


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


@dataclass(frozen=True)
class Cluster:
    job: Job
    address: str
    client: Any
    distributed: Any

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, SampleResult]]:
        ticket = JobSpec.of(self.job)

        def submit(task: Task) -> Any:
            return self._submit(functools.partial(run_task, ticket, task), ticket, f"sample {task.number}")

        yield from in_order(submit, iter(tasks), deque(), self.workers)

    def each(self, works: Sequence[Work[T]]) -> Iterator[T]:
        ticket = JobSpec.of(self.job)
        futures = [
            self._submit(functools.partial(do_work, ticket, work), ticket, f"share {number} of the work")
            for number, work in enumerate(works)
        ]
        return (future.result() for future in with_progress(futures, "Work on the cluster", len(futures)))

    @property
    def workers(self) -> int:
        self.wait_for_a_worker()
        with self.connected():
            return int(sum(self.client.nthreads().values()))

    def _submit(self, work: Callable[[], object], ticket: JobSpec, name: str) -> _ClusterFuture:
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

    cluster: Cluster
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
