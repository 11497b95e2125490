"""The noise floor: how far the unsplit source strays from itself on each backend that the parts use."""

from __future__ import annotations

from partitioner.common.errors import LoadError, RunError
from partitioner.metrics.limits import Limits
from partitioner.metrics.measuring import measure
from partitioner.runtime.backend import BackendChoice
from partitioner.runtime.runner import Runner
from verifier.running.job import Job
from verifier.running.samples import Sample

Floors = dict[BackendChoice, dict[str, float | None]]  # the largest error in each tensor


class NoiseMeter:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._choices = list(dict.fromkeys(map(job.choice, job.parts)))
        self._runners: dict[BackendChoice, Runner] = {}

    def measure(self, sample: Sample, is_last: bool) -> tuple[Floors, list[str]]:
        """Return the floors, and a warning for each backend that gave none."""
        floors: Floors = {}
        warnings = []
        for choice in [choice for choice in self._choices if choice != sample.baseline]:
            if choice not in self._runners:
                self._runners[choice] = self._job.source_runner(choice)
            runner = self._runners[choice]
            try:
                outputs = runner.run(sample.feeds, sample.seed)
            except (LoadError, RunError) as error:
                warnings.append(
                    f"there is no noise floor for {choice}, which cannot run the whole source: {error.cause}"
                )
                if isinstance(error, LoadError):
                    self._choices.remove(choice)
            else:
                floors[choice] = {
                    name: measure(value, sample.ref[name], Limits()).max_abs_error
                    for name, value in outputs.items()
                }
            if is_last:
                runner.release()
        return floors, warnings
