"""aimet_search.py MODEL SAMPLES FOLDER: run aimet-onnx's Lite mixed precision, in its own environment.

It calibrates, and ranks the layers on one sample. Then it raises a tenth of them at a time to 16 bits.
After each round it saves its outputs on SAMPLES in FOLDER, and prints the file and the seconds so far.
"""

import os
import sys
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import aimet_onnx
import numpy as np
import onnx
import onnxruntime
from aimet_onnx.lite_mp import flip_layers_to_higher_precision
from aimet_onnx.utils import make_psnr_eval_fn

path, folder, results = sys.argv[1:]
started = time.perf_counter()
samples = [dict(np.load(file)) for file in sorted(Path(folder).iterdir())]
simulation = aimet_onnx.QuantizationSimModel(
    onnx.load(path),
    param_type=aimet_onnx.int8,
    activation_type=aimet_onnx.int8,
    config_file="htp_v73",
    dummy_input=samples[0],
)
simulation.compute_encodings(samples)
psnr = make_psnr_eval_fn(onnxruntime.InferenceSession(path), samples[:1], output_indices=0)
ranking = aimet_onnx.analyze_per_layer_sensitivity(simulation, psnr)
for percent in range(10, 101, 10):
    flip_layers_to_higher_precision(simulation, ranking, percent, (aimet_onnx.int8, aimet_onnx.int16))
    simulation.compute_encodings(samples)
    file = Path(results, f"{percent}.npy")
    np.save(file, [simulation.session.run(None, each)[0] for each in samples])
    print("round", file.name, time.perf_counter() - started, flush=True)
