"""python -m benchmarks.precisions [MODEL ...]: quantise real models with `--precision`, and judge the result.

The `partition` command gets the `cal` samples. Plain onnxruntime then runs its part on the `test` samples,
and another library gives the agreement. `verify` runs the compiled files on the simulator, on some of those.
With --aimet, the search is only timed, with no simulator, beside aimet-onnx's.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np

from benchmarks import datasets
from benchmarks.measuring import compile_bytecode
from benchmarks.npu_commands import run
from benchmarks.task_agreement import CHECKS
from tests.support.judge import run_session, session
from tests.support.real_models import real_model

LIMITS = {"yolo": 0.95, "minilm": 0.99, "resnet50": 0.95, "ocr_det": 0.95, "ocr_rec": 0.98}
DEVICES = {
    "qnn": "--provider npu=QNN:soc_model=43 --rewrite --precision npu=w8a8,w8a16,fp16 --compile",
    "npu": "--ops npu=* --rewrite --precision npu=w8a8,w8a16,fp32",  # the same search, with no simulator
    "cpu": "--precision cpu=w8a8,fp32",
}
IMPORTS = "import onnxruntime.quantization, partitioner.api.partition, partitioner.passes.search"
SIMULATED = 16
SECONDS = 1800


def write_samples(name, folder, seed):
    for split, count in datasets.COUNTS.items():
        (folder / split).mkdir(parents=True)
        samples = getattr(datasets, name)(split, np.random.default_rng([seed, count]))
        for number, sample in enumerate(itertools.islice(samples, count)):
            np.savez(folder / split / f"{number:02}.npz", **sample)


def agreement(name, parts, samples):
    """Run the parts in turn with plain onnxruntime, and compare them with the source by another library."""
    source, chain = session(real_model(name)), [session(path) for path in parts]
    output, got = source.get_outputs()[0].name, []
    for values in map(dict, samples):
        for each in chain:
            values |= run_session(each, {item.name: values[item.name] for item in each.get_inputs()})
        got.append(values[output])
    return CHECKS[name][0][2]([run_session(source, each)[output] for each in samples], got, samples)


def limit_of(name):
    return ["--task", CHECKS[name][0][0], "--min-agreement", str(LIMITS[name])]


def command(name, device, samples):
    first = np.load(min((samples / "cal").iterdir()))
    sizes = [word for key, value in first.items() for word in ("--shape", f"{key}={list(value.shape)}")]
    flags = [*DEVICES[device].split(), *sizes, *limit_of(name)]
    return ["partition", str(real_model(name)), "--force", "--inputs", str(samples / "cal"), *flags]


def measure(name, device, samples, folder):
    """Return the cells of one row of the table."""
    test = [dict(np.load(path)) for path in sorted((samples / "test").iterdir())]
    model, limit = str(real_model(name)), limit_of(name)
    status, _, errors, seconds = run(command(name, device, samples), folder, SECONDS)
    if status:
        return [f"status {status}: {errors.strip()[:200]}", "", "", "", f"{seconds} s"]
    manifest = json.loads((folder / "parts" / "manifest.json").read_text())
    parts = [folder / "parts" / each["file"] for each in manifest["parts"]]
    simulated = ""
    if device == "qnn":
        checking = ["verify", model, "parts", "--inputs", str(samples / "test"), "--samples", str(SIMULATED)]
        result = json.loads(run([*checking, *limit, "--json"], folder, SECONDS)[1])
        simulated = f"{result['tasks'][0]['agreement']:.3f}, {result['verdict']}"
    share = manifest["precision_search"]["curve"][-1]["share"]
    return [len(parts), f"{share:.1%}", f"{agreement(name, parts, test):.3f}", simulated, f"{seconds} s"]


def aimet_seconds(name, python, samples, folder):
    """Time aimet's rounds until one meets the limit, with no margin, on the samples that calibrated it.

    Return the seconds of its process and those after its imports, and its last agreement.
    """
    script = Path(__file__).with_name("aimet_search.py")
    words = [python, script, real_model(name), samples / "cal", folder]
    cal, source = [dict(np.load(at)) for at in sorted((samples / "cal").iterdir())], session(real_model(name))
    expected = [run_session(source, each)[source.get_outputs()[0].name] for each in cal]
    started = time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as peer:
        for _, file, working in (line.split() for line in peer.stdout if line.startswith("round ")):
            seconds = time.perf_counter() - started, float(working)
            if (value := CHECKS[name][0][2](expected, list(np.load(folder / file)), cal)) >= LIMITS[name]:
                break
        peer.kill()
    return *seconds, value


def beside_aimet(name, python, samples, folder, rounds):
    """Run both in turn, and print the medians. Our imports are timed in a process of their own."""
    figures = []
    for _ in range(rounds):
        started = time.perf_counter()
        subprocess.run([sys.executable, "-c", IMPORTS], check=True)
        importing, started = time.perf_counter() - started, time.perf_counter()
        if (result := run(command(name, "npu", samples), folder, SECONDS))[0]:
            raise SystemExit(result[2])
        ours = time.perf_counter() - started
        figures.append((ours, ours - importing, *aimet_seconds(name, python, samples, folder)))
        print("A round:", *(f"{each:.1f}" for each in figures[-1][:4]), file=sys.stderr)
    *seconds, value = np.median(figures, 0)
    print("|", " | ".join([name, *(f"{each:.1f}" for each in seconds), f"{value:.3f}"]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(LIMITS))
    parser.add_argument("--device", choices=DEVICES, action="append", help="default: qnn")
    parser.add_argument("--seed", type=int, default=0, help="of the samples")
    parser.add_argument("--samples", type=Path, help="a folder with MODEL/cal and MODEL/test, to use instead")
    parser.add_argument("--aimet", metavar="PYTHON", help="a Python that has aimet-onnx")
    parser.add_argument("--keep", type=Path, help="a folder for the parts")
    parser.add_argument("--rounds", type=int, default=3, help="of each side, with --aimet")
    options = parser.parse_args()
    compile_bytecode()
    if options.aimet:
        print("| Model | `partition`, s | after imports | aimet-onnx, s | after imports | Its agreement |")
        print("|---|--:|--:|--:|--:|--:|")
    else:
        print("| Model | Limit | For | Parts | In 8 bits | On `test` | On the simulator | Time |")
        print("|---|--:|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.models:
            samples = (options.samples or Path(scratch, "samples")).absolute() / name
            if not options.samples:
                write_samples(name, samples, options.seed)
            if options.aimet:
                beside_aimet(name, options.aimet, samples, Path(scratch), options.rounds)
                continue
            for device in options.device or ["qnn"]:
                folder = (options.keep or Path(scratch)).absolute() / f"{name}_{device}"
                folder.mkdir(parents=True, exist_ok=True)
                cells = measure(name, device, samples, folder)
                print("| " + " | ".join(map(str, [name, LIMITS[name], device, *cells])) + " |", flush=True)


if __name__ == "__main__":
    main()
