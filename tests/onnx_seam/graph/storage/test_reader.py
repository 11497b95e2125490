"""What the reader says of files and objects that are not ONNX models."""

import json
import pickle
import struct
import zipfile
from pathlib import Path

import onnx
import onnxruntime as ort
import pytest
from onnx import helper

from onnx_seam.graph.storage.reader import load_model
from partitioner import SeamError, partition
from tests.support.models import TWO_LAYERS, build, move_out, save
from verifier import Chain, verify


@pytest.fixture(autouse=True)
def source():
    return save(build(TWO_LAYERS))


def as_ort(path):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "saved.ort", 4
    ort.InferenceSession("model.onnx", options)
    Path("saved.ort").rename(path)


def zipped(member):
    def write(path):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(member, b"content")

    return write


def as_safetensors(path):
    header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + bytes(4))


@pytest.mark.parametrize(
    ("write", "named"),
    [
        (as_ort, "ORT format"),
        (zipped("net/data.pkl"), "PyTorch"),
        (lambda path: path.write_bytes(pickle.dumps(0x1950A86A20F9469CFC6C, 2)), "PyTorch"),
        (lambda path: path.write_bytes(b"\x1c\0\0\0TFL3" + bytes(32)), "TensorFlow Lite"),
        (as_safetensors, "safetensors"),
        (lambda path: path.write_bytes(pickle.dumps({"a": 1})), "pickle"),
        (zipped("model.onnx"), "Unpack it"),
    ],
)
def test_a_sound_file_of_another_format_is_named_in_an_error(refused, write, named):
    write(Path("net.bin"))
    for words in (["partition", "net.bin", "--parts", 2], ["verify", "model.onnx", "net.bin"]):
        message = refused(*words)
        assert named in message and "damaged" not in message


def test_a_suffix_names_the_format_only_of_a_file_that_is_not_onnx(refused, source):
    Path("net.pt").write_bytes(b"unknown")
    assert "PyTorch" in refused("partition", "net.pt", "--parts", 2)
    assert len(partition(source.rename("net.pt"), parts=2).parts) == 2


def nested_ifs(depth):
    model = build("a = Neg(x)", "(float[2] x, bool c) => ()")
    graph = model.graph
    for level in range(depth + 1):
        graph.output.append(helper.make_tensor_value_info(f"y{level}", onnx.TensorProto.FLOAT, [2]))
        node = graph.node.add(op_type="If", input=["c"], output=[f"y{level}"])
        if level < depth:
            graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
    return model


@pytest.mark.parametrize("depth", [32, 40, 1500])
def test_a_model_nested_past_the_limit_is_not_called_damaged(source, depth):
    load_model(nested_ifs(31))
    for model in (nested_ifs(depth), save(nested_ifs(min(depth, 400)))):
        with pytest.raises(SeamError, match="nest more than 100 deep") as caught:
            partition(model, cuts="a")
        assert "damaged" not in str(caught.value)
        with pytest.raises(SeamError, match="nest more than 100 deep"):
            verify(source, model)


@pytest.mark.parametrize("model", [onnx.ModelProto(), onnx.ModelProto(ir_version=9), nested_ifs(32)])
def test_a_model_in_memory_is_not_called_by_the_name_of_a_temporary_file(model):
    with pytest.raises(SeamError, match="the ModelProto") as caught:
        partition(model, parts=1)
    assert "model.onnx" not in str(caught.value)


@pytest.mark.parametrize("parts", [None, "", 3, b"parts", ["part_0.onnx", "part_1.onnx"]])
def test_parts_that_are_no_path_or_model_are_an_error(source, parts):
    for call in (lambda: verify(source, parts), lambda: Chain(parts)):
        with pytest.raises(SeamError, match="neither a path nor a model"):
            call()


def test_a_part_in_memory_without_its_data_is_an_error(source):
    part = build(TWO_LAYERS)
    move_out(part.graph.initializer[0], "weights.bin")
    with pytest.raises(SeamError, match="refers to external data"):
        verify(source, part)
