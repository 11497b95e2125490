"""python -m benchmarks.layers: `verify --layers` against brute force, and beside onnxruntime's own tool.

Brute force converts one layer at a time, and runs the result in plain onnxruntime.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import qdq_loss_debug

from benchmarks import realistic
from benchmarks.campaign.conversions import with_initializers
from tests.support.calibration import Feeds
from tests.support.judge import session
from tests.support.models import build, int8_rounded, normal
from tests.support.real_models import real_model
from verifier import verify

PRODUCTS = ("Conv", "MatMul", "Gemm")


def weighted(model):
    names = {tensor.name for tensor in model.graph.initializer}
    return [node for node in model.graph.node if node.op_type in PRODUCTS and node.input[1] in names]


def rounded(source, samples, nodes, target):
    model = onnx.load(source)
    names = {node.input[1] for node in weighted(model) if node.name in nodes}
    for tensor in (tensor for tensor in model.graph.initializer if tensor.name in names):
        tensor.CopyFrom(numpy_helper.from_array(int8_rounded(numpy_helper.to_array(tensor)), tensor.name))
    onnx.save(model, target)


def qdq(source, samples, nodes, target):
    cache = source.with_suffix(".ranges.json")  # calibrate once, for all the copies
    options = {"op_types_to_quantize": list(PRODUCTS), "calibration_cache_path": cache}
    quantization.quantize_static(source, target, Feeds(samples), nodes_to_quantize=nodes, **options)


def outputs(path, samples):
    loaded = session(str(path))
    return np.concatenate([loaded.run(None, sample)[0].ravel() for sample in samples]).astype(float)


def timed(work):
    started = time.perf_counter()
    result = work()
    return result, time.perf_counter() - started


def peers_errors(source, converted, samples):
    saved = []
    for path in (source, converted):
        watched = path.with_suffix(".watched.onnx")
        qdq_loss_debug.modify_model_output_intermediate_tensors(path, watched)
        saved.append(qdq_loss_debug.collect_activations(str(watched), Feeds(samples)))
    return qdq_loss_debug.compute_activation_error(
        qdq_loss_debug.create_activation_matching(saved[1], saved[0])
    )


def compare(name, convert, folder):
    source, converted, alone = (folder / f"{stem}.onnx" for stem in (name, "converted", "alone"))
    model, samples = with_initializers(onnx.load(real_model(name))), getattr(realistic, name)()[:3]
    onnx.save(model, source)
    nodes = [node.name for node in weighted(model)]
    convert(source, samples, nodes, converted)
    result, seconds = timed(lambda: verify(source, converted, inputs=samples, layers=True, exact=True))
    peers = timed(lambda: peers_errors(source, converted, samples))[1] if convert is qdq else None
    expected, noise = outputs(source, samples), {}
    for node in nodes:
        convert(source, samples, [node], alone)
        noise[node] = np.sum((outputs(alone, samples) - expected) ** 2)
    ranking = [row.node for row in result.layers.rows]
    places = [ranking.index(node) + 1 for node in sorted(noise, key=noise.get, reverse=True)[:3]]
    cells = [
        name,
        convert.__name__,
        len(nodes),
        str(places)[1:-1],
        f"{seconds:.1f}",
        f"{peers:.1f}" if peers else "",
    ]
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def seconds_for_a_chain(layers, folder):
    """Time the ranking of a chain of small products, in which each layer's effect takes a run of the rest."""
    body = " ".join(f"a{at} = MatMul(t{at}, k{at})  t{at + 1} = Tanh(a{at})" for at in range(layers))
    weights = {f"k{at}": np.linalg.qr(normal(32, 32, seed=at))[0] for at in range(layers)}
    model = build(body, f"(float[8,32] t0) => (float[8,32] t{layers})", **weights)
    source, converted = folder / f"chain{layers}.onnx", folder / "converted.onnx"
    samples = [{"t0": normal(8, 32, seed=seed)} for seed in range(3)]
    onnx.save(model, source)
    qdq(source, samples, [node.name for node in weighted(model)], converted)
    return timed(lambda: verify(source, converted, inputs=samples, layers=True, exact=True))[1]


def main():
    print("| Model | Copy | Layers | Our places for the costliest three | Seconds | `qdq_loss_debug` |")
    print("|---|---|--:|---|--:|--:|")
    for name in sys.argv[1:] or ["resnet50", "minilm", "ocr_det"]:
        with tempfile.TemporaryDirectory() as scratch:
            for convert in (rounded, qdq):
                compare(name, convert, Path(scratch))
    with tempfile.TemporaryDirectory() as scratch:
        few, many = (seconds_for_a_chain(layers, Path(scratch)) for layers in (30, 300))
    print(f"\n30 products take {few:.1f} s, and 300 take {many / few:.1f} times as long.")


if __name__ == "__main__":
    main()
