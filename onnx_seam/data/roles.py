"""Work out what each input is for: from how the graph uses it first, and from its name second."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from onnx import NodeProto, TensorProto, numpy_helper

from onnx_seam.backends.base import BackendChoice
from onnx_seam.backends.sliding_window_cache import window_of
from onnx_seam.data.caches import CACHE_OPERANDS, Cache, TokenCount, find_caches, find_counts
from onnx_seam.data.categories import Categories, find_categories
from onnx_seam.data.flat_graph import FlatGraph
from onnx_seam.data.mask_values import MASKED_OUT, mask_values
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import COMPARISONS, CONVERTERS, COPIES, SELECTING
from onnx_seam.graph.storage.model import is_on_disk
from onnx_seam.graph.tensors import TensorSpec, is_float, is_integer

# Ops whose output holds the values of these operands; None is all of them.
_PASSED_OPERANDS: dict[str, tuple[int, ...] | None] = {"Concat": None, "Where": (1, 2)}
_PASSED_OPERANDS |= dict.fromkeys(
    SELECTING | {"Cast", "CastLike", "GatherND", "GatherElements", "Pad", "ReduceMax"},
    (0,),
)
_LOOKUPS = {"Gather", "GatherElements", "GatherBlockQuantized", "ScatterElements", "Scatter"}
_LOOKUPS |= {"GatherND", "ScatterND"}
# (op, operand) -> the operand that is its table
_FUSED_TABLES = {("EmbedLayerNormalization", 0): 2, ("EmbedLayerNormalization", 1): 4}
_FUSED_TABLES |= {("EmbedLayerNormalization", 8): 3, ("RotaryEmbedding", 3): 1}
_KIND_BY_USE = {
    **dict.fromkeys([("LSTM", 4), ("GRU", 4), ("RNN", 4), ("ReverseSequence", 1)], "length"),
    **dict.fromkeys([("EmbedLayerNormalization", 7), ("Where", 0)], "mask"),
    **dict.fromkeys([("Div", 1), ("Mod", 1), ("Log", 0), ("Sqrt", 0), ("Reciprocal", 0)], "positive"),
    **dict.fromkeys([("Resize", 2), ("Upsample", 1), ("BatchNormalization", 4), ("Range", 2)], "positive"),
    **dict.fromkeys([("QuantizeLinear", 1), ("DequantizeLinear", 1)], "positive"),
    **dict.fromkeys([("Loop", 0), ("TopK", 1), ("Tile", 1), ("Expand", 1), ("Range", 1)], "count"),
    **dict.fromkeys([("ConstantOfShape", 0), ("Resize", 3), ("Slice", 2)], "count"),
}
_KIND_BY_NAME = {
    "mask": r"mask",
    "position": r"position|pos_ids",
    "length": r"length|(^|_)lens?($|_)|seqlen",
    "rate": r"^sr$|sampl\w*_rate",
    "positive": r"scale|speed|temperature|sigma|(^|_)(std|var|variance)($|_)",
}
_BROADCASTING = ("Add", "Sub", "Mul", "Div", "LayerNormalization", "RMSNormalization")
_KIND_ORDER = ("length", "mask", "positive", "count")
_OPEN_CAPACITY = 128  # tokens, for a cache that is written in place and whose size is left open
_QUERY, _KEY, _VALUE = range(3)
LastAxis = Callable[[str], tuple[int, bool] | None]  # its size, and whether that is one head's alone


@dataclass
class InputRole:
    """What an input is for, and what that demands of its values and sizes."""

    kind: str = ""  # index, position, mask, length, choice, positive, count, embedding, or nothing known
    may_branch: bool = False  # the model has an If, which the input's values may decide
    is_inverted: bool = False  # a mask that is true where tokens are to be ignored
    gives_cache_length: bool = False  # a mask whose sum tells an attention node where its cache ends
    mask_values: tuple[float, float] | None = None  # for "attend" and "ignore", if attention shows them
    cache: Cache | None = None  # if attention reads it as past keys or values
    count: TokenCount | None = None  # if it counts a decoder's tokens
    limit: int | None = None  # an index stays below it
    compared: list[float] = field(default_factory=list)  # constants that the input is tested against
    sizes: dict[int, int] = field(default_factory=dict)  # by axis: what a weight needs a dynamic size to be
    categories: Categories = field(default_factory=dict)  # that an encoder knows

    def attend_and_ignore(self, *, is_added: bool = False) -> tuple[float, float]:
        """Return a mask's two values. Unless the graph shows them, they are flags, or terms if `is_added`."""
        return self.mask_values or ((0, MASKED_OUT) if is_added else (0, 1) if self.is_inverted else (1, 0))

    def limit_to(self, rows: int, offset: int) -> None:
        """Keep the input, with `offset` added, within a table of so many rows. 0 is an unknown number."""
        if rows and rows > offset:
            self.limit = min(rows - offset, self.limit or rows - offset)


def find_roles(graph: Graph, typing: BackendChoice | None) -> dict[str, InputRole]:
    """Return the role of each of the model's inputs. `typing` infers the sizes behind custom ops."""
    flat = FlatGraph(graph, typing)
    uses, categories = _UseAnalysis(flat), find_categories(flat)
    roles = {name: uses.role_of(name, spec.leaf) for name, spec in graph.inputs.items()}
    caches = find_caches(flat)
    for name, cache in caches.items():
        roles[name].cache = cache
        if not cache.can_grow and not isinstance((graph.inputs[name].shape or ())[cache.axis], int):
            roles[name].sizes[cache.axis] = _OPEN_CAPACITY
    tables = {name: role.limit for name, role in roles.items() if role.limit and role.kind == "index"}
    for name, count in find_counts(flat, caches, tables).items():
        roles[name].count, roles[name].kind = count, "position" if count.is_per_token else "count"
    ops = {node.op_type for node in protos.all_nodes(graph.model.proto)}
    has_tokens = any(role.limit for role in roles.values())
    for name, role in roles.items():
        role.may_branch, role.categories = "If" in ops, categories.get(name, {})
        role.gives_cache_length = "GroupQueryAttention" in ops and role.kind == "mask"
        # A float vector beside token ids conditions the model. Real ones are small, and large ones swamp it.
        if has_tokens and not role.kind and is_float(graph.inputs[name].dtype):
            role.kind = "embedding" if len(graph.inputs[name].shape or ()) <= 2 else ""
    return roles


def weight_sizes(graph: Graph) -> list[int]:
    """Return the commonest sizes in the weights' shapes, since a dynamic size may have to match one."""
    tensors = (tensor for tensor, _ in protos.all_tensors(graph.model.proto))
    counts = Counter(size for tensor in tensors for size in tensor.dims if 4 < size <= 4096)
    return [size for size, _ in counts.most_common(16)]


class _UseAnalysis:
    """Works out an input's role by following its values to the nodes that read them."""

    def __init__(self, flat: FlatGraph) -> None:
        self._flat = flat

    def role_of(self, name: str, spec: TensorSpec) -> InputRole:
        """Visit every reader of an input, through the ops that pass its values on."""
        role, kinds = InputRole(sizes=self._required_sizes(name)), set()
        self._record_cache_sizes(role, name, spec)
        pending, seen = [(name, 0)], {name}
        while pending:
            current, offset = pending.pop()
            for node, position in self._flat.readers.get(current, ()):
                kinds.add(self._record_use(role, node, position, offset))
                for onward, shift in self._passed_on(node, position, is_integer(spec.dtype)):
                    if onward and onward not in seen:
                        seen.add(onward)
                        pending.append((onward, offset + shift))
        role.mask_values = mask_values(self._flat, name) if spec.shape else None
        kinds.add("mask" if role.mask_values else "")
        role.kind = _choose_kind(role, kinds, name, spec)
        return role

    def _passed_on(self, node: NodeProto, position: int, integer: bool) -> list[tuple[str, int]]:
        """Return where an operand's values go next, and what is added to them on the way."""
        if node.op_type in _PASSED_OPERANDS and position in (_PASSED_OPERANDS[node.op_type] or [position]):
            return [(name, 0) for name in node.output]
        if node.op_type in ("Loop", "Scan"):
            body = next(protos.bodies(node), None)
            return [(value.name, 0) for value in (body.input[position : position + 1] if body else ())]
        if integer and (node.op_type == "Add" or (node.op_type, position) == ("Sub", 0)):
            added = self._flat.scalar(node.input[1 - position])
            if added is not None and abs(added) < 2**31:
                return [(node.output[0], int(added if node.op_type == "Add" else -added))]
        return []

    def _record_use(self, role: InputRole, node: NodeProto, position: int, offset: int) -> str:
        """Add to `role` what one reader shows, and return the kind of input that this use suggests.

        `offset` is what has been added to the input's values on their way to the reader.
        """
        op = node.op_type
        if (op in _LOOKUPS and position == 1) or (op, position) in (*_FUSED_TABLES, ("OneHot", 0)):
            role.limit_to(int(self._table_rows(node, position) or 0), offset)
            return "index"
        if op in COMPARISONS:
            operand = node.input[1 - position]
            other = self._flat.scalar(operand)
            if other is None and op == "Equal" and (count := self._flat.range_length(operand)):
                role.limit_to(count, offset)
                return "index"
            if other is None:
                return "" if op == "Equal" else "length"
            if op == "Equal" and other - offset not in role.compared:
                role.compared.append(other - offset)
        if (op, position) == ("Where", 0) and self._flat.scalar(node.input[2]) is None:
            role.is_inverted |= self._flat.scalar(node.input[1]) is not None
        inverted = (op, position) == ("Sub", 1) and self._flat.scalar(node.input[0]) == 1
        as_flags = op == "Cast" and protos.attribute(node, "to") == TensorProto.BOOL
        return "mask" if inverted or as_flags else _KIND_BY_USE.get((op, position), "")

    def _table_rows(self, node: NodeProto, position: int) -> float | None:
        """Return the number of rows in the table that a node's operand indexes, if that is known."""
        if node.op_type == "OneHot":
            return self._flat.scalar(node.input[1])
        table = _FUSED_TABLES.get((node.op_type, position), 0)
        shape = self._shape(node.input[table]) if table < len(node.input) else ()
        axis = protos.attribute(node, "axis", protos.attribute(node, "gather_axis", 0))
        rows = shape[axis] if -len(shape) <= axis < len(shape) else None
        return rows if isinstance(rows, int) else None

    def _required_sizes(self, name: str) -> dict[int, int]:
        """Return, by axis, the sizes that an input must have to match the weights that it meets."""
        sizes: dict[int, int] = {}
        for node, position in self._flat.readers.get(name, ()):
            if node.op_type in _BROADCASTING and position < 2 <= len(node.input):
                other = node.input[1 - position]
                shape = () if other in self._flat.inputs else self._shape(other)
                axes = enumerate(shape, -len(shape))
                sizes |= {axis: size for axis, size in axes if isinstance(size, int) and size > 1}
            shape = self._shape(node.input[1]) if position == 0 and len(node.input) > 1 else ()
            if not shape or not all(isinstance(size, int) for size in shape):
                continue
            if node.op_type in ("BatchNormalization", "InstanceNormalization"):
                sizes[1] = shape[0]
            elif len(shape) < 2:
                continue
            elif node.op_type == "Conv":
                sizes[1] = shape[1] * protos.attribute(node, "group", 1)
            elif node.op_type == "MatMul" or (
                node.op_type == "Gemm" and not protos.attribute(node, "transA")
            ):
                sizes[-1] = shape[-1 if protos.attribute(node, "transB") else -2]
            elif node.op_type in ("LSTM", "GRU", "RNN"):
                sizes[-1] = shape[-1]
        return sizes

    def _record_cache_sizes(self, role: InputRole, name: str, spec: TensorSpec) -> None:
        """If an attention node reads the input as its cache, add the cache's sizes to `role`."""
        for node, position in self._flat.readers.get(name, ()):
            if position in CACHE_OPERANDS.get((protos.domain_of(node), node.op_type), ()):
                is_dynamic = spec.shape and not isinstance(spec.shape[-1], int)
                if is_dynamic and (size := _head_size(node, position, self._last_axis)):
                    role.sizes[-1] = size
                if window := window_of(node):
                    role.sizes[-2] = window

    def _last_axis(self, name: str) -> tuple[int, bool] | None:
        """Return a tensor's last size, and whether the heads have an axis of their own."""
        producer = self._flat.producers.get(self._flat.origin(name, COPIES | {"Add"}))
        if producer is not None and producer.op_type in ("MatMul", "MatMulNBits"):
            width = protos.attribute(producer, "N") or (None, *self._shape(producer.input[1]))[-1]
            if isinstance(width, int) and producer.input[1] not in self._flat.inputs:
                return width, False
        shape = self._flat.types.get(name, TensorSpec()).shape
        return (shape[-1], len(shape) == 4) if shape and isinstance(shape[-1], int) else None

    def _shape(self, name: str) -> tuple[Any, ...]:
        """Return the shape of a weight, of a view of one or of an input; or () if it is none of those."""
        name = self._flat.origin(name, CONVERTERS)
        if (tensor := self._flat.constant(name)) is not None:
            return tuple(tensor.dims)
        # A table that is tied to the output's weight is a view of that.
        producer = self._flat.producers.get(name)
        if (
            producer is not None
            and producer.op_type == "Transpose"
            and (shape := self._flat.stored_shape(producer.input[0]))
        ):
            order = protos.attribute(producer, "perm", range(len(shape))[::-1])
            return tuple(shape[axis] for axis in order if axis < len(shape))
        if (
            producer is not None
            and producer.op_type == "Reshape"
            and self._flat.stored_shape(producer.input[0])
        ):
            sizes = self._flat.constant(self._flat.origin(producer.input[-1], ("Identity",)))
            if sizes is not None and sizes.data_type == TensorProto.INT64 and not is_on_disk(sizes):
                return tuple(
                    size if size > 0 else None for size in numpy_helper.to_array(sizes).ravel().tolist()
                )
        return self._flat.inputs.get(name, TensorSpec()).shape or ()


def _choose_kind(role: InputRole, kinds: set[str], name: str, spec: TensorSpec) -> str:
    """Choose an input's kind from those that its uses suggest, and from its name."""
    named = next((kind for kind, pattern in _KIND_BY_NAME.items() if re.search(pattern, name.lower())), "")
    rank = len(spec.shape or ())
    if is_float(spec.dtype):
        return "positive" if "positive" in (*kinds, named) else "mask" if named == "mask" else ""
    if "index" in kinds and (role.limit or named not in ("mask", "length")):
        return "position" if named == "position" else "index"
    if named == "rate" and not role.compared:
        role.compared.append(16000)
    if rank >= 2:
        kinds.discard("length")
        if role.compared and set(role.compared) <= {0, 1}:
            kinds.add("mask")
    if named in ("mask", "length", "position") and not kinds & {"mask", "length"}:
        return named
    if role.compared and not kinds & {"mask", "length"}:
        return "choice"
    return next((kind for kind in _KIND_ORDER if kind in kinds), named)


def _head_size(attention: NodeProto, cache_operand: int, last_axis: LastAxis) -> int | None:
    """Return the last size of a cache: the width of what is appended to it, over the number of heads."""
    is_values = CACHE_OPERANDS[protos.domain_of(attention), attention.op_type].index(cache_operand)
    query_heads = protos.attribute(attention, "num_heads", 0) or protos.attribute(attention, "q_num_heads", 0)
    heads = protos.attribute(attention, "kv_num_heads", query_heads)
    if attention.input[_KEY]:
        # Keys are as wide as queries. Values mostly are too, so they serve where neither is known.
        order = (_VALUE, _KEY, _QUERY) if is_values else (_KEY, _QUERY, _VALUE)
        operands = [(at, query_heads if at == _QUERY else heads) for at in order]
    else:  # all three are packed into the query
        operands = [(_QUERY, query_heads + 2 * heads)]
    for position, count in operands:
        width, is_one_head = last_axis(attention.input[position]) or (0, False)
        if width and (is_one_head or count > 0):
            return width if is_one_head else width // count
    return None
