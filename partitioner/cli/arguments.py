"""The flags of `partition`, `partition inspect` and `partition extract`."""

from __future__ import annotations

import argparse
from typing import Any

from partitioner.cli.shell import add_size_flags, name_text, new_parser
from partitioner.common.choices import BALANCES, DEFAULT_TIMEOUT, TIMES, TOOLS
from partitioner.common.notation import CommaList

_EXAMPLES = """\
examples:
  partition model.onnx --cuts a,b
  partition model.onnx --ops npu=Conv,Relu
  partition model.onnx --max-size 200MB -o web_parts

other commands:
  partition inspect MODEL     sizes, names, good cut points and device coverage
  partition extract MODEL     one subgraph as a model of its own"""


def split_parser() -> argparse.ArgumentParser:
    parser = _model_parser("partition", "Split an ONNX model into ordered parts.", _EXAMPLES)
    parser.add_argument("-o", "--output", metavar="DIR", help="the parts folder (default: parts)")
    parser.add_argument("--force", action="store_true", help="replace an earlier parts folder")
    parser.add_argument("--dry-run", action="store_true", help="plan and check, but write nothing")
    where = parser.add_argument_group("where to split")
    where.add_argument(
        "--cuts", type=name_text, action=_AddCuts, metavar="A,B", help="tensors or nodes; each ends one part"
    )
    where.add_argument(
        "--cut",
        type=name_text,
        action=_AddCuts,
        dest="cuts",
        nargs="+",
        metavar="NAME",
        help="one boundary of literal names; repeatable",
    )
    _add_device_flags(where)
    where.add_argument("--parts", metavar="N", help="N balanced parts")
    where.add_argument("--balance", choices=BALANCES, help="what --parts evens out (default: weights)")
    where.add_argument("--max-size", metavar="SIZE", help="a hard cap on each part, such as 200MB or 64MiB")
    tidy = _add_optimize_flags(parser)
    tidy.add_argument("--optimize-when", choices=TIMES, help="before the split, after it (default), or both")
    tidy.add_argument("--inputs", metavar="PATH", help="samples to check the results on (default: generated)")
    return parser


def inspect_parser() -> argparse.ArgumentParser:
    parser = _model_parser("partition inspect", "Show a model's inputs, outputs, ops and best cut points.")
    parser.add_argument(
        "--find",
        type=name_text,
        metavar="PATTERN",
        help="list the tensors and nodes that match, such as 'layer3*'",
    )
    _add_device_flags(parser)
    return parser


def extract_parser() -> argparse.ArgumentParser:
    example = (
        "example:\n  partition extract model.onnx --inputs "
        "x1:[-1,3,224,224]:auto --outputs add_out -o sub.onnx"
    )
    parser = _model_parser("partition extract", "Write one subgraph as a model of its own.", example)
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the .onnx file to write")
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    parser.add_argument(
        "--inputs", **many, type=name_text, metavar="NAME[:SHAPE:DTYPE]", help="default: the model's own"
    )
    parser.add_argument(
        "--outputs", **many, type=name_text, metavar="NAME[:DTYPE]", help="default: the model's own"
    )
    parser.add_argument(
        "--add-missing-inputs", action="store_true", help="add the model inputs that are still needed"
    )
    parser.add_argument(
        "--model-inputs",
        "--model-input-shapes",
        **many,
        metavar="NAME:SHAPE|PATH",
        help="shapes or samples to run the model on where inference fails",
    )
    _add_optimize_flags(parser)
    return parser


class _AddCuts(argparse.Action):
    """Collects --cuts and --cut in the order given."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        item = CommaList(values) if isinstance(values, str) else values
        namespace.cuts = [*getattr(namespace, "cuts", []), item]


def _model_parser(name: str, description: str, epilog: str | None = None) -> argparse.ArgumentParser:
    parser = new_parser(name, "MODEL", description, epilog)
    parser.add_argument("model", metavar="MODEL", help="an .onnx file")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "--custom-ops", action="append", metavar="LIB", help="an onnxruntime custom op library"
    )
    add_size_flags(parser)
    return parser


def _add_device_flags(group: Any) -> None:
    group.add_argument(
        "--ops", action="append", metavar="DEVICE=OP,OP", help="a device and its ops; the rest go to cpu"
    )
    group.add_argument(
        "--devices", metavar="FILE", help="a TOML profile, or Samsung ONE's config.json or subgraphs_ios.txt"
    )


def _add_optimize_flags(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group("optimising")
    group.add_argument("--optimize", choices=TOOLS, help="tidy the result, keeping only what checks out")
    group.add_argument("--optimize-iterations", metavar="N", help="the tool's number of rounds")
    group.add_argument("--optimize-skip", action="append", metavar="A,B", help="the tool's patterns to skip")
    group.add_argument(
        "--optimize-timeout", type=float, metavar="S", help=f"seconds a part (default: {DEFAULT_TIMEOUT})"
    )
    return group
