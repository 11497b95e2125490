"""Providers that come as plugins, on Qualcomm's simulator."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime_qnn as plugin
import pytest

from onnx_seam.backends.base import BackendNote
from onnx_seam.toolchains import providers
from partitioner import SeamError, partition
from tests.support.hexagon import QNN, npu_session, run_on_devices
from tests.support.messages import facts, kinds
from tests.support.models import DYNAMIC, build, normal, save
from verifier import Chain, verify
from verifier.verdict.decision import Inconclusive

FEEDS = {"x": normal(2, 4)}


@pytest.fixture
def split():
    body = "a = MatMul(x, w1)  b = Erf(a)  y = MatMul(b, w2)"
    partition(save(build(body)), ops={"npu": ["MatMul"]})


def python(*words):
    return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)


@pytest.mark.slow
def test_a_chain_computes_what_plain_sessions_on_the_plugin_do(split):
    (expected,) = run_on_devices("parts", [FEEDS])
    assert np.array_equal(Chain("parts", provider=QNN).run(["y"], FEEDS)[0], expected["y"])
    assert not np.array_equal(Chain("parts").run(["y"], FEEDS)[0], expected["y"])


@pytest.mark.slow
def test_workers_find_the_plugin_and_what_it_prints_stays_out_of_the_json(split):
    flags = ["--provider", QNN, "--config", "fp16", "--jobs", 2, "--json"]
    done = python("-m", "verifier", "model.onnx", "parts", *flags)
    assert json.loads(done.stdout)["verdict"] == "pass" and "float16" in done.stdout


def test_parts_that_ran_wholly_on_the_cpu_are_inconclusive_and_have_no_noise_floor():
    partition(save(build("a = MatMul(x, w1)  y = Relu(a)", DYNAMIC)), ops={"npu": ["MatMul"]})
    result = verify("model.onnx", "parts", provider=QNN)
    assert (result.verdict, result.places) == ("inconclusive", ["the CPU"])
    assert "part_0_npu.onnx" in facts(result.advice, Inconclusive.NOT_ON_DEVICE)["parts"]
    assert BackendNote.PRECISION not in kinds(result.notes)
    assert result.parts[0].noise_floor is None


@pytest.mark.slow
def test_a_suite_finds_the_plugin(split):
    Path("npu.seam.toml").write_text(
        f'[[case]]\nsource = "model.onnx"\nparts = "parts"\nprovider = "{QNN}"\nconfig = "fp16"'
    )
    assert "1 passed" in python("-m", "pytest", "npu.seam.toml").stdout


@pytest.mark.slow
def test_a_plugin_can_be_named_by_its_library(split):
    library = shutil.copy(plugin.get_library_path(), ".")  # which no installed package announces
    provider = f"npu={library}:soc_model=43,backend_path={plugin.get_qnn_htp_path()}"
    done = python(
        "-m", "verifier", "model.onnx", "parts", "--provider", provider, "--config", "fp16", "--json"
    )
    assert json.loads(done.stdout)["verdict"] == "pass"


def test_a_missing_plugin_gives_the_install_command(split, refused, monkeypatch):
    monkeypatch.setattr(providers, "find_spec", lambda name: None)
    monkeypatch.setattr(providers.ort, "get_available_providers", lambda: [providers.CPU])
    message = refused("verify", "model.onnx", "parts", "--provider", QNN)
    assert "pip install" in message and "[qnn]" in message


def test_a_failure_without_a_soc_model_asks_for_one(refused):
    save(build("y = Gather(table, x)", "(int64[1,16] x) => (float[1,16,384] y)", table=(3000, 384)))
    assert "QNN:soc_model=43" in refused("partition", "model.onnx", "--provider", "npu=QNN")


@pytest.mark.slow
@pytest.mark.parametrize("is_simulated", [True, False])
def test_only_a_simulator_is_asked_for_its_chip(is_simulated, monkeypatch):
    monkeypatch.setattr(providers.Provider, "is_simulated", is_simulated)
    body = """square = Pow(x, two)  mean = ReduceMean(square, last)  safe = Add(mean, tiny)  root = Sqrt(safe)
              inverse = Reciprocal(root)  unit = Mul(x, inverse)  y = Mul(gain, unit)"""
    io = "(float[1,24,512] x) => (float[1,24,512] y)"
    model = save(build(body, io, two=2.0, last=[-1], tiny=1e-6, gain=(512,)))
    with pytest.raises(SeamError, match="will not load") as caught:
        Chain(model, provider="QNN").run(None, {"x": normal(1, 24, 512)})
    assert str(caught.value).count("Name the chip") == is_simulated


def test_an_error_that_is_not_the_providers_does_not_ask_for_a_chip():
    with pytest.raises(SeamError, match="will not load") as caught:
        Chain(save(build("y = acme.Unheard(x)", domains={"acme": 1})), provider="QNN").run(None, FEEDS)
    assert "chip" not in str(caught.value)


@pytest.mark.parametrize("chip", ["soc_model=SM875O", "soc_model=43x", "htp_arch=v75"])
@pytest.mark.parametrize(
    "command", [["verify", "model.onnx", "parts"], ["partition", "model.onnx", "--dry-run"]]
)
def test_a_chip_that_the_provider_would_replace_is_refused(split, refused, command, chip):
    assert f"does not know the chip in {chip}" in refused(*command, "--provider", f"npu=QNN:{chip}")


@pytest.mark.slow
def test_only_the_warnings_that_the_users_options_cause_are_passed_on(split):
    assert verify("model.onnx", "parts", provider="npu=QNN:soc_model=SM8550").warnings == []
    provider = f"{QNN},htp_performance_mode=quick"
    for done in (
        verify("model.onnx", "parts", provider=provider),
        partition("model.onnx", "new", provider=provider),
    ):
        assert kinds(done.warnings) == [BackendNote.PROVIDER_WARNING]
        assert "performance mode" in done.warnings[0].facts["words"]


def test_a_provider_that_cannot_start_its_device_says_why(split, refused):
    provider = "npu=QNN:soc_model=9999"
    assert "INVALID_CONFIG" in refused("partition", "model.onnx", "--dry-run", "--provider", provider)
    warnings = verify("model.onnx", "parts", provider=provider).warnings
    assert "INVALID_CONFIG" in facts(warnings, BackendNote.PROVIDER_WARNING)["words"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("soc_modle", "soc_model"), ("SOC-MODEL", "soc_model"), ("htp_perfomance_mode", "htp_performance_mode")],
)
def test_a_misspelled_option_is_refused(split, refused, typed, meant):
    message = refused("verify", "model.onnx", "parts", "--provider", f"npu=QNN:{typed}=1")
    assert f"no option {typed!r}" in message and f"Did you mean {meant!r}?" in message


def test_an_option_that_is_like_no_known_one_is_passed_on():
    assert (
        providers.find_provider("QNN", {"from_a_later_release": "1"}).options["from_a_later_release"] == "1"
    )


@pytest.mark.parametrize(("given", "value"), [({}, "0"), ({"use_tf32": "1"}, "1")])
def test_tf32_is_off_unless_asked(given, value, monkeypatch):
    monkeypatch.setattr(providers.ort, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    assert providers.find_provider("CUDA", given).options == {"use_tf32": value}


def test_a_real_compiled_model_splits_moves_and_runs(split):
    Path("compiled").mkdir()
    context = {"ep.context_enable": "1", "ep.context_embed_mode": "0", "session.disable_cpu_ep_fallback": "0"}
    whole = npu_session("model.onnx", context | {"ep.context_file_path": "compiled/model.onnx"})
    assert [node.op_type for node in onnx.load("compiled/model.onnx").graph.node].count("EPContext") == 2
    partition("compiled/model.onnx", "cut", ops={"npu": ["com.microsoft::EPContext"]})
    assert verify("compiled/model.onnx", "cut", provider="QNN:soc_model=43").verdict == "exact"
    shutil.rmtree("compiled")
    Path("cut").rename("moved")
    assert np.array_equal(run_on_devices("moved", [FEEDS])[0]["y"], whole.run(None, FEEDS)[0])
