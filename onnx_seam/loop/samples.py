"""The short loop that both commands make of ordinary samples, for a model whose state can be paired."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from onnx_seam.backends.base import BackendChoice
from onnx_seam.data.roles import find_roles
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import Values
from onnx_seam.loop.roles import Loop, loop_with
from onnx_seam.loop.state import known_pairs

DEFAULT_STEPS = 16  # a leak of 0.5% a step then costs 27 dB, and a simulated device is still bearable


def default_loop(source: Graph, typing: BackendChoice | None = None) -> Loop | None:
    """Return the loop to run when none was asked for, or None if the model has no paired state."""
    roles = find_roles(source, typing)
    pairs = known_pairs(source, roles)
    return loop_with(source, roles, DEFAULT_STEPS, pairs, {}) if pairs else None


def later_chunks(loop: Loop, samples: Sequence[Values]) -> list[Values]:
    """Return the new inputs of each step after the first: those of the samples of its sizes, in turn."""
    chunks = [{name: sample[name] for name in loop.chunks} for sample in samples[: loop.steps]]
    fitting = [each for each in chunks if all(np.shape(each[n]) == np.shape(chunks[0][n]) for n in each)]
    return list(itertools.islice(itertools.cycle(fitting), 1, loop.steps))
