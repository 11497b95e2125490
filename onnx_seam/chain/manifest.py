"""manifest.json: what a parts folder holds, and in which order to run it."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from onnx_seam.util.textfiles import Table, read_record

RAISE_OPSET = "raise_opset"  # the rule in a record of nodes that a later opset spells differently
FALLBACK_DEVICE = "cpu"
FILE_NAME = "manifest.json"
LIMITS_FILE_NAME = "limits.toml"
LIMITS_HEADING = "# The limits that these parts were planned to, with room at the boundaries that need it."
FORMAT = 1


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str  # such as float32, or sequence(float32)
    shape: list[int | str | None] | None  # None when the rank is unknown


@dataclass(frozen=True)
class FixedValue:
    name: str
    dtype: str
    shape: list[int]
    value: Any  # one for every element, or nested lists


@dataclass(frozen=True)
class DataFile:
    file: str
    sha256: str | None


@dataclass(frozen=True)
class Source:
    name: str
    sha256: str | None
    data: list[DataFile]


@dataclass(frozen=True)
class Optimization:
    tool: str
    version: str
    applied: bool
    reason: str | None  # why not
    nodes_before: int
    nodes_after: int
    bytes_before: int
    bytes_after: int


@dataclass(frozen=True)
class PartEntry:
    file: str
    device: str
    sha256: str | None  # None in a dry run
    data: list[DataFile]
    nodes: int
    bytes: int  # on disk, with its data file
    weight_bytes: int
    duplicated_bytes: int  # of weights that an earlier part holds too
    crossing_bytes: int  # read from earlier parts, with dynamic sizes at 1
    inputs: list[Tensor]
    outputs: list[Tensor]
    optimization: Optimization | None = None


@dataclass(frozen=True)
class Fallback:
    reason: str
    nodes: list[str]


@dataclass(frozen=True)
class Rewrite:
    """One change that `--rewrite` made, or a rule that it dropped."""

    rule: str
    replaced: list[str]  # nodes of the source
    added: list[str]  # nodes in their place
    outputs: list[str]  # tensors that are made in another way, with the same names and values
    renamed: dict[str, str]  # tensors that are gone, each with the one that holds its value
    applied: bool = True
    reason: str | None = None  # why not


@dataclass(frozen=True)
class Manifest:
    """The result of `partition`. Its fields are the keys of manifest.json."""

    producer: str
    source: Source
    strategy: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    parts: list[PartEntry]
    parts_lower_bound: int | None = None
    optimization: Optimization | None = None  # of the whole model, before the split
    fallbacks: list[Fallback] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    values: list[FixedValue] = field(default_factory=list)  # the source's inputs that are not among `inputs`
    inlined: list[str] = field(default_factory=list)  # the Ifs that gave way to their live branch
    compute_shares: dict[str, float] = field(default_factory=dict)  # by device, from 0 to 1
    rewrites: list[Rewrite] = field(default_factory=list)
    verify_flags: list[str] = field(
        default_factory=list
    )  # for a person to pass on; `verify` never reads them
    file_bytes: dict[str, int] = field(default_factory=dict)  # of each file that a part reads
    overridable: list[Tensor] = field(default_factory=list)  # inputs that have a default, unlike `inputs`

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}


def to_json(record: object) -> str:
    return json.dumps(record, indent=2, allow_nan=False) + "\n"


def write_manifest(record: Manifest, folder: Path) -> None:
    (folder / FILE_NAME).write_bytes(to_json(record.to_dict()).encode())


def read_manifest(folder: Path) -> Manifest:
    """Read what running the parts needs strictly, and what merely describes them as it comes."""
    root = Table(read_record(folder / FILE_NAME, FORMAT), str(folder / FILE_NAME))
    if not root.tables("parts"):
        raise root.error("it lists no parts", "Partition the model again, or delete the manifest.")
    source, sizes = root.table("source"), root.table("file_bytes")
    return Manifest(
        root.text("producer") or "",
        Source(source.text("name") or "", source.text("sha256"), _data_files(source)),
        root.text("strategy") or "",
        _tensors(root, "inputs"),
        _tensors(root, "outputs"),
        [_part(table) for table in root.tables("parts")],
        root.integer("parts_lower_bound"),
        _optimization(root),
        [
            Fallback(item.text("reason") or "", item.strings("nodes") or [])
            for item in root.tables("fallbacks")
        ],
        root.strings("notes") or [],
        root.strings("warnings") or [],
        values=list(map(_fixed_value, root.tables("values"))),
        inlined=root.strings("inlined") or [],
        compute_shares=root.get("compute_shares", dict, "a table") or {},
        rewrites=[_rewrite(table) for table in root.tables("rewrites")],
        verify_flags=root.strings("verify_flags") or [],
        file_bytes={file: sizes.integer(file) or 0 for file in sizes.values},
        overridable=_tensors(root, "overridable"),
    )


def _part(table: Table) -> PartEntry:
    file = table.text("file")
    if not file:
        raise table.error("it names no file", "Partition the model again.")
    counts = ("nodes", "bytes", "weight_bytes", "duplicated_bytes", "crossing_bytes")
    return PartEntry(
        file=file,
        device=table.text("device") or FALLBACK_DEVICE,
        sha256=table.text("sha256"),
        data=_data_files(table),
        inputs=_tensors(table, "inputs"),
        outputs=_tensors(table, "outputs"),
        optimization=_optimization(table),
        **{key: table.integer(key) or 0 for key in counts},
    )


def rules_by_node(manifest: Manifest | None) -> dict[str, str]:
    """Return the rule that added each node, by the node's label."""
    records = manifest.rewrites if manifest else ()
    return {label: record.rule for record in records for label in record.added}


def _rewrite(table: Table) -> Rewrite:
    renamed = table.table("renamed")
    return Rewrite(
        rule=table.text("rule") or "",
        renamed={name: renamed.text(name) or "" for name in renamed.values},
        applied=table.flag("applied"),
        reason=table.text("reason"),
        **{key: table.strings(key) or [] for key in ("replaced", "added", "outputs")},
    )


def _tensors(table: Table, key: str) -> list[Tensor]:
    return [
        Tensor(item.text("name") or "", item.text("dtype") or "unknown", item.get("shape", list, "a list"))
        for item in table.tables(key)
    ]


def _fixed_value(table: Table) -> FixedValue:
    shape = table.get("shape", list, "a list") or []
    if not all(type(size) is int and 0 <= size < 2**31 for size in shape):
        raise table.error(f"shape is {shape!r:.80}", "Make it a list of whole numbers.")
    return FixedValue(table.text("name") or "", table.text("dtype") or "", shape, table.values.get("value"))


def _data_files(table: Table) -> list[DataFile]:
    return [DataFile(item.text("file") or "", item.text("sha256")) for item in table.tables("data")]


def _optimization(owner: Table) -> Optimization | None:
    table = owner.table("optimization")
    if not table.values:
        return None
    counts = (
        table.integer(key) or 0 for key in ("nodes_before", "nodes_after", "bytes_before", "bytes_after")
    )
    tool, version = table.text("tool") or "", table.text("version") or ""
    return Optimization(tool, version, table.flag("applied"), table.text("reason"), *counts)
