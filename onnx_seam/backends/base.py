"""The interface that every backend implements, and the settings that choose one."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

from onnx import ModelProto

from onnx_seam.graph import protos
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.graph.storage.writer import lay_out
from onnx_seam.graph.tensors import Values
from onnx_seam.util.errors import LoadError
from onnx_seam.util.messages import Kind, Message
from onnx_seam.util.temporary import using_temporary_space

BARRIER_MARK = "kept by onnx-seam"  # the doc_string of an Identity that must not be optimised away
# Unpacked, these expand their weights to floats at every run, and ignore their `accuracy_level`.
_PACKING_DEPENDENT_OPS = frozenset({"MatMulNBits", "QMoE"})


class Packing(Enum):
    """Which models' weights onnxruntime may prepack. That copies them, but it is how an application runs."""

    NONE = auto()
    QUANTIZED = auto()  # those of a model whose arithmetic depends on it by more than rounding
    ALL = auto()


@dataclass(frozen=True)
class BackendChoice:
    """A backend and its settings. The defaults make a correct split bit-exact."""

    name: str = "onnxruntime"
    provider: str | None = None
    options: tuple[tuple[str, str], ...] = ()
    optimization: str = "off"
    threads: int = 1
    custom_ops: tuple[str, ...] = ()
    profile_prefix: str | None = None
    forbids_fallback: bool = False  # a model loads only if the provider takes every node
    packing: Packing = Packing.NONE  # with graph optimisation, it is always ALL
    tuned_for_speed: bool = False  # a session may keep rearranged weights, and let its threads spin

    def has_same_random_stream(self, other: BackendChoice) -> bool:
        """Tell whether random ops with equal seeds give the same numbers on both."""
        return self.name == other.name and not self.provider

    def __str__(self) -> str:
        details = [self.provider, *(f"{key}={value}" for key, value in self.options)]
        details.append(None if self.optimization == "off" else f"optimisation {self.optimization}")
        listed = ", ".join(filter(None, details))
        return f"{self.name} ({listed})" if listed else self.name


class Backend(Protocol):
    """A toolchain that loads models. Its constructor takes a `BackendChoice`, and checks that it works."""

    def load(self, model: Model) -> Session:
        """Return a session that runs the model, or raise LoadError."""


class Session(Protocol):
    """A loaded model.

    A session that compiles when it runs also has `compile_seconds`: how much of its last run that took.
    `Capabilities` lists what else a backend's sessions may offer.
    """

    notes: list[Message]
    """What the user should know about how the model ran, each of a kind in `BackendNote`."""

    def run(self, feeds: Values) -> Values:
        """Return every output, or raise RunError."""


@runtime_checkable
class WritesInPlace(Protocol):
    """A session that can write its outputs into the caller's arrays."""

    def run_into(self, feeds: Values, buffers: Values) -> Values:
        """Run as a Session does, and write the outputs that `buffers` names into its arrays if possible."""


class BackendNote(Kind):
    """What a session tells the user about how it ran a model."""

    FELL_BACK = "{count} fell back from {provider} to the CPU ({kinds}): {names}"
    TOOK_NOTHING = "{provider} took no node"
    FALLBACKS_UNKNOWN = "this onnxruntime is too old to say which nodes fell back to the CPU"
    PRECISION = "{runtime} ran on {device} in {precision}"
    PROVIDER_WARNING = "{provider} says: {words}"


class MissingOption(LoadError):
    """A load failed while a needed option was not given. The remedy names it, and ends the cause too."""


class NodePlacement(NamedTuple):
    """Where a runtime runs one node. It may have lengthened the node's name, or added the node."""

    name: str
    op: str
    is_on_device: bool  # the provider took it, and did not leave it to the CPU


def temporary_copy(model: Model, scratch: Scratch) -> Path:
    """Write the model for a library that reads only files."""
    with using_temporary_space():
        lay_out(model, "model.onnx", external=False).write(scratch.folder)
    return scratch.path("model.onnx")


def depends_on_packing(model: ModelProto) -> bool:
    """Tell whether prepacking the weights changes a model's arithmetic by more than rounding."""
    return any(node.op_type in _PACKING_DEPENDENT_OPS for node in protos.all_nodes(model))
