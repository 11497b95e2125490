"""The accuracy that the user asks of a plan, and what they are told of how it was met."""

from __future__ import annotations

import glob
import json
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from onnx_seam.backends.registry import create_backend
from onnx_seam.chain.manifest import LIMITS_HEADING
from onnx_seam.chain.parts import Part
from onnx_seam.compare.metrics import TensorMetrics, UncheckedDifference, Violation, error_ratio
from onnx_seam.compare.thresholds import BOUNDARY_ROOM_DB, NOISY_BOUNDARY_RATIO, NOTABLE_MOVED_SHARE
from onnx_seam.compare.tolerances import Limits, ToleranceRule, Tolerances
from onnx_seam.data.loader import DataLoader, run_on_samples
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Diagnostics, Kind, Message, counted
from partitioner.planning.accuracy.evaluator import Accuracy, PlanEvaluator
from partitioner.planning.accuracy.search import AccuracySearch, SearchResult
from partitioner.planning.devices.support import OperatorSupport
from partitioner.planning.plan import Plan
from partitioner.planning.request import Request

MAX_SAMPLES = 64
# The violations that a lower limit on SQNR would let pass.
_BY_SIZE = (Violation.METRIC, Violation.CHANNELS, Violation.VALUES, Violation.PICKS)


class AccuracyNote(Kind):
    """How a plan came to meet the limit."""

    NOTHING_MOVED = "Accuracy: {after} on the worst of {samples}. That meets the limit, so nothing was moved."
    MOVED = "Moved {nodes}, with {share} of the compute, to {device} to meet the limit."
    COSTLY_SAMPLE = "Most of that was for sample {sample}: those searched before it needed {share:.2%}."
    IMPROVED = "Accuracy: {before} before, and {after} after, on the worst of {samples}{held_out}."


class AccuracyWarning(Kind):
    """Why meeting the limit may show less than it seems to."""

    GENERATED_INPUTS = "the limit was met on generated inputs only, and real ones may miss it; give --inputs"
    NONE_HELD_OUT = "the search used every sample, so none checked its result; give more with --inputs"
    NO_REAL_DEVICE = "every part ran on the CPU, so the limit says nothing of a device; add --provider"
    ALL_MOVED = "only a plan with every node on {device} met the limit"
    CHECKED_ON_CPU = "{device} has no provider or backend, so its parts were checked on the CPU"
    BOUNDARY_DIFFERS = "the boundary {tensor!r} is not the source's, although the outputs meet the limit"


class AccuracyTarget:
    """The limits that a plan's outputs must meet on its devices.

    `meet` comes first. The rest describes the parts that it, or a later `holds_for`, accepted.
    """

    def __init__(self, request: Request, tolerances: Tolerances, given: DataLoader | None) -> None:
        if request.profile is None:
            raise SeamError(
                "a limit is met by moving nodes between devices, but here the split is spelt out",
                "Add --provider or --backend, or give the limit to verify instead.",
            )
        self._tolerances, self._given = tolerances, given

    def meet(self, typed: TypedGraph, support: OperatorSupport, replan: Callable[[], Plan]) -> Plan:
        """Return a plan that meets the limits. `replan` plans anew from what `support` refuses."""
        if self._given is None:
            drawn = run_on_samples(typed.graph, create_backend(typed.choice), typed.input_types, None)
            samples = [{name: sample[name] for name in typed.graph.inputs} for sample in drawn]
        else:
            samples = self._given.first(MAX_SAMPLES)
        self._profile = support.profile
        self._evaluator = PlanEvaluator(typed, support.profile, self._tolerances, samples)
        self._result: SearchResult = AccuracySearch(typed, support, replan, self._evaluator).run()
        return self._result.plan

    def holds_for(self, parts: list[Part]) -> bool:
        """Tell whether parts that were changed after planning still meet the limits."""
        accuracy = self._evaluator.confirm(parts)
        if not accuracy.failing:
            self._result = self._result._replace(after=accuracy)
        return not accuracy.failing

    @property
    def samples_if_not_all(self) -> int | None:
        """How many of the user's samples were used, if there were more."""
        return MAX_SAMPLES if self._given and self._given.has_unused else None

    def add_notes(self, diagnostics: Diagnostics) -> None:
        """Note the accuracy that was reached, and what was moved for it."""
        result, samples = self._result, counted(len(self._evaluator.samples), "sample")
        if not result.moves.made:
            diagnostics.note(AccuracyNote.NOTHING_MOVED(after=str(result.after), samples=samples))
            return
        share, nodes = result.moves.share, counted(sum(map(len, result.moves.made)), "node")
        amount = f"{share:.2%}" if share >= 0.0001 else "under 0.01%"
        diagnostics.note(AccuracyNote.MOVED(nodes=nodes, share=amount, device=self._profile.fallback.name))
        costly = [
            AccuracyNote.COSTLY_SAMPLE(sample=number, share=earlier)
            for number, earlier in result.joined.items()
            if share - earlier > max(earlier, NOTABLE_MOVED_SHARE)
        ]
        held_out = f", with {result.unused} kept back as a check" if result.unused else ""
        figures = {"before": str(result.before), "after": str(result.after)}
        diagnostics.note(*costly[-1:], AccuracyNote.IMPROVED(**figures, samples=samples, held_out=held_out))

    def add_warnings(self, diagnostics: Diagnostics) -> None:
        """Warn of what the check could not show, and of boundaries that differ."""
        result, profile, cpu = self._result, self._profile, self._profile.fallback.name
        if self._given is None:
            diagnostics.warn(AccuracyWarning.GENERATED_INPUTS())
        elif result.moves.made and not result.unused:
            diagnostics.warn(AccuracyWarning.NONE_HELD_OUT())
        devices = {placement.device for placement in result.plan.placements}
        if not profile.compilers:
            diagnostics.warn(AccuracyWarning.NO_REAL_DEVICE())
        elif result.moves.made and devices == {cpu}:
            diagnostics.warn(AccuracyWarning.ALL_MOVED(device=cpu))
        else:
            for device in sorted(devices - profile.compilers.keys() - {cpu}):
                diagnostics.warn(AccuracyWarning.CHECKED_ON_CPU(device=device))
        for name, sqnr in _noisy_boundaries(result.after).items():
            if not math.isfinite(sqnr):
                diagnostics.warn(AccuracyWarning.BOUNDARY_DIFFERS(tensor=name))

    @cached_property
    def limits_file(self) -> str | None:
        """The text of a config file that lets `verify` pass the noisy boundaries, if there are any.

        Only the outputs were held to the limit, but `verify` holds the boundaries to it too.
        """
        rules = [_rule_for(name, sqnr) for name, sqnr in _noisy_boundaries(self._result.after).items()]
        tolerances = self._tolerances
        return _as_toml(replace(tolerances, rules=(*tolerances.rules, *rules))) if rules else None


def _rule_for(name: str, sqnr: float) -> ToleranceRule:
    """Return a rule that lets a boundary with this SQNR pass."""
    patterns = glob.escape(name), "*", "*"
    if math.isfinite(sqnr):
        return ToleranceRule(
            patterns, Limits(min_sqnr=math.floor(sqnr - BOUNDARY_ROOM_DB)), "", replaces=True
        )
    return ToleranceRule(patterns, Limits(), "", replaces=False, excuses=True)


def _noisy_boundaries(accuracy: Accuracy) -> dict[str, float]:
    """Return the least SQNR of each boundary that misses its limit, or nearly does.

    It is minus infinity if no limit on SQNR would let the boundary pass.
    """

    def violations(metrics: TensorMetrics) -> tuple[Message, ...]:
        excuse = metrics.unchecked
        return excuse.facts["violations"] if excuse and excuse.kind is UncheckedDifference.EXCUSED else ()

    noisy = {
        row.tensor: math.inf
        for row in accuracy.boundaries
        if violations(row.metrics)
        or (row.metrics.limits.has_metric and error_ratio(row.metrics) > NOISY_BOUNDARY_RATIO)
    }
    for row in (row for row in accuracy.boundaries if row.tensor in noisy):
        is_by_size = all(violation.kind in _BY_SIZE for violation in violations(row.metrics))
        noisy[row.tensor] = min(noisy[row.tensor], row.metrics.min_group_sqnr_db if is_by_size else -math.inf)
    return noisy


def _as_toml(tolerances: Tolerances) -> str:
    """Spell tolerances as a file that `--config` reads."""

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
