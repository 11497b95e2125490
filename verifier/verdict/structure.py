"""Find how the parts differ from the source in their nodes and weights, and whether they fit each other.

With no change here or in their interfaces, they equal the source for every input.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator, Sequence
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
from onnx_seam.util.messages import Kind, quoted
from onnx_seam.util.notation import format_shape

Weight = TensorProto | SparseTensorProto
_DEFAULT_DOMAIN = "ONNX"  # as messages name it


class Change(Kind):
    """A way in which a part's structure is not the source's."""

    NODE_ADDED = "the {op} node {label!r} is not in the source"
    NODE_LOST = "the {op} node {label!r} is in no part"
    NODE = "the {op} node {label!r} {difference}"
    COMPILED = (
        "the EPContext node {label!r} is compiled code, which cannot be compared with the source's nodes"
    )
    WEIGHT_ADDED = "the weight {name!r} is not a weight of the source"
    WEIGHT = "the weight {name!r} {difference}"
    BOUNDARY = "it takes {name!r} as {taken}, but is given {given}"
    FROZEN = "it takes {name!r} only as {taken}, where the source makes {made}"
    REORDERED = "its {side} are in the order {candidate}, not {reference}"
    RENAMED = "it has {own!r} for the source's {name!r}"
    FUNCTION = "the function {name!r} differs"
    OPSET = "the {domain} opset is {candidate}, not {reference}"


def find_changes(source: Graph, parts: list[Part], needed: list[int]) -> list[Finding]:
    """Compare the parts with the source node by node and weight by weight.

    `needed` are the nodes of the source that the parts should hold between them.
    """
    changes = [change for part in parts for change in _PartComparator(source, part).changes()]
    changes += _narrowed_boundaries(source, parts)
    held = {name for part in parts for name in (*part.graph.producer, *part.graph.weights)}
    held.update(name for part in parts for name in _compiled_tensors(source, part.graph))
    for index in needed:
        made = source.writes[index]
        if source.nodes[index].op_type != "Constant" and held.isdisjoint(made):
            lost = Change.NODE_LOST(op=source.nodes[index].op_type, label=source.label(index))
            changes.append(Finding("", made[0], lost, source.nodes[index].name or None))
    return _with_likely_parts(changes, source, parts)


def _compiled_tensors(source: Graph, part: Graph) -> Iterator[str]:
    """Yield the source's tensors that a part's compiled contexts may make inside themselves."""
    if contexts.context_nodes(part.model.proto):
        made = [name for name in (*part.outputs, *part.producer) if name in source.producer]
        for index in source.ancestors(made, part.inputs):
            yield from source.writes[index]


def _with_likely_parts(changes: list[Finding], source: Graph, parts: list[Part]) -> list[Finding]:
    """Put a lost node down to the part that holds what came after it."""
    if all(change.part for change in changes):
        return changes
    part_of_node = {
        source.producer[n]: part.file for part in parts for n in part.graph.producer if n in source.producer
    }
    for index in reversed(source.live):
        if index not in part_of_node:
            part_of_node[index] = next(
                (part_of_node[after] for after in source.successors(index) if after in part_of_node),
                parts[-1].file,
            )
    return [c if c.part else replace(c, part=part_of_node[source.producer[c.tensor]]) for c in changes]


class _PartComparator:
    """Compares one part's nodes and weights with the source's.

    Each `_difference` method says in words how the part's `candidate` differs from the source's `reference`,
    or returns None if they are the same.
    """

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
        if contexts.is_context(node) and (index is None or not contexts.is_context(source.nodes[index])):
            yield Finding(self._part.file, made[0], Change.COMPILED(**facts), node.name or None)
            return
        if index is None:
            yield Finding(self._part.file, made[0], Change.NODE_ADDED(**facts), node.name or None)
            return
        reference = source.nodes[index]
        if difference := self._node_difference(self._with_source_weight_names(node, reference), reference):
            change = Change.NODE(**facts, difference=difference)
            yield Finding(self._part.file, made[0], change, node.name or None)

    def _with_source_weight_names(self, candidate: NodeProto, reference: NodeProto) -> NodeProto:
        """Where a node reads one of two equal weights for the other, rename it, as that is no change."""
        source = self._source
        for position, (new, old) in enumerate(zip(candidate.input, reference.input, strict=False)):
            if new == old or not source.defaults.keys().isdisjoint((new, old)):
                continue
            held, expected = self._graph.stored_weight(new), source.stored_weight(old)
            is_source_weight = source.stored_weight(new) is not None and new not in self._graph.defaults
            if is_source_weight and expected is not None and not self._weight_difference(held, expected):
                candidate = protos.copied(candidate)
                candidate.input[position] = old
        return candidate

    def _weight_changes(self, name: str) -> Iterator[Finding]:
        """Yield how the part's weight of this name differs from the source's, if it does."""
        graph = self._graph
        # Other tools turn Constant nodes into initializers and back, which changes nothing.
        candidate, reference = graph.stored_weight(name), self._source.stored_weight(name)
        if reference is None:
            change = Change.WEIGHT_ADDED(name=name)
        elif difference := self._weight_difference(candidate, reference):
            change = Change.WEIGHT(name=name, difference=difference)
        elif name in self._source.defaults and name not in graph.defaults:
            change = Change.WEIGHT(name=name, difference="can no longer be overridden")
        else:
            return
        first_reader = graph.nodes[graph.readers[name][0]].name if name in graph.readers else None
        yield Finding(self._part.file, name, change, first_reader or None)

    def _model_changes(self) -> Iterator[Finding]:
        """Find the functions and opsets that differ, among those that the part uses."""
        graph, source = self._graph, self._source
        first_output = next(iter(graph.outputs))
        called = protos.called_functions(graph.nodes, graph.functions)
        for key in {**called, **protos.called_functions(graph.nodes, source.functions)}:
            if not self._same_function(graph.functions.get(key), source.functions.get(key)):
                yield Finding(self._part.file, first_output, Change.FUNCTION(name=key[1]))
        candidate, reference = protos.opsets_of(graph.model.proto), protos.opsets_of(source.model.proto)
        for domain in sorted(
            set(map(protos.domain_of, protos.all_nodes(graph.model.proto))) & reference.keys()
        ):
            if candidate.get(domain) != reference[domain]:
                change = Change.OPSET(
                    domain=domain or _DEFAULT_DOMAIN,
                    candidate=candidate.get(domain),
                    reference=reference[domain],
                )
                yield Finding(self._part.file, first_output, change)

    def _node_difference(self, candidate: NodeProto, reference: NodeProto) -> str | None:
        """Describe the first difference between two nodes, or return None."""
        if protos.function_key(candidate) != protos.function_key(reference):
            return (
                f"stands where the source has {reference.op_type}"
                if candidate.op_type != reference.op_type
                else "is of another domain"
            )
        for verb, new, old in (
            ("reads", candidate.input, reference.input),
            ("makes", candidate.output, reference.output),
        ):
            if _without_trailing_omitted(new) != _without_trailing_omitted(old):
                pairs = [pair for pair in itertools.zip_longest(new, old, fillvalue="") if pair[0] != pair[1]]
                got, wanted = (quoted(filter(None, side)) for side in zip(*pairs, strict=True))
                return f"{verb} {got} in place of {wanted}"
        if contexts.is_context(reference) and (main := self._contexts[1].main_of(reference)):
            return self._context_difference(candidate, reference, main)
        return self._attribute_difference(candidate.attribute, reference.attribute)

    @cached_property
    def _contexts(self) -> tuple[contexts.ContextIndex, contexts.ContextIndex]:
        return contexts.ContextIndex(self._graph.model), contexts.ContextIndex(self._source.model)

    def _context_difference(
        self, candidate: NodeProto, reference: NodeProto, reference_main: NodeProto
    ) -> str | None:
        """Compare two EPContext nodes by their compiled binaries.

        A split renames a binary's file, and may change which node names it.
        """
        new, old = (
            [item for item in node.attribute if item.name not in contexts.STORAGE_ATTRIBUTES]
            for node in (candidate, reference)
        )
        if difference := self._attribute_difference(new, old):
            return difference
        expected = self._contexts[1].binary(reference_main)
        try:
            if (main := self._contexts[0].main_of(candidate)) is None:
                return "has no compiled context in its part"
            got = self._contexts[0].binary(main)
        except SeamError as error:
            return f"cannot be compared: {error.cause}"
        return None if _same_chunks(got, expected) else "has another compiled context"

    def _attribute_difference(
        self, candidate: Sequence[AttributeProto], reference: Sequence[AttributeProto]
    ) -> str | None:
        """Describe the first difference between two nodes' attributes, or return None."""
        new, old = ({item.name: item for item in side} for side in (candidate, reference))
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

    def _body_difference(self, candidate: GraphProto, reference: GraphProto) -> str | None:
        def interface(graph: GraphProto) -> list[Any]:
            sides = (graph.input, graph.output)
            return [[(v.name, TensorSpec.from_proto(v.type).type_name()) for v in side] for side in sides]

        new, old = weights_of(candidate), weights_of(reference)
        if interface(candidate) != interface(reference) or new.keys() != old.keys():
            return "its inputs, outputs or weights are others"
        for name in new:
            if difference := self._weight_difference(new[name], old[name]):
                return f"the weight {name!r} {difference}"
        return self._nodes_difference(candidate.node, reference.node)

    def _nodes_difference(self, candidate: Sequence[NodeProto], reference: Sequence[NodeProto]) -> str | None:
        if len(candidate) != len(reference):
            return f"it has {len(candidate)} nodes, not {len(reference)}"
        for a, b in zip(candidate, reference, strict=True):
            if difference := self._node_difference(a, b):
                return f"the {a.op_type} node {protos.label(a)!r} {difference}"
        return None

    def _same_function(self, candidate: FunctionProto | None, reference: FunctionProto | None) -> bool:
        if candidate is None or reference is None:
            return False
        new, old = ((list(f.input), list(f.output), protos.opsets_of(f)) for f in (candidate, reference))
        defaults = self._attribute_difference(candidate.attribute_proto, reference.attribute_proto)
        return new == old and not defaults and not self._nodes_difference(candidate.node, reference.node)

    def _weight_difference(self, candidate: Weight | None, reference: Weight) -> str | None:
        """Describe the first difference between two weights, or return None."""
        if candidate is None or type(candidate) is not type(reference):
            return "is stored in another form"
        if list(candidate.dims) != list(reference.dims):
            return f"has the shape {format_shape(candidate.dims)}, not {format_shape(reference.dims)}"
        if isinstance(candidate, SparseTensorProto) and isinstance(reference, SparseTensorProto):
            values = self._weight_difference(candidate.values, reference.values)
            return values or self._weight_difference(candidate.indices, reference.indices)
        assert isinstance(candidate, TensorProto) and isinstance(reference, TensorProto)
        if candidate.data_type != reference.data_type:
            return f"is {dtype_name(candidate.data_type)}, not {dtype_name(reference.data_type)}"
        if candidate.data_type == TensorProto.STRING:
            return None if candidate.string_data == reference.string_data else "has other values"
        try:
            is_same = _same_chunks(self._graph.model.chunks(candidate), self._source.model.chunks(reference))
            return None if is_same else "has other values"
        except ValueError:
            return "is damaged"


def _same_chunks(candidate: Iterator[bytes], reference: Iterator[bytes]) -> bool:
    return all(a == b for a, b in itertools.zip_longest(candidate, reference))


def _without_trailing_omitted(names: Sequence[str]) -> list[str]:
    """Drop the omitted operands at the end, which may be spelt as empty names or not at all."""
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return kept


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


def changed_names(part: Part, changes: list[Finding]) -> Container[str] | None:
    """Return the part's tensors and weights that differ from the source's, or None if any of them may."""
    own = [change for change in changes if change.part == part.file]
    if any(change.reason.kind in (Change.FUNCTION, Change.BOUNDARY) for change in own):
        return None
    opsets = [change.reason.facts for change in own if change.reason.kind is Change.OPSET]
    graph, names = part.graph, {change.tensor for change in own}
    for node, made in zip(graph.nodes, graph.writes, strict=True) if opsets else ():
        executed = protos.executed_nodes(node, graph.functions)
        if any(_is_redefined(each, **facts) for each in executed for facts in opsets):
            names.update(made)
    return names


def _is_redefined(node: NodeProto, domain: str, candidate: int | None, reference: int) -> bool:
    """Tell whether a node's op may differ between two opsets of a domain. One that onnx lacks may."""
    own = protos.domain_of(node)
    if (own or _DEFAULT_DOMAIN) != domain:
        return False
    new, old = (protos.op_version(node.op_type, opset or 0, own) for opset in (candidate, reference))
    return new != old or not old
