"""The short loop that both commands make of ordinary samples, for a model whose state pairs by name."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import Values
from onnx_seam.loop.roles import Loop, find_loop
from onnx_seam.loop.state import pairs_by_name

DEFAULT_STEPS = 16  # a leak of 0.5% a step then costs 27 dB, and a simulated device is still bearable


def default_loop(source: Graph) -> Loop | None:
    """Return the loop to run when none was asked for, or None if the model has no paired state."""
    return find_loop(source, DEFAULT_STEPS, None) if pairs_by_name(source) else None


def later_chunks(loop: Loop, samples: Sequence[Values]) -> list[Values]:
    """Return the new inputs of each step after the first: those of the samples of its sizes, in turn."""
    chunks = [{name: sample[name] for name in loop.chunks} for sample in samples[: loop.steps]]
    fitting = [each for each in chunks if all(np.shape(each[n]) == np.shape(chunks[0][n]) for n in each)]
    return list(itertools.islice(itertools.cycle(fitting), 1, loop.steps))
