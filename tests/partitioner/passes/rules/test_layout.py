import numpy as np
import pytest

from tests.support.models import build, noise
from tests.support.rewriting import forms


@pytest.mark.parametrize(
    ("body", "before", "after"),
    [
        ("y = Flatten(x)", "2,3,4", "2,12"),
        ("y = Flatten(x)", "n,3,4", "n,12"),
        ("y = Flatten<axis=2>(x)", "n,m,4", "k,4"),
        ("y = Squeeze(x, one)", "n,1,4", "n,4"),
        ("y = Unsqueeze(x, one)", "3,m", "3,1,m"),
        ("y = Identity(x)", "n,m", "n,m"),
    ],
)
def test_a_change_of_shape_becomes_a_reshape(body, before, after):
    model = build(body, f"(float[{before}] x) => (float[{after}] y)", one=[1])
    assert forms("as_reshape", model, tolerance=0) == ["Reshape"]


@pytest.mark.parametrize(
    ("body", "shape", "found"),
    [
        ("y = Unsqueeze(x, zero)", "n,m", ["Reshape Transpose"]),
        ("y = Squeeze(x, one)", "n,1,m", ["Transpose Reshape"]),
        ("y = Unsqueeze(x, one)", "2,n,m", ["Transpose Reshape Transpose"]),
        ("y = Flatten(x)", "n,3,m", []),
    ],
)
@pytest.mark.parametrize("empty", ["n", "m"])
def test_two_open_sizes_are_copied_since_either_may_be_empty(body, shape, found, empty):
    sizes = [0 if size == empty else int(size) if size.isdigit() else 3 for size in shape.split(",")]
    model = build(body, f"(float[{shape}] x) => (float[] y)", zero=[0], one=[1])
    assert forms("as_reshape", model, {"x": np.zeros(sizes, np.float32)}) == found


@pytest.mark.parametrize(("order", "found"), [([0, 1], ["Reshape"]), ([1, 0], [])])
def test_a_reshape_needs_no_arithmetic_for_open_sizes_that_stay_in_place(order, found):
    body = "s = Shape(x)  front = Gather(s, order)  t = Concat<axis=0>(front, heads)  y = Reshape(x, t)"
    model = build(body, "(float[n,m,6] x) => (float[a,b,2,3] y)", order=order, heads=[2, 3])
    assert forms("constant_reshape", model, {"x": noise("x", (4, 5, 6))}, tolerance=0) == found


@pytest.mark.parametrize("copy", ["Identity(x)", "Cast<to=1>(x)", "Dropout(x)", "Expand(x, same)"])
def test_a_copy_is_removed(copy):
    assert forms("remove_copy", build(f"c = {copy}  y = Relu(c)", same=[1, 4]), tolerance=0) == ["Relu"]


@pytest.mark.parametrize(
    "body",
    [
        "y = Identity(x)",
        "h = Cast<to=10>(x)  y = Cast<to=1>(h)",
        "c = Dropout<seed=1>(x, half, on)  y = Relu(c)",
        "c, m = Dropout(x)  y = Where(m, c, half)",
    ],
)
def test_what_is_more_than_a_copy_stays(body):
    assert forms("remove_copy", build(body, half=0.5, on=True)) == []


@pytest.mark.parametrize("opset", [9, 18])
@pytest.mark.parametrize(
    ("indices", "size", "after", "ops"),
    [
        (0, 6, "2,4", "Slice Reshape"),
        (-1, "n", "2,4", "Slice Reshape"),
        ([1, 2, 3], 6, "2,3,4", "Slice"),
        ([4, -1], 6, "2,2,4", "Slice"),
        ([[1, 2], [3, 4]], 6, "2,2,2,4", "Slice Reshape"),
    ],
)
def test_a_constant_gather_becomes_a_slice(indices, size, after, ops, opset):
    io = f"(float[2,{size},4] x) => (float[{after}] y)"
    model = build("y = Gather<axis=1>(x, i)", io, opset=opset, i=indices)
    assert forms("gather_as_slice", model, tolerance=0) == [ops]


@pytest.mark.parametrize(("opset", "found"), [(18, ["Slice"]), (9, [])])
def test_a_stride_needs_a_slice_that_has_steps(opset, found):
    model = build("y = Gather(x, i)", "(float[6] x) => (float[3] y)", opset=opset, i=[1, 3, 5])
    assert forms("gather_as_slice", model) == found


@pytest.mark.parametrize("indices", [[0, 1, 3], [2, 1, 0], [1, 1, 1], [-1, 0, 1]])
def test_indices_that_do_not_rise_evenly_stay_a_gather(indices):
    model = build("y = Gather(x, i)", "(float[n] x) => (float[3] y)", i=indices)
    assert forms("gather_as_slice", model, {"x": np.arange(6, dtype=np.float32)}) == []
