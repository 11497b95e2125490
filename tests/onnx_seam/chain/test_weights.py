"""Each part carries the weights that it needs, however the source stores them."""

import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from partitioner import partition
from tests.support.judge import assert_chain_equals_source, float_feeds, run_plain, split, views
from tests.support.models import TWO_LAYERS, build, move_out, noise, save, snapshot
from verifier import Chain, verify

WIDE = {"w1": (4, 128), "w2": (128, 4)}


def test_a_tied_weight_is_copied_to_its_readers_and_reported():
    model = build("c0 = MatMul(x, tied)  c1 = Tanh(c0)  y = Gemm<transB=1>(c1, tied)", tied=(4, 4))
    assert [part.weights for part in split(model, ["c0", "c1"])] == [{"tied"}, set(), {"tied"}]
    assert [part.duplicated_bytes for part in partition(model, cuts="c0,c1", dry_run=True).parts] == [
        0,
        0,
        64,
    ]


def test_a_constant_node_is_copied_and_does_not_cross():
    parts = split(
        build("k = Constant<value_floats=[1.0, 2.0, 3.0, 4.0]>()  cut = Mul(x, k)  y = Add(cut, k)"), ["cut"]
    )
    assert [part.ops for part in parts] == [["Constant", "Mul"], ["Constant", "Add"]]


def test_what_prepares_a_weight_is_copied_unless_the_user_cuts_there():
    model = build("t = Transpose(w1)  cut = MatMul(x, t)  y = MatMul(cut, t)")
    assert [part.ops for part in split(model, ["cut"])] == [["Transpose", "MatMul"]] * 2
    assert [part.ops for part in split(model, ["t", "cut"])] == [["Transpose"], ["MatMul"], ["MatMul"]]


def test_ir3_parts_list_their_initializers_as_inputs():
    model = build(TWO_LAYERS, "(float[2,4] x, float[4,4] w1, float[4,4] w2) => (float[2,4] y)", opset=8, ir=3)
    assert [set(part.inputs) for part in split(model, ["cut"])] == [{"x", "w1"}, {"cut", "w2"}]


def test_a_default_can_be_overridden_in_every_part():
    model = build(
        "cut = Mul(x, gain)  y = Add(cut, gain)", "(float[2,4] x, float[4] gain) => (float[2,4] y)", gain=(4,)
    )
    for part in split(model, ["cut"]):
        assert "gain" in part.inputs and "gain" in part.weights
    feeds = {"x": noise("x", (2, 4)), "gain": np.full(4, 5, "f")}
    assert_chain_equals_source(model, "parts", feeds)
    assert verify(model, "parts", inputs=[feeds]).verdict == "exact"


def test_a_sparse_initializer_stays_sparse():
    model = build("cut = Tanh(x)  y = MatMul(cut, sparse)")
    values, places = (
        numpy_helper.from_array(noise("s", 3), "sparse"),
        numpy_helper.from_array(np.array([1, 4, 14])),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [4, 4]))
    _, last = split(model, ["cut"])
    assert (set(last.inputs), len(last.proto.graph.sparse_initializer)) == ({"cut"}, 1)
    assert verify(model, "parts", backend="reference").passed


@pytest.mark.parametrize(
    "locations", [("weights.bin", "weights.bin"), ("data/first/w.bin", "data/second/w.bin")]
)
def test_parts_of_an_external_model_stand_alone(locations):
    model = build(TWO_LAYERS, **WIDE)
    feeds = float_feeds(model)
    expected = run_plain(model, feeds)["y"]
    for tensor, location in zip(model.graph.initializer, locations, strict=True):
        move_out(tensor, location, "source")
    source = save(model, "source/model.onnx")
    before = snapshot("source")
    split(source, ["cut"])
    assert snapshot("source") == before
    shutil.rmtree("source")
    shutil.move("parts", "moved")
    assert {"part_0.onnx.data", "part_1.onnx.data"} < snapshot("moved").keys()
    np.testing.assert_array_equal(
        run_plain("moved/part_1.onnx", run_plain("moved/part_0.onnx", feeds))["y"], expected
    )


def test_an_external_shape_tensor_is_inlined():
    model = build(
        "cut = Reshape(x, target)  y = Tanh(cut)", "(float[2,4] x) => (float[4,2] y)", target=[4, 2]
    )
    move_out(model.graph.initializer[0], "weights.bin")
    split(model, ["cut"], plain=False)
    assert run_plain("parts/part_0.onnx", {"x": noise("x", (2, 4))})["cut"].shape == (4, 2)


def test_a_split_into_hundreds_keeps_its_sizes_readable():
    names = [f"p{i}" for i in range(200)]
    body = f"{', '.join(names)} = Split<axis=1>(x, sizes)  y = Add(p0, p199)"
    split(build(body, "(float[2,200] x) => (float[2,1] y)", sizes=[1] * 200), ["p0"])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.int8, np.int64])
def test_large_weights_in_typed_fields_survive(dtype):
    table = (noise("t", (300, 300)) * 100).astype(dtype)
    model = build(
        "rows = Gather(table, at)  cut = Cast<to=1>(rows)  y = Neg(cut)", "(int64[2] at) => (float[2,300] y)"
    )
    kind = helper.np_dtype_to_tensor_dtype(table.dtype)
    model.graph.initializer.append(helper.make_tensor("table", kind, table.shape, table.ravel()))
    first, _ = split(model, ["cut"], feeds={"at": np.array([0, 299])})
    np.testing.assert_array_equal(numpy_helper.to_array(first.proto.graph.initializer[0]), table)


def test_large_weights_in_constants_bodies_and_functions_survive():
    def constant(name):
        return f"{name} = Constant<value = float[600] {{{', '.join(map(str, noise(name, 600)))}}}>()"

    functions = (
        f'<domain: "local", opset_import: ["": 18]> Shift (p) => (q) {{ {constant("k")}  q = Add(p, k) }}'
    )
    body = f"""{constant("c")}  cut = Mul(x, c)  s = local.Shift(cut)
        y = If(flag) <then_branch = t () => (float[600] p) {{ {constant("d")}  p = Add(s, d) }},
                      else_branch = e () => (float[600] q) {{ q = Neg(s) }}>"""
    model = build(
        body, "(float[600] x, bool flag) => (float[600] y)", domains={"local": 1}, functions=functions
    )
    split(model, ["cut"], feeds={"x": noise("x", 600), "flag": np.array(True)})
    assert set(snapshot("parts")) == {"manifest.json", "part_0.onnx", "part_1.onnx"}


@pytest.mark.parametrize("padding", range(1, 5))
def test_a_sum_over_a_weight_is_exact_wherever_the_weight_lies_in_its_file(padding):
    model = build("cut = Tanh(x)  norm = ReduceSum(big)  y = Mul(cut, norm)", big=(1003,))
    model.graph.node[0].doc_string = "." * padding
    split(model, ["cut"])


def test_a_quantization_annotation_travels_with_the_weights_that_it_names():
    model = build(TWO_LAYERS, scale=0.01, zero=np.uint8(128))
    note = model.graph.quantization_annotation.add(tensor_name="cut")
    note.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="scale")
    note.quant_parameter_tensor_names.add(key="ZERO_POINT_TENSOR", value="zero")
    for part in split(model, ["cut"]):
        assert list(part.proto.graph.quantization_annotation) == [note]
        assert {"scale", "zero"} <= part.weights


def test_a_data_file_appears_when_protobufs_limit_forces_one(monkeypatch):
    monkeypatch.setattr("onnx_seam.graph.storage.writer.PROTOBUF_LIMIT", 5000)
    split(build(TWO_LAYERS, "(float[2,4] x) => (float[2,16] y)", w1=(4, 128), w2=(128, 16)), ["cut"])
    assert set(snapshot("parts")) == {"manifest.json", "part_0.onnx", "part_1.onnx", "part_1.onnx.data"}


def test_a_model_proto_over_protobufs_limit_is_accepted(monkeypatch):
    monkeypatch.setattr("onnx_seam.graph.storage.reader.PROTOBUF_LIMIT", 1000)
    model = build(TWO_LAYERS, **WIDE)
    before = model.SerializeToString()
    partition(model, "parts", cuts="cut")
    assert model.SerializeToString() == before
    feeds = float_feeds(model)
    np.testing.assert_array_equal(Chain("parts").run(None, feeds)[0], run_plain(model, feeds)["y"])


def test_a_part_is_the_bytes_that_onnx_itself_would_write():
    model = build(TWO_LAYERS, **WIDE)
    model.graph.initializer[0].doc_string = "after the data"
    partition(model, "parts", cuts="cut")
    assert views()[0].proto.graph.initializer[0].data_location == TensorProto.DEFAULT
    proto = onnx.load("parts/part_0.onnx", load_external_data=False)
    assert proto.SerializeToString() == snapshot("parts")["part_0.onnx"]
