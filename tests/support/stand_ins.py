"""Fake backends that misbehave as accelerators do, but quickly and always alike."""

import os
import signal
import time
from types import SimpleNamespace
from zlib import crc32

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.support.judge import devices_by_file, session

FAILING, HALF, SLOPPY, FUSING = (
    f"npu={__name__}:{name}" for name in ("FailingBackend", "Half", "Sloppy", "Fusing")
)


class FailingBackend:
    """It cannot compile a Pow that feeds a Tanh. `provider` says whether it then fails, crashes or hangs."""

    def __init__(self, provider="fails"):
        self._failure_mode = provider

    def load(self, path):
        graph = onnx.load(path).graph
        with open("loads.log", "a") as log:
            print(len(graph.node), file=log)
        powers = {node.output[0] for node in graph.node if node.op_type == "Pow"}
        if any(node.op_type == "Tanh" and node.input[0] in powers for node in graph.node):
            print("a native log line", flush=True)
            if self._failure_mode == "crashes":
                os.kill(os.getpid(), signal.SIGKILL)
            if self._failure_mode == "hangs":
                time.sleep(1000)
            raise RuntimeError("error 1002: tiling failed")
        return session(path)


class _Altering:
    """A backend that passes each node's result through the nodes that its `after` yields."""

    def load(self, path):
        model = onnx.shape_inference.infer_shapes(onnx.load(path))
        graph, nodes = model.graph, []
        dtypes = {item.name: item.type.tensor_type.elem_type for item in (*graph.value_info, *graph.output)}
        for node in graph.node:
            nodes.append(node)
            name = node.output[0]
            steps = list(self.after(name, dtypes.get(name)))
            names = [*(f"{name}/{at}" for at in range(len(steps))), name]
            node.output[0] = names[0]
            for at, (op, operands, attributes) in enumerate(steps):
                weights = [f"{names[at]}/{position}" for position in range(len(operands))]
                graph.initializer.extend(map(numpy_helper.from_array, map(np.float32, operands), weights))
                nodes.append(helper.make_node(op, [names[at], *weights], [names[at + 1]], **attributes))
        graph.CopyFrom(helper.make_graph(nodes, "altered", graph.input, graph.output, graph.initializer))
        return session(model)


class Half(_Altering):
    """It saturates floats at float16's limit, and wraps integers at int32's."""

    def after(self, name, dtype):
        if dtype == TensorProto.FLOAT:
            yield "Clip", [-65504, 65504], {}
        if dtype == TensorProto.INT64:
            yield from (("Cast", [], {"to": to}) for to in (TensorProto.INT32, dtype))


class Sloppy(_Altering):
    """The tensors that are named as options come out too large by that share."""

    def __init__(self, provider=None, **errors):
        self._errors = errors

    def after(self, name, dtype):
        if name in self._errors:
            yield "Mul", [1 + float(self._errors[name])], {}


class Fusing:
    """It fuses a Sin that feeds an Abs that feeds a Neg, and the result is a tenth too large."""

    def load(self, path):
        nodes = onnx.load(path).graph.node
        with open("loads.log", "a") as log:
            print(len(nodes), file=log)
        made = {node.output[0] for node in nodes if node.op_type == "Sin"}
        for op in ("Abs", "Neg"):
            made = {node.output[0] for node in nodes if node.op_type == op and node.input[0] in made}
        return Sloppy(**dict.fromkeys(made, 0.1)).load(path)


class CompileOnly:
    """A cross compiler: it loads any model, and has nothing to run it on."""

    def load(self, path):
        with open("loads.log", "a") as log:
            print(path, file=log)
        return self

    def run(self, names, feeds):
        raise RuntimeError("no device is attached")


class Stalling:
    """It loads anything, and cannot run a Sin that feeds a Neg. `provider` says how, or on which values."""

    def __init__(self, provider="fails"):
        self._mode = provider

    def load(self, path):
        nodes, inner = onnx.load(path).graph.node, session(path)
        sines = {node.output[0] for node in nodes if node.op_type == "Sin"}
        has_pair = any(node.op_type == "Neg" and node.input[0] in sines for node in nodes)

        def run(names, feeds):
            if has_pair and self._mode == "crashes":
                os.kill(os.getpid(), signal.SIGKILL)
            if has_pair and (self._mode == "fails" or max(value.max() for value in feeds.values()) > 50):
                raise RuntimeError("error 7: the queue stalled")
            return inner.run(names, feeds)

        return SimpleNamespace(run=run)


class Recording:
    """It computes as the CPU does, and logs a hash of the inputs of each run."""

    def load(self, path):
        inner = session(path)

        def run(names, feeds):
            with open("runs.log", "a") as log:
                print(*(f"{feeds[k].shape}{crc32(feeds[k].tobytes())}" for k in sorted(feeds)), file=log)
            return inner.run(names, feeds)

        return SimpleNamespace(run=run)


def made_on(device):
    """Return the tensors that the device's parts make."""
    graphs = (onnx.load(file).graph for file, own in devices_by_file("parts").items() if own == device)
    return {name for graph in graphs for node in graph.node for name in node.output}
