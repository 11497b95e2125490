import numpy as np
import pytest

from tests.support.models import build
from tests.support.rewriting import forms, plan_of, rewrite

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
HARD = 'activations=["HardSigmoid", "Relu", "LeakyRelu"], activation_alpha=[0.3, 0.2]'


def model(op, settings="", operands="", steps=3, lengths=(3, 3), opset=14):
    count, rows = 1 + ("bidirectional" in settings), 3 * GATES[op]
    outputs = ["y", "last", "cell"][: 2 + (op == "LSTM")]
    body = f"{', '.join(outputs)} = {op}<hidden_size=3 {settings and ','} {settings}>(x, w, r{operands})"
    results = ", ".join(f"float[] {name}" for name in outputs)
    io = f"(float[{steps},2,4] x, float[{count},2,3] h, float[{count},2,3] c) => ({results})"
    weights = {"w": (count, rows, 4), "r": (count, rows, 3), "b": (count, 2 * rows), "p": (count, 9)}
    return build(body, io, opset=opset, lengths=np.int32(lengths), **weights)


@pytest.mark.parametrize(
    ("op", "settings", "operands"),
    [
        ("RNN", 'direction="reverse", activations=["Relu"], clip=2.0', ", b, , h"),
        ("GRU", "", ""),
        ("GRU", 'direction="bidirectional", clip=0.7', ", b, lengths, h"),
        ("GRU", "linear_before_reset=1", ", b"),
        ("GRU", 'linear_before_reset=1, direction="reverse"', ", b, , h"),
        ("LSTM", 'direction="bidirectional", clip=0.7', ", b, lengths, h, c, p"),
        ("LSTM", "input_forget=1", ", b, , , c"),
        ("LSTM", HARD, ", , , h"),
    ],
)
def test_every_kind_of_cell_is_unrolled(op, settings, operands):
    (found,) = forms("unroll_recurrence", model(op, settings, operands))
    assert op not in found


@pytest.mark.parametrize(
    "changed",
    [
        {"steps": "length"},
        {"steps": 65},
        {"operands": ", b, lengths", "lengths": (3, 2)},
        {"settings": 'activations=["ScaledTanh", "Tanh"], activation_alpha=[0.5], activation_beta=[0.5]'},
    ],
)
def test_a_long_or_uneven_sequence_and_an_unknown_activation_stay(changed):
    assert forms("unroll_recurrence", model("GRU", **changed)) == []


def test_a_device_that_lacks_the_op_gets_the_whole_model():
    source = model("LSTM", "", ", b, , h, c", opset=9)
    (part,) = plan_of(rewrite(source, "MatMul Add Mul Sigmoid Tanh Slice Concat Reshape"))
    assert part.startswith("npu: MatMul")
