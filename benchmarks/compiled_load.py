"""python -m benchmarks.compiled_load [MODEL ...]: time the loading of compiled parts on QNN's simulator.

Plain onnxruntime loads each model's NPU part and then its compiled form, in turn, and runs both. It exits 1
if their values differ.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np

from partitioner import partition
from tests.support.hexagon import QNN, npu_session
from tests.support.real_models import real_model

ROUNDS = 3
SHAPES = {
    "yolo": {"images": (1, 3, 320, 320)},
    "minilm": dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], (1, 16)),
    "resnet50": {"pixel_values": (1, 3, 224, 224)},
}


def timed_load(path):
    started = time.perf_counter()
    session = npu_session(path)
    return time.perf_counter() - started, session


def main():
    print("| Model | Plain, s | Compiled, s | Ratio | Same bits |\n|---|--:|--:|--:|---|")
    random, differing = np.random.default_rng(0), []
    for name in sys.argv[1:] or SHAPES:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "parts")
            options = {"provider": QNN, "shape": SHAPES[name], "rewrite": True, "compile": True}
            part = max(partition(real_model(name), folder, **options).parts, key=lambda each: each.nodes)
            files, seconds, sessions = (part.file, part.compiled[0].file), {}, {}
            for file in files * ROUNDS:
                taken, sessions[file] = timed_load(folder / file)
                seconds.setdefault(file, []).append(taken)
            feeds = {each.name: random.uniform(0, 2, each.shape).astype(each.dtype) for each in part.inputs}
            is_same = all(map(np.array_equal, *(sessions[file].run(None, feeds) for file in files)))
        plain, compiled = (statistics.median(seconds[file]) for file in files)
        differing += [] if is_same else [name]
        row = name, f"{plain:.2f}", f"{compiled:.2f}", f"{plain / compiled:.0f}", "yes" if is_same else "no"
        print(f"| {' | '.join(row)} |", flush=True)
    sys.exit(f"The values differ on {', '.join(differing)}" if differing else 0)


if __name__ == "__main__":
    main()
