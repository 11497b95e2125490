"""aimet_search.py MODEL SAMPLES: print the seconds that aimet-onnx's Lite mixed precision takes.

It runs in aimet's own environment. It calibrates, ranks the layers on one sample, raises a tenth of them to
16 bits, and calibrates again. The user's own search for the right share is not counted.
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

path, folder = sys.argv[1:]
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
flip_layers_to_higher_precision(simulation, ranking, 10, (aimet_onnx.int8, aimet_onnx.int16))
simulation.compute_encodings(samples)
print(time.perf_counter() - started)
