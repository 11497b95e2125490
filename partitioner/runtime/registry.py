"""Find a backend by name, importing its library only then."""

from __future__ import annotations

from collections.abc import Iterable
from importlib.util import find_spec

from partitioner.common.errors import SeamError, did_you_mean
from partitioner.common.paths import StrPath
from partitioner.runtime.backend import Backend, BackendChoice

NAMES = ("onnxruntime", "reference", "openvino")


def has_onnxruntime() -> bool:
    return find_spec("onnxruntime") is not None


def default_choice(custom_ops: StrPath | Iterable[StrPath] | None = None) -> BackendChoice:
    """Return plain onnxruntime, or the reference evaluator where that is not installed."""
    libraries = (
        custom_ops if isinstance(custom_ops, Iterable) and not isinstance(custom_ops, str) else [custom_ops]
    )
    name = "onnxruntime" if has_onnxruntime() else "reference"
    return BackendChoice(name, custom_ops=tuple(str(library) for library in libraries if library))


def create_backend(choice: BackendChoice) -> Backend:
    if choice.name == "onnxruntime":
        if not has_onnxruntime():
            raise SeamError(
                "onnxruntime is not installed", "Run pip install onnxruntime, or use --backend reference."
            )
        from partitioner.runtime.ort import OrtBackend

        return OrtBackend(choice)
    if choice.name == "reference":
        from partitioner.runtime.reference import ReferenceBackend

        return ReferenceBackend(choice)
    if choice.name == "openvino":
        from partitioner.runtime.ov import OpenVinoBackend

        return OpenVinoBackend(choice)
    if ":" in choice.name:
        from partitioner.runtime.plugged import PluggedBackend

        return PluggedBackend(choice)
    raise SeamError(
        f"unknown backend {choice.name!r}",
        f"{did_you_mean(choice.name, NAMES)}Choose from {', '.join(NAMES)}, or give module:Class.",
    )
