"""Find the tensors whose last bit matters, because something after them is not known to be continuous.

41 * (1 / 41) is just under 1, so a Floor makes it 0, however many ops lie between. Only the ops that are
listed here are trusted to keep a small change small.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto

from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import DATA_MOVEMENT, DEQUANTIZE, QUANTIZE, SHAPE_OPS
from onnx_seam.graph.qdq import readers_of
from onnx_seam.graph.tensors import HALF_TYPES, Array, TensorSpec

Jumps = dict[str, NodeProto]  # for each tensor whose last bit matters, a node whose result may jump with it
_Definitions = Mapping[str, NodeProto | TensorProto]

# Continuous in every float operand. No change can reach an integer operand without a jump on the way.
_CONTINUOUS = {
    "": DATA_MOVEMENT
    | frozenset(
        """Abs Add Sub Mul Neg Sum Mean Min Max Clip Where Exp Erf Sin Cos Sinh Cosh Tanh Atan Asinh
        Relu LeakyRelu PRelu Elu Selu Celu Gelu Mish Swish Sigmoid HardSigmoid HardSwish Softplus Softsign
        Softmax LogSoftmax MatMul Gemm Einsum Conv ConvTranspose DeformConv Det CumSum DFT STFT AffineGrid
        Attention RotaryEmbedding RNN GRU LSTM Dropout LRN
        BatchNormalization InstanceNormalization GroupNormalization LayerNormalization RMSNormalization
        SimplifiedLayerNormalization AveragePool LpPool MaxUnpool GlobalAveragePool GlobalMaxPool GlobalLpPool
        ReduceMean ReduceSum ReduceSumSquare ReduceProd ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceLogSumExp
        Pad Trilu Compress GatherElements GatherND Scatter ScatterElements ScatterND TensorScatter Col2Im
        DepthToSpace SpaceToDepth ReverseSequence CenterCropPad Optional OptionalGetElement SplitToSequence
        SequenceConstruct SequenceInsert SequenceErase SequenceAt ConcatFromSequence""".split()
    ),
    "com.microsoft": frozenset(
        """Gelu FastGelu BiasGelu QuickGelu BiasAdd BiasSplitGelu FusedConv FusedGemm FusedMatMul GroupNorm
        SkipLayerNormalization SkipSimplifiedLayerNormalization EmbedLayerNormalization Attention
        MultiHeadAttention GroupQueryAttention RotaryEmbedding""".split()
    ),
}
_CONTINUOUS_IN_DATA = ("Resize", "Upsample", "RoiAlign", "MaxRoiPool")  # they round scales and boxes
# A last bit changes nothing in their results.
_UNAFFECTED = (*SHAPE_OPS, "IsNaN", "IsInf", "EyeLike", "RandomNormalLike", "RandomUniformLike")
_WIDE_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, *HALF_TYPES)
_INT8_ACCURACY = 4  # the accuracy_level at which MatMulNBits quantises its input

_NEVER_NEGATIVE = frozenset(
    "Abs Relu Exp Sqrt Sigmoid HardSigmoid Softmax Softplus ReduceL1 ReduceL2 ReduceSumSquare".split()
)
_SIGN_OF_FIRST = DATA_MOVEMENT - {"Concat"} | frozenset(
    "Cast Reciprocal ReduceMean ReduceSum ReduceMax AveragePool GlobalAveragePool MaxPool CumSum".split()
)
_SIGN_OF_ALL = ("Add", "Sum", "Mul", "Div", "Min", "Concat", "MatMul")
# A last bit of an operand stays a last bit of the result, however near 0 that is. In sums, it may not.
_NEVER_CANCELLING = DATA_MOVEMENT | frozenset(
    "Cast Abs Neg Relu Mul Div Pow Sqrt Reciprocal Min Max Clip ReduceL1 ReduceL2 ReduceSumSquare".split()
)
_SUMS = ("Add", "Sum", "ReduceMean", "ReduceSum", "AveragePool", "GlobalAveragePool")
_RMS_NORMS = ("RMSNormalization", "SimplifiedLayerNormalization")
NORMS = frozenset(
    """LayerNormalization InstanceNormalization GroupNormalization GroupNorm SkipLayerNormalization
    SkipSimplifiedLayerNormalization""".split()
).union(_RMS_NORMS)
_LEAST_DIVISOR = 5e-4  # a smaller one lifts float32's last bit of 1 well over the default tolerance
_MAX_WEIGHTS_READ, _MIN_FRACTIONS = 4096, 32
_ROUND_FRACTIONS = 256  # multiples of 1/256 give exact sums, as a fixed filter's may
_MAX_DEPTH = 12  # of the search for a tensor's sign


def find_jumps(graph: Graph, types: Mapping[str, TensorSpec]) -> Jumps:
    """Return the main graph's tensors whose last bit matters. Bodies and functions are followed."""
    weights = {name: weight for name, weight in graph.weights.items() if name not in graph.defaults}
    nodes = [graph.nodes[index] for index in graph.live]
    dense = {name: weight for name, weight in weights.items() if isinstance(weight, TensorProto)}
    return _Scope(graph, nodes, dense, types).jumps({})


def is_round_trip(graph: Graph, node: NodeProto) -> bool:
    """Tell whether a node is a QuantizeLinear of the main graph, whose result is only dequantised."""
    name = protos.first_output(node)
    is_inner = node.op_type == QUANTIZE and graph.producer_node(name) is node and name not in graph.outputs
    return is_inner and all(each.op_type == DEQUANTIZE for each in readers_of(graph, name))


class _Scope:
    """The nodes of a graph, a body or a function, with the definitions that they can see."""

    def __init__(
        self, graph: Graph, nodes: Sequence[NodeProto], outer: _Definitions, types: Mapping[str, TensorSpec]
    ) -> None:
        self._graph, self._nodes, self._types = graph, nodes, types
        self._definitions = {**outer, **{name: node for node in nodes for name in node.output if name}}

    def jumps(self, at_outputs: Jumps) -> Jumps:
        """Work backwards from the outputs whose last bit is known to matter."""
        found = dict(at_outputs)
        # Runtimes accept a body whose nodes are out of order, and there nothing is known.
        if unsorted := _first_unsorted(self._nodes):
            return found | {name: unsorted for node in self._nodes for name in protos.reads(node)}
        for node in reversed(self._nodes):
            for name, jump in self._at_operands(node, found).items():
                if name:
                    found[name] = min(found.get(name, jump), jump, key=_jumps_only_at_ties)
        return found

    def _at_operands(self, node: NodeProto, found: Jumps) -> Jumps:
        """Return the tensors that a node reads whose last bit matters."""
        if function := self._graph.functions.get(protos.function_key(node)):
            inner = _Scope(self._graph, function.node, {}, {}).jumps(
                _renamed(found, node.output, function.output)
            )
            return _renamed(inner, function.input, node.input)
        if protos.is_op(node, "If", "Loop", "Scan"):
            return {
                n: at for body in protos.bodies(node) for n, at in self._in_body(node, body, found).items()
            }
        if protos.is_op(node, *_UNAFFECTED):
            return {}
        later = min(
            (found[name] for name in node.output if name in found), key=_jumps_only_at_ties, default=None
        )
        if later is not None and _jumps_only_at_ties(later) and self._has_trained_weight(node):
            later = None
        jumps = {} if later is None else dict.fromkeys(node.input, later)
        captured = (name for name in protos.reads(node) if name not in node.input)
        unknown = (name for at, name in enumerate(node.input) if not self._is_continuous(node, at))
        return jumps | dict.fromkeys((*captured, *unknown, *self._magnified(node)), node)

    def _magnified(self, node: NodeProto) -> list[str]:
        """Return the sums whose last bit a node magnifies, as only a tiny epsilon keeps its divisor off 0.

        Terms cancel to exactly 0, or to a constant row, only until trained weights have been mixed in.
        """
        if node.op_type in NORMS:
            is_steep = protos.attribute(node, "epsilon", 1e-5) < _LEAST_DIVISOR**2
            operands = node.input[: 2 if node.op_type.startswith("Skip") else 1] if is_steep else []
        elif protos.is_op(node, "Div", "Reciprocal", "Log"):
            divisor = node.input[-1]
            operands = [] if self._is_positive(divisor, _LEAST_DIVISOR) else [divisor]
        elif protos.is_op(node, "Pow") and self._holds(node.input[1], lambda power: power < 0):
            is_root = self._holds(node.input[1], lambda power: power >= -0.5)
            least = _LEAST_DIVISOR**2 if is_root else _LEAST_DIVISOR
            operands = [] if self._is_positive(node.input[0], least) else node.input[:1]
        else:
            return []
        if any(map(self._follows_trained_weight, operands)):
            return []
        is_centered = node.op_type in NORMS and node.op_type not in _RMS_NORMS
        return list(operands) if is_centered else list(self._cancelling_sums(operands))

    def _upstream(self, names: Iterable[str], passes: Callable[[NodeProto], bool]) -> Iterator[str]:
        """Yield the tensors, and those that they are made from through nodes that pass, the nearest first."""
        pending, seen = list(names), set[str]()
        for name in pending:
            if name not in seen:
                seen.add(name)
                yield name
                if isinstance(node := self._definitions.get(name), NodeProto) and passes(node):
                    pending += node.input

    def _cancelling_sums(self, names: Iterable[str]) -> Iterator[str]:
        """Yield the nearest tensors behind these whose error may be large beside their own size."""

        def is_safe(node: NodeProto) -> bool:
            is_sum = protos.is_op(node, *_SUMS) and self._is_non_negative(node.output[0])
            return is_sum or protos.is_op(node, *_NEVER_CANCELLING)

        for name in self._upstream(names, is_safe):
            if not isinstance(node := self._definitions.get(name), NodeProto) or not is_safe(node):
                yield name

    def _follows_trained_weight(self, name: str) -> bool:
        """Tell whether a tensor's values come from a trained product, bias or table."""
        for each in self._upstream([name], lambda node: not protos.is_op(node, *SHAPE_OPS)):
            if isinstance(node := self._definitions.get(each), NodeProto):
                terms = node.input if protos.is_op(node, "Add", "Gather") else ()
                if self._has_trained_weight(node) or any(self._holds(term, _is_arbitrary) for term in terms):
                    return True
        return False

    def _has_trained_weight(self, node: NodeProto) -> bool:
        """Tell whether a node sums many products with arbitrary fractions.

        No value but 0 comes out of that exact, and each kernel gives it other last bits.
        """
        is_product = protos.is_op(node, "MatMul", "Gemm", "Conv", "ConvTranspose")
        return is_product and self._holds(node.input[1], _is_arbitrary)

    def _in_body(self, node: NodeProto, body: GraphProto, found: Jumps) -> Jumps:
        """Return the outer tensors whose last bit matters to a body, in this iteration or a later one."""
        inputs, outputs = [value.name for value in body.input], [value.name for value in body.output]
        local = protos.defined_names(body)
        visible = {name: each for name, each in self._definitions.items() if name not in local}
        scope = _Scope(self._graph, body.node, visible | {each.name: each for each in body.initializer}, {})
        if node.op_type == "Loop":  # the count and the condition come first
            state, results = inputs[1:], outputs[1:]
        else:
            state, results = inputs[: len(inputs) - protos.attribute(node, "num_scan_inputs", 0)], outputs
        inner = scope.jumps(_renamed(found, node.output, results))
        while not (fed_back := _renamed(inner, state, outputs)).keys() <= inner.keys():
            inner = scope.jumps(inner | fed_back)
        # With no iteration, the first state is the result.
        first_state = node.input[2:] if node.op_type == "Loop" else node.input[: len(state)]
        captured = {name: at for name, at in inner.items() if name not in local}
        operands = node.input[len(node.input) - len(inputs) :]
        return captured | _renamed(inner, inputs, operands) | _renamed(found, node.output, first_state)

    def _is_continuous(self, node: NodeProto, position: int) -> bool:
        """Tell whether a node's results are known to be continuous in one operand."""
        domain = protos.domain_of(node)
        if node.op_type in _CONTINUOUS.get(domain, ()):
            return True
        if any(item.ref_attr_name for item in node.attribute):
            return False
        if domain:
            is_packed_product = (domain, node.op_type) == ("com.microsoft", "MatMulNBits")
            return is_packed_product and protos.attribute(node, "accuracy_level") != _INT8_ACCURACY
        match node.op_type:
            case "Cast":
                return protos.attribute(node, "to") in _WIDE_FLOATS
            case "CastLike":
                return position == 1 or self._types.get(node.input[1], TensorSpec()).dtype in _WIDE_FLOATS
            # A quantiser whose steps return to floats at once moves them by one, which is its own rounding.
            case "QuantizeLinear":
                return position == 0 and is_round_trip(self._graph, node)
            case "DequantizeLinear":
                return True
            case "MaxPool":
                return not any(node.output[1:])
            case "GridSample":
                return position == 0 or protos.attribute(node, "mode") != b"nearest"
            # These break at 0, so their operand must be unable to cross it.
            case "Sqrt":
                return self._is_non_negative(node.input[0])
            case "Log" | "Reciprocal":
                return self._is_positive(node.input[0])
            case "Div":
                return position == 0 or self._is_positive(node.input[1])
            case "Pow":
                is_whole = self._holds(node.input[1], lambda power: (power >= 0) & (power % 1 == 0))
                is_root = self._holds(node.input[1], lambda power: power > 0)
                return is_whole or (self._is_non_negative if is_root else self._is_positive)(node.input[0])
        return position == 0 and node.op_type in _CONTINUOUS_IN_DATA

    def _is_positive(self, name: str, least: float = 0, depth: int = _MAX_DEPTH) -> bool:
        """Tell whether a tensor is kept above 0, by no epsilon that is `least` or less."""
        node = self._definitions.get(name)
        if self._holds(name, lambda values: values > least):
            return True
        if not isinstance(node, NodeProto) or protos.domain_of(node) or not depth:
            return False
        is_root = node.op_type == "Pow" and self._holds(node.input[1], lambda power: abs(power) == 0.5)
        least = least**2 if is_root or node.op_type == "Sqrt" else least
        are_positive = (self._is_positive(each, least, depth - 1) for each in node.input)
        match node.op_type:
            case "Add" | "Sum":
                return all(map(self._is_non_negative, node.input)) and any(are_positive)
            case "Max":
                return any(are_positive)
            case "Clip":
                return protos.attribute(node, "min", 0) > least or any(itertools.islice(are_positive, 2))
            case "Mul" | "Div" | "Min" | "Concat":
                return all(are_positive)
        if node.op_type in _SIGN_OF_FIRST or node.op_type in ("Sqrt", "Pow"):
            return next(are_positive)
        return node.op_type in ("Exp", "Sigmoid", "Softmax", "Softplus")

    def _is_non_negative(self, name: str, depth: int = _MAX_DEPTH) -> bool:
        """Tell whether a tensor is never negative."""
        node = self._definitions.get(name)
        if self._holds(name, lambda values: values >= 0):
            return True
        if not isinstance(node, NodeProto) or protos.domain_of(node) or not depth:
            return False

        def kept(names: Iterable[str]) -> Iterable[bool]:
            return (self._is_non_negative(each, depth - 1) for each in names)

        match node.op_type:
            case "Mul" if node.input[0] == node.input[1]:
                return True
            case "Pow":
                return self._holds(node.input[1], lambda power: power % 2 == 0) or all(kept(node.input[:1]))
            case "Max":
                return any(kept(node.input))
            case "Clip":
                return protos.attribute(node, "min", -1) >= 0 or any(kept(node.input[:2]))
        if node.op_type in _SIGN_OF_ALL or node.op_type in _SIGN_OF_FIRST:
            return all(kept(node.input if node.op_type in _SIGN_OF_ALL else node.input[:1]))
        return node.op_type in _NEVER_NEGATIVE

    def _holds(self, name: str, condition: Callable[[Array], Array]) -> bool:
        """Tell whether a tensor is a constant whose values all meet a condition."""
        found = self._definitions.get(name)
        if isinstance(found, NodeProto) and protos.is_op(found, "Identity", "Cast", "CastLike"):
            return self._holds(found.input[0], condition)
        tensor = protos.constant_tensor(found) if isinstance(found, NodeProto) else found
        if tensor is None or tensor.data_type == TensorProto.STRING:
            return False
        return bool(np.all(condition(self._graph.model.array(tensor))))


def _is_arbitrary(weight: Array) -> Array:
    """Tell whether a weight is dense, and holds many fractions that are not round."""
    values = weight.flat[:_MAX_WEIGHTS_READ].astype(np.float64)
    with np.errstate(invalid="ignore"):
        fractions = np.count_nonzero(np.unique(values) * _ROUND_FRACTIONS % 1)
    return np.asarray(fractions >= _MIN_FRACTIONS and np.count_nonzero(values) > values.size / 2)


def _jumps_only_at_ties(jump: NodeProto) -> bool:
    """Tell whether a node jumps only at a tie or halfway between steps, and not at 0, which products keep."""
    return protos.is_op(jump, "ArgMax", "ArgMin", "TopK", "NonMaxSuppression", "QuantizeLinear")


def _first_unsorted(nodes: Sequence[NodeProto]) -> NodeProto | None:
    """Return a node that reads what a later one makes, if there is any."""
    made_later: set[str] = set()
    for node in reversed(nodes):
        if not made_later.isdisjoint(protos.reads(node)):
            return node
        made_later.update(node.output)
    return None


def _renamed(found: Jumps, names: Iterable[str], others: Iterable[str]) -> Jumps:
    """Carry what is known of some tensors over to those that stand for them in another scope."""
    return {other: found[name] for name, other in zip(names, others, strict=False) if name in found}
