"""Say in a few lines what was done to the parts, however many changes that made."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from onnx_seam.chain.parts import Finding
from onnx_seam.graph.qdq import is_added_by_conversion, newly_quantized
from onnx_seam.graph.tensors import dtype_name
from onnx_seam.util.messages import Kind, Message, counted, quoted
from verifier.job.job import Job
from verifier.verdict.structure import Change

_MAX_OPS = 4


class ChangeSummary(Kind):
    """A line that stands for a group of changes."""

    QUANTIZED = "quantised: {ops}"
    HALF_PRECISION = "in {dtype}: {tensors}"
    NODES_ADDED = "added: {ops}"
    NODES_REMOVED = "removed: {ops}"
    NODES_CHANGED = "changed: {ops}"
    WEIGHTS_ADDED = "new weights: {names}"
    WEIGHTS_CHANGED = "changed weights: {names}"
    OTHER = "{part}: {reason}"
    OTHERS = "{part}: {reason}, and {more} more like it"


_NODE_LINES = {
    Change.NODE_ADDED: ChangeSummary.NODES_ADDED,
    Change.NODE_LOST: ChangeSummary.NODES_REMOVED,
    Change.NODE: ChangeSummary.NODES_CHANGED,
}
_WEIGHT_LINES = {
    Change.WEIGHT_ADDED: ChangeSummary.WEIGHTS_ADDED,
    Change.WEIGHT: ChangeSummary.WEIGHTS_CHANGED,
}


class Conversions:
    """Finds which parts were quantised or put in half precision, and which changes that accounts for."""

    def __init__(self, job: Job, changes: list[Finding]) -> None:
        self._job, self._changes = job, changes
        changed = {change.part for change in changes}
        self._parts = {part.file: part for part in job.parts if part.file in changed}
        self._source_nodes = {node.name: node for node in job.source.nodes if node.name} if changes else {}
        names = (node.name for part in self._parts.values() for node in part.graph.nodes if node.name)
        # onnxruntime's quantiser adds that suffix where it replaces an op.
        self._kept_node_names = {each for name in names for each in (name, name.removesuffix("_quant"))}
        quantized = ((file, newly_quantized(job.source, part.graph)) for file, part in self._parts.items())
        self.quantized = {file: ops for file, ops in quantized if ops}
        # How many tensors went to each half type.
        self.half_tensor_counts = Counter(
            dtype for part in self._parts.values() for dtype in job.candidate.lowered(part).values()
        )

    def summary(self) -> list[Message]:
        """Return a line for each conversion, and for each kind of change that none explains."""
        quantized = [op for ops in self.quantized.values() for op in ops]
        lines = [ChangeSummary.QUANTIZED(ops=_count_ops(quantized))] if quantized else []
        for dtype, count in self.half_tensor_counts.items():
            lines.append(
                ChangeSummary.HALF_PRECISION(dtype=dtype_name(dtype), tensors=counted(count, "tensor"))
            )
        rest = [change for change in self._changes if not self.explains(change)]
        for kind, line in _NODE_LINES.items():
            if ops := [change.reason.facts["op"] for change in rest if change.reason.kind is kind]:
                lines.append(line(ops=_count_ops(ops)))
        for kind, line in _WEIGHT_LINES.items():
            if names := list(dict.fromkeys(change.tensor for change in rest if change.reason.kind is kind)):
                lines.append(line(names=quoted(names, 3)))
        return [*lines, *_other_lines(rest)]

    def explains(self, change: Finding) -> bool:
        """Tell whether a change is only what quantising, or going to half precision, brings with it."""
        is_quantized, kind = change.part in self.quantized, change.reason.kind
        if not is_quantized and not self._job.candidate.lowered(self._parts[change.part]):
            return False
        graph, source = self._parts[change.part].graph, self._job.source
        if kind is Change.WEIGHT:
            dtypes = {getattr(each.stored_weight(change.tensor), "data_type", 0) for each in (graph, source)}
            return len(dtypes) > 1
        node = graph.producer_node(change.tensor)
        if kind in (Change.NODE, Change.NODE_ADDED) and node is not None:
            before = self._source_nodes.get(change.node or "") or source.producer_node(change.tensor)
            is_rewired = before is not None and (node.op_type, node.attribute) == (
                before.op_type,
                before.attribute,
            )
            return is_rewired or is_added_by_conversion(graph, node)
        if kind is Change.NODE_LOST:  # a converter may only have renamed its output
            return change.node in self._kept_node_names
        return kind in (Change.WEIGHT_ADDED, Change.BOUNDARY)


def _count_ops(ops: Iterable[str]) -> str:
    """Count and name some ops, as in "51 Conv and MatMul"."""
    counts = Counter(ops)
    names = [op for op, _ in counts.most_common()]
    names = names if len(names) <= _MAX_OPS else [*names[: _MAX_OPS - 1], "others"]
    return f"{counts.total():,} " + " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _other_lines(changes: list[Finding]) -> Iterator[Message]:
    """Yield a line for each kind of change that is to neither a node nor a weight."""
    by_kind: dict[object, list[Finding]] = {}
    for change in changes:
        if change.reason.kind not in (*_NODE_LINES, *_WEIGHT_LINES):
            by_kind.setdefault(change.reason.kind, []).append(change)
    for first, *more in by_kind.values():
        line = ChangeSummary.OTHERS if more else ChangeSummary.OTHER
        yield line(part=first.part, reason=first.reason, more=len(more))
