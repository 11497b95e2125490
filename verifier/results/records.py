"""What a verification found, as plain records."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from partitioner.common.errors import SeamError
from partitioner.parts.findings import Finding
from verifier.results.layers import LAYER_COLUMNS, Layers
from verifier.results.packing import without_repeats
from verifier.results.plan import Plan
from verifier.results.rows import COLUMNS, Row, worst_rows
from verifier.results.steps import Steps

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class Remark:
    """A finding in words, as report.json holds it."""

    part: str
    tensor: str
    message: str
    node: str | None = None

    @classmethod
    def of(cls, finding: Finding) -> Remark:
        return cls(finding.part, finding.tensor, str(finding.reason), finding.node)


@dataclass(frozen=True)
class Blame:
    part: str
    node: str | None
    tensor: str
    op: str | None = None
    sample: int | None = None
    reason: str = ""
    reproducer: str | None = None  # a folder inside the report's
    reproducer_options: list[str] = field(default_factory=list, compare=False)  # its backend and limits
    is_spread: bool = False  # over many layers, of which this is only the costliest
    step: int | None = None  # with --steps, the one that shows the fault best

    def __getitem__(self, key: str) -> Any:
        """Read it as report.json's `blame` is read."""
        return vars(self)[key]


@dataclass(frozen=True)
class PartSummary:
    file: str
    device: str
    backend: str
    nodes: int
    status: str  # exact, pass, fail, inherited (fails only on what it was fed) or not run
    own_error: float | None
    chained_error: float | None
    noise_floor: float | None
    seconds: float | None  # to run a sample
    load_seconds: float | None = None  # the longest that a sample waited for it to load and compile


@dataclass(frozen=True, repr=False)
class Result:
    """What `verify` returns."""

    verdict: str  # exact, pass or fail
    structure: str  # identical or modified
    blame: Blame | None
    warnings: list[str]
    notes: list[str]
    problems: list[Remark]
    changes: list[Remark]
    parts: list[PartSummary]
    report: Path | None
    run: dict[str, Any]  # names, seed, inputs, limits, versions and the command
    rows: Iterable[Row] = field(compare=False)
    advice: list[str] = field(default_factory=list)  # what to try next
    change_summary: list[str] = field(default_factory=list)  # `changes`, grouped by kind
    layers: Layers | None = None
    plan: Plan | None = None  # for the page, so only with a report
    blamed_problem: Remark | None = None  # the one of `problems` that `blame` tells as it is
    conversion_changes: list[Remark] = field(default_factory=list)  # not worth spelling out
    steps: Steps | None = None

    @property
    def passed(self) -> bool:
        return self.verdict != "fail"

    @cached_property
    def worst_rows(self) -> list[Row]:
        return worst_rows(without_repeats(self.rows))

    def __bool__(self) -> bool:
        # Otherwise `assert verify(...)` could never fail.
        return self.passed

    def to_frame(self, table: str = "tensors") -> pandas.DataFrame:
        """Return the rows of tensors.csv, or with "layers", those of layers.csv."""
        import pandas

        if table == "layers" and self.layers is not None:
            return pandas.DataFrame(map(vars, self.layers.rows), columns=LAYER_COLUMNS)
        if table != "tensors":
            remedy = "Pass layers=True to verify." if table == "layers" else 'Ask for "tensors" or "layers".'
            raise SeamError(f"this result has no table {table!r}", remedy)
        return pandas.DataFrame([row.as_record() for row in self.rows], columns=COLUMNS)

    def __repr__(self) -> str:
        return f"Result(verdict={self.verdict!r}, structure={self.structure!r}, blame={self.blame!r})"
