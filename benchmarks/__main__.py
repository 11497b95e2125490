"""python -m benchmarks [SECTION ...] [--rounds N]: print the tables of time and memory."""

import argparse
import hashlib
import itertools
import json
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import psutil

from benchmarks import datasets, generated, realistic
from benchmarks.measuring import ENVIRONMENT, compare, compile_bytecode
from onnx_seam.backends.base import BackendChoice
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.reader import load_model
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.option_groups import SizeOptions
from partitioner.options import SplitOptions
from partitioner.planning.planner import make_plan
from partitioner.planning.request import read_request
from tests.support.hexagon import QNN
from tests.support.real_models import NPU_OPS, real_model

PARTITION, VERIFY = (Path(sys.executable).with_name(name) for name in ("partition", "verify"))
PEERS = [sys.executable, Path(__file__).with_name("peers.py")]
WITHOUT_SHA = ["env", "OPENSSL_ia32cap=:~0x20000000"]  # as on an x86 processor without SHA instructions
OPS = ["--ops", f"npu={','.join(NPU_OPS)}"]
_rng = np.random.default_rng(0)
SAMPLES = {
    "kokoro": realistic.kokoro()[0],
    "gpt2": {"input_ids": _rng.integers(0, 50257, (1, 16)), "attention_mask": np.ones((1, 16), np.int64)},
}


class Bench:
    def __init__(self, folder, rounds):
        self.folder, self.rounds, self.output = folder, rounds, folder / "output"

    def split(self, model, *options):
        return [PARTITION, model, *options, "-o", self.output]

    def check(self, model, parts, *options):
        return [VERIFY, model, parts, *options, "--report", self.output]

    def parts(self, model, *options, name="parts"):
        command = [PARTITION, model, *options, "-o", self.folder / name, "--force"]
        subprocess.run(command, check=True, capture_output=True, env=ENVIRONMENT)
        return self.folder / name

    def table(self, title, commands, rounds=None, **options):
        """The ratios are to the first row."""
        figures = compare(commands, self.output, rounds or self.rounds, **options)
        first = next(iter(figures.values()))
        print(
            f"\n| {title} | seconds | ratio | private MiB | ratio | "
            "total RSS MiB |\n|---|--:|--:|--:|--:|--:|"
        )
        for name, own in figures.items():
            speed, memory = own.seconds / first.seconds, own.private / first.private
            print(
                f"| {name} | {own.seconds:.2f} | {speed:.2f} | {own.private:.0f} "
                f"| {memory:.2f} | {own.resident:.0f} |",
                flush=True,
            )


def splitting(bench):
    for name in SAMPLES:
        model = real_model(name)
        parts = bench.parts(model, "--parts", "8")
        tools = {
            "`onnx.utils.Extractor`": "extractor",
            "GraphSurgeon": "graphsurgeon",
            "`onnx.utils.Extractor`, given the types too": "extractor_typed",
            "`onnxsim.split_model`": "onnxsim",
            "`polygraphy surgeon extract`": "polygraphy",
            "floor: `import onnx` and `cp`": "floor",
        }
        ours = {
            "`partition --parts 8`": bench.split(model, "--parts", "8"),
            "the same, without SHA instructions": [*WITHOUT_SHA, *bench.split(model, "--parts", "8")],
            "`partition --cut`, at the same places": bench.split(model, *_cut_flags(parts)),
        }
        peers = {label: [*PEERS, tool, model, parts, bench.output] for label, tool in tools.items()}
        bench.table(f"{name} into 8 parts", ours | peers)


def _cut_flags(parts):
    *first, _ = json.loads((parts / "manifest.json").read_text())["parts"]
    return [word for part in first for word in ("--cut", *(tensor["name"] for tensor in part["outputs"]))]


def verifying(bench):
    for name, sample in SAMPLES.items():
        model = real_model(name)
        parts = bench.parts(model, "--parts", "8")
        np.savez(bench.folder / "sample.npz", **sample)
        commands = {
            "plain script": [*PEERS, "plain_check", model, parts, bench.output],
            "`verify`": bench.check(model, parts, "--inputs", bench.folder / "sample.npz"),
        }
        commands["the same, without SHA instructions"] = [*WITHOUT_SHA, *commands["`verify`"]]
        bench.table(f"{name}, 8 parts, one sample", commands)


def by_device(bench):
    for name in ("minilm", "piper"):
        model = real_model(name)
        count = len(json.loads((bench.parts(model, *OPS) / "manifest.json").read_text())["parts"])
        commands = {"`--parts`": bench.split(model, "--parts", count), "`--ops`": bench.split(model, *OPS)}
        bench.table(f"{name} into {count} parts", commands)


def simulator(bench):
    """In 16 bits, the simulator gets a Conv wrong together with its SiLU, which gives blame a real fault."""
    samples = bench.folder / "samples"
    samples.mkdir()

    def store(name):
        drawn = getattr(datasets, name)("cal", np.random.default_rng(0))
        for number, sample in enumerate(itertools.islice(drawn, 3)):
            np.savez(samples / f"{number}.npz", **sample)
        return real_model(name)

    model, sizes = store("minilm"), ["--dim", "batch_size=1", "--dim", "sequence_length=32"]
    parts = bench.parts(model, "--provider", QNN, "--rewrite", *sizes, "--inputs", samples)
    commands = {
        "plain script": [*PEERS, "plain_check_on_qnn", model, parts, bench.output],
        "`verify`": bench.check(model, parts, "--inputs", samples),
    }
    bench.table("minilm on the simulator, three samples", commands, 1)
    model, flags = store("yolo"), ["--ops", "npu=*", "--rewrite", "--precision", "npu=w8a16"]
    parts = bench.parts(model, *flags, "--shape", "images=1,3,320,320", "--inputs", samples)
    check = bench.check(model, parts, "--provider", QNN, "--inputs", samples)
    commands = {
        "a limit that it meets": [*check, "--min-sqnr=0"],
        "one that it misses, with blame": [*check, "--min-sqnr=25"],
    }
    bench.table("`verify` of yolo on the simulator, three samples", commands, 1, statuses=(0, 1))


def small_nodes(bench):
    model = generated.chain(bench.folder / "chain.onnx", 100_000)
    cuts = ["--cuts", ",".join(f"out{at}" for at in range(12_499, 99_999, 12_500))]
    parts = bench.parts(model, *cuts)
    commands = {
        "`onnx.utils.Extractor`, and then loading its parts": [
            *PEERS,
            "extractor_loaded",
            model,
            parts,
            bench.output,
        ],
        "`onnx.utils.Extractor` alone": [*PEERS, "extractor", model, parts, bench.output],
        "`partition --cuts`": bench.split(model, *cuts),
        "`partition --parts 8`": bench.split(model, "--parts", "8"),
    }
    bench.table("100,000 small nodes into 8 parts", commands)


def memory(bench):
    model = real_model("ocr_det")
    parts = bench.parts(model, "--ops", "npu=Conv,Relu,Add")
    np.savez(bench.folder / "sample.npz", x=_rng.random((1, 3, 1280, 1280), np.float32))
    commands = {
        "one plain run of the source": [*PEERS, "plain_run", model, parts, bench.output],
        "`verify`, one given sample": bench.check(model, parts, "--inputs", bench.folder / "sample.npz"),
        "`verify`, three generated samples": bench.check(model, parts, "--shape", "x=1,3,1280,1280"),
    }
    bench.table("ocr_det at 1280 x 1280, 140 parts", commands)
    model = generated.residual(bench.folder / "residual.onnx", 1200)
    parts = bench.parts(model, "--parts", "300")
    commands = {f"{count} samples": bench.check(model, parts, "--samples", count) for count in (20, 200)}
    bench.table("`verify` of 300 parts", commands, 1)


def large(bench):
    model = generated.heavy(bench.folder / "heavy.onnx")
    parts = bench.parts(model, "--parts", "8")
    commands = {"`partition`": bench.split(model, "--parts", "8"), "`verify`": bench.check(model, parts)}
    bench.table("3.2 GB of external data, 8 parts", commands, 3)


def scaling(bench):
    small, big = (generated.residual(bench.folder / f"{count}.onnx", count) for count in (10_000, 100_000))
    times = bench.folder / "times.toml"
    times.write_text(
        f"transfer.per_tensor = 2\ndevices.cpu.times.default = 2\n"
        f"devices.npu = {{ ops = {NPU_OPS}, times = {{ default = 1, Relu = 3 }} }}\n"
    )
    strategies = {
        "`--cuts`": lambda _: ["--cuts", "out100,out1000,out2000"],
        "`--ops`": lambda _: OPS,
        "`--devices` with times": lambda _: ["--devices", times],
        "`--parts 8`": lambda _: ["--parts", "8"],
        "`--max-size`": lambda model: ["--max-size", model.stat().st_size // 7],
    }
    pairs = {
        f"{name}, 10,000 and 100,000 nodes": [bench.split(model, *options(model)) for model in (small, big)]
        for name, options in strategies.items()
    }
    pairs["`verify`, 10,000 and 100,000 nodes"] = [
        bench.check(model, bench.parts(model, "--parts", "8", name=model.stem)) for model in (small, big)
    ]
    pairs["`partition`, 20 and 200 parts"] = [bench.split(small, "--parts", count) for count in (20, 200)]
    pairs["`verify`, 20 and 200 parts"] = [
        bench.check(small, bench.parts(small, "--parts", count, name=count)) for count in ("20", "200")
    ]
    light = generated.residual(bench.folder / "light.onnx", 400)
    parts = bench.parts(light, "--parts", "8")
    pairs["`verify`, 100 and 1,000 samples"] = [
        bench.check(light, parts, "--samples", count) for count in (100, 1000)
    ]
    _print_growth(bench, pairs | _awkward_pairs(bench))


def _awkward_pairs(bench):
    """Shapes of graph on which a simple planner or type inference would take far more than linear time."""
    chains = [generated.weight_chain(bench.folder / f"chain{n}.onnx", n) for n in (1_000, 10_000)]
    nests = [generated.nested_loops(bench.folder / f"nest{depth}.onnx", depth) for depth in (3, 30)]
    return {
        "`--ops`, 1,000 and 10,000 derived weights": [bench.split(model, *OPS) for model in chains],
        "`--parts 8`, 1,000 and 10,000 derived weights": [bench.split(m, "--parts", "8") for m in chains],
        "`--cuts`, Loops nested 3 and 30 deep": [bench.split(model, "--cuts", "looped") for model in nests],
    }


def _print_growth(bench, pairs):
    print(
        "\n| ten times the work | seconds | seconds | ratio | private "
        "MiB | private MiB |\n|---|--:|--:|--:|--:|--:|"
    )
    for name, commands in pairs.items():
        one, ten = compare(dict(enumerate(commands)), bench.output, min(bench.rounds, 3)).values()
        ratio = ten.seconds / one.seconds
        print(
            f"| {name} | {one.seconds:.2f} | {ten.seconds:.2f} | {ratio:.1f} "
            f"| {one.private:.0f} | {ten.private:.0f} |",
            flush=True,
        )


def many_parts(bench):
    model = real_model("piper")
    commands = {
        "`partition`": bench.split(model, *OPS),
        "`verify`": bench.check(model, bench.parts(model, *OPS)),
    }
    bench.table("piper, 693 device parts", commands)
    graph = Graph(load_model(model))
    typed, seconds = TypedGraph.of(graph, SizeOptions(), BackendChoice()), []
    for _ in range(bench.rounds):
        started = time.perf_counter()
        make_plan(
            replace(typed, graph=Graph(graph.model)), read_request(SplitOptions(ops={"npu": NPU_OPS}), graph)
        )
        seconds.append(time.perf_counter() - started)
    print(f"\nPlanning alone: {statistics.median(seconds):.2f} s")


def start_up(bench):
    bench.table(
        "start-up",
        {"`python -c pass`": [sys.executable, "-c", "pass"], "`partition --help`": [PARTITION, "--help"]},
    )


def main():
    every = (
        splitting,
        by_device,
        small_nodes,
        verifying,
        simulator,
        memory,
        large,
        scaling,
        many_parts,
        start_up,
    )
    sections = {section.__name__: section for section in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)} (default: all)")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    compile_bytecode()
    libraries = ", ".join(
        f"{name} {version(name)}" for name in ("onnx", "onnxruntime", "protobuf", "ml_dtypes")
    )
    print(
        f"{psutil.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, {libraries}"
    )
    started = time.perf_counter()
    hashlib.sha256(bytes(100_000_000))
    print(f"SHA-256 runs at {100 / (time.perf_counter() - started):.0f} MB/s")
    for name in arguments.sections or sections:
        with tempfile.TemporaryDirectory() as folder:
            sections[name](Bench(Path(folder), arguments.rounds))


main()
