"""Generated inputs for a model with a key/value cache."""

import onnxruntime_extensions
import pytest

from partitioner import SeamError, partition
from tests.onnx_seam.data.test_generator import drawn
from tests.support.decoders import fused_decoder, plain_decoder
from tests.support.messages import facts
from tests.support.models import build, save
from verifier import verify
from verifier.samples.output_stats import CoverageWarning


def test_each_sample_gives_up_another_of_the_batch_the_past_and_the_prompt():
    samples = drawn(fused_decoder("kv_cache_dim"))
    shapes = [(*each["input_ids"].shape, *each["past_key_values.0.key"].shape[2:]) for each in samples]
    assert shapes == [(1, 12, 3, 8), (3, 7, 0, 8), (2, 1, 2, 8)]
    assert samples[0]["attention_mask"].all() and samples[2]["attention_mask"].all()


@pytest.mark.parametrize("seed", range(3))
def test_keys_and_values_that_are_swapped_fail_on_the_first_sample(seed):
    result = verify(fused_decoder(), fused_decoder(caches="past_value, past_key"), samples=1, seed=seed)
    assert result.blame.node == "GroupQueryAttention_mixed"


def test_an_open_head_size_needs_no_flag():
    result = verify(fused_decoder("kv_cache_dim"), fused_decoder("kv_cache_dim"))
    assert (result.verdict, result.warnings) == ("exact", [])


@pytest.mark.parametrize(
    "attention",
    [
        "com.microsoft.MultiHeadAttention<num_heads=2>(q, q, q, , , , earlier_k, earlier_v)",
        "Attention<q_num_heads=2, kv_num_heads=2>(q, q, q, , earlier_k, earlier_v)",
    ],
)
def test_other_attention_ops_give_their_head_size_too(attention):
    io = "(float[1,1,4] x, float[1,2,p,head] earlier_k, float[1,2,p,head] earlier_v) => (float[1,1,22] y)"
    body = f"wide = MatMul(x, w)  q = Tanh(wide)  y, k, v = {attention}"
    model = build(body, io, opset=23, ir=11, domains={"com.microsoft": 1}, w=(4, 22))
    assert drawn(model, 1)[0]["earlier_v"].shape == (1, 2, 3, 11)


def test_a_head_size_is_found_behind_a_custom_op():
    io = "(float[1,1,22] x, float[1,2,p,head] past_k, float[1,2,p,head] past_v) => (float[1,1,22] y)"
    body = """low, high = ai.onnx.contrib.NegPos(x)  q = Reshape(high, to)
              y, k, v = com.microsoft.MultiHeadAttention<num_heads=2>(q, q, q, , , , past_k, past_v)"""
    model = build(body, io, domains={"com.microsoft": 1, "ai.onnx.contrib": 1}, to=[1, 1, 22])
    assert verify(model, model, custom_ops=onnxruntime_extensions.get_library_path()).passed


def test_a_cache_that_is_always_empty_is_warned_of():
    (warning,) = verify(plain_decoder(), plain_decoder(), dim={"past": 0}).warnings
    assert facts([warning], CoverageWarning.EMPTY_INPUTS)["names"] == ["past_key"]
    io = "(float[1,3] x, float[1,p] past) => (float[3] y)"
    takes_no_past = build("all = Concat<axis=1>(past, x)  y = Reshape(all, to)", io, to=[3])
    warnings = verify(takes_no_past, takes_no_past).warnings
    assert facts(warnings, CoverageWarning.EMPTY_INPUTS)["names"] == ["past"]


def test_when_nothing_runs_the_cause_and_the_flag_come_first():
    caches = ", ".join(f"float[1,width] cache{number}" for number in range(60))
    model = build("y = Reshape(cache0, to)", f"({caches}) => (float[1013] y)", to=[1013])
    with pytest.raises(SeamError) as caught:
        verify(model, model)
    cause, flag, _ = str(caught.value).splitlines()
    assert (
        "Reshape" in cause and flag.endswith("guessed: --dim width=3") and "cache59" not in str(caught.value)
    )
    assert verify(model, model, dim="width=1013").passed


def test_an_unread_input_may_have_a_formula_for_a_size():
    model = build("a = Neg(x)  y = Abs(a)", "(float[2,4] x, float[frames,4] unread) => (float[2,4] y)")
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "frames / 2"
    partition(save(model), cuts="a")
    assert verify("model.onnx", "parts").verdict == "exact"


@pytest.mark.parametrize("view", ["Transpose(head)", "Transpose<perm=[1,0]>(head)", "Reshape(head, rows)"])
def test_ids_range_over_a_table_that_is_a_view_of_the_output_weight(view):
    body = f"table = {view}  new = Gather(table, ids)  logits = MatMul(new, head)"
    model = build(body, "(int64[1,500] ids) => (float[1,500,40] logits)", head=(8, 40), rows=[40, -1])
    assert set(drawn(model, 1)[0]["ids"].ravel()) == set(range(40))
