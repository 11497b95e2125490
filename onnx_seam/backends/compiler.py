"""Compile models with a device's own toolchain, to learn which nodes it takes. Results are cached."""

from __future__ import annotations

import hashlib
import logging
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from onnx_seam.backends.adapter import FileBackend, FileSession
from onnx_seam.backends.base import ONNXRUNTIME, BackendChoice, BackendNote, NodePlacement, Toolchain
from onnx_seam.backends.isolation import Isolated
from onnx_seam.backends.precision import Precision, precision_on, product_probes
from onnx_seam.backends.registry import capabilities_of
from onnx_seam.graph import protos
from onnx_seam.graph.ops import DEQUANTIZE
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.graph.tensors import Values
from onnx_seam.toolchains.host import Description
from onnx_seam.toolchains.vendors import is_cpu_provider
from onnx_seam.util.errors import CompileTimeout, LoadError, MissingOption, SetupError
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
        self.name, self._isolated = choice.label, Isolated(choice)
        self.reports_placements = True  # until a session has not
        self._results: dict[_CacheKey, CompileResult] = {}
        self._sessions: dict[_CacheKey, FileSession] = {}
        self._notes: dict[bytes, list[str]] = {}
        self._files: dict[tuple[bytes, str], tuple[Scratch, list[Path]]] = {}

    @property
    def description(self) -> Description:
        """What the backend declares. This starts it, and raises if it cannot be used at all."""
        return self._isolated.backend().description

    @cached_property
    def precision(self) -> Precision | None:
        """The precision in which the device computes float32 models, if that is known."""
        strict = replace(self.choice, forbids_fallback=self.optimizes)
        return precision_on(self._isolated.backend(strict), self.choice)

    @cached_property
    def takes_only_integers(self) -> bool:
        """Whether it refuses a product of floats, and takes the same product once that is quantised."""
        if self.precision is not None or self.description.calibrates:
            return False
        if self.description.precisions:
            return True
        if any(map(self.takes, product_probes(is_quantized=False))):
            return False
        return any(map(self.takes, product_probes(is_quantized=True)))

    @property
    def warnings(self) -> list[Message]:
        """What the toolchain has to say of its setup, such as an option that it ignores."""
        return [
            BackendNote.PROVIDER_WARNING(provider=self.name, words=words)
            for words in self.description.warnings
        ]

    @property
    def is_cpu(self) -> bool:
        """Whether it is only onnxruntime's own CPU, perhaps that of another machine."""
        return self.choice.name == ONNXRUNTIME and is_cpu_provider(self.choice.provider)

    @property
    def is_quick_to_ask(self) -> bool:
        return self._capabilities.is_quick_to_ask

    @property
    def optimizes(self) -> bool:
        """Whether an application, by default, runs another graph than the one that it is given."""
        return self._capabilities.optimizes_graphs

    def stop(self) -> None:
        self._sessions.clear()
        self._isolated.stop()

    def compile(self, model: Model, *, is_optimized: bool = False, keep: bool = False) -> CompileResult:
        """Compile the model as it is or, if `is_optimized`, as an application does by default."""
        return self._cached_compile(model, self._settings(is_optimized), keep)

    def takes(self, model: Model) -> bool:
        return self.compile(model) == CompileResult()

    def refusal_reasons(self, model: Model) -> list[str]:
        """Return the compiler's own words on why it leaves some of a model's nodes, if it has any."""
        try:
            return self._isolated.backend().refusal_reasons(model)
        except LoadError:
            return []

    def notes_on(self, model: Model) -> list[str]:
        """Return what the compiler said of a model that it took, such as an estimate of its cycles."""
        return self._notes.get(_digest(model), [])

    def compiled_files(self, model: Model, stem: str, samples: list[Values] | None = None) -> list[Path]:
        """Compile a part as an application does, to temporary files whose names start with `stem`.

        The first is the one to load. Raises LoadError.
        """
        if (key := (_digest(model), stem)) not in self._files:
            scratch, settings = Scratch(), self._settings(is_optimized=True, forbids_fallback=True)
            logger.info("%s: compiling %s to files", self.name, model.name)
            names = self._isolated.backend(settings).compile(model, scratch.path(stem), samples)
            for name in names:
                if not (name.startswith(stem) and scratch.path(name).is_file()):
                    raise SetupError(
                        f"the backend's compile() wrote {name!r}",
                        "Write only files, whose paths start with the prefix that it is given.",
                    )
            if not scratch.path(names[0]).stat().st_size:
                raise LoadError(f"it wrote an empty {names[0]}")
            self._files[key] = scratch, list(map(scratch.path, names))
        return self._files[key][1]

    def strict_compile_error(self, model: Model, *, keep: bool = False) -> str | None:
        """Compile a part as an application does, with fallback forbidden. Return why it fails, or None."""
        result = self._cached_compile(model, self._settings(is_optimized=True, forbids_fallback=True), keep)
        return result.error or ("it leaves nodes to the CPU" if result.cpu_nodes else None)

    def keep_only(self, models: Iterable[Model]) -> None:
        """Free the kept sessions and the compiled files of all other models."""
        wanted = set(map(_digest, models))
        self._sessions = {key: session for key, session in self._sessions.items() if key[0] in wanted}
        self._files = {key: files for key, files in self._files.items() if key[0] in wanted}

    def backend(self, is_optimized: bool = False) -> Toolchain:
        """Return a backend that runs models on the device, without compiling again those that were kept."""
        settings = self._settings(is_optimized, forbids_fallback=True)
        return _SessionCache(self._isolated.backend(settings), self._sessions)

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
            session = self._isolated.backend(choice).load(self._with_tagged_nodes(model))
            placements, self._notes[key[0]] = session.placements, session.own_notes()
        except MissingOption as error:
            words = _TAG.sub("", error.cause.removesuffix(error.remedy)).strip()
            result = CompileResult(words, missing_option=error.remedy)
        except LoadError as error:
            result = CompileResult(_TAG.sub("", error.cause), timed_out=isinstance(error, CompileTimeout))
        else:
            if placements is None and choice.name == ONNXRUNTIME:
                raise SetupError(
                    "this onnxruntime cannot say which nodes a provider takes",
                    "Run: pip install -U onnxruntime",
                )
            self.reports_placements &= placements is not None
            result = _result_of(placements or (), model)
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
        if not self._capabilities.renames_nodes:
            return model
        proto = protos.copied(model.proto)
        for position, node in enumerate(proto.graph.node):
            node.name = f"seam{position}_{node.name}"
        return model.with_proto(proto)


class _SessionCache(Toolchain):
    """Loads a model in the worker, unless a session of it was kept."""

    def __init__(self, backend: FileBackend, kept: Mapping[_CacheKey, FileSession]) -> None:
        self._backend, self._kept = backend, kept

    def load(self, model: Model) -> FileSession:
        return self._kept.get((_digest(model), self._backend.choice)) or self._backend.load(model)

    def load_compiled(self, model: Model, files: Sequence[Path]) -> FileSession:
        return self._backend.load_compiled(model, files)


def _result_of(placements: Iterable[NodePlacement], model: Model) -> CompileResult:
    """Trace the runtime's nodes back to the model's, by tags or names, and list those left to the CPU."""
    nodes = model.proto.graph.node
    by_name = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    by_name |= {node.name: at for at, node in enumerate(nodes) if node.name}
    on_device: dict[int, set[bool]] = {}  # by a node's position, for all the runtime's copies of it
    added_cpu_ops = []
    for placement in placements:
        tag = _TAG.match(placement.name)
        position = int(tag[1]) if tag and int(tag[1]) < len(nodes) else by_name.get(placement.name)
        if position is not None:
            on_device.setdefault(position, set()).add(placement.is_on_device)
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


def _digest(model: Model) -> bytes:
    return hashlib.sha256(model.proto.SerializeToString() + bytes(model.root)).digest()
