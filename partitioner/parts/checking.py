"""Check that a part loads, and tell our own faults from those that the source has too."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import onnx
from onnx import ModelProto, NodeProto, TensorProto

from partitioner.common.errors import LoadError, SeamError, UnsupportedError
from partitioner.common.progress import announced
from partitioner.model import protos
from partitioner.model.slicing import Slicer
from partitioner.model.storage.stored import Model, is_on_disk, may_refer_to_files
from partitioner.model.tensors import TensorSpec
from partitioner.runtime.backend import brief
from partitioner.runtime.registry import create_backend
from partitioner.shapes.typed import TypedGraph


class LoadCheck:
    def __init__(self, source: TypedGraph) -> None:
        self._source, self._backend = source, create_backend(source.choice)

    def warnings(self, part: Model) -> list[str]:
        """Raise if the part is at fault rather than the runtime or the source."""
        complaint, runtime = _checker_complaint(part.proto), self._source.choice.name
        error = self._load_error(part)
        if error is None:
            return (
                [f"{part.name} loads in {runtime}, but onnx.checker objects: {complaint}"]
                if complaint
                else []
            )
        if isinstance(error, UnsupportedError) and not complaint:
            return [
                f"{part.name} passes onnx.checker, but {runtime} here "
                f"lacks something that it uses: {error.cause}"
            ]
        for node, cause in () if self._source_loads else self._unloadable_nodes(part):
            return [
                f"{part.name} does not load in {runtime}, and neither does the source, because of "
                f"the {node.op_type} node {protos.label(node)!r}: {cause}"
            ]
        raise SeamError(
            f"{part.name} would not load, so nothing was written: {error.cause}",
            "Check that the source model loads in onnxruntime, and that any shapes and dtypes given fit it.",
        ) from error

    def _load_error(self, model: Model) -> LoadError | None:
        try:
            with announced(f"loading {model.name}"):
                self._backend.load(model)
        except LoadError as error:
            return error
        return None

    @cached_property
    def _source_loads(self) -> bool:
        return self._load_error(self._source.graph.model) is None

    @cached_property
    def _shapeless(self) -> Slicer:
        """Slices with no shapes that we could get wrong, and with float32 for a dtype that nothing gives."""
        types = {
            name: spec.without_shape() if spec.is_typed else TensorSpec(TensorProto.FLOAT)
            for name, spec in self._source.types.items()
        }
        return Slicer(self._source.graph, types)

    def _unloadable_nodes(self, part: Model) -> Iterator[tuple[NodeProto, str]]:
        """Load each of a part's nodes alone, as the source has it."""
        graph, types = self._source.graph, self._source.types
        made = (name for node in part.proto.graph.node for name in node.output if name in graph.producer)
        for index in dict.fromkeys(graph.producer[name] for name in made):
            node = graph.nodes[index]
            inputs = [name for name in graph.reads[index] if name not in graph.weights]
            is_typed = all(types[name].is_typed for name in inputs)
            # With a made-up dtype, a failure means something only if the op itself is unknown.
            if protos.is_op(node, "Constant") or (not is_typed and protos.is_standard(node)):
                continue
            outputs = dict.fromkeys(graph.writes[index], TensorSpec())
            error = self._load_error(self._shapeless.slice(part.name, [index], inputs, outputs))
            if error is not None and (is_typed or isinstance(error, UnsupportedError)):
                yield node, error.cause


def _checker_complaint(original: ModelProto) -> str | None:
    proto = protos.copied(original)
    for tensor, _ in protos.all_tensors(proto) if may_refer_to_files(proto) else ():
        if is_on_disk(tensor):
            tensor.external_data[0].value = "#"  # the checker's sign for data that is not in a file
    for value in (*proto.graph.input, *proto.graph.output):
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.shape.SetInParent()  # an unknown rank gets its own warning
    try:
        onnx.checker.check_model(proto)
    except onnx.checker.ValidationError as error:
        return brief(error)
    return None
