"""Ranking and blame in the forms that onnxruntime's quantiser writes at its defaults."""

import numpy as np
import pytest
from onnxruntime import quantization

from partitioner import partition
from tests.support.calibration import Feeds
from tests.support.judge import run_plain, sqnr
from tests.support.models import build, change_weight, editing, normal, save
from verifier import verify
from verifier.diagnosis.probes import ProbeWarning
from verifier.report.summary import summary

BODY = """a = Conv(x, k1, bias)  g = Sigmoid(a)  m = Mul(a, g)  b = Conv(m, k2)  s = Add(b, m)
          c = Conv(s, k3)  f = Flatten(c)  y = Gemm(f, dense, offset)"""
WEIGHTS = {f"k{n}": (4, 4, 1, 1) for n in (1, 2, 3)} | {"bias": (4,), "dense": (64, 32), "offset": (32,)}
SAMPLES = [{"x": normal(4, 4, 4, 4, seed=seed)} for seed in range(4)]


@pytest.fixture(autouse=True)
def source():
    return save(build(BODY, "(float[4,4,4,4] x) => (float[4,32] y)", **WEIGHTS))


def static(form="QDQ", **options):
    kind = quantization.QuantFormat[form]
    quantization.quantize_static("model.onnx", "int8.onnx", Feeds(SAMPLES), quant_format=kind, **options)
    return "int8.onnx"


def dynamic(**options):
    kind = quantization.QuantType.QUInt8
    quantization.quantize_dynamic("model.onnx", "int8.onnx", weight_type=kind, **options)
    return "int8.onnx"


def true_sqnr(model):
    return sqnr(*(np.array([run_plain(each, s)["y"] for s in SAMPLES]) for each in (model, "model.onnx")))


def verified(model, **options):
    return verify("model.onnx", model, inputs=SAMPLES, **options)


def test_an_op_without_weights_costs_what_quantizing_it_alone_does():
    effects = {row.node: row.effect_db for row in verified(static(), layers=True).layers.rows}
    for node in ("Mul_m", "Add_s"):
        assert effects[node] == pytest.approx(true_sqnr(static(nodes_to_quantize=[node])), abs=1)


@pytest.mark.slow
def test_the_curve_predicts_what_excluding_the_layers_gives():
    layers = verified(static(), layers=True).layers
    for point in layers.curve[:5]:
        excluded = [row.node for row in layers.costly[: point.restored]]
        assert point.sqnr_db == pytest.approx(true_sqnr(static(nodes_to_exclude=excluded)), abs=1)


@pytest.mark.parametrize("tensor", ["a", "m", "b", "s"])
def test_a_wrong_scale_is_blamed_on_the_node_whose_result_it_is_for(tensor):
    change_weight(static(), f"{tensor}_scale", lambda scale: scale * np.float32(0.1))
    blame = verified("int8.onnx", min_sqnr=20).blame
    assert blame.tensor == tensor and "one of its quantisers clips" in blame.reason


@pytest.mark.parametrize(("tensor", "node"), [("a", "Conv_a"), ("y", "Gemm_y")])
def test_a_bias_that_is_added_apart_still_belongs_to_its_layer(tensor, node):
    with editing(dynamic()) as model:
        next(each for each in model.graph.node if each.output[0] == tensor).op_type = "Sub"
    blame = verified("int8.onnx", min_sqnr=30).blame
    assert blame.node == node and not blame.is_spread


def test_a_name_that_the_quantizer_would_not_know_gets_a_note():
    assert "'Gemm_y': quantize_dynamic renames a Gemm" in summary(verified(dynamic(), layers=True))
    plain, renamed = (true_sqnr(dynamic(nodes_to_exclude=[name])) for name in ("Gemm_y", "Gemm_y_MatMul"))
    assert renamed > plain == true_sqnr(dynamic())
    with editing("model.onnx") as model:
        for node in model.graph.node:
            node.name = ""
    assert "nodes_to_exclude needs a node's name" in summary(verified(static(), layers=True))


def test_an_op_that_became_a_quantized_one_is_not_called_removed():
    text = summary(verified(static("QOperator"), exact=True))
    assert "is in no part" not in text and "removed" not in text


@pytest.mark.slow
@pytest.mark.parametrize("split", [{"parts": 3}, {"parts": 6}, {"ops": "npu=Conv"}], ids=str)
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_model_that_was_quantized_and_then_split_is_traced_across_its_integer_boundaries(form, split):
    partition(static(form), **split)
    whole, parts = (verified(each, layers=True).layers for each in ("int8.onnx", "parts"))
    effects = {row.node: row.effect_db for row in parts.rows}
    for node in ("Conv_a", "Mul_m", "Add_s", "Conv_c", "Gemm_y"):  # none shares its input with a later part
        assert effects[node] == pytest.approx(
            next(r.effect_db for r in whole.rows if r.node == node), abs=0.1
        )
    assert parts.curve[0].sqnr_db == pytest.approx(true_sqnr("int8.onnx"), abs=0.1)
    change_weight("int8.onnx", "k1_scale", lambda scale: scale * 3)
    partition("int8.onnx", force=True, **split)
    assert verified("parts", min_sqnr=20).blame.node == "Conv_a"


def looked_up_and_quantized(between):
    body = f"e = Gather(table, ids)  {between}  r = Tanh(a)  y = MatMul(r, v)"
    weights = {"table": normal(50, 16), "u": normal(16, 16) / 4, "v": normal(16, 16) / 5}
    save(build(body, "(int64[8] ids) => (float[8,16] y)", **weights))
    return dynamic()


@pytest.mark.slow
@pytest.mark.parametrize("between", ["a = MatMul(e, u)", "n = Neg(e)  a = MatMul(n, u)"])
@pytest.mark.parametrize(
    "cut", [None, "e_quantized", "a_output_quantized", "r_quantized", "y_output_quantized_cast_output"]
)
def test_integers_whose_scale_comes_later_are_not_taken_for_the_sources_floats(between, cut):
    def result():
        if cut:
            partition("int8.onnx", cuts=[cut], force=True)
        return verify("model.onnx", "parts" if cut else "int8.onnx", config="int8", layers=True)

    looked_up_and_quantized(between)
    correct = result()
    assert correct.passed and not any(text.kind in list(ProbeWarning) for text in correct.warnings)
    assert all(row.effect_db > 30 for row in correct.layers.rows)
    change_weight("int8.onnx", "u_scale", lambda scale: scale * 3)
    faulty = result()
    assert faulty.blame.node == "MatMul_a"
    assert [row.node for row in faulty.layers.rows if row.effect_db < 30] == ["MatMul_a"]
