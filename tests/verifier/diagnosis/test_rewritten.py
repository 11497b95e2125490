"""Blame and `--layers` on parts that `--rewrite` made, paired through the manifest's record."""

import json
from pathlib import Path

import numpy as np
import pytest

from partitioner import merge, partition
from tests.support.judge import views
from tests.support.models import build, change_weight, normal, save
from verifier import verify

TIED = "e = Gather(w, ids)  h = HardSwish(e)  t = Transpose(w)  y = MatMul(h, t)"


@pytest.fixture
def decomposed():
    body = "a = MatMul(x, w1)  n = LayerNormalization(a, g, b)  h = HardSwish(n)  y = MatMul(h, w2)"
    ops = "npu=MatMul,ReduceMean,Sub,Mul,Add,Sqrt,Div,Clip"
    return partition(save(build(body, g=(4,), b=(4,))), ops=ops, rewrite=True).parts[0].file


@pytest.fixture
def sharded():
    model = build(TIED, "(int64[8] ids) => (float[8,250] y)", w=(250, 32))
    return [part.file for part in partition(save(model), max_size=14_000, rewrite=True).parts]


def layers():
    table = verify("model.onnx", "parts", layers=True).to_frame("layers")
    return table.sort_values("depth")


def test_the_pieces_of_an_op_are_one_layer(decomposed):
    assert list(layers().node) == ["MatMul_a", "LayerNormalization_n", "HardSwish_h", "MatMul_y"]


def test_shards_in_several_parts_are_one_layer(sharded):
    table = layers()
    assert list(table.node) == ["Gather_e", "HardSwish_h", "MatMul_y"]
    assert table.own_sqnr_db.min() > 100


def test_a_fault_in_one_piece_is_put_down_to_the_op_of_the_source(decomposed):
    slope = next(node for node in views()[0].proto.graph.node if node.name == "h/decompose_hard_swish/Mul")
    change_weight(f"parts/{decomposed}", slope.input[1], lambda weight: weight * 1.2)
    blame = verify("model.onnx", "parts").blame
    assert (blame.node, blame.tensor) == ("HardSwish_h", "h")
    assert blame.reason.endswith("decompose_hard_swish rewrote it")


def test_a_fault_in_a_shard_names_the_op_and_the_part_that_holds_the_shard(sharded):
    (shard,) = (name for name in views()[0].weights if name.startswith("w/"))
    change_weight(f"parts/{sharded[0]}", shard, lambda weight: weight * 1.2)
    blame = verify("model.onnx", "parts").blame
    assert blame.node == "Gather_e"
    assert f"shard_weight rewrote it; the fault may lie in {sharded[0]!r}" in blame.reason


def test_a_false_record_hides_no_fault():
    partition(save(build("a = MatMul(x, w1)  b = Tanh(a)  y = MatMul(b, w2)")), cuts="a")
    change_weight("parts/part_1.onnx", "w2", lambda weight: weight * 1.2)
    path, everything = Path("parts/manifest.json"), ["MatMul_a", "Tanh_b", "MatMul_y"]
    record = {"rule": "fuse_gelu", "replaced": everything, "added": everything, "applied": True}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"rewrites": [record]}))
    result = verify("model.onnx", "parts")
    assert (result.verdict, result.blame.node) == ("fail", "MatMul_y")


def test_boundaries_between_shards_are_no_cause_for_a_warning(sharded):
    assert verify("model.onnx", "parts").warnings == []


def test_shards_are_one_layer_in_a_merged_model_too_which_has_no_record(sharded):
    merge("parts", "whole.onnx")
    assert verify("model.onnx", "whole.onnx").warnings == []
    table = verify("model.onnx", "whole.onnx", layers=True).to_frame("layers")
    assert sorted(table.tensor) == ["e", "h", "y"]
    assert table.own_sqnr_db.min() > 100


def zero_a_row(node):
    return node.input[0], lambda table: table * (np.arange(len(table)) != 1234)[:, None]


def skip_the_first_row(node):
    return node.input[1], lambda bound: bound + 1


@pytest.mark.parametrize("is_merged", [False, True])
@pytest.mark.parametrize(("op_type", "fault"), [("Gather", zero_a_row), ("Greater", skip_the_first_row)])
def test_one_wrong_row_of_a_sharded_table_fails(op_type, fault, is_merged):
    io = "(int64[1,8] ids) => (float[1,8,4] y)"
    partition(
        save(build("e = Gather(w, ids)  y = Tanh(e)", io, w=(20_000, 4))), max_size=130_000, rewrite=True
    )
    at, node = [
        (at, n) for at, view in enumerate(views()) for n in view.proto.graph.node if n.op_type == op_type
    ][1]
    change_weight(f"parts/part_{at}.onnx", *fault(node))
    merge("parts", "whole.onnx")
    assert verify("model.onnx", "whole.onnx" if is_merged else "parts").verdict == "fail"


def test_one_wrong_row_of_a_block_quantized_shard_fails():
    body = "y = com.microsoft.GatherBlockQuantized<block_size=16, bits=8>(q, ids, s)"
    weights = {"q": np.full((20_000, 16), 200, np.uint8), "s": (20_000, 1)}
    model = build(body, "(int64[8] ids) => (float[8,16] y)", domains={"com.microsoft": 1}, **weights)
    partition(save(model), max_size=250_000, rewrite=True)
    assert verify("model.onnx", "parts").passed
    node = next(node for node in views()[0].proto.graph.node if node.domain)
    change_weight("parts/part_0.onnx", *zero_a_row(node))
    assert verify("model.onnx", "parts").verdict == "fail"


def test_the_flipped_kernel_of_a_conv_that_stands_for_a_conv_transpose_is_no_fault():
    io = "(float[1,16,6,6] x) => (float[1,16,8,8] y)"
    kernel = normal(16, 1, 3, 3)
    kernel[11] *= 20  # so that one row seems to stand out
    source = save(build("y = ConvTranspose<group=16>(x, w)", io, w=kernel))
    partition(source, ops="npu=Conv", rewrite=True)
    assert views()[0].ops == ["Conv"] and verify(source, "parts", config="fp16").passed
    change_weight("parts/part_0_npu.onnx", "y/conv_transpose_as_conv/constant", lambda w: w[..., ::-1])
    assert not verify(source, "parts", config="fp16").passed
