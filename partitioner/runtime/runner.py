"""Run a model so that a whole and its parts can agree bit for bit. Files are never changed."""

from __future__ import annotations

import time
import zlib
from collections.abc import Callable, Collection, Iterable

from onnx import ModelProto, NodeProto, helper

from partitioner.common.progress import announced
from partitioner.common.reasons import Reason
from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.model.tensors import Values
from partitioner.runtime.backend import Backend, Session, WritesInPlace
from partitioner.runtime.instruments import Gauge, add_gauges, force_rounding
from partitioner.runtime.windows import settle_unused_rows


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
        gauges: Iterable[Gauge] = (),
        prune: bool = False,
        room_for: Callable[[Values], Values] | None = None,
        tests_a_part: bool = False,
    ) -> None:
        self.graph = graph
        self.notes: list[Reason] = []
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
            with announced(f"loading {self.graph.model.name}", tests_a_part=self._tests_a_part):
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
            with announced(f"running {self.graph.model.name}", tests_a_part=self._tests_a_part):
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
        protos.make_node_names_unique(proto)
        if self.is_random and seed is not None:
            pin_seeds(proto, seed)
        if seed is not None:
            settle_unused_rows(proto)
        fed = [name for name in self.graph.inputs if name in self._rounded]
        if fed or (self._rounded and any(map(self._makes_rounded, protos.all_nodes(proto)))):
            force_rounding(proto, self._rounded, fed)
        add_gauges(proto.graph, self._gauges)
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
