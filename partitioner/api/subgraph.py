"""Build and type the subgraph that `extract` writes."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable

from onnx import TensorProto

from partitioner.api.boundary import Wanted, parse_boundary
from partitioner.common.errors import SeamError, quoted
from partitioner.common.notation import Settings
from partitioner.inputs.drawing import draw_samples
from partitioner.inputs.given import GivenSamples
from partitioner.inputs.intake import Intake
from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.model.sizes import fix_sizes
from partitioner.model.slicing import Slicer
from partitioner.model.storage.stored import Model
from partitioner.model.tensors import Shape, TensorSpec, Values, dtype_name, filled_from
from partitioner.options.shared import Inputs, SizeOptions
from partitioner.parts.manifest import FALLBACK_DEVICE
from partitioner.parts.part import Part
from partitioner.runtime.registry import create_backend
from partitioner.shapes.inference import Types, infer_types
from partitioner.shapes.observed import observed_type
from partitioner.shapes.typed import TypedGraph, as_output

_COUNTERS = (TensorProto.INT64, TensorProto.BOOL)


class SubgraphBuilder:
    """Types a boundary from the user's word, then from inference, then from real runs."""

    def __init__(self, typed: TypedGraph, model_inputs: Inputs | Settings) -> None:
        self.notes: list[str] = []
        self._graph, self._types, self._choice = typed.graph, typed.types, typed.choice
        self._specs = typed.input_types
        # Polygraphy's --model-inputs gives shapes to run at; here it may give data instead.
        shapes = _as_shapes(model_inputs, typed)
        self._sized = None if shapes is None else fix_sizes(self._specs, SizeOptions(shapes))
        self.intake = Intake(typed.graph, typed.given_types, fixed=typed.fixed)
        self._data = None
        if model_inputs is not None and shapes is None:
            self._data = GivenSamples(model_inputs, self.intake)

    def build(self, file: str, starts: dict[str, Wanted], ends: dict[str, Wanted]) -> Part:
        graph, types = self._graph, self._types
        for name, wanted in (*starts.items(), *ends.items()):
            _require_own_dtype(name, wanted, types[name])
        inputs = {name: wanted.over(types[name]) for name, wanted in starts.items()}
        inputs |= self._observe(inputs, self._run_source, self._specs)
        unshaped_ends = {name: types[name].without_shape() for name in ends}
        bare = Slicer(graph, types | inputs).slice(
            file, graph.ancestors(ends, starts), list(inputs), unshaped_ends
        )
        is_reshaped = any(wanted.shape not in (None, types[name].shape) for name, wanted in starts.items())
        if is_reshaped:
            _forget_shapes(bare)
        inner = Graph(bare)
        found = infer_types(inner, choice=self._choice)
        if is_reshaped:
            outputs = _output_types(ends, found, {})
            outputs |= self._observe(outputs, lambda _: self._run_to_type(inner, inputs, outputs), inputs)
        else:
            # What was inferred with the whole model in view still holds.
            for name in found.keys() & types.keys():
                found[name] = (
                    types[name] if found[name].shape is None else filled_from(found[name], types[name])
                )
            outputs = _output_types(ends, found, graph.outputs)
            outputs |= self._observe(outputs, self._run_source, self._specs)
        model = Slicer(inner, found | inputs).slice(file, range(len(inner.nodes)), list(inputs), outputs)
        protos.make_node_names_unique(model.proto)
        return Part(file, FALLBACK_DEVICE, model)

    def samples(self, part: Part) -> list[Values]:
        """Return realistic values for the part's inputs, or generated ones where the source's do not fit."""
        tensors = {name: spec for name, spec in part.inputs.items() if spec.inner is None}

        def fits(sample: Values) -> bool:
            return all(spec.accepts(sample[name].shape) for name, spec in tensors.items())

        takes_a_weight = not self._graph.weights.keys().isdisjoint(part.inputs)
        fitting = [] if takes_a_weight else list(filter(fits, self._run_source(list(part.inputs))))
        return fitting or self._run_alone(part.graph, part.inputs)

    def _observe(self, specs: Types, run: Callable[[list[str]], list[Values]], driven_by: Types) -> Types:
        """Return, from real runs, the types of those tensors whose rank or dtype is missing."""
        unknown = [name for name, spec in specs.items() if _is_vague(spec) and name in self._graph.producer]
        if not unknown:
            return {}
        # What varies or sticks in the last tensors of known rank says which observed sizes to distrust.
        nearest = self._nearest_ranked(unknown)
        samples = run(unknown + nearest)
        drivers = {name: self._types[name] for name in nearest} | driven_by
        drivers = {name: spec for name, spec in drivers.items() if name in samples[0]}
        observed = {}
        for name in unknown:
            seen = observed_type(name, samples, drivers)
            if seen is not None:
                observed[name] = seen if specs[name].shape is None else seen._replace(shape=specs[name].shape)
                self.notes.append(
                    f"{name!r} is {observed[name]}: observed in {len(samples)} runs, not inferred."
                )
        return observed

    def _nearest_ranked(self, tensors: list[str]) -> list[str]:
        graph = self._graph
        ranked = {name for name, spec in self._types.items() if spec.shape is not None}
        return [
            name
            for index in graph.ancestors(tensors, ranked)
            for name in graph.reads[index]
            if name in ranked
        ]

    def _run_source(self, exposed: list[str]) -> list[Values]:
        """Run on what the user gave, and at other sizes too, so that what varies shows."""
        graph, backend = self._graph, create_backend(self._choice)
        samples = []
        if self._data is not None or self._sized:
            samples = draw_samples(graph, backend, self._sized or self._specs, self._data, exposed)
        else:
            # A size of 1 can change a rank, as it does for a Squeeze without axes.
            ones = {
                name: spec.map_dims(lambda s: s if isinstance(s, int) else 1)
                for name, spec in self._specs.items()
            }
            with contextlib.suppress(SeamError):
                samples = draw_samples(graph, backend, ones, None, exposed)[:1] if ones != self._specs else []
        try:
            return samples + draw_samples(graph, backend, self._specs, None, exposed)
        except SeamError as error:
            if samples:
                return samples
            raise SeamError(
                error.cause, "Give shapes or data with --model-inputs, or spell out name:shape:dtype."
            ) from error

    def _run_to_type(self, graph: Graph, inputs: Types, outputs: Types) -> list[Values]:
        try:
            return self._run_alone(graph, inputs)
        except SeamError as error:
            vague = quoted([name for name, spec in outputs.items() if _is_vague(spec)])
            remedy = f"{error.remedy}\nOr spell out {vague} in --outputs, as name:shape:dtype."
            raise SeamError(error.cause, remedy) from error

    def _run_alone(self, graph: Graph, inputs: Types) -> list[Values]:
        return draw_samples(graph, create_backend(self._choice), inputs, None)


def _as_shapes(model_inputs: Inputs | Settings, typed: TypedGraph) -> dict[str, Shape] | None:
    """Read `name:shape` items. Return None if they are samples instead."""
    items = [model_inputs] if isinstance(model_inputs, str) else model_inputs
    if not isinstance(items, list | tuple) or not items:
        return None
    if not all(isinstance(item, str) and _is_a_shape(item, typed.graph) for item in items):
        return None
    parsed = parse_boundary(items, typed)
    return {
        name: wanted.shape
        for name, wanted in parsed.items()
        if wanted.shape is not None and name not in typed.fixed
    }


def _is_a_shape(item: str, graph: Graph) -> bool:
    """Tell `name:shape` from a path, where either may be mistyped."""
    words = item.split(":")
    names = (":".join(words[:count]).strip("\"'") for count in range(1, len(words) + 1))
    has_a_shape = re.search(r":\s*(\[|\(|auto|[-\d?])[^/\\]*$", item) is not None
    return not os.path.exists(item) and (has_a_shape or any(map(graph.has_tensor, names)))


def _is_vague(spec: TensorSpec) -> bool:
    return spec.kind == "tensor" and (not spec.dtype or spec.shape is None)


def _require_own_dtype(name: str, wanted: Wanted, spec: TensorSpec) -> None:
    own = spec.leaf.dtype
    if wanted.dtype and own and wanted.dtype != own:
        raise SeamError(
            f"{name!r} is {dtype_name(own)}, not {dtype_name(wanted.dtype)}",
            "Extracting converts nothing. Give that dtype, or auto.",
        )


def _output_types(ends: dict[str, Wanted], found: Types, declared: Types) -> Types:
    outputs = {}
    for name, wanted in ends.items():
        outputs[name] = spec = wanted.over(as_output(found[name], declared.get(name)))
        if wanted.shape is not None and found[name].is_static and not spec.accepts(found[name].shape or ()):
            raise SeamError(f"the output {name!r} is {found[name]}, not {spec}", "Give that shape, or auto.")
    return outputs


def _forget_shapes(model: Model) -> None:
    """Drop every declared inner shape, in bodies too, as any of them may contradict the new inputs."""
    main, *bodies = protos.all_graphs(model.proto)
    protos.forget_shapes(main.value_info)
    for body in bodies:
        # Runtimes want a loop's counter and condition declared, as a scalar or as [1].
        values = (*body.value_info, *body.input, *body.output)
        specs = ((value, TensorSpec.from_proto(value.type)) for value in values)
        protos.forget_shapes(
            value for value, spec in specs if spec.dtype not in _COUNTERS or spec.shape not in ((), (1,))
        )
    for function in model.proto.functions:
        del function.value_info[:]
