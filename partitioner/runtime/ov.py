"""The OpenVINO backend. Its "provider" is a device, and the options are that device's properties."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from partitioner.common.errors import LoadError, RunError, SeamError, import_extra
from partitioner.common.reasons import Reason
from partitioner.model.storage.scratch import Scratch
from partitioner.model.storage.stored import Model
from partitioner.model.tensors import Array, Values, array_dtype, needs_ml_dtypes
from partitioner.runtime.backend import BackendChoice, Note, brief, temporary_copy

_PRECISION = "INFERENCE_PRECISION_HINT"
_NOT_IN_NUMPY = {"bf16": TensorProto.BFLOAT16, "i4": TensorProto.INT4, "u4": TensorProto.UINT4}
_NOT_IN_NUMPY |= {"f8e4m3": TensorProto.FLOAT8E4M3FN, "f8e5m2": TensorProto.FLOAT8E5M2}


def _import_openvino() -> ModuleType:
    # Importing openvino sends a usage event. Older releases ignore the opt-out variable, but all use
    # a stub when the telemetry package cannot be imported.
    hidden = "openvino_telemetry" not in sys.modules
    if hidden:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        return import_extra("openvino", "openvino")
    finally:
        if hidden:
            del sys.modules["openvino_telemetry"]


class OpenVinoBackend:
    def __init__(self, choice: BackendChoice) -> None:
        if choice.custom_ops:
            raise SeamError("OpenVINO cannot load onnxruntime's custom ops", "Use --backend onnxruntime.")
        self.core = _import_openvino().Core()
        self.device = (choice.provider or "CPU").upper()
        available = self.core.available_devices
        if not any(self.device in (name, name.partition(".")[0]) for name in available):
            raise SeamError(f"OpenVINO has no device {self.device!r}", f"Available: {', '.join(available)}.")
        supported = self.core.get_property(self.device, "SUPPORTED_PROPERTIES")
        # Left alone, OpenVINO picks bfloat16 on CPUs that have it.
        wanted = {_PRECISION: "f32", "INFERENCE_NUM_THREADS": str(choice.threads)}
        properties = {key: value for key, value in wanted.items() if key in supported} | dict(choice.options)
        try:
            self.core.set_property(self.device, properties)
        except RuntimeError as error:
            raise SeamError(f"OpenVINO refused its options: {brief(error)}", "Correct --provider.") from error

    def load(self, model: Model) -> OpenVinoSession:
        return OpenVinoSession(self, model)


class OpenVinoSession:
    """Compiles for the shapes that it is given, since OpenVINO refuses many dynamic parts."""

    def __init__(self, backend: OpenVinoBackend, model: Model) -> None:
        self.notes: list[Reason] = []
        self._backend = backend
        self._scratch = Scratch()
        self._outputs = [value.name for value in model.proto.graph.output]
        path = temporary_copy(model, self._scratch)
        try:
            self._model = backend.core.read_model(path)
        except Exception as error:
            raise LoadError(brief(error)) from error
        self._shapes: list[list[int]] | None = None
        self._compiled: Any = None

    def run(self, feeds: Values) -> Values:
        try:
            tensors = [self._feed_for(port, feeds) for port in self._model.inputs]
            shapes = [list(tensor.shape) for tensor in tensors]
            if shapes != self._shapes:
                self._compile(shapes)
            request = self._compiled.create_infer_request()
            request.infer(tensors)
            return dict(zip(self._outputs, map(_from_openvino, request.output_tensors), strict=True))
        except Exception as error:
            raise RunError(brief(error)) from error

    def _compile(self, shapes: list[list[int]]) -> None:
        self._shapes = self._compiled = None
        model = self._model.clone()
        if shapes:
            partial_shape = _import_openvino().PartialShape
            model.reshape({position: partial_shape(shape) for position, shape in enumerate(shapes)})
        self._compiled = self._backend.core.compile_model(model, self._backend.device)
        self._shapes = shapes
        precision = self._compiled.get_property(_PRECISION).get_type_name()
        self.notes = [Note.PRECISION(runtime="OpenVINO", device=self._backend.device, precision=precision)]

    @staticmethod
    def _feed_for(port: Any, feeds: Values) -> Any:
        value = next(feeds[name] for name in port.get_names() if name in feeds)
        if not isinstance(value, np.ndarray):
            raise TypeError("OpenVINO takes tensors only, not sequences, maps or empty optionals")
        if needs_ml_dtypes(array_dtype(value)):
            openvino = _import_openvino()
            packed = openvino.Tensor(port.element_type, openvino.Shape(value.shape))
            packed.data.reshape(-1).view(np.uint8)[:] = np.frombuffer(
                numpy_helper.from_array(value).raw_data, np.uint8
            )
            return packed
        # onnxruntime's int64 is C's `long long`, which OpenVINO does not recognise.
        return value.view(value.dtype.str) if value.dtype.kind in "iu" else value


def _from_openvino(tensor: Any) -> Array:
    dtype = _NOT_IN_NUMPY.get(tensor.element_type.get_type_name())
    if dtype is None:
        return np.array(tensor.data)
    return numpy_helper.to_array(
        TensorProto(data_type=dtype, dims=list(tensor.shape), raw_data=tensor.data.tobytes())
    )
