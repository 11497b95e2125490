"""Hold inferred types to what onnxruntime really gives."""

import numpy as np
import onnx

from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.reader import load_model
from onnx_seam.shapes.inference import infer_types
from tests.support.judge import run_plain


def assert_types_hold(model, feeds):
    """Run with every tensor as an output, and hold each to the type inferred for it."""
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    del exposed.graph.output[:]
    exposed.graph.output.extend(
        onnx.ValueInfoProto(name=name) for node in model.graph.node for name in node.output if name
    )
    types = infer_types(Graph(load_model(model)))
    sizes = {
        symbol: size
        for name, value in feeds.items()
        for symbol, size in zip(types[name].shape or (), np.shape(value), strict=False)
    }
    for name, value in run_plain(exposed, feeds).items():
        dtype, shape = types[name].leaf[:2]
        for array in value if isinstance(value, list) else [value]:
            assert onnx.helper.tensor_dtype_to_np_dtype(dtype) == array.dtype, name
            if shape is not None:
                assert len(shape) == array.ndim, name
                declared = [eval(size, {}, sizes) if isinstance(size, str) else size for size in shape]
                assert all(size in (None, real) for size, real in zip(declared, array.shape, strict=True)), (
                    name
                )
    return types
