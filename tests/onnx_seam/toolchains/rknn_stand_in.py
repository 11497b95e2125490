"""Stands in for rknn-toolkit2 and rknn-toolkit-lite2, with the habits that were seen in the first.

`test_rknn.py` runs the same tests on the real toolkit, which shows that these are its habits.
"""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

TRACE = "Traceback (most recent call last):\n"
ON_ITS_CPU = {"Sin", "Exp", "Greater"}


class RKNNLite:
    def load_rknn(self, path):
        self._session = onnxruntime.InferenceSession(Path(path).read_bytes())
        return 0

    def init_runtime(self, target=None):
        assert target is None, "it would look for a board"
        return 0

    def inference(self, inputs, data_format=None):
        feeds = {}
        for at, (declared, value) in enumerate(zip(self._session.get_inputs(), inputs, strict=True)):
            if not declared.shape:
                raise ValueError(f"{TRACE}IndexError: list index out of range")
            is_last = value.ndim == 4 and (data_format is None or data_format[at] == "nhwc")
            feeds[declared.name] = value.transpose(0, 3, 1, 2) if is_last else value
        made = self._session.run(None, feeds)
        return [
            np.atleast_1d(np.float32(np.float16(each)) if each.dtype.kind == "f" else each) for each in made
        ]

    def release(self):
        pass


class RKNN(RKNNLite):
    def __init__(self, verbose=False):
        self._is_verbose = verbose

    def config(self, target_platform):
        if target_platform not in ("rk3588", "rk3576", "rv1106"):
            raise ValueError(f"{TRACE}ValueError: Invalid target_platform {target_platform!r}!")
        self._chip = target_platform
        return 0

    def load_onnx(self, model):
        self._model = onnx.load(model)
        if self._model.opset_import[0].version > 19 or self._model.ir_version > 11:
            raise ValueError("Unsupport onnx opset")
        return self.load_rknn(model)

    def build(self, do_quantization=True):
        assert not do_quantization
        onnx.save(self._model, "check0_base_optimize.onnx")
        if not self._model.graph.input:
            raise ValueError(f"{TRACE}ValueError: All outputs of model are constants")
        if self._chip == "rv1106" and "QuantizeLinear" not in {
            node.op_type for node in self._model.graph.node
        }:
            os.write(
                2,
                b"\x1b[1;31mE\x1b[0m build: Current chip not support do_quantization = False!\n",
            )
            return -1
        lines = ["   Network Layer Information Table"]
        is_quantized = any(node.op_type == "DequantizeLinear" for node in self._model.graph.node)
        dtype = "INT8" if is_quantized else "FLOAT16"
        for at, node in enumerate(self._model.graph.node):
            if node.op_type == "NonZero":
                raise ValueError(f"{TRACE}ValueError: The input 0 of NonZero need to be constant!")
            target = "CPU" if node.op_type in ON_ITS_CPU else "NPU"
            lines.append(
                f"{at}  {node.op_type} {dtype} {target} (4) (4) 5/7/100 1 {node.op_type}:{node.name}_2fused  "
            )
        if self._is_verbose:
            os.write(1, "".join(f"D RKNN: [06:23:12.638] {line}\n" for line in lines).encode())
        return 0

    def export_rknn(self, path):
        onnx.save(self._model, "check.onnx")
        shutil.copyfile("check.onnx", path)
        return 0
