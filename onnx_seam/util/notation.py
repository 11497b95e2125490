"""Read and spell byte sizes, shapes, lists and NAME=VALUE settings as people type them."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Any

from onnx_seam.util.errors import SeamError

Settings = Mapping[str, Any] | Iterable[str] | str | None
"""Values by name: a mapping, or the command line's `NAME=VALUE` strings."""

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_LONGEST_FORMULA = 24
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Div: operator.floordiv,
}
_MAX_DIGITS = 100  # Python refuses to convert a few thousand


def parse_size(size: int | float | str) -> int:
    """Return the bytes in a size such as `200MB` or `64MiB`."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?) *([kmgt]i?)?b?", str(size).strip().lower())
    count = int(Decimal(match[1]) * _UNITS[match[2] or ""]) if match else 0
    if count < 1:
        raise SeamError(f"{size!r} is not a size", "Write bytes, or a unit: 200MB, 1.5GB, 64MiB.")
    return count


def format_size(count: float) -> str:
    """Spell a number of bytes to three digits, in decimal units."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5 or unit == "GB":
            break
        count /= 1000
    return f"{count:.3g} {unit}" if count < 999.5 else f"{count:,.0f} {unit}"


def parse_shape(shape: str | Sequence[int | str | None]) -> tuple[int | str | None, ...]:
    """Read `1,3,224`, `1x3x224` or `[1,3,224]`. A word is a symbolic size; -1 and ? are unknown."""
    if not isinstance(shape, str):
        if not isinstance(shape, Iterable):
            raise SeamError(f"{shape!r} is not a shape", "Give a list of sizes, such as [1, 3, 224, 224].")
        return tuple(_parse_dimension(str(size), shape) for size in shape)
    text = shape.strip().strip("[]()").strip().rstrip(",")
    if not text:
        return ()
    uses_x = re.fullmatch(r"(-?\d+|\?)( *[xX\u00d7] *(-?\d+|\?))+", text)
    return tuple(_parse_dimension(size, shape) for size in re.split("[xX\u00d7]" if uses_x else ",", text))


def _parse_dimension(text: str, shape: object) -> int | str | None:
    text = text.strip().strip("'\"")
    if text in ("-1", "?", "None"):
        return None
    if text.isdecimal() and int(text) < 2**63:
        return int(text)
    if re.fullmatch(r"[^\W\d][\w.]*", text):
        return text
    raise SeamError(f"{shape!r} is not a shape", "Write it as 1,3,224,224 or 1x3x224x224.")


def format_shape(shape: Sequence[int | str | None] | None) -> str:
    if shape is None:
        return "[rank unknown]"
    return "[" + ",".join("?" if size is None else str(size) for size in shape) + "]"


def parse_settings(settings: Settings, flag: str) -> dict[str, Any]:
    """Return values by name, from a mapping or from `NAME=VALUE` strings. Errors name `flag`."""
    if settings is None or isinstance(settings, Mapping):
        return dict(settings or {})
    parsed = {}
    for item in as_list(settings):
        name, equals, value = str(item).rpartition("=")
        if not equals or not name:
            raise SeamError(f"{flag} {item!r} names nothing", f"Write it as {flag} NAME=VALUE.")
        parsed[name] = value.strip()
    return parsed


def whole_number(value: object, what: str, least: int = 0, most: int = 2**63 - 1) -> int:
    """Read an integer from `least` to `most`. `what` names it in the error."""
    text = str(value).strip()
    if not text.isdecimal() or len(text) > _MAX_DIGITS or not least <= int(text) <= most:
        at_most = f", and at most {most:,}" if most < 2**63 - 1 else ""
        raise SeamError(f"{what} is {value!r}", f"Give a whole number, {least} or more{at_most}.")
    return int(text)


def as_list(given: str | Iterable[Any] | None) -> list[Any]:
    """Let one string stand for a list of one, and None for an empty list."""
    return [given] if isinstance(given, str) else [] if given is None else list(given)


def require_outputs(names: Sized) -> None:
    """Refuse an `--outputs` that was given but is empty."""
    if not names:
        raise SeamError("--outputs names nothing", "Name a tensor, or leave the flag out.")


def split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def matches(name: str, pattern: str) -> bool:
    """Match by glob, or literally, since ONNX names may themselves hold brackets."""
    return name == pattern or fnmatchcase(name, pattern)


def natural_key(name: str) -> list[int | str]:
    """Sort `part_2` before `part_10`."""
    return [int(run) if position % 2 else run for position, run in enumerate(re.split(r"(\d+)", name))]


class CommaList(str):
    """Names with commas between them, among others that are literal. Only the graph can split it safely."""


def short_formula(size: int | str | None) -> int | str | None:
    """Spell a long formula by what it depends on: `f(height)` for `((height - 1)//2 - 1)//2 + 1`."""
    if not isinstance(size, str) or len(size) <= _LONGEST_FORMULA or len(re.findall(r"[-+*/%]+", size)) < 2:
        return size
    symbols = dict.fromkeys(re.findall(r"[A-Za-z_][\w.]*+(?!\()", size))
    short = f"f({','.join(symbols)})"
    return short if len(short) <= _LONGEST_FORMULA else "f(...)"


def evaluate_formula(expression: str, sizes: Mapping[str, int]) -> int | None:
    """Work out a dimension that is named by a formula, such as `2*frames + 1`."""

    def value(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        if isinstance(node, ast.Constant) and isinstance(node.value, int):
            return node.value
        return sizes[node.id if isinstance(node, ast.Name) else ""]

    try:
        return max(0, value(ast.parse(expression[:200], mode="eval").body))
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
        return None


def format_share(share: float) -> str:
    """Format a share as a percentage, which is never rounded to all or nothing."""
    return "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"
