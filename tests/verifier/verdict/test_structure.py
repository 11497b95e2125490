"""`identical` promises every input."""

import pytest

from partitioner import partition
from tests.support.messages import facts
from tests.support.models import build, editing, folder_of, normal, save
from verifier import verify
from verifier.job.tensor_names import NameWarning
from verifier.verdict.structure import Change

SOURCE = "h = Relu(x)  y = Neg(h)", "(float[N,16] x) => (float[N,16] y)"


def halves(size):
    return {
        "a": build("h = Relu(x)", f"(float[N,16] x) => (float[{size},16] h)"),
        "b": build("y = Neg(h)", f"(float[{size},16] h) => (float[{size},16] y)"),
    }


@pytest.mark.parametrize(("size", "structure"), [(1, "modified"), ("N", "identical"), ("rows", "identical")])
def test_a_boundary_frozen_on_both_sides_is_a_change(size, structure):
    assert (
        verify(build(*SOURCE), folder_of(**halves(size)), inputs={"x": normal(1, 16)}).structure == structure
    )


def test_a_boundary_frozen_after_the_split_is_a_change():
    partition(save(build(*SOURCE)), cuts="h")
    for file, side in (("part_0", "output"), ("part_1", "input")):
        with editing(f"parts/{file}.onnx") as part:
            getattr(part.graph, side)[0].type.tensor_type.shape.dim[0].dim_value = 1
    assert verify("model.onnx", "parts", inputs={"x": normal(1, 16)}).structure == "modified"


@pytest.mark.parametrize("side", ["input", "output"])
def test_a_reordered_interface_is_a_change(side):
    model = build(
        "h = Sub(a, b)  y = Neg(h)  z = Sin(h)", "(float[2] a, float[2] b) => (float[2] y, float[2] z)"
    )
    partition(save(model), cuts="h")
    for file in (save(model, "other.onnx"), f"parts/part_{int(side == 'output')}.onnx"):
        with editing(file) as part:
            getattr(part.graph, side).reverse()
    for parts in ("other.onnx", "parts"):
        result = verify("model.onnx", parts)
        assert (result.verdict, result.structure) == ("exact", "modified")
        change = result.changes[0].message
        assert (change.kind, change.facts["side"]) == (Change.REORDERED, f"{side}s")


def test_a_stray_copy_of_the_source_does_not_stand_in_for_a_missing_part():
    copy = build(*SOURCE)
    copy.producer_name = "another tool"
    assert not verify(build(*SOURCE), folder_of(a=halves("N")["a"], copy=copy)).passed
    whole = verify(build(*SOURCE), folder_of(**halves("N"), copy=copy))
    assert (whole.structure, len(whole.parts)) == ("identical", 2)
    assert facts(whole.warnings[:1], NameWarning.WHOLE_MODEL_LEFT_OUT)["listed"] == "'copy.onnx'"
