"""Pair up the tensors inside two values, which may be sequences, maps or optionals."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from partitioner.common.notation import format_shape
from partitioner.model.tensors import Array, Value, array_dtype, dtype_name

_spelt_shape = lru_cache(1024)(format_shape)  # the same few come up in every sample


class Unlike(Exception):
    """The two values differ in kind, length, keys, shape or dtype."""


def describe_shape(value: Value) -> str:
    if isinstance(value, list | dict):
        return f"{'sequence' if isinstance(value, list) else 'map'} of {len(value)}"
    return "empty" if value is None else _spelt_shape(np.shape(value))


def leaves(got: Value, ref: Value, where: str = "") -> Iterator[tuple[str, Array, Array]]:
    """Yield where each pair is, such as "[2]", and its two tensors."""
    if isinstance(ref, dict) and isinstance(got, dict):
        if got.keys() != ref.keys():
            raise Unlike(f"{where} the keys differ: {sorted(map(str, got.keys() ^ ref.keys()))[:5]}".strip())
        got, ref = (_map_values([side[key] for key in ref]) for side in (got, ref))
    if isinstance(ref, list) and isinstance(got, list) and len(got) == len(ref):
        for position, pair in enumerate(zip(got, ref, strict=True)):
            yield from leaves(*pair, f"{where}[{position}]")
    elif describe_shape(got) != describe_shape(ref):
        raise Unlike(
            f"{where} it is {describe_shape(got)}, and the source's is {describe_shape(ref)}".strip()
        )
    elif ref is not None:
        got, ref = np.asarray(got), np.asarray(ref)
        if array_dtype(got) != array_dtype(ref):
            ours, theirs = dtype_name(array_dtype(got)), dtype_name(array_dtype(ref))
            raise Unlike(f"{where} it is {ours}, and the source's is {theirs}".strip())
        yield where, got, ref


def tensors_in(value: Value) -> list[Array]:
    return [value] if isinstance(value, np.ndarray) else [array for _, _, array in leaves(value, value)]


def _map_values(values: list[Value]) -> Array:
    """Runtimes hand a map's float32 values over as Python floats."""
    array = np.array(values)
    return array.astype(np.float32) if array.dtype == np.float64 else array
