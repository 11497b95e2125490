"""Permute any number of axes with Reshapes and Transposes of rank 4 at most."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnx_seam.graph.tensors import Shape
from partitioner.passes.builder import GraphBuilder, Value
from partitioner.passes.shapes import merge_axes, permuted

MAX_RANK = 4


class Shaped(NamedTuple):
    """A value with the shape that it has in the graph. A rule may take its elements for another shape's."""

    value: Value
    shape: Shape

    def reshaped(self, builder: GraphBuilder, shape: Shape) -> Value:
        return builder.reshape(self.value, self.shape, shape)


def merged(sizes: Shape, groups: Sequence[Sequence[int]]) -> Shape:
    """Return the shape that has one axis for each group of axes."""
    return merge_axes(*(permuted(sizes, group) for group in groups))


def permute(builder: GraphBuilder, x: Shaped, sizes: Shape, order: Sequence[int]) -> Shaped:
    """Take `x` to have the axes `sizes`, and put those in this order. An axis that `order` lacks is gone."""
    wanted = [axis for axis in order if sizes[axis] != 1]
    current = sorted(wanted)
    while current != wanted:
        runs = [[axis] for axis in wanted] if len(wanted) <= MAX_RANK else _runs(current, wanted)
        if len(runs) > MAX_RANK:
            runs = _one_run_forward(current, runs)
        stored = sorted(runs, key=lambda run: current.index(run[0]))
        moved = builder.transpose(x.reshaped(builder, merged(sizes, stored)), list(map(stored.index, runs)))
        x, current = Shaped(moved, merged(sizes, runs)), [axis for run in runs for axis in run]
    return x


def _runs(current: list[int], wanted: list[int]) -> list[list[int]]:
    """Group the wanted axes that are side by side already, as those can move as one."""
    runs: list[list[int]] = []
    for axis in wanted:
        if runs and current.index(axis) == current.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


def _one_run_forward(current: list[int], runs: list[list[int]]) -> list[list[int]]:
    """Return four groups at most, in the order that brings the first misplaced run to its place."""
    done, run = (runs[0], runs[1]) if runs[0][0] == current[0] else ([], runs[0])
    start = current.index(run[0])
    return [group for group in (done, run, current[len(done) : start], current[start + len(run) :]) if group]
