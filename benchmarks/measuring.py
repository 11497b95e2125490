"""Time and weigh whole processes. Memory comes from /proc, so this needs Linux."""

import compileall
import contextlib
import os
import shutil
import statistics
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

MIB = 2**20
POLL_SECONDS = 0.004
ENVIRONMENT = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}


@dataclass
class Figures:
    seconds: float
    private: float  # peak RssAnon, MiB
    resident: float  # peak VmRSS, MiB


def compile_bytecode():
    """Do as pip does for every installed package, the peers included."""
    for package in ("onnx_seam", "partitioner", "verifier"):
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)


def compare(commands, output, rounds, *, statuses=(0,)):
    """Run the commands in turn, `rounds` times over, and return each one's medians.

    Polling costs time, so memory is taken in a separate run, which also warms the file cache.
    """
    peaks = {name: _run(command, output, _peaks, statuses) for name, command in commands.items()}
    seconds = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            seconds[name].append(_run(command, output, _elapsed, statuses))
    return {name: Figures(statistics.median(seconds[name]), *peaks[name]) for name in commands}


def _run(command, output, watch, statuses):
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir()
    os.sync()  # or the last run's writes would be charged to this one
    log = output.with_suffix(".log")
    with log.open("wb") as file:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, env=ENVIRONMENT)
        result = watch(process, started)
    if process.returncode not in statuses:
        raise RuntimeError(f"{command} failed:\n{log.read_text()[-2000:]}")
    return result


def _elapsed(process, started):
    process.wait()
    return time.perf_counter() - started


def _peaks(process, _):
    """Sum over the process and its children."""
    private = resident = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError):
            root = psutil.Process(process.pid)
            sizes = [_sizes(member.pid) for member in (root, *root.children(recursive=True))]
            private = max(private, sum(size.get("RssAnon", 0) for size in sizes))
            resident = max(resident, sum(size.get("VmRSS", 0) for size in sizes))
        time.sleep(POLL_SECONDS)
    return private / MIB, resident / MIB


def _sizes(pid):
    lines = (line.split() for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return {words[0].rstrip(":"): int(words[1]) * 1024 for words in lines if words[-1] == "kB"}
