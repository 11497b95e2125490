import numpy as np
import pytest

from partitioner.passes.opsets import OpsetError, raise_opset
from tests.support.models import build
from tests.support.rewriting import assert_same_values, ops_of, typed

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


def test_the_converters_refusal_is_given_without_its_source_code():
    body = 'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, none, s)'
    model = build(
        body, "(float[2,4] x) => (float[4,8] y)", opset=11, none=np.zeros(0, np.float32), s=[2.0, 2.0]
    )
    with pytest.raises(OpsetError, match=r"^Resize"):
        raise_opset(model, 20, {})
