"""Run functions on a Dask cluster, and turn its failures into errors that name a remedy."""

from __future__ import annotations

import contextlib
import logging
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any

from onnx_seam.util.errors import SeamError
from onnx_seam.util.imports import import_extra
from onnx_seam.util.messages import command_line, one_line

CONNECT_SECONDS = 15
WORKER_WAIT_SECONDS = 120
logger = logging.getLogger(__name__)


@contextlib.contextmanager
def open_cluster(scheduler: str) -> Iterator[Cluster]:
    """Connect to a scheduler for the length of the block."""
    distributed = import_extra("distributed", "cluster")
    try:
        client = distributed.Client(scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise SeamError(
            f"cannot reach the scheduler {scheduler}: {one_line(error)}", "Check the address."
        ) from error
    with _without_logged_tracebacks(), client:
        yield Cluster(scheduler, client, distributed)


@contextlib.contextmanager
def _without_logged_tracebacks() -> Iterator[None]:
    """Keep Dask from logging errors and tracebacks about a lost scheduler, since ours says it all.

    The client logs them as it fails to reconnect. Its send queue logs one too, at INFO, which Dask prints.
    """

    def is_kept(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR and not record.exc_info

    with contextlib.ExitStack() as undo:
        for dask_logger in map(logging.getLogger, ("distributed.client", "distributed.batched")):
            dask_logger.addFilter(is_kept)
            undo.callback(dask_logger.removeFilter, is_kept)
        yield


@dataclass(frozen=True)
class Cluster:
    """A connection to a Dask scheduler."""

    address: str
    client: Any
    distributed: Any  # the module, which is an optional dependency

    def count_threads(self) -> int:
        """Wait for a worker, and return how many functions the cluster can run at once."""
        self.wait_for_a_worker()
        with self.explaining_disconnects():
            threads = int(sum(self.client.nthreads().values()))
        logger.info("The cluster at %s has %d worker threads", self.address, threads)
        return threads

    def submit(self, work: Callable[[], object], name: str) -> _ClusterFuture:
        """Start a function. It takes no arguments, so that Dask looks for no keys of its own in a sample."""
        with self.explaining_disconnects():
            return _ClusterFuture(self, self.client.submit(work, key=f"seam-{uuid.uuid4().hex}-{name}"), name)

    def wait_for_a_worker(self) -> None:
        with self.explaining_disconnects():
            try:
                self.client.wait_for_workers(1, timeout=WORKER_WAIT_SECONDS)
            except TimeoutError as error:
                start = command_line("dask", "worker", self.address)
                raise SeamError("the cluster has no workers", f"Start some with: {start}") from error

    @contextlib.contextmanager
    def explaining_disconnects(self, future: Any = None) -> Iterator[None]:
        """Turn the many ways in which a client fails without its scheduler into one error."""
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
    """The pending result of a function. Dask itself runs it again if its worker dies."""

    cluster: Cluster
    future: Any
    name: str

    def result(self) -> Any:
        with self.cluster.explaining_disconnects(self.future):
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
