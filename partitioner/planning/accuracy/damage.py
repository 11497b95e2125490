"""What it does to the model's outputs, on one sample, if only some nodes run on their device."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
from onnx import TensorProto

from partitioner.common.errors import LoadError, RunError
from partitioner.layers.effects import with_replaced
from partitioner.layers.stretches import Stretches, Trace
from partitioner.metrics.closeness import is_identical
from partitioner.metrics.limits import Limits
from partitioner.metrics.meaning import Judge
from partitioner.model.graph import Graph
from partitioner.model.tensors import Values
from partitioner.planning.accuracy.examining import Examiner
from partitioner.planning.accuracy.marks import RUINED, Mark
from partitioner.planning.compilers.excerpts import Excerpts
from partitioner.planning.devices.rejections import Rejection
from partitioner.planning.devices.support import Support
from partitioner.runtime.instruments import Gauge
from partitioner.runtime.runner import Runner
from partitioner.shapes.typed import TypedGraph

# What accelerators commonly compute in, in place of these types.
_RANGES: dict[int, tuple[float, Rejection]] = {
    TensorProto.FLOAT: (float(np.finfo(np.float16).max), Rejection.OVERFLOWS),
    TensorProto.DOUBLE: (float(np.finfo(np.float16).max), Rejection.OVERFLOWS),
    TensorProto.INT64: (float(np.iinfo(np.int32).max), Rejection.NARROWED),
    TensorProto.UINT64: (float(np.iinfo(np.int32).max), Rejection.NARROWED),
}
_LARGEST_GAUGED_WEIGHT = 1 << 20


class Damage:
    def __init__(
        self,
        typed: TypedGraph,
        support: Support,
        examiner: Examiner,
        number: int,
        limits: Mapping[str, Limits],
        is_optimised: bool,
    ) -> None:
        """`limits` are those of the outputs."""
        self.number, self.is_optimised, self.trials = number, is_optimised, 0
        self.graph, self._support, self._limits = typed.graph, support, limits
        self._feeds, self._backend = examiner.samples[number], examiner.backend
        self._trace = Trace(
            Stretches(typed.graph, self._backend, typed.choice, typed.choice), self._feeds, number
        )
        self._judge = Judge(typed.graph, self._trace.__getitem__)
        self._excerpts = {device: Excerpts(support, device) for device in support.profile.compilers}
        self._known: dict[tuple[str, tuple[int, ...]], float] = {}

    def burden(self, device: str, nodes: Iterable[int]) -> float:
        """Return the outputs' worst burden when these nodes run on the device, and all others on the CPU."""
        key = device, tuple(self._excerpts[device].prepared(nodes))
        if key not in self._known:
            self.trials += 1
            try:
                self._known[key] = self._burden_of(self._on_device(*key))
            except LoadError:
                self._known[key] = 0  # they compile only among others, and will be blamed with those
            except RunError:
                self._known[key] = RUINED
        return self._known[key]

    def _on_device(self, device: str, nodes: tuple[int, ...]) -> Values:
        excerpt = Graph(self._excerpts[device].model(nodes))
        feeds = self._feeds | self._trace.get(excerpt.inputs)
        backend = self._support.profile.compilers[device].backend(self.is_optimised)
        return Runner(excerpt, backend).run(feeds, self.number)

    def _burden_of(self, made: Values) -> float:
        right = self._trace.get(made)
        wrong = {name: value for name, value in made.items() if not is_identical(value, right[name])}
        got, ref = with_replaced(self._trace, wrong, self._limits)
        marks = (
            Mark(
                self._judge.measure(name, got[name], ref[name], self._limits[name], is_output=True),
                self._limits[name],
            )
            for name in got
        )
        return max((mark.burden for mark in marks), default=0)

    def suspects(self, nodes: Iterable[int]) -> dict[int, Rejection]:
        """Return those that read or make values beyond float16 or int32, as one run on the CPU shows."""
        graph, types = self.graph, self._support.types
        watched = {
            index: [
                name
                for name in self._values_of(index)
                if types[name].inner is None and types[name].dtype in _RANGES
            ]
            for index in nodes
        }
        names = dict.fromkeys(name for listed in watched.values() for name in listed)
        gauges = {name: (Gauge(name, "ReduceMax"), Gauge(name, "ReduceMin")) for name in names}
        runner = Runner(graph, self._backend, gauges=[gauge for pair in gauges.values() for gauge in pair])
        read = runner.run(self._feeds, self.number)
        found = {}
        for index, listed in watched.items():
            for name in listed:
                (most, reason), (high, low) = _RANGES[types[name].dtype], gauges[name]
                # To a Softmax, one hugely negative mask is as good as another.
                is_mask = graph.nodes[index].op_type == "Softmax"
                if read[high.name].item() > most or (-read[low.name].item() > most and not is_mask):
                    found[index] = reason
        return found

    def _values_of(self, index: int) -> list[str]:
        graph = self.graph
        # A Slice's ends are often the largest integer, which every runtime takes to mean "all".
        read = graph.reads[index][:1] if graph.nodes[index].op_type == "Slice" else graph.reads[index]
        small = (
            name
            for name in read
            if name not in graph.weights or graph.weight_bytes(name) <= _LARGEST_GAUGED_WEIGHT
        )
        return [*small, *graph.writes[index]]
