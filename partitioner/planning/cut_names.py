"""Find the tensors that the names in a cut stand for."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from partitioner.common.errors import SeamError, quoted
from partitioner.common.notation import CommaList
from partitioner.model.graph import Graph
from partitioner.options.splitting import Cuts
from partitioner.shapes.typed import TypedGraph


class Cut(NamedTuple):
    names: list[str]  # as the user gave them
    tensors: tuple[str, ...]


class CutNames:
    """A name means what it meant in the source. Failing that, it is one that a rewrite has exposed."""

    def __init__(self, typed: TypedGraph) -> None:
        self._typed = typed
        self._source = Namespace(typed.source)
        self._current = self._source if typed.graph is typed.source else Namespace(typed.graph)

    def resolve(self, cuts: Cuts) -> list[Cut]:
        boundaries = self._grouped(cuts)
        if not boundaries or not all(boundaries):
            raise SeamError("a cut names nothing", "Name a tensor or a node: --cuts a,b")
        return [Cut(names, self._tensors(names)) for names in boundaries]

    def present(self, cuts: Cuts) -> list[str]:
        """Return the tensors of those names that exist so far."""
        names = [name for boundary in self._grouped(cuts) for name in boundary]
        return list(self._tensors([name for name in names if name in self]))

    def __contains__(self, name: str) -> bool:
        return name in self._source or name in self._current

    def _grouped(self, cuts: Cuts) -> list[list[str]]:
        """A string is a comma-separated list; in a list, an item is one name or one boundary of several."""
        boundaries: list[list[str]] = []
        for item in [CommaList(cuts)] if isinstance(cuts, str) else cuts:
            if isinstance(item, CommaList):
                boundaries += [[name] for name in self._split(item)]
            else:
                boundaries.append(list(map(str, item)) if isinstance(item, list | tuple) else [str(item)])
        return boundaries

    def _split(self, text: str) -> list[str]:
        names = [name if name in self else name.strip() for name in text.split(",") if name.strip()]
        is_one_name = not all(name in self for name in names) and text in self
        return [text] if is_one_name else names

    def _tensors(self, names: list[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(tensor for name in names for tensor in self.made_at(name)))

    def made_at(self, name: str) -> Sequence[str]:
        if name not in self._source:
            return self._current.made_at(name)
        tensors = [now for old in self._source.made_at(name) if (now := self._typed.name_now(old))]
        if not tensors:
            raise SeamError(f"a rewrite removed {name!r}, so it cannot be cut at", "Cut before or after it.")
        return tensors


class Namespace:
    """The names of one graph's tensors and nodes."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    @cached_property
    def _nodes(self) -> dict[str, list[int]]:
        nodes: dict[str, list[int]] = {}
        for index, node in enumerate(self._graph.nodes):
            nodes.setdefault(node.name, []).append(index)
        return nodes

    def __contains__(self, name: str) -> bool:
        return bool(name) and (self._graph.has_tensor(name) or name in self._nodes)

    def made_at(self, name: str) -> Sequence[str]:
        """A name is a tensor, or else a node, which stands for its outputs."""
        graph = self._graph
        if name in graph.producer:
            return [name]
        if graph.has_tensor(name):
            raise SeamError(
                f"the cut at {name!r} leaves its part empty: "
                f"it is {'an input' if name in graph.inputs else 'a weight'}",
                "Cut at a tensor that a node makes.",
            )
        if name not in self:
            raise graph.no_such_name(name)
        first, *others = self._nodes[name]
        if others:
            outputs = (tensor for index in self._nodes[name] for tensor in graph.writes[index])
            raise SeamError(
                f"the name {name!r} is ambiguous: {len(others) + 1} nodes have it",
                f"Name an output instead: {quoted(outputs)}.",
            )
        used = [
            tensor for tensor in graph.writes[first] if tensor in graph.readers or tensor in graph.outputs
        ]
        return used or graph.writes[first][:1]
