"""Keep a comparison's memory low, by spilling the reference's boundary tensors to disk."""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from onnx_seam.backends.base import BackendChoice
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import (
    Array,
    Dim,
    TensorSpec,
    Values,
    bytes_of,
    min_bytes,
    needs_ml_dtypes,
    numpy_dtype,
    spec_of_array,
)
from onnx_seam.shapes.inference import infer_types

MAX_IN_MEMORY = 128 << 20
_MIN_SPILLED = 1 << 16
_MADV_POPULATE_WRITE = 23  # a kernel before 5.14 only refuses it
_Inputs = tuple[tuple[str, TensorSpec], ...]


def is_large(tensors: Values) -> bool:
    return bytes_of(tensors.values()) > MAX_IN_MEMORY


class Spill:
    """Gives a run of the reference memory-mapped files to write its large boundary tensors into."""

    def __init__(self, source: Graph, declared: Mapping[str, TensorSpec], choice: BackendChoice) -> None:
        """`declared` are the boundaries' types, as the parts have them."""
        self._source, self._declared, self._choice = source, declared, choice
        self._spilled = lru_cache(8)(self._find_spilled)
        self._files: list[tuple[mmap.mmap, weakref.ref[Array]]] = []  # each with the array that last used it

    def buffers_for(self, feeds: Values) -> Values:
        """Return the arrays for a run to write its large tensors into. Mostly there are none."""
        if not all(isinstance(value, np.ndarray) for value in feeds.values()):
            return {}
        specs = self._spilled(tuple((name, spec_of_array(value)) for name, value in feeds.items()))
        try:
            return self._mapped(specs) if specs else {}
        except OSError:  # with no room on disk, memory may still do
            return {}

    def _find_spilled(self, inputs: _Inputs) -> dict[str, TensorSpec]:
        """Return the types of the boundaries to spill at these input sizes: none, if all fit in memory."""
        if not self._may_be_large(dict(inputs)):  # which spares most runs the inference
            return {}
        types = infer_types(self._source, dict(inputs), self._choice)
        large = {
            name: spec
            for name in self._declared
            if (spec := types[name]).is_static and spec.is_typed and not needs_ml_dtypes(spec.dtype)
            if numpy_dtype(spec.dtype).kind != "O" and min_bytes(spec) >= _MIN_SPILLED
        }
        return large if sum(map(min_bytes, large.values())) > MAX_IN_MEMORY else {}

    def _may_be_large(self, inputs: Mapping[str, TensorSpec]) -> bool:
        """Tell from the declared types alone whether the boundaries could be too large for memory.

        A size that no input names is taken as the inputs' largest open size.
        """
        open_sizes = [
            (symbol, size)
            for name, spec in self._source.inputs.items()
            for symbol, size in zip(
                spec.shape or itertools.repeat(None), inputs[name].shape or (), strict=False
            )
            if isinstance(size, int) and not isinstance(symbol, int)
        ]
        largest = max((size for _, size in open_sizes), default=1)
        named: dict[Dim, int] = {symbol: size for symbol, size in open_sizes if symbol is not None}

        def at_most(size: Dim) -> Dim:
            return size if isinstance(size, int) else named.get(size, largest)

        return sum(min_bytes(spec.map_dims(at_most)) for spec in self._declared.values()) > MAX_IN_MEMORY

    def _mapped(self, specs: Mapping[str, TensorSpec]) -> dict[str, Array]:
        """Return arrays of these types that lie in one mapped file.

        A file is used again once no array looks into it, since touching new pages is the main cost.
        """
        pages = (-(-min_bytes(spec) // mmap.PAGESIZE) for spec in specs.values())
        *offsets, size = itertools.accumulate((count * mmap.PAGESIZE for count in pages), initial=0)
        spare = [memory for memory, user in self._files if user() is None and len(memory) >= size]
        self._files = [(memory, user) for memory, user in self._files if user() is not None]
        memory = spare[0] if spare else _temporary_mapping(size)
        whole = np.ndarray(size, np.uint8, memory)
        self._files.append((memory, weakref.ref(whole)))
        return {
            name: whole[at : at + min_bytes(spec)].view(numpy_dtype(spec.dtype)).reshape(spec.shape)  # type: ignore[arg-type]
            for (name, spec), at in zip(specs.items(), offsets, strict=True)
        }


def _temporary_mapping(size: int) -> mmap.mmap:
    with tempfile.TemporaryFile() as file:
        file.truncate(size)
        if hasattr(os, "posix_fallocate"):  # or a full disk would kill the process as it writes
            os.posix_fallocate(file.fileno(), 0, size)
        memory = mmap.mmap(file.fileno(), size)
    if sys.platform == "linux":
        threading.Thread(target=_fault_in, args=(memory,), daemon=True).start()
    return memory


def _fault_in(memory: mmap.mmap) -> None:
    """Make a mapping's pages writable ahead of the run, which would spend most of its time on that."""
    start = ctypes.c_char.from_buffer(memory)  # unlike mmap's own method, ctypes frees the GIL
    ctypes.CDLL(None).madvise(ctypes.byref(start), ctypes.c_size_t(len(memory)), _MADV_POPULATE_WRITE)
