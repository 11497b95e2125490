"""Read a suite into cases. It imports no onnx, so that collecting tests stays quick."""

from __future__ import annotations

import itertools
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx_seam.compare.tolerances import presets, read_tolerances
from onnx_seam.util.errors import SeamError
from onnx_seam.util.notation import as_list
from onnx_seam.util.option_groups import BUILT_IN_TASK, TASK_KINDS, ToleranceOptions
from onnx_seam.util.options import CUTS, NUMBERS, Option
from onnx_seam.util.paths import from_utf8
from onnx_seam.util.textfiles import Table, read_toml
from partitioner.options import PARTITION
from verifier.options import VERIFY
from verifier.suites.baseline import Margins

SUFFIX = ".seam.toml"

PARTITION_KEYS = {option.name: option for option in PARTITION if option.suite_type}
VERIFY_KEYS = {option.name: option for option in VERIFY if option.suite_type}
LIMIT_KEYS = {option.name for option in ToleranceOptions.declared()}
_CASE_KEYS = ("name", "source", "parts", "partition", "expect", "marks", "baseline", "matrix", *VERIFY_KEYS)


@dataclass(frozen=True)
class Case:
    """One test of a suite, with the defaults and one combination of its matrix applied."""

    name: str
    source: Path
    parts: Path | None  # None if the case makes its own
    partition: dict[str, Any]  # the keywords for `partition`
    verify: dict[str, Any]  # and for `verify`
    max_parts: int | None
    min_share: dict[str, float]
    marks: list[tuple[str, dict[str, Any]]]
    baseline: bool | None  # None: only if the suite has baselines
    margins: Margins


def read_suite(path: Path) -> list[Case]:
    """Read and check a `*.seam.toml` file, and return a case for each of its tests."""
    root = read_toml(path).allow(("defaults", "matrix", "case"))
    defaults = root.table("defaults").allow([key for key in _CASE_KEYS if key != "name"])
    shared = _deep_merge(defaults.values, {"matrix": root.table("matrix").values})
    cases: dict[str, Case] = {}
    for entry in root.tables("case"):
        values = _deep_merge(shared, entry.allow(_CASE_KEYS).values)
        # A case that says where its parts come from overrides a default of the other kind.
        for own, other in (("parts", "partition"), ("partition", "parts")):
            if own in entry.values and other not in entry.values:
                values.pop(other, None)
        for labels, table in _expand_matrix(Table(values, entry.where)):
            case = _read_case(table, labels, path.parent)
            if cases.setdefault(case.name.lower(), case) is not case:
                raise entry.error(f"another case has the name {case.name!r}", "Give each case its own name.")
    if not cases:
        raise root.error(
            "it has no case", 'Add [[case]] with source = "model.onnx" and partition = { parts = 2 }.'
        )
    return list(cases.values())


def slug(name: str) -> str:
    """Make a name fit to be a file's, keeping different names apart."""
    safe = re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-")[:60]
    return safe if safe == name else f"{safe}-{zlib.crc32(name.encode(errors='replace')):08x}"


def _deep_merge(base: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two tables key by key, at any depth. The values of `own` win."""
    merged = dict(base)
    for key, value in own.items():
        is_nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = _deep_merge(merged[key], value) if is_nested else value
    return merged


def _matrix_axes(matrix: Table, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], list[Any]]]:
    """Yield the path of each key that a matrix varies, with the values to try."""
    for key in matrix.values:
        choices = matrix.get(key, (list, dict), "a list of the values to try")
        if isinstance(choices, dict):
            yield from _matrix_axes(matrix.table(key), (*path, key))
        elif not choices:
            raise matrix.error(f"{key} is empty", "List at least one value.")
        else:
            yield (*path, *(key.split(".") if not path else [key])), choices


def _expand_matrix(table: Table) -> Iterator[tuple[list[str], Table]]:
    """Yield a case's table for each combination of its matrix, with the labels of that combination."""
    axes = list(_matrix_axes(table.table("matrix")))
    labeled = [list(zip(_labels(choices), choices, strict=True)) for _, choices in axes]
    for combination in itertools.product(*labeled):
        values = dict(table.values)
        for (path, _), (_, value) in zip(axes, combination, strict=True):
            for key in reversed(path):
                value = {key: value}
            values = _deep_merge(values, value)
        yield [label for label, _ in combination], Table(values, table.where).allow(_CASE_KEYS)


def _labels(choices: list[Any]) -> list[str]:
    """Label the values of one axis for test names. Paths become stems, unless that makes two alike."""
    short = list(map(_label, choices))
    return short if len(set(short)) == len(short) else list(map(str, choices))


def _label(value: Any) -> str:
    if isinstance(value, Mapping):
        return ",".join(f"{key}={_label(item)}" for key, item in value.items()) or "default"
    if isinstance(value, list):
        return "x".join(map(_label, value))
    text = str(value).removesuffix("/model.onnx")
    return re.sub(r"\.(onnx|toml|json|npz|txt)$", "", text.rpartition("/")[2])


def _read_case(table: Table, labels: list[str], folder: Path) -> Case:
    """Check a case's table, and build the case. Its paths are relative to `folder`."""
    source, parts = table.text("source"), table.text("parts")
    if not source:
        raise table.error("it has no source", 'Add source = "path/to/model.onnx".')
    if (parts is None) == ("partition" not in table.values):
        raise table.error(
            "it needs either partition or parts", 'Add partition = { parts = 3 }, or parts = "folder".'
        )
    name = table.text("name") or ("case" if labels else _label(source))
    expect = table.table("expect").allow(("max_parts", "min_share"))
    shares = expect.table("min_share")
    verify = _read_keywords(table, VERIFY_KEYS, folder)
    try:
        read_tolerances(ToleranceOptions(**{key: verify[key] for key in LIMIT_KEYS & verify.keys()}))
    except SeamError as error:
        raise table.error(error.cause, error.remedy) from error
    baseline = table.get("baseline", (bool, dict), "true, false or a table of margins")
    return Case(
        name=f"{name}[{'-'.join(labels)}]" if labels else name,
        source=folder / from_utf8(source),
        parts=None if parts is None else folder / from_utf8(parts),
        partition=_read_keywords(table.table("partition").allow(PARTITION_KEYS), PARTITION_KEYS, folder),
        verify=verify,
        max_parts=expect.integer("max_parts", 1),
        min_share={device: shares.number(device, 0, 1) or 0 for device in shares.values},
        marks=[_read_mark(item, table) for item in table.get("marks", list, "a list") or ()],
        baseline=True if isinstance(baseline, dict) else baseline,
        margins=Margins.read(table.table("baseline")) if isinstance(baseline, dict) else Margins(),
    )


def _read_keywords(table: Table, options: dict[str, Option], folder: Path) -> dict[str, Any]:
    return {
        key: _read_option(table, option, folder) for key, option in options.items() if key in table.values
    }


def _read_option(table: Table, option: Option, folder: Path) -> Any:
    """Check a key against its option, and make a path relative to the suite."""
    key, value_type = option.name, option.suite_type or option.value_type
    value = table.get(key, value_type.toml_types, value_type.description)
    if isinstance(value, list) and value_type not in (CUTS, NUMBERS):
        table.strings(key)
    if option.choices and value not in option.choices:
        raise table.error(f"{key} is {value!r}", f"Choose from {', '.join(option.choices)}.")
    if key == "task":
        for task in value.values() if isinstance(value, dict) else as_list(value):
            if not BUILT_IN_TASK.fullmatch(str(task)):
                remedy = f"Choose from {', '.join(TASK_KINDS)}. A suite may not name a function."
                raise table.error(f"task is {task!r}", remedy)
    if not value_type.is_path or (key == "config" and value in presets()):
        return value
    return (
        folder / from_utf8(value) if isinstance(value, str) else [folder / from_utf8(text) for text in value]
    )


def _read_mark(item: Any, table: Table) -> tuple[str, dict[str, Any]]:
    """Return the name and the arguments of a pytest mark."""
    options = dict(item) if isinstance(item, Mapping) else {"name": item}
    name = options.pop("name", None)
    if not isinstance(name, str) or not name.isidentifier() or name.startswith("_"):
        raise table.error(f"marks holds {item!r}", 'Write "slow", or { name = "xfail", reason = "why" }.')
    return name, options
