"""Fold, fit and shard; check the result; and do it again without any rule that fails."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

from onnx_seam.chain.manifest import Rewrite
from onnx_seam.data.loader import DataLoader
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Message
from onnx_seam.util.progress import with_progress
from partitioner.passes.builder import RewriteContext
from partitioner.passes.check import RewriteCheck
from partitioner.passes.edits import AppliedEdits, Dropped, Edit, apply_edits
from partitioner.passes.folding import FOLD, fold_sizes, fold_stranded, fold_weights
from partitioner.passes.selection import Assessment, Chooser, has_limits
from partitioner.passes.sharding import SHARD, shard_weights, why_whole
from partitioner.planning.constraints import size_caps
from partitioner.planning.devices.profile import Profile
from partitioner.planning.plan import Plan
from partitioner.planning.planner import make_plan, named_tensors
from partitioner.planning.request import Request

_FOLDING_ROUNDS = 8  # each may fix sizes that the next can use


@dataclass(frozen=True)
class Attempt:
    """A graph, and the steps that led to it. The devices are asked about it once at most."""

    typed: TypedGraph
    profile: Profile
    steps: tuple[AppliedEdits, ...] = ()
    dropped: tuple[Rewrite, ...] = ()
    known: Assessment | None = None

    @cached_property
    def assessment(self) -> Assessment:
        return self.known or Assessment.of(self.typed, self.profile)

    def then(self, step: AppliedEdits, known: Assessment | None = None) -> Attempt:
        """Go on from a step, unless it changed nothing or left nothing to run."""
        if not (step.edits and step.after.graph.live):
            return self
        return replace(self, typed=step.after, steps=(*self.steps, step), known=known)

    def noting(self, dropped: Collection[Rewrite]) -> Attempt:
        """Record rules that were not used."""
        return replace(self, dropped=(*self.dropped, *dropped), known=self.assessment)


class Search:
    def __init__(self, source: TypedGraph, request: Request) -> None:
        profile = self._profile = request.profile or Profile()
        self._source, self._scratch = Attempt(source, profile), Scratch()
        self._caps = size_caps(profile, request.goal)
        self._protected = set(named_tensors(source, request))
        if any(device.pins for device in profile.devices):
            pinned = self._source.assessment.support.pins()
            self._protected.update(name for index in pinned for name in source.graph.writes[index])

    def checked(self, given: DataLoader | None) -> Attempt:
        banned: dict[str, Message] = {}
        check = None
        for _ in with_progress(itertools.count(), "Rewriting, and checking the result", 0):
            attempt = self.fitted(banned)
            attempt = self._sharded(attempt) if self._caps and SHARD not in banned else attempt
            culprits: dict[str, Message] = {}
            if attempt.steps:
                check = check or RewriteCheck(self._source.typed, attempt.steps, given)
                culprits = check.culprits(attempt.steps, self._scratch)
            if SHARD in culprits and self._profile.fallback.name in self._caps:
                raise SeamError(
                    f"the weights that are over the cap cannot be sharded: {culprits[SHARD]}",
                    "Raise the cap, or quantise the model.",
                )
            if not culprits:
                break
            banned |= culprits
        return attempt.noting([_dropped(rule, why) for rule, why in banned.items()])

    def fitted(self, banned: Collection[str] = ()) -> Attempt:
        """Fit the graph to the devices, without running it."""
        attempt = self._source if FOLD in banned else self._folded
        if attempt.assessment.place(attempt.typed.graph.live) == 0:
            return attempt
        attempt = self._with_rules(attempt, banned)
        stranded = [] if FOLD in banned else attempt.assessment.stranded()
        return self._edited(attempt, fold_stranded(attempt.typed, stranded, self._protected, self._scratch))

    def why_whole(self, nodes: Collection[int], cap: int) -> Message | None:
        """Say why none of the source's nodes can be sharded to fit the cap. None if one can."""
        return why_whole(RewriteContext(self._source.typed, self._protected, self._scratch), nodes, cap)

    def _edited(self, attempt: Attempt, edits: list[Edit]) -> Attempt:
        return attempt.then(apply_edits(attempt.typed, edits, self._scratch))

    @cached_property
    def _folded(self) -> Attempt:
        attempt, kept, scratch = self._source, self._protected, self._scratch
        cap = min(self._caps.values(), default=math.inf)
        for _ in range(_FOLDING_ROUNDS):
            before = attempt
            attempt = self._edited(attempt, fold_sizes(attempt.typed, kept, scratch))
            attempt = self._edited(attempt, fold_weights(attempt.typed, kept, scratch, cap))
            if attempt is before:
                break
        return attempt

    def _with_rules(self, before: Attempt, banned: Collection[str]) -> Attempt:
        graph = before.typed.graph
        chooser = Chooser(
            RewriteContext(before.typed, self._protected, self._scratch), before.assessment, banned
        )
        choice = chooser.choose()
        refusals = list(chooser.refusals(choice))
        after = before.then(choice.step, choice.assessment)
        if after is not before and self._is_worse(after.typed, before.typed):
            after = before
            refusals += [(edit, Dropped.WORSE_PLAN()) for edit in choice.step.edits]
        records: dict[tuple[str, str], Rewrite] = {}
        for edit, why in refusals:
            record = records.setdefault((edit.rule, str(why)), _dropped(edit.rule, why))
            record.replaced.extend(map(graph.label, edit.replaced(graph)))
        return after.noting(records.values())

    def _sharded(self, before: Attempt) -> Attempt:
        """Shard for a device's cap only if it takes the shards. Otherwise shard for the device that does."""
        graph, context = before.typed.graph, RewriteContext(before.typed, self._protected, self._scratch)
        caps = [*(self._caps.get(name, math.inf) for name in before.assessment.devices), math.inf]
        wanted = {index: caps[before.assessment.place([index])] for index in graph.live}
        while True:
            edits = shard_weights(context, wanted)
            after = self._edited(before, edits)
            found = {graph.producer[e.outputs[0]]: caps[after.assessment.place_of(e)] for e in edits}
            larger = {index: cap for index, cap in found.items() if cap > wanted[index]}
            if not larger:
                return after
            wanted |= larger

    def _is_worse(self, after: TypedGraph, before: TypedGraph) -> bool:
        """The count of parts that chose the edits ignores these limits, so here the planner has its say."""
        if not has_limits(self._profile):
            return False
        old, new = self._plan(before), self._plan(after)
        if old is None or new is None:
            return old is not None
        was, now = self._accelerated(before, old), self._accelerated(after, new)
        graph, costs = before.graph, before.costs
        gain = sum(costs.compute(graph.producer[n]) * (now[n] - was[n]) for n in was.keys() & now.keys())
        # A plan that leaves all the work to the last device has few parts, and is no standard to meet.
        return gain < 0 or (len(new.placements) > len(old.placements) and any(was.values()))

    def _plan(self, typed: TypedGraph) -> Plan | None:
        try:
            return make_plan(typed, Request(profile=self._profile))
        except SeamError:
            return None

    def _accelerated(self, typed: TypedGraph, plan: Plan) -> dict[str, bool]:
        """Say for each node, by its first output, whether it is on a device before the last."""
        graph, last = typed.graph, self._profile.fallback.name
        placed = ((index, part.device) for part in plan.placements for index in part.nodes)
        return {graph.writes[at][0]: device != last for at, device in placed if at not in graph.constant}


def _dropped(rule: str, why: Message) -> Rewrite:
    return Rewrite(rule, [], [], [], {}, applied=False, reason=str(why))
