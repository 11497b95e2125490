"""Parts whose boundaries a compiler has converted, renamed or cut short."""

import numpy as np
import pytest

from onnx_seam.compare.boundaries import BoundaryWarning
from partitioner import SeamError, extract
from tests.support.messages import facts
from tests.support.models import build, folder_of, normal, pair, save
from verifier import verify
from verifier.api.verify import SetupWarning
from verifier.job.tensor_names import NameWarning
from verifier.verdict.advice import NextStep

KERNEL = normal(4, 3, 3, 3)
IO = "(float[1,3,8,8] x) => (float[1,4,6,6] y)"
LAST, FIRST = "Transpose<perm=[0,2,3,1]>", "Transpose<perm=[0,3,1,2]>"
SCALES = {"s": 0.2, "z": np.int8(0), "other": 0.1, "fine": 0.03}
FORMS = {
    "channels last": ("float[1,6,6,4]", f"c = {LAST}(t)", f"u = {FIRST}(c)"),
    "int8": ("int8[1,4,6,6]", "c = QuantizeLinear(t, s, z)", "u = DequantizeLinear(c, s, z)"),
    "both": (
        "int8[1,6,6,4]",
        f"m = {LAST}(t)  c = QuantizeLinear(m, s, z)",
        f"d = DequantizeLinear(c, s, z)  u = {FIRST}(d)",
    ),
    "plain": ("float[1,4,6,6]", "c = Identity(t)", "u = Identity(c)"),
}


def source():
    return build("c = Conv(x, w)  y = Relu(c)", IO, w=KERNEL)


def two_parts(leaving, entering, kernel=KERNEL):
    return folder_of(
        a=build(
            f"t = Conv(x, w)  {leaving[1]}", f"(float[1,3,8,8] x) => ({leaving[0]} c)", w=kernel, **SCALES
        ),
        b=build(f"{entering[2]}  y = Relu(u)", f"({entering[0]} c) => (float[1,4,6,6] y)", **SCALES),
    )


@pytest.mark.parametrize("form", ["channels last", "int8", "both"])
def test_a_converted_boundary_is_compared_through_its_conversion(form):
    result = verify(source(), two_parts(FORMS[form], FORMS[form]), config="int8")
    assert (result.verdict, result.warnings) == ("pass", [])
    wrong = verify(source(), two_parts(FORMS[form], FORMS[form], -KERNEL), config="int8")
    assert (wrong.blame.part, wrong.blame.tensor) == ("a.onnx", "c")


@pytest.mark.parametrize(
    ("leaving", "entering"), [("both", "plain"), ("plain", "both"), ("int8", "channels last")]
)
def test_neighbors_that_do_not_fit_are_converted_with_a_warning(leaving, entering):
    result = verify(source(), two_parts(FORMS[leaving], FORMS[entering]), config="int8")
    assert result.passed and result.warnings[0].kind is BoundaryWarning.CONVERTED


@pytest.mark.parametrize(
    ("form", "right", "wrong"), [("int8", "s, z", "other, z"), ("channels last", "0,3,1,2", "0,3,2,1")]
)
def test_a_reader_that_assumes_another_conversion_fails(form, right, wrong):
    mistaken = [text.replace(right, wrong) for text in FORMS[form]]
    assert not verify(source(), two_parts(FORMS[form], mistaken), config="int8").passed


@pytest.mark.parametrize("io", ["(float[1,4,4] x) => (float[1,4,4] y)", "(float[2,4] x) => (float[] y)"])
def test_a_stray_transpose_is_no_conversion(io):
    perm = "[0,2,1]" if "1,4,4" in io else "[1,0]"
    assert not verify(*pair("h = Sin(x)  y = @(h)", "Identity", f"Transpose<perm={perm}>", io)).passed


def test_a_whole_model_with_a_converted_interface_is_fed_exported_and_recorded():
    body = f"""d = DequantizeLinear(x, fine, z)  i = {FIRST}(d)  c = Conv(i, w)  r = Relu(c)
        m = {LAST}(r)  y = QuantizeLinear(m, s, z)"""
    compiled = save(build(body, "(int8[1,8,8,3] x) => (int8[1,6,6,4] y)", w=KERNEL, **SCALES), "npu.onnx")
    assert verify(source(), compiled, config="int8", export="board", samples=1).passed
    expected = np.load("board/sample_0/npu/expected_0.npy")
    assert (expected.dtype, np.load("board/sample_0/npu/input_0.npy").shape) == (np.int8, (1, 8, 8, 3))
    for recorded, passes in ((expected, True), (expected[:, ::-1], False)):
        recorded.tofile("board/sample_0/npu/output_0.bin")
        assert verify(source(), compiled, config="int8", recorded="board").passed == passes


def test_narrower_token_ids_are_fed():
    models = pair(
        "y = Gather(table, ids)", "int64", "int32", "(@[N,L] ids) => (float[N,L,8] y)", table=(99, 8)
    )
    assert verify(*models).passed


@pytest.mark.slow
def test_names_that_fit_in_only_one_way_are_paired_with_a_warning():
    io = IO.replace(" x", " input_1").replace(" y", " out")
    renamed = build("c = Conv(input_1, w)  out = Relu(c)", io, w=KERNEL)
    guessed = verify(source(), renamed)
    assert (guessed.verdict, guessed.structure) == ("exact", "modified")
    assert (
        facts(guessed.warnings[:1], NameWarning.PAIRS_GUESSED)["listed"] == "'input_1' as 'x', 'out' as 'y'"
    )
    given = verify(source(), renamed, rename={"x": "input_1", "y": "out"}, jobs=2)
    assert (given.verdict, given.structure, given.warnings) == ("exact", "identical", [])


def test_names_that_fit_in_two_ways_need_rename(run, refused):
    save(build("y = Sub(a, b)", "(float[2] a, float[2] b) => (float[2] y)"))
    save(build("a = Sub(p, q)  y = Identity(a)", "(float[2] p, float[2] q) => (float[2] y)"), "other.onnx")
    command = ["verify", "model.onnx", "other.onnx"]
    assert "Write the source's name first" in refused(*command, "--rename", "p=a")
    assert "which no part has" in refused(*command, "--rename", "a=r")
    status, out, _ = run(*command)
    assert status == 1 and "--rename" in out
    assert run(*command, "--rename", "a=p", "--rename", "b=q").status == 0
    assert run(*command, "--rename", "a=q", "--rename", "b=p").status == 1


def test_an_extracted_piece_is_judged_by_what_it_makes():
    body = "a = Sin(x)  b = Mul(a, k)  c = Cos(b)  y = Neg(c)"
    model = save(build(body, "(float[N,4] x) => (float[N,4] y)", k=2.0))
    extract(model, "piece.onnx", inputs=["a:[1,4]"], outputs=["c"])
    assert verify(model, "piece.onnx").advice[0].kind is NextStep.PARTIAL
    result = verify(model, "piece.onnx", partial=True)
    assert (result.verdict, result.structure, set(result.to_frame().role)) == (
        "exact",
        "identical",
        {"output"},
    )
    wrong = build("b = Mul(a, k)  c = Cos(b)", "(float[N,4] a) => (float[N,4] c)", k=3.0)
    assert verify(model, wrong, partial=True).blame.tensor == "b"


def test_a_piece_that_makes_nothing_of_the_sources_decides_nothing():
    with pytest.raises(SeamError, match="nothing that the source has"):
        verify(source(), build("other = Neg(c)", "(float[1,4,6,6] c) => (float[1,1] other)"), partial=True)


def test_generated_inputs_keep_within_the_range_that_a_part_was_quantized_for():
    body = "q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  c = Conv(d, w)  y = Relu(c)"
    quantized = build(body, IO, w=KERNEL, s=1 / 255, z=np.uint8(0))
    result = verify(source(), quantized, config="int8")
    assert result.passed
    drawn = facts(result.warnings[:1], SetupWarning.CALIBRATED_RANGE)
    assert drawn == {"name": "x", "low": pytest.approx(0.25, abs=5e-4), "high": pytest.approx(0.75, abs=5e-4)}
    assert not verify(source(), quantized, config="int8", range={"x": (-1, 1)}).passed


def test_an_output_whose_sizes_are_all_alike_follows_the_layout_of_the_input():
    kernel, ends = normal(6, 3, 3, 3), "(float[{}] x) => (float[1,6,6,6] y)"
    source = build("y = Conv(x, k)", ends.format("1,3,8,8"), k=kernel)
    moved = build(f"t = {FIRST}(x)  c = Conv(t, k)  y = {LAST}(c)", ends.format("1,8,8,3"), k=kernel)
    stray = build(f"c = Conv(x, k)  y = {LAST}(c)", ends.format("1,3,8,8"), k=kernel)
    assert verify(source, moved).passed and not verify(source, stray).passed
