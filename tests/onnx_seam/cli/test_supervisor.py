"""Signals that arrive at the worst moments, which a script sends to itself so that timing plays no part."""

import subprocess
import sys

import pytest

from tests.support.processes import linux_only

pytestmark = linux_only

SCRIPT = """
import os, signal, sys, time
from onnx_seam.cli.exit_status import run_command

def both_at_once():
    both = (signal.SIGINT, signal.SIGTERM)
    signal.pthread_sigmask(signal.SIG_BLOCK, both)
    for number in both:
        signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, both)

def terminate():
    signal.raise_signal(signal.SIGTERM)

def work():
    try:
        {work}
    finally:
        signal.raise_signal(signal.SIGINT)
        terminate()
        print("cleaned up")

{setup}
sys.exit(run_command(work, owns_process=True))
"""


def run(work, setup=""):
    words = [sys.executable, "-B", "-c", SCRIPT.format(work=work, setup=setup)]
    done = subprocess.run(words, capture_output=True, text=True, timeout=60)
    return done.returncode, done.stdout, done.stderr


def test_signals_that_arrive_together_or_during_clean_up_are_one_interrupt():
    assert run("both_at_once()") == (130, "cleaned up\n", "interrupted\n")


@pytest.mark.parametrize("side", ["after_in_child", "after_in_parent"])
def test_a_signal_during_the_fork_is_an_interrupt(side):
    setup = f"first = [terminate]; os.register_at_fork({side}=lambda: first and first.pop()())"
    status, _, errors = run("time.sleep(30)", setup)
    assert (status, errors) == (130, "interrupted\n")


def test_a_second_interrupt_ends_work_that_ignored_the_first():
    deaf = "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])"
    again_and_again = "while True: os.kill(parent, signal.SIGINT); time.sleep(0.05)"
    assert run(f"{deaf}; exec({again_and_again!r})", "parent = os.getpid()") == (-2, "", "")


def test_work_does_not_start_if_the_command_was_killed_during_the_fork():
    kill = "os.kill(parent, signal.SIGKILL)\nwhile os.getppid() == parent: time.sleep(0.01)"
    hook = f"lambda: os.getppid() == parent and exec({kill!r})"
    setup = f"parent = os.getpid(); os.register_at_fork(after_in_child={hook})"
    assert run("print('working')", setup) == (-9, "", "")
