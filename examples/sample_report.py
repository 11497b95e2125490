"""Write reports/sample: the demo's network, with one weight of one part scaled by 1.1.

The README's screenshot of it needs Chromium and the dev extra.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path

import onnx
from demo import PROFILE, residual_network
from onnx import numpy_helper
from playwright.sync_api import sync_playwright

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
    result = verify("model.onnx", "parts", report="reports/model")
    target.mkdir(parents=True, exist_ok=True)
    for name in ("report.html", "report.json", "tensors.csv"):
        written = (result.report / name).read_bytes()
        (target / name).write_bytes(written.replace(result.run["folder"].encode(), b"~/demo"))

with sync_playwright() as driver:
    page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page(device_scale_factor=1.5)
    page.set_viewport_size({"width": 1120, "height": 800})
    page.goto((target / "report.html").as_uri())
    plan = page.locator("#plan-section").bounding_box()
    clip = {"x": 0, "y": 0, "width": 1120, "height": plan["y"] + plan["height"] + 24}
    page.screenshot(path=target / "report.png", full_page=True, clip=clip)
