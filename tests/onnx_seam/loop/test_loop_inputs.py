"""What each step of a loop is fed."""

import numpy as np
import pytest

from onnx_seam.graph.editing import rename_tensors
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.reader import load_model
from onnx_seam.loop.roles import LoopWarning
from onnx_seam.loop.state import find_pairs
from partitioner import SeamError, partition
from tests.support.decoders import PROMPT, VOCABULARY, accumulator, fused_decoder, plain_decoder, watch_feeds
from tests.support.judge import run_plain
from tests.support.messages import facts, kinds
from tests.support.models import build, normal, save
from verifier import verify
from verifier.executors.steps import LoopNote
from verifier.samples.tasks import ChunkWarning


@pytest.fixture
def looped(monkeypatch):
    """Verify a model against itself, and return the result with the part's feeds at each step."""
    by_parts = watch_feeds(monkeypatch, of_parts=True)

    def run(model, steps, **options):
        result = verify(model, model, steps=steps, **{"samples": 1, **options})
        assert result.verdict == "exact"
        count = len({(row.sample, row.step) for row in result.rows})
        return result, by_parts[-count:]

    return run


def listed(feeds, name):
    return [step[name].tolist() for step in feeds]


def pairs_of(taken, given, carry=None, made="float[2,4]"):
    model = build("b = Neg(a)", f"(float[2,4] a) => ({made} b)")
    rename_tensors(model.graph, {"a": taken, "b": given})
    return find_pairs(Graph(load_model(model)), {}, carry)


@pytest.mark.parametrize(
    "names",
    [
        "past_key_values.11.key present.11.key",
        "past_key_values.0.encoder.value present_key_values.0.encoder.value",
        "past_key_self_3 present_key_self_3",
        "past_0 present_0",
        "past present",
        "state stateN",
        "state state_out",
        "h hn",
        "c0 cn",
        "cached_key_2 new_cached_key_2",
        "att_cache r_att_cache",
        "in_cache0 out_cache0",
        "prevState nextState",
        "state.1 state",
        "h_orig h",
        "enc_buf enc_buf_out",
    ],
)
def test_state_is_paired_by_name(names):
    taken, given = names.split()
    assert pairs_of(taken, given) == {given: taken}


@pytest.mark.parametrize(
    "names",
    [
        "input output",
        "audio_in audio_out",
        "x y",
        "input.1 input",
        "hidden_states output_hidden_states",
        "past_key_values.0.key present.0.value",
        "past_key_values.1.key present.11.key",
    ],
)
def test_other_names_are_not_paired_unless_asked(names):
    taken, given = names.split()
    with pytest.raises(SeamError, match=f"--carry {given}={taken}"):
        pairs_of(taken, given)
    assert pairs_of(taken, given, f"{given}={taken}") == {given: taken}


def test_a_pair_needs_one_type_and_can_be_undone():
    with pytest.raises(SeamError, match="has the type of an input"):
        pairs_of("state", "stateN", made="float[2,5]")
    with pytest.raises(SeamError, match="cannot feed"):
        pairs_of("state", "stateN", "stateN=state", made="float[2,5]")
    with pytest.raises(SeamError, match="needs state"):
        pairs_of("state", "stateN", "stateN=")


def test_a_decoder_is_fed_its_likeliest_token_and_all_that_counts_tokens_grows(looped):
    model = plain_decoder(
        ", int64[batch,total] attention_mask, int64[batch,length] position_ids, int64[length] cache_position"
        ", int64[batch,length] token_type_ids, int32 total_sequence_length, int32[1] past_sequence_length"
    )
    _, feeds = looped(model, 3, inputs={"input_ids": PROMPT, "token_type_ids": [[0, 0, 1]]})
    picks = [run_plain(model, step)["logits"][0, -1].argmax() for step in feeds]
    assert listed(feeds, "input_ids") == [PROMPT.tolist(), [[picks[0]]], [[picks[1]]]]
    assert [step["past_key"].shape for step in feeds] == [(1, 0, 8), (1, 3, 8), (1, 4, 8)]
    assert listed(feeds, "attention_mask") == [[[1] * 3], [[1] * 4], [[1] * 5]]
    assert listed(feeds, "position_ids") == [[[0, 1, 2]], [[3]], [[4]]]
    assert listed(feeds, "cache_position") == [[0, 1, 2], [3], [4]]
    assert listed(feeds, "token_type_ids") == [[[0, 0, 1]], [[1]], [[1]]]
    assert listed(feeds, "total_sequence_length") == [3, 4, 5]
    assert listed(feeds, "past_sequence_length") == [[0], [3], [4]]


def test_padded_prompts_go_on_from_their_last_real_token(looped):
    model = plain_decoder(", int64[batch,total] attention_mask, int64[batch,length] position_ids")
    given = {
        "input_ids": [[1, 2, 3], [4, 5, 6], [7, 8, 9]],
        "attention_mask": [[0, 1, 1], [1, 0, 0], [1, 1, 1]],
    }
    _, (first, second) = looped(model, 2, inputs=given)
    picks = run_plain(model, first)["logits"].argmax(-1)
    assert second["input_ids"].ravel().tolist() == [picks[0, 2], picks[1, 0], picks[2, 2]]
    assert second["position_ids"].ravel().tolist() == [2, 1, 3]


def test_a_given_past_is_continued(looped):
    model = plain_decoder(", int64[batch,total] attention_mask")
    _, feeds = looped(model, 2, inputs={"input_ids": PROMPT, "past_key": normal(1, 5, 8)})
    assert [step["attention_mask"].size for step in feeds] == [8, 9]


def test_a_mask_of_fixed_length_fills_up_and_then_slides(looped):
    given = {"input_ids": [[1, 2]], "attention_mask": [[0, 1, 1, 0]]}
    _, feeds = looped(plain_decoder(", int64[1,4] attention_mask"), 3, inputs=given)
    assert listed(feeds, "attention_mask") == [[[0, 1, 1, 0]], [[0, 1, 1, 1]], [[1, 1, 1, 1]]]


def test_a_mask_that_is_added_to_the_scores_is_causal(looped):
    _, feeds = looped(plain_decoder(", float[batch,1,length,total] mask"), 2, inputs={"input_ids": [[1, 2]]})
    assert [(step["mask"][0, 0] < -1000).tolist() for step in feeds] == [[[0, 1], [0, 0]], [[0, 0, 0]]]


def test_a_merged_decoder_switches_branch_and_keeps_its_cross_cache(looped):
    io = f"""(int64[b,n] input_ids, float[b,e,8] encoder_hidden_states, float[b,p,8] past_decoder,
              float[b,c,8] past_encoder, bool[1] use_cache_branch)
        => (float[b,n,{VOCABULARY}] logits, float[b,t,8] present_decoder, float[?,?,8] present_encoder)"""
    ends = "() => (float[?,?,8] used, float[?,?,8] given)"
    body = f"""
        new = Gather(table, input_ids)  present_decoder = Concat<axis=1>(past_decoder, new)
        cross, present_encoder = If(use_cache_branch) <
            then_branch = t{ends} {{ used = Identity(past_encoder)  given = Identity(nothing) }},
            else_branch = e{ends} {{ used = Neg(encoder_hidden_states)  given = Identity(used) }}>
        mean = ReduceMean(cross, axis)  mixed = Add(new, mean)  logits = MatMul(mixed, out)"""
    nothing = np.zeros((0, 1, 8), np.float32)
    model = build(body, io, table=(VOCABULARY, 8), out=(8, VOCABULARY), axis=[1], nothing=nothing)
    result, feeds = looped(model, 4, inputs={"input_ids": PROMPT})
    assert listed(feeds, "use_cache_branch") == [[False], [True], [True], [True]]
    assert listed(feeds[1:], "past_encoder") == [(-feeds[0]["encoder_hidden_states"]).tolist()] * 3
    (note,) = result.notes
    assert (note.kind, note.facts["names"]) == (LoopNote.GENERATED, ["encoder_hidden_states"])
    assert result.warnings == []


def test_a_decoder_that_needs_a_past_starts_with_one(looped):
    io = "(float[1,1,4] x, float[1,p,4] past) => (float[1,1,4] y, float[1,t,4] present)"
    model = build("y = Gather<axis=1>(past, first)  present = Concat<axis=1>(past, x)", io, first=[0])
    assert [step["past"].shape[1] for step in looped(model, 2)[1]] == [3, 4]


def test_a_stream_starts_from_zeros_and_gets_new_chunks_but_keeps_its_settings(looped):
    io = "(float[?,8] x, float[2,?,8] state, int64 sr) => (float[?,8] y, float[2,?,8] stateN)"
    _, feeds = looped(build("stateN = Add(state, x)  y = Neg(x)", io), 4)
    assert not feeds[0]["state"].any() and listed(feeds, "sr") == [16000] * 4
    assert len({step["x"].tobytes() for step in feeds}) == 4
    np.testing.assert_allclose(feeds[3]["state"][0], sum(step["x"] for step in feeds[:3]))


@pytest.mark.parametrize("as_a_stack", [False, True])
def test_given_chunks_are_taken_in_order_a_loop_at_a_time(looped, as_a_stack):
    chunks = normal(7, 1, 8)
    np.save("chunks.npy", chunks)
    inputs = "chunks.npy" if as_a_stack else [{"x": chunk} for chunk in chunks]
    result = verify(accumulator(), accumulator(0.5), steps=3, inputs=inputs)
    frame = result.to_frame().query("tensor == 'y' and mode == 'chained'")
    assert frame["sample"].tolist() == [0, 0, 0, 1, 1, 1, 2]
    assert frame.query("step == 1").max_abs_error.tolist() == pytest.approx(
        np.abs(chunks[[0, 3]]).max((1, 2)) / 2
    )
    short = facts(result.warnings, ChunkWarning.ENDS_EARLY)
    assert (short["given"], short["steps"], short["sample"]) == (1, 3, 2)


def test_too_few_chunks_are_made_up_and_later_state_is_not_taken(looped):
    chunks = [{"x": normal(1, 8, seed=seed), "state": np.ones((1, 8), np.float32)} for seed in range(2)]
    result, feeds = looped(accumulator(), 4, inputs=chunks)
    np.testing.assert_array_equal(feeds[1]["state"], chunks[0]["x"] + 1)
    ignored, short = result.warnings
    assert (ignored.kind, ignored.facts["names"]) == (ChunkWarning.STATE_IGNORED, ["state"])
    assert (short.kind, short.facts["given"], short.facts["steps"]) == (ChunkWarning.REST_GENERATED, 2, 4)


def test_state_that_nothing_feeds_is_warned_of(looped):
    result, _ = looped(plain_decoder(", float[1,4] conv_cache"), 2)
    warning = result.warnings[0]
    assert (warning.kind, warning.facts["names"]) == (LoopWarning.UNPAIRED_STATE, ["conv_cache"])


def test_a_model_that_picks_its_own_token_can_have_it_carried(looped):
    io = "(int64[1,n] ids, int64[1,t] mask, float[1,p] past) => (int64[1,1] picked, float[1,t] present)"
    body = "new = Cast<to=1>(ids)  present = Concat<axis=1>(past, new)  picked = ReduceSum(mask, axis)"
    _, feeds = looped(build(body, io, axis=[1]), 3, carry="picked=ids", inputs={"ids": PROMPT})
    assert listed(feeds, "ids") == [PROMPT.tolist(), [[3]], [[4]]]


def test_a_cache_that_holds_only_a_window_keeps_its_length(looped):
    _, feeds = looped(fused_decoder("kv_cache_dim", window=5, evicts=True), 6, inputs={"input_ids": PROMPT})
    assert {step["past_key_values.0.key"].shape for step in feeds} == {(1, 2, 5, 8)}
    assert [step["attention_mask"].size for step in feeds] == [3, 4, 5, 6, 7, 8]


def test_such_a_cache_is_read_in_some_sample_without_a_loop():
    source, swapped = (
        fused_decoder("kv_cache_dim", caches, window=5, evicts=True)
        for caches in ("past_key, past_value", "past_value, past_key")
    )
    assert verify(source, source).verdict == "exact"
    assert (
        verify(source, swapped, samples=1).to_frame().query("tensor == 'logits'").max_abs_error.iloc[0] > 0.1
    )


def test_a_fused_cache_that_is_fixed_as_long_as_the_mask_is_filled_and_not_grown(monkeypatch):
    partition(save(fused_decoder()), cuts="packed", dim={"batch": 1, "length": 1, "past": 4, "total": 4})
    seen = watch_feeds(monkeypatch)
    assert verify("model.onnx", "parts", steps=3, samples=1).verdict == "exact"
    feeds = [step for step in seen if {"packed", "attention_mask"} <= step.keys() or "total" in step]
    caches = [step["past_key_values.0.key"] for step in feeds]
    assert [cache.any((0, 1, 3)).tolist() for cache in caches] == [[0, 0, 0, 0], [1, 0, 0, 0], [1, 1, 0, 0]]


def test_state_that_only_its_type_suggests_is_warned_of(looped):
    io = (
        "(float[1,8] audio, float[1,3] tail, float[1,2] h) "
        "=> (float[1,8] clean, float[1,3] rest, float[1,2] hn)"
    )
    model = build("clean = Neg(audio)  rest = Neg(tail)  hn = Cos(h)", io)
    warning, *_ = looped(model, 2)[0].warnings
    assert warning.kind is LoopWarning.POSSIBLE_PAIR
    assert (warning.facts["names"], warning.facts["flag"]) == (["tail"], "--carry rest=tail")
    assert LoopWarning.POSSIBLE_PAIR not in kinds(looped(model, 2, carry="rest=tail")[0].warnings)
