"""Decoders in the forms that NPUs use: looped, against their form without a cache, and on a board."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from partitioner import SeamError, partition
from tests.support import cache_forms
from tests.support.cache_forms import FORMS, WIDTH, fused, growing, sliding, uncached
from tests.support.decoders import fused_decoder, watch_feeds, with_hub_names
from tests.support.judge import run_plain
from tests.support.messages import facts, kinds
from tests.support.models import build, normal, save
from verifier import verify
from verifier.api.verify import SetupNote
from verifier.verdict.decision import Inconclusive

FIRST_TOKEN = {"x": np.array([[7]])}
each_form = pytest.mark.parametrize("form", FORMS, ids=lambda form: form.__name__)
of_either_input = pytest.mark.parametrize("hidden", [False, True], ids=["tokens", "hidden states"])
# Where the window is applied, and the first node that the wrong mask changes.
AT_FAULT = {"recent", "allowed", "oldest", "masked", "by_head", "mixed"}


def one_token(hidden):
    return [{"x": normal(1, 1, WIDTH, seed=seed)} for seed in range(20)] if hidden else FIRST_TOKEN


@each_form
@of_either_input
def test_each_step_gives_what_plain_onnxruntime_does_on_the_whole_text(form, hidden, monkeypatch):
    model, fed = form(hidden=hidden), watch_feeds(monkeypatch, of_parts=True)
    result = verify(model, model, steps=20, samples=1)
    assert (result.verdict, result.warnings, len(fed)) == ("exact", [], 20)
    text = np.concatenate([step["x"] for step in fed], 1)
    expected = run_plain(uncached(hidden=hidden), {"x": text})["y"][:, -1]
    np.testing.assert_allclose(run_plain(model, fed[-1])["y"][:, -1], expected, rtol=1e-3, atol=1e-4)


@each_form
@of_either_input
def test_a_fault_that_starts_at_step_12_is_failed_and_blamed(form, hidden):
    result = verify(form(hidden=hidden), form(12, hidden), steps=20, inputs=one_token(hidden))
    assert (result.verdict, result.steps.first_failure) == ("fail", 12)
    assert result.blame.tensor in AT_FAULT and result.blame.op


@pytest.mark.parametrize("form", [fused, cache_forms.scattered, cache_forms.indexed, cache_forms.appended])
def test_single_samples_have_a_past_in_a_buffer(form):
    rows = verify(form(), form(12)).to_frame().query("tensor == 'y' and mode == 'chained' and sample < 3")
    assert rows.step.max() == 0 and (rows.status == "fail").any()


@each_form
@pytest.mark.parametrize("is_source_cached", [False, True])
def test_a_cached_decoder_is_compared_with_its_uncached_form(form, is_source_cached):
    def result(window):
        sides = (form(), uncached(window)) if is_source_cached else (uncached(), form(window))
        return verify(*sides, steps=20, inputs=FIRST_TOKEN)

    right, wrong = result(None), result(12)
    assert right.passed and right.steps.token_agreement == 1 and right.warnings == []
    assert (wrong.verdict, wrong.steps.first_failure, wrong.blame.step) == ("fail", 12, 12)
    assert wrong.blame.tensor in AT_FAULT and wrong.blame.op


@of_either_input
def test_the_two_forms_need_no_flag_and_may_be_split_or_padded(hidden):
    partition(save(growing(hidden=hidden)), cuts="q")
    result = verify(uncached(hidden=hidden), "parts")
    assert result.passed and result.steps.count == 16 and SetupNote.ONLY_PARTS_CACHED in kinds(result.notes)
    assert verify(sliding(hidden=hidden), uncached(hidden=hidden, length=24)).passed
    with pytest.raises(SeamError, match="takes only 24"):
        verify(sliding(hidden=hidden), uncached(hidden=hidden, length=24), steps=25)


def test_positions_that_start_again_at_each_step_are_blamed_on_their_table():
    wrong = growing()
    next(node for node in wrong.graph.node if node.output[0] == "at").CopyFrom(
        build("at = Sub(a, a)", "(int64[1] a) => (int64[1] at)").graph.node[0]
    )
    blame = verify(uncached(), wrong, steps=4, inputs=FIRST_TOKEN).blame
    assert (blame.tensor, blame.op, blame.step) == ("p", "Gather", 1)


MASKS = {  # each input's type, and how the scores to add are made of it
    "1 attends": ("float", "off = Sub(unit, m)  added = Mul(off, low)"),
    "1 hides": ("int64", "on = Cast<to=1>(m)  added = Mul(on, low)"),
    "added": ("float", "added = Identity(m)"),
    "quantized": ("uint16", "added = DequantizeLinear(m, step, top)"),
}


@pytest.mark.parametrize("convention", MASKS)
def test_a_mask_gets_the_values_that_attention_takes_for_it(convention):
    model = cache_forms.with_added_mask(*MASKS[convention], unit=1.0, step=100 / 65535, top=np.uint16(65535))
    assert verify(uncached(), model, steps=6, inputs=FIRST_TOKEN, min_sqnr=80).passed


def test_a_cache_that_a_where_writes_is_a_buffer():
    assert verify(cache_forms.blended(), uncached(), steps=6).passed


@pytest.mark.parametrize("bound", [22, 40])
def test_a_new_limit_on_the_positions_fails_with_no_flag(bound):
    """The last sample has a full cache of 32, and a probe goes further."""
    wrong = sliding()
    wrong.graph.node[1].CopyFrom(build("at = Min(a, most)").graph.node[0])
    wrong.graph.initializer.extend(build("y = Neg(x)", most=bound).graph.initializer)
    result = verify(sliding(), wrong)
    assert (result.verdict, result.blame.tensor) == ("fail", "at")
    assert any(row.metrics.status == "fail" for row in result.rows) == (bound < 32)


def test_a_write_position_for_each_of_a_fixed_batch_is_no_sequence():
    body = """k = Unsqueeze(x, axis)  t = TensorScatter(s, k, a)  later = Unsqueeze(a, axis)
        p = Gather(places, later)  both = Add(x, p)  q = Unsqueeze(both, axis)  y = Attention(q, t, t)"""
    io = "(float[2,1,8] x, int64[2] a, float[2,1,9,8] s) => (float[2,1,1,8] y, float[2,1,9,8] t)"
    model = build(body, io, axis=[1], places=(9, 8), opset=24, ir=10)
    assert verify(model, model).verdict == verify(model, model, steps=9).verdict == "exact"


def test_samples_suit_a_fused_attention_that_only_the_parts_have():
    fused_part, source = fused_decoder(), fused_decoder()
    attention = next(node for node in source.graph.node if node.op_type == "GroupQueryAttention")
    source.graph.node.remove(attention)
    plain = """present_key = Identity(past_key)
        present_value = Identity(past_value)  mixed = Slice(packed, zero, width, last)"""
    extra = with_hub_names(build(plain, zero=[0], width=[32], last=[2]))
    source.graph.node.extend(extra.graph.node)
    source.graph.initializer.extend(extra.graph.initializer)
    assert verify(source, fused_part).problems == []


def test_what_needs_the_sources_own_tensors_is_refused_for_two_forms():
    with pytest.raises(SeamError, match="--layers needs the source's tensors"):
        verify(uncached(), growing(), layers=True)


def test_a_loop_past_a_buffers_end_is_refused_and_a_sliding_cache_goes_on():
    with pytest.raises(SeamError, match=r"(?s)the cache is full.*--steps 32"):
        verify(fused(), fused(), steps=33, inputs=FIRST_TOKEN)
    assert len(verify(sliding(), sliding(), steps=40, samples=1).steps.points) == 40


def stamped(offset="i", gain=1.0):
    """It adds a number to each frame, which nothing shows to be a count."""
    body = f"f = Cast<to=1>({offset})  s = Min(f, limit)  new_state = Add(state, x)  y = Add(new_state, s)"
    io = "(float[1,4] x, float[1,4] state, int64[1] i) => (float[1,4] y, float[1,4] new_state)"
    return build(body, io, limit=99.0 * gain)


def test_an_integer_of_no_known_role_is_inconclusive_until_it_is_described(monkeypatch):
    source, same = stamped(), stamped()
    same.graph.node[2].input.reverse()
    result = verify(source, same, steps=20)
    assert result.verdict == "inconclusive"
    assert facts(result.advice, Inconclusive.UNKNOWN_INTEGER)["flag"] == "--value i=past"
    assert verify(source, same, steps=20, value="i=3").passed
    assert verify(source, stamped(gain=12 / 99), steps=20, value="i=past").steps.first_failure == 13
    itself = verify(source, source, steps=20)
    assert (itself.verdict, kinds(itself.warnings)) == ("exact", [Inconclusive.UNKNOWN_INTEGER])


def test_a_loop_whose_state_reaches_no_output_is_inconclusive():
    io = "(float[1,4] x, float[1,4] state) => (float[1,4] y, float[1,4] new_state)"
    source, same = (build(f"new_state = Add({each})  y = Neg(x)", io) for each in ("state, x", "x, state"))
    assert kinds(verify(source, same, steps=5).advice) == [Inconclusive.STATE_UNUSED]
    assert verify(source, same).passed


def test_a_mask_does_not_hide_the_columns_of_an_output_that_is_as_wide():
    source, wrong = sliding(hidden=True), sliding(hidden=True)
    for model, last in ((source, 0), (wrong, 1)):
        head = normal(WIDTH, 33)
        head[:, 0] += last
        model.graph.initializer.remove(next(each for each in model.graph.initializer if each.name == "head"))
        model.graph.initializer.extend(build("y = Neg(head)", "() => (float y)", head=head).graph.initializer)
        model.graph.output[0].type.tensor_type.shape.dim[2].dim_value = 33
    assert verify(source, wrong, steps=2).steps.first_failure == 0


@pytest.mark.parametrize("form", [fused, sliding])
def test_a_board_records_each_step(form):
    partition(save(form()), cuts="h")
    verify("model.onnx", "parts", steps=15, samples=2, inputs=[FIRST_TOKEN] * 2, export="board")
    places = sorted(Path("board").glob("sample_*/part_1"))
    assert len(places) == 30

    def record(model):
        partition(save(model, "on_board.onnx"), "on_board", cuts="h", force=True)
        for place in places:
            names = [value.name for value in onnx.load("on_board/part_1.onnx").graph.input]
            feeds = {name: np.load(place / f"input_{at}.npy") for at, name in enumerate(names)}
            np.savez(place / "outputs.npz", **run_plain(onnx.load("on_board/part_1.onnx"), feeds))

    record(form())
    assert verify("model.onnx", "parts", steps=15, recorded="board").passed
    record(form(12))
    for steps in (15, None):
        result = verify("model.onnx", "parts", steps=steps, recorded="board")
        assert (result.verdict, result.steps.first_failure, result.blame.part) == ("fail", 12, "part_1.onnx")
    assert verify("model.onnx", "parts", steps=12, recorded="board").passed
    Path("board/sample_1_step_3/part_1/outputs.npz").unlink()
    result = verify("model.onnx", "parts", steps=12, recorded="board")
    assert facts(result.advice, Inconclusive.NOT_RECORDED)["folders"] == ["sample_1_step_3"]
    shutil.rmtree("board/sample_0_step_14")
    with pytest.raises(SeamError, match="no folder sample_0_step_14"):
        verify("model.onnx", "parts", recorded="board")


def merged(gain=1.0):
    branch = "() => (float[1,8] {0}) {{ {0}1 = MatMul(x, w)  {0}2 = Mul({0}1, {1})  {0} = Tanh({0}2) }}"
    first, second = branch.format("a", "gain"), branch.format("b", "unit")
    body = f"y = If(flag) <then_branch = t{first}, else_branch = e{second}>"
    return build(
        body, "(float[1,8] x, bool[1] flag) => (float[1,8] y)", w=normal(8, 8) / 3, gain=gain, unit=1.0
    )


@pytest.mark.parametrize("value", ["flag=1", None])
def test_blame_and_layers_look_inside_the_branch_that_was_taken(value):
    result = verify(merged(), merged(1.1), value=value, layers=True)
    assert (result.blame.op, result.blame.tensor) == ("Mul", "a2")
    assert [row.tensor for row in result.layers.costly] == ["a2"] and len(result.layers.rows) == 3


def test_a_fault_in_the_branch_that_a_value_rules_out_is_none():
    assert verify(merged(), merged(1.1), value="flag=0").passed


def test_a_source_that_computes_its_angles_is_not_taken_past_the_parts_rotary_table():
    io, rates = (
        "(float[1,n,8] x, int64[1,n] position_ids) => (float[1,n,8] y)",
        np.float32([1, 0.1, 0.01, 0.001]),
    )
    computed = """p = Cast<to=1>(position_ids)  column = Unsqueeze(p, last)  angle = Mul(column, rates)
        c = Cos(angle)  s = Sin(angle)  a, b = Split<axis=-1, num_outputs=2>(x)
        ac = Mul(a, c)  bs = Mul(b, s)  sa = Mul(a, s)  bc = Mul(b, c)
        low = Sub(ac, bs)  high = Add(sa, bc)  y = Concat<axis=-1>(low, high)"""
    angles, body = (
        np.arange(64, dtype="f")[:, None] * rates,
        "y = com.microsoft.RotaryEmbedding(x, position_ids, cos, sin)",
    )
    stored = build(body, io, domains={"com.microsoft": 1}, cos=np.cos(angles), sin=np.sin(angles))
    result = verify(build(computed, io, rates=rates, last=[-1]), stored)
    assert result.passed and "the longest length" in str(result.run)
