"""python -m benchmarks.npu [CASE ...]: split real models for Qualcomm's NPU, and judge them on its simulator.

The judge is plain onnxruntime, with fallback to the CPU forbidden.
"""

import os
import resource
import sys
import tempfile
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx

from benchmarks import realistic
from partitioner import SeamError, partition
from tests.support.hexagon import QNN, run_on_devices
from tests.support.judge import run_plain, sqnr
from tests.support.real_models import real_model

PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm")
SAMPLES = 4


def minilm():
    samples = (realistic.tokens("Xenova/all-MiniLM-L6-v2", [text], 16) for text in realistic.SENTENCES)
    return [sample | {"token_type_ids": np.zeros_like(sample["input_ids"])} for sample in samples]


def gpt2():
    samples = (realistic.tokens("openai-community/gpt2", [text * 2], 16) for text in realistic.SENTENCES)
    return [sample | {"attention_mask": np.ones_like(sample["input_ids"])} for sample in samples]


CASES = {
    "resnet50": ("resnet50", realistic.resnet50, {"rewrite": True}),
    "resnet50_qdq": ("resnet50_qdq", realistic.resnet50, {"rewrite": True}),
    "minilm": ("minilm", minilm, {"rewrite": True}),
    "gpt2": ("gpt2", gpt2, {"rewrite": True}),
    "t5_encoder": ("t5_encoder", realistic.t5_encoder, {"rewrite": True, "min_sqnr": 45}),
    "t5_as_it_is": ("t5_encoder", realistic.t5_encoder, {"min_sqnr": 45}),
    "kokoro_20_db": ("kokoro", realistic.kokoro, {"rewrite": True, "min_sqnr": 20}),
}


def processor_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def products(path):
    return sum(node.op_type in PRODUCTS for node in onnx.load(path, load_external_data=False).graph.node)


def measure(name, samples, options, folder):
    source, shape = real_model(name), {key: value.shape for key, value in samples[0].items()}
    started, used = time.perf_counter(), processor_seconds()
    manifest = partition(source, folder, provider=QNN, shape=shape, inputs=samples, **options)
    seconds = f"{time.perf_counter() - started:.0f} ({processor_seconds() - used:.0f})"
    on_npu = [part for part in manifest.parts if part.device == "npu"]
    pairs = zip(run_on_devices(folder, samples), (run_plain(source, each) for each in samples), strict=True)
    least = min(sqnr(got[key], value) for got, expected in pairs for key, value in expected.items())
    taken, total = (sum(products(folder / p.file) for p in parts) for parts in (on_npu, manifest.parts))
    share = manifest.compute_shares["npu"]
    return (
        f"{len(manifest.parts)} ({len(on_npu)})",
        f"{share:.1%}",
        f"{taken} of {total}",
        f"{least:.1f}",
        seconds,
    )


def main():
    print("| Model | Limit | Parts (NPU) | Compute on NPU | Products on NPU | dB | Seconds (processor) |")
    for case in sys.argv[1:] or CASES:
        name, draw, options = CASES[case]
        with tempfile.TemporaryDirectory() as scratch:
            try:
                cells = measure(name, draw()[:SAMPLES], options, Path(scratch, "parts"))
            except SeamError as error:
                cells = [error.cause]
        print(f"| {case} | {options.get('min_sqnr', '')} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
