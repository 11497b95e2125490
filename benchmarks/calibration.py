"""python -m benchmarks.calibration: the errors behind the tolerance presets.

Each real model is split into 4 parts, and every part is lowered in precision. Then one weight is zeroed.
"""

import shutil
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

from partitioner import partition
from tests.support.real_models import real_model
from verifier import verify


def rounded_through(dtype):
    """Round weights and every float32 result to `dtype`, as a device does that computes in it."""
    number = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def lower(path):
        model = onnx.load(path)
        if model.opset_import[0].version < 13:
            model = onnx.version_converter.convert_version(model, 13)
        graph, nodes = model.graph, []
        for tensor in (t for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT and t.dims):
            values = numpy_helper.to_array(tensor).astype(dtype).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
        for node in graph.node:
            nodes.append(node)
            if node.op_type in (
                "MatMul",
                "Gemm",
                "Conv",
                "Softmax",
                "LayerNormalization",
                "Relu",
                "Tanh",
                "Erf",
            ):
                name, node.output[0] = node.output[0], f"{node.output[0]}/wide"
                nodes.append(helper.make_node("Cast", [node.output[0]], [f"{name}/narrow"], to=number))
                nodes.append(helper.make_node("Cast", [f"{name}/narrow"], [name], to=onnx.TensorProto.FLOAT))
        onnx.save(_with_nodes(model, nodes), path)

    return lower


def _with_nodes(model, nodes):
    copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
    del model.graph.node[:]
    model.graph.node.extend(copies)
    return model


def quantized(path):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(path, path, op_types_to_quantize=["MatMul", "Gemm"], per_channel=True)


def zero_a_weight(path):
    model = onnx.load(path)
    matrices = [
        tensor for tensor in model.graph.initializer if len(tensor.dims) >= 2 and np.prod(tensor.dims) > 10**4
    ]
    tensor = matrices[len(matrices) // 2]
    tensor.CopyFrom(numpy_helper.from_array(np.zeros_like(numpy_helper.to_array(tensor)), tensor.name))
    onnx.save(model, path)


def report(name, how, preset, result):
    rows = result.to_frame().query("mode == 'chained' and dtype == 'float32'")
    cosine, sqnr = rows.cosine.min(), rows.sqnr_db.min()
    print(f"| {name} | {how} | `{preset}` | {cosine:.6f} | {sqnr:.0f} | {result.verdict} |", flush=True)


def main():
    print("| model | run as | preset | least cosine | least SQNR, dB | verdict |\n|---|---|---|--:|--:|---|")
    lowerings = {
        "fp16": rounded_through(np.float16),
        "bf16": rounded_through(ml_dtypes.bfloat16),
        "int8": quantized,
    }
    for name in ("minilm", "resnet50", "gpt2"):
        source = real_model(name)
        with tempfile.TemporaryDirectory() as scratch:
            clean, parts = Path(scratch, "clean"), Path(scratch, "parts")
            partition(onnx.load(source), clean, parts=4)
            report(name, "optimised", "fp32", verify(source, clean, graph_optimization="all", config="fp32"))
            report(name, "OpenVINO", "fp32", verify(source, clean, backend="openvino", config="fp32"))
            for preset, lower in lowerings.items():
                shutil.copytree(clean, parts, dirs_exist_ok=True)
                for path in parts.glob("*.onnx"):
                    lower(path)
                report(name, preset, preset, verify(source, parts, config=preset))
            zero_a_weight(clean / "part_2.onnx")
            report(name, "one weight zeroed", "int8", verify(source, clean, config="int8"))
    for name in ("minilm_int8", "resnet50_qdq"):
        report(
            name,
            "whole model",
            "int8",
            verify(real_model(name.partition("_")[0]), real_model(name), config="int8"),
        )


main()
