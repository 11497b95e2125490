"""One node during inference, with what is known of its operands."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto, NodeProto

from onnx_seam.graph.protos import attribute, domain_of
from onnx_seam.graph.tensors import Array, Shape, TensorSpec, is_integer
from onnx_seam.shapes.symbols import Symbols

MOST_TRACKED = 64
TO_THE_END = 2**31 - 1  # a Slice's end of this or more
# What a rule raises when an operand is unknown, symbolic or out of range.
CANNOT_TELL = (LookupError, TypeError, ValueError, ArithmeticError)


class TensorInfo(NamedTuple):
    """A tensor's type and, if it is small, its value.

    Integers and booleans are held as objects, so that an element can be a symbol or None.
    """

    spec: TensorSpec = TensorSpec()
    value: Array | None = None
    is_weight: bool = False

    @property
    def is_concrete(self) -> bool:
        if self.value is None:
            return False
        return self.value.dtype != object or all(isinstance(item, int) for item in self.value.flat)


def is_small(spec: TensorSpec) -> bool:
    return spec.is_static and math.prod(spec.shape) <= MOST_TRACKED  # type: ignore[arg-type]


class InferenceContext(NamedTuple):
    node: NodeProto
    operands: list[TensorInfo]
    symbols: Symbols
    output: int = 0  # the position of the one being typed

    @property
    def op(self) -> str:
        """Such as `Conv`, or `ai.onnx.ml.Scaler`."""
        domain = domain_of(self.node)
        return f"{domain}.{self.node.op_type}" if domain else str(self.node.op_type)

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def has(self, position: int) -> bool:
        return position < len(self.operands) and bool(self.node.input[position])

    def shape(self, position: int) -> Shape:
        """Like `value`, raises LookupError for what is not known."""
        shape = self.operands[position].spec.shape
        if shape is None:
            raise LookupError
        return shape

    def value(self, position: int) -> Array:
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


class Repeats:
    """Equal facts become one object, so that a node's operands can be told by their identity."""

    def __init__(self) -> None:
        self._results: dict[Hashable, dict[Hashable, list[TensorInfo]]] = {}
        self._facts: dict[Hashable, TensorInfo] = {}

    def shared(self, fact: TensorInfo) -> TensorInfo:
        spec, value, is_weight = fact
        if value is None:
            return self._facts.setdefault((spec, is_weight), fact)
        content = tuple(value.flat) if value.dtype == object else value.tobytes()
        return self._facts.setdefault((spec, is_weight, content), fact)

    def results_under(self, opsets: Mapping[str, int]) -> dict[Hashable, list[TensorInfo]]:
        """Return the table of each node's outputs, by its `signature`. A function may have other opsets."""
        return self._results.setdefault(frozenset(opsets.items()), {})


def signature(node: NodeProto, outputs: list[str], facts: Mapping[str, TensorInfo]) -> Hashable:
    """Return all that the outputs of a node with no body depend on. The facts must be `shared` ones."""
    wanted = len(outputs) if all(outputs) else tuple(map(bool, outputs))
    attributes = map(AttributeProto.SerializeToString, node.attribute[:])
    return node.op_type, node.domain, wanted, *attributes, *map(id, map(facts.get, node.input[:]))
