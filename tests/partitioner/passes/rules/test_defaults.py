import pytest

from tests.support.models import build
from tests.support.rewriting import results

LSTM = 'y, h = LSTM<hidden_size=2, direction="{}", activations={}>(x, w, w)'
USUAL = '"Sigmoid", "Tanh", "Tanh"'


@pytest.mark.parametrize(
    ("body", "weight", "left"),
    [
        (LSTM.format("forward", f"[{USUAL}]"), (1, 8, 2), {"hidden_size"}),
        (LSTM.format("bidirectional", f"[{USUAL}, {USUAL}]"), (2, 8, 2), {"hidden_size", "direction"}),
        (LSTM.format("forward", '["Tanh", "Tanh", "Sigmoid"]'), (1, 8, 2), {"hidden_size", "activations"}),
        ("y = Conv<group=1, strides=[1], dilations=[1], pads=[0,1]>(x, w)", (2, 3, 1), {"pads"}),
        ("y = LeakyRelu<alpha=0.01>(x)", (), set()),
    ],
)
def test_only_the_attributes_that_differ_from_their_default_stay(body, weight, left):
    (result,) = results(
        "drop_default_attributes", build(body, "(float[4,3,2] x) => (float[] y)", w=weight), tolerance=0
    )
    assert {item.name for item in result.graph.node[0].attribute} == left


@pytest.mark.parametrize(("opset", "count"), [(11, 1), (13, 0)])
def test_the_default_is_that_of_the_models_opset(opset, count):
    model = build("y = Softmax<axis=1>(x)", "(float[4,3,2] x) => (float[] y)", opset=opset)
    assert len(results("drop_default_attributes", model, tolerance=0)) == count
