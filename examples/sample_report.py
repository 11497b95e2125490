"""Write reports/sample: the demo's network, with one weight of one part scaled by 1.1."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import onnx
from demo import PROFILE, residual_network
from onnx import numpy_helper

from partitioner import partition
from verifier import verify

target = Path(__file__).resolve().parents[1] / "reports" / "sample"
with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
    onnx.save(residual_network(), "model.onnx")
    partition("model.onnx", devices=PROFILE)
    part = onnx.load("parts/part_2_npu.onnx")
    (weight,) = part.graph.initializer
    weight.raw_data = (numpy_helper.to_array(weight) * 1.1).tobytes()
    onnx.save(part, "parts/part_2_npu.onnx")
    report = verify("model.onnx", "parts", report="reports/model").report
    target.mkdir(parents=True, exist_ok=True)
    shutil.copy(report / "report.html", target)
