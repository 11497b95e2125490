"""The `subgraphs_ios.txt` that Samsung ONE's onnx-subgraph writes."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from partitioner.common.errors import SeamError
from partitioner.common.textfiles import read_text

FILE_NAME = "subgraphs_ios.txt"
_LINE = re.compile(
    r"(?P<stem>(?P<device>[a-z]+?)subgraph\d+)\s*:\s*order\s*(?P<order>\d{1,9})\s*"
    r"--input-name(?P<inputs>.*?)--output-name(?P<outputs>.*)",
    re.IGNORECASE,
)


class Subgraph(NamedTuple):
    file: str
    device: str
    inputs: list[str]
    outputs: list[str]
    where: str


def read_subgraphs(path: Path) -> list[Subgraph]:
    """Return the subgraphs in run order."""
    by_order: dict[int, Subgraph] = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        where, match = f"{path}, line {number}", _LINE.fullmatch(line.strip())
        if match is None:
            raise SeamError(
                f"{where}: not a subgraph",
                "Lines look like: NPUsubgraph0: order2--input-name a;b;--output-name c;",
            )
        order = int(match["order"])
        if order in by_order:
            raise SeamError(
                f"{where}: order{order} is used twice", "Give each subgraph its own place in the order."
            )
        inputs, outputs = (
            [n.strip() for n in match[side].split(";") if n.strip()] for side in ("inputs", "outputs")
        )
        by_order[order] = Subgraph(f"{match['stem']}.onnx", match["device"].lower(), inputs, outputs, where)
    if not by_order:
        raise SeamError(f"{path} lists no subgraph", "Give the file that onnx-subgraph wrote.")
    return [by_order[order] for order in sorted(by_order)]
