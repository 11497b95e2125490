"""Named cuts, beside devices and quantised groups."""

from pathlib import Path

import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from partitioner import SeamError, partition
from partitioner.planning.cuts import CutMessage
from tests.support.judge import assert_chain_equals_source, float_feeds, views
from tests.support.messages import facts
from tests.support.models import build, quantized_residual, save
from tests.support.random_graphs import graphs

CHAIN = "a = Sin(x)  b = Sin(a)  c = Sin(b)  d = Neg(c)  e = Neg(d)  y = Sin(e)"


def planned(model, profile, cuts):
    Path("npu.toml").write_text(f"[devices.npu]\n{profile}")
    result = partition(save(model), devices="npu.toml", cuts=cuts, force=True)
    assert_chain_equals_source("model.onnx", "parts", float_feeds("model.onnx"))
    return result


@pytest.mark.parametrize(
    ("limits", "cuts", "expected"),
    [
        ("", "a", "npu:a npu:bc cpu:de npu:y"),
        ("", "d,b", "npu:ab npu:c cpu:d cpu:e npu:y"),
        ("", "c,y", "npu:abc cpu:de npu:y"),
        ("min_island = 2", "b", "npu:ab cpu:cdey"),
        ("max_parts = 1", "b", "npu:ab cpu:cdey"),
    ],
)
def test_a_named_cut_is_an_extra_boundary_within_the_profiles_limits(limits, cuts, expected):
    result = planned(build(CHAIN), f'ops = ["Sin"]\n{limits}', cuts)
    made = ("".join(node.output[0] for node in part.proto.graph.node) for part in views())
    assert " ".join(f"{part.device}:{own}" for part, own in zip(result.parts, made, strict=True)) == expected


def test_a_cut_that_the_limits_leave_no_room_for_is_refused():
    with pytest.raises(SeamError, match="max_parts"):
        planned(build(CHAIN), 'ops = ["Sin"]\nmax_parts = 1\npin = ["a", "c"]', "b")


@pytest.mark.parametrize(("cut", "message"), [("t", "weights alone"), ("dead", "no output needs it")])
def test_a_cut_off_the_path_of_the_data_is_refused(cut, message):
    with pytest.raises(SeamError, match=message):
        partition(build("t = Neg(w1)  dead = Sin(x)  y = MatMul(x, t)"), ops="npu=MatMul", cuts=cut)


@pytest.mark.slow
@settings(max_examples=40)
@given(graphs(), st.sampled_from(["", "min_island = 2", "max_parts = 1"]), st.data())
def test_in_any_graph_a_cut_tensor_is_given_out_and_read_only_by_later_parts(model, limits, data):
    cut = data.draw(st.sampled_from([name for node in model.graph.node for name in node.output]))
    try:
        planned(model, f'ops = ["Sin", "Add", "MatMul", "Split"]\n{limits}', cut)
    except SeamError as error:
        if "cannot be cut at" not in error.cause:
            raise
        reject()
    (producer,) = (part for part in views() if cut in part.outputs)
    assert not any(cut in node.input for node in producer.proto.graph.node)


@pytest.mark.parametrize(("cut", "better"), [("a", "rq"), ("r", "rq"), ("rd", "rq"), ("b", "bq")])
def test_a_cut_that_splits_a_quantized_group_is_warned_of_or_moved(cut, better):
    (warning,) = partition(quantized_residual(), cuts=cut).warnings
    assert facts([warning], CutMessage.SPLITS_GROUP)["better"] == [better]
    result = planned(quantized_residual(), 'ops = ["MatMul", "Relu", "Softmax", "Add"]', cut)
    assert facts(result.warnings[:1], CutMessage.MOVED)["tensors"] == [better]
    assert {tensor.dtype for part in result.parts[1:] for tensor in part.inputs} == {"uint8"}
    assert any(better in part.outputs for part in views())


def test_a_cut_at_a_quantized_tensor_is_warned_of_only_if_a_float_one_must_cross_too():
    assert partition(quantized_residual(), cuts="rq", dry_run=True).warnings == []
    (warning,) = partition(quantized_residual(), cuts="bq", dry_run=True).warnings
    found = facts([warning], CutMessage.SPLITS_GROUP)
    assert (found["tensors"], found["better"]) == (["rd"], []) and "--devices" in found["remedy"]
