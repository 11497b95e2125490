"""Optimise parts, and keep each result only if it fits its device and computes what the part did."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version

from partitioner.common.errors import RunError, SeamError, quoted
from partitioner.common.progress import tracked
from partitioner.metrics.closeness import is_close, is_identical
from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.model.slicing import Slicer
from partitioner.model.storage.stored import Model
from partitioner.model.tensors import Value, Values
from partitioner.parts.manifest import Optimization
from partitioner.parts.part import Part
from partitioner.parts.stepping import Stepper
from partitioner.planning.devices.support import Support
from partitioner.planning.limits import size_caps
from partitioner.planning.request import Request
from partitioner.rewrite.optimize.options import Optimizer
from partitioner.rewrite.optimize.process import OptimizerProcess, Refused
from partitioner.rewrite.probes import probes_like
from partitioner.runtime.backend import BackendChoice
from partitioner.runtime.registry import create_backend
from partitioner.runtime.runner import Runner
from partitioner.shapes.inference import infer_types

_METADATA = ("doc_string", "domain", "model_version", "producer_name", "producer_version", "metadata_props")


def optimise_parts(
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
        for position, part in tracked(enumerate(parts), "Optimising parts", len(parts)):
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
            candidate = _in_place_of(part, self._process.optimise(part.model))
            if (profile := self._request.profile) and profile[part.device].denies_constants:
                protos.constants_to_weights(candidate.model.proto)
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


def _in_place_of(part: Part, optimised: Model) -> Part:
    """Give a tool's result the part's own interface and metadata back."""
    _restore_metadata(optimised, part.model)
    try:
        graph = Graph(optimised)
    except SeamError as error:
        raise Refused(f"the result is broken: {error.cause}") from error
    lost_outputs = [name for name in part.outputs if not graph.has_tensor(name)]
    lost_defaults = [name for name in part.defaults if name not in graph.defaults]
    new_inputs = [name for name in graph.inputs if name not in part.inputs]
    if changed := lost_outputs + lost_defaults + new_inputs:
        raise Refused(f"it changed the inputs or outputs {quoted(changed)}")
    nodes = graph.ancestors(part.outputs)
    model = Slicer(graph, part.inputs).slice(part.file, nodes, list(part.inputs), part.outputs)
    protos.make_node_names_unique(model.proto)
    # Whether parts get a data file goes by the source, not by how the tool saved its result.
    return replace(part, model=replace(model, data_files=part.model.data_files))


def _restore_metadata(optimised: Model, plain: Model) -> None:
    for name in _METADATA:
        optimised.proto.ClearField(name)
    metadata = {field.name: value for field, value in plain.proto.ListFields() if field.name in _METADATA}
    optimised.proto.MergeFrom(type(plain.proto)(**metadata))
    if plain.proto.ir_version < 4:  # the tools add initializers without listing them as inputs
        optimised.proto.ir_version = plain.proto.ir_version


def differing(got: list[Values], expected: list[Values], agree: Callable[[Value, Value], bool]) -> list[str]:
    pairs = list(zip(got, expected, strict=True))
    return [
        name for name in expected[0] if not all(agree(ours[name], theirs[name]) for ours, theirs in pairs)
    ]
