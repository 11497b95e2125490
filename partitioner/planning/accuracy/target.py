"""The accuracy that the user asks of a plan, and what they are told of how it was met."""

from __future__ import annotations

import glob
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

from onnx_seam.backends.registry import create_backend
from onnx_seam.chain.manifest import LIMITS_HEADING
from onnx_seam.chain.parts import Part
from onnx_seam.compare.metrics import TensorMetrics, Unchecked, Violation, error_ratio
from onnx_seam.compare.thresholds import BOUNDARY_ROOM_DB, STRAINED_BOUNDARY_RATIO
from onnx_seam.compare.tolerances import Limits, Rule, Tolerances
from onnx_seam.data.loader import DataLoader, run_on_samples
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Message, counted
from partitioner.planning.accuracy.evaluator import Accuracy, PlanEvaluator
from partitioner.planning.accuracy.search import Found, Search
from partitioner.planning.devices.support import OperatorSupport
from partitioner.planning.plan import Plan
from partitioner.planning.request import Request

MOST_SAMPLES = 64
_NOTABLE_SHARE = 0.1
_BY_SIZE = (Violation.METRIC, Violation.CHANNELS, Violation.VALUES, Violation.PICKS)


class AccuracyTarget:
    """`meet` comes first. The rest describes the parts that it, or a later `holds_for`, accepted."""

    def __init__(self, request: Request, tolerances: Tolerances, given: DataLoader | None) -> None:
        if request.profile is None:
            raise SeamError(
                "a limit is met by moving nodes between devices, but here the split is spelt out",
                "Add --provider or --backend, or give the limit to verify instead.",
            )
        self._tolerances, self._given = tolerances, given

    def meet(self, typed: TypedGraph, support: OperatorSupport, draft: Callable[[], Plan]) -> Plan:
        if self._given is None:
            drawn = run_on_samples(typed.graph, create_backend(typed.choice), typed.input_types, None)
            samples = [{name: sample[name] for name in typed.graph.inputs} for sample in drawn]
        else:
            samples = self._given.first(MOST_SAMPLES)
        self._support, self._evaluator = (
            support,
            PlanEvaluator(typed, support.profile, self._tolerances, samples),
        )
        self._found: Found = Search(typed, support, draft, self._evaluator).run()
        return self._found.plan

    def holds_for(self, parts: list[Part]) -> bool:
        """Check parts that were changed after planning."""
        accuracy = self._evaluator.confirm(parts)
        if not accuracy.failing:
            self._found = self._found._replace(after=accuracy)
        return not accuracy.failing

    @property
    def samples_if_not_all(self) -> int | None:
        return MOST_SAMPLES if self._given and self._given.has_unused else None

    def notes(self) -> Iterator[str]:
        found, cpu = self._found, self._support.profile.fallback.name
        checked = f"on the worst of {counted(len(self._evaluator.samples), 'sample')}"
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


def limits_for_verify(tolerances: Tolerances, accuracy: Accuracy) -> str | None:
    """Return the file's text, or None if no boundary needs it."""
    rules = [_room_for(name, sqnr) for name, sqnr in strained_boundaries(accuracy).items()]
    return _as_toml(replace(tolerances, rules=(*tolerances.rules, *rules))) if rules else None


def _room_for(name: str, sqnr: float) -> Rule:
    patterns = glob.escape(name), "*", "*"
    if math.isfinite(sqnr):
        return Rule(patterns, Limits(min_sqnr=math.floor(sqnr - BOUNDARY_ROOM_DB)), "", replaces=True)
    return Rule(patterns, Limits(), "", replaces=False, excuses=True)


def strained_boundaries(accuracy: Accuracy) -> dict[str, float]:
    """Return the least SQNR of each boundary that misses its limit, or nearly does.

    It is minus infinity if no limit on SQNR would let the boundary pass.
    """

    def violations(metrics: TensorMetrics) -> tuple[Message, ...]:
        excuse = metrics.unchecked
        return excuse.facts["violations"] if excuse and excuse.kind is Unchecked.EXCUSED else ()

    strained = {
        row.tensor: math.inf
        for row in accuracy.boundaries
        if violations(row.metrics)
        or (row.metrics.limits.has_metric and error_ratio(row.metrics) > STRAINED_BOUNDARY_RATIO)
    }
    for row in (row for row in accuracy.boundaries if row.tensor in strained):
        is_by_size = all(violation.kind in _BY_SIZE for violation in violations(row.metrics))
        strained[row.tensor] = min(
            strained[row.tensor], row.metrics.least_sqnr_db if is_by_size else -math.inf
        )
    return strained


def _as_toml(tolerances: Tolerances) -> str:
    def lines(limits: Limits) -> list[str]:
        return [f"{key} = {value}" for key, value in limits.given().items()]

    text = [LIMITS_HEADING]
    text += lines(tolerances.general)
    for rule in tolerances.rules:
        selectors = zip(("tensor", "part", "device"), rule.patterns, strict=True)
        text += ["", "[[rule]]"]
        text += (
            f"{key} = {json.dumps(pattern, ensure_ascii=False)}"
            for key, pattern in selectors
            if pattern != "*"
        )
        flags = {"replace": rule.replaces, "excuse": rule.excuses}
        text += [*(f"{key} = true" for key, is_set in flags.items() if is_set), *lines(rule.limits)]
    return "\n".join(text) + "\n"
