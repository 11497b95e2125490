"""python -m benchmarks.npu_commands [MODEL ...]: check that a plan for Qualcomm's NPU passes its own advice.

Each model is split on the simulator by the `partition` command. If that exits 0, the command that it prints
after `Next:` must exit 0 too. A refusal, with status 2, is no failure; a crash or a hang of either is.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.real_models import Unavailable, real_model

ENVIRONMENT = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
MODULES = {"partition": "partitioner", "verify": "verifier"}
REFUSED = 2
TEXT = "--shape input_ids=1,16 --shape attention_mask=1,16"
BERT = f"{TEXT} --shape token_type_ids=1,16"
SMOL = "--dim batch_size=1 --dim sequence_length=1 --dim past_sequence_length=8 --dim total_sequence_length=9"
WHISPER = """--dim batch_size=1 --dim decoder_sequence_length=4 --dim past_decoder_sequence_length=1
    --shape encoder_hidden_states=1,1500,384 --dim encoder_sequence_length_out=1500
    --value use_cache_branch=0"""
SIZES = {  # the flags that fix each model's sizes
    "dtln": "",
    "silero": "--shape input=1,576 --shape state=2,1,128 --value sr=16000",
    "nakdimon": "--shape input_1=1,16",
    "gtcrn": "",
    "yolo": "--shape images=1,3,320,320",
    "smart_turn": "--dim s6=1",
    "ocr_det": "--shape x=1,3,96,96",
    "minilm": BERT,
    "minilm_int8": BERT,
    "resnet50": "--shape pixel_values=1,3,224,224",
    "resnet50_qdq": "--shape pixel_values=1,3,224,224",
    "t5_encoder": "",
    "vit": "--shape pixel_values=1,3,224,224",
    "gpt2": TEXT,
    "whisper_merged": WHISPER,
    "smol_q4": SMOL,
    "smol_fp32": SMOL,
    "piper": "--shape input=1,16 --shape input_lengths=1",
    "kokoro": "--shape input_ids=1,12",
}


def run(words, folder, limit):
    """Return a command's status, or "timed out", with what it printed and the seconds that it took."""
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", MODULES[words[0]], *words[1:]],
        cwd=folder,
        env=ENVIRONMENT,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        try:
            out, err = process.communicate(timeout=limit)
            status = process.returncode
        except BaseException as error:  # Ctrl-C does not reach another session
            os.killpg(process.pid, signal.SIGKILL)
            if not isinstance(error, subprocess.TimeoutExpired):
                raise
            status, out, err = "timed out", "", ""
    Path(folder, f"{words[0]}.log").write_text(f"$ {shlex.join(words)}\n{out}{err}")
    return status, out, err, f"{time.perf_counter() - started:.0f}"


def first_line(text, start=""):
    return next((line for line in text.splitlines() if line.startswith(start)), "")[:200].replace("|", "/")


def check(name, folder, limit):
    """Return whether the model passes, and the cells of its row."""
    flags = ["--provider", "npu=QNN:soc_model=43", "--rewrite", "--force", *SIZES[name].split()]
    status, out, err, seconds = run(["partition", str(real_model(name).resolve()), *flags], folder, limit)
    if status != 0:
        is_refusal = status == REFUSED and "ONNX_SEAM_DEBUG" not in err
        return is_refusal, [status, "", "", "", seconds, first_line(err, "error: ")]
    manifest = json.loads(Path(folder, "parts", "manifest.json").read_text())
    devices = [part["device"] for part in manifest["parts"]]
    plan = f"{len(devices)} ({devices.count('npu')})", f"{manifest['compute_shares']['npu']:.1%}"
    status, out, err, more = run(shlex.split(out.rpartition("Next: ")[2]), folder, limit)
    verdict = first_line(out).partition(":")[0] or first_line(err, "error: ")
    return status == 0, [0, *plan, status, f"{seconds} + {more}", verdict]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"default: all of {', '.join(SIZES)}")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave each model's parts and logs there")
    parser.add_argument("--timeout", type=float, default=3600, help="seconds for each command")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.models if name not in SIZES]:
        parser.error(f"no model is called {unknown[0]}; choose from {', '.join(SIZES)}")
    print("| Model | `partition` | Parts (NPU) | Compute on NPU | `Next:` | Seconds | Result |")
    print("|---|--:|--:|--:|--:|--:|---|")
    failed = []
    for name in arguments.models or SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            folder = (arguments.keep or Path(scratch)) / name
            folder.mkdir(parents=True, exist_ok=True)
            try:
                has_passed, cells = check(name, folder, arguments.timeout)
            except Unavailable as error:  # a model that was asked for by name may not be left out
                has_passed, cells = not arguments.models, [*[""] * 5, f"not run: {first_line(str(error))}"]
        failed += [] if has_passed else [name]
        print(f"| {name} | {' | '.join(map(str, cells))} |", flush=True)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
