"""Blame a node of a decoder that is compared with its form with, or without, a cache.

The two share no layers that could be run side by side. So their tensors are matched by value, at the first
step that fails, and the culprit is where the matches end.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnx_seam.backends.runner import Runner
from onnx_seam.chain.parts import Part
from onnx_seam.compare.engine import evaluate
from onnx_seam.compare.numerics import power_of
from onnx_seam.compare.runs import Sample
from onnx_seam.compare.thresholds import BETTER_MATCH_DB, SAME_IN_OTHER_FORM_DB
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import SHAPE_OPS
from onnx_seam.graph.tensors import Array, Values, cast_feeds, dtype_of, is_float
from onnx_seam.loop.uncached import TextSizes
from onnx_seam.util.errors import LoadError, RunError
from onnx_seam.util.messages import Kind
from verifier.job.job import Job
from verifier.results import Blame
from verifier.samples.sampler import Sampler
from verifier.samples.tasks import Task
from verifier.verdict.run_results import least_output_db

logger = logging.getLogger(__name__)


class FormBlame(Kind):
    """Why a node is blamed."""

    UNMATCHED = "it is the first whose result is like nothing in the source, which {form}"
    NO_LONGER_MATCHED = "it is the first whose result was the source's at the step before, and is no longer"


class _Step(NamedTuple):
    """One step, with all that the parts were fed."""

    sample: Sample
    feeds: Values
    sizes: TextSizes


def blame_in_other_form(job: Job, sampler: Sampler, task: Task, blame: Blame) -> Blame:
    """Run a task's loop again up to its first failure, and narrow `blame` to a node if the values allow."""
    candidate, least_db, before = job.new_candidate(), float(SAME_IN_OTHER_FORM_DB), None
    for sample in sampler.steps(task):
        step = _Step(sample, sample.feeds | (sample.state.values if sample.state else {}), sampler.text.sizes)
        evaluation = evaluate(job.reference_on(sample.baseline), candidate, [sample], job.setup.tolerances)
        if evaluation.status == "fail":
            blame = replace(blame, step=sample.step)
            try:
                return _narrowed(blame, job, step, before, least_db)
            except (LoadError, RunError) as error:
                logger.info("Cannot name a node: %s", error.cause)
                break
        # Parts in a lower precision are never nearer than this.
        before, least_db = step, min(least_db, least_output_db(evaluation.rows) - BETTER_MATCH_DB)
    return blame


def _narrowed(blame: Blame, job: Job, step: _Step, before: _Step | None, least_db: float) -> Blame:
    """Blame the first node that has stopped matching, or else the first from which no match follows."""
    assert job.setup.uncached is not None
    matches = _matches(job, step, least_db)
    matched = {name for name, is_matched in matches.items() if is_matched}
    nodes = [(part, at) for part in job.parts for at in part.graph.live if at not in part.graph.constant]
    # Whatever a matching tensor is made from is taken to be correct too.
    correct, needed = set(matched), {*job.outputs}
    for graph, at in ((part.graph, at) for part, at in reversed(nodes)):
        for found in (correct, needed) if graph.nodes[at].op_type not in SHAPE_OPS else ():
            found.update(graph.reads[at] if not found.isdisjoint(graph.writes[at]) else ())
    suspects = [
        (part, at) for part, at in nodes if part.graph.writes[at][0] in needed & matches.keys() - correct
    ]
    earlier = _matches(job, before, least_db) if before else {}
    lost = [(part, at) for part, at in suspects if earlier.get(part.graph.writes[at][0])]
    first = (each for each in suspects if _starts_from(correct & matches.keys(), *each))
    for part, at in lost or first:
        node, form = part.graph.nodes[at], "has no cache" if job.setup.uncached.is_source else "has a cache"
        reason = FormBlame.NO_LONGER_MATCHED() if lost else FormBlame.UNMATCHED(form=form)
        tensor = part.graph.writes[at][0]
        return replace(
            blame, part=part.file, node=node.name or None, tensor=tensor, op=node.op_type, reason=reason
        )
    return blame


def _matches(job: Job, step: _Step, least_db: float) -> dict[str, bool]:
    """Tell of each float tensor of the parts whether the source has the same, for the same tokens."""
    sample, values = step.sample, dict(step.feeds)
    are_parts_cached = job.fed_graph is not job.source
    source = _activations(job, job.source, {name: sample.fetch(name) for name in job.source.inputs}, sample)
    source = {name: value for name, value in source.items() if _is_distinctive(value)}
    for part in job.parts:
        values |= _activations(job, part.graph, cast_feeds(values, part.inputs), sample)

    def is_matched(name: str, value: Array) -> bool:
        others = sorted(source, key=lambda other: other != name) if _is_distinctive(value) else ()
        pairs = ((value, source[other]) if are_parts_cached else (source[other], value) for other in others)
        views = (view for cached, whole in pairs for view in _same_tokens(cached, whole, step.sizes))
        return any(power_of(got.astype(ref.dtype), ref).db >= least_db for got, ref in views)

    return {name: is_matched(name, value) for name, value in values.items() if is_float(dtype_of(value))}


def _activations(job: Job, graph: Graph, feeds: Values, sample: Sample) -> Values:
    """Return the inputs of a model, and every tensor that it computes from them."""
    made = (name for index in graph.live if index not in graph.constant for name in graph.writes[index])
    return feeds | Runner(graph, job.backends[sample.baseline], made).run(feeds, sample.seed)


def _is_distinctive(value: object) -> bool:
    """Tell whether a value could match another only by being the same tensor."""
    return (
        isinstance(value, np.ndarray)
        and is_float(dtype_of(value))
        and value.size > 1
        and value.min() < value.max()
    )


def _starts_from(good: set[str], part: Part, index: int) -> bool:
    """Tell whether a node works on a `good` tensor, or looks up a table. Masks are made in too many ways."""
    graph, node = part.graph, part.graph.nodes[index]
    return not good.isdisjoint(graph.reads[index]) or (
        node.op_type == "Gather" and graph.is_constant(node.input[0])
    )


def _same_tokens(cached: Array, uncached: Array, text: TextSizes) -> Iterator[tuple[Array, Array]]:
    """Yield the ways to cut two tensors, of the cached and the uncached form, down to the same tokens."""
    rank = max(cached.ndim, uncached.ndim)
    cached, uncached = (each.reshape((1,) * (rank - each.ndim) + each.shape) for each in (cached, uncached))
    ways = []
    for own, whole in zip(cached.shape, uncached.shape, strict=True):
        times, rest = divmod(whole, text.padded)  # the batch may share an axis with the tokens
        rows = np.arange(whole).reshape(times, -1)[:, : text.length] if times and not rest else None
        options = [(np.arange(own), np.arange(whole))] if own == whole else []
        if rows is not None and own == times * text.new and own != whole:
            options.append((np.arange(own), rows[:, -text.new :].ravel()))
        if rows is not None and times == 1 and own >= text.length and (own, whole) != (text.length,) * 2:
            # A cache of fixed size has its tokens at the start or at the end.
            options += [(np.arange(text.length) + start, rows[0]) for start in {0, own - text.length}]
        if not options:
            return
        ways.append(options)
    for way in itertools.product(*ways):
        own_rows, whole_rows = zip(*way, strict=True)
        yield cached[np.ix_(*own_rows)], uncached[np.ix_(*whole_rows)]
