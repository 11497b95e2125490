"""The pages of a suite: its index, and the report of each case."""

import contextlib
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest

from partitioner import partition
from tests.support.models import DYNAMIC, THREE_LAYERS, build, change_weight, save
from tests.verifier.report.page_queries import commands, overflow, table
from verifier.suites.reader import slug

pytestmark = pytest.mark.slow

SUITE = """
[defaults]
source = "net.onnx"
samples = 1
[[case]]
name = "cut"
partition = { cuts = ["b", ["d"]], shape = { x = [3, 4] }, rewrite = false }
baseline = false
[[case]]
name = "by ops"
partition.ops.npu = ["MatMul", "Sub"]
matrix.seed = [4]
[[case]]
name = "crowded"
partition = { parts = 3 }
expect = { max_parts = 2 }
[[case]]
name = "nan"
parts = "with_nan"
[[case]]
name = "new"
partition = { cuts = "b,d" }
"""


def run_pytest(*words):
    command = [sys.executable, "-m", "pytest", "-p", "no:hypothesispytest", *words]
    return subprocess.run(command, capture_output=True, text=True).returncode


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Run the suite once. Two cases have a baseline, which allows one part."""
    with contextlib.chdir(folder := tmp_path_factory.mktemp("suite")):
        partition(save(build(THREE_LAYERS, DYNAMIC), "models/net.onnx"), "models/with_nan", cuts="b")
        change_weight("models/with_nan/part_1.onnx", "w3", lambda w: w * np.float32([np.nan, 1, 1, 1]))
        Path("models/all.seam.toml").write_text(SUITE)
        Path("models/all.baselines").mkdir()
        errors = {"max_abs_error": 0, "mean_abs_error": 0}
        stored = json.dumps({"format": 1, "parts": 1, "boundaries": errors, "outputs": {"y": errors}})
        for name in ("by ops[4]", "nan"):
            Path(f"models/all.baselines/{slug(name)}.json").write_text(stored)
        assert run_pytest("models") == 1
    return folder


@pytest.fixture
def open_case(finished, visit, monkeypatch):
    """Go from the index to a case, in the folder where the suite ran."""
    monkeypatch.chdir(finished)

    def opened(name):
        page = visit("reports/seam/index.html")
        with page.expect_navigation():
            page.get_by_role("link", name=name, exact=True).click()
        return page

    return opened


def test_the_index_tells_of_baselines_and_of_nan_as_they_are(finished, visit):
    page = visit(finished / "reports/seam/index.html", width=390)
    assert page.inner_text("h1") == "FAIL 4 failed, 1 passed" and overflow(page) == 0
    assert [(row["Case"], row["Baseline"], row["Accumulated error"]) for row in table(page, "cases")] == [
        ("nan", "not checked", "NaN"),
        ("by ops[4]", "checked", "0"),
        ("crowded", "missing", "0"),
        ("new", "missing", "0"),
        ("cut", "none", "0"),
    ]
    assert pandas.read_csv(finished / "reports/seam/index.csv").max_abs_error.max() == np.inf


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("by ops[4]", "Worse than the baseline: the parts went from 1 to 5"),
        ("crowded", "There are 3 parts, and max_parts is 2"),
        ("new", "There is no baseline at models/all.baselines/new.json"),
    ],
)
def test_a_case_whose_parts_match_is_headed_by_why_it_fails(open_case, name, why):
    page = open_case(name)
    assert (page.title(), page.inner_text("#case")) == (f"fail: {name}", name)
    assert page.inner_text("h1").startswith("FAIL") and why in page.inner_text("#faults")
    with page.expect_navigation():
        page.get_by_role("link", name="All cases").click()
    assert page.url == Path("reports/seam/index.html").absolute().as_uri()


@pytest.mark.parametrize(("name", "count"), [("cut", 3), ("by ops[4]", 5), ("new", 3)])
def test_the_commands_repeat_a_case_whose_parts_may_be_gone(open_case, run, name, count):
    page = open_case(name)
    assert f"In {Path.cwd()}, run" in page.inner_text("#repeat")
    splitting, verifying = map(shlex.split, commands(page, "#repeat"))
    assert not any(Path(word).is_absolute() for word in (*splitting, *verifying))
    assert run(*splitting).status == 0
    status, out, _ = run(*verifying)
    assert status == 0 and f"({count} parts on the CPU, 1 generated sample)" in out


def test_the_next_step_stores_the_baseline_of_that_case_alone(open_case):
    assert commands(open_case("crowded"), "#next") == []
    (command,) = commands(open_case("by ops[4]"), "#next")
    shutil.copytree("models", "copy/models")
    with contextlib.chdir("copy"):
        assert run_pytest(*shlex.split(command)[1:]) == 0
        stored = [json.loads(file.read_text())["parts"] for file in Path("models/all.baselines").iterdir()]
    assert sorted(stored) == [1, 5]
