"""All that is particular to one onnxruntime provider or another."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from types import MappingProxyType, ModuleType
from typing import NamedTuple

from onnx_seam.util.errors import SeamError

LIBRARY_OPTION = "library"  # onnx-seam's own: the path of a plugin that no package announces
_NOTHING: Mapping[str, str] = MappingProxyType({})
_TYPO_SIMILARITY = 0.85  # difflib's measure of how alike two names are
_QNN_OPTIONS = """
    backend_path backend_type device_id disable_file_mapped_weights dump_json_qnn_graph
    dump_qnn_ep_input_graph dump_qnn_ep_input_graph_dir dump_qnn_ir_dlc dump_qnn_ir_dlc_dir
    enable_block_quant_weight_optimization enable_dx12_shared_memory_allocator enable_framework_op_trace
    enable_htp_fp16_clamp_overflow enable_htp_fp16_precision enable_htp_graph_splitting
    enable_htp_monolithic_lstm enable_htp_prepare_and_load enable_htp_prepare_only
    enable_htp_shared_memory_allocator enable_htp_spill_fill_buffer enable_vtcm_backup_buffer_sharing
    extended_udma framework_op_trace_dir genie_log_level htp_arch htp_bf16_enable
    htp_graph_finalization_optimization_mode htp_graph_splitting_num_prepare_threads htp_performance_mode
    htp_reused_io_limit_mb htp_share_resource_optimization json_qnn_graph_dir num_graph_prepare_threads
    offload_graph_io_quantization op_affinity op_packages profiling_file_path profiling_level
    qnn_context_priority qnn_ir_backend_path qnn_saver_path rpc_control_latency skip_backend_op_validation
    skip_qnn_version_check soc_model vtcm_mb
""".split()


class Vendor(NamedTuple):
    """How to install, configure and describe one provider."""

    module: str | None = None  # its plugin, which has get_ep_name() and get_library_path()
    extra: str | None = None  # the extra of onnx-seam that installs the plugin
    package: str | None = None  # what to install, if there is no such extra
    known_options: Sequence[str] = ()  # given for a provider that ignores any other in silence
    # They only say which chip, so a manifest may set them. Each has the pattern of a valid value.
    chip_options: Mapping[str, str] = _NOTHING
    defaults: Mapping[str, str] = _NOTHING
    from_plugin: Callable[[ModuleType], Mapping[str, str]] = lambda _: _NOTHING
    chip_hint: str = ""  # for when a load fails on its simulator, and no chip was named
    usual_precision: str | None = None  # for where it is not installed, and so cannot be measured
    logged_refusal: str = ""  # a pattern whose group, in its verbose log, is why it does not take a node
    compile_time_factor: int = 1  # how many times longer than most it may take to compile


_VENDORS = {
    "qnn": Vendor(
        "onnxruntime_qnn",
        extra="qnn",
        known_options=_QNN_OPTIONS,
        # Of "43x" it reads the 43, without a word.
        chip_options={"soc_model": r"[0-9]+|[A-Za-z]\w*", "htp_arch": r"\w+"},
        # Left alone, it hands a quantised model's first and last nodes to the CPU.
        defaults={"offload_graph_io_quantization": "0"},
        from_plugin=lambda plugin: {"backend_path": plugin.get_qnn_htp_path()},
        chip_hint="Name the chip, as in QNN:soc_model=43; without it, most float models fail.",
        usual_precision="float16",
        # Some reasons only say that it failed, and some end in a sentence with the node's name.
        logged_refusal=r"REASON : (?!.*Failed to |Cannot get shape)(.+?)(?:(?<=\.)\w+ node `.*)?$",
    ),
    "webgpu": Vendor("onnxruntime_ep_webgpu", package="onnxruntime-ep-webgpu"),
    "cuda": Vendor(defaults={"use_tf32": "0"}),
    "tensorrt": Vendor(compile_time_factor=20),
}
# An option that the user gives, and the default that it makes unwanted.
_SUPERSEDES = {"backend_type": "backend_path"}


def provider_stem(provider: str) -> str:
    """Reduce any spelling of a provider's name to one: `qnn` for `QNNExecutionProvider`."""
    return provider.lower().removesuffix("executionprovider")


def is_cpu_provider(provider: str | None) -> bool:
    """Tell whether a name is the CPU's, in any spelling. No name at all means the CPU too."""
    return provider_stem(provider or "cpu") == "cpu"


def vendor_of(provider: str | None) -> Vendor:
    """Return what is known of a provider.

    Any other plugin is looked for under the name that onnxruntime suggests for its package.
    """
    stem = provider_stem(provider or "")
    return _VENDORS.get(stem, Vendor(f"onnxruntime_ep_{stem}" if stem.isidentifier() else None))


def providers_with_plugins() -> dict[str, str]:
    """Return the module of each plugin that is described here, by its provider."""
    return {name: vendor.module for name, vendor in _VENDORS.items() if vendor.module}


def is_known_provider(provider: str) -> bool:
    """Tell whether a name is that of a provider which is described here, or which onnxruntime can have."""
    if provider_stem(provider) in _VENDORS or find_spec("onnxruntime") is None:
        return provider_stem(provider) in _VENDORS
    return provider_stem(provider) in map(provider_stem, import_module("onnxruntime").get_all_providers())


def check_spelling(provider: str, options: Iterable[str]) -> None:
    """Raise if an option looks like a typo, which the provider would ignore in silence.

    A later release may have more options, so only a near miss of a known one is refused.
    """
    known = vendor_of(provider).known_options
    for option in options:
        if option not in known and (
            near := difflib.get_close_matches(option.lower(), known, 1, _TYPO_SIMILARITY)
        ):
            raise SeamError(f"{provider} has no option {option!r}", f"Did you mean {near[0]!r}?")


def not_overridden(defaults: Mapping[str, str], given: Mapping[str, str]) -> dict[str, str]:
    """Return those of `defaults` that the user's options neither set nor supersede."""
    overridden = {*given, *(_SUPERSEDES[key] for key in given if key in _SUPERSEDES)}
    return {key: value for key, value in defaults.items() if key not in overridden}
