"""Slice subgraphs out of a model and run them, which gives any of its tensors on a sample."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Collection, Container, Iterable, Mapping
from functools import cached_property

import numpy as np

from onnx_seam.backends.base import Backend, BackendChoice
from onnx_seam.backends.registry import create_backend, quirks_of
from onnx_seam.backends.runner import Runner
from onnx_seam.backends.time_limits import NO_TIME_LIMIT, time_limit_on_device
from onnx_seam.graph.index import Graph
from onnx_seam.graph.slicing import Slicer
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.tensors import TensorSpec, Value, Values, bytes_of, spec_of_array
from onnx_seam.shapes.inference import Types, half_tensors, infer_types
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import LoadError, RunError

CACHE_BYTES = 1 << 26
_CACHED_RUNNERS, _SMALL_RUNNERS = 4, 32
_MIN_CACHED = 8  # however large, since losing a skip connection means starting again
_MAX_AHEAD = 32  # nodes; loading a session for one takes longer than running it
_SHARE_AHEAD = 1 / 4  # of a cache


def run_subgraph(typed: TypedGraph, outputs: Collection[str], feeds: Values) -> Values:
    """Compute some tensors once, from the weights and `feeds`. Raises LoadError or RunError."""
    graph, untyped = typed.graph, dict.fromkeys(outputs, TensorSpec())
    model = Slicer(graph, typed.types).slice(
        graph.model.name, graph.ancestors(outputs, feeds), list(feeds), untyped
    )
    return Runner(Graph(model), create_backend(typed.choice)).run(feeds)


class SubgraphRunner:
    """Runs any subgraphs of one graph.

    The latest few runners are kept, so that samples which take the same subgraph in turn share a session.
    """

    def __init__(
        self,
        graph: Graph,
        backend: Backend,
        choice: BackendChoice,
        typing: BackendChoice,
        tests_a_part: bool = False,
    ) -> None:
        """`choice` is what `backend` was made from, and `typing` is what can type the graph's ops.

        With `tests_a_part`, a crash of the runtime counts as the graph's failure.
        """
        self.graph, self._backend, self._choice, self._typing = graph, backend, choice, typing
        self._tests_a_part, self.custom_ops = tests_a_part, typing.custom_ops
        self._declared: Types = {}
        self._slicer = Slicer(graph, self._declared)
        self.is_ort_cpu = quirks_of(choice).keeps_float32
        self._runners: OrderedDict[object, Runner] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def concurrent_runs(self) -> int:
        """How many threads may use it."""
        return self._choice.concurrent_runs if self.is_ort_cpu and not self._choice.python else 1

    @cached_property
    def half_tensors(self) -> dict[str, int]:
        """The dtype of each tensor that is in half precision."""
        return half_tensors(self.graph, self._typing)

    @cached_property
    def types(self) -> Types:
        return infer_types(self.graph, choice=self._typing)

    def nodes_making(self, tensors: Iterable[str], given: Container[str]) -> tuple[list[int], list[str]]:
        """Return the nodes that make the tensors from those given, and which of those they read."""
        graph = self.graph
        producers = {graph.producer[name] for name in tensors}
        nodes = sorted(
            producers.union(graph.ancestors([n for at in producers for n in graph.reads[at]], given))
        )
        read = dict.fromkeys(name for index in nodes for name in graph.reads[index])
        return nodes, [name for name in read if name in graph.inputs or name in given]

    def model(
        self,
        nodes: list[int],
        feeds: Values,
        outputs: Mapping[str, TensorSpec],
        with_open_sizes: bool = False,
    ) -> Model:
        """Slice the nodes out as a model whose inputs have the types of `feeds`, or only their ranks."""
        self._declared.clear()
        for name, value in feeds.items():
            self._declared[name] = spec_of_array(value) if isinstance(value, np.ndarray) else self.types[name]
            if with_open_sizes:
                self._declared[name] = self._declared[name].map_dims(lambda _: None)
        return self._slicer.slice(self.graph.model.name, nodes, list(feeds), outputs)

    def runner(self, nodes: list[int], feeds: Values, outputs: Iterable[str]) -> Runner:
        """Return a runner for feeds of these types, in which every half-precision result is rounded."""
        outputs = dict.fromkeys(outputs, TensorSpec())
        # Only onnxruntime's CPU is sure to take any sizes.
        arrays = (value for value in feeds.values() if isinstance(value, np.ndarray))
        types = ((value.dtype, value.ndim if self.is_ort_cpu else value.shape) for value in arrays)
        key = tuple(nodes), (*feeds, *types), tuple(outputs)
        with self._lock:
            if key not in self._runners:
                self._make_room()
                self._runners[key] = self._new_runner(self.model(nodes, feeds, outputs, self.is_ort_cpu))
            self._runners.move_to_end(key)
            return self._runners[key]

    def _new_runner(self, model: Model) -> Runner:
        rounded = self.half_tensors if self.is_ort_cpu else {}
        limit = time_limit_on_device(model, self._choice) if self._tests_a_part else NO_TIME_LIMIT
        return Runner(
            Graph(model), self._backend, (), rounded, tests_a_part=self._tests_a_part, time_limit=limit
        )

    def _make_room(self) -> None:
        """Keep a few runners. The CPU's cost only their weights, so more stay while they are small."""
        most = _SMALL_RUNNERS if self.is_ort_cpu else _CACHED_RUNNERS
        while len(self._runners) >= _CACHED_RUNNERS and (
            len(self._runners) >= most
            or sum(len(each.graph.nodes) for each in self._runners.values()) > 2 * len(self.graph.nodes)
        ):
            self._runners.popitem(last=False)

    def run(self, nodes: list[int], feeds: Values, outputs: Iterable[str], seed: int | None = None) -> Values:
        """Run the nodes alone. Raises LoadError or RunError."""
        return self.runner(nodes, feeds, outputs).run(feeds, seed)

    def release(self) -> None:
        """Let its sessions go."""
        self._runners.clear()


class ActivationCache:
    """A graph's tensors on one sample. Each is computed when it is asked for, and the latest are kept.

    Most callers go through the graph in order, so on the CPU the next few are computed in the same run.
    """

    def __init__(
        self, subgraphs: SubgraphRunner, known: Mapping[str, Value], seed: int, cache_bytes: int = CACHE_BYTES
    ) -> None:
        """`known` has the inputs, and any other tensors at hand. `seed` is that of random ops."""
        self.subgraphs, self._pinned, self.seed = subgraphs, known, seed
        self._room, self._bytes_ahead = cache_bytes, cache_bytes * _SHARE_AHEAD * subgraphs.is_ort_cpu
        self._largest = 1  # tensor so far, in bytes
        self._cached: OrderedDict[str, Value] = OrderedDict()
        self._lock = threading.Lock()

    def __contains__(self, name: object) -> bool:
        return name in self._pinned or name in self._cached

    def __getitem__(self, name: str) -> Value:
        return self.get([name])[name]

    def get(self, names: Iterable[str]) -> Values:
        """Return these tensors, computing the missing ones in one run. Raises LoadError or RunError."""
        with self._lock:
            return self._get(list(dict.fromkeys(names)))

    def _get(self, names: list[str]) -> Values:
        graph = self.subgraphs.graph
        found = {name: self._lookup(name) for name in names if name in self}
        found |= {name: graph.array(name) for name in names if name not in found and name in graph.weights}
        if missing := [name for name in names if name not in found]:
            ahead = self._tensors_after(missing)
            try:
                made = self._compute([*missing, *ahead])
            except (LoadError, RunError):
                if not ahead:
                    raise
                self._bytes_ahead = 0  # the fault may lie in what nobody has asked for
                made = self._compute(missing)
            found |= {name: made[name] for name in missing}
            self._store(made)
        return found

    def _tensors_after(self, names: list[str]) -> list[str]:
        """Return what the next nodes make of these tensors and of those at hand, as far as there is room."""
        graph, at_hand = self.subgraphs.graph, dict.fromkeys(names)
        # Until a first run has shown how large tensors get, none is computed ahead.
        count = min(int(self._bytes_ahead / self._largest), _MAX_AHEAD) if self._cached else 0
        start = bisect_right(graph.live, max(graph.producer.get(name, -1) for name in names))
        for index in (index for index in graph.live[start : start + count] if index not in graph.constant):
            if all(name in at_hand or name in self or graph.is_constant(name) for name in graph.reads[index]):
                at_hand |= dict.fromkeys(name for name in graph.writes[index] if name not in self)
        return list(at_hand)[len(names) :]

    def _compute(self, names: list[str]) -> Values:
        """What later nodes will read comes out too, so that going through a graph runs each node once."""
        graph = self.subgraphs.graph
        nodes, read = self.subgraphs.nodes_making(names, self)
        feeds, inside = {name: self._lookup(name) for name in read}, set(nodes)
        read_later = [
            name
            for index in nodes
            for name in graph.writes[index]
            if index not in graph.constant and name not in self
            if not inside.issuperset(graph.readers.get(name, ()))
        ]
        made = self.subgraphs.run(nodes, feeds, [*read_later, *names], self.seed)
        self._largest = max(self._largest, *(bytes_of([each]) for each in (feeds | made).values()))
        return made

    def _lookup(self, name: str) -> Value:
        if name in self._pinned:
            return self._pinned[name]
        self._cached.move_to_end(name)
        return self._cached[name]

    def _store(self, made: Values) -> None:
        """Cache new tensors, and evict the least recently used until the rest fit."""
        self._room += bytes_of(map(self._cached.get, made)) - bytes_of(made.values())
        self._cached.update(made)
        while self._room < 0 and len(self._cached) > len(made) + _MIN_CACHED:
            self._room += bytes_of([self._cached.popitem(last=False)[1]])
