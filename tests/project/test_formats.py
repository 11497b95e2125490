"""What users have stored must open in every later version. Never regenerate fixtures/format1."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

from onnx_seam.chain.manifest import read_manifest
from partitioner import SeamError, partition
from tests.support.judge import float_feeds, run_plain
from tests.support.models import change_weight
from tests.support.schemas import validate
from verifier import Chain, verify
from verifier.suites import baseline
from verifier.suites.reader import read_suite
from verifier.suites.runner import run_case

BASELINE = Path("old.baselines/stored.json")


@pytest.fixture(autouse=True)
def stored_files():
    shutil.copytree(Path(__file__).parent / "fixtures" / "format1", ".", dirs_exist_ok=True)


def test_a_format_1_parts_folder_opens_whole_verifies_and_runs():
    stored = json.loads(Path("parts/manifest.json").read_text())
    assert {"format": 1, **asdict(read_manifest(Path("parts")))}.items() >= stored.items()
    result = verify("model.onnx", "parts", exact=True)
    assert (result.verdict, result.warnings) == ("exact", [])
    feeds = float_feeds("model.onnx")
    assert Chain("parts").run(None, feeds)[0] == pytest.approx(run_plain("model.onnx", feeds)["y"], abs=0)


def test_a_format_1_suite_profile_and_baseline_still_judge():
    stored, by_profile = read_suite(Path("old.seam.toml").absolute())
    assert run_case(stored, Path("out"), BASELINE, update=False)[1] == ""
    assert run_case(by_profile, Path("out"), None, update=False)[1] == ""
    change_weight("parts/part_0_npu.onnx", "up", lambda w: w * 1.00001)
    assert "worse than the baseline" in run_case(stored, Path("out"), BASELINE, update=False)[1]


def test_a_format_1_report_fits_the_schema_and_can_be_replaced():
    validate("report/report.json", "report")
    verify("model.onnx", "parts", report="report")
    assert json.loads(Path("report/report.json").read_text())["verdict"] == "exact"


def test_real_output_fits_the_schemas():
    validate("parts/manifest.json", "manifest")
    partition("model.onnx", devices="npu.toml", optimize="onnxslim", optimize_when="both", force=True)
    validate("parts/manifest.json", "manifest")
    for spoil in (
        lambda: None,
        lambda: change_weight("parts/part_0_npu.onnx", "up", abs),
        Path("parts/part_1_cpu.onnx").unlink,
    ):
        spoil()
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
def test_a_newer_format_is_refused_and_left_alone(file, use):
    newer = json.dumps(json.loads(Path(file).read_text()) | {"format": 2})
    Path(file).write_text(newer)
    with pytest.raises(SeamError, match="has format 2, and this version of onnx-seam reads up to 1"):
        use()
    assert Path(file).read_text() == newer
