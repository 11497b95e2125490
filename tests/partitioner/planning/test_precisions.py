"""The search for each node's precision, judged by plain onnxruntime on samples that it never saw."""

import json
import logging
import shlex
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from partitioner import SeamError, partition
from partitioner.passes.preparation import Preparation
from partitioner.planning.accuracy.held_out import likely_worst, with_error_times
from partitioner.planning.advice import Advice
from tests.support.hexagon import QNN, npu_session
from tests.support.judge import least_sqnr_with, run_chain, run_chain_with, run_plain, session, sqnr
from tests.support.messages import facts, kinds
from tests.support.models import build, noise, quantized_residual, save
from tests.support.networks import (
    IMAGES,
    OTHER_IMAGES,
    OTHER_ROWS,
    ROWS,
    WIDE,
    attention,
    cnn,
    masked,
    ops_in,
    precisions_in,
    samples,
    with_a_fragile_end,
    with_outliers,
)
from tests.support.schemas import validate
from tests.support.stand_ins import made_on
from verifier import verify

pytestmark = pytest.mark.slow

NPU = {"ops": "npu=*", "precision": "npu=w8a8,w8a16,fp32"}
STAND_INS = "npu=tests.partitioner.planning.test_precisions"


class WrongIn16Bits:
    """It fuses a 16-bit Sigmoid with the Mul after it, and the result is a fifth too large."""

    def load(self, path):
        model = onnx.load(path)
        nodes, wide = model.graph.node, {each.name for each in model.graph.initializer if each.data_type == 4}
        in_16_bits = {node.input[0] for node in nodes if node.input[-1] in wide}
        fused = {
            node.name[-1] for node in nodes if node.op_type == "Sigmoid" and node.output[0] in in_16_bits
        }
        for node in list(nodes):
            if node.name.startswith("Mul_m") and node.name[-1] in fused:
                result, node.output[0] = node.output[0], f"{node.name}_right"
                model.graph.initializer.append(
                    onnx.numpy_helper.from_array(np.float32(1.2), f"{node.name}_gain")
                )
                nodes.append(onnx.helper.make_node("Mul", [node.output[0], f"{node.name}_gain"], [result]))
        return session(model)


class Picky:
    """It has no Tanh in 8 bits, and no Sin at all."""

    precisions = ("w8a8", "w8a16")

    def load(self, path):
        graph = onnx.load(path).graph
        narrow = {each.name for each in graph.initializer if each.data_type == 2}
        in_8_bits = {node.input[0] for node in graph.node if node.input[-1] in narrow}
        layers = [
            (n.name, n.op_type, n.op_type != "Sin" and not (n.op_type == "Tanh" and n.output[0] in in_8_bits))
            for n in graph.node
        ]
        loaded = session(path)
        loaded.placements = lambda: layers
        return loaded


def raised(manifest):
    return {node: each.precision for each in manifest.precision_search.raised for node in each.nodes}


def misses(limit):
    """Count the unseen samples under a limit. One of them lies far beyond any range that the others give."""
    return sum(least_sqnr_with(session, [sample]) < limit for sample in OTHER_ROWS)


def store(inputs):
    Path("samples").mkdir()
    for number, sample in enumerate(inputs):
        np.savez(f"samples/{number:02}.npz", **sample)
    return "samples"


def test_only_the_cheap_nodes_that_cause_the_error_are_raised_and_the_user_is_told(run):
    flags = [
        "--ops",
        "npu=*",
        "--precision",
        "npu=w8a8,w8a16,fp32",
        "--inputs",
        store(ROWS),
        "--min-sqnr",
        27,
    ]
    status, out, _ = run("partition", save(with_a_fragile_end()), *flags)
    expected = {
        "MatMul_a": "w8a8",
        "Relu_r": "w8a8",
        "MatMul_b": "w8a8",
        "Add_high": "w8a16",
        "Sub_y": "w8a16",
    }
    assert status == 0 and expected.items() <= precisions_in().items()
    assert misses(27) <= 1
    assert "Multiply-accumulates on npu: w8a8 100.0%, w8a16 0.0%, fp32 0.0%." in out
    assert "its rounding adds the most error" in out and "Accuracy on 8 held-out samples" in out
    assert run(*shlex.split(out.rpartition("Next: ")[2])).status == 0
    validate("parts/manifest.json", "manifest")
    search = json.loads(Path("parts/manifest.json").read_text())["precision_search"]
    assert search["curve"][0]["value"] < search["limit"] == 27 < search["curve"][-1]["value"]
    page = Path("reports/model/report.html").read_text()
    assert "Accuracy against the share in w8a8" in page and "2 nodes on npu in w8a16" in page


def split_deep_model(using):
    """Only the samples with these numbers use the fragile pair in its middle."""
    before, after = (" ".join(f"t{at + 1} = Neg(t{at})" for at in range(*ends)) for ends in ((50,), (51, 99)))
    middle = "high = Add(t50, far)  low = Sub(high, far)  used = Mul(low, gate)  t51 = Add(t50, used)"
    io = "(float[1,8,32] x, float[1] gate) => (float[1,8,32] y)"
    model = build(f"t0 = Tanh(x) {before} {middle} {after} y = Neg(t99)", io, far=np.full(32, 60, np.float32))
    rows = [each | {"gate": np.float32([at in using])} for at, each in enumerate(samples(1, 8, 32, count=32))]
    return partition(save(model), **NPU, inputs=rows, min_sqnr=30)


def test_only_the_worst_regions_of_a_deep_model_are_measured_closely(caplog):
    with caplog.at_level(logging.DEBUG, "partitioner"):
        assert raised(split_deep_model(range(8, 32))) == {"Add_high": "w8a16", "Sub_low": "w8a16"}
    assert 0 < caplog.text.count("Rounding(tensor=") < 30


@pytest.mark.parametrize("using", [(28, 17), (16,), (3,)], ids=str)
def test_a_fault_that_few_samples_show_is_found_wherever_they_lie(using):
    nodes = raised(split_deep_model(using)).keys()
    assert {"Add_high", "Sub_low"} <= nodes and nodes.isdisjoint(f"Neg_t{at}" for at in range(50))
    assert least_sqnr_with(session, [each | {"gate": np.float32([1])} for each in OTHER_ROWS]) >= 30


def test_a_tighter_limit_never_keeps_more_in_8_bits_and_each_is_met_on_other_samples():
    shares = []
    for limit in (15, 30, 38, 70):
        manifest = partition(save(cnn()), **NPU, inputs=IMAGES, min_sqnr=limit, force=True)
        assert least_sqnr_with(session, OTHER_IMAGES) >= limit and len(manifest.parts) == 1
        shares.append(manifest.precision_shares["npu"]["w8a8"])
    assert shares == sorted(shares, reverse=True) and (shares[0], shares[-1]) == (1, 0)


def test_the_shares_are_of_multiply_accumulates():
    model = build(
        "a = MatMul(x, u)  y = MatMul(a, v)", "(float[1,8,32] x) => (float[1,8,96] y)", u=(32, 32), v=(32, 96)
    )
    Path("npu.toml").write_text('[devices.npu]\nops = ["*"]\npin_precision.fp16 = ["MatMul_a"]')
    manifest = partition(save(model), devices="npu.toml", precision={"npu": ["w8a8", "fp16"]}, inputs=ROWS)
    assert manifest.precision_shares == {"npu": {"w8a8": 0.75, "fp16": 0.25}}
    assert [(each.reason, each.nodes) for each in manifest.precision_search.raised] == [
        ("the profile pins it", ["MatMul_a"])
    ]


def test_outliers_do_not_cost_the_products_their_8_bits():
    manifest = partition(save(with_outliers()), **NPU, inputs=ROWS, min_sqnr=22)
    assert raised(manifest) == {"LeakyRelu_g": "w8a16"} and least_sqnr_with(session, OTHER_ROWS) >= 22


def test_the_cpu_is_the_last_level():
    manifest = partition(
        save(with_a_fragile_end()), ops="npu=*", precision="npu=w8a8", inputs=ROWS, min_sqnr=27
    )
    assert made_on("cpu") == {"high", "y"} and manifest.precision_shares == {"npu": {"w8a8": 1}}
    assert misses(27) <= 1
    assert verify("model.onnx", "parts", inputs=ROWS, min_sqnr=27).passed


def test_with_no_wider_precision_an_impossible_limit_writes_nothing():
    with pytest.raises(SeamError, match="no plan meets the limit") as caught:
        partition(save(cnn()), precision="cpu=w8a8", inputs=IMAGES, min_sqnr=60)
    assert "Add a wider precision" in caught.value.remedy and not Path("parts").exists()


def test_with_no_limit_the_preset_holds_and_nothing_else_is_raised():
    assert not raised(partition(save(cnn()), **NPU, inputs=IMAGES))
    manifest = partition(save(with_outliers(2000)), **NPU, inputs=ROWS, force=True)
    assert raised(manifest) and least_sqnr_with(session, ROWS) >= 10


def test_held_out_samples_do_not_calibrate_and_can_reject_a_plan():
    model = save(build("a = MatMul(x, u)  y = Relu(a)", WIDE, u=(32, 32)))
    inputs = [{"x": each["x"] * (1.7 if at % 2 else 1)} for at, each in enumerate(ROWS)]
    manifest = partition(model, **NPU, inputs=inputs, min_sqnr=30)
    assert manifest.precision_search.curve[0].value < 30 and manifest.precision_shares["npu"]["w8a8"] == 0
    assert least_sqnr_with(session, inputs) >= 30


def test_samples_that_all_agree_by_luck_do_not_pass_for_a_rate_that_they_cannot_show():
    body = "a = MatMul(x, u)  r = Relu(a)  y = MatMul(r, v)"
    model = save(build(body, "(float[n,32] x) => (float[n,200] y)", u=(32, 32), v=(32, 200)))
    (pool, many), top = samples(4000, 32, count=2), slice(-2, None)
    leads = np.diff(np.sort(run_plain(model, pool)["y"])[:, top])[:, 0]
    few = [{"x": row[None]} for row in pool["x"][leads > 1][:16]]  # none of them is a near tie

    def agreement(**limit):
        partition(model, **NPU, inputs=few, force=True, **limit)
        return [
            np.mean(run_chain(each)["y"].argmax(1) == run_plain(model, each)["y"].argmax(1))
            for each in (*few, many)
        ]

    *seen, unseen = agreement()
    assert min(seen) == 1 and unseen < 0.97
    assert agreement(task="classification", min_agreement=0.99)[-1] >= 0.99


def test_the_margin_grows_with_the_spread_and_with_fewer_samples():
    assert likely_worst([0.5] * 8) == pytest.approx(0.5)
    assert 0.4 < likely_worst([0.2, 0.4] * 32) < likely_worst([0.2, 0.4] * 2) < likely_worst([0.1, 0.4] * 2)
    assert likely_worst([1e-9, 0.3, 0.3, 0.3]) == pytest.approx(0.3)


def test_a_wide_spread_needs_a_wide_margin_though_every_sample_is_far_inside_the_limit():
    """These SQNRs are a real classifier's, which fell to 0 dB on one of 600 other images."""
    dbs = np.array([38, 39, 80, 87, 91, 107, 120, 120, 123, 126, 146, 148, 177, 205, 290, 294])
    assert -10 * np.log10(likely_worst(list(10 ** (-dbs / 10)))) < 0


def test_a_precision_that_has_no_range_is_tried_before_the_cpu():
    model = save(build("a = MatMul(x, u)  y = Softsign(a)", WIDE, u=(32, 32)))
    inputs = [{"x": each["x"] * (10 if at % 2 else 1)} for at, each in enumerate(ROWS)]
    manifest = partition(model, ops="npu=*", precision="npu=w8a8,w8a16,fp16", inputs=inputs, min_sqnr=40)
    assert manifest.precision_shares["npu"]["fp16"] == 1 and least_sqnr_with(session, inputs) >= 40


def test_the_error_of_probabilities_is_magnified_in_their_logits():
    ref, got = np.float32([0.5, 0.2, 0.0001]), np.float32([0.75, 0.2, 0.004])
    np.testing.assert_allclose(with_error_times(2, got, ref), [0.9, 0.2, 0.0001], rtol=1e-5)
    np.testing.assert_allclose(with_error_times(-3, got + 4, ref + 4), [3.75, 4.2, 3.9884], rtol=1e-5)


def test_the_calibration_method_is_chosen_by_measuring():
    model = save(build("y = Tanh(x)", "(float[1,40000] x) => (float[1,40000] y)"))
    plain = samples(1, 40000, count=4)
    spiked = [{"x": np.where(np.arange(40000) == 7, 900, each["x"])} for each in plain]
    assert partition(model, **NPU, inputs=spiked).precision_search.calibration == "percentile 99.99"
    assert least_sqnr_with(session, spiked) > 30
    model = save(build("y = Neg(x)", "(float[1,40000] x) => (float[1,40000] y)"))
    assert partition(model, **NPU, inputs=spiked, force=True).precision_search.calibration == "min-max"


def test_boxes_and_scores_share_no_8_bit_quantiser():
    body = "a = MatMul(x, u)  boxes = Mul(a, side)  scores = Sigmoid(a)  y = Concat<axis=1>(boxes, scores)"
    model = save(build(body, "(float[1,8,32] x) => (float[1,16,32] y)", u=(32, 32), side=30.0))
    assert raised(partition(model, **NPU, inputs=ROWS)) == {"Concat_y": "w8a16"}
    assert sqnr(run_chain(ROWS[0])["y"][:, 8:], run_plain(model, ROWS[0])["y"][:, 8:]) > 30


@pytest.mark.parametrize("precision", ["w8a8", "w8a16", "fp16"])
def test_a_masks_filler_is_shrunk(precision):
    manifest = partition(save(attention()), ops="npu=*", precision=f"npu={precision}", inputs=masked(ROWS))
    note = facts(manifest.notes, Preparation.FILLER)
    assert -1e4 <= note["new"] <= -20 and len(manifest.parts) == 1
    assert least_sqnr_with(session, masked(OTHER_ROWS)) > 20
    assert verify("model.onnx", "parts", inputs=masked(ROWS)[:3]).passed


def test_a_large_constant_that_is_no_filler_stays():
    body = "a = MatMul(x, u)  sharp = Mul(a, heat)  y = Softmax(sharp)"
    model = save(build(body, WIDE, u=noise("u", (32, 32)) / 1e5, heat=1e5))
    manifest = partition(model, **NPU, inputs=ROWS, min_sqnr=15)
    assert Preparation.FILLER_KEPT in kinds(manifest.notes) and least_sqnr_with(session, OTHER_ROWS) >= 15


def test_float16_is_left_only_by_the_nodes_that_overflow():
    body = """a = MatMul(x, u)  square = Mul(a, a)  mean = ReduceMean(square, last)  root = Sqrt(mean)
              unit = Div(a, root)  y = MatMul(unit, v)"""
    model = save(build(body, WIDE, u=noise("u", (32, 32)) * 300, v=(32, 32), last=[-1]))
    manifest = partition(model, ops="gpu=*", precision="gpu=fp16,fp32")
    assert manifest.precision_shares == {"gpu": {"fp16": 1, "fp32": 0}}
    assert {"Mul_square", "ReduceMean_mean"} <= raised(manifest).keys() and "QuantizeLinear" not in ops_in()
    assert verify(model, "parts").passed


def test_float16_is_left_only_where_its_rounding_matters_in_a_deep_model():
    before = " ".join(f"t{at + 1} = Neg(t{at})" for at in range(30))
    body = f"a = MatMul(x, u)  t0 = Tanh(a)  {before}  high = Add(t30, far)  y = Sub(high, far)"
    model = save(build(body, WIDE, u=noise("u", (32, 32)) / 6, far=np.full(32, 512, np.float32)))
    manifest = partition(model, ops="gpu=*", precision="gpu=fp16,fp32", inputs=ROWS, min_sqnr=40)
    assert raised(manifest) == {"Add_high": "fp32", "Sub_y": "fp32"}


@pytest.mark.parametrize(
    "middle",
    [
        "s = SplitToSequence<axis=1>(high)  m = ConcatFromSequence<axis=1>(s)",
        "sizes = Shape(high)  m = Expand(high, sizes)",
        "o = Optional(high)  m = OptionalGetElement(o)",
        "half = Cast<to=10>(x)  d = Cast<to=1>(half)  m = Add(high, d)",
        """peak = ReduceMax<keepdims=0>(x)  c = Cast<to=9>(peak)
        m = If(c) <then_branch = b1 () => (float[1,8,32] p) { p = Identity(high) },
                   else_branch = b2 () => (float[1,8,32] q) { q = Abs(high) }>""",
    ],
    ids=["sequence", "integers", "optional", "float16", "body"],
)
def test_a_region_may_hold_more_than_float32_tensors(middle):
    body = f"a = MatMul(x, u)  t = Tanh(a)  high = Add(t, far)  {middle}  y = Sub(m, far)"
    model = save(build(body, WIDE, u=noise("u", (32, 32)) / 6, far=np.full(32, 60, np.float32)))
    nodes = raised(partition(model, **NPU, inputs=ROWS, min_sqnr=27)).keys()
    assert {"Add_high", "Sub_y"} <= nodes and "MatMul_a" not in nodes


def test_a_quantised_source_is_named_and_keeps_its_quantisers():
    manifest = partition(save(quantized_residual()), precision="cpu=w8a8,fp32", inputs=samples(2, 4))
    assert Preparation.NOT_FLOAT32 in kinds(manifest.warnings)
    assert manifest.precision_shares["cpu"]["w8a8"] == 1 and ops_in()["QuantizeLinear"] == 4


def test_a_node_that_the_device_refuses_is_raised_one_level_at_a_time():
    model = build(
        "a = MatMul(x, u)  t = Tanh(a)  b = MatMul(t, u)  y = Sin(b)", WIDE, u=noise("u", (32, 32)) / 4
    )
    manifest = partition(save(model), backend=f"{STAND_INS}:Picky", precision="npu=w8a8,w8a16", inputs=ROWS)
    assert raised(manifest) == {"Tanh_t": "w8a16"} and made_on("cpu") == {"y"}
    assert "does not take this Tanh in w8a8" in manifest.precision_search.raised[0].reason


class MarksItsLastBits:
    """In 8 bits it has the CPU's noise, but its results can be told from the CPU's."""

    def load(self, path):
        model = onnx.load(path)
        is_in_8_bits = any(each.data_type == onnx.TensorProto.UINT8 for each in model.graph.initializer)
        loaded = session(model)

        def run(names, feeds):
            made = loaded.run(names, feeds)
            return [(each.view(np.int32) | 255).view(np.float32) for each in made] if is_in_8_bits else made

        return SimpleNamespace(run=run)


def test_a_device_that_only_just_meets_a_mean_does_not_inherit_the_cpus_margin():
    def task(reference, candidate, inputs):
        is_marked = np.all(candidate["y"].view(np.int32) & 255 == 255)
        return 0.7 if is_marked and np.array_equal(inputs["x"], ROWS[0]["x"]) else 1

    options = {"backend": f"{STAND_INS}:MarksItsLastBits", "precision": "npu=w8a8,fp32", "inputs": ROWS}
    model = save(build("y = MatMul(x, u)", WIDE, u=(32, 32)))
    # On the device the mean of 16 is 0.981, with a standard error of 0.019.
    assert raised(partition(model, **options, task=task, min_agreement=0.9)) == {}
    assert raised(partition(model, **options, task=task, min_agreement=0.97, force=True)) == {
        "MatMul_y": "fp32"
    }


def test_a_fault_that_only_the_device_has_is_found_and_its_repeats_are_raised_too():
    blocks = (f"a{n} = MatMul(m{n - 1}, u)  s{n} = Sigmoid(a{n})  m{n} = Mul(a{n}, s{n})" for n in (1, 2, 3))
    model = build(f"m0 = Abs(x)  {'  '.join(blocks)}  y = MatMul(m3, u)", WIDE, u=noise("u", (32, 32)) / 3)
    options = {"backend": f"{STAND_INS}:WrongIn16Bits", "precision": "npu=w8a16,fp32", "inputs": ROWS}
    for limit in ({"min_sqnr": 30}, {}):
        manifest = partition(save(model), **options, **limit, force=True)
        assert raised(manifest) == {
            f"{node}{n}": "fp32" for node in ("Sigmoid_s", "Mul_m") for n in (1, 2, 3)
        }
        assert least_sqnr_with(WrongIn16Bits().load, OTHER_ROWS) >= 30


def test_a_mixed_network_is_one_compiled_part_on_qualcomms_npu(run):
    flags = [
        "--provider",
        QNN,
        "--precision",
        "npu=w8a8,w8a16,fp16",
        "--inputs",
        store(IMAGES[:8]),
        "--compile",
    ]
    status, out, _ = run("partition", save(cnn()), *flags, "--min-sqnr", 27)
    assert status == 0 and "Wrote parts: 1 part" in out and "Accuracy with QNN, on 8 samples" in out
    assert {"w8a8", "w8a16"} <= set(precisions_in().values()) and "Cast" not in ops_in()
    assert least_sqnr_with(npu_session, OTHER_IMAGES[:4]) >= 27
    assert run(*shlex.split(out.rpartition("Next: ")[2])).status == 0


def test_one_float16_node_between_integer_ones_is_not_fused_with_them_on_the_npu():
    model = build("a = MatMul(x, u)  t = Tanh(a)  y = MatMul(t, u)", WIDE, u=noise("u", (32, 32)) / 4)
    Path("npu.toml").write_text('[devices.npu]\nprecision = ["w8a8", "fp16"]\npin_precision.fp16 = ["t"]')
    manifest = partition(save(model), devices="npu.toml", provider=QNN, inputs=ROWS[:4])
    assert len(manifest.parts) == 1 and precisions_in()["Tanh_t"] == "fp16"
    assert least_sqnr_with(npu_session, ROWS[:1]) > 25


def test_a_spelt_out_block_is_fused_and_loads_whole_on_a_chip_with_only_integers():
    body = """a = MatMul(x, u)  mean = ReduceMean<axes=[-1]>(a)  d = Sub(a, mean)  sq = Pow(d, two)
        var = ReduceMean<axes=[-1]>(sq)  e = Add(var, eps)  sd = Sqrt(e)  n = Div(d, sd)  gn = Mul(n, gain)
        ln = Add(gn, bias)  s = Div(ln, root)  erf = Erf(s)  p = Add(erf, one)  m = Mul(ln, p)
        g = Mul(m, half)  y = MatMul(g, u)"""
    constants = {"two": 2.0, "eps": 1e-5, "root": 2**0.5, "one": 1.0, "half": 0.5}
    model = save(build(body, WIDE, opset=13, u=(32, 32), gain=(32,), bias=(32,), **constants))
    chip = "npu=QNN:soc_model=35"
    manifest = partition(model, provider=chip, precision="npu=w8a8,w8a16", rewrite=True, inputs=ROWS[:6])
    assert [part.device for part in manifest.parts] == ["npu"] and {
        "LayerNormalization",
        "Gelu",
    } <= ops_in().keys()
    got = run_chain_with(npu_session, OTHER_ROWS[:1])[0]["y"]
    assert sqnr(got, run_plain(model, OTHER_ROWS[0])["y"]) > 20


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precision": "cpu=w8a8", "inputs": None}, "calibrated on real samples"),
        ({"precision": "cpu=w8a8", "inputs": IMAGES[:1]}, "one sample cannot both"),
        ({"precision": "cpu=int8"}, "Did you mean 'w8a8'"),
        ({"precision": "cpu=fp32,w8a8"}, "cheapest first: w8a8,fp32"),
        ({"precision": "w8a8"}, "needs a device and its precisions"),
        ({"precision": {"cpu": []}}, "unknown precision"),
        ({"precision": "npu=w8a8"}, "not one of the devices"),
        ({"precision": "npu=w8a8,fp16", "backend": f"{STAND_INS}:Picky"}, "only in w8a8, w8a16"),
        ({"precision": "npu=w8a8,fp32", "provider": QNN}, "computes float32 in float16"),
        ({"profile": 'pin_precision.fp16 = ["Conv_a"]'}, "--precision npu=w8a8,fp16,fp32"),
        ({"profile": 'pin_precision.fp32 = ["Conv_z"]'}, "matches no node"),
        ({"profile": 'pin_precision = {fp32 = ["Mul_m"], w8a8 = ["s"]}'}, "pinned to both"),
        ({"profile": "max_opset = 12"}, "need opset 13"),
    ],
)
def test_bad_requests_are_refused(options, words):
    if "profile" in options:
        Path("npu.toml").write_text(
            f'[devices.npu]\nops = ["*"]\nprecision = "w8a8, FP32"\n{options["profile"]}'
        )
        options = {"devices": "npu.toml"}
    with pytest.raises(SeamError) as caught:
        partition(save(cnn()), **{"inputs": IMAGES, **options})
    assert words in f"{caught.value.cause} {caught.value.remedy}" and not Path("parts").exists()


@pytest.mark.parametrize("split", [{"cuts": "t"}, {"parts": 3}])
def test_it_combines_with_other_splits(split):
    manifest = partition(save(cnn()), precision="cpu=w8a8,fp32", inputs=IMAGES, min_sqnr=22, **split)
    assert len(manifest.parts) == split.get("parts", 2) and manifest.precision_shares["cpu"]["w8a8"] > 0
    assert least_sqnr_with(session, OTHER_IMAGES) >= 22
    assert verify("model.onnx", "parts", inputs=IMAGES, min_sqnr=22).passed


@pytest.mark.parametrize("precision", ["w8a8", "w8a16", "fp16"])
def test_a_mask_still_masks_when_no_sample_is_padded(precision):
    unpadded = [each | {"mask": np.ones((1, 1, 8), np.float32)} for each in ROWS]
    partition(save(attention()), ops="npu=*", precision=f"npu={precision}", inputs=unpadded)
    assert least_sqnr_with(session, masked(OTHER_ROWS)) > 18
    assert verify("model.onnx", "parts", inputs=unpadded[:2]).passed


def test_a_filler_that_no_longer_masks_fails_though_no_sample_is_padded():
    unpadded = [ROWS[0] | {"mask": np.ones((1, 1, 8), np.float32)}]
    for filler, is_right in ((-1e4, True), (-2.0, False)):
        result = verify(save(attention()), save(attention(filler), "other.onnx"), inputs=unpadded)
        assert result.passed == is_right


@pytest.mark.parametrize(
    "divisor", ["sum = Add(mean, eps)  d = Sqrt(sum)", "root = Sqrt(mean)  d = Clip(root, eps)"]
)
def test_an_epsilon_that_float16_cannot_hold_still_keeps_a_divisor_from_zero(divisor):
    body = f"a = MatMul(x, u)  square = Mul(a, a)  mean = ReduceMean(square, last)  {divisor}  y = Div(a, d)"
    model = save(build(body, WIDE, u=(32, 32), last=[-1], eps=1e-9))
    manifest = partition(model, ops="gpu=*", precision="gpu=fp16,fp32", inputs=ROWS)
    assert manifest.precision_shares["gpu"]["fp16"] == 1
    assert not run_chain({"x": np.zeros((1, 8, 32), np.float32)})["y"].any()
    assert verify(model, "parts", inputs=ROWS[:2]).passed


def test_a_wide_head_keeps_8_bits_though_each_channel_is_seen_only_once_in_a_sample():
    io = "(float[1,32] x) => (float[1,1000] y)"
    model = save(build("a = MatMul(x, u)  y = Softmax(a)", io, u=noise("u", (32, 1000)) / 6))
    manifest = partition(model, precision="cpu=w8a8,fp32", inputs=samples(1, 32, count=32), min_sqnr=15)
    assert manifest.precision_shares["cpu"]["w8a8"] == 1 and "Mul" not in ops_in()


def test_a_cubic_resize_does_not_clip_its_overshoot():
    body = 'a = Conv(x, k)  r = Relu(a)  y = Resize<mode="cubic">(r, , scales)'
    io, scales = "(float[1,8,8,8] x) => (float[1,4,12,12] y)", np.float32([1, 1, 2, 2])
    model = save(build(body, io, k=(4, 8, 3, 3), scales=scales))
    manifest = partition(model, precision="cpu=w8a8,fp32", inputs=samples(1, 8, 8, 8, count=32), min_sqnr=25)
    assert manifest.precision_shares["cpu"]["w8a8"] == 1


def test_a_weight_of_zeros_gives_zeros_in_a_default_session():
    model = save(build("y = MatMul(x, u)", WIDE, u=np.zeros((32, 32), np.float32)))
    manifest = partition(model, ops="npu=*", precision="npu=w8a16", inputs=ROWS, min_sqnr=30)
    assert manifest.precision_shares["npu"]["w8a16"] == 1


def test_a_limit_that_leaves_a_described_device_nothing_is_an_error():
    model = save(build("y = MatMul(x, u)", WIDE, u=(32, 32)))
    with pytest.raises(SeamError, match="nothing is left to compute on npu"):
        partition(model, ops="npu=*", precision="npu=w8a8", inputs=ROWS, min_sqnr=90)


def test_the_nodes_of_local_functions_get_a_precision():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 12, "own": 1]>
        g (float[1,8,32] x) => (float[1,8,32] y) { a = own.Layer(x, u)  y = own.Layer(a, u) }
        <domain: "own", opset_import: ["": 12]> Layer(p, q) => (r) { t = MatMul(p, q)  r = Relu(t) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(noise("u", (32, 32)), "u"))
    manifest = partition(save(model), precision="cpu=w8a8,fp32", inputs=ROWS)
    assert manifest.precision_shares["cpu"]["w8a8"] == 1 and least_sqnr_with(session, OTHER_ROWS) > 20
    assert verify("model.onnx", "parts", inputs=ROWS[:2]).passed


def test_clipping_before_a_fused_activation_passes_verify_against_the_spelt_out_one():
    body = """a = MatMul(x, u)  low = Sub(a, far)  up = Add(low, three)  ramp = Clip(up, zero, six)
              gated = Mul(low, ramp)  h = Div(gated, six)  y = MatMul(h, u)"""
    far = np.float32([30, 0] * 16)
    model = save(build(body, WIDE, u=noise("u", (32, 32)) / 3, far=far, three=3.0, zero=0.0, six=6.0))
    partition(model, ops="npu=*", precision="npu=w8a8", inputs=ROWS, rewrite=True)
    result = verify(model, "parts", inputs=ROWS[:2])
    assert ops_in()["HardSwish"] == 1 and result.passed and not result.warnings


def test_the_advised_command_reads_a_stack_of_samples_as_partition_did(run):
    model = build("y = MatMul(x, u)", "(float[N,32] x) => (float[N,32] y)", u=noise("u", (32, 32)))
    np.save("rows.npy", noise("rows", (16, 32)))
    _, out, _ = run(
        "partition", save(model), "--precision", "cpu=w8a8", "--dim", "N=1", "--inputs", "rows.npy"
    )
    status, out, _ = run(*shlex.split(out.rpartition("Next: ")[2]))
    assert status == 0 and "16 given samples" in out


def test_a_node_that_overflows_float16_is_raised_though_the_outputs_hide_it():
    body = "a = MatMul(x, u)  b = Mul(a, a)  c = Mul(b, k)  d = Tanh(c)  y = MatMul(d, u)"
    model = save(build(body, WIDE, u=(32, 32), k=np.full(32, 6e4, "f")))
    manifest = partition(model, ops="gpu=*", precision="gpu=fp16,fp32", inputs=ROWS)
    assert any(
        "Mul_c" in each.nodes and "too large" in each.reason for each in manifest.precision_search.raised
    )
    assert manifest.precision_shares["gpu"]["fp16"] == 1 and verify(model, "parts", inputs=ROWS).passed


@pytest.mark.parametrize("precision", ["fp16", "w8a8"])
def test_a_tied_weight_is_stored_once(precision):
    body = "v = Identity(u)  a = MatMul(x, u)  b = Tanh(a)  y = MatMul(b, v)"
    partition(save(build(body, WIDE, u=(32, 32))), ops="npu=*", precision=f"npu={precision}", inputs=ROWS)
    assert [list(each.dims) for each in onnx.load("parts/part_0_npu.onnx").graph.initializer].count(
        [32, 32]
    ) == 1


def test_the_curve_has_the_figure_that_failed_each_plan():
    """The held-out samples are at odd places, and the one that 8 bits fail on is not among them."""
    inputs = [{"x": each["x"] / (1000 if at == 4 else 1)} for at, each in enumerate(ROWS)]
    manifest = partition(save(build("y = MatMul(x, u)", WIDE, u=(32, 32))), **NPU, inputs=inputs, min_sqnr=20)
    first = manifest.precision_search.curve[0]
    assert first.share == 1 and first.value < 20 and least_sqnr_with(session, inputs) >= 20


def test_rewriting_is_advised_for_a_batch_norm_that_would_stay_in_floats():
    body, io = (
        "a = Conv(x, k)  y = BatchNormalization(a, v, b, b, v)",
        "(float[1,4,8,8] x) => (float[1,4,8,8] y)",
    )
    model = save(build(body, io, k=(4, 4, 1, 1), b=(4,), v=np.ones(4, "f")))
    assert Advice.FOLD_NORMS in kinds(partition(model, **NPU, inputs=IMAGES).notes)
    rewritten = partition(model, **NPU, inputs=IMAGES, rewrite=True, force=True)
    assert Advice.FOLD_NORMS not in kinds(rewritten.notes) and "BatchNormalization" not in ops_in()
