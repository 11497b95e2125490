"""Read text, JSON and TOML files as editors save them, and check the keys and values that they hold."""

from __future__ import annotations

import json
import math
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import did_you_mean
from onnx_seam.util.notation import format_size

MAX_CONFIG_BYTES = 16 * 10**6
MAX_RECORD_BYTES = 512 * 10**6


def read_text(path: Path, limit: int = MAX_CONFIG_BYTES) -> str:
    """Return a file's text, with \\n for every line ending.

    It may be in UTF-8 or UTF-16, with or without a byte-order mark.
    """
    try:
        if path.stat().st_size > limit:
            raise SeamError(f"{path} is over the limit of {format_size(limit)}", "Is it the right file?")
        with path.open("rb") as file:
            data = file.read(limit)
    except OSError as error:
        raise SeamError(f"cannot read {path}: {error.strerror}", "Check the path.") from error
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SeamError(f"{path}, line {line}: not UTF-8 or UTF-16 text", "Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, limit: int = MAX_CONFIG_BYTES) -> Any:
    try:
        return json.loads(read_text(path, limit))
    except (ValueError, RecursionError) as error:
        raise SeamError(f"{path} is not valid JSON: {error}", "Correct it, or write it again.") from error


def read_toml(path: Path) -> Table:
    try:
        return Table(tomllib.loads(read_text(path)), str(path))
    except (ValueError, RecursionError) as error:
        raise SeamError(f"{path} is not valid TOML: {error}", "Correct that line.") from error


def read_record(path: Path, newest: int) -> dict[str, Any]:
    """Read a versioned JSON file that onnx-seam wrote, unless its format is later than `newest`."""
    record = read_json(path, MAX_RECORD_BYTES)
    version = record.get("format") if isinstance(record, dict) else None
    if type(version) is not int or version < 1:
        raise SeamError(f"{path} has no format number", "It was not written by onnx-seam. Move it away.")
    if version > newest:
        raise SeamError(
            f"{path} has format {version}, and this version of onnx-seam reads up to {newest}",
            "Upgrade onnx-seam.",
        )
    return dict(record)


@dataclass(frozen=True)
class Table:
    """A table of a configuration file, with getters that check types and say where a bad value is.

    An absent key reads as None, False or empty.
    """

    values: Mapping[str, Any]
    where: str

    def error(self, cause: str, remedy: str) -> SeamError:
        return SeamError(f"{self.where}: {cause}", remedy)

    def allow(self, keys: Collection[str]) -> Table:
        """Refuse any key that is not among `keys`, and return this table."""
        for key in self.values:
            if key not in keys:
                raise self.error(f"unknown key {key!r}", f"{did_you_mean(key, keys)}Keys: {', '.join(keys)}.")
        return self

    def get(self, key: str, kind: type | tuple[type, ...], wanted: str) -> Any:
        """Return a key's value if it is of this type. `wanted` describes the type in the error."""
        value = self.values.get(key)
        kinds = kind if isinstance(kind, tuple) else (kind,)
        if value is not None and (
            not isinstance(value, kinds) or (type(value) is bool and bool not in kinds)
        ):
            raise self.error(f"{key} is {value!r:.80}", f"Make it {wanted}.")
        return value

    def text(self, key: str) -> str | None:
        value: str | None = self.get(key, str, "a quoted string")
        return value

    def flag(self, key: str) -> bool:
        return bool(self.get(key, bool, "true or false"))

    def number(self, key: str, least: float = 0, most: float = math.inf) -> float | None:
        value: float | None = self.get(key, (int, float), "a number")
        if value is not None and not (math.isfinite(value) and least <= value <= most):
            remedy = "Make it a finite number."
            if least > -1e9:
                bounds = f"{least:g} or more" if most == math.inf else f"from {least:g} to {most:g}"
                remedy = f"Make it a finite number, {bounds}."
            raise self.error(f"{key} is {value}", remedy)
        return value

    def integer(self, key: str, least: int = 0) -> int | None:
        value: int | None = self.get(key, int, "a whole number")
        self.number(key, least)
        return value

    def strings(self, key: str) -> list[str] | None:
        """Return a list of strings, for which one string may stand."""
        value = self.get(key, (list, tuple, str), "a list of quoted strings")
        items = [value] if isinstance(value, str) else value
        if items is not None and not all(isinstance(item, str) for item in items):
            raise self.error(f"{key} is {value!r:.80}", "Make it a list of quoted strings.")
        return None if items is None else list(items)

    def table(self, key: str) -> Table:
        return Table(self.get(key, Mapping, "a table") or {}, f"{self.where}, {key}")

    def tables(self, key: str) -> list[Table]:
        items = self.get(key, list, f"a list of tables, each headed [[{key}]]") or []
        if not all(isinstance(item, Mapping) for item in items):
            raise self.error(f"{key} holds something other than tables", f"Head each with [[{key}]].")
        return [Table(item, f"{self.where}, {key} {number}") for number, item in enumerate(items, 1)]


def to_json(record: object) -> str:
    """Format a record as all our JSON files are: indented, and with no NaN or Inf."""
    return json.dumps(record, indent=2, allow_nan=False) + "\n"
