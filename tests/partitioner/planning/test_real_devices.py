"""A real device always runs its parts, and must be left with some."""

import json
from pathlib import Path

import numpy as np
import pytest

from partitioner import SeamError, partition
from partitioner.api.partition import PartitionNote
from partitioner.planning.accuracy.target import AccuracyNote, AccuracyWarning
from tests.support.hexagon import QNN
from tests.support.judge import least_sqnr_with
from tests.support.messages import facts, kinds
from tests.support.models import build, normal, save
from tests.support.stand_ins import FAILING, HALF, SLOPPY, Sloppy, made_on
from verifier import verify

pytestmark = pytest.mark.slow

WIDE = "(float[8,32] x) => (float[8,32] y)"
COMPILE_ONLY, RECORDING = (f"npu=tests.support.stand_ins:{name}" for name in ("CompileOnly", "Recording"))


def layers():
    return save(build("a = MatMul(x, u)  b = Tanh(a)  y = MatMul(b, v)", WIDE, u=(32, 32), v=(32, 32)))


def lines_of(log):
    lines = Path(log).read_text().splitlines()
    Path(log).unlink()
    return lines


@pytest.mark.parametrize("options", [{}, {"cuts": "a"}, {"optimize": "onnxslim"}])
def test_with_no_limit_a_float32_device_is_held_to_the_default_tolerances(options):
    manifest = partition(layers(), backend=SLOPPY, provider="npu=sim:b=0.01", **options)
    assert made_on("cpu") == {"b"} and AccuracyNote.DEFAULTS in kinds(manifest.notes)
    assert least_sqnr_with(Sloppy(b=0.01).load, [{"x": normal(8, 32)}]) > 100
    assert manifest.verify_flags == ["--backend", SLOPPY, "--provider", "npu=sim:b=0.01"]
    assert verify("model.onnx", "parts", backend=SLOPPY, provider="npu=sim:b=0.01").passed


def test_a_limit_replaces_the_default():
    manifest = partition(layers(), backend=SLOPPY, provider="npu=sim:b=0.01", min_sqnr=30)
    assert made_on("cpu") == set() and AccuracyNote.DEFAULTS not in kinds(manifest.notes)


def test_quantized_parts_are_held_to_the_int8_preset():
    body = "q = QuantizeLinear(x, step)  d = DequantizeLinear(q, step)  a = Tanh(d)  y = MatMul(a, v)"
    model = save(build(body, WIDE, step=0.02, v=(32, 32)))
    manifest = partition(model, backend=SLOPPY, provider="npu=sim:y=0.09")  # just over 20 dB
    assert made_on("cpu") == set() and facts(manifest.notes, AccuracyNote.PRESET) == {"preset": "int8"}
    with pytest.raises(SeamError, match="nothing is left"):  # under that, its own rounding must explain it
        partition(model, "worse", backend=SLOPPY, provider="npu=sim:y=0.11")


def test_a_dry_run_gives_the_same_plan_and_inspect_runs_nothing(run):
    manifest = partition(layers(), backend=SLOPPY, provider="npu=sim:b=0.01", dry_run=True)
    assert [part.device for part in manifest.parts] == ["npu", "cpu", "npu"]
    status, out, _ = run("partition", "inspect", "model.onnx", "--backend", COMPILE_ONLY, "--json")
    assert status == 0 and json.loads(out)["devices"][0]["nodes"] == 3


def test_inputs_need_no_limit_and_decide_what_is_moved():
    model = save(
        build(
            "a = Mul(x, x)  b = Sqrt(a)  y = MatMul(x, v)  z = Neg(b)",
            WIDE[:-1] + ", float[8,32] z)",
            v=(32, 32),
        )
    )
    assert not partition(model, backend=HALF, dry_run=True).fallbacks
    np.savez("large.npz", x=normal(8, 32) * 1000)
    manifest = partition(model, backend=HALF, inputs="large.npz")
    assert "a" in made_on("cpu") and manifest.verify_flags == ["--backend", HALF, "--inputs", "large.npz"]


def test_a_sound_plan_runs_once_on_each_sample():
    partition(layers(), backend=RECORDING)
    assert len(lines_of("runs.log")) == 3


@pytest.mark.parametrize("options", [{}, {"dim": {"n": 3}}, {"rewrite": True}, {"value": {"k": 2}}])
def test_the_generated_samples_are_those_of_verify(options):
    """Its pooling needs larger images than are tried first, and its mask is known by how it is used."""
    body = """a = MaxPool<kernel_shape=[150,150], strides=[150,150]>(x)  b = Mul(a, k)
              on = Cast<to=1>(mask)  y = Mul(b, on)"""
    io = "(float[n,3,h,w] x, float k, int64[n,1,1,1] mask) => (float[n,3,p,q] y)"
    partition(save(build(body, io)), backend=RECORDING, **options)
    searched = lines_of("runs.log")
    verify("model.onnx", "parts", backend=RECORDING)
    assert len(searched) == 3 and set(searched) <= set(lines_of("runs.log"))


@pytest.mark.parametrize("flags", [[], ["--min-sqnr", 40], ["--dry-run"]])
def test_a_plan_is_refused_if_the_search_empties_its_device(refused, flags):
    errors = ["--backend", SLOPPY, "--provider", "npu=sim:a=0.1,b=0.1,y=0.1"]
    assert "nothing is left to compute on npu" in refused("partition", layers(), *errors, *flags)


def test_a_device_that_only_moves_data_counts_as_empty():
    model = save(build("t = Transpose(x)  y = Tanh(t)"))
    with pytest.raises(SeamError, match=r"nothing is left to compute on npu.*Tanh is not among its ops"):
        partition(model, ops="npu=Transpose", backend=FAILING, parts=2)


def test_a_later_device_may_be_left_unused_but_not_the_first():
    both = [SLOPPY, FAILING.replace("npu=", "dsp=")]
    manifest = partition(layers(), backend=both, provider="npu=sim:b=0.1")
    assert facts(manifest.notes, PartitionNote.NOT_NEEDED)["device"] == "dsp" and made_on("cpu") == {"b"}
    assert not any("dsp" in flag for flag in manifest.verify_flags)
    with pytest.raises(SeamError, match="nothing is left to compute on npu"):
        partition("model.onnx", ops=["npu=Relu", "dsp=MatMul,Tanh"], backend=both, dry_run=True)


def test_a_later_device_whose_compiler_takes_nothing_is_refused():
    options = {"ops": ["dsp=MatMul", "npu=Tanh"], "backend": "dsp=reference", "dry_run": True}
    with pytest.raises(SeamError, match=r"nothing is left to compute on npu.*QNN does not take"):
        partition(layers(), provider=QNN.replace("43", "9999"), **options)


@pytest.mark.parametrize("limit", [[], ["--min-sqnr", 40]])
def test_a_toolchain_that_only_compiles_is_refused_without_a_search(refused, limit):
    body = " ".join(f"h{at + 1} = Tanh(h{at})" for at in range(40))
    model = save(build(f"h0 = Relu(x) {body} y = MatMul(h40, w1)"))
    Path("loads.log").touch()
    message = refused("partition", model, "--backend", COMPILE_ONLY, *limit)
    assert "runs none of their nodes" in message and "no device is attached" in message
    assert len(lines_of("loads.log")) < 10


STALLING = "npu=tests.support.stand_ins:Stalling"
TWO_PAIRS = (
    "a = MatMul(x, u)  s = Sin(a)  n = Neg(s)  b = MatMul(n, u)  t = Sin(b)  m = Neg(t)  y = MatMul(m, u)"
)


@pytest.mark.parametrize("limit", [{}, {"min_sqnr": 40}])
@pytest.mark.parametrize(("mode", "words"), [("fails", "the queue stalled"), ("crashes", "SIGKILL")])
def test_nodes_that_compile_and_will_not_run_fall_back_with_the_devices_words(mode, words, limit):
    model = save(build(TWO_PAIRS, WIDE, u=(32, 32)))
    manifest = partition(model, backend=STALLING, provider=f"npu={mode}", **limit)
    assert len(made_on("cpu")) == 2 and {"a", "b", "y"} <= made_on("npu")
    (fallback,) = manifest.fallbacks
    assert "fails to run Sin, Neg together" in fallback.reason and words in fallback.reason
    assert AccuracyNote.NOTHING_MOVED in kinds(manifest.notes)


def test_a_run_that_fails_only_on_a_sample_that_was_held_out_is_traced_too():
    samples = [{"x": normal(8, 32, seed=seed) * (100 if seed == 3 else 1)} for seed in range(4)]
    model = save(build("s = Sin(x)  n = Neg(s)  y = MatMul(n, u)", WIDE, u=(32, 32)))
    (fallback,) = partition(model, backend=STALLING, provider="npu=large", inputs=samples).fallbacks
    assert "the queue stalled" in fallback.reason


def test_a_run_that_fails_only_once_the_state_has_grown_is_traced_too():
    io = "(float[8,32] x, float[8,32] state) => (float[8,32] y, float[8,32] new_state)"
    body = "new_state = Add(state, k)  s = Sin(state)  n = Neg(s)  b = Add(n, x)  y = MatMul(b, u)"
    model = save(build(body, io, k=10.0, u=(32, 32)))
    (fallback,) = partition(model, backend=STALLING, provider="npu=large").fallbacks
    assert "the queue stalled" in fallback.reason


def test_pinned_nodes_that_will_not_run_are_not_called_inaccurate(refused):
    Path("npu.toml").write_text('[devices.npu]\npin = ["s", "n"]\n')
    model = save(build(TWO_PAIRS, WIDE, u=(32, 32)))
    message = refused("partition", model, "--devices", "npu.toml", "--backend", STALLING)
    assert "the queue stalled" in message and "the limit" not in message


def test_a_limit_with_no_real_device_is_checked_on_the_cpu_or_refused(refused):
    assert "give the limit to verify" in refused("partition", layers(), "--cuts", "a", "--min-sqnr", 40)
    manifest = partition(layers(), ops={"npu": "MatMul"}, min_sqnr=40)
    assert facts(manifest.warnings, AccuracyWarning.CHECKED_ON_CPU) == {"device": "npu"}


def detector(bias):
    """Its scores stay near 0 on noise. Unless the bias is huge, they rise where the image is flat."""
    body = """peak = MaxPool<kernel_shape=[3,3]>(x)  low = Neg(x)  dip = MaxPool<kernel_shape=[3,3]>(low)
              span = Add(peak, dip)  a = Conv(span, w, b)  y = Sigmoid(a)"""
    weights = {"w": np.full((1, 3, 1, 1), -10, "f"), "b": np.full(1, bias, "f")}
    return save(build(body, "(float[1,3,64,64] x) => (float[1,1,62,62] y)", **weights))


def test_an_output_that_noise_leaves_idle_is_judged_on_a_text_like_image():
    manifest = partition(detector(2), backend=SLOPPY, provider="npu=sim:a=0.5", config="fp16")
    assert "a" in made_on("cpu")
    assert facts(manifest.notes, AccuracyNote.IMPROVED)["samples"] == "4 generated samples"


def test_an_output_that_no_sample_wakes_is_named():
    manifest = partition(detector(-12), backend=SLOPPY, provider="npu=sim:a=0.5", config="fp16")
    assert facts(manifest.warnings, AccuracyWarning.UNCHECKED)["tensor"] == "y"


def test_a_plan_meets_its_limit_with_the_state_fed_back_as_verify_feeds_it():
    """One step leaves about 50 dB, and the error in `a` builds up over the steps."""
    io = "(float[8,32] x, float[8,32] state) => (float[8,32] y, float[8,32] new_state)"
    body = "a = Mul(state, k)  new_state = Add(a, x)  y = MatMul(new_state, v)"
    options = {"backend": SLOPPY, "provider": "npu=sim:a=0.004", "min_sqnr": 42}
    partition(save(build(body, io, k=1.0, v=(32, 32))), **options)
    assert "a" in made_on("cpu") and "y" in made_on("npu")
    assert verify("model.onnx", "parts", **options).passed
    assert verify("model.onnx", "model.onnx", backend=SLOPPY[4:], provider="sim:a=0.004", min_sqnr=42).steps
