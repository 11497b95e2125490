import asyncio
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import distributed
import pandas.testing
import pytest

from partitioner import SeamError, partition
from tests.support.messages import kinds
from tests.support.models import DYNAMIC, build, change_weight, noise, save
from verifier import verify
from verifier.executors.cluster import open_cluster
from verifier.executors.executor import JobSpec, WorkerWarning

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def noisy_parts_that_are_slightly_off():
    """The errors depend on the noise, so equal rows mean equal random streams."""
    body = (
        "n = RandomNormalLike(x)  a = Add(x, n)  cut = MatMul(a, "
        "w1)  u = RandomUniformLike(cut)  y = Mul(cut, u)"
    )
    partition(save(build(body, DYNAMIC)), cuts="cut")
    change_weight("parts/part_0.onnx", "w1", lambda w: w * 1.01)


@pytest.fixture(scope="module")
def cluster():
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "worker_dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=2, **options) as running,
        distributed.Client(running, set_as_default=False) as client,
    ):
        yield client


def assert_same_as_serial(result, **options):
    serial = verify("model.onnx", "parts", **options)
    pandas.testing.assert_frame_equal(result.to_frame(), serial.to_frame(), check_exact=True)
    assert result.blame == serial.blame and result.blame.node == "MatMul_cut"


def given(count, midway=lambda: None):
    for number in range(count):
        if number == count // 2:
            midway()
        yield {"x": noise(str(number), (3, 4))}


def test_local_processes_give_the_serial_result():
    result = verify("model.onnx", "parts", samples=11, jobs=2)
    assert WorkerWarning.DIED not in kinds(result.warnings)
    assert_same_as_serial(result, samples=11)


def test_a_killed_process_loses_no_sample():
    before = set(multiprocessing.active_children())
    result = verify(
        "model.onnx",
        "parts",
        jobs=2,
        inputs=given(30, lambda: (set(multiprocessing.active_children()) - before).pop().kill()),
    )
    assert WorkerWarning.DIED in kinds(result.warnings)
    assert_same_as_serial(result, inputs=given(30))


def test_a_cluster_gives_the_serial_result(cluster):
    assert_same_as_serial(
        verify("model.onnx", "parts", samples=11, scheduler=cluster.scheduler.address), samples=11
    )


def test_a_worker_killed_midway_loses_no_sample_and_counts_none_twice(cluster):
    victim = next(iter(cluster.run(os.getpid).values()))
    result = verify(
        "model.onnx",
        "parts",
        inputs=given(60, lambda: os.kill(victim, signal.SIGKILL)),
        scheduler=cluster.scheduler.address,
    )
    numbers = list(result.to_frame().query("tensor == 'y' and mode == 'chained'")["sample"])
    assert numbers == [*range(60), *sorted(result.edge_case_samples)]
    assert_same_as_serial(result, inputs=given(60))
    cluster.wait_for_workers(2, timeout=60)
    assert victim not in cluster.run(os.getpid).values()


def test_a_worker_that_sees_other_bytes_refuses(cluster, monkeypatch):
    real = JobSpec.of

    def changed_after_hashing(job):
        spec = real(job)
        return replace(spec, hashes=spec.hashes | {Path("model.onnx").absolute(): "0" * 64})

    monkeypatch.setattr(JobSpec, "of", changed_after_hashing)
    with pytest.raises(SeamError, match="a worker sees another file at"):
        verify("model.onnx", "parts", scheduler=cluster.scheduler.address)


def test_memory_does_not_grow_with_the_samples_tensors():
    def peak(count):
        tracemalloc.start()
        verify(
            "model.onnx", "parts", atol=1, inputs=({"x": noise(str(n), (50_000, 4))} for n in range(count))
        )
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return highest

    assert peak(40) < peak(5) + 3 * 800_000


SCHEDULER = """
import asyncio, distributed
async def main():
    here = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    async with distributed.Scheduler(port=0, **here) as scheduler:
        async with distributed.Worker(scheduler.address, nthreads=1, **here):
            print(scheduler.address, flush=True)
            await scheduler.finished()
asyncio.run(main())
"""


def test_a_lost_scheduler_is_named_without_a_traceback(caplog):
    logger = logging.getLogger("distributed")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([sys.executable, "-c", SCHEDULER], **pipes) as scheduler:
        logger.addHandler(caplog.handler)
        try:
            address = scheduler.stdout.readline().strip()
            with pytest.raises(SeamError, match=f"lost the connection to the scheduler {address}"):
                verify("model.onnx", "parts", inputs=given(20, scheduler.kill), scheduler=address)
        finally:
            logger.removeHandler(caplog.handler)
            scheduler.kill()
    assert "Traceback" not in caplog.text


def test_a_message_that_cannot_reach_the_scheduler_logs_no_traceback(cluster, caplog):
    """When a scheduler dies, it is chance whether the client is sending. Here it always is."""
    logger, comm = logging.getLogger("distributed.batched"), Mock()
    comm.closed.return_value = False
    comm.write.side_effect = distributed.comm.CommClosedError

    async def send():
        queue = distributed.batched.BatchedSend(interval="1ms")
        queue.start(comm)
        queue.send({"op": "heartbeat-client"})
        await queue.stopped.wait()

    logger.addHandler(caplog.handler)
    try:
        with caplog.at_level(logging.INFO, logger.name):
            with open_cluster(cluster.scheduler.address):
                asyncio.run(send())
            assert "Traceback" not in caplog.text
            asyncio.run(send())
            assert "Traceback" in caplog.text, "without our filter, Dask does log one"
    finally:
        logger.removeHandler(caplog.handler)


def test_the_verdict_of_each_sample_is_logged(caplog):
    with caplog.at_level(logging.INFO, "verifier"):
        verify("model.onnx", "parts", inputs=given(2))
    assert {"Sample 0: fail", "Sample 1: fail", "Verdict: fail"} <= set(caplog.messages)
