"""Run a chain of parts on their own devices, and mark its outputs as `verify` would."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from partitioner.common.errors import LoadError, RunError
from partitioner.common.progress import counting
from partitioner.layers.stretches import Stretches, Trace
from partitioner.metrics.limits import Limits, Tolerances
from partitioner.metrics.meaning import Judge
from partitioner.model.tensors import Value, Values
from partitioner.parts.part import Part
from partitioner.parts.stepping import Stepper
from partitioner.planning.accuracy.marks import Grade, Mark, Sheet
from partitioner.planning.devices.profile import Profile
from partitioner.runtime.registry import create_backend
from partitioner.runtime.runner import Runner
from partitioner.shapes.typed import TypedGraph

_REMEMBERED_BYTES = 1 << 28
_WORTH_SHAKING = 0.1  # a burden: within 10 dB of the limit
_SHAKEN_SAMPLES, _SHAKES = 2, 4
_MOST_HEADROOM = 4  # 6 dB
_SHAKE = 5e-7  # a few of float32's last places


class _Manner(NamedTuple):
    """How a chain is run."""

    is_optimised: bool
    is_isolated: bool  # each part gets the source's values, instead of the earlier parts'
    with_boundaries: bool
    shake: int | None  # the seed with which the CPU's results are changed in their last bits


class Examiner:
    def __init__(
        self, typed: TypedGraph, profile: Profile, tolerances: Tolerances, samples: list[Values]
    ) -> None:
        self.samples, self.tolerances, self.backend = samples, tolerances, create_backend(typed.choice)
        self._typed, self._compilers = typed, profile.compilers
        self._source = Stretches(typed.source, self.backend, typed.choice, typed.choice)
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
        if not chained.failing and any(compiler.optimises for compiler in compilers):
            optimised = self.grade(parts, chained.sheets, is_optimised=True)
            worst = max(chained, optimised, key=lambda grade: (bool(grade.failing), grade.burden))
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
        closest = sorted(grade.sheets.items(), key=lambda item: -item[1].burden)[:_SHAKEN_SAMPLES]
        for number, sheet in closest:
            least = sheet.burden
            for seed in range(_SHAKES if sheet.burden > _WORTH_SHAKING else 0):
                shaken = self.grade(parts, [number], grade.is_optimised, shake=seed)
                if shaken.failing:
                    return shaken
                if shaken.burden > sheet.burden:
                    sheet.outputs = shaken.sheets[number].outputs
                least = min(least, shaken.burden)
                # A few runs do not show the worst, so leave as much room again as they spread over.
                feared = sheet.burden * min(sheet.burden / max(least, 1e-9), _MOST_HEADROOM)
                if feared > 1:
                    sheet.feared = feared
                    return grade
                if sheet.burden**3 < least**2:  # twice the spread that was seen, in dB, is still safe
                    break
        return grade

    def grade(
        self,
        parts: Sequence[Part],
        numbers: Iterable[int] | None = None,
        is_optimised: bool = False,
        is_isolated: bool = False,
        shake: int | None = None,
    ) -> Grade:
        """With no `numbers`, use every sample, and mark the boundaries too."""
        backends = {device: compiler.backend(is_optimised) for device, compiler in self._compilers.items()}
        steps = [(part, Runner(part.graph, backends.get(part.device, self.backend))) for part in parts]
        chosen = list(range(len(self.samples)) if numbers is None else numbers)
        manner = _Manner(is_optimised, is_isolated, with_boundaries=numbers is None, shake=shake)
        with counting("Running parts on their devices", len(chosen) * len(parts)) as self._count:
            sheets = {number: self._sheet(steps, number, manner) for number in chosen}
        return Grade(sheets, len(self.samples), is_optimised)

    def _sheet(self, steps: list[tuple[Part, Runner]], number: int, manner: _Manner) -> Sheet:
        source, feeds, sheet = self._typed.source, self.samples[number], Sheet()
        trace = Trace(self._source, feeds | dict(self._typed.fixed), number)
        parts = [part for part, _ in steps]
        made = (name for part in parts for name in part.outputs if source.has_tensor(name))
        ref = trace.get(name for name in made if manner.with_boundaries or name in source.outputs)
        judge, chain = Judge(source, trace.__getitem__), Stepper(parts, feeds)
        for part, runner in steps:
            try:
                got = self._run(part, runner, chain, number, manner.is_optimised)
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

    def _run(self, part: Part, runner: Runner, chain: Stepper, number: int, is_optimised: bool) -> Values:
        """A part that did not change, and whose inputs did not, is not run again."""
        feeds = [chain.values[name] for name in (*part.inputs, *part.defaults) if name in chain.values]
        if part.device not in self._compilers or not all(map(_is_plain_array, feeds)):
            return chain.run(runner, number)
        digest = hashlib.sha256(f"{part.device} {number} {is_optimised}".encode())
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
