"""Ask a device's own runtime what it makes of a model. Each answer costs a compile, so it is remembered."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from onnx_seam.backends.base import Backend, BackendChoice
from onnx_seam.backends.registry import ONNXRUNTIME, capabilities_of
from onnx_seam.backends.remote import CompileTimeout, Remote, RemoteSession
from onnx_seam.backends.vendors import hint_for
from onnx_seam.graph import protos
from onnx_seam.graph.storage.model import Model
from onnx_seam.util.errors import LoadError

# A runtime lengthens the name of a node that it changes or copies, so a tag at the front survives.
_TAG = re.compile(r"seam(\d+)_")


class CompileResult(NamedTuple):
    failure: str | None = None  # in the compiler's own words
    has_hung: bool = False
    left: frozenset[str] = frozenset()  # the nodes that it left to the CPU, each by its first output
    strays: tuple[str, ...] = ()  # the ops of those that the runtime had added itself

    @property
    def trouble(self) -> str | None:
        """What went wrong, if it is more than that some of the model's nodes were not taken."""
        if self.strays and not self.left:
            return f"it adds {', '.join(dict.fromkeys(self.strays))}, and leaves that to the CPU"
        return self.failure


class Compiler:
    def __init__(self, choice: BackendChoice) -> None:
        self.choice, self._can = choice, capabilities_of(choice.name)
        self.name = _name_of(choice)
        self._remote = Remote(choice)
        self._answers: dict[tuple[bytes, BackendChoice], CompileResult] = {}
        self._sessions: dict[tuple[bytes, BackendChoice], RemoteSession] = {}

    @property
    def missing_setting(self) -> str:
        """What the user has yet to tell it, if anything. Until then a failure says nothing of the model."""
        return hint_for(self.choice.provider, dict(self.choice.options))

    @property
    def optimizes(self) -> bool:
        """Whether an application, by default, runs another graph than `verify` does."""
        return self._can.optimizes_graphs

    def start(self) -> None:
        self._remote.start()

    def stop(self) -> None:
        self._sessions.clear()
        self._remote.stop()

    def ask(self, model: Model, *, is_optimized: bool = False, keep: bool = False) -> CompileResult:
        """Load the model as `verify` does or, if `is_optimized`, as an application does by default."""
        return self._answer(model, self._settings(is_optimized), keep)

    def refusal(self, model: Model, *, keep: bool = False) -> str | None:
        """Load a part as an application does, with fallback forbidden. Return why that fails, if it does."""
        answer = self._answer(model, self._settings(True, is_strict=True), keep)
        return answer.trouble or ("it leaves nodes to the CPU" if answer.left else None)

    def keep_only(self, models: Iterable[Model]) -> None:
        wanted = set(map(_digest, models))
        self._sessions = {key: session for key, session in self._sessions.items() if key[0] in wanted}

    def backend(self, is_optimized: bool = False) -> Backend:
        """It runs a part in the session that was made for asking about it, if that was kept."""
        return _Reusing(self._remote, self._settings(is_optimized, is_strict=True), self._sessions)

    def _settings(self, is_optimized: bool, is_strict: bool = False) -> BackendChoice:
        if is_optimized and self.optimizes:
            return replace(self.choice, optimization="all", forbids_fallback=is_strict)
        return self.choice

    def _answer(self, model: Model, choice: BackendChoice, keep: bool) -> CompileResult:
        key = _digest(model)
        if (key, choice) not in self._answers:
            try:
                session = RemoteSession(self._remote, self._tagged(model), choice)
            except LoadError as error:
                answer = CompileResult(_TAG.sub("", error.cause), has_hung=isinstance(error, CompileTimeout))
            else:
                answer = _read(session, model)
                if keep and answer == CompileResult() and not protos.has_random_nodes(model.proto):
                    self._sessions[key, choice] = session
            self._answers[key, choice] = answer
        return self._answers[key, choice]

    def _tagged(self, model: Model) -> Model:
        if not self._can.assigns_nodes:
            return model
        proto = protos.copied(model.proto)
        for position, node in enumerate(proto.graph.node):
            node.name = f"seam{position}_{node.name}"
        return model.with_proto(proto)


class _Reusing(NamedTuple):
    remote: Remote
    choice: BackendChoice
    kept: Mapping[tuple[bytes, BackendChoice], RemoteSession]

    def load(self, model: Model) -> RemoteSession:
        return self.kept.get((_digest(model), self.choice)) or RemoteSession(self.remote, model, self.choice)


def _name_of(choice: BackendChoice) -> str:
    if choice.provider and choice.name == ONNXRUNTIME:
        return choice.provider.removesuffix("ExecutionProvider")
    return f"{choice.name} ({choice.provider})" if choice.provider else choice.name


def _digest(model: Model) -> bytes:
    return hashlib.sha256(model.proto.SerializeToString() + bytes(model.root)).digest()


def _read(session: RemoteSession, model: Model) -> CompileResult:
    nodes = model.proto.graph.node
    verdicts: dict[int, set[bool]] = {}
    strays = []
    for assigned in session.assigned:
        tag = _TAG.match(assigned.name)
        if tag and int(tag[1]) < len(nodes):
            verdicts.setdefault(int(tag[1]), set()).add(assigned.is_taken)
        elif not assigned.is_taken:
            strays.append(assigned.op)
    # Each reader gets a copy of a DequantizeLinear, and one that is not taken is its reader's fault.
    left = (
        nodes[position]
        for position, taken in verdicts.items()
        if False in taken and (True not in taken or nodes[position].op_type != "DequantizeLinear")
    )
    return CompileResult(left=frozenset(map(protos.first_output, left)), strays=tuple(strays))
