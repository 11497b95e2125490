"""Check that a pass keeps a model's values, and find the rewrite rule behind any difference.

A pass is evaluated as `verify` would with no flags, on the usual samples and on edge cases.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from onnx_seam.chain.manifest import FALLBACK_DEVICE
from onnx_seam.chain.parts import Part
from onnx_seam.compare.comparator import TensorComparator
from onnx_seam.compare.engine import evaluate
from onnx_seam.compare.evaluation import Evaluation
from onnx_seam.compare.metrics import TensorMetrics
from onnx_seam.compare.runs import Candidate, Reference, Runtime, Sample, without_inner_shapes
from onnx_seam.compare.thresholds import CHECK_PERTURBATION, MAX_NOISE_ON_ZEROS, NOISE_FLOOR_MARGIN
from onnx_seam.compare.tolerances import DEFAULTS, Limits
from onnx_seam.data.loader import DataLoader
from onnx_seam.data.sample_runs import draw_samples
from onnx_seam.graph.ops import QUANTIZE
from onnx_seam.graph.slicing import Slicer
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.graph.tensors import Array, Value, Values, dtype_of, is_float
from onnx_seam.sensitivity.delta_debug import first_failure
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import RunError
from onnx_seam.util.messages import Message, quoted
from onnx_seam.util.progress import with_progress
from onnx_seam.util.threads import in_threads
from partitioner.passes.continuity import NORMS, is_round_trip
from partitioner.passes.edits import AppliedEdits, Dropped, Edit, apply_edits

logger = logging.getLogger(__name__)
USUAL = "a sample"  # how a message names one that is no edge case
_COMPARED_BYTES = 1 << 24  # of rewritten tensors
_ROW_VALUES = np.array([1, -2, 0.5, 4])  # exact in every float type, and so is a sum of copies of one
_LONGEST_SETTING = 8  # values; a float input with no more is taken for a scale or the like


class RewriteCheck:
    """Evaluates rewritten graphs against the one that they came from.

    The outputs can hide much, so it also compares as many rewritten tensors as fit in memory.

    A last bit may move a quantiser by a step, which later layers spread far beyond float32's tolerance. So
    the `quantizers` after a rule are compared by their inputs, and what follows them gets the source's steps.
    """

    def __init__(self, source: TypedGraph, steps: Sequence[AppliedEdits], given: DataLoader | None) -> None:
        self.quantizers = quantizers_after_rules(source, steps)
        self._inner = [*_rewritten_tensors(source, steps), *self.quantizers.values()]
        runtime = Runtime.for_comparing(source.graph, source.choice)
        whole = as_one_part(source, [*self._inner, *self.quantizers])
        reference = Reference(without_inner_shapes(source.graph.model), runtime, [whole])
        runs = enumerate(
            draw_samples(reference.runner, source.choice, source.input_types, given, with_edge_cases=True)
        )
        usual = [reference.sample(number, 0, reference.graph.feeds_of(run), run) for number, run in runs]
        self._reference = reference
        samples = [
            *((USUAL, sample) for sample in usual),
            *edge_cases(reference, usual[0].feeds, partial(reference.run, 0)),
        ]
        self._forced = [
            (
                kind,
                replace(sample, feeds=sample.feeds | {name: sample.fetch(name) for name in self.quantizers}),
            )
            for kind, sample in samples
        ]
        reference.release()  # the samples hold all that is compared

    def failure(self, typed: TypedGraph) -> Message | None:
        """Return why a rewritten graph does not compute the source, if it does not."""
        reference, inner = self._reference, [name for name in self._inner if name in typed.graph.producer]
        forced = Candidate(reference, [as_one_part(typed, inner, given=self.quantizers)])
        return first_mismatch(reference, forced, self._forced)

    def failing_rules(self, steps: Sequence[AppliedEdits], scratch: Scratch) -> dict[str, Message]:
        """Return the rules that change values: in the first step that goes wrong, add one rule at a time."""
        if self.failure(steps[-1].after) is None:
            return {}
        step = steps[first_failure(steps, lambda some: self.failure(some[-1].after) is not None) - 1]
        found: dict[str, Message] = {}
        passing: list[Edit] = []
        rules = dict.fromkeys(edit.rule for edit in step.edits)
        for rule in with_progress(rules, "Checking each rule", len(rules)):
            edits = [*passing, *(edit for edit in step.edits if edit.rule == rule)]
            why = self.failure(apply_edits(step.before, edits, scratch).after)
            logger.info("%s: %s", rule, why or "it keeps the values")
            if why:
                found[rule] = why
            else:
                passing = edits
        return found


def quantizers_after_rules(source: TypedGraph, steps: Sequence[AppliedEdits]) -> dict[str, str]:
    """Return the first quantisers that changed last bits reach, as the input of each by its output."""
    graph, found = steps[-1].after.graph, {}
    changed = (name for step in steps for edit in step.edits if not edit.is_exact for name in edit.outputs)
    pending, seen = list(changed) if QUANTIZE in graph.op_types else [], set[int]()
    for name in pending:
        for index in sorted(set(graph.readers.get(name, ())) - seen):
            seen.add(index)
            node = graph.nodes[index]
            if is_round_trip(graph, node) and {node.input[0], node.output[0]} <= source.graph.producer.keys():
                found[node.output[0]] = node.input[0]
            else:
                pending += graph.writes[index]
    return found


def as_one_part(
    typed: TypedGraph, inner: Iterable[str], *, given: Collection[str] = (), with_shapes: bool = False
) -> Part:
    """Return a whole graph as a part that also gives out some inner tensors, and is `given` others."""
    graph = typed.graph
    outputs = {name: typed.output_type(name) for name in (*graph.outputs, *inner)}
    outputs = outputs if with_shapes else {name: spec.without_shape() for name, spec in outputs.items()}
    file, nodes = graph.model.name, graph.ancestors(outputs, given)
    return Part(
        file, FALLBACK_DEVICE, Slicer(graph, typed.types).slice(file, nodes, [*graph.inputs, *given], outputs)
    )


def first_mismatch(
    reference: Reference, candidate: Candidate, samples: Iterable[tuple[str, Sample]]
) -> Message | None:
    """Evaluate named samples, and say what goes wrong on the first that fails."""

    def checked(named: tuple[str, Sample]) -> Message | None:
        return mismatch(evaluate(reference, candidate, [named[1]], DEFAULTS), named[0])

    return next(filter(None, in_threads(checked, samples, reference.runtime.choice.concurrent_runs)), None)


def mismatch(evaluation: Evaluation, inputs: str) -> Message | None:
    """Return the reason for dropping a pass's result, if its evaluation on these inputs failed."""
    for problem in evaluation.problems.values():
        return Dropped.WILL_NOT_RUN(cause=problem.reason.facts.get("cause", problem.reason))
    if evaluation.passed:
        return None
    return Dropped.CHANGED(names=quoted(evaluation.failing_tensors, 2), inputs=inputs)


def edge_cases(
    reference: Reference, feeds: Values, run: Callable[[Values], Sample]
) -> Iterator[tuple[str, Sample]]:
    """Yield named samples that noise never gives, and on which a lost epsilon shows.

    Only the float data of `feeds` is replaced. Indices and sizes stay, or the model might not run.
    """
    fillers: dict[str, Callable[[Array], Array]] = {"zeros": np.zeros_like, "constant rows": _constant_rows}
    for kind, fill in fillers.items() if any(map(_is_data, feeds.values())) else ():
        filled = {name: fill(value) if _is_data(value) else value for name, value in feeds.items()}
        try:
            sample = _with_unstable_marked(reference, filled, run)
        except RunError:
            continue  # the reference does not take such inputs either
        yield kind, sample


def _with_unstable_marked(reference: Reference, feeds: Values, run: Callable[[Values], Sample]) -> Sample:
    """Make a sample, and mark the tensors whose values the reference's own rounding decides.

    A norm of a constant row divides rounding error by a tiny epsilon. No other graph gives the same noise.
    """
    sample, random = run(feeds), np.random.default_rng(0)
    comparator = TensorComparator(reference.graph, sample.fetch, sample.baseline.custom_ops)

    def noise(value: Array) -> Array:
        return CHECK_PERTURBATION * random.uniform(-1, 1, value.shape)

    def moved_by(changed: Values) -> dict[str, TensorMetrics]:
        """Return the tensors that fail their limits once the reference gets these inputs instead."""
        typed = {name: value.astype(feeds[name].dtype) for name, value in changed.items()}
        again = run(feeds | typed).ref if typed else {}
        names = again.keys() - feeds.keys()
        measured = {name: comparator.measure(name, again[name], sample.ref[name], Limits()) for name in names}
        return {name: metrics for name, metrics in measured.items() if metrics.status == "fail"}

    floats = {n: v for n, v in feeds.items() if isinstance(v, np.ndarray) and v.dtype.kind == "f" and v.ndim}
    unstable = moved_by({name: value * (1 + noise(value)) for name, value in floats.items() if value.any()})
    # Zeros have no last bits, so they get a little noise. A jump, as in a Sign, is no rounding.
    near_zero = moved_by(
        {name: noise(value) for name, value in floats.items() if _is_data(value) and not value.any()}
    )
    errors = {name: metrics.max_abs_error or math.inf for name, metrics in near_zero.items()}
    atols = {name: NOISE_FLOOR_MARGIN * error for name, error in errors.items() if error < MAX_NOISE_ON_ZEROS}
    # Norms in a row amplify it without bound, as each is given a constant plane.
    graph = reference.graph
    for name in errors.keys() - atols.keys():
        ops = (graph.op_types[index] for index in graph.ancestors([name]))
        if sum(op in NORMS or op == "Sqrt" for op in ops) > 1:
            atols[name] = math.inf
    # Not even the shape and finiteness of these hold still.
    arbitrary = {
        name
        for name, metrics in unstable.items()
        if metrics.is_incomparable or not is_float(dtype_of(sample.ref[name]))
    }
    ref = {name: value for name, value in sample.ref.items() if name not in arbitrary}
    return replace(sample, ref=ref, noise_atols=atols | dict.fromkeys(unstable, math.inf))


def _is_data(value: Value) -> bool:
    """Tell float data from a scalar or a short vector, which is more likely a setting, such as a scale."""
    return is_float(dtype_of(value)) and (value.ndim > 1 or value.size > _LONGEST_SETTING)


def _constant_rows(like: Array) -> Array:
    """Return an array of this type in which each row repeats one value."""
    rows = like.shape[:-1]
    values = np.resize(_ROW_VALUES, math.prod(rows)).reshape(*rows, 1)
    return np.broadcast_to(values, like.shape).astype(like.dtype, order="C")


def _rewritten_tensors(source: TypedGraph, steps: Sequence[AppliedEdits]) -> Iterator[str]:
    """Choose the inner tensors to compare. Each rule's first result comes before any rule's second."""
    graph, costs, room = source.graph, source.costs, _COMPARED_BYTES
    by_rule: dict[str, list[str]] = {}
    for edit in (edit for step in steps for edit in step.edits if edit.nodes):
        by_rule.setdefault(edit.rule, []).extend(edit.outputs)
    for _, name in sorted(pair for names in by_rule.values() for pair in enumerate(names)):
        if name in graph.producer and name not in graph.outputs and costs.transfer_cost(name) <= room:
            room -= costs.transfer_cost(name)
            yield name
