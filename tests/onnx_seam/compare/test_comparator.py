"""A tensor is compared by what it stands for, with near misses that must still fail."""

import numpy as np
import pytest

from onnx_seam.compare.comparator import TensorComparator
from onnx_seam.compare.tolerances import Limits
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.reader import load_model
from tests.support.judge import run_plain
from tests.support.models import build, normal

FP16, INT8 = Limits(min_sqnr=34, min_cosine=0.9995), Limits(min_sqnr=10, min_cosine=0.96)


def status_of(body, x, change, limits, made="float", **weights):
    """Return the status of the source's `y` on `x`, once `change` has been made to it."""
    model = build(body, f"(float[N,C] x) => ({made}[] y)", **weights)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    ref = run_plain(model, {"x": x})["y"]
    comparator = TensorComparator(Graph(load_model(model)), {"x": x}.get)
    return comparator.measure(
        "y", np.asarray(change(ref.copy()), ref.dtype), ref, limits, is_output=True
    ).status


@pytest.mark.parametrize(
    ("body", "x", "error", "limits", "status"),
    [
        ("y = Sigmoid(x)", normal(4, 99) - 14, 8e-8, Limits(), "pass"),
        ("s = Sigmoid(x)  y = Transpose(s)", normal(4, 99) - 14, 1e-4, FP16, "pass"),
        ("y = Sigmoid(x)", normal(4, 99) - 14, 1e-2, Limits(), "fail"),
        ("y = Sigmoid(x)", normal(4, 99) - 14, 0.2, INT8, "fail"),
        ("y = Softmax(x)", normal(1, 5000) * 90, 5e-5, Limits(), "pass"),
        ("y = Softmax(x)", normal(1, 50000) / 9, 1e-5, Limits(), "fail"),
        ("y = Tanh(x)", normal(4, 99) * 1e-6, 1e-6, Limits(), "fail"),
        ("y = Exp(x)", normal(4, 99) - 14, 8e-8, Limits(), "fail"),
    ],
)
def test_only_what_is_saturated_is_compared_against_its_range(body, x, error, limits, status):
    assert status_of(body, x, lambda y: y + error, limits) == status


@pytest.mark.parametrize(
    ("filler", "returned", "status"),
    [
        (-3.4e38, -65504, "pass"),
        (-3.4e38, -np.inf, "pass"),
        (-np.inf, -65504, "pass"),
        (-1e9, -1e4, "pass"),
        (-1e5, -131008, "pass"),
        (-3.4e38, -5, "fail"),
        (-3.4e38, 65504, "fail"),
        (-3.4e38, np.nan, "fail"),
        (1e5, 65504, "fail"),
    ],
)
@pytest.mark.parametrize("limits", [Limits(), FP16])
def test_clipped_filler_is_filler_while_it_still_masks(filler, returned, status, limits):
    x = np.where(np.arange(8) < 5, normal(2, 8), np.float32(filler))
    assert (
        status_of("y = Identity(x)", x, lambda y: np.where(np.arange(8) < 5, y, returned), limits) == status
    )


def test_one_large_activation_that_saturates_is_no_filler():
    x = normal(2, 8)
    x[0, 0] = -1e5
    assert status_of("y = Identity(x)", x, lambda y: np.maximum(y, -65504), FP16) == "fail"


QUANTIZED = "q = QuantizeLinear(x, s, z)  y = Transpose(q)"


@pytest.mark.parametrize(
    ("change", "limits", "status"),
    [
        (lambda q: q + (np.arange(8) == 0), INT8, "pass"),
        (lambda q: q + (np.arange(8) == 0), Limits(), "fail"),
        (lambda q: q + (np.arange(8) == 0), Limits(atol=0.06), "pass"),
        (lambda q: q * 0 + 128, INT8, "fail"),  # as integers, this is 16 dB
    ],
)
def test_quantized_integers_stand_for_real_values(change, limits, status):
    assert status_of(QUANTIZED, normal(8, 64), change, limits, "uint8", s=0.05, z=np.uint8(128)) == status


def test_a_scale_for_each_channel_is_followed_through_a_transpose():
    scales = {"s": np.float32([1, 0.001, 0.001]), "z": np.zeros(3, np.int8)}
    x, body = normal(8, 3) * scales["s"] * 20, QUANTIZED.replace("Transpose", "Transpose<perm=[1,0]>")
    for row, status in ((0, "fail"), (1, "pass")):
        off = (np.arange(3) == row)[:, None]
        assert status_of(body, x, lambda q, off=off: q + off, Limits(atol=0.01), "int8", **scales) == status


def test_other_integers_stay_exact():
    assert (
        status_of("y = Cast<to=7>(x)", normal(8, 64) * 999, lambda y: y + np.eye(8, 64), INT8, "int64")
        == "fail"
    )


TIED = np.float32([[0, 5, 4.9999, 1], [3, 0, 1, 0]])


@pytest.mark.parametrize("offset", [0, -100])
@pytest.mark.parametrize(
    ("body", "picks", "status"),
    [
        ("y = ArgMax<axis=1, keepdims=0>(x)", [2, 0], "pass"),
        ("y = ArgMax<axis=1, keepdims=0>(x)", [3, 0], "fail"),
        ("y = ArgMax<axis=1, keepdims=0>(x)", [4, 0], "fail"),
        ("i = ArgMin<axis=-1>(x)  y = Squeeze(i)", [0, 3], "pass"),
        ("v, y = TopK(x, k)", [[2, 1], [0, 2]], "pass"),
        ("v, y = TopK(x, k)", [[1, 1], [0, 2]], "fail"),
        ("v, y = TopK(x, k)", [[1, 0], [0, 2]], "fail"),
    ],
)
def test_indices_are_compared_by_the_scores_that_they_pick(body, picks, status, offset):
    assert status_of(body, TIED + offset, lambda _: picks, INT8, "int64", k=np.array([2])) == status


@pytest.mark.parametrize(
    ("inner", "gain", "status"),
    [(np.float16, 1.003, "pass"), (np.float16, 1.05, "fail"), (np.int32, 1.003, "fail")],
)
def test_a_half_result_that_is_only_widened_keeps_its_own_tolerance(inner, gain, status):
    x = (normal(4, 16) * 100).astype(inner)
    model = build("y = Cast<to=1>(x)", f"({np.dtype(inner).name}[4,16] x) => (float[4,16] y)")
    comparator, ref = TensorComparator(Graph(load_model(model)), {"x": x}.get), x.astype(np.float32)
    assert comparator.measure("y", ref * np.float32(gain), ref, Limits()).status == status


@pytest.mark.filterwarnings("error")
def test_comparing_halves_overflows_nothing():
    x = normal(4, 16).astype(np.float16)
    comparator = TensorComparator(
        Graph(load_model(build("y = Neg(x)", "(float16[4,16] x) => (float16[4,16] y)"))), {}.get
    )
    assert comparator.measure("y", x * np.float16(1.002), x, Limits()).status == "pass"
