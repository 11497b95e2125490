"""Load the source, and specialise it for the values and sizes that were fixed when the parts were made.

A manifest says only what was fixed, and which Ifs to look at. Which branch is live is worked out again here.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from onnx import NodeProto

from onnx_seam.backends.base import Backend, BackendChoice
from onnx_seam.backends.runner import Runner
from onnx_seam.chain.loader import PartSet
from onnx_seam.chain.manifest import Manifest
from onnx_seam.chain.parts import Part
from onnx_seam.chain.specialization import recorded_values, with_distinct_branch_outputs, with_fixed
from onnx_seam.compare.numerics import power_of
from onnx_seam.compare.runs import without_inner_shapes
from onnx_seam.compare.thresholds import GROSS_ERROR_DB
from onnx_seam.data.overrides import FixedValues, format_value, is_same_value, whole_value
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.reader import ModelSource, load_model
from onnx_seam.graph.tensors import Array, Shape, Specs, TensorSpec, Values
from onnx_seam.shapes.inference import mentions_half_precision
from onnx_seam.shapes.input_sizes import input_settings, narrow_inputs, without_symbols
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Kind, Message
from onnx_seam.util.notation import format_shape, parse_settings
from onnx_seam.util.option_groups import SizeOptions, ValueOptions


class FixedInputNote(Kind):
    """What the result is limited to, because inputs were fixed."""

    FROM_MANIFEST = "{listed}, as the manifest says; the result holds only for that"
    FROM_PARTS = "{listed}, as the parts were made for; the result holds only for that"
    VALUE_UNKNOWN = (
        "no part takes {name!r}, which decides an If that is gone; if it was fixed, add --value {name}=V"
    )


@dataclass(frozen=True)
class FixedInputs:
    """The input values and sizes that were fixed when the parts were made.

    It holds no model, so it can be sent to another process.
    """

    values: FixedValues = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)  # that may decide an If
    ifs: frozenset[str] = frozenset()  # the labels of the Ifs that may be inlined
    is_from_manifest: bool = False
    unknown: tuple[str, ...] = ()  # inputs that seem to have been fixed, at values that nothing gives

    def applied_to(self, source: Graph, choice: BackendChoice) -> Graph:
        """Return the source with the fixed values as weights, and the Ifs that they decide inlined."""
        if not (self.values or self.ifs):
            return source
        sizes = SizeOptions({name: without_symbols(shape) for name, shape in self.shapes.items()})
        # It is read again since `partition` could go by declared inner shapes, which `source` has lost.
        typed = TypedGraph.of(Graph(load_model(source.model.path)), sizes, choice)
        fixed = with_fixed(typed, self.values, lambda graph, index: graph.label(index) in self.ifs)
        return without_inner_shapes(fixed.graph.model)

    @property
    def notes(self) -> list[Message]:
        notes = [FixedInputNote.VALUE_UNKNOWN(name=name) for name in self.unknown]
        values = {name: format_value(value) for name, value in self.values.items()}
        shapes = {name: format_shape(shape) for name, shape in self.shapes.items()}
        if listed := ", ".join(f"{name!r} is {text}" for name, text in (*values.items(), *shapes.items())):
            kind = FixedInputNote.FROM_MANIFEST if self.is_from_manifest else FixedInputNote.FROM_PARTS
            notes.insert(0, kind(listed=listed, values=values, shapes=shapes))
        return notes

    def other_values(self, options: ValueOptions, inputs: dict[str, TensorSpec]) -> ValueOptions:
        """Return `--range` and `--value` without the fixed inputs, and refuse another value for one."""
        ranges, values = parse_settings(options.range, "--range"), parse_settings(options.value, "--value")
        for name, fixed in self.values.items():
            spec = inputs[name]._replace(shape=fixed.shape)
            if name in ranges or not is_same_value(whole_value(name, values.pop(name, fixed), spec), fixed):
                raise SeamError(
                    f"{'--range' if name in ranges else '--value'} gives {name!r} another value, "
                    f"but the parts were made for {format_value(fixed)}",
                    "Leave the flag out, or partition again with another --value.",
                )
        return ValueOptions(ranges, values)


def find_fixed_inputs(
    source: Graph, found: PartSet, options: ValueOptions, part_sizes: dict[str, TensorSpec]
) -> FixedInputs:
    """Find what was fixed when the parts were made: from the manifest, or else from the parts and `--value`.

    `part_sizes` are the source's inputs as the parts take them.
    """
    declared = source.all_inputs
    if found.manifest is not None:
        return _from_manifest(found.manifest, found.parts, declared)
    kept = {name for part in found.parts for node in _if_nodes(part.graph) for name in node.output}
    inlined = [node for node in _if_nodes(source) if node.input and kept.isdisjoint(node.output)]
    given = input_settings(options.value, "--value", declared)
    values = _values_built_in(source, found.parts, inlined, given, part_sizes)
    sizes = {name: spec.shape for name, spec in part_sizes.items() if spec.shape is not None}
    shapes = _narrower_shapes(declared, sizes) if inlined else {}
    deciding = {name for node in inlined for name in source.upstream_tensors(node.input[0], values_only=True)}
    known = {*values, *(name for part in found.parts for name in part.all_inputs)}
    return FixedInputs(
        values,
        shapes,
        ifs=frozenset(map(protos.label, inlined) if values or shapes else ()),
        unknown=tuple(name for name in source.inputs if name in deciding - known),
    )


def _from_manifest(manifest: Manifest, parts: list[Part], declared: Specs) -> FixedInputs:
    values, ifs = recorded_values(manifest, declared), frozenset(manifest.inlined)
    sizes = {t.name: tuple(t.shape) for t in manifest.inputs if t.shape is not None}
    # A size that is given to a default is recorded only in the parts that have it.
    sizes |= {n: s.shape for part in parts for n, s in part.defaults.items() if s.shape is not None}
    return FixedInputs(values, _narrower_shapes(declared, sizes) if ifs else {}, ifs, is_from_manifest=True)


def _if_nodes(graph: Graph) -> list[NodeProto]:
    return [node for node in protos.nested_nodes(graph.nodes) if protos.is_op(node, "If")]


def _values_built_in(
    source: Graph,
    parts: list[Part],
    inlined: list[NodeProto],
    given: Mapping[str, object],
    specs: dict[str, TensorSpec],
) -> dict[str, Array]:
    """Return those of the `given` values that the parts seem to have been made for.

    No part takes such an input, and either one holds it as a weight or it decides an inlined If.
    """
    if not given:
        return {}
    taken = {name for part in parts for name in part.all_inputs}
    known = protos.all_names(source.model.proto)
    if taken - known - {name for part in parts for name in part.outputs}:
        return {}  # a converter changed names, so it may be taken under another
    built_in = {name for part in parts for name in part.graph.weights}
    for node in inlined:
        # A condition inside a branch may be made from anything that the branch reads.
        inner = protos.nested_nodes(n for body in protos.bodies(node) for n in body.node)
        deciding = protos.reads(node) if any(protos.is_op(n, "If") for n in inner) else node.input
        built_in.update(*(source.upstream_tensors(name, values_only=True) for name in deciding))
    values = {}
    for name in filter((built_in - taken).__contains__, given):
        with contextlib.suppress(SeamError):  # then it applies only to generated inputs, as any other does
            values[name] = whole_value(name, given[name], specs[name])
    return values


def _narrower_shapes(declared: Specs, shapes: dict[str, Shape]) -> dict[str, Shape]:
    """Keep the shapes that fix a size which the source leaves dynamic. Only those can decide an If."""
    return {
        name: spec.leaf.shape
        for name, spec in narrow_inputs(declared, shapes).items()
        if spec.leaf.shape is not None and spec.leaf.shape != declared[name].leaf.shape
    }


def load_source(where: ModelSource) -> Graph:
    """Load the source model, without the shapes that it declares for inner tensors."""
    return without_inner_shapes(load_model(where))


class OriginalSourceRunner:
    """Runs the source as it is on disk, so that no verdict rests on our own inlining of a branch."""

    def __init__(self, specialized: Graph, fixed: FixedInputs) -> None:
        self._specialized, self._fixed = specialized, fixed
        self._runner: Runner | None = None

    @cached_property
    def _deterministic_outputs(self) -> list[str]:
        """The outputs that depend on no random node.

        A random node is seeded by the name of its output, which inlining may change.
        """
        graph = self._specialized
        drawn = (name for index in graph.live if graph.is_random(index) for name in graph.writes[index])
        random = graph.downstream_tensors(drawn, graph.live)
        return [name for name in graph.outputs if name not in random]

    def outputs(self, backend: Backend, feeds: Values, inlined: Values, seed: int) -> Values:
        """Return the outputs that the parts must give, in place of those of the `inlined` source."""
        if not (self._fixed.values or self._fixed.ifs):
            return {}
        if self._runner is None:
            source = with_distinct_branch_outputs(load_model(self._specialized.model.path))
            self._runner = Runner(without_inner_shapes(source), backend, prune=True)
        original = self._runner.run({**feeds, **self._fixed.values}, seed)
        # A runtime rounds halves at the edge of an If, and need not once that has gone.
        may_round = mentions_half_precision(self._specialized.model.proto)
        return {
            name: original[name]
            for name in self._deterministic_outputs
            if not (may_round and power_of(inlined[name], original[name]).db >= GROSS_ERROR_DB)
        }

    def release(self) -> None:
        self._runner = None
