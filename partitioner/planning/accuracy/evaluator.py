"""How far a chain's tensors are from their limits.

A Mark is for one tensor, a Sheet for one sample, and a Grade for several samples. Each has a *burden*: the
error as a multiple of what the limit allows. At 37 dB, under a limit of 40 dB, it is 2.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from onnx_seam.backends.registry import create_backend
from onnx_seam.backends.runner import Runner
from onnx_seam.chain.parts import Part, Stepper
from onnx_seam.chain.subgraphs import ActivationCache, SubgraphRunner
from onnx_seam.compare.comparator import TensorComparator
from onnx_seam.compare.metrics import TensorMetrics, Violation
from onnx_seam.compare.tolerances import Limits, Tolerances
from onnx_seam.graph.tensors import Value, Values
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import LoadError, RunError
from onnx_seam.util.progress import counting
from partitioner.planning.devices.profile import Profile

RUINED = 1e12  # the burden of a result that is not finite, or that cannot be had
_TOP1_NOISE = 0.1  # a top-1 limit allows no definite noise, so burdens are counted in this much
_LEAST_ALLOWED = 1e-15
_REMEMBERED_BYTES = 1 << 28
_WORTH_SHAKING = 0.1  # a burden: within 10 dB of the limit
_SHAKEN_SAMPLES, _SHAKES = 2, 4
_MOST_HEADROOM = 4  # 6 dB
_SHAKE = 5e-7  # a few of float32's last places


class Mark(NamedTuple):
    metrics: TensorMetrics
    limits: Limits

    @property
    def has_failed(self) -> bool:
        return self.metrics.status == "fail"

    @property
    def misses(self) -> int:
        """The rows in which another class wins."""
        agreement = self.metrics.top1_agreement
        return 0 if agreement is None else round((1 - agreement) * self.metrics.top1_rows)

    @property
    def error_ratio(self) -> float:
        """The error's power over what the limits allow. It is over 1 for a failure, and roughly adds up."""
        metrics = self.metrics
        if metrics.status == "exact":
            return 0
        if any(why.kind in (Violation.NOT_FINITE, Violation.UNLIKE) for why in metrics.objections):
            return RUINED
        ratio = min(max(self._ratios(), default=0), RUINED)
        if self.has_failed or (self.misses and (metrics.top1_agreement or 0) < (self.limits.min_top1 or 0)):
            return ratio if ratio > 1 else 2
        return min(ratio, 1)

    def _ratios(self) -> Iterator[float]:
        metrics, limits = self.metrics, self.limits
        noise = 10 ** min(-metrics.least_sqnr_db / 10, 30)
        pairs = [
            (noise, None if limits.min_sqnr is None else 10 ** min(-limits.min_sqnr / 10, 30)),
            (
                1 - (1 if metrics.cosine is None else metrics.cosine),
                None if limits.min_cosine is None else 1 - limits.min_cosine,
            ),
            (metrics.mse or 0, limits.max_mse),
            (noise, None if limits.min_top1 is None else _TOP1_NOISE),
        ]
        yield from (error / max(allowed, _LEAST_ALLOWED) for error, allowed in pairs if allowed is not None)
        if limits.has_value_limit or not (limits.has_metric or limits.min_top1 is not None):
            yield min(metrics.tolerance_used, RUINED) ** 2


@dataclass
class Sheet:
    """One sample's marks, by tensor."""

    outputs: dict[str, Mark] = field(default_factory=dict)
    boundaries: list[tuple[str, Mark]] = field(default_factory=list)
    accident: str | None = None  # why the chain did not run
    feared: float = 0  # a burden over 1 that another run may well have, although this one passed

    @property
    def error_ratio(self) -> float:
        return (
            RUINED
            if self.accident
            else max([self.feared, *(mark.error_ratio for mark in self.outputs.values())])
        )


@dataclass(frozen=True)
class Grade:
    """The sheets of some samples, by number, out of `total`. The others are taken to pick the right class."""

    sheets: dict[int, Sheet]
    total: int
    is_optimized: bool = False  # the devices' parts were loaded as an application does by default

    @property
    def failing(self) -> list[int]:
        """The samples that miss a limit, the worst first."""
        poor = {
            name
            for name, rate in self._top1_rates(self.total)
            if rate < (self._marks(name)[0].limits.min_top1 or 0)
        }
        numbers = (
            number
            for number, sheet in self.sheets.items()
            if sheet.accident
            or sheet.feared
            or any(mark.has_failed or (name in poor and mark.misses) for name, mark in sheet.outputs.items())
        )
        return sorted(numbers, key=lambda number: -self.sheets[number].error_ratio)

    @property
    def error_ratio(self) -> float:
        return max(sheet.error_ratio for sheet in self.sheets.values())

    @property
    def complaint(self) -> str:
        sheet = self.sheets[self.failing[0]]
        if sheet.feared:
            return "that is too close, since it varies with the last bits of the CPU's results"
        failed = (
            f"in {name!r}, {mark.metrics.complaint}"
            for name, mark in sheet.outputs.items()
            if mark.has_failed
        )
        return sheet.accident or next(failed, "another class wins more often than --min-top1 allows")

    def __str__(self) -> str:
        """The worst figures of any output."""
        if any(sheet.accident for sheet in self.sheets.values()):
            return "a failed run"
        marks = [mark for sheet in self.sheets.values() for mark in sheet.outputs.values()]
        if all(mark.metrics.status == "exact" for mark in marks):
            return "exact"
        objections = {why.kind for mark in marks for why in mark.metrics.objections}
        figures = ["NaN or Inf"] if Violation.NOT_FINITE in objections else []
        figures += ["unequal integers"] if Violation.UNEQUAL in objections else []
        figures += ["another shape"] if Violation.UNLIKE in objections else []
        if (sqnr := min(mark.metrics.least_sqnr_db for mark in marks)) < math.inf:
            figures.append(f"{sqnr:z.1f} dB")
        cosines = [
            m.metrics.cosine
            for m in marks
            if m.limits.min_cosine is not None and m.metrics.cosine is not None
        ]
        figures += [f"cosine {min(cosines):.6f}"] if cosines else []
        rates = [rate for _, rate in self._top1_rates(len(self.sheets))]
        figures += [f"top-1 agreement {min(rates):.3g}"] if rates else []
        return ", ".join(figures) or ("not comparable" if objections else "within its limits")

    def _marks(self, name: str) -> list[Mark]:
        return [sheet.outputs[name] for sheet in self.sheets.values() if name in sheet.outputs]

    def _top1_rates(self, samples: int) -> Iterator[tuple[str, float]]:
        for name in dict.fromkeys(name for sheet in self.sheets.values() for name in sheet.outputs):
            marks = self._marks(name)
            rows = sum(mark.metrics.top1_rows for mark in marks) * samples / len(marks)
            if rows and marks[0].limits.min_top1 is not None:
                yield name, (rows - sum(mark.misses for mark in marks)) / rows


class _Manner(NamedTuple):
    """How a chain is run."""

    is_optimized: bool
    is_isolated: bool  # each part gets the source's values, instead of the earlier parts'
    with_boundaries: bool
    shake: int | None  # the seed with which the CPU's results are changed in their last bits


class Evaluator:
    def __init__(
        self, typed: TypedGraph, profile: Profile, tolerances: Tolerances, samples: list[Values]
    ) -> None:
        self.samples, self.tolerances, self.backend = samples, tolerances, create_backend(typed.choice)
        self._typed, self._compilers = typed, profile.compilers
        self._source = SubgraphRunner(typed.source, self.backend, typed.choice, typed.choice)
        self._results: dict[bytes, Values] = {}  # of slow runs, by the part and its inputs

    def limits_of_outputs(self, parts: Sequence[Part]) -> dict[str, Limits]:
        return {
            name: self.tolerances.of(name, part.file, part.device)
            for part in parts
            for name in part.outputs
            if name in self._typed.source.outputs
        }

    def check(self, parts: Sequence[Part]) -> Grade:
        """Grade every sample in each way that the parts will be run, and return the worst.

        `verify` runs the chain, and each part on the source's own values. An application optimises them.
        """
        chained = worst = self.grade(parts)
        compilers = (self._compilers[part.device] for part in parts if part.device in self._compilers)
        if not chained.failing and any(compiler.optimizes for compiler in compilers):
            optimized = self.grade(parts, chained.sheets, is_optimized=True)
            worst = max(chained, optimized, key=lambda grade: (bool(grade.failing), grade.error_ratio))
        if worst.failing:
            return worst
        isolated = self.grade(parts, is_isolated=True)
        for number, sheet in isolated.sheets.items():
            if any(mark.has_failed for mark in sheet.outputs.values()):
                return isolated
            worst.sheets[number].boundaries = chained.sheets[number].boundaries + sheet.boundaries
        return self._with_bad_luck(parts, worst)

    def _with_bad_luck(self, parts: Sequence[Part], grade: Grade) -> Grade:
        """Another CPU's last bits decide how the device rounds, and some models amplify that by many dB."""
        if not any(
            a.device not in self._compilers and b.device in self._compilers for a, b in pairwise(parts)
        ):
            return grade
        closest = sorted(grade.sheets.items(), key=lambda item: -item[1].error_ratio)[:_SHAKEN_SAMPLES]
        for number, sheet in closest:
            least = sheet.error_ratio
            for seed in range(_SHAKES if sheet.error_ratio > _WORTH_SHAKING else 0):
                shaken = self.grade(parts, [number], grade.is_optimized, shake=seed)
                if shaken.failing:
                    return shaken
                if shaken.error_ratio > sheet.error_ratio:
                    sheet.outputs = shaken.sheets[number].outputs
                least = min(least, shaken.error_ratio)
                # A few runs do not show the worst, so leave as much room again as they spread over.
                feared = sheet.error_ratio * min(sheet.error_ratio / max(least, 1e-9), _MOST_HEADROOM)
                if feared > 1:
                    sheet.feared = feared
                    return grade
                if sheet.error_ratio**3 < least**2:  # twice the spread that was seen, in dB, is still safe
                    break
        return grade

    def grade(
        self,
        parts: Sequence[Part],
        numbers: Iterable[int] | None = None,
        is_optimized: bool = False,
        is_isolated: bool = False,
        shake: int | None = None,
    ) -> Grade:
        """With no `numbers`, use every sample, and mark the boundaries too."""
        backends = {device: compiler.backend(is_optimized) for device, compiler in self._compilers.items()}
        steps = [(part, Runner(part.graph, backends.get(part.device, self.backend))) for part in parts]
        chosen = list(range(len(self.samples)) if numbers is None else numbers)
        manner = _Manner(is_optimized, is_isolated, with_boundaries=numbers is None, shake=shake)
        with counting("Running parts on their devices", len(chosen) * len(parts)) as self._count:
            sheets = {number: self._sheet(steps, number, manner) for number in chosen}
        return Grade(sheets, len(self.samples), is_optimized)

    def _sheet(self, steps: list[tuple[Part, Runner]], number: int, manner: _Manner) -> Sheet:
        source, feeds, sheet = self._typed.source, self.samples[number], Sheet()
        trace = ActivationCache(self._source, feeds | dict(self._typed.fixed), number)
        parts = [part for part, _ in steps]
        made = (name for part in parts for name in part.outputs if source.has_tensor(name))
        ref = trace.get(name for name in made if manner.with_boundaries or name in source.outputs)
        judge, chain = TensorComparator(source, trace.__getitem__), Stepper(parts, feeds)
        for part, runner in steps:
            try:
                got = self._run(part, runner, chain, number, manner.is_optimized)
            except (LoadError, RunError) as error:
                return Sheet(accident=f"{part.file} will not run on sample {number}: {error.cause}")
            for name in filter(ref.__contains__, got):
                limits, is_output = self.tolerances.of(name, part.file, part.device), name in source.outputs
                mark = Mark(judge.measure(name, got[name], ref[name], limits, is_output=is_output), limits)
                if is_output:
                    sheet.outputs[name] = mark
                else:
                    sheet.boundaries.append((name, mark))
            if manner.shake is not None and part.device not in self._compilers:
                got = {name: _shaken(value, manner.shake) for name, value in got.items()}
            chain.advance({name: ref.get(name, got[name]) for name in got} if manner.is_isolated else got)
            self._count()
        return sheet

    def _run(self, part: Part, runner: Runner, chain: Stepper, number: int, is_optimized: bool) -> Values:
        """A part that did not change, and whose inputs did not, is not run again."""
        feeds = [chain.values[name] for name in (*part.inputs, *part.defaults) if name in chain.values]
        if part.device not in self._compilers or not all(map(_is_plain_array, feeds)):
            return chain.run(runner, number)
        digest = hashlib.sha256(f"{part.device} {number} {is_optimized}".encode())
        digest.update(part.model.proto.SerializeToString())
        for value in feeds:
            digest.update(str(value.shape).encode() + value.tobytes())
        key = digest.digest()
        self._results[key] = result = self._results.pop(key, None) or chain.run(runner, number)
        while sum(map(_bytes_in, self._results.values())) > _REMEMBERED_BYTES:
            del self._results[next(iter(self._results))]  # the one that was used longest ago
        return result


def _bytes_in(values: Values) -> int:
    return sum(getattr(value, "nbytes", 0) for value in values.values())


def _shaken(value: Value, seed: int) -> Value:
    """Whole numbers stay, as they may be counts or a mask, on which every CPU agrees."""
    if not isinstance(value, np.ndarray) or value.dtype != np.float32:
        return value
    factors = 1 - _SHAKE * np.random.default_rng(seed).random(value.shape)
    return np.where(value == np.round(value), value, value * factors).astype(np.float32)


def _is_plain_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype != object
