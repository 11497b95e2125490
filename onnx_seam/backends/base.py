"""The interface that every backend implements, and the settings that choose one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

from onnx import ModelProto

from onnx_seam.graph import protos
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.tensors import Values
from onnx_seam.toolchains.host import Description
from onnx_seam.util.errors import LoadError
from onnx_seam.util.messages import Kind, Message, counted, quoted
from onnx_seam.util.threads import THREADS

ONNXRUNTIME, REFERENCE = "onnxruntime", "reference"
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

    name: str = ONNXRUNTIME
    provider: str | None = None
    options: tuple[tuple[str, str], ...] = ()
    optimization: str = "off"
    threads: int = 1
    custom_ops: tuple[str, ...] = ()
    profile_prefix: str | None = None
    forbids_fallback: bool = False  # a model loads only if the provider takes every node
    packing: Packing = Packing.NONE  # with graph optimisation, it is always ALL
    tuned_for_speed: bool = False  # a session may keep rearranged weights, and let its threads spin
    python: str | None = None  # the command that starts the Python in which it runs

    @classmethod
    def of(
        cls, provider: str | None, options: Mapping[str, str], settings: Mapping[str, Any]
    ) -> BackendChoice:
        """Return the choice that gave these `keywords`."""
        typed = {"packing": Packing[settings["packing"]], "custom_ops": tuple(settings["custom_ops"])}
        return cls(**{**settings, **typed}, provider=provider, options=tuple(options.items()))

    def keywords(self, *, with_settings: bool) -> dict[str, Any]:
        """Return the keywords for a backend's class. A built-in one gets the other settings too."""
        settings: dict[str, Any] = vars(self) | {"packing": self.packing.name}
        given = dict(settings.pop("options"))
        if provider := settings.pop("provider"):
            given["provider"] = provider
        return given | ({"settings": settings} if with_settings else {})

    @property
    def label(self) -> str:
        """Its short name, for messages."""
        if self.provider and self.name == ONNXRUNTIME:
            return self.provider.removesuffix("ExecutionProvider")
        return f"{self.name} ({self.provider})" if self.provider else self.name

    @property
    def concurrent_runs(self) -> int:
        """How many samples to run at once, on the CPU. Custom ops may not expect threads."""
        return 1 if self.custom_ops else THREADS

    def has_same_random_stream(self, other: BackendChoice) -> bool:
        """Tell whether random ops with equal seeds give the same numbers on both."""
        return self.name == other.name and not (self.provider or self.python)

    def __str__(self) -> str:
        details = [self.provider, *(f"{key}={value}" for key, value in self.options)]
        details.append(None if self.optimization == "off" else f"optimisation {self.optimization}")
        details.append(self.python and f"in {self.python!r}")
        listed = ", ".join(filter(None, details))
        return f"{self.name} ({listed})" if listed else self.name


class Backend(Protocol):
    """Whatever loads models."""

    def load(self, model: Model) -> Session:
        """Return a session that runs the model, or raise LoadError."""


class Toolchain(ABC):
    """A backend that a user can choose. Its `description` says which of the further methods it has."""

    description = Description()

    @abstractmethod
    def load(self, model: Model) -> Session:
        """Return a session that runs the model, or raise LoadError."""

    def load_compiled(self, model: Model, files: Sequence[Path]) -> Session:
        """Return a session that runs the files which `compile` made of the model, or raise LoadError."""
        raise LoadError("it loads no compiled files")

    def compile(self, model: Model, prefix: Path, samples: list[Values] | None = None) -> list[str]:
        """Write files whose paths start with `prefix`, in its empty folder. Return their names.

        The first is the one to load. `samples` are for a backend that calibrates.
        """
        raise LoadError("it compiles no files")

    def refusal_reasons(self, model: Model) -> list[str]:
        """Return its own words, if it has any, on why it leaves some of a model's nodes to the CPU."""
        return []


class Session(Protocol):
    """A loaded model.

    A session that compiles when it runs also has `compile_seconds`: how much of its last run that took. One
    on another machine has `transfer_seconds` likewise. `Capabilities` lists what else a session may offer.
    """

    @property
    def notes(self) -> list[Message]:
        """What the user should know about how the model ran, each of a kind in `BackendNote`."""

    def run(self, feeds: Values) -> Values:
        """Return every output, or raise RunError."""


@runtime_checkable
class WritesInPlace(Protocol):
    """A session that can write its outputs into the caller's arrays. Its backend has `writes_in_place`."""

    def run_into(self, feeds: Values, buffers: Values) -> Values:
        """Run as a Session does, and write the outputs that `buffers` names into its arrays if possible."""


class BackendNote(Kind):
    """What a session tells the user about how it ran a model."""

    FELL_BACK = "{count} fell back from {provider} to the CPU ({kinds}): {names}"
    TOOK_NOTHING = "{provider} took no node"
    FALLBACKS_UNKNOWN = "this onnxruntime is too old to say which nodes fell back to the CPU"
    PRECISION = "{runtime} ran on {device} in {precision}"
    PROVIDER_WARNING = "{provider} says: {words}"
    OF_BACKEND = "{words}"
    OF_MODEL = "{words!s}"  # spelt otherwise, or it would be a second name for the member above
    ELSEWHERE = "{command!r} started {machine}, with {runtime}"


class NodePlacement(NamedTuple):
    """Where a runtime runs one node. It may have lengthened the node's name, or added the node."""

    name: str
    op: str
    is_on_device: bool  # the provider took it, and did not leave it to the CPU


def placement_notes(placements: Sequence[NodePlacement], provider: str) -> list[Message]:
    """List the nodes that a provider left to the CPU, and say if those are all."""
    left = [node for node in placements if not node.is_on_device]
    if not left:
        return []
    kinds = ", ".join(f"{count} {op}" for op, count in Counter(node.op for node in left).most_common())
    names, count = [node.name or node.op for node in left], counted(len(left), "node")
    listed = BackendNote.FELL_BACK(
        count=count, provider=provider, kinds=kinds, names=quoted(names, 20), nodes=names
    )
    return [BackendNote.TOOK_NOTHING(provider=provider), listed] if len(left) == len(placements) else [listed]


def depends_on_packing(model: ModelProto) -> bool:
    """Tell whether prepacking the weights changes a model's arithmetic by more than rounding."""
    return any(node.op_type in _PACKING_DEPENDENT_OPS for node in protos.all_nodes(model))
