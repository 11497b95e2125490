"""Split a small residual network between an NPU and the CPU, and verify the parts.

python examples/demo.py [FOLDER] leaves model.onnx and parts/ in FOLDER, by default build/demo.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

from partitioner import partition
from verifier import verify

PROFILE = Path(__file__).parents[1] / "configs" / "devices" / "small_npu.toml"
NETWORK = """
<ir_version: 9, opset_import: ["": 18]>
residual (float[batch,3,32,32] image) => (float[batch,10] scores) {
    stem = Conv<pads=[1,1,1,1]>(image, w0)
    a = Relu(stem)
    conv1 = Conv<pads=[1,1,1,1]>(a, w1)
    relu1 = Relu(conv1)
    block1 = Add(relu1, a)
    b = MaxPool<kernel_shape=[2,2], strides=[2,2]>(block1)
    conv2 = Conv<pads=[1,1,1,1]>(b, w2)
    relu2 = Relu(conv2)
    block2 = Add(relu2, b)
    pooled = GlobalAveragePool(block2)
    features = Flatten(pooled)
    scores = Gemm(features, w3)
}
"""


def residual_network():
    model, rng = parser.parse_model(NETWORK), np.random.default_rng(0)
    for node in model.graph.node:
        node.name = f"/{node.output[0]}/{node.op_type}"
    for number, shape in enumerate([(16, 3, 3, 3), (16, 16, 3, 3), (16, 16, 3, 3), (16, 10)]):
        weight = rng.normal(0, 0.1, shape).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weight, f"w{number}"))
    return model


def main(folder):
    source, parts = Path(folder, "model.onnx"), Path(folder, "parts")
    source.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(residual_network(), source)
    for part in partition(source, parts, devices=PROFILE, force=True).parts:
        print(f"{parts / part.file}: runs on {part.device}")
    result = verify(source, parts, report="reports/demo")
    print(f"Verdict: {result.verdict}\nReport: {result.report / 'report.html'}")
    return 0 if result.passed else 1


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("folder", nargs="?", default="build/demo")
    sys.exit(main(arguments.parse_args().folder))
