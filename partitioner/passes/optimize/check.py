"""Optimise parts, and keep each result only if it fits its device and computes what the part did."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version

from onnx import GraphProto, helper

from onnx_seam.backends.base import BackendChoice
from onnx_seam.backends.registry import create_backend
from onnx_seam.backends.runner import Runner
from onnx_seam.chain.manifest import FALLBACK_DEVICE, Optimization
from onnx_seam.chain.parts import Part, Stepper
from onnx_seam.compare.edge_cases import probes_like
from onnx_seam.compare.numerics import is_close, is_identical
from onnx_seam.graph import protos
from onnx_seam.graph.editing import constants_to_weights, make_node_names_unique, rename_tensors, unused_name
from onnx_seam.graph.index import Graph
from onnx_seam.graph.slicing import Slicer
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.tensors import Value, Values
from onnx_seam.shapes.inference import infer_types
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import RunError, SeamError
from onnx_seam.util.messages import quoted
from onnx_seam.util.progress import with_progress
from partitioner.passes.optimize.optimizer import Optimizer, OptimizerProcess, Refused
from partitioner.planning.constraints import size_caps
from partitioner.planning.devices.support import Support
from partitioner.planning.request import Request

_METADATA = ("doc_string", "domain", "model_version", "producer_name", "producer_version", "metadata_props")
_BATCH_BYTES = 1 << 28


def optimize_parts(
    parts: list[Part], optimizer: Optimizer, choice: BackendChoice, samples: list[Values], request: Request
) -> list[Part]:
    """Return each part optimised, or as it was, with the record of which and why."""
    process = OptimizerProcess(optimizer)
    try:
        return _Trial(process, optimizer.tool, choice, request).run(parts, samples)
    finally:
        process.stop()


class _Trial:
    def __init__(self, process: OptimizerProcess, tool: str, choice: BackendChoice, request: Request) -> None:
        self._process, self._tool, self._choice, self._request = process, tool, choice, request
        self._backend = create_backend(choice)

    def run(self, parts: list[Part], samples: list[Values]) -> list[Part]:
        """Step each sample along two chains: the plain one, and the one that will be written."""
        plain = [Stepper(parts, sample) for sample in samples]
        chosen = [stepper.fork() for stepper in plain]
        result: list[Part] = []
        inexact: list[int] = []  # the parts whose rounding the chosen chain carries
        for position, part in with_progress(enumerate(parts), "Optimising parts", len(parts)):
            expected = self._outputs(part, plain)
            best, is_exact = self._best_form(part, plain, expected)
            result.append(best)
            if not is_exact:
                inexact.append(position)
            _advance(plain, expected)
            drifted = self._step_chosen(best, chosen, expected) if inexact else []
            if drifted:
                for earlier in inexact:
                    reason = f"its rounding grows too large by {quoted(drifted)}"
                    result[earlier] = as_it_was(parts[earlier], self._tool, reason)
                inexact = []
            if not inexact:
                chosen = [stepper.fork() for stepper in plain]
        return result

    def _best_form(self, part: Part, plain: list[Stepper], expected: list[Values]) -> tuple[Part, bool]:
        """Return the part to write, and whether it gives the plain one's values bit for bit."""
        try:
            candidate = _in_place_of(part, self._process.optimize(part.model))
            if (profile := self._request.profile) and profile[part.device].denies_constants:
                constants_to_weights(candidate.model.proto)
            self._check_limits(candidate)
            own = self._candidate_outputs(candidate, plain)
            if changed := differing(own, expected, is_close):
                raise Refused(f"it changed the values of {quoted(changed)}")
            self._check_probes(part, candidate, plain[0])
        except Refused as reason:
            return as_it_was(part, self._tool, str(reason)), True
        record = _record(self._tool, part, candidate, None)
        return replace(candidate, optimization=record), not differing(own, expected, is_identical)

    def _check_probes(self, part: Part, candidate: Part, sample: Stepper) -> None:
        before, after = (Runner(each.graph, self._backend) for each in (part, candidate))
        real = {name: sample.values[name] for name in (*part.inputs, *part.defaults) if name in sample.values}
        for kind, feeds in probes_like(real):
            try:
                expected = sample.run(before, instead=feeds)
            except RunError:
                continue  # the plain part does not take such inputs either
            try:
                got = sample.run(after, instead=feeds)
            except RunError as error:
                raise Refused(f"the result will not run on {kind}: {error.cause}") from error
            if changed := differing([got], [expected], is_close):
                raise Refused(f"it changed the values of {quoted(changed)} on {kind}")

    def _step_chosen(self, part: Part, chosen: list[Stepper], expected: list[Values]) -> list[str]:
        """Return the outputs that have drifted too far from the plain chain's."""
        try:
            got = self._candidate_outputs(part, chosen)
        except Refused:
            return list(part.outputs)
        _advance(chosen, got)
        return differing(got, expected, is_close)

    def _outputs(self, part: Part, steppers: list[Stepper]) -> list[Values]:
        runner = Runner(part.graph, self._backend)
        return [stepper.run(runner) for stepper in steppers]

    def _candidate_outputs(self, part: Part, steppers: list[Stepper]) -> list[Values]:
        try:
            return self._outputs(part, steppers)
        except SeamError as error:
            raise Refused(f"the result will not run: {error.cause}") from error

    def _check_limits(self, part: Part) -> None:
        profile = self._request.profile
        if profile is None:
            return
        size, cap = part.size, size_caps(profile, self._request.goal).get(part.device, math.inf)
        if size > cap:
            raise Refused(f"it grew to {size:,} bytes, over the cap of {cap:,}")
        support = Support(part.graph, infer_types(part.graph, choice=self._choice), profile)
        for index in range(len(part.graph.nodes)):
            if reason := support.rejection(part.device, index):
                raise Refused(f"{part.device} rejects the result: {reason}")
        if (compiler := profile[part.device].compiler) and (refusal := compiler.refusal(part.model)):
            raise Refused(f"{compiler.name} does not load the result: {refusal}")


def as_it_was(part: Part, tool: str, reason: str) -> Part:
    return replace(part, optimization=_record(tool, part, part, reason))


def _record(tool: str, before: Part, after: Part, reason: str | None) -> Optimization:
    nodes = [sum(1 for _ in protos.all_nodes(part.model.proto)) for part in (before, after)]
    sizes = [part.layout().size for part in (before, after)]
    return Optimization(tool, version(tool), reason is None, reason, *nodes, *sizes)


def _advance(steppers: list[Stepper], results: list[Values]) -> None:
    for stepper, made in zip(steppers, results, strict=True):
        stepper.advance(made)


def _in_place_of(part: Part, optimized: Model) -> Part:
    """Give a tool's result the part's own interface and metadata back."""
    _restore_metadata(optimized, part.model)
    try:
        graph = Graph(optimized)
    except SeamError as error:
        raise Refused(f"the result is broken: {error.cause}") from error
    lost_outputs = [name for name in part.outputs if not graph.has_tensor(name)]
    lost_defaults = [name for name in part.defaults if name not in graph.defaults]
    new_inputs = [name for name in graph.inputs if name not in part.inputs]
    if changed := lost_outputs + lost_defaults + new_inputs:
        raise Refused(f"it changed the inputs or outputs {quoted(changed)}")
    nodes = graph.ancestors(part.outputs)
    model = Slicer(graph, part.inputs).slice(part.file, nodes, list(part.inputs), part.outputs)
    make_node_names_unique(model.proto)
    # Whether parts get a data file goes by the source, not by how the tool saved its result.
    return replace(part, model=replace(model, data_files=part.model.data_files))


def _restore_metadata(optimized: Model, plain: Model) -> None:
    for name in _METADATA:
        optimized.proto.ClearField(name)
    metadata = {field.name: value for field, value in plain.proto.ListFields() if field.name in _METADATA}
    optimized.proto.MergeFrom(type(plain.proto)(**metadata))
    if plain.proto.ir_version < 4:  # the tools add initializers without listing them as inputs
        optimized.proto.ir_version = plain.proto.ir_version


def differing(got: list[Values], expected: list[Values], agree: Callable[[Value, Value], bool]) -> list[str]:
    pairs = list(zip(got, expected, strict=True))
    return [
        name for name in expected[0] if not all(agree(ours[name], theirs[name]) for ours, theirs in pairs)
    ]


def optimize_whole(
    typed: TypedGraph, keep: Sequence[str], optimizer: Optimizer, samples: list[Values]
) -> tuple[TypedGraph, Optimization | None]:
    """Return the graph to split. Tensors in `keep` survive, as they are made outputs for now."""
    graph = typed.graph
    outputs = {name: typed.output_type(name) for name in (*graph.outputs, *keep)}
    file, nodes = graph.model.name, graph.ancestors(outputs)
    model = Slicer(graph, typed.types).slice(file, nodes, list(graph.inputs), outputs)
    whole = Part(file, FALLBACK_DEVICE, model)
    (result,) = optimize_parts([whole], optimizer, typed.choice, samples, Request())
    if result.optimization is None or not result.optimization.applied:
        return typed, result.optimization
    changed = [name for name in _changed_meaning(typed, result.graph, samples) if name not in outputs]
    taken = {*result.graph.producer, *result.graph.weights, *graph.producer}
    proto = result.model.proto.graph
    rename_tensors(proto, {name: unused_name(f"{name}/optimized", taken) for name in changed})
    del proto.output[len(graph.outputs) :]
    _make_nodes_of(proto, keep)
    return typed.rewritten(result.model), result.optimization


def _make_nodes_of(proto: GraphProto, names: Sequence[str]) -> None:
    """Turn the named initializers into Constant nodes: a cut needs a node, even if it was folded away."""
    for position, tensor in reversed(list(enumerate(proto.initializer))):
        if tensor.name in names:
            proto.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
            del proto.initializer[position]


def _changed_meaning(typed: TypedGraph, after: Graph, samples: list[Values]) -> Iterator[str]:
    """Find tensors that kept a name but not a value, as when a Conv absorbs the BatchNormalization after it.

    `verify` compares boundaries by name, so they must not go on under the old one.
    """
    before, costs, backend = typed.graph, typed.costs, create_backend(typed.choice)
    batches: list[list[str]] = [[]]
    size = 0
    for name in filter(before.has_tensor, after.producer):
        if name not in before.producer:
            yield name
            continue
        if size > _BATCH_BYTES:
            batches.append([])
            size = 0
        batches[-1].append(name)
        size += costs.crossing(name)
    for batch in batches:
        expected, got = (Runner(graph, backend, batch).run(samples[0]) for graph in (before, after))
        yield from differing([got], [{name: expected[name] for name in batch}], is_close)
