"""Generated inputs: their sizes, their values, and the search for ones that run."""

import json

import numpy as np
import pytest

from onnx_seam.backends.registry import create_backend, default_choice
from onnx_seam.backends.runner import Runner
from onnx_seam.data import size_checks
from onnx_seam.data.generator import InputGenerator, NoRunnableInputsError
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.reader import load_model
from onnx_seam.shapes.inference import infer_types
from onnx_seam.util.errors import RunError
from tests.support.messages import facts
from tests.support.models import attention_on_frames, build, normal, save
from verifier import verify
from verifier.samples.output_stats import CoverageWarning


def drawn(model, count=3, **options):
    graph = Graph(load_model(model))
    generator, runner = InputGenerator(graph, **options), Runner(graph, create_backend(default_choice()))
    return [generator.draw(index, lambda _, feeds: runner.run(feeds))[0] for index in range(count)]


def test_dynamic_sizes_are_above_one_shared_by_symbol_and_varied():
    samples = drawn(build("y = MatMul(p, q)", "(float[b,m,k] p, float[b,k,n] q) => (float[b,m,n] y)"))
    for p, q in (sample.values() for sample in samples):
        assert (
            min(p.shape + q.shape) > 1
            and (p.shape[0], p.shape[2]) == q.shape[:2]
            and p.shape[1] != p.shape[2]
        )
    assert len({sample["p"].shape for sample in samples}) == 3


def test_a_sample_depends_only_on_the_seed_and_its_index():
    model = build("y = Neg(x)")
    np.testing.assert_equal(drawn(model, 5, seed=1)[:3], drawn(model, 3, seed=1))
    assert len({sample["x"].tobytes() for seed in (1, 2) for sample in drawn(model, 5, seed=seed)}) == 10


@pytest.mark.parametrize("shape", ["n,16", "n,length"])
def test_a_mask_may_be_cast_and_multiplied(shape):
    io = f"(float[{shape}] x, int64[{shape}] mask) => (float[{shape}] y)"
    for sample in drawn(build("m = Cast<to=1>(mask)  y = Mul(x, m)", io)):
        assert sample["x"].shape == sample["mask"].shape and set(sample["mask"].flat) == {0, 1}


def test_indices_span_their_table_through_casts_and_offsets():
    body = "c = Cast<to=7>(p)  shifted = Add(c, two)  y = Gather(table, shifted)"
    values = np.concatenate(
        [
            s["p"].ravel()
            for s in drawn(build(body, "(int32[b,n] p) => (float[b,n,2] y)", table=(7, 2), two=2))
        ]
    )
    assert set(values) == {0, 1, 2, 3, 4}


def test_a_mask_is_known_by_its_use_and_has_padding():
    body = "f = Cast<to=1>(q)  inverse = Sub(one, f)  y = Mul(inverse, one)"
    for sample in drawn(build(body, "(int64[b,n] q) => (float[b,n] y)", one=1.0)):
        assert sample["q"][0].all() and sample["q"][:, 0].all() and set(sample["q"].ravel()) == {0, 1}


def test_lengths_match_their_sequences():
    model = build(
        'y = GRU<hidden_size=2>(x, w, r, "", q)',
        "(float[t,batch,3] x, int32[batch] q) => (float[t,1,batch,2] y)",
        w=(1, 6, 3),
        r=(1, 6, 2),
    )
    for sample in drawn(model):
        assert sample["q"].max() == len(sample["x"]) and sample["q"].min() > 0


def test_divisors_are_positive():
    assert all(
        (s["q"] > 0).all()
        for s in drawn(build("y = Div(x, q)", "(float[2,4] x, float[4] q) => (float[2,4] y)"))
    )


def test_a_compared_constant_is_tried_and_so_is_the_other_side():
    model = build(
        "hit = Equal(q, rate)  n = Neg(x)  y = Where(hit, x, n)",
        "(float[2,4] x, int64 q) => (float[2,4] y)",
        rate=44100,
    )
    rates = [int(sample["q"]) for sample in drawn(model)]
    assert rates[0] == 44100 != rates[1]


def test_a_cache_its_mask_and_its_positions_agree():
    io = """(float[b,2,n,4] new, float[b,2,p,4] past_key, int64[b,t] attention_mask, int64[b,n] position_ids)
        => (float[b,?] y)"""
    body = (
        "all = Concat<axis=2>(past_key, new)  m = Cast<to=1>(attention_mask)  "
        "s = ReduceSum<keepdims=0>(all, axes)  y = Mul(s, m)"
    )
    model = build(body, io, axes=[1, 3])
    model.graph.input[2].type.tensor_type.shape.dim[1].dim_param = "p + 1"  # as exporters wrongly name it
    for sample in drawn(model):
        past, new = sample["past_key"].shape[2], sample["new"].shape[2]
        assert past > 0 and new > 1 and sample["attention_mask"].shape[1] == past + new
        assert sample["position_ids"][0].tolist() == list(range(past, past + new))


@pytest.mark.parametrize(
    ("body", "io", "weights"),
    [
        ("y = Reshape(x, to)", "(float[b,n] x) => (float[b,?,64] y)", {"to": [0, -1, 64]}),
        ("y = Reshape(x, to)", "(float[b,n] x) => (float[576] y)", {"to": [576]}),
        ("y = Conv(x, k)", "(float[?,?,?,?] x) => (float[?,?,?,?] y)", {"k": (2, 5, 3, 3)}),
        ("y = Add(x, z)", "(float[a,b] x, float[c,d] z) => (float[?,?] y)", {}),
        ("y = Transpose<perm=[2,1,0]>(x)", "(float[] x) => (float[?,?,?] y)", {}),
        ("y = ConcatFromSequence<axis=0>(x)", "(seq(float[2,4]) x) => (float[?,4] y)", {}),
        ("l = Log(x)  y = Acos(x)", "(float[9,9] x) => (float[9,9] y)", {}),
    ],
)
def test_sizes_and_values_are_searched_until_the_model_runs(body, io, weights):
    model = build(body, io, **weights)
    result = verify(model, model)
    assert (result.verdict, result.run["samples"], result.to_frame().nan_count.sum()) == ("exact", 3, 0)


def test_when_nothing_runs_the_flags_are_named_and_they_work(refused, run):
    save(build("y = Reshape(x, to)", "(float[n] x) => (float[997] y)", to=[997]))
    assert "--shape" in refused("verify", "model.onnx", "model.onnx")
    assert run("verify", "model.onnx", "model.onnx", "--shape", "x=997").status == 0
    assert run("verify", "model.onnx", "model.onnx", "--dim", "n=997").status == 0


def test_ranges_and_values_override():
    model = build("y = Neg(x)", "(float[50] x, int64[99] n, float[k] v, bool b) => (float[50] y)")
    (sample,) = drawn(model, 1, ranges=["x=-3,-2", "n=5,7"], values={"v": "0.5,1", "b": "false"})
    assert sample["x"].min() >= -3 and sample["x"].max() <= -2 and set(sample["n"]) == {5, 6, 7}
    assert (sample["v"].tolist(), sample["b"].item()) == ([0.5, 1], False)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--range", "x=3,1"], "not a range"),
        (["--range", "n=0,999"], "not a range of uint8"),
        (["--value", "n=1.5"], "not a value of uint8"),
        (["--value", "x=1,2,3"], "but it is [2,4]"),
        (["--value", "z=1"], "not an input"),
        (["--samples", "0"], "1 or more"),
        (["--atol", "-1"], "atol is -1"),
        (["--atol", "nan"], "atol is nan"),
        (["--min-cosine", "2"], "from -1 to 1"),
    ],
)
def test_bad_overrides_are_refused(refused, words, message):
    save(build("y = Neg(x)", "(float[2,4] x, uint8 n) => (float[2,4] y)"))
    assert message in refused("verify", "model.onnx", "model.onnx", *words)


@pytest.mark.parametrize(
    ("body", "warning"),
    [
        ("y = Sub(x, x)", "constant"),
        ("y = Mul(x, tiny)", "near zero"),
        ("z = Sub(x, x)  y = Add(z, row)", "the same for every sample"),
    ],
)
def test_a_pass_that_proves_little_says_so(body, warning):
    model = build(body, tiny=1e-8, row=(4,))
    (said,) = verify(model, model).warnings
    assert warning in said


@pytest.mark.parametrize(("where", "kept"), [("q, x, low", True), ("q, low, x", False)])
def test_a_mask_of_one_row_has_tokens_and_padding_whichever_way_round_it_is(where, kept):
    model = build(f"y = Where({where})", "(float[1,n] x, bool[1,n] q) => (float[1,n] y)", low=-np.inf)
    masks = [sample["q"][0] for sample in drawn(model)]
    assert all(mask[0] == kept for mask in masks) and {bool(mask[-1]) for mask in masks} == {True, False}


@pytest.mark.parametrize(
    ("body", "io"),
    [
        ("a = Neg(x)  y = Add(a, table)", "(float[b,n,4] x) => (float[b,n,4] y)"),
        (
            "a = Concat<axis=1>(x, z)  y = Mul(a, all)",
            "(float[b,s] x, float[b,p] z, float[b,t] all) => (float[b,t] y)",
        ),
    ],
)
def test_sizes_that_must_match_something_are_found_before_falling_back_to_one(body, io):
    assert all(min(sample["x"].shape) > 1 for sample in drawn(build(body, io, table=(1, 77, 4))))


def test_a_size_that_only_ran_at_one_is_warned_of():
    model = build("y = Squeeze(x, first)", "(float[b,4] x) => (float[4] y)", first=[0])
    assert facts(verify(model, model).warnings, CoverageWarning.DIMS_AT_ONE)["names"] == ["b"]
    assert verify(model, model, dim="b=1").warnings == []


@pytest.mark.parametrize(("operands", "width"), [('p, "", ""', 96), ("q, p, p", 24)])
def test_an_open_head_size_follows_from_the_projection(operands, width):
    body = (
        "q = MatMul(x, wq)  p = MatMul(x, w)  y, k, v = com.microsoft.GroupQueryAttention"
        f"<num_heads=2, kv_num_heads=1>({operands}, past_k, past_v, last, total)"
    )
    io = "(float[1,1,4] x, float[1,1,2,head] past_k, float[1,1,2,head] past_v) => (float[1,1,48] y)"
    lengths = {"last": np.array([2], np.int32), "total": np.array(3, np.int32)}
    model = build(body, io, domains={"com.microsoft": 1}, wq=(4, 48), w=(4, width), **lengths)
    assert drawn(model, 1)[0]["past_k"].shape == (1, 1, 2, 24)


@pytest.mark.parametrize(
    "change", ["s = Mul(p, half)", "n = Shape<start=2>(p)  m = Slice(far, zero, n)  s = Add(p, m)"]
)
def test_a_generated_signal_has_enough_frames_to_show_a_fault_in_attention(change):
    source = attention_on_frames("s = Identity(p)")
    assert verify(source, attention_on_frames(change)).verdict == "fail"
    assert verify(source, attention_on_frames("n = Neg(p)  s = Neg(n)")).passed


def test_a_device_gets_a_signal_of_several_frames():
    source = attention_on_frames("s = Identity(p)")
    rows = verify(source, source, backend="reference").rows
    assert all(json.loads(row.metrics.shape)[1] > 1 for row in rows)


def test_a_signal_that_a_reshape_cuts_into_frames_gets_more_than_one():
    body = """n = Shape<start=1>(x)  r = Mod(n, hop)  m = Sub(hop, r)  pads = Concat<axis=0>(zeros, m)
              p = Pad(x, pads)  f = Reshape(p, frames)  y = Softmax<axis=1>(f)"""
    sizes = {"hop": np.array([256]), "zeros": np.array([0, 0, 0]), "frames": np.array([1, -1, 256])}
    model = build(body, "(float[1,samples] x) => (float[1,T,256] y)", **sizes)
    assert all(json.loads(row.metrics.shape)[1] > 1 for row in verify(model, model).rows)


def test_a_norms_scale_gives_a_generated_signal_its_channels():
    body = "n = InstanceNormalization(x, g, g)  y = Conv(n, k)"
    model = build(body, "(float[N,channels,samples] x) => (float[N,2,T] y)", g=[1.0], k=normal(2, 1, 200))
    assert verify(model, model).verdict == "exact"


def test_the_frames_of_each_size_are_inferred_only_once(monkeypatch):
    inferred = []

    def infer_and_count(graph, specs, choice):
        inferred.append(specs["x"].shape)
        return infer_types(graph, specs, choice)

    def refuse(index, feeds):
        raise RunError("no inputs suit")

    monkeypatch.setattr(size_checks, "infer_types", infer_and_count)
    generator = InputGenerator(Graph(load_model(attention_on_frames("s = Identity(p)"))))
    for variant in range(3):
        with pytest.raises(NoRunnableInputsError):
            generator.draw(variant, refuse)
    assert len(inferred) == len(set(inferred)) > 3
