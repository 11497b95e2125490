"""Nodes that look alike share their inferred types only where those must be equal."""

from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.reader import load_model
from onnx_seam.shapes.inference import infer_types
from tests.support.models import build


def shapes(body, io="(float[2,4] x) => (float[] y)", **weights):
    types = infer_types(Graph(load_model(build(body, io, **weights))))
    return {name: spec.shape for name, spec in types.items()}


def test_attributes_and_small_values_tell_nodes_apart():
    body = "a = Flatten<axis=0>(x)  b = Flatten<axis=2>(x)  c = Reshape(x, wide)  y = Reshape(x, tall)"
    found = shapes(body, wide=[1, 8], tall=[4, 2])
    assert [found[name] for name in "abcy"] == [(1, 8), (8, 1), (1, 8), (4, 2)]


def test_sizes_that_depend_on_data_are_not_taken_to_be_equal():
    body = """n = Neg(x)  r = Relu(n)  a = NonZero(n)  b = NonZero(r)
              sa = Shape<start=1>(a)  sb = Shape<start=1>(b)  same = Div(sa, sa)  ratio = Div(sa, sb)
              one = ConstantOfShape(same)  y = ConstantOfShape(ratio)"""
    found = shapes(body)
    assert (found["one"], found["y"]) == ((1,), (None,))


def test_an_output_that_is_left_out_does_not_shift_the_others():
    body = " ".join(f"{made} = LayerNormalization(x, k)" for made in ('a, "", b', "y, c, d", 'e, "", f'))
    found = shapes(body, k=(4,))
    assert [found[name] for name in "abycdef"] == [(2, 4), (2, 1), (2, 4), (2, 1), (2, 1), (2, 4), (2, 1)]
