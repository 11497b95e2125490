"""Join graphs into one, keeping equal weights and nodes once, and renaming tensors whose names clash."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from onnx import GraphProto, NodeProto, SparseTensorProto, TensorProto, ValueInfoProto, helper

from onnx_seam.graph import protos
from onnx_seam.graph.editing import claim_name, rename_tensors
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.model import is_on_disk
from onnx_seam.graph.tensors import TensorSpec


@dataclass
class _Addition:
    """What a graph adds to those before it."""

    graph: Graph
    numbers: dict[str, int]  # of all its tensors
    weights: list[str] = field(default_factory=list)
    nodes: list[int] = field(default_factory=list)


class GraphJoiner:
    """Collects graphs, whose models must be pooled, and builds their union.

    Tensors go by number until the end, as one name may mean another tensor in each graph.
    """

    def __init__(self) -> None:
        self._names: list[str] = []  # by number: each tensor's preferred name
        self._numbers: dict[Hashable, int] = {}  # by what a tensor holds, or how it is made
        self._additions: list[_Addition] = []

    def new_tensor(self, name: str) -> int:
        """Return the number of a new tensor that would like this name."""
        self._names.append(name)
        return len(self._names) - 1

    def add(self, graph: Graph, given: Mapping[str, int]) -> dict[str, int]:
        """Add a graph, and return the numbers of its outputs.

        `given` numbers its inputs, and any defaults that are overridden.
        """
        addition, fixed_names = _Addition(graph, dict(given)), _fixed_names(graph)
        for name in graph.weights:
            if name not in given and self._number_tensors(
                addition, {name: _weight_key(graph, name, fixed_names)}
            ):
                addition.weights.append(name)
        for index, made in enumerate(graph.writes):
            if made and protos.constant_tensor(graph.nodes[index]) is not None:
                keys = {made[0]: _weight_key(graph, made[0], fixed_names)}
            else:
                work = _node_key(addition, index) if graph.is_deterministic(index) else object()
                keys = {name: (work, name) for name in made}
            if self._number_tensors(addition, keys):
                addition.nodes.append(index)
        self._additions.append(addition)
        return {name: addition.numbers[name] for name in graph.outputs}

    def _number_tensors(self, addition: _Addition, keys: Mapping[str, Hashable]) -> bool:
        """Number the tensors, and tell whether they are new."""
        is_new = any(key not in self._numbers for key in keys.values())
        if is_new:
            self._numbers.update((key, self.new_tensor(name)) for name, key in keys.items())
        addition.numbers.update((name, self._numbers[key]) for name, key in keys.items())
        return is_new

    def build(self, inputs: Mapping[str, int], outputs: Mapping[str, int]) -> tuple[GraphProto, list[str]]:
        """Return the union, less the model's own inputs and outputs, and the names that got a suffix."""
        used = {*self._names, *inputs, *outputs}
        for addition in self._additions:
            used |= protos.all_names(addition.graph.model.proto)
        names, clashes = self._final_names(inputs, outputs, used)
        whole = GraphProto()
        defined = {
            *inputs,
            *(names[addition.numbers[name]] for addition in self._additions for name in addition.weights),
        }
        for addition in self._additions:
            own = _renamed_graph(addition, {name: names[number] for name, number in addition.numbers.items()})
            for node in own.node:
                clashes += _rename_in_bodies(node, defined, used)
                defined.update(node.output)
            whole.MergeFrom(own)
        whole.node.extend(
            helper.make_node("Identity", [names[number]], [name])
            for name, number in outputs.items()
            if name != names[number] and name not in inputs
        )
        return whole, list(dict.fromkeys(clashes))

    def _final_names(
        self, inputs: Mapping[str, int], outputs: Mapping[str, int], used: set[str]
    ) -> tuple[dict[int, str], list[str]]:
        """Give each tensor its final name. Return those by number, and the names that clashed.

        The model's own names go first, and then those of boundaries, which are surely the source's.
        """
        names = {number: name for name, number in inputs.items()}
        for name in (name for name in outputs if name not in inputs):
            names.setdefault(outputs[name], name)
        taken, clashes = {*inputs, *outputs}, []
        boundaries = (
            addition.numbers[name] for addition in self._additions for name in addition.graph.outputs
        )
        for number in (*boundaries, *range(len(self._names))):
            if number not in names:
                name = self._names[number]
                if name in taken:
                    clashes.append(name)
                    name = claim_name(name, used)
                names[number] = name
                taken.add(name)
        return names, clashes


def _fixed_names(graph: Graph) -> set[str]:
    """Return the weights that an equal one of another name cannot stand for.

    They are overridable, or outputs, or read by a body, which might define the other name itself.
    """
    with_bodies = (index for index, node in enumerate(graph.nodes) if any(protos.bodies(node)))
    return {*graph.defaults, *graph.outputs, *(name for index in with_bodies for name in graph.reads[index])}


def _weight_key(graph: Graph, name: str, fixed_names: set[str]) -> Hashable:
    """Return a key that is equal for weights which can be kept once.

    Large weights that are equal are one, whatever their names. For small ones it is not worth it.
    """
    weight = graph.stored_weight(name)
    assert weight is not None
    if isinstance(weight, SparseTensorProto):
        return name, weight.SerializeToString(deterministic=True)
    form = (weight.data_type, tuple(weight.dims), name in graph.defaults)
    if is_on_disk(weight):
        return name if name in fixed_names else None, form, graph.model.extent(weight)
    values = weight.string_data if weight.data_type == TensorProto.STRING else graph.model.chunks(weight)
    return name, form, tuple(values)


def _node_key(addition: _Addition, index: int) -> Hashable:
    """Return a key that is equal for nodes which do the same to the same tensors."""
    node = protos.copied_without(addition.graph.nodes[index], "name", "doc_string", "metadata_props")
    operands = tuple(addition.numbers[name] for name in addition.graph.reads[index])
    return node.SerializeToString(deterministic=True), operands


def _renamed_graph(addition: _Addition, names: dict[str, str]) -> GraphProto:
    """Return what a graph adds, under the final names."""
    graph = addition.graph
    own = GraphProto(node=[graph.nodes[index] for index in addition.nodes])
    for name in addition.weights:
        weight = graph.weights[name]
        if isinstance(weight, TensorProto):
            own.initializer.append(weight)
        else:
            own.sparse_initializer.append(weight)
    own.input.extend(graph.declarations[name] for name in addition.weights if name in graph.defaults)
    made = [name for index in addition.nodes for name in graph.writes[index]]
    own.value_info.extend(_without_symbols(graph.declarations[n] for n in made if n in graph.declarations))
    rename_tensors(own, {old: new for old, new in names.items() if old != new})
    own.quantization_annotation.extend(graph.model.proto.graph.quantization_annotation)
    for note in own.quantization_annotation:
        note.tensor_name = names.get(note.tensor_name, note.tensor_name)
        for entry in note.quant_parameter_tensor_names:
            entry.value = names.get(entry.value, entry.value)
    return own


def _without_symbols(values: Iterable[ValueInfoProto]) -> Iterable[ValueInfoProto]:
    """Copy declarations, with symbolic sizes left unnamed.

    Two parts may mean different sizes by one symbol, and a runtime would take them to be equal.
    """
    for value in map(protos.copied, values):
        spec = TensorSpec.from_proto(value.type)
        if spec.leaf.dtype and any(isinstance(size, str) for size in spec.leaf.shape or ()):
            value.type.CopyFrom(
                spec.map_dims(lambda size: size if isinstance(size, int) else None).to_proto()
            )
        yield value


def _rename_in_bodies(node: NodeProto, outer: set[str], used: set[str]) -> list[str]:
    """Rename what a node's bodies make, where the name is already defined outside. Return those names."""
    clashes = []
    for body in (body for inner in protos.nested_nodes([node]) for body in protos.bodies(inner)):
        for name in [name for inner in body.node for name in inner.output if name and name in outer]:
            rename_tensors(body, {name: claim_name(name, used)})
            clashes.append(name)
    return clashes
