"""Inside a guilty part, find the first node that adds the error.

Every node is run on the source's values of what it reads, so its error is its own. That is done for a
window of nodes at a time, and the source is stepped forward alongside, which bounds the memory.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from partitioner.common.errors import LoadError, RunError
from partitioner.common.progress import tracked
from partitioner.inputs.arrays import write_pb
from partitioner.metrics.measuring import measure_converted
from partitioner.metrics.precision import adapted_feeds
from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.model.slicing import Slicer
from partitioner.model.storage.writing import lay_out
from partitioner.model.tensors import TensorSpec, Values, least_bytes, spec_of_array
from partitioner.parts.part import Part
from partitioner.runtime.runner import Runner, pin_seeds
from partitioner.shapes.inference import Types, infer_types
from verifier.results.records import Blame
from verifier.running.job import Job
from verifier.running.samples import Sample

WINDOW_TENSORS = 32
WINDOW_BYTES = 1 << 26
REPRODUCER = "reproducer"


class _Side:
    """The source or the part, ready to be sliced. Seeds are pinned first, since slicing renames outputs."""

    def __init__(self, graph: Graph, sample: Sample, inputs: Types | None, fallback: Types) -> None:
        proto = protos.copied(graph.model.proto)
        pin_seeds(proto, sample.seed)
        self.graph = Graph(graph.model.with_proto(proto))
        self.types = infer_types(self.graph, inputs, sample.baseline)
        # Behind a broken node nothing can be inferred, but the source knows what should be there.
        self.types |= {
            n: fallback[n] for n, spec in self.types.items() if not spec.is_typed and n in fallback
        }
        self.slicer = Slicer(self.graph, {name: spec.without_shape() for name, spec in self.types.items()})

    def upto(self, tensors: list[str], given: Container[str]) -> tuple[list[int], list[str]]:
        """Return the nodes that make the tensors from those given, and which of those they read."""
        graph = self.graph
        makers = {graph.producer[name] for name in tensors}
        nodes = sorted(
            makers.union(graph.ancestors([n for index in makers for n in graph.reads[index]], given))
        )
        read = dict.fromkeys(name for index in nodes for name in graph.reads[index])
        return nodes, [
            n
            for n in read
            if n in graph.inputs or (n in given and (n not in graph.weights or n in graph.defaults))
        ]


class _Lead(NamedTuple):
    badness: tuple[int, float]
    tensor: str
    reason: str
    values: Values  # the source's, of the tensor and of what it is made from


class Tracer:
    def __init__(self, job: Job, sample: Sample, part: Part) -> None:
        self._job, self._part, self._baseline, self._boundary = job, part, sample.baseline, sample.ref
        arrays = {name: value for name, value in sample.feeds.items() if isinstance(value, np.ndarray)}
        self._source = _Side(job.source, sample, {name: spec_of_array(a) for name, a in arrays.items()}, {})
        self._ours = _Side(part.graph, sample, None, self._source.types)
        self._known = dict(self._boundary)  # the source's values that are at hand
        graph, source = self._ours.graph, self._source
        # A Constant is a weight: the node that reads it answers for it.
        self._shared = {
            name
            for name, maker in graph.producer.items()
            if name in source.graph.producer and graph.nodes[maker].op_type != "Constant"
            if source.types[name].is_typed and self._ours.types[name].is_typed
        }
        self._given = self._shared | {
            name for name in (*graph.inputs, *graph.defaults) if name in self._known
        }

    def trace(self, blame: Blame, will_not_run: bool, folder: Path | None) -> Blame:
        """Narrow the blame to a node, and write a reproducer into `folder`."""
        graph = self._ours.graph
        scope = graph.ancestors(graph.outputs if will_not_run else [blame.tensor])
        tensors = [name for index in scope for name in graph.writes[index] if name in self._shared]
        windows = [(window, self._ours.upto(window, self._given)[1]) for window in self._windows(tensors)]
        last_use = {
            name: at
            for at, (window, read) in enumerate(windows)
            for name in (*window, *read, *self._source.upto(window, self._given)[1])
        }
        best = None
        for at, (window, read) in tracked(enumerate(windows), "Looking for the node", len(windows)):
            if any(name not in self._known and name not in self._shared for name in read):
                continue  # it reads a boundary tensor that the source does not have
            self._advance_source([*window, *read], last_use)
            for lead in self._leads(window, will_not_run):
                if best is None or (best.badness[0] < 2 and lead.badness > best.badness):
                    best = lead
            if best and best.badness[0] == 2:
                break
            self._known = {
                n: v for n, v in self._known.items() if n in self._boundary or last_use.get(n, 0) > at
            }
        if best is None or (will_not_run and best.badness[0] < 2):
            return blame
        theirs = self._source.graph.nodes[self._source.graph.producer[best.tensor]]
        name = theirs.name or graph.nodes[graph.producer[best.tensor]].name or None
        if folder is not None:
            self._write_reproducer(best, folder / REPRODUCER)
        reproducer = None if folder is None else REPRODUCER
        return replace(
            blame, node=name, tensor=best.tensor, op=theirs.op_type, reason=best.reason, reproducer=reproducer
        )

    def _windows(self, tensors: list[str]) -> Iterator[list[str]]:
        window: list[str] = []
        size = 0
        for name in tensors:
            size += least_bytes(self._source.types[name])
            if window and (len(window) == WINDOW_TENSORS or size > WINDOW_BYTES):
                yield window
                window, size = [], least_bytes(self._source.types[name])
            window.append(name)
        if window:
            yield window

    def _advance_source(self, needed: list[str], wanted_later: Container[str] = ()) -> None:
        source = self._source
        missing = [name for name in dict.fromkeys(needed) if name not in self._known]
        if not missing:
            return
        nodes, read = source.upto(missing, self._known)
        made = (name for index in nodes for name in source.graph.writes[index] if name not in self._known)
        outputs = {name: TensorSpec() for name in made if name in wanted_later or name in missing}
        halves = {name for name in (*outputs, *read) if source.types[name].dtype == TensorProto.FLOAT16}
        model = source.slicer.slice(source.graph.model.name, nodes, read, outputs)
        backend = self._job.backends[self._baseline]
        self._known |= Runner(Graph(model), backend, (), halves).run(self._known)

    def _leads(self, window: list[str], will_not_run: bool) -> Iterator[_Lead]:
        job, part = self._job, self._part
        try:
            outputs = self._run_apart(window)
        except (LoadError, RunError) as error:
            if len(window) > 1:
                yield from (lead for name in window for lead in self._leads([name], will_not_run))
            elif will_not_run or job.choice(part) == self._baseline:
                yield self._lead((2, np.inf), window[0], f"it will not run: {error.cause}")
            return
        for name, value in outputs.items():
            metrics = measure_converted(value, self._known[name], job.limits(name, part))
            if metrics.status != "exact":
                stray = f"on the source's own inputs, it is off by up to {metrics.max_abs_error or 0:.3g}"
                if metrics.status != "fail":
                    reason = f"{stray}: within tolerance, but that grows later"
                elif metrics.passing_atol is not None:
                    reason = f"{stray}, at {metrics.mismatches:,} of {metrics.elements:,} places"
                else:
                    reason = f"on the source's own inputs, {metrics.complaint}"
                yield self._lead((1 + (metrics.status == "fail"), metrics.tolerance_used), name, reason)

    def _lead(self, badness: tuple[int, float], name: str, reason: str) -> _Lead:
        read = [n for side in (self._ours, self._source) for n in side.upto([name], self._given)[1]]
        self._advance_source(read)
        return _Lead(badness, name, reason, {tensor: self._known[tensor] for tensor in (*read, name)})

    def _run_apart(self, window: list[str]) -> Values:
        ours = self._ours
        nodes, read = ours.upto(window, self._given)
        model = ours.slicer.slice(ours.graph.model.name, nodes, read, {})
        # The slice renamed each output that is also one of its inputs.
        pairs = zip(nodes, model.proto.graph.node, strict=True)
        renamed = {
            old: new
            for i, node in pairs
            for old, new in zip(ours.graph.nodes[i].output, node.output, strict=True)
        }
        for name in window:
            model.proto.graph.output.add(name=renamed[name])
        graph = Graph(model)
        halves = {renamed.get(n, n) for n in window if ours.types[n].dtype == TensorProto.FLOAT16}
        halves.update(name for name in read if ours.types[name].dtype == TensorProto.FLOAT16)
        backend = self._job.backends[self._job.choice(self._part)]
        outputs = Runner(graph, backend, (), halves, tests_a_part=True).run(
            adapted_feeds(self._known, graph.inputs)
        )
        return {name: outputs[renamed[name]] for name in window}

    def _write_reproducer(self, lead: _Lead, folder: Path) -> None:
        """Write the node from both sides, with one set of inputs, as ONNX's test data is laid out."""
        data = folder / "test_data_set_0"
        data.mkdir(parents=True)
        inputs = [name for name in lead.values if name != lead.tensor]
        for file, side in (("model.onnx", self._ours), ("source.onnx", self._source)):
            types = {n: side.types.get(n) or self._source.types[n] for n in lead.values}
            types |= {
                n: types[n]._replace(shape=v.shape) for n, v in lead.values.items() if types[n].inner is None
            }
            output = {lead.tensor: types[lead.tensor].map_dims(lambda _: None)}
            model = Slicer(side.graph, types).slice(
                file, side.upto([lead.tensor], self._given)[0], inputs, output
            )
            lay_out(model, file, external=False).write(folder)
        for position, name in enumerate(inputs):
            write_pb(data / f"input_{position}.pb", name, lead.values[name], self._source.types[name])
        write_pb(data / "output_0.pb", lead.tensor, lead.values[lead.tensor], self._source.types[lead.tensor])
