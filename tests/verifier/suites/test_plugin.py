import csv
import inspect
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from partitioner import partition
from tests.support.models import DYNAMIC, THREE_LAYERS, build, change_weight, save
from tests.support.stand_ins import SLOPPY
from verifier import verify
from verifier.suites.reader import PARTITION_KEYS, VERIFY_KEYS

pytestmark = pytest.mark.slow

GOOD = '[[case]]\nname = "good"\nsource = "models/net.onnx"\npartition = { parts = 3 }\n'
STORED = '[[case]]\nname = "stored"\nsource = "models/net.onnx"\nparts = "built"\n'


@pytest.fixture
def suite(pytester, monkeypatch):
    """Write a suite in a sub-folder, and run pytest from above it."""
    monkeypatch.chdir(pytester.path)
    partition(save(build(THREE_LAYERS, DYNAMIC), "suite/models/net.onnx"), "suite/built", cuts="b,d")

    def run(text, *arguments, encoding="utf-8"):
        Path("suite/all.seam.toml").write_text(text, encoding)
        return pytester.runpytest_subprocess("-p", "no:hypothesispytest", *arguments)

    return run


def scale_weight(factor):
    change_weight("suite/built/part_1.onnx", "w2", lambda w: w * factor)


def index():
    with open("reports/seam/index.csv", encoding="utf-8-sig") as file:
        return {row["case"].partition("::")[2]: row for row in csv.DictReader(file)}


@pytest.mark.parametrize("workers", ["0", "2"])
def test_a_failure_shows_the_culprit_and_the_index_links_every_report(suite, workers):
    scale_weight(1.1)
    result = suite(GOOD + STORED, "-n", workers, "--junitxml", "junit.xml")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(
        [
            "*Culprit: part_1.onnx, node 'MatMul_c'*",
            "worst tensors*",
            "Report: *report.html",
            "*2 of 2 cases had no baseline*",
        ]
    )
    result.stdout.no_re_match_line(r".*\w\.py:\d")
    assert "MatMul_c" in ElementTree.parse("junit.xml").find(".//testcase[@name='stored']/failure").text
    assert {name: (row["outcome"], row["parts"]) for name, row in index().items()} == {
        "good": ("passed", "3"),
        "stored": ("failed", "3"),
    }
    for row in index().values():
        assert Path("reports/seam", row["report"]).exists()
        assert f'href="{row["report"]}"' in Path("reports/seam/index.html").read_text()


def test_selection_and_stopping_early_work(suite):
    scale_weight(1.1)
    suite(STORED + GOOD, "-k", "good", encoding="utf-16").assert_outcomes(passed=1, deselected=1)
    suite(STORED + GOOD, "-x").assert_outcomes(failed=1)


def test_defaults_matrices_expectations_and_marks(suite):
    Path("suite/sin.toml").write_text('[devices.npu]\nops = ["Sin"]')
    Path("suite/all.toml").write_text('[devices.npu]\nops = ["*"]')
    result = suite("""
        [defaults]
        source = "models/net.onnx"
        samples = 1
        [[case]]
        name = "many"
        partition.ops.npu = ["MatMul"]
        expect = { max_parts = 4 }
        [[case]]
        name = "skipped"
        parts = "built"
        marks = [{ name = "skip", reason = "not today" }]
        [[case]]
        name = "missing"
        parts = "nowhere"
        marks = ["xfail"]
        [[case]]
        name = "grid"
        expect = { min_share = { npu = 0.9 } }
        [case.matrix]
        backend = ["onnxruntime", "reference"]
        shape = [{ x = [7, 4] }]
        partition.devices = ["sin.toml", "all.toml"]
    """)
    result.assert_outcomes(passed=2, failed=3, skipped=1, xfailed=1)
    rows = index()
    assert rows["many"]["message"] == "there are 5 parts, and max_parts is 4"
    assert (
        rows["grid[reference-x=7x4-sin]"]["message"]
        == "npu runs 0.0% of the nodes, and its min_share is 90.0%"
    )
    assert rows["grid[reference-x=7x4-all]"]["outcome"] == "passed"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GOOD + "sampels = 2", "case 1: unknown key 'sampels'"),
        (GOOD + 'samples = "two"', "samples is 'two'"),
        (GOOD + "backend = [1]", "backend is [1]"),
        (GOOD + 'parts = "built"', "either partition or parts"),
        (GOOD + GOOD, "case 2: another case has the name 'good'"),
        (GOOD + "[case.matrix]\nseed = 3", "matrix: seed is 3"),
        (GOOD.replace("parts = 3", "prats = 3"), "partition: unknown key 'prats'"),
        ("", "it has no case"),
        ("[[case]\n", "line 1"),
    ],
)
def test_a_malformed_suite_is_a_collection_error_that_names_file_and_key(suite, text, message):
    result = suite(text)
    assert result.ret == pytest.ExitCode.INTERRUPTED
    assert any("all.seam.toml" in line and message in line for line in result.outlines)
    result.stdout.no_re_match_line(r".*\w\.py:\d")


def test_a_baseline_catches_what_tolerance_lets_through(suite):
    scale_weight(1.00001)
    suite(STORED + GOOD, "--seam-baseline", "update").assert_outcomes(passed=2)
    assert json.loads(Path("suite/all.baselines/good.json").read_text())["parts"] == 3
    suite(STORED + GOOD).assert_outcomes(passed=2)
    scale_weight(1.00001)
    worse = suite(STORED + GOOD.replace("3", "4"))
    worse.assert_outcomes(failed=2)
    worse.stdout.fnmatch_lines(
        ["worse than the baseline: max_abs_error of output 'y' went from*", "*the parts went from 3 to 4*"]
    )
    suite(
        f"[defaults]\nbaseline = {{ error_factor = 3, extra_parts = 1 }}\n{STORED}{GOOD.replace('3', '4')}"
    ).assert_outcomes(passed=2)


def test_a_missing_baseline_fails_and_a_failing_case_stores_none(suite):
    scale_weight(1.1)
    suite(GOOD, "--seam-baseline", "check").stdout.fnmatch_lines(["there is no baseline at*"])
    suite(GOOD + STORED, "--seam-baseline", "update").assert_outcomes(passed=1, failed=1)
    assert [path.name for path in Path("suite/all.baselines").iterdir()] == ["good.json"]
    suite(GOOD + GOOD.replace("good", "new")).assert_outcomes(passed=1, failed=1)


def test_the_example_suite_runs_as_it_is(pytester):
    shutil.copytree(Path(__file__).parents[3] / "configs", pytester.path / "configs")
    pytester.runpytest_subprocess(pytester.path / "configs/suite").assert_outcomes(passed=6)


def test_a_case_takes_every_keyword_that_makes_sense():
    def keywords(function):
        return {
            name
            for name, item in inspect.signature(function).parameters.items()
            if item.kind == item.KEYWORD_ONLY
        }

    assert VERIFY_KEYS.keys() == keywords(verify) - {"report"}
    assert PARTITION_KEYS.keys() == keywords(partition) - {"dry_run", "force"}


def test_an_unrelated_run_imports_nothing_heavy_and_writes_nothing():
    Path("test_other.py").write_text("""import sys
def test_light():
    assert "verifier.pytest_plugin" in sys.modules
    assert not {"onnx", "onnxruntime", "pandas", "numpy", "verifier.suites"} & sys.modules.keys()
""")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "no:hypothesispytest", "test_other.py"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "onnx-seam:" not in done.stdout and not Path("reports").exists()


def test_a_case_is_verified_on_the_runtime_and_to_the_limit_that_it_was_split_for(suite):
    def case(name, splitting="", verifying=""):
        runtime = f'backend = "{SLOPPY}", provider = "npu=sim:a=0.03", ops = "npu=MatMul"'
        return f'[[case]]\nname = "{name}"\npartition = {{ {runtime}{splitting} }}\n{verifying}\n'

    cases = [
        case("too_noisy", ", min_sqnr = 10", "min_sqnr = 60"),
        case("within_its_limit", ", min_sqnr = 10"),
        case("held_to_more", ", min_sqnr = 10", "atol = 1e-6"),
        case("other_device", ", min_sqnr = 10", 'min_sqnr = 60\nbackend = { cpu = "reference" }'),
        case("no_limit", ", min_sqnr = 10", "exact = false"),
        case("on_the_cpu", ", min_sqnr = 10", 'backend = "onnxruntime"'),
    ]
    suite('[defaults]\nsource = "models/net.onnx"\n' + "".join(cases))
    verdicts = {name: row["verdict"] for name, row in index().items()}
    assert verdicts == {
        "too_noisy": "fail",
        "within_its_limit": "pass",
        "held_to_more": "fail",
        "other_device": "fail",
        "no_limit": "pass",
        "on_the_cpu": "exact",
    }


@pytest.mark.parametrize("workers", ["0", "2"])
def test_the_warnings_of_cases_that_pass_are_shown_once(suite, workers):
    result = suite("[defaults]\nimage_std = 2\n" + GOOD + STORED, "-W", "error::UserWarning", "-n", workers)
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["onnx-seam: warning in *::good and 1 more: no image was given*"])


def test_a_path_that_starts_with_a_dash_is_spelled_so_that_it_is_no_flag(run):
    source = Path(save(build(THREE_LAYERS), "-model.onnx"))
    assert run(*shlex.split(verify(source, source).run["command"])).status == 0
