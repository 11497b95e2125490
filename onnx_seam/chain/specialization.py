"""Specialise a model for fixed inputs, and store their values in the manifest.

A fixed input becomes a weight, and an If that the fixed values or sizes decide is replaced by its live
branch.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from onnx_seam.chain import manifest
from onnx_seam.chain.subgraphs import run_subgraph
from onnx_seam.data.overrides import FixedValues, format_value, read_fixed, whole_value
from onnx_seam.graph import protos
from onnx_seam.graph.editing import claim_name, declare_weight, remove_named, rename_tensors
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.tensors import Array, TensorSpec, array_dtype, dtype_name, is_float, numpy_dtype
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import LoadError, RunError, SeamError
from onnx_seam.util.messages import Kind, Message, counted, quoted
from onnx_seam.util.notation import Settings

logger = logging.getLogger(__name__)

MayInline = Callable[[Graph, int], bool]  # takes the index of an If


class SpecializationNote(Kind):
    """How the model was changed for fixed inputs."""

    INPUT_FIXED = "{name!r} is fixed at {value}, and is no longer an input."
    IFS_INLINED = "The live branch was inlined for {count}: {listed}."


def fix_values(
    typed: TypedGraph,
    values: Settings,
    may_inline: MayInline = lambda *_: True,
    *,
    is_rewriting: bool = False,
) -> TypedGraph:
    """Apply `--value`, and inline the Ifs that are then decided.

    With no value or size given, and without `is_rewriting`, the graph stays just as it is.
    """
    fixed = read_fixed(values, typed.input_types)
    if not (fixed or typed.has_given_sizes or is_rewriting):
        return typed
    return with_fixed(typed, fixed, may_inline)


def with_fixed(typed: TypedGraph, fixed: FixedValues, may_inline: MayInline) -> TypedGraph:
    """Make weights of the `fixed` inputs, and inline each decided If that `may_inline` allows."""
    if fixed:
        remaining = {name: spec for name, spec in typed.input_types.items() if name not in fixed}
        typed = replace(typed, input_types=remaining, fixed=fixed).rewritten(
            _with_inputs_as_weights(typed.graph, fixed)
        )
    typed, inlined = _inline_decided_ifs(typed, may_inline)
    return replace(typed, inlined=inlined)


def specialization_notes(typed: TypedGraph) -> list[Message]:
    """Say which inputs were fixed, and which Ifs were inlined."""
    notes = [
        SpecializationNote.INPUT_FIXED(name=name, value=format_value(value))
        for name, value in typed.fixed.items()
    ]
    if labels := list(typed.inlined):
        count, listed = counted(len(labels), "If"), quoted(labels, 3)
        notes.append(SpecializationNote.IFS_INLINED(count=count, listed=listed, labels=labels))
    return notes


def _with_inputs_as_weights(graph: Graph, fixed: FixedValues) -> Model:
    proto = protos.copied(graph.model.proto)
    remove_named(proto.graph.input, fixed)
    remove_named(proto.graph.initializer, fixed)
    for name, value in fixed.items():
        declare_weight(proto, name, array_dtype(value), value.shape)
    return graph.model.with_proto(proto).with_weights(fixed.items())


def _inline_decided_ifs(typed: TypedGraph, may_inline: MayInline) -> tuple[TypedGraph, list[str]]:
    """Inline Ifs until none is decided, and return the new graph and their labels.

    Each round may expose or decide others.
    """
    labels: list[str] = []
    while taken := dict(_live_branches(typed, may_inline)):
        labels += map(typed.graph.label, taken)
        logger.info("inlining the live branch of %s", counted(len(taken), "If"))
        aliases = dict(typed.branch_outputs)
        for index, branch in taken.items():
            for value, name in zip(branch.output, typed.graph.nodes[index].output, strict=True):
                # A branch may give out one tensor twice, and either copy will do.
                known = aliases.get(value.name, ())
                if name and set(known).isdisjoint(typed.graph.writes[index]):
                    aliases[value.name] = [*known, name]
        typed = replace(typed, branch_outputs=aliases).rewritten(_with_branches_inlined(typed.graph, taken))
    return typed, labels


def _live_branches(typed: TypedGraph, may_inline: MayInline) -> Iterator[tuple[int, GraphProto]]:
    """Yield the index of each If whose condition is known, with the branch that it takes."""
    graph = typed.graph
    for index in graph.live:
        node = graph.nodes[index]
        if not (protos.is_op(node, "If") and node.input and may_inline(graph, index)):
            continue
        if (condition := _condition_value(typed, node.input[0])) is not None:
            branch = protos.attribute(node, "then_branch" if condition else "else_branch")
            if branch is not None and len(branch.output) == len(node.output):
                yield index, branch


def _condition_value(typed: TypedGraph, name: str) -> bool | None:
    """Return the value of an If's condition, or None if it can vary from run to run.

    Inference follows the usual shape arithmetic. What is left is run, if it needs no other input.
    """
    graph, known = typed.graph, typed.types.constant_values
    value = known.get(name)
    if value is None:
        nodes = graph.ancestors([name], known)
        made = {tensor for index in nodes for tensor in graph.writes[index]}
        leaves = dict.fromkeys(
            t for t in (name, *(r for i in nodes for r in graph.reads[i])) if t not in made
        )
        fed = [tensor for tensor in leaves if tensor not in graph.weights or tensor in graph.defaults]
        if not all(tensor in known for tensor in fed) or not all(map(graph.is_deterministic, nodes)):
            return None
        feeds = {tensor: known[tensor].astype(numpy_dtype(typed.types[tensor].dtype)) for tensor in fed}
        try:
            value = np.asarray(run_subgraph(typed, [name], feeds)[name])
        except (LoadError, RunError) as error:
            logger.debug("cannot compute the condition %r: %s", name, error.cause)
            return None
    return bool(value.item()) if value.size == 1 else None


def _with_branches_inlined(graph: Graph, taken: dict[int, GraphProto]) -> Model:
    """Replace the If at each index in `taken` by the nodes of its branch."""
    source = graph.model.proto
    proto = protos.copied_without_in_graph(source, "node")
    kept = [node for index, node in enumerate(graph.nodes) if index not in taken]
    # A name may be used once in a graph and all the bodies inside it.
    names = protos.defined_names(source.graph) | _names_in_bodies(kept)
    names |= _names_in_bodies(node for branch in taken.values() for node in branch.node)
    node_names = {node.name for node in kept}
    for index, node in enumerate(graph.nodes):
        if index not in taken:
            proto.graph.node.append(node)
            continue
        branch = _renamed_branch(node, taken[index], names)
        for inner in branch.node:
            if inner.name:
                inner.name = claim_name(inner.name, node_names)
        _append_branch(branch, proto)
    return graph.model.with_proto(proto)


def _names_in_bodies(nodes: Iterable[NodeProto]) -> set[str]:
    """Return the tensor names that are defined inside the nodes' subgraphs, at any depth."""
    bodies = (body for node in protos.nested_nodes(nodes) for body in protos.bodies(node))
    return {name for body in bodies for name in protos.defined_names(body)}


def _renamed_branch(node: NodeProto, original: GraphProto, names: set[str]) -> GraphProto:
    """Copy a branch so that it makes the If's outputs, and its other names clash with none in `names`.

    `names` gains those of the copy.
    """
    branch = protos.copied(original)
    made = {name for inner in branch.node for name in inner.output}
    deeper = _names_in_bodies(branch.node)
    renamed: dict[str, str] = {}
    for value, name in zip(branch.output, node.output, strict=True):
        if name and value.name in made and (name == value.name or name not in deeper):
            renamed.setdefault(value.name, name)
    local = protos.defined_names(branch) - {""}
    clashing = sorted((local & names) - renamed.keys())
    names |= local
    for name in clashing:
        renamed[name] = claim_name(name, names)
    rename_tensors(branch, renamed)
    for value, name in zip(branch.output, node.output, strict=True):
        if name and name != value.name:
            branch.node.append(helper.make_node("Identity", [value.name], [name]))
    return branch


def _append_branch(branch: GraphProto, model: ModelProto) -> None:
    """Add a branch's nodes, weights and declarations to the main graph."""
    graph = model.graph
    graph.node.extend(branch.node)
    graph.initializer.extend(branch.initializer)
    graph.sparse_initializer.extend(branch.sparse_initializer)
    graph.quantization_annotation.extend(branch.quantization_annotation)
    declared = {value.name for value in (*graph.input, *graph.output, *graph.value_info)}
    types = {value.name: value for value in (*branch.value_info, *branch.output) if value.HasField("type")}
    made = (name for node in branch.node for name in node.output)
    graph.value_info.extend(types[name] for name in made if name in types and name not in declared)
    for weight in branch.initializer:
        declare_weight(model, weight.name, weight.data_type, weight.dims)


def with_distinct_branch_outputs(model: Model) -> Model:
    """Return the model with a copy of each tensor that a branch gives out more than once.

    onnxruntime fills only the last such output of the If, and leaves the others as it found the memory.
    """
    proto = protos.copied(model.proto)
    taken = protos.all_names(proto)
    for node in protos.all_nodes(proto):
        for branch in protos.bodies(node) if protos.is_op(node, "If") else ():
            seen = set()
            for value in branch.output:
                if value.name in seen:
                    name, value.name = value.name, claim_name(value.name, taken)
                    branch.node.append(helper.make_node("Identity", [name], [value.name]))
                seen.add(value.name)
    return model.with_proto(proto)


def value_records(fixed: FixedValues) -> list[manifest.FixedValue]:
    """Describe the fixed values for the manifest."""
    return [
        manifest.FixedValue(name, dtype_name(array_dtype(value)), list(value.shape), _to_json(value))
        for name, value in fixed.items()
    ]


def _to_json(value: Array) -> object:
    """Return an array as JSON values.

    One value stands for all if they are alike. What JSON has no number for becomes text.
    """
    items = np.array(value.tolist(), object)
    if is_float(array_dtype(value)):
        spelled = np.frompyfunc(lambda x: x if isinstance(x, float) and math.isfinite(x) else str(x), 1, 1)
        items = np.asarray(spelled(items), object)
    if not items.size:
        return 0
    return items.flat[0] if len(set(map(repr, items.flat))) == 1 else items.tolist()


def recorded_values(
    record: manifest.Manifest, inputs: Mapping[str, TensorSpec] | None = None
) -> dict[str, Array]:
    """Read the manifest's fixed values, and check them against the source's `inputs` if those are known."""
    values = {}
    for item in record.values:
        spec = TensorSpec.from_text(item.dtype.partition("(")[0])._replace(shape=tuple(item.shape))
        declared = spec if inputs is None else inputs.get(item.name)
        if (
            declared is None
            or (declared.kind, declared.dtype) != (spec.kind, spec.dtype)
            or not declared.accepts(tuple(item.shape))
        ):
            raise SeamError(
                f"the manifest fixes {item.name!r} as {spec}, and the source has no such input",
                "Check that the parts are of this model.",
            )
        try:
            values[item.name] = whole_value(item.name, _from_json(item.value, spec.dtype), spec)
        except (SeamError, ValueError, TypeError, OverflowError) as error:
            raise SeamError(
                f"the manifest fixes {item.name!r} at {item.value!r:.60}, which cannot be taken as {spec}",
                "Partition the model again.",
            ) from error
    return values


def _from_json(value: object, dtype: int) -> object:
    """Undo `_to_json`'s spelling of NaN, infinities and complex numbers."""
    if dtype == TensorProto.STRING:
        return np.array(value, str).tolist()
    if is_float(dtype):
        return np.array(value, complex if dtype_name(dtype).startswith("complex") else float)
    return value
