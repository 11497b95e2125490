"""manifest.json: what a parts folder holds, and in which order to run it."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

from onnx_seam.util.messages import Kind
from onnx_seam.util.textfiles import Table, read_record, to_json

RAISE_OPSET = "raise_opset"  # the rule in a record of nodes that a later opset spells differently
LOWER_OPSET = "lower_opset"  # in that of a node which a device's older opset has to spell in other ops
FOLD, TRIP_COUNT = "fold_constants", "fix_trip_count"
EXACT_RULES = (FOLD, TRIP_COUNT)  # they compute nothing in another way
SQNR_METRIC = "SQNR in dB"  # of a search for precisions; any other is an agreement
FALLBACK_DEVICE = "cpu"
FILE_NAME = "manifest.json"
COMPILED_SUFFIX = ".compiled"  # after a part's stem, it starts the names of its compiled files
# Earlier releases wrote this file beside the parts, so replacing their folder deletes it too.
OLD_LIMITS_FILE_NAME = "limits.toml"
OLD_LIMITS_HEADING = (
    "# The limits that these parts were planned to, with room at the boundaries that need it."
)
FORMAT = 1


@dataclass(frozen=True)
class Tensor:
    """An input or output, as it is declared."""

    name: str
    dtype: str  # such as float32, or sequence(float32)
    shape: list[int | str | None] | None  # None when the rank is unknown


@dataclass(frozen=True)
class FixedValue:
    """An input of the source that `--value` made a constant."""

    name: str
    dtype: str
    shape: list[int]
    value: Any  # one for every element, or nested lists


@dataclass(frozen=True)
class DataFile:
    """A file beside a model that it reads, such as its external weights."""

    file: str
    sha256: str | None


@dataclass(frozen=True)
class Source:
    """The model that the parts were made from."""

    name: str
    sha256: str | None
    data: list[DataFile]


@dataclass(frozen=True)
class Optimization:
    """What `--optimize` did to a part, or to the whole model."""

    tool: str
    version: str
    applied: bool
    reason: str | None  # why not
    nodes_before: int
    nodes_after: int
    bytes_before: int
    bytes_after: int


@dataclass(frozen=True)
class CompiledFor:
    """The toolchain and the chip that a part's compiled files were made for."""

    backend: str
    provider: str
    options: dict[str, str]  # those that name the chip
    seal: str | None = None  # ties those files to the part and to this record; None in a dry run


@dataclass(frozen=True)
class PartEntry:
    """One part: its files, its device, its sizes and its interface."""

    file: str
    device: str
    sha256: str | None  # None in a dry run
    data: list[DataFile]
    nodes: int
    bytes: int  # on disk, with its data and compiled files
    weight_bytes: int
    duplicated_bytes: int  # of weights that an earlier part holds too
    crossing_bytes: int  # read from earlier parts, with dynamic sizes at 1
    inputs: list[Tensor]
    outputs: list[Tensor]
    optimization: Optimization | None = None
    compiled: list[DataFile] = field(default_factory=list)  # the first is the one to load
    compiled_for: CompiledFor | None = None


@dataclass(frozen=True)
class Fallback:
    """The nodes that did not go to an earlier device, for one reason."""

    reason: str
    nodes: list[str]


@dataclass(frozen=True)
class Rewrite:
    """One change that `--rewrite` or a `max_opset` made, or a rule that was dropped."""

    rule: str
    replaced: list[str]  # nodes of the source
    added: list[str]  # nodes in their place
    outputs: list[str]  # tensors that are made in another way, with the same names and values
    renamed: dict[str, str]  # tensors that are gone, each with the one that holds its value
    applied: bool = True
    reason: str | None = None  # why not


@dataclass(frozen=True)
class Raised:
    """The nodes that are in a wider precision than their device's first, for one reason."""

    device: str
    precision: str
    reason: str
    nodes: list[str]


@dataclass(frozen=True)
class CurvePoint:
    """A plan that the search tried."""

    share: float  # of all multiply-accumulates, in the cheapest precision
    value: float  # of the metric, on the held-out samples


@dataclass(frozen=True)
class PrecisionSearch:
    """How `--precision` chose, and what that did to the accuracy."""

    calibration: str | None  # the method
    searched: int  # samples, which also calibrated
    held_out: int
    before: str  # the accuracy of the first plan on the held-out samples, on the CPU
    after: str
    raised: list[Raised]
    precision: str  # the cheapest
    metric: str
    limit: float | None  # on that metric
    curve: list[CurvePoint]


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
    verify_flags: list[str] = field(default_factory=list)  # `verify` takes only built-in toolchains
    file_bytes: dict[str, int] = field(default_factory=dict)  # of each file that a part reads
    overridable: list[Tensor] = field(default_factory=list)  # inputs that have a default, unlike `inputs`
    precision_shares: dict[str, dict[str, float]] = field(default_factory=dict)  # by device and precision
    precision_search: PrecisionSearch | None = None
    file_checksums: dict[str, str] = field(default_factory=dict)  # that confirm the files' SHA-256 quickly
    source_crc32: list[str] = field(default_factory=list)  # of each of its files, if they have no SHA-256

    def to_dict(self) -> dict[str, Any]:
        """Return the content of manifest.json, in built-in types only."""
        return {"format": FORMAT, **to_builtins(self)}


class StoredMessage(Kind):
    """A note or warning that was read from a manifest, which keeps only its words."""

    TEXT = "{text}"


def rules_by_node(manifest: Manifest | None) -> dict[str, str]:
    """Return the rewrite rule that added each node, by the node's label."""
    records = manifest.rewrites if manifest else ()
    return {label: record.rule for record in records for label in record.added}


def write_manifest(record: Manifest, folder: Path) -> None:
    (folder / FILE_NAME).write_bytes(to_json(record.to_dict()).encode())


def to_builtins(value: Any) -> Any:
    """Copy a record into plain dicts, lists and strings. Unlike with `asdict`, a Message becomes a str."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, list | tuple):
        return list(map(to_builtins, value))
    if isinstance(value, dict):
        return {key: to_builtins(item) for key, item in value.items()}
    if is_dataclass(value):
        return {item.name: to_builtins(getattr(value, item.name)) for item in fields(value)}
    return value


def read_manifest(folder: Path) -> Manifest:
    """Read a parts folder's manifest, as this version or any earlier one wrote it.

    Keys have only ever been added, and an absent one is empty. What running the parts needs must be there.
    """
    path = folder / FILE_NAME
    root = Table(read_record(path, FORMAT), str(path))
    if not root.tables("parts"):
        raise root.error("it lists no parts", "Partition the model again, or delete the manifest.")
    source, sizes = root.table("source"), root.table("file_bytes")
    shares = root.table("precision_shares")
    return Manifest(
        producer=root.text("producer") or "",
        source=Source(source.text("name") or "", source.text("sha256"), _read_data_files(source)),
        strategy=root.text("strategy") or "",
        inputs=_read_tensors(root, "inputs"),
        outputs=_read_tensors(root, "outputs"),
        parts=list(map(_read_part, root.tables("parts"))),
        parts_lower_bound=root.integer("parts_lower_bound"),
        optimization=_read_optimization(root),
        fallbacks=list(map(_read_fallback, root.tables("fallbacks"))),
        notes=[StoredMessage.TEXT(text=text) for text in root.strings("notes") or ()],
        warnings=[StoredMessage.TEXT(text=text) for text in root.strings("warnings") or ()],
        values=list(map(_read_fixed_value, root.tables("values"))),
        inlined=root.strings("inlined") or [],
        compute_shares=dict(root.table("compute_shares").values),
        rewrites=list(map(_read_rewrite, root.tables("rewrites"))),
        verify_flags=root.strings("verify_flags") or [],
        file_bytes={file: sizes.integer(file) or 0 for file in sizes.values},
        overridable=_read_tensors(root, "overridable"),
        precision_shares={device: _read_shares(shares.table(device)) for device in shares.values},
        precision_search=_read_precision_search(root.table("precision_search")),
        file_checksums=_read_texts(root.table("file_checksums")),
        source_crc32=root.strings("source_crc32") or [],
    )


def _read_part(table: Table) -> PartEntry:
    file = table.text("file")
    if not file:
        raise table.error("it names no file", "Partition the model again.")
    counts = ("nodes", "bytes", "weight_bytes", "duplicated_bytes", "crossing_bytes")
    return PartEntry(
        file=file,
        device=table.text("device") or FALLBACK_DEVICE,
        sha256=table.text("sha256"),
        data=_read_data_files(table),
        inputs=_read_tensors(table, "inputs"),
        outputs=_read_tensors(table, "outputs"),
        optimization=_read_optimization(table),
        compiled=_read_data_files(table, "compiled"),
        compiled_for=_read_compiled_for(table.table("compiled_for")),
        **{key: table.integer(key) or 0 for key in counts},
    )


def _read_compiled_for(table: Table) -> CompiledFor | None:
    if not table.values:
        return None
    options = _read_texts(table.table("options"))
    return CompiledFor(table.text("backend") or "", table.text("provider") or "", options, table.text("seal"))


def _read_texts(table: Table) -> dict[str, str]:
    return {key: table.text(key) or "" for key in table.values}


def _read_shares(table: Table) -> dict[str, float]:
    return {key: table.number(key, 0, 1) or 0.0 for key in table.values}


def _read_precision_search(table: Table) -> PrecisionSearch | None:
    if not table.values:
        return None
    raised = list(map(_read_raised, table.tables("raised")))
    curve = [
        CurvePoint(each.number("share", 0, 1) or 0.0, each.number("value", -1e9, 1e9) or 0.0)
        for each in table.tables("curve")
    ]
    return PrecisionSearch(
        calibration=table.text("calibration"),
        searched=table.integer("searched") or 0,
        held_out=table.integer("held_out") or 0,
        raised=raised,
        limit=table.number("limit", -1e9, 1e9),
        curve=curve,
        **{key: table.text(key) or "" for key in ("before", "after", "precision", "metric")},
    )


def _read_raised(table: Table) -> Raised:
    device, precision, reason = (table.text(key) or "" for key in ("device", "precision", "reason"))
    return Raised(device, precision, reason, table.strings("nodes") or [])


def _read_fallback(table: Table) -> Fallback:
    return Fallback(table.text("reason") or "", table.strings("nodes") or [])


def _read_rewrite(table: Table) -> Rewrite:
    return Rewrite(
        rule=table.text("rule") or "",
        renamed=_read_texts(table.table("renamed")),
        applied=table.flag("applied"),
        reason=table.text("reason"),
        **{key: table.strings(key) or [] for key in ("replaced", "added", "outputs")},
    )


def _read_tensors(owner: Table, key: str) -> list[Tensor]:
    return [
        Tensor(item.text("name") or "", item.text("dtype") or "unknown", item.get("shape", list, "a list"))
        for item in owner.tables(key)
    ]


def _read_fixed_value(table: Table) -> FixedValue:
    shape = table.get("shape", list, "a list") or []
    if not all(type(size) is int and 0 <= size < 2**31 for size in shape):
        raise table.error(f"shape is {shape!r:.80}", "Make it a list of whole numbers.")
    return FixedValue(table.text("name") or "", table.text("dtype") or "", shape, table.values.get("value"))


def _read_data_files(owner: Table, key: str = "data") -> list[DataFile]:
    return [DataFile(item.text("file") or "", item.text("sha256")) for item in owner.tables(key)]


def _read_optimization(owner: Table) -> Optimization | None:
    table = owner.table("optimization")
    if not table.values:
        return None
    counts = ("nodes_before", "nodes_after", "bytes_before", "bytes_after")
    return Optimization(
        tool=table.text("tool") or "",
        version=table.text("version") or "",
        applied=table.flag("applied"),
        reason=table.text("reason"),
        **{key: table.integer(key) or 0 for key in counts},
    )
