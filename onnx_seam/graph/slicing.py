"""Turn a set of nodes into a model of its own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto

from onnx_seam.graph import protos
from onnx_seam.graph.editing import unused_name
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.contexts import ContextIndex
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.tensors import TensorSpec


class Slicer:
    """Copies subgraphs out as models, each in time that depends on its own size and not on the model's."""

    def __init__(self, graph: Graph, types: Mapping[str, TensorSpec]) -> None:
        self._graph, self._types = graph, types
        source = graph.model.proto
        self._template = protos.copied_without(source, "graph", "functions", "training_info")
        contents = ("node", "initializer", "sparse_initializer", "input", "output", "value_info")
        self._template.graph.CopyFrom(
            protos.copied_without(source.graph, *contents, "quantization_annotation")
        )
        self._template.graph.name = self._template.graph.name or "graph"
        self._contexts = ContextIndex(graph.model)
        self._annotations = {
            annotation.tensor_name: annotation for annotation in source.graph.quantization_annotation
        }

    def slice(
        self,
        name: str,
        nodes: Sequence[int],
        inputs: Sequence[str],
        outputs: Mapping[str, TensorSpec],
        declares_sizes: bool = False,
    ) -> Model:
        """Copy the nodes, in the order given, with the weights and functions that they use.

        `declares_sizes` adds every fixed shape. A compiler refuses all that follows one that it cannot infer.
        """
        graph = self._graph
        proto = protos.copied(self._template)
        proto.graph.node.extend(graph.nodes[index] for index in nodes)
        proto.graph.input.extend(self._declare(tensor, self._types[tensor]) for tensor in inputs)
        proto.graph.output.extend(self._declare(tensor, spec) for tensor, spec in outputs.items())
        proto.functions.extend(protos.called_functions(proto.graph.node, graph.functions).values())
        self._contexts.complete(proto)
        given = set(inputs)
        produced = [tensor for index in nodes for tensor in graph.writes[index]]
        if given.intersection(produced):
            _rename_shadowed_outputs(proto.graph, given, graph)
        proto.graph.value_info.extend(
            self._declare(tensor, self._types[tensor])
            for tensor in produced
            if tensor not in outputs and tensor not in given
            if tensor in graph.declarations or (declares_sizes and self._types[tensor].is_static)
            if self._types.get(tensor, TensorSpec()).is_typed
        )
        used = dict.fromkeys([*(tensor for index in nodes for tensor in graph.reads[index]), *outputs])
        used.update(dict.fromkeys(self._copy_annotations(proto.graph, [*inputs, *produced, *used])))
        self._add_weights(
            proto, [tensor for tensor in used if tensor in graph.weights and tensor not in given]
        )
        return graph.model.with_proto(proto, name)

    def _copy_annotations(self, target: GraphProto, tensors: Iterable[str]) -> list[str]:
        """Copy quantisation annotations, and return the initializers that they name."""
        named = []
        for tensor in dict.fromkeys(tensors) if self._annotations else ():
            if (annotation := self._annotations.get(tensor)) is not None:
                parameters = [entry.value for entry in annotation.quant_parameter_tensor_names]
                if all(parameter in self._graph.weights for parameter in parameters):
                    target.quantization_annotation.append(annotation)
                    named += parameters
        return named

    def _add_weights(self, proto: ModelProto, names: list[str]) -> None:
        """Copy initializers, and list as inputs those that are defaults or that the IR version demands."""
        for name in names:
            weight = self._graph.weights[name]
            if isinstance(weight, TensorProto):
                proto.graph.initializer.append(weight)
            else:
                proto.graph.sparse_initializer.append(weight)
            if name in self._graph.defaults:
                proto.graph.input.append(
                    self._declare(name, self._types.get(name, self._graph.defaults[name]))
                )
            elif proto.ir_version < 4 and isinstance(weight, TensorProto):
                proto.graph.input.append(
                    self._declare(name, TensorSpec(weight.data_type, tuple(weight.dims)))
                )

    def _declare(self, name: str, spec: TensorSpec) -> ValueInfoProto:
        """Declare a tensor as `spec`, keeping whatever else the source says about it."""
        original = self._graph.declarations.get(name)
        value = ValueInfoProto(name=name) if original is None else protos.copied(original)
        if spec.kind == "opaque":
            return value
        value.ClearField("type")
        if spec.is_typed:
            value.type.CopyFrom(_type_proto(spec))
        if original is not None and spec.is_typed:
            if original.type.denotation:
                value.type.denotation = original.type.denotation
            for axis, old in enumerate(original.type.tensor_type.shape.dim):
                if old.denotation and axis < len(spec.shape or ()):
                    value.type.tensor_type.shape.dim[axis].denotation = old.denotation
        return value


_type_proto = lru_cache(1024)(TensorSpec.to_proto)


def _rename_shadowed_outputs(target: GraphProto, given: set[str], graph: Graph) -> None:
    """Rename node outputs that clash with the slice's inputs, as when a node is kept for another output."""
    for node in target.node:
        for position, name in enumerate(node.output):
            if name in given:
                node.output[position] = unused_name(f"{name}/unused", graph.producer)
