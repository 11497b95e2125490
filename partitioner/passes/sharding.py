"""Turn a node whose weights are over a size cap into several, each with a shard of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from fractions import Fraction
from functools import cache, partial
from typing import NamedTuple

from onnx import TensorProto

from onnx_seam.graph import protos
from onnx_seam.graph.editing import unused_name
from onnx_seam.graph.ops import DEQUANTIZE, QUANTIZE
from onnx_seam.graph.storage.model import Model, StoredWeight, belongs_on_disk, is_on_disk, store
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.graph.tensors import min_bytes, raw_bytes
from onnx_seam.util.messages import Kind, Message
from onnx_seam.util.notation import format_size
from partitioner.passes.builder import (
    GraphBuilder,
    Node,
    NoMatch,
    Replacements,
    Rule,
    Value,
    attribute,
    is_op,
    known_size,
    operand,
    require,
    transpose_order,
)
from partitioner.passes.context import RewriteContext
from partitioner.passes.edits import Edit
from partitioner.passes.shapes import product

SHARD = "shard_weight"
_PART_BYTES = 1024  # what a part takes beyond its nodes and weights
_NAME_GROWTH = 4  # a shard's names are longer, and its part declares them too
_GATHERS = ("Gather", "GatherBlockQuantized")
_CONVS = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}  # the position of the weight
_MATMULS = ("MatMul", "MatMulInteger", "QLinearMatMul", "MatMulNBits", "Gemm")
_SHARDABLE_OPS = (*_GATHERS, *_MATMULS, *_CONVS, "ConvTranspose")
_FIRST_WITH_WHERE = 9
# Runtimes have a Where for few dtypes. Any other is chosen from as one that holds all of its values.
_SELECTED_AS: dict[int, int] = {
    **{dtype: dtype for dtype in (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)},
    **{dtype: dtype for dtype in (TensorProto.INT32, TensorProto.INT64)},
    **dict.fromkeys(
        (TensorProto.BOOL, TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16),
        TensorProto.INT32,
    ),
    TensorProto.BFLOAT16: TensorProto.FLOAT,
    TensorProto.UINT32: TensorProto.INT64,
}
Span = tuple[Fraction, Fraction]  # where a shard starts and ends, as shares of the axis


class NotSharded(Kind):
    """Why a node that is over a cap is not sharded."""

    OP = "it shards only lookups, matrix products and convolutions, and this is a node of type {op}"
    PINNED = "the node is pinned, or is named in a cut"
    OPSET = "the rows of a table are joined with Where, which needs opset {needed}"
    OVERRIDABLE = "the weight {name!r} can be overridden"
    NOT_CONSTANT = "the operand that would be cut, {name!r}, is computed at run time"
    PREPARED = "the weight is prepared by a node of type {op} in a way that cannot be cut"
    SHORT_BLOCK = "its {size} values along the axis to cut do not fill whole blocks of {block}"
    SHARD_TOO_LARGE = "its smallest shard would need a cap of about {size}"
    TYPES_OR_SHAPES = "its types or shapes do not allow it"


class _NotCuttable(NoMatch):
    """A weight cannot be cut, for this reason."""

    def __init__(self, reason: Message) -> None:
        self.reason = reason


class _ShardableNode(NamedTuple):
    """A node that can be sharded, and how."""

    node: int
    operands: dict[int, _ShardableOperand]  # that are cut, by position
    axis: int  # of its output; for a Gather, of its table
    max_shards: int  # the most shards that it can have
    share: Fraction  # the most of its weights that fit the cap

    @property
    def weights(self) -> set[tuple[str, int]]:
        """Each stored weight that is cut, with the axis."""
        pieces = (piece for each in self.operands.values() for piece in each.walk())
        return {(piece.value.name, piece.axis) for piece in pieces if not piece.sources}


def shard_weights(context: RewriteContext, caps: Mapping[int, float]) -> list[Edit]:
    """Return the edits that shard each node which is over its cap.

    `caps` has, for each node, the size cap of the part that it would go in.
    """
    slicer, edits = _WeightSlicer(context), []
    for group in _group_by_shared_weights(list(_shardable_nodes(context, caps))):
        max_shards = math.gcd(*(shardable.max_shards for shardable in group))
        longest = int(max_shards * min(shardable.share for shardable in group))
        count = math.ceil(max_shards / max(1, longest))
        edges = [Fraction(math.ceil(max_shards * shard / count), max_shards) for shard in range(count + 1)]
        for shardable in group if count > 1 else ():
            replace = partial(_shard_node, slicer, shardable, list(itertools.pairwise(edges)))
            edits.append(Rule(SHARD, (), replace, is_exact=True).edit_at(context, shardable.node))
    return [edit for edit in edits if edit is not None]


def _group_by_shared_weights(shardables: list[_ShardableNode]) -> list[list[_ShardableNode]]:
    """Group the nodes that cut the same weight the same way."""
    groups: list[list[_ShardableNode]] = []
    for shardable in shardables:
        joined = [group for group in groups if any(shardable.weights & other.weights for other in group)]
        groups = [group for group in groups if group not in joined]
        groups.append([*itertools.chain(*joined), shardable])
    return groups


def why_not_sharded(context: RewriteContext, nodes: Collection[int], cap: float) -> Message | None:
    """Say why an op cannot be sharded to fit the cap, or return None if it can.

    `nodes` are that op, with any quantisation around it, or else the nodes that prepare its weight.
    """
    graph = context.typed.graph
    index = next((at for at in nodes if graph.nodes[at].op_type not in (QUANTIZE, DEQUANTIZE)), min(nodes))
    while index in graph.constant and graph.op_types[index] not in _SHARDABLE_OPS and graph.successors(index):
        index = graph.successors(index)[0]
    found = _analyze_node(context, index, cap)
    if isinstance(found, Message):
        return found
    return None if shard_weights(context, {index: cap}) else NotSharded.TYPES_OR_SHAPES()


def _shardable_nodes(context: RewriteContext, caps: Mapping[int, float]) -> Iterator[_ShardableNode]:
    found = (_analyze_node(context, index, cap) for index, cap in caps.items() if cap < math.inf)
    return (shardable for shardable in found if isinstance(shardable, _ShardableNode))


def _analyze_node(context: RewriteContext, index: int, cap: float) -> _ShardableNode | Message:
    """Work out how a node can be sharded to fit the cap, or say why it cannot or need not be."""
    graph, builder, node = context.typed.graph, GraphBuilder(context, ""), context.nodes[index]
    if node.op_type not in _SHARDABLE_OPS or node.domain not in ("", "com.microsoft"):
        return NotSharded.OP(op=node.op_type)
    if index in context.protected_nodes:
        return NotSharded.PINNED()
    if node.op_type in _GATHERS and context.opset < _FIRST_WITH_WHERE:
        return NotSharded.OPSET(needed=_FIRST_WITH_WHERE)
    try:
        axes, axis, groups = _shard_axes(builder, node)
        operands = {at: _trace_weight(builder, node.inputs[at], along) for at, along in axes.items()}
    except NoMatch as error:
        return error.reason if isinstance(error, _NotCuttable) else NotSharded.TYPES_OR_SHAPES()
    pieces = [piece for each in operands.values() for piece in each.walk()]
    cut = {piece.value.name for piece in pieces if not piece.sources}
    size = sum(min_bytes(context.typed.types[name]) for name in cut)
    max_shards = math.gcd(groups, *(piece.size for piece in pieces))
    header = protos.copied_without(graph.model.proto, "graph", "functions", "training_info").ByteSize()
    overhead = header + _overhead_bytes(context, index, cut)
    if size / max_shards + overhead > cap:
        return NotSharded.SHARD_TOO_LARGE(size=format_size(size / max_shards + overhead))
    if size + overhead <= cap:
        return NotSharded.TYPES_OR_SHAPES()
    return _ShardableNode(
        index, operands, axis, max_shards=max_shards, share=Fraction(int(cap - overhead), size)
    )


def _overhead_bytes(context: RewriteContext, index: int, cut: set[str]) -> int:
    """Return at most what a part needs for one shard of a node, apart from the weights that are cut."""
    graph, types = context.typed.graph, context.typed.types
    behind = [index, *graph.ancestors(filter(graph.is_constant, graph.reads[index]))]
    held = {name for at in behind for name in graph.reads[at] if graph.stored_weight(name) is not None}
    nodes = sum(graph.nodes[at].ByteSize() for at in behind if graph.nodes[at].op_type != "Constant")
    return _PART_BYTES + _NAME_GROWTH * nodes + sum(min_bytes(types[name]) for name in held - cut)


def _shard_axes(builder: GraphBuilder, node: Node) -> tuple[dict[int, int], int, int]:
    """Return the axis to cut for each operand, the axis of the output, and a count of groups or 0."""

    def given(*positions: int) -> list[int]:
        return [at for at in positions if operand(node, at) is not None]

    def by_column(*positions: int) -> list[int]:
        """Return the positions of biases, scales and zero points, unless one value serves every column."""
        return [at for at in given(*positions) if builder.shape(node.inputs[at])[-1:] not in ((), (1,))]

    graph = builder.context.typed.graph
    is_weight_first = graph.is_constant(node.inputs[0].name) and not graph.is_constant(node.inputs[1].name)
    match node.op_type:
        case "Gather":
            axis = attribute(node, "axis", 0)
            return {0: axis}, axis, 0
        case "GatherBlockQuantized":
            axis, rank = attribute(node, "gather_axis", 0), len(builder.shape(node.inputs[0]))
            require(rank and (axis - attribute(node, "quantize_axis", 1)) % rank)
            return dict.fromkeys(given(0, 2, 3), axis), axis, 0
        case "MatMul" | "MatMulInteger" if node.op_type != "MatMul" or not is_weight_first:
            require(len(builder.shape(node.inputs[1])) > 1)
            return dict.fromkeys([1, *by_column(3)], -1), -1, 0
        case "QLinearMatMul":
            require(len(builder.shape(node.inputs[3])) > 1)
            return dict.fromkeys([3, *by_column(4, 5)], -1), -1, 0
        case "MatMul":
            require(len(builder.shape(node.inputs[0])) > 1)
            return {0: -2}, -2 if len(builder.shape(node.inputs[1])) > 1 else -1, 0
        case "Gemm":
            bias = {at: -1 for at in by_column(2) if graph.is_constant(node.inputs[at].name)}
            return {1: 0 if attribute(node, "transB") else 1} | bias, 1, 0
        case "MatMulNBits":
            return dict.fromkeys(given(1, 2, 3, 5), 0), -1, attribute(node, "N")
        case "Conv" | "ConvInteger" | "QLinearConv":
            groups = attribute(node, "group", 1)
            per_channel = {"Conv": (2,), "ConvInteger": (3,), "QLinearConv": (4, 5, 8)}[node.op_type]
            return (
                dict.fromkeys([_CONVS[node.op_type], *by_column(*per_channel)], 0),
                1,
                groups if groups > 1 else 0,
            )
        case "ConvTranspose":  # its weight has the input's channels first, and only those span all groups
            groups = attribute(node, "group", 1)
            return {1: int(groups == 1)} | dict.fromkeys(given(2), 0), 1, groups if groups > 1 else 0
    raise NoMatch


def _shard_node(
    slicer: _WeightSlicer, shardable: _ShardableNode, spans: list[Span], builder: GraphBuilder, node: Node
) -> Replacements:
    """The rule: replace a node by one for each span, and join their results."""

    def inputs_for(span: Span) -> list[Value | None]:
        with builder.auxiliary():
            cut = {at: slicer.cut(builder, each, span) for at, each in shardable.operands.items()}
        return [cut.get(at, value) for at, value in enumerate(node.inputs)]

    if node.op_type in _GATHERS:
        return {node.outputs[0]: _sharded_gather(builder, node, shardable, spans, inputs_for)}
    pieces = [_output_shard(builder, node, shardable, span, inputs_for(span)) for span in spans]
    axis = (
        shardable.axis
        if builder.context.opset >= 11
        else shardable.axis % len(builder.shape(node.outputs[0]))
    )
    return {node.outputs[0]: builder.add("Concat", *pieces, axis=axis)}


def _output_shard(
    builder: GraphBuilder, node: Node, shardable: _ShardableNode, span: Span, inputs: list[Value | None]
) -> Value:
    """Add the node that computes one span of the output's channels or columns."""
    share, groups = span[1] - span[0], attribute(node, "group", 1)
    if node.op_type == "MatMulNBits":
        return builder.add_like(node, inputs, N=int(share * attribute(node, "N")))
    if groups > 1:
        weight = builder.shape(node.inputs[_CONVS.get(node.op_type, 1)])
        channels = groups * known_size(weight[1]) if node.op_type in _CONVS else known_size(weight[0])
        inputs[0] = builder.slice(inputs[0], 1, *_bounds(span, channels))
        return builder.add_like(node, inputs, group=int(share * groups))
    if node.op_type == "Gemm" and operand(node, 2) is not None and 2 not in shardable.operands:
        shape = builder.shape(node.inputs[2])
        if shape and shape[-1] != 1:  # a bias that is computed
            require(shape[-1] == shardable.operands[1].size)
            inputs[2] = builder.slice(inputs[2], len(shape) - 1, *_bounds(span, shardable.operands[1].size))
    return builder.add_like(node, inputs)


def _sharded_gather(
    builder: GraphBuilder,
    node: Node,
    shardable: _ShardableNode,
    spans: list[Span],
    inputs_for: Callable[[Span], list[Value | None]],
) -> Value:
    """Look every index up in every shard, and keep the row from the shard that holds it.

    An index beyond either end of the table goes to the last shard as it is, and is still an error there.
    """
    indices, table, dtype = node.inputs[1], shardable.operands[0], builder.spec(node.outputs[0]).dtype
    require(dtype in _SELECTED_AS)
    selected_as = _SELECTED_AS[dtype]
    number = partial(builder.constant, dtype=builder.spec(indices).dtype)
    trailing = len(builder.shape(table.value)) - table.axis - 1
    is_negative = builder.add("Less", indices, number(0))
    rows = builder.add("Where", is_negative, builder.add("Add", indices, number(table.size)), indices)
    result = None
    for span in reversed(spans):
        start, end = _bounds(span, table.size)
        low, high = (start, end) if result is not None else (0, start)
        is_within = builder.add(
            "And", builder.add("Greater", rows, number(low - 1)), builder.add("Less", rows, number(high))
        )
        choices = [builder.add("Sub", rows, number(start)), number(0)]
        inputs = inputs_for(span)
        inputs[1] = builder.add("Where", is_within, *(choices if result is not None else choices[::-1]))
        found = builder.add_like(node, inputs)
        if selected_as != dtype:
            found = builder.add("Cast", found, to=selected_as)
        if result is not None:
            rank = len(builder.shape(indices))
            mask = (
                builder.add_with_axes("Unsqueeze", is_within, range(rank, rank + trailing))
                if trailing
                else is_within
            )
            found = builder.add("Where", mask, found, result)
        result = found
    return result if selected_as == dtype else builder.add("Cast", result, to=dtype)


class _ShardableOperand(NamedTuple):
    """How to take a share of a constant: from the weight itself, or from its producer's operands."""

    value: Value
    axis: int
    size: int
    sources: dict[int, _ShardableOperand]  # by position among the producer's inputs; none for a weight

    def walk(self) -> Iterator[_ShardableOperand]:
        """Yield this operand, and every one that it is made from."""
        yield self
        for source in self.sources.values():
            yield from source.walk()


def _trace_weight(builder: GraphBuilder, value: Value, axis: int) -> _ShardableOperand:
    """Follow an axis of a constant back to the stored weights, through the nodes that prepare it."""
    graph = builder.context.typed.graph
    if not graph.is_constant(value.name):
        upstream = graph.upstream_tensors(value.name)
        if upstream.isdisjoint(graph.inputs) and (defaults := sorted(upstream & graph.defaults.keys())):
            raise _NotCuttable(NotSharded.OVERRIDABLE(name=defaults[0]))
        raise _NotCuttable(NotSharded.NOT_CONSTANT(name=value.name))
    shape, node = builder.shape(value), value.producer()
    require(shape and product(shape))
    axis %= len(shape)
    if builder.stored(value) is not None:
        axes = {}
    elif is_op(node, "Identity", "Cast"):
        axes = {0: axis}
    elif is_op(node, "Transpose"):
        axes = {0: transpose_order(node, len(shape))[axis]}
    elif is_op(node, "Reshape"):
        old = builder.shape(node.inputs[0])
        same = [at for at, size in enumerate(old) if product(old[:at]) == product(shape[:axis]) and size != 1]
        if not same:
            raise _NotCuttable(NotSharded.PREPARED(op=node.op_type))
        axes = {0: same[0]}
    elif node is not None and node.op_type in (QUANTIZE, DEQUANTIZE):
        axes, block = {0: axis}, attribute(node, "block_size", 0)
        is_along = attribute(node, "axis", 1) % len(shape) == axis
        if block and is_along and shape[axis] % block:
            raise _NotCuttable(NotSharded.SHORT_BLOCK(size=shape[axis], block=block))
        for position, parameter in enumerate(node.inputs[1:], 1):
            if parameter is not None and (block or (is_along and product(builder.shape(parameter)) != 1)):
                axes[position] = axis if block else 0
    else:
        raise NoMatch if node is None else _NotCuttable(NotSharded.PREPARED(op=node.op_type))
    sources = {position: _trace_weight(builder, node.inputs[position], at) for position, at in axes.items()}
    return _ShardableOperand(value, axis, known_size(shape[axis]), sources)


def _bounds(span: Span, size: int) -> tuple[int, int]:
    return int(span[0] * size), int(span[1] * size)


class _WeightSlicer:
    """Cuts shards out of constants.

    Whoever asks for the same share of a weight gets the same shard, so a tied weight stays tied.
    """

    def __init__(self, context: RewriteContext) -> None:
        self._context = context
        self._shards: dict[tuple[str, int, int, int], tuple[Value, Callable[[], StoredWeight]]] = {}

    def cut(self, builder: GraphBuilder, operand: _ShardableOperand, span: Span) -> Value:
        """Add the nodes and weights that give one span of an operand, and return that value."""
        start, end = _bounds(span, operand.size)
        if not operand.sources:
            shard, make = self._shard(builder, operand, start, end)
            builder.weights[shard.name] = make
            return shard
        node = operand.value.producer()
        inputs = list(node.inputs)
        for position, source in operand.sources.items():
            inputs[position] = self.cut(builder, source, span)
        if is_op(node, "Reshape"):
            shape = builder.shape(operand.value)
            inputs[1] = builder.constant([*shape[: operand.axis], end - start, *shape[operand.axis + 1 :]])
        return builder.add_like(node, inputs)

    def _shard(
        self, builder: GraphBuilder, operand: _ShardableOperand, start: int, end: int
    ) -> tuple[Value, Callable[[], StoredWeight]]:
        """Return a slice of a stored weight, and a function that makes its data when it is needed."""
        context, axis, tensor = self._context, operand.axis, builder.stored(operand.value)
        assert tensor is not None
        key = operand.value.name, axis, start, end
        if key not in self._shards:
            name = unused_name(f"{operand.value.name}/axis{axis}_{start}_{end}", context.taken)
            model = context.typed.graph.model
            self._shards[key] = (
                Value(name=name),
                cache(lambda: _slice_weight(model, tensor, name, key[1:], context.scratch)),
            )
        return self._shards[key]


def _slice_weight(
    model: Model, whole: TensorProto, name: str, cut: tuple[int, int, int], scratch: Scratch
) -> StoredWeight:
    """Return a slice of a weight along one axis. Rows are a range of the source's file, and not a copy."""
    axis, start, end = cut
    dims = list(whole.dims)
    shard = TensorProto(
        name=name, data_type=whole.data_type, dims=[*dims[:axis], end - start, *dims[axis + 1 :]]
    )
    row = math.prod(dims[axis + 1 :])
    row_bytes = raw_bytes(whole.data_type, row)
    is_whole_bytes = raw_bytes(whole.data_type, 8 * row) == 8 * row_bytes
    if is_on_disk(whole) and belongs_on_disk(shard) and math.prod(dims[:axis]) == 1 and is_whole_bytes:
        extent = model.extent(whole)
        return StoredWeight(
            shard, extent._replace(offset=extent.offset + start * row_bytes, length=(end - start) * row_bytes)
        )
    return store(name, model.array(whole)[(*[slice(None)] * axis, slice(start, end))], scratch)
