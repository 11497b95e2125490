"""Merge the results of all samples, and sum up those of each part."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from onnx_seam.chain.loader import PartSet
from onnx_seam.compare.evaluation import Evaluation
from onnx_seam.compare.metrics import UncheckedDifference, Violation, worst_status
from onnx_seam.compare.results import CHAINED, ISOLATED, TensorResult
from onnx_seam.compare.tasks.agreement import Agreement
from onnx_seam.compare.thresholds import HARMLESS_DB, PROBE_WORSE_DB
from onnx_seam.util.messages import Kind, Message, counted, quoted
from verifier.executors.sample_result import SampleResult
from verifier.job.job import Job
from verifier.results import PartSummary, StepPoint, Steps
from verifier.samples.output_stats import Coverage

_MAX_INPUTS_LISTED = 10


class SampleNote(Kind):
    """Which samples the verdict rests on."""

    RECORDED = "{part}: judged by its recordings for {recorded} of {total}"
    NOISY_BOUNDARIES = "the limits are for the outputs, and these boundaries are outside them: {listed}"
    EDGE_CASES = "edge-case samples were added: {listed}"


class RunResults(Evaluation):
    """The evaluations of all samples merged, with what else `verify` reports of them."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.coverage = Coverage()
        self.uses_state: bool | None = None  # in some loop; None if no step had any
        self.recordings: dict[str, set[tuple[int, int]]] = {}  # by part: the sample and step of each
        self.unknown_inputs: dict[str, None] = {}
        self._job = job
        self._input_types: list[dict[str, str]] = []
        self._edge_cases: dict[int, str] = {}  # the description of each, by its sample's number
        self._points: dict[int, StepPoint] = {}  # the worst of each step of a loop

    def add(self, result: SampleResult, edge_case: str | None = None) -> None:
        """Take one sample's result. An edge case counts towards the verdict, but is no typical run."""
        if len(self._input_types) < _MAX_INPUTS_LISTED:
            self._input_types.append(result.input_types)
        self.coverage.add(result.stats)
        if edge_case is not None:
            untimed = replace(
                result.evaluation, seconds=Counter(), transfer_seconds=Counter(), runs=Counter()
            )
            self.merge(replace(untimed, load_seconds={}))
            self._edge_cases[result.sample] = edge_case
            return
        self.merge(result.evaluation)
        for part, sample, step in result.recordings:
            self.recordings.setdefault(part, set()).add((sample, step))
        if result.uses_state is not None:
            self.uses_state = self.uses_state or result.uses_state
        self.unknown_inputs |= dict.fromkeys(result.unknown_inputs)
        for point in result.points:
            earlier = self._points.get(point.step)
            self._points[point.step] = point if earlier is None else _merge_points(earlier, point)

    @property
    def typical_rows(self) -> Iterator[TensorResult]:
        """The rows of all samples but the edge cases."""
        return (row for row in self.rows if row.sample not in self._edge_cases)

    @property
    def agreements(self) -> list[Agreement]:
        """The figure of each task, and then of each output that --min-top1 holds."""
        deciding = {key: metric for key, metric in self.metrics.items() if key.mode != ISOLATED}
        return [
            deciding[key] for key in sorted(deciding, key=lambda key: (key.number is None, key.number or 0))
        ]

    @property
    def missed_rate(self) -> str | None:
        """The explanation of a missed limit on a task or on top-1, if that is all that fails."""
        first = next((row for row in self.failing_rows if row.role == "output"), None)
        is_all = not self.problems and all(
            any(map(row.metrics.fails_only_by, (Violation.TOP1, Violation.AGREEMENT)))
            for row in self.failing_rows
            if row.role == "output"
        )
        return first.metrics.explanation if first and is_all else None

    def fail_outputs_far_worse_than(self, other: RunResults) -> None:
        """Fail each output that has far more error than in another run, which had the same rounding."""
        by_tensor: dict[str, list[TensorResult]] = {}
        for row in (row for row in other.typical_rows if row.role == "output"):
            by_tensor.setdefault(row.tensor, []).append(row)
        before = {name: least_output_db(rows) for name, rows in by_tensor.items()}

        def judged(row: TensorResult) -> TensorResult:
            sqnr, was = row.metrics.min_group_sqnr_db, before.get(row.tensor, -math.inf)
            if row.mode != CHAINED or row.metrics.unchecked or sqnr >= min(was - PROBE_WORSE_DB, HARMLESS_DB):
                return row
            self._status = "fail"
            return replace(row, metrics=row.metrics.failed(Violation.WORSE(sqnr=sqnr, before=was)))

        self.rows.amend(judged)

    @property
    def fails_only_on_edge_cases(self) -> bool:
        return all(row.sample in self._edge_cases for row in self.failing_rows)

    def excused(self, *kinds: UncheckedDifference) -> Iterator[TensorResult]:
        """Yield the rows that pass with one of these kinds of difference."""
        rows = self.rows.without_repeats() if self._status != "exact" else ()
        return (row for row in rows if row.metrics.unchecked and row.metrics.unchecked.kind in kinds)

    def notes(self) -> Iterator[Message]:
        """Yield the notes of the runs themselves, then those on recordings and edge cases."""
        yield from self.diagnostics.notes
        total = counted(self.samples, "sample")
        if self._job.setup.loop:
            total = counted(sum(map(len, self._job.setup.recorded[: self.samples])), "step")
        for part in self._job.parts:
            if recorded := self.recordings.get(part.file):
                yield SampleNote.RECORDED(part=part.file, recorded=len(recorded), total=total)
        if names := list(
            dict.fromkeys(row.tensor for row in self.excused(UncheckedDifference.LEFT_TO_OUTPUTS))
        ):
            yield SampleNote.NOISY_BOUNDARIES(listed=quoted(names, 3), names=names)
        if cases := self._edge_cases:
            listed = ", ".join(f"sample {number} at {case}" for number, case in cases.items())
            yield SampleNote.EDGE_CASES(listed=listed, cases=cases)

    def sample_record(self) -> dict[str, Any]:
        """Return what the `run` of report.json says about the samples."""
        record = {"samples": self.samples, "input_types": self._input_types}
        if self._edge_cases:
            record["aimed"] = {str(number): case for number, case in self._edge_cases.items()}
        return record

    def steps(self) -> Steps | None:
        """Return the results of --steps. Call it once the verdict is decided, so that top-1 counts."""
        loop = self._job.setup.loop
        if loop is None:
            return None
        rows = (row for row in self.typical_rows if row.mode != ISOLATED)
        failing = {row.step for row in rows if row.metrics.status == "fail"}
        points = [replace(p, status="fail") if p.step in failing else p for p in self._points.values()]
        tokens = sum(point.tokens for point in points)
        return Steps(
            count=loop.steps,
            carried=loop.carried,
            points=points,
            first_failure=next((point.step for point in points if point.status == "fail"), None),
            token_agreement=sum(point.matching_tokens for point in points) / tokens if tokens else None,
            first_miss=self.first_miss,
        )

    def part_summaries(
        self, found: PartSet, suspected_part: str | None, wrong_parts: Container[str]
    ) -> list[PartSummary]:
        """Sum up each part's results. One that could not be read keeps its place in the chain.

        `wrong_parts` have a fault that the compared tensors do not show.
        """
        summaries = [
            replace(summary, status="fail") if summary.file in wrong_parts else summary
            for summary in self._summaries_of_readable_parts(suspected_part)
        ]
        unreadable = {problem.part for problem in found.unreadable}
        for position, (file, device) in enumerate(found.device_by_file.items()):
            if file in unreadable:
                unmeasured: dict[str, Any] = dict.fromkeys(
                    ["own_error", "chained_error", "noise_floor", "seconds"]
                )
                summary = PartSummary(file, device, backend="", nodes=0, status="fail", **unmeasured)
                summaries.insert(position, summary)
        return summaries

    def _summaries_of_readable_parts(self, suspected_part: str | None) -> Iterator[PartSummary]:
        in_chain, alone = defaultdict[str, _Worst](_Worst), defaultdict[str, _Worst](_Worst)
        for row in self.rows.without_repeats():
            if row.mode != ISOLATED:
                in_chain[row.part].add(row)
            if row.mode != CHAINED:
                alone[row.part].add(row)
        broken = {part for part, _ in self.problems}
        for part in self._job.parts:
            chained = in_chain.get(part.file, _Worst("pass" if part.file in self.runs else "not run"))
            own = alone.get(part.file, _Worst(error=chained.error))
            is_inherited = chained.status == "fail" and own.status != "fail" and part.file != suspected_part
            total, runs = self.seconds[part.file], self.runs[part.file]
            yield PartSummary(
                file=part.file,
                device=part.device,
                backend=str(self._job.choice(part)),
                nodes=len(part.graph.nodes),
                status="fail" if part.file in broken else "inherited" if is_inherited else chained.status,
                own_error=own.error,
                chained_error=chained.error,
                noise_floor=chained.noise_floor,
                seconds=total / runs if runs else None,
                load_seconds=self.load_seconds.get(part.file),
                transfer_seconds=self.transfer_seconds[part.file] / runs
                if runs and self._job.choice(part).python
                else None,
                is_compiled=bool(part.compiled),
            )


def least_output_db(rows: Iterable[TensorResult]) -> float:
    """Return the worst SQNR that the chain gave any output, or any group of an output's channels."""
    outputs = (row for row in rows if row.role == "output" and row.mode != ISOLATED)
    outputs = (row for row in outputs if not row.metrics.unchecked)  # a saturated one's figure means nothing
    return min((row.metrics.ranking_sqnr_db for row in outputs), default=math.inf)


@dataclass
class _Worst:
    """The worst status and the largest errors among some rows of one part."""

    status: str = "exact"
    error: float | None = None
    noise_floor: float | None = None

    def add(self, row: TensorResult) -> None:
        self.status = worst_status(self.status, row.metrics.status)
        self.error = _extreme(max, self.error, row.metrics.worst_error)
        self.noise_floor = _extreme(max, self.noise_floor, row.noise_floor)


def _merge_points(first: StepPoint, second: StepPoint) -> StepPoint:
    """Merge two samples' figures for one step, keeping the worse of each."""
    return StepPoint(
        step=first.step,
        status=worst_status(first.status, second.status),
        max_abs_error=_extreme(max, first.max_abs_error, second.max_abs_error),
        sqnr_db=_extreme(min, first.sqnr_db, second.sqnr_db),
        own_sqnr_db=_extreme(min, first.own_sqnr_db, second.own_sqnr_db),
        state_max_abs_error=_extreme(max, first.state_max_abs_error, second.state_max_abs_error),
        state_sqnr_db=_extreme(min, first.state_sqnr_db, second.state_sqnr_db),
        tokens=first.tokens + second.tokens,
        matching_tokens=first.matching_tokens + second.matching_tokens,
    )


def _extreme(
    pick: Callable[[float, float], float], first: float | None, second: float | None
) -> float | None:
    """Apply min or max to two figures, of which either may be unmeasured."""
    return second if first is None else first if second is None else pick(first, second)
