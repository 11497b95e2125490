"""All that is particular to one onnxruntime provider or another."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType, ModuleType
from typing import NamedTuple

LIBRARY_OPTION = "library"  # ours: the path of a plugin that no package announces
_NOTHING: Mapping[str, str] = MappingProxyType({})


class Vendor(NamedTuple):
    module: str | None = None  # of its plugin, with get_ep_name() and get_library_path()
    extra: str | None = None  # of ours, that installs it
    package: str | None = None  # that does otherwise
    defaults: Mapping[str, str] = _NOTHING
    from_plugin: Callable[[ModuleType], Mapping[str, str]] = lambda _: _NOTHING
    hints: Mapping[str, str] = _NOTHING  # by an option that is missing, for when a load fails
    precision: Callable[[Mapping[str, str]], str | None] = lambda _: None
    patience: int = 1  # how many times longer than most it may take to compile


def _cuda_precision(options: Mapping[str, str]) -> str:
    return "float32, with TF32 " + ("off" if options.get("use_tf32") == "0" else "on")


def _qnn_precision(options: Mapping[str, str]) -> str | None:
    is_htp = "htp" in (options.get("backend_path", "") + options.get("backend_type", "")).lower()
    return "float16, wherever the model has float32" if is_htp else None


_VENDORS = {
    "qnn": Vendor(
        "onnxruntime_qnn",
        extra="qnn",
        # Left alone, it hands a quantised model's first and last nodes to the CPU.
        defaults={"offload_graph_io_quantization": "0"},
        from_plugin=lambda plugin: {"backend_path": plugin.get_qnn_htp_path()},
        hints={"soc_model": "Name the chip, as in QNN:soc_model=43; without it, most float models fail."},
        precision=_qnn_precision,
    ),
    "webgpu": Vendor("onnxruntime_ep_webgpu", package="onnxruntime-ep-webgpu"),
    "cuda": Vendor(defaults={"use_tf32": "0"}, precision=_cuda_precision),
    "tensorrt": Vendor(patience=20),
}
# Giving the first makes the second unwanted.
_RIVALS = {"backend_type": "backend_path", "htp_arch": "soc_model"}


def stem_of(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")


def vendor_of(provider: str | None) -> Vendor:
    """Any other plugin is looked for under the name that onnxruntime suggests for its package."""
    stem = stem_of(provider or "")
    return _VENDORS.get(stem, Vendor(f"onnxruntime_ep_{stem}" if stem.isidentifier() else None))


def unsaid(wanted: Mapping[str, str], given: Mapping[str, str]) -> dict[str, str]:
    """Return those of `wanted` on which the user's own options are silent."""
    said = {*given, *(_RIVALS[key] for key in given if key in _RIVALS)}
    return {key: value for key, value in wanted.items() if key not in said}


def hint_for(provider: str | None, given: Mapping[str, str]) -> str:
    return " ".join(unsaid(vendor_of(provider).hints, given).values())
