import numpy as np
import pytest

from tests.support.models import build
from tests.support.rewriting import forms, plan_of, rewrite

RANK_4 = '[devices.npu]\nops = ["*"]\nmax_rank = 4\n'
NUMBERS = {
    "rows": np.arange(2)[:, None] + np.arange(3),
    "columns": np.arange(3)[:, None] + np.arange(4),
    "frames": np.arange(70)[:, None] + np.arange(2),
    "scattered": np.arange(72)[None, ::-1],
    "six": [-1, 2, 2, 2, 4, 6],
    "five": [-1, 2, 4, 4, 6],
    "last": [4],
    "ones": [1, 1],
    "ends": [9, 5],
    "axes": [2, -1],
    "pads": [0, 1, 0, 0, 2, 0, 0, 1, 0, 0],
    "twice": [1, 1, 1, 1, 2],
    "matrix": (6, 3),
    "planar": (2, 2, 1, 3, 3),
    "temporal": (2, 2, 3, 1, 1),
    "tubes": (3, 2, 2, 2, 2),
    "cube": (2, 2, 3, 3, 3),
    "pair": [0.5, 2.0],
}


def model(body, shape="n,8,4,6"):
    used = {name: value for name, value in NUMBERS.items() if name in body}
    return build(f"{body}  y = Flatten(t)", f"(float[{shape}] x) => (float[] y)", opset=17, **used)


@pytest.mark.parametrize(
    "body",
    [
        "a = Gather<axis=2>(x, rows)  b = Gather<axis=4>(a, columns)  t = Transpose<perm=[0,1,2,4,3,5]>(b)",
        "r = Reshape(x, six)  p = Transpose<perm=[0,1,4,2,5,3]>(r)  t = Slice(p, ones, ends, axes)",
        "u = Unsqueeze(x, last)  e = Expand(u, twice)  c = Concat<axis=-1>(e, u)  t = Pad(c, pads)",
        "r = Reshape(x, five)  a, b = Split<axis=2>(r)  s = Softmax<axis=1>(a)  t = Mul(s, b)",
        "r = Reshape(x, five)  m = ReduceMean<axes=[2,3]>(r)  d = Sub(r, m)  t = MatMul(d, matrix)",
        """r = Reshape(x, five)  a = Conv<pads=[0,1,1,0,1,1]>(r, planar)
            b = BatchNormalization(a, pair, pair, pair, pair)  c = Relu(b)  d = Conv(c, temporal)
            t = MaxPool<kernel_shape=[1,2,2]>(d)""",
        "r = Reshape(x, five)  t = Conv<strides=[2,2,2]>(r, tubes)",
    ],
    ids=["unfold", "pixel shuffle", "stack", "gate", "group mean", "video", "tubelets"],
)
def test_a_device_of_rank_4_gets_the_whole_region(body):
    (part,) = plan_of(rewrite(model(body), profile=RANK_4))
    assert part.startswith("npu")


@pytest.mark.parametrize(
    ("indices", "found"),
    [
        ("frames", ["Reshape Slice Slice Concat Reshape Transpose Reshape", "Reshape Gather Reshape"]),
        ("scattered", ["Reshape Gather Reshape"]),
    ],
)
def test_a_gather_becomes_slices_if_a_few_will_do(indices, found):
    assert forms("merge_axes", model(f"t = Gather<axis=3>(x, {indices})", "2,1,3,72"), tolerance=0) == found


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("r = Reshape(x, five)  t = Conv(r, cube)", "2,8,4,6"),  # its windows overlap along every axis
        ("r = Reshape(x, five)  c = Conv(r, planar)  i = Cast<to=6>(c)  t = Cast<to=1>(i)", "2,8,4,6"),
        ("t = Gather<axis=3>(x, rows)", "2,3,4,length"),
        ("t = Transpose<perm=[0,1,3,2]>(x)", "2,8,4,6"),
    ],
)
def test_what_needs_its_axes_or_has_few_stays(body, shape):
    source = model(body, shape)
    assert (
        forms(
            "merge_axes",
            source,
            {"x": np.ones([int(s) if s.isdigit() else 6 for s in shape.split(",")], "f")},
        )
        == []
    )


def test_an_op_that_needs_five_axes_gets_them_back_on_the_cpu():
    body = """s = Abs(x)  r = Reshape(s, five)  a = Transpose<perm=[0,2,1,4,3]>(r)  b = Relu(a)
        c = Hardmax(b)  t = Identity(c)"""
    npu, cpu = plan_of(rewrite(model(body, "2,8,4,6"), profile=RANK_4))[:2]
    assert npu.startswith("npu") and "Relu" in npu and cpu.startswith("cpu: Reshape Hardmax")


def test_a_region_may_read_what_another_op_makes_of_it():
    body = "r = Reshape(x, five)  a = Transpose<perm=[0,2,1,4,3]>(r)  b = Atan(a)  t = Concat<axis=1>(a, b)"
    assert "Reshape Atan Reshape" in forms("merge_axes", model(body, "2,8,4,6"))[0]
