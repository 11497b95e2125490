import numpy as np
import pytest

from onnx_seam.graph.encoding import encoding_of_tensor
from partitioner import partition
from tests.support.judge import run_plain
from tests.support.models import build, change_weight, noise, save
from tests.support.rewriting import typed
from verifier import verify

BY_ROW = (
    "a = Abs(x)  m = ReduceMax<axes=[1], keepdims=0>(a)  s = Div(m, top)  q = QuantizeLinear<axis=0>(x, s)  "
)
TRANSPOSED = BY_ROW + "t = Transpose<perm=[1,0]>(q)  "


def test_a_computed_scale_for_each_row_follows_its_axis_through_a_transpose():
    model = build(TRANSPOSED, "(float[3,5] x) => (uint8[5,3] t, float[3] s)", opset=17, top=255.0)
    x = np.abs(noise("x", (3, 5))) * np.float32([[1], [10], [100]])
    values = run_plain(model, {"x": x})
    real = encoding_of_tensor(typed(model).graph, "t", values["t"], values.__getitem__).decoded(values["t"])
    assert np.all(np.abs(real - x.T) <= values["s"] * 0.501)


@pytest.mark.parametrize(
    "moved",
    [
        TRANSPOSED + "y = DequantizeLinear<axis=1>(t, s)",
        BY_ROW + "t = Flatten<axis=0>(q)  y = Cast<to=1>(t)",
        BY_ROW + "t = Transpose(q)  y = DequantizeLinear<axis=1>(t, s)",
    ],
)
def test_a_wrong_part_fails_wherever_its_computed_scales_have_gone(moved):
    partition(save(build(moved, "(float[3,5] x) => (float[] y)", opset=17, top=255.0)), cuts="t")
    change_weight("parts/part_0.onnx", "top", lambda top: top / 2)
    assert not verify("model.onnx", "parts").passed
