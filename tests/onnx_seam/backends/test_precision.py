"""A device's precision is measured, and decides the notes and the preset of both commands."""

import shlex
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnxruntime_qnn as plugin
import pytest

from onnx_seam.backends import precision
from onnx_seam.backends.base import BackendChoice, BackendNote
from onnx_seam.backends.precision import Precision, precision_of
from onnx_seam.toolchains import providers
from onnx_seam.toolchains.host import Description
from partitioner import partition
from partitioner.planning.accuracy.target import AccuracyNote
from tests.support.messages import facts, kinds
from tests.support.models import build, save
from verifier import verify
from verifier.api.verify import SetupNote


@pytest.fixture
def unmeasured():
    precision._cached_precision.cache_clear()
    yield
    precision._cached_precision.cache_clear()


def convolution():
    return save(build("y = Conv(x, k)", "(float[1,4,6,6] x) => (float[1,8,6,6] y)", k=(8, 4, 1, 1)))


@pytest.mark.parametrize(
    ("rounded", "expected"),
    [
        (lambda x: x, Precision.FLOAT32),
        (lambda x: (x.view(np.uint32) >> 13 << 13).view(np.float32), Precision.TF32),
        (lambda x: x.clip(max=65504).astype(np.float16), Precision.FLOAT16),
        (lambda x: x.astype(ml_dtypes.bfloat16), Precision.BFLOAT16),
        (np.round, None),
    ],
)
def test_a_format_is_told_by_its_digits_and_its_range(rounded, expected, monkeypatch, unmeasured):
    session = SimpleNamespace(run=lambda feeds: {"y": rounded(feeds["x"]).astype(np.float32)})
    monkeypatch.setattr(
        precision,
        "create_backend",
        lambda _: SimpleNamespace(load=lambda _: session, description=Description()),
    )
    assert precision_of(BackendChoice(provider="Any")) is expected


def test_a_provider_that_is_not_installed_has_its_usual_precision(monkeypatch, unmeasured):
    monkeypatch.setattr(providers, "find_spec", lambda name: None)
    monkeypatch.setattr(providers.ort, "get_available_providers", lambda: [providers.CPU])
    assert precision_of(BackendChoice(provider="QNN")) is Precision.FLOAT16


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "words", "preset", "errors"),
    [
        ("soc_model=30", "float32", None, (0, 1e-5)),
        ("soc_model=43", "float16", "fp16", (1e-4, 4e-3)),
        ("soc_model=88,htp_bf16_enable=1", "bfloat16", "bf16", (4e-3, 5e-2)),
    ],
)
def test_both_commands_follow_the_precision_that_the_npu_has(options, words, preset, errors):
    provider = f"npu=QNN:{options}"
    planned = partition(convolution(), provider=provider).notes
    result = verify("model.onnx", "parts", provider=provider)
    assert result.passed and errors[0] <= result.to_frame().max_abs_error.max() < errors[1]
    assert facts(result.notes, BackendNote.PRECISION)["precision"].partition(",")[0] == words
    for notes, kind in ((planned, AccuracyNote.PRESET), (result.notes, SetupNote.PRESET)):
        assert (facts(notes, kind)["preset"] if kind in kinds(notes) else None) == preset


@pytest.mark.slow
@pytest.mark.parametrize(
    "provider", ["QNN:backend_type=dsp,", f"{plugin.get_library_path()}:"], ids=["typo", "file"]
)
def test_the_advised_command_passes_however_the_npu_was_named(run, provider):
    status, out, _ = run("partition", convolution(), "--provider", f"npu={provider}soc_model=43")
    assert status == 0 and "the preset fp16" in out
    assert run(*shlex.split(out.rpartition("Next: ")[2])).status == 0


@pytest.mark.slow
def test_openvino_gets_the_preset_of_the_precision_that_it_reports():
    result = verify(
        convolution(), "model.onnx", backend="openvino", provider="CPU:INFERENCE_PRECISION_HINT=bf16"
    )
    has_bfloat16 = "OpenVINO ran on CPU in bf16" in result.notes  # older CPUs lack it
    presets = [note.facts["preset"] for note in result.notes if note.kind is SetupNote.PRESET]
    assert result.passed and presets == (["bf16"] if has_bfloat16 else [])
