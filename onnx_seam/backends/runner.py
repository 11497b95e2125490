"""Run a model deterministically, so that its parts can match it bit for bit. Files are never changed."""

from __future__ import annotations

import threading
import time
import zlib
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, helper

from onnx_seam.backends.arena import shared_arena
from onnx_seam.backends.base import BARRIER_MARK, Backend, Session, WritesInPlace
from onnx_seam.backends.sliding_window_cache import fill_unused_rows
from onnx_seam.backends.time_limits import NO_TIME_LIMIT, TimeLimit
from onnx_seam.graph import protos
from onnx_seam.graph.editing import make_node_names_unique, rename_reads, replace_nodes, unused_name
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import Values
from onnx_seam.util.messages import Message
from onnx_seam.util.progress import crash_context


class Runner:
    """Runs one model repeatably. It loads the model on first use, and holds the session until `release`.

    `exposed` tensors and `monitors` are returned with the outputs. `rounded` tensors really
    round to their half precision. `prune` leaves out dead nodes, as a split does; they can change where the
    runtime rounds. `buffers_for` takes the feeds, and gives arrays to write some outputs into, where
    the backend can. With `tests_a_part`, a crash of the runtime counts as the model's failure. A
    command ends with an error if the backend exceeds `time_limit`. Several threads may run it, if its
    backend's sessions allow that.
    """

    def __init__(
        self,
        graph: Graph,
        backend: Backend,
        exposed: Iterable[str] = (),
        rounded: Collection[str] = (),
        *,
        monitors: Iterable[Monitor] = (),
        prune: bool = False,
        buffers_for: Callable[[Values], Values] | None = None,
        tests_a_part: bool = False,
        time_limit: TimeLimit = NO_TIME_LIMIT,
    ) -> None:
        self._time_limit = time_limit
        self.graph = graph
        self.notes: list[Message] = []
        self.seconds = 0.0  # of the last run, without loading
        self.transfer_seconds = 0.0  # that the last run spent on the way to another Python and back
        self.load_seconds = 0.0  # that the last run spent loading and compiling
        self.is_random = protos.has_random_nodes(graph.model.proto)
        self._backend, self._tests_a_part = backend, tests_a_part
        self._buffers_for = buffers_for if getattr(backend, "writes_in_place", False) else None
        self._exposed = [name for name in dict.fromkeys(exposed) if name not in graph.outputs]
        self._rounded, self._monitors = rounded, list(dict.fromkeys(monitors))
        self._nodes = graph.ancestors([*graph.outputs, *self._exposed]) if prune else range(len(graph.nodes))
        self._session: Session | None = None
        self._seed: int | None = None
        self._loading = threading.Lock()

    def load(self, seed: int | None = 0) -> Session:
        """Return the session, loading the model if needed.

        With no seed, random ops stay random, and so do the unused rows of a cache.
        """
        if self._session is None or (self.is_random and seed != self._seed):
            self._session = None
            with crash_context(
                f"loading {self.graph.model.name}",
                tests_a_part=self._tests_a_part,
                seconds=self._time_limit.load,
            ):
                model = self.graph.model.with_proto(self._instrumented_proto(seed))
                self._session = self._backend.load(model)
            self._seed = seed
        return self._session

    def run(self, values: Values, seed: int | None = 0) -> Values:
        """Run on those of `values` that the model takes."""
        feeds = self.graph.feeds_of(values)
        if self._buffers_for and (buffers := self._buffers_for(feeds)):
            with shared_arena(is_wanted=True):
                return self._run(feeds, seed, buffers)
        return self._run(feeds, seed, {})

    def _run(self, feeds: Values, seed: int | None, buffers: Values) -> Values:
        requested = time.perf_counter()
        with self._loading:
            session = self.load(seed)
            if self.is_random and seed is not None:
                # A session's random stream moves on with each run, so each run gets a new session.
                self.release()
        started = time.perf_counter()
        try:
            with crash_context(
                f"running {self.graph.model.name}",
                tests_a_part=self._tests_a_part,
                seconds=self._time_limit.run,
            ):
                if buffers and isinstance(session, WritesInPlace):
                    return session.run_into(feeds, buffers)
                return session.run(feeds)
        finally:
            compiling = getattr(session, "compile_seconds", 0.0)
            self.transfer_seconds = getattr(session, "transfer_seconds", 0.0)
            self.seconds = max(time.perf_counter() - started - compiling - self.transfer_seconds, 0)
            self.notes = session.notes
            self.load_seconds = started - requested + compiling

    def release(self) -> None:
        self._session = None

    def _instrumented_proto(self, seed: int | None) -> ModelProto:
        """Return a copy of the model with its extra outputs, seeds and rounding barriers."""
        source = self.graph.model.proto
        proto = protos.copied_without_in_graph(source, "node", "output")
        proto.ClearField("training_info")
        proto.graph.node.extend(self.graph.nodes[index] for index in self._nodes)
        proto.graph.output.extend({value.name: value for value in source.graph.output}.values())
        for name in self._exposed:
            proto.graph.output.add(name=name)
        make_node_names_unique(proto)
        if self.is_random and seed is not None:
            pin_seeds(proto, seed)
        if seed is not None:
            fill_unused_rows(proto)
        fed = [name for name in self.graph.inputs if name in self._rounded]
        if fed or (self._rounded and any(map(self._makes_rounded, protos.all_nodes(proto)))):
            force_rounding(proto, self._rounded, fed)
        add_monitors(proto.graph, self._monitors)
        return proto

    def _makes_rounded(self, node: NodeProto) -> bool:
        return any(name in self._rounded for name in node.output)


class Monitor(NamedTuple):
    """A small extra output that summarises a tensor, so that the tensor can be freed as usual."""

    tensor: str
    op: str  # Shape, ReduceMax or ReduceMin

    @property
    def name(self) -> str:
        return f"{self.tensor}/{self.op}?"


def add_monitors(graph: GraphProto, monitors: Iterable[Monitor]) -> None:
    """Add the nodes and the output that compute each monitor."""
    for monitor in monitors:
        read = monitor.tensor
        if monitor.op != "Shape":
            read = f"{monitor.name}/float32"
            graph.node.append(helper.make_node("Cast", [monitor.tensor], [read], to=TensorProto.FLOAT))
        graph.node.append(helper.make_node(monitor.op, [read], [monitor.name]))
        graph.output.add(name=monitor.name)


def pin_seeds(proto: ModelProto, seed: int) -> None:
    """Seed each random node from its output's name, which is the same in the source and in a part."""
    for node in protos.all_nodes(proto):
        if protos.is_random(node) and not any(item.name == "seed" for item in node.attribute):
            value = zlib.crc32(f"{seed}/{node.output[0]}".encode()) % 2**24  # exact as a float32
            node.attribute.append(
                helper.make_attribute("seed", value if "Dropout" in node.op_type else float(value))
            )


def force_rounding(model: ModelProto, computed: Collection[str], fed: Collection[str]) -> None:
    """Make half-precision tensors really round, by passing each through two Identity nodes.

    On the CPU, onnxruntime keeps float32 between float16 nodes, and even across one Identity. That hides
    both rounding and overflow. `computed` are nodes' results, in bodies and functions too; `fed` are
    inputs.
    """
    taken = protos.all_names(model)
    after = {name: unused_name(f"{name}/rounded", taken) for name in fed}
    if after:
        rename_reads(model.graph.node, after)
    _round_results(model.graph, computed, taken)
    for function in model.functions:
        _round_results(function, computed, taken)
    for name in reversed(after):
        for node in reversed(_barrier(name, after[name], taken)):
            model.graph.node.insert(0, node)


def _round_results(scope: GraphProto | FunctionProto, computed: Collection[str], taken: set[str]) -> None:
    """Put a barrier after each of these tensors, in a graph or a function and in its bodies."""
    nodes = []
    for node in scope.node:
        nodes.append(node)
        for body in protos.bodies(node):
            _round_results(body, computed, taken)
        for position, name in enumerate(node.output):
            if name in computed:
                node.output[position] = unused_name(f"{name}/unrounded", taken)
                nodes += _barrier(node.output[position], name, taken)
    replace_nodes(scope, nodes)


def _barrier(start: str, end: str, taken: set[str]) -> list[NodeProto]:
    """Return two Identity nodes from `start` to `end`, marked so that they are not optimised away."""
    middle = unused_name(f"{start}/half", taken)
    return [
        helper.make_node("Identity", [start], [middle], doc_string=BARRIER_MARK),
        helper.make_node("Identity", [middle], [end], doc_string=BARRIER_MARK),
    ]
