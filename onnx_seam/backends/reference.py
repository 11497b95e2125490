"""onnx's ReferenceEvaluator as a backend: slow, but it needs nothing beyond NumPy."""

from __future__ import annotations

import numpy as np
from onnx import SparseTensorProto, TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from onnx_seam.backends.base import BackendChoice, one_line
from onnx_seam.backends.vendors import stem_of
from onnx_seam.graph import protos
from onnx_seam.graph.storage.model import Model, is_on_disk
from onnx_seam.graph.tensors import Value, Values, needs_ml_dtypes
from onnx_seam.util.errors import LoadError, RunError, SeamError, UnsupportedError
from onnx_seam.util.messages import Message


class Optional(OpRun):
    """The evaluator's own wraps the value in a list, which its OptionalGetElement never unwraps."""

    def _run(self, value: Value = None, type: object = None) -> tuple[Value]:
        return (value,)


class ReferenceBackend:
    def __init__(self, choice: BackendChoice) -> None:
        if choice.custom_ops or stem_of(choice.provider or "cpu") != "cpu":
            wanted = "load custom ops" if choice.custom_ops else f"use the provider {choice.provider}"
            raise SeamError(
                f"the reference backend runs standard ops on the CPU, and cannot {wanted}",
                "Use --backend onnxruntime, installing onnxruntime if it is missing.",
            )

    def load(self, model: Model) -> ReferenceSession:
        return ReferenceSession(model)


class ReferenceSession:
    def __init__(self, model: Model) -> None:
        self.notes: list[Message] = []
        self._model = model  # keeps any temporary weight files alive
        proto = protos.copied(model.proto)
        graph = proto.graph
        self._mapped: Values = {}
        for position, tensor in reversed(list(enumerate(graph.initializer))):
            if is_on_disk(tensor) and not needs_ml_dtypes(tensor.data_type):
                self._mapped[tensor.name] = model.array(tensor)
                del graph.initializer[position]
        graph.initializer.extend(map(_densified, graph.sparse_initializer))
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
        return dict(zip(self._evaluator.output_names, map(_plain, results), strict=True))


def _plain(value: Value) -> Value:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value, object if value.dtype.kind == "U" else None)
    return value


def _densified(sparse: SparseTensorProto) -> TensorProto:
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    return numpy_helper.from_array(dense, sparse.values.name)
