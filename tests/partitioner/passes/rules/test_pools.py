import pytest

from tests.support.models import build
from tests.support.rewriting import forms, results, windows_of


def model(node, shape="2,3,12,12"):
    return build(f"y = {node}(x)", f"(float[{shape}] x) => (float[] y)")


@pytest.mark.parametrize(
    ("node", "smallest"),
    [
        ("MaxPool<kernel_shape=[13,13], pads=[6,6,6,6]>", {(2, 1, 1)}),
        ("MaxPool<kernel_shape=[5,5], strides=[3,3], ceil_mode=1>", {(2, 1, 1), (2, 3, 1)}),
        ("AveragePool<kernel_shape=[8,8], strides=[4,4]>", {(2, 2, 1), (2, 1, 1)}),
        ("GlobalAveragePool", {(3, 3, 1), (2, 2, 1), (2, 1, 1)}),
        ("GlobalMaxPool", {(2, 2, 1), (2, 1, 1)}),
    ],
)
def test_a_large_pool_is_a_chain_of_small_ones(node, smallest):
    assert windows_of(results("pool_as_chain", model(node))[-1]) == smallest


@pytest.mark.parametrize(
    ("node", "shape"),
    [
        ("AveragePool<kernel_shape=[11,11]>", "2,3,12,12"),  # stages that overlap would weigh the middle more
        ("AveragePool<kernel_shape=[8,8], strides=[8,8], pads=[1,1,1,1]>", "2,3,12,12"),
        ("MaxPool<kernel_shape=[4,4], dilations=[2,2]>", "2,3,12,12"),
        ("MaxPool<kernel_shape=[4,4], strides=[4,4]>", "2,3,3,3"),  # onnxruntime pools what there is
        ("MaxPool<kernel_shape=[4,4], strides=[4,4]>", "2,3,h,w"),
    ],
)
def test_a_pool_that_no_chain_repeats_stays(node, shape):
    assert forms("pool_as_chain", model(node, shape)) == []


def test_a_pool_whose_indices_are_read_stays():
    source = build(
        "z, y = MaxPool<kernel_shape=[4,4], strides=[2,2]>(x)", "(float[2,3,8,8] x) => (int64[] y)"
    )
    assert forms("pool_as_chain", source) == forms("stride_as_slice", source) == []


@pytest.mark.parametrize(("counts", "found"), [(1, ["Conv"]), (0, [])])
def test_an_average_is_a_conv_if_it_counts_its_padding(counts, found):
    node = f"AveragePool<kernel_shape=[7,7], pads=[3,3,3,3], count_include_pad={counts}>"
    assert forms("pool_as_conv", model(node)) == found
