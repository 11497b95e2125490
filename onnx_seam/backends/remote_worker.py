"""The child process that holds a backend. It answers each request on standard input in turn."""

from __future__ import annotations

import pickle
import signal
import sys
from functools import cache
from pathlib import Path
from typing import Any

from onnx import ModelProto

from onnx_seam.backends.base import Assigned, BackendChoice, one_line
from onnx_seam.backends.registry import capabilities_of, create_backend
from onnx_seam.backends.worker import answering
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.tensors import Values
from onnx_seam.util.errors import LoadError, SeamError, SetupError


class Host:
    def __init__(self) -> None:
        self._backend = cache(create_backend)
        self._sessions: dict[int, Any] = {}

    def start(self, choice: BackendChoice, search_path: list[str]) -> None:
        sys.path[:] = search_path
        self._backend(choice)

    def load(
        self, number: int, proto: bytes, name: str, path: Path, root: Path, choice: BackendChoice
    ) -> list[Assigned]:
        session: Any = self._backend(choice).load(Model(ModelProto.FromString(proto), name, path, root, {}))
        assigned: list[Assigned] | None = (
            session.assignment() if capabilities_of(choice.name).assigns_nodes else []
        )
        if assigned is None:
            raise SetupError(
                "this onnxruntime cannot say which nodes a provider takes", "Run: pip install -U onnxruntime"
            )
        self._sessions[number] = session
        return assigned

    def run(self, number: int, feeds: Values) -> Values:
        outputs: Values = self._sessions[number].run(feeds)
        return outputs

    def drop(self, numbers: list[int]) -> None:
        for number in numbers:
            self._sessions.pop(number, None)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with answering() as answers:
        host = Host()
        while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
            dropped, method, arguments = pickle.load(sys.stdin.buffer)
            try:
                host.drop(dropped)
                answer = getattr(host, method)(*arguments)
            except SeamError as error:
                answer = error
            except Exception as error:
                answer = LoadError(one_line(error))
            pickle.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    main()
