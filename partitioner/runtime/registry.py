"""The backends by name, and what each can do. A backend's library is imported only when it is used."""

from __future__ import annotations

from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

from partitioner.common.errors import SeamError, did_you_mean
from partitioner.options.shared import Libraries
from partitioner.runtime.backend import Backend, BackendChoice


class Abilities(NamedTuple):
    optimises_graphs: bool = False  # it follows `BackendChoice.optimization`
    loads_custom_ops: bool = False
    profiles: bool = False  # its sessions have `end_profiling()`
    types_outputs: bool = False  # its sessions have `output_types`, without a run
    assigns_nodes: bool = False  # its sessions have `assignment()`, which compiles if loading has not
    combiners: tuple[str, ...] = ()  # providers that take a list of others, as HETERO:GPU,CPU does
    default_providers: tuple[str, ...] = ()  # lower-case names that mean the same as no provider


class Habits(NamedTuple):
    """How a provider's arithmetic differs from what the graph says."""

    widens_halves: bool = False  # it keeps float32 between half-precision nodes
    may_saturate: bool = False  # it adds uint8 x int8 products in 16 bits on some CPUs


class _Entry(NamedTuple):
    module: str
    class_name: str
    abilities: Abilities = Abilities()
    habits: Habits = Habits()  # of its default provider


ONNXRUNTIME, REFERENCE = "onnxruntime", "reference"
_BUILT_IN = {
    ONNXRUNTIME: _Entry(
        "ort",
        "OrtBackend",
        Abilities(
            optimises_graphs=True,
            loads_custom_ops=True,
            profiles=True,
            types_outputs=True,
            assigns_nodes=True,
            default_providers=("cpu", "cpuexecutionprovider"),
        ),
        Habits(widens_halves=True, may_saturate=True),
    ),
    REFERENCE: _Entry("reference", "ReferenceBackend"),
    "openvino": _Entry(
        "ov", "OpenVinoBackend", Abilities(assigns_nodes=True, combiners=("AUTO", "HETERO", "MULTI", "BATCH"))
    ),
}
_USERS_OWN = _Entry("plugged", "PluggedBackend")


def has_onnxruntime() -> bool:
    return find_spec("onnxruntime") is not None


def default_choice(custom_ops: Libraries = None) -> BackendChoice:
    """Return plain onnxruntime, or the reference evaluator where that is not installed."""
    libraries = (
        custom_ops if isinstance(custom_ops, Iterable) and not isinstance(custom_ops, str) else [custom_ops]
    )
    name = ONNXRUNTIME if has_onnxruntime() else REFERENCE
    return BackendChoice(name, custom_ops=tuple(str(library) for library in libraries if library))


def is_built_in(name: str) -> bool:
    return name in _BUILT_IN


def abilities_of(name: str) -> Abilities:
    return _entry(name).abilities


def habits_of(choice: BackendChoice) -> Habits:
    return Habits() if choice.provider else _entry(choice.name).habits


def create_backend(choice: BackendChoice) -> Backend:
    entry = _entry(choice.name)
    if choice.name == ONNXRUNTIME and not has_onnxruntime():
        raise SeamError(
            "onnxruntime is not installed", "Run pip install onnxruntime, or use --backend reference."
        )
    backend: Backend = getattr(import_module(f"{__package__}.{entry.module}"), entry.class_name)(choice)
    return backend


def _entry(name: str) -> _Entry:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    if ":" in name:
        return _USERS_OWN
    raise SeamError(
        f"unknown backend {name!r}",
        f"{did_you_mean(name, _BUILT_IN)}Choose from {', '.join(_BUILT_IN)}, or give module:Class.",
    )
