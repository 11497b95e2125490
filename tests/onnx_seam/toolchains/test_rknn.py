"""Rockchip's backend: on a recorded log, on a stand-in, and with `-m rknn` on the real toolkit."""

import json
import logging
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnx_seam.backends.base import BackendChoice
from onnx_seam.backends.compiler import Compiler
from onnx_seam.chain.compiled import CompiledNote
from onnx_seam.graph.storage.reader import load_model
from onnx_seam.toolchains.rknn import Layer, read_layers
from partitioner import SeamError, partition
from tests.support.availability import need_model
from tests.support.judge import run_plain, sqnr
from tests.support.messages import kinds
from tests.support.models import build, normal, save
from tests.support.networks import samples
from verifier import Chain, verify

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
REAL = str(HERE.parents[2] / ".venv-rknn/bin/python")
# As many channels as rows and columns, so that only the values can show a wrong layout.
BODY = """a = Conv<pads=[1,1,1,1]>(x, k)  b = Gelu(a)  c = Sin(b)
    d = Mul(c, gain)  y = Conv(d, j)  z = Cast<to=10>(d)"""
IO = "(float[1,8,8,8] x, float gain) => (float[1,8,8,8] y, float16[1,8,8,8] z)"
FEED = {"x": normal(1, 8, 8, 8), "gain": np.array(2, np.float32)}


def stand_in(package):
    Path(f"{package}_site/{package}").mkdir(parents=True)
    shutil.copyfile(HERE / "rknn_stand_in.py", f"{package}_site/{package}/api.py")
    return shlex.join(["env", f"PYTHONPATH={Path(f'{package}_site').absolute()}", sys.executable])


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.rknn)])
def toolkit(request):
    python = REAL if request.param == "real" else stand_in("rknn")
    return {"backend": "npu=rknn", "provider": "npu=rk3588", "python": {"npu": python}}


def model():
    return save(build(BODY, IO, opset=20, ir=10, k=(8, 8, 3, 3), j=(8, 8, 1, 1)))


def test_the_table_of_a_recorded_build_is_read():
    layers = read_layers(re.sub(r"\x1b\[[\d;]*m", "", (HERE / "fixtures/rknn_build.log").read_text()))
    assert len(layers) == 15 and layers[6] == Layer("Conv", "FLOAT16", "NPU", 128, "")
    assert layers[9] == Layer("exSwish", "FLOAT16", "NPU", 0, "seam3_/some/long name.Mul_2exswish")
    on_cpu = [layer.op for layer in layers if layer.target == "CPU" and "Operator" not in layer.op]
    assert on_cpu == ["Reshape", "Add", "Reshape", "Exp", "Greater", "ReduceMax"]
    assert read_layers("I rknn building done.") == []


def test_a_new_model_is_lowered_placed_compiled_and_verified(toolkit, caplog):
    caplog.set_level(logging.INFO, "onnx_seam.backends.compiler")
    manifest = partition(model(), compile=True, **toolkit)
    assert [part.device for part in manifest.parts] == ["npu", "cpu", "npu"]
    assert [node.op_type for node in onnx.load("parts/part_1_cpu.onnx").graph.node] == ["Sin"]
    assert len([line for line in caplog.messages if " compile of " in line]) == 3
    assert [each.file for each in manifest.parts[2].compiled] == [
        f"part_2_npu.compiled.{end}" for end in ("rknn", "json")
    ]
    ends = json.loads(Path("parts/part_2_npu.compiled.json").read_text())
    assert [(each["name"], each["dtype"]) for each in ends["outputs"]] == [("y", "float32"), ("z", "float16")]
    result = verify("model.onnx", "parts", python=toolkit["python"])
    assert result.passed and CompiledNote.CANNOT_LOAD in kinds(result.notes)
    for notes in (manifest.notes, result.notes):
        assert any("is not the chip" in note for note in notes) and any("estimates" in note for note in notes)
    (y, z), wanted = Chain("parts", **toolkit).run(None, FEED), run_plain("model.onnx", FEED)
    assert sqnr(y, wanted["y"]) > 35 and z.dtype == np.float16
    assert not [name for name in os.listdir() if name.startswith("check")]


@pytest.mark.parametrize(("chip", "precisions"), [("rk3588", "w8a8,fp16"), ("rv1106", "w8a8")])
def test_a_float_model_becomes_an_int8_build(toolkit, chip, precisions):
    body = "a = Conv<pads=[1,1,1,1]>(x, k)  r = Relu(a)  y = Conv(r, j)"
    save(build(body, "(float[1,8,8,8] x) => (float[1,8,8,8] y)", k=(8, 8, 3, 3), j=(8, 8, 1, 1)))
    options, inputs = toolkit | {"provider": f"npu={chip}"}, samples(1, 8, 8, 8, count=8)
    manifest = partition("model.onnx", precision=f"npu={precisions}", inputs=inputs, compile=True, **options)
    assert [part.device for part in manifest.parts] == ["npu"] and manifest.parts[0].compiled
    assert manifest.precision_shares["npu"]["w8a8"] == 1
    assert (
        sqnr(Chain("parts", **options).run(None, inputs[0])[0], run_plain("model.onnx", inputs[0])["y"]) > 25
    )


def test_a_build_that_raises_moves_the_node_with_the_toolkits_own_words(toolkit):
    body, io = "a = Conv(x, j)  y = NonZero(a)", "(float[1,8,8,8] x) => (int64[4,n] y)"
    save(build(body, io, j=(8, 8, 1, 1)))
    chain = Chain("model.onnx", backend="rknn", provider="rk3588", python=toolkit["python"]["npu"])
    with pytest.raises(SeamError, match=r"NonZero.* need to be constant") as raised:
        chain.run(None, {"x": FEED["x"]})
    assert "Traceback" not in str(raised.value)
    assert [part.device for part in partition("model.onnx", **toolkit).parts] == ["npu", "cpu"]


@pytest.mark.parametrize(
    ("chip", "words"),
    [
        (None, "needs to know the chip"),
        ("npu=rk3855", "Invalid target_platform"),
        ("npu=rv1106", "only integers"),
    ],
)
def test_a_chip_that_cannot_take_the_model_is_named(toolkit, chip, words):
    with pytest.raises(SeamError, match=words):
        partition(model(), **toolkit | {"provider": chip})


def test_a_weight_alone_is_no_failure_and_floats_are_refused_on_an_integer_chip(toolkit):
    """The first would part weights from their Convs. In the second, the table says that the NPU runs it."""
    scales = {"step": 0.1, "zero": np.int8(0)}
    weight = build(
        "y = DequantizeLinear(k, step, zero)", "() => (float[4] y)", k=np.int8([1, 2, 3, 4]), **scales
    )
    floats = build("y = QuantizeLinear(x, step, zero)", "(float[1,3,8,8] x) => (int8[1,3,8,8] y)", **scales)
    compiler = Compiler(BackendChoice("rknn", "rv1106", python=toolkit["python"]["npu"]))
    try:
        assert [compiler.takes(load_model(each)) for each in (weight, floats)] == [True, False]
    finally:
        compiler.stop()


def test_without_the_toolkit_the_way_to_it_is_given(refused):
    assert "make rknn" in refused("partition", model(), "--backend", "npu=rknn", "--provider", "npu=rk3588")


def test_a_board_runs_the_compiled_files_and_nothing_else():
    toolkit, board = {"backend": "npu=rknn", "provider": "npu=rk3588"}, {"npu": stand_in("rknnlite")}
    partition(model(), compile=True, python={"npu": stand_in("rknn")}, **toolkit)
    result = verify("model.onnx", "parts", python=board)
    assert result.passed and [part.is_compiled for part in result.parts] == [True, False, True]
    assert not any("simulator" in note for note in result.notes)
    partition("model.onnx", "plain", ops="npu=Conv")
    with pytest.raises(SeamError, match="runs only compiled files"):
        verify("model.onnx", "plain", python=board, **toolkit)


@pytest.mark.rknn
def test_an_output_that_the_build_folds_away_is_made_on_the_cpu():
    body, io = "y = Conv(x, j)  s = Shape(y)", "(float[1,8,8,8] x) => (float[1,8,8,8] y, int64[4] s)"
    toolkit = {"backend": "npu=rknn", "provider": "npu=rk3588", "python": {"npu": REAL}}
    manifest = partition(save(build(body, io, j=(8, 8, 1, 1))), **toolkit)
    assert [part.device for part in manifest.parts] == ["npu", "cpu"]
    assert verify("model.onnx", "parts", **toolkit).passed


@pytest.mark.rknn
def test_minilm_takes_few_builds_and_parts(caplog):
    caplog.set_level(logging.INFO, "onnx_seam.backends.compiler")
    toolkit = {"backend": "npu=rknn", "provider": "npu=rk3588", "python": {"npu": REAL}}
    shape = dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], (1, 16))
    manifest = partition(need_model("minilm"), shape=shape, rewrite=True, compile=True, **toolkit)
    assert len(manifest.parts) <= 3 and len([line for line in caplog.messages if " compile of " in line]) <= 4
    assert verify(need_model("minilm"), "parts", **toolkit).passed
