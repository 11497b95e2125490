"""Each tensor's bytes and each node's compute, which guide planning.

These are estimates. Nothing that is written to a part depends on their being right.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property, lru_cache

from onnx import NodeProto, TensorProto, defs

from onnx_seam.backends.base import BackendChoice
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.protos import attribute
from onnx_seam.graph.quantization import float_op
from onnx_seam.graph.storage.contexts import is_context
from onnx_seam.graph.tensors import TensorSpec, is_float, raw_bytes
from onnx_seam.shapes.inference import InferredTypes, InnerNode, Types, infer_types
from onnx_seam.util.notation import evaluate_formula

NOMINAL_SIZE = 128
_TENSOR_OVERHEAD = 64  # so that of two boundaries with equal bytes, the one with fewer tensors wins
_UNTYPED_CUT_COST = 2**60
_MAX_TRIPS = 1 << 20  # a Loop with a larger count ends by its condition
_KNOWN_DOMAINS = ("com.microsoft",)  # beside the standard one
_LOOKUPS = re.compile("Gather|Embed")  # they read a few rows of their weights
_RECURRENT = re.compile("LSTM|GRU|RNN")
_Shape = tuple[int, ...]


class Costs:
    """Estimates sizes and compute for a batch of 1, with other dynamic input dimensions at NOMINAL_SIZE."""

    def __init__(self, graph: Graph, types: InferredTypes, choice: BackendChoice) -> None:
        self._graph, self._types, self._choice = graph, types, choice

    @cached_property
    def _nominal_types(self) -> Types:
        """Every tensor's type when the inputs have their nominal sizes."""
        inputs = {name: self._types[name] for name in self._graph.inputs}
        nominal = {name: _at_nominal_size(spec) for name, spec in inputs.items()}
        # The size of an image or a signal changes with every stride, which only inferring again can follow.
        if any(
            is_float(spec.dtype) and not spec._replace(shape=(spec.shape or ())[1:]).is_static
            for spec in inputs.values()
        ):
            return infer_types(self._graph, nominal, self._choice)
        sizes = {
            symbol: size
            for name, spec in inputs.items()
            for symbol, size in zip(spec.shape or (), nominal[name].shape or (), strict=True)
            if isinstance(symbol, str) and isinstance(size, int)
        }

        @cache
        def resolved(spec: TensorSpec) -> TensorSpec:
            return spec.map_dims(
                lambda size: (
                    sizes.get(size) or evaluate_formula(size, sizes) if isinstance(size, str) else size
                )
            )

        return dict(zip(self._types, map(resolved, self._types.values()), strict=True))

    @property
    def _inferred(self) -> InferredTypes:
        """The latest inference, which has the nodes inside bodies and the values of constants."""
        return self._nominal_types if isinstance(self._nominal_types, InferredTypes) else self._types

    @cached_property
    def _elements(self) -> Mapping[str, int]:
        """Every tensor's number of elements."""
        graph = self._graph
        counts = dict(
            zip(self._nominal_types, map(_element_count, self._nominal_types.values()), strict=True)
        )
        unranked = [
            name
            for name, spec in self._nominal_types.items()
            if spec.shape is None and name in graph.producer
        ]
        # With no rank to go by, take a tensor to be as large as what it was made from.
        for name in sorted(unranked, key=graph.producer.__getitem__):
            operands = (read for read in graph.reads[graph.producer[name]] if not graph.is_constant(read))
            counts[name] = max(map(counts.__getitem__, operands), default=1)
        return counts

    @cached_property
    def _untyped(self) -> set[str]:
        """The tensors whose dtype is unknown."""
        specs = {spec for spec in set(self._types.values()) if not spec.is_typed}
        return {name for name, spec in self._types.items() if spec in specs} if specs else set()

    def elements(self, name: str) -> int:
        return self._elements[name]

    def transfer_cost(self, name: str) -> int:
        """Return the cost in bytes of passing a tensor between parts."""
        return _crossing_cost(self._nominal_types[name], self._elements[name])

    def cut_cost(self, name: str) -> int:
        """Return the cost of cutting at a tensor: its `transfer_cost`, or huge if it has no dtype."""
        return _UNTYPED_CUT_COST if name in self._untyped else self.transfer_cost(name)

    def compute(self, index: int) -> int:
        """Return a node's multiply-adds if it is built on them, and otherwise the elements that it writes.

        A node with a body, or a function's call, counts as all that runs inside it.
        """
        graph = self._graph
        if (products := self.multiply_adds(index)) is not None:
            return products
        return sum(self._elements[name] for name in graph.writes[index]) + graph.held_bytes(index)

    def multiply_adds(self, index: int) -> int | None:
        """Return the compute of a node that is built on multiply-adds or has a body; None for any other."""
        graph, types = self._graph, self._nominal_types
        node = graph.nodes[index]
        written = sum(self._elements[name] for name in graph.writes[index])
        if inner := self._inferred.inner_nodes.get(protos.first_output(node)):
            return max(written, self._compute_inside(node, inner))

        def sizes(name: str) -> _Shape:
            return _nominal_sizes(types.get(name, TensorSpec()))

        return _multiply_adds(node, written, sizes, self._elements.__getitem__, graph.is_constant)

    def unknown_ops(self) -> list[str]:
        """Return the ops whose work does not follow from their operands, such as a vendor's own."""
        graph = self._graph
        outer = (graph.nodes[index] for index in graph.live if index not in graph.constant)
        nodes = (inner for node in outer for inner in protos.executed_nodes(node, graph.functions))
        return sorted(
            {
                node.op_type
                for node in nodes
                if _is_opaque(node) and protos.function_key(node) not in graph.functions
            }
        )

    def _compute_inside(self, outer: NodeProto, inner: list[InnerNode]) -> int:
        """Sum the compute of the nodes in a node's bodies or function, each as often as it runs."""
        specs = {name: info.spec for each in inner for name, info in each.infos.items()}
        values = {name: info.value for each in inner for name, info in each.infos.items() if info.is_concrete}
        values |= self._inferred.constant_values
        computed = {name for each in inner if any(each.node.input) for name in each.node.output}

        def repeats(node: NodeProto) -> float:
            """Return how often each of a node's bodies runs."""
            if node.op_type == "If":
                return 0.5
            if node.op_type == "Scan":
                first = node.input[-attribute(node, "num_scan_inputs", 1)]
                shape = (specs.get(first) or self._nominal_types.get(first, TensorSpec())).shape
                length = shape[attribute(node, "scan_input_axes", [0])[0]] if shape else None
            else:
                count = values.get(node.input[0]) if node.op_type == "Loop" else None
                length = int(count.item()) if count is not None and count.size == 1 else None
            return length if isinstance(length, int) and 0 <= length <= _MAX_TRIPS else NOMINAL_SIZE

        def runs(node: NodeProto, times: float) -> Iterator[tuple[str, float]]:
            yield protos.first_output(node), times
            for body in protos.bodies(node):
                for each in body.node:
                    yield from runs(each, times * repeats(node))

        # The nodes of a function come before its call, and run as often as that does.
        times, total, latest = dict(runs(outer, 1)), 0.0, 1.0
        for node, infos in reversed(inner):
            latest = times.get(protos.first_output(node), latest)
            if node.op_type == "Constant" or protos.function_key(node) in self._graph.functions:
                continue
            shapes = {name: _nominal_sizes(info.spec) for name, info in infos.items()}
            counts = {name: math.prod(shape) for name, shape in shapes.items()}
            written = sum(counts.get(name, 0) for name in node.output)
            is_typed = all(name in shapes for name in node.input if name)
            products = (
                _multiply_adds(
                    node, written, shapes.__getitem__, counts.__getitem__, lambda n: n not in computed
                )
                if is_typed
                else None
            )
            total += latest * (written if products is None else products)
        return round(total)


def _multiply_adds(
    node: NodeProto,
    written: int,
    sizes: Callable[[str], _Shape],
    elements: Callable[[str], int],
    is_weight: Callable[[str], bool],
) -> int | None:
    """Return the multiply-adds of a node that writes so many elements, or None if it is not built on them.

    An op that onnx lacks is taken to multiply each row of its data by each matrix among its weights.
    """
    if len(node.input) < 2 or not node.input[0]:
        return None
    data, second, op_type = node.input[0], node.input[1], node.op_type
    if "Conv" in op_type and second:
        weight = node.input[3] if op_type.startswith("QLinear") and len(node.input) > 3 else second
        return (elements(data) if "Transpose" in op_type else written) * math.prod(sizes(weight)[1:])
    if "MatMul" in op_type or "Gemm" in op_type:
        return written * (sizes(data) or (1,))[0 if attribute(node, "transA") else -1]
    if op_type == "Einsum":
        return _einsum_products(attribute(node, "equation", b"").decode(), list(map(sizes, node.input)))
    is_recurrent, is_attention = _RECURRENT.search(op_type), "Attention" in op_type
    if not (is_recurrent or is_attention) and (defs.has(float_op(op_type)) or _LOOKUPS.search(op_type)):
        return None
    *rows, width = sizes(data) or (1,)
    # An attention's later operands are masks, caches and tables.
    operands = filter(None, node.input[1:2] if is_attention else node.input[1:])
    matrices = (name for name in operands if sum(size > 1 for size in sizes(name)) > 1)
    per_row = sum(elements(name) for name in matrices if is_recurrent or is_weight(name))
    if is_attention:  # each row meets every key, and then every value
        per_row += 2 * width * (rows[-1] if rows else 1)
    return max(math.prod(rows) * per_row, written) if per_row else None


def _einsum_products(equation: str, shapes: list[_Shape]) -> int:
    """Return the product of the sizes of all an Einsum's indices."""
    lengths: dict[str, int] = {}
    for term, shape in zip(equation.replace(" ", "").partition("->")[0].split(","), shapes, strict=False):
        before, _, after = term.partition("...")
        broadcast = math.prod(shape[len(before) : len(shape) - len(after)])
        named = (*zip(before, shape, strict=False), *zip(after[::-1], shape[::-1], strict=False))
        for index, size in (*named, ("...", broadcast)):
            lengths[index] = max(size, lengths.get(index, 1))
    return math.prod(lengths.values())


def _is_opaque(node: NodeProto) -> bool:
    """Tell whether a node's op may do any amount of work."""
    if domain := protos.domain_of(node):
        return is_context(node) or domain not in _KNOWN_DOMAINS
    return not (protos.is_standard(node) or "Normalization" in node.op_type)


def _at_nominal_size(spec: TensorSpec) -> TensorSpec:
    """Fix an input's dynamic dimensions: 1 for the batch, and NOMINAL_SIZE for the rest."""
    if not spec.shape:
        return spec
    first, *rest = spec.shape
    is_batch = rest and not isinstance(first, int)
    sizes = [1 if is_batch else first, *rest]
    return spec._replace(
        shape=tuple(s if isinstance(s, int) else 1 if "batch" in str(s) else NOMINAL_SIZE for s in sizes)
    )


@lru_cache(4096)
def _nominal_sizes(spec: TensorSpec) -> tuple[int, ...]:
    """Guess a shape: the last two unknown sizes are nominal, and any before them are 1."""
    unknown = [axis for axis, size in enumerate(spec.shape or ()) if not isinstance(size, int)]
    long = [axis for axis in unknown if axis or len(spec.shape or ()) == 1][-2:]
    return tuple(
        size if isinstance(size, int) else NOMINAL_SIZE if axis in long else 1
        for axis, size in enumerate(spec.shape or ())
    )


@lru_cache(4096)
def _crossing_cost(spec: TensorSpec, count: int) -> int:
    return _TENSOR_OVERHEAD + raw_bytes(spec.leaf.dtype or TensorProto.FLOAT, count)


@lru_cache(4096)
def _element_count(spec: TensorSpec) -> int:
    return math.prod(_nominal_sizes(spec))
