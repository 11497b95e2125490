"""Compile models with a device's own toolchain, to learn which nodes it takes. Results are cached."""

from __future__ import annotations

import hashlib
import logging
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from onnx_seam.backends.base import Backend, BackendChoice, MissingOption, NodePlacement
from onnx_seam.backends.precision import Precision, precision_of, product_probes
from onnx_seam.backends.registry import ONNXRUNTIME, capabilities_of, create_backend
from onnx_seam.backends.remote import CompileTimeout, RemoteBackend, RemoteSession
from onnx_seam.backends.worker import WorkerError
from onnx_seam.graph import protos
from onnx_seam.graph.ops import DEQUANTIZE
from onnx_seam.graph.storage.model import Model
from onnx_seam.util.errors import LoadError
from onnx_seam.util.messages import Message, counted

logger = logging.getLogger(__name__)

# A runtime lengthens the name of a node that it changes or copies, so a tag at the front survives.
_TAG = re.compile(r"seam(\d+)_")
_CacheKey = tuple[bytes, BackendChoice]  # a model's digest, and the settings that it was compiled with


class CompileResult(NamedTuple):
    """What a compiler made of a model. With every field at its default, it took the whole model."""

    failure: str | None = None  # in the compiler's own words
    timed_out: bool = False
    cpu_nodes: frozenset[str] = frozenset()  # the nodes that it left to the CPU, each by its first output
    added_cpu_ops: tuple[str, ...] = ()  # of the nodes that the runtime added itself, and left to the CPU
    missing_option: str = ""  # advice on an option without which a failure says nothing of the model

    @property
    def error(self) -> str | None:
        """What went wrong, if it is more than that some of the model's nodes were not taken."""
        if self.added_cpu_ops and not self.cpu_nodes:
            return f"it adds {', '.join(dict.fromkeys(self.added_cpu_ops))}, and leaves that to the CPU"
        return self.failure


class Compiler:
    """One device's compiler, which runs in a worker process and compiles each model only once.

    Where a method takes `keep`, a session that took the whole model is kept for `backend` to run.
    """

    def __init__(self, choice: BackendChoice) -> None:
        self.choice, self._capabilities = choice, capabilities_of(choice.name)
        self.name = _display_name(choice)
        self._remote = RemoteBackend(choice)
        self._results: dict[_CacheKey, CompileResult] = {}
        self._sessions: dict[_CacheKey, RemoteSession] = {}

    @cached_property
    def precision(self) -> Precision | None:
        """The precision in which the device computes float32 models, if that can be measured."""
        try:
            precision: Precision | None = self._remote.apply(precision_of)
        except WorkerError:
            return None
        return precision

    @cached_property
    def takes_only_integers(self) -> bool:
        """Whether it refuses a product of floats, and takes the same product once that is quantised."""
        if self.precision is not None or any(map(self.takes, product_probes(is_quantized=False))):
            return False
        return any(map(self.takes, product_probes(is_quantized=True)))

    @cached_property
    def warnings(self) -> list[Message]:
        """What the toolchain has to say of its setup, such as an option that it ignores."""
        return list(self._remote.apply(_setup_warnings)) if self.choice.name == ONNXRUNTIME else []

    @property
    def optimizes(self) -> bool:
        """Whether an application, by default, runs another graph than `verify` does."""
        return self._capabilities.optimizes_graphs

    def start(self) -> None:
        """Start the worker now, and raise if the backend cannot be used at all."""
        self._remote.start()

    def stop(self) -> None:
        self._sessions.clear()
        self._remote.stop()

    def compile(self, model: Model, *, is_optimized: bool = False, keep: bool = False) -> CompileResult:
        """Compile the model as `verify` does or, if `is_optimized`, as an application does by default."""
        return self._cached_compile(model, self._settings(is_optimized), keep)

    def takes(self, model: Model) -> bool:
        return self.compile(model) == CompileResult()

    def refusal_reasons(self, model: Model) -> list[str]:
        """Return the compiler's own words on why it leaves some of a model's nodes, if it has any."""
        try:
            return self._remote.refusal_reasons(model) if self._capabilities.explains_refusals else []
        except WorkerError:
            return []

    def strict_compile_error(self, model: Model, *, keep: bool = False) -> str | None:
        """Compile a part as an application does, with fallback forbidden. Return why it fails, or None."""
        result = self._cached_compile(model, self._settings(is_optimized=True, forbids_fallback=True), keep)
        return result.error or ("it leaves nodes to the CPU" if result.cpu_nodes else None)

    def keep_only(self, models: Iterable[Model]) -> None:
        """Free the kept sessions of all other models."""
        wanted = set(map(_digest, models))
        self._sessions = {key: session for key, session in self._sessions.items() if key[0] in wanted}

    def backend(self, is_optimized: bool = False) -> Backend:
        """Return a backend that runs models on the device, without compiling again those that were kept."""
        settings = self._settings(is_optimized, forbids_fallback=True)
        return _SessionCache(self._remote, settings, self._sessions)

    def _settings(self, is_optimized: bool, forbids_fallback: bool = False) -> BackendChoice:
        if is_optimized and self.optimizes:
            return replace(self.choice, optimization="all", forbids_fallback=forbids_fallback)
        return self.choice

    def _cached_compile(self, model: Model, choice: BackendChoice, keep: bool) -> CompileResult:
        """Compile once for each content and backend. With `keep`, hold the session for a later run."""
        key = _digest(model), choice
        if key in self._results:
            return self._results[key]
        started = time.perf_counter()
        try:
            session = RemoteSession(self._remote, self._with_tagged_nodes(model), choice)
        except MissingOption as error:
            words = _TAG.sub("", error.cause.removesuffix(error.remedy)).strip()
            result = CompileResult(words, missing_option=error.remedy)
        except LoadError as error:
            result = CompileResult(_TAG.sub("", error.cause), timed_out=isinstance(error, CompileTimeout))
        else:
            result = _result_of(session.placements, model)
            if keep and result == CompileResult() and not protos.has_random_nodes(model.proto):
                self._sessions[key] = session
        logger.info(
            "%s compile of %s (%s), %.1f s: %s",
            self.name,
            model.name,
            counted(len(model.proto.graph.node), "node"),
            time.perf_counter() - started,
            result.error
            or (f"left {len(result.cpu_nodes)} to the CPU" if result.cpu_nodes else "took every node"),
        )
        self._results[key] = result
        return result

    def _with_tagged_nodes(self, model: Model) -> Model:
        """Put each node's position in its name, so that it can be found in the runtime's placements."""
        if not self._capabilities.reports_placements:
            return model
        proto = protos.copied(model.proto)
        for position, node in enumerate(proto.graph.node):
            node.name = f"seam{position}_{node.name}"
        return model.with_proto(proto)


class _SessionCache(NamedTuple):
    """Loads a model in the worker, unless a session of it was kept."""

    remote: RemoteBackend
    choice: BackendChoice
    kept: Mapping[_CacheKey, RemoteSession]

    def load(self, model: Model) -> RemoteSession:
        return self.kept.get((_digest(model), self.choice)) or RemoteSession(self.remote, model, self.choice)


def _result_of(placements: Iterable[NodePlacement], model: Model) -> CompileResult:
    """Trace the runtime's nodes back to the model's, by their tags, and list those left to the CPU."""
    nodes = model.proto.graph.node
    on_device: dict[int, set[bool]] = {}  # by a node's position, for all the runtime's copies of it
    added_cpu_ops = []
    for placement in placements:
        tag = _TAG.match(placement.name)
        if tag and int(tag[1]) < len(nodes):
            on_device.setdefault(int(tag[1]), set()).add(placement.is_on_device)
        elif not placement.is_on_device:
            added_cpu_ops.append(placement.op)
    # Each reader gets a copy of a DequantizeLinear, and one that is not taken is its reader's fault.
    left = (
        nodes[position]
        for position, copies in on_device.items()
        if False in copies and (True not in copies or nodes[position].op_type != DEQUANTIZE)
    )
    return CompileResult(
        cpu_nodes=frozenset(map(protos.first_output, left)), added_cpu_ops=tuple(added_cpu_ops)
    )


def _setup_warnings(choice: BackendChoice) -> list[Message]:
    return getattr(create_backend(choice), "warnings", [])


def _display_name(choice: BackendChoice) -> str:
    if choice.provider and choice.name == ONNXRUNTIME:
        return choice.provider.removesuffix("ExecutionProvider")
    return f"{choice.name} ({choice.provider})" if choice.provider else choice.name


def _digest(model: Model) -> bytes:
    return hashlib.sha256(model.proto.SerializeToString() + bytes(model.root)).digest()
