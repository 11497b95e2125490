"""A wrong tensor's effect is that of plain onnxruntime on a model with the same fault."""

import numpy as np

from onnx_seam.backends.base import BackendChoice
from onnx_seam.backends.registry import create_backend
from onnx_seam.chain.subgraphs import ActivationCache, SubgraphRunner
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.reader import load_model
from onnx_seam.sensitivity.effects import effect_on
from onnx_seam.util.threads import in_threads
from tests.support.judge import run_plain
from tests.support.models import build, normal, save

DEPTH = 40
X = {"x": normal(2, 4)}


def deep_model(negated=None):
    """Each step also reads the tensor of 9 steps before, and all share a weight that a node computes."""
    step = "p{at} = MatMul(t{at}, v)  a{at} = {op}(p{at})  s{at} = Sin(a{at})  t{next} = Add(s{at}, t{skip})"
    steps = (
        step.format(at=at, next=at + 1, skip=max(at - 9, 0), op="Neg" if at == negated else "Identity")
        for at in range(DEPTH)
    )
    body = f"v = Transpose(w)  t0 = Relu(x)  {' '.join(steps)}  y = Abs(t{DEPTH})"
    return build(body, "(float[2,4] x) => (float[2,4] y)", w=normal(4, 4, seed=1))


def test_the_effect_of_each_tensor_of_a_deep_model_is_exact_in_threads_too():
    choice = BackendChoice()
    subgraphs = SubgraphRunner(Graph(load_model(save(deep_model()))), create_backend(choice), choice, choice)
    source = ActivationCache(subgraphs, X, 0)

    def output(at):
        return effect_on(source, {f"a{at}": -source[f"a{at}"]}, ["y"], lambda _, got, ref: got)["y"]

    for at, got in enumerate(in_threads(output, range(DEPTH), 4)):
        np.testing.assert_array_equal(got, run_plain(deep_model(at), X)["y"])
