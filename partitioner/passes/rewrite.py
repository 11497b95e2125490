"""`--rewrite` as a stage of a split, and the advice to use it. onnxscript is imported only on use."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from onnx_seam.chain.manifest import FOLD, RAISE_OPSET, Rewrite
from onnx_seam.graph.protos import opset_of
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import SeamError
from onnx_seam.util.imports import import_extra
from onnx_seam.util.messages import Kind, Message, counted, quoted
from partitioner.passes.edits import RewriteReport
from partitioner.planning.plan import Plan
from partitioner.planning.request import Request
from partitioner.planning.strategies.assignment import OverCapError

if TYPE_CHECKING:
    from onnx_seam.data.loader import DataLoader


logger = logging.getLogger(__name__)


class RewriteMessage(Kind):
    """The notes and warnings of `--rewrite`."""

    NOTHING_REWRITTEN = "Nothing was rewritten."
    FOLDED = "Folded {nodes} into constants."
    RULES_USED = "Rewrote with {listed}."
    OPSET_RAISED = "Raised the opset from {old} to {new}."
    RULES_DROPPED = "Did not use {listed}: {reason}."
    PART_WITHOUT_INPUTS = "a part has no inputs: what {listed} makes is too large to store, or will not fold"
    # Advice, from `inspect`.
    WOULD_SAVE_PARTS = "with --rewrite: {parts} parts to {fewer}"
    EXTRA_MAY_SAVE_PARTS = "--rewrite, from the 'optimize' extra, may save parts"


def rewrite_to_fit(
    typed: TypedGraph, request: Request, given: DataLoader | None
) -> tuple[TypedGraph, RewriteReport]:
    """Return an equivalent graph that suits the devices and the size caps better, and what was done."""
    import_extra("onnxscript", "optimize")
    from partitioner.passes.search import RewriteSearch

    attempt = RewriteSearch(typed, request).run(given)
    applied = _with_one_fold([record for step in attempt.steps for record in step.records], attempt.typed)
    notes = [*_applied_notes(applied, typed, attempt.typed)]
    notes += _dropped_notes(attempt.dropped, {record.rule for record in applied})
    warnings = []
    if inputless_nodes := attempt.coverage.inputless_nodes() if attempt.profile.accelerators else []:
        labels = list(map(attempt.typed.graph.label, inputless_nodes))
        warnings.append(RewriteMessage.PART_WITHOUT_INPUTS(nodes=labels, listed=quoted(labels)))
    return attempt.typed, RewriteReport([*applied, *attempt.dropped], notes, warnings)


def rewrite_advice(typed: TypedGraph, request: Request, plan: Plan) -> list[Message]:
    """Say what `--rewrite` would gain. Like the advice on ops, it leaves size caps and times aside."""
    if plan.support is None or not plan.fallbacks or len(plan.placements) == 1:
        return []
    if plan.support.profile.compilers:  # to find out would take several compiles of the whole model
        return []
    if find_spec("onnxscript") is None:
        return [RewriteMessage.EXTRA_MAY_SAVE_PARTS()]
    from partitioner.passes.search import RewriteSearch
    from partitioner.passes.selection import DeviceCoverage

    logger.info("trying the rewrite rules, to say what --rewrite would gain")
    try:
        now = DeviceCoverage(plan.support).parts
        then = RewriteSearch(typed, request).run_unchecked().coverage.parts
    except SeamError:  # the plan is made, and must not fail for the sake of advice
        return []
    return [RewriteMessage.WOULD_SAVE_PARTS(parts=now, fewer=then)] if then < now else []


@contextmanager
def advising_on_shards(typed: TypedGraph, request: Request, *, is_rewritten: bool) -> Iterator[None]:
    """When a node is over a cap, say that `--rewrite` would shard it, or why it does not."""
    try:
        yield
    except OverCapError as error:
        if find_spec("onnxscript") is None:
            advice = "--rewrite, from the 'optimize' extra, can shard a Gather, MatMul, Gemm or Conv."
        else:
            from partitioner.passes.search import RewriteSearch

            why = RewriteSearch(typed, request).why_not_sharded(error.nodes, error.cap)
            if why is None:
                advice = "" if is_rewritten else "Or add --rewrite, which shards the weight."
            else:
                advice = f"--rewrite cannot shard it: {why}."
        raise SeamError(error.cause, f"{error.remedy}\n{advice}") from error


def _opset(typed: TypedGraph) -> int:
    return opset_of(typed.graph.model.proto)


def _with_one_fold(records: list[Rewrite], result: TypedGraph) -> list[Rewrite]:
    """Join the records of folding into one.

    Folding goes in rounds, which mean nothing to a reader.
    """
    folds = [record for record in records if record.rule == FOLD]
    if not folds:
        return records
    replaced = [label for record in folds for label in record.replaced]
    outputs = [name for record in folds for name in record.outputs if name in result.graph.weights]
    return [Rewrite(FOLD, replaced, [], outputs, {}), *(record for record in records if record.rule != FOLD)]


def _dropped_notes(dropped: Iterable[Rewrite], used: set[str]) -> Iterator[Message]:
    """Say which rules were dropped, in one note for each reason."""
    by_reason: dict[str | None, list[Rewrite]] = {}
    for record in dropped:
        by_reason.setdefault(record.reason, []).append(record)

    def named(record: Rewrite) -> str:
        where = f" on {counted(len(record.replaced), 'other node')}" if record.rule in used else ""
        return record.rule + where

    for reason, records in by_reason.items():
        rules, listed = [record.rule for record in records], ", ".join(map(named, records))
        yield RewriteMessage.RULES_DROPPED(rules=rules, listed=listed, reason=reason)


def _applied_notes(records: list[Rewrite], before: TypedGraph, after: TypedGraph) -> Iterator[Message]:
    """Say what was folded, which rules were used, and how far the opset rose."""
    uses = Counter(record.rule for record in records if record.rule not in (FOLD, RAISE_OPSET))
    if not records:
        yield RewriteMessage.NOTHING_REWRITTEN()
    for record in records:
        if record.rule == FOLD:
            yield RewriteMessage.FOLDED(nodes=counted(len(record.replaced), "node"))
    if uses:
        listed = ", ".join(f"{rule} ({count})" for rule, count in uses.most_common())
        yield RewriteMessage.RULES_USED(uses=dict(uses), listed=listed)
    if _opset(after) > _opset(before):
        yield RewriteMessage.OPSET_RAISED(old=_opset(before), new=_opset(after))
