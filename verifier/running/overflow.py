"""Name the first node that overflows float16, even where later nodes turn its Inf into a number again."""

from __future__ import annotations

import numpy as np

from partitioner.common.reasons import Kind
from partitioner.metrics.meaning import Fetch
from partitioner.model.tensors import Values
from partitioner.parts.findings import Finding
from partitioner.parts.part import Part
from verifier.running.job import Job


class Overflow(Kind):
    KNOWN = (
        "the {op} node {label!r} overflows float16 at {tensor!r}: "
        "the source's values reach {peak:.3g}, and float16 ends at 65504"
    )
    UNNAMED = "the {op} node {label!r} overflows float16 at {tensor!r}"


def first_overflow(job: Job, part: Part, made: Values, fetch: Fetch) -> Finding | None:
    """`made` holds the part's gauges. Only +Inf counts, since -Inf is what a mask is meant to give."""
    for gauge in job.peak_gauges(part, job.choice(part)):
        if not np.isposinf(made[gauge.name]).any():
            continue
        index = part.graph.producer[gauge.tensor]
        node = part.graph.nodes[index]
        facts = {"op": node.op_type, "label": part.graph.label(index), "tensor": gauge.tensor}
        reason = Overflow.UNNAMED(**facts)
        if job.source.has_tensor(gauge.tensor):
            peak = float(np.max(fetch(gauge.tensor), initial=0))
            if not np.isfinite(peak):
                continue  # the source's is no better
            reason = Overflow.KNOWN(**facts, peak=peak) if peak > float(np.finfo(np.float16).max) else reason
        return Finding(part.file, gauge.tensor, reason, node.name or None)
    return None
