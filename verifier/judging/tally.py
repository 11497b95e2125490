"""Gather the samples' outcomes into a verdict on each part and on the whole."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from partitioner.common.errors import counted
from partitioner.metrics.figures import Objection
from partitioner.metrics.limits import Tolerances
from partitioner.parts.findings import Finding
from partitioner.parts.loading import PartSet
from partitioner.parts.part import Part
from partitioner.runtime.choosing import Backends
from verifier.judging.evidence import Evidence
from verifier.judging.steps import StepTally
from verifier.results.records import CHAINED, ISOLATED, RECORDED, PartSummary, Row
from verifier.results.standing import STATUS_RANK
from verifier.running.outcome import Outcome

_MOST_INPUTS_LISTED = 10


class Tally:
    """What all samples showed. It holds no tensors."""

    def __init__(self, parts: list[Part]) -> None:
        self._parts = parts
        self._seconds: dict[str, list[float]] = {}  # total, and runs
        self._load_seconds: dict[str, float] = {}
        self.samples = 0
        self.rows: list[Row] = []
        self.problems: dict[tuple[str, str], Finding] = {}
        self.notes: dict[str, None] = {}
        self.warnings: dict[str, None] = {}
        self.inputs: list[dict[str, str]] = []
        self.evidence = Evidence()
        self.steps = StepTally()
        self.aimed: dict[int, str] = {}
        self.overflow: Finding | None = None

    def add(self, outcome: Outcome, aim: str | None = None) -> None:
        self.samples += 1
        if aim is not None:
            self.aimed[outcome.sample] = aim
        self.rows += outcome.rows
        self.add_problems(outcome.problems)
        self.overflow = self.overflow or outcome.overflow
        self.notes |= dict.fromkeys(outcome.notes)
        self.warnings |= dict.fromkeys(outcome.warnings)
        if len(self.inputs) < _MOST_INPUTS_LISTED:
            self.inputs.append(outcome.inputs)
        if aim is not None:
            return
        self.evidence.add(outcome.glimpses, outcome.stuck, outcome.empty)
        self.steps.add(outcome)
        for file, seconds in outcome.seconds.items():
            total, runs = self._seconds.get(file, (0, 0))
            self._seconds[file] = [total + seconds, runs + 1]
        for file, seconds in outcome.load_seconds.items():
            self._load_seconds[file] = max(seconds, self._load_seconds.get(file, 0))

    def add_problems(self, problems: Iterable[Finding]) -> None:
        for problem in problems:
            self.problems.setdefault((problem.part, problem.tensor), problem)

    def apply_top1(self, tolerances: Tolerances, is_loop: bool) -> None:
        """Top-1 agreement is a rate over all samples, so it is judged last."""
        if is_loop:  # by itself, since one long aimed sample could outweigh all its steps
            _apply_top1(self.usual_rows, tolerances, over="steps")
        _apply_top1(self.rows, tolerances, over="samples")

    @property
    def usual_rows(self) -> Iterator[Row]:
        return (row for row in self.rows if row.sample not in self.aimed)

    @property
    def deciding_rows(self) -> Iterator[Row]:
        return (row for row in self.rows if row.mode != ISOLATED)

    @property
    def verdict(self) -> str:
        return "fail" if self.problems else _worst_status(self.deciding_rows)

    @property
    def missed_rate(self) -> str | None:
        """The complaint about top-1 agreement, if that is all that fails."""
        failing = [row.metrics for row in self.deciding_rows if row.metrics.status == "fail"]
        is_all = all(metrics.fails_only_by(Objection.TOP1) for metrics in failing) and not self.problems
        return failing[0].complaint if failing and is_all else None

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
        for position, (file, device) in enumerate(found.listed.items()):
            if file in unreadable:
                summaries.insert(position, PartSummary(file, device, "", 0, "fail", None, None, None, None))
        return summaries

    def _summaries(self, backends: Backends, suspected: str | None) -> Iterator[PartSummary]:
        rows: dict[str, list[Row]] = {}
        for row in self.rows:
            rows.setdefault(row.part, []).append(row)
        broken = {part for part, _ in self.problems}
        for part in self._parts:
            chained = [row for row in rows.get(part.file, ()) if row.mode != ISOLATED]
            own = [row for row in rows.get(part.file, ()) if row.mode != CHAINED]
            status = (
                _worst_status(chained) if chained else "pass" if part.file in self._seconds else "not run"
            )
            if status == "fail" and _worst_status(own) != "fail" and part.file != suspected:
                status = "inherited"
            total, runs = self._seconds.get(part.file, (0, 0))
            yield PartSummary(
                part.file,
                part.device,
                str(backends.of(part.device)),
                len(part.graph.nodes),
                "fail" if part.file in broken else status,
                _largest(row.metrics.worst_error for row in own or chained),
                _largest(row.metrics.worst_error for row in chained),
                _largest(row.noise_floor for row in chained),
                total / runs if runs else None,
                self._load_seconds.get(part.file),
            )


def _apply_top1(every: Iterable[Row], tolerances: Tolerances, over: str) -> None:
    ranked: dict[tuple[str, str, str], list[Row]] = {}
    for row in every:
        if row.metrics.top1_agreement is not None:
            ranked.setdefault((row.part, row.tensor, row.mode), []).append(row)
    for rows in ranked.values():
        least = tolerances.of(rows[0].tensor, rows[0].part, rows[0].device).min_top1
        agreed = sum(round((row.metrics.top1_agreement or 0) * row.metrics.top1_rows) for row in rows)
        rate = agreed / sum(row.metrics.top1_rows for row in rows)
        for row in rows if least is not None and rate < least else ():
            if row.metrics.top1_agreement != 1 and row.metrics.status != "fail":
                row.metrics = row.metrics.failed(Objection.TOP1(over=over, rate=rate, limit=least))


def _worst_status(rows: Iterable[Row]) -> str:
    return max((row.metrics.status for row in rows), key=STATUS_RANK.__getitem__, default="exact")


def _largest(numbers: Iterable[float | None]) -> float | None:
    return max((number for number in numbers if number is not None), default=None)
