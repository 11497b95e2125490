"""Parts in a lower precision than their source: which tensors, where they overflow, and which preset fits."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np

from onnx_seam.backends.base import BackendChoice
from onnx_seam.backends.precision import Precision
from onnx_seam.backends.runner import Monitor
from onnx_seam.chain.parts import Finding, Part
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.quantization import QUANTIZING_OPS
from onnx_seam.graph.tensors import FLOAT16_MAX, Fetch, Values
from onnx_seam.shapes.inference import half_tensors, mentions_half_precision
from onnx_seam.util.messages import Kind

HALF_PRESETS = {Precision.BFLOAT16: "bf16", Precision.FLOAT16: "fp16"}  # the coarsest first


class HalfPrecision:
    """Finds the tensors that a part computes in half precision, where its source does not."""

    def __init__(self, source: Graph, choice: BackendChoice) -> None:
        self._source, self._choice = source, choice

    @cached_property
    def _in_source(self) -> dict[str, int]:
        return half_tensors(self._source, self._choice)

    @cached_property
    def _source_has_any(self) -> bool:
        return mentions_half_precision(self._source.model.proto)

    def lowered(self, part: Graph) -> dict[str, int]:
        """Return the dtype of each half tensor that the part's nodes make, unless the source has it too.

        A name that the source lacks goes with what it is made from.
        """
        if not mentions_half_precision(part.model.proto) or (self._source_has_any and self._is_copied(part)):
            return {}
        halves, lowered = half_tensors(part, self._choice), {}
        shared = {name for name, dtype in halves.items() if self._in_source.get(name) == dtype}
        for node in protos.all_nodes(part.model.proto):
            follows_source = not shared.isdisjoint(node.input)
            for name in node.output:
                if name in halves and name not in shared and node.op_type != "Constant":
                    if follows_source and not self._source.has_tensor(name):
                        shared.add(name)
                    else:
                        lowered[name] = halves[name]
        return lowered

    def _is_copied(self, part: Graph) -> bool:
        """Tell whether its nodes and the types of its weights are the source's."""

        def signature(graph: Graph, name: str) -> object:
            stored, node = graph.stored_weight(name), graph.producer_node(name)
            if stored is not None or node is None:
                return getattr(stored, "data_type", None)
            return [(inner.op_type, protos.attribute(inner, "to")) for inner in protos.nested_nodes([node])]

        return all(
            signature(part, name) == signature(self._source, name) for name in (*part.producer, *part.weights)
        )


def preset_for_runtimes(
    parts: Sequence[Part], precision_of: Callable[[Part], Precision | None]
) -> str | None:
    """Return the preset that parts need on other backends than the source's, or None if the defaults suit.

    Even the source's own quantised nodes round otherwise there.
    """
    if any(not QUANTIZING_OPS.isdisjoint(part.graph.op_types) for part in parts):
        return "int8"
    precisions = set(map(precision_of, parts))
    return next((preset for precision, preset in HALF_PRESETS.items() if precision in precisions), None)


class Overflow(Kind):
    """A node whose result does not fit float16."""

    KNOWN = (
        "the {op} node {label!r} overflows float16 at {tensor!r}: "
        "the source's values reach {peak:.3g}, and float16 ends at 65504"
    )
    UNNAMED = "the {op} node {label!r} overflows float16 at {tensor!r}"


def first_overflow(
    source: Graph, part: Part, monitors: Iterable[Monitor], made: Values, fetch: Fetch
) -> Finding | None:
    """Name the first node that overflows float16, even if later nodes turn its Inf into a number again.

    `made` holds the monitors' outputs. Only +Inf counts, since -Inf is what a mask is meant to give.
    """
    for monitor in monitors:
        if not np.isposinf(made[monitor.name]).any():
            continue
        index = part.graph.producer[monitor.tensor]
        node = part.graph.nodes[index]
        facts = {"op": node.op_type, "label": part.graph.label(index), "tensor": monitor.tensor}
        reason = Overflow.UNNAMED(**facts)
        if source.has_tensor(monitor.tensor):
            peak = float(np.max(fetch(monitor.tensor), initial=0))
            if not np.isfinite(peak):
                continue  # the source's is no better
            reason = Overflow.KNOWN(**facts, peak=peak) if peak > FLOAT16_MAX else reason
        return Finding(part.file, monitor.tensor, reason, node.name or None)
    return None
