"""Select the edits that move nodes to an earlier device without adding parts.

A node's *priority* is the position of the first device that can run it, so 0 is best.
"""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Message
from partitioner.opsets.steps import OpsetError
from partitioner.passes.builder import op_name
from partitioner.passes.context import RewriteContext
from partitioner.passes.edits import AppliedEdits, Dropped, Edit, apply_edits
from partitioner.passes.rules import RULES
from partitioner.planning.compilers.validation import query_support
from partitioner.planning.devices.profile import Profile, Rejection
from partitioner.planning.devices.support import OperatorSupport
from partitioner.planning.strategies.islands import count_islands, count_islands_on, fewest_islands
from partitioner.planning.strategies.units import Units

logger = logging.getLogger(__name__)

_FIRST_OPSET = 7  # before it, arithmetic does not broadcast
_MAX_TRIALS = 12  # each may take several compiles; after that many, no more rules are left out on trial


def has_plan_constraints(profile: Profile) -> bool:
    """Tell whether the profile has limits that make a plan differ from the plain count of islands."""
    return bool(profile.max_parts) or any(d.min_island > 1 or d.max_parts or d.times for d in profile.devices)


def first_step_nodes(coverage: DeviceCoverage) -> list[int]:
    """Return the nodes that are off the first device, and at which two rules in a row may help."""
    ops = {op for rule in RULES if rule.is_first_step for op in rule.op_types}
    graph = coverage.graph
    return [
        index for index in graph.live if op_name(graph.nodes[index]) in ops and coverage.priority([index])
    ]


def final_rules() -> set[str]:
    """Return the rules that are never a first step."""
    return {rule.name for rule in RULES} - {rule.name for rule in RULES if rule.is_first_step}


def describe_edits(edits: Iterable[Edit]) -> str:
    """Count the edits of each rule, for the log."""
    uses = Counter(edit.rule for edit in edits)
    return ", ".join(f"{rule} ({count})" for rule, count in uses.items()) or "no rule"


class DeviceCoverage:
    """How well the devices cover one graph: which device each node can have, and how many parts result."""

    def __init__(self, support: OperatorSupport) -> None:
        self.graph, self.support = support.graph, support
        self.devices = [device.name for device in support.profile.devices]

    @classmethod
    def of(cls, typed: TypedGraph, profile: Profile) -> DeviceCoverage:
        """Query the devices about a graph. This may run a compiler, so a search does it only a few times."""
        return cls(query_support(typed, profile))

    def priority(self, nodes: Iterable[int]) -> int:
        """Return the worst priority among the nodes."""
        return max(map(self._node_priority, nodes), default=0)

    def edit_priority(self, edit: Edit) -> int:
        """Return the worst priority among an applied edit's nodes, less the auxiliary ones."""
        made = (node.output[0] for node in edit.nodes if node.output[0] not in edit.auxiliary)
        return self.priority(self.graph.producer[name] for name in made if name in self.graph.producer)

    def _node_priority(self, index: int) -> int:
        accepting = (at for at, name in enumerate(self.devices) if not self.support.rejection(name, index))
        return next(accepting, len(self.devices))

    @cached_property
    def units(self) -> Units | None:
        """The graph's units, or None if no plan is possible."""
        try:
            return Units(self.support, self.support.pins(), {})
        except SeamError:
            return None

    @cached_property
    def parts(self) -> float:
        """The fewest parts, leaving size caps and times aside."""
        return math.inf if self.units is None else count_islands(self.units)

    @cached_property
    def parts_to_keep(self) -> float:
        """The most parts that a rewrite may leave. A plan that accelerates nothing sets no limit."""
        devices = set(self.units.devices if self.units else ())
        return math.inf if devices == {self.devices[-1]} else self.parts

    @cached_property
    def islands(self) -> list[list[int]]:
        return [] if self.units is None else fewest_islands(self.units, lambda _: 1)

    def inputless_nodes(self) -> list[int]:
        """Return the nodes whose results leave a part that has no inputs."""
        units = self.units
        if units is None:
            return []
        found: list[int] = []
        for island in self.islands:
            members = set(island)
            if all(units.producer.get(name) in members for at in island for name in units.items[at].reads):
                for at in island:
                    readers = (reader for name in units.outputs[at] for reader in units.readers[name])
                    if not units.outputs[at] or not members.issuperset(readers):
                        found += units.items[at].nodes
        return found


class Selection(NamedTuple):
    """A set of edits, applied, and how well the devices cover the result."""

    step: AppliedEdits
    coverage: DeviceCoverage


class EditSelector:
    """Selects which of the matching edits to apply.

    Every rule is matched once, on the same graph. Each trial applies at most one edit to each node.
    With `among`, rules are tried only at those nodes.
    """

    def __init__(
        self,
        context: RewriteContext,
        before: DeviceCoverage,
        excluded_rules: Collection[str],
        among: Iterable[int] | None,
    ) -> None:
        self._context, self._before, self._graph = context, before, context.typed.graph
        self._profile = before.support.profile
        self._replaced = dict(self._matches(excluded_rules, context.nodes if among is None else among))
        self._old_priority = {edit: before.priority(nodes) for edit, nodes in self._replaced.items()}
        # The best that each edit may still reach. A trial that falls short corrects it.
        self._best_priority = {edit: self._priority_bound(edit) for edit in self._replaced}
        self._rejected: dict[Edit, Message] = {}
        self._trials: dict[frozenset[Edit], Selection] = {}
        logger.info("matched %s", describe_edits(self._replaced))
        limit = self._profile.max_opset
        for edit in self._replaced:
            if limit is not None and edit.opset > limit:
                self._rejected[edit] = Dropped.OPSET_LIMIT(needed=edit.opset, limit=limit)

    def _matches(
        self, excluded_rules: Collection[str], among: Iterable[int]
    ) -> Iterator[tuple[Edit, list[int]]]:
        """Yield each useful edit, in the order of the rules, with the nodes that it replaces."""
        context, graph = self._context, self._graph
        by_op: dict[str, list[int]] = {}
        for index in among if context.opset >= _FIRST_OPSET else ():
            by_op.setdefault(op_name(context.nodes[index]), []).append(index)
        for rule in (rule for rule in RULES if rule.name not in excluded_rules):
            for index in sorted(index for op in filter(rule.is_tried_at, by_op) for index in by_op[op]):
                edit = rule.edit_at(context, index)
                if edit is not None and self._is_useful(edit, nodes := edit.replaced(graph)):
                    yield edit, nodes

    def _is_useful(self, edit: Edit, nodes: list[int]) -> bool:
        """Tell whether an edit replaces a node that is off the first device, and none that must stay."""
        # A quantised group holds one op, so only a single node may take a place in it.
        is_grouped = not self._before.support.grouped.isdisjoint(nodes)
        splits_a_group = is_grouped and len(edit.nodes) != 1
        is_protected = not self._context.protected_nodes.isdisjoint(nodes)
        return self._before.priority(nodes) > 0 and not (splits_a_group or is_protected)

    def _priority_bound(self, edit: Edit) -> int:
        """Return the first device that may take an edit, without the cost of a trial.

        No edit fixes the shapes of its outputs, or makes a device list an op that it keeps.
        """
        graph, support = self._graph, self._before.support
        ops = {op_name(node) for node in edit.nodes if node.output[0] not in edit.auxiliary}
        made = (name for name in edit.outputs if name not in edit.auxiliary and name not in edit.renamed)
        is_static = all(support.types[name].is_static for name in made)
        kept_ops = [index for index in self._replaced[edit] if op_name(graph.nodes[index]) in ops]
        for at, device in enumerate(self._profile.devices):
            reasons = filter(None, (support.rejection(device.name, index) for index in kept_ops))
            lacks_op = any(why.kind in (Rejection.DENIED, Rejection.NOT_LISTED) for why in reasons)
            if not lacks_op and (is_static or not device.static_shapes):
                return at
        return len(self._profile.devices)

    def first_steps(self) -> dict[Edit, int]:
        """Return, untried, one safe edit for each node, with the priority that it has to better."""
        unfit = {e for e in self._replaced if e.opset > self._context.opset or self._context.why_unsafe(e)}
        return {edit: self._old_priority[edit] for edit in self._promising_edits(unfit)}

    def select(self) -> Selection:
        """Return the edits that move the most nodes to earlier devices, without adding parts."""
        best = self._prune(self._supported_edits(()))
        if best.coverage.parts > self._before.parts_to_keep or self._has_side_effects(best):
            best = self._drop_rules_that_add_parts(best)
        if best.coverage.parts > self._before.parts_to_keep:
            best = self._prefer(self._try_edits([]), best)
        return best

    def _drop_rules_that_add_parts(self, best: Selection) -> Selection:
        """Leave out all that raises the opset, and then each rule in turn, wherever that saves parts."""
        raising = [edit for edit in self._replaced if edit.opset > self._context.opset]
        rules = dict.fromkeys(edit.rule for edit in best.step.edits)
        by_rule = ([edit for edit in self._replaced if edit.rule == rule] for rule in rules)
        left_out: list[Edit] = []
        for group in filter(None, [raising, *by_rule]):
            if len(self._trials) >= _MAX_TRIALS:
                break
            other = self._prune(self._supported_edits([*left_out, *group]))
            if other.coverage.parts < best.coverage.parts:
                best, left_out = self._prefer(other, best), [*left_out, *group]
        return best

    def rejected_edits(self, selection: Selection) -> Iterator[tuple[Edit, Message]]:
        """Yield the edits that were refused where no other has done their work."""
        done = {index for edit in selection.step.edits for index in self._replaced[edit]}
        for edit, why in self._rejected.items():
            if self._before.priority(set(self._replaced[edit]) - done):
                done.update(self._replaced[edit])
                yield edit, why

    def _prefer(self, better: Selection, worse: Selection) -> Selection:
        """Return the better one, and note why the other's further edits were refused."""
        caveat = (
            ", before min_island, max_parts and times apply" if has_plan_constraints(self._profile) else ""
        )
        for edit in worse.step.edits:
            if edit not in better.step.edits:
                self._rejected[edit] = Dropped.MORE_PARTS(
                    more=worse.coverage.parts, fewer=better.coverage.parts, caveat=caveat
                )
        return better

    def _try_edits(self, edits: list[Edit]) -> Selection:
        """Apply exactly these edits, and query the devices about the result."""
        if (key := frozenset(edits)) not in self._trials:
            step = apply_edits(self._context.typed, edits, self._context.scratch)
            coverage = DeviceCoverage.of(step.after, self._profile) if edits else self._before
            self._trials[key] = Selection(step, coverage)
            logger.info("tried %s; parts: %s", describe_edits(edits), coverage.parts)
        return self._trials[key]

    def _supported_edits(self, left_out: Collection[Edit]) -> Selection:
        """Try the most promising edits, until the devices support each of them as well as was assumed."""
        while True:
            edits = self._promising_edits(set(left_out))
            try:
                selection = self._try_edits(edits)
            except OpsetError as error:
                opset = max(edit.opset for edit in edits)
                why = Dropped.CANNOT_RAISE(needed=opset, cause=str(error))
                self._rejected |= {edit: why for edit in self._replaced if edit.opset == opset}
                continue
            priorities = {edit: selection.coverage.edit_priority(edit) for edit in edits}
            worse = {
                edit: priority
                for edit, priority in priorities.items()
                if priority > self._best_priority[edit]
            }
            self._best_priority |= worse
            if not worse and not self._reject_unsafe(edits):
                return selection

    def _reject_unsafe(self, supported: list[Edit]) -> bool:
        """Tell whether any of these edits changes last bits that matter. If so, rule out all such edits.

        This waits until the devices have been asked, so that only a rule which would help is reported.
        """
        unsafe = {edit: why for edit in supported if (why := self._context.why_unsafe(edit))}
        self._rejected |= unsafe
        for edit in filter(self._context.why_unsafe, self._replaced) if unsafe else ():
            self._best_priority[edit] = self._old_priority[edit]
        return bool(unsafe)

    def _promising_edits(self, left_out: set[Edit]) -> list[Edit]:
        """Pick edits that do not overlap, starting with those that may reach the earliest device."""
        edits: list[Edit] = []
        taken: set[int] = set()
        for edit in sorted(self._replaced, key=self._best_priority.__getitem__):
            is_open = edit not in left_out and edit not in self._rejected
            if (
                is_open
                and self._best_priority[edit] < self._old_priority[edit]
                and taken.isdisjoint(self._replaced[edit])
            ):
                edits.append(edit)
                taken.update(self._replaced[edit])
        return edits

    def _has_side_effects(self, selection: Selection) -> bool:
        """Tell whether a device now rejects a node that no rule touched, as a new opset can make it."""
        graph, after = self._graph, selection.coverage
        made = {name for edit in selection.step.edits for node in edit.nodes for name in node.output}
        for index in after.graph.live if selection.step.edits else ():
            name = after.graph.writes[index][0]
            was = self._before.priority([graph.producer[name]]) if name in graph.producer else 0
            if name not in made and after.graph.stored_weight(name) is None and after.priority([index]) > was:
                return True
        return False

    def _prune(self, selection: Selection) -> Selection:
        """Undo edits that only make a new part in the middle of another device's work."""
        units, names = selection.coverage.units, selection.coverage.devices
        if units is None:
            return selection
        # To undo an edit is to send its nodes back, if all that it replaced were on one device.
        members = {
            edit: {
                units.producer[name] for node in edit.nodes for name in node.output if name in units.producer
            }
            for edit in selection.step.edits
            if self._old_priority[edit] < len(names)
            if all(
                self._before.priority([index]) == self._old_priority[edit] for index in self._replaced[edit]
            )
        }
        owners = {at: edit for edit, own in members.items() for at in own}

        def parts_without(edits: Iterable[Edit]) -> int:
            devices = units.devices
            for edit in edits:
                for at in members[edit]:
                    devices[at] = names[self._old_priority[edit]]
            return count_islands_on(devices, units.predecessors)

        undone: list[Edit] = []
        fewest = selection.coverage.parts
        # One part would leave the device idle again.
        least = 2 if self._before.parts_to_keep == math.inf else 1
        for island in selection.coverage.islands:
            group = list(dict.fromkeys(owners[at] for at in island if at in owners))
            if group and least <= (count := parts_without([*undone, *group])) < fewest:
                undone, fewest = [*undone, *group], count
        for edit in list(undone):
            if parts_without(other for other in undone if other is not edit) <= fewest:
                undone.remove(edit)
        if not undone:
            return selection
        pruned = self._try_edits([edit for edit in selection.step.edits if edit not in undone])
        return (
            self._prefer(pruned, selection) if pruned.coverage.parts < selection.coverage.parts else selection
        )
