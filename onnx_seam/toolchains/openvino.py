"""The OpenVINO backend. Its "provider" is a device, and the options are that device's properties."""

from __future__ import annotations

import io
import sys
import time
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from onnx_seam.util.errors import SeamError
from onnx_seam.util.imports import import_extra
from onnx_seam.util.messages import one_line

VIRTUAL_DEVICES = ("AUTO", "HETERO", "MULTI", "BATCH")
_PRECISION = "INFERENCE_PRECISION_HINT"
_NOT_IN_NUMPY = {
    "bf16": "BFLOAT16",
    "i4": "INT4",
    "u4": "UINT4",
    "f8e4m3": "FLOAT8E4M3FN",
    "f8e5m2": "FLOAT8E5M2",
}


class OpenVino:
    """Loads models in OpenVINO, on a real device or on a virtual one such as HETERO."""

    def __init__(self, provider: str = "CPU", *, settings: Mapping[str, Any], **given: str) -> None:
        if settings["custom_ops"]:
            raise SeamError("OpenVINO cannot load onnxruntime's custom ops", "Use --backend onnxruntime.")
        openvino = _import_openvino()
        self.core, self.device = openvino.Core(), provider.upper()
        self.version = f"OpenVINO {openvino.__version__}"
        self.notes: list[str] = []
        virtual_device, _, listed = self.device.partition(":")
        is_virtual = virtual_device in VIRTUAL_DEVICES
        members = self._members(virtual_device, listed) if is_virtual else [self._require_device(self.device)]
        # Left alone, OpenVINO picks bfloat16 on CPUs that have it.
        wanted = {_PRECISION: "f32", "INFERENCE_NUM_THREADS": str(settings["threads"])} | given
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

    def load(self, path: str) -> OpenVinoSession:
        return OpenVinoSession(self, self.core.read_model(path))

    def compile(self, path: str, prefix: str) -> str:
        compiled, target = self.core.compile_model(self.core.read_model(path), self.device), f"{prefix}.blob"
        Path(target).write_bytes(compiled.export_model().getvalue())
        return target

    def load_compiled(self, path: str) -> OpenVinoSession:
        compiled = self.core.import_model(io.BytesIO(Path(path).read_bytes()), self.device)
        self.note_precision(compiled)
        return OpenVinoSession(self, None, compiled)

    def note_precision(self, compiled: Any) -> None:
        """Note the precision that each device chose for a compiled model."""
        if _PRECISION in compiled.get_property("SUPPORTED_PROPERTIES"):
            by_device = {self.device: {_PRECISION: compiled.get_property(_PRECISION)}}
        else:
            by_device = compiled.get_property("DEVICE_PROPERTIES")
        notes = (
            f"OpenVINO ran on {device} in {own[_PRECISION].get_type_name()}"
            for device, own in by_device.items()
            if _PRECISION in own
        )
        self.notes = list(dict.fromkeys([*self.notes, *notes]))

    def _members(self, virtual_device: str, listed: str) -> list[str]:
        """Return a virtual device's members, from `GPU,CPU`, `CPU(4)`, or `-GPU` for all but that."""
        names = [name.partition("(")[0] for name in listed.split(",") if name]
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

    def __init__(self, backend: OpenVino, model: Any, compiled: Any = None) -> None:
        """With no `model`, it runs the one that is `compiled` already."""
        self.compile_seconds = 0.0
        self._backend, self._model, self._compiled = backend, model, compiled
        self._shapes: list[list[int]] | None = None

    def run(self, names: Sequence[str], feeds: Mapping[str, Any]) -> list[Any]:
        """Return the outputs. Inputs go by position, since one that Dropout reads takes its output's name."""
        started, self.compile_seconds = time.perf_counter(), 0.0
        ports = (self._compiled if self._model is None else self._model).inputs
        if len(ports) != len(feeds):
            raise ValueError(f"OpenVINO wants {len(ports)} inputs, and the part has {len(feeds)}")
        tensors = list(map(_to_openvino, ports, feeds.values()))
        shapes = [list(tensor.shape) for tensor in tensors]
        if self._model is not None and shapes != self._shapes:
            self._compile(shapes)
        request = self._compiled.create_infer_request()
        self.compile_seconds = time.perf_counter() - started
        request.infer(tensors)
        return list(map(_from_openvino, request.output_tensors))

    def placements(self) -> list[tuple[str, str, bool]]:
        """Say which ops the device takes, by the tensors that they make. If all, see that it compiles."""
        if self._compiled is not None:  # OpenVINO never falls back by itself
            return []
        core, device = self._backend.core, self._backend.device
        supported, placements, consumer_output = core.query_model(self._model, device), [], dict[str, str]()
        for op in reversed(self._model.get_ordered_ops()):
            # One node may have become several ops, of which only the last has its output's name.
            # So walk backwards, and give an unnamed op the name of the one that reads it.
            own = (name for port in op.outputs() for name in sorted(port.get_names()))
            name = next(own, None) or consumer_output.get(op.get_friendly_name())
            if name is None or op.get_type_name() in ("Parameter", "Constant", "Result"):
                continue
            consumer_output.update((port.get_node().get_friendly_name(), name) for port in op.input_values())
            placements.append((name, op.get_type_name(), op.get_friendly_name() in supported))
        if all(is_taken for _, _, is_taken in placements):
            if self._model.is_dynamic():
                core.compile_model(self._model, device)
            else:
                self._compile([list(port.shape) for port in self._model.inputs])
        return placements

    def _compile(self, shapes: list[list[int]]) -> None:
        self._shapes = self._compiled = None
        model, backend = self._model.clone(), self._backend
        if shapes:
            partial_shape = _import_openvino().PartialShape
            model.reshape({position: partial_shape(shape) for position, shape in enumerate(shapes)})
        self._compiled = backend.core.compile_model(model, backend.device)
        backend.note_precision(self._compiled)
        self._shapes = shapes


def _to_openvino(port: Any, value: object) -> Any:
    if not isinstance(value, np.ndarray):
        raise TypeError("OpenVINO takes tensors only, not sequences, maps or empty optionals")
    if port.element_type.get_type_name() in _NOT_IN_NUMPY:  # only these need onnx, which packs them
        openvino, data = _import_openvino(), import_module("onnx").numpy_helper.from_array(value).raw_data
        packed = openvino.Tensor(port.element_type, openvino.Shape(value.shape))
        packed.data.reshape(-1).view(np.uint8)[:] = np.frombuffer(data, np.uint8)
        return packed
    # onnxruntime's int64 is C's `long long`, which OpenVINO does not recognise.
    return value.view(value.dtype.str) if value.dtype.kind in "iu" else value


def _from_openvino(tensor: Any) -> Any:
    if (dtype := _NOT_IN_NUMPY.get(tensor.element_type.get_type_name())) is None:
        return np.array(tensor.data)
    onnx = import_module("onnx")
    data_type, data = getattr(onnx.TensorProto, dtype), tensor.data.tobytes()
    return onnx.numpy_helper.to_array(
        onnx.TensorProto(data_type=data_type, dims=list(tensor.shape), raw_data=data)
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
