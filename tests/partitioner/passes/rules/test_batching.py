import pytest

from tests.support.models import build, noise
from tests.support.rewriting import forms

NUMBERS = {"rows": [-1, 4], "heads": [-1, 3, 4], "same": [0, 1], "swapped": [1, 0], "w": (4, 4), "b": (4,)}
ROWS = """r = Reshape(x, rows)  g = {}
    s = Shape(x)  k = Gather(s, {})  t = Concat<axis=0>(k, rest)  y = Reshape(g, t)"""


def found(body, shape, rest, **changed):
    source = build(body, f"(float[{shape}] x) => (float[] y)", rest=rest, **NUMBERS | changed)
    sizes = [int(size) if size.isdigit() else 2 + at for at, size in enumerate(shape.split(","))]
    return forms("keep_leading_axes", source, {"x": noise("x", sizes)})


@pytest.mark.parametrize(
    ("node", "order", "changed", "ops"),
    [
        ("Gemm<transB=1>(r, w, b)", "same", {}, ["MatMul Add"]),
        ("MatMul(r, w)", "same", {}, ["MatMul"]),
        ("MatMul(r, w)", "swapped", {}, []),
        ("Gemm(r, w, b)", "same", {"b": (6, 4)}, []),  # a bias for each row
        ("Softmax<axis=0>(r)", "same", {}, []),
    ],
)
def test_a_product_of_rows_needs_no_flattening(node, order, changed, ops):
    assert found(ROWS.format(node, order), "n,m,4", [4], **changed) == ops


def test_heads_need_not_be_merged_into_the_batch():
    inner = "Transpose<perm=[0,2,1]>(r)  p = MatMul(r, g)  a = Softmax(p)"
    body = ROWS.format(inner, "same").replace("rows", "heads").replace("(g, t)", "(a, t)")
    assert found(body, "n,m,3,4", [3, 3]) == ["Transpose MatMul Softmax"]
