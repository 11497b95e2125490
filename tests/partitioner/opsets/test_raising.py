import numpy as np
import pytest

from partitioner.opsets.raising import raise_opset
from partitioner.opsets.steps import OpsetError
from tests.support.models import build, noise
from tests.support.rewriting import assert_same_values, ops_of, rewrite, rules_of, typed

CUBES = "(float[2,3,4] x) => (float[2,3,4] y)"


def at_opset(model, opset):
    result = type(model).FromString(model.SerializeToString())
    replaced = raise_opset(result, opset, typed(model).types)
    assert result.opset_import[0].version == opset
    assert_same_values(model, result, tolerance=1e-6)
    return result, replaced


def test_only_the_nodes_that_are_spelled_differently_change():
    model = build("a = Relu(x)  m = ReduceMean<axes=[1]>(a)  y = Sub(a, m)", CUBES, opset=11)
    result, replaced = at_opset(model, 20)
    assert list(replaced) == ["m"]
    assert [result.graph.node[at] for at in (0, -1)] == [model.graph.node[at] for at in (0, -1)]
    assert result.graph.node[-2].name == "ReduceMean_m"


def test_a_softmax_that_spanned_two_axes_still_does():
    result, _ = at_opset(build("y = Softmax<axis=1>(x)", CUBES, opset=11), 17)
    assert "Reshape" in ops_of(result)


def test_a_body_is_converted_too():
    body = (
        "y = If(on) <then_branch = a () => (float[2,3,4] t) { m = ReduceMax<axes=[1]>(x)  t = Sub(x, m) }, "
        "else_branch = b () => (float[2,3,4] e) { e = Neg(x) }>"
    )
    assert list(at_opset(build(body, CUBES, opset=13, on=True), 20)[1]) == ["y"]


def test_an_op_of_another_domain_is_passed_over():
    model = build(
        "g = com.microsoft.Gelu(x)  y = Softmax<axis=2>(g)", CUBES, opset=11, domains={"com.microsoft": 1}
    )
    assert ops_of(at_opset(model, 17)[0]) == "Gelu Softmax"


def test_a_function_that_would_have_to_change_is_a_refusal():
    function = '<domain: "my", opset_import: ["": 13]> Mean(a) => (b) { b = ReduceMean<axes=[1]>(a) }'
    model = build("m = my.Mean(x)  y = Sub(x, m)", CUBES, opset=13, domains={"my": 1}, functions=function)
    with pytest.raises(OpsetError, match="'Mean'"):
        raise_opset(model, 18, typed(model).types)


def test_a_mode_that_the_new_opset_lacks_is_refused():
    body = 'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, none, s)'
    model = build(
        body, "(float[2,4] x) => (float[4,8] y)", opset=11, none=np.zeros(0, np.float32), s=[2.0, 2.0]
    )
    with pytest.raises(OpsetError, match=r"^Resize"):
        raise_opset(model, 20, {})


@pytest.mark.parametrize(
    ("body", "old", "new"),
    [
        ("y = GroupNormalization<num_groups=1>(x, one, one)", 18, 21),
        ("y = RandomNormalLike(x)", 18, 22),
        ("y = Relu(x)", 5, 13),
        ("d, kept = Dropout(x)  y = Mul(d, kept)", 9, 13),
    ],
)
def test_a_step_that_no_test_vouches_for_is_refused(body, old, new):
    with pytest.raises(OpsetError, match="changes in opset"):
        raise_opset(build(body, CUBES, opset=old, one=[1.0]), new, {})


def test_an_attribute_that_a_function_is_given_is_not_taken_for_its_default():
    function = '<domain: "my", opset_import: ["": 13]> Mean<over>(a) => (b) '
    function += "{ b = ReduceMean<axes: ints = @over>(a) }"
    model = build("y = my.Mean<over=[1]>(x)", CUBES, opset=13, domains={"my": 1}, functions=function)
    with pytest.raises(OpsetError, match="a caller sets"):
        raise_opset(model, 18, {})


def test_scales_that_a_caller_may_override_may_shrink():
    model = build("y = Resize(x, s)", "(float[7,9] x, float[2] s) => (float[?,?] y)", opset=10, s=[2.0, 2.0])
    result, _ = at_opset(model, 13)
    assert_same_values(model, result, {"x": noise("x", (7, 9)), "s": np.float32([0.6, 0.4])}, tolerance=0)


def test_a_rewrite_keeps_the_pixels_of_a_resize_that_only_large_images_shrink():
    body = """g = HardSigmoid<alpha=0.16666667>(x)  h = Mul(x, g)
        s = Shape(h)  f = Cast<to=1>(s)  by = Div(fitted, f)  y = Resize(h, by)"""
    model = build(body, "(float[1,1,H,W] x) => (float[1,1,?,?] y)", opset=10, fitted=[1.0, 1.0, 300.0, 300.0])
    manifest = rewrite(
        model, "HardSwish Shape Cast Div Resize Min Max", feeds={"x": noise("x", (1, 1, 700, 90))}
    )
    assert "raise_opset" in rules_of(manifest)
