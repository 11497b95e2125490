"""Which nodes of a graph have a form in which precision, and which of their operands are then rounded."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from onnx import NodeProto, TensorProto

from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph, data_dependent_tensors
from onnx_seam.graph.ops import DATA_MOVEMENT, DEQUANTIZE, PRODUCTS, QUANTIZE, SCALE_PRESERVING, SHAPE_OPS
from onnx_seam.graph.qdq import find_groups
from onnx_seam.graph.tensors import TensorSpec
from onnx_seam.shapes.inference import Types
from partitioner.precision.formats import FP16, FP32, W8A8

_WITH_WEIGHTS = PRODUCTS | {"ConvTranspose"}
NORMS = frozenset({"LayerNormalization", "InstanceNormalization"})  # with a gain and a bias
_BINARY = frozenset("Add Sub Mul Div Min Max PRelu Pow".split())
_UNARY = frozenset(
    "Relu Clip LeakyRelu Elu Sigmoid HardSigmoid HardSwish Tanh Gelu Abs Neg Exp Log Sqrt Sin Cos".split()
)
_POOLS = frozenset("AveragePool GlobalAveragePool GlobalMaxPool".split())
_REDUCTIONS = frozenset("Softmax LogSoftmax ReduceMean ReduceSum ReduceMax ReduceMin".split())
_IN_INTEGERS = _WITH_WEIGHTS | NORMS | SCALE_PRESERVING | _BINARY | _UNARY | _POOLS | _REDUCTIONS | {"Where"}
# Around any other op, onnxruntime's CPU would only convert to floats and back.
_IN_INTEGERS_ON_CPU = (
    PRODUCTS
    | SCALE_PRESERVING
    | frozenset("Add Mul Relu Clip LeakyRelu Sigmoid Softmax AveragePool GlobalAveragePool".split())
)
_FLOAT_ONLY_ELEMENTWISE = frozenset("Erf Softplus Softsign Mish Selu Reciprocal".split())
_ELEMENTWISE = _BINARY | _UNARY | _FLOAT_ONLY_ELEMENTWISE
_IN_FLOAT16 = (
    _IN_INTEGERS
    | _ELEMENTWISE
    | frozenset("Sum Einsum BatchNormalization GroupNormalization RMSNormalization LSTM GRU RNN".split())
)
_LEAST_IN_FLOAT16 = 2.0**-21  # 8 of its smallest steps
_KEEPING_A_FLOOR = DATA_MOVEMENT | {"Add", "Max", "Clip", "Sqrt"}
_ALL_OPERANDS = _WITH_WEIGHTS | NORMS | _BINARY | {"Concat", "Where"}


class Operators:
    """What may be done with each node of one float32 graph."""

    def __init__(self, graph: Graph, types: Types) -> None:
        self.graph, self._types = graph, types
        self._data = data_dependent_tensors(graph)
        quantized = {index for group in find_groups(graph).values() for index in group}
        self.nodes = [
            index
            for index in graph.live
            if index not in quantized and graph.op_types[index] not in (QUANTIZE, DEQUANTIZE, *SHAPE_OPS)
            if any(self._is_float(name) and name in self._data for name in graph.writes[index])
            if not self.is_weight(graph.writes[index][0])
        ]
        """Those that compute in float32. Sizes, masks of integers and quantised nodes have no precision."""

    def is_weight(self, name: str) -> bool:
        """An initializer counts even if an old exporter has listed it as an input."""
        return name in self.graph.weights or self.graph.is_constant(name)

    def operands(self, node: NodeProto, precision: str) -> list[int]:
        """Return the positions of the inputs that are rounded. The others are settings, such as scales."""
        has_settings = node.op_type == "Resize" if precision == FP16 else node.op_type not in _ALL_OPERANDS
        names = node.input[:1] if has_settings else node.input
        return [at for at, name in enumerate(names) if self._is_float(name)]

    def has_form(self, index: int, precision: str, *, is_on_cpu: bool) -> bool:
        """Tell whether a node can be written in a precision."""
        node = self.graph.nodes[index]
        if precision == FP32:
            return True
        if protos.domain_of(node) or not all(map(self._is_float, self.graph.writes[index])):
            return False
        if precision == FP16:
            return node.op_type in _IN_FLOAT16
        return node.op_type in (_IN_INTEGERS_ON_CPU if is_on_cpu else _IN_INTEGERS) and self._is_usual(node)

    def has_weight(self, node: NodeProto) -> bool:
        """Tell whether a node multiplies an activation by a matrix or a kernel."""
        if node.op_type not in _WITH_WEIGHTS or self.is_weight(node.input[0]):
            return False
        is_matrix = len(self._types[node.input[1]].shape or ()) == 2
        return self.is_weight(node.input[1]) and (is_matrix or "Conv" in node.op_type)

    def keeps_scale(self, node: NodeProto) -> bool:
        """Tell whether a node's results have the quantiser of its first input."""
        return node.op_type in SCALE_PRESERVING and node.op_type != "Concat"

    @cached_property
    def units(self) -> dict[int, tuple[int, ...]]:
        """The nodes that share each node's precision: those that spell out one activation, such as SiLU.

        A compiler fuses them only if they are alike.
        """
        graph, units = self.graph, {index: [index] for index in self.nodes}
        roots: dict[str, str] = {}  # the one tensor that an elementwise result is a function of
        for index in (index for index in self.nodes if graph.op_types[index] in _ELEMENTWISE):
            read = [name for name in graph.reads[index] if not self._is_scalar_weight(name)]
            if len(found := {roots.get(name, name) for name in read}) != 1:
                continue
            roots[graph.writes[index][0]] = found.pop()
            before = {member for name in read if name in roots for member in units[graph.producer[name]]}
            joined = sorted({index, *before})
            units |= dict.fromkeys(joined, joined)
        return {index: tuple(members) for index, members in units.items()}

    @cached_property
    def with_tiny_constant(self) -> set[int]:
        """The nodes that float16 would rob of a constant, such as an epsilon that keeps a divisor from 0."""
        graph, found = self.graph, set[int]()
        least: dict[str, float] = {}  # such a constant, or a tensor that may be as small as it
        for index in self.nodes:
            node = graph.nodes[index]
            names = filter(self._is_float, graph.reads[index])
            constants = (graph.array(name) for name in names if self._is_scalar_weight(name))
            sizes = [abs(each.item()) for each in constants if each is not None]
            sizes += [least[name] for name in graph.reads[index] if name in least]
            if tiny := [size for size in sizes if 0 < size < _LEAST_IN_FLOAT16]:
                found.add(index)
                if node.op_type in _KEEPING_A_FLOOR:
                    least[node.output[0]] = min(tiny) ** (0.5 if node.op_type == "Sqrt" else 1)
        return found

    def activations(self, nodes: Iterable[int]) -> list[str]:
        """Return the float32 tensors, other than weights, that these nodes read or make."""
        graph = self.graph
        names = (name for index in nodes for name in (*graph.reads[index], *graph.writes[index]))
        return [name for name in dict.fromkeys(names) if self._is_float(name) and not self.is_weight(name)]

    def has_constant_operand(self, index: int) -> bool:
        node = self.graph.nodes[index]
        return any(self.is_weight(node.input[at]) for at in self.operands(node, W8A8))

    def _is_usual(self, node: NodeProto) -> bool:
        """Tell whether a node is of the kind that integer kernels are made for."""
        op, operands = node.op_type, [name for name in node.input[1:] if name]
        if op in ("Conv", "ConvTranspose", "Gemm", *NORMS) and not all(map(self.is_weight, operands)):
            return False
        if op == "Gemm":
            is_plain = all(protos.attribute(node, key, 1) == 1 for key in ("alpha", "beta"))
            width = (self._types[operands[0]].shape or (0, 0))[1 - protos.attribute(node, "transB", 0)]
            is_vector = all(self._types[name].shape == (width,) for name in operands[1:])
            return is_plain and is_vector and self.has_weight(node) and not protos.attribute(node, "transA")
        if "Conv" in op:
            return self.has_weight(node) and (op == "Conv" or protos.attribute(node, "group", 1) == 1)
        if op == "Pad" and len(node.input) > 2 and node.input[2]:
            return (value := self.graph.array(node.input[2])) is not None and not value.any()
        if op == "Resize" and protos.attribute(node, "mode") == b"cubic":
            return False  # it overshoots the range of its input, whose quantiser it would have
        if op in NORMS:
            return len(list(filter(None, node.output))) == 1 and not self.is_weight(node.input[0])
        return op == "Where" or self._is_float(node.input[0])

    def _is_float(self, name: str) -> bool:
        spec = self._types.get(name, TensorSpec())
        return spec.kind == "tensor" and spec.dtype == TensorProto.FLOAT

    def _is_scalar_weight(self, name: str) -> bool:
        shape = self._types[name].shape
        return self.is_weight(name) and shape is not None and all(size == 1 for size in shape)
