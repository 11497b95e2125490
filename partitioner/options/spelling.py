"""Spell options as they would be typed, for a command that repeats a run."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from partitioner.common.paths import to_utf8
from partitioner.options.declaring import FLAG, NUMBERS, SAMPLES, Group, Option

IN_MEMORY = "<in memory>"


def flags_of(groups: Iterable[Group]) -> list[str]:
    given = ((option, value) for group in groups for option, value in group.given() if option.is_repeated)
    return [word for option, value in given for word in _words(option, value)]


def spelt_path(value: object) -> str:
    return to_utf8(value) if isinstance(value, str | os.PathLike) else IN_MEMORY


def _words(option: Option, value: Any) -> Iterator[str]:
    import numpy as np  # late, so that --help stays quick

    flag = option.flag
    if option.form is FLAG:
        yield flag
    elif option.form is SAMPLES or isinstance(value, str | os.PathLike):
        yield from (flag, spelt_path(value))
    elif option.form is NUMBERS:
        yield from (flag, ",".join(map(str, np.ravel(value).tolist())))
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from (flag, f"{name}={item if isinstance(item, str) else np.asarray(item).tolist()}")
    else:
        for item in value if isinstance(value, list | tuple) else [value]:
            yield from (flag, spelt_path(item) if isinstance(item, str | os.PathLike) else str(item))
