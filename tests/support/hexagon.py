"""Run parts on Qualcomm's simulator with plain onnxruntime, and with fallback to the CPU forbidden."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime as ort

from tests.support.judge import session

QNN = "npu=QNN:soc_model=43"


@cache
def _devices():
    import onnxruntime_qnn as plugin

    def listed():
        return [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()]

    if not listed():
        ort.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
    return listed(), plugin.get_qnn_htp_path()


def npu_session(path, entries=None):
    devices, backend = _devices()
    options = ort.SessionOptions()
    options.log_severity_level = 4
    for key, value in ({"session.disable_cpu_ep_fallback": "1"} | (entries or {})).items():
        options.add_session_config_entry(key, value)
    settings = {"backend_path": backend, "soc_model": "43", "offload_graph_io_quantization": "0"}
    options.add_provider_for_devices(devices, settings)
    return ort.InferenceSession(str(path), options, enable_fallback=0)


def run_on_devices(folder, samples):
    """Return each sample's values after the last part."""
    results = [dict(sample) for sample in samples]
    for part in json.loads(Path(folder, "manifest.json").read_text())["parts"]:
        loaded = (session if part["device"] == "cpu" else npu_session)(str(Path(folder, part["file"])))
        for values in results:
            made = loaded.run(None, {item.name: values[item.name] for item in loaded.get_inputs()})
            values.update(zip((item.name for item in loaded.get_outputs()), made, strict=True))
    return results


def sqnr(got, expected):
    if got.shape != expected.shape:
        return -np.inf
    signal, noise = (
        np.sum(np.square(each, dtype=float)) for each in (expected, got.astype(float) - expected)
    )
    return 10 * np.log10(signal / noise) if noise else np.inf
