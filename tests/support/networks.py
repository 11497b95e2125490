"""Small float networks with the features that make quantising hard, and samples for them."""

from collections import Counter

import numpy as np
import onnx

from tests.support.judge import part_files
from tests.support.models import build, noise


def samples(*shape, count=16, start=0):
    """They are bounded, as pixels are, so that none lies far beyond what the others calibrate for."""
    return [{"x": 2 * noise(str(seed), shape)} for seed in range(start, start + count)]


IMAGES, OTHER_IMAGES = samples(1, 4, 8, 8), samples(1, 4, 8, 8, start=100)
ROWS, OTHER_ROWS = samples(1, 8, 32), samples(1, 8, 32, start=100)
WIDE = "(float[1,8,32] x) => (float[1,8,32] y)"


def cnn(**options):
    """It has a SiLU, a depthwise Conv, a skip connection, a Concat and a transposed Conv."""
    body = """a = Conv<pads=[1,1,1,1]>(x, k1, b1)  s = Sigmoid(a)  m = Mul(a, s)
        d = Conv<pads=[1,1,1,1], group=8>(m, k2)  r = Relu(d)  t = Add(r, m)
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(t)  up = ConvTranspose<strides=[2,2]>(p, k3, b1)
        c = Concat<axis=1>(up, t)  f = Reshape(c, flat)  y = Gemm<transB=1>(f, k4, b4)"""
    large = np.float32([12, *[1] * 7]).reshape(-1, 1, 1, 1)
    weights = {"k1": noise("k1", (8, 4, 3, 3)) * large / 4, "k2": noise("k2", (8, 1, 3, 3)) / 3}
    weights |= {"k3": noise("k3", (8, 8, 2, 2)) / 3, "k4": noise("k4", (32, 1024)) / 30}
    return build(
        body, "(float[1,4,8,8] x) => (float[1,32] y)", b1=(8,), b4=(32,), flat=[1, -1], **weights, **options
    )


def with_outliers(size=60):
    """Two channels between its products are far larger than the others, and matter no more."""
    gains = np.float32([size, size, *[1] * 30])
    body = "a = MatMul(x, u)  g = LeakyRelu(a)  y = MatMul(g, v)"
    return build(body, WIDE, u=noise("u", (32, 32)) * gains, v=noise("v", (32, 32)) / gains[:, None])


def with_a_fragile_end():
    """Its last two nodes add and take away a number that 8 bits cannot hold beside the signal."""
    body = "a = MatMul(x, u)  r = Relu(a)  b = MatMul(r, v)  high = Add(b, far)  y = Sub(high, far)"
    return build(body, WIDE, u=(32, 32), v=noise("v", (32, 32)) / 8, far=np.full(32, 300, np.float32))


def attention(filler=-3.4e38):
    body = """q = MatMul(x, u)  k = MatMul(x, v)  kt = Transpose<perm=[0,2,1]>(k)  qk = MatMul(q, kt)
        hidden = Sub(one, mask)  bias = Mul(hidden, filler)  scores = Add(qk, bias)  p = Softmax(scores)
        y = MatMul(p, x)"""
    io = "(float[1,8,32] x, float[1,1,8] mask) => (float[1,8,32] y)"
    return build(body, io, u=noise("u", (32, 32)) / 6, v=noise("v", (32, 32)) / 6, one=1.0, filler=filler)


def masked(rows):
    return [
        each | {"mask": np.float32(np.arange(8) < 3 + at % 5)[None, None]} for at, each in enumerate(rows)
    ]


def precisions_in(folder="parts"):
    """Read each named node's precision from the files: by the type of what its first input is made from."""
    found = {}
    for model in (onnx.shape_inference.infer_shapes(onnx.load(file)) for file in part_files(folder)):
        graph = model.graph
        makers = {name: node for node in graph.node for name in node.output}
        types = {each.name: each.data_type for each in graph.initializer}
        types |= {each.name: each.type.tensor_type.elem_type for each in (*graph.value_info, *graph.input)}
        rounded = {node.input[0] for node in graph.node if node.op_type == "QuantizeLinear"}
        for node in (node for node in graph.node if node.input):
            maker = makers.get(node.input[0])
            is_integer = (
                maker is not None and maker.op_type == "DequantizeLinear" and node.output[0] in rounded
            )
            dtype = types.get(maker.input[2] if is_integer else node.input[0])
            found[node.name] = {2: "w8a8", 4: "w8a16", 10: "fp16"}.get(dtype, "fp32")
    return found


def ops_in(folder="parts"):
    return Counter(node.op_type for file in part_files(folder) for node in onnx.load(file).graph.node)
