"""A cache of activations gives plain onnxruntime's values, with few sessions."""

import numpy as np
import pytest

from onnx_seam.backends.base import BackendChoice
from onnx_seam.backends.registry import create_backend
from onnx_seam.chain.subgraphs import ActivationCache, SubgraphRunner
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.reader import load_model
from onnx_seam.util.errors import RunError
from tests.support.models import build, normal, save

X = normal(256)


class CountingBackend:
    def __init__(self):
        self.loads, self._backend = 0, create_backend(BackendChoice())

    def load(self, model):
        self.loads += 1
        return self._backend.load(model)


def cache_of(model, backend, **options):
    subgraphs = SubgraphRunner(Graph(load_model(save(model))), backend, BackendChoice(), BackendChoice())
    return ActivationCache(subgraphs, {"t0": X}, 0, **options)


@pytest.mark.parametrize(("cache_bytes", "loads"), [(1 << 20, range(5)), (X.nbytes, [60])])
def test_tensors_are_computed_ahead_only_as_far_as_there_is_room(cache_bytes, loads):
    body = " ".join(f"t{at + 1} = Add(t{at}, one)" for at in range(60))
    model, backend = build(body, "(float[256] t0) => (float[256] t60)", one=1.0), CountingBackend()
    cache, expected = cache_of(model, backend, cache_bytes=cache_bytes), X
    for at in range(1, 61):
        expected = expected + np.float32(1)
        np.testing.assert_array_equal(cache[f"t{at}"], expected)
    assert backend.loads in loads


def test_a_later_node_that_fails_costs_no_earlier_tensor():
    body = "a = Neg(t0)  b = Abs(a)  y = Gather(b, beyond)"
    model = build(body, "(float[256] t0) => (float[1] y)", beyond=np.array([256]))
    cache = cache_of(model, CountingBackend())
    np.testing.assert_array_equal([cache["a"], cache["b"]], [-X, np.abs(X)])
    with pytest.raises(RunError):
        cache["y"]
