"""The noise floor: how far the unsplit source strays from itself on each backend that the parts use."""

from __future__ import annotations

from typing import NamedTuple

from partitioner.common.errors import LoadError, RunError
from partitioner.metrics.limits import Limits
from partitioner.metrics.meaning import Judge
from partitioner.runtime.backend import BackendChoice, Note
from partitioner.runtime.runner import Runner
from verifier.running.carrying import Carried, fed_back
from verifier.running.job import Job
from verifier.running.samples import Sample


class Noise(NamedTuple):
    floors: dict[BackendChoice, dict[str, float | None]]  # the largest error in each tensor
    failures: dict[BackendChoice, str]  # why a backend cannot run the whole source


class NoiseMeter:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._choices = list(dict.fromkeys(map(job.choice, job.parts)))
        self._runners: dict[BackendChoice, Runner] = {}
        self._unloadable: dict[BackendChoice, str] = {}

    def measure(self, sample: Sample, is_last: bool, carried: Carried) -> Noise:
        noise = Noise({}, dict(self._unloadable))
        for choice in self._choices:
            if choice == sample.baseline or choice in self._unloadable:
                continue
            if choice not in self._runners:
                self._runners[choice] = self._job.source_runner(choice)
            try:
                own_state = carried.unsplit.setdefault(choice, {})
                outputs = self._runners[choice].run(sample.feeds | own_state, sample.seed)
            except (LoadError, RunError) as error:
                noise.failures[choice] = error.cause
                if isinstance(error, LoadError):
                    self._unloadable[choice] = error.cause
            else:
                own_state |= fed_back(outputs, sample.turn.pairs if sample.turn else {})
                judge = Judge(self._job.source, sample.fetch)
                took_nothing = any(note.kind is Note.TOOK_NOTHING for note in self._runners[choice].notes)
                noise.floors[choice] = {
                    name: judge.measure(name, value, sample.ref[name], Limits()).max_abs_error
                    for name, value in outputs.items()
                    if not took_nothing  # it would be the CPU's floor, which is 0
                }
            if is_last:
                self._runners[choice].release()
        return noise
