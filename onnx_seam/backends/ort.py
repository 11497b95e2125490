"""The onnxruntime backend, and how it prepares a model's weights."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import ModelProto, TensorProto, helper, numpy_helper

from onnx_seam.backends.arena import arena_entries
from onnx_seam.backends.base import (
    BARRIER_MARK,
    BackendChoice,
    BackendNote,
    NodePlacement,
    Packing,
    Toolchain,
    depends_on_packing,
    placement_notes,
)
from onnx_seam.backends.precision import Precision, precision_of
from onnx_seam.graph import protos
from onnx_seam.graph.editing import unused_name
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import REARRANGING, VIEWS
from onnx_seam.graph.slicing import Slicer
from onnx_seam.graph.storage.contexts import context_nodes
from onnx_seam.graph.storage.model import Model, is_on_disk, may_refer_to_files
from onnx_seam.graph.storage.reader import load_model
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
from onnx_seam.toolchains.host import description_of
from onnx_seam.toolchains.ort import CONTEXT_PATH, OnnxRuntime, Source
from onnx_seam.toolchains.ort_log import LOG_FATAL_ONLY, error_text
from onnx_seam.toolchains.vendors import provider_stem
from onnx_seam.util.errors import LoadError, RunError, UnsupportedError
from onnx_seam.util.imports import as_error
from onnx_seam.util.messages import Message
from onnx_seam.util.paths import to_utf8

_SUMS = re.compile("Reduce|Softmax|Normalization|Pool|Einsum")
_HOISTED_OPS = REARRANGING | {"Concat"}


class OrtBackend(Toolchain):
    """Loads models in this process's onnxruntime, straight from the files that hold their weights."""

    writes_in_place = True

    def __init__(self, choice: BackendChoice) -> None:
        self.choice, self.runtime = choice, OnnxRuntime(**choice.keywords(with_settings=True))
        self.provider, self.is_cpu = self.runtime.provider, self.runtime.is_cpu
        self.description = description_of(self.runtime)

    def load(self, model: Model) -> OrtSession:
        if self.choice.tuned_for_speed and self.choice.optimization == "off" and self.is_cpu:
            return OrtSession(self, *hoist_weight_transforms(model, self))
        return OrtSession(self, model)

    def load_compiled(self, model: Model, files: Sequence[Path]) -> OrtSession:
        with as_error(LoadError):
            return OrtSession(self, load_model(files[0]))

    def compile(self, model: Model, prefix: Path, samples: list[Values] | None = None) -> list[str]:
        first = Path(self.runtime.write_context(self.source(model.proto, model), str(prefix)))
        return [first.name, *sorted(path.name for path in prefix.parent.iterdir() if path != first)]

    def refusal_reasons(self, model: Model) -> list[str]:
        return self.runtime.refusal_reasons(self.source(model.proto, model))

    def create_session(self, proto: ModelProto, model: Model) -> Any:
        """Return an InferenceSession, or raise LoadError. `model` says where the proto's files lie."""
        try:
            return self.runtime.session(self.source(proto, model))
        except UnsupportedError as error:
            own = provider_stem(self.provider.name)
            for node in context_nodes(proto):
                name = protos.attribute(node, "source", b"").decode(errors="replace")
                if (name := name.removesuffix("ExecutionProvider")) and provider_stem(name) != own:
                    raise UnsupportedError(
                        f"its EPContext runs only on the provider {name}, "
                        f"and not on {self.provider.short_name}",
                        f"Give --provider {name}, or in Python provider={name!r}.",
                    ) from error.__cause__
            raise

    def source(self, proto: ModelProto, model: Model) -> Source:
        """Return a model as onnxruntime takes it, with the settings that depend on its content."""
        choice = self.choice
        entries = {"session.model_external_initializers_file_folder_path": to_utf8(model.root)}
        entries |= arena_entries() if self.is_cpu else {}
        if context_nodes(proto):
            entries[CONTEXT_PATH] = to_utf8(model.path.absolute())
        has_barriers = choice.optimization != "off" and any(
            node.doc_string == BARRIER_MARK for node in protos.all_nodes(proto)
        )
        prepacks = choice.packing is Packing.ALL or (
            choice.packing is Packing.QUANTIZED and depends_on_packing(proto)
        )
        disabled = ["EliminateIdentity"] if has_barriers else None
        return Source(proto.SerializeToString(), entries, prepacks, disabled, choice.profile_prefix)


class OrtSession:
    """A model in onnxruntime, which also takes and gives the dtypes that NumPy lacks."""

    def __init__(self, backend: OrtBackend, model: Model, constants: Values | None = None) -> None:
        """`constants` are fed at every run."""
        self._constants = constants or {}
        proto = with_summed_weights_aligned(model)
        self._model = model  # keeps any temporary weight files alive
        self._backend = backend
        self._session = backend.create_session(proto, model)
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
            self._session = backend.create_session(self._with_outputs_widened(proto), model)
        self._run_options = ort.RunOptions()
        self._run_options.log_severity_level = LOG_FATAL_ONLY

    @cached_property
    def notes(self) -> list[Message]:
        """The provider's warnings, its precision, and the nodes that it left to the CPU."""
        backend, name = self._backend, self._backend.provider.name
        if backend.is_cpu:
            return []
        placements = backend.runtime.placements(self._session)
        fallbacks = placement_notes(list(starmap(NodePlacement, placements or ())), name)
        took_nothing = any(note.kind is BackendNote.TOOK_NOTHING for note in fallbacks)
        warnings = (
            BackendNote.PROVIDER_WARNING(provider=backend.provider.short_name, words=words)
            for words in backend.description.warnings
        )
        unknown = [BackendNote.FALLBACKS_UNKNOWN()] if placements is None else []
        return [*warnings, *(() if took_nothing else self._precision_notes()), *unknown, *fallbacks]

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

    def placements(self) -> list[tuple[str, str, bool]] | None:
        source = partial(self._backend.source, self._model.proto, self._model)
        return self._backend.runtime.checked_placements(self._session, source)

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
