import csv
import dataclasses
import html
import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

from partitioner import partition
from tests.support.availability import need_chromium
from tests.support.models import build, change_weight, save, snapshot
from verifier import verify

NAMES = [
    "=1+1",
    "<script>document.title='owned'</script>",
    "-flag",
    "[/bold]{0}%s",
    "../up",
    "\u00e9\u4e2d\x1b[31m",
    "@x\n=y",
]


def chain_of(names):
    body = "".join(
        f"t{i + 1} = {'Sin' if i % 2 else 'Mul'}(t{i}{'' if i % 2 else f', k{i}'}) "
        for i in range(len(names) + 1)
    )
    model = build(
        body,
        f"(float[2,4] t0) => (float[2,4] t{len(names) + 1})",
        **{f"k{i}": 1.5 for i in range(0, len(names) + 1, 2)},
    )
    for position, name in enumerate(names):
        node = model.graph.node[position]
        node.name = node.output[0] = model.graph.node[position + 1].input[0] = name
    partition(save(model), cuts=names)
    change_weight(sorted(Path("parts").glob("*.onnx"))[2], "k2", lambda k: -k)


def in_a_browser(script):
    """Open the report, run a script after the page's own, and return the script's value."""
    browser = need_chromium()
    value = f"JSON.stringify((() => {{ {script} }})())"
    probe = f"<script>document.body.textContent = 'RESULT' + {value} + 'END'</script>"
    Path("probe.html").write_text(Path("report/report.html").read_text("utf-8") + probe, "utf-8")
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --window-size=1200,900 --dump-dom"
    ).split()
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        browser,
        *flags,
        f"--user-data-dir={Path('profile').absolute()}",
        Path("probe.html").absolute().as_uri(),
    ]
    page = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search("RESULT(.*)END", page, re.DOTALL)[1]))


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


def test_in_a_browser_names_stay_text_and_the_table_sorts_and_filters():
    chain_of(NAMES)
    result = verify("model.onnx", "parts", report="report")
    assert not re.search(r"(src|href)=\"[^#]|@import|url\(", Path("report/report.html").read_text("utf-8"))
    seen = in_a_browser("""
        const table = document.getElementById("tensors");
        const shown = () => Array.from(table.tBodies[0].rows).filter((row) => !row.hidden);
        const column = (at) => shown().map((row) => row.cells[at].textContent);
        const names = column(0);
        table.tHead.rows[0].cells[5].click();
        const errors = column(5).map(Number);
        const search = document.querySelector(".filters input");
        search.value = "FLAG";
        search.dispatchEvent(new Event("input", {bubbles: true}));
        const first = document.querySelector("header").innerText;
        return {title: document.title, first, names, errors, filtered: column(0)};
    """)
    assert seen["title"] == "fail: model.onnx" and set(NAMES) < set(seen["names"])
    assert seen["first"].startswith("FAIL") and f"Culprit: {result.blame.part}, node '-flag'" in seen["first"]
    assert seen["errors"] == sorted(seen["errors"], reverse=True) and seen["errors"][0] > 0
    assert seen["filtered"] == ["-flag", "-flag"]


def test_in_a_browser_seven_hundred_parts_fit_the_page():
    chain_of([f"n{number}" for number in range(699)])
    verify("model.onnx", "parts", samples=1, report="report")
    seen = in_a_browser("""
        const cells = document.querySelectorAll(".band a");
        const narrowest = Math.min(...Array.from(cells, (cell) => cell.getBoundingClientRect().width));
        const page = document.documentElement;
        return [cells.length, narrowest, page.scrollWidth - page.clientWidth, page.scrollHeight];
    """)
    assert seen[0] == 700 and seen[1] >= 4 and seen[2] == 0 and seen[3] < 3500


def test_a_failing_result_is_plain_data(three_parts):
    change_weight("parts/part_1.onnx", "w2", lambda w: -w)
    assert json.loads(json.dumps(dataclasses.asdict(verify("model.onnx", "parts"))))["verdict"] == "fail"
