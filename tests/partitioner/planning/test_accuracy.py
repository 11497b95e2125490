"""Plans that meet a limit on their outputs."""

import itertools
import logging
import shlex
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx_seam.compare.runs import Reference
from partitioner import SeamError, partition
from partitioner.planning.accuracy.sensitivity import cheapest_cover
from partitioner.planning.accuracy.target import AccuracyNote, AccuracyWarning
from partitioner.planning.advice import Advice
from partitioner.planning.devices.profile import Rejection
from tests.support.judge import least_sqnr_with
from tests.support.messages import facts, kinds
from tests.support.models import build, noise, normal, save
from tests.support.stand_ins import FUSING, HALF, SLOPPY, Fusing, Half, Sloppy, made_on

pytestmark = pytest.mark.slow

WIDE = "(float[8,32] x) => (float[8,32] y)"
SAMPLES = [{"x": normal(8, 32, seed=seed)} for seed in range(4)]


def linear():
    """Errors in it simply add up."""
    body = """a = MatMul(x, u)  b = Neg(a)  c = MatMul(b, v)  d = Neg(c)
              e = MatMul(d, u)  f = Neg(e)  y = MatMul(f, v)"""
    return save(build(body, WIDE, u=(32, 32), v=(32, 32)))


def normed(scale):
    body = """a = MatMul(x, u)  square = Mul(a, a)  mean = ReduceMean(square, last)  root = Sqrt(mean)
              unit = Div(a, root)  y = MatMul(unit, v)"""
    return save(build(body, WIDE, u=noise("u", (32, 32)) * scale, v=(32, 32), last=[-1]))


def sloppy(**errors):
    return {"backend": SLOPPY, "provider": "npu=sim:" + ",".join(f"{k}={v}" for k, v in errors.items())}


def least_sqnr(backend, samples=SAMPLES):
    return least_sqnr_with(backend.load, samples)


def follow_advice(run, out):
    return run(*shlex.split(out.rpartition("Next: ")[2]))


def store(samples):
    Path("samples").mkdir()
    for number, sample in enumerate(samples):
        np.savez(f"samples/{number}.npz", **sample)
    return "samples"


def test_a_plan_that_meets_the_limit_is_left_alone():
    manifest = partition(linear(), **sloppy(a=0.001), min_sqnr=40, inputs=SAMPLES)
    assert [part.device for part in manifest.parts] == ["npu"] and not manifest.warnings
    assert manifest.notes[-1].kind is AccuracyNote.NOTHING_MOVED
    assert manifest.notes[-1].facts == {"after": "60.0 dB", "samples": "4 samples"}


def test_nodes_that_overflow_are_moved_and_verify_agrees(run):
    flags = ["--backend", HALF, "--min-sqnr", 60, "--inputs", store(SAMPLES)]
    status, out, _ = run("partition", normed(1000), *flags)
    assert status == 0 and made_on("cpu") == {"square", "mean"}
    assert least_sqnr(Half()) >= 60
    assert "too large for float16" in out and "dB before, and exact after" in out
    assert "with 2 kept back as a check" in out
    assert follow_advice(run, out).status == 0


def test_integers_past_int32_are_moved():
    body = "big = Mul(n, k)  rest = Mod(big, m)  z = Cast<to=1>(rest)  a = MatMul(x, u)  y = Add(a, z)"
    model = build(body, "(float[8,32] x, int64[32] n) => (float[8,32] y)", u=(32, 32), k=2**30 + 7, m=11)
    samples = [each | {"n": np.arange(32)} for each in SAMPLES]
    manifest = partition(save(model), backend=HALF, min_cosine=0.9999, inputs=samples)
    assert "big" in made_on("cpu") and "a" in made_on("npu")
    assert least_sqnr(Half(), samples) == np.inf
    assert any("too large for int32" in item.reason for item in manifest.fallbacks)


@pytest.mark.parametrize(
    ("errors", "moved"),
    [
        ({"d": 0.1, "a": 0.001}, {"d"}),
        ({"c": 0.1, "f": 0.001}, {"c"}),
        ({"b": 0.007, "e": 0.007}, {"b"}),  # either would do, and this one has less compute
    ],
)
def test_the_cheapest_nodes_that_cause_the_error_are_moved(errors, moved):
    partition(linear(), **sloppy(**errors), min_sqnr=40, inputs=SAMPLES)
    assert made_on("cpu") == moved
    assert least_sqnr(Sloppy(**errors)) >= 40


def test_a_sample_that_the_search_did_not_use_can_resume_it():
    samples = [*SAMPLES, {"x": SAMPLES[0]["x"] * 1000}]
    partition(normed(1), backend=HALF, min_sqnr=60, inputs=samples)
    assert least_sqnr(Half(), samples) >= 60 and "y" in made_on("npu")


def test_top1_is_met():
    model = save(build("a = MatMul(x, u)  b = Sin(a)  y = MatMul(b, v)", WIDE, u=(32, 32), v=(32, 32)))
    partition(model, **sloppy(b=-2), min_top1=1, inputs=SAMPLES)
    assert made_on("cpu") == {"b"}


def test_a_plan_that_misses_the_limit_is_never_written(refused):
    Path("npu.toml").write_text('[devices.npu]\npin = ["c"]')
    flags = ["--devices", "npu.toml", "--backend", SLOPPY, "--provider", "npu=sim:c=0.1,f=0.1"]
    message = refused("partition", linear(), *flags, "--min-sqnr", 40)
    assert "The best reached 20.0 dB" in message and "pins" in message


def test_generated_inputs_get_a_warning():
    manifest = partition(linear(), **sloppy(d=0.1), config="fp16")
    assert made_on("cpu") == {"d"} and AccuracyWarning.GENERATED_INPUTS in kinds(manifest.warnings)


def noisy_boundary():
    """`a` has 20 dB, and the output over 70."""
    body = "a = MatMul(x, u)  b = Tanh(a)  c = Mul(b, tiny)  d = MatMul(x, v)  y = Sub(c, d)"
    model = save(build(body, WIDE, u=(32, 32), v=(32, 32), tiny=0.001))
    return [model, "--backend", SLOPPY, "--provider", "npu=sim:a=0.1"]


def test_a_boundary_may_be_noisier_than_the_limit_in_both_commands(run):
    model, *flags = [*noisy_boundary(), "--min-sqnr", 40]
    assert run("partition", model, *flags, "--cuts", "a").status == 0 and made_on("cpu") == set()
    assert {path.suffix for path in Path("parts").iterdir()} == {".onnx", ".json"}
    assert run("verify", model, "parts", *flags).status == 0


@pytest.mark.parametrize(
    "limits", ['min_sqnr = 40\n[[rule]]\ntensor = "a"\nmin_sqnr = 30', "rtol = 0.01\natol = 0.01"]
)
def test_a_boundary_that_misses_its_own_limit_has_only_its_cause_moved(run, limits):
    """The outputs' error is nearly all from `d`, which is no reason to move that."""
    Path("own.toml").write_text(limits)
    model, *flags = [*noisy_boundary()[:-1], "npu=sim:a=0.1,d=0.001", "--config", "own.toml"]
    status, out, _ = run("partition", model, *flags, "--cuts", "a")
    assert status == 0 and made_on("cpu") == {"a"} and "20.0 dB before" in out
    assert run("verify", model, "parts", *flags).status == 0


def test_a_boundary_that_no_move_can_mend_is_named(refused):
    Path("own.toml").write_text('min_sqnr = 40\n[[rule]]\ntensor = "a"\nmin_sqnr = 30')
    Path("npu.toml").write_text('[devices.npu]\npin = ["a"]')
    flags = ["--cuts", "a", "--config", "own.toml", "--devices", "npu.toml"]
    assert "reached 20.0 dB: in 'a'" in refused("partition", *noisy_boundary(), *flags)


@pytest.mark.parametrize(
    ("selector", "words"),
    [
        ('tensor = "yy"', "Did you mean 'y'?"),
        ('tensor = "b"', "--cuts keeps a tensor at a boundary"),
        ('part = "part_0_nup.onnx"', "Did you mean 'part_0_npu.onnx'?"),
    ],
)
def test_a_rule_that_matches_nothing_is_refused(refused, selector, words):
    Path("own.toml").write_text(f"min_sqnr = 40\n[[rule]]\n{selector}\nmin_sqnr = 30")
    message = refused("partition", *noisy_boundary(), "--config", "own.toml")
    assert "matches none of" in message and words in message


def test_a_rule_must_match_the_parts_that_the_search_ends_with():
    Path("own.toml").write_text('min_sqnr = 40\n[[rule]]\npart = "part_2_npu.onnx"\nmin_sqnr = 50')
    assert len(partition(linear(), **sloppy(d=0.1), config="own.toml").parts) == 3
    Path("own.toml").write_text('min_sqnr = 40\n[[rule]]\npart = "part_0_npu.onnx"\nmin_sqnr = 50')
    with pytest.raises(SeamError, match="Moving nodes to meet the limit changed the parts"):
        partition(linear(), **sloppy(a=0.1), config="own.toml", force=True)


def test_optimized_parts_are_held_to_the_limit_too():
    """The optimiser drops the Identity, and gives its name to a node on which this device is sloppy."""
    save(build("a = MatMul(x, u)  y = Identity(a)", WIDE, u=(32, 32)))
    Path("fussy.py").write_text(
        "import onnx\nfrom tests.support.stand_ins import Sloppy\n"
        "class Fussy:\n"
        "    def load(self, path):\n"
        "        return Sloppy(y=0 if len(onnx.load(path).graph.node) == 2 else 0.1).load(path)\n"
    )
    manifest = partition("model.onnx", backend="npu=fussy:Fussy", min_sqnr=40, optimize="onnxslim")
    (part,) = manifest.parts
    assert part.nodes == 2 and "miss the accuracy limit" in part.optimization.reason


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9)), max_size=7), st.integers(1, 30))
def test_the_cover_is_enough_and_at_most_twice_the_cheapest(items, excess):
    error_ratios, costs = [error_ratio for error_ratio, _ in items], [cost for _, cost in items]
    chosen = cheapest_cover(error_ratios, costs, excess)
    assert sum(error_ratios[at] for at in chosen) >= min(excess, sum(error_ratios))
    subsets = (some for size in range(len(items) + 1) for some in itertools.combinations(items, size))
    enough = [sum(cost for _, cost in some) for some in subsets if sum(b for b, _ in some) >= excess]
    assert not enough or sum(costs[at] for at in chosen) <= 2 * min(enough)


def test_the_figure_before_is_that_of_the_sample_that_missed_the_limit():
    samples = [*SAMPLES, {"x": SAMPLES[0]["x"] * 1000}]
    partition(normed(1), backend=HALF)
    before = least_sqnr(Half(), samples)
    manifest = partition("model.onnx", backend=HALF, min_sqnr=60, inputs=samples, force=True)
    assert facts(manifest.notes[-1:], AccuracyNote.IMPROVED)["before"] == f"{before:.1f} dB"


def test_the_limit_holds_with_the_optimizations_that_an_application_gets_by_default():
    """onnxruntime then scales after the product, which has overflowed by then."""
    body = "small = Mul(x, tiny)  a = MatMul(small, u)  b = Tanh(a)  y = MatMul(b, v)"
    model = save(build(body, WIDE, tiny=1e-30, u=noise("u", (32, 32)) * 1e10, v=(32, 32)))
    samples = [{"x": each["x"] * 1e30} for each in SAMPLES]
    application = SimpleNamespace(load=onnxruntime.InferenceSession)
    partition(model, provider="npu=CPU")
    assert not least_sqnr(application, samples) >= 40
    partition(model, provider="npu=CPU", min_sqnr=40, inputs=samples, force=True)
    assert made_on("cpu") == {"small"} and least_sqnr(application, samples) >= 40


def test_a_lone_elementwise_node_between_moved_ones_gets_no_part_of_its_own():
    body = "a = MatMul(x, u)  b = Neg(a)  c = Abs(b)  d = Neg(c)  y = MatMul(d, v)"
    partition(save(build(body, WIDE, u=(32, 32), v=(32, 32))), **sloppy(b=0.1, d=0.1), min_sqnr=40)
    assert made_on("cpu") == {"b", "c", "d"}


def test_the_repeats_of_a_faulty_fusion_get_the_same_remedy_without_a_search():
    def loads_for(count):
        block = "a@ = MatMul(h@, u)  s@ = Sin(a@)  b@ = Abs(s@)  n@ = Neg(b@)  h# = Add(h@, n@)"
        body = " ".join(block.replace("@", str(at)).replace("#", str(at + 1)) for at in range(count))
        save(build(f"h0 = Relu(x) {body} y = Relu(h{count})", WIDE, u=noise("u", (32, 32)) / 8))
        Path("loads.log").write_text("")
        manifest = partition("model.onnx", backend=FUSING, min_sqnr=60, inputs=SAMPLES, force=True)
        (fallback,) = manifest.fallbacks
        assert len(fallback.nodes) == count and "when compiled together" in fallback.reason
        return len(Path("loads.log").read_text().split())

    assert loads_for(8) <= loads_for(1) + 7 * 10 and least_sqnr(Fusing()) >= 60


def test_a_boolean_boundary_that_flips_harmlessly_is_excused_but_an_output_never_is(run):
    body = "a = MatMul(x, u)  is_big = Greater(a, one)  rest = Sub(a, one)  y = Where(is_big, rest, zero)"
    save(build(body, WIDE, u=(32, 32), one=1.0, zero=0.0))
    Path("npu.toml").write_text('[devices.npu]\ndeny = ["Where"]')
    flags = ["--devices", "npu.toml", "--backend", SLOPPY, "--provider", "npu=sim:a=0.05", "--min-sqnr", 20]
    status, out, _ = run("partition", "model.onnx", *flags, "--inputs", store(SAMPLES))
    assert status == 0 and made_on("cpu") == {"y"} and follow_advice(run, out).status == 0
    Path("own.toml").write_text("min_sqnr = 40\n[[rule]]\nexcuse = true")
    assert follow_advice(run, out.replace("--min-sqnr 20.0", "--config own.toml")).status == 1


def test_errors_that_cancel_across_parts_do_not_fool_the_plan_as_they_would_not_verify(run):
    flags = ["--backend", SLOPPY, "--provider", "npu=sim:b=0.25,f=-0.2", "--cuts", "c", "--min-sqnr", 40]
    status, out, _ = run("partition", linear(), *flags)
    assert status == 0 and follow_advice(run, out).status == 0


def test_the_figure_before_is_the_isolated_one_where_errors_cancel_across_parts():
    manifest = partition(linear(), **sloppy(b=0.25, f=-0.2), cuts="c", min_sqnr=40)
    assert facts(manifest.notes, AccuracyNote.IMPROVED)["before"] == f"{-20 * np.log10(0.2):.1f} dB"


def test_each_round_logs_its_samples_its_accuracy_and_its_moves(caplog):
    caplog.set_level(logging.INFO, "partitioner.planning.accuracy")
    partition(linear(), **sloppy(d=0.1), min_sqnr=40, inputs=SAMPLES)
    first, *trials, moved, second, full = (r.getMessage() for r in caplog.records if ".accuracy." in r.name)
    assert any("alone, 'Neg_d': 100" in trial for trial in trials)
    assert first == "accuracy, round 1: 1 part on samples [0, 1]: 20.0 dB"
    assert moved == f"moved 'Neg_d': {Rejection.OVER_LIMIT_ALONE(op='Neg')}"
    assert "round 2" in second and full.startswith("full check")


def test_the_source_is_loaded_once_for_all_estimates(monkeypatch):
    runners, new_runner = [], Reference.new_runner
    monkeypatch.setattr(
        Reference, "new_runner", lambda self: runners.append(self.compares_boundaries) or new_runner(self)
    )
    partition(linear(), **sloppy(d=0.1), min_sqnr=40, inputs=SAMPLES)
    assert made_on("cpu") == {"d"} and runners.count(False) == 1


def test_the_last_bits_of_an_output_are_not_perturbed_so_a_tie_in_it_stays():
    body = "a = Erf(x)  b = MatMul(a, v)  top = ReduceMax(b, last)  y = Concat<axis=1>(top, top)"
    Path("npu.toml").write_text('[devices.npu]\nops = ["MatMul"]')
    model = save(build(body, "(float[8,32] x) => (float[8,2] y)", v=(32, 32), last=[-1]))
    partition(model, devices="npu.toml", **sloppy(b=0.005), min_sqnr=40, min_top1=1, inputs=SAMPLES)
    assert made_on("npu") == {"b"}


@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_count_of_parts_is_kept_by_moving_more_nodes(count):
    manifest = partition(normed(1000), backend=HALF, min_sqnr=60, inputs=SAMPLES, parts=count)
    assert len(manifest.parts) == count and least_sqnr(Half()) >= 60
    assert made_on("npu")
    quotas = [
        (note.facts["key"], note.facts["most"]) for note in manifest.notes if note.kind is Advice.QUOTA_COST
    ]
    assert quotas == ([("--parts", count)] if count < 3 else [])


def test_a_count_of_parts_is_not_kept_by_emptying_the_device():
    with pytest.raises(SeamError, match="nothing is left to compute on npu"):
        partition(normed(1000), backend=HALF, min_sqnr=60, inputs=SAMPLES, parts=1)


def test_a_count_of_parts_that_the_moves_rule_out_is_blamed_on_them(refused):
    Path("npu.toml").write_text('[devices.npu]\npin = ["a", "y"]')
    flags = ["--devices", "npu.toml", "--backend", HALF, "--min-sqnr", 60, "--parts", 2]
    message = refused("partition", normed(1000), *flags)
    assert "with 2 nodes moved to meet the limit, the split allows 2 parts (--parts)" in message


def test_a_count_of_parts_that_the_devices_rule_out_is_refused_as_with_no_limit(refused):
    Path("npu.toml").write_text('[devices.npu]\ndeny = ["Sqrt"]')
    flags = ["--devices", "npu.toml", "--backend", HALF, "--min-sqnr", 60, "--parts", 2]
    assert "error: --parts is 2, but the devices need 3" in refused("partition", normed(1), *flags)


def test_a_sample_that_costs_much_compute_is_named():
    samples = [*SAMPLES, {"x": SAMPLES[0]["x"] * 1e5}]
    manifest = partition(normed(1), backend=HALF, min_sqnr=60, inputs=samples)
    assert facts(manifest.notes, AccuracyNote.COSTLY_SAMPLE) == {"sample": 4, "share": 0}


@pytest.mark.parametrize(("gain", "is_trusted"), [(1.0, True), (4e4, False), (1e6, False)])
def test_a_close_pass_is_not_trusted_if_the_last_bits_of_the_cpu_can_undo_it(gain, is_trusted):
    body = "a = Erf(x)  b = Mul(a, gain)  c = Sin(b)  y = MatMul(c, v)  z = MatMul(x, v)"
    Path("npu.toml").write_text('[devices.npu]\ndeny = ["Erf"]')
    model = save(build(body, "(float[8,32] x) => (float[8,32] y, float[8,32] z)", gain=gain, v=(32, 32)))
    partition(model, devices="npu.toml", **sloppy(y=0.005), min_sqnr=40, inputs=SAMPLES)
    assert made_on("cpu") - {"b", "c"} == ({"a"} if is_trusted else {"a", "y"})
