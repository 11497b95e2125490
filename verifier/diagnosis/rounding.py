"""Tell whether a layer's 8-bit weight is the source's, rounded. Noise in its values can hide a wrong one."""

from __future__ import annotations

import numpy as np
from onnx import NodeProto

from partitioner.layers.pairing import Layer
from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.model.quantisation import (
    CONVERTERS,
    INTEGER_PRODUCTS,
    Operands,
    Quantisation,
    plain_op,
    quantised_by,
)
from partitioner.model.tensors import Array, array_dtype, is_float

_PRODUCTS = ("Conv", "MatMul", "Gemm")
_UNSCALED = (*_PRODUCTS, *CONVERTERS, "Add", "Relu", "Clip")  # none of these is folded into a weight
_ENTERING = (*CONVERTERS, "DynamicQuantizeLinear")
_MOST_STEPS = 2  # rounding to the nearest is off by 0.3 of a step, and cleverer methods by about one


def is_misrounded(source: Graph, part: Graph, layer: Layer) -> bool:
    """Return False too where the two weights need not agree, as after a fold."""
    theirs, ours = _product(source, layer.theirs), _product(part, layer.ours)
    if theirs is None or ours is None or part.origin(ours.input[0], _ENTERING) not in layer.reads:
        return False
    if any(source.nodes[at].op_type not in _UNSCALED for at in layer.theirs if at not in source.constant):
        return False
    name = part.origin(ours.input[3 if ours.op_type.startswith("Q") else 1], ("DequantizeLinear",))
    stored, weight = part.array(name), source.array(theirs.input[1])
    if stored is None or weight is None or stored.dtype not in (np.int8, np.uint8):
        return False
    if protos.attribute(ours, "transB", 0) != protos.attribute(theirs, "transB", 0):
        weight = weight.T
    quantisation = _quantisation(part, ours, name, layer)
    if quantisation is None or weight.shape != stored.shape or not is_float(array_dtype(weight)):
        return False
    try:
        steps: Array = quantisation.stored(weight, array_dtype(stored)).astype(np.float32) - stored
    except ValueError:  # the constant that was taken for a scale has another shape
        return False
    return bool(np.mean(np.square(steps)) > _MOST_STEPS**2)


def _product(graph: Graph, nodes: list[int]) -> NodeProto | None:
    found = [graph.nodes[at] for at in nodes if plain_op(graph.nodes[at].op_type) in _PRODUCTS]
    return found[0] if len(found) == 1 and protos.attribute(found[0], "alpha", 1) == 1 else None


def _quantisation(part: Graph, product: NodeProto, weight: str, layer: Layer) -> Quantisation | None:
    operands = quantised_by(part, weight)
    if product.op_type in INTEGER_PRODUCTS:
        # Its weight's scale comes in later, through the only Mul that reads a constant.
        products = (part.nodes[at] for at in layer.ours if part.nodes[at].op_type == "Mul")
        scales = [name for node in products for name in node.input if part.is_constant(name)]
        axis = -1 if product.op_type == "MatMulInteger" else 0
        operands = Operands(scales[0], "".join(product.input[3:]), axis) if len(scales) == 1 else None
    elif product.op_type == "QGemm" and operands and not protos.attribute(product, "transB", 0):
        operands = operands._replace(axis=-1)
    if operands is None or any(name and part.array(name) is None for name in operands[:2]):
        return None
    return operands.read(part, lambda _: None)
