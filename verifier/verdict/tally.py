"""Gather the samples' outcomes into a verdict on each part and on the whole."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from onnx_seam.backends.registry import Backends
from onnx_seam.chain.loader import PartSet
from onnx_seam.chain.parts import Finding, Part
from onnx_seam.compare.evaluation import Evaluation, TokenMiss
from onnx_seam.compare.metrics import Violation, worst_status
from onnx_seam.compare.results import CHAINED, ISOLATED, RECORDED, TensorResult
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import counted
from verifier.executors.sample_result import SampleResult
from verifier.job.job import Job
from verifier.results import PartSummary, StepPoint, Steps
from verifier.samples.output_stats import Evidence

_MOST_INPUTS_LISTED = 10


class Tally(Evaluation):
    """The evaluations of all samples merged, with what else `verify` reports of them."""

    def __init__(self, parts: list[Part]) -> None:
        super().__init__()
        self._parts = parts
        self.inputs: list[dict[str, str]] = []
        self.evidence = Evidence()
        self.steps = StepTally()
        self.aimed: dict[int, str] = {}

    def add(self, result: SampleResult, edge_case: str | None = None) -> None:
        """Take one sample's result. An edge case counts towards the verdict, but is no typical run."""
        if len(self.inputs) < _MOST_INPUTS_LISTED:
            self.inputs.append(result.inputs)
        if edge_case is None:
            self.merge(result.evaluation)
            self.evidence.add(result.output_stats, result.stuck, result.empty)
            self.steps.add(result)
        else:
            self.merge(replace(result.evaluation, seconds=Counter(), runs=Counter(), load_seconds={}))
            self.aimed[result.sample] = edge_case

    @property
    def usual_rows(self) -> Iterator[TensorResult]:
        return (row for row in self.rows if row.sample not in self.aimed)

    @property
    def missed_rate(self) -> str | None:
        """The complaint about top-1 agreement, if that is all that fails."""
        first = next(self.failing_rows, None)
        is_all = not self.problems and all(
            row.metrics.fails_only_by(Violation.TOP1) for row in self.failing_rows
        )
        return first.metrics.explanation if first and is_all else None

    def recorded_samples(self) -> Counter[str]:
        """Count the samples for which each part has a recording."""
        return Counter(
            part for part, _ in {(row.part, row.sample) for row in self.rows if row.mode == RECORDED}
        )

    def recording_notes(self) -> list[str]:
        recorded = self.recorded_samples()
        return [
            f"{part.file}: judged by its recordings for {recorded[part.file]} "
            f"of {counted(self.samples, 'sample')}"
            for part in self._parts
            if part.file in recorded
        ]

    def aim_notes(self) -> list[str]:
        listed = ", ".join(f"sample {number} at {aim}" for number, aim in self.aimed.items())
        return [f"The parts are modified, so samples were added and aimed: {listed}"] if listed else []

    def summaries(self, backends: Backends, suspected: str | None, found: PartSet) -> list[PartSummary]:
        """A part that could not be read keeps its place in the chain."""
        summaries = list(self._summaries(backends, suspected))
        unreadable = {problem.part for problem in found.unreadable}
        for position, (file, device) in enumerate(found.device_by_file.items()):
            if file in unreadable:
                summaries.insert(position, PartSummary(file, device, "", 0, "fail", None, None, None, None))
        return summaries

    def _summaries(self, backends: Backends, suspected: str | None) -> Iterator[PartSummary]:
        in_chain, alone = defaultdict[str, _Worst](_Worst), defaultdict[str, _Worst](_Worst)
        for row in self.rows.without_repeats():
            if row.mode != ISOLATED:
                in_chain[row.part].add(row)
            if row.mode != CHAINED:
                alone[row.part].add(row)
        broken = {part for part, _ in self.problems}
        for part in self._parts:
            chained = in_chain.get(part.file, _Worst("pass" if part.file in self.runs else "not run"))
            own = alone.get(part.file, _Worst(error=chained.error))
            is_inherited = chained.status == "fail" and own.status != "fail" and part.file != suspected
            total, runs = self.seconds[part.file], self.runs[part.file]
            yield PartSummary(
                part.file,
                part.device,
                str(backends.of(part.device)),
                len(part.graph.nodes),
                "fail" if part.file in broken else "inherited" if is_inherited else chained.status,
                own.error,
                chained.error,
                chained.noise_floor,
                total / runs if runs else None,
                self.load_seconds.get(part.file),
            )


@dataclass
class _Worst:
    """Over some rows of one part."""

    status: str = "exact"
    error: float | None = None
    noise_floor: float | None = None

    def add(self, row: TensorResult) -> None:
        self.status = worst_status(self.status, row.metrics.status)
        self.error = _larger(self.error, row.metrics.worst_error)
        self.noise_floor = _larger(self.noise_floor, row.noise_floor)


def _larger(first: float | None, second: float | None) -> float | None:
    return second if first is None else first if second is None else max(first, second)


def decide(job: Job, tally: Tally, changes: list[Finding]) -> str:
    """Return exact, pass or fail. Raise SeamError if what was run supports none of them."""
    setup = job.setup
    tally.fail_rows_of_missed_metrics()
    has_run_through = tally.samples and not tally.problems
    if has_run_through and setup.recorded and not any(row.mode == RECORDED for row in tally.rows):
        raise SeamError(
            f"{setup.recorded[0].parent} holds no recorded outputs",
            "Beside a part's expected_N files, save output_N.npy, output_N.bin or outputs.npz.",
        )
    if tally.verdict == "fail" or (changes and setup.tolerances.general.exact):
        return "fail"
    has_finite = any(row.metrics.finite for row in tally.deciding_rows)
    # A changed part is known to be right only by its numbers, so then the outputs must have some.
    if not has_finite or (changes and not tally.evidence.has_finite_output):
        raise SeamError(
            "nothing finite was compared: on these inputs, "
            f"{job.source.model.name} gives only NaN, Inf or empty outputs",
            "Give values that suit it, with --range NAME=LO,HI, --value NAME=V or --inputs FILE.",
        )
    return tally.verdict


class StepTally:
    def __init__(self) -> None:
        self._points: dict[int, StepPoint] = {}
        self._miss: TokenMiss | None = None

    def add(self, outcome: SampleResult) -> None:
        for point in outcome.points:
            earlier = self._points.get(point.step)
            self._points[point.step] = point if earlier is None else _worst_of(earlier, point)
        self._miss = min(filter(None, (self._miss, outcome.evaluation.first_miss)), default=None)

    def record(self, job: Job, rows: Iterable[TensorResult]) -> Steps | None:
        """`rows` are the loop's, once top-1 agreement has been judged."""
        loop = job.setup.loop
        if loop is None:
            return None
        failing = {row.step for row in rows if row.mode != ISOLATED and row.metrics.status == "fail"}
        points = [replace(p, status="fail") if p.step in failing else p for p in self._points.values()]
        tokens = sum(point.tokens for point in points)
        return Steps(
            loop.steps,
            loop.carried,
            points,
            next((point.step for point in points if point.status == "fail"), None),
            sum(point.matching_tokens for point in points) / tokens if tokens else None,
            self._miss,  # type: ignore[arg-type]
        )


def token_warnings(job: Job, steps: Steps | None) -> Iterator[str]:
    """For a run that passes. Every step may be within its limits, and the text still be another."""
    if steps is None or steps.first_miss is None:
        return
    remedy = "; to fail on that, add --min-top1" if job.setup.tolerances.general.min_top1 is None else ""
    yield (
        f"the limits are met, but the parts would write other text than the source from step "
        f"{steps.first_miss.step} on: {steps.matching_tokens:,} of {steps.tokens:,} tokens match{remedy}"
    )


def _worst_of(first: StepPoint, second: StepPoint) -> StepPoint:
    def worst(choose: Callable[[list[float]], float], figure: str) -> float | None:
        known = [value for point in (first, second) if (value := getattr(point, figure)) is not None]
        return choose(known) if known else None

    return StepPoint(
        first.step,
        worst_status(first.status, second.status),
        worst(max, "max_abs_error"),
        worst(min, "sqnr_db"),
        worst(min, "own_sqnr_db"),
        worst(max, "state_max_abs_error"),
        worst(min, "state_sqnr_db"),
        first.tokens + second.tokens,
        first.matching_tokens + second.matching_tokens,
    )
