"""Backends that use the whole public interface. The file stands alone, so that it can be sent along."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import onnxruntime


def log(event):
    with open("events.log", "a") as file:
        print(event, file=file)


class Plain:
    """It has only `load`. `provider` says how it misbehaves when it runs."""

    def __init__(self, provider=None):
        self._mode = provider

    def load(self, path):
        log(f"load {os.getpid()}")
        return Session(path, self._mode)


class Session:
    def __init__(self, path, mode=None):
        self._path, self._mode, self._inner = path, mode, onnxruntime.InferenceSession(path)

    def run(self, names, feeds):
        log(f"run {os.getpid()}")
        if self._mode == "crashes":
            os.kill(os.getpid(), signal.SIGSEGV)
        time.sleep({"hangs": 1000, "slow": 0.2}.get(self._mode, 0))
        return self._inner.run(names, feeds)


class Placing:
    """It leaves a Sin to its CPU without a word, and says so only when it is asked."""

    precisions = ("w8a8", "fp16")
    max_opset = 13
    static_shapes = True
    version = "Placing 1.0"
    notes = ("this is no chip",)

    def __init__(self, provider="chip_a"):
        self._chip = provider

    def load(self, path):
        import onnx

        log(f"load {os.getpid()}")
        session, nodes = Session(path), onnx.load(path).graph.node
        session.placements = lambda: [(node.name, node.op_type, node.op_type != "Sin") for node in nodes]
        session.notes = [f"it has {len(nodes)} layers"]
        return session


class Compiling(Placing):
    """Its compiled form is a copy of the model, and a file that names the chip."""

    def compile(self, path, prefix):
        Path(f"{prefix}.chip").write_text(self._chip)
        return shutil.copyfile(path, f"{prefix}.model")

    def load_compiled(self, path):
        log("load_compiled")
        assert Path(path).with_suffix(".chip").read_text() == self._chip
        return Session(path)


class Miscompiling(Compiling):
    """What it compiles gives zeros, if there is a file of that name here."""

    def load_compiled(self, path):
        session = super().load_compiled(path)
        if os.path.exists("miscompile"):
            session.run = lambda names, feeds: [0 * each for each in session._inner.run(names, feeds)]
        return session


class Calibrating(Compiling):
    """Its compiled form rounds its inputs to 8 bits, in the range of the samples."""

    def compile(self, path, prefix, samples):
        peak = max(float(np.abs(value).max()) for sample in samples for value in sample.values())
        Path(f"{prefix}.json").write_text(json.dumps({"peak": peak, "samples": len(samples)}))
        return super().compile(path, prefix)

    def load_compiled(self, path):
        session, step = (
            super().load_compiled(path),
            json.loads(Path(path).with_suffix(".json").read_text())["peak"] / 127,
        )

        def run(names, feeds):
            rounded = {
                name: np.float32(np.rint(value / step).clip(-127, 127) * step)
                for name, value in feeds.items()
            }
            return session._inner.run(names, rounded)

        session.run = run
        return session
