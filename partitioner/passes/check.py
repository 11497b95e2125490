"""Run a rewritten graph beside the one that it came from, and find the rule behind any difference."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onnx_seam.backends.registry import create_backend
from onnx_seam.backends.runner import Runner
from onnx_seam.chain.subgraphs import ActivationCache, SubgraphRunner
from onnx_seam.compare.comparator import TensorComparator
from onnx_seam.compare.edge_cases import probes_like
from onnx_seam.compare.tolerances import Limits
from onnx_seam.data.loader import DataLoader, run_on_samples
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.graph.tensors import Values
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import LoadError, RunError
from onnx_seam.util.messages import Message, quoted
from onnx_seam.util.progress import with_progress
from partitioner.passes.edits import AppliedEdits, Dropped, Edit, apply_edits

_WATCHED_BYTES = 1 << 24
_NUDGE = 2.0**-21  # a few of float32's last places


class _Case(NamedTuple):
    name: str
    feeds: Values
    expected: Values


class RewriteCheck:
    """Compares the outputs and, since those can hide much, as many rewritten tensors as fit in memory.

    It judges them as `verify` does with no flags.
    """

    def __init__(self, source: TypedGraph, steps: Sequence[AppliedEdits], given: DataLoader | None) -> None:
        graph, self._backend = source.graph, create_backend(source.choice)
        self._source = SubgraphRunner(graph, self._backend, source.choice, source.choice)
        self._watched = list(_watched(source, steps))
        compared = [*graph.outputs, *self._watched]
        self._cases = []
        for sample in run_on_samples(graph, self._backend, source.input_types, given, self._watched):
            feeds = {name: sample[name] for name in (*graph.inputs, *graph.defaults) if name in sample}
            self._cases.append(_Case("a sample", feeds, {name: sample[name] for name in compared}))
        runner = Runner(graph, self._backend, self._watched)
        for kind, feeds in probes_like(self._cases[0].feeds):
            try:
                self._cases.append(self._settled(_Case(kind, feeds, runner.run(feeds)), runner))
            except RunError:
                continue  # the source does not take such inputs either

    def objection(self, typed: TypedGraph) -> Message | None:
        runner = Runner(typed.graph, self._backend, [n for n in self._watched if n in typed.graph.producer])
        for case in self._cases:
            try:
                got = runner.run(case.feeds)
            except (LoadError, RunError) as error:
                return Dropped.WILL_NOT_RUN(cause=error.cause)
            if changed := self._differing(case, got):
                return Dropped.CHANGED(names=quoted(changed, 2), inputs=case.name)
        return None

    def culprits(self, steps: Sequence[AppliedEdits], scratch: Scratch) -> dict[str, Message]:
        """In the first step that goes wrong, add one rule at a time. Return those that do harm."""
        if self.objection(steps[-1].after) is None:
            return {}
        step = next(step for step in steps if step is steps[-1] or self.objection(step.after))
        found: dict[str, Message] = {}
        sound: list[Edit] = []
        rules = dict.fromkeys(edit.rule for edit in step.edits)
        for rule in with_progress(rules, "Checking each rule", len(rules)):
            edits = [*sound, *(edit for edit in step.edits if edit.rule == rule)]
            if why := self.objection(apply_edits(step.before, edits, scratch).after):
                found[rule] = why
            else:
                sound = edits
        return found

    def _differing(self, case: _Case, got: Values) -> list[str]:
        judge = TensorComparator(
            self._source.graph, ActivationCache(self._source, case.feeds | case.expected, 0).__getitem__
        )
        pairs = ((name, got[name], value) for name, value in case.expected.items() if name in got)
        return [n for n, ours, theirs in pairs if judge.measure(n, ours, theirs, Limits()).status == "fail"]

    def _settled(self, probe: _Case, source: Runner) -> _Case:
        """Leave out the values that the source's own rounding decides.

        A norm of a constant row divides rounding error by a tiny epsilon. No other form gives the same noise.
        """
        random = np.random.default_rng(0)
        nudged = {
            name: (value * (1 + _NUDGE * random.uniform(-1, 1, value.shape))).astype(value.dtype)
            for name, value in probe.feeds.items()
            if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.ndim and value.any()
        }
        unsettled = self._differing(probe, source.run(probe.feeds | nudged)) if nudged else []
        return probe._replace(expected={n: v for n, v in probe.expected.items() if n not in unsettled})


def _watched(source: TypedGraph, steps: Sequence[AppliedEdits]) -> Iterator[str]:
    """Each rule's first result comes before any rule's second."""
    graph, costs, room = source.graph, source.costs, _WATCHED_BYTES
    by_rule: dict[str, list[str]] = {}
    for edit in (edit for step in steps for edit in step.edits if edit.nodes):
        by_rule.setdefault(edit.rule, []).extend(edit.outputs)
    for _, name in sorted(pair for names in by_rule.values() for pair in enumerate(names)):
        if name in graph.producer and name not in graph.outputs and costs.crossing(name) <= room:
            room -= costs.crossing(name)
            yield name
