"""Trace each encoder of a scikit-learn pipeline back to the input columns that hold its categories."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from onnx import NodeProto, TensorProto, numpy_helper

from onnx_seam.data.flat_graph import FlatGraph
from onnx_seam.graph import protos
from onnx_seam.graph.ops import ORDER_PRESERVING
from onnx_seam.graph.storage.model import is_on_disk

Column = int | None  # a place on the last axis; None is all of them
Categories = dict[Column, list[Any]]
_KEY_ATTRIBUTES = {
    "OneHotEncoder": ("cats_strings", "cats_int64s"),
    "CategoryMapper": ("cats_strings", "cats_int64s"),
    "LabelEncoder": ("keys_strings", "keys_int64s", "keys_floats", "keys_tensor", "classes_strings"),
    "DictVectorizer": ("string_vocabulary", "int64_vocabulary"),
    "TfIdfVectorizer": ("pool_strings", "pool_int64s"),
}
_COLUMN_PRESERVING = ORDER_PRESERVING | {"Imputer", "StringNormalizer", "Tokenizer"}


def find_categories(flat: FlatGraph) -> dict[str, Categories]:
    """Return the values that encoders know, by input and column."""
    encoders = [node for node in flat.nodes if node.op_type in _KEY_ATTRIBUTES and node.input]
    tracer = _ColumnTracer(flat)
    found: dict[str, Categories] = {}
    # An encoder that refuses unknown values goes last, and so overrules the others.
    for node in sorted(encoders, key=_refuses_unknown):
        for name, column in tracer.origins(node.input[0]):
            known = _encoder_keys(node, flat.inputs[name].dtype == TensorProto.STRING)
            columns = found.setdefault(name, {})
            earlier = columns.get(column, [])
            if _refuses_unknown(node):
                columns[column] = list(filter(set(earlier).__contains__, known)) or known
            elif len(known) > 1:  # a single key marks a missing value
                columns[column] = list(dict.fromkeys(earlier + known))
    return found


def _refuses_unknown(node: NodeProto) -> bool:
    return node.op_type == "OneHotEncoder" and not protos.attribute(node, "zeros", 1)


def _encoder_keys(node: NodeProto, as_text: bool) -> list[Any]:
    """Return those of an encoder's keys that an input of strings, or else one of numbers, can hold."""
    keys: list[Any] = []
    for name in _KEY_ATTRIBUTES[node.op_type]:
        listed = protos.attribute(node, name, [])
        keys += numpy_helper.to_array(listed).ravel().tolist() if isinstance(listed, TensorProto) else listed
    keys = [key.decode(errors="replace") if isinstance(key, bytes) else key for key in keys]
    return [key for key in dict.fromkeys(keys) if isinstance(key, str) == as_text and key == key]


class _ColumnTracer:
    """Follows columns back through the ops that select, join and pass them on."""

    def __init__(self, flat: FlatGraph) -> None:
        self._flat = flat

    def origins(self, tensor: str) -> list[tuple[str, Column]]:
        """Return the model inputs, each with a column, that a tensor's values come from."""
        places: list[tuple[str, Column]] = [(tensor, None)]
        seen = set(places)
        for name, column in places:
            node = self._flat.producers.get(name)
            for place in () if node is None else self._column_sources(node, name, column):
                if place not in seen:
                    seen.add(place)
                    places.append(place)
        return [(name, column) for name, column in places if name in self._flat.inputs]

    def _column_sources(self, node: NodeProto, name: str, column: Column) -> Iterator[tuple[str, Column]]:
        """Yield where a column of one of the node's outputs comes from."""
        if node.op_type in _COLUMN_PRESERVING:
            yield node.input[0], column
        elif node.op_type == "Where":
            yield from ((operand, column) for operand in node.input[1:])
        elif node.op_type == "Concat":
            yield from self._concat_sources(node, column)
        elif (selected := self._selected_columns(node, name)) is not None:
            yield from (
                (node.input[0], each) for each in (selected if column is None else selected[column:][:1])
            )

    def _concat_sources(self, node: NodeProto, column: Column) -> Iterator[tuple[str, Column]]:
        """Yield the operand of a Concat that holds a column of its result, with the column there."""
        for operand in node.input:
            width = self._width(operand, protos.attribute(node, "axis", 0))
            if column is None or width is None:
                yield operand, column
                continue
            if 0 <= column < width:
                yield operand, column
            column -= width

    def _selected_columns(self, node: NodeProto, name: str) -> list[int] | None:
        """Return the columns of its first operand that a node selects, if that is what it does."""
        if node.op_type == "Slice":
            starts, ends, axes, steps = (
                self._constant_operand(node, position) or protos.attribute(node, key)
                for position, key in enumerate(("starts", "ends", "axes", "steps"), 1)
            )
            width = self._width(node.input[0], (axes or [0])[-1]) if starts and ends else None
            return list(range(width)[starts[-1] : ends[-1] : (steps or [1])[-1] or 1]) if width else None
        if node.op_type not in ("Gather", "ArrayFeatureExtractor", "Split"):
            return None
        axis = -1 if node.op_type == "ArrayFeatureExtractor" else protos.attribute(node, "axis", 0)
        width = self._width(node.input[0], axis)
        if node.op_type == "Split":
            widths = [self._width(output, axis) or 0 for output in node.output]
            position = list(node.output).index(name)
            return list(range(sum(widths[:position]), sum(widths[: position + 1])))
        indices = self._constant_operand(node, 1) or []
        return [index % width for index in indices] if width else indices if axis == -1 else None

    def _width(self, name: str, axis: int) -> int | None:
        """Return a tensor's number of columns, if `axis` is the one that they lie along."""
        shape = self._flat.types[name].shape if name in self._flat.types else None
        return shape[-1] if shape and axis in (-1, len(shape) - 1) and isinstance(shape[-1], int) else None

    def _constant_operand(self, node: NodeProto, position: int) -> Any:
        """Return an operand's values as a flat list, or None if it is not a constant in memory."""
        tensor = self._flat.constant(node.input[position]) if position < len(node.input) else None
        return (
            None if tensor is None or is_on_disk(tensor) else numpy_helper.to_array(tensor).ravel().tolist()
        )
