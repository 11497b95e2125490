import pytest

from tests.support.models import build
from tests.support.rewriting import forms

IO = "(float[2,5,24] x) => (float[2,2,5,4] q, float[2,2,5,4] k, float[2,2,5,4] v)"
MOVED = "r = Reshape(x, five)  t = Transpose<perm=[2,0,3,1,4]>(r)  "
PICKED = "q = Gather(t, i0)  k = Gather(t, i1)  v = Gather(t, last)"
NUMBERS = {"five": [2, 5, 3, 2, 4], "i0": 0, "i1": 1, "last": -1, "s0": [0], "s1": [1], "s2": [2], "s3": [3]}
SQUEEZED = "q = Squeeze(a, s0)  k = Squeeze(b, s0)  v = Squeeze(c, s0)"


@pytest.mark.parametrize(
    "picks",
    [
        PICKED,
        "a, b, c = Split<num_outputs=3>(t)  " + SQUEEZED,
        "a = Slice(t, s0, s1, s0)  b = Slice(t, s1, s2, s0)  c = Slice(t, s2, s3, s0)  " + SQUEEZED,
    ],
)
def test_q_k_and_v_are_split_in_four_axes(picks):
    found = forms("lower_rank", build(MOVED + picks, IO, **NUMBERS), tolerance=0)
    assert found == [" ".join(["Slice Reshape Transpose"] * 3)]


def test_q_k_and_v_may_be_stored_head_by_head():
    body = "r = Reshape(x, five)  t = Transpose<perm=[3,0,2,1,4]>(r)  " + PICKED
    found = forms("lower_rank", build(body, IO, **NUMBERS | {"five": [2, 5, 2, 3, 4]}), tolerance=0)
    assert found == [" ".join(["Reshape Slice Transpose"] * 3)]


def test_a_channel_shuffle_moves_the_image_as_one_axis():
    body = "r = Reshape(x, five)  t = Transpose<perm=[0,2,1,3,4]>(r)  y = Reshape(t, four)"
    io = "(float[2,6,4,5] x) => (float[2,6,4,5] y)"
    model = build(body, io, five=[2, 2, 3, 4, 5], four=[2, 6, 4, 5])
    assert forms("lower_rank", model, tolerance=0) == ["Reshape Transpose Reshape"]


def test_five_axes_that_all_move_apart_take_several_transposes():
    body = "r = Reshape(x, five)  t = Transpose(r)  y = Flatten(t)"
    (found,) = forms(
        "lower_rank", build(body, "(float[2,5,24] x) => (float[4,60] y)", **NUMBERS), tolerance=0
    )
    assert found == "Reshape Transpose " * 3 + "Reshape"


@pytest.mark.parametrize(
    ("rest", "result"),
    [
        ("n = Softmax(t)  y = Gather(n, i0)", "2,2,5,4"),
        ("a = Slice(t, s0, s2, s0)  y = Flatten(a)", "2,80"),
        ("a = Gather(t, both)  y = Flatten(a)", "2,80"),
        ("y = Identity(t)", "3,2,2,5,4"),
    ],
)
def test_work_that_needs_five_axes_keeps_them(rest, result):
    model = build(MOVED + rest, f"(float[2,5,24] x) => (float[{result}] y)", both=[0, 2], **NUMBERS)
    assert forms("lower_rank", model) == []


@pytest.mark.parametrize(
    ("wide", "found"), [([1, 2, 3, 5, 4], ["Concat Reshape"]), ([3, 2, 1, 5, 4], []), ([3, 2, 2, 5, 4], [])]
)
def test_heads_are_repeated_by_joining_copies(wide, found):
    body = "u = Unsqueeze(x, axis)  e = Expand(u, wide)  y = Reshape(e, four)"
    io = "(float[1,2,5,4] x) => (float[1,h,5,4] y)"
    model = build(body, io, axis=[2], wide=wide, four=[1, -1, 5, 4])
    assert forms("repeat_as_concat", model, tolerance=0) == found
