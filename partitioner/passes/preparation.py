"""Prepare a graph for `--precision`: an opset with per-channel scales, and masks that can be rounded."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
from onnx import AttributeProto, TensorProto, inliner, numpy_helper

from onnx_seam.backends.runner import Runner
from onnx_seam.chain.manifest import Rewrite
from onnx_seam.compare.runs import Candidate, Reference, Runtime, without_inner_shapes
from onnx_seam.compare.thresholds import MASKING_GAP, MIN_FILLER
from onnx_seam.data.mask_values import MASKED_OUT
from onnx_seam.graph import protos
from onnx_seam.graph.editing import remove_named
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import COPIES, DATA_MOVEMENT
from onnx_seam.graph.quantization import QUANTIZING_OPS
from onnx_seam.graph.tensors import Array, Values
from onnx_seam.shapes.inference import mentions_half_precision
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Kind, Message
from partitioner.opsets.raising import raise_opset
from partitioner.opsets.steps import OpsetError
from partitioner.passes.check import USUAL, as_one_part, first_mismatch
from partitioner.passes.edits import RewriteReport, record_of_raising
from partitioner.planning.devices.profile import Profile
from partitioner.precision.formats import FP32, PER_CHANNEL_OPSET

SHRINK_FILLER = "shrink_mask_filler"
_CARRYING_A_MASK = DATA_MOVEMENT | COPIES | frozenset("Add Sub Mul Where Min Max Trilu ScatterND".split())
_CHECKED_SAMPLES = 8
_SPREAD_ROOM = 1.25  # for scores that lie further apart than any in the samples


class Preparation(Kind):
    """What was done to a graph so that it can be rounded, and what its limit is measured against."""

    INLINED = "Inlined the model's local functions, so that each of their nodes can have a precision."
    OPSET_RAISED = "Raised the opset from {old} to {new}, for a scale in each channel of a weight."
    FILLER = "Shrank the attention mask's filler from {old:.3g} to {new:g}."
    FILLER_KEPT = "Did not shrink the attention mask's filler: {reason}."
    NOT_FLOAT32 = (
        "{model} is already {what}, so its accuracy is measured against that, and not against a float32 "
        "model. Only its float32 nodes are given a precision"
    )


def prepare(
    typed: TypedGraph, profile: Profile, samples: Sequence[Values]
) -> tuple[TypedGraph, RewriteReport]:
    """Return an equivalent graph that suits the devices' precisions, and what was done."""
    report, source = RewriteReport(), typed.source
    is_quantized = not QUANTIZING_OPS.isdisjoint(
        node.op_type for node in protos.all_nodes(source.model.proto)
    )
    if is_quantized or mentions_half_precision(source.model.proto):
        what = "quantised" if is_quantized else "partly in half precision"
        report.warnings.append(Preparation.NOT_FLOAT32(model=source.model.name, what=what))
    if profile.precisions - {FP32} and typed.graph.model.proto.functions:
        model = typed.graph.model
        typed = typed.rewritten(model.with_proto(inliner.inline_local_functions(model.proto)))
        report.notes.append(Preparation.INLINED())
    if profile.quantizes:
        typed = _with_per_channel_opset(typed, report)
    if profile.precisions - {FP32}:
        typed = _with_small_fillers(typed, samples[:_CHECKED_SAMPLES], report, is_measured=profile.quantizes)
    return typed, report


def _with_per_channel_opset(typed: TypedGraph, report: RewriteReport) -> TypedGraph:
    graph = typed.graph
    if (old := protos.opset_of(graph.model.proto)) >= PER_CHANNEL_OPSET:
        return typed
    proto = protos.copied(graph.model.proto)
    try:
        replaced = raise_opset(proto, PER_CHANNEL_OPSET, typed.types)
    except OpsetError as error:
        raise SeamError(
            f"integer precisions need opset {PER_CHANNEL_OPSET}, "
            f"which {graph.model.name} cannot be raised to: {error}",
            f"Export it again, in opset {PER_CHANNEL_OPSET} or later.",
        ) from error
    # Before IR 4 every weight is listed as an input. From then on, that would let a caller override it.
    remove_named(proto.graph.input, graph.weights.keys() - graph.defaults.keys())
    report.records.append(record_of_raising(graph, replaced))
    report.notes.append(Preparation.OPSET_RAISED(old=old, new=PER_CHANNEL_OPSET))
    return typed.rewritten(graph.model.with_proto(proto))


def _with_small_fillers(
    typed: TypedGraph, samples: Sequence[Values], report: RewriteReport, *, is_measured: bool
) -> TypedGraph:
    """Replace a filler such as -3.4e38, which no quantiser or float16 can hold, by one that still masks."""
    graph = typed.graph
    softmaxes = (graph.reads[at][0] for at in graph.live if graph.op_types[at] == "Softmax")
    fillers = {scores: found for scores in softmaxes if (found := dict(_fillers_in(graph, scores)))}
    constants = {name: value for found in fillers.values() for name, value in found.items()}
    if not constants:
        return typed
    runtime = Runtime.for_comparing(typed.source, typed.choice)
    size = (
        _masking_size(Runner(graph, runtime.backend, fillers), list(fillers), samples)
        if is_measured
        else -MASKED_OUT
    )
    largest = max(float(np.abs(value).max()) for value in constants.values())
    if size >= largest:
        return typed
    proto = protos.copied(graph.model.proto)
    holders = {tensor.name: tensor for tensor in proto.graph.initializer}
    for node in (node for node in proto.graph.node if protos.first_output(node) in constants):
        tensor = protos.constant_tensor(node) or protos.attribute(node, "value")
        del node.attribute[:]
        holders[node.output[0]] = node.attribute.add(name="value", type=AttributeProto.TENSOR, t=tensor).t
    for name, value in constants.items():
        shrunk = np.where(np.abs(value) >= MIN_FILLER, np.sign(value) * size, value).astype(np.float32)
        holders[name].CopyFrom(numpy_helper.from_array(shrunk, holders[name].name))
    after = typed.rewritten(graph.model.with_proto(proto))
    if why := _mismatch(typed, after, runtime, samples):
        report.records.append(Rewrite(SHRINK_FILLER, [], [], [], {}, applied=False, reason=why))
        report.notes.append(Preparation.FILLER_KEPT(reason=why))
        return typed
    report.records.append(Rewrite(SHRINK_FILLER, list(constants), [], [], {}))
    report.notes.append(Preparation.FILLER(old=-largest, new=-size))
    return after


def _fillers_in(graph: Graph, scores: str) -> Iterator[tuple[str, Array]]:
    """Yield the constants with huge values that are added to a Softmax's input, or put in its place."""
    pending, seen = [scores], {scores}
    for name in pending:
        node = graph.producer_node(name)
        is_filled = node is not None and node.op_type == "ConstantOfShape"
        tensor = protos.attribute(node, "value") if node and is_filled else graph.stored_weight(name)
        if isinstance(tensor, TensorProto) and tensor.data_type == TensorProto.FLOAT:
            if ((values := graph.model.array(tensor)).size and np.abs(values).max()) >= MIN_FILLER:
                yield name, values
        elif node is not None and node.op_type in _CARRYING_A_MASK:
            pending += (read for read in node.input if read and read not in seen)
            seen.update(node.input)


def _masking_size(runner: Runner, scores: list[str], samples: Sequence[Values]) -> float:
    """Return a filler's size that leaves the largest score well below the least."""
    spread = 0.0
    for number, sample in enumerate(samples):
        made = runner.run(sample, number)
        for real in (made[name][np.abs(made[name]) < MIN_FILLER / 2] for name in scores):
            spread = max(spread, float(real.max(initial=0) - real.min(initial=0)))
    return math.ceil(spread * _SPREAD_ROOM + MASKING_GAP)


def _mismatch(
    before: TypedGraph, after: TypedGraph, runtime: Runtime, samples: Sequence[Values]
) -> Message | None:
    whole = as_one_part(after, [])
    reference = Reference(without_inner_shapes(before.graph.model), runtime, [whole])
    runs = ((USUAL, reference.run(number, sample)) for number, sample in enumerate(samples))
    return first_mismatch(reference, Candidate(reference, [whole]), runs)
