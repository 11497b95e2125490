"""The subgraph that `extract` writes: its boundary as the user spells it, and its types."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnx_seam.chain.manifest import FALLBACK_DEVICE
from onnx_seam.chain.parts import Part
from onnx_seam.data.adapter import InputAdapter
from onnx_seam.data.loader import DataLoader
from onnx_seam.data.sample_runs import run_on_samples
from onnx_seam.graph import protos
from onnx_seam.graph.editing import forget_shapes, make_node_names_unique
from onnx_seam.graph.index import Graph
from onnx_seam.graph.slicing import Slicer
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.tensors import (
    Shape,
    TensorSpec,
    Values,
    common_spec,
    dtype_name,
    fill_unknown_dims,
    parse_dtype,
    spec_of_array,
)
from onnx_seam.shapes.inference import Types, infer_types
from onnx_seam.shapes.input_sizes import fix_sizes
from onnx_seam.shapes.typed_graph import TypedGraph, as_output
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Kind, Message, quoted
from onnx_seam.util.notation import Settings, as_list, parse_shape
from onnx_seam.util.option_groups import Inputs, SizeOptions
from partitioner.planning.cuts import CutResolver

_LOOP_CONTROL_DTYPES = (TensorProto.INT64, TensorProto.BOOL)


class ExtractNote(Kind):
    """How a boundary's type was found."""

    OBSERVED_TYPE = "{tensor!r} is {type}: observed in {runs} runs, not inferred."


class GivenType(NamedTuple):
    """The shape and dtype that the user gave for one boundary tensor. None is `auto`."""

    shape: Shape | None = None
    dtype: int | None = None
    text: str = ""  # the item as it was typed

    def reshapes(self, spec: TensorSpec) -> bool:
        """Tell whether the user gave another shape than the inferred one."""
        return self.shape not in (None, spec.shape)

    def applied_to(self, spec: TensorSpec) -> TensorSpec:
        """Return the inferred type, overridden by what the user gave."""
        if spec.inner is not None:
            return spec._replace(inner=self.applied_to(spec.inner))
        return spec._replace(
            dtype=self.dtype or spec.dtype, shape=spec.shape if self.shape is None else self.shape
        )


def parse_boundary(items: str | Iterable[str], typed: TypedGraph) -> dict[str, GivenType]:
    """Read `name:shape:dtype` items into tensors and their given types. A node stands for its outputs."""
    graph, names = typed.graph, CutResolver(typed)
    boundary: dict[str, GivenType] = {}
    for item in as_list(items):
        name, fields = _name_and_fields(item, names)
        tensors = [name] if graph.has_tensor(name) else names.made_at(name)
        wanted = _parse_type(item, fields)
        if len(tensors) > 1 and (wanted.shape is not None or wanted.dtype):
            raise SeamError(
                f"{item!r} gives one type, but the node {name!r} makes {quoted(tensors)}",
                "Name each of those tensors with its own type.",
            )
        boundary |= dict.fromkeys(tensors, wanted if len(tensors) == 1 else GivenType())
    return boundary


def _name_and_fields(item: str, names: CutResolver) -> tuple[str, list[str]]:
    """Split an item into its name and the fields after that.

    Names may hold colons, so the longest start that is a tensor or a node is the name.
    """
    words = item.split(":")
    for count in range(len(words), max(0, len(words) - 3), -1):
        name, fields = ":".join(words[:count]), words[count:]
        for spelling in (name, name.strip("\"'")):
            if spelling in names:
                return spelling, fields
    while len(words) > 1 and (words[-1].startswith("[") or words[-1] == "auto" or _is_dtype(words[-1])):
        words.pop()
    raise names.unknown_name_error(":".join(words))


def _is_dtype(text: str) -> bool:
    try:
        return bool(parse_dtype(text))
    except SeamError:
        return False


def _parse_type(item: str, fields: list[str]) -> GivenType:
    """Read an item's shape and dtype. A lone field may be either."""
    if len(fields) == 1:
        fields = ["auto", *fields] if fields[0][:1].isalpha() and "," not in fields[0] else [*fields, "auto"]
    shape, dtype = (
        None if field.strip().lower() == "auto" else field for field in fields or ("auto", "auto")
    )
    try:
        return GivenType(
            None if shape is None else parse_shape(shape), None if dtype is None else parse_dtype(dtype), item
        )
    except SeamError as error:
        raise SeamError(f"in {item!r}: {error.cause}", error.remedy) from error


class SubgraphBuilder:
    """Slices the subgraph out, and types its boundary: as given, else by inference, else by real runs."""

    def __init__(self, typed: TypedGraph, model_inputs: Inputs | Settings) -> None:
        self.notes: list[Message] = []
        self._graph, self._types, self._choice = typed.graph, typed.types, typed.choice
        self._specs = typed.input_types
        # Polygraphy's --model-inputs gives shapes to run at; here it may give data instead.
        shapes = _as_shapes(model_inputs, typed)
        self._sized = None if shapes is None else fix_sizes(self._specs, SizeOptions(shapes))
        self.adapter = InputAdapter(typed.graph, typed.given_types, fixed=typed.fixed)
        self._data = None
        if model_inputs is not None and shapes is None:
            self._data = DataLoader(model_inputs, self.adapter)

    def build(self, file: str, starts: dict[str, GivenType], ends: dict[str, GivenType]) -> Part:
        """Return the subgraph from `starts` to `ends`, as a part with this file name."""
        graph, types = self._graph, self._types
        for name, wanted in (*starts.items(), *ends.items()):
            _require_own_dtype(name, wanted, types[name])
        inputs = {name: wanted.applied_to(types[name]) for name, wanted in starts.items()}
        inputs |= self._observe(inputs, self._run_source, self._specs)
        unshaped_ends = {name: types[name].without_shape() for name in ends}
        untyped_model = Slicer(graph, types | inputs).slice(
            file, graph.ancestors(ends, starts), list(inputs), unshaped_ends
        )
        is_reshaped = any(wanted.reshapes(types[name]) for name, wanted in starts.items())
        if is_reshaped:
            _forget_shapes(untyped_model)
        inner = Graph(untyped_model)
        found = infer_types(inner, choice=self._choice)
        if is_reshaped:
            outputs = _output_types(ends, found, {})
            outputs |= self._observe(outputs, lambda _: self._run_to_type(inner, inputs, outputs), inputs)
        else:
            # What was inferred with the whole model in view still holds.
            for name in found.keys() & types.keys():
                found[name] = (
                    types[name] if found[name].shape is None else fill_unknown_dims(found[name], types[name])
                )
            outputs = _output_types(ends, found, graph.outputs)
            outputs |= self._observe(outputs, self._run_source, self._specs)
        model = Slicer(inner, found | inputs).slice(file, range(len(inner.nodes)), list(inputs), outputs)
        make_node_names_unique(model.proto)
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
        unknown = [name for name, spec in specs.items() if _is_untyped(spec) and name in self._graph.producer]
        if not unknown:
            return {}
        # What varies or sticks in the last tensors of known rank says which observed sizes to distrust.
        nearest = self._nearest_ranked(unknown)
        samples = run(unknown + nearest)
        drivers = {name: self._types[name] for name in nearest} | driven_by
        drivers = {name: spec for name, spec in drivers.items() if name in samples[0]}
        observed = {}
        for name in unknown:
            seen = _observed_type(name, samples, drivers)
            if seen is not None:
                observed[name] = seen if specs[name].shape is None else seen._replace(shape=specs[name].shape)
                self.notes.append(
                    ExtractNote.OBSERVED_TYPE(tensor=name, type=str(observed[name]), runs=len(samples))
                )
        return observed

    def _nearest_ranked(self, tensors: list[str]) -> list[str]:
        """Return the last tensors of known rank on the paths that lead to these."""
        graph = self._graph
        ranked = {name for name, spec in self._types.items() if spec.shape is not None}
        return [
            name
            for index in graph.ancestors(tensors, ranked)
            for name in graph.reads[index]
            if name in ranked
        ]

    def _run_source(self, exposed: list[str]) -> list[Values]:
        """Run the source on what the user gave, and at other sizes too, so that what varies shows."""
        graph, choice = self._graph, self._choice
        samples = []
        if self._data is not None or self._sized:
            samples = run_on_samples(graph, choice, self._sized or self._specs, self._data, exposed)
        else:
            # A size of 1 can change a rank, as it does for a Squeeze without axes.
            ones = {
                name: spec.map_dims(lambda s: s if isinstance(s, int) else 1)
                for name, spec in self._specs.items()
            }
            with contextlib.suppress(SeamError):
                samples = (
                    run_on_samples(graph, choice, ones, None, exposed)[:1] if ones != self._specs else []
                )
        try:
            return samples + run_on_samples(graph, choice, self._specs, None, exposed)
        except SeamError as error:
            if samples:
                return samples
            raise SeamError(
                error.cause, "Give shapes or data with --model-inputs, or spell out name:shape:dtype."
            ) from error

    def _run_to_type(self, graph: Graph, inputs: Types, outputs: Types) -> list[Values]:
        """Run the subgraph alone to see its outputs' types. An error says how to give them instead."""
        try:
            return self._run_alone(graph, inputs)
        except SeamError as error:
            untyped = quoted([name for name, spec in outputs.items() if _is_untyped(spec)])
            remedy = f"{error.remedy}\nOr spell out {untyped} in --outputs, as name:shape:dtype."
            raise SeamError(error.cause, remedy) from error

    def _run_alone(self, graph: Graph, inputs: Types) -> list[Values]:
        return run_on_samples(graph, self._choice, inputs, None)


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


def _is_untyped(spec: TensorSpec) -> bool:
    """Tell whether a tensor's dtype or rank is unknown."""
    return spec.kind == "tensor" and (not spec.dtype or spec.shape is None)


def _require_own_dtype(name: str, wanted: GivenType, spec: TensorSpec) -> None:
    """Refuse a given dtype that is not the tensor's."""
    own = spec.leaf.dtype
    if wanted.dtype and own and wanted.dtype != own:
        raise SeamError(
            f"{name!r} is {dtype_name(own)}, not {dtype_name(wanted.dtype)}",
            "Extracting converts nothing. Give that dtype, or auto.",
        )


def _output_types(ends: dict[str, GivenType], found: Types, declared: Types) -> Types:
    """Return each output's type, and refuse a given shape that contradicts the inferred one."""
    outputs = {}
    for name, wanted in ends.items():
        outputs[name] = spec = wanted.applied_to(as_output(found[name], declared.get(name)))
        if wanted.shape is not None and found[name].is_static and not spec.accepts(found[name].shape or ()):
            raise SeamError(f"the output {name!r} is {found[name]}, not {spec}", "Give that shape, or auto.")
    return outputs


def _forget_shapes(model: Model) -> None:
    """Drop every declared inner shape, in bodies too, as any of them may contradict the new inputs."""
    main, *bodies = protos.all_graphs(model.proto)
    forget_shapes(main.value_info)
    for body in bodies:
        # Runtimes want a loop's counter and condition declared, as a scalar or as [1].
        values = (*body.value_info, *body.input, *body.output)
        specs = ((value, TensorSpec.from_proto(value.type)) for value in values)
        forget_shapes(
            value
            for value, spec in specs
            if spec.dtype not in _LOOP_CONTROL_DTYPES or spec.shape not in ((), (1,))
        )
    for function in model.proto.functions:
        del function.value_info[:]


def _observed_type(name: str, samples: list[Values], inputs: dict[str, TensorSpec]) -> TensorSpec | None:
    """Return the type that a tensor had in the runs, or None if it is no plain tensor.

    Keep dynamic whatever varied. After a single run, keep only the rank.
    """
    values = [sample[name] for sample in samples]
    if not all(isinstance(value, np.ndarray) for value in values):
        return None
    spec = functools.reduce(common_spec, map(spec_of_array, values))
    unvaried = _unvaried_sizes(samples, inputs)
    if len(samples) < 2:
        return spec.map_dims(lambda _: None)
    # A size that equals a dynamic one which happened not to vary may well be that one.
    return spec.map_dims(lambda size: None if size == 0 or size in unvaried else size)


def _unvaried_sizes(samples: list[Values], inputs: dict[str, TensorSpec]) -> set[int]:
    """Return the sizes of the inputs' dynamic axes that happened to be the same in every run."""
    by_axis = (
        {sample[name].shape[axis] for sample in samples}
        for name, spec in inputs.items()
        for axis, size in enumerate(spec.shape or ())
        if not isinstance(size, int)
    )
    return {size for sizes in by_axis if len(sizes) == 1 for size in sizes}
