"""What `--steps` finds, and how it says so."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pandas
import pytest
from onnx import helper

from partitioner import SeamError, partition
from tests.support.decoders import PROMPT, VOCABULARY, accumulator, fused_decoder, plain_decoder
from tests.support.judge import run_plain
from tests.support.messages import facts
from tests.support.models import build, folder_of, normal, save
from tests.support.schemas import validate
from verifier import verify
from verifier.executors import steps
from verifier.report.summary import summary
from verifier.suites import baseline
from verifier.suites.reader import read_suite
from verifier.suites.runner import run_case
from verifier.verdict.warnings import ToleranceWarning

ONES = {"x": np.ones((1, 8), np.float32)}


def test_a_correct_split_is_exact_at_every_step():
    partition(save(fused_decoder("kv_cache_dim")), cuts="packed")
    result = verify("model.onnx", "parts", steps=12)
    assert (result.verdict, result.warnings, result.steps.token_agreement) == ("exact", [], 1)
    assert sorted(result.to_frame().query("tensor == 'logits' and sample == 2").step) == list(range(12))


def test_a_window_shows_once_the_text_outgrows_it_and_is_blamed_on_its_node():
    source, windowed, prompt = fused_decoder(), fused_decoder(window=24), {"input_ids": PROMPT}
    short = verify(source, windowed, steps=22, inputs=prompt)
    assert short.steps.first_failure is None and short.blame.sample in short.edge_case_samples
    result = verify(source, windowed, steps=30, inputs=prompt)
    assert result.steps.first_failure == 22  # when there are 25 tokens
    assert result.blame.node == "GroupQueryAttention_mixed" and result.blame.step >= 22


def test_each_side_carries_its_own_state_so_a_leak_adds_up():
    source, leaky = accumulator(), accumulator(0.999)
    assert verify(source, leaky, min_sqnr=40).passed
    result = verify(source, leaky, min_sqnr=40, steps=50, inputs=[ONES] * 50)
    counts = np.arange(1, 51)
    errors = counts - (1 - 0.999**counts) / 0.001
    assert [point.max_abs_error for point in result.steps.points] == pytest.approx(errors, rel=2e-3, abs=1e-5)
    assert result.steps.first_failure == np.argmax(errors / counts > 0.01)
    assert min(point.own_sqnr_db for point in result.steps.points) > 59
    assert result.blame.node == "Mul_old"


def test_the_headline_counts_edge_case_samples_apart_from_those_that_are_looped():
    body = "state_out = Add(x, state_in)  y = MatMul(state_out, w1)"
    io = "(float[batch,4] x, float[batch,4] state_in) => (float[batch,4] y, float[batch,4] state_out)"
    changed = build(body.replace("x, state_in", "state_in, x"), io)
    result = verify(build(body, io), changed, steps=5, samples=2)
    assert result.run["samples"] == 3 and len(result.run["aimed"]) == 1
    assert "(1 part on the CPU, 2 generated samples, 5 steps, 1 edge case)" in summary(result)


def test_state_that_is_made_by_one_part_and_read_by_another_drifts_too():
    partition(save(accumulator()), cuts="old")
    save(accumulator(0.999), "leaky.onnx")
    result = verify("leaky.onnx", "parts", min_sqnr=40, steps=50, inputs=[ONES] * 50)
    assert [part.status for part in result.parts] == ["fail", "inherited"]


def disagreeing_decoders():
    out = normal(8, VOCABULARY)
    return plain_decoder(), plain_decoder(out=out + normal(8, VOCABULARY, seed=1) / 4)


def greedy_picks(source, other, steps):
    """Both are fed the source's tokens."""
    ids, pasts, picks = PROMPT, [np.zeros((1, 0, 8), np.float32)] * 2, []
    for _ in range(steps):
        made = [
            run_plain(m, {"input_ids": ids, "past_key": p})
            for m, p in zip((source, other), pasts, strict=True)
        ]
        picks.append([int(each["logits"][0, -1].argmax()) for each in made])
        ids, pasts = np.array([picks[-1][:1]]), [each["present_key"] for each in made]
    return np.array(picks).T


def test_tokens_that_differ_are_counted_and_warned_of_though_every_step_passes():
    models = disagreeing_decoders()
    reference, candidate = greedy_picks(*models, 30)
    first, share = int(np.argmax(candidate != reference)), np.mean(candidate == reference)
    assert 0 < share < 1
    options = {"steps": 30, "inputs": {"input_ids": PROMPT}}
    result = verify(*models, min_sqnr=6, **options)
    assert result.passed and result.steps.token_agreement == share
    assert tuple(vars(result.steps.first_miss).values()) == (first, 0, reference[first], candidate[first])
    assert facts(result.warnings, ToleranceWarning.OTHER_TOKENS)["step"] == first
    assert verify(*models, min_top1=share, **options).passed
    stricter = verify(*models, min_top1=share + 0.01, **options)
    assert stricter.steps.first_failure == first and stricter.blame.node == "MatMul_logits"
    assert candidate[stricter.blame.step] != reference[stricter.blame.step]


def test_top1_does_not_rank_the_values_of_a_cache():
    result = verify(fused_decoder(), fused_decoder(), steps=2, min_top1=1)
    assert set(result.to_frame().dropna(subset="top1_agreement").tensor) == {"logits"}


def test_the_command_reports_the_loop_in_words_and_files(run):
    for name, model in zip(("model.onnx", "part.onnx"), disagreeing_decoders(), strict=True):
        save(model, name)
    np.save("prompt.npy", PROMPT)
    words = "model.onnx part.onnx --steps 30 --inputs prompt.npy --report out"
    status, out, _ = run("verify", *words.split())
    assert status == 1 and "(1 part on the CPU, 1 given sample, 30 steps" in out
    for text in (
        "present_key -> past_key",
        "first step that fails is step 0",
        "of 30 times",
        "The first different token is at step",
    ):
        assert text in out
    validate("out/report.json", "report")
    record = json.loads(Path("out/report.json").read_text())
    assert len(record["steps"]["points"]) == 30 and "--steps 30" in record["run"]["command"]
    assert pandas.read_csv("out/tensors.csv").step.max() == 29


def test_state_of_another_shape_fails_there_and_ends_the_loop():
    io = "(float[1,2] x, float[1,n] past) => (float[1,2] y, float[1,m] present)"
    source, forgetful = (
        build(f"present = Concat<axis=1>({operands})  y = Neg(x)", io) for operands in ("past, x", "x")
    )
    result = verify(source, forgetful, steps=9)
    assert (result.steps.first_failure, len(result.steps.points)) == (1, 2)
    assert result.blame.node == "Concat_present"


def test_a_part_that_stops_running_fails_with_its_step():
    io = "(float[1,1] x, float[1,n] past) => (float[1,m] y, float[1,m] present)"
    body = """present = Concat<axis=1>(past, x)  end = Shape<start=1>(present)
        bias = Slice(table, zero, end)  y = Add(present, bias)"""
    long, short = (build(body, io, table=np.ones(size, np.float32), zero=[0]) for size in (9, 5))
    result = verify(long, short, steps=8, samples=1)
    assert result.steps.first_failure == 5 and "sample 0 at step 5" in result.problems[0].message
    with pytest.raises(SeamError, match=r"(?s)source .* at step 9: .*--steps 9"):
        verify(long, long, steps=20)


def test_parts_that_were_made_for_one_length_are_not_at_fault(refused):
    partition(save(plain_decoder()), cuts="mean", dim={"past": 4})
    assert "at step 1, 'past_key' is [2,16,8], but part_0.onnx was made for" in refused(
        "verify", "model.onnx", "parts", "--steps", 3
    )


def test_state_that_a_compiler_keeps_in_int8_passes_as_it_is():
    io = "(float[1,8] x, int8[1,8] state) => (float[1,8] y, int8[1,8] stateN)"
    body = """old = DequantizeLinear(state, s, z)  sum = Add(old, x)  y = Neg(sum)
        stateN = QuantizeLinear(sum, s, z)"""
    options = {"steps": 10, "inputs": [ONES] * 10, "min_sqnr": 30}
    assert verify(accumulator(), build(body, io, s=0.1, z=np.int8(0)), **options).verdict == "pass"
    saturating = verify(accumulator(), build(body, io, s=0.05, z=np.int8(0)), **options)
    assert saturating.steps.first_failure == 6  # 127 steps of 0.05 end below 7


def test_a_piece_of_the_loop_gets_the_state_that_it_does_not_make_from_the_source():
    piece = build("old = Mul(state, k)", "(float[batch,8] state) => (float[batch,8] old)", k=1.0)
    assert verify(accumulator(), folder_of(a=piece), steps=4, partial=True).verdict == "exact"


@pytest.mark.slow
def test_workers_give_the_serial_result_on_given_chunks():
    save(accumulator()), save(accumulator(0.9), "leaky.onnx")
    options = {"steps": 4, "inputs": [{"x": normal(1, 8, seed=seed)} for seed in range(8)]}
    serial, spread = (verify("model.onnx", "leaky.onnx", jobs=jobs, **options) for jobs in (1, 2))
    assert (serial.steps, serial.blame) == (spread.steps, spread.blame)
    pandas.testing.assert_frame_equal(serial.to_frame(), spread.to_frame())


def test_layers_are_ranked_at_a_step_that_has_state():
    result = verify(accumulator(), accumulator(0.9), steps=4, samples=1, layers=True)
    assert [row.node for row in result.layers.costly] == ["Mul_old"]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_steps_even_on_given_chunks():
    width = 1 << 16
    model = save(accumulator(width=width))

    def peak(steps):
        chunks = ({"x": np.full((1, width), step, np.float32)} for step in range(steps))
        tracemalloc.start()
        assert len(verify(model, model, steps=steps, inputs=chunks).steps.points) == steps
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    short = min(peak(10), peak(10))
    assert peak(100) < short + 4 * width * 4


@pytest.mark.slow
def test_a_long_run_keeps_every_step_of_the_outputs_and_the_worst_of_the_state(monkeypatch):
    options = {"steps": 60, "samples": 1, "min_sqnr": 30}
    whole = verify(accumulator(), accumulator(0.99), **options)
    monkeypatch.setattr(steps, "MAX_ROWS", 20)
    thinned = verify(accumulator(), accumulator(0.99), **options)
    counts = thinned.to_frame().query("mode == 'chained'").tensor.value_counts()
    assert counts["y"] == 60 and counts["stateN"] < 15
    assert (thinned.steps, thinned.blame) == (whole.steps, whole.blame)
    assert baseline.baseline_record(thinned) == baseline.baseline_record(whole)


@pytest.mark.slow
def test_a_suite_runs_the_loop_and_its_baseline_notices_drift_and_fewer_steps():
    save(accumulator(names=("a", "b")))

    def failure(keeps, steps, update=False):
        save(accumulator(keeps, ("a", "b")), "part.onnx")
        Path("s.seam.toml").write_text(
            '[[case]]\nsource = "model.onnx"\nparts = "part.onnx"\nmin_sqnr = 20\n'
            f'steps = {steps}\ncarry = {{ b = "a" }}\n'
        )
        (case,) = read_suite(Path("s.seam.toml").absolute())
        return run_case(case, Path("out"), Path("stored.json"), update).failure

    assert failure(0.9999, 10, update=True) == failure(0.9999, 10) == ""
    assert "max_abs_error of output 'y' went from" in failure(0.999, 10)
    assert "the steps went from 10 to 5" in failure(0.9999, 5)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--steps 0", "1 or more"),
        ("--carry b=a", "Add --steps"),
        ("--steps 2", "--carry b=a"),
        ("--steps 2 --carry a=b", "Write the output first"),
        ("--steps 2 --carry b=c", "not an input"),
        ("--steps 2 --carry b=a --carry y=a", "two outputs"),
    ],
)
def test_misuse_is_explained(refused, flags, words):
    model = save(accumulator(names=("a", "b")))
    assert words in refused("verify", model, model, *flags.split())


def stale(model, output, past):
    """The model goes on using its new state, but gives out the old."""
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = ["fresh" if name == output else name for name in names]
    model.graph.node.append(helper.make_node("Identity", [past], [output]))
    return model


def test_stale_state_is_blamed_on_the_node_that_should_have_made_it():
    blame = verify(accumulator(), stale(accumulator(), "stateN", "state"), steps=3).blame
    assert (blame.node, blame.tensor) == ("Add_stateN", "stateN")


def test_a_loop_that_ends_early_says_so():
    result = verify(plain_decoder(), stale(plain_decoder(), "present_key", "past_key"), steps=5)
    assert "could not go on after step 0" in summary(result)
    assert result.blame.node == "Concat_present_key"
    few = [{"x": normal(1, 8, seed=seed)} for seed in range(7)]
    assert "could not go on" not in summary(verify(accumulator(), accumulator(0.5), steps=5, inputs=few))
