"""Find the layer that explains most of a failure: by its own error, and by what that does further on."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from onnx_seam.chain.manifest import RAISE_OPSET
from onnx_seam.chain.parts import Finding, Part
from onnx_seam.compare.comparator import TensorComparator
from onnx_seam.compare.metrics import TensorMetrics, Violation
from onnx_seam.compare.results import TensorResult
from onnx_seam.compare.runs import Sample
from onnx_seam.compare.thresholds import (
    AS_COSTLY_DB,
    BEYOND_ROUNDING_DB,
    EXPLAINS_LITTLE_DB,
    EXPLAINS_MOST_DB,
    GROSS_ERROR_DB,
    NEGLIGIBLE_LAYER_DB,
    NOTABLY_CLIPPED,
)
from onnx_seam.compare.tolerances import Limits
from onnx_seam.graph.tensors import dtype_name, dtype_of, is_float, numpy_dtype
from onnx_seam.sensitivity.effects import effect_on
from onnx_seam.sensitivity.pairing import Layer, Pairing
from onnx_seam.util.errors import LoadError, RunError
from onnx_seam.util.messages import counted, quoted
from onnx_seam.util.progress import with_progress
from verifier.diagnosis.layer_walk import LayerWalk, Sides, changed_names
from verifier.diagnosis.ranking import clipped_share
from verifier.diagnosis.reproducer import REPRODUCER, options_to_repeat, write_reproducer
from verifier.job.job import Job
from verifier.results import Blame

_MOST_WEIGHED = 64
_MOST_HELD_BYTES = 1 << 28
_FEW = 3


class _Lead(NamedTuple):
    part: Part
    pairing: Pairing
    layer: Layer
    position: int


class Tracer:
    """Works on one sample that shows the failure."""

    def __init__(
        self, job: Job, sample: Sample, changes: list[Finding], folder: Path | None, missed_rate: str | None
    ) -> None:
        """A reproducer is written into `folder`."""
        self._job, self._sample, self._changes, self._folder = job, sample, changes, folder
        self._walk = LayerWalk(Sides(job, sample.baseline), sample)
        self._judge = TensorComparator(job.source, self._walk.source.__getitem__)
        self._missed_rate = missed_rate
        self._strays: list[float] = []  # the own SQNR of each layer that differs

    def breaking(self, parts: list[Part], blame: Blame) -> Blame:
        """For a part that will not run, take the first layer that does not either, or that is far off.

        Wrong sizes or indices stop a part more often than wrong floats do, and rounding hardly ever does.
        """
        wrong, rank = None, (True, float(BEYOND_ROUNDING_DB))
        for lead in self._leads(parts, will_not_run=True):
            layer = lead.layer
            if layer.own.db == -math.inf:
                return self._blamed(lead, blame)
            holds_floats = is_float(dtype_of(layer.ref))
            own_rank = holds_floats, layer.own.db if holds_floats else 0
            if own_rank < rank:
                wrong, rank = lead, own_rank
        return blame if wrong is None else self._blamed(wrong, blame)

    def costliest(self, parts: list[Part], failing: list[TensorResult], blame: Blame) -> Blame:
        """`failing` are the sample's rows that are to be explained."""
        leads = self._worst(self._leads(parts, will_not_run=False))
        if not leads or [lead.part.file for lead in leads] == [blame.part]:
            return self._blamed(leads[0], blame) if leads else blame
        whole = min(figure(row.metrics) for row in failing)
        targets = [row.tensor for row in failing]
        effects = []
        for lead in leads:
            effects.append((self._effect(lead.layer, targets), lead.position, lead))
            if len(effects) >= _FEW and min(item[0] for item in effects) <= whole + EXPLAINS_MOST_DB:
                break
        effect, _, lead = min(effects, key=lambda item: item[:2])
        if effect == math.inf:
            lead = leads[0]
        lead = self._maker_if_as_costly(lead, effect, leads, targets)
        sharers = self._sharers(lead.layer)
        if (
            lead.part.file != blame.part
            and whole + EXPLAINS_LITTLE_DB < effect < math.inf
            and sharers <= _FEW
        ):
            return replace(blame, reason=f"{blame.reason}; none of its layers shows that when it runs alone")
        blame = self._blamed(lead, blame)
        if effect > whole + EXPLAINS_MOST_DB and sharers > _FEW:
            spread = f"the error is spread over {counted(sharers, 'layer')}, and no one of them explains it"
            return replace(blame, reason=f"{spread}. This one costs the most: {blame.reason}", is_spread=True)
        return blame

    def _maker_if_as_costly(
        self, lead: _Lead, effect: float, leads: list[_Lead], targets: list[str]
    ) -> _Lead:
        """A quantiser counts for the layers on both sides of it. Its scale is that of the first's result."""
        layer = lead.layer
        makers = (each for each in leads if layer.is_quantized and each.layer.tensor in layer.reads.values())
        return next(
            (each for each in makers if abs(self._effect(each.layer, targets) - effect) <= AS_COSTLY_DB),
            lead,
        )

    def _sharers(self, costliest: Layer) -> int:
        """Count the layers that may share the blame. Rounding does not share it with a gross fault."""
        own = costliest.own.db
        bound = GROSS_ERROR_DB if own < GROSS_ERROR_DB else own + NEGLIGIBLE_LAYER_DB
        return sum(db < bound for db in self._strays)

    def _leads(self, parts: list[Part], will_not_run: bool) -> Iterator[_Lead]:
        job, walk = self._job, self._walk
        for part in parts:
            choice = job.choice(part)
            is_plain = choice == self._sample.baseline
            layers = walk.layers(part, choice, changed_names(part, self._changes) if is_plain else None)
            for layer in with_progress(layers, f"Looking for the node in {part.file}", 0):
                # Another backend may refuse a node alone that it runs well enough among the others.
                is_excused = layer.failure is not None and not (will_not_run or is_plain)
                if layer.own.noise and not is_excused:
                    self._strays.append(layer.own.db)
                    if not will_not_run:
                        walk.compensated.hear_if_far_off(layer)
                    yield _Lead(part, walk.pairing, layer, len(self._strays))

    def _worst(self, leads: Iterator[_Lead]) -> list[_Lead]:
        """Keep those with the largest errors of their own, as many as can be held."""
        kept: list[_Lead] = []
        for lead in leads:
            kept = sorted([*kept, lead], key=lambda each: (each.layer.own.db, each.position))[:_MOST_WEIGHED]
            while (
                len(kept) > _FEW
                and sum(2 * getattr(k.layer.ref, "nbytes", 0) for k in kept) > _MOST_HELD_BYTES
            ):
                kept.pop()
        return [lead for lead in kept if lead.layer.tensor not in self._walk.compensated.cleared]

    def _effect(self, layer: Layer, targets: list[str]) -> float:
        """Return the least SQNR among the targets, if this layer alone were the part's."""
        if layer.failure is not None:
            return -math.inf
        effects = effect_on(self._walk.source, layer.results, targets, self._judge.sqnr_db)
        return -math.inf if effects is None else min(effects.values(), default=math.inf)

    def _blamed(self, lead: _Lead, blame: Blame) -> Blame:
        job, layer, part = self._job, lead.layer, lead.part
        limits = job.limits(layer.tensor, part)
        metrics = None if layer.failure else self._judge.measure(layer.tensor, layer.got, layer.ref, limits)
        theirs = job.source.nodes[layer.node]
        blame = replace(
            blame,
            part=part.file,
            node=theirs.name or part.graph.nodes[part.graph.producer[layer.end.made]].name or None,
            tensor=layer.tensor,
            op=theirs.op_type,
            reason=f"it will not run: {layer.failure}"
            if metrics is None
            else _reason(layer, metrics, limits, self._missed_rate, is_output=layer.tensor in job.outputs),
        )
        blame = replace(blame, reason="; ".join([blame.reason, *self._asides(lead)]))
        with contextlib.suppress(LoadError, RunError):
            if self._folder is not None and write_reproducer(lead.pairing, layer, self._folder / REPRODUCER):
                options = options_to_repeat(
                    job.choice(part), self._sample.baseline, _to_fail(limits, metrics)
                )
                return replace(blame, reproducer=REPRODUCER, reproducer_options=list(options))
        return blame

    def _asides(self, lead: _Lead) -> Iterator[str]:
        """Name values that do not fit, the rule that made the layer, and earlier parts that hold some."""
        if (clipped := clipped_share(lead.pairing, lead.layer) or 0) >= NOTABLY_CLIPPED:
            yield f"one of its quantisers clips {clipped:.0%} of the values"
        choice = self._job.choice(lead.part)
        if choice.computes_in_float16 and (peak := _peak(lead.layer)) > float(np.finfo(np.float16).max):
            yield (
                f"its values reach {peak:.3g}, and {choice.provider} computes in float16, "
                "which ends at 65504. Given --min-sqnr, partition moves such nodes to the CPU"
            )
        graph = lead.part.graph
        rule = self._job.setup.rewritten.get(graph.label(graph.producer[lead.layer.end.made]))
        if rule not in (None, RAISE_OPSET):
            yield f"{rule} rewrote it"
        if supplies := self._unpaired_supplies(lead):
            names = quoted((name for given in supplies.values() for name in given), 2)
            yield f"the fault may lie in {quoted(supplies)}, as nothing in the source is like {names}"

    def _unpaired_supplies(self, lead: _Lead) -> dict[str, list[str]]:
        """A layer also answers for earlier parts' nodes, if what they hand on could not be paired."""
        job, graph = self._job, lead.part.graph
        wanted = {name for at in lead.layer.ours for name in graph.reads[at] if name in lead.part.inputs}
        wanted -= lead.pairing.pairs.keys()
        supplies: dict[str, list[str]] = {}
        for part in reversed(job.parts[: job.parts.index(lead.part)]):
            if given := [name for name in part.outputs if name in wanted]:
                supplies = {part.file: given} | supplies
                reads = {name for at in part.graph.ancestors(given) for name in part.graph.reads[at]}
                wanted.update(name for name in reads & part.inputs.keys() if not job.source.has_tensor(name))
        return supplies


def figure(metrics: TensorMetrics) -> float:
    return -math.inf if metrics.is_incomparable else metrics.least_sqnr_db


def _to_fail(limits: Limits, metrics: TensorMetrics | None) -> Limits:
    """Return limits that flags can spell. A layer that meets them is held to no difference at all."""
    if metrics is not None and metrics.status != "fail":
        return Limits(exact=True)
    if limits.scaled_atol is None or limits.atol is not None:
        return replace(limits, scaled_atol=None)
    return replace(limits, scaled_atol=None, atol=metrics.atol if metrics else None)


def _peak(layer: Layer) -> float:
    holds_floats = is_float(dtype_of(layer.ref))
    return float(np.abs(layer.ref[np.isfinite(layer.ref)]).max(initial=0)) if holds_floats else 0


def _reason(
    layer: Layer, metrics: TensorMetrics, limits: Limits, missed_rate: str | None, is_output: bool
) -> str:
    if layer.half and metrics.inf_count > metrics.ref_inf_count:
        peak = _peak(layer)
        overflows = f"it overflows {dtype_name(layer.half)}"
        if peak <= float(ml_dtypes.finfo(numpy_dtype(layer.half)).max):  # type: ignore[no-untyped-call]
            return f"{overflows} on the way to its result, on the source's own inputs"
        return f"{overflows}: on the source's own inputs, its values reach {peak:.3g}"
    stray = f"on the source's own inputs, it is off by up to {metrics.max_abs_error or 0:.3g}"
    is_of_channels = metrics.sqnr_db is not None and metrics.least_sqnr_db < metrics.sqnr_db
    measured = "the SQNR of its small channels" if is_of_channels else "its SQNR"
    sqnr = f"on the source's own inputs, {measured} is {metrics.least_sqnr_db:.3g} dB"
    if metrics.status != "fail" and missed_rate:
        return f"{sqnr}, which changes what the model picks: {missed_rate}"
    if metrics.status != "fail" and is_output:
        return (
            f"{sqnr if limits.has_metric else stray}: within tolerance alone, but not with the other errors"
        )
    if metrics.status != "fail" and (limits.has_metric or limits.min_top1 is not None):
        return f"{sqnr}: within its own limits, but later tensors fail theirs"
    if metrics.status != "fail":
        return f"{stray}: within tolerance, but that grows later"
    if metrics.fails_only_by(Violation.VALUES):
        return f"{stray}, at {metrics.mismatches:,} of {metrics.elements:,} places"
    return f"on the source's own inputs, {metrics.explanation}"
