"""Install outside the checkout, in a clean environment, and use the result as a user would.

The wheel goes with the lowest versions that pyproject.toml claims; then the git URL replaces it.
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


def run(*command):
    done = subprocess.run(list(map(str, command)), env=ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} exited {done.returncode}:\n{done.stdout[-6000:]}{done.stderr[-3000:]}")
    return done.stdout


def use(tools):
    run(tools / "partition", "configs/suite/tiny.onnx", "--parts", "2", "--force")
    assert "EXACT" in run(tools / "verify", "configs/suite/tiny.onnx", "parts", "--config", "fp16")
    assert "<svg" in Path("reports/tiny/report.html").read_text("utf-8")
    assert "6 passed" in run(tools / "pytest", "configs/suite")
    shutil.rmtree("reports")


def main():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lowest = [re.sub(r">=([^,]+).*", r"==\1", requirement) for requirement in project["dependencies"]]
    tools = Path("env/bin").absolute()
    run(sys.executable, "-m", "venv", "env")
    run(tools / "pip", "wheel", "--no-deps", "--wheel-dir", "dist", ROOT)
    (wheel,) = Path("dist").iterdir()
    assert {"partitioner/py.typed", "verifier/py.typed"} <= set(zipfile.ZipFile(wheel).namelist())
    run(tools / "pip", "install", wheel, *lowest, "pytest==8.0.0", "hypothesis")
    for folder in ("configs", "tests"):
        shutil.copytree(ROOT / folder, folder)
    use(tools)
    folders = [f"tests/partitioner/{name}" for name in ("parts", "shapes", "inputs", "metrics")]
    tested = run(tools / "python", "-m", "pytest", "-q", *folders, "tests/verifier/diagnosis")
    summary = tested.splitlines()[-1]
    print(f"The wheel works with {', '.join(lowest)} ({summary})")
    run(tools / "pip", "install", "--force-reinstall", "--no-deps", f"git+{ROOT.as_uri()}")
    use(tools)
    print("The install from git works")


with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    main()
