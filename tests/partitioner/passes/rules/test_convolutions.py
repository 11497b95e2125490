import pytest

from tests.support.models import build
from tests.support.rewriting import forms, results, windows_of

PRODUCT = "Reshape MatMul Add Transpose Reshape"


def model(op, settings, kernel, shape="2,4,7,8", opset=17):
    group = 2 if "group" in settings else 1
    weight = (6, 4 // group, *kernel) if op == "Conv" else (4, 6 // group, *kernel)
    return build(
        f"y = {op}<{settings}>(x, w, b)", f"(float[{shape}] x) => (float[] y)", opset=opset, w=weight, b=(6,)
    )


@pytest.mark.parametrize(
    ("rule", "settings", "kernel", "windows"),
    [
        ("stride_as_channels", "strides=[2,2], pads=[3,3,3,3], group=2", (7, 7), [{(4, 1, 1)}]),
        ("stride_as_channels", 'strides=[3,3], auto_pad="SAME_LOWER"', (3, 3), [{(2, 1, 1)}]),
        ("stride_as_slice", "strides=[4,4], dilations=[2,2]", (2, 2), [{(2, 2, 2)}, {(2, 1, 2)}]),
        ("dilation_as_zeros", "dilations=[2,2], pads=[1,2,0,1], group=2", (3, 3), [{(5, 1, 1)}]),
        ("split_kernel", "strides=[2,2], pads=[2,1,0,3], group=2", (5, 5), [{(3, 2, 1)}, {(1, 2, 1)}]),
        ("split_kernel", "dilations=[9,9], pads=[9,9,9,9]", (3, 3), [{(1, 1, 1)}]),
    ],
)
def test_a_conv_gets_another_kernel_stride_or_dilation(rule, settings, kernel, windows):
    assert list(map(windows_of, results(rule, model("Conv", settings, kernel)))) == windows


@pytest.mark.parametrize(
    ("settings", "kernel", "shape", "found"),
    [
        ("strides=[2,2]", (2, 2), "n,4,4,6", ["Reshape Transpose " * 2 + PRODUCT]),
        ("strides=[1,1]", (1, 1), "2,4,4,6", ["Transpose " + PRODUCT]),
        ("strides=[2,2]", (3, 3), "2,4,5,5", []),
        ("strides=[2,2], pads=[1,1,1,1]", (2, 2), "2,4,4,6", []),
        ("strides=[2,2], group=2", (2, 2), "2,4,4,6", []),
        ("strides=[2,2], dilations=[2,2]", (2, 2), "2,4,4,6", []),
        ("strides=[2,2]", (2, 2), "2,4,h,w", []),
    ],
)
def test_only_patches_that_do_not_overlap_become_a_product(settings, kernel, shape, found):
    assert forms("conv_as_matmul", model("Conv", settings, kernel, shape)) == found


@pytest.mark.parametrize(
    ("settings", "kernel", "shape", "first"),
    [
        ("strides=[2,2]", (2, 2), "n,4,h,w", "Conv DepthToSpace"),
        ("strides=[2,2], pads=[1,1,1,1], group=2", (4, 4), "2,4,3,4", "Conv DepthToSpace Slice Slice"),
        ("strides=[2,2], output_shape=[6,8], dilations=[1,2]", (3, 3), "2,4,3,4", "Conv DepthToSpace Slice"),
        ("dilations=[5,1], pads=[10,1,10,1], group=2", (3, 3), "2,4,11,4", "Conv"),
        ("pads=[3,0,0,0]", (2, 2), "2,4,5,4", "Slice Conv"),
        ("strides=[3], output_padding=[1]", (5,), "n,4,5", "Conv Reshape Transpose Reshape"),
        ('strides=[2], auto_pad="SAME_UPPER"', (5,), "2,4,5", "Conv Reshape Transpose Reshape Slice"),
    ],
)
def test_a_conv_transpose_is_a_conv_of_its_phases(settings, kernel, shape, first):
    assert forms("conv_transpose_as_conv", model("ConvTranspose", settings, kernel, shape))[0] == first


def test_depth_to_space_keeps_groups_apart_only_from_opset_11():
    source = model("ConvTranspose", "strides=[2,2], group=2", (2, 2), opset=10)
    assert not any("DepthToSpace" in ops for ops in forms("conv_transpose_as_conv", source))


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("shape", ["2,4,9", "n,4,length"])
def test_a_line_is_an_image(op, shape):
    source = model(op, "strides=[2], pads=[2,1], dilations=[2]", (2,), shape)
    assert forms("window_as_2d", source) == [f"Reshape {op} Reshape"]


def test_a_weight_that_is_computed_stays_as_it_is():
    source = build("y = Conv<strides=[2]>(x, w)", "(float[2,4,9] x, float[2,4,4] w) => (float[] y)")
    assert forms("stride_as_channels", source) == forms("split_kernel", source) == []
