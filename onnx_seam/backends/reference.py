"""onnx's ReferenceEvaluator as a backend: slow, but it needs nothing beyond NumPy."""

from __future__ import annotations

import numpy as np
from onnx import SparseTensorProto, TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from onnx_seam.backends.base import BackendChoice, Toolchain
from onnx_seam.graph import protos
from onnx_seam.graph.editing import remove_named
from onnx_seam.graph.storage.model import Model, is_on_disk
from onnx_seam.graph.tensors import Value, Values, needs_ml_dtypes
from onnx_seam.toolchains.vendors import is_cpu_provider
from onnx_seam.util.errors import LoadError, RunError, SeamError, UnsupportedError
from onnx_seam.util.messages import Message, one_line


class ReferenceBackend(Toolchain):
    """Loads models in onnx's ReferenceEvaluator."""

    def __init__(self, choice: BackendChoice) -> None:
        if choice.custom_ops or not is_cpu_provider(choice.provider):
            wanted = "load custom ops" if choice.custom_ops else f"use the provider {choice.provider}"
            raise SeamError(
                f"the reference backend runs standard ops on the CPU, and cannot {wanted}",
                "Use --backend onnxruntime, installing onnxruntime if it is missing.",
            )

    def load(self, model: Model) -> ReferenceSession:
        return ReferenceSession(model)


class ReferenceSession:
    """A model in the evaluator, which takes neither sparse weights nor external data."""

    def __init__(self, model: Model) -> None:
        self.notes: list[Message] = []
        self._model = model  # keeps any temporary weight files alive
        proto = protos.copied(model.proto)
        graph = proto.graph
        # Large weights are fed from their mapped files, so that they are not copied into memory.
        self._mapped: Values = {
            tensor.name: model.array(tensor)
            for tensor in graph.initializer
            if is_on_disk(tensor) and not needs_ml_dtypes(tensor.data_type)
        }
        remove_named(graph.initializer, self._mapped)
        graph.initializer.extend(map(_to_dense, graph.sparse_initializer))
        del graph.sparse_initializer[:]
        for tensor, _ in protos.all_tensors(proto):
            model.inline(tensor)
        try:
            self._evaluator = ReferenceEvaluator(proto, new_ops=[Optional])
        except Exception as error:
            kind = UnsupportedError if isinstance(error, NotImplementedError) else LoadError
            raise kind(one_line(error)) from error

    def run(self, feeds: Values) -> Values:
        try:
            with np.errstate(all="ignore"):
                results = self._evaluator.run(None, self._mapped | feeds)
        except Exception as error:
            raise RunError(one_line(error.__cause__ or error)) from error
        return dict(zip(self._evaluator.output_names, map(_normalize_output, results), strict=True))


class Optional(OpRun):
    """The Optional op, which the evaluator finds by this class's name.

    The evaluator's own wraps the value in a list, which its OptionalGetElement never unwraps.
    """

    def _run(self, value: Value = None, type: object = None) -> tuple[Value]:
        return (value,)


def _normalize_output(value: Value) -> Value:
    """Give an output the form that onnxruntime does: arrays for scalars, and objects for strings."""
    if isinstance(value, list):
        return [_normalize_output(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value, object if value.dtype.kind == "U" else None)
    return value


def _to_dense(sparse: SparseTensorProto) -> TensorProto:
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    return numpy_helper.from_array(dense, sparse.values.name)
