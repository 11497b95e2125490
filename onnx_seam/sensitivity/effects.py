"""Measure what one wrong tensor does to others, when every node after it is the source's."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TypeVar

from onnx_seam.chain.subgraphs import ActivationCache
from onnx_seam.graph.tensors import Value, Values
from onnx_seam.util.errors import LoadError, RunError

T = TypeVar("T")


def effect_on(
    source: ActivationCache,
    results: Values,
    targets: Collection[str],
    score: Callable[[str, Value, Value], T],
) -> dict[str, T] | None:
    """Score the effect of a layer's wrong `results` on each target that follows from them.

    `score` takes a target's name, its value with those results, and its value without them.
    Return None if the rest of the source cannot run on those results.
    """
    try:
        got, ref = _run_with_replaced(source, results, targets)
        return {name: score(name, got[name], ref[name]) for name in got}
    except (LoadError, RunError):
        return None


def _run_with_replaced(
    source: ActivationCache, replaced: Values, targets: Collection[str]
) -> tuple[Values, Values]:
    """Return those targets that follow from the replaced tensors: with them, and with the source's own.

    Only the nodes after them are run.
    """
    subgraphs = source.subgraphs
    graph = subgraphs.graph
    affected, pending = set(replaced), list(replaced)
    for name in pending:
        for index in graph.readers.get(name, ()):
            pending += (made for made in graph.writes[index] if made not in affected)
            affected.update(graph.writes[index])
    wanted = [name for name in targets if name in affected and name not in replaced]
    got = {name: replaced[name] for name in targets if name in replaced}
    ref = source.get([*got, *wanted])
    if wanted:
        nodes, read = subgraphs.nodes_making(wanted, _SubgraphInputs(source, affected, replaced))
        feeds = source.get(read)
        mixed = feeds | {name: value for name, value in replaced.items() if name in feeds}
        runner = subgraphs.runner(nodes, mixed, wanted)
        got |= runner.run(mixed, source.seed)
        if subgraphs.half_tensors:  # a subgraph rounds at every node, which the whole source does not
            ref |= runner.run(feeds, source.seed)
    return got, ref


class _SubgraphInputs:
    """Where the rerun may start: the replaced tensors, and all that they do not affect but constants."""

    def __init__(self, source: ActivationCache, affected: set[str], replaced: Values) -> None:
        self._source, self._affected, self._replaced = source, affected, replaced

    def __contains__(self, name: object) -> bool:
        graph = self._source.subgraphs.graph
        if name in self._affected or not isinstance(name, str):
            return name in self._replaced
        return name in self._source if name in graph.defaults else not graph.is_constant(name)
