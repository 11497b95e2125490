"""Reading the structure, scales and zero points of quantised graphs."""

import numpy as np
import pytest

from onnx_seam.graph.index import Graph
from onnx_seam.graph.qdq import find_groups, quantized_op_outputs, quantized_op_types, round_trips
from onnx_seam.graph.quantization import calibrated_range, quantized_weight
from onnx_seam.graph.storage.reader import load_model
from tests.support.models import build, quantized_residual, save


@pytest.fixture
def residual():
    return Graph(load_model(save(quantized_residual())))


def test_a_group_is_an_op_with_its_activation_and_its_quantizer(residual):
    groups = [[residual.writes[at][0] for at in group] for group in find_groups(residual).values()]
    assert groups == [["a", "r", "rq"], ["b", "bq"], ["c", "cq"]]


def test_ops_without_weights_count_as_quantized_only_if_a_quantizer_is_there_for_them(residual):
    assert quantized_op_outputs([residual]) & set("arbcy") == {"a", "b", "c"}
    body = """w = DequantizeLinear(q, s)  a = MatMul(x, w)  aq = QuantizeLinear(a, s)
        ad = DequantizeLinear(aq, s)  t = Tanh(ad)  tq = QuantizeLinear(t, s)
        td = DequantizeLinear(tq, s)  y = MatMul(td, w)"""
    graph = Graph(load_model(save(build(body, s=0.1, q=np.ones((4, 4), np.int8)), "between.onnx")))
    assert quantized_op_outputs([graph]) & set("aty") == {"a", "y"}
    assert [list(round_trips(graph, name, {"a", "y"})) for name in "at"] == [[], ["td"]]


def test_a_summary_lists_only_the_ops_with_quantized_weights(residual):
    assert quantized_op_types(residual) == {"a": "MatMul"}


def test_the_calibrated_range_is_what_the_inputs_quantizer_spans(residual):
    assert calibrated_range(residual, "x") == pytest.approx((-128 * 0.02, 127 * 0.02))
    assert calibrated_range(Graph(load_model(save(build("y = Neg(x)"), "float.onnx"))), "x") is None


def test_a_products_weight_is_found_behind_its_dequantizer(residual):
    name, params = quantized_weight(residual, residual.producer_node("a"), [])
    np.testing.assert_allclose(params.real(residual.array(name)), residual.array("wq") * 0.02, rtol=1e-6)
