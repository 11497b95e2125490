"""Parts that were made for fixed values, or for sizes that decide an If."""

import json
from pathlib import Path

import numpy as np
import pytest

from onnx_seam.chain import specialization
from partitioner import SeamError, partition
from tests.support.judge import run_plain
from tests.support.messages import facts
from tests.support.models import branch, build, by_rate, change_weight, noise, save
from verifier import Chain, verify
from verifier.job.fixed_values import FixedInputNote

X = noise("x", (2, 4))


@pytest.fixture
def fast():
    partition(save(by_rate()), value="sr=16000", cuts="a,b")


def edit_manifest(**changes):
    path = Path("parts/manifest.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rate(value, **changes):
    return [{"name": "sr", "dtype": "int64", "shape": [], "value": value} | changes]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"value": "sr=16000"}, {"jobs": 2}])
def test_the_value_is_taken_from_the_manifest_and_said(fast, options):
    result = verify("model.onnx", "parts", exact=True, **options)
    assert (result.verdict, result.warnings) == ("exact", [])
    assert facts(result.notes[:1], FixedInputNote.FROM_MANIFEST)["values"] == {"sr": "16000"}
    assert set(result.to_frame()["tensor"]) == {"a", "b", "y"}


def test_a_fault_inside_the_branch_is_blamed_on_its_node(fast):
    change_weight("parts/part_2.onnx", "w2", np.negative)
    result = verify("model.onnx", "parts")
    assert (result.verdict, result.blame.part, result.blame.op) == ("fail", "part_2.onnx", "MatMul")


def test_a_sample_may_repeat_the_value_or_leave_it_out(fast):
    np.savez("by_position.npz", X, np.array(16000))
    samples = [{"x": X}, {"x": X, "sr": 16000}, "by_position.npz"]
    assert verify("model.onnx", "parts", inputs=samples).verdict == "exact"


@pytest.mark.parametrize(
    "options", [{"inputs": {"x": X, "sr": 8000}}, {"value": "sr=8000"}, {"range": "sr=0,16000"}]
)
def test_another_value_is_a_mistake_and_not_a_verdict(fast, options):
    with pytest.raises(SeamError, match=r"(fixed at|made for) 16000"):
        verify("model.onnx", "parts", **options)


def test_a_chain_takes_the_value_or_none_and_refuses_another(fast):
    chain, expected = Chain("parts"), run_plain("model.onnx", {"x": X, "sr": np.array(16000)})["y"]
    assert [item.name for item in chain.get_inputs()] == ["x"]
    for feed in ({"x": X}, {"x": X, "sr": np.array(16000)}):
        np.testing.assert_array_equal(chain.run(None, feed)[0], expected)
    with pytest.raises(SeamError, match="'sr' is 8000, but was fixed at 16000"):
        chain.run(None, {"x": X, "sr": 8000})


def test_without_a_manifest_the_flag_gives_the_value(fast):
    Path("parts/manifest.json").unlink()
    result = verify("model.onnx", "parts", value="sr=16000")
    assert (result.verdict, result.structure) == ("exact", "identical")
    assert not verify("model.onnx", "parts") and not verify("model.onnx", "parts", value="sr=8000")


@pytest.mark.parametrize("changes", [{"values": rate(8000)}, {"values": []}])
def test_a_manifest_cannot_say_which_branch_is_live(fast, changes):
    edit_manifest(**changes)
    assert verify("model.onnx", "parts").verdict == "fail"


def test_a_manifest_cannot_fix_an_input_that_the_parts_take(three_parts):
    change_weight("parts/part_0.onnx", "w1", np.negative)
    edit_manifest(values=rate(0, name="x", dtype="float32", shape=[2, 4]))
    assert verify("model.onnx", "parts").verdict == "fail"


@pytest.mark.parametrize(
    "values",
    [
        rate(1, name="other"),
        rate(1, dtype="float32"),
        rate(1, dtype="map(what"),
        rate(1, shape=[2]),
        rate(1, shape=["n"]),
        *map(rate, (0.5, 2**70, "fast", None, {"a": 1}, [1, [2]])),
        [1],
    ],
)
def test_a_damaged_value_is_refused(fast, values):
    edit_manifest(values=values)
    with pytest.raises(SeamError, match="manifest"):
        verify("model.onnx", "parts")


def test_a_manifest_cannot_make_a_huge_value(three_parts):
    edit_manifest(values=rate(0, name="x", dtype="float32", shape=[2**30, 4]))
    for use in (lambda: verify("model.onnx", "parts"), lambda: Chain("parts")):
        with pytest.raises(SeamError, match="cannot be taken"):
            use()


def test_a_fault_in_the_inlining_itself_fails(monkeypatch):
    real = specialization._condition_value
    monkeypatch.setattr(specialization, "_condition_value", lambda *arguments: not real(*arguments))
    partition(save(by_rate()), value="sr=16000", cuts="a")
    assert verify("model.onnx", "parts").verdict == "fail"


def test_sizes_that_decided_a_branch_hold_even_where_no_part_reads_that_input():
    body = "s = Size(past)  c = Equal(s, zero)  y = If(c) " + branch("out = Neg(x)", "out = Sin(x)")
    save(build(body, "(float[2,4] x, float[n] past) => (float[2,4] y)", zero=0))
    partition("model.onnx", dim="n=0", parts=1)
    for options in ({}, {"dim": "n=0"}):
        result = verify("model.onnx", "parts", **options)
        assert (result.verdict, result.structure) == ("exact", "identical")
        assert facts(result.notes[:1], FixedInputNote.FROM_MANIFEST)["shapes"] == {"past": "[0]"}
    for options in ({"dim": "n=3"}, {"inputs": {"x": X, "past": X[0]}}):
        with pytest.raises(SeamError, match=r"was made for \[0\]"):
            verify("model.onnx", "parts", **options)


@pytest.mark.parametrize(
    ("dtype", "then"),
    [("float", "h = Neg(p)  out = RandomNormalLike(h)"), ("float16", "h = Exp(p)  out = Mul(h, p)")],
)
def test_random_and_half_precision_branches_are_exact(dtype, then):
    body = (
        "p = Tanh(x)  q = If(flag) " + branch(then, "out = Abs(p)").replace("float", dtype) + "y = Div(q, p)"
    )
    save(build(body, f"({dtype}[2,4] x, bool flag) => ({dtype}[2,4] y)"))
    partition("model.onnx", value="flag=true", cuts="h")
    assert verify("model.onnx", "parts").verdict == "exact"
