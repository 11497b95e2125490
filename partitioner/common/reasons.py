"""Findings as a kind and its facts. Code looks at those, and only what a user reads has the words."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import Any


class Kind(StrEnum):
    """Subclass it for each family of findings. A member's value is its sentence, with a field for each fact.

    With `DENIED = "{op} is denied"`, the call `DENIED(op="Erf")` makes a Reason that reads "Erf is denied".
    """

    def __call__(self, **facts: Any) -> Reason:
        return Reason(self, facts)


@dataclass(frozen=True, slots=True)
class Reason:
    """A fact may itself be a Reason."""

    kind: Kind
    facts: dict[str, Any]

    def __str__(self) -> str:
        return str(self.kind.value.format_map(self.facts))
