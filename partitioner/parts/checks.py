"""Check that a model which we wrote is valid and loads."""

from __future__ import annotations

import onnx
from onnx import ModelProto

from partitioner.common.errors import LoadError, SeamError, UnsupportedError
from partitioner.common.progress import announced
from partitioner.model import protos
from partitioner.model.storage.stored import Model, is_on_disk
from partitioner.runtime.backend import BackendChoice, brief
from partitioner.runtime.registry import create_backend


def check_loads(model: Model, choice: BackendChoice) -> list[str]:
    """Return warnings, or raise if the model is at fault rather than the runtime."""
    complaint = _checker_complaint(model.proto)
    try:
        with announced(f"loading {model.name}"):
            create_backend(choice).load(model)
    except LoadError as error:
        if complaint or not isinstance(error, UnsupportedError):
            raise SeamError(
                f"{model.name} would not load, so nothing was written: {error.cause}",
                "Check that the source model loads in onnxruntime, "
                "and that any shapes and dtypes given fit it.",
            ) from error
        return [
            f"{model.name} passes onnx.checker, but {choice.name} here "
            f"lacks something that it uses: {error.cause}"
        ]
    return (
        [f"{model.name} loads in {choice.name}, but onnx.checker objects: {complaint}"] if complaint else []
    )


def _checker_complaint(original: ModelProto) -> str | None:
    proto = protos.copied(original)
    for tensor, _ in protos.all_tensors(proto):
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
