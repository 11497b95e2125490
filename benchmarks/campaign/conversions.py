"""The forms in which parts are shipped. Each takes a part's file, and what it is fed on realistic inputs."""

import logging

import numpy as np
import onnx
import onnxslim
from onnxruntime import quantization
from onnxruntime.transformers import float16 as to_float16

from tests.support.calibration import Feeds
from tests.support.judge import run_plain

FLOAT, FLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
logging.getLogger().setLevel(logging.ERROR)


def plain(path, feeds):
    pass


def optimized(path, feeds):
    onnx.save(onnxslim.slim(onnx.load(path)), path)


def float16(path, feeds):
    """As a careful user would, keep in float32 each node whose real values or weights do not fit."""
    model = with_initializers(onnx.load(path))
    watched = onnx.shape_inference.infer_shapes(model)
    floats = [value for value in watched.graph.value_info if value.type.tensor_type.elem_type == FLOAT]
    watched.graph.output.extend(floats)
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    values |= feeds[0] | run_plain(watched, feeds[0])
    large = {
        name for name, value in values.items() if np.any((value > 1e4) | ((value < -1e4) & (value > -1e30)))
    }
    kept = [node.name for node in model.graph.node if large.intersection([*node.input, *node.output])]
    model = to_float16.convert_float_to_float16(model, keep_io_types=True, node_block_list=kept)
    # Between two such nodes the converter casts down and up again, which would overflow on real hardware.
    casts = {node.output[0]: node for node in model.graph.node if node.op_type == "Cast"}
    for node in casts.values():
        before = casts.get(node.input[0])
        if before is not None and (before.attribute[0].i, node.attribute[0].i) == (FLOAT16, FLOAT):
            node.input[0] = before.input[0]
    onnx.save(model, path)


def with_initializers(model):
    """The quantiser sees only initializers as weights, and needs opset 13 for a scale for each channel."""
    if model.opset_import[0].version < 13:
        model = onnx.version_converter.convert_version(model, 13)
    constants = [n for n in model.graph.node if n.op_type == "Constant" and n.attribute[0].name == "value"]
    for node in constants:
        model.graph.initializer.append(node.attribute[0].t)
        model.graph.initializer[-1].name = node.output[0]
        model.graph.node.remove(node)
    model.ir_version = max(model.ir_version, 7)
    return model


def int8(path, feeds):
    """Convolutions are calibrated, in QDQ form. A transformer's products are quantised dynamically."""
    model = with_initializers(onnx.load(path))
    onnx.save(model, path)
    if any(node.op_type == "Conv" for node in model.graph.node):
        # A MobileNet's first layers and depthwise ones lose too much for a correct conversion.
        products = [node for node in model.graph.node if node.op_type in ("Conv", "MatMul", "Gemm")]
        depthwise = [node for node in products if any(a.name == "group" and a.i > 1 for a in node.attribute)]
        chosen = [node.name for node in products[8 if depthwise else 0 :] if node not in depthwise]
        quantization.quantize_static(path, path, Feeds(feeds), nodes_to_quantize=chosen, per_channel=True)
    else:
        quantization.quantize_dynamic(path, path, op_types_to_quantize=["MatMul"], per_channel=True)


PRESETS = {plain: None, optimized: "fp32", float16: "fp16", int8: "int8"}
