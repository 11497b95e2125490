"""Compare parts and source node by node and weight by weight. No change means equal for every input."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, SparseTensorProto, TensorProto, helper

from onnx_seam.chain.parts import Finding, Part
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph, weights_of
from onnx_seam.graph.storage import contexts
from onnx_seam.graph.tensors import TensorSpec, dtype_name
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Kind
from onnx_seam.util.notation import format_shape

Weight = TensorProto | SparseTensorProto


class Change(Kind):
    NODE_ADDED = "the {op} node {label!r} is not in the source"
    NODE_LOST = "the {op} node {label!r} is in no part"
    NODE = "the {op} node {label!r} {difference}"
    WEIGHT_ADDED = "the weight {name!r} is not a weight of the source"
    WEIGHT = "the weight {name!r} {difference}"
    BOUNDARY = "it takes {name!r} as {taken}, but is given {given}"
    FROZEN = "it takes {name!r} only as {taken}, where the source makes {made}"
    REORDERED = "its {side} are in the order {ours}, not {theirs}"
    RENAMED = "it has {own!r} for the source's {name!r}"
    FUNCTION = "the function {name!r} differs"
    OPSET = "the {domain} opset is {ours}, not {theirs}"


def find_changes(source: Graph, parts: list[Part], needed: list[int]) -> list[Finding]:
    """`needed` are the nodes of the source that the parts should hold between them."""
    changes = [change for part in parts for change in _Comparison(source, part).changes()]
    changes += _narrowed_boundaries(source, parts)
    held = {name for part in parts for name in (*part.graph.producer, *part.graph.weights)}
    for index in needed:
        made = source.writes[index]
        if source.nodes[index].op_type != "Constant" and held.isdisjoint(made):
            lost = Change.NODE_LOST(op=source.nodes[index].op_type, label=source.label(index))
            changes.append(Finding("", made[0], lost, source.nodes[index].name or None))
    return _with_likely_parts(changes, source, parts)


def _narrowed_boundaries(source: Graph, parts: list[Part]) -> Iterator[Finding]:
    """Find a part that would refuse some of what an earlier one can give it."""
    is_dynamic = not all(spec.is_static for spec in source.inputs.values())
    given = dict(source.inputs)
    for part in parts:
        for name, spec in part.inputs.items():
            offered = given.get(name, spec)
            # Sizes fixed at the model's own inputs are a choice, which gets a warning of its own.
            checks_sizes = is_dynamic and name not in source.inputs and offered.shape is not None
            is_retyped = offered.is_typed and spec.type_name() != offered.type_name()
            if is_retyped or (checks_sizes and not spec.accepts(offered.shape or ())):
                yield Finding(part.file, name, Change.BOUNDARY(name=name, taken=spec, given=offered))
        given |= part.outputs


def _with_likely_parts(changes: list[Finding], source: Graph, parts: list[Part]) -> list[Finding]:
    """Put a lost node down to the part that holds what came after it."""
    if all(change.part for change in changes):
        return changes
    homes = {
        source.producer[n]: part.file for part in parts for n in part.graph.producer if n in source.producer
    }
    for index in reversed(source.live):
        if index not in homes:
            homes[index] = next(
                (homes[after] for after in source.successors(index) if after in homes), parts[-1].file
            )
    return [c if c.part else replace(c, part=homes[source.producer[c.tensor]]) for c in changes]


class _Comparison:
    """Arguments come in pairs: the part's first, the source's second."""

    def __init__(self, source: Graph, part: Part) -> None:
        self._source, self._part, self._graph = source, part, part.graph

    def changes(self) -> Iterator[Finding]:
        graph = self._graph
        for name in graph.weights:
            if name in graph.readers or name in graph.outputs:
                yield from self._weight_changes(name)
        for node, made in zip(graph.nodes, graph.writes, strict=True):
            if not made:
                continue
            if node.op_type == "Constant" and graph.stored_weight(made[0]) is not None:
                yield from self._weight_changes(made[0])
                continue
            yield from self._node_changes(node, made)
        yield from self._model_changes()

    def _node_changes(self, node: NodeProto, made: tuple[str, ...]) -> Iterator[Finding]:
        source, facts = self._source, {"op": node.op_type, "label": protos.label(node)}
        index = next((source.producer[name] for name in made if name in source.producer), None)
        if index is None:
            yield Finding(self._part.file, made[0], Change.NODE_ADDED(**facts), node.name or None)
        elif difference := self._node_difference(
            self._untied(node, source.nodes[index]), source.nodes[index]
        ):
            yield Finding(
                self._part.file, made[0], Change.NODE(**facts, difference=difference), node.name or None
            )

    def _untied(self, ours: NodeProto, theirs: NodeProto) -> NodeProto:
        """To read one of two equal weights for the other changes only how they are stored."""
        source = self._source
        for position, (new, old) in enumerate(zip(ours.input, theirs.input, strict=False)):
            if new == old or not source.defaults.keys().isdisjoint((new, old)):
                continue
            held, expected = self._graph.stored_weight(new), source.stored_weight(old)
            is_the_sources = source.stored_weight(new) is not None and new not in self._graph.defaults
            if is_the_sources and expected is not None and not self._weight_difference(held, expected):
                ours = protos.copied(ours)
                ours.input[position] = old
        return ours

    def _weight_changes(self, name: str) -> Iterator[Finding]:
        graph = self._graph
        # Other tools turn Constant nodes into initializers and back, which changes nothing.
        ours, theirs = graph.stored_weight(name), self._source.stored_weight(name)
        if theirs is None:
            change = Change.WEIGHT_ADDED(name=name)
        elif difference := self._weight_difference(ours, theirs):
            change = Change.WEIGHT(name=name, difference=difference)
        elif name in self._source.defaults and name not in graph.defaults:
            change = Change.WEIGHT(name=name, difference="can no longer be overridden")
        else:
            return
        first_reader = graph.nodes[graph.readers[name][0]].name if name in graph.readers else None
        yield Finding(self._part.file, name, change, first_reader or None)

    def _model_changes(self) -> Iterator[Finding]:
        graph, source = self._graph, self._source
        first_output = next(iter(graph.outputs))
        called = protos.called_functions(graph.nodes, graph.functions)
        for key in {**called, **protos.called_functions(graph.nodes, source.functions)}:
            if not self._same_function(graph.functions.get(key), source.functions.get(key)):
                yield Finding(self._part.file, first_output, Change.FUNCTION(name=key[1]))
        ours, theirs = protos.opsets_of(graph.model.proto), protos.opsets_of(source.model.proto)
        for domain in sorted(set(map(protos.domain_of, protos.all_nodes(graph.model.proto))) & theirs.keys()):
            if ours.get(domain) != theirs[domain]:
                change = Change.OPSET(domain=domain or "ONNX", ours=ours.get(domain), theirs=theirs[domain])
                yield Finding(self._part.file, first_output, change)

    def _node_difference(self, ours: NodeProto, theirs: NodeProto) -> str | None:
        if protos.function_key(ours) != protos.function_key(theirs):
            return (
                f"is a {theirs.op_type} in the source"
                if ours.op_type != theirs.op_type
                else "is of another domain"
            )
        for verb, new, old in (("reads", ours.input, theirs.input), ("makes", ours.output, theirs.output)):
            if _trimmed(new) != _trimmed(old):
                return f"{verb} {list(new)}, not {list(old)}"
        if contexts.is_context(theirs) and (main := self._contexts[1].main_of(theirs)):
            return self._context_difference(ours, theirs, main)
        return self._attribute_difference(ours.attribute, theirs.attribute)

    @cached_property
    def _contexts(self) -> tuple[contexts.ContextIndex, contexts.ContextIndex]:
        return contexts.ContextIndex(self._graph.model), contexts.ContextIndex(self._source.model)

    def _context_difference(self, ours: NodeProto, theirs: NodeProto, their_main: NodeProto) -> str | None:
        """A split renames a binary's file, and may change which node names it. The binary is what counts."""
        new, old = (
            [item for item in node.attribute if item.name not in contexts.STORAGE_ATTRIBUTES]
            for node in (ours, theirs)
        )
        if difference := self._attribute_difference(new, old):
            return difference
        expected = self._contexts[1].binary(their_main)
        try:
            if (main := self._contexts[0].main_of(ours)) is None:
                return "has no compiled context in its part"
            got = self._contexts[0].binary(main)
        except SeamError as error:
            return f"cannot be compared: {error.cause}"
        return None if _same_chunks(got, expected) else "has another compiled context"

    def _attribute_difference(
        self, ours: Sequence[AttributeProto], theirs: Sequence[AttributeProto]
    ) -> str | None:
        new, old = ({item.name: item for item in side} for side in (ours, theirs))
        for name in {**new, **old}:
            if name not in new or name not in old:
                return f"{'has gained' if name in new else 'has lost'} the attribute {name}"
            a, b = new[name], old[name]
            if (a.type, a.ref_attr_name) != (b.type, b.ref_attr_name):
                return f"has another kind of {name}"
            if a.ref_attr_name:
                continue
            values = [helper.get_attribute_value(item) for item in (a, b)]
            lists = [value if isinstance(value, list) else [value] for value in values]
            if len(lists[0]) != len(lists[1]):
                return f"has {name} of {len(lists[0])} items, not {len(lists[1])}"
            for x, y in zip(*lists, strict=True):
                if isinstance(x, GraphProto):
                    if difference := self._body_difference(x, y):
                        return f"differs inside {name}: {difference}"
                elif isinstance(x, Weight):
                    if difference := self._weight_difference(x, y):
                        return f"has a {name} that {difference}"
                elif repr(x) != repr(y):  # as text, NaN equals NaN and -0.0 does not equal 0.0
                    return f"has {name} = {values[0]!r:.60}, not {values[1]!r:.60}"
        return None

    def _body_difference(self, ours: GraphProto, theirs: GraphProto) -> str | None:
        def interface(graph: GraphProto) -> list[Any]:
            sides = (graph.input, graph.output)
            return [[(v.name, TensorSpec.from_proto(v.type).type_name()) for v in side] for side in sides]

        new, old = weights_of(ours), weights_of(theirs)
        if interface(ours) != interface(theirs) or new.keys() != old.keys():
            return "its inputs, outputs or weights are others"
        for name in new:
            if difference := self._weight_difference(new[name], old[name]):
                return f"the weight {name!r} {difference}"
        return self._nodes_difference(ours.node, theirs.node)

    def _nodes_difference(self, ours: Sequence[NodeProto], theirs: Sequence[NodeProto]) -> str | None:
        if len(ours) != len(theirs):
            return f"it has {len(ours)} nodes, not {len(theirs)}"
        for a, b in zip(ours, theirs, strict=True):
            if difference := self._node_difference(a, b):
                return f"the {a.op_type} node {protos.label(a)!r} {difference}"
        return None

    def _same_function(self, ours: FunctionProto | None, theirs: FunctionProto | None) -> bool:
        if ours is None or theirs is None:
            return False
        new, old = ((list(f.input), list(f.output), protos.opsets_of(f)) for f in (ours, theirs))
        defaults = self._attribute_difference(ours.attribute_proto, theirs.attribute_proto)
        return new == old and not defaults and not self._nodes_difference(ours.node, theirs.node)

    def _weight_difference(self, ours: Weight | None, theirs: Weight) -> str | None:
        if ours is None or type(ours) is not type(theirs):
            return "is stored in another form"
        if list(ours.dims) != list(theirs.dims):
            return f"has the shape {format_shape(ours.dims)}, not {format_shape(theirs.dims)}"
        if isinstance(ours, SparseTensorProto) and isinstance(theirs, SparseTensorProto):
            values = self._weight_difference(ours.values, theirs.values)
            return values or self._weight_difference(ours.indices, theirs.indices)
        assert isinstance(ours, TensorProto) and isinstance(theirs, TensorProto)
        if ours.data_type != theirs.data_type:
            return f"is {dtype_name(ours.data_type)}, not {dtype_name(theirs.data_type)}"
        if ours.data_type == TensorProto.STRING:
            return None if ours.string_data == theirs.string_data else "has other values"
        try:
            is_same = _same_chunks(self._graph.model.chunks(ours), self._source.model.chunks(theirs))
            return None if is_same else "has other values"
        except ValueError:
            return "is damaged"


def _same_chunks(ours: Iterator[bytes], theirs: Iterator[bytes]) -> bool:
    return all(a == b for a, b in itertools.zip_longest(ours, theirs))


def _trimmed(names: Sequence[str]) -> list[str]:
    """Omitted operands at the end may be spelt as empty names, or not at all."""
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return kept
