"""A rule that changes last bits is used only before ops that are known to be continuous."""

import numpy as np
import pytest

from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.reader import load_model
from partitioner.passes.continuity import find_jumps
from partitioner.passes.edits import Dropped
from tests.support.messages import facts
from tests.support.models import branch, build, normal
from tests.support.rewriting import forms, reasons_of, rewrite, rules_of

MULTIPLES = {"x": np.arange(1, 9, dtype=np.float32).reshape(2, 4) * 41}
WEIGHTS = {
    "prime": 41.0,
    "one": 1.0,
    "two": 2.0,
    "half": 0.5,
    "epsilon": 1e-6,
    "usual": 1e-5,
    "tiny": 1e-12,
    "gain": np.ones(4, np.float32),
    "trained": normal(4, 16),
    "wide": np.ones(16, np.float32),
    "depth": 9.0,
    "twice": 2,
    "never": 0,
    "yes": True,
    "off_on": [0.0, 1.0],
    "zeros": np.zeros((2, 4), np.float32),
    "row": np.zeros(4, np.float32),
    "eye": np.eye(4, dtype=np.float32),
}
HEAD = '<domain: "my", opset_import: ["": 18, "my": 1]>'
FUNCTIONS = f"""{HEAD} Both(a, b) => (low, soft) {{ low = Floor(a)  soft = Tanh(b) }}
    {HEAD} Outer(a) => (b) {{ b, c = my.Both(a, a) }}
    {HEAD} As<kind>(a) => (b) {{ b = Cast<to: int = @kind>(a) }}"""


def divided(rest):
    body = f"d = Div(x, prime)  {rest}"
    model = build(body, "(float[2,4] x) => (float[] y)", domains={"my": 1}, functions=FUNCTIONS, **WEIGHTS)
    model.graph.output[0].ClearField("type")
    return model


def loop(nodes, start="zeros", count="twice"):
    """A Loop whose state goes from `s` to `t`, and which gathers each `o`."""
    head = "(int64 i, bool on, float[2,4] s) => (bool again, float[2,4] t, float[2,4] o)"
    return f"last, each = Loop({count}, yes, {start}) <body = b {head} {{ again = Identity(on)  {nodes} }}>  "


def scan(nodes):
    head = "(float[4] s, float[4] r) => (float[4] t, float[4] o)"
    return f"last, y = Scan(row, d) <num_scan_inputs=1, body = b {head} {{ {nodes} }}>"


@pytest.mark.parametrize(
    "rest",
    [
        "m = ReduceMin(d)  y = Ceil(m)",
        "a, b = Split<num_outputs=2>(d)  y = Floor(b)",
        "m = MatMul(d, eye)  y = Floor(m)",
        "t0 = Abs(d)  " + "  ".join(f"t{n + 1} = Relu(t{n})" for n in range(50)) + "  y = Floor(t50)",
        "y = OneHot(d, depth, off_on)",
        "y = QuantizeLinear(d, two)",
        "q = QuantizeLinear(d, two)  s = DequantizeLinear(q, two)  y = Floor(s)",
        "q = QuantizeLinear(d, two)  y = Cast<to=1>(q)",
        "y = ArgMax(d)",
        "y = ThresholdedRelu(d)",
        "y = CastLike(d, twice)",
        "s = Sub(d, one)  y = Sqrt(s)",
        "s = Sub(d, one)  y = Div(one, s)",
        "s = Sub(d, one)  y = Pow(s, half)",
        "s = Neg(x)  y = Pow(s, d)",
        "y = Acosh(d)",
        "s = Sub(d, one)  e = Add(s, epsilon)  y = Sqrt(e)",
        "s = Sub(d, one)  a = Abs(s)  y = Log(a)",
        "s = Sub(d, one)  n = ReduceL2(s)  y = Div(s, n)",
        "s = Sub(d, one)  y = LpNormalization(s)",
        "y = LayerNormalization<epsilon=1e-12>(d, gain)",
        "s = Sub(d, one)  n = ReduceL2(s)  e = Max(n, tiny)  y = Div(s, e)",
        "s = Sub(d, one)  a = Abs(s)  e = Add(a, epsilon)  r = Reciprocal(e)  y = Mul(s, r)",
        "m = ReduceMean(d)  s = Sub(d, m)  q = Mul(s, s)  e = Add(q, tiny)  r = Sqrt(e)  y = Div(s, r)",
        "y = If(yes) " + branch("out = Neg(d)", "out = Floor(d)"),
        "c = If(yes) " + branch("out = Neg(d)", "out = Abs(x)") + "y = Floor(c)",
        loop("t = Add(s, d)  o = Floor(s)") + "y = Identity(each)",  # only in the second iteration
        loop("t = Neg(s)  o = Floor(s)", start="d") + "y = Identity(each)",
        loop("t = Neg(x)  o = Neg(x)", start="d", count="never") + "y = Floor(last)",
        scan("t = Add(s, r)  o = Floor(s)"),
        "y, soft = my.Both(d, x)",
        "low, soft = my.Both(x, d)  y = Round(soft)",
        "y = my.Outer(d)",
        "y = my.As<kind=7>(d)",
    ],
    ids=lambda rest: rest[-60:],
)
def test_a_division_stays_before_what_may_jump(rest):
    assert forms("div_as_mul", divided(rest), MULTIPLES) == []


@pytest.mark.parametrize(
    "rest",
    [
        "s = Shape(d)  f = Cast<to=1>(s)  y = Floor(f)",
        "f = Floor(x)  y = Add(d, f)",
        "p = Softmax(d)  bad = IsNaN(p)  y = Where(bad, one, p)",
        "q = Pow(d, two)  m = ReduceMean(q)  e = Add(m, epsilon)  r = Sqrt(e)  y = Div(d, r)",
        "a = Abs(d)  e = Add(a, epsilon)  y = Log(e)",
        "y = LayerNormalization(d, gain)",
        "n = ReduceL2(d)  e = Max(n, tiny)  y = Div(d, e)",  # nothing cancels
        "p = MatMul(d, trained)  y = LayerNormalization<epsilon=1e-12>(p, wide)",
        "s = Sub(d, one)  q = Mul(s, s)  e = Add(q, usual)  r = Sqrt(e)  y = Div(s, r)",
        "e = Exp(d)  s = ReduceSum(e)  y = Div(e, s)",
        "y = If(yes) " + branch("out = Neg(d)", "out = Floor(x)"),
        loop("t = Add(s, d)  o = Floor(x)") + "y = Add(last, each)",
        scan("t = Floor(s)  o = Add(s, r)"),
        "low, soft = my.Both(x, d)  y = Add(low, soft)",
    ],
    ids=lambda rest: rest[-60:],
)
def test_a_division_is_replaced_where_no_jump_reads_it(rest):
    assert forms("div_as_mul", divided(rest), MULTIPLES)


def test_the_reason_names_the_op_and_exact_rules_are_still_used():
    manifest = rewrite(divided("n = Neg(d)  y = Ceil(n)"), "Mul Ceil", feeds=MULTIPLES, tolerance=0)
    assert rules_of(manifest) == ["neg_as_mul"]
    assert facts([reasons_of(manifest)["div_as_mul"]], Dropped.MAY_JUMP) == {"op": "Ceil"}


def test_a_rule_that_the_device_could_not_use_anyway_is_not_reported():
    assert reasons_of(rewrite(divided("y = Ceil(d)"), "Ceil", feeds=MULTIPLES)) == {}


@pytest.mark.parametrize(
    ("weight", "matters"),
    [
        (normal(8, 8), False),
        (np.eye(8), True),
        (np.arange(64).reshape(8, 8) / 4, True),
        (np.diag(normal(8)), True),
    ],
    ids=["trained", "identity", "quarters", "diagonal"],
)
@pytest.mark.parametrize(
    "after", ["t = ArgMax(p)", "t = Floor(p)", "f = Floor(p)  a = Add(f, p)  t = ArgMax(a)"]
)
def test_only_a_trained_weight_leaves_no_exact_tie_though_it_keeps_a_zero(weight, matters, after):
    body, io = (
        f"d = Div(x, k)  p = MatMul(d, w)  {after}  y = Cast<to=1>(t)",
        "(float[2,8] x) => (float[2,8] y)",
    )
    jumps = find_jumps(Graph(load_model(build(body, io, k=41.0, w=np.float32(weight)))), {})
    assert "p" in jumps and ("d" in jumps) == (matters or "Floor" in after)
