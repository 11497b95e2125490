"""onnxruntime's own profile of each part, on one sample."""

from __future__ import annotations

import json
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from partitioner.common.errors import LoadError, RunError
from partitioner.common.paths import to_utf8
from partitioner.metrics.precision import adapted_feeds
from partitioner.model.tensors import Values
from partitioner.runtime.registry import abilities_of, create_backend
from partitioner.runtime.runner import Runner
from verifier.running.comparing import Comparer

PROFILES = "profile"


def profile_parts(
    comparer: Comparer, feeds: Values | None, report: Path | None
) -> dict[str, dict[str, float]]:
    """Return each part's seconds by op type, and leave the traces in the report's folder."""
    _, values = comparer.reference(0, feeds)
    seconds = {}
    with tempfile.TemporaryDirectory(prefix="onnx-seam-") as scratch:
        for position, part in enumerate(comparer.parts):
            choice = replace(comparer.choice(part), profile_prefix=to_utf8(Path(scratch, "trace")))
            if not abilities_of(choice.name).profiles:
                continue
            runner = Runner(part.graph, create_backend(choice), tests_a_part=True)
            try:
                session: Any = runner.load(None)
                values = (
                    runner.run(adapted_feeds(values, part.graph.inputs | part.graph.defaults), None) | values
                )
            except (LoadError, RunError):
                continue  # the comparison has already reported it
            trace = session.end_profiling().read_bytes()
            if report is not None:
                (report / PROFILES).mkdir(exist_ok=True)
                (report / PROFILES / f"part_{position}.json").write_bytes(trace)
            seconds[part.file] = _by_op(trace)
    return seconds


def _by_op(trace: bytes) -> dict[str, float]:
    microseconds: Counter[str] = Counter()
    try:
        events = json.loads(trace.decode(errors="replace"), strict=False)
    except ValueError:  # some releases do not escape the names of nodes
        return {}
    for event in events:
        if event.get("cat") == "Node":
            microseconds[event["args"].get("op_name", "other")] += event["dur"]
    return {op: count / 1e6 for op, count in microseconds.most_common()}
