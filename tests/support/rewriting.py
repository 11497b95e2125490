"""Try one rule by itself, or `--rewrite` as a whole, with plain onnxruntime as the judge."""

import json
from pathlib import Path

import numpy as np
import onnx

from onnx_seam.backends.adapter import as_file
from onnx_seam.backends.base import BackendChoice
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.reader import load_model
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.option_groups import SizeOptions
from partitioner import partition
from tests.support.judge import float_feeds, run_chain, run_plain, views
from tests.support.models import save
from verifier import verify


def assert_close(found, expected, tolerance, name):
    """The oldest NumPy that is supported has no `strict`, so the shape and the dtype are compared here."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), name
    np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=name)


def typed(model):
    return TypedGraph.of(Graph(load_model(model)), SizeOptions(), BackendChoice())


def proto_of(result):
    scratch = Scratch()
    as_file(result.graph.model).write(scratch.folder)
    return onnx.load(scratch.path("model.onnx"))


def ops_of(model):
    return " ".join(node.op_type for node in model.graph.node if node.op_type != "Constant")


def wide_feeds(model):
    """From -8 to 8, which passes both bends of every activation here."""
    return {name: value * 8 for name, value in float_feeds(model).items()}


def assert_same_values(source, result, feeds=None, tolerance=2e-5):
    """Every tensor that kept its name must have kept its value."""
    made = [{name for node in side.graph.node for name in node.output} for side in (source, result)]
    values = []
    for side in (source, result):
        exposed = onnx.ModelProto.FromString(side.SerializeToString())
        inner = (made[0] & made[1]) - {"", *(value.name for value in side.graph.output)}
        exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
        values.append(run_plain(exposed, feeds or wide_feeds(source)))
    assert values[0].keys() == values[1].keys()
    for name, expected in values[0].items():
        assert_close(values[1][name], expected, tolerance, name)


def windows_of(model):
    """Return every (kernel, stride, dilation) with which a node slides along an axis."""
    found = set()
    for node in model.graph.node:
        lists = {item.name: item.ints for item in node.attribute}
        ones = [1] * len(kernel := lists.get("kernel_shape", ()))
        found.update(zip(kernel, lists.get("strides", ones), lists.get("dilations", ones), strict=True))
    return found


def forms(rule, model, feeds=None, tolerance=2e-5):
    """Return the ops of each of the rule's `results`."""
    return list(dict.fromkeys(map(ops_of, results(rule, model, feeds, tolerance))))


def results(rule, model, feeds=None, tolerance=2e-5):
    """Return the model that results from each way in which the rule fits. Each must equal the source."""
    from partitioner.passes.builder import op_name
    from partitioner.passes.context import RewriteContext
    from partitioner.passes.edits import apply_edits
    from partitioner.passes.rules import RULES

    assert rule in {each.name for each in RULES}
    feeds = feeds or wide_feeds(model)
    run_plain(model, feeds)  # a near miss proves nothing unless it is a model that runs
    context, found = RewriteContext(typed(model), (), Scratch()), []
    for each in (each for each in RULES if each.name == rule):
        for index in (index for index, node in context.nodes.items() if each.is_tried_at(op_name(node))):
            if edit := each.safe_edit_at(context, index):
                result = proto_of(apply_edits(context.typed, [edit], context.scratch).after)
                assert_same_values(model, result, feeds, tolerance)
                found.append(result)
    return found


def rewrite(model, ops=None, *, profile=None, feeds=None, tolerance=2e-5, **options):
    """Split into ./parts with --rewrite. The verifier and plain onnxruntime must agree with the source."""
    if profile is not None:
        Path("npu.toml").write_text(profile)
        options["devices"] = "npu.toml"
    source = save(model)
    manifest = partition(source, rewrite=True, force=True, ops=ops and {"npu": ops.split()}, **options)
    assert json.loads(Path("parts/manifest.json").read_text())["rewrites"] == manifest.to_dict()["rewrites"]
    result = verify(source, "parts")
    assert result.passed
    assert [warning for warning in result.warnings if "differs" in warning] == []
    feeds = feeds or wide_feeds(model)
    values = run_chain(feeds)
    for name, expected in run_plain(model, feeds).items():
        assert_close(values[name], expected, tolerance, name)
    return manifest


def plan_of(manifest):
    """Write the parts as ["npu: Relu Mul", "cpu: Erf"]."""
    pairs = zip(manifest.parts, views(), strict=True)
    return [f"{part.device}: {ops_of(view.proto)}" for part, view in pairs]


def rules_of(manifest):
    return [record.rule for record in manifest.rewrites if record.applied]


def reasons_of(manifest):
    return {record.rule: record.reason for record in manifest.rewrites if not record.applied}
