"""The accuracy that the user asks of a plan, and what they are told of how it was met."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cached_property

from partitioner.common.errors import SeamError, counted
from partitioner.inputs.drawing import draw_samples
from partitioner.inputs.given import GivenSamples
from partitioner.metrics.limits import Tolerances
from partitioner.parts.part import Part
from partitioner.planning.accuracy.allowances import limits_for_verify, strained_boundaries
from partitioner.planning.accuracy.examining import Examiner
from partitioner.planning.accuracy.search import Found, Search
from partitioner.planning.devices.support import Support
from partitioner.planning.plan import Plan
from partitioner.planning.request import Request
from partitioner.runtime.registry import create_backend
from partitioner.shapes.typed import TypedGraph

MOST_SAMPLES = 64
_NOTABLE_SHARE = 0.1


class Target:
    """`meet` comes first. The rest describes the parts that it, or a later `holds_for`, accepted."""

    def __init__(self, request: Request, tolerances: Tolerances, given: GivenSamples | None) -> None:
        if request.profile is None:
            raise SeamError(
                "a limit is met by moving nodes between devices, but here the split is spelt out",
                "Add --provider or --backend, or give the limit to verify instead.",
            )
        self._tolerances, self._given = tolerances, given

    def meet(self, typed: TypedGraph, support: Support, draft: Callable[[], Plan]) -> Plan:
        if self._given is None:
            drawn = draw_samples(typed.graph, create_backend(typed.choice), typed.input_types, None)
            samples = [{name: sample[name] for name in typed.graph.inputs} for sample in drawn]
        else:
            samples = self._given.first(MOST_SAMPLES)
        self._support, self._examiner = support, Examiner(typed, support.profile, self._tolerances, samples)
        self._found: Found = Search(typed, support, draft, self._examiner).run()
        return self._found.plan

    def holds_for(self, parts: list[Part]) -> bool:
        """Check parts that were changed after planning."""
        grade = self._examiner.check(parts)
        if not grade.failing:
            self._found = self._found._replace(after=grade)
        return not grade.failing

    @property
    def samples_if_not_all(self) -> int | None:
        return MOST_SAMPLES if self._given and self._given.has_unused else None

    def notes(self) -> Iterator[str]:
        found, cpu = self._found, self._support.profile.fallback.name
        checked = f"on the worst of {counted(len(self._examiner.samples), 'sample')}"
        if nodes := [index for step in found.moves.made for index in step]:
            share = found.moves.share
            amount = f"{share:.2%}" if share >= 0.0001 else "under 0.01%"
            moved = counted(len(nodes), "node")
            yield f"Moved {moved}, with {amount} of the compute, to {cpu} to meet the limit."
            costly = (item for item in found.joined.items() if share - item[1] > max(item[1], _NOTABLE_SHARE))
            for number, earlier in list(costly)[-1:]:
                yield f"Most of that was for sample {number}: those searched before it needed {earlier:.2%}."
            unused = f", with {found.unused} kept back as a check" if found.unused else ""
            yield f"Accuracy: {found.before} before, and {found.after} after, {checked}{unused}."
        else:
            yield f"Accuracy: {found.after} {checked}. That meets the limit, so nothing was moved."

    def warnings(self) -> Iterator[str]:
        found, profile = self._found, self._support.profile
        if self._given is None:
            yield "the limit was met on generated inputs only, and real ones may miss it; give --inputs"
        elif found.moves.made and not found.unused:
            yield "the search used every sample, so none checked its result; give more with --inputs"
        devices = {placement.device for placement in found.plan.placements}
        if not profile.compilers:
            yield "every part ran on the CPU, so the limit says nothing of a device; add --provider"
        elif found.moves.made and devices == {profile.fallback.name}:
            yield f"only a plan with every node on {profile.fallback.name} met the limit"
        else:
            for device in sorted(devices - profile.compilers.keys() - {profile.fallback.name}):
                yield f"{device} has no provider or backend, so its parts were checked on the CPU"
        for name, sqnr in strained_boundaries(found.after).items():
            if not math.isfinite(sqnr):
                yield f"the boundary {name!r} is not the source's, although the outputs meet the limit"

    @cached_property
    def limits_file(self) -> str | None:
        """Only the outputs were held to the limit. If a boundary misses it, `verify` needs these."""
        return limits_for_verify(self._tolerances, self._found.after)
