"""Blame goes to the layer that explains the failure, whatever a converter did to the names."""

import shlex

import numpy as np
import pytest

from partitioner import partition
from tests.support.messages import kinds
from tests.support.models import build, change_weight, folder_of, int8_rounded, normal, save
from tests.support.stand_ins import FUSING
from verifier import verify
from verifier.report.summary import summary
from verifier.verdict.warnings import LayersWarning

IO = "(float[4,16] x) => (float[4,16] y)"
W = normal(16, 16) / 4
DENSE = "{0} = MatMul(x, u)  {1} = Relu({0})  y = MatMul({1}, v)"


def dense(first="a", second="r", u=W, v=W):
    return build(DENSE.format(first, second), IO, u=u, v=v)


def test_blame_goes_to_the_fault_and_not_to_the_first_rounding():
    blame = verify(dense(), dense(u=int8_rounded(W), v=int8_rounded(W).T)).blame
    assert (blame.tensor, blame.is_spread) == ("y", False)


def test_blame_is_not_misled_by_shifted_names():
    assert verify(dense("t5", "t6"), dense("t6", "t7", v=W.T)).blame.tensor == "y"
    assert verify(dense("t5", "t6"), dense("t6", "t7", u=W.T)).blame.node == "MatMul_t5"


def test_blame_is_not_misled_by_a_name_that_a_fold_reused():
    source = build("a = MatMul(x, u)  b = Mul(a, k)  r = Relu(b)  y = MatMul(r, v)", IO, u=W, k=2.0, v=W)
    assert verify(source, dense(u=W * 2, v=W.T)).blame.tensor == "y"


def test_blame_is_not_misled_by_a_dead_cast_that_kept_the_name():
    body = """h = Cast<to=10>(x)  a_half = MatMul(h, u)  a = Cast<to=1>(a_half)  r_half = Relu(a_half)
              r = Cast<to=1>(r_half)  y = MatMul(r, v)"""
    assert verify(dense(), build(body, IO, u=W.T.astype(np.float16), v=W), config="fp16").blame.tensor == "a"


def test_a_part_that_will_not_run_is_blamed_on_its_wrong_sizes_and_not_on_rounding():
    body = """a = MatMul(x, u)  n = Shape<end=1>(a)  sizes = Concat<axis=0>(@)  b = Reshape(a, sizes)
              y = MatMul(b, v)"""
    source, other = (
        build(body.replace("@", order), "(float[N,16] x) => (float[N,16] y)", u=u, v=W, m=np.array([16]))
        for order, u in (("n, m", W), ("m, n", np.round(W * 20) / 20))
    )
    assert verify(source, other, config="int8").blame.tensor == "sizes"


def test_blame_is_not_misled_by_layers_that_were_rescaled_against_each_other():
    body = "a = MatMul(x, u)  r = Relu(a)  b = MatMul(r, v)  y = Mul(b, k)"
    source, other = build(body, IO, u=W, v=W, k=1.0), build(body, IO, u=W * 8, v=W / 8, k=1.1)
    assert verify(source, other).blame.tensor == "y"


def test_a_large_error_that_does_little_is_not_blamed():
    body = "a = MatMul(x, u)  b = Mul(a, small)  c = MatMul(x, v)  y = Add(b, c)"
    source, other = (build(body, IO, u=u, v=v, small=1e-4) for u, v in ((W, W), (-W, W * 1.05)))
    assert verify(source, other).blame.tensor == "c"


def test_an_error_that_is_spread_points_to_the_layers():
    body = " ".join(f"t{i + 1} = MatMul(t{i}, k{i})" for i in range(12))
    weights = {f"k{i}": np.linalg.qr(normal(16, 16, seed=i))[0] for i in range(12)}
    io = "(float[4,16] t0) => (float[4,16] t12)"
    rounded = {name: int8_rounded(weight) for name, weight in weights.items()}
    models = build(body, io, **weights), build(body, io, **rounded)
    result = verify(*models)
    assert result.blame.is_spread and "12 layers" in result.blame.reason and "--layers" in summary(result)
    ranked = verify(*models, layers=True, samples=1)
    assert ranked.blame.is_spread and "--layers" not in summary(ranked)


def test_blame_finds_a_convolution_on_openvino():
    body, kernel = (
        "r = Relu(x)  a = Conv(r, u)  s = Relu(a)  b = Conv(s, v)  y = Tanh(b)",
        normal(3, 3, 3, 3) / 5,
    )
    source, other = (
        build(body, "(float[N,3,H,W] x) => (float[N,3,?,?] y)", u=kernel, v=v) for v in (kernel, kernel * 2)
    )
    assert verify(source, other, backend="openvino").blame.tensor == "b"


class Skewed:
    """A backend whose Tanh is 1% off."""

    def load(self, path):
        from onnx.reference import ReferenceEvaluator
        from onnx.reference.op_run import OpRun

        class Tanh(OpRun):
            def _run(self, x):
                return (np.tanh(x) * np.float32(1.01),)

        return ReferenceEvaluator(path, new_ops=[Tanh])


@pytest.mark.parametrize(
    ("gain", "flags"),
    [
        (1, ["--backend", f"npu={__name__}:Skewed"]),
        (1.00001, ["--min-sqnr", "110"]),
        (1.0001, ["--config", "fp32"]),
    ],
)
def test_the_reproducer_fails_under_the_runs_own_backend_and_limits(run, gain, flags):
    partition(save(build("a = MatMul(x, w1)  t = Tanh(a)  b = Mul(t, k)  y = Sin(b)", k=9.0)), ops="npu=Tanh")
    change_weight("parts/part_0_cpu.onnx", "w1", lambda w: w * gain)
    status, out, _ = run("verify", "model.onnx", "parts", *flags)
    assert status == 1
    assert run(*shlex.split(out.rpartition("alone: ")[2])).status == 1


def test_the_reproducer_keeps_every_digit_of_a_limit(run):
    partition(save(build("a = MatMul(x, w1)  y = Neg(a)")), cuts="a")
    change_weight("parts/part_0.onnx", "w1", lambda w: w + 0.01)
    out = run("verify", "model.onnx", "parts", "--min-cosine", 0.9999994).out
    assert "--min-cosine 0.9999994" in out.rpartition("alone: ")[2]


def test_blame_points_back_past_a_boundary_that_is_like_nothing_in_the_source():
    first = build("t = Neg(x)", "(float[4,16] x) => (float[4,16] t)")
    second = build("y = Tanh(t)", "(float[4,16] t) => (float[4,16] y)")
    blame = verify(build("h = Relu(x)  y = Tanh(h)", IO), folder_of(a=first, b=second)).blame
    assert "the fault may lie in 'a.onnx'" in blame.reason


def test_an_overflow_inside_a_body_is_not_put_down_to_the_size_of_its_result():
    body = """c = Cast<to={0}>(x)  k = CastLike(big, c)  z = If(yes) <
        then_branch = a () => ({1}[4,16] p) {{ h = Mul(c, k)  s = Mul(h, h)  r = Sqrt(s)  p = Div(r, k) }},
        else_branch = b () => ({1}[4,16] q) {{ q = Identity(c) }}>  y = Cast<to=1>(z)"""
    source, half = (
        build(body.format(*kind), IO, big=300.0, yes=True) for kind in ((1, "float"), (10, "float16"))
    )
    assert "overflows float16 on the way" in verify(source, half, config="fp16").blame.reason


def test_siblings_whose_weights_were_swapped_are_blamed_and_not_their_readers():
    body = "k = MatMul(x, u)  v = MatMul(x, w)  a = Sin(k)  b = Exp(v)  y = Mul(a, b)"
    first, second = normal(4, 4), normal(4, 4, seed=1)
    blame = verify(build(body, u=first, w=second), build(body, u=second, w=first)).blame
    assert blame.node in ("MatMul_k", "MatMul_v")


def gains(*factors):
    """Each layer scales its input. The last lets through only what passes 1.5."""
    steps = (f"t{at + 1} = Mul(t{at}, k{at})" for at in range(len(factors)))
    weights = {f"k{at}": factor for at, factor in enumerate(factors)}
    return build(f"t0 = Sign(x)  {'  '.join(steps)}  y = Shrink<lambd=1.5>(t{len(factors)})", **weights)


def test_rounding_does_not_share_the_blame_with_a_gross_fault_that_it_tips_over():
    blame = verify(gains(*[1.0] * 5), gains(1.02, 1.02, 1.45, 1.02, 1.02)).blame
    assert (blame.node, blame.is_spread) == ("Mul_t3", False)


def test_layers_that_differ_in_the_last_digit_do_not_count_as_spreading_the_error():
    blame = verify(gains(*[2.0] * 6), gains(*[2.02] * 3, *[2.000001] * 3)).blame
    assert not blame.is_spread
    assert "spread over 6 layers" in verify(gains(*[2.0] * 6), gains(*[2.02] * 6)).blame.reason


def test_a_figure_that_is_of_the_small_channels_says_so():
    io, sizes = "(float[64,4] x) => (float[64,4] y)", np.float32([1000, 1000, 1, 1])
    body = "a = Mul(x, k)  b = Mul(x, near)  y = Sub(a, b)"
    source, other = (
        build(body, io, k=sizes * np.float32([1, 1, g, g]), near=sizes * np.float32(0.9)) for g in (1, 1.01)
    )
    assert "the SQNR of its small channels is 40 dB" in verify(source, other, min_sqnr=30).blame.reason


def test_a_missed_top1_rate_is_blamed_on_a_sample_that_picks_otherwise():
    io = "(float[1,2] x) => (float[1,2] y)"
    source, part = (build("y = Add(x, k)", io, k=[shift, 0.0]) for shift in (0.0, 0.02))
    # The first is furthest off for its size, and only the second changes its class.
    samples = [{"x": np.float32([row])} for row in ([0.5, 0.1], [100, 100.01])]
    assert verify(source, part, inputs=samples, min_top1=1).blame.sample == 1


def test_an_error_that_no_layer_shows_alone_is_not_blamed_on_another_parts_layer():
    body = "s = Sin(x)  a = Abs(s)  n = Neg(a)  y = MatMul(n, u)"
    partition(save(build(body, IO, u=W)), ops="npu=Sin,Abs,Neg")
    change_weight("parts/part_1_cpu.onnx", "u", lambda u: u * np.float32(1.0001))
    result = verify("model.onnx", "parts", backend=FUSING, layers=True)
    assert (result.blame.part, result.blame.node) == ("part_0_npu.onnx", "Neg_n")
    assert LayersWarning.ERROR_UNEXPLAINED in kinds(result.warnings)


def test_a_folded_weight_that_a_part_hands_on_does_not_hide_the_next_parts_layers():
    folded = np.arange(16, dtype=np.float32).reshape(4, 4) / 16 - 0.5
    x, y, boundary = "(float[4,4] x)", "(float[4,4] y)", "(float[4,4] a, float[4,4] folded)"
    body = "a = MatMul(x, w1)  t = Transpose(v)  b = MatMul(a, t)  y = Tanh(b)"
    save(build(body, f"{x} => {y}", v=folded.T))
    save(build("a = MatMul(x, w1)", f"{x} => {boundary}", folded=folded), "parts/first.onnx")
    save(build("b = MatMul(a, folded)  y = Sigmoid(b)", f"{boundary} => {y}"), "parts/second.onnx")
    result = verify("model.onnx", "parts", layers=True)
    assert (result.blame.part, result.blame.node) == ("second.onnx", "Tanh_y")
    assert [row.node for row in result.layers.rows if row.effect_db < 60] == ["Tanh_y"]
