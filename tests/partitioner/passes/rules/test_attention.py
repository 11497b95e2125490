import numpy as np
import pytest

from tests.support.models import build, noise
from tests.support.rewriting import forms

IO = "(float[4,4] x, bool[4,4] seen) => (float[4,4] y)"
GUARDED = (
    "s = MatMul(x, w1)  m = Where(seen, zero, low)  l = Add(s, m)  p = Softmax(l)  "
    "n = IsNaN(p)  g = Where(n, filler, p)  y = Neg(g)"
)
FEEDS = {"x": noise("x", (4, 4)), "seen": np.tri(4, k=-1, dtype=bool)}  # the first row sees nothing


def model(body=GUARDED, **changed):
    return build(body, IO, **{"zero": 0.0, "filler": 0.0, "low": -np.inf} | changed)


def test_the_guard_goes_where_the_mask_is_finite():
    assert forms("remove_softmax_guard", model(low=-3e38), FEEDS, 0) == ["MatMul Where Add Softmax Neg"]


def test_an_infinite_mask_keeps_a_guard_that_is_made_from_the_mask():
    assert forms("remove_softmax_guard", model(), FEEDS) == []
    (ops,) = forms("softmax_guard_from_mask", model(), FEEDS, 0)
    assert ops.endswith("Add Softmax Mul Neg") and "IsNaN" not in ops


@pytest.mark.parametrize("rule", ["remove_softmax_guard", "softmax_guard_from_mask"])
@pytest.mark.parametrize(
    ("body", "filler"), [(GUARDED, 0.25), (GUARDED.replace("MatMul(x, w1)", "Log(x)"), 0.0)]
)
def test_a_guard_against_something_else_stays(rule, body, filler):
    assert forms(rule, model(body, filler=filler, low=-1e9), FEEDS) == []


def test_a_softmax_down_the_columns_is_not_guarded_by_rows():
    assert forms("softmax_guard_from_mask", model(GUARDED.replace("Softmax", "Softmax<axis=0>")), FEEDS) == []
