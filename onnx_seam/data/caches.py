"""Find a decoder's key/value caches, and the inputs that count its tokens, from the nodes that they feed.

Names only break ties: exporters agree on what an operand means, but not on what to call the input.
"""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Mapping
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from onnx import NodeProto

from onnx_seam.backends.sliding_window_cache import window_of
from onnx_seam.data.flat_graph import FlatGraph
from onnx_seam.graph import protos
from onnx_seam.graph.ops import (
    COMPARISONS,
    CONVERTERS,
    COPIES,
    DATA_MOVEMENT,
    ORDER_PRESERVING,
    SELECTING,
    SHAPE_OPS,
)
from onnx_seam.graph.tensors import is_float, is_integer

ENCODER_NAME = re.compile("encoder|cross", re.IGNORECASE)
CACHE_NAME = re.compile("past|cache", re.IGNORECASE)
TOKENS_NAME = re.compile(r"input_ids|token(?!_type)|^ids$|^idx$", re.IGNORECASE)
_NOT_POSITIONS = re.compile("input_ids|token|type|segment|speaker|spk|sid|lang|encoder|cross", re.IGNORECASE)
_FEWEST_POSITIONS = 9  # a shorter table is one of token types, or of some setting

# By domain and op: the operands that hold the past keys and values. The present ones are outputs 1 and 2.
CACHE_OPERANDS = {
    ("com.microsoft", "GroupQueryAttention"): (3, 4),
    ("com.microsoft", "SparseAttention"): (3, 4),
    ("com.microsoft", "MultiHeadAttention"): (6, 7),
    ("com.microsoft", "DecoderMaskedMultiHeadAttention"): (5, 6),
    ("", "Attention"): (4, 5),
}
_SCATTERS = ("TensorScatter", "ScatterND", "ScatterElements")
_MOVING = DATA_MOVEMENT | CONVERTERS
_COUNT_PRESERVING = _MOVING | {"CastLike", "GatherND", "Where", "Min", "Max", "Clip", "Mod", "ReduceMax"}


class Update(Enum):
    """What a model gives out in return for a cache."""

    WHOLE = auto()  # the past and the new rows, or the last of them
    IN_PLACE = auto()  # a buffer of the same size, with the new rows written after the past
    RING = auto()  # the same, but it goes on past its size by dropping the oldest rows
    NEW_ROWS = auto()  # only those, which the application has to add


class Cache(NamedTuple):
    """How an input serves as past keys or values."""

    output: str  # that renews it, or "" if the graph does not show one
    axis: int  # along which the tokens run
    update: Update
    can_grow: bool = True  # if its size is left open


class TokenCount(NamedTuple):
    """What an integer input holds: the number of past tokens, plus `offset`, and perhaps the new tokens."""

    includes_new: int = 0  # 1 or 0
    offset: int = 0
    is_per_token: bool = False  # it then counts on along its last axis, as positions do
    addresses_cache: bool = False  # so the cache fills from its first row
    limit: int | None = None  # the rows that it can address

    def value(self, past: int, new: int) -> int:
        return past + self.includes_new * new + self.offset


COUNTS = {
    "past": TokenCount(),
    "total": TokenCount(1),
    "last": TokenCount(1, -1),
    "positions": TokenCount(is_per_token=True),
}
_PAST, _TOTAL, _LAST, _POSITIONS = COUNTS.values()
_COUNT_BY_NAME = {
    r"total.*len|current_seq": _TOTAL,
    r"seqlens_k": _LAST,
    r"past.*len|start_pos|^offset$|^pos$|^position$|cache_index": _PAST,
    r"position|pos_ids": _POSITIONS,
}
_COUNT_BY_OPERAND = {
    ("com.microsoft", "GroupQueryAttention", 5): _LAST,
    ("com.microsoft", "GroupQueryAttention", 6): _TOTAL,
    ("com.microsoft", "SparseAttention", 7): _TOTAL,
    ("com.microsoft", "SparseAttention", 8): _TOTAL,
    ("com.microsoft", "MultiHeadAttention", 8): _PAST,
    ("com.microsoft", "DecoderMaskedMultiHeadAttention", 7): _PAST,
    ("com.microsoft", "Attention", 6): _PAST,
    ("", "Attention", 6): _TOTAL,
    ("", "TensorScatter", 2): _PAST,
}
_POSITION_OPERANDS = {
    ("com.microsoft", "GroupQueryAttention", 9),
    ("com.microsoft", "RotaryEmbedding", 1),
    ("", "RotaryEmbedding", 3),
}
# With the operand that holds the count: these keep the rows below it, and the others those up to it.
_EXCLUSIVE_BOUNDS = {("Less", 1), ("GreaterOrEqual", 1), ("Greater", 0), ("LessOrEqual", 0)}


def find_caches(flat: FlatGraph) -> dict[str, Cache]:
    """Return the inputs that attention reads as past keys or values."""
    tensors = (name for name, spec in flat.inputs.items() if len(spec.shape or ()) > 1)
    found = ((name, next(_uses_as_cache(flat, name), None)) for name in tensors)
    return {name: cache for name, cache in found if cache}


def _uses_as_cache(flat: FlatGraph, name: str) -> Iterator[Cache]:
    shape, copies = flat.inputs[name].shape or (), flat.downstream(name, CONVERTERS)

    def output_of(tensor: str) -> str:
        made = flat.downstream(tensor, CONVERTERS | {"Transpose"})
        return next((each for each in made if each in flat.outputs and each not in flat.inputs), "")

    for node, position in flat.uses(flat.downstream(name, CONVERTERS | {"Transpose"})):
        operands = CACHE_OPERANDS.get((protos.domain_of(node), node.op_type), ())
        if position in operands and node.input[position] in copies:
            output = output_of([*node.output, "", ""][1 + operands.index(position)])
            made = flat.outputs[output].shape if output else None
            is_resized = bool(made and len(made) == len(shape) and isinstance(made[-2], int))
            is_counted = any(
                (protos.domain_of(node), node.op_type, at) in _COUNT_BY_OPERAND
                and each
                and flat.is_made_of_integers(each)
                for at, each in enumerate(node.input)
            )
            is_in_place = is_counted and not (is_resized and made and made[-2] != shape[-2])
            update = Update.RING if window_of(node) else Update.IN_PLACE if is_in_place else Update.WHOLE
            yield Cache(output, len(shape) - 2, update)
            continue
        is_written = (
            position == 0 if node.op_type in _SCATTERS else (node.op_type == "Where" and position > 0)
        )
        is_first_of_two = (node.op_type, position, len(node.input)) == ("Concat", 0, 2)
        is_extended = is_first_of_two and node.input[0] in copies
        if not (is_written or is_extended):
            continue
        rows = node.input[{"Concat": 1, "TensorScatter": 1, "Where": 3 - position}.get(node.op_type, 2)]
        if node.op_type == "Where" and rows not in flat.producers:
            continue
        whole, new_rows = output_of(node.output[0]), output_of(flat.origin(rows, CONVERTERS))
        if not (node.op_type == "TensorScatter" or _is_attended(flat, node.output[0])):
            continue
        axis = protos.attribute(node, "axis", 0 if node.op_type == "ScatterElements" else -2) % len(shape)
        if node.op_type in ("ScatterND", "Where") or node.input[0] not in copies:
            sizes = flat.types[rows].shape if rows in flat.types else None
            axis = next(
                (at for at, size in enumerate(shape) if size != 1 and size not in (sizes or shape)),
                len(shape) - 2,
            )
        if new_rows and not whole:
            yield Cache(new_rows, axis, Update.NEW_ROWS, can_grow=is_extended)
        elif is_written:
            is_ring = protos.attribute(node, "mode", b"") == b"circular"
            yield Cache(whole, axis, Update.RING if is_ring else Update.IN_PLACE, can_grow=False)
        elif whole or CACHE_NAME.search(name):
            yield Cache(whole, axis, Update.WHOLE)


def _is_attended(flat: FlatGraph, name: str) -> bool:
    """Tell whether a tensor is an operand of attention: a fused op, or a product with no weight."""
    return any(
        "Attention" in node.op_type
        or (node.op_type in ("MatMul", "Einsum") and not any(map(flat.stored_shape, node.input)))
        for node, _ in flat.uses(flat.downstream(name, _MOVING | {"Mul"}))
    )


def find_counts(
    flat: FlatGraph, caches: Mapping[str, Cache], tables: Mapping[str, int]
) -> dict[str, TokenCount]:
    """Return the integer inputs that count tokens. `tables` has the rows that each index input can select."""
    analysis = _CountAnalysis(flat, caches, tables)
    integers = (
        name for name, spec in flat.inputs.items() if spec.kind == "tensor" and is_integer(spec.dtype)
    )
    found = ((name, analysis.count_of(name)) for name in integers)
    return {name: count for name, count in found if count}


def may_be_positions(name: str, rows: int | None) -> bool:
    """Tell whether a decoder's index into a table of so many rows, beside its tokens, is no mere setting."""
    return (rows or 0) >= _FEWEST_POSITIONS and not _NOT_POSITIONS.search(name)


def count_by_name(name: str) -> TokenCount | None:
    return next((each for pattern, each in _COUNT_BY_NAME.items() if re.search(pattern, name.lower())), None)


class _Shift(NamedTuple):
    """What has been added to an input on its way to a reader."""

    new: int = 0  # times the number of new tokens
    offset: int = 0
    is_spread: bool = False  # 0, 1, 2 and so on, which makes positions of a count

    def undone(self, count: TokenCount) -> TokenCount:
        """Return what the input holds, if the reader wants `count`."""
        return count._replace(includes_new=count.includes_new - self.new, offset=count.offset - self.offset)


class _CountAnalysis:
    """Follows an integer input, with all that is added to it, to the nodes that give it a meaning."""

    def __init__(self, flat: FlatGraph, caches: Mapping[str, Cache], tables: Mapping[str, int]) -> None:
        self._flat, self._caches, self._tables = flat, caches, tables
        named = (
            name
            for name, spec in flat.inputs.items()
            if CACHE_NAME.search(name) and len(spec.shape or ()) > 2
        )
        self._state = {*caches, *named}

    def count_of(self, name: str) -> TokenCount | None:
        """Prefer an operand with a stated meaning, then a position, then a bound on rows, then the name."""
        uses, shape = list(self._uses(name)), self._flat.inputs[name].shape or ()
        stated = [
            shift.undone(count)._replace(addresses_cache=True)
            for node, at, shift in uses
            if (count := _COUNT_BY_OPERAND.get((protos.domain_of(node), node.op_type, at)))
        ]
        if not self._state or name in self._state or ENCODER_NAME.search(name):
            return next(iter(stated), None)
        found = [each for use in uses if (each := self._as_position(name, *use))]
        found += [each for use in uses if (each := self._as_bound(name, *use))]
        found = [each for each in found if each.includes_new >= 0]
        # A window's edge is the same count again, further off.
        found.sort(key=lambda each: abs(each.offset))
        batches = (
            spec.shape[:1]
            for other, spec in self._flat.inputs.items()
            if len(spec.shape or ()) > 1 and spec.shape and other not in self._state
        )
        has_token_axis = bool(shape) and (shape == (None,) or shape not in batches)
        is_sequence = bool(found and found[0].is_per_token and has_token_axis and shape[-1] != 1)
        count = found[0] if is_sequence else next(iter(stated or found), count_by_name(name))
        limits = [each.limit for each in found if each.limit]
        return count and count._replace(
            is_per_token=count.is_per_token and has_token_axis,
            addresses_cache=any(each.addresses_cache for each in (*stated, *found)),
            limit=min(limits, default=None),
        )

    def _uses(self, name: str) -> Iterator[tuple[NodeProto, int, _Shift]]:
        """Yield each reader of an input's values, with the operand's position and what was added to them."""
        pending, seen = [(name, _Shift())], {name}
        for current, shift in pending:
            for node, position in self._flat.readers.get(current, ()):
                yield node, position, shift
                if (onward := self._shift_after(node, position, shift)) is not None:
                    pending += [(each, onward) for each in node.output if each not in seen]
                    seen.update(node.output)

    def _shift_after(self, node: NodeProto, position: int, shift: _Shift) -> _Shift | None:
        flat, op = self._flat, node.op_type
        if op in _COUNT_PRESERVING:
            is_data = position > 0 if op == "Where" else position == 0 or op in ("Concat", "Min", "Max")
            return shift if is_data else None
        if (op, position) == ("Range", 0):
            return shift._replace(is_spread=True)
        if op != "Add" and (op, position) != ("Sub", 0):
            return None
        other, sign = node.input[1 - position], 1 if op == "Add" else -1
        if (number := flat.scalar(other)) is not None:
            return shift._replace(offset=shift.offset + sign * int(number))
        if flat.range_length(other) is not None:
            return shift._replace(is_spread=True)
        maker = flat.producers.get(flat.origin(other, SELECTING | COPIES))
        return shift._replace(new=shift.new + sign) if maker and maker.op_type in SHAPE_OPS else None

    def _as_position(self, name: str, node: NodeProto, position: int, shift: _Shift) -> TokenCount | None:
        """Return what an input holds, if this reader looks up or writes a row for each of its values."""
        flat, op = self._flat, node.op_type
        is_write = (
            op in _SCATTERS[1:] and position == 1 and flat.origin(node.input[0], _MOVING) in self._state
        )
        is_slice = (op, position) == ("Slice", 1) and bool(flat.stored_shape(node.input[0]))
        is_lookup = op == "Gather" and position == 1 and (shift.is_spread or self._is_position_table(name))
        is_angle = op in ("Mul", "MatMul", "Einsum", "Div") and any(
            each.op_type in ("Sin", "Cos") for each, _ in flat.uses(flat.downstream(node.output[0], _MOVING))
        )
        is_operand = (protos.domain_of(node), op, position) in _POSITION_OPERANDS
        if not (is_write or is_slice or is_lookup or is_angle or is_operand):
            return None
        # Some tables keep their first rows for padding, so only what is taken off says something.
        count = shift._replace(offset=min(shift.offset, 0)).undone(_PAST)
        count = count._replace(includes_new=abs(count.includes_new))
        return count._replace(is_per_token=not (shift.is_spread or is_slice), addresses_cache=is_write)

    def _is_position_table(self, name: str) -> bool:
        return name != self._tokens and may_be_positions(name, self._tables.get(name))

    @cached_property
    def _tokens(self) -> str | None:
        """The input of token ids: by its name, or since each row of its table gets a score.

        Failing that, it is the one with the longest table, unless the model takes hidden states.
        """
        flat, tables = self._flat, self._tables
        data = ((name, spec) for name, spec in flat.inputs.items() if name not in self._state)
        states = {
            spec.shape[-1]
            for name, spec in data
            if is_float(spec.dtype) and spec.shape and len(spec.shape) > 2
            if not (re.search("mask|cos|sin", name) or ENCODER_NAME.search(name))
        }
        widths = {spec.shape[-1] for spec in flat.outputs.values() if spec.shape} - states
        scored = (name for name, rows in tables.items() if rows in widths)
        longest = () if states else sorted(tables, key=tables.__getitem__, reverse=True)
        return next(iter([*filter(TOKENS_NAME.search, tables), *scored, *longest]), None)

    def _as_bound(self, name: str, node: NodeProto, position: int, shift: _Shift) -> TokenCount | None:
        """Return what an input holds, if this reader compares it with the numbers of a cache's rows."""
        rows = node.input[1 - position] if node.op_type in COMPARISONS else ""
        if (length := self._flat.range_length(rows)) is None or not self._spans_cache(rows, length):
            return None
        count = _POSITIONS._replace(is_per_token=not shift.is_spread)
        if (node.op_type, position) in _EXCLUSIVE_BOUNDS:
            is_past_only = any(
                cache.can_grow and (self._flat.inputs[each].shape or ())[cache.axis] == length
                for each, cache in self._caches.items()
            )
            named = count_by_name(name)
            is_named_past = named == _PAST and not shift.new and not shift.offset
            if not (is_past_only or is_named_past):
                count = count._replace(offset=1) if shift.is_spread or named == _POSITIONS else _TOTAL
        return shift.undone(count)._replace(addresses_cache=True, limit=length or None)

    def _spans_cache(self, rows: str, length: int) -> bool:
        """Tell whether a range is as long as a cache, with or without the new tokens. 0 is any length."""
        flat = self._flat
        if not length:
            maker = flat.producers[flat.origin(rows, ORDER_PRESERVING | {"Expand"})]
            return not self._state.isdisjoint(flat.upstream(maker.input[1]))
        new = {0, 1, *self._static_sizes(flat.inputs.keys() - self._state)}
        return any(length - size in new for size in self._static_sizes(self._state) if size > 1)

    def _static_sizes(self, inputs: Container[str]) -> set[int]:
        shapes = (spec.shape or () for name, spec in self._flat.inputs.items() if name in inputs)
        return {size for shape in shapes for size in shape if isinstance(size, int)}
