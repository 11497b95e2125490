"""The `verify` command. Nothing heavy is imported until the arguments are known to be good."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from partitioner.cli.shell import PARTS_AT_FAULT, add_size_flags, guarded, name_text, new_parser, parse
from partitioner.common.choices import OPTIMIZATION_LEVELS

_EPILOG = """\
exit status:
  0  the parts match
  1  the parts are at fault: a mismatch, or a part is missing, will not load or will not run
  2  nothing could be decided"""


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(_parser(), sys.argv[1:] if argv is None else argv)
    return guarded(lambda: _verify(**options), owns_process=argv is None)


def _verify(json: bool = False, **options: Any) -> int:
    from partitioner.cli.terminal import progress_shown, say, warn
    from verifier.api.verify import verify
    from verifier.report.record import report_json
    from verifier.report.summary import summary

    options.setdefault("report", Path("reports", Path(options["source"]).stem.lstrip(".") or "model"))
    with progress_shown():
        result = verify(**options)
    warn(result.warnings)
    if json:
        print(report_json(result), end="")
    else:
        headline, *rest = summary(result).split("\n")
        say(headline, "bold green" if result.passed else "bold red")
        print(*rest, sep="\n")
    return 0 if result.passed else PARTS_AT_FAULT


def _parser() -> argparse.ArgumentParser:
    parser = new_parser(
        "verify", "SOURCE PARTS", "Run a model and its parts, and compare every boundary and output.", _EPILOG
    )
    add = parser.add_argument
    add("source", metavar="SOURCE", help="the whole model")
    add("parts", metavar="PARTS", help="a folder of parts, or one .onnx file")
    add("--report", metavar="DIR", help="where the reports go (default: reports/<source stem>)")
    add("--json", action="store_true", help="print report.json instead of the summary")
    add("--subgraphs", metavar="FILE", help="Samsung ONE's subgraphs_ios.txt, if it is not in the folder")

    group = parser.add_argument_group("inputs (default: generated from the graph)")
    add = group.add_argument
    add("--inputs", metavar="PATH", help=".npz, .npy, Polygraphy .json, a folder of those, or ONNX test data")
    add("--samples", metavar="N", help="how many to run (default: 3 generated, or all given)")
    add("--seed", metavar="N", help="for inputs and random ops (default: 0)")
    add_size_flags(group)
    add(
        "--range",
        type=name_text,
        action="append",
        metavar="NAME=LO,HI",
        help="draw an input's values from this range",
    )
    add(
        "--value",
        type=name_text,
        action="append",
        metavar="NAME=V",
        help="give an input one value, or a list",
    )

    add = parser.add_argument_group("tolerances (default: by dtype and magnitude)").add_argument
    add("--atol", type=float, metavar="X", help="in |got - ref| <= atol + rtol * |ref|")
    add("--rtol", type=float, metavar="X", help="likewise")
    add("--min-cosine", type=float, metavar="X", help="judge by cosine similarity instead")
    add("--min-sqnr", type=float, metavar="DB", help="judge by signal-to-noise ratio instead")
    add("--max-mse", type=float, metavar="X", help="judge by mean squared error instead")
    add("--min-top1", type=float, metavar="X", help="judge outputs by top-1 agreement, 0 to 1, instead")
    add("--exact", action="store_true", help="fail on any difference, in structure or in bits")
    add("--config", metavar="FILE", help="limits by tensor, part and device; or fp32, fp16, bf16, int8")

    add = parser.add_argument_group("running").add_argument
    add(
        "--backend",
        action="append",
        metavar="[DEVICE=]NAME",
        help="onnxruntime, reference, openvino or module:Class",
    )
    add("--provider", action="append", metavar="[DEVICE=]NAME[:K=V,...]", help="such as CUDA:device_id=1")
    add(
        "--graph-optimization",
        choices=OPTIMIZATION_LEVELS,
        help="onnxruntime's (default: off)",
    )
    add("--threads", metavar="N", help="for each session (default: 1)")
    add("--custom-ops", action="append", metavar="LIB", help="an onnxruntime custom op library")
    add("--profile", action="store_true", help="add onnxruntime's trace of each part to the report")
    add("--jobs", metavar="N", help="spread samples over N processes")
    add("--scheduler", metavar="ADDRESS", help="spread samples over a Dask cluster")

    add = parser.add_argument_group("a real board").add_argument
    add("--export", metavar="DIR", help="write each part's inputs and expected outputs")
    add("--recorded", metavar="DIR", help="judge the outputs that were recorded into an export")
    return parser
