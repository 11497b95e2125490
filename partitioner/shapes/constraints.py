"""Behind an op that nothing here knows, the dtypes that a node's definition settles all the same."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from onnx import TensorProto

from partitioner.model.tensors import TensorSpec
from partitioner.shapes.site import Site


def implied_type(site: Site, schema: Any) -> TensorSpec:
    """`MatMul(unknown, weight)` has the weight's dtype, and `Shape(unknown)` is int64."""
    if site.op == "Cast" and site.attribute("to") in TensorProto.DataType.values():
        return TensorSpec(site.attribute("to"))
    variable = dict(_variables(schema.outputs, site.output + 1)).get(site.output)
    for position, own in _variables(schema.inputs, len(site.operands)):
        if own == variable and site.operands[position].spec.is_typed:
            return site.operands[position].spec.without_shape()
    choices = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    only = re.fullmatch(r"tensor\((\w+)\)", " ".join(choices.get(variable, [variable or ""])))
    return TensorSpec(TensorProto.DataType.Value(only[1].upper())) if only else TensorSpec()


def _variables(parameters: Sequence[Any], count: int) -> Iterator[tuple[int, str]]:
    """Yield each position with its type variable, such as `T`. A variadic parameter repeats."""
    for position in range(count if parameters else 0):
        parameter = parameters[min(position, len(parameters) - 1)]
        if parameter.is_homogeneous:
            yield position, parameter.type_str
