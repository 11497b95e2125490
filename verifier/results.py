"""What a verification found, as plain records."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx_seam.chain.manifest import PrecisionSearch
from onnx_seam.chain.parts import Finding
from onnx_seam.compare.evaluation import TokenMiss
from onnx_seam.compare.results import COLUMNS, TensorResult, without_repeats, worst_rows
from onnx_seam.compare.tasks.agreement import Agreement
from onnx_seam.compare.tasks.base import View
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Message

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class ReportedFinding:
    """A finding in words, as report.json holds it."""

    part: str
    tensor: str
    message: str
    node: str | None = None

    @classmethod
    def of(cls, finding: Finding) -> ReportedFinding:
        return cls(finding.part, finding.tensor, finding.reason, finding.node)


@dataclass(frozen=True)
class Blame:
    """The part, and if it can be found the node, where a failure starts."""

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


@dataclass(frozen=True)
class PartSummary:
    """One part's result, with its largest errors and its times over all samples."""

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
    transfer_seconds: float | None = None  # of a sample, to the other Python that runs it and back
    is_compiled: bool = False  # its compiled files ran, and not the plain part


@dataclass(frozen=True, repr=False)
class Result:
    """What `verify` returns."""

    verdict: str  # exact, pass, fail or inconclusive
    structure: str  # identical or modified
    blame: Blame | None
    warnings: list[Message]
    notes: list[Message]
    problems: list[ReportedFinding]
    changes: list[ReportedFinding]
    parts: list[PartSummary]
    report: Path | None
    run: dict[str, Any]  # names, seed, inputs, limits, versions and the command
    rows: Iterable[TensorResult] = field(compare=False)
    advice: list[Message] = field(default_factory=list)  # what to try next, or what would settle the verdict
    change_summary: list[Message] = field(default_factory=list)  # `changes`, grouped by kind
    layers: Layers | None = None
    plan: PlanDiagram | None = None  # for the page, so only with a report
    blamed_problem: ReportedFinding | None = None  # the one of `problems` that `blame` tells as it is
    conversion_changes: list[ReportedFinding] = field(default_factory=list)  # not worth spelling out
    steps: Steps | None = None
    tasks: list[TaskResult] = field(default_factory=list)
    places: list[str] = field(default_factory=list)  # where the parts ran, in words

    @property
    def passed(self) -> bool:
        return self.verdict in ("exact", "pass")

    @cached_property
    def worst_rows(self) -> list[TensorResult]:
        """The worst sample and step of each part, tensor and mode, in run order."""
        return worst_rows(without_repeats(self.rows))

    @cached_property
    def edge_case_samples(self) -> frozenset[int]:
        """The numbers of the samples that were added to test changed parts. report.json calls them aimed."""
        return frozenset(map(int, self.run.get("aimed", ())))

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


@dataclass(frozen=True)
class TaskSample:
    """A sample on which the parts do the task otherwise than the source."""

    sample: int
    step: int | None
    file: str | None
    agreement: float
    counts: str  # in words
    view: View | None = field(default=None, compare=False, repr=False)  # for the page


@dataclass(frozen=True)
class TaskResult:
    """How far the parts agree with the source on a task, over all samples."""

    kind: str
    outputs: list[str]
    agreement: float | None  # None if there was nothing to agree on
    min_agreement: float | None
    standard_error: float | None
    figure: str  # what the agreement is, such as F1
    counts: str  # behind it, in words
    reading: str  # of the outputs
    worst: list[TaskSample]
    is_top1_limit: bool = False  # it was asked for by --min-top1

    @classmethod
    def of(cls, metric: Agreement) -> TaskResult:
        task = metric.task
        return cls(
            kind=task.kind,
            outputs=list(task.outputs),
            agreement=metric.value,
            min_agreement=metric.limit,
            standard_error=metric.standard_error,
            figure=task.figure,
            counts=task.describe(metric.counts),
            reading="its top class" if metric.is_top1_limit else task.reading,
            is_top1_limit=metric.is_top1_limit,
            worst=[
                TaskSample(
                    each.sample, each.step, each.file, each.agreement, task.describe(each.counts), each.view
                )
                for each in metric.worst
            ],
        )

    @property
    def is_missed(self) -> bool:
        if self.agreement is None or self.min_agreement is None:
            return False
        return self.agreement < self.min_agreement


@dataclass(frozen=True)
class LayerRow:
    """A row of layers.csv. A figure is None where it could not be measured, and `note` says why."""

    part: str
    node: str  # the source's name for it
    op: str
    tensor: str
    sqnr_db: float | None = None  # accumulated along the chain
    own_sqnr_db: float | None = None  # on the source's own inputs
    effect_db: float | None = None  # of the model's outputs, if this layer alone were the part's
    min: float | None = None  # of the source's values
    max: float | None = None
    float16_headroom: float | None = None  # how many times larger they could be
    clipped_share: float | None = None  # by the worst of its quantisers
    depth: int | None = None  # its place in run order
    includes: str = ""  # other nodes of the source that it stands for
    note: str = ""
    agreement: float | None = None  # on the task, likewise if this layer alone were the part's


LAYER_COLUMNS = [item.name for item in fields(LayerRow)]


@dataclass(frozen=True)
class CurvePoint:
    """The outputs' accuracy with some layers put back as the source has them."""

    restored: int  # the costliest layers that are the source's again
    sqnr_db: float  # of the model's outputs
    agreement: float | None = None  # on the task


@dataclass(frozen=True)
class Layers:
    """What `--layers` found: the effect of each layer, and the gain from restoring the costliest."""

    rows: list[LayerRow]  # the costliest first
    curve: list[CurvePoint]
    ranking_samples: list[int]
    curve_samples: list[int]

    @property
    def costly(self) -> list[LayerRow]:
        """The layers that have a measured effect on the outputs, the largest first."""
        return [row for row in self.rows if row.effect_db is not None and row.effect_db < float("inf")]

    @property
    def has_task(self) -> bool:
        """Whether the effects are those on a task."""
        return any(row.agreement is not None for row in self.rows)

    @property
    def unmeasured(self) -> list[LayerRow]:
        """The layers whose effect could not be measured."""
        return [row for row in self.rows if row.effect_db is None]


@dataclass(frozen=True)
class BoundaryTensor:
    """An input or output of a part, with its producer and readers as positions in the chain."""

    name: str
    type: str
    bytes: int | None  # in the sample where it was largest
    producer: int | None  # None for an input of the model, and for a tensor that nothing makes
    is_input: bool
    is_output: bool
    readers: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class PartContents:
    """What a part holds, and how it came to hold it."""

    ops: list[tuple[str, int]]  # the commonest first
    weight_bytes: int
    fallbacks: list[str]  # why its nodes are not on an earlier device
    rewrites: list[str]


@dataclass(frozen=True)
class PlanDiagram:
    """The parts and their wiring, as the page draws them."""

    parts: list[PartContents]  # in the order of the result's parts
    tensors: list[BoundaryTensor]
    compute_shares: dict[str, float]  # by device, as `partition` estimated them
    precision_shares: dict[str, dict[str, float]]
    precision_search: PrecisionSearch | None


@dataclass(frozen=True, slots=True)
class StepPoint:
    """The worst of one step over all samples. An SQNR is Inf if there is no error, and None if unmeasured."""

    step: int
    status: str  # exact, pass or fail, of every compared tensor
    max_abs_error: float | None = None  # of the outputs that are not state
    sqnr_db: float | None = None
    own_sqnr_db: float | None = None  # the least of any tensor, when its part runs on the source's values
    state_max_abs_error: float | None = None
    state_sqnr_db: float | None = None
    tokens: int = 0  # that a decoder picked: one for each sample and row of its batch
    matching_tokens: int = 0


@dataclass(frozen=True)
class Steps:
    """What `--steps` found, going round the loop of a decoder or a streaming model."""

    count: int  # that was asked for; `points` ends sooner if the chain broke
    carried: dict[str, str]  # the input that each state output was fed to
    points: list[StepPoint]
    first_failure: int | None
    token_agreement: float | None  # the share of tokens that match; None unless the model is a decoder
    first_miss: TokenMiss | None

    @property
    def tokens(self) -> int:
        return sum(point.tokens for point in self.points)

    @property
    def matching_tokens(self) -> int:
        return sum(point.matching_tokens for point in self.points)
