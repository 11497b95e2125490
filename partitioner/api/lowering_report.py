"""What the manifest says of the parts that were lowered to a device's opset."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from onnx_seam.chain.manifest import LOWER_OPSET, Rewrite
from onnx_seam.graph import protos
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.messages import Kind, Message
from partitioner.opsets.decompositions import INEXACT_OPS
from partitioner.passes.continuity import find_jumps
from partitioner.passes.edits import RewriteReport
from partitioner.planning.plan import Plan


class LoweringMessage(Kind):
    """How a device's parts differ from the graph that was split."""

    LOWERED = "Lowered the opset of the {device} parts from {old} to {new}{how}."
    MAY_JUMP = (
        "decomposing {op} changes last bits, which a later {jump} may magnify; "
        'give verify a limit such as --min-sqnr, or keep it off {device} with deny = ["{op}"]'
    )


def lowering_report(typed: TypedGraph, plan: Plan) -> RewriteReport:
    """Return a record of each node that was decomposed, and a note for each device whose opset is lower."""
    graph, report = typed.graph, RewriteReport()
    for device in dict.fromkeys(placement.device for placement in plan.placements):
        if (lowering := plan.support.lowering(device) if plan.support else None) is None:
            continue
        nodes = sorted({index for each in plan.placements if each.device == device for index in each.nodes})
        decomposed = {i: new for i in nodes if (new := lowering.lowered(i)) and lowering.is_decomposed(i)}
        for index, lowered in decomposed.items():
            added = [protos.label(node) for node in lowered.nodes if node.op_type != "Constant"]
            report.records.append(
                Rewrite(LOWER_OPSET, [graph.label(index)], added, list(graph.writes[index]), {})
            )
        ops = Counter(graph.op_types[index] for index in decomposed)
        listed = ", ".join(f"{op} ({count})" for op, count in ops.most_common())
        facts = {"device": device, "old": lowering.source_opset, "new": lowering.opset, "ops": dict(ops)}
        report.notes.append(LoweringMessage.LOWERED(how=listed and f", decomposing {listed}", **facts))
        report.warnings.extend(_jump_warnings(typed, device, list(decomposed)))
    return report


def _jump_warnings(typed: TypedGraph, device: str, decomposed: list[int]) -> Iterator[Message]:
    """Warn, once for each op, where its decomposition's rounding reaches an op that is not continuous."""
    graph = typed.graph
    inexact = [index for index in decomposed if graph.op_types[index] in INEXACT_OPS]
    jumps = find_jumps(graph, typed.types) if inexact else {}
    found = {graph.op_types[i]: jumps[name] for i in inexact for name in graph.writes[i] if name in jumps}
    return (LoweringMessage.MAY_JUMP(op=op, jump=jump.op_type, device=device) for op, jump in found.items())
