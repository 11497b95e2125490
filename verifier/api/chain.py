"""Run a folder of parts as if it were one model."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from onnx_seam.backends.base import Packing
from onnx_seam.backends.hosts import holding_connections
from onnx_seam.backends.registry import Backends, choose_backends
from onnx_seam.backends.runner import Runner
from onnx_seam.chain.compiled import CompiledNote, backend_for, compiled_files
from onnx_seam.chain.loader import PartSet, find_parts, interface_of_chain, require_complete, specs_of
from onnx_seam.chain.parts import Part, Stepper
from onnx_seam.chain.specialization import recorded_values
from onnx_seam.data.arrays import conform
from onnx_seam.data.overrides import without_fixed
from onnx_seam.graph.tensors import TensorSpec, Value, Values, cast_if_compatible, numpy_dtype, spec_of_array
from onnx_seam.util.errors import LoadError, SeamError, SetupError
from onnx_seam.util.messages import did_you_mean, quoted
from onnx_seam.util.notation import Settings
from onnx_seam.util.option_groups import BackendOptions, Libraries
from onnx_seam.util.paths import StrPath
from verifier.job.deployment import with_compiled_files, with_planned_runtimes

logger = logging.getLogger(__name__)
_UNTYPED = TensorSpec()


class NodeArg(NamedTuple):
    """An input or output, as onnxruntime describes one."""

    name: str
    type: str
    shape: list[int | str | None]


class Chain:
    """Runs parts as `onnxruntime.InferenceSession` runs a model.

    A plain part is loaded when it is first needed. With `low_memory`, it is unloaded again after each use.
    Compiled files run in place of their parts wherever they can, and `warnings` says where not.
    The other keywords are those of `verify`.
    """

    def __init__(
        self,
        parts: StrPath,
        *,
        backend: Settings = None,
        provider: Settings = None,
        graph_optimization: str | None = None,
        threads: int = BackendOptions.threads,
        custom_ops: Libraries = None,
        python: Settings = None,
        subgraphs: StrPath | None = None,
        low_memory: bool = False,
    ) -> None:
        level = "off" if graph_optimization is None else graph_optimization
        options = BackendOptions(backend, provider, level, threads, custom_ops, python)
        choices = choose_backends(options)
        choices.check_here()
        found = find_parts(parts, subgraphs)
        with holding_connections(closes=False):
            choices, self._parts, self.warnings = _as_deployed(found, choices, options)
            choices = choices.with_packing(Packing.ALL, tuned_for_speed=not low_memory)
            backends = choices.create(part.device for part in self._parts)
        self._low_memory = low_memory
        graphs = [part.graph for part in self._parts]
        self._producers: dict[str, int] = {}
        for position, graph in enumerate(graphs):
            self._producers.update(
                (n, position) for n in graph.outputs if n not in self._producers and n not in graph.inputs
            )
        self._inputs, self._defaults, self._outputs = interface_of_chain(found)
        self._fixed = recorded_values(found.manifest) if found.manifest else {}
        fixed = {name: spec_of_array(value).without_shape() for name, value in self._fixed.items()}
        # A session also takes a default that no output needs.
        overridable = specs_of(found.manifest.overridable) if found.manifest else {}
        self._specs = overridable | self._inputs | self._defaults | fixed
        self._absent_optionals = {
            name: None for name, spec in self._inputs.items() if spec.kind == "optional"
        }
        self._latest_route: tuple[object, list[int], Stepper] | None = None
        require_complete(found, self._inputs, self._outputs)
        choices.check_devices({part.device for part in self._parts})
        self._runners = [
            Runner(part.graph, backend_for(part, backends[choices.of(part.device)])) for part in self._parts
        ]
        for part, runner in zip(self._parts, self._runners, strict=True):
            if part.compiled and not low_memory:  # now, while they are still the files that were checked
                with _naming(runner):
                    runner.load(seed=None)

    def get_inputs(self) -> list[NodeArg]:
        return _node_args(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _node_args(self._outputs)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: None = None
    ) -> list[Any]:
        """Return the named outputs or boundary tensors, running only the parts that they need."""
        if run_options is not None:
            raise SeamError("a chain takes no run_options", "Pass None.")
        wanted = list(output_names or self._outputs)
        values = self._validate_feed(input_feed)
        needed, start = self._route(wanted, values)
        stepper = start.fork()
        stepper.values = values
        for position in needed:
            runner = self._runners[position]
            try:
                with _naming(runner):
                    stepper.advance(stepper.run(runner, seed=None))
            finally:
                if self._low_memory:
                    runner.release()
        return [
            cast_if_compatible(stepper.values[name], self._outputs.get(name, _UNTYPED).dtype)
            for name in wanted
        ]

    def _validate_feed(self, feed: Mapping[str, Any]) -> Values:
        """Return the feed as the parts take it. Refuse an unknown name, or a wrong type or fixed value."""
        specs = self._specs
        for name in feed:
            if name not in specs:
                remedy = f"{did_you_mean(name, specs)}The inputs are {quoted(self._inputs, 20)}."
                raise SeamError(f"the chain has no input named {name!r}", remedy)
        given = {name: _conform_input(name, value, specs[name]) for name, value in feed.items()}
        return self._absent_optionals | without_fixed(given, self._fixed, "in the feed")

    def _route(self, wanted: list[str], given: Values) -> tuple[list[int], Stepper]:
        """Return the parts to run, and a stepper for them.

        The latest answer is kept, as a decoder asks for the same at every token.
        """
        request, route = (wanted, list(given)), self._latest_route
        if route is None or route[0] != request:
            needed = self._parts_needed(wanted, given)
            stepper = Stepper([self._parts[position] for position in needed], {}, keep=set(wanted))
            route = self._latest_route = request, needed, stepper
        return route[1:]

    def _parts_needed(self, wanted: list[str], given: Values) -> list[int]:
        """Return the positions of the parts that the wanted tensors depend on, in run order."""
        needed: set[int] = set()
        pending = list(wanted)
        for name in pending:
            if name in given or self._producers.get(name) in needed:
                continue
            if name in self._inputs:
                raise SeamError(
                    f"the input {name!r} is missing", f"The inputs are {quoted(self._inputs, 20)}."
                )
            if name not in self._producers:
                remedy = (
                    f"{did_you_mean(name, self._producers)}Only outputs and boundary tensors can be returned."
                )
                raise SeamError(f"no part gives out {name!r}", remedy)
            needed.add(self._producers[name])
            graph = self._parts[self._producers[name]].graph
            pending += [*graph.inputs, *(default for default in graph.defaults if default in self._producers)]
        return sorted(needed)


@contextlib.contextmanager
def _naming(runner: Runner) -> Iterator[None]:
    """Say in an error which part it is about."""
    try:
        yield
    except SeamError as error:
        name = runner.graph.model.name
        if isinstance(error, LoadError):
            remedy = error.remedy or "Check the backend and the provider, or run verify."
            raise SeamError(f"{name} will not load: {error.cause.removesuffix(remedy)}", remedy) from error
        remedy = error.remedy if isinstance(error, SetupError) else "Check the inputs, or run verify."
        raise SeamError(f"{name} failed: {error.cause}", remedy) from error


def _as_deployed(
    found: PartSet, choices: Backends, options: BackendOptions
) -> tuple[Backends, list[Part], list[str]]:
    """Set compiled parts to run from their files. Return the backends, the parts, and why any will not."""
    if not (devices := {files.part.device for files in compiled_files(found)}):
        return choices, found.parts, []
    on_those = replace(found, parts=[part for part in found.parts if part.device in devices])
    choices, shortfalls = with_planned_runtimes(choices, options, on_those)
    compiled = with_compiled_files(found, choices)
    for problem in compiled.problems:
        raise SeamError(f"{problem.part}: {problem.reason}")
    for shortfall in compiled.shortfalls:
        raise SeamError(shortfall)
    warnings = shortfalls or [note for note in compiled.notes if note.kind is not CompiledNote.RAN]
    for warning in warnings:
        logger.warning("%s", warning)
    return choices, compiled.parts, list(warnings)


def _conform_input(name: str, value: Any, spec: TensorSpec) -> Value:
    """Check one value against its input, casting it only between float types, or the types of ids."""
    is_numeric = type(value) is np.ndarray and value.dtype.kind in "biuf" and spec.kind == "tensor"
    if is_numeric and spec.dtype and value.dtype == numpy_dtype(spec.dtype) and spec.accepts(value.shape):
        return value  # as nearly all are, and a decoder has dozens for each token
    return conform(cast_if_compatible(value, spec.dtype), spec, f"input {name!r}")


def _node_args(specs: Mapping[str, TensorSpec]) -> list[NodeArg]:
    return [NodeArg(name, spec.onnx_type(), list(spec.shape or ())) for name, spec in specs.items()]
