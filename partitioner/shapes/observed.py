"""Types read off real runs, for what inference cannot reach."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import numpy as np

from partitioner.model.tensors import TensorSpec, Values, common_spec, spec_of_array


def observed_type(name: str, samples: list[Values], inputs: dict[str, TensorSpec]) -> TensorSpec | None:
    """Keep dynamic whatever varied. After a single run, keep only the rank."""
    values = [sample[name] for sample in samples]
    if not all(isinstance(value, np.ndarray) for value in values):
        return None
    spec = functools.reduce(common_spec, map(spec_of_array, values))
    stuck = _unvaried_sizes(samples, inputs)
    if len(samples) < 2:
        return spec.map_dims(lambda _: None)
    # A size that equals a dynamic one which happened not to vary may well be that one.
    return spec.map_dims(lambda size: None if size == 0 or size in stuck else size)


def _dynamic_sizes(samples: list[Values], inputs: dict[str, TensorSpec]) -> Iterable[set[int]]:
    for name, spec in inputs.items():
        for axis, size in enumerate(spec.shape or ()):
            if not isinstance(size, int):
                yield {sample[name].shape[axis] for sample in samples}


def _unvaried_sizes(samples: list[Values], inputs: dict[str, TensorSpec]) -> set[int]:
    return {size for sizes in _dynamic_sizes(samples, inputs) if len(sizes) == 1 for size in sizes}
