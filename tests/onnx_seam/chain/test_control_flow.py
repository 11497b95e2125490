import numpy as np
from onnx import helper

from tests.support.judge import shape_of, split
from tests.support.models import DYNAMIC, build

HEAD = "a = MatMul(x, w1)  cut = Tanh(a)"
LOCAL = {"local": 1}
HEADER = '<domain: "local", opset_import: ["": 18, "local": 1]>'


def choose(result, tested, then, otherwise, own=""):
    """An If on the sign of a sum. The branches must make `p` and `q`."""
    return f"""total = ReduceSum<keepdims=0>({tested})  zero = Constant<value_float=0.0>()
        flag = Greater(total, zero)
        {result} = If(flag) <then_branch = t () => (float[2,4] p) {own} {{ {then} }},
                             else_branch = e () => (float[2,4] q) {own} {{ {otherwise} }}>"""


def loop(step, outputs="y", extra=""):
    return f"""{outputs} = Loop(trips, , cut) <body = b (int64 i, bool go, float[?,?] v)
        => (bool again, float[?,?] next{extra})
        {{ again = Identity(go)  {step} }}>"""


def test_tensors_that_branches_capture_become_inputs():
    _, last = split(build(f"{HEAD} {choose('y', 'cut', 'p = Add(cut, a)', 'q = Mul(cut, x)')}"), ["cut"])
    assert set(last.inputs) == {"cut", "a", "x"}


def test_weights_that_branches_capture_follow_them():
    parts = split(
        build(f"{HEAD} {choose('y', 'cut', 'p = MatMul(cut, w2)', 'q = MatMul(cut, w3)')}"), ["cut"]
    )
    assert [part.weights for part in parts] == [{"w1"}, {"w2", "w3"}]


def test_an_ancestor_through_a_branch_is_an_ancestor():
    body = f"hidden = Exp(x) {choose('cut', 'x', 'p = Tanh(hidden)', 'q = Neg(hidden)')} y = MatMul(cut, w2)"
    first, last = split(build(body), ["cut"])
    assert "Exp" in first.ops and last.ops == ["MatMul"]


def test_a_loop_captures_tensors_and_weights():
    _, last = split(build(f"{HEAD} {loop('m = MatMul(v, w2)  next = Add(m, a)')}", trips=3), ["cut"])
    assert (set(last.inputs), last.weights) == ({"cut", "a"}, {"w2", "trips"})


def test_a_branch_inside_a_loop_captures_from_two_levels_up():
    step = choose("next", "v", "p = Add(v, a)", "q = MatMul(v, w2)")
    _, last = split(build(f"{HEAD} {loop(step)}", trips=3), ["cut"])
    assert set(last.inputs) == {"cut", "a"}


def test_a_scan_captures_too():
    scan = """last, rows = Scan<num_scan_inputs=1, body = b (float[4] s, float[4] r)
        => (float[4] t, float[4] o)
        { t = Add(s, r)  o = Mul(t, mean) }>(start, cut)"""
    body = f"{HEAD}  mean = ReduceMean<keepdims=0>(a)  {scan}  y = Add(rows, last)"
    _, middle, last = split(build(body, DYNAMIC, start=(4,)), [["cut", "mean"], "rows"])
    assert set(middle.inputs) == {"cut", "mean"}
    assert shape_of(last.inputs["rows"]) == ["batch", 4]


def test_a_value_that_grows_in_a_loop_keeps_only_its_steady_sizes():
    body = f"{HEAD} {loop('next = Concat<axis=0>(v, a)', 'grown')} y = Tanh(grown)"
    _, last = split(build(body, "(float[2,4] x) => (float[?,4] y)", trips=3), ["grown"])
    assert shape_of(last.inputs["grown"]) == [None, 4]


def test_names_defined_in_a_body_are_not_captures():
    own = "<float[4] w = {1, -2, 3, 4}>"
    branches = choose("cut", "x", "tmp = Mul(x, w)  p = Tanh(tmp)", "tmp = Mul(x, w)  q = Sin(tmp)", own)
    first, last = split(build(f"{branches}  tmp = Exp(cut)  y = Add(tmp, cut)"), ["cut"])
    assert (set(first.inputs), last.ops) == ({"x"}, ["Exp", "Add"])


def test_parts_hold_the_functions_that_they_call_and_no_others():
    functions = f"""{HEADER} Inner <alpha> (p) => (q) {{ q = LeakyRelu<alpha: float = @alpha>(p) }}
        {HEADER} Outer <alpha> (p) => (q) {{ r = local.Inner<alpha: float = @alpha>(p)  q = Sin(r) }}
        {HEADER} Unused (p) => (q) {{ q = Neg(p) }}"""
    body = "cut = local.Outer<alpha=0.1>(x)  y = local.Outer<alpha=0.7>(cut)"
    for part in split(build(body, DYNAMIC, domains=LOCAL, functions=functions), ["cut"]):
        assert part.functions == {"Inner", "Outer"}
        assert helper.make_opsetid("local", 1) in part.proto.opset_import
        assert shape_of((part.inputs | part.outputs)["cut"]) == ["batch", 4]


def test_a_function_called_only_in_a_branch_is_kept():
    body = f"cut = Tanh(x) {choose('y', 'cut', 'p = local.Square(cut)', 'q = Neg(cut)')}"
    parts = split(
        build(body, domains=LOCAL, functions=f"{HEADER} Square (p) => (q) {{ q = Mul(p, p) }}"), ["cut"]
    )
    assert [part.functions for part in parts] == [set(), {"Square"}]


def test_a_function_that_draws_random_numbers_is_never_copied():
    functions = f"{HEADER} Noise (p) => (q) {{ q = RandomNormalLike(p) }}"
    body = "n = local.Noise(like)  cut = Add(x, n)  y = Sub(cut, n)"
    _, last = split(
        build(body, domains=LOCAL, functions=functions, like=np.zeros((2, 4), "f")), ["cut"], plain=False
    )
    assert set(last.inputs) == {"cut", "n"}
