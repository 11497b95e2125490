"""The time limit on a child process, with a stand-in for the processor time that it has had."""

import itertools
import os
import threading

import pytest

from onnx_seam.util import processes


@pytest.mark.parametrize(
    ("readings", "polls"),
    [
        ([5, 5], 1),  # asleep
        ([5, 5.011], 1),  # spinning
        ([5, 5.004, 5.008, 5.012], 3),  # working on a busy machine, until it has had its time
        ([5, 5.004, 5.004], 2),  # and then stuck
    ],
)
def test_a_process_expires_once_it_is_idle_or_has_had_its_time(readings, polls, monkeypatch):
    calls, expired = itertools.count(), threading.Event()
    monkeypatch.setattr(processes, "_processor_seconds", lambda pid: readings[next(calls)])
    monkeypatch.setattr(processes, "_MIN_POLL_SECONDS", 0.001)
    with processes.time_limited(0, 0.01, expired.set):
        assert expired.wait(30)
    assert next(calls) == 1 + polls


def test_processor_time_is_what_the_system_counts():
    before, read, after = sum(os.times()[:2]), processes._processor_seconds(os.getpid()), sum(os.times()[:2])
    assert before - 0.02 <= read <= after + 0.02
