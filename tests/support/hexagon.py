"""Run parts on Qualcomm's simulator with plain onnxruntime, and with fallback to the CPU forbidden."""

from functools import cache

import onnxruntime as ort

from tests.support.judge import run_chain_with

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
    return run_chain_with(npu_session, samples, folder)
