"""What a shape rule sees of one node and its operands, and the cache that infers equal nodes once."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto, NodeProto

from onnx_seam.graph.protos import attribute, domain_of
from onnx_seam.graph.tensors import Array, Shape, TensorSpec, is_integer
from onnx_seam.shapes.symbols import Symbols

MAX_TRACKED_ELEMENTS = 64
MIN_OPEN_END = 2**31 - 1  # a Slice whose end is this or more runs to the end of its axis
# What a rule raises when an operand is unknown, symbolic or out of range.
UNKNOWN_OPERAND_ERRORS = (LookupError, TypeError, ValueError, ArithmeticError)


class TensorInfo(NamedTuple):
    """A tensor's type and, if it is small, its value.

    Integers and booleans are held as objects, so that an element can be a symbol or None.
    """

    spec: TensorSpec = TensorSpec()
    value: Array | None = None
    is_weight: bool = False

    @property
    def is_concrete(self) -> bool:
        """Whether every element of the value is known, and none is a symbol."""
        if self.value is None:
            return False
        return self.value.dtype != object or all(isinstance(item, int) for item in self.value.flat)


def is_small(spec: TensorSpec) -> bool:
    """Tell whether a tensor has few enough elements for its value to be tracked."""
    return spec.is_static and math.prod(spec.shape) <= MAX_TRACKED_ELEMENTS  # type: ignore[arg-type]


class InferenceContext(NamedTuple):
    """One node, what is known of its operands, and which of its outputs is being inferred."""

    node: NodeProto
    operands: list[TensorInfo]
    symbols: Symbols
    output: int = 0  # the position of the one being typed

    @property
    def op(self) -> str:
        """The op's name with its domain, such as `Conv` or `ai.onnx.ml.Scaler`."""
        domain = domain_of(self.node)
        return f"{domain}.{self.node.op_type}" if domain else str(self.node.op_type)

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def has(self, position: int) -> bool:
        """Tell whether the optional operand at this position is given."""
        return position < len(self.operands) and bool(self.node.input[position])

    def shape(self, position: int) -> Shape:
        """Return an operand's shape, or raise LookupError if its rank is unknown."""
        shape = self.operands[position].spec.shape
        if shape is None:
            raise LookupError
        return shape

    def value(self, position: int) -> Array:
        """Return an operand's value, with None for unknown integers, or raise LookupError."""
        spec, value, _ = self.operands[position]
        if value is None and is_integer(spec.dtype) and is_small(spec):
            return np.full(spec.shape, None, object)  # type: ignore[arg-type]
        if value is None:
            raise LookupError
        return value

    def setting(self, position: int, name: str, default: Any = None) -> Any:
        """Read a list that is an operand in later opsets and an attribute in earlier ones."""
        return self.value(position).ravel().tolist() if self.has(position) else self.attribute(name, default)

    def slices(self) -> list[tuple[int, Any, Any, Any]]:
        """Return a Slice's axis, start, end and step for each axis that it cuts."""
        starts, ends = self.setting(1, "starts"), self.setting(2, "ends")
        axes, steps = self.setting(3, "axes", range(len(starts))), self.setting(4, "steps", [1] * len(starts))
        return list(zip(axes, starts, ends, steps, strict=True))


class InferenceCache:
    """Remembers each node's results, so that a model's repeated layers are inferred once.

    Equal infos are interned as one object, so that a node's operands can be compared by identity.
    """

    def __init__(self) -> None:
        self._results: dict[Hashable, dict[Hashable, list[TensorInfo]]] = {}
        self._interned: dict[Hashable, TensorInfo] = {}

    def intern(self, info: TensorInfo) -> TensorInfo:
        """Return the one object that stands for every info equal to this."""
        spec, value, is_weight = info
        if value is None:
            return self._interned.setdefault((spec, is_weight), info)
        content = tuple(value.flat) if value.dtype == object else value.tobytes()
        return self._interned.setdefault((spec, is_weight, content), info)

    def results_under(self, opsets: Mapping[str, int]) -> dict[Hashable, list[TensorInfo]]:
        """Return the outputs so far by `node_cache_key`, for these opsets. A function has its own."""
        return self._results.setdefault(frozenset(opsets.items()), {})


def node_cache_key(node: NodeProto, outputs: list[str], infos: Mapping[str, TensorInfo]) -> Hashable:
    """Return all that the outputs of a node with no body depend on. The infos must be interned."""
    wanted = len(outputs) if all(outputs) else tuple(map(bool, outputs))
    attributes = map(AttributeProto.SerializeToString, node.attribute[:])
    return node.op_type, node.domain, wanted, *attributes, *map(id, map(infos.get, node.input[:]))
