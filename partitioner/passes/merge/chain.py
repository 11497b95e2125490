"""Wire the parts of a chain to each other, in one model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnx import FunctionProto, GraphProto, ModelProto, ValueInfoProto, helper

from onnx_seam.backends.base import BackendChoice
from onnx_seam.chain.parts import Part
from onnx_seam.graph import protos
from onnx_seam.graph.editing import unused_name
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.contexts import share_binaries
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.storage.writer import pooled
from onnx_seam.graph.tensors import Specs, TensorSpec
from onnx_seam.shapes.inference import infer_types
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import quoted
from partitioner.passes.merge.conversions import End, bridge
from partitioner.passes.merge.joiner import Joiner
from partitioner.passes.opsets import CannotRaise, op_version, raised


class Merged(NamedTuple):
    model: Model
    notes: list[str]


def merged(parts: list[Part], inputs: Specs, outputs: Specs, choice: BackendChoice) -> Merged:
    """The chain must be whole. The result may hold nodes that no output needs."""
    models = pooled([part.model for part in parts])
    proto, notes = align(models, choice)
    graphs = list(map(Graph, models))
    wiring = _Wiring(models[0].with_proto(proto), inputs)
    for graph in graphs:
        wiring.add(graph)
    ends = {name: wiring.fitted(name, End(spec)) for name, spec in outputs.items()}
    whole, clashes = wiring.joiner.joined(wiring.inputs, ends)

    first = graphs[0].model.proto.graph
    proto.graph.CopyFrom(GraphProto(name=first.name, metadata_props=first.metadata_props))
    proto.graph.doc_string = first.doc_string
    proto.graph.input.extend(_declared(name, spec, graphs) for name, spec in inputs.items())
    proto.graph.output.extend(_declared(name, spec, graphs) for name, spec in outputs.items())
    proto.graph.MergeFrom(whole)
    share_binaries(proto)
    if wiring.converted:
        notes.append(
            f"Nodes were added to convert {quoted(wiring.converted)}, where types or layouts differ."
        )
    if clashes:
        notes.append(f"These names stood for several tensors, and got a suffix: {quoted(clashes)}.")
    return Merged(models[0].with_proto(proto), notes)


def _declared(name: str, spec: TensorSpec, graphs: list[Graph]) -> ValueInfoProto:
    """Take a part's own declaration if it says the same, as it may have a description too."""
    for graph in graphs:
        if spec in (graph.inputs.get(name), graph.outputs.get(name)):
            return graph.declarations[name]
    return ValueInfoProto(name=name, type=spec.to_proto() if spec.is_typed else None)


class _Wiring:
    """Where two parts give out the same name, the first is taken: `verify` demands that they agree."""

    def __init__(self, shell: Model, inputs: Specs) -> None:
        self.joiner, self._shell = Joiner(), shell
        self.inputs = {name: self.joiner.new_tensor(name) for name in inputs}
        self.converted: dict[str, None] = {}
        self._given = {name: (self.inputs[name], End(spec)) for name, spec in inputs.items()}

    def add(self, graph: Graph) -> None:
        taken = {
            name: self.fitted(name, End(spec, graph))
            for name, spec in (graph.inputs | graph.defaults).items()
            if name in self._given
        }
        for name, number in self.joiner.add(graph, taken).items():
            self._given.setdefault(name, (number, End(graph.outputs[name], graph)))

    def fitted(self, name: str, taker: End) -> int:
        """Return the number of a tensor, in the form that `taker` wants."""
        number, giver = self._given[name]
        if (steps := bridge(name, giver, taker)) is None:
            return number
        self.converted[name] = None
        proto = protos.copied_without(self._shell.proto, "functions")
        proto.graph.CopyFrom(steps)
        (made,) = self.joiner.add(Graph(self._shell.with_proto(proto)), {name: number}).values()
        return made


def align(models: Sequence[Model], choice: BackendChoice) -> tuple[ModelProto, list[str]]:
    """Change the models in place. Return a model with all that they share but no graph, and notes."""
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
    """Take the newest that is in use, as converters declare domains that they never use."""
    declared: dict[str, int] = {}
    used: dict[str, int] = {}
    for model in models:
        domains = set(map(protos.domain_of, protos.all_nodes(model.proto)))
        for domain, version in protos.opsets_of(model.proto).items():
            declared.setdefault(domain, version)
            if domain in domains:
                used[domain] = max(version, used.get(domain, 0))
    return declared | used


def _raise_opsets(model: Model, opsets: dict[str, int], choice: BackendChoice) -> list[str]:
    own, notes = protos.opsets_of(model.proto), []
    for domain in dict.fromkeys(map(protos.domain_of, protos.all_nodes(model.proto))):
        if domain not in own or own[domain] == opsets[domain]:
            continue
        old, new = own[domain], opsets[domain]
        try:
            if domain:
                _require_same_ops(model.proto, domain, old, new)
            else:
                raised(model.proto, new, infer_types(Graph(model), choice=choice))
        except CannotRaise as error:
            raise SeamError(
                f"{model.name} has the {domain or 'ONNX'} opset {old}, and cannot be raised to "
                f"the {new} of another part: {error}",
                "Export or convert the parts with one opset.",
            ) from error
        notes.append(f"The {domain or 'ONNX'} opset of {model.name} was raised from {old} to {new}.")
    return notes


def _require_same_ops(proto: ModelProto, domain: str, old: int, new: int) -> None:
    """onnx converts only its main domain, so another's opset can rise only if no op in use has changed."""
    for op_type in (node.op_type for node in protos.all_nodes(proto) if node.domain == domain):
        if op_version(op_type, old, domain) != op_version(op_type, new, domain):
            raise CannotRaise(f"{op_type} differs between the two")


def _rename_clashing_functions(proto: ModelProto, taken: dict[protos.FunctionKey, FunctionProto]) -> None:
    """Renaming a function changes those that call it, which may then clash in their turn."""
    while True:
        own = protos.function_table(proto)
        key = next((key for key, function in own.items() if taken.get(key, function) != function), None)
        if key is None:
            return
        own[key].name = unused_name(key[1], {name for _, name, _ in (*taken, *own)})
        for node in protos.all_nodes(proto):
            if protos.function_key(node) == key:
                node.op_type = own[key].name
