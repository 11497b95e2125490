"""Changes that the usual samples never reach."""

from pathlib import Path

import numpy as np
import pytest

from onnx_seam.backends.runner import Runner
from onnx_seam.util.errors import RunError
from partitioner import partition
from tests.support.judge import run_plain
from tests.support.messages import facts, kinds
from tests.support.models import attention_on_frames, build, normal, pair, save
from verifier import verify
from verifier.diagnosis.probe_inputs import Condition
from verifier.diagnosis.probes import Differs, ProbeWarning
from verifier.verdict.conversions import ChangeSummary

WIDE = "(float[N,16] x) => (float[N,16] y)"
IDS = "(int64[N,L] ids) => (float[N,L,8] y)"
W = normal(16, 16) / 4
TABLE = normal(5000, 8)
DAMAGED = np.where(np.arange(5000)[:, None] == 1234, np.float32(0), TABLE)
POOL = (
    "y = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=@>(x)",
    "(float[N,2,H,W] x) => (float[N,2,?,?] y)",
)


def finding(node, where):
    """Return a node with the kind and facts of the values on which it differs."""
    where = where.facts["condition"] if where.kind is Differs.ON_OTHER_VALUES else where
    return node, where.kind, {key: value for key, value in where.facts.items() if key != "listed"}


def warned_of(result):
    named = (warning.facts for warning in result.warnings if warning.kind is ProbeWarning.LAYER)
    return [finding(each["node"], each["where"]) for each in named]


def findings(result):
    """Return what the probes of a failed run found, the culprit first."""
    assert result.verdict == "fail"
    return [finding(result.blame.node, result.blame.reason.facts["where"]), *warned_of(result)]


def values(tensor, low, high):
    return Condition.RANGE, {"tensors": [tensor], "low": low, "high": high}


ROW_1234 = ("Gather_y", Differs.IN_ROWS, {"table": "table", "rows": [1234]})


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
    assert result.run["aimed"][str(result.blame.sample)] == "an image of text-like marks"


@pytest.mark.parametrize("given", [{"range": {"ids": (0, 999)}}, {"value": {"ids": 7}}])
def test_no_edge_case_sample_reads_a_row_that_the_user_ruled_out(given):
    source, other = (build("y = Gather(table, ids)", IDS, table=table) for table in (TABLE, DAMAGED))
    result = verify(source, other, **given)
    assert result.passed and warned_of(result) == [ROW_1234]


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
        assert facts(result.change_summary, ChangeSummary.QUANTIZED) == {"ops": "1 Gather"}


def test_with_given_inputs_a_changed_row_and_a_lost_ceil_mode_still_fail():
    source, other = (build("y = Gather(table, ids)", IDS, table=table) for table in (TABLE, DAMAGED))
    result = verify(source, other, inputs={"ids": np.array([[1, 2]])})
    assert result.blame.node == "Gather_y" and result.blame.sample in result.edge_case_samples
    result = verify(*pair(POOL[0], "1", "0", POOL[1]), inputs={"x": normal(1, 2, 8, 8)})
    assert result.blame.node == "MaxPool_y" and result.run["aimed"][str(result.blame.sample)] == "odd sizes"


def test_an_edge_case_has_the_users_values_so_that_noise_cannot_fail_a_calibrated_part():
    io = "(float[N,L] x) => (float[N,L] y)"
    source = build("y = Identity(x)", io)
    other = build("q = QuantizeLinear(x, s)  y = DequantizeLinear(q, s)", io, s=0.5)  # from 0 to 127.5
    result = verify(source, other, min_sqnr=40, inputs={"x": 100 + normal(4, 6)})
    assert result.verdict == "pass" and result.edge_case_samples


BRANCH = """m = ReduceMax<keepdims=0>(x)  c = Greater(m, six)
    y = If(c) <then_branch = a () => (float[N,16] p) { p = @(x, m) },
               else_branch = b () => (float[N,16] q) { q = Identity(x) }>"""
NORM = "s = Mul(x, x)  v = ReduceSum(s, axis)  @  y = Div(x, r)"


@pytest.mark.parametrize(
    ("body", "right", "wrong", "expected"),
    [
        ("y = @", "Clip(x, zero, six)", "Relu(x)", ("Clip_y", *values("x", -10, 10))),
        ("y = Min(x, @)", "huge", "larger", ("Min_y", *values("x", -1e5, 1e5))),
        (BRANCH, "Div", "Mul", ("If_y", Condition.STATE, {"tensor": "c", "state": "true"})),
        (
            NORM,
            "e = Add(v, tiny)  r = Sqrt(e)",
            "r = Sqrt(v)",
            ("Sqrt_r", Condition.ZEROS, {"tensors": ["v"], "low": 0, "high": 0}),
        ),
    ],
    ids=["a lost bound", "a far bound", "an untaken branch", "a lost epsilon"],
)
def test_a_change_that_shows_only_on_other_values_fails(body, right, wrong, expected):
    numbers = {"zero": 0.0, "six": 6.0, "huge": 2e4, "larger": 4e4, "tiny": 1e-12, "axis": np.array([1])}
    result = verify(*pair(body, right, wrong, WIDE, **numbers))
    assert findings(result) == [expected] and [part.status for part in result.parts] == ["fail"]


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


def test_a_wrong_layer_that_the_preset_lets_through_fails():
    body = "a = MatMul(x, w)  b = Mul(a, small)  y = Add(x, b)"
    result = verify(*(build(body, WIDE, w=w, small=0.05) for w in (W, W.T)), config="int8")
    assert findings(result)[0][:2] == ("MatMul_a", Differs.ON_SAMPLE)


@pytest.mark.parametrize("moved", [51.0, 60.0])
def test_a_threshold_that_moved_fails(moved):
    body = "g = Greater(x, most)  y = Where(g, zero, x)"
    ((node, *_),) = findings(verify(*(build(body, WIDE, most=most, zero=0.0) for most in (50.0, moved))))
    assert node == "Greater_g"


def test_a_high_bound_that_a_float16_part_lost_fails():
    half = build("c = Cast<to=10>(x)  r = Relu(c)  y = Cast<to=1>(r)", WIDE)
    result = verify(build("y = Clip(x, zero, most)", WIDE, zero=0.0, most=1000.0), half, config="fp16")
    assert ("Clip_y", *values("x", 500, 1500)) in findings(result)


@pytest.mark.parametrize("kept", [4096, 3000], ids=["damaged", "cut short"])
def test_changed_positions_beyond_the_longest_sample_fail(kept):
    body, places = "n = Shape<start=1, end=2>(x)  p = Slice(places, z, n, z)  y = Add(x, p)", normal(4096, 8)
    damaged = np.where(np.arange(4096)[:, None] < 4095, places, 0)[:kept]
    source, other, rounded = (
        build(body, "(float[N,L,8] x) => (float[N,L,8] y)", places=each, z=np.array([0]))
        for each in (places, damaged, places.astype(np.float16).astype(np.float32))
    )
    ((node, kind, where),) = findings(verify(source, other))
    assert (node, kind, where["table"], where["rows"][0]) == ("Slice_p", Differs.IN_ROWS, "places", 4095)
    assert not verify(source, rounded, config="fp16").warnings


def test_a_size_that_cannot_vary_is_not_probed():
    body, io = "p = GlobalAveragePool(x)  @", "(float[N,2,H,W] x) => (float[N,2,1,1] y)"
    strided = "y = Conv<strides=[1,1]>(p, k)"
    flat = "q = Reshape(p, column)  m = Conv(q, row)  y = Reshape(m, square)"
    shapes = {"column": np.array([-1, 2, 1]), "square": np.array([-1, 2, 1, 1])}
    kernel = normal(2, 2, 1, 1)
    result = verify(*pair(body, strided, flat, io, k=kernel, row=kernel[..., 0], **shapes))
    assert (result.passed, result.warnings) == (True, [])


def test_a_bias_lost_before_a_sigmoid_that_noise_saturates_fails():
    body = "a = Sub(x, far)  @"
    result = verify(
        *pair(body, "b = Add(a, bias)  y = Sigmoid(b)", "y = Sigmoid(a)", WIDE, far=20.0, bias=0.1)
    )
    assert "Sigmoid_y" in [node for node, *_ in findings(result)]


def fail_where(monkeypatch, is_refused):
    """Make the runtime fail on the subgraphs and feeds that `is_refused` picks."""
    run = Runner.run

    def failing(self, feeds, *args, **options):
        if is_refused(self.graph.op_types, feeds):
            raise RunError("out of memory")
        return run(self, feeds, *args, **options)

    monkeypatch.setattr(Runner, "run", failing)


def is_far_out(feeds):
    return any(np.abs(value).max() > 9 for value in feeds.values())


@pytest.mark.parametrize(
    "is_refused",
    [
        lambda ops, feeds: ops == ["Min"],
        lambda ops, feeds: ops == ["Max"],
        lambda ops, feeds: ops == ["Max"] and is_far_out(feeds),
    ],
    ids=["the source's layer", "the part's layer", "the part's layer, on other values"],
)
def test_a_layer_that_cannot_be_probed_is_named_and_does_not_stop_the_later_ones(monkeypatch, is_refused):
    io = "(float[2,16] x) => (float[2,16] y)"
    source = build("a = Min(x, x)  b = Clip(x, zero, six)  y = Add(a, b)", io, zero=0.0, six=6.0)
    other = build("a = Max(x, x)  b = Relu(x)  y = Add(a, b)", io)
    fail_where(monkeypatch, is_refused)
    result = verify(source, other)
    assert findings(result)[0] == ("Clip_b", *values("x", -10, 10))
    left_out = facts(result.warnings, ProbeWarning.NOT_PROBED)
    assert ("a" in left_out["tensors"], left_out["cause"]) == (True, "out of memory")


def test_a_sharded_table_whose_rows_cannot_be_compared_is_named(monkeypatch):
    model = build("e = Gather(w, ids)  y = Tanh(e)", "(int64[1,8] ids) => (float[1,8,4] y)", w=(20_000, 4))
    partition(save(model), max_size=130_000, rewrite=True)
    fail_where(monkeypatch, lambda ops, feeds: np.size(feeds.get("ids")) > 8)
    result = verify("model.onnx", "parts")
    assert result.passed and kinds(result.warnings) == [ProbeWarning.NOT_PROBED]
    assert result.warnings[0].facts["tensors"] == ["e"]


def test_the_failure_says_for_which_values_a_layer_differs(run):
    source, other = pair("y = @", "Clip(x, zero, six)", "Relu(x)", WIDE, zero=0.0, six=6.0)
    status, out, _ = run("verify", save(source), save(other, "other.onnx"))
    assert status == 1 and out.startswith("FAIL: a layer is wrong") and "node 'Clip_y' (Clip)" in out
    assert "it differs from the source's for values of 'x' from -10 to 10, which no sample reached" in out


@pytest.mark.parametrize(("tensor", "verdict"), [("c", "exact"), ("y", "fail")])
def test_a_rule_can_excuse_an_inner_layer_that_is_meant_to_differ_but_never_an_output(tensor, verdict):
    body = "c = @  y = Neg(c)" if tensor == "c" else "y = @"
    Path("limits.toml").write_text(f'[[rule]]\ntensor = "{tensor}"\nexcuse = true')
    result = verify(
        *pair(body, "Clip(x, zero, six)", "Relu(x)", WIDE, zero=0.0, six=6.0), config="limits.toml"
    )
    assert result.verdict == verdict and len(result.warnings) == (verdict == "exact")


def test_retrained_weights_pass_only_with_the_users_own_limit_and_inputs():
    body = "a = MatMul(x, w)  b = Mul(a, small)  y = Add(x, b)"
    models, real = [build(body, WIDE, w=w, small=0.01) for w in (W, W.T)], {"x": normal(8, 16)}
    accepted = verify(*models, min_sqnr=30, inputs=real)
    assert accepted.verdict == "pass" and warned_of(accepted)[0][:2] == ("MatMul_a", Differs.ON_SAMPLE)
    assert (
        verify(*models, min_sqnr=30).verdict == verify(*models, config="int8", inputs=real).verdict == "fail"
    )


@pytest.mark.parametrize("k", [2.5, 5.0], ids=["undone", "left in"])
def test_a_factor_that_moved_into_another_part_is_no_fault_unless_it_is_left_in(k):
    body, numbers = (
        "a = Mul(x, j)  b = Neg(a)  c = Mul(b, k)  d = Mul(c, small)  y = Add(x, d)",
        {"small": 0.001},
    )
    source = build(body, WIDE, j=3.0, k=5.0, **numbers)
    partition(
        save(build(body.replace("a =", "a_2 =").replace("(a)", "(a_2)"), WIDE, j=6.0, k=k, **numbers)),
        cuts="a_2",
    )
    Path("parts/manifest.json").unlink()
    assert verify(source, "parts", config="int8").passed == (k == 2.5)


@pytest.mark.parametrize("limit", [{"atol": 0.02}, {"max_mse": 4e-4}, {"min_sqnr": 30}])
def test_an_error_that_the_users_limit_allows_is_no_fault_on_small_values(limit):
    body = "a = @  y = Neg(a)"
    assert verify(*pair(body, "Identity(x)", "Add(x, k)", WIDE, k=0.01), **limit).verdict == "pass"
    assert (
        verify(*pair(body, "Relu(x)", "Clip(x, zero, six)", WIDE, zero=0.0, six=6.0), **limit).verdict
        == "fail"
    )


def test_a_wrong_layer_is_not_excused_because_rounding_happens_to_cancel_it():
    # On this sample the fault adds 0.4 to a value of 1, and the quantiser then rounds it back.
    body, io = "a = @(x, k)  b = Add(a, x)  #  y = Identity(c)", "(float[1,1] x) => (float[1,1] y)"
    rounding = "q = QuantizeLinear(b, s, z)  c = DequantizeLinear(q, s, z)"
    constants = {"k": 0.2, "s": 1.0, "z": np.int8(0)}
    source = build(body.replace("@", "Min").replace("#", "c = Identity(b)"), io, **constants)
    other = build(body.replace("@", "Sub").replace("#", rounding), io, **constants)
    assert not verify(source, other, inputs={"x": np.float32([[0.8]])}).passed


def test_a_wrong_layer_is_not_excused_by_a_change_on_the_way_to_another_output():
    def heads(op, rounding):
        head = f"a# = {op}(x, k)  b# = Add(a#, x)  {rounding}  y# = Identity(c#)"
        body = " ".join(head.replace("#", number) for number in "01")
        return build(body, "(float[1,1] x) => (float[1,1] y0, float[1,1] y1)", k=0.2, s=1.0, z=np.int8(0))

    source = heads("Min", "c# = Identity(b#)")
    other = heads("Sub", "q# = QuantizeLinear(b#, s, z)  c# = DequantizeLinear(q#, s, z)")
    assert not verify(source, other, inputs={"x": np.float32([[0.8]])}).passed


def test_a_fault_that_only_a_long_sample_shows_does_not_hide_under_a_preset():
    source = attention_on_frames("s = Identity(p)")
    other = attention_on_frames("n = Shape<start=2>(p)  m = Slice(far, zero, n)  s = Add(p, m)", hides=-0.5)
    result = verify(source, other, config="int8")
    assert min(row.metrics.sqnr_db for row in result.rows) > 10
    assert result.verdict == "fail" and result.blame.reason.facts["where"].kind is Differs.AT_OTHER_SIZES


@pytest.mark.parametrize("reader", ["y = Log(a)", "r = Sqrt(a)  y = Div(x, r)"])
def test_an_epsilon_that_is_subtracted_fails_though_no_sample_is_silent(reader):
    source, other = pair(f"p = Abs(x)  a = @(p, e)  {reader}", "Add", "Sub", e=1e-10)
    assert np.isnan(run_plain(other, {"x": np.zeros((2, 4), "f")})["y"]).all()
    assert verify(source, other).blame.tensor == "a"


def test_a_quantized_loop_that_a_probe_leaves_empty_is_not_at_fault():
    body = """on = Identity(go)  @  y = Loop(n, on) <body = g (int64 i, bool c) => (bool d, float[2,16] h)
              { d = Identity(c)  h = MatMul(x, v) }>"""
    weight, io = normal(16, 16), "(float[2,16] x, bool go) => (float[T,2,16] y)"
    steps = np.rint(weight / 0.04).astype(np.int8)
    forms = "v = Identity(w)", "v = DequantizeLinear(q, s)"
    source, other = pair(body, *forms, io, w=weight, q=steps, s=0.04, n=np.array(3))
    assert verify(source, other, inputs={"x": normal(2, 16), "go": np.array(True)}).verdict == "pass"


def test_a_probe_that_only_ever_gets_nan_does_not_vouch_for_a_layer():
    io = "(float[2,4] x) => (float[2,4] y, float[2,4] z)"
    source, other = pair(
        "h = Add(x, hidden)  y = Softmax<axis=@>(h)  z = Neg(x)", "1", "0", io, hidden=-np.inf
    )
    assert verify(source, other).verdict == "inconclusive"


@pytest.mark.parametrize(("last_kept", "passes"), [(199, False), (10**6, True)])
def test_a_layer_that_reads_its_size_is_probed_at_a_larger_one_than_any_sample_has(last_kept, passes):
    io = "(float[1,2,H,W] x) => (float[1,2,H,W] y)"
    masking = """n = Shape<start=3>(x)  s = Squeeze(n)  at = Range(zero, s, one)  on = LessOrEqual(at, last)
                 k = Cast<to=1>(on)  m = Mul(x, k)  y = Neg(m)"""
    numbers = {"zero": np.array(0), "one": np.array(1), "last": np.array(last_kept)}
    assert verify(*pair("@", "y = Neg(x)", masking, io, **numbers)).passed == passes


def test_a_float32_layer_is_not_probed_beyond_the_range_of_the_float16_nodes_before_it():
    body = """a = MatMul(x, w)  r = Relu(a)  s = ReduceSum<keepdims=0>(x)  c = Greater(s, z)
        y = If<then_branch = t () => (float[N,16] p) {p = MatMul(r, w)},
               else_branch = e () => (float[N,16] q) {q = Neg(r)}>(c)"""
    partition(save(build(body, WIDE, w=W, z=0.0)), ops="gpu=*", precision="gpu=fp16,fp32")
    assert verify("model.onnx", "parts").verdict == "pass"
