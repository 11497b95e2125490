"""The precision in which a device computes a float32 model: as its backend declares, or else as measured.

Its options do not reliably say.
"""

from __future__ import annotations

import logging
from dataclasses import replace
from enum import StrEnum
from functools import cache
from pathlib import Path

import numpy as np
from onnx import helper, numpy_helper

from onnx_seam.backends.base import BackendChoice, Session, Toolchain
from onnx_seam.backends.registry import capabilities_of, create_backend, is_built_in
from onnx_seam.graph.ops import DEQUANTIZE, QUANTIZE
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.tensors import Array
from onnx_seam.toolchains.vendors import vendor_of
from onnx_seam.util.errors import LoadError, RunError, SeamError

logger = logging.getLogger(__name__)

_WIDTH = 64  # large enough for a device to use its matrix unit
_PROBE_SHAPES = {  # of the data and the weight; a device may take only one of the ops
    "MatMul": ((_WIDTH, _WIDTH), (_WIDTH, _WIDTH)),
    "Conv": ((1, _WIDTH, 8, 8), (_WIDTH, _WIDTH, 1, 1)),
}
_PAST_FLOAT16 = np.float32(2**17)


class Precision(StrEnum):
    """A format in which a device may compute what the model has in float32."""

    FLOAT32 = "float32"
    TF32 = "TF32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"


# The largest error that each leaves in a value between 1 and 2: one last place, or a few of float32's.
_LAST_PLACES = {Precision.FLOAT32: 2**-20, Precision.FLOAT16: 2**-10, Precision.BFLOAT16: 2**-7}


_DECLARED = {"fp32": Precision.FLOAT32, "fp16": Precision.FLOAT16, "bf16": Precision.BFLOAT16}  # finest first


def precision_of(choice: BackendChoice) -> Precision | None:
    """Return the precision of the backend that was chosen, finding it once in each process."""
    if is_built_in(choice.name) and not choice.provider:
        return None
    return _cached_precision(
        BackendChoice(choice.name, choice.provider, choice.options, python=choice.python)
    )


@cache
def _cached_precision(choice: BackendChoice) -> Precision | None:
    try:
        backend = create_backend(replace(choice, forbids_fallback=is_built_in(choice.name)))
    except SeamError:  # it is not on this machine, as when a board's recordings stand for it
        usual = vendor_of(choice.provider).usual_precision or capabilities_of(choice.name).usual_precision
        return Precision(usual) if usual else None
    return precision_on(backend, choice)


def precision_on(backend: Toolchain, choice: BackendChoice) -> Precision | None:
    """Return the finest precision that a backend declares, or else measure that of a built-in one's provider.

    It is None for a backend's default device, and if no float product runs there.
    """
    if declared := backend.description.precisions:
        return next((precision for name, precision in _DECLARED.items() if name in declared), None)
    if not (choice.provider and is_built_in(choice.name)):
        return None
    for op_type, (shape, _) in _PROBE_SHAPES.items():
        values = np.random.default_rng(0).uniform(1, 2, shape).astype(np.float32)
        try:
            return _precision_in(backend.load(_identity_product(op_type)), values)
        except (LoadError, RunError) as error:
            logger.info("cannot measure the precision of %s with a %s: %s", choice, op_type, error.cause)
    return None


def _precision_in(session: Session, values: Array) -> Precision | None:
    """Tell the format from how much of the values a product with the identity matrix keeps."""

    def is_kept(scale: np.float32, precision: Precision) -> bool:
        error = np.abs(session.run({"x": values * scale})["y"] / scale - values).max()
        return bool(error <= _LAST_PLACES[precision])

    found = next((precision for precision in _LAST_PLACES if is_kept(np.float32(1), precision)), None)
    # TF32 has float16's digits, and float32's range.
    return Precision.TF32 if found is Precision.FLOAT16 and is_kept(_PAST_FLOAT16, found) else found


def product_probes(*, is_quantized: bool) -> list[Model]:
    """Return a model of each op that a device may multiply matrices with, in float32 or in 8 bits."""
    return [_identity_product(op_type, is_quantized=is_quantized) for op_type in _PROBE_SHAPES]


def _identity_product(op_type: str, *, is_quantized: bool = False) -> Model:
    shape, weight_shape = _PROBE_SHAPES[op_type]
    dtype = np.dtype(np.uint8 if is_quantized else np.float32)
    weights = {"w": np.eye(_WIDTH, dtype=dtype).reshape(weight_shape)}
    nodes = [helper.make_node(op_type, ["x", "w"], ["y"])]
    if is_quantized:
        weights |= {"scale": np.ones((), np.float32), "zero": np.zeros((), dtype)}
        nodes = [
            *(helper.make_node(DEQUANTIZE, [name, "scale", "zero"], [f"real_{name}"]) for name in "xw"),
            helper.make_node(op_type, ["real_x", "real_w"], ["real_y"]),
            helper.make_node(QUANTIZE, ["real_y", "scale", "zero"], ["y"]),
        ]
    x, y = (
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape) for name in "xy"
    )
    stored = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "probe", [x], [y], stored)
    proto = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    return Model(proto, "the precision probe", Path("probe.onnx"), Path(), {})
