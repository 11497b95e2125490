"""A device's own runtime says what it runs."""

import json
import logging
from pathlib import Path

import pytest

from partitioner import partition
from tests.support.judge import assert_chain_equals_source, float_feeds, part_files, views
from tests.support.models import build, save
from tests.support.stand_ins import FAILING, FailingBackend, made_on

pytestmark = pytest.mark.slow


def blocks(count):
    """Each has the pair that fails to compile, and a Pow and a Tanh that are harmless."""
    block = """a@ = MatMul(h@, w1)  p@ = Pow(a@, two)  t@ = Tanh(p@)
               q@ = Pow(t@, two)  s@ = Add(q@, a@)  h# = Tanh(s@)"""
    body = " ".join(block.replace("@", str(at)).replace("#", str(at + 1)) for at in range(count))
    return save(build(f"h0 = Relu(x) {body} y = MatMul(h{count}, w2)", two=2.0))


def loads():
    return len(Path("loads.log").read_text().split())


@pytest.mark.parametrize(
    ("manner", "words"),
    [
        ("fails", "error 1002: tiling failed"),
        ("crashes", "it crashed (signal SIGKILL): a native log line"),
        ("hangs", "it did not finish in 1.5 s"),
    ],
)
def test_one_node_of_each_pair_that_fails_to_compile_is_moved(manner, words, monkeypatch):
    if manner == "hangs":
        monkeypatch.setenv("ONNX_SEAM_COMPILE_SECONDS", "1.5")
    manifest = partition(blocks(2), backend=FAILING, provider=f"npu={manner}")
    moved = made_on("cpu")
    assert [len(moved & {f"p{at}", f"t{at}"}) for at in range(2)] == [1, 1] and len(moved) == 2
    (fallback,) = manifest.fallbacks
    assert "Pow, Tanh together" in fallback.reason and words in fallback.reason
    for file in part_files("parts"):
        FailingBackend().load(str(file))
    assert_chain_equals_source("model.onnx", "parts", float_feeds("model.onnx"))


def test_the_log_follows_each_compile_and_the_reduction_of_a_failure(caplog):
    with caplog.at_level(logging.DEBUG, "partitioner.planning"):
        (fallback,) = partition(blocks(1), backend=FAILING, dry_run=True).fallbacks
    steps = [
        "npu: compiling 8 nodes",
        "npu: reducing a compile failure of 8 nodes",
        f"npu: {fallback.nodes[0]!r} falls back",
        "planned 3 parts",
        "npu: compiling part_2_npu.onnx",
    ]
    positions = [caplog.text.index(step) for step in steps]
    assert positions == sorted(positions)


def test_repeats_of_a_pattern_are_not_searched_for_again():
    partition(blocks(1), backend=FAILING, dry_run=True)
    for_one = loads()
    Path("loads.log").unlink()
    assert len(partition(blocks(12), backend=FAILING).parts) == 25
    assert loads() <= for_one + 11 * 2  # one to confirm each repeat, and one for each new part


def test_a_pinned_node_stays_and_its_partner_moves():
    for pinned, moved in (("p0", "t0"), ("t0", "p0")):
        Path("npu.toml").write_text(f'[devices.npu]\npin = ["{pinned}"]')
        partition(blocks(1), devices="npu.toml", backend=FAILING, force=True)
        assert made_on("cpu") == {moved}


def test_what_one_compiler_refuses_goes_to_the_next_device():
    Path("both.toml").write_text('[devices.npu]\ndeny = ["Relu"]\n[devices.dsp]\nops = ["Pow", "Tanh"]')
    partition(blocks(1), devices="both.toml", backend=FAILING)
    assert made_on("cpu") == {"h0"} and made_on("dsp") in ({"p0"}, {"t0"})


def test_named_cuts_and_size_caps_combine_with_a_compiler():
    manifest = partition(blocks(1), cuts="s0", backend=FAILING)
    assert [part.device for part in manifest.parts] == ["npu", "cpu", "npu", "npu"]
    assert "s0" in views()[2].outputs
    assert len(partition(blocks(1), parts=5, backend=FAILING, force=True).parts) == 5


def test_a_part_that_only_moves_data_falls_back_if_that_saves_one():
    Path("npu.toml").write_text('[devices.npu]\ndeny = ["Relu"]')
    save(build("t = Transpose(x)  r = Relu(t)  u = Transpose(r)  y = MatMul(u, w1)"))
    manifest = partition("model.onnx", devices="npu.toml", backend=FAILING)
    assert made_on("cpu") == {"t", "r"} and not manifest.warnings
    partition(build("y = Identity(x)"), backend=FAILING, force=True)
    assert made_on("npu") == {"y"}


def test_json_is_clean_and_the_next_command_names_the_backend(run):
    status, out, _ = run("partition", blocks(1), "--backend", FAILING, "--json")
    assert status == 0 and json.loads(out)["verify_flags"] == ["--backend", FAILING]
    out = run("partition", "model.onnx", "--backend", FAILING, "--force").out
    assert out.endswith(f"Next: verify model.onnx parts --backend {FAILING}\n")


def test_inspect_asks_too(run):
    status, out, _ = run("partition", "inspect", blocks(2), "--backend", FAILING, "--json")
    assert status == 0
    assert {row["device"]: row["nodes"] for row in json.loads(out)["devices"]} == {"npu": 12, "cpu": 2}


def test_openvino_says_which_nodes_it_has():
    import openvino

    model = save(build("a = MatMul(x, w1)  d = Det(a)  y = Add(a, d)", "(float[4,4] x) => (float[4,4] y)"))
    partition(model, backend="npu=openvino")
    assert made_on("cpu") == {"d"}
    for file in Path("parts").glob("*npu.onnx"):
        openvino.Core().compile_model(file, "CPU")


def test_a_profile_names_a_runtime_and_narrows_its_answer():
    Path("npu.toml").write_text('[devices.npu]\nbackend = "openvino"\ndeny = ["Relu"]')
    manifest = partition(blocks(1), devices="npu.toml")
    assert made_on("cpu") == {"h0"} and manifest.verify_flags == ["--backend", "npu=openvino"]


@pytest.mark.parametrize(
    "line",
    [
        'backend = "planted:Backend"',
        'provider = "planted.so"',
        'provider = "./planted"',
        'provider = "QNN:library=planted"',
        'provider = "QNN:backend_path=planted"',
        'provider = "QNN:soc_model=43, op_packages=a"',
    ],
)
def test_a_profile_cannot_load_code(line, refused):
    Path("planted.py").write_text("open('ran', 'w')")
    Path("npu.toml").write_text(f"[devices.npu]\n{line}")
    assert "A profile may not load code" in refused("partition", blocks(1), "--devices", "npu.toml")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--provider QNN", "Write it as --provider npu=QNN"),
        ("--provider npu=QMM", "provider 'QMM' is not available"),
        ("--provider npu=Other:library=missing.so", "missing.so does not exist"),
        ("--backend npu=absent:Backend", "cannot create the backend absent:Backend"),
        ("--backend nup=openvino --ops npu=Relu", "Did you mean 'npu'"),
        ("--min-sqnr 40 --cuts a0", "give the limit to verify"),
    ],
)
def test_a_runtime_that_cannot_be_asked_is_refused(flags, words, refused):
    assert words in refused("partition", blocks(1), *flags.split())


def test_a_misspelled_backend_in_a_profile_gets_the_right_spelling(refused):
    Path("npu.toml").write_text('[devices.npu]\nbackend = "OpenVINO"')
    assert "Did you mean 'openvino'" in refused("partition", blocks(1), "--devices", "npu.toml")
