"""Install outside the checkout, in a clean environment, and use the result as a user would.

With no argument, the wheel goes with the lowest versions that pyproject.toml claims, and then the git URL
replaces it. With `extras`, each extra is installed alone, with the newest versions.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
ENVIRONMENT["ORT_DISABLE_TELEMETRY"] = "1"
TOOLS = Path("env/bin")
TINY = "configs/suite/tiny.onnx"
NEEDS_EXTRA = {
    "optimize": [
        f"partition {TINY} --ops npu=Gemm,Relu,Add --rewrite --dry-run",
        *(
            f"partition {TINY} --parts 2 --optimize {tool} --dry-run"
            for tool in ("onnxscript", "onnxslim", "onnxsim")
        ),
    ],
    "openvino": [
        f"verify {TINY} parts --backend openvino",
        f"partition {TINY} --backend npu=openvino --dry-run",
    ],
    "qnn": [f"partition {TINY} --provider npu=QNN:soc_model=43 --dim batch=1 --min-sqnr 30 --dry-run"],
    "images": ["verify demo/model.onnx demo/parts --inputs image.png"],
    "cluster": [f"verify {TINY} parts --scheduler tcp://127.0.0.1:1"],
}
# These tests take their expected values from the newest libraries, with which `make test` runs them.
ON_OLD_LIBRARIES = " and not ".join(
    [
        "not test_random_nodes",  # the old onnxruntime crashes on them by itself
        "not_larger",  # it cannot run that Resize
        "unreliable_size_inside_a_body",  # the old onnx agrees with the runtime there
        "open_head_size_needs_no_flag",  # the old GroupQueryAttention leaves padded rows undefined
    ]
)
WITH_A_CLUSTER = """import subprocess, sys, distributed
settings = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
with distributed.LocalCluster(n_workers=1, processes=False, **settings) as cluster:
    sys.exit(subprocess.call([*sys.argv[1:-1], cluster.scheduler_address]))"""


def run(*command, status=0):
    """Run a command that must exit with `status`, and return its output, or its errors if it must fail."""
    done = subprocess.run(list(map(str, command)), env=ENVIRONMENT, capture_output=True, text=True)
    if done.returncode != status:
        sys.exit(f"{command} exited {done.returncode}:\n{done.stdout[-6000:]}{done.stderr[-3000:]}")
    return done.stderr if status else done.stdout


def run_installed(line, status=0):
    """Run a command line whose program is in the clean environment."""
    return run(*f"{TOOLS}/{line}".split(), status=status)


def check_commands(extra=None):
    """Run every command. What needs another extra must say how to install that."""
    run_installed(f"partition {TINY} --parts 2 --force")
    assert "best cut points" in run_installed(f"partition inspect {TINY}")
    run_installed(f"partition extract {TINY} --inputs r x -o piece.onnx")
    run_installed("partition merge parts -o whole.onnx")
    for parts in ("parts --config fp16", "whole.onnx --layers", "piece.onnx --partial"):
        assert "EXACT" in run_installed(f"verify {TINY} {parts}")
    assert "<script" in Path("reports/tiny/report.html").read_text("utf-8")
    assert "6 passed" in run_installed("pytest configs/suite")
    run(TOOLS / "python", "examples/demo.py", "demo")
    for needed, lines in NEEDS_EXTRA.items():
        for line in lines:
            if needed != extra:
                assert f"[{needed}]" in run_installed(line, status=2), line
            elif needed == "cluster":
                run(TOOLS / "python", "-c", WITH_A_CLUSTER, *f"{TOOLS}/{line}".split())
            else:
                run_installed(line)
    shutil.rmtree("reports")


def check_lowest_versions(wheel):
    """Check the wheel with the oldest dependencies that it claims, and then the install from git."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lowest = [re.sub(r">=([^,]+).*", r"==\1", requirement) for requirement in project["dependencies"]]
    run(TOOLS / "pip", "install", wheel, *lowest, "pytest==8.0.0")
    check_commands()
    for_tests = ["hypothesis", "pytest-xdist", "onnxruntime-extensions"]
    run(TOOLS / "pip", "install", *for_tests, f"{wheel}[optimize,openvino,images]", *lowest)
    shutil.copytree(ROOT / "tests", "tests")
    folders = [f"tests/onnx_seam/{name}" for name in ("chain", "shapes", "data", "compare")]
    folders.append("tests/verifier/diagnosis")
    flags = ["-q", "-n", "auto", "-o", "markers=slow", "-k", ON_OLD_LIBRARIES]
    tested = run(TOOLS / "python", "-m", "pytest", *flags, *folders)
    print(f"The wheel works with {', '.join(lowest)} ({tested.splitlines()[-1]})")
    run(TOOLS / "pip", "install", "--force-reinstall", "--no-deps", f"git+{ROOT.as_uri()}")
    assert "6 passed" in run_installed("pytest configs/suite")
    print("The install from git works")


def check_each_extra(wheel):
    """Check the wheel with no extra, and then with each alone."""
    for extra in (None, *NEEDS_EXTRA):
        run(sys.executable, "-m", "venv", "--clear", "env")
        run(TOOLS / "pip", "install", f"{wheel}[{extra}]" if extra else wheel, "pytest")
        check_commands(extra)
        print(f"The wheel works with {extra or 'no extra'}", flush=True)


def main():
    run(sys.executable, "-m", "venv", "env")
    run(TOOLS / "pip", "wheel", "--no-deps", "--wheel-dir", "dist", ROOT)
    (wheel,) = Path("dist").iterdir()
    markers = {f"{package}/py.typed" for package in ("onnx_seam", "partitioner", "verifier")}
    assert markers <= set(zipfile.ZipFile(wheel).namelist())
    for folder in ("configs", "examples"):
        shutil.copytree(ROOT / folder, folder, ignore=shutil.ignore_patterns("node_modules"))
    shutil.copy(ROOT / "reports/sample/report.png", "image.png")
    (check_each_extra if sys.argv[1:] == ["extras"] else check_lowest_versions)(wheel)


with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    main()
