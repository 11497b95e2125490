"""The `partition` command. Nothing heavy is imported until the arguments are known to be good."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from onnx_seam.cli.exit_status import run_command
from onnx_seam.cli.flags import add_flags, decode_name, is_verbose_flag, new_parser, parse
from partitioner.options import EXTRACT, INSPECT, MERGE, PARTITION

_EXAMPLES = """\
examples:
  partition model.onnx --cuts a,b
  partition model.onnx --ops npu=Conv,Relu
  partition model.onnx --max-size 200MB -o web_parts

other commands:
  partition inspect MODEL     sizes, names, good cut points and device coverage
  partition extract MODEL     one subgraph as a model of its own
  partition merge PARTS       a chain of parts as one model again"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, or the process's own, and return the exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    first = next((word for word in words if not is_verbose_flag(word)), None)
    command = words.pop(words.index(first)) if first in ("inspect", "extract", "merge") else "split"
    options = parse(PARSERS[command](), words)
    verbosity = options.pop("verbose", 0)

    if argv is None:
        # Splitting does no linear algebra, and idle BLAS threads would spin while files are hashed.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    def work() -> int:
        from partitioner import commands

        getattr(commands, command)(**options)
        return 0

    return run_command(work, owns_process=argv is None, verbosity=verbosity)


def split_parser() -> argparse.ArgumentParser:
    parser = _model_parser("partition", "Split an ONNX model into ordered parts.", _EXAMPLES)
    parser.add_argument("-o", "--output", metavar="DIR", help="the parts folder (default: parts)")
    add_flags(parser, PARTITION)
    return parser


def inspect_parser() -> argparse.ArgumentParser:
    parser = _model_parser("partition inspect", "Show a model's inputs, outputs, ops and best cut points.")
    parser.add_argument(
        "--find",
        type=decode_name,
        metavar="PATTERN",
        help="list the tensors and nodes that match, such as 'layer3*'",
    )
    add_flags(parser, INSPECT)
    return parser


def extract_parser() -> argparse.ArgumentParser:
    example = (
        "example:\n  partition extract model.onnx --inputs "
        "x1:[-1,3,224,224]:auto --outputs add_out -o sub.onnx"
    )
    parser = _model_parser("partition extract", "Write one subgraph as a model of its own.", example)
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the .onnx file to write")
    add_flags(parser, EXTRACT)
    return parser


def merge_parser() -> argparse.ArgumentParser:
    example = "example:\n  partition merge parts/ -o whole.onnx"
    parser = new_parser("partition merge", "PARTS", "Join a chain of parts into one model.", example)
    parser.add_argument("parts", metavar="PARTS", help="a folder of parts")
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the .onnx file to write")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    add_flags(parser, MERGE)
    return parser


def _model_parser(name: str, description: str, epilog: str | None = None) -> argparse.ArgumentParser:
    """Make a parser for a command that reads one model."""
    parser = new_parser(name, "MODEL", description, epilog)
    parser.add_argument("model", metavar="MODEL", help="an .onnx file")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


PARSERS = {"split": split_parser, "inspect": inspect_parser, "extract": extract_parser, "merge": merge_parser}
