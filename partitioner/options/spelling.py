"""Spell options as they would be typed, for a command that repeats a run."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from partitioner.common.paths import to_utf8
from partitioner.options.declaring import CUTS, FLAG, LISTS, NUMBERS, SAMPLES, Group, Option

IN_MEMORY = "<in memory>"


def flags_of(groups: Iterable[Group]) -> list[str]:
    return flags_for(pair for group in groups for pair in group.given())


def flags_for(given: Iterable[tuple[Option, Any]]) -> list[str]:
    return [word for option, value in given if option.is_repeated for word in _words(option, value)]


def spelt_path(value: object) -> str:
    if isinstance(value, os.PathLike) and to_utf8(value).startswith("-"):
        return os.path.join(".", to_utf8(value))  # or it would be read as a flag
    return to_utf8(value) if isinstance(value, str | os.PathLike) else IN_MEMORY


def spelt_paths(value: object) -> list[str]:
    """Spell one path or a list of them. If any item is not a path, no command can give the list."""
    paths = list(map(spelt_path, value if isinstance(value, list | tuple) else [value]))
    return [IN_MEMORY] if IN_MEMORY in paths else paths


def _words(option: Option, value: Any) -> Iterator[str]:
    import numpy as np  # late, so that --help stays quick

    flag = option.flag
    if option.form is FLAG:
        yield from [flag] if value else []
    elif option.form is SAMPLES or isinstance(value, str | os.PathLike):
        yield from (word for path in spelt_paths(value) for word in (flag, path))
    elif option.form is CUTS:
        for cut in value:
            yield from ("--cut", *([cut] if isinstance(cut, str) else map(str, cut)))
    elif option.form is NUMBERS:
        yield from (flag, ",".join(map(str, np.ravel(value).tolist())))
    elif isinstance(value, Mapping):
        for name, item in value.items():
            item = ",".join(item) if option.form is LISTS and not isinstance(item, str) else item
            yield from (flag, f"{name}={item if isinstance(item, str) else np.asarray(item).tolist()}")
    else:
        for item in value if isinstance(value, Collection) else [value]:
            yield from (flag, spelt_path(item) if isinstance(item, str | os.PathLike) else str(item))
