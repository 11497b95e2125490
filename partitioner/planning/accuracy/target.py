"""The accuracy that a plan must have on its real devices, and what the user is told of how it was met."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from onnx_seam.backends.base import Backend
from onnx_seam.chain.manifest import PrecisionSearch
from onnx_seam.chain.parts import Part
from onnx_seam.compare.runs import Runtime
from onnx_seam.compare.thresholds import IDLE_OUTPUT_BELOW, NOTABLE_MOVED_SHARE
from onnx_seam.data.dimensions import VARIANTS
from onnx_seam.data.loader import DataLoader
from onnx_seam.data.sample_runs import default_samples
from onnx_seam.graph.tensors import Values
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Diagnostics, Kind, counted, quoted
from partitioner.planning.accuracy.evaluator import Goal, PlanEvaluator
from partitioner.planning.accuracy.held_out import HeldOutEvaluator
from partitioner.planning.accuracy.search import AccuracySearch, SearchResult
from partitioner.planning.accuracy.tuning import precision_notes
from partitioner.planning.devices.profile import Profile
from partitioner.planning.devices.support import OperatorSupport
from partitioner.planning.plan import Plan
from partitioner.planning.plan_summary import share_in
from partitioner.precision.recipe import Recipe

MAX_SAMPLES = 64
MAX_SAMPLES_FOR_PRECISIONS = 128  # most of them only judge, and on the CPU
_MAX_SEARCHED = 32


class AccuracyNote(Kind):
    """How a plan came to meet the limit."""

    TASK = "For {kind}, {listed} is read as {reading}."
    PRESET = "No limit was given, so the preset {preset} applies."
    DEFAULTS = "No limit was given, so the default tolerances apply."
    NOTHING_MOVED = "Accuracy: {after} on the worst of {samples}. That meets the limit, so nothing was moved."
    MOVED = "Moved {nodes}, with {share} of the compute, to {device} to meet the limit."
    COSTLY_SAMPLE = "Most of that was for sample {sample}: those searched before it needed {share:.2%}."
    IMPROVED = "Accuracy: {before} before, and {after} after, on the worst of {samples}{held_out}."


class AccuracyWarning(Kind):
    """Why meeting the limit may show less than it seems to."""

    GENERATED_INPUTS = "the limit was met on generated inputs only, and real ones may miss it; give --inputs"
    NONE_HELD_OUT = "the search used every sample, so none checked its result; give more with --inputs"
    UNCHECKED = "{tensor!r} meets the limit, but {difference}"
    CHECKED_ON_CPU = "{device} has no provider or backend, so its parts were checked on the CPU"


class AccuracyTarget:
    """The limits that a plan must meet on its devices: the user's, or else the devices' preset.

    `meet` comes first. The rest describes the parts that it, or a later `holds_for`, accepted.
    """

    def __init__(
        self, source: TypedGraph, goal: Goal | None, given: DataLoader | None, profile: Profile
    ) -> None:
        """`source` is the graph before any pass, from which `verify` too generates its samples."""
        self._source, self._goal, self._given = source, goal or Goal(), given
        self._profile = profile
        self._max_samples = MAX_SAMPLES_FOR_PRECISIONS if profile.precisions else MAX_SAMPLES
        self._tolerances = tolerances = self._goal.tolerances
        if tolerances:  # a typo need not wait for the search, though only that decides the parts' names
            rules = tuple(replace(rule, patterns=(rule.patterns[0], "*", "*")) for rule in tolerances.rules)
            tensors = [*source.graph.outputs, *source.graph.producer]
            replace(tolerances, rules=rules).require_matches(dict.fromkeys(tensors), (), ["any part"])

    def meet(self, typed: TypedGraph, support: OperatorSupport, replan: Callable[[], Plan]) -> Plan:
        """Return a plan that meets the limits. `replan` plans anew from what `support` refuses."""
        edge_cases = () if self._given else range(VARIANTS, len(self._samples))
        self._evaluator = (HeldOutEvaluator if support.precisions else PlanEvaluator)(
            typed, support.profile, self._goal, self._samples, edge_cases, held_out=self._held_out
        )
        search = AccuracySearch(typed, support, replan, self._evaluator, has_real_inputs=bool(self._given))
        self._result: SearchResult = search.run()
        self._costs = typed.costs
        self._require_rules_to_match()
        self._require_evidence()
        return self._result.plan

    def calibrate(self, typed: TypedGraph) -> Recipe | None:
        """Return the graph's quantisers and weights, if any device was given a precision."""
        if not self._profile.precisions:
            return None
        samples = self.calibration_samples if self._profile.quantizes else []
        return Recipe(typed, Runtime.for_comparing(typed.source, typed.choice).backend, samples)

    @property
    def calibration_samples(self) -> list[Values]:
        return [sample for number, sample in enumerate(self._samples) if number not in self._held_out]

    @cached_property
    def _held_out(self) -> list[int]:
        """The samples that only judge a choice of precisions. They alternate, as folders are often sorted."""
        if not (self._given and self._profile.precisions):
            return []
        count = len(self._samples)
        if count < 2 and self._profile.quantizes:
            raise SeamError(
                "one sample cannot both calibrate the model and judge the result",
                "Give --inputs about 32 samples or more.",
            )
        searched = min(math.ceil(count / 2), _MAX_SEARCHED)
        return sorted(set(range(count)) - {at * count // searched for at in range(searched)})

    @cached_property
    def _samples(self) -> list[Values]:
        if self._given is not None:
            return self._given.first(self._max_samples)
        source = self._source
        return default_samples(source.graph, source.choice, source.input_types, IDLE_OUTPUT_BELOW)

    def _require_evidence(self) -> None:
        """Refuse a plan that meets its task only because the samples gave the source nothing to do."""
        for metric in (each for each in self._result.after.agreements if each.limit is not None):
            if cause := metric.lack_of_evidence(has_real_inputs=bool(self._given)):
                raise SeamError(
                    f"on these inputs the source {cause}, "
                    f"so nothing shows that a plan keeps its {metric.task.kind}",
                    "Give inputs that it responds to, with --inputs.",
                )

    def _require_rules_to_match(self) -> None:
        """Refuse a rule that matches nothing in the final parts, as `verify` would."""
        if self._tolerances is None:
            return
        parts = self._result.parts
        made, files = [name for part in parts for name in part.outputs], [part.file for part in parts]
        try:
            self._tolerances.require_matches(made, self._source.graph.producer, files)
        except SeamError as error:
            moved = "Moving nodes to meet the limit changed the parts. " if self._result.moves.made else ""
            advice = f"{moved}--cuts keeps a tensor at a boundary, and a rule can select by device."
            raise SeamError(error.cause, f"{error.remedy}\n{advice}") from error

    def holds_for(self, parts: list[Part]) -> bool:
        """Tell whether parts that were changed after planning still meet the limits."""
        accuracy = self._evaluator.confirm(parts)
        if not accuracy.failing:
            self._result = self._result._replace(parts=parts, after=accuracy)
        return not accuracy.failing

    def require_met_when_compiled(self, parts: list[Part], *, are_quantized: bool) -> None:
        """Raise unless compiled files meet the limits: on one sample, or on all if they were quantised."""
        numbers = range(len(self._evaluator.samples) if are_quantized else 1)
        accuracy = self._evaluator.evaluate(parts, numbers, is_optimized=True)
        if accuracy.failing:
            raise SeamError(
                f"the plain parts meet the limit, but their compiled files give {accuracy}: "
                f"{accuracy.explanation}",
                "Give a looser limit, or pin nodes to the CPU." if are_quantized else "Leave out --compile.",
            )
        if are_quantized:
            self._result = self._result._replace(after=accuracy)

    def samples_and_cpu(self) -> tuple[list[Values], Backend]:
        """Return the samples that the plan was checked on, and the backend that ran the source."""
        return self._evaluator.samples, self._evaluator.cpu.backend

    @property
    def samples_if_not_all(self) -> int | None:
        """How many of the user's samples were used, if there were more."""
        return self._max_samples if self._given and self._given.has_unused else None

    def add_notes(self, diagnostics: Diagnostics) -> None:
        """Note the limit if it was not the user's, the accuracy that was reached, and what was moved."""
        result, noun = self._result, "sample" if self._given else "generated sample"
        samples = counted(len(self._evaluator.samples), noun)
        judged = {name for task in self._evaluator.tasks if task.reads_all for name in task.outputs}
        is_all_on_task = self._goal.min_agreement is not None and judged.issuperset(
            self._source.graph.outputs
        )
        diagnostics.note(
            *(
                AccuracyNote.TASK(kind=task.kind, listed=quoted(task.outputs), reading=task.reading)
                for task in self._evaluator.tasks
            )
        )
        if self._tolerances is None and not is_all_on_task:
            preset = self._evaluator.preset(result.parts)
            diagnostics.note(AccuracyNote.PRESET(preset=preset) if preset else AccuracyNote.DEFAULTS())
        share, nodes = result.moves.share, counted(sum(map(len, result.moves.made)), "node")
        if result.moves.made:
            amount = f"{share:.2%}" if share >= 0.0001 else "under 0.01%"
            diagnostics.note(
                AccuracyNote.MOVED(nodes=nodes, share=amount, device=self._profile.fallback.name)
            )
        if result.precisions:
            used = {part.device for part in result.parts}
            names = [each.name for device, each in self._profile.compilers.items() if device in used]
            kept = share_in(result.precisions.precision, result.plan, self._costs)
            on_devices = result.after if names else None
            diagnostics.note(*precision_notes(result.precisions, kept, on_devices, names, noun))
            return
        if not result.moves.made:
            diagnostics.note(AccuracyNote.NOTHING_MOVED(after=str(result.after), samples=samples))
            return
        costly = [
            AccuracyNote.COSTLY_SAMPLE(sample=number, share=earlier)
            for number, earlier in result.joined.items()
            if share - earlier > max(earlier, NOTABLE_MOVED_SHARE)
        ]
        held_out = f", with {result.unused} kept back as a check" if result.unused else ""
        figures = {"before": str(result.before), "after": str(result.after)}
        diagnostics.note(*costly[-1:], AccuracyNote.IMPROVED(**figures, samples=samples, held_out=held_out))

    @property
    def precision_search(self) -> PrecisionSearch | None:
        """The manifest's record of how the precisions were chosen."""
        return self._result.precisions

    def add_warnings(self, diagnostics: Diagnostics) -> None:
        """Warn of what the check could not show."""
        result, profile = self._result, self._profile
        if self._given is None and (self._evaluator.has_own_limits or result.moves.made):
            diagnostics.warn(AccuracyWarning.GENERATED_INPUTS())
        elif result.moves.made and not (result.unused or self._held_out):
            diagnostics.warn(AccuracyWarning.NONE_HELD_OUT())
        for name, difference in result.after.unchecked.items():
            diagnostics.warn(AccuracyWarning.UNCHECKED(tensor=name, difference=difference))
        devices = {part.device for part in result.parts}
        for device in sorted(devices - profile.compilers.keys() - {profile.fallback.name}):
            diagnostics.warn(AccuracyWarning.CHECKED_ON_CPU(device=device))
