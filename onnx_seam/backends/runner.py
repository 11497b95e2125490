"""Run a model so that a whole and its parts can agree bit for bit. Files are never changed."""

from __future__ import annotations

import time
import zlib
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, helper

from onnx_seam.backends.base import KEEP, Backend, Session, WritesInPlace
from onnx_seam.backends.sliding_window_cache import settle_unused_rows
from onnx_seam.graph import protos
from onnx_seam.graph.editing import make_node_names_unique, rename_reads, unused_name
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import Values
from onnx_seam.util.messages import Message
from onnx_seam.util.progress import crash_context


class Runner:
    """Loads its model on first use and holds the session until `release`.

    `exposed` tensors and `gauges` are returned with the outputs. `rounded` tensors really round.
    `prune` leaves out dead nodes, as a split does; they can change where the runtime rounds.
    `room_for` takes the feeds, and gives arrays for some outputs to be written into, where the backend can.
    With `tests_a_part`, a crash of the runtime is a verdict on the model.
    """

    def __init__(
        self,
        graph: Graph,
        backend: Backend,
        exposed: Iterable[str] = (),
        rounded: Collection[str] = (),
        *,
        gauges: Iterable[Monitor] = (),
        prune: bool = False,
        room_for: Callable[[Values], Values] | None = None,
        tests_a_part: bool = False,
    ) -> None:
        self.graph = graph
        self.notes: list[Message] = []
        self.seconds = 0.0  # that the last run took, without loading
        self.load_seconds = 0.0  # that it waited for the model to be loaded and compiled
        self.is_random = protos.has_random_nodes(graph.model.proto)
        self._backend, self._room_for, self._tests_a_part = backend, room_for, tests_a_part
        self._exposed = [name for name in dict.fromkeys(exposed) if name not in graph.outputs]
        self._rounded, self._gauges = rounded, list(dict.fromkeys(gauges))
        self._nodes = graph.ancestors([*graph.outputs, *self._exposed]) if prune else range(len(graph.nodes))
        self._session: Session | None = None
        self._seed: int | None = None

    def load(self, seed: int | None = 0) -> Session:
        """With no seed, random ops stay random, and so do the unused rows of a cache."""
        if self._session is None or (self.is_random and seed != self._seed):
            self._session = None
            with crash_context(f"loading {self.graph.model.name}", tests_a_part=self._tests_a_part):
                self._session = self._backend.load(self.graph.model.with_proto(self._prepared(seed)))
            self._seed = seed
        return self._session

    def run(self, values: Values, seed: int | None = 0) -> Values:
        """Run on those of `values` that the model takes."""
        feeds = {name: values[name] for name in (*self.graph.inputs, *self.graph.defaults) if name in values}
        asked = time.perf_counter()
        session = self.load(seed)
        started = time.perf_counter()
        try:
            with crash_context(f"running {self.graph.model.name}", tests_a_part=self._tests_a_part):
                if self._room_for and isinstance(session, WritesInPlace) and (room := self._room_for(feeds)):
                    return session.run_into(feeds, room)
                return session.run(feeds)
        finally:
            compiling = getattr(session, "compile_seconds", 0.0)
            self.seconds, self.notes = time.perf_counter() - started - compiling, session.notes
            self.load_seconds = started - asked + compiling
            if self.is_random and seed is not None:
                # A session's random stream moves on with each run, so each run gets a new session.
                self.release()

    def release(self) -> None:
        self._session = None

    def _prepared(self, seed: int | None) -> ModelProto:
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
            settle_unused_rows(proto)
        fed = [name for name in self.graph.inputs if name in self._rounded]
        if fed or (self._rounded and any(map(self._makes_rounded, protos.all_nodes(proto)))):
            force_rounding(proto, self._rounded, fed)
        add_monitors(proto.graph, self._gauges)
        return proto

    def _makes_rounded(self, node: NodeProto) -> bool:
        return any(name in self._rounded for name in node.output)


def pin_seeds(proto: ModelProto, seed: int) -> None:
    """Seed each random node from its output's name, which is the same in the source and in a part."""
    for node in protos.all_nodes(proto):
        if protos.is_random(node) and not any(item.name == "seed" for item in node.attribute):
            value = zlib.crc32(f"{seed}/{node.output[0]}".encode()) % 2**24  # exact as a float32
            node.attribute.append(
                helper.make_attribute("seed", value if "Dropout" in node.op_type else float(value))
            )


class Monitor(NamedTuple):
    """A small extra output that tells of a tensor, which can then be freed as usual."""

    tensor: str
    op: str  # Shape, ReduceMax or ReduceMin

    @property
    def name(self) -> str:
        return f"{self.tensor}/{self.op}?"


def add_monitors(graph: GraphProto, gauges: Iterable[Monitor]) -> None:
    for gauge in gauges:
        read = gauge.tensor
        if gauge.op != "Shape":
            read = f"{gauge.name}/float32"
            graph.node.append(helper.make_node("Cast", [gauge.tensor], [read], to=TensorProto.FLOAT))
        graph.node.append(helper.make_node(gauge.op, [read], [gauge.name]))
        graph.output.add(name=gauge.name)


def force_rounding(model: ModelProto, made: Collection[str], fed: Collection[str]) -> None:
    """Pass tensors through two Identity nodes, in bodies and functions too.

    On the CPU, onnxruntime keeps float32 between float16 nodes, and even across one Identity. That hides
    both rounding and overflow.
    """
    taken = protos.all_names(model)
    after = {name: unused_name(f"{name}/rounded", taken) for name in fed}
    if after:
        rename_reads(model.graph.node, after)
    _round_results(model.graph, made, taken)
    for function in model.functions:
        _round_results(function, made, taken)
    for name in reversed(after):
        for node in reversed(_barrier(name, after[name], taken)):
            model.graph.node.insert(0, node)


def _round_results(scope: GraphProto | FunctionProto, made: Collection[str], taken: set[str]) -> None:
    nodes = []
    for node in map(protos.copied, scope.node):
        nodes.append(node)
        for body in protos.bodies(node):
            _round_results(body, made, taken)
        for position, name in enumerate(node.output):
            if name in made:
                node.output[position] = unused_name(f"{name}/unrounded", taken)
                nodes += _barrier(node.output[position], name, taken)
    del scope.node[:]
    scope.node.extend(nodes)


def _barrier(start: str, end: str, taken: set[str]) -> list[NodeProto]:
    middle = unused_name(f"{start}/half", taken)
    return [
        helper.make_node("Identity", [start], [middle], doc_string=KEEP),
        helper.make_node("Identity", [middle], [end], doc_string=KEEP),
    ]
