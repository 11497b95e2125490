"""Gather the samples' outcomes into a verdict on each part and on the whole."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace

from partitioner.common.errors import counted
from partitioner.metrics.figures import Objection
from partitioner.metrics.limits import Tolerances
from partitioner.parts.findings import Finding
from partitioner.parts.loading import PartSet
from partitioner.parts.part import Part
from partitioner.runtime.choosing import Backends
from verifier.judging.evidence import Evidence
from verifier.judging.steps import StepTally
from verifier.results.packing import Rows
from verifier.results.records import PartSummary
from verifier.results.rows import CHAINED, ISOLATED, RECORDED, Row
from verifier.results.standing import worst_status
from verifier.running.outcome import Outcome

_MOST_INPUTS_LISTED = 10


class Tally:
    """What all samples showed. It holds no tensors."""

    def __init__(self, parts: list[Part]) -> None:
        self._parts = parts
        self._seconds: dict[str, list[float]] = {}  # total, and runs
        self._load_seconds: dict[str, float] = {}
        self.samples = 0
        self.rows = Rows()
        self._status = "exact"  # the worst that decides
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
        self.rows.add(outcome.rows)
        self._status = worst_status(
            self._status, *(row.metrics.status for row in outcome.rows if row.mode != ISOLATED)
        )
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
            self._fail_missed_rates(tolerances, "steps", left_out=self.aimed)
        self._fail_missed_rates(tolerances, "samples", left_out=())

    def _fail_missed_rates(self, tolerances: Tolerances, over: str, left_out: Container[int]) -> None:
        missed = dict(_missed_rates((row for row in self.rows if row.sample not in left_out), tolerances))

        def judged(row: Row) -> Row:
            facts, metrics = missed.get((row.part, row.tensor, row.mode)), row.metrics
            if not facts or row.sample in left_out or metrics.top1_agreement in (None, 1):
                return row
            if any(objection.kind is Objection.TOP1 for objection in metrics.objections):
                return row
            return replace(
                row, metrics=metrics.failed(*metrics.objections, Objection.TOP1(over=over, **facts))
            )

        if missed:
            self.rows.amend(judged)
            self._status = worst_status(*(row.metrics.status for row in self.deciding_rows))

    @property
    def usual_rows(self) -> Iterator[Row]:
        return (row for row in self.rows if row.sample not in self.aimed)

    @property
    def deciding_rows(self) -> Iterator[Row]:
        return (row for row in self.rows if row.mode != ISOLATED)

    @property
    def failing_rows(self) -> Iterator[Row]:
        """Of those that decide."""
        rows = self.deciding_rows if self._status == "fail" else ()
        return (row for row in rows if row.metrics.status == "fail")

    @property
    def verdict(self) -> str:
        return "fail" if self.problems else self._status

    @property
    def missed_rate(self) -> str | None:
        """The complaint about top-1 agreement, if that is all that fails."""
        first = next(self.failing_rows, None)
        is_all = not self.problems and all(
            row.metrics.fails_only_by(Objection.TOP1) for row in self.failing_rows
        )
        return first.metrics.complaint if first and is_all else None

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
        in_chain, alone = defaultdict[str, _Worst](_Worst), defaultdict[str, _Worst](_Worst)
        for row in self.rows.without_repeats():
            if row.mode != ISOLATED:
                in_chain[row.part].add(row)
            if row.mode != CHAINED:
                alone[row.part].add(row)
        broken = {part for part, _ in self.problems}
        for part in self._parts:
            chained = in_chain.get(part.file, _Worst("pass" if part.file in self._seconds else "not run"))
            own = alone.get(part.file, _Worst(error=chained.error))
            is_inherited = chained.status == "fail" and own.status != "fail" and part.file != suspected
            total, runs = self._seconds.get(part.file, (0, 0))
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
                self._load_seconds.get(part.file),
            )


@dataclass
class _Worst:
    """Over some rows of one part."""

    status: str = "exact"
    error: float | None = None
    noise_floor: float | None = None

    def add(self, row: Row) -> None:
        self.status = worst_status(self.status, row.metrics.status)
        self.error = _larger(self.error, row.metrics.worst_error)
        self.noise_floor = _larger(self.noise_floor, row.noise_floor)


def _missed_rates(
    rows: Iterable[Row], tolerances: Tolerances
) -> Iterator[tuple[tuple[str, str, str], dict[str, float]]]:
    """Yield the part, tensor and mode of each top-1 rate that is under its limit, with both figures."""
    agreed, ranked = Counter[tuple[str, str, str, str]](), Counter[tuple[str, str, str, str]]()
    for row in rows:
        if row.metrics.top1_agreement is not None:
            key = row.part, row.device, row.tensor, row.mode
            agreed[key] += round(row.metrics.top1_agreement * row.metrics.top1_rows)
            ranked[key] += row.metrics.top1_rows
    for (part, device, tensor, mode), count in ranked.items():
        rate, least = agreed[part, device, tensor, mode] / count, tolerances.of(tensor, part, device).min_top1
        if least is not None and rate < least:
            yield (part, tensor, mode), {"rate": rate, "limit": least}


def _larger(first: float | None, second: float | None) -> float | None:
    return second if first is None else first if second is None else max(first, second)
