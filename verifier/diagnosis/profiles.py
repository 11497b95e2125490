"""`--profile`: time each part's ops with onnxruntime's own profiler, on one sample."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnx_seam.backends.base import BackendChoice
from onnx_seam.backends.registry import capabilities_of, create_backend
from onnx_seam.backends.runner import Runner
from onnx_seam.chain.parts import Part, Stepper
from onnx_seam.compare.boundaries import BoundaryEncodings, error_free_boundaries
from onnx_seam.compare.runs import Sample
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.graph.tensors import Values
from onnx_seam.util.errors import LoadError, RunError
from onnx_seam.util.messages import Kind, Message, quoted
from onnx_seam.util.paths import to_utf8
from verifier.job.job import Job

PROFILES = "profile"


class ProfilerWarning(Kind):
    NOT_PROFILED = "--profile times the ops on onnxruntime only, so it leaves out what {backend} ran: {files}"


def profile_parts(job: Job, sample: Sample, report: Path | None) -> dict[str, dict[str, float]]:
    """Return each part's seconds by op type, and leave the traces in the report's folder."""
    scratch, chain = Scratch(), Stepper(job.parts, sample.ref)
    seconds = {}
    encodings = BoundaryEncodings(job.source, job.parts, sample.fetch)
    for position, (part, inputs, outputs) in enumerate(
        error_free_boundaries(job.parts, sample.ref, encodings)
    ):
        choice = replace(job.choice(part), profile_prefix=to_utf8(scratch.path("trace")))
        made, trace = _run_with_profiler(part, choice, chain, inputs)
        # Every part runs on the source's values, where the source has them.
        chain.advance(made | outputs)
        if trace is None:
            continue
        scratch.check_free_space()  # onnxruntime cuts a trace short without a word
        if report is not None:
            (report / PROFILES).mkdir(exist_ok=True)
            (report / PROFILES / f"part_{position}.json").write_bytes(trace)
        seconds[part.file] = _seconds_by_op(trace)
    return seconds


def profile_warnings(job: Job) -> Iterator[Message]:
    """Warn of the parts whose backend gives no profile."""
    lacking = [part for part in job.parts if not _has_profiler(job.choice(part))]
    for name in dict.fromkeys(job.choice(part).name for part in lacking):
        files = quoted(part.file for part in lacking if job.choice(part).name == name)
        yield ProfilerWarning.NOT_PROFILED(backend=name, files=files)


def _has_profiler(choice: BackendChoice) -> bool:
    return capabilities_of(choice.name).profiles and not choice.python


def _run_with_profiler(
    part: Part, choice: BackendChoice, chain: Stepper, inputs: Values
) -> tuple[Values, bytes | None]:
    """Run a part with profiling on. Return its outputs, and the trace if there is one."""
    if not _has_profiler(choice):
        return {}, None
    runner = Runner(part.graph, create_backend(choice), tests_a_part=True)
    try:
        session: Any = runner.load(None)
        made = chain.run(runner, None, inputs)
    except (LoadError, RunError):
        return {}, None  # the comparison has already reported it
    return made, session.end_profiling().read_bytes()


def _seconds_by_op(trace: bytes) -> dict[str, float]:
    """Add up a trace's times by op type, the longest first."""
    microseconds: Counter[str] = Counter()
    try:
        events = json.loads(trace.decode(errors="replace"), strict=False)
    except ValueError:  # some releases do not escape the names of nodes
        return {}
    for event in events:
        if event.get("cat") == "Node":
            microseconds[event["args"].get("op_name", "other")] += event["dur"]
    return {op: count / 1e6 for op, count in microseconds.most_common()}
