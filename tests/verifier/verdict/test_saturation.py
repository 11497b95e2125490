"""A CPU that saturates sums of uint8 x int8 products is named, where that may explain a poor result."""

import numpy as np
import pytest

from tests.support.judge import run_plain
from tests.support.messages import kinds
from tests.support.models import build
from verifier import verify
from verifier.verdict import decision
from verifier.verdict.warnings import CauseWarning

IO = "(float[1,16] x) => (float[1,16] y)"
SAMPLE = [{"x": np.full((1, 16), 255, np.float32)}]


def source(weight):
    return build("y = MatMul(x, w)", IO, w=np.full((16, 16), weight, np.float32))


def quantized(weight, values=np.uint8):
    body = "q = QuantizeLinear(x, s, z)  p = MatMulInteger(q, w, z)  y = Cast<to=1>(p)"
    return build(body, IO, s=1.0, z=values(0), w=np.full((16, 16), weight))


def is_warned(whole, part):
    result = verify(whole, part, config="int8", inputs=SAMPLE)
    return CauseWarning.SATURATION in kinds(result.warnings)


def test_the_warning_follows_what_this_cpu_does():
    part = quantized(np.int8(127))
    saturates = run_plain(part, SAMPLE[0])["y"][0, 0] != 16 * 255 * 127
    assert is_warned(source(127), part) == saturates


@pytest.mark.parametrize("saturates", [True, False])
@pytest.mark.parametrize(
    ("whole", "part", "is_exposed"),
    [
        pytest.param(source(10), quantized(np.int8(127)), True, id="wide weights"),
        pytest.param(source(10), quantized(np.int8(-128)), True, id="wide negative weights"),
        pytest.param(source(10), quantized(np.int8(64)), False, id="seven bits"),
        pytest.param(source(10), quantized(np.uint8(127)), False, id="unsigned weights"),
        pytest.param(source(10), quantized(np.int8(127), np.int8), False, id="signed values"),
        pytest.param(source(65), quantized(np.int8(65)), False, id="an accurate result"),
        pytest.param(quantized(np.int8(-99)), quantized(np.int8(127)), False, id="a quantised source"),
    ],
)
def test_only_parts_that_it_could_explain_are_warned_of(monkeypatch, whole, part, is_exposed, saturates):
    monkeypatch.setattr(decision, "_backend_saturates", lambda job, choice: saturates)
    assert is_warned(whole, part) == (is_exposed and saturates)


def test_a_failure_is_warned_of_however_small_its_error(monkeypatch):
    monkeypatch.setattr(decision, "_backend_saturates", lambda job, choice: True)
    result = verify(source(66), quantized(np.int8(65)), min_sqnr=50, inputs=SAMPLE)
    assert any(each.kind is CauseWarning.SATURATION and "reduce_range" in each for each in result.warnings)


@pytest.mark.parametrize(
    ("product", "channels", "is_exposed"),
    [
        ("QLinearConv(q, s, z, w, s, zw, s, z)", 4, True),
        ("QLinearConv<group=4>(q, s, z, w, s, zw, s, z)", 1, False),
        ("ConvInteger(q, w, z)", 4, False),
    ],
)
def test_a_convolution_with_an_exact_kernel_is_not_warned_of(monkeypatch, product, channels, is_exposed):
    monkeypatch.setattr(decision, "_backend_saturates", lambda job, choice: True)
    io = "(float[1,4,2,2] x) => (float[1,4,2,2] y)"
    body = f"q = QuantizeLinear(x, s, z)  p = {product}  y = Cast<to=1>(p)"
    weights = {"s": 1.0, "z": np.uint8(0), "zw": np.int8(0), "w": np.full((4, channels, 1, 1), 127, np.int8)}
    result = verify(build("y = Neg(x)", io), build(body, io, **weights), config="int8")
    assert result.verdict == "fail" and not result.problems
    assert (CauseWarning.SATURATION in kinds(result.warnings)) == is_exposed
