"""Check that an onnxruntime provider is set up as the user meant, and read what it objects to in its log."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from functools import cached_property

from onnx import ModelProto, TensorProto, helper

from onnx_seam.backends.base import BackendChoice, BackendNote, MissingOption
from onnx_seam.backends.ort_log import (
    LOG_FATAL_ONLY,
    LOG_VERBOSE,
    LOG_WARNINGS,
    LogEntry,
    entries_in,
    error_text,
    printed_by,
)
from onnx_seam.backends.providers import CPU, Provider, find_provider
from onnx_seam.backends.vendors import LIBRARY_OPTION, provider_stem, vendor_of
from onnx_seam.graph import protos
from onnx_seam.graph.storage.contexts import context_nodes
from onnx_seam.graph.storage.model import Model
from onnx_seam.util.errors import LoadError, SeamError, UnsupportedError
from onnx_seam.util.messages import Message

# Creates a session that may fall back to the CPU, with these options of the provider and this level of log.
Loader = Callable[[ModelProto, Model | None, dict[str, str], int], object]
# What each provider logs about its setup, by its name and options.
_setup_logs: dict[tuple[str | None, tuple[tuple[str, str], ...]], list[LogEntry]] = {}


class ProviderSetup:
    """One provider with the user's options. It learns of them by loading models and reading the log."""

    def __init__(self, choice: BackendChoice, provider: Provider, load: Loader) -> None:
        self._choice, self._provider, self._load = choice, provider, load
        self._vendor = vendor_of(provider.name)

    def check(self) -> None:
        """Raise if the provider cannot be used, or would compile for another chip than the one named."""
        provider = self._provider
        try:  # a provider can be listed and still lack its libraries or hardware
            self._load(_probe_model(None), None, provider.options, LOG_FATAL_ONLY)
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

    @property
    def warnings(self) -> list[Message]:
        """What the provider has to say of its setup, such as an option that it ignores."""
        name = self._provider.short_name
        return [BackendNote.PROVIDER_WARNING(provider=name, words=entry.text) for entry in self._setup_log]

    def errors_on(self, model: Model) -> list[str]:
        entries = entries_in(self._log_of(model.proto, model, self._provider.options))
        return [error_text(each.text) for each in entries if each.is_error and each not in self._setup_log]

    def refusal_reasons(self, model: Model) -> list[str]:
        if not (pattern := self._vendor.logged_refusal):
            return []
        log = self._log_of(model.proto, model, self._provider.options, LOG_VERBOSE)
        return list(dict.fromkeys(map(error_text, re.findall(pattern, log, re.MULTILINE))))

    def explained(self, error: LoadError, proto: ModelProto) -> LoadError:
        """Return the error of a failed load, with a remedy if a provider or a chip is what it lacks."""
        provider, vendor = self._provider, self._vendor
        sources = (
            protos.attribute(node, "source", b"").decode(errors="replace") for node in context_nodes(proto)
        )
        other = next((s for s in sources if s and provider_stem(s) != provider_stem(provider.name)), None)
        if other and isinstance(error, UnsupportedError):
            name = other.removesuffix("ExecutionProvider")
            return UnsupportedError(
                f"its EPContext runs only on the provider {name}, and not on {provider.short_name}",
                f"Give --provider {name}, or in Python provider={name!r}.",
            )
        # A real device knows its own chip, and an error that is not the provider's has nothing to do with it.
        lacks_chip = provider.is_simulated and provider.options.keys().isdisjoint(vendor.chip_options)
        if vendor.chip_hint and lacks_chip and provider.short_name in error.cause:
            return MissingOption(f"{error.cause} {vendor.chip_hint}", vendor.chip_hint)
        return error

    @cached_property
    def _setup_log(self) -> list[LogEntry]:
        """The errors that the provider logs on any model, and the warnings that the user's options add."""
        choice, options = self._choice, self._provider.options
        if self._provider.name == CPU:
            return []
        key = choice.provider, choice.options
        if key not in _setup_logs:
            library = {name: value for name, value in choice.options if name == LIBRARY_OPTION}
            defaults = find_provider(choice.provider or CPU, library).options
            probe = _probe_model("Relu")
            own = entries_in(self._log_of(probe, None, options))
            # The defaults may name another device, which is left alone unless there is something to compare.
            usual = entries_in(self._log_of(probe, None, defaults)) if own and defaults != options else own
            _setup_logs[key] = [entry for entry in own if entry.is_error or entry not in usual]
        return _setup_logs[key]

    def _log_of(
        self, proto: ModelProto, model: Model | None, options: dict[str, str], level: int = LOG_WARNINGS
    ) -> str:
        def load() -> None:
            with contextlib.suppress(LoadError):
                self._load(proto, model, options, level)

        return printed_by(load)


def _probe_model(op_type: str | None) -> ModelProto:
    """Return a model of one node or none. Its size is open, so that no compiler spends time on it."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n"]) for name in "xy")
    if op_type is None:
        x = y = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1])
    nodes = [helper.make_node(op_type, ["x"], ["y"])] if op_type else []
    graph = helper.make_graph(nodes, "probe", [x], [y])
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
