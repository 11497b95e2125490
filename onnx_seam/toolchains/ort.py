"""onnxruntime on one execution provider: its sessions, its compiled contexts, and the check of its setup."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime as ort

from onnx_seam.toolchains.ort_log import (
    LOG_FATAL_ONLY,
    LOG_VERBOSE,
    LOG_WARNINGS,
    LogEntry,
    entries_in,
    error_text,
)
from onnx_seam.toolchains.providers import CPU, find_provider
from onnx_seam.toolchains.vendors import LIBRARY_OPTION, vendor_of
from onnx_seam.util.errors import LoadError, MissingOption, RunError, SeamError, SetupError, UnsupportedError
from onnx_seam.util.paths import to_utf8
from onnx_seam.util.processes import printed_by, printing_to_stderr

_LEVELS = {"off": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
_UNSUPPORTED = re.compile(
    "is not a registered function/op|NOT_IMPLEMENTED|No Op registered for|Unsupported model IR version"
    "|only \\*guarantees\\* support|is not currently registered or supported"
)
CONTEXT_PATH = "ep.context_file_path"
# What each provider logs about its setup, by its name and options.
_setup_logs: dict[tuple[str, tuple[tuple[str, str], ...]], list[LogEntry]] = {}


class Source(NamedTuple):
    """A model to load, with the settings that depend on it."""

    model: bytes | str  # serialised, or its path
    entries: Mapping[str, str] = {}  # of the session's configuration
    prepacks: bool = False  # or else the weights stay mapped from their file
    disabled_optimizers: list[str] | None = None
    profile_prefix: str | None = None


class OnnxRuntime:
    """One provider with the user's options. `settings` are the fields of a BackendChoice."""

    def __init__(self, provider: str = CPU, *, settings: Mapping[str, Any], **options: str) -> None:
        self._name, self._options, self._settings = provider, options, settings
        self.provider = find_provider(provider, options)
        self.is_cpu, self._vendor = self.provider.name == CPU, vendor_of(self.provider.name)
        self.version = f"onnxruntime {ort.__version__}"
        self._session_options()  # fails now if a library of custom ops does not load
        if not self.is_cpu or options:
            self._check_setup()

    @property
    def warnings(self) -> list[str]:
        """What the provider has to say of its setup, such as an option that it ignores."""
        return [entry.text for entry in self._setup_log]

    def load(self, path: str) -> _Session:
        source = Source(path, prepacks=self._settings["packing"] == "ALL")
        return _Session(self, source)

    load_compiled = load

    def compile(self, path: str, prefix: str) -> str:
        return self.write_context(Source(path), prefix)

    def write_context(self, source: Source, prefix: str) -> str:
        """Write an EPContext model, and its binary beside it. Return the model's path."""
        target = Path(f"{prefix}.onnx")
        entries = {"ep.context_enable": "1", "ep.context_embed_mode": "0", CONTEXT_PATH: to_utf8(target)}
        if not self.is_cpu:
            self.session(source._replace(entries={**source.entries, **entries}))
        if not target.is_file() or b"EPContext" not in target.read_bytes():
            raise SetupError(
                f"the provider {self.provider.short_name} does not compile models to files",
                "Leave out --compile, and ship the plain parts.",
            )
        return str(target)

    def session(self, source: Source) -> Any:
        """Return an InferenceSession, or raise LoadError."""
        provider, vendor = self.provider, self._vendor
        try:
            return self._session(source, provider.options)
        except LoadError as error:
            # A real device knows its own chip, and only the provider's errors can be due to it.
            lacks_chip = provider.is_simulated and provider.options.keys().isdisjoint(vendor.chip_options)
            if vendor.chip_hint and lacks_chip and provider.short_name in error.cause:
                raise MissingOption(
                    f"{error.cause} {vendor.chip_hint}", vendor.chip_hint
                ) from error.__cause__
            raise

    def placements(self, session: Any) -> list[tuple[str, str, bool]] | None:
        """Return where each of a session's nodes runs, or None if this onnxruntime is too old to say."""
        if self.is_cpu:
            return []
        if not hasattr(session, "get_provider_graph_assignment_info"):
            return None
        groups = session.get_provider_graph_assignment_info()
        return [(n.name, n.op_type, group.ep_name != CPU) for group in groups for n in group.get_nodes()]

    def checked_placements(
        self, session: Any, source: Callable[[], Source]
    ) -> list[tuple[str, str, bool]] | None:
        """Return the placements, or raise LoadError if they say nothing about the nodes.

        A provider that fails while it looks at a graph takes no node, and only logs why.
        """
        placements = self.placements(session)
        if placements and not any(is_on_device for _, _, is_on_device in placements):
            for entry in entries_in(self._log_of(source(), self.provider.options)):
                if entry.is_error and entry not in self._setup_log:
                    raise LoadError(error_text(entry.text))
        return placements

    def refusal_reasons(self, model: Source | str) -> list[str]:
        """Load a model, and return what the provider logs of why it does not take some nodes."""
        if not (pattern := self._vendor.logged_refusal):
            return []
        source = Source(model) if isinstance(model, str) else model
        log = self._log_of(source, self.provider.options, LOG_VERBOSE)
        return list(dict.fromkeys(map(error_text, re.findall(pattern, log, re.MULTILINE))))

    def _session(self, source: Source, provider_options: dict[str, str], log_level: int | None = None) -> Any:
        """Create an InferenceSession. With a `log_level` it is a trial, which may always fall back."""
        options, entries, provider = self._session_options(), dict(source.entries), self.provider
        options.log_severity_level = LOG_FATAL_ONLY if log_level is None else log_level
        if not source.prepacks and self._settings["optimization"] == "off":
            entries["session.disable_prepacking"] = "1"
        if self._settings["forbids_fallback"] and not self.is_cpu and log_level is None:
            entries["session.disable_cpu_ep_fallback"] = "1"
        for key, value in entries.items():
            options.add_session_config_entry(key, value)
        if source.profile_prefix:
            options.enable_profiling, options.profile_file_prefix = True, source.profile_prefix
        try:
            with contextlib.nullcontext() if self.is_cpu else printing_to_stderr():
                if provider.devices:
                    options.add_provider_for_devices(provider.devices, provider_options)
                session = ort.InferenceSession(
                    source.model,
                    options,
                    None if provider.devices else [(provider.name, provider_options)],
                    enable_fallback=0,
                    disabled_optimizers=source.disabled_optimizers,
                )
        except Exception as error:
            kind = UnsupportedError if _UNSUPPORTED.search(str(error)) else LoadError
            raise kind(error_text(error)) from error
        if provider.name not in session.get_providers():
            raise LoadError(f"onnxruntime could not start {provider.name}, and would have used the CPU")
        return session

    def _session_options(self) -> Any:
        options, settings = ort.SessionOptions(), self._settings
        level = _LEVELS[settings["optimization"]]
        options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_{level}")
        options.intra_op_num_threads = settings["threads"]
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        if settings["tuned_for_speed"]:
            # Threads that went on spinning after a run would take the cores from the next part's.
            options.add_session_config_entry("session.force_spinning_stop", "1")
        else:
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not self.is_cpu:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        for library in settings["custom_ops"]:
            try:
                options.register_custom_ops_library(to_utf8(Path(library).absolute()))
            except Exception as error:
                raise SeamError(
                    f"cannot load the custom ops in {library}: {error_text(error)}",
                    "Give the path of a shared library built for onnxruntime.",
                ) from error
        return options

    def _check_setup(self) -> None:
        """Raise if the provider cannot be used, or would compile for another chip than the one named."""
        provider = self.provider
        try:  # a provider can be listed and still lack its libraries or hardware
            self._session(Source(probe_model(None)), provider.options, LOG_FATAL_ONLY)
        except LoadError as error:
            raise SeamError(
                f"provider {provider.name} cannot be used: {error.cause}",
                "Check its options, drivers and libraries, or leave out --provider.",
            ) from error
        for key, spelling in self._vendor.chip_options.items():
            if (value := provider.options.get(key)) and (why := self._complaint_about(value, spelling)):
                raise SeamError(
                    f"{provider.short_name} does not know the chip in {key}={value}, and would "
                    f"compile for another: {why}",
                    f"Correct {key} in --provider.",
                )

    def _complaint_about(self, chip: str, spelling: str) -> str | None:
        for entry in self._setup_log:
            if re.search(rf"(?<!\w){re.escape(chip)}(?!\w)", entry.text):
                return entry.text
        return None if re.fullmatch(spelling, chip) else "it is neither a number nor a name"

    @cached_property
    def _setup_log(self) -> list[LogEntry]:
        """The errors that the provider logs on any model, and the warnings that the user's options add."""
        if self.is_cpu:
            return []
        key, options = (self._name, tuple(self._options.items())), self.provider.options
        if key not in _setup_logs:
            library = {name: value for name, value in self._options.items() if name == LIBRARY_OPTION}
            defaults, probe = find_provider(self._name, library).options, Source(probe_model("Relu"))
            own = entries_in(self._log_of(probe, options))
            # The defaults may name another device, which is left alone unless there is something to compare.
            usual = entries_in(self._log_of(probe, defaults)) if own and defaults != options else own
            _setup_logs[key] = [entry for entry in own if entry.is_error or entry not in usual]
        return _setup_logs[key]

    def _log_of(self, source: Source, options: dict[str, str], level: int = LOG_WARNINGS) -> str:
        def load() -> None:
            with contextlib.suppress(LoadError):
                self._session(source._replace(profile_prefix=None), options, level)

        return printed_by(load)


class _Session:
    """A model that was loaded from its file."""

    def __init__(self, runtime: OnnxRuntime, source: Source) -> None:
        self._runtime, self._source, self._session = runtime, source, runtime.session(source)

    def run(self, names: Sequence[str], feeds: Mapping[str, Any]) -> Any:
        try:
            return self._session.run(names, feeds)
        except Exception as error:
            raise RunError(error_text(error)) from error

    def placements(self) -> list[tuple[str, str, bool]] | None:
        return self._runtime.checked_placements(self._session, lambda: self._source)


def probe_model(op_type: str | None) -> bytes:
    """Return a model of one node or none. The node's size is open, so that no compiler spends time on it.

    It is spelt out by the numbers of onnx.proto's fields, since a board need not have onnx.
    """

    def field(number: int, *content: bytes | int) -> bytes:
        """Encode a number, or else pieces of bytes. Each is under 128, or shorter than that."""
        if isinstance(content[0], int):
            return bytes([number << 3, content[0]])
        data = b"".join(piece for piece in content if isinstance(piece, bytes))
        return bytes([number << 3 | 2, len(data)]) + data

    floats = field(2, field(1, field(1, 1), field(2, field(1, field(2, b"n") if op_type else field(1, 1)))))
    node = field(1, field(1, b"x"), field(2, b"y"), field(4, op_type.encode())) if op_type else b""
    ends = field(11, field(1, b"x"), floats), field(12, field(1, b"y" if op_type else b"x"), floats)
    return field(1, 8) + field(7, node, field(2, b"probe"), *ends) + field(8, field(2, 13))
