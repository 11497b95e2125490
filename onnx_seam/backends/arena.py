"""One memory arena for onnxruntime's sessions, while they make very large tensors.

Without an arena, each such tensor gets new pages from the system, which takes longer than computing it.
An arena for each session would keep every part's peak at once.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache

import numpy as np

_ENTRIES = {"session.use_env_allocators": "1", "session.use_device_allocator_for_initializers": "1"}
_SAME_AS_REQUESTED = 1  # by default it would grow by powers of two
_is_shared = ContextVar("is_shared", default=False)


@contextlib.contextmanager
def shared_arena(is_wanted: bool) -> Iterator[None]:
    """Have the CPU's sessions that are created inside share the arena, and then give its free blocks back."""
    token = _is_shared.set(is_wanted)
    try:
        yield
    finally:
        _is_shared.reset(token)
        if is_wanted and _registered.cache_info().currsize:
            _registered()()


def arena_entries() -> dict[str, str]:
    """Return the configuration that a session needs if it is created now."""
    if not _is_shared.get():
        return {}
    _registered()
    return _ENTRIES


@cache
def _registered() -> Callable[[], object]:
    """Register the arena, and return what shrinks it. That runs an empty model, as only a run can."""
    import onnxruntime as ort

    from onnx_seam.toolchains.ort import probe_model

    kind = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(kind, ort.OrtArenaCfg(0, _SAME_AS_REQUESTED, -1, -1))
    options, shrinking = ort.SessionOptions(), ort.RunOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.use_env_allocators", "1")
    shrinking.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    session = ort.InferenceSession(probe_model(None), options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": np.zeros(1, np.float32)}, shrinking)
