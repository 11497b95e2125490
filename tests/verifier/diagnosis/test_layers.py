"""`--layers`, against brute force in plain onnxruntime."""

import json
from pathlib import Path

import numpy as np
import onnx
import pandas
import pytest
from onnxruntime import quantization

from partitioner import SeamError, partition
from tests.support.calibration import Feeds
from tests.support.judge import run_plain
from tests.support.models import build, change_weight, editing, int8_rounded, node_making, normal, save
from verifier import assert_equivalent, verify
from verifier.report.summary import summary
from verifier.report.text import is_spread_widely
from verifier.results import CurvePoint, LayerRow, Layers

BODY = (
    "a = Conv(x, k1)  r = Relu(a)  b = Conv(r, k2)  s = Add(b, r)  t = Tanh(s)  c = Conv(t, k3)  y = Relu(c)"
)
IO = "(float[N,4,6,6] x) => (float[N,4,6,6] y)"
KERNELS = {f"k{n}": normal(4, 4, 1, 1, seed=n) ** (2 * n - 1) for n in (1, 2, 3)}
LAYERS = {"k1": "Conv_a", "k2": "Conv_b", "k3": "Conv_c"}
SAMPLES = [{"x": normal(2, 4, 6, 6, seed=seed)} for seed in range(6)]


def rounded(*names):
    return build(BODY, IO, **{name: int8_rounded(k) if name in names else k for name, k in KERNELS.items()})


def sqnr(model, samples):
    got, ref = (
        np.float64([run_plain(each, sample)["y"] for sample in samples]) for each in (model, rounded())
    )
    return 10 * np.log10(np.sum(ref**2) / np.sum((got - ref) ** 2))


def ranked(parts, **options):
    return verify(rounded(), parts, **({"inputs": SAMPLES[:3], "layers": True} | options))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"jobs": 2}, {"backend": "reference"}], ids=str)
def test_each_effect_is_that_of_the_one_layer_and_the_last_accumulates_them_all(options):
    frame = ranked(rounded(*KERNELS), **options).to_frame("layers").set_index("node")
    for weight, node in LAYERS.items():
        assert frame.effect_db[node] == pytest.approx(sqnr(rounded(weight), SAMPLES[:3]), abs=0.01)
    assert frame.sqnr_db["Relu_y"] == pytest.approx(sqnr(rounded(*KERNELS), SAMPLES[:3]), abs=0.01)
    assert frame.own_sqnr_db["Relu_y"] == frame.effect_db["Relu_y"] == np.inf
    assert list(frame.effect_db) == sorted(frame.effect_db) and len(frame) == 7
    peak = max(run_plain(rounded(), sample)["y"].max() for sample in SAMPLES[:3])
    assert list(frame.loc["Relu_y", ["min", "max", "float16_headroom"]]) == pytest.approx(
        [0, peak, 65504 / peak]
    )


def test_the_curve_is_measured_on_other_samples_and_across_parts():
    partition(save(rounded()), cuts="r,t")
    for position, name in enumerate(KERNELS):
        change_weight(f"parts/part_{position}.onnx", name, int8_rounded)
    layers = ranked("parts", inputs=SAMPLES).layers
    assert (layers.ranking_samples, layers.curve_samples) == ([0, 1, 3, 4], [2, 5])
    used, held_out = ([SAMPLES[at] for at in each] for each in ([0, 1, 3, 4], [2, 5]))
    order = sorted(KERNELS, key=lambda name: sqnr(rounded(name), used))
    assert [row.node for row in layers.costly] == [LAYERS[name] for name in order]
    expected = [sqnr(rounded(*order[count:]), held_out) for count in range(3)]
    assert [point.sqnr_db for point in layers.curve] == pytest.approx(expected, abs=0.01)
    last = next(row for row in layers.rows if row.tensor == "y")
    assert last.sqnr_db == pytest.approx(sqnr(rounded(*KERNELS), used), abs=0.01)


def calibration(gain):
    return Feeds({"x": sample["x"] * np.float32(gain)} for sample in SAMPLES)


def quantized(form, gain=1, **options):
    save(rounded())
    if form == "dynamic":
        quantization.quantize_dynamic(
            "model.onnx", "int8.onnx", weight_type=quantization.QuantType.QUInt8, **options
        )
    else:
        kinds = {"quant_format": quantization.QuantFormat[form], "op_types_to_quantize": ["Conv"]}
        quantization.quantize_static("model.onnx", "int8.onnx", calibration(gain), **kinds, **options)
    return "int8.onnx"


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_a_quantized_layer_costs_what_quantizing_it_alone_does(form):
    frame = ranked(quantized(form)).to_frame("layers").set_index("node")
    assert set(frame.index[frame.effect_db < np.inf]) == set(LAYERS.values())
    for node in LAYERS.values():
        alone = sqnr(quantized(form, nodes_to_quantize=[node]), SAMPLES[:3])
        assert frame.effect_db[node] == pytest.approx(alone, abs=0.1)
    better = sqnr(quantized(form, nodes_to_exclude=[frame.index[0]]), SAMPLES[:3])
    assert better > sqnr(quantized(form), SAMPLES[:3])


def test_the_share_that_a_quantizer_clips_is_given():
    frame = ranked(quantized("QDQ", gain=0.3)).to_frame("layers").set_index("node")
    x = np.float32([sample["x"] for sample in SAMPLES])
    assert (
        frame.clipped_share["Conv_a"]
        >= 0.9 * np.mean((x[:3] < 0.3 * x.min()) | (x[:3] > 0.3 * x.max()))
        > 0.1
    )
    assert np.isnan(frame.clipped_share["Tanh_t"])


def test_folded_and_rescaled_layers_are_paired_by_what_they_hold():
    io, w = "(float[4,16] x) => (float[4,16] y)", normal(16, 16)
    source = build(
        "a = MatMul(x, u)  b = Mul(a, k)  c = MatMul(b, u)  r = Relu(c)  d = MatMul(r, u)  y = Sin(d)",
        io,
        u=w,
        k=2.0,
    )
    other = build(
        "a = MatMul(x, v)  c = MatMul(a, v)  r = Relu(c)  d = MatMul(r, h)  y = Sin(d)", io, v=w * 2, h=w / 2
    )
    frame = verify(source, other, layers=True).to_frame("layers").sort_values("depth")
    assert list(frame.tensor) == ["b", "d", "y"] and (frame.own_sqnr_db > 100).all()
    assert list(frame.includes) == ["Mul_b", "MatMul_c Relu_r", ""]
    other.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(int8_rounded(w / 2), "h"))
    assert verify(source, other, layers=True).layers.curve


def test_the_command_shows_the_ranking_and_writes_the_table(run):
    save(rounded())
    status, out, _ = run(
        "verify", "model.onnx", save(rounded("k2"), "other.onnx"), "--layers", "--config", "int8"
    )
    assert status == 0 and "The costliest of 7 layers" in out and "that the ranking did not use" in out
    table = pandas.read_csv("reports/model/layers.csv")
    assert list(table.columns[:7]) == ["part", "node", "op", "tensor", "sqnr_db", "own_sqnr_db", "effect_db"]
    assert (
        table.node[0]
        == json.loads(Path("reports/model/report.json").read_text())["layers"]["rows"][0]["node"]
    )
    Path("npu.toml").write_text(f'[devices.npu]\nops = ["*"]\n[devices.cpu]\npin = ["{table.node[0]}"]')
    assert partition("model.onnx", devices="npu.toml").fallbacks[0].nodes == ["Conv_b"]
    run("verify", "model.onnx", "model.onnx")
    assert not Path("reports/model/layers.csv").exists()


class RefusesLoneTanh:
    """Runs a whole model, and refuses a Tanh by itself."""

    def load(self, path):
        import onnx

        from tests.support.judge import session

        if [node.op_type for node in onnx.load(path).graph.node] == ["Tanh"]:
            raise RuntimeError("a lone Tanh")
        return session(path)


def test_what_could_not_be_run_is_listed_with_the_reason():
    (row,) = ranked(rounded("k1"), backend=f"{__name__}:RefusesLoneTanh").layers.unmeasured
    assert row.node == "Tanh_t" and "a lone Tanh" in row.note


def test_no_error_is_said_to_accumulate_past_a_part_that_does_not_run():
    partition(save(rounded()), cuts="s,t")
    change_weight("parts/part_0.onnx", "k1", int8_rounded)
    with editing("parts/part_1.onnx") as part:
        node_making(part, "t").op_type = "Nonsense"
    rows = {row.node: row for row in ranked("parts").layers.rows}
    assert rows["Conv_a"].sqnr_db < 100
    assert rows["Conv_c"].sqnr_db is None and "does not run this far" in rows["Conv_c"].note


def test_the_table_needs_the_flag():
    with pytest.raises(SeamError, match="layers=True"):
        verify(rounded(), rounded()).to_frame("layers")


def biased(**changed):
    body = "a = Conv(x, k1, b1)  r = Relu(a)  b = Conv(r, k2, b2)  s = Tanh(b)  y = Conv(s, k3)"
    kernels = {f"k{n}": normal(4, 4, 1, 1, seed=n) / 2 for n in (1, 2, 3)}
    return build(body, IO, b1=normal(4) / 9, b2=normal(4, seed=1) / 9, **(kernels | changed))


def dynamically_quantized(model, keeps_names):
    quantization.quantize_dynamic(save(model), "int8.onnx", weight_type=quantization.QuantType.QUInt8)
    model = onnx.load("int8.onnx")
    if not keeps_names:
        inner = {name: f"t_{name}" for name in "arbs"}
        del model.graph.value_info[:]
        for node in model.graph.node:
            node.name = ""
            for names in (node.input, node.output):
                names[:] = [inner.get(name, name) for name in names]
    return model


@pytest.mark.parametrize("keeps_names", [True, False])
def test_a_dynamically_quantized_convolution_is_one_layer_with_its_bias(keeps_names):
    result = verify(biased(), dynamically_quantized(biased(), keeps_names), config="int8", layers=True)
    frame = result.to_frame("layers")
    assert (result.passed, result.warnings) == (True, [])
    assert sorted(frame.tensor[np.isfinite(frame.own_sqnr_db)]) == ["a", "b", "y"]


@pytest.mark.parametrize("keeps_names", [True, False])
def test_a_fault_in_a_dynamically_quantized_convolution_is_blamed_on_it(keeps_names):
    wrong = dynamically_quantized(biased(k2=normal(4, 4, 1, 1, seed=9)), keeps_names)
    assert verify(biased(), wrong, config="int8").blame.node == "Conv_b"


def test_the_rewiring_of_a_quantized_culprit_is_not_spelled_out_as_if_it_were_the_fault():
    with pytest.raises(AssertionError, match="quantised: 3 Conv") as raised:
        assert_equivalent(biased(), dynamically_quantized(biased(k3=normal(4, 4, 1, 1)), True), config="int8")
    assert "where the source has Conv" not in str(raised.value)


def test_a_scale_that_was_folded_before_quantizing_stays_with_its_convolution():
    kernel, gain, bias = normal(4, 4, 1, 1), 1.2 + normal(4) / 9, normal(4, seed=1)
    body = "m = Mul(x, s)  a = Conv(m, k)  b = BatchNormalization(a, gain, bias, mean, var)  y = Tanh(b)"
    source = build(body, IO, s=1.0, k=kernel, gain=gain, bias=bias, mean=gain * 0, var=gain / gain)
    kernel = kernel * gain[:, None, None, None]
    # An earlier error keeps the chain from showing that the two halves of the fold cancel.
    folded = build("m = Mul(x, s)  b = Conv(m, k, bias)  y = Tanh(b)", IO, s=1.5, k=kernel, bias=bias)
    _, row = verify(source, dynamically_quantized(folded, True), layers=True).layers.costly
    assert (row.node, row.tensor, row.includes) == ("Conv_a", "b", "BatchNormalization_b")
    assert row.own_sqnr_db > 35


def test_a_float_op_between_quantized_operators_costs_nothing():
    model = build("a = Conv(x, k1)  t = Sin(a)  y = Conv(t, k2)", IO, **KERNELS)
    form = quantization.QuantFormat.QOperator
    quantization.quantize_static(save(model), "int8.onnx", calibration(1), quant_format=form)
    layers = verify(model, "int8.onnx", inputs=SAMPLES[:2], layers=True).layers
    assert {row.node for row in layers.costly} == {"Conv_a", "Conv_y"}


@pytest.mark.parametrize("sign", [1, -1], ids=["right", "faulty"])
def test_a_bias_that_is_lost_in_the_rounding_is_still_part_of_its_layer(sign):
    io = "(float[8,16] x) => (float[8,16] y)"
    steps = np.rint(normal(16, 16) * 8).astype(np.int8)
    weights = {
        "w": steps / np.float32(16),
        "q": steps * np.int8(sign),
        "s": 1 / 16,
        "z": np.int8(0),
        "bias": normal(16) / 1e4,
    }
    source = build("a = MatMul(x, w)  b = Add(a, bias)  y = Relu(b)", io, **weights)
    body = """i = QuantizeLinear(x, s, z)  b_quantized = QLinearMatMul(i, s, z, q, s, z, s, z)
        f = Flatten(b_quantized)  d = DequantizeLinear(f, s, z)  y = Relu(d)"""
    result = verify(source, build(body, io, **weights), config="int8", layers=True)
    assert (result.layers.rows[0].node, result.layers.rows[0].tensor) == ("MatMul_a", "b")


def test_a_fused_layer_is_named_after_its_product_whatever_ends_it():
    source = build("a = Conv(x, k1)  y = Neg(a)", IO, **KERNELS)
    body = "i = Transpose<perm=[0,1,3,2]>(x)  c = Conv(i, k1)  y = Transpose<perm=[0,1,3,2]>(c)"
    rows = verify(source, build(body, IO, k1=-KERNELS["k1"]), layers=True).layers.rows
    assert [(row.node, row.includes) for row in rows] == [("Conv_a", "Neg_y")]


def test_a_long_list_of_samples_is_drawn_from_throughout():
    model = build("y = Sin(x)")
    layers = verify(model, model, inputs=[{"x": normal(2, 4)}] * 64, layers=True).layers
    numbers = layers.ranking_samples + layers.curve_samples
    assert len(set(numbers)) == 16 and {number // 16 for number in numbers} == {0, 1, 2, 3}


def test_a_curve_on_samples_that_hide_the_error_says_so():
    source, other = (build("a = Mul(x, k)  y = Sigmoid(a)", k=k) for k in (1.0, 1.1))
    samples = [{"x": normal(2, 4) + shift} for shift in np.float32([0, 0, 12] * 2)]
    assert "These samples show little of the error" in summary(
        verify(source, other, inputs=samples, layers=True)
    )


def test_the_curve_takes_the_worst_output_even_one_that_later_layers_read():
    body, io = "a = Mul(x, j)  y = Mul(a, k)", "(float[2,4] x) => (float[2,4] a, float[2,4] y)"
    source, other = build(body, io, j=1.0, k=1.0), build(body, io, j=1.1, k=0.99)
    curve = verify(source, other, layers=True).layers.curve
    assert [point.sqnr_db for point in curve] == pytest.approx([20, 40], abs=0.01)


def test_a_curve_that_hides_the_error_is_not_called_flat():
    rows = [LayerRow("part", f"node{at}", "Conv", f"t{at}", effect_db=40.0) for at in range(12)]
    for level, is_spread in ((30.0, True), (160.0, False)):
        curve = [CurvePoint(count, level) for count in (0, 10)]
        assert is_spread_widely(Layers(rows, curve, [0], [1])) == is_spread
    curve = [CurvePoint(0, 21.0), CurvePoint(1, 31.0), CurvePoint(10, 14.0)]
    assert not is_spread_widely(Layers(rows, curve, [0], [1]))
