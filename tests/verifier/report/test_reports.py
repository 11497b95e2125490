import csv
import dataclasses
import json
import os
import shlex
from pathlib import Path

import numpy as np
import pytest

from tests.support.models import change_weight, snapshot
from tests.verifier.report.chains import NAMES, chain_of
from verifier import verify


def test_python_writes_nothing_unless_asked(three_parts):
    before = snapshot(".")
    assert len(verify("model.onnx", "parts").to_frame()) == 3 * 4
    assert snapshot(".") == before


def test_the_command_writes_three_files_and_json_prints_one(three_parts, run):
    status, out, err = run("verify", "model.onnx", "parts", "--json")
    assert (status, err) == (0, "")
    assert sorted(os.listdir("reports/model")) == ["report.html", "report.json", "tensors.csv"]
    assert out == Path("reports/model/report.json").read_text()


def test_json_stays_strict_when_the_parts_give_nan(three_parts):
    change_weight("parts/part_0.onnx", "w1", lambda w: w * np.inf)
    verify("model.onnx", "parts", report="report")
    record = json.loads(Path("report/report.json").read_text(), parse_constant=pytest.fail)
    assert (record["verdict"], record["blame"]["node"]) == ("fail", "MatMul_a")


def test_the_recorded_command_repeats_the_run(three_parts, run):
    change_weight("parts/part_1.onnx", "w2", lambda w: w * 1.1)
    options = {"seed": 7, "samples": 2, "shape": {"x": [5, 4]}, "range": {"x": (0, 2)}, "min_sqnr": 3}
    command = verify("model.onnx", "parts", report="first", **options).run["command"]
    assert run(*shlex.split(command), "--report", "second").status == 0
    assert snapshot("first")["tensors.csv"] == snapshot("second")["tensors.csv"]


def test_a_report_replaces_only_its_own_files(three_parts, refused):
    os.makedirs("report/reproducer")
    Path("report/reproducer/mine").write_text("kept")
    for _ in range(2):
        verify("model.onnx", "parts", report="report")
    assert Path("report/reproducer/mine").read_text() == "kept"
    Path("report/report.json").write_text('{"coverage": 1}')
    assert "not written by onnx-seam" in refused("verify", "model.onnx", "parts", "--report", "report")


def test_names_stay_text_in_the_terminal_and_in_a_spreadsheet(run):
    chain_of(NAMES)
    status, out, _ = run("verify", "model.onnx", "parts", "--report", "report")
    assert status == 1 and "[/bold]{0}%s" in out and "\x1b" not in out
    assert sorted(os.listdir()) == ["model.onnx", "parts", "report"]
    assert Path("report/tensors.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with open("report/tensors.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["tensor"].removeprefix("'") for row in rows} == {*NAMES, "t8"}
    assert not any(row[key].startswith(tuple("=+-@")) for row in rows for key in ("tensor", "reason", "part"))
    assert len(rows) == 3 * 8 * 2


def test_a_failing_result_is_plain_data(three_parts):
    change_weight("parts/part_1.onnx", "w2", lambda w: -w)
    assert json.loads(json.dumps(dataclasses.asdict(verify("model.onnx", "parts"))))["verdict"] == "fail"
