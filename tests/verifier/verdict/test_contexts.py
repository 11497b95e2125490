"""What is said of a compiled context, whose nodes and precision cannot be seen."""

from pathlib import Path

import pytest
from onnxruntime import quantization

from partitioner import SeamError
from tests.support.calibration import Feeds
from tests.support.hexagon import npu_session
from tests.support.messages import facts, kinds
from tests.support.models import build, normal, save
from verifier import Chain, verify
from verifier.api.verify import SetupNote
from verifier.verdict.structure import Change

pytestmark = pytest.mark.slow

QNN = "QNN:soc_model=43"
SAMPLES = [{"x": normal(1, 4, 6, 6, seed=seed)} for seed in range(2)]


def compiled(name):
    body = "a = Conv(x, k)  b = Tanh(a)  y = Concat<axis=1>(b, a)"
    save(build(body, "(float[1,4,6,6] x) => (float[1,6,6,6] y)", k=(3, 4, 1, 1)), "float.onnx")
    quantization.quantize_static("float.onnx", "int8.onnx", Feeds(SAMPLES))
    Path("compiled").mkdir()
    entries = {"ep.context_enable": "1", "ep.context_embed_mode": "0"}
    npu_session(name, entries | {"ep.context_file_path": "compiled/model.onnx"})
    return "compiled"


@pytest.mark.parametrize(
    ("source", "origin", "preset"),
    [
        ("float.onnx", "int8.onnx", "int8"),
        ("int8.onnx", "int8.onnx", "int8"),
        ("float.onnx", "float.onnx", "fp16"),
    ],
)
def test_a_context_is_one_change_and_is_not_said_to_be_in_float16(source, origin, preset):
    result = verify(source, compiled(origin), provider=QNN, inputs=SAMPLES)
    assert result.verdict != "fail" and facts(result.notes, SetupNote.PRESET)["preset"] == preset
    assert kinds(change.message for change in result.changes) == [Change.COMPILED]
    assert not any("float16" in message for message in (*result.notes, *result.warnings))
    assert verify(source, "compiled", provider=QNN, inputs=SAMPLES, min_sqnr=25).passed


def test_a_context_without_its_provider_names_that_and_blames_no_node_or_input():
    blame = verify("float.onnx", compiled("int8.onnx")).blame
    assert blame.node is None and "only on the provider QNN" in blame.reason
    with pytest.raises(SeamError, match="provider='QNN'") as caught:
        Chain("compiled").run(None, SAMPLES[0])
    assert "inputs" not in str(caught.value)
