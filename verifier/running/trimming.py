"""Give memory back to the system, which glibc would keep between the sessions of many parts."""

from __future__ import annotations

import ctypes
import sys

from partitioner.model.tensors import Values

_MOST_UNTRIMMED = 64 << 20


class Trimmer:
    """Large tensors leave holes in the heap that are seldom filled again."""

    def __init__(self) -> None:
        self._untrimmed = 0

    def count(self, made: Values) -> None:
        self._untrimmed += sum(getattr(value, "nbytes", 0) for value in made.values())
        if self._untrimmed > _MOST_UNTRIMMED and sys.platform == "linux":
            self._untrimmed = 0
            if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
                trim(0)
