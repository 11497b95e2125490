"""The `name:shape:dtype` notation with which `extract`, like Polygraphy, takes a boundary."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from partitioner.common.errors import SeamError, quoted
from partitioner.common.notation import as_list, parse_shape
from partitioner.model.graph import Graph
from partitioner.model.tensors import Shape, TensorSpec, parse_dtype
from partitioner.planning.cut_names import CutNames
from partitioner.shapes.typed import TypedGraph


class Wanted(NamedTuple):
    """What the user said of one tensor. None is `auto`."""

    shape: Shape | None = None
    dtype: int | None = None
    text: str = ""

    def over(self, spec: TensorSpec) -> TensorSpec:
        if spec.inner is not None:
            return spec._replace(inner=self.over(spec.inner))
        return spec._replace(
            dtype=self.dtype or spec.dtype, shape=spec.shape if self.shape is None else self.shape
        )


def parse_boundary(items: str | Iterable[str], typed: TypedGraph) -> dict[str, Wanted]:
    graph, names = typed.graph, CutNames(typed)
    boundary: dict[str, Wanted] = {}
    for item in as_list(items):
        name, fields = _name_and_fields(item, graph, names)
        tensors = [name] if graph.has_tensor(name) else names.made_at(name)
        wanted = _wanted(item, fields)
        if len(tensors) > 1 and (wanted.shape is not None or wanted.dtype):
            raise SeamError(
                f"{item!r} gives one type, but the node {name!r} makes {quoted(tensors)}",
                "Name each of those tensors with its own type.",
            )
        boundary |= dict.fromkeys(tensors, wanted if len(tensors) == 1 else Wanted())
    return boundary


def _name_and_fields(item: str, graph: Graph, names: CutNames) -> tuple[str, list[str]]:
    """Names may hold colons, so the longest start that is a tensor or a node is the name."""
    words = item.split(":")
    for count in range(len(words), max(0, len(words) - 3), -1):
        name, fields = ":".join(words[:count]), words[count:]
        for spelling in (name, name.strip("\"'")):
            if spelling in names:
                return spelling, fields
    while len(words) > 1 and (words[-1].startswith("[") or words[-1] == "auto" or _is_dtype(words[-1])):
        words.pop()
    raise graph.no_such_name(":".join(words))


def _is_dtype(text: str) -> bool:
    try:
        return bool(parse_dtype(text))
    except SeamError:
        return False


def _wanted(item: str, fields: list[str]) -> Wanted:
    if len(fields) == 1:
        fields = ["auto", *fields] if fields[0][:1].isalpha() and "," not in fields[0] else [*fields, "auto"]
    shape, dtype = (
        None if field.strip().lower() == "auto" else field for field in fields or ("auto", "auto")
    )
    try:
        return Wanted(
            None if shape is None else parse_shape(shape), None if dtype is None else parse_dtype(dtype), item
        )
    except SeamError as error:
        raise SeamError(f"in {item!r}: {error.cause}", error.remedy) from error
