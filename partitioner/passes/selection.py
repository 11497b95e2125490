"""Select the edits that move nodes to an earlier device without adding parts."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Message
from partitioner.passes.builder import RewriteContext
from partitioner.passes.edits import AppliedEdits, Dropped, Edit, apply_edits
from partitioner.passes.opsets import CannotRaise
from partitioner.passes.rules import RULES
from partitioner.planning.compilers.validation import support_for
from partitioner.planning.devices.profile import Profile
from partitioner.planning.devices.support import Support
from partitioner.planning.strategies.islands import count_parts, fewest_parts, least_parts
from partitioner.planning.strategies.units import Units

_FIRST_OPSET = 7  # before it, arithmetic does not broadcast
_ENOUGH_QUESTIONS = 12  # to the devices; after that many, no more rules are tried out for harm


def has_limits(profile: Profile) -> bool:
    """Tell whether a plan may differ from what an assessment counts."""
    return bool(profile.max_parts) or any(d.min_island > 1 or d.max_parts or d.times for d in profile.devices)


class Assessment:
    def __init__(self, support: Support) -> None:
        self.graph, self.support = support.graph, support
        self.devices = [device.name for device in support.profile.devices]

    @classmethod
    def of(cls, typed: TypedGraph, profile: Profile) -> Assessment:
        """This may run a compiler, so a search makes only a few, each of a whole graph."""
        return cls(support_for(typed, profile))

    def place(self, nodes: Iterable[int]) -> int:
        """Return how far down the list of devices the worst of the nodes goes: 0 is the first device."""
        return max(map(self._place, nodes), default=0)

    def place_of(self, edit: Edit) -> int:
        """Return the same for the nodes of an edit that has been made, less those that any device may run."""
        made = (node.output[0] for node in edit.nodes if node.output[0] not in edit.asides)
        return self.place(self.graph.producer[name] for name in made if name in self.graph.producer)

    def _place(self, index: int) -> int:
        accepting = (at for at, name in enumerate(self.devices) if not self.support.rejection(name, index))
        return next(accepting, len(self.devices))

    @cached_property
    def units(self) -> Units | None:
        """None if no plan is possible."""
        try:
            return Units(self.support, self.support.pins(), {})
        except SeamError:
            return None

    @cached_property
    def parts(self) -> float:
        """The fewest parts, leaving size caps and times aside."""
        return math.inf if self.units is None else least_parts(self.units)

    @cached_property
    def islands(self) -> list[list[int]]:
        return [] if self.units is None else fewest_parts(self.units, lambda _: 1)

    def stranded(self) -> list[int]:
        """Return the nodes whose results leave a part that has no inputs."""
        units = self.units
        if units is None:
            return []
        found: list[int] = []
        for island in self.islands:
            members = set(island)
            if all(units.maker.get(name) in members for at in island for name in units.items[at].reads):
                for at in island:
                    readers = (reader for name in units.made[at] for reader in units.readers[name])
                    if not units.made[at] or not members.issuperset(readers):
                        found += units.items[at].own
        return found


class Choice(NamedTuple):
    step: AppliedEdits
    assessment: Assessment


class Chooser:
    """Every rule is matched once, on the same graph. Each round then tries one edit for every place."""

    def __init__(self, context: RewriteContext, before: Assessment, banned: Collection[str]) -> None:
        self._context, self._before, self._graph = context, before, context.typed.graph
        self._profile = before.support.profile
        self._replaced = dict(self._matches(banned))  # in the order of the rules
        # A place is a position in the list of devices, so the lower the better.
        self._old_place = {edit: before.place(nodes) for edit, nodes in self._replaced.items()}
        self._best_place = dict.fromkeys(self._replaced, 0)  # that each may still reach
        self._refused: dict[Edit, Message] = {}
        self._answers: dict[frozenset[Edit], Choice] = {}
        limit = self._profile.max_opset
        for edit in self._replaced:
            if limit is not None and edit.opset > limit:
                self._refused[edit] = Dropped.OPSET_LIMIT(needed=edit.opset, limit=limit)

    def _matches(self, banned: Collection[str]) -> Iterator[tuple[Edit, list[int]]]:
        context, graph = self._context, self._graph
        by_op: dict[str, list[int]] = {}
        for index, node in context.nodes.items() if context.opset >= _FIRST_OPSET else ():
            if not node.domain:
                by_op.setdefault(node.op_type, []).append(index)
        for rule in (rule for rule in RULES if rule.name not in banned):
            for index in sorted(index for op_type in rule.at for index in by_op.get(op_type, ())):
                edit = context.try_rule(rule, index)
                if edit is not None and self._is_wanted(edit, nodes := edit.replaced(graph)):
                    yield edit, nodes

    def _is_wanted(self, edit: Edit, nodes: list[int]) -> bool:
        # A quantised group holds one op, so there one node may only be swapped for another.
        is_grouped = not self._before.support.grouped.isdisjoint(nodes)
        tears_a_group = is_grouped and (len(nodes), len(edit.nodes)) != (1, 1)
        is_protected = not self._context.protected_nodes.isdisjoint(nodes)
        return self._before.place(nodes) > 0 and not (tears_a_group or is_protected)

    def choose(self) -> Choice:
        best = self._pruned(self._accepted(()))
        if best.assessment.parts > self._before.parts or self._has_side_effects(best):
            best = self._without_harmful_rules(best)
        if best.assessment.parts > self._before.parts:
            best = self._preferred(self._tried([]), best)
        return best

    def _without_harmful_rules(self, best: Choice) -> Choice:
        """Leave out all that raises the opset, and then each rule in turn, wherever that saves parts."""
        raising = [edit for edit in self._replaced if edit.opset > self._context.opset]
        rules = dict.fromkeys(edit.rule for edit in best.step.edits)
        by_rule = ([edit for edit in self._replaced if edit.rule == rule] for rule in rules)
        left_out: list[Edit] = []
        for group in filter(None, [raising, *by_rule]):
            if len(self._answers) >= _ENOUGH_QUESTIONS:
                break
            other = self._pruned(self._accepted([*left_out, *group]))
            if other.assessment.parts < best.assessment.parts:
                best, left_out = self._preferred(other, best), [*left_out, *group]
        return best

    def refusals(self, choice: Choice) -> Iterator[tuple[Edit, Message]]:
        """Yield the edits that were refused where no other has done their work."""
        done = {index for edit in choice.step.edits for index in self._replaced[edit]}
        for edit, why in self._refused.items():
            if self._before.place(set(self._replaced[edit]) - done):
                done.update(self._replaced[edit])
                yield edit, why

    def _preferred(self, better: Choice, worse: Choice) -> Choice:
        """Return the better one, and note why the other's further edits were refused."""
        aside = ", before min_island, max_parts and times apply" if has_limits(self._profile) else ""
        for edit in worse.step.edits:
            if edit not in better.step.edits:
                self._refused[edit] = Dropped.MORE_PARTS(
                    more=worse.assessment.parts, fewer=better.assessment.parts, aside=aside
                )
        return better

    def _tried(self, edits: list[Edit]) -> Choice:
        if (key := frozenset(edits)) not in self._answers:
            step = apply_edits(self._context.typed, edits, self._context.scratch)
            assessment = Assessment.of(step.after, self._profile) if edits else self._before
            self._answers[key] = Choice(step, assessment)
        return self._answers[key]

    def _accepted(self, left_out: Collection[Edit]) -> Choice:
        """Ask about the most promising edits, until the devices take them as well as was hoped."""
        while True:
            edits = self._promising(set(left_out))
            try:
                choice = self._tried(edits)
            except CannotRaise as error:
                opset = max(edit.opset for edit in edits)
                why = Dropped.CANNOT_RAISE(needed=opset, cause=error)
                self._refused |= {edit: why for edit in self._replaced if edit.opset == opset}
                continue
            places = {edit: choice.assessment.place_of(edit) for edit in edits}
            worse = {edit: place for edit, place in places.items() if place > self._best_place[edit]}
            self._best_place |= worse
            if not worse:
                return choice

    def _promising(self, left_out: set[Edit]) -> list[Edit]:
        edits: list[Edit] = []
        taken: set[int] = set()
        for edit in sorted(self._replaced, key=self._best_place.__getitem__):
            is_open = edit not in left_out and edit not in self._refused
            if (
                is_open
                and self._best_place[edit] < self._old_place[edit]
                and taken.isdisjoint(self._replaced[edit])
            ):
                edits.append(edit)
                taken.update(self._replaced[edit])
        return edits

    def _has_side_effects(self, choice: Choice) -> bool:
        """Tell whether a device now rejects a node that no rule touched, as a new opset can make it."""
        graph, after = self._graph, choice.assessment
        made = {name for edit in choice.step.edits for node in edit.nodes for name in node.output}
        for index in after.graph.live if choice.step.edits else ():
            name = after.graph.writes[index][0]
            was = self._before.place([graph.producer[name]]) if name in graph.producer else 0
            if name not in made and after.graph.stored(name) is None and after.place([index]) > was:
                return True
        return False

    def _pruned(self, choice: Choice) -> Choice:
        """Undo edits that only make a new part in the middle of another device's work."""
        units, names = choice.assessment.units, choice.assessment.devices
        if units is None:
            return choice
        # To undo an edit is to send its nodes back, if all that it replaced were on one device.
        members = {
            edit: {units.maker[name] for node in edit.nodes for name in node.output if name in units.maker}
            for edit in choice.step.edits
            if self._old_place[edit] < len(names)
            if all(self._before.place([index]) == self._old_place[edit] for index in self._replaced[edit])
        }
        owners = {at: edit for edit, own in members.items() for at in own}

        def parts_without(edits: Iterable[Edit]) -> int:
            devices = units.devices
            for edit in edits:
                for at in members[edit]:
                    devices[at] = names[self._old_place[edit]]
            return count_parts(devices, units.before)

        undone: list[Edit] = []
        fewest = choice.assessment.parts
        for island in choice.assessment.islands:
            group = list(dict.fromkeys(owners[at] for at in island if at in owners))
            if group and (count := parts_without([*undone, *group])) < fewest:
                undone, fewest = [*undone, *group], count
        for edit in list(undone):
            if parts_without(other for other in undone if other is not edit) <= fewest:
                undone.remove(edit)
        if not undone:
            return choice
        pruned = self._tried([edit for edit in choice.step.edits if edit not in undone])
        return (
            self._preferred(pruned, choice) if pruned.assessment.parts < choice.assessment.parts else choice
        )
