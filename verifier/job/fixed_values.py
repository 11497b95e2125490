"""Parts that were made for fixed values or sizes are held to the source at those.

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
from onnx_seam.chain.parts import Part
from onnx_seam.chain.specialization import recorded_values, with_fixed
from onnx_seam.compare.numerics import power_of
from onnx_seam.compare.thresholds import GROSS_ERROR_DB
from onnx_seam.data.overrides import Fixed, is_same_value, shown, whole_value
from onnx_seam.graph import protos
from onnx_seam.graph.editing import forget_shapes
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.contexts import context_nodes
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.storage.reader import ModelSource, load_model
from onnx_seam.graph.tensors import Array, Shape, TensorSpec, Values
from onnx_seam.shapes.inference import mentions_halves
from onnx_seam.shapes.input_sizes import input_settings, with_shapes
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import SeamError
from onnx_seam.util.notation import format_shape, parse_settings
from onnx_seam.util.option_groups import SizeOptions, ValueOptions


@dataclass(frozen=True)
class FixedInputs:
    """What was fixed when the parts were made. It holds no model, so it can be sent to another process."""

    values: Fixed = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)  # that may decide an If
    ifs: frozenset[str] = frozenset()  # the labels of those that may give way to a branch
    origin: str = ""  # where this is known from, in words for a note
    untold: tuple[str, ...] = ()  # inputs that seem to have been fixed, at values that nothing gives

    def applied_to(self, source: Graph, choice: BackendChoice) -> Graph:
        if not (self.values or self.ifs):
            return source
        sizes = SizeOptions({name: _without_symbols(shape) for name, shape in self.shapes.items()})
        # It is read again since `partition` could go by declared inner shapes, which `source` has lost.
        typed = TypedGraph.of(Graph(load_model(source.model.path)), sizes, choice)
        fixed = with_fixed(typed, self.values, lambda graph, index: graph.label(index) in self.ifs)
        return without_inner_shapes(fixed.graph.model)

    def narrowed(self, specs: dict[str, TensorSpec]) -> dict[str, TensorSpec]:
        """Keep samples to the sizes that decided a branch, even where no part reads that input."""
        return {name: _at_sizes(name, specs[name], shape) for name, shape in self.shapes.items()}

    @property
    def notes(self) -> list[str]:
        facts = [f"{name!r} is {shown(value)}" for name, value in self.values.items()]
        facts += [f"{name!r} is {format_shape(shape)}" for name, shape in self.shapes.items()]
        notes = [f"{', '.join(facts)}, as {self.origin}; the result holds only for that"] if facts else []
        return notes + [
            f"no part takes {name!r}, which decides an If that is gone; if it was fixed, add --value {name}=V"
            for name in self.untold
        ]

    def other_values(self, options: ValueOptions, inputs: dict[str, TensorSpec]) -> ValueOptions:
        """Return what is left to steer generated inputs. To ask for another value is a mistake."""
        ranges, values = parse_settings(options.range, "--range"), parse_settings(options.value, "--value")
        for name, fixed in self.values.items():
            spec = inputs[name]._replace(shape=fixed.shape)
            if name in ranges or not is_same_value(whole_value(name, values.pop(name, fixed), spec), fixed):
                raise SeamError(
                    f"{'--range' if name in ranges else '--value'} gives {name!r} another value, "
                    f"but the parts were made for {shown(fixed)}",
                    "Leave the flag out, or partition again with another --value.",
                )
        return ValueOptions(ranges, values)


def find_fixed_inputs(
    source: Graph, found: PartSet, options: ValueOptions, part_sizes: dict[str, TensorSpec]
) -> FixedInputs:
    """`part_sizes` are the source's inputs as the parts take them, which serve where there is no manifest."""
    declared = source.inputs | source.defaults
    if (record := found.manifest) is not None:
        values, ifs = recorded_values(record, declared), frozenset(record.inlined)
        sizes = {t.name: tuple(t.shape) for t in record.inputs if t.shape is not None}
        # A size that is given to a default is recorded only in the parts that have it.
        sizes |= {n: s.shape for part in found.parts for n, s in part.defaults.items() if s.shape is not None}
        return FixedInputs(values, _narrower(sizes, declared) if ifs else {}, ifs, "the manifest says")
    held = {name for part in found.parts for node in _ifs(part.graph) for name in node.output}
    gone = [node for node in _ifs(source) if node.input and held.isdisjoint(node.output)]
    values = _values_built_in(
        source, found.parts, gone, input_settings(options.value, "--value", declared), part_sizes
    )
    ifs = frozenset(map(protos.label, gone))
    sizes = {name: spec.shape for name, spec in part_sizes.items() if spec.shape is not None}
    shapes = _narrower(sizes, declared) if ifs else {}
    deciding = {name for node in gone for name in source.behind(node.input[0], values_only=True)}
    known = {*values, *(name for part in found.parts for name in (*part.inputs, *part.defaults))}
    untold = tuple(name for name in source.inputs if name in deciding - known)
    return FixedInputs(
        values, shapes, ifs if values or shapes else frozenset(), "the parts were made for", untold
    )


def _ifs(graph: Graph) -> list[NodeProto]:
    return [node for node in protos.nested(graph.nodes) if protos.is_op(node, "If")]


def _values_built_in(
    source: Graph,
    parts: list[Part],
    gone: list[NodeProto],
    given: Mapping[str, object],
    specs: dict[str, TensorSpec],
) -> dict[str, Array]:
    """Pick the inputs that no part takes, and that one holds as a weight or that decide a lost If."""
    if not given:
        return {}
    taken = {name for part in parts for name in (*part.inputs, *part.defaults)}
    known = protos.all_names(source.model.proto)
    if taken - known - {name for part in parts for name in part.outputs}:
        return {}  # a converter changed names, so it may be taken under another
    built_in = {name for part in parts for name in part.graph.weights}
    for node in gone:
        # A condition inside a branch may be made from anything that the branch reads.
        inner = protos.nested(n for body in protos.bodies(node) for n in body.node)
        deciding = protos.reads(node) if any(protos.is_op(n, "If") for n in inner) else node.input
        built_in.update(*(source.behind(name, values_only=True) for name in deciding))
    values = {}
    for name in filter((built_in - taken).__contains__, given):
        with contextlib.suppress(SeamError):  # then it only steers generated inputs, as any other does
            values[name] = whole_value(name, given[name], specs[name])
    return values


def _narrower(sizes: dict[str, Shape], declared: dict[str, TensorSpec]) -> dict[str, Shape]:
    """Keep the shapes that fix a size which the source leaves open."""
    shapes = {}
    for name in filter(declared.__contains__, sizes):
        try:
            shape = _at_sizes(name, declared[name], sizes[name]).leaf.shape
        except SeamError:
            continue  # the source cannot take it, so nothing is decided by it
        if shape is not None and shape != declared[name].leaf.shape:
            shapes[name] = shape
    return shapes


def _at_sizes(name: str, spec: TensorSpec, shape: Shape) -> TensorSpec:
    return with_shapes({name: spec}, {name: _without_symbols(shape)})[name]


def _without_symbols(shape: Shape) -> Shape:
    return tuple(size if isinstance(size, int) else None for size in shape)


def load_source(where: ModelSource) -> Graph:
    return without_inner_shapes(load_model(where))


def without_inner_shapes(model: Model) -> Graph:
    """Stale ones can stop a runtime at sizes that the model handles. Only compiled pieces need theirs."""
    needed = {name for node in context_nodes(model.proto) for name in (*node.input, *node.output)}
    forget_shapes(value for value in model.proto.graph.value_info if value.name not in needed)
    return Graph(model)


class Untouched:
    """It sees to it that no verdict rests on our own inlining of a branch."""

    def __init__(self, fixed: Graph, fixing: FixedInputs) -> None:
        self._fixed, self._fixing = fixed, fixing
        self._runner: Runner | None = None

    @cached_property
    def _repeatable(self) -> list[str]:
        """A random node is seeded by the name of its output, which inlining may change."""
        graph, random = self._fixed, set[str]()
        for index in graph.live:
            if graph.is_random(index) or not random.isdisjoint(graph.reads[index]):
                random.update(graph.writes[index])
        return [name for name in graph.outputs if name not in random]

    def outputs(self, backend: Backend, feeds: Values, inlined: Values, seed: int) -> Values:
        """Return the outputs that the parts must give, in place of those of the `inlined` source."""
        if not (self._fixing.values or self._fixing.ifs):
            return {}
        self._runner = self._runner or Runner(load_source(self._fixed.model.path), backend, prune=True)
        own = self._runner.run({**feeds, **self._fixing.values}, seed)
        # A runtime rounds halves at the edge of an If, and need not once that has gone.
        may_round = mentions_halves(self._fixed.model.proto)
        return {
            name: own[name]
            for name in self._repeatable
            if not (may_round and power_of(inlined[name], own[name]).db >= GROSS_ERROR_DB)
        }

    def release(self) -> None:
        self._runner = None
