"""The onnxruntime backend."""

from __future__ import annotations

import contextlib
import ctypes
import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import ModelProto, TensorProto, helper, numpy_helper

from onnx_seam.backends.base import (
    KEEP,
    BackendChoice,
    BackendNote,
    NodePlacement,
    Packing,
    depends_on_packing,
    one_line,
)
from onnx_seam.backends.ort_weights import hoisted, with_summed_weights_aligned
from onnx_seam.backends.providers import CPU, Provider, chatter_diverted, find_provider
from onnx_seam.graph import protos
from onnx_seam.graph.editing import unused_name
from onnx_seam.graph.storage.contexts import context_nodes
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.tensors import Array, TensorSpec, Value, Values, array_dtype, needs_ml_dtypes, raw_bytes
from onnx_seam.util.errors import LoadError, RunError, SeamError, UnsupportedError
from onnx_seam.util.messages import Message, counted, quoted
from onnx_seam.util.paths import to_utf8

_LEVELS = {"off": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
_QUIET = 4
_UNSUPPORTED = re.compile(
    "is not a registered function/op|NOT_IMPLEMENTED|No Op registered for|Unsupported model IR version"
    "|only \\*guarantees\\* support|is not currently registered or supported"
)
_SOURCE_LOCATION = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : |/\S+\.(?:cc|cpp|h):\d+ .*?\)(?: const)?(?: \[with .*?\])? "
)


class OrtBackend:
    def __init__(self, choice: BackendChoice) -> None:
        self.choice = choice
        self.found = find_provider(choice.provider or CPU, dict(choice.options))
        self.provider = self.found.name
        self._options()
        if self.provider != CPU or choice.options:
            self._try_provider()

    def load(self, model: Model) -> OrtSession:
        if self.choice.is_for_speed and self.choice.optimization == "off" and self.provider == CPU:
            return OrtSession(self, *hoisted(model, partial(OrtSession, self)))
        return OrtSession(self, model)

    def _try_provider(self) -> None:
        """A provider can be listed and still lack its libraries or its hardware."""
        value = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1])
        graph = helper.make_graph([], "probe", [value], [value])
        probe = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
        try:
            self.create(probe, may_fall_back=True)
        except LoadError as error:
            raise SeamError(
                f"provider {self.provider} cannot be used: {error.cause}",
                "Check its options, drivers and libraries, or leave out --provider.",
            ) from error

    def _options(self) -> Any:
        options = ort.SessionOptions()
        level = _LEVELS[self.choice.optimization]
        options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_{level}")
        options.intra_op_num_threads = self.choice.threads
        options.log_severity_level = _QUIET
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        if self.choice.is_for_speed:
            # Threads that went on spinning after a run would take the cores from the next part's.
            options.add_session_config_entry("session.force_spinning_stop", "1")
        else:
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if self.provider != CPU:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        for library in self.choice.custom_ops:
            try:
                options.register_custom_ops_library(to_utf8(Path(library).absolute()))
            except Exception as error:
                raise SeamError(
                    f"cannot load the custom ops in {library}: {_explain(error)}",
                    "Give the path of a shared library built for onnxruntime.",
                ) from error
        return options

    def _prepacks(self, proto: ModelProto) -> bool:
        packing = self.choice.packing
        if packing is Packing.ALL or self.choice.optimization != "off":
            return True
        return packing is Packing.QUANTIZED and depends_on_packing(proto)

    def create(
        self,
        proto: ModelProto,
        home: Model | None = None,
        profile_prefix: str | None = None,
        may_fall_back: bool = False,
    ) -> Any:
        """`home` says where the files that `proto` names lie."""
        options = self._options()
        if not self._prepacks(proto):  # the weights then stay mapped from their file
            options.add_session_config_entry("session.disable_prepacking", "1")
        if home is not None:
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", to_utf8(home.root)
            )
        if home is not None and context_nodes(proto):
            options.add_session_config_entry("ep.context_file_path", to_utf8(home.path.absolute()))
        if profile_prefix:
            options.enable_profiling, options.profile_file_prefix = True, profile_prefix
        if self.choice.forbids_fallback and self.provider != CPU and not may_fall_back:
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        providers = None if self.found.devices else [(self.provider, self.found.options)]
        is_optimized = self.choice.optimization != "off"
        has_barriers = is_optimized and any(node.doc_string == KEEP for node in protos.all_nodes(proto))
        disabled = ["EliminateIdentity"] if has_barriers else None
        try:
            with contextlib.nullcontext() if self.provider == CPU else chatter_diverted():
                if self.found.devices:
                    options.add_provider_for_devices(self.found.devices, self.found.options)
                session = ort.InferenceSession(
                    proto.SerializeToString(),
                    options,
                    providers,
                    enable_fallback=0,
                    disabled_optimizers=disabled,
                )
        except Exception as error:
            kind = UnsupportedError if _UNSUPPORTED.search(str(error)) else LoadError
            raise kind(f"{_explain(error)} {self.found.hint}".strip()) from error
        if self.provider not in session.get_providers():
            raise LoadError(f"onnxruntime could not start {self.provider}, and would have used the CPU")
        return session


class OrtSession:
    def __init__(self, backend: OrtBackend, model: Model, constants: Values | None = None) -> None:
        """`constants` are fed at every run."""
        self._constants = constants or {}
        proto = with_summed_weights_aligned(model)
        self._model = model  # keeps any temporary weight files alive
        self._provider, prefix = backend.provider, backend.choice.profile_prefix
        self._session = backend.create(proto, model, prefix)
        self.output_types = {item.name: _spec_of(item) for item in self._session.get_outputs()}
        self._narrow = {n: s.dtype for n, s in self.output_types.items() if needs_ml_dtypes(s.dtype)}
        self._fetched = {name: name for name in self.output_types}
        # `run` cannot return types that NumPy lacks, and `run_with_ort_values` takes only numeric tensors.
        specs = [*self.output_types.values(), *map(_spec_of, self._session.get_inputs())]
        self._is_numeric = all(s.kind == "tensor" and s.dtype != TensorProto.STRING for s in specs)
        self._raw = bool(self._narrow) and self._is_numeric
        taken = (*self._session.get_inputs(), *self._session.get_overridable_initializers())
        self._converts_feeds = self._raw or any(needs_ml_dtypes(_spec_of(item).leaf.dtype) for item in taken)
        if self._narrow and not self._raw:
            self._session = backend.create(self._with_outputs_widened(proto), model, prefix)
        self._run_options = ort.RunOptions()
        self._run_options.log_severity_level = _QUIET
        self.notes = _fallback_notes(self, backend.found)

    def _with_outputs_widened(self, original: ModelProto) -> ModelProto:
        proto = protos.copied(original)
        taken = protos.all_names(proto)
        for name in self._narrow:
            self._fetched[name] = wide = unused_name(f"{name}/float32", taken)
            proto.graph.node.append(helper.make_node("Cast", [name], [wide], to=TensorProto.FLOAT))
            proto.graph.output.add(name=wide)
        return proto

    def placements(self) -> list[NodePlacement] | None:
        if not hasattr(self._session, "get_provider_graph_assignment_info"):
            return None
        groups = self._session.get_provider_graph_assignment_info() if self._provider != CPU else ()
        return [
            NodePlacement(n.name, n.op_type, group.ep_name != CPU)
            for group in groups
            for n in group.get_nodes()
        ]

    def end_profiling(self) -> Path:
        return Path(self._session.end_profiling())

    def run(self, feeds: Values) -> Values:
        names = list(self._fetched.values())
        try:
            given = feeds | self._constants
            if self._converts_feeds:
                given = {name: _to_ort(value, self._raw) for name, value in given.items()}
            if self._raw:
                results = map(_from_ort, self._session.run_with_ort_values(names, given, self._run_options))
                return dict(zip(self._fetched, results, strict=True))
            outputs = dict(
                zip(self._fetched, self._session.run(names, given, self._run_options), strict=True)
            )
        except Exception as error:
            raise RunError(_explain(error)) from error
        for name, dtype in self._narrow.items():
            outputs[name] = outputs[name].astype(helper.tensor_dtype_to_np_dtype(dtype))
        return outputs

    def run_into(self, feeds: Values, room: Values) -> Values:
        if not self._is_numeric:
            return self.run(feeds)
        binding = self._session.io_binding()
        try:
            given = {name: _to_ort(value, raw=True) for name, value in (feeds | self._constants).items()}
            for name, value in given.items():
                binding.bind_ortvalue_input(name, value)
            for name in self.output_types:
                if (array := room.get(name)) is None:
                    binding.bind_output(name)
                else:
                    binding.bind_output(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
            self._session.run_with_iobinding(binding, self._run_options)
        except Exception:  # the room may not fit, and any other cause will show again
            return self.run(feeds)
        results = zip(self.output_types, binding.get_outputs(), strict=True)
        return {name: room[name] if name in room else _from_ort(value) for name, value in results}


def _spec_of(item: Any) -> TensorSpec:
    """A session shows a scalar and an unknown rank alike, so neither gets a shape here."""
    spec = TensorSpec.from_text(item.type)
    return spec._replace(shape=tuple(item.shape)) if spec.kind == "tensor" and item.shape else spec


def _to_ort(value: Value, raw: bool) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    dtype = array_dtype(value)
    if needs_ml_dtypes(dtype):
        data = numpy_helper.from_array(value).raw_data
        packed = ort.OrtValue.ortvalue_from_shape_and_type(list(value.shape), dtype)
        if data:
            ctypes.memmove(packed.data_ptr(), data, len(data))
        return packed
    return ort.OrtValue.ortvalue_from_numpy(np.asarray(value, order="C")) if raw else value


def _from_ort(value: Any) -> Array:
    dtype, shape = value.element_type(), value.shape()
    if not needs_ml_dtypes(dtype):
        return np.array(value.numpy())
    length = raw_bytes(dtype, int(np.prod(shape)))
    data = ctypes.string_at(value.data_ptr(), length) if length else b""
    return numpy_helper.to_array(TensorProto(data_type=dtype, dims=shape, raw_data=data))


def _fallback_notes(session: OrtSession, provider: Provider) -> list[Message]:
    if provider.name == CPU:
        return []
    notes = [BackendNote.PRECISION(runtime="onnxruntime", device=provider.name, precision=provider.precision)]
    notes = notes if provider.precision else []
    placements = session.placements()
    if placements is None:
        return [*notes, BackendNote.FALLBACKS_UNKNOWN()]
    if nodes := [node for node in placements if not node.is_on_device]:
        notes = notes if len(nodes) < len(placements) else [BackendNote.TOOK_NOTHING(provider=provider.name)]
        kinds = ", ".join(f"{count} {op}" for op, count in Counter(node.op for node in nodes).most_common())
        names = quoted((node.name or node.op for node in nodes), 20)
        count = counted(len(nodes), "node")
        notes.append(BackendNote.FELL_BACK(count=count, provider=provider.name, kinds=kinds, names=names))
    return notes


def _explain(error: Exception) -> str:
    return one_line(_SOURCE_LOCATION.sub("", str(error)).strip() or error)
