"""Optimise parts, or a whole model before it is split.

Each result is kept only if it fits its device, and computes what the plain part did.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version

from onnx import GraphProto, ValueInfoProto, helper

from onnx_seam.backends.runner import Runner
from onnx_seam.chain.manifest import FALLBACK_DEVICE, Optimization
from onnx_seam.chain.parts import Part, Stepper
from onnx_seam.compare.engine import evaluate
from onnx_seam.compare.runs import Candidate, ChainState, Reference, Runtime, Sample, without_inner_shapes
from onnx_seam.compare.tolerances import DEFAULTS
from onnx_seam.graph import protos
from onnx_seam.graph.editing import constants_to_weights, make_node_names_unique, rename_tensors, unused_name
from onnx_seam.graph.index import Graph
from onnx_seam.graph.slicing import Slicer
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.tensors import Values, cast_feeds, dtype_name, dtype_of
from onnx_seam.shapes.inference import infer_types
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import RunError, SeamError
from onnx_seam.util.messages import quoted
from onnx_seam.util.progress import with_progress
from partitioner.passes.check import USUAL, as_one_part, edge_cases, first_mismatch, mismatch
from partitioner.passes.optimize.optimizer import Optimizer, OptimizerProcess, Refused
from partitioner.planning.constraints import size_caps
from partitioner.planning.devices.support import OperatorSupport
from partitioner.planning.request import Request

_METADATA = ("doc_string", "domain", "model_version", "producer_name", "producer_version", "metadata_props")
_BATCH_BYTES = 1 << 28  # of tensors that are compared in one run
logger = logging.getLogger(__name__)


def optimize_parts(
    source: TypedGraph, parts: list[Part], optimizer: Optimizer, samples: list[Values], request: Request
) -> list[Part]:
    """Return each of a graph's parts optimised, or as it was, with the record of which and why."""
    process = OptimizerProcess(optimizer)
    try:
        return _ChainOptimizer(source, parts, process, optimizer.tool, request).run(samples)
    finally:
        process.stop()


def optimize_whole(
    typed: TypedGraph, keep: Sequence[str], optimizer: Optimizer, samples: list[Values]
) -> tuple[TypedGraph, Optimization | None]:
    """Optimise a model before it is split, and return the graph to split with the record.

    Tensors in `keep` survive, as they are made outputs for now.
    """
    graph = typed.graph
    whole = as_one_part(typed, keep, with_shapes=True)
    (result,) = optimize_parts(typed, [whole], optimizer, samples, Request())
    if result.optimization is None or not result.optimization.applied:
        return typed, result.optimization
    changed = [name for name in _reused_names(typed, result.graph, samples[0]) if name not in whole.outputs]
    taken = {*result.graph.producer, *result.graph.weights, *graph.producer}
    proto = result.model.proto.graph
    rename_tensors(proto, {name: unused_name(f"{name}/optimized", taken) for name in changed})
    del proto.output[len(graph.outputs) :]
    _make_nodes_of(proto, keep)
    return typed.rewritten(result.model), result.optimization


class _ChainOptimizer:
    """Optimises a chain part by part. Each result is evaluated alone, and after the results before it."""

    def __init__(
        self, source: TypedGraph, parts: list[Part], process: OptimizerProcess, tool: str, request: Request
    ) -> None:
        self._parts, self._process, self._tool, self._request = parts, process, tool, request
        self._choice = source.choice
        self._reference = Reference(source.graph, Runtime.for_comparing(source.graph, source.choice), parts)

    def run(self, samples: list[Values]) -> list[Part]:
        """Step each sample along two chains, the plain one and the one to write, and return the latter."""
        parts, reference = self._parts, self._reference
        inputs = list(map(reference.graph.feeds_of, samples))
        plain = {number: Stepper(parts, feeds) for number, feeds in enumerate(inputs)}
        states = {number: ChainState() for number in plain}  # of the chain that will be written
        result: list[Part] = []
        inexact: list[int] = []  # the parts whose rounding that chain carries
        for position, part in with_progress(enumerate(parts), "Optimising parts", len(parts)):
            runner = Candidate(reference, [part]).runners[0]
            feeds = {at: cast_feeds(stepper.values, part.all_inputs) for at, stepper in plain.items()}
            usual = list(self._plain_runs(runner, inputs, feeds))
            others = edge_cases(reference, feeds[0], partial(self._plain_run, runner, 0, inputs[0]))
            best, is_exact = self._optimized_or_plain(part, usual, others)
            result.append(best)
            inexact += [] if is_exact else [position]
            if inexact and (drifted := self._drifted(best, usual, [states[each.number] for each in usual])):
                for earlier in inexact:
                    reason = f"its rounding grows too large by {quoted(drifted)}"
                    result[earlier] = unoptimized(parts[earlier], self._tool, reason)
                inexact, states = [], {number: ChainState() for number in plain}
            plain = {sample.number: plain[sample.number] for sample in usual}
            for sample in usual:
                made = {name: sample.ref[name] for name in part.outputs}
                states[sample.number].forget(plain[sample.number].advance(made))
        return result

    def _plain_runs(self, runner: Runner, inputs: list[Values], feeds: dict[int, Values]) -> Iterator[Sample]:
        """Run the plain part on each sample. A later one may have sizes that it was not declared for."""
        for number, own in feeds.items():
            try:
                yield self._plain_run(runner, number, inputs[number], own)
            except RunError as error:
                if not number:
                    raise
                logger.info("sample %d is left out, as the plain part fails on it: %s", number, error.cause)

    def _plain_run(self, runner: Runner, number: int, inputs: Values, feeds: Values) -> Sample:
        """Make a sample for one part, from what the plain part gives. `inputs` are the whole model's."""
        return self._reference.sample(number, 0, inputs | feeds, runner.run(feeds))

    def _optimized_or_plain(
        self, part: Part, usual: list[Sample], others: Iterable[tuple[str, Sample]]
    ) -> tuple[Part, bool]:
        """Return the part to write, and whether it gives the plain one's values bit for bit."""
        try:
            optimized = _with_interface_of(part, self._process.optimize(part.model))
            if (profile := self._request.profile) and profile[part.device].denies_constants:
                constants_to_weights(optimized.model.proto)
            self._require_fit(optimized)
            candidate = Candidate(self._reference, [optimized])
            evaluation = evaluate(self._reference, candidate, usual, DEFAULTS)
            if why := mismatch(evaluation, USUAL) or first_mismatch(self._reference, candidate, others):
                raise Refused(why)
        except Refused as reason:
            return unoptimized(part, self._tool, str(reason)), True
        record = _record(self._tool, part, optimized, None)
        logger.info("%s: optimised from %d nodes to %d", part.file, record.nodes_before, record.nodes_after)
        return replace(optimized, optimization=record), evaluation.verdict == "exact"

    def _drifted(self, part: Part, usual: list[Sample], states: list[ChainState]) -> list[str]:
        """Take the chain that will be written one part further, and return the outputs that then fail."""
        for state in states:
            state.pairs = {name: name for name in part.outputs}
        samples = [replace(sample, state=state) for sample, state in zip(usual, states, strict=True)]
        candidate = Candidate(self._reference, [part])
        evaluation = evaluate(self._reference, candidate, samples, DEFAULTS, isolate=False)
        return list(part.outputs) if evaluation.problems else evaluation.failing_tensors

    def _require_fit(self, part: Part) -> None:
        """Raise Refused if the part is over its size cap, or its device does not take it."""
        profile = self._request.profile
        if profile is None:
            return
        size, cap = part.size, size_caps(profile, self._request.goal).get(part.device, math.inf)
        if size > cap:
            raise Refused(f"it grew to {size:,} bytes, over the cap of {cap:,}")
        support = OperatorSupport(part.graph, infer_types(part.graph, choice=self._choice), profile)
        for index in range(len(part.graph.nodes)):
            if reason := support.rejection(part.device, index):
                raise Refused(f"{part.device} rejects the result: {reason}")
        if (compiler := profile[part.device].compiler) and (
            refusal := compiler.strict_compile_error(part.model)
        ):
            raise Refused(f"{compiler.name} does not load the result: {refusal}")


def unoptimized(part: Part, tool: str, reason: str) -> Part:
    """Return the plain part, with the record of why it was not optimised."""
    logger.info("%s: kept as it was: %s", part.file, reason)
    return replace(part, optimization=_record(tool, part, part, reason))


def _record(tool: str, before: Part, after: Part, reason: str | None) -> Optimization:
    """Return the manifest's record of an optimisation. With a `reason`, it was not applied."""
    nodes = [sum(1 for _ in protos.all_nodes(part.model.proto)) for part in (before, after)]
    sizes = [part.layout().size for part in (before, after)]
    return Optimization(tool, version(tool), reason is None, reason, *nodes, *sizes)


def _with_interface_of(part: Part, optimized: Model) -> Part:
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
    """Replace the metadata that a tool wrote with the plain part's."""
    for name in _METADATA:
        optimized.proto.ClearField(name)
    metadata = {field.name: value for field, value in plain.proto.ListFields() if field.name in _METADATA}
    optimized.proto.MergeFrom(type(plain.proto)(**metadata))
    if plain.proto.ir_version < 4:  # the tools add initializers without listing them as inputs
        optimized.proto.ir_version = plain.proto.ir_version


def _make_nodes_of(proto: GraphProto, names: Sequence[str]) -> None:
    """Turn the named initializers into Constant nodes: a cut needs a node, even if it was folded away."""
    for position, tensor in reversed(list(enumerate(proto.initializer))):
        if tensor.name in names:
            proto.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
            del proto.initializer[position]


def _reused_names(typed: TypedGraph, after: Graph, sample: Values) -> Iterator[str]:
    """Find tensors that kept a name but not a value, as when a Conv absorbs the BatchNormalization after it.

    `verify` compares boundaries by name, so they must not go on under the old one.
    """
    before, costs = typed.graph, typed.costs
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
        size += costs.transfer_cost(name)
    source, runtime = without_inner_shapes(before.model), Runtime.for_comparing(before, typed.choice)
    for batch in batches:
        yield from _differing(source, runtime, after, batch, sample)


def _differing(source: Graph, runtime: Runtime, after: Graph, names: list[str], sample: Values) -> list[str]:
    """Return those of the named tensors whose dtype or values are not the source's."""
    proto = protos.copied(after.model.proto)
    proto.graph.output.extend(ValueInfoProto(name=name) for name in names if name not in after.outputs)
    parts = [Part(after.model.name, FALLBACK_DEVICE, after.model.with_proto(proto))]
    reference = Reference(source, runtime, parts)
    run = reference.run(0, reference.graph.feeds_of(sample))
    reference.release()
    dtypes = {name: dtype_name(dtype) for name in names if (dtype := dtype_of(run.ref[name]))}
    evaluation = evaluate(
        reference, Candidate(reference, parts), [replace(run, is_single_use=True)], DEFAULTS
    )
    if evaluation.problems:
        return names
    retyped = {
        row.tensor for row in evaluation.rows if dtypes.get(row.tensor) not in (None, row.metrics.dtype)
    }
    if retyped:  # one that became float16 loosened the limits of all, so the rest are compared again
        rest = [name for name in names if name not in retyped]
        differing = retyped.union(_differing(source, runtime, after, rest, sample))
    else:
        differing = set(evaluation.failing_tensors)
    return [name for name in names if name in differing]
