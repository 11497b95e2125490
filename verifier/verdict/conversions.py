"""Say in a few lines what was done to the parts, however many changes that made."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from onnx_seam.chain.parts import Finding
from onnx_seam.graph.index import Graph
from onnx_seam.graph.quantization import QUANTIZING_OPS, plain_op
from onnx_seam.graph.tensors import dtype_name
from onnx_seam.util.messages import Kind, Message, counted, quoted
from verifier.job.job import Job
from verifier.verdict.structure import Change

_CONVERTERS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "Cast")
_MOST_OPS = 4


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
    def __init__(self, job: Job, changes: list[Finding]) -> None:
        self._job, self._changes = job, changes
        changed = {change.part for change in changes}
        self._parts = {part.file: part for part in job.parts if part.file in changed}
        self._by_name = {node.name: node for node in job.source.nodes if node.name} if changes else {}
        names = (node.name for part in self._parts.values() for node in part.graph.nodes if node.name)
        # onnxruntime's quantiser adds that suffix where it replaces an op.
        self._kept = {each for name in names for each in (name, name.removesuffix("_quant"))}
        already = _quantized_nodes(job.source) if changes else {}
        now = {name for part in job.parts for name in _quantized_nodes(part.graph)} if already else set()
        divided = {op for name, op in already.items() if name not in now}

        def newly_quantized(graph: Graph) -> Iterator[str]:
            for name, op in _quantized_nodes(graph).items():
                is_shard = op in divided and not job.source.has_tensor(name)
                if name not in already and not is_shard:
                    yield op

        found = {file: list(newly_quantized(part.graph)) for file, part in self._parts.items()}
        self.quantized = {file: ops for file, ops in found.items() if ops}
        self.halves = Counter(
            dtype for file in self._parts for dtype in job.candidate.lowered(self._parts[file]).values()
        )

    def summary(self) -> list[Message]:
        """Return a line for each conversion, and for each kind of change that none explains."""
        quantized = [op for ops in self.quantized.values() for op in ops]
        lines = [ChangeSummary.QUANTIZED(ops=_ops(quantized))] if quantized else []
        for dtype, count in self.halves.items():
            lines.append(
                ChangeSummary.HALF_PRECISION(dtype=dtype_name(dtype), tensors=counted(count, "tensor"))
            )
        rest = [change for change in self._changes if not self.explains(change)]
        for kind, line in _NODE_LINES.items():
            if ops := [change.reason.facts["op"] for change in rest if change.reason.kind is kind]:
                lines.append(line(ops=_ops(ops)))
        for kind, line in _WEIGHT_LINES.items():
            if names := list(dict.fromkeys(change.tensor for change in rest if change.reason.kind is kind)):
                lines.append(line(names=quoted(names, 3)))
        return [*lines, *_others(rest)]

    def explains(self, change: Finding) -> bool:
        """Tell whether a change is only what quantising, or going to half precision, brings with it."""
        is_quantized, kind = change.part in self.quantized, change.reason.kind
        if not is_quantized and not self._job.candidate.lowered(self._parts[change.part]):
            return False
        graph, source = self._parts[change.part].graph, self._job.source
        if kind is Change.WEIGHT:
            dtypes = {getattr(side.stored_weight(change.tensor), "data_type", 0) for side in (graph, source)}
            return len(dtypes) > 1
        ours, theirs = (
            graph.producer_node(change.tensor),
            self._by_name.get(change.node or "") or source.producer_node(change.tensor),
        )
        if kind in (Change.NODE, Change.NODE_ADDED) and ours is not None:
            is_rewired = theirs is not None and (ours.op_type, ours.attribute) == (
                theirs.op_type,
                theirs.attribute,
            )
            return (
                is_rewired
                or ours.op_type in (*_CONVERTERS, *QUANTIZING_OPS)
                or _rescales(graph, change.tensor)
            )
        if kind is Change.NODE_LOST:  # a converter may only have renamed its output
            return change.node in self._kept
        return kind in (Change.WEIGHT_ADDED, Change.BOUNDARY)


def _rescales(graph: Graph, name: str) -> bool:
    """Tell whether a Mul is one of those with which dynamic quantisation returns to floats."""
    node = graph.producer_node(name)
    makers = (graph.producer_node(graph.origin(read, ("Cast",))) for read in (node.input if node else ()))
    return (
        node is not None and node.op_type == "Mul" and any(m and m.op_type in QUANTIZING_OPS for m in makers)
    )


def _quantized_nodes(graph: Graph) -> dict[str, str]:
    """Return, by its first output, the plain op of each node that works on quantised weights or values."""
    found: dict[str, str] = {}
    with_weights: dict[str, str] = {}
    for node, made in zip(graph.nodes, graph.writes, strict=True):
        op = node.op_type
        if op in _CONVERTERS or not made:
            continue
        makers = ((read, graph.producer_node(read)) for read in node.input)
        restored = [read for read, maker in makers if maker and maker.op_type == "DequantizeLinear"]
        if op in QUANTIZING_OPS:
            with_weights[made[0]] = plain_op(op)
        elif op == "Gather" and _is_dequantized(graph, made[0]) and graph.is_constant(node.input[0]):
            with_weights[made[0]] = op
        elif restored:
            (with_weights if any(map(graph.is_constant, restored)) else found)[made[0]] = op
    return with_weights or found


def _is_dequantized(graph: Graph, name: str) -> bool:
    return any(graph.nodes[at].op_type == "DequantizeLinear" for at in graph.readers.get(name, ()))


def _ops(ops: Iterable[str]) -> str:
    """Write "51 Conv and MatMul"."""
    counts = Counter(ops)
    names = [op for op, _ in counts.most_common()]
    names = names if len(names) <= _MOST_OPS else [*names[: _MOST_OPS - 1], "others"]
    return f"{counts.total():,} " + " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _others(changes: list[Finding]) -> Iterator[Message]:
    by_kind: dict[object, list[Finding]] = {}
    for change in changes:
        if change.reason.kind not in (*_NODE_LINES, *_WEIGHT_LINES):
            by_kind.setdefault(change.reason.kind, []).append(change)
    for first, *more in by_kind.values():
        line = ChangeSummary.OTHERS if more else ChangeSummary.OTHER
        yield line(part=first.part, reason=first.reason, more=len(more))
