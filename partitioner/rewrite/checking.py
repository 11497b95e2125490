"""Run a rewritten graph beside the one that it came from, and find the rule behind any difference."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from partitioner.common.errors import LoadError, RunError, quoted
from partitioner.common.progress import tracked
from partitioner.common.reasons import Reason
from partitioner.inputs.drawing import draw_samples
from partitioner.inputs.given import GivenSamples
from partitioner.layers.stretches import Stretches, Trace
from partitioner.metrics.limits import Limits
from partitioner.metrics.meaning import Judge
from partitioner.model.storage.scratch import Scratch
from partitioner.model.tensors import Values
from partitioner.rewrite.edits import Edit, Step, apply_edits
from partitioner.rewrite.outcome import Dropped
from partitioner.rewrite.probes import probes_like
from partitioner.runtime.registry import create_backend
from partitioner.runtime.runner import Runner
from partitioner.shapes.typed import TypedGraph

_WATCHED_BYTES = 1 << 24
_NUDGE = 2.0**-21  # a few of float32's last places


class _Case(NamedTuple):
    name: str
    feeds: Values
    expected: Values


class Check:
    """Compares the outputs and, since those can hide much, as many rewritten tensors as fit in memory.

    It judges them as `verify` does with no flags.
    """

    def __init__(self, source: TypedGraph, steps: Sequence[Step], given: GivenSamples | None) -> None:
        graph, self._backend = source.graph, create_backend(source.choice)
        self._source = Stretches(graph, self._backend, source.choice, source.choice)
        self._watched = list(_watched(source, steps))
        compared = [*graph.outputs, *self._watched]
        self._cases = []
        for sample in draw_samples(graph, self._backend, source.input_types, given, self._watched):
            feeds = {name: sample[name] for name in (*graph.inputs, *graph.defaults) if name in sample}
            self._cases.append(_Case("a sample", feeds, {name: sample[name] for name in compared}))
        runner = Runner(graph, self._backend, self._watched)
        for kind, feeds in probes_like(self._cases[0].feeds):
            try:
                self._cases.append(self._settled(_Case(kind, feeds, runner.run(feeds)), runner))
            except RunError:
                continue  # the source does not take such inputs either

    def objection(self, typed: TypedGraph) -> Reason | None:
        runner = Runner(typed.graph, self._backend, [n for n in self._watched if n in typed.graph.producer])
        for case in self._cases:
            try:
                got = runner.run(case.feeds)
            except (LoadError, RunError) as error:
                return Dropped.WILL_NOT_RUN(cause=error.cause)
            if changed := self._differing(case, got):
                return Dropped.CHANGED(names=quoted(changed, 2), inputs=case.name)
        return None

    def culprits(self, steps: Sequence[Step], scratch: Scratch) -> dict[str, Reason]:
        """In the first step that goes wrong, add one rule at a time. Return those that do harm."""
        if self.objection(steps[-1].after) is None:
            return {}
        step = next(step for step in steps if step is steps[-1] or self.objection(step.after))
        found: dict[str, Reason] = {}
        sound: list[Edit] = []
        rules = dict.fromkeys(edit.rule for edit in step.edits)
        for rule in tracked(rules, "Checking each rule", len(rules)):
            edits = [*sound, *(edit for edit in step.edits if edit.rule == rule)]
            if why := self.objection(apply_edits(step.before, edits, scratch).after):
                found[rule] = why
            else:
                sound = edits
        return found

    def _differing(self, case: _Case, got: Values) -> list[str]:
        judge = Judge(self._source.graph, Trace(self._source, case.feeds | case.expected, 0).__getitem__)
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


def _watched(source: TypedGraph, steps: Sequence[Step]) -> Iterator[str]:
    """Each rule's first result comes before any rule's second."""
    graph, costs, room = source.graph, source.costs, _WATCHED_BYTES
    by_rule: dict[str, list[str]] = {}
    for edit in (edit for step in steps for edit in step.edits if edit.nodes):
        by_rule.setdefault(edit.rule, []).extend(edit.outputs)
    for _, name in sorted(pair for names in by_rule.values() for pair in enumerate(names)):
        if name in graph.producer and name not in graph.outputs and costs.crossing(name) <= room:
            room -= costs.crossing(name)
            yield name
