"""The OpenVINO backend. Its "provider" is a device, and the options are that device's properties."""

from __future__ import annotations

import sys
import time
from types import ModuleType
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from onnx_seam.backends.base import BackendChoice, BackendNote, NodePlacement, temporary_copy
from onnx_seam.backends.registry import capabilities_of
from onnx_seam.graph import protos
from onnx_seam.graph.editing import remove_named
from onnx_seam.graph.index import interface_of, weights_of
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.graph.tensors import Array, Value, Values, array_dtype, needs_ml_dtypes
from onnx_seam.util.errors import LoadError, RunError, SeamError
from onnx_seam.util.imports import import_extra
from onnx_seam.util.messages import Message, one_line
from onnx_seam.util.notation import split_list

_PRECISION = "INFERENCE_PRECISION_HINT"
_NOT_IN_NUMPY = {"bf16": TensorProto.BFLOAT16, "i4": TensorProto.INT4, "u4": TensorProto.UINT4}
_NOT_IN_NUMPY |= {"f8e4m3": TensorProto.FLOAT8E4M3FN, "f8e5m2": TensorProto.FLOAT8E5M2}


class OpenVinoBackend:
    """Loads models in OpenVINO, on a real device or on a virtual one such as HETERO."""

    def __init__(self, choice: BackendChoice) -> None:
        if choice.custom_ops:
            raise SeamError("OpenVINO cannot load onnxruntime's custom ops", "Use --backend onnxruntime.")
        self.core = _import_openvino().Core()
        self.device = (choice.provider or "CPU").upper()
        virtual_device, _, listed = self.device.partition(":")
        is_virtual = virtual_device in capabilities_of(choice.name).virtual_devices
        members = self._members(virtual_device, listed) if is_virtual else [self._require_device(self.device)]
        given = dict(choice.options)
        # Left alone, OpenVINO picks bfloat16 on CPUs that have it.
        wanted = {_PRECISION: "f32", "INFERENCE_NUM_THREADS": str(choice.threads)} | given
        unclaimed = set(given)
        try:
            for device in dict.fromkeys((*members, virtual_device)):
                supported = self.core.get_property(device, "SUPPORTED_PROPERTIES")
                unclaimed -= set(supported)
                # A key that nothing lists goes to the device that was named, to take or to refuse.
                keys = {*supported, *(unclaimed if device == virtual_device else ())}
                self.core.set_property(device, {key: value for key, value in wanted.items() if key in keys})
        except RuntimeError as error:
            raise SeamError(
                f"OpenVINO refused its options: {one_line(error)}", "Correct --provider."
            ) from error

    def load(self, model: Model) -> OpenVinoSession:
        return OpenVinoSession(self, model)

    def _members(self, virtual_device: str, listed: str) -> list[str]:
        """Return a virtual device's members, from `GPU,CPU`, `CPU(4)`, or `-GPU` for all but that."""
        names = [name.partition("(")[0] for name in split_list(listed)]
        if not names and virtual_device != "AUTO":
            raise SeamError(
                f"{virtual_device} needs a list of devices",
                f"Write it as --provider {virtual_device}:GPU,CPU",
            )
        included = [self._require_device(name) for name in names if name[:1] != "-"]
        return included or self.core.available_devices

    def _require_device(self, device: str) -> str:
        available = self.core.available_devices
        if not any(device in (name, name.partition(".")[0]) for name in available):
            raise SeamError(
                f"OpenVINO has no device {device!r}",
                f"Available: {', '.join(available)}. AUTO and HETERO:A,B combine them.",
            )
        return device


class OpenVinoSession:
    """A model in OpenVINO. It is compiled for each run's shapes, as OpenVINO refuses many dynamic parts."""

    def __init__(self, backend: OpenVinoBackend, model: Model) -> None:
        self.notes: list[Message] = []
        self.compile_seconds = 0.0
        self._backend, self._source = backend, model
        self._defaults = interface_of(model.proto, weights_of(model.proto.graph)).defaults
        self._outputs = [value.name for value in model.proto.graph.output]
        self._read_model(frozenset())

    def run(self, feeds: Values) -> Values:
        started, self.compile_seconds = time.perf_counter(), 0.0
        if (overridden := frozenset(feeds.keys() & self._defaults)) != self._overridden:
            self._read_model(overridden)
        try:
            ports = zip(self._model.inputs, self._inputs, strict=True)
            tensors = [self._to_openvino(port, feeds[name]) for port, name in ports]
            shapes = [list(tensor.shape) for tensor in tensors]
            if shapes != self._shapes:
                self._compile(shapes)
            request = self._compiled.create_infer_request()
            self.compile_seconds = time.perf_counter() - started
            request.infer(tensors)
            return dict(zip(self._outputs, map(_from_openvino, request.output_tensors), strict=True))
        except Exception as error:
            raise RunError(one_line(error)) from error

    def placements(self) -> list[NodePlacement]:
        """Return the nodes that the device does not take. If there are none, see that it compiles."""
        core, device = self._backend.core, self._backend.device
        producers = {name: node for node in self._source.proto.graph.node for name in node.output}
        try:
            supported = core.query_model(self._model, device)
            left, consumer_output = [], dict[str, str]()
            for op in reversed(self._model.get_ordered_ops()):
                # One node may have become several ops, of which only the last has its output's name.
                # So walk backwards, and give an unnamed op the name of the one that reads it.
                own = (name for port in op.outputs() for name in port.get_names() if name in producers)
                name = next(own, None) or consumer_output.get(op.get_friendly_name())
                if name is None or op.get_type_name() in ("Parameter", "Constant", "Result"):
                    continue
                consumer_output.update(
                    (port.get_node().get_friendly_name(), name) for port in op.input_values()
                )
                if op.get_friendly_name() not in supported:
                    node = producers[name]
                    left.append(NodePlacement(node.name, node.op_type, is_on_device=False))
            if not left and self._model.is_dynamic():
                core.compile_model(self._model, device)
            elif not left:
                self._compile([list(port.shape) for port in self._model.inputs])
        except Exception as error:
            raise LoadError(one_line(error)) from error
        return left

    def _read_model(self, overridden: frozenset[str]) -> None:
        """Convert the model, with plain inputs for the defaults that are `overridden`.

        Left alone, OpenVINO makes a constant of every default.
        """
        proto = protos.copied(self._source.proto)
        remove_named(proto.graph.initializer, overridden)
        scratch = Scratch()
        path = temporary_copy(self._source.with_proto(proto), scratch)
        try:
            self._model = self._backend.core.read_model(path)
        except Exception as error:
            raise LoadError(one_line(error)) from error
        self._scratch, self._overridden = scratch, overridden
        # Inputs keep their order but not always their names: one that Dropout reads takes its output's.
        self._inputs = list(interface_of(proto, weights_of(proto.graph)).inputs)
        self._shapes: list[list[int]] | None = None
        self._compiled: Any = None

    def _compile(self, shapes: list[list[int]]) -> None:
        """Compile for these input shapes, and note the precision that each device chose."""
        self._shapes = self._compiled = None
        model = self._model.clone()
        if shapes:
            partial_shape = _import_openvino().PartialShape
            model.reshape({position: partial_shape(shape) for position, shape in enumerate(shapes)})
        self._compiled = self._backend.core.compile_model(model, self._backend.device)
        self._shapes = shapes
        compiled = self._compiled
        if _PRECISION in compiled.get_property("SUPPORTED_PROPERTIES"):
            by_device = {self._backend.device: {_PRECISION: compiled.get_property(_PRECISION)}}
        else:
            by_device = compiled.get_property("DEVICE_PROPERTIES")
        self.notes = [
            BackendNote.PRECISION(
                runtime="OpenVINO", device=device, precision=own[_PRECISION].get_type_name()
            )
            for device, own in by_device.items()
            if _PRECISION in own
        ]

    @staticmethod
    def _to_openvino(port: Any, value: Value) -> Any:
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


def _import_openvino() -> ModuleType:
    """Import OpenVINO with its telemetry off."""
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
