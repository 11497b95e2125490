"""Judge parts with plain onnxruntime and onnx, so that the verifier is not the partitioner's only judge."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from partitioner import merge, partition
from tests.support.models import noise, save
from verifier import verify


def session(model):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(
        model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, options
    )


def run_session(loaded, values):
    """Run it on those of `values` that it takes, and return its outputs by name."""
    declared = [item.name for item in (*loaded.get_inputs(), *loaded.get_overridable_initializers())]
    results = loaded.run(None, {name: values[name] for name in declared if name in values})
    return dict(zip((item.name for item in loaded.get_outputs()), results, strict=True))


def run_plain(model, values):
    return run_session(session(model), values)


def devices_by_file(folder):
    parts = json.loads(Path(folder, "manifest.json").read_text())["parts"]
    return {Path(folder, part["file"]): part["device"] for part in parts}


def part_files(folder):
    return list(devices_by_file(folder))


def run_files(files, feeds):
    """Run them in turn, and return every value."""
    values = dict(feeds)
    for file in files:
        values |= run_plain(file, values)
    return values


def run_chain(feeds, folder="parts"):
    return run_files(part_files(folder), feeds)


def run_chain_with(load, samples, folder="parts"):
    """Return each sample's values. `load` makes the sessions for every device but the CPU."""
    results = [dict(sample) for sample in samples]
    for file, device in devices_by_file(folder).items():
        loaded = (session if device == "cpu" else load)(str(file))
        for values in results:
            values |= run_session(loaded, values)
    return results


def sqnr(got, expected):
    if got.shape != expected.shape:
        return -np.inf
    signal, noise = (
        np.sum(np.square(each, dtype=float)) for each in (expected, got.astype(float) - expected)
    )
    return 10 * np.log10(signal / noise) if noise else np.inf


def least_sqnr_with(load, samples):
    """Compare the `y` of ./parts with that of model.onnx."""
    pairs = zip(run_chain_with(load, samples), samples, strict=True)
    return min(sqnr(got["y"], run_plain("model.onnx", sample)["y"]) for got, sample in pairs)


def assert_chain_equals_source(source, folder, feeds):
    values = run_chain(feeds, folder)
    for name, expected in run_plain(source, feeds).items():
        np.testing.assert_equal(values[name], expected, err_msg=name)


def float_feeds(source, size=3):
    inputs = session(source).get_inputs()
    return {i.name: noise(i.name, [dim if isinstance(dim, int) else size for dim in i.shape]) for i in inputs}


def shape_of(value):
    tensor = value.type.tensor_type
    return (
        [dim.dim_param or (dim.dim_value if dim.HasField("dim_value") else None) for dim in tensor.shape.dim]
        if tensor.HasField("shape")
        else None
    )


@dataclass
class PartView:
    proto: onnx.ModelProto

    def __post_init__(self):
        graph = self.proto.graph
        self.inputs = {value.name: value for value in graph.input}
        self.outputs = {value.name: value for value in graph.output}
        self.weights = {tensor.name for tensor in graph.initializer}
        self.ops = [node.op_type for node in graph.node]
        self.functions = {function.name for function in self.proto.functions}


def views(folder="parts"):
    return [PartView(onnx.load(file)) for file in part_files(folder)]


def split(model, cuts=None, *, feeds=None, plain=True, checked=True, **options):
    """Split into ./parts, and demand an exact result from the verifier and from plain onnxruntime."""
    source = save(model) if isinstance(model, onnx.ModelProto) else model
    partition(source, "parts", cuts=cuts, force=True, **options)
    result = verify(source, "parts")
    assert (result.verdict, result.structure) == ("exact", "identical")
    if plain:
        assert_chain_equals_source(source, "parts", feeds or float_feeds(source))
    for file in part_files("parts") if checked else ():
        onnx.checker.check_model(file)
    parts = views()
    assert cuts is None or len(parts) == len(cuts) + 1
    return parts


def assert_merges_again(feeds, source="model.onnx", **options):
    """Merge ./parts, and demand the source back, from the verifier and from plain onnxruntime."""
    merge("parts", "merged.onnx")
    result = verify(source, "merged.onnx", **options)
    assert (result.verdict, result.structure) == ("exact", "identical")
    np.testing.assert_equal(run_plain("merged.onnx", feeds), run_plain(source, feeds))
