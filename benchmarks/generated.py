"""Models of a chosen size."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def _save(path, nodes, weights, last, width):
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width])] for name in ("x", last)
    ]
    graph = helper.make_graph(nodes, "generated", *ends, weights)
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)]), path)
    return path


def residual(path, nodes):
    """Blocks of MatMul, Relu, Mul and Add. Ten of them use Tanh instead, which no NPU here runs."""
    rng = np.random.default_rng(0)
    body, weights, current = [], [numpy_helper.from_array(np.float32(1e-3), "step")], "x"
    for block in range(nodes // 4):
        weights.append(numpy_helper.from_array(rng.normal(0, 0.25, (16, 16)).astype(np.float32), f"w{block}"))
        activation = "Relu" if (block + 1) % (nodes // 4 // 10) else "Tanh"
        body += [
            helper.make_node("MatMul", [current, f"w{block}"], [f"a{block}"], f"matmul{block}"),
            helper.make_node(activation, [f"a{block}"], [f"b{block}"], f"activation{block}"),
            helper.make_node("Mul", [f"b{block}", "step"], [f"c{block}"], f"scale{block}"),
            helper.make_node("Add", [f"c{block}", current], [f"out{block}"], f"add{block}"),
        ]
        current = f"out{block}"
    return _save(path, body, weights, current, 16)


def weight_chain(path, length):
    """Each step derives a weight from the one before it, and adds that to the data."""
    body, current = [], "x"
    for step in range(length):
        body.append(helper.make_node("Neg", [f"w{step}"], [f"w{step + 1}"]))
        body.append(helper.make_node("Add", [current, f"w{step + 1}"], [current := f"out{step}"]))
    return _save(path, body, [numpy_helper.from_array(np.ones(16, np.float32), "w0")], current, 16)


def nested_loops(path, depth):
    """Each Loop adds a row to its state, and hands that to the next Loop inside it."""

    def loop(level, start, result):
        counter, go, state, grown, last = (f"{name}{level}" for name in ("i", "go", "state", "grown", "last"))
        nodes = [
            helper.make_node("Identity", [go], [f"{go}_on"]),
            helper.make_node("Concat", [state, "row"], [grown], axis=0),
            loop(level + 1, grown, last) if level < depth else helper.make_node("Neg", [grown], [last]),
        ]
        value = helper.make_tensor_value_info
        inputs = [value(counter, TensorProto.INT64, []), value(go, TensorProto.BOOL, [])]
        outputs = [value(f"{go}_on", TensorProto.BOOL, []), value(last, TensorProto.FLOAT, [None, 16])]
        body = helper.make_graph(nodes, last, [*inputs, value(state, TensorProto.FLOAT, [None, 16])], outputs)
        return helper.make_node("Loop", ["once", "", start], [result], body=body)

    row, once = np.ones((1, 16), np.float32), np.int64(1)
    weights = [numpy_helper.from_array(row, "row"), numpy_helper.from_array(once, "once")]
    nodes = [loop(1, "x", "looped"), helper.make_node("ReduceMax", ["looped"], ["peak"], keepdims=0)]
    return _save(path, [*nodes, helper.make_node("Mul", ["x", "peak"], ["y"])], weights, "y", 16)


def heavy(path):
    """Dense layers with 3.2 GB of external data."""
    layers, width = 48, 4096
    rng = np.random.default_rng(0)
    body, weights, current = [], [], "x"
    with open(f"{path}.data", "wb") as data:
        for layer in range(layers):
            weight = TensorProto(name=f"w{layer}", data_type=TensorProto.FLOAT, dims=[width, width])
            weight.data_location = TensorProto.EXTERNAL
            for key, value in (
                ("location", f"{path.name}.data"),
                ("offset", data.tell()),
                ("length", 4 * width**2),
            ):
                weight.external_data.add(key=key, value=str(value))
            data.write((rng.standard_normal((width, width), np.float32) * np.float32(1.5 / width**0.5)).data)
            weights.append(weight)
            body.append(helper.make_node("MatMul", [current, weight.name], [f"a{layer}"]))
            body.append(helper.make_node("Tanh", [f"a{layer}"], [current := f"out{layer}"]))
    return _save(path, body, weights, current, width)


def chain(path, nodes):
    """Small nodes in a row, with one weight between them all."""
    body, current = [], "x"
    for step in range(nodes):
        op, operands = (("Add", ["bias"]), ("Relu", []), ("Mul", ["bias"]), ("Tanh", []))[step % 4]
        body.append(helper.make_node(op, [current, *operands], [current := f"out{step}"], f"node{step}"))
    return _save(path, body, [numpy_helper.from_array(np.full(16, 0.5, np.float32), "bias")], current, 16)
