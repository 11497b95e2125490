"""`--rewrite` as a stage of a split, and the advice to use it. onnxscript is imported only on use."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from onnx_seam.chain.manifest import RAISE_OPSET, Rewrite
from onnx_seam.graph.protos import opsets_of
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import SeamError
from onnx_seam.util.imports import import_extra
from onnx_seam.util.messages import counted, quoted
from partitioner.passes.edits import Rewrites
from partitioner.passes.folding import FOLD
from partitioner.passes.selection import Assessment
from partitioner.planning.plan import Plan
from partitioner.planning.request import Request
from partitioner.planning.strategies.assignment import OverCap

if TYPE_CHECKING:
    from onnx_seam.data.loader import DataLoader


_MOST_NODES_TO_ADVISE_ON = 3000  # beyond that, advice would take several seconds


def rewrite_to_fit(
    typed: TypedGraph, request: Request, given: DataLoader | None
) -> tuple[TypedGraph, Rewrites]:
    """Return an equivalent graph that suits the devices and the size caps better, and what was done."""
    import_extra("onnxscript", "optimize")
    from partitioner.passes.search import Search

    attempt = Search(typed, request).checked(given)
    applied = _with_one_fold([record for step in attempt.steps for record in step.records], attempt.typed)
    notes = [*_summary(applied, typed, attempt.typed)]
    notes += _not_used(attempt.dropped, {record.rule for record in applied})
    warnings = []
    if stranded := attempt.assessment.stranded() if attempt.profile.accelerators else []:
        names = quoted(map(attempt.typed.graph.label, stranded))
        warnings.append(f"a part has no inputs: what {names} makes is too large to store, or will not fold")
    opset, limit = _opset(typed), attempt.profile.max_opset
    if limit is not None and opset > limit:
        warnings.append(f"the model's opset is {opset}, over the max_opset of {limit}, and is not lowered")
    return attempt.typed, Rewrites([*applied, *attempt.dropped], notes, warnings)


def rewrite_advice(typed: TypedGraph, request: Request, plan: Plan) -> Rewrites:
    """Say what `--rewrite` would gain. Like the advice on ops, it leaves size caps and times aside."""
    if plan.support is None or not plan.fallbacks or len(plan.placements) == 1:
        return Rewrites()
    if plan.support.profile.compilers:  # to find out would take several compiles of the whole model
        return Rewrites()
    if find_spec("onnxscript") is None:
        return Rewrites(notes=["--rewrite, from the 'optimize' extra, may save parts"])
    if len(typed.graph.live) > _MOST_NODES_TO_ADVISE_ON:
        return Rewrites(notes=["--rewrite may save parts; add it and --dry-run to see how many"])
    from partitioner.passes.search import Search

    try:
        now, then = Assessment(plan.support).parts, Search(typed, request).fitted().assessment.parts
    except SeamError:  # the split is made, and must not fail for the sake of advice
        return Rewrites()
    return Rewrites(notes=[f"with --rewrite: {now} parts to {then}"] if then < now else [])


@contextmanager
def advised_of_shards(typed: TypedGraph, request: Request, *, is_rewritten: bool) -> Iterator[None]:
    """When a node is over a cap, say that `--rewrite` would shard it, or why it does not."""
    try:
        yield
    except OverCap as error:
        if find_spec("onnxscript") is None:
            advice = "--rewrite, from the 'optimize' extra, can shard a Gather, MatMul, Gemm or Conv."
        else:
            from partitioner.passes.search import Search

            why = Search(typed, request).why_whole(error.nodes, error.cap)
            if why is None:
                advice = "" if is_rewritten else "Or add --rewrite, which shards the weight."
            else:
                advice = f"--rewrite cannot shard it: {why}."
        raise SeamError(error.cause, f"{error.remedy}\n{advice}") from error


def _opset(typed: TypedGraph) -> int:
    return opsets_of(typed.graph.model.proto).get("", 0)


def _with_one_fold(records: list[Rewrite], result: TypedGraph) -> list[Rewrite]:
    """Folding goes in rounds, which mean nothing to a reader."""
    folds = [record for record in records if record.rule == FOLD]
    if not folds:
        return records
    replaced = [label for record in folds for label in record.replaced]
    outputs = [name for record in folds for name in record.outputs if name in result.graph.weights]
    return [Rewrite(FOLD, replaced, [], outputs, {}), *(record for record in records if record.rule != FOLD)]


def _not_used(dropped: Iterable[Rewrite], used: set[str]) -> Iterator[str]:
    """One line for each reason."""
    by_reason: dict[str | None, list[str]] = {}
    for record in dropped:
        where = f" on {counted(len(record.replaced), 'other node')}" if record.rule in used else ""
        by_reason.setdefault(record.reason, []).append(record.rule + where)
    return (f"Did not use {', '.join(rules)}: {reason}." for reason, rules in by_reason.items())


def _summary(records: list[Rewrite], before: TypedGraph, after: TypedGraph) -> Iterator[str]:
    uses = Counter(record.rule for record in records if record.rule not in (FOLD, RAISE_OPSET))
    if not records:
        yield "Nothing was rewritten."
    for record in records:
        if record.rule == FOLD:
            yield f"Folded {counted(len(record.replaced), 'node')} into constants."
    if uses:
        yield f"Rewrote with {', '.join(f'{rule} ({count})' for rule, count in uses.most_common())}."
    if _opset(after) > _opset(before):
        yield f"Raised the opset from {_opset(before)} to {_opset(after)}."
