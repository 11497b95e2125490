"""Small models that run in a loop, and a way to see what they are fed."""

import numpy as np

from onnx_seam.backends.ort import OrtSession
from onnx_seam.chain.parts import Stepper
from onnx_seam.graph.editing import rename_tensors
from tests.support.models import build, normal

CONTRIB = {"opset": 21, "ir": 10, "domains": {"com.microsoft": 1}}
PROMPT = np.array([[7, 2, 9]])
VOCABULARY = 40


def with_hub_names(model):
    """Name the caches as Hugging Face's exports do, which the text format cannot, as it takes no dots."""
    names = {
        f"{short}_{kind}": f"{full}.0.{kind}"
        for short, full in (("past", "past_key_values"), ("present", "present"))
        for kind in ("key", "value")
    }
    rename_tensors(model.graph, names)
    return model


def fused_decoder(head="8", caches="past_key, past_value", window=-1, evicts=False):
    """A decoder with one GroupQueryAttention, which takes any two of a batch, a prompt and a past."""
    past, present = (f"float[batch,2,{length},{head}]" for length in ("past", "total"))
    io = (
        f"(int64[batch,length] input_ids, int64[batch,total] attention_mask, "
        f"{past} past_key, {past} past_value)"
        f" => (float[batch,length,{VOCABULARY}] logits, {present} present_key, {present} present_value)"
    )
    body = f"""
        packed = Gather(table, input_ids)
        seen = ReduceSum<keepdims=0>(attention_mask, axis)  end = Sub(seen, one)  ends = Cast<to=6>(end)
        sizes = Shape(attention_mask)  size = Gather(sizes, one)  total = Cast<to=6>(size)
        mixed, present_key, present_value = com.microsoft.GroupQueryAttention
            <num_heads=4, kv_num_heads=2, local_window_size={window}{", sliding_window_cache=1" * evicts}>
            (packed, , , {caches}, ends, total)
        logits = MatMul(mixed, out)"""
    out = normal(32, VOCABULARY)
    return with_hub_names(build(body, io, table=normal(VOCABULARY, 64), out=out, axis=[1], one=1, **CONTRIB))


def plain_decoder(extra_inputs="", out=None):
    """A decoder whose next token follows from the mean of the past, so that any error in that stays."""
    io = (
        f"(int64[batch,length] input_ids, float[batch,past,8] past_key{extra_inputs})"
        f" => (float[batch,length,{VOCABULARY}] logits, float[batch,total,8] present_key)"
    )
    body = """
        new = Gather(table, input_ids)  present_key = Concat<axis=1>(past_key, new)
        mean = ReduceMean(present_key, axis)  mixed = Add(new, mean)  logits = MatMul(mixed, out)"""
    return build(
        body, io, table=normal(VOCABULARY, 8), out=normal(8, VOCABULARY) if out is None else out, axis=[1]
    )


def accumulator(keeps=1.0, names=("state", "stateN"), width=8):
    """A streaming model that adds each chunk to `keeps` times its state."""
    taken, given = names
    rows = f"float[batch,{width}]"
    io = f"({rows} x, {rows} {taken}) => ({rows} y, {rows} {given})"
    return build(f"old = Mul({taken}, k)  {given} = Add(old, x)  y = Neg({given})", io, k=keeps)


def four_bit(accuracy_level, then="y = Identity(h)"):
    """A model with one 4-bit MatMulNBits, followed by the nodes in `then`."""
    body = (
        "h = com.microsoft.MatMulNBits"
        f"<K=512, N=512, bits=4, block_size=32, accuracy_level={accuracy_level}>(x, packed, scales)  {then}"
    )
    packed = np.random.default_rng(4).integers(0, 256, (512, 16, 16), np.uint8)
    weights = {"packed": packed, "scales": np.abs(normal(512 * 16)), "dense": normal(512, 512)}
    return build(body, "(float[1,512] x) => (float[1,512] y)", **weights, **CONTRIB)


def watch_feeds(monkeypatch, of_parts=False):
    """Return a list that gains the feeds of every successful run, or only those of the parts."""
    seen, owner = [], Stepper if of_parts else OrtSession
    real = owner.run

    def run(self, *arguments):
        outputs = real(self, *arguments)
        seen.append(dict(arguments[-1]))
        return outputs

    monkeypatch.setattr(owner, "run", run)
    return seen
