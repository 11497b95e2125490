"""What a backend can say beside `load`, and how a package registers one."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnx_seam.backends.base import BackendNote
from onnx_seam.toolchains.ort import probe_model
from partitioner import SeamError, partition
from partitioner.api.partition import PartitionNote
from tests.support.messages import facts, kinds
from tests.support.models import DYNAMIC, build, normal, save
from verifier import verify

pytestmark = pytest.mark.slow

MODULE = "tests.support.plugged"
SINE = "a = MatMul(x, w1)  b = Sin(a)  c = MatMul(b, w2)  y = Tanh(c)"


def loads():
    return Path("events.log").read_text().count("load ")


def test_placements_spare_the_search_and_declared_limits_hold():
    manifest = partition(save(build(SINE)), backend=f"npu={MODULE}:Placing")
    assert [(part.device, part.nodes) for part in manifest.parts] == [("npu", 1), ("cpu", 1), ("npu", 2)]
    assert loads() == 3  # the whole model, and each of its two parts
    assert [onnx.load(f"parts/{part.file}").opset_import[0].version for part in manifest.parts] == [
        13,
        18,
        13,
    ]
    assert PartitionNote.TAKEN in kinds(manifest.notes) and "this is no chip." in manifest.notes
    assert "part_2_npu.onnx: it has 2 layers." in manifest.notes
    assert "No limit was given, so the preset fp16 applies." in manifest.notes


def test_a_backend_that_needs_fixed_sizes_is_never_given_others():
    with pytest.raises(SeamError, match="--dim batch="):
        partition(save(build(SINE, DYNAMIC)), backend=f"npu={MODULE}:Placing")
    assert not Path("events.log").exists()


def test_verify_lists_what_a_backend_left_to_its_cpu():
    partition(save(build(SINE)), cuts="b")
    result = verify("model.onnx", "parts", backend=f"{MODULE}:Placing")
    fallbacks = [note.facts for note in result.notes if "note" in note.facts and "fell back" in note]
    assert [(each["part"], each["note"].facts["nodes"]) for each in fallbacks] == [("part_0.onnx", ["Sin_b"])]
    assert result.passed and facts(result.notes, BackendNote.OF_BACKEND) == {"words": "this is no chip"}


def test_a_part_of_which_it_takes_nothing_is_inconclusive():
    partition(save(build(SINE)), ops="npu=Sin")
    assert verify("model.onnx", "parts", backend=f"npu={MODULE}:Placing").verdict == "inconclusive"


def test_no_placement_is_claimed_for_a_backend_that_only_loads():
    manifest = partition(save(build(SINE)), backend=f"npu={MODULE}:Plain")
    assert PartitionNote.LOADED in kinds(manifest.notes)
    assert not any("fallback forbidden" in note for note in manifest.notes)


def test_a_package_registers_a_backend_that_no_manifest_can_choose(run, monkeypatch):
    Path("acme-1.0.dist-info").mkdir()
    Path("acme-1.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    Path("acme-1.0.dist-info/entry_points.txt").write_text(f"[onnx_seam.backends]\nacme = {MODULE}:Placing\n")
    monkeypatch.syspath_prepend(Path.cwd())
    status, out, _ = run("partition", save(build(SINE)), "--backend", "npu=acme")
    assert status == 0 and run(*shlex.split(out.rpartition("Next: ")[2])).status == 0
    assert run("verify", "model.onnx", "parts").status == 3
    assert "Did you mean 'acme'" in run("verify", "model.onnx", "parts", "--backend", "acne").err


def test_a_backend_that_calibrates_gets_each_parts_own_inputs_and_is_judged_by_its_files():
    samples, backend = [{"x": 5 * normal(2, 4) + n} for n in range(3)], f"npu={MODULE}:Calibrating"
    model = save(build(SINE))
    with pytest.raises(SeamError, match="needs real samples and a limit"):
        partition(model, backend=backend, compile=True, inputs=samples)
    with pytest.raises(SeamError, match="their compiled files give"):
        partition(model, backend=backend, compile=True, inputs=samples, min_sqnr=80)
    partition(model, backend=backend, compile=True, inputs=samples, min_sqnr=10)
    first, second = (json.loads(Path(f"parts/part_{n}_npu.compiled.json").read_text()) for n in (0, 2))
    assert first == {"peak": float(max(np.abs(each["x"]).max() for each in samples)), "samples": 3}
    assert 0.5 < second["peak"] <= 1  # a sine's
    verdicts = [
        verify(model, "parts", backend=backend, inputs=samples, min_sqnr=db).verdict for db in (10, 80)
    ]
    assert verdicts == ["pass", "fail"]


@pytest.mark.parametrize(
    ("op", "io"), [(None, "(float[1] x) => (float[1] x)"), ("Relu", "(float[n] x) => (float[n] y)")]
)
def test_the_probes_that_are_spelt_in_bytes_are_these_models(op, io):
    found = onnx.load_from_string(probe_model(op))
    wanted = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 13]> probe {io} {{ {(op and "y = Relu(x)") or ""} }}'
    )
    assert onnx.printer.to_text(found) == onnx.printer.to_text(wanted)
