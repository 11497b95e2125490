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
    """Return the subgraphs in run order. An `order` is a level, which independent subgraphs share."""
    by_level: dict[int, list[Subgraph]] = {}
    files = set()
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        where, match = f"{path}, line {number}", _LINE.fullmatch(line.strip())
        if match is None:
            raise SeamError(
                f"{where}: not a subgraph",
                "Lines look like: NPUsubgraph0: order2--input-name a;b;--output-name c;",
            )
        file = f"{match['stem']}.onnx"
        if file.lower() in files:
            raise SeamError(f"{where}: {match['stem']} is listed twice", "Give each subgraph its own name.")
        files.add(file.lower())
        inputs, outputs = (
            [n.strip() for n in match[side].split(";") if n.strip()] for side in ("inputs", "outputs")
        )
        if outputs:  # onnx-subgraph writes no file for one that makes nothing
            subgraph = Subgraph(file, match["device"].lower(), inputs, outputs, where)
            by_level.setdefault(int(match["order"]), []).append(subgraph)
    if not by_level:
        raise SeamError(f"{path} lists no subgraph", "Give the file that onnx-subgraph wrote.")
    return [subgraph for level in sorted(by_level) for subgraph in by_level[level]]


def files_by_device(folder: Path) -> list[Path]:
    """Return the subgraphs that lie in a folder for each device, such as `NPU/NPUsubgraph0.onnx`."""
    return [
        file
        for file in sorted(folder.glob("*/*"))
        if re.fullmatch(rf"{re.escape(file.parent.name)}subgraph\d+\.onnx", file.name, re.IGNORECASE)
    ]
