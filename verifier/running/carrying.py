"""The state that the parts carry from one step to the next, apart from the source's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from partitioner.metrics.forms import Form
from partitioner.model.tensors import Values
from partitioner.runtime.backend import BackendChoice

T = TypeVar("T")


@dataclass
class Carried:
    """All by the name of the input that takes it. It is empty at the first step."""

    values: Values = field(default_factory=dict)
    ideal: Values = field(default_factory=dict)  # the source's, in the form that the parts give theirs
    precision: dict[str, int] = field(default_factory=dict)  # the half type that a value has been through
    forms: dict[str, Form] = field(default_factory=dict)  # of those that a compiler converted
    unsplit: dict[BackendChoice, Values] = field(default_factory=dict)  # for each backend's noise floor


def fed_back(made: Mapping[str, T], pairs: Mapping[str, str]) -> dict[str, T]:
    return {name: made[output] for output, name in pairs.items() if output in made}
