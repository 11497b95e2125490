"""What one wrong tensor does to others, when every node after it is the source's."""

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
        got, ref = _with_replaced(source, results, targets)
        return {name: score(name, got[name], ref[name]) for name in got}
    except (LoadError, RunError):
        return None


def _with_replaced(
    trace: ActivationCache, replaced: Values, targets: Collection[str]
) -> tuple[Values, Values]:
    """Return those targets that follow from the replaced tensors: with them, and with the source's own.

    Only the nodes after them are run.
    """
    subgraphs = trace.subgraphs
    graph = subgraphs.graph
    touched, pending = set(replaced), list(replaced)
    for name in pending:
        for index in graph.readers.get(name, ()):
            pending += (made for made in graph.writes[index] if made not in touched)
            touched.update(graph.writes[index])
    wanted = [name for name in targets if name in touched and name not in replaced]
    got = {name: replaced[name] for name in targets if name in replaced}
    ref = trace.get([*got, *wanted])
    if wanted:
        nodes, read = subgraphs.nodes_making(wanted, _Given(trace, touched, replaced))
        feeds = trace.get(read)
        mixed = feeds | {name: value for name, value in replaced.items() if name in feeds}
        runner = subgraphs.runner(nodes, mixed, wanted)
        got |= runner.run(mixed, trace.seed)
        if subgraphs.halves:  # a stretch rounds at every node, which the whole source does not
            ref |= runner.run(feeds, trace.seed)
    return got, ref


class _Given:
    """The replaced tensors, and those that they leave alone, apart from constants."""

    def __init__(self, trace: ActivationCache, touched: set[str], replaced: Values) -> None:
        self._trace, self._touched, self._replaced = trace, touched, replaced

    def __contains__(self, name: object) -> bool:
        graph = self._trace.subgraphs.graph
        if name in self._touched or not isinstance(name, str):
            return name in self._replaced
        return name in self._trace if name in graph.defaults else not graph.is_constant(name)
