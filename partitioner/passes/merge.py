"""Merge a chain of parts into one model: align their opsets, wire them up and convert their boundaries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    TensorProto,
    ValueInfoProto,
    defs,
    helper,
    numpy_helper,
)

from onnx_seam.backends.base import BackendChoice
from onnx_seam.chain.manifest import RAISE_OPSET
from onnx_seam.chain.parts import Part
from onnx_seam.graph import protos
from onnx_seam.graph.editing import unused_name
from onnx_seam.graph.encoding import (
    Permutation,
    inverse,
    may_be_quantized,
    moves_channels,
    order_on_entering,
    order_on_leaving,
)
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import DEQUANTIZE, QUANTIZE
from onnx_seam.graph.protos import op_version
from onnx_seam.graph.quantization import QuantParams, constants_only, quant_operands
from onnx_seam.graph.storage.contexts import share_binaries
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.storage.writer import pool_weights
from onnx_seam.graph.tensors import Specs, TensorSpec, is_castable, is_float, may_be_same_shape, numpy_dtype
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Kind, Message, quoted
from onnx_seam.util.option_groups import SizeOptions
from partitioner.opsets.raising import raise_opset
from partitioner.opsets.steps import OpsetError
from partitioner.passes.check import RewriteCheck
from partitioner.passes.edits import AppliedEdits, Edit
from partitioner.passes.joiner import GraphJoiner

_FLOAT = TensorProto.FLOAT
_CONTRIB = "com.microsoft"


class MergeNote(Kind):
    """What merging had to change."""

    CONVERTED = "Nodes were added to convert {listed}, where types or layouts differ."
    RENAMED = "These names stood for several tensors, and got a suffix: {listed}."
    OPSET_RAISED = "The {domain} opset of {model} was raised from {old} to {new}."
    NOT_CHECKED = "{model} could not be run to check that its new opset keeps its values: {cause}"


def merge_parts(
    parts: list[Part], inputs: Specs, outputs: Specs, choice: BackendChoice
) -> tuple[Model, list[Message]]:
    """Join the parts into one model with these inputs and outputs. Return it, and messages.

    The chain must be whole. The result may hold nodes that no output needs.
    """
    models = pool_weights([part.model for part in parts])
    proto, notes = _align_models(models, choice)
    graphs = list(map(Graph, models))
    wiring = _Wiring(models[0].with_proto(proto), inputs)
    for graph in graphs:
        wiring.add(graph)
    ends = {name: wiring.tensor_for(name, _BoundarySide(spec)) for name, spec in outputs.items()}
    whole, clashes = wiring.joiner.build(wiring.inputs, ends)

    first = graphs[0].model.proto.graph
    proto.graph.CopyFrom(GraphProto(name=first.name, metadata_props=first.metadata_props))
    proto.graph.doc_string = first.doc_string
    proto.graph.input.extend(_declaration(name, spec, graphs) for name, spec in inputs.items())
    proto.graph.output.extend(_declaration(name, spec, graphs) for name, spec in outputs.items())
    proto.graph.MergeFrom(whole)
    if _CONTRIB not in protos.opsets_of(proto) and any(node.domain == _CONTRIB for node in whole.node):
        proto.opset_import.append(helper.make_opsetid(_CONTRIB, 1))
    share_binaries(proto)
    if wiring.converted:
        notes.append(MergeNote.CONVERTED(tensors=list(wiring.converted), listed=quoted(wiring.converted)))
    if clashes:
        notes.append(MergeNote.RENAMED(tensors=clashes, listed=quoted(clashes)))
    return models[0].with_proto(proto), notes


def _declaration(name: str, spec: TensorSpec, graphs: list[Graph]) -> ValueInfoProto:
    """Return the declaration of one of the model's inputs or outputs.

    Take a part's own declaration if it says the same, as it may have a description too.
    """
    for graph in graphs:
        if spec in (graph.inputs.get(name), graph.outputs.get(name)):
            return graph.declarations[name]
    return ValueInfoProto(name=name, type=spec.to_proto() if spec.is_typed else None)


class _Wiring:
    """Connects each part's inputs to the outputs of earlier parts, converting them where needed.

    Where two parts give out the same name, the first is taken: `verify` demands that they agree.
    """

    def __init__(self, shell: Model, inputs: Specs) -> None:
        self.joiner, self._shell = GraphJoiner(), shell
        self.inputs = {name: self.joiner.new_tensor(name) for name in inputs}
        self.converted: dict[str, None] = {}
        self._available = {name: (self.inputs[name], _BoundarySide(spec)) for name, spec in inputs.items()}

    def add(self, graph: Graph) -> None:
        """Add the next part, and make its outputs available to later ones."""
        taken = {
            name: self.tensor_for(name, _BoundarySide(spec, graph))
            for name, spec in graph.all_inputs.items()
            if name in self._available
        }
        for name, number in self.joiner.add(graph, taken).items():
            self._available.setdefault(name, (number, _BoundarySide(graph.outputs[name], graph)))

    def tensor_for(self, name: str, consumer: _BoundarySide) -> int:
        """Return the number of a tensor, in the type and layout that `consumer` wants."""
        number, producer = self._available[name]
        opset = protos.opset_of(self._shell.proto)
        if (steps := _conversion(name, producer, consumer, opset)) is None:
            return number
        self.converted[name] = None
        proto = protos.copied_without(self._shell.proto, "functions")
        proto.graph.CopyFrom(steps)
        (made,) = self.joiner.add(Graph(self._shell.with_proto(proto)), {name: number}).values()
        return made


def _align_models(models: Sequence[Model], choice: BackendChoice) -> tuple[ModelProto, list[Message]]:
    """Give the models, in place, common opsets and functions whose names do not clash.

    Return a model with all that they share but no graph, and notes.
    """
    opsets, notes = _common_opsets(models), []
    for model in models:
        notes += _raise_opsets(model, opsets, choice)
    shell = protos.copied_without(models[0].proto, "graph", "functions", "opset_import", "training_info")
    shell.ir_version = max(model.proto.ir_version for model in models)
    shell.opset_import.extend(helper.make_opsetid(*item) for item in opsets.items())
    functions: dict[protos.FunctionKey, FunctionProto] = {}
    for model in models:
        _rename_clashing_functions(model.proto, functions)
        functions |= protos.function_table(model.proto)
        keys = {entry.key for entry in shell.metadata_props}
        shell.metadata_props.extend(entry for entry in model.proto.metadata_props if entry.key not in keys)
    shell.functions.extend(functions.values())
    return shell, notes


def _common_opsets(models: Sequence[Model]) -> dict[str, int]:
    """Return each domain's newest opset in use, as converters declare domains that they never use."""
    declared: dict[str, int] = {}
    used: dict[str, int] = {}
    for model in models:
        domains = set(map(protos.domain_of, protos.all_nodes(model.proto)))
        for domain, version in protos.opsets_of(model.proto).items():
            declared.setdefault(domain, version)
            if domain in domains:
                used[domain] = max(version, used.get(domain, 0))
    return declared | used


def _raise_opsets(model: Model, opsets: dict[str, int], choice: BackendChoice) -> list[Message]:
    """Raise a model to the common opsets, in place, and return notes."""
    own, notes = protos.opsets_of(model.proto), []
    for domain in dict.fromkeys(map(protos.domain_of, protos.all_nodes(model.proto))):
        if domain not in own or own[domain] == opsets[domain]:
            continue
        old, new = own[domain], opsets[domain]
        try:
            if domain:
                _require_same_ops(model.proto, domain, old, new)
            else:
                notes += _raise_and_check(model, new, choice)
        except OpsetError as error:
            raise SeamError(
                f"{model.name} has the {domain or 'ONNX'} opset {old}, and cannot be raised to "
                f"the {new} of another part: {error}",
                "Export or convert the parts with one opset.",
            ) from error
        notes.append(MergeNote.OPSET_RAISED(domain=domain or "ONNX", model=model.name, old=old, new=new))
    return notes


def _raise_and_check(model: Model, opset: int, choice: BackendChoice) -> list[Message]:
    """Raise a model's ONNX opset in place, and raise OpsetError if that changes its values.

    Return a message if the model cannot run here, so that nothing was compared.
    """
    before = TypedGraph.of(Graph(model.with_proto(protos.copied(model.proto))), SizeOptions(), choice)
    replaced = raise_opset(model.proto, opset, before.types)
    after = before.rewritten(model)
    edits = [Edit(RAISE_OPSET, tuple(filter(None, new[-1].output)), tuple(new)) for new in replaced.values()]
    try:
        check = RewriteCheck(before, [AppliedEdits(before, edits, after, [])], None)
    except SeamError as error:
        return [MergeNote.NOT_CHECKED(model=model.name, cause=error.cause)]
    if why := check.failure(after):
        raise OpsetError(why)
    return []


def _require_same_ops(proto: ModelProto, domain: str, old: int, new: int) -> None:
    """Raise OpsetError if an op in use differs between two opsets of a domain that onnx cannot convert."""
    for op_type in (node.op_type for node in protos.all_nodes(proto) if node.domain == domain):
        if op_version(op_type, old, domain) != op_version(op_type, new, domain):
            raise OpsetError(f"{op_type} differs between the two")


def _rename_clashing_functions(proto: ModelProto, taken: dict[protos.FunctionKey, FunctionProto]) -> None:
    """Rename the model's functions that differ from those of the same name in `taken`.

    Renaming a function changes those that call it, which may then clash in their turn.
    """
    while True:
        own = protos.function_table(proto)
        key = next((key for key, function in own.items() if taken.get(key, function) != function), None)
        if key is None:
            return
        own[key].name = unused_name(key[1], {name for _, name, _ in (*taken, *own)})
        for node in protos.all_nodes(proto):
            if protos.function_key(node) == key:
                node.op_type = own[key].name


class _BoundarySide(NamedTuple):
    """One side of a boundary. With no graph, it is the merged model's own input or output."""

    spec: TensorSpec
    graph: Graph | None = None

    def __str__(self) -> str:
        return self.graph.model.name if self.graph else "the model"


def _conversion(name: str, producer: _BoundarySide, consumer: _BoundarySide, opset: int) -> GraphProto | None:
    """Return the nodes that convert `name` from the producer's type and layout to the consumer's, if any."""
    produced, expected = producer.spec, consumer.spec
    if not (produced.is_typed and expected.is_typed) or produced.inner or expected.inner:
        return None
    orders = _layout_transposes(name, producer, consumer)
    source_params, target_params = (
        (None, None)
        if produced.dtype == expected.dtype
        else (_quant_params(name, e) for e in (producer, consumer))
    )
    real_dtypes = (_FLOAT if source_params else produced.dtype, _FLOAT if target_params else expected.dtype)
    is_convertible = (
        all(map(is_float, real_dtypes)) if source_params or target_params else is_castable(*real_dtypes)
    )
    if orders is None or not (produced.dtype == expected.dtype or is_convertible):
        raise SeamError(
            f"{producer} gives {name!r} as {produced}, and {consumer} takes it as {expected}",
            "Convert the parts so that they agree. `verify` shows what changed in them.",
        )
    steps = _ConversionGraph(name, produced, opset)
    if source_params:
        steps.add_scaling(DEQUANTIZE, source_params, produced.dtype)
    if real_dtypes[0] != real_dtypes[1]:
        steps.add("Cast", to=real_dtypes[1])
    for order in orders:
        steps.add("Transpose", perm=order)
    if target_params:
        steps.add_scaling(QUANTIZE, target_params, expected.dtype)
    steps.graph.output.append(ValueInfoProto(name=steps.last, type=expected.to_proto()))
    return steps.graph if steps.graph.node else None


def _quant_params(name: str, end: _BoundarySide) -> QuantParams | None:
    """Return a boundary tensor's scale and zero point, if the part on that side stores them."""
    graph = end.graph
    if graph is None or not may_be_quantized(end.spec.dtype) or not (operands := quant_operands(graph, name)):
        return None
    is_stored = all(graph.array(each) is not None for each in (operands.scale, operands.zero) if each)
    return operands.read(graph, constants_only) if is_stored else None


def _layout_transposes(
    name: str, producer: _BoundarySide, consumer: _BoundarySide
) -> list[Permutation] | None:
    """Return the fewest transposes that make the shapes fit, going by those at the parts' own ends."""
    produced, expected = producer.spec.shape, consumer.spec.shape
    if produced is None or expected is None or may_be_same_shape(produced, expected):
        return []
    leaving = order_on_leaving(producer.graph, name) if producer.graph else None
    entering = order_on_entering(consumer.graph, name) if consumer.graph else None
    moves = [
        order
        for order in (leaving and inverse(leaving), entering)
        if order and len(order) == len(produced) and moves_channels(order)
    ]
    for orders in (moves[:1], moves[1:], moves):
        shape = produced
        for order in orders:
            shape = tuple(shape[axis] for axis in order)
        if may_be_same_shape(shape, expected):
            return orders
    # Runtimes hold a model to the shapes of its inputs only, so those of its outputs may be stale.
    return [] if producer.graph and producer.spec.dtype == consumer.spec.dtype else None


class _ConversionGraph:
    """Builds a graph that is a straight line of nodes, each of which reads the last result."""

    def __init__(self, name: str, spec: TensorSpec, opset: int) -> None:
        self.graph = GraphProto(input=[ValueInfoProto(name=name, type=spec.to_proto())])
        self.last, self._opset = name, opset

    def add(self, op_type: str, *operands: str, **attributes: Any) -> None:
        made = f"{self.last}/{op_type}"
        self.graph.node.append(helper.make_node(op_type, [self.last, *operands], [made], made, **attributes))
        self.last = made

    def add_scaling(self, op_type: str, params: QuantParams, dtype: int) -> None:
        """Add a QuantizeLinear or a DequantizeLinear: onnxruntime's own, if the opset's cannot do it."""
        scale = params.scale.astype(np.float32)
        zero = np.broadcast_to(params.zero, scale.shape) if params.zero.size != scale.size else params.zero
        operands = {
            f"{self.last}/scale": scale,
            f"{self.last}/zero": zero.reshape(scale.shape).astype(numpy_dtype(dtype)),
        }
        self.graph.initializer.extend(numpy_helper.from_array(value, key) for key, value in operands.items())
        domain = None if _is_standard_scaling(op_type, params, dtype, self._opset) else _CONTRIB
        self.add(op_type, *operands, domain=domain, axis=params.axis, block_size=params.block or None)


def _is_standard_scaling(op_type: str, params: QuantParams, dtype: int, opset: int) -> bool:
    """Tell whether an opset's QuantizeLinear or DequantizeLinear takes this dtype and these scales."""
    if not defs.has(op_type, opset):
        return False
    schema = defs.get_schema(op_type, opset)
    has_dtype = TensorSpec(dtype).onnx_type() in schema.inputs[2].types
    return has_dtype and (params.axis is None or "axis" in schema.attributes)
