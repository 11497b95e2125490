"""Rows that a TopK selected may change places where scores are nearly tied, and in no other way.

Each candidate is the detector itself in plain onnxruntime, on scores that were changed as rounding would.
"""

import numpy as np
import onnxruntime_extensions
import pytest

from tests.support.judge import run_plain
from tests.support.models import build, normal, save
from verifier import verify

ANCHORS, CLASSES, K = 400, 5, 50
START = "b = Mul(raw, size)  z = Add(logits, shift)  p = Sigmoid(z)"
# As YOLOv10 has it: the best anchors, and then the best of all their classes.
TWO_STAGES = """best = ReduceMax<keepdims=0>(p, last)  top, anchors = TopK(best, k)
    column = Unsqueeze(anchors, last)  by4 = Tile(column, four)  by5 = Tile(column, five)
    kept = GatherElements<axis=1>(b, by4)  scored = GatherElements<axis=1>(p, by5)  flat = Flatten(scored)
    s, order = TopK(flat, k)  label = Mod(order, classes)  row = Div(order, classes)
    rows = Unsqueeze(row, last)  wide = Tile(rows, four)  boxes = GatherElements<axis=1>(kept, wide)
    s3 = Unsqueeze(s, last)  l3 = Unsqueeze(label, last)  lf = Cast<to=1>(l3)
    y = Concat<axis=2>(boxes, s3, lf)"""
# As RT-DETR has it: one TopK of all the classes, and three outputs.
FLATTENED = """flat = Flatten(p)  s, order = TopK(flat, k)  row = Div(order, classes)
    base = Mul(row, classes)  label = Sub(order, base)
    rows = Unsqueeze(row, last)  boxes = GatherND<batch_dims=1>(b, rows)"""
CHANNELS_FIRST = """best = ReduceMax<keepdims=0>(p, last)  cost = Neg(best)
    s, order = TopK<largest=0>(cost, k)  rows = Unsqueeze(order, last)
    boxes = GatherND<batch_dims=1>(b, rows)  y = Transpose<perm=[0,2,1]>(boxes)"""
COPY = "low, high = ai.onnx.contrib.NegPos(m)  {} = Add(low, high)"  # of m, through a custom op
HEADS = {
    "two stages": (TWO_STAGES, "float[N,50,6] y", 2),
    "flattened": (FLATTENED, "int64[N,50] label, float[N,50,4] boxes, float[N,50] s", 2),
    "channels first": (CHANNELS_FIRST, "float[N,4,50] y", 1),
}
ROUNDING = normal(ANCHORS, CLASSES) / 100  # on the logits
heads = pytest.mark.parametrize("head", HEADS)


def detector(head, shift=0 * ROUNDING, size=100.0, edit=("", "")):
    body, outputs, _ = HEADS[head]
    io = f"(float[N,400,4] raw, float[N,400,5] logits) => ({outputs})"
    integers = {"last": [-1], "k": [K], "four": [1, 1, 4], "five": [1, 1, CLASSES], "classes": CLASSES}
    used = {name: np.int64(value) for name, value in integers.items() if name in body}
    return build(f"{START}  {body}".replace(*edit), io, shift=shift, size=size, **used)


def sample(head, spread=1.0):
    """Each anchor has one likely class, so the first cut-off of two decides the last rows too."""
    batch = HEADS[head][2]
    logits = normal(batch, ANCHORS, 1) * spread - 2 - 6 * (normal(batch, ANCHORS, CLASSES).argsort() > 0)
    return {"raw": normal(batch, ANCHORS, 4), "logits": logits.astype(np.float32)}


def output_passes(head, candidate, feeds, **limits):
    result = verify(save(detector(head)), candidate, inputs=[feeds], **(limits or {"config": "fp16"}))
    return all(row.metrics.status != "fail" for row in result.rows if row.sample == 0)


def boxes_of(model, feeds):
    made = run_plain(model, feeds)
    return made["boxes"] if "boxes" in made else made["y"]


@heads
@pytest.mark.parametrize("spread", [1, 0.01], ids=["some ties", "all tied"])
def test_near_ties_may_fall_either_way(head, spread):
    feeds, rounded = sample(head, spread), detector(head, shift=ROUNDING / 3)
    assert np.abs(boxes_of(rounded, feeds) - boxes_of(detector(head), feeds)).max() > 50
    assert output_passes(head, rounded, feeds)
    assert not output_passes(head, rounded, feeds, exact=True)


@heads
def test_a_row_may_be_swapped_in_at_the_cut_off(head):
    feeds = sample(head)
    logits = feeds["logits"][0]
    inside, outside = np.argsort(-logits.max(1))[K - 1 : K + 1]
    logits[outside] = logits[inside] - 1e-4
    shift = 0 * ROUNDING
    shift[outside] = 2e-4
    assert np.isclose(boxes_of(detector(head, shift), feeds), feeds["raw"][0, outside, 0] * 100).any()
    assert output_passes(head, detector(head, shift), feeds)


@heads
@pytest.mark.parametrize("spread", [1, 0.01], ids=["some ties", "all tied"])
def test_wrong_boxes_fail_in_any_order(head, spread):
    assert not output_passes(head, detector(head, ROUNDING / 3, size=105.0), sample(head, spread))


@heads
@pytest.mark.parametrize("config", ["fp16", "int8"])
def test_an_order_that_no_tie_explains_fails(head, config):
    assert not output_passes(head, detector(head, ROUNDING * 100), sample(head), config=config)


@heads
def test_the_best_row_may_not_be_lost_though_each_is_tied_with_the_next(head):
    feeds = sample(head)
    feeds["logits"][:] = -9
    feeds["logits"][..., 0] = -np.arange(ANCHORS) / 200
    shift = 0 * ROUNDING
    shift[0] = -5
    assert not output_passes(head, detector(head, shift), feeds)


def test_wrong_labels_fail():
    wrong = detector("flattened", edit=("Sub(order, base)", "Sub(base, order)"))
    assert not output_passes("flattened", wrong, sample("flattened"))


def test_blame_goes_to_wrong_boxes_and_not_to_the_rounding_that_reorders_them():
    wrong = detector("two stages", ROUNDING / 3, size=105.0)
    result = verify(detector("two stages"), wrong, inputs=[sample("two stages")], config="fp16")
    assert result.blame.node == "Mul_b"


@pytest.mark.parametrize(
    "edit",
    [
        ("b = Mul(raw, size)", "m = Mul(raw, size)  " + COPY.format("b")),
        (
            "boxes = GatherND<batch_dims=1>(b, rows)",
            "m = GatherND<batch_dims=1>(b, rows)  " + COPY.format("boxes"),
        ),
    ],
    ids=["before the TopK", "after it"],
)
def test_near_ties_may_fall_either_way_around_a_custom_op(edit):
    head, library = "channels first", onnxruntime_extensions.get_library_path()
    source, rounded, wrong = models = [
        detector(head, edit=edit),
        detector(head, ROUNDING / 3, edit=edit),
        detector(head, ROUNDING / 3, size=105.0, edit=edit),
    ]
    for model in models:
        model.opset_import.add(domain="ai.onnx.contrib", version=1)
    options = {"inputs": [sample(head)], "config": "fp16", "custom_ops": library}
    for candidate, passes in ((rounded, True), (wrong, False)):
        rows = verify(source, candidate, **options).rows
        assert all(row.metrics.status != "fail" for row in rows if row.sample == 0) == passes
