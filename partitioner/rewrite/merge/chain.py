"""Wire the parts of a chain to each other, in one model."""

from __future__ import annotations

from typing import NamedTuple

from onnx import GraphProto, ValueInfoProto

from partitioner.common.errors import quoted
from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.model.storage.contexts import share_binaries
from partitioner.model.storage.sharing import pooled
from partitioner.model.storage.stored import Model
from partitioner.model.tensors import Specs, TensorSpec
from partitioner.parts.part import Part
from partitioner.rewrite.merge.aligning import align
from partitioner.rewrite.merge.bridging import End, bridge
from partitioner.rewrite.merge.joining import Joiner
from partitioner.runtime.backend import BackendChoice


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
