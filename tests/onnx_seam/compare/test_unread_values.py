"""Values that no application reads are no fault: padding, and probabilities that are too small to matter."""

import numpy as np
import pytest
from onnx import ValueInfoProto

from onnx_seam.compare.comparator import TensorComparator
from onnx_seam.compare.tolerances import Limits
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.reader import load_model
from tests.support.judge import run_plain
from tests.support.models import build, normal

FP16 = Limits(min_sqnr=34, min_cosine=0.9995)


def status(model, feeds, change, limits=FP16):
    """Judge a changed copy of the model's output `y`."""
    graph = Graph(load_model(model))
    model.graph.output.extend(ValueInfoProto(name=name) for name in graph.producer if name != "y")
    values = feeds | run_plain(model, feeds)
    got = np.float32(change(values["y"].copy()))
    return TensorComparator(graph, values.__getitem__).measure("y", got, values["y"], limits).status


ENCODER = """t = Transpose<perm=[0,2,1]>(x)  s = MatMul(x, t)  f = Cast<to=1>(mask)  @
    m = Mul(hidden, filler)  a = Add(s, m)  p = Softmax(a)  y = MatMul(p, x)"""
TOKENS = np.arange(6) < 4


@pytest.mark.parametrize("limits", [FP16, Limits()])
@pytest.mark.parametrize(
    ("hiding", "mask"), [("hidden = Sub(one, f)", TOKENS), ("hidden = Identity(f)", ~TOKENS)], ids=["1", "0"]
)
@pytest.mark.parametrize(
    ("position", "value", "expected"), [(5, 9, "pass"), (3, 9, "fail"), (5, np.nan, "fail")]
)
def test_only_padding_may_differ_whichever_value_marks_a_token(
    hiding, mask, position, value, expected, limits
):
    io = "(float[1,6,8] x, int64[1,6] mask) => (float[1,6,8] y)"
    model = build(ENCODER.replace("@", hiding), io, one=1.0, filler=-1e9)
    feeds = {"x": normal(1, 6, 8), "mask": mask[None].astype(np.int64)}
    at = (np.arange(6) == position)[:, None]
    assert status(model, feeds, lambda y: np.where(at, value, y), limits) == expected


def test_zeros_and_ones_that_hide_nothing_are_no_mask():
    io = "(float[1,6,8] x, int64[1,6] mask) => (float[1,6,8] y)"
    model = build(ENCODER.replace("@", "hidden = Sub(one, f)"), io, one=1.0, filler=-0.5)
    feeds = {"x": normal(1, 6, 8) / 4, "mask": TOKENS[None].astype(np.int64)}
    assert status(model, feeds, lambda y: np.where(TOKENS[:, None], y, 9)) == "fail"


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax(x)",
        "e = Exp(x)  s = ReduceSum(e, last)  y = Div(e, s)",
        "l = LogSoftmax(x)  y = Exp(l)",
    ],
)
def test_a_small_probability_may_be_far_off_however_the_softmax_is_spelt(body):
    model = build(body, "(float[32,4] x) => (float[32,4] y)", last=np.array([-1]))
    feeds = {"x": normal(32, 4) / 10 + np.float32([4, 4, 4, 1])}
    assert status(model, feeds, lambda y: y * [1, 1, 1, 1.1]) == "pass"
    assert status(model, feeds, lambda y: y * [1.1, 1, 1, 1]) == "fail"


@pytest.mark.parametrize(("likely", "gains", "expected"), [
    (0, [1, 1.05], "pass"), (0, [1.05, 1], "fail"), (-4, [1.05, 1.05], "pass"), (-4, [0, 0], "fail"),
])  # fmt: skip
def test_a_detectors_scores_are_judged_together_and_apart_from_its_boxes(likely, gains, expected):
    io = "(float[4,64] boxes, float[2,64] logits) => (float[6,64] y)"
    model = build("p = Sigmoid(logits)  y = Concat<axis=0>(boxes, p)", io)
    feeds = {"boxes": normal(4, 64) * 300, "logits": normal(2, 64) / 10 + np.float32([[likely], [-4]])}
    assert status(model, feeds, lambda y: y * np.array([1] * 4 + gains)[:, None]) == expected
