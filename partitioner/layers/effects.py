"""What one wrong tensor does to others, when every node after it is the source's."""

from __future__ import annotations

from collections.abc import Collection

from partitioner.layers.stretches import Trace
from partitioner.model.tensors import Values


def with_replaced(trace: Trace, replaced: Values, targets: Collection[str]) -> tuple[Values, Values]:
    """Return those targets that follow from the replaced tensors: with them, and with the source's own.

    Only the nodes after them are run.
    """
    stretches = trace.stretches
    graph = stretches.graph
    touched, pending = set(replaced), list(replaced)
    for name in pending:
        for index in graph.readers.get(name, ()):
            pending += (made for made in graph.writes[index] if made not in touched)
            touched.update(graph.writes[index])
    wanted = [name for name in targets if name in touched and name not in replaced]
    got = {name: replaced[name] for name in targets if name in replaced}
    ref = trace.get([*got, *wanted])
    if wanted:
        nodes, read = stretches.upto(wanted, _Given(trace, touched, replaced))
        feeds = trace.get(read)
        mixed = feeds | {name: value for name, value in replaced.items() if name in feeds}
        runner = stretches.runner(nodes, mixed, wanted)
        got |= runner.run(mixed, trace.seed)
        if stretches.halves:  # a stretch rounds at every node, which the whole source does not
            ref |= runner.run(feeds, trace.seed)
    return got, ref


class _Given:
    """The replaced tensors, and those that they leave alone, apart from constants."""

    def __init__(self, trace: Trace, touched: set[str], replaced: Values) -> None:
        self._trace, self._touched, self._replaced = trace, touched, replaced

    def __contains__(self, name: object) -> bool:
        graph = self._trace.stretches.graph
        if name in self._touched or not isinstance(name, str):
            return name in self._replaced
        return name in self._trace if name in graph.defaults else not graph.is_constant(name)
