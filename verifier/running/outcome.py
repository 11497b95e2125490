"""What one sample showed."""

from __future__ import annotations

from dataclasses import dataclass, field

from partitioner.parts.findings import Finding
from verifier.results.rows import Row
from verifier.results.steps import StepPoint, TokenMiss
from verifier.running.glimpses import Glimpse


@dataclass
class Outcome:
    """One sample's result: numbers and words, no tensors."""

    sample: int
    inputs: dict[str, str]
    glimpses: dict[str, Glimpse]
    stuck: set[str]  # dynamic sizes that had to be 1
    rows: list[Row] = field(default_factory=list)
    problems: list[Finding] = field(default_factory=list)
    own_problem: Finding | None = None  # one that the part has even on the source's values
    seconds: dict[str, float] = field(default_factory=dict)
    load_seconds: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    overflow: Finding | None = None  # the first in the chain
    empty: set[str] = field(default_factory=set)  # inputs that held nothing
    step: int = 0
    miss: TokenMiss | None = None  # the first
    # Where it gathers the steps of a loop:
    points: list[StepPoint] = field(default_factory=list)
    telling: Outcome | None = None  # the step to look at more closely
