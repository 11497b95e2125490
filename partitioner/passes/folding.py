"""Constant folding: compute what does not depend on the inputs' values, where the result is worth storing."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from onnx_seam.chain.manifest import FOLD
from onnx_seam.chain.subgraphs import run_subgraph
from onnx_seam.graph.quantization import QUANTIZING_OPS
from onnx_seam.graph.storage.model import StoredWeight, store
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.graph.tensors import is_float, min_bytes, numpy_dtype
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import LoadError, RunError
from partitioner.passes.edits import Edit

_SMALL_BYTES, _SMALL_SHARE = 1 << 16, 1 / 200  # a result is small up to either; the share is of the weights
_SHARE_OF_CAP = 1 / 8  # but never beyond this much of a size cap
_BATCH_BYTES = 1 << 26  # of results that are computed in one run
# What a part with no inputs may grow to, as a weight: from 4 bits to 32, or to a modest size.
_INPUTLESS_GROWTH, _INPUTLESS_BYTES = 8, 1 << 22


def fold_sizes(typed: TypedGraph, kept: Collection[str], scratch: Scratch) -> list[Edit]:
    """Fold the integers that inference has worked out, such as a Shape's fixed sizes."""
    graph, known = typed.graph, {}
    for index in graph.live:
        name, *others = graph.writes[index]
        value, dtype = typed.types.constant_values.get(name), typed.types[name].dtype
        is_exact = value is not None and not is_float(dtype)
        if is_exact and not others and name not in kept and graph.stored_weight(name) is None:
            known[name] = np.array(value, numpy_dtype(dtype))
    return _as_edits({name: store(name, value, scratch) for name, value in known.items()})


def fold_weights(typed: TypedGraph, kept: Collection[str], scratch: Scratch, cap: float) -> list[Edit]:
    """Fold what is small, or no larger than the weights that it replaces. Quantised weights stay so.

    `cap` is the least size cap of any part.
    """
    graph, sizes = typed.graph, _FoldSizes(typed)
    held = graph.stored_bytes(graph.live)
    small = min(max(_SMALL_BYTES, held * _SMALL_SHARE), cap * _SHARE_OF_CAP)
    foldable: set[int] = set()
    for index in sorted(graph.constant.intersection(graph.live)):
        is_kept = any(name in kept for name in graph.writes[index])
        may_fold = graph.nodes[index].op_type not in QUANTIZING_OPS and not is_kept
        if may_fold and foldable.issuperset(graph.predecessors(index)) and sizes.can_compute(index):
            foldable.add(index)
    chosen, needed = [], set(graph.outputs)
    for index in reversed(graph.live):
        made = [name for name in graph.writes[index] if name in needed]
        if not made or graph.stored_weight(made[0]) is not None:
            continue
        if index in foldable and sizes.result_bytes(index) <= max(small, sizes.freed_bytes(index)):
            chosen.append(index)
        else:
            needed.update(graph.reads[index])
    return _fold_nodes(typed, chosen[::-1], lambda index: max(small, sizes.freed_bytes(index)), scratch)


def fold_inputless(
    typed: TypedGraph, nodes: Collection[int], kept: Collection[str], scratch: Scratch
) -> list[Edit]:
    """Fold nodes that would otherwise be a part with no inputs, even if the result is somewhat larger."""
    graph, sizes = typed.graph, _FoldSizes(typed)

    def max_bytes(index: int) -> float:
        read = (name for at in graph.ancestors(graph.writes[index]) for name in graph.reads[at])
        stored = sum(
            min_bytes(typed.types[name]) for name in set(read) if graph.stored_weight(name) is not None
        )
        return max(_INPUTLESS_BYTES, _INPUTLESS_GROWTH * stored)

    chosen = [
        index
        for index in sorted(nodes)
        if index in graph.constant and sizes.result_bytes(index) <= max_bytes(index)
        if not any(name in kept for at in graph.ancestors(graph.writes[index]) for name in graph.writes[at])
    ]
    return _fold_nodes(typed, chosen, max_bytes, scratch)


class _FoldSizes:
    """The bytes that a constant node makes, and the bytes of weights that folding it would free."""

    def __init__(self, typed: TypedGraph) -> None:
        self._graph, self._types = typed.graph, typed.types
        self._shares: dict[str, float] = {}  # the bytes of weights behind a tensor, for each of its readers
        graph = self._graph
        for name in graph.weights:
            self._share(name, graph.weight_bytes(name))
        for index in sorted(graph.constant):
            for name in graph.writes[index]:
                self._share(name, self.freed_bytes(index) / len(graph.writes[index]))

    def _share(self, name: str, size: float) -> None:
        self._shares[name] = size / max(1, len(self._graph.readers.get(name, ())))

    def result_bytes(self, index: int) -> int:
        return sum(min_bytes(self._types[name]) for name in self._graph.writes[index])

    def freed_bytes(self, index: int) -> float:
        return self._graph.held_bytes(index) + sum(self._shares[name] for name in self._graph.reads[index])

    def can_compute(self, index: int) -> bool:
        """Tell whether a node's result is safe to hold in memory.

        A size that is still open may prove huge. It is known once the node's operands have been folded.
        """
        graph = self._graph
        if not all(self._types[name].is_static for name in graph.writes[index]):
            is_tensor = all(self._types[name].kind == "tensor" for name in graph.writes[index])
            return is_tensor and all(graph.stored_weight(name) is not None for name in graph.reads[index])
        return self.result_bytes(index) <= max(_BATCH_BYTES, self.freed_bytes(index))


def _fold_nodes(
    typed: TypedGraph, nodes: list[int], max_bytes: Callable[[int], float], scratch: Scratch
) -> list[Edit]:
    """Return the edit that replaces the nodes by their results. `max_bytes` limits those of unknown size."""
    return _as_edits(dict(_evaluate(typed, nodes, max_bytes, scratch)) if nodes else {})


def _evaluate(
    typed: TypedGraph, nodes: list[int], max_bytes: Callable[[int], float], scratch: Scratch
) -> Iterator[tuple[str, StoredWeight]]:
    """Run the nodes, and yield their results as weights.

    Halve the work until it fits in memory, and until a node that will not run is alone and left out.
    """
    graph = typed.graph
    outputs = {name: typed.types[name] for index in nodes for name in graph.writes[index]}
    values = None
    if len(nodes) == 1 or sum(map(min_bytes, outputs.values())) <= _BATCH_BYTES:
        with suppress(LoadError, RunError):
            values = run_subgraph(typed, outputs, {})
    if values is None:
        for half in (nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]) if len(nodes) > 1 else ():
            yield from _evaluate(typed, half, max_bytes, scratch)
        return
    for index in nodes:
        made = {name: values.pop(name) for name in graph.writes[index]}
        if all(isinstance(value, np.ndarray) for value in made.values()):
            is_known = all(typed.types[name].is_static for name in made)
            if is_known or sum(value.nbytes for value in made.values()) <= max_bytes(index):
                yield from ((name, store(name, value, scratch)) for name, value in made.items())


def _as_edits(weights: dict[str, StoredWeight]) -> list[Edit]:
    loaders = {name: partial(weights.__getitem__, name) for name in weights}
    return [Edit(FOLD, tuple(weights), weights=loaders)] if weights else []
