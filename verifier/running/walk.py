"""Take one sample along the chain, judging each part on what it is fed and on the source's own values."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from partitioner.common.errors import LoadError, RunError
from partitioner.metrics.limits import Limits, Tolerances
from partitioner.metrics.measuring import Metrics, Objection, measure
from partitioner.metrics.precision import adapted, adapted_feeds, half_between
from partitioner.model.graph import Graph
from partitioner.model.tensors import TensorSpec, Value, Values, array_dtype, dtype_name
from partitioner.parts.loading import Part
from partitioner.runtime.backend import BackendChoice, Note
from partitioner.runtime.choosing import Backends
from partitioner.runtime.runner import Runner
from verifier.results.records import CHAINED, ISOLATED, RECORDED, Finding, Row
from verifier.running import board
from verifier.running.glimpses import Glimpse


@dataclass(frozen=True)
class Setup:
    """How to compare. It holds no model, so it can be sent to another process."""

    backends: Backends
    tolerances: Tolerances
    seed: int
    specs: dict[str, TensorSpec]
    ranges: dict[str, Any]
    values: dict[str, Any]
    export: Path | None = None
    recorded: list[Path] = field(default_factory=list)  # a folder for each sample

    def seed_of(self, index: int) -> int:
        stored = board.exported_seed(self.recorded[index]) if self.recorded else None
        return self.seed << 32 | index if stored is None else stored


@dataclass
class Outcome:
    """One sample's result: numbers and words, no tensors."""

    index: int
    inputs: dict[str, str]
    glimpses: dict[str, Glimpse]
    stuck: set[str]  # dynamic sizes that had to be 1
    rows: list[Row] = field(default_factory=list)
    problems: list[Finding] = field(default_factory=list)
    own_problem: Finding | None = None  # one that the part has even on the source's values
    seconds: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Walk:
    """One sample's way along the chain. Tensors are dropped after the last part that reads them."""

    def __init__(
        self,
        source: Graph,
        setup: Setup,
        last_use: dict[str, int],
        outcome: Outcome,
        feeds: Values,
        ref: Values,
        noise: dict[BackendChoice, dict[str, float | None]],
    ) -> None:
        self._source, self._setup, self._last_use = source, setup, last_use
        self._outcome, self._ref, self._noise = outcome, ref, noise
        self._seed = setup.seed_of(outcome.index)
        self._values = dict(feeds)
        self._inexact: set[str] = set()
        self._precision: dict[str, int] = {}  # the half type that a tensor has been through

    def step(self, position: int, part: Part, runner: Runner) -> bool:
        """Run and judge one part. Return whether the chain can go on."""
        folders = self._setup.recorded
        recording = board.read_recording(folders[self._outcome.index], part, self._ref) if folders else None
        if recording is not None:
            self._judge(part, recording, RECORDED, 0)
            self._values |= {name: self._ref.get(name, value) for name, value in recording.items()}
        elif not self._run(part, runner):
            return False
        for name in (*part.graph.inputs, *part.graph.outputs):
            if self._last_use[name] == position:
                self._values.pop(name, None)
                self._ref.pop(name, None)
        return True

    def _run(self, part: Part, runner: Runner) -> bool:
        outcome = self._outcome
        specs = part.graph.inputs | part.graph.defaults
        clean = {name: self._ref.get(name, self._values[name]) for name in specs if name in self._values}
        own_half = max((half_between(value, specs[name].dtype) for name, value in clean.items()), default=0)
        half = max([own_half, *(self._precision.get(name, 0) for name in specs)])
        chained: Values | Finding = self._attempt(part, runner, adapted_feeds(self._values, specs))
        outcome.seconds[part.file] = runner.seconds
        for note in runner.notes:
            # The precision is the backend's, so it is said once for all parts.
            outcome.notes.append(str(note) if note.kind is Note.PRECISION else f"{part.file}: {note}")
        is_tainted = not self._inexact.isdisjoint(specs)
        isolated = self._attempt(part, runner, adapted_feeds(clean, specs)) if is_tainted else chained
        if isinstance(chained, Finding):
            outcome.problems.append(chained)
            outcome.own_problem = isolated if isinstance(isolated, Finding) else None
            return False
        made = {n: half_between(v, _dtype(self._ref.get(n))) for n, v in chained.items()}
        own_half = max([own_half, *made.values()])
        if own_half:
            outcome.warnings.append(
                f"{part.file} has {dtype_name(own_half)} at its boundary "
                "where the source does not, or the reverse: "
                f"its inputs and outputs were cast, and {dtype_name(own_half)} tolerances apply from there on"
            )
        half = max(half, own_half)
        rows = self._judge(part, chained, CHAINED, half)
        if not is_tainted:
            outcome.rows += [replace(row, mode=ISOLATED) for row in rows]
        elif not isinstance(isolated, Finding):
            for row, own in zip(rows, self._judge(part, isolated, ISOLATED, own_half), strict=True):
                # A looser tolerance, or an opposite error, from an earlier part must not cover for this one.
                if own.metrics.status == "fail" and row.metrics.status != "fail":
                    row.metrics = replace(
                        row.metrics.failed(*own.metrics.objections),
                        is_own_fault=True,
                        passing_atol=own.metrics.passing_atol,
                    )
        statuses = {row.tensor: row.metrics.status for row in rows}
        for name, value in chained.items():
            if name not in statuses and name in self._values:
                self._check_agreement(part, name, value, half)
            if statuses.get(name, "pass" if is_tainted else "exact") != "exact":
                self._inexact.add(name)
            self._precision[name] = half
        self._values |= chained
        return True

    def _attempt(self, part: Part, runner: Runner, feeds: Values) -> Values | Finding:
        try:
            return runner.run(feeds, self._seed)
        except (LoadError, RunError) as error:
            verb = "load" if isinstance(error, LoadError) else f"run on sample {self._outcome.index}"
            return Finding(part.file, next(iter(part.graph.outputs)), f"it will not {verb}: {error.cause}")

    def _judge(self, part: Part, outputs: Values, mode: str, half: int) -> list[Row]:
        noise = self._noise.get(self._setup.backends.of(part.device), {})
        rows = []
        for name, value in outputs.items():
            if name in self._ref:
                is_output = name in self._source.outputs
                limits = self._setup.tolerances.of(name, part.file, part.device)
                metrics = judge(value, self._ref[name], limits, half, is_output)
                role = "output" if is_output else "boundary"
                rows.append(
                    Row(
                        self._outcome.index,
                        part.file,
                        part.device,
                        name,
                        role,
                        mode,
                        metrics,
                        noise.get(name),
                    )
                )
        self._outcome.rows += rows
        return rows

    def _check_agreement(self, part: Part, name: str, value: Value, half: int) -> None:
        """Two parts make a tensor that the source lacks, so they can only be held to each other."""
        limits = self._setup.tolerances.of(name, part.file, part.device)
        if reason := judge(value, self._values[name], limits, half).reason:
            message = f"it makes {name!r}, and so does an earlier part, but they disagree: {reason}"
            self._outcome.problems.append(Finding(part.file, name, message))
            self._outcome.own_problem = self._outcome.own_problem or self._outcome.problems[-1]


def _dtype(value: Value) -> int:
    return array_dtype(value) if isinstance(value, np.ndarray) else 0


def judge(value: Value, ref: Value, limits: Limits, half: int = 0, ranked: bool = False) -> Metrics:
    """Measure, first casting a half-precision value to the source's type."""
    cast = half_between(value, _dtype(ref))
    metrics = measure(adapted(value, _dtype(ref)), ref, limits, precision=max(half, cast), ranked=ranked)
    if cast and metrics.status == "exact":
        return metrics.failed(Objection.OTHER_DTYPE()) if limits.exact else replace(metrics, status="pass")
    return metrics
