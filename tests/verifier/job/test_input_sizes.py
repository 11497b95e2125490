"""Parts that were made for fixed sizes are tested only at those."""

import shlex

import numpy as np
import pytest

from partitioner import SeamError, partition
from tests.support.models import DYNAMIC, TWO_LAYERS, build, editing, noise, save
from verifier import verify
from verifier.job.input_sizes import SizeWarning


@pytest.fixture(autouse=True)
def _parts_for_a_batch_of_one():
    partition(save(build(TWO_LAYERS, DYNAMIC)), cuts="cut", dim={"batch": 1})


@pytest.mark.parametrize(
    "options", [{"dim": {"batch": 4}}, {"shape": "x=4,4"}, {"inputs": {"x": noise("x", (4, 4))}}]
)
@pytest.mark.parametrize("parts", ["parts", "fixed.onnx"])
def test_a_size_that_the_parts_were_not_made_for_is_no_verdict(parts, options):
    save(build(TWO_LAYERS, "(float[1,4] x) => (float[1,4] y)"), "fixed.onnx")
    with pytest.raises(SeamError, match=r"\[4,4\], but \w+\.onnx was made for \[1,4\]"):
        verify("model.onnx", parts, **options)
    assert verify("model.onnx", parts, dim={"batch": 1}).verdict == "exact"


def test_another_rank_is_no_verdict_where_the_source_leaves_that_open():
    source = save(build("cut = Neg(x)  y = Sin(cut)", "(float[] x) => (float[] y)"))
    partition(source, cuts="cut", shape="x=2,3", force=True)
    with pytest.raises(SeamError, match=r"was made for \[2,3\]"):
        verify(source, "parts", inputs={"x": noise("x", (6,))})


def test_the_flag_that_the_message_names_reads_a_batch_as_a_stack(refused, run):
    np.save("stack.npy", noise("x", (5, 4)))
    words = ["verify", "model.onnx", "parts", "--inputs", "stack.npy"]
    status, out, err = run(*words, *shlex.split(refused(*words).rpartition("add: ")[2]))
    assert (status, err) == (0, "") and "5 given samples" in out


def test_a_raw_file_takes_its_shape_from_the_parts_or_the_flags():
    source = save(build("cut = Neg(x)  y = Sin(cut)", "(float[h,w] x) => (float[h,w] y)"))
    partition(source, cuts="cut", shape="x=2,3", force=True)
    noise("x", (6,)).tofile("x.bin")
    assert verify(source, "parts", inputs="x.bin").run["input_types"] == [{"x": "float32[2,3]"}]
    result = verify(source, source, inputs="x.bin", dim="h=3")
    assert (result.run["input_types"], result.warnings) == ([{"x": "float32[3,2]"}], [])


def test_a_sample_overrules_the_flags_with_a_warning_where_the_parts_take_it():
    result = verify("model.onnx", "model.onnx", inputs={"x": noise("x", (4, 4))}, dim="batch=1")
    assert result.run["input_types"] == [{"x": "float32[4,4]"}]
    assert (result.warnings[0].kind, result.warnings[0].facts) == (SizeWarning.FLAGS_OVERRULED, {"name": "x"})


@pytest.mark.parametrize(("file", "axis"), [("part_0.onnx", 1), ("part_1.onnx", 0)])
def test_a_part_that_contradicts_the_source_or_its_boundary_is_still_at_fault(file, axis):
    with editing(f"parts/{file}") as part:
        part.graph.input[0].type.tensor_type.shape.dim[axis].dim_value = 3
    assert verify("model.onnx", "parts", inputs={"x": noise("x", (1, 4))}).blame.part == file


def test_a_symbol_that_is_no_plain_word_may_stand_beside_a_fixed_size():
    source, fixed = (build("y = Sin(x)", f"(float[{n},m] x) => (float[{n},m] y)") for n in ("n", 1))
    for model in (source, fixed):
        model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "length / 2"
    result = verify(source, fixed)
    assert result.passed and result.warnings[0].kind is SizeWarning.PARTS_NARROWER
    assert result.warnings[0].facts["shape"] == "[1,length / 2]"
