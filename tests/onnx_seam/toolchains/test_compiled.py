"""--compile: the files that ship are written, run, and never passed when they are damaged or stale."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from onnx_seam.chain.compiled import CompiledNote, CompiledProblem
from partitioner import SeamError, partition
from tests.support.hexagon import QNN, npu_session
from tests.support.judge import run_plain
from tests.support.messages import kinds
from tests.support.models import build, change_weight, normal, save
from verifier import Chain, verify

pytestmark = pytest.mark.slow

BACKEND = "npu=tests.support.plugged:Compiling"
SINE = "a = MatMul(x, w1)  b = Sin(a)  c = MatMul(b, w2)  y = Tanh(c)"
CONV = "a = Conv(x, k)  y = Relu(a)", "(float[1,4,8,8] x) => (float[1,8,6,6] y)"
FEED = {"x": normal(2, 4)}


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("compiled"))
        partition(save(build(SINE)), backend=BACKEND, compile=True)
        Path("events.log").unlink()
    return folder


@pytest.fixture
def compiled(built):
    """A copy, so every test also shows that the folder can be moved."""
    shutil.copytree(built, ".", dirs_exist_ok=True)
    return json.loads(Path("parts/manifest.json").read_text())


def test_the_manifest_lists_the_files_of_each_device_part(compiled):
    first, on_cpu, _ = compiled["parts"]
    names = ["part_0_npu.compiled.model", "part_0_npu.compiled.chip"]
    assert first["compiled"] == [{"file": name, "sha256": sha256(f"parts/{name}")} for name in names]
    assert (first["file"], first["data"], on_cpu["compiled"]) == ("part_0_npu.onnx", [], [])
    assert first["bytes"] == sum(path.stat().st_size for path in Path("parts").glob("part_0*"))
    partition("model.onnx", cuts="b", force=True)
    assert not list(Path("parts").glob("*compiled*"))


@pytest.mark.parametrize("jobs", [1, 2])
def test_verify_runs_the_files_and_not_the_plain_parts(compiled, jobs):
    result = verify("model.onnx", "parts", backend=BACKEND, jobs=jobs)
    assert result.passed and CompiledNote.RAN in kinds(result.notes)
    assert [part.is_compiled for part in result.parts] == [True, False, True]
    assert "load " not in Path("events.log").read_text()


def test_a_chain_runs_them_too_or_says_that_it_does_not(compiled):
    chain, wanted = Chain("parts", backend=BACKEND), run_plain("model.onnx", FEED)["y"]
    np.testing.assert_allclose(chain.run(None, FEED)[0], wanted, rtol=1e-6)
    assert chain.warnings == [] and Path("events.log").read_text().count("load_compiled") == 2
    assert kinds(Chain("parts", provider="npu=CPU").warnings) == [CompiledNote.CANNOT_LOAD]
    assert len(Chain("parts").warnings) == 1


def rehash(manifest):
    for part in manifest["parts"]:
        for record in (part, *part["compiled"]):
            record["sha256"] = sha256(f"parts/{record['file']}")
    Path("parts/manifest.json").write_text(json.dumps(manifest))


def swap(_):
    shutil.copyfile("parts/part_2_npu.compiled.model", "parts/part_0_npu.compiled.model")


def edit(_):
    change_weight("parts/part_0_npu.onnx", "w1", lambda w: w * (1 + 1e-7))


@pytest.mark.parametrize(
    ("steps", "kind"),
    [
        ([lambda _: Path("parts/part_0_npu.compiled.chip").unlink()], CompiledProblem.MISSING),
        ([swap], CompiledProblem.DAMAGED),
        ([edit], CompiledProblem.STALE),
        ([swap, rehash], CompiledProblem.OTHER_ORIGIN),
        ([edit, rehash], CompiledProblem.OTHER_ORIGIN),
    ],
)
@pytest.mark.parametrize("runtime", [{"backend": BACKEND}, {"provider": "npu=CPU"}])
def test_files_that_are_not_the_parts_own_fail_and_are_never_loaded(compiled, steps, kind, runtime):
    for step in steps:
        step(compiled)
    result = verify("model.onnx", "parts", **runtime)
    assert result.verdict == "fail" and result.blame.part == "part_0_npu.onnx"
    assert [problem.message.kind for problem in result.problems] == [kind]
    with pytest.raises(SeamError, match="--compile again"):
        Chain("parts", **runtime)
    assert not Path("events.log").exists()


def test_files_for_another_chip_are_never_passed(compiled):
    result = verify("model.onnx", "parts", backend=BACKEND, provider="npu=chip_b")
    assert result.verdict == "inconclusive" and kinds(result.advice) == [CompiledNote.OTHER_CHIP]
    with pytest.raises(SeamError, match="chip_b"):
        Chain("parts", backend=BACKEND, provider="npu=chip_b")


def test_a_manifest_cannot_name_a_file_outside_its_folder(compiled):
    compiled["parts"][0]["compiled"][0]["file"] = "../model.onnx"
    Path("parts/manifest.json").write_text(json.dumps(compiled))
    with pytest.raises(SeamError, match="outside its folder"):
        verify("model.onnx", "parts", backend=BACKEND)


def test_files_that_compute_something_else_fail_both_commands():
    backend = BACKEND.replace("Compiling", "Miscompiling")
    partition(save(build("y = MatMul(x, w1)")), backend=backend, compile=True)
    Path("miscompile").touch()
    result = verify("model.onnx", "parts", backend=backend)
    assert result.verdict == "fail" and result.blame.part == "part_0_npu.onnx"
    assert "compiled" in result.blame.reason
    with pytest.raises(SeamError, match="their compiled files give"):
        partition("model.onnx", "other", backend=backend, compile=True)
    assert not Path("other").exists()


def test_a_size_cap_counts_the_compiled_files():
    body = "a = MatMul(x, p)  b = MatMul(a, q)  c = MatMul(b, r)  y = MatMul(c, s)"
    model = save(build(body, "(float[2,64] x) => (float[2,64] y)", **dict.fromkeys("pqrs", (64, 64))))
    assert len(partition(model, backend=BACKEND, max_size=70_000, dry_run=True).parts) == 1
    assert len(partition(model, backend=BACKEND, max_size=70_000, compile=True).parts) == 2
    for number in (0, 1):
        assert sum(path.stat().st_size for path in Path("parts").glob(f"part_{number}*")) <= 70_000


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--ops", "npu=MatMul"], "needs a device's own compiler"),
        (["--backend", "npu=tests.support.plugged:Plain"], "does not compile models to files"),
        (["--provider", "npu=CPU"], "does not compile models to files"),
    ],
)
def test_compile_is_refused_where_nothing_compiles(refused, flags, words):
    assert words in refused("partition", save(build(SINE)), "--compile", *flags)


def test_a_context_for_qualcomm_gives_the_plain_parts_bits_in_plain_onnxruntime():
    (part,) = partition(save(build(*CONV, k=(8, 4, 3, 3))), provider=QNN, compile=True).parts
    assert [Path(each.file).suffix for each in part.compiled] == [".onnx", ".bin"]
    shutil.move("parts", "moved")
    feed = {"x": normal(1, 4, 8, 8)}
    plain, context = (
        npu_session(f"moved/{file}").run(None, feed)[0] for file in (part.file, part.compiled[0].file)
    )
    assert np.array_equal(plain, context) and np.array_equal(Chain("moved").run(None, feed)[0], plain)
    result = verify("model.onnx", "moved")
    assert result.passed and result.parts[0].is_compiled
    assert verify("model.onnx", "moved", provider="npu=QNN:soc_model=57").verdict == "inconclusive"
    assert verify("model.onnx", "moved", provider="npu=QNN").passed  # as on a phone, which knows its chip
    Path("moved/manifest.json").unlink()
    assert [each.file for each in verify("model.onnx", "moved").parts] == [part.file]


def test_openvino_writes_a_blob_and_runs_it():
    (part,) = partition(save(build(*CONV, k=(8, 4, 3, 3))), backend="npu=openvino", compile=True).parts
    result = verify("model.onnx", "parts")
    assert [each.file for each in part.compiled] == ["part_0_npu.compiled.blob"]
    assert result.passed and result.parts[0].is_compiled


def test_a_backend_runs_its_files_under_any_of_its_names(compiled):
    Path("miscompile").touch()
    assert (
        verify("model.onnx", "parts", backend=BACKEND.replace("Compiling", "Miscompiling")).verdict == "fail"
    )


def test_a_chain_keeps_the_files_that_it_checked(compiled):
    chain = Chain("parts", backend=BACKEND)
    swap(compiled)
    np.testing.assert_allclose(chain.run(None, FEED)[0], run_plain("model.onnx", FEED)["y"], rtol=1e-6)
