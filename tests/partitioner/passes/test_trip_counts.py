import pytest

from tests.support.models import build
from tests.support.rewriting import plan_of, rewrite, rules_of

PROFILE = '[devices.npu]\nops = ["Relu", "Mul", "Reshape"]\nstatic_shapes = true'
HEAD = "(int64 i, bool on, float n, float[2,4] s) => (bool again, float m, float[2,4] t, float[2,4] o)"


def looping(condition, most=""):
    body = f"""r = Relu(x)  count, last, each = Loop({most}, yes, zero, r) <body = b {HEAD} {{
            m = Add(n, one)  t = Add(s, one)  o = Sin(t)  {condition} }}>
        y = Mul(each, last)"""
    numbers = {"yes": True, "zero": 0.0, "one": 1.0, "five": 5.0, "three": 3}
    return build(body, "(float[2,4] x) => (float[steps,2,4] y)", **numbers)


@pytest.mark.parametrize(
    ("condition", "most"),
    [("again = Less(m, five)", ""), ("again = Less(m, five)", "three"), ("again = Identity(on)", "three")],
)
def test_what_follows_a_loop_that_only_counts_has_fixed_sizes(condition, most):
    manifest = rewrite(looping(condition, most), profile=PROFILE)
    assert rules_of(manifest) == ["fix_trip_count"]
    assert plan_of(manifest) == ["npu: Relu", "cpu: Loop Reshape", "npu: Mul"]


@pytest.mark.parametrize(
    "condition",
    [
        "low = ReduceMin<keepdims=0>(t)  again = Less(low, five)",
        "low = ReduceMin<keepdims=0>(r)  far = Add(low, five)  again = Less(m, far)",
    ],
)
def test_a_loop_that_the_data_ends_stays(condition):
    assert rules_of(rewrite(looping(condition), profile=PROFILE)) == []
