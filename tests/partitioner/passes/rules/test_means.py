import numpy as np
import pytest

from tests.support.models import build, noise
from tests.support.rewriting import forms, plan_of, rewrite

POOLED = "(float[2,3,4,5] x) => (float[2,3,1,1] y)"


@pytest.mark.parametrize("axes", [[2, 3], [-1, -2]])
def test_a_mean_over_the_image_becomes_either_pool(axes):
    model = build("y = ReduceMean(x, axes)", POOLED, axes=axes)
    assert forms("mean_as_pool", model) == ["GlobalAveragePool", "AveragePool"]


@pytest.mark.parametrize(
    ("settings", "before", "after"),
    [
        ("axes=[1,2], keepdims=0", "2,4,5,3", "2,3"),  # as TensorFlow has it
        ("axes=[-1]", "2,5,8", "2,5,1"),
        ("axes=[1], keepdims=0", "2,5,8", "2,8"),
        ("axes=[0,2]", "2,5,8", "1,5,1"),
        ("keepdims=1", "2,5", "1,1"),
    ],
)
def test_other_axes_are_moved_to_where_a_pool_works(settings, before, after):
    model = build(f"y = ReduceMean<{settings}>(x)", f"(float[{before}] x) => (float[{after}] y)", opset=13)
    found = forms("mean_as_pool", model)
    assert len(found) == 2 and all("AveragePool" in ops and "ReduceMean" not in ops for ops in found)


def test_an_open_size_allows_only_the_global_pool():
    model = build("y = ReduceMean(x, axes)", "(float[n,3,h,w] x) => (float[n,3,1,1] y)", axes=[2, 3])
    assert forms("mean_as_pool", model) == ["GlobalAveragePool"]


def test_a_mean_over_no_axes_is_no_pool():
    assert forms("mean_as_pool", build("y = ReduceMean<noop_with_empty_axes=1>(x)")) == []


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("pool", ["GlobalAveragePool", "AveragePool<kernel_shape=[4,5]>"])
def test_a_pool_over_the_whole_image_becomes_a_mean(pool, opset):
    assert forms("pool_as_mean", build(f"y = {pool}(x)", POOLED, opset=opset)) == ["ReduceMean"]


@pytest.mark.parametrize(
    "settings", ["kernel_shape=[3,5], strides=[3,5]", "kernel_shape=[4,5], pads=[1,0,0,0], strides=[4,5]"]
)
def test_a_pool_that_misses_a_row_is_no_mean(settings):
    model = build(f"y = AveragePool<{settings}>(x)", POOLED)
    assert forms("pool_as_mean", model) == forms("mean_as_pool", model) == []


@pytest.mark.parametrize(
    ("node", "pools"),
    [
        ("ReduceMean<axes=[-1]>(some)", 1),
        ("LayerNormalization(some, gain)", 2),
        ("ReduceMean<axes=[0]>(some)", 0),
    ],
)
def test_a_mean_of_filtered_rows_runs_when_none_is_left(node, pools):
    io = "(float[5,4] x, bool[5] wanted) => (float[] y)"
    model = build(f"some = Compress<axis=0>(x, wanted)  y = {node}", io, opset=17, gain=(4,))
    feeds = {"x": noise("x", (5, 4)), "wanted": np.zeros(5, bool)}
    manifest = rewrite(
        model, "Compress GlobalAveragePool Reshape Transpose Add Sub Mul Div Sqrt", feeds=feeds
    )
    assert " ".join(plan_of(manifest)).count("GlobalAveragePool") == pools


def test_a_feature_map_of_any_size_is_pooled():
    body = "c = Conv(x, w)  r = Relu(c)  y = ReduceMean(r, axes)"
    model = build(body, "(float[n,3,4,width] x) => (float[n,2,1,1] y)", w=(2, 3, 1, 1), axes=[2, 3])
    assert forms("mean_as_pool", model) == ["Conv Relu GlobalAveragePool"]


def test_a_mean_for_each_token_of_a_batch_is_a_product_and_no_pool():
    model = build("y = ReduceMean(x, axes)", "(float[n,tokens,6] x) => (float[n,tokens,1] y)", axes=[-1])
    assert (forms("mean_as_pool", model), forms("mean_as_matmul", model)) == ([], ["MatMul Mul"])


def test_a_product_does_not_round_the_mean_of_a_long_constant_row():
    model = build("y = ReduceMean(x, axes)", "(float[n,tokens,384] x) => (float[n,tokens,1] y)", axes=[-1])
    feeds = {"x": np.float32([[[1], [41], [-4096]]]).repeat(384, 2)}
    assert forms("mean_as_matmul", model, feeds, tolerance=0)
