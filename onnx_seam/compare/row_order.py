"""Put the rows that a TopK selected in the order of the tensor that they are compared with.

Rounding swaps rows whose scores are nearly tied, within the k that are kept and across the cut-off. The nodes
after the TopK are not interpreted: they are run again on other indices, which shows where the rows lie in a
tensor, and what those just past the cut-off would have held.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from onnx_seam.backends.base import BackendChoice
from onnx_seam.backends.registry import create_backend
from onnx_seam.chain.subgraphs import SubgraphRunner
from onnx_seam.compare.numerics import power_of
from onnx_seam.compare.thresholds import MIN_FILLER, SAME_ROWS_DB, WIDEST_TIE
from onnx_seam.compare.tolerances import Limits, coarsest_tolerance
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import Array, Fetch, Values, dtype_of, is_float, is_integer
from onnx_seam.util.errors import LoadError, RunError, SetupError

_MAX_ROWS = 10_000  # matching takes quadratic time, and a TopK of more sorts a vocabulary, not detections
_MAX_RERUNS = 100  # for each TopK; each gives k more of the rows past its cut-off
_MAX_EXTRA_VALUES = 1 << 22  # in those rows


class _Rows(NamedTuple):
    """Rows of a tensor, with the scores that rank them. A higher score comes first."""

    values: Array  # [batch, row, column]
    scores: Array  # [batch, row]


class RowOrder:
    """Reorders the source's tensors on one sample, as far as near ties in a TopK allow."""

    def __init__(self, source: Graph, fetch: Fetch, custom_ops: tuple[str, ...]) -> None:
        self._source, self._fetch, self._custom_ops = source, fetch, custom_ops

    def aligned(self, name: str, got: Array, ref: Array, limits: Limits, precision: int = 0) -> Array:
        """Return `ref` with its rows as `got` has them, or as it is if no near ties explain that order.

        `precision` is a half type that `got` has been through.
        """
        source = self._source
        is_numeric = is_float(dtype_of(ref)) or is_integer(dtype_of(ref))
        if "TopK" not in source.op_types or limits.exact or not is_numeric or ref.dtype.kind == "c":
            return ref
        upstream = source.upstream_tensors(name, values_only=True)
        top_ks = [
            at
            for at, node in enumerate(source.nodes)
            if source.op_types[at] == "TopK" and protos.is_op(node, "TopK") and node.output[-1] in upstream
        ]
        if not top_ks or not ref.size or got.shape != ref.shape:
            return ref
        try:
            tensor = _SelectedTensor(self._subgraphs, self._fetch, name, top_ks)
            return tensor.aligned(got, ref, limits, precision)
        except (LoadError, RunError, SetupError):
            return ref  # the rows are then compared place by place, which is stricter

    @cached_property
    def _subgraphs(self) -> SubgraphRunner:
        choice = BackendChoice(custom_ops=self._custom_ops)
        return SubgraphRunner(self._source, create_backend(choice), choice, choice)


class _TopK:
    """A TopK of the source on one sample. Its scores are [batch, place], and negated if the least win."""

    def __init__(self, graph: Graph, index: int, fetch: Fetch) -> None:
        node = graph.nodes[index]
        self.values, self._indices = node.output
        self.is_sorted = bool(protos.attribute(node, "sorted", 1))
        self._axis = protos.attribute(node, "axis", -1)
        self._sign = 1 if protos.attribute(node, "largest", 1) else -1
        self.input, picked = fetch(node.input[0]), fetch(self._indices)
        self._shape = np.moveaxis(picked, self._axis, -1).shape
        self.k, self.batch = self._shape[-1], math.prod(self._shape[:-1])
        self.picked = np.moveaxis(picked, self._axis, -1).reshape(self.batch, self.k)

    def scores(self, values: Array) -> Array:
        """Return its input, or the values that it gives out, as scores."""
        return self._sign * np.moveaxis(values, self._axis, -1).reshape(self.batch, -1).astype(np.float64)

    def outputs(self, picked: Array) -> Values:
        """Return its outputs if it had picked these places."""
        indices = np.ascontiguousarray(np.moveaxis(picked.reshape(self._shape), -1, self._axis))
        return {self.values: np.take_along_axis(self.input, indices, self._axis), self._indices: indices}

    def runners_up(self, tie: float, most: int) -> Iterator[Array]:
        """Yield the places past the cut-off, k at a time and `most` times, while they tie with it."""
        scores, k = self.scores(self.input), self.k
        order = np.argsort(-scores, kind="stable")
        ranked = np.take_along_axis(scores, order, -1)
        least = ranked[:, k - 1] - _tie_widths(ranked[:, :k], tie)[:, -1]
        for start in range(k, min(order.shape[1], k * (most + 1)), k):
            if not (ranked[:, start] >= least).any():
                return
            yield order[:, : start + k][:, -k:]


class _SelectedTensor:
    """A tensor that follows from the indices of some TopKs. The last may give the order of its rows."""

    def __init__(self, subgraphs: SubgraphRunner, fetch: Fetch, name: str, top_ks: list[int]) -> None:
        self._subgraphs, self._fetch, self._name, self._top_ks = subgraphs, fetch, name, top_ks
        self._last = _TopK(subgraphs.graph, top_ks[-1], fetch)

    def aligned(self, got: Array, ref: Array, limits: Limits, precision: int) -> Array:
        last = self._last
        axis = self._row_axis(ref) if is_float(dtype_of(last.input)) else None
        if axis is None:
            return ref
        tie = _relative_tie(limits, dtype_of(last.input), precision)
        scores = last.scores(last.outputs(last.picked)[last.values])
        tables = [_Rows(self._as_rows(ref, axis), scores), *self._runners_up(ref.shape, axis, tie)]
        values, all_scores = (np.concatenate(each, 1) for each in zip(*tables, strict=True))
        batch = zip(self._as_rows(got, axis), values, all_scores, _tie_widths(scores, tie), strict=True)
        rows = np.stack([_matched(*each, is_sorted=last.is_sorted) for each in batch])
        if last.batch > 1:
            return rows.reshape(ref.shape)
        return np.moveaxis(rows.reshape(np.moveaxis(ref, axis, 0).shape), 0, axis)

    def _row_axis(self, ref: Array) -> int | None:
        """Return the axis along which the tensor moves when the last TopK's order does, if there is one."""
        last = self._last
        axes = [
            axis
            for axis, size in enumerate(ref.shape)
            if size == last.k <= _MAX_ROWS and last.batch in (1, math.prod(ref.shape[:axis]))
        ]
        rolled = self._rerun(last, np.roll(last.picked, 1, -1))[self._name] if axes else None
        return next((at for at in axes if power_of(rolled, np.roll(ref, 1, at)).db >= SAME_ROWS_DB), None)

    def _as_rows(self, value: Array, axis: int) -> Array:
        last = self._last
        return (value if last.batch > 1 else np.moveaxis(value, axis, 0)).reshape(last.batch, last.k, -1)

    def _runners_up(self, shape: tuple[int, ...], axis: int, tie: float) -> Iterator[_Rows]:
        """Yield the rows that a near tie at the cut-off of any of the TopKs would let in."""
        graph, last = self._subgraphs.graph, self._last
        most = min(_MAX_RERUNS, math.ceil(_MAX_EXTRA_VALUES / math.prod(shape)))
        for top_k in [*(_TopK(graph, at, self._fetch) for at in self._top_ks[:-1]), last]:
            for picked in top_k.runners_up(tie, most) if top_k.picked.size else ():
                made = self._rerun(top_k, picked)
                if last.values in made and made[self._name].shape == shape:
                    yield _Rows(self._as_rows(made[self._name], axis), last.scores(made[last.values]))

    def _rerun(self, top_k: _TopK, picked: Array) -> Values:
        """Return the tensor, and the last TopK's values, if `top_k` had picked these places."""
        graph, replaced = self._subgraphs.graph, top_k.outputs(picked)
        ancestors = graph.ancestors([self._name])
        affected = graph.downstream_tensors(replaced, ancestors)
        wanted = [name for name in (self._name, self._last.values) if name in affected - replaced.keys()]
        if not wanted:
            return replaced
        read = {name for index in ancestors for name in graph.reads[index]} - affected
        given = {name for name in read if not graph.is_constant(name)} | replaced.keys()
        nodes, inputs = self._subgraphs.nodes_making(wanted, given)
        feeds = {name: replaced[name] if name in replaced else self._fetch(name) for name in inputs}
        return replaced | self._subgraphs.run(nodes, feeds, wanted)


def _relative_tie(limits: Limits, dtype: int, precision: int) -> float:
    """Return the relative error that the limits allow a score, and so the gap that counts as a tie."""
    allowed = limits.relative_errors + ([] if limits.rtol is None else [limits.rtol])
    return min(min(allowed, default=coarsest_tolerance(dtype, precision)[0]), WIDEST_TIE)


def _tie_widths(scores: Array, tie: float) -> Array:
    """Return how far another score may be from each of the k. A small one is as noisy as a typical one."""
    sizes = np.where(np.abs(scores) < MIN_FILLER, np.abs(scores), 0)
    return np.asarray(tie * np.maximum(sizes, np.sqrt(np.mean(sizes**2, -1, keepdims=True))))


def _matched(got: Array, rows: Array, scores: Array, widths: Array, *, is_sorted: bool) -> Array:
    """Give each row of `got` the most similar of `rows` whose score is tied with that of its place.

    The first k of `rows` are the source's own. They are returned as they are if no order of ties fits.
    """
    k, exact, seen = len(got), rows.astype(np.float64), dict[tuple[float, bytes], int]()
    for at, key in enumerate(zip(scores.tolist(), map(np.ndarray.tobytes, exact), strict=True)):
        seen.setdefault(key, at)
    is_free = np.isin(np.arange(len(rows)), [*range(k), *seen.values()])  # a rerun may repeat a row
    cut_off, by_score = scores[:k].argmin(), np.argsort(-scores, kind="stable")
    is_free &= scores >= scores[cut_off] - widths[cut_off]
    chosen = []
    with np.errstate(all="ignore"):
        scale = np.nan_to_num(np.abs(exact[:k]).mean(0))  # so that boxes in pixels do not drown the scores
        scale[scale == 0] = 1
        for place, row in enumerate(got.astype(np.float64)):
            is_tied = (scores == scores[place]) | (np.abs(scores - scores[place]) <= widths[place])
            options = by_score[(is_free & is_tied if is_sorted else is_free)[by_score]]
            if not options.size:
                chosen.append(place)
                continue
            distances = np.square((exact[options] - row) / scale).sum(1)
            chosen.append(options[np.nan_to_num(distances, nan=np.inf).argmin()])
            is_free[chosen[-1]] = False
    is_lost = is_free[:k] & (scores[:k] > scores[cut_off] + widths[cut_off])
    return rows[:k] if is_lost.any() else rows[chosen]
