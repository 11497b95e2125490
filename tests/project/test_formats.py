"""What users have stored must open in every later version. Never regenerate what is in fixtures/.

format1 holds the earliest files of format 1, which lack the keys that came later. format1_full holds files
with every key that version 1.0.0 writes.
"""

import csv
import json
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from onnx_seam.chain.manifest import read_manifest
from partitioner import SeamError, partition
from tests.support.judge import float_feeds, run_plain
from tests.support.messages import facts, kinds
from tests.support.models import change_weight
from tests.support.schemas import validate
from tests.support.stand_ins import SLOPPY
from verifier import Chain, verify
from verifier.suites import baseline
from verifier.suites.baseline import Regression
from verifier.suites.reader import read_suite, slug
from verifier.suites.runner import CaseFault, run_case

BASELINE = Path("old.baselines/stored.json")


@pytest.fixture(autouse=True)
def stored_files():
    for name in ("format1", "format1_full"):
        shutil.copytree(Path(__file__).parent / "fixtures" / name, name)


@pytest.fixture
def earliest(monkeypatch):
    monkeypatch.chdir("format1")


@pytest.fixture
def full(monkeypatch):
    monkeypatch.chdir("format1_full")


def regressions_in(outcome):
    """Return how a case fell short of its baseline, which must be all that is wrong with it."""
    faults = outcome.result.run["case"]["faults"]
    assert outcome.result.passed and set(kinds(faults)) == {CaseFault.REGRESSION}
    assert outcome.failure.startswith("\n".join(faults))
    return [fault.facts["regression"] for fault in faults]


def test_a_format_1_parts_folder_opens_whole_verifies_and_runs(earliest):
    stored = json.loads(Path("parts/manifest.json").read_text())
    stored["parts"] = [part | {"compiled": [], "compiled_for": None} for part in stored["parts"]]
    assert {"format": 1, **asdict(read_manifest(Path("parts")))}.items() >= stored.items()
    result = verify("model.onnx", "parts", exact=True)
    assert (result.verdict, result.warnings) == ("exact", [])
    feeds = float_feeds("model.onnx")
    assert Chain("parts").run(None, feeds)[0] == pytest.approx(run_plain("model.onnx", feeds)["y"], abs=0)


def test_a_format_1_suite_profile_and_baseline_still_judge(earliest):
    stored, by_profile = read_suite(Path("old.seam.toml").absolute())
    assert run_case(stored, Path("out"), BASELINE, update=False).failure == ""
    assert run_case(by_profile, Path("out"), None, update=False).failure == ""
    change_weight("parts/part_0_npu.onnx", "up", lambda w: w * 1.00001)
    assert Regression.ERROR in kinds(regressions_in(run_case(stored, Path("out"), BASELINE, update=False)))


def test_a_format_1_report_fits_the_schema_and_can_be_replaced(earliest):
    validate("report/report.json", "report")
    verify("model.onnx", "parts", report="report")
    assert json.loads(Path("report/report.json").read_text())["verdict"] == "exact"


@pytest.mark.slow
def test_real_output_fits_the_schemas(earliest):
    validate("parts/manifest.json", "manifest")
    partition("model.onnx", devices="npu.toml", optimize="onnxslim", optimize_when="both", force=True)
    validate("parts/manifest.json", "manifest")
    for damage in (
        lambda: None,
        lambda: change_weight("parts/part_0_npu.onnx", "up", abs),
        Path("parts/part_1_cpu.onnx").unlink,
    ):
        damage()
        verify("model.onnx", "parts", report="report")
        validate("report/report.json", "report")


@pytest.mark.parametrize(
    ("file", "use"),
    [
        ("parts/manifest.json", lambda: verify("model.onnx", "parts")),
        ("parts/manifest.json", lambda: partition("model.onnx", parts=2, force=True)),
        ("report/report.json", lambda: verify("model.onnx", "parts", report="report")),
        (BASELINE, lambda: baseline.store(BASELINE, verify("model.onnx", "parts"))),
        (
            BASELINE,
            lambda: list(baseline.regressions(BASELINE, verify("model.onnx", "parts"), baseline.Margins())),
        ),
    ],
)
def test_a_newer_format_is_refused_and_left_alone(earliest, file, use):
    newer = json.dumps(json.loads(Path(file).read_text()) | {"format": 2})
    Path(file).write_text(newer)
    with pytest.raises(SeamError, match="has format 2, and this version of onnx-seam reads up to 1"):
        use()
    assert Path(file).read_text() == newer


def read_json(path):
    return json.loads(Path(path).read_text())


def holds(today, stored):
    """Tell whether today's record has all that the stored one has. It may have gained keys."""
    if isinstance(stored, dict):
        return all(key in today and holds(today[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(today) == len(stored) and all(map(holds, today, stored))
    return today == stored


@pytest.mark.parametrize(
    ("source", "folder", "weight", "culprit"),
    [
        ("branching.onnx", "rewritten", "w1", "part_0_npu.onnx"),
        ("padded.onnx", "optimized", "w2", "part_1.onnx"),
        ("tied.onnx", "shared", "tied", "part_1.onnx"),
    ],
)
def test_a_full_parts_folder_opens_whole_verifies_runs_and_can_fail(full, source, folder, weight, culprit):
    validate(f"{folder}/manifest.json", "manifest")
    assert holds(read_manifest(Path(folder)).to_dict(), read_json(f"{folder}/manifest.json"))
    result = verify(source, folder)
    assert (result.verdict, result.warnings) == ("exact", [])
    feeds = {"x": float_feeds(source)["x"]}
    expected = run_plain(source, feeds | {"sr": np.array(16000)})["y"]
    np.testing.assert_array_equal(Chain(folder).run(None, feeds)[0], expected)
    change_weight(f"{folder}/{culprit}", weight, lambda w: w * 2)
    assert verify(source, folder).blame.part == culprit


def test_the_flags_and_limits_that_an_accuracy_search_stored_still_judge(full, run):
    manifest = read_manifest(Path("searched"))
    assert holds(manifest.to_dict(), read_json("searched/manifest.json"))
    flags = manifest.verify_flags
    assert flags == ["--backend", SLOPPY, "--provider", "npu=sim:a=0.1", "--config", "searched/limits.toml"]
    assert run("verify", "noisy.onnx", "searched", *flags).status == 0
    assert run("verify", "noisy.onnx", "searched", *(f.replace("0.1", "0.2") for f in flags)).status == 1


@pytest.mark.parametrize("folder", ["shared", "searched"])
def test_replacing_a_stored_parts_folder_leaves_none_of_its_files(full, folder):
    partition("padded.onnx", folder, cuts="b", force=True)
    assert {path.name for path in Path(folder).iterdir()} == {"manifest.json", "part_0.onnx", "part_1.onnx"}


def test_replacing_a_stored_parts_folder_never_deletes_the_limits_that_were_given(full):
    options = {"backend": SLOPPY, "config": "searched/limits.toml", "cuts": "a", "force": True}
    with pytest.raises(SeamError, match="which --config names"):
        partition("noisy.onnx", "searched", **options)
    Path("searched/limits.toml").write_text("min_sqnr = 5")
    partition("noisy.onnx", "searched", **options)
    assert Path("searched/limits.toml").read_text() == "min_sqnr = 5"


def test_a_stored_profile_gives_the_plan_that_it_gave(full):
    today = partition("branching.onnx", devices="npu.toml", value={"sr": 16000}, rewrite=True).to_dict()
    stored = read_json("rewritten/manifest.json")
    for key in ("values", "inlined", "rewrites", "compute_shares", "overridable", "file_bytes"):
        assert holds(today[key], stored[key])
    assert [part["sha256"] for part in today["parts"]] == [part["sha256"] for part in stored["parts"]]


def test_a_stored_tolerance_file_still_judges(full):
    assert not verify("decoder.onnx", "drifted").passed
    assert verify("decoder.onnx", "drifted", config="limits.toml").passed
    change_weight("drifted/part_1_npu.onnx", "out", lambda w: w * 1.1)
    assert verify("decoder.onnx", "drifted", config="limits.toml").blame.part == "part_1_npu.onnx"


def run_stored(name):
    """Run a case of the stored suite against its stored baseline."""
    (case,) = (case for case in read_suite(Path("later.seam.toml").absolute()) if case.name == name)
    return run_case(case, Path("out"), Path("later.baselines", f"{slug(name)}.json"), update=False)


@pytest.mark.parametrize("name", ["loop", "channels", "shared", "split[1]", "split[2]"])
def test_a_stored_case_meets_its_stored_baseline(full, name):
    assert run_stored(name).failure == ""


def test_a_stored_baseline_notices_a_worse_small_channel(full):
    change_weight("channels/part_1.onnx", "k", lambda w: w * ([1] * 4 + [1.01] * 4))
    assert facts(regressions_in(run_stored("channels")), Regression.ERROR)["figure"] == "small_channel_error"


def test_a_stored_baseline_notices_parts_that_are_no_longer_identical(full):
    change_weight("shared/part_1.onnx", "tied", lambda w: w * 1.000001)
    assert Regression.MODIFIED in kinds(regressions_in(run_stored("shared")))


@pytest.mark.parametrize(
    ("edit", "kind"),
    [
        ({"steps": 4}, Regression.STEPS),
        ({"nodes_by_device": {"cpu": 2, "npu": 3}}, Regression.WORK_LEFT),
        ({"boundaries": {"max_abs_error": 0.01, "mean_abs_error": 1}}, Regression.ERROR),
    ],
)
def test_the_steps_nodes_and_errors_of_a_stored_baseline_count(full, edit, kind):
    path = Path("later.baselines/loop.json")
    path.write_text(json.dumps(read_json(path) | edit))
    assert kinds(regressions_in(run_stored("loop"))) == [kind]


def columns_of(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return set(next(csv.reader(file)))


@pytest.mark.parametrize("folder", ["failed_report", "broken_report", "advised_report", "case_report"])
def test_a_full_report_fits_the_schema_and_is_replaced_whole(full, folder):
    validate(f"{folder}/report.json", "report")
    verify("tied.onnx", "shared", report=folder)
    assert read_json(f"{folder}/report.json")["verdict"] == "exact"
    assert {path.name for path in Path(folder).iterdir()} == {"report.html", "report.json", "tensors.csv"}


def keys_of(record, path=()):
    """Return the path to every key, at any depth."""
    if isinstance(record, list):
        return {key for item in record for key in keys_of(item, path)}
    items = record.items() if isinstance(record, dict) else ()
    return {found for key, value in items for found in {(*path, key), *keys_of(value, (*path, key))}}


def test_a_report_keeps_every_key_and_column_that_scripts_may_read(full):
    change_weight("drifted/part_1_npu.onnx", "out", lambda w: w[:, ::-1])
    verify("decoder.onnx", "drifted", steps=3, samples=1, layers=True, profile=True, report="today")
    today, stored = read_json("today/report.json"), read_json("failed_report/report.json")
    assert keys_of(today) >= keys_of(stored)
    for key in ("part", "node", "tensor", "op", "reproducer"):
        assert today["blame"][key] == stored["blame"][key]
    for file in ("tensors.csv", "layers.csv"):
        assert columns_of(f"today/{file}") >= columns_of(f"failed_report/{file}")


def test_a_stored_export_and_its_recording_still_judge(full):
    result = verify("padded.onnx", "optimized", recorded="board")
    assert result.passed and result.warnings == []
    assert {row.part for row in result.rows if row.mode == "recorded"} == {"part_1.onnx"}
    recording = Path("board/sample_0/part_1/output_0.npy")
    np.save(recording, -np.load(recording))
    assert verify("padded.onnx", "optimized", recorded="board").blame.part == "part_1.onnx"
    change_weight("optimized/part_1.onnx", "w2", lambda w: -w)
    with pytest.raises(SeamError, match="has changed since it was exported"):
        verify("padded.onnx", "optimized", recorded="board")
