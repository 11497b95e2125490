"""The search behind `--rewrite`: fold, apply rules and shard; check the result; drop any rule that fails."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache, cached_property

from onnx_seam.chain.manifest import FOLD, TRIP_COUNT, Rewrite
from onnx_seam.data.loader import DataLoader
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Message, counted
from onnx_seam.util.progress import with_progress
from partitioner.opsets.steps import OpsetError
from partitioner.passes.builder import op_name
from partitioner.passes.check import RewriteCheck, quantizers_after_rules
from partitioner.passes.context import RewriteContext
from partitioner.passes.edits import AppliedEdits, Dropped, Edit, apply_edits
from partitioner.passes.folding import fold_inputless, fold_sizes, fold_weights
from partitioner.passes.rules import RULES
from partitioner.passes.selection import (
    DeviceCoverage,
    EditSelector,
    describe_edits,
    final_rules,
    first_step_nodes,
    has_plan_constraints,
)
from partitioner.passes.sharding import SHARD, shard_weights, why_not_sharded
from partitioner.passes.trip_counts import fix_trip_counts
from partitioner.planning.constraints import size_caps
from partitioner.planning.devices.profile import Profile
from partitioner.planning.plan import Plan
from partitioner.planning.planner import make_plan, named_tensors
from partitioner.planning.request import Request

logger = logging.getLogger(__name__)

_FOLDING_ROUNDS = 8  # each may fix sizes that the next can use
_FUSING_RULES = (
    "fuse_layer_norm",
    "fuse_gelu",
    "fuse_hard_swish",
    "fuse_hard_sigmoid",
    "batch_norm_into_conv",
)


@dataclass(frozen=True)
class Attempt:
    """A rewritten graph, the steps that led to it, and the rules that were dropped on the way."""

    typed: TypedGraph
    profile: Profile
    steps: tuple[AppliedEdits, ...] = ()
    dropped: tuple[Rewrite, ...] = ()
    known_coverage: DeviceCoverage | None = None  # kept, as making it may take several compiles

    @cached_property
    def coverage(self) -> DeviceCoverage:
        return self.known_coverage or DeviceCoverage.of(self.typed, self.profile)

    @property
    def edits(self) -> list[Edit]:
        return [edit for step in self.steps for edit in step.edits]

    def after_step(self, step: AppliedEdits, known_coverage: DeviceCoverage | None = None) -> Attempt:
        """Return the attempt after a step, unless the step changed nothing or left nothing to run."""
        if not (step.edits and step.after.graph.live):
            return self
        return replace(self, typed=step.after, steps=(*self.steps, step), known_coverage=known_coverage)

    def with_dropped(self, dropped: Collection[Rewrite]) -> Attempt:
        """Record rules that were not used."""
        return replace(self, dropped=(*self.dropped, *dropped), known_coverage=self.coverage)


class RewriteSearch:
    """Finds the rewrites that fit one graph to a request's devices and size caps."""

    def __init__(self, source: TypedGraph, request: Request) -> None:
        self._quantizing = [device for device in (request.profile or Profile()).devices if device.quantizes]
        profile = self._profile = (request.profile or Profile()).without_quantizing()
        self._source, self._scratch = Attempt(source, profile), Scratch()
        self._folded = cache(self._fold)
        self._caps = size_caps(profile, request.goal)
        self._protected = set(named_tensors(source, request))
        if any(device.pins for device in profile.devices):
            pinned = self._source.coverage.support.pins()
            self._protected.update(name for index in pinned for name in source.graph.writes[index])

    def run(self, given: DataLoader | None) -> Attempt:
        """Rewrite and compare with the source, until every rule that is used passes the check."""
        excluded_rules: dict[str, Message] = {}
        check = None
        for number in with_progress(itertools.count(1), "Rewriting, and checking the result", 0):
            logger.info("rewriting, round %d", number)
            attempt = self.run_unchecked(excluded_rules)
            attempt = self._shard(attempt) if self._caps and SHARD not in excluded_rules else attempt
            failing_rules: dict[str, Message] = {}
            if attempt.steps:
                logger.info("checking against the source: %s", describe_edits(attempt.edits))
                source = self._source.typed
                if check is None or check.quantizers != quantizers_after_rules(source, attempt.steps):
                    check = RewriteCheck(source, attempt.steps, given)
                failing_rules = check.failing_rules(attempt.steps, self._scratch)
            if SHARD in failing_rules and self._profile.fallback.name in self._caps:
                raise SeamError(
                    f"the weights that are over the cap cannot be sharded: {failing_rules[SHARD]}",
                    "Raise the cap, or quantise the model.",
                )
            for rule, why in failing_rules.items():
                logger.info("dropped %s: %s", rule, why)
            if not failing_rules:
                break
            excluded_rules |= failing_rules
        logger.info("kept %s", describe_edits(attempt.edits))
        return attempt.with_dropped([_dropped_record(rule, why) for rule, why in excluded_rules.items()])

    def run_unchecked(self, excluded_rules: Collection[str] = ()) -> Attempt:
        """Fold, and apply the rules that suit the devices, without checking the result."""
        attempt = self._source if FOLD in excluded_rules else self._folded(TRIP_COUNT not in excluded_rules)
        attempt = self._fuse(attempt, excluded_rules) if self._quantizing else attempt
        if attempt.coverage.priority(attempt.typed.graph.live) == 0:
            return attempt
        attempt = self._apply_rule_pairs(self._apply_rules(attempt, excluded_rules), excluded_rules)
        inputless_nodes = [] if FOLD in excluded_rules else attempt.coverage.inputless_nodes()
        return self._apply(
            attempt, fold_inputless(attempt.typed, inputless_nodes, self._protected, self._scratch)
        )

    def why_not_sharded(self, nodes: Collection[int], cap: int) -> Message | None:
        """Say why none of the source's nodes can be sharded to fit the cap. None if one can."""
        return why_not_sharded(RewriteContext(self._source.typed, self._protected, self._scratch), nodes, cap)

    def _apply(self, attempt: Attempt, edits: list[Edit]) -> Attempt:
        return attempt.after_step(apply_edits(attempt.typed, edits, self._scratch))

    def _fold(self, counts_trips: bool) -> Attempt:
        """Fold the source until nothing more folds."""
        attempt, kept, scratch = self._source, self._protected, self._scratch
        cap = min(self._caps.values(), default=math.inf)
        may_need_sizes = self._profile.compilers or any(d.static_shapes for d in self._profile.devices)
        for _ in range(_FOLDING_ROUNDS):
            before = attempt
            attempt = self._apply(attempt, fold_sizes(attempt.typed, kept, scratch))
            attempt = self._apply(attempt, fold_weights(attempt.typed, kept, scratch, cap))
            if counts_trips and may_need_sizes and "Loop" in attempt.typed.graph.op_types:
                attempt = self._apply(attempt, fix_trip_counts(RewriteContext(attempt.typed, kept, scratch)))
            if attempt is before:
                break
            logger.info("folding left %s", counted(len(attempt.typed.graph.live), "node"))
        return attempt

    def _fuse(self, before: Attempt, excluded_rules: Collection[str]) -> Attempt:
        """Make one op of each norm or activation that is spelt out, so that its inner steps are not rounded.

        The later rules take it apart again if the device refuses it.
        """
        context, graph = RewriteContext(before.typed, self._protected, self._scratch), before.typed.graph
        device, edits, taken = self._quantizing[0], list[Edit](), set(context.protected_nodes)
        for rule in (
            rule for rule in RULES if rule.name in _FUSING_RULES and rule.name not in excluded_rules
        ):
            for index in (index for index, node in context.nodes.items() if rule.is_tried_at(op_name(node))):
                edit = rule.safe_edit_at(context, index)
                if edit is None or edit.opset > (device.max_opset or edit.opset):
                    continue
                replaced = edit.replaced(graph)
                if all(device.lists(node.op_type) for node in edit.nodes) and taken.isdisjoint(replaced):
                    edits.append(edit)
                    taken.update(replaced)
        try:
            return self._apply(before, edits)
        except OpsetError:
            return self._apply(before, [edit for edit in edits if edit.opset <= context.opset])

    def _selector(
        self, attempt: Attempt, excluded_rules: Collection[str], among: Collection[int] | None = None
    ) -> EditSelector:
        context = RewriteContext(attempt.typed, self._protected, self._scratch)
        return EditSelector(context, attempt.coverage, excluded_rules, among)

    def _apply_rules(self, before: Attempt, excluded_rules: Collection[str]) -> Attempt:
        """Apply the selected edits unless the plan gets worse, and record the rules that were dropped."""
        graph, selector = before.typed.graph, self._selector(before, excluded_rules)
        selection = selector.select()
        rejected = list(selector.rejected_edits(selection))
        after = before.after_step(selection.step, selection.coverage)
        if after is not before and self._is_worse(after.typed, before.typed):
            after = before
            rejected += [(edit, Dropped.WORSE_PLAN()) for edit in selection.step.edits]
        records: dict[tuple[str, str], Rewrite] = {}
        for edit, why in rejected:
            record = records.setdefault((edit.rule, str(why)), _dropped_record(edit.rule, why))
            record.replaced.extend(map(graph.label, edit.replaced(graph)))
        for record in records.values():
            logger.info(
                "dropped %s on %s: %s", record.rule, counted(len(record.replaced), "node"), record.reason
            )
        return after.with_dropped(records.values())

    def _apply_rule_pairs(self, before: Attempt, excluded_rules: Collection[str]) -> Attempt:
        """Apply two rules in a row to nodes that no single one moves, as a Conv may break two limits.

        The first is applied untried, and kept only where the second takes the result to an earlier device.
        """
        graph = before.typed.graph
        settled = {label for record in before.dropped for label in record.replaced}
        nodes = [index for index in first_step_nodes(before.coverage) if graph.label(index) not in settled]
        if not nodes:
            return before
        steps = self._selector(before, {*excluded_rules, *final_rules()}, nodes).first_steps()
        while steps:
            logger.info("trying a second rule after %s", describe_edits(steps))
            halfway = self._apply(before, list(steps))
            added = {index for edit in steps for index in edit.added(halfway.typed.graph)}
            selection = self._selector(halfway, excluded_rules, added).select()
            after = halfway.after_step(selection.step, selection.coverage)
            helped = {
                edit: old
                for edit, old in steps.items()
                if after.coverage.priority(edit.added(after.typed.graph)) < old
            }
            if len(helped) == len(steps):
                has_more_parts = after.coverage.parts > before.coverage.parts_to_keep
                return before if has_more_parts or self._is_worse(after.typed, before.typed) else after
            steps = helped
        return before

    def _shard(self, before: Attempt) -> Attempt:
        """Shard the weights that are over a size cap.

        Shard for a device's cap only if it takes the shards. Otherwise shard for the device that does.
        """
        graph, context = before.typed.graph, RewriteContext(before.typed, self._protected, self._scratch)
        caps = [*(self._caps.get(name, math.inf) for name in before.coverage.devices), math.inf]
        wanted = {index: caps[before.coverage.priority([index])] for index in graph.live}
        while True:
            edits = shard_weights(context, wanted)
            logger.info("sharding the weights of %s", counted(len(edits), "node"))
            after = self._apply(before, edits)
            found = {graph.producer[e.outputs[0]]: caps[after.coverage.edit_priority(e)] for e in edits}
            larger = {index: cap for index, cap in found.items() if cap > wanted[index]}
            if not larger:
                return after
            wanted |= larger

    def _is_worse(self, after: TypedGraph, before: TypedGraph) -> bool:
        """Tell whether a rewrite makes the real plan worse under min_island, max_parts or times.

        The count of islands that selected the edits ignores those limits.
        """
        if not has_plan_constraints(self._profile):
            return False
        old, new = self._plan(before), self._plan(after)
        if old is None or new is None:
            return old is not None
        was, now = self._acceleration_by_node(before, old), self._acceleration_by_node(after, new)
        graph, costs = before.graph, before.costs
        gain = sum(costs.compute(graph.producer[n]) * (now[n] - was[n]) for n in was.keys() & now.keys())
        # A plan that leaves all the work to the last device has few parts, and is no standard to meet.
        return gain < 0 or (len(new.placements) > len(old.placements) and any(was.values()))

    def _plan(self, typed: TypedGraph) -> Plan | None:
        try:
            return make_plan(typed, Request(profile=self._profile))
        except SeamError:
            return None

    def _acceleration_by_node(self, typed: TypedGraph, plan: Plan) -> dict[str, bool]:
        """Say for each node, by its first output, whether it is on a device before the last."""
        graph, last = typed.graph, self._profile.fallback.name
        placed = ((index, part.device) for part in plan.placements for index in part.nodes)
        return {graph.writes[at][0]: device != last for at, device in placed if at not in graph.constant}


def _dropped_record(rule: str, why: Message) -> Rewrite:
    """Return the manifest's record of a rule that was not used."""
    return Rewrite(rule, [], [], [], {}, applied=False, reason=why)
