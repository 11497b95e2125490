"""Plans for Qualcomm's NPU, judged on its simulator by plain onnxruntime with fallback forbidden."""

import shlex
from pathlib import Path

import numpy as np
import pytest

from partitioner import partition
from partitioner.planning.accuracy.target import AccuracyNote
from partitioner.planning.advice import Advice
from tests.support.hexagon import QNN, npu_session, run_on_devices
from tests.support.judge import least_sqnr_with, run_plain, views
from tests.support.messages import kinds
from tests.support.models import DYNAMIC, build, noise, normal, save
from tests.support.stand_ins import made_on
from verifier import verify

pytestmark = pytest.mark.slow

WIDE = "(float[1,8,32] x) => (float[1,8,32] y)"
SAMPLES = [{"x": normal(1, 8, 32, seed=seed)} for seed in range(2)]
GELU = "s = Div(a, root)  e = Erf(s)  p = Add(e, one)  m = Mul(a, p)  g = Mul(m, half)"
GELU_CONSTANTS = {"root": 2**0.5, "one": 1.0, "half": 0.5}


def between_products(body, io=WIDE, **weights):
    """`body` reads `a` and makes `g`."""
    weights = {"u": (32, 32), "v": (32, 32)} | weights
    return save(build(f"a = MatMul(x, u)  {body}  y = MatMul(g, v)", io, **weights))


def least_sqnr(samples=SAMPLES):
    return least_sqnr_with(npu_session, samples)


def test_what_the_provider_does_not_take_falls_back_and_the_advice_verifies_it(run):
    status, out, err = run("partition", between_products("g = Erf(a)"), "--provider", QNN)
    assert (status, err) == (0, "") and "QNN does not take this Erf" in out
    assert made_on("cpu") == {"g"} and least_sqnr() > 40
    advised = shlex.split(out.rpartition("Next: ")[2])
    assert advised == ["verify", "model.onnx", "parts", "--provider", QNN] and "the preset fp16" in out
    status, out, _ = run("verify", "model.onnx", "parts")
    assert run(*advised).status == status == 0 and "on QNN and the CPU" in out and "the preset fp16" in out
    assert run("verify", "model.onnx", "parts", "--provider", "npu=CPU").status == 0


def test_an_erf_inside_a_gelu_stays_and_is_not_split_from_it():
    model = between_products(GELU, **GELU_CONSTANTS)
    assert len(partition(model, provider=QNN, dry_run=True).parts) == 1
    partition(model, provider=QNN, parts=3)
    assert made_on("cpu") == set() and least_sqnr() > 40


def test_nodes_that_the_runtime_renames_are_mapped_back():
    body = "a = Conv<pads=[1,1,1,1]>(x, k)  b = MaxPool<kernel_shape=[2,2]>(a)  c = Erf(b)  y = Conv(c, k)"
    partition(save(build(body, "(float[1,4,8,8] x) => (float[1,4,5,5] y)", k=(4, 4, 3, 3))), provider=QNN)
    assert made_on("cpu") == {"c"} and least_sqnr([{"x": normal(1, 4, 8, 8)}]) > 40


def test_overflow_is_moved_to_the_cpu():
    body = "size = Abs(a)  big = Mul(size, k)  g = Sqrt(big)"
    partition(between_products(body, k=30000.0), ops="npu=MatMul,Abs,Mul,Sqrt")
    assert least_sqnr() < 20
    blame = verify("model.onnx", "parts", provider=QNN, config="fp16", inputs=SAMPLES).blame
    assert blame.tensor == "big" and "QNN computes in float16, which ends at 65504" in blame.reason
    for limit in ({"min_sqnr": 45, "inputs": SAMPLES}, {}):
        manifest = partition("model.onnx", provider=QNN, **limit, force=True)
        assert made_on("cpu") == {"big", "g"} and least_sqnr() >= 45
        assert "too large for float16" in manifest.fallbacks[0].reason


def test_a_narrowed_integer_is_moved_to_the_cpu():
    body = "big = Mul(n, k)  back = Div(big, k)  z = Cast<to=1>(back)  g = Add(a, z)"
    model = between_products(body, "(float[1,8,32] x, int64[32] n) => (float[1,8,32] y)", k=2**30)
    samples = [each | {"n": np.arange(32)} for each in SAMPLES]
    partition(model, ops="npu=MatMul,Mul,Div,Cast,Add")
    assert least_sqnr(samples) < 20
    manifest = partition(model, provider=QNN, min_sqnr=45, inputs=samples, force=True)
    assert {"a", "y"} <= made_on("npu") and least_sqnr(samples) >= 45
    assert any("too large for int32" in item.reason for item in manifest.fallbacks)


def test_a_norm_that_the_compiler_accepts_and_then_fails_on_is_split():
    norm = """square = Pow(a, two)  mean = ReduceMean(square, last)  safe = Add(mean, tiny)  root = Sqrt(safe)
              inverse = Reciprocal(root)  unit = Mul(a, inverse)  g = Mul(gain, unit)"""
    io = "(float[1,24,512] x) => (float[1,24,32] y)"
    weights = {"u": noise("u", (512, 512)) / 20, "v": (512, 32), "gain": (512,)}
    model = between_products(norm, io, two=2.0, last=[-1], tiny=1e-6, **weights)
    with pytest.raises(Exception, match="Memory allocation"):
        npu_session(model)
    (fallback,) = partition(model, provider=QNN).fallbacks
    assert "QNN fails to compile" in fallback.reason and "Memory allocation" in fallback.reason
    assert len(made_on("cpu")) == 1 and least_sqnr([{"x": normal(1, 24, 512)}]) > 40


def test_dynamic_shapes_get_the_flag_that_would_help(refused):
    model = save(build("a = MatMul(x, w1)  y = Relu(a)", DYNAMIC))
    assert "Give --dim batch=N" in refused("partition", model, "--provider", QNN)
    assert [part.device for part in partition(model, provider=QNN, shape={"x": [2, 4]}).parts] == ["npu"]
    (part,) = verify(model, "parts", provider=QNN, min_sqnr=120).parts
    assert part.noise_floor == part.chained_error > 0  # the one part is the whole source
    unnamed = build("y = MatMul(x, w1)", "(float[?,4] x) => (float[?,4] y)")
    assert "Give --shape x=N,4" in refused("partition", save(unnamed), "--provider", QNN, "--dry-run")


def test_unfolded_arithmetic_gets_the_flag_that_would_help():
    model = between_products("size = Shape(a)  t = Tanh(a)  g = Reshape(t, size)")
    assert Advice.FOLD_CONSTANTS in kinds(partition(model, provider=QNN, dry_run=True).notes)
    assert len(partition(model, provider=QNN, rewrite=True).parts) == 1 and least_sqnr() > 40


def test_nodes_after_a_shape_that_onnxruntime_cannot_infer_stay_on_the_npu():
    body = """size = Shape(x)  ones = ConstantOfShape<value=int64[1]{1}>(three)  same = Mul(size, ones)
              t = Tanh(a)  g = Reshape(t, same)"""
    partition(between_products(body, three=[3]), provider=QNN)
    assert {"a", "y"} <= made_on("npu") and least_sqnr() > 40


def test_a_chip_that_does_not_exist_is_not_passed_over_in_silence(refused):
    message = refused("partition", between_products("g = Relu(a)"), "--provider", "npu=QNN:soc_model=9999")
    assert "nothing is left to compute on npu" in message and "QNN takes no node at all" in message


def test_a_refusal_comes_with_the_providers_own_reason_or_with_what_would_help():
    body = """r = Reshape(a, six)  t = Softmax<axis=4>(r)  b = Reshape(t, wide)
        s = GRU<hidden_size=32, clip=1.0>(b, gates, gates)  f = Reshape(s, wide)
        i = Cast<to=5>(f)  p = Abs(i)  c = Cast<to=1>(p)  n = Mish(c)  g = Gelu(n)"""
    weights = {"six": [1, 2, 4, 2, 4, 4], "wide": [1, 8, 32], "gates": (1, 96, 32), "v": (32, 32)}
    model = save(build(f"a = Relu(x)  {body}  y = MatMul(g, v)", WIDE, opset=20, **weights))
    Path("npu.toml").write_text("[devices.npu]\nmax_opset = 17")
    manifest = partition(model, devices="npu.toml", provider=QNN)
    why = {node: each.reason for each in manifest.fallbacks for node in each.nodes}
    assert "support clip for GRU" in why["GRU_s"]
    assert why["Softmax_t"].endswith("it takes one of rank 5, but not of rank 6")
    assert why["Abs_p"].endswith("it takes one in int32, but not in int16")
    # The provider was shown the lowered nodes, and takes the Erf of a Gelu.
    assert "Erf" in views()[-1].ops and manifest.parts[-1].device == "npu" and least_sqnr() > 40


def test_a_chip_that_takes_only_integers_asks_for_a_quantised_model(refused):
    model = save(
        build("c = Conv(x, k)  y = Relu(c)", "(float[1,4,6,6] x) => (float[1,3,6,6] y)", k=(3, 4, 1, 1))
    )
    message = refused("partition", model, "--provider", "npu=QNN:soc_model=35")
    assert "it takes only integers, so quantise the model" in message and "Check its options" not in message


LABELS = "(float[1,4,6,6] x) => (float[1,3,6,6] soft, int64[1,1,6,6] y)"


def segmenter():
    return save(
        build("maps = Conv(x, k)  soft = Tanh(maps)  y = ArgMax<axis=1>(maps)", LABELS, k=(3, 4, 1, 1))
    )


def test_a_node_that_loads_and_then_stops_every_run_is_moved_with_the_providers_words():
    feeds = {"x": normal(1, 4, 6, 6)}
    with pytest.raises(Exception, match="data size does not match"):
        npu_session(segmenter()).run(None, feeds)
    manifest = partition("model.onnx", provider=QNN)
    (fallback,) = manifest.fallbacks
    assert "QNN fails to run" in fallback.reason and "data size does not match" in fallback.reason
    assert made_on("cpu") == {"y"} and AccuracyNote.NOTHING_MOVED in kinds(manifest.notes)
    assert (run_on_devices("parts", [feeds])[0]["y"] == run_plain("model.onnx", feeds)["y"]).mean() > 0.9


def test_verify_blames_neither_fixed_sizes_nor_a_sound_node_for_a_part_that_will_not_run(run):
    partition(segmenter(), ops="npu=Conv,Tanh,ArgMax")
    status, out, err = run("verify", "model.onnx", "parts", "--provider", QNN)
    assert status != 0 and "data size does not match" in out + err
    assert not any(word in out + err for word in ("--dim", "Conv_maps", "Tanh_soft"))


@pytest.mark.parametrize(
    "control_flow",
    [
        """r = Loop(three, yes, zeros) <body = step (int64 i, bool on, float[1,8,32] sum)
               => (bool more, float[1,8,32] next) { more = Identity(on)  next = Add(sum, e) }>""",
        """r = If(yes) <then_branch = t () => (float[1,8,32] up) { up = Abs(e) },
                        else_branch = f () => (float[1,8,32] down) { down = Neg(e) }>""",
    ],
    ids=["Loop", "If"],
)
def test_a_body_that_reads_an_outer_tensor_of_the_cpu_leaves_the_rest_on_the_npu(control_flow):
    weights = {"three": 3, "yes": True, "zeros": np.zeros((1, 8, 32), "f")}
    partition(between_products(f"e = Erf(a)  {control_flow}  g = Add(r, a)", **weights), provider=QNN)
    assert {"a", "g", "y"} <= made_on("npu") and least_sqnr() > 40


def test_what_is_left_of_a_gelu_that_overflows_gets_no_parts_of_its_own():
    body = """big = Mul(a, k)  s = Div(big, root)  e = Erf(s)  p = Add(e, one)
              m = Mul(big, p)  h = Mul(m, half)  g = Div(h, k)"""
    model = between_products(body, k=2e4, **GELU_CONSTANTS)
    manifest = partition(model, provider=QNN, min_sqnr=45, inputs=SAMPLES)
    assert [part.device for part in manifest.parts] == ["npu", "cpu", "npu"] and least_sqnr() >= 45
