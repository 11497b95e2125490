import os
from pathlib import Path

import pytest

from tests.support.models import change_weight
from verifier import verify

pytestmark = pytest.mark.usefixtures("three_parts")


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("report", "export"),
    [("out", "out"), ("out/report", "out"), ("out/a/b", "./out/"), ("link", "out"), ("out", "out/board")],
)
def test_a_report_and_an_export_may_share_a_folder(run, report, export, exists):
    os.symlink("out", "link")
    if exists:
        os.mkdir("out")
    words = ["--export", export, "--report", report, "--samples", 1]
    assert run("verify", "model.onnx", "parts", *words).status == 0
    assert Path(report, "report.json").exists() and Path(export, "sample_0/input_0.pb").exists()
    assert not list(Path().rglob("*.seam-*"))


def test_a_later_report_in_a_shared_folder_keeps_the_export():
    change_weight("parts/part_1.onnx", "w2", lambda w: w * 2)
    assert not verify("model.onnx", "parts", export="out", report="out", samples=1).passed
    assert Path("out/reproducer").exists()
    assert verify("model.onnx", "model.onnx", report="out").passed
    assert sorted(os.listdir("out")) == ["report.html", "report.json", "sample_0", "tensors.csv"]
