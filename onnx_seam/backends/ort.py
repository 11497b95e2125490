"""The onnxruntime backend, and how it prepares a model's weights."""

from __future__ import annotations

import contextlib
import ctypes
import re
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import ModelProto, TensorProto, helper, numpy_helper

from onnx_seam.backends.base import (
    BARRIER_MARK,
    BackendChoice,
    BackendNote,
    NodePlacement,
    Packing,
    depends_on_packing,
)
from onnx_seam.backends.ort_log import LOG_FATAL_ONLY, error_text
from onnx_seam.backends.ort_setup import ProviderSetup
from onnx_seam.backends.precision import Precision, precision_of
from onnx_seam.backends.providers import CPU, find_provider, stdout_to_stderr
from onnx_seam.graph import protos
from onnx_seam.graph.editing import unused_name
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import REARRANGING, VIEWS
from onnx_seam.graph.slicing import Slicer
from onnx_seam.graph.storage.contexts import context_nodes
from onnx_seam.graph.storage.model import Model, is_on_disk, may_refer_to_files
from onnx_seam.graph.storage.scratch import ALIGNMENT
from onnx_seam.graph.tensors import (
    Array,
    TensorSpec,
    Value,
    Values,
    array_dtype,
    needs_ml_dtypes,
    raw_bytes,
    spec_of_array,
)
from onnx_seam.util.errors import LoadError, RunError, SeamError, UnsupportedError
from onnx_seam.util.messages import Message, counted, quoted
from onnx_seam.util.paths import to_utf8

_LEVELS = {"off": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
_UNSUPPORTED = re.compile(
    "is not a registered function/op|NOT_IMPLEMENTED|No Op registered for|Unsupported model IR version"
    "|only \\*guarantees\\* support|is not currently registered or supported"
)
_SUMS = re.compile("Reduce|Softmax|Normalization|Pool|Einsum")
_HOISTED_OPS = REARRANGING | {"Concat"}


class OrtBackend:
    """Loads models in onnxruntime, on one execution provider."""

    def __init__(self, choice: BackendChoice) -> None:
        self.choice = choice
        self.provider = find_provider(choice.provider or CPU, dict(choice.options))
        self.is_cpu = self.provider.name == CPU
        self._session_options()  # fails now if a library of custom ops does not load
        self._setup = ProviderSetup(choice, self.provider, self._trial_session)
        if not self.is_cpu or choice.options:
            self._setup.check()

    @property
    def warnings(self) -> list[Message]:
        return self._setup.warnings

    def load(self, model: Model) -> OrtSession:
        if self.choice.tuned_for_speed and self.choice.optimization == "off" and self.is_cpu:
            return OrtSession(self, *hoist_weight_transforms(model, self))
        return OrtSession(self, model)

    def create_session(
        self,
        proto: ModelProto,
        model: Model | None = None,
        profile_prefix: str | None = None,
        may_fall_back: bool = False,
    ) -> Any:
        """Return an InferenceSession, or raise LoadError. `model` says where the proto's files lie."""
        try:
            return self._session(proto, model, self.provider.options, profile_prefix, may_fall_back)
        except LoadError as error:
            raise self._setup.explained(error, proto) from error.__cause__

    def errors_on(self, model: Model) -> list[str]:
        """Load a model again, and return the errors that are logged about it and not about the setup."""
        return self._setup.errors_on(model)

    def refusal_reasons(self, model: Model) -> list[str]:
        """Load a model again, and return what the provider logs of why it does not take some nodes."""
        return self._setup.refusal_reasons(model)

    def _trial_session(
        self, proto: ModelProto, model: Model | None, options: dict[str, str], level: int
    ) -> Any:
        return self._session(proto, model, options, may_fall_back=True, log_level=level)

    def _session(
        self,
        proto: ModelProto,
        model: Model | None,
        provider_options: dict[str, str],
        profile_prefix: str | None = None,
        may_fall_back: bool = False,
        log_level: int = LOG_FATAL_ONLY,
    ) -> Any:
        options = self._session_options()
        options.log_severity_level = log_level
        if not self._prepacks(proto):  # the weights then stay mapped from their file
            options.add_session_config_entry("session.disable_prepacking", "1")
        if model is not None:
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", to_utf8(model.root)
            )
        if model is not None and context_nodes(proto):
            options.add_session_config_entry("ep.context_file_path", to_utf8(model.path.absolute()))
        if profile_prefix:
            options.enable_profiling, options.profile_file_prefix = True, profile_prefix
        if self.choice.forbids_fallback and not self.is_cpu and not may_fall_back:
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        providers = None if self.provider.devices else [(self.provider.name, provider_options)]
        is_optimized = self.choice.optimization != "off"
        has_barriers = is_optimized and any(
            node.doc_string == BARRIER_MARK for node in protos.all_nodes(proto)
        )
        disabled = ["EliminateIdentity"] if has_barriers else None
        try:
            with contextlib.nullcontext() if self.is_cpu else stdout_to_stderr():
                if self.provider.devices:
                    options.add_provider_for_devices(self.provider.devices, provider_options)
                session = ort.InferenceSession(
                    proto.SerializeToString(),
                    options,
                    providers,
                    enable_fallback=0,
                    disabled_optimizers=disabled,
                )
        except Exception as error:
            kind = UnsupportedError if _UNSUPPORTED.search(str(error)) else LoadError
            raise kind(error_text(error)) from error
        if self.provider.name not in session.get_providers():
            raise LoadError(f"onnxruntime could not start {self.provider.name}, and would have used the CPU")
        return session

    def _session_options(self) -> Any:
        options = ort.SessionOptions()
        level = _LEVELS[self.choice.optimization]
        options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_{level}")
        options.intra_op_num_threads = self.choice.threads
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        if self.choice.tuned_for_speed:
            # Threads that went on spinning after a run would take the cores from the next part's.
            options.add_session_config_entry("session.force_spinning_stop", "1")
        else:
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not self.is_cpu:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        for library in self.choice.custom_ops:
            try:
                options.register_custom_ops_library(to_utf8(Path(library).absolute()))
            except Exception as error:
                raise SeamError(
                    f"cannot load the custom ops in {library}: {error_text(error)}",
                    "Give the path of a shared library built for onnxruntime.",
                ) from error
        return options

    def _prepacks(self, proto: ModelProto) -> bool:
        """Tell whether onnxruntime may prepack this model's weights."""
        packing = self.choice.packing
        if packing is Packing.ALL or self.choice.optimization != "off":
            return True
        return packing is Packing.QUANTIZED and depends_on_packing(proto)


class OrtSession:
    """A model in onnxruntime, which also takes and gives the dtypes that NumPy lacks."""

    def __init__(self, backend: OrtBackend, model: Model, constants: Values | None = None) -> None:
        """`constants` are fed at every run."""
        self._constants = constants or {}
        proto = with_summed_weights_aligned(model)
        self._model = model  # keeps any temporary weight files alive
        self._backend, prefix = backend, backend.choice.profile_prefix
        self._session = backend.create_session(proto, model, prefix)
        self.output_types = {item.name: _spec_of(item) for item in self._session.get_outputs()}
        self._ml_dtype_outputs = {
            n: s.dtype for n, s in self.output_types.items() if needs_ml_dtypes(s.dtype)
        }
        self._fetch_names = {name: name for name in self.output_types}
        # `run` cannot return types that NumPy lacks, and `run_with_ort_values` takes only numeric tensors.
        specs = [*self.output_types.values(), *map(_spec_of, self._session.get_inputs())]
        self._is_numeric = all(s.kind == "tensor" and s.dtype != TensorProto.STRING for s in specs)
        self._uses_ort_values = bool(self._ml_dtype_outputs) and self._is_numeric
        declared = (*self._session.get_inputs(), *self._session.get_overridable_initializers())
        self._converts_feeds = self._uses_ort_values or any(
            needs_ml_dtypes(_spec_of(item).leaf.dtype) for item in declared
        )
        if self._ml_dtype_outputs and not self._uses_ort_values:
            self._session = backend.create_session(self._with_outputs_widened(proto), model, prefix)
        self._run_options = ort.RunOptions()
        self._run_options.log_severity_level = LOG_FATAL_ONLY

    @cached_property
    def notes(self) -> list[Message]:
        """The provider's warnings, its precision, and the nodes that it left to the CPU."""
        backend, name = self._backend, self._backend.provider.name
        if backend.is_cpu:
            return []
        placements = self._placements()
        left = [node for node in placements or () if not node.is_on_device]
        took_nothing = bool(left) and left == placements
        notes = [BackendNote.TOOK_NOTHING(provider=name)] if took_nothing else self._precision_notes()
        if placements is None:
            notes.append(BackendNote.FALLBACKS_UNKNOWN())
        return [*backend.warnings, *notes, *([_fallback_note(left, name)] if left else [])]

    def _precision_notes(self) -> list[Message]:
        """A compiled context has the precision that it was compiled in, which nothing here can tell."""
        precision = None if context_nodes(self._model.proto) else precision_of(self._backend.choice)
        if precision is None:
            return []
        words = (
            precision if precision is Precision.FLOAT32 else f"{precision}, wherever the model has float32"
        )
        device = self._backend.provider.name
        return [BackendNote.PRECISION(runtime="onnxruntime", device=device, precision=str(words))]

    def run(self, feeds: Values) -> Values:
        names = list(self._fetch_names.values())
        try:
            inputs = feeds | self._constants
            if self._converts_feeds:
                inputs = {name: _to_ort(value, self._uses_ort_values) for name, value in inputs.items()}
            if self._uses_ort_values:
                results = map(_from_ort, self._session.run_with_ort_values(names, inputs, self._run_options))
                return dict(zip(self._fetch_names, results, strict=True))
            outputs = dict(
                zip(self._fetch_names, self._session.run(names, inputs, self._run_options), strict=True)
            )
        except Exception as error:
            raise RunError(error_text(error)) from error
        for name, dtype in self._ml_dtype_outputs.items():
            outputs[name] = outputs[name].astype(helper.tensor_dtype_to_np_dtype(dtype))
        return outputs

    def run_into(self, feeds: Values, buffers: Values) -> Values:
        if not self._is_numeric:
            return self.run(feeds)
        binding = self._session.io_binding()
        try:
            inputs = {
                name: _to_ort(value, as_ort_value=True) for name, value in (feeds | self._constants).items()
            }
            for name, value in inputs.items():
                binding.bind_ortvalue_input(name, value)
            for name in self.output_types:
                if (array := buffers.get(name)) is None:
                    binding.bind_output(name)
                else:
                    binding.bind_output(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
            self._session.run_with_iobinding(binding, self._run_options)
        except Exception:  # a buffer may not fit, and any other cause will show again
            return self.run(feeds)
        results = zip(self.output_types, binding.get_outputs(), strict=True)
        return {name: buffers[name] if name in buffers else _from_ort(value) for name, value in results}

    def placements(self) -> list[NodePlacement] | None:
        """Return where each node runs, or None if this onnxruntime is too old to say.

        A provider that fails while it looks at a graph takes no node, and only logs why. That says nothing
        about the nodes, so it raises LoadError here.
        """
        placements = self._placements()
        took_nothing = placements and not any(node.is_on_device for node in placements)
        if took_nothing and (errors := self._backend.errors_on(self._model)):
            raise LoadError(errors[0])
        return placements

    def _placements(self) -> list[NodePlacement] | None:
        if not hasattr(self._session, "get_provider_graph_assignment_info"):
            return None
        groups = () if self._backend.is_cpu else self._session.get_provider_graph_assignment_info()
        return [
            NodePlacement(n.name, n.op_type, group.ep_name != CPU)
            for group in groups
            for n in group.get_nodes()
        ]

    def end_profiling(self) -> Path:
        """Return the file of the trace."""
        return Path(self._session.end_profiling())

    def _with_outputs_widened(self, original: ModelProto) -> ModelProto:
        """Add a float32 copy of each output whose dtype NumPy lacks, to be fetched in its place."""
        proto = protos.copied(original)
        taken = protos.all_names(proto)
        for name in self._ml_dtype_outputs:
            self._fetch_names[name] = wide = unused_name(f"{name}/float32", taken)
            proto.graph.node.append(helper.make_node("Cast", [name], [wide], to=TensorProto.FLOAT))
            proto.graph.output.add(name=wide)
        return proto


def _spec_of(item: Any) -> TensorSpec:
    """Return the type of a session's input or output.

    A session shows a scalar and an unknown rank alike, so neither gets a shape here.
    """
    spec = TensorSpec.from_text(item.type)
    return spec._replace(shape=tuple(item.shape)) if spec.kind == "tensor" and item.shape else spec


def _to_ort(value: Value, as_ort_value: bool) -> Any:
    """Make an OrtValue of an array if its dtype needs that, or if `as_ort_value` asks for it."""
    if not isinstance(value, np.ndarray):
        return value
    dtype = array_dtype(value)
    if needs_ml_dtypes(dtype):
        data = numpy_helper.from_array(value).raw_data
        packed = ort.OrtValue.ortvalue_from_shape_and_type(list(value.shape), dtype)
        if data:
            ctypes.memmove(packed.data_ptr(), data, len(data))
        return packed
    return ort.OrtValue.ortvalue_from_numpy(np.asarray(value, order="C")) if as_ort_value else value


def _from_ort(value: Any) -> Array:
    """Copy an OrtValue into an array."""
    dtype, shape = value.element_type(), value.shape()
    if not needs_ml_dtypes(dtype):
        return np.array(value.numpy())
    length = raw_bytes(dtype, int(np.prod(shape)))
    data = ctypes.string_at(value.data_ptr(), length) if length else b""
    return numpy_helper.to_array(TensorProto(data_type=dtype, dims=shape, raw_data=data))


def _fallback_note(nodes: list[NodePlacement], provider: str) -> Message:
    """List the nodes that a provider left to the CPU."""
    kinds = ", ".join(f"{count} {op}" for op, count in Counter(node.op for node in nodes).most_common())
    names, count = [node.name or node.op for node in nodes], counted(len(nodes), "node")
    return BackendNote.FELL_BACK(
        count=count, provider=provider, kinds=kinds, names=quoted(names, 20), nodes=names
    )


def with_summed_weights_aligned(model: Model) -> ModelProto:
    """Return the proto with the weights that a reduction reads inlined, unless their file aligns them.

    The order of a vectorised sum depends on its data's address, and so then does its last bit.
    """
    if not may_refer_to_files(model.proto):
        return model.proto
    summed: set[str] = set()
    nodes = list(protos.all_nodes(model.proto))
    for node in reversed(nodes):
        if node.op_type in VIEWS:
            summed.update(node.input[:1] if summed.intersection(node.output) else ())
        elif _SUMS.search(node.op_type):
            summed.update(node.input if node.op_type == "Einsum" else node.input[:1])

    def misaligned(proto: ModelProto) -> list[TensorProto]:
        tensors = [t for graph in protos.all_graphs(proto) for t in graph.initializer if t.name in summed]
        constants = (n for n in protos.all_nodes(proto) if n.op_type == "Constant" and n.output[0] in summed)
        tensors += [tensor for node in constants for tensor in protos.node_tensors(node)]
        return [
            tensor for tensor in tensors if is_on_disk(tensor) and model.extent(tensor).offset % ALIGNMENT
        ]

    if not summed or not misaligned(model.proto):
        return model.proto
    proto = protos.copied(model.proto)
    for tensor in misaligned(proto):
        model.inline(tensor)
    return proto


def hoist_weight_transforms(model: Model, backend: OrtBackend) -> tuple[Model, Values]:
    """Run the nodes that only rearrange large weights once, and not at every run.

    Return the model with new inputs in place of those nodes, and the values to feed to them.
    """
    graph = Graph(model)
    hoisted, computed = set[int](), set[str]()
    for index in sorted(graph.constant):
        reads, writes = graph.reads[index], graph.writes[index]
        is_large = any(name in computed or _is_large(graph, name) for name in reads)
        is_available = all(name in computed or graph.stored_weight(name) is not None for name in reads)
        if (
            protos.is_op(graph.nodes[index], *_HOISTED_OPS)
            and is_large
            and is_available
            and graph.outputs.keys().isdisjoint(writes)
        ):
            hoisted.add(index)
            computed.update(writes)
    boundary = [name for name in sorted(computed) if not hoisted.issuperset(graph.readers.get(name, ()))]
    if not boundary:
        return model, {}
    transforms = Slicer(graph, {}).slice(
        model.name, graph.ancestors(boundary), [], dict.fromkeys(boundary, TensorSpec())
    )
    values = OrtSession(backend, transforms).run({})
    proto = protos.copied_without_in_graph(model.proto, "node")
    proto.graph.node.extend(node for index, node in enumerate(graph.nodes) if index not in hoisted)
    for name, value in values.items():
        proto.graph.input.add(name=name, type=spec_of_array(value).to_proto())
    return model.with_proto(proto), values


def _is_large(graph: Graph, name: str) -> bool:
    """Tell whether a tensor is a weight that is large enough to stay on disk."""
    tensor = graph.stored_weight(name)
    return isinstance(tensor, TensorProto) and is_on_disk(tensor)
