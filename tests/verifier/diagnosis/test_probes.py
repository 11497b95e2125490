"""Changes that the usual samples never reach."""

import numpy as np
import pytest

from tests.support.models import build, normal, pair
from verifier import verify

WIDE = "(float[N,16] x) => (float[N,16] y)"
IDS = "(int64[N,L] ids) => (float[N,L,8] y)"
W = normal(16, 16) / 4
TABLE = normal(5000, 8)
DAMAGED = np.where(np.arange(5000)[:, None] == 1234, np.float32(0), TABLE)
POOL = (
    "y = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=@>(x)",
    "(float[N,2,H,W] x) => (float[N,2,?,?] y)",
)


@pytest.mark.parametrize(
    ("body", "io", "right", "wrong"),
    [
        (*POOL, "1", "0"),
        ("y = Squeeze(@)", "(float[N,1,L] x) => (float[] y)", "x, axis", "x"),
        ("y = Squeeze(@)", "(float[2,1,L] x) => (float[] y)", "x, axis", "x"),
    ],
    ids=["odd sizes", "a batch of one", "a length of one"],
)
def test_a_change_that_shows_only_at_some_sizes_fails(body, io, right, wrong):
    result = verify(*pair(body, right, wrong, io, axis=np.array([1])))
    assert not result.passed and str(result.blame.sample) in result.run["aimed"]


@pytest.mark.parametrize(
    ("declared", "to_planes"),
    [
        ("float[N,3,H,W]", "p = Identity(x)"),
        ("float[1,40,56,3]", "p = Transpose<perm=[0,3,1,2]>(x)"),
        ("uint8[N,3,H,W]", "f = Cast<to=1>(x)  g = Div(f, half)  p = Sub(g, one)"),
    ],
)
def test_a_detector_that_finds_nothing_in_noise_is_shown_marks(declared, to_planes):
    # It looks for a light, even strip, such as the ground between two lines of print.
    body = f"{to_planes}  c = Conv(p, strip, bias)  y = Sigmoid(c)"

    def detector(strength):
        weights = {"strip": np.full((1, 3, 3, 12), strength / 108, "f"), "bias": np.array([-62], "f")}
        return build(body, f"({declared} x) => (float[?,1,?,?] y)", half=127.5, one=1.0, **weights)

    assert verify(detector(100), detector(100.01), config="fp16").passed
    result = verify(detector(100), detector(50), config="fp16")
    assert not result.passed and result.blame.op == "Conv"
    assert result.run["aimed"][str(result.blame.sample)] == "a picture of marks"


@pytest.mark.parametrize("steering", [{"range": {"ids": (0, 999)}}, {"value": {"ids": 7}}])
def test_no_sample_is_aimed_at_a_row_that_the_user_ruled_out(steering):
    source, other = (build("y = Gather(table, ids)", IDS, table=table) for table in (TABLE, DAMAGED))
    result = verify(source, other, **steering)
    assert result.passed and any("rows of 'table': 1234" in warning for warning in result.warnings)


def test_a_change_at_late_positions_fails():
    body = "n = Shape<start=1>(ids)  p = Slice(places, zero, n, zero)  e = Gather(table, ids)  y = Add(e, p)"
    places = normal(300, 8)
    source, clipped = (
        build(body, IDS, table=TABLE, places=each, zero=np.array([0]))
        for each in (places, np.where(np.arange(300)[:, None] < 290, places, 0))
    )
    assert not verify(source, clipped).passed


@pytest.mark.parametrize("limits", [{}, {"config": "int8"}])
@pytest.mark.parametrize("body", ["y = Gather(table, ids)", "i = Add(ids, two)  y = Gather(table, i)"])
def test_one_changed_row_of_a_table_fails(body, limits):
    source, other = (build(body, IDS, table=table, two=np.int64(2)) for table in (TABLE, DAMAGED))
    assert not verify(source, other, **limits).passed


def test_a_changed_row_of_a_quantized_table_fails():
    source = build("y = Gather(table, ids)", IDS, table=TABLE)
    for table, passes in ((TABLE, True), (DAMAGED, False)):
        steps = np.rint(table / 0.04).astype(np.int8)
        other = build("q = Gather(t, ids)  y = DequantizeLinear(q, s)", IDS, t=steps, s=0.04)
        result = verify(source, other, config="int8")
        assert (result.passed, result.warnings) == (passes, [])
        assert "quantised: 1 Gather" in result.change_summary


def test_with_given_inputs_a_changed_row_and_a_lost_ceil_mode_are_named():
    source, other = (build("y = Gather(table, ids)", IDS, table=table) for table in (TABLE, DAMAGED))
    result = verify(source, other, inputs={"ids": np.array([[1, 2]])})
    assert (result.verdict, result.run["samples"]) == ("exact", 1)
    assert result.warnings[0].endswith("rows of 'table': 1234")
    result = verify(*pair(POOL[0], "1", "0", POOL[1]), inputs={"x": normal(1, 2, 8, 8)})
    assert "when 'x' is [1,2,9,9]" in result.warnings[0]


BRANCH = """m = ReduceMax<keepdims=0>(x)  c = Greater(m, six)
    y = If(c) <then_branch = a () => (float[N,16] p) { p = @(x, m) },
               else_branch = b () => (float[N,16] q) { q = Identity(x) }>"""
NORM = "s = Mul(x, x)  v = ReduceSum(s, axis)  @  y = Div(x, r)"


@pytest.mark.parametrize(
    ("body", "right", "wrong", "words"),
    [
        ("y = @", "Clip(x, zero, six)", "Relu(x)", "source's for values of 'x' from -10 to 10"),
        ("y = Min(x, @)", "huge", "larger", "from -100000 to 100000"),
        (BRANCH, "Div", "Mul", "'y', differs from the source's when 'c' is true"),
        (
            NORM,
            "e = Add(v, tiny)  r = Sqrt(e)",
            "r = Sqrt(v)",
            "'r', differs from the source's for values of 'v'",
        ),
    ],
    ids=["a lost bound", "a far bound", "an untaken branch", "a lost epsilon"],
)
def test_a_change_that_shows_only_on_other_values_is_named(body, right, wrong, words):
    numbers = {"zero": 0.0, "six": 6.0, "huge": 2e4, "larger": 4e4, "tiny": 1e-12, "axis": np.array([1])}
    result = verify(*pair(body, right, wrong, WIDE, **numbers))
    assert result.passed and [words in warning for warning in result.warnings] == [True]


@pytest.mark.parametrize(
    ("source", "rewritten"),
    [
        ("a = MatMul(x, w)  y = Mul(a, two)", "y = MatMul(x, twice)"),
        ("a = MatMul(x, w)  b = Mul(a, two)  y = Relu(b)", "a = MatMul(x, twice)  y = Relu(a)"),
        (
            "a = MatMul(x, w)  r = Relu(a)  y = MatMul(r, twice)",
            "a = MatMul(x, twice)  r = Relu(a)  y = MatMul(r, w)",
        ),
        ("a = MatMul(x, w)  b = Relu(a)  y = Sin(b)", "b = MatMul(x, w)  c = Relu(b)  y = Sin(c)"),
        ("s = Sigmoid(x)  y = Abs(s)", "s = Sigmoid(x)  y = Identity(s)"),
        ("e = Exp(x)  t = ReduceSum(e, axis)  y = Div(e, t)", "y = Softmax(x)"),
        ("a = Div(x, three)  y = Floor(a)", "a = Mul(x, third)  y = Floor(a)"),
    ],
    ids=["folded", "a name reused", "rescaled", "names shifted", "a known range", "fused", "reciprocal"],
)
def test_a_correct_rewrite_gets_no_warning(source, rewritten):
    weights = {"w": W, "twice": W * 2, "two": 2.0, "three": 3.0, "third": 1 / 3, "axis": np.array([1])}
    result = verify(build(source, WIDE, **weights), build(rewritten, WIDE, **weights))
    assert (result.passed, result.structure, result.warnings) == (True, "modified", [])


def test_a_wrong_layer_that_the_preset_lets_through_is_named():
    body = "a = MatMul(x, w)  b = Mul(a, small)  y = Add(x, b)"
    result = verify(*(build(body, WIDE, w=w, small=0.05) for w in (W, W.T)), config="int8")
    assert result.passed and "'MatMul_a'" in result.warnings[0]


@pytest.mark.parametrize("moved", [51.0, 60.0])
def test_a_threshold_that_moved_is_named(moved):
    body = "g = Greater(x, most)  y = Where(g, zero, x)"
    (warning,) = verify(*(build(body, WIDE, most=most, zero=0.0) for most in (50.0, moved))).warnings
    assert "'Greater_g'" in warning


def test_a_high_bound_that_a_float16_part_lost_is_named():
    half = build("c = Cast<to=10>(x)  r = Relu(c)  y = Cast<to=1>(r)", WIDE)
    result = verify(build("y = Clip(x, zero, most)", WIDE, zero=0.0, most=1000.0), half, config="fp16")
    assert any("'Clip_y'" in warning and "500 to 1500" in warning for warning in result.warnings)


@pytest.mark.parametrize("kept", [4096, 3000], ids=["damaged", "cut short"])
def test_changed_positions_beyond_the_longest_sample_are_named(kept):
    body, places = "n = Shape<start=1, end=2>(x)  p = Slice(places, z, n, z)  y = Add(x, p)", normal(4096, 8)
    damaged = np.where(np.arange(4096)[:, None] < 4095, places, 0)[:kept]
    source, other, rounded = (
        build(body, "(float[N,L,8] x) => (float[N,L,8] y)", places=each, z=np.array([0]))
        for each in (places, damaged, places.astype(np.float16).astype(np.float32))
    )
    (warning,) = verify(source, other).warnings
    assert "'Slice_p'" in warning and "rows of 'places'" in warning and "4095" in warning
    assert not verify(source, rounded, config="fp16").warnings


def test_a_size_that_cannot_vary_is_not_probed():
    body, io = "p = GlobalAveragePool(x)  @", "(float[N,2,H,W] x) => (float[N,2,1,1] y)"
    strided = "y = Conv<strides=[1,1]>(p, k)"
    flat = "q = Reshape(p, column)  m = Conv(q, row)  y = Reshape(m, square)"
    shapes = {"column": np.array([-1, 2, 1]), "square": np.array([-1, 2, 1, 1])}
    kernel = normal(2, 2, 1, 1)
    result = verify(*pair(body, strided, flat, io, k=kernel, row=kernel[..., 0], **shapes))
    assert (result.passed, result.warnings) == (True, [])


def test_a_bias_lost_before_a_sigmoid_that_noise_saturates_is_named():
    body = "a = Sub(x, far)  @"
    result = verify(
        *pair(body, "b = Add(a, bias)  y = Sigmoid(b)", "y = Sigmoid(a)", WIDE, far=20.0, bias=0.1)
    )
    assert result.passed and any("'Sigmoid_y'" in warning for warning in result.warnings)
