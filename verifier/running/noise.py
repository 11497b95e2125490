"""The noise floor: how far the unsplit source strays from itself on each backend that the parts use."""

from __future__ import annotations

from partitioner.common.errors import LoadError, RunError
from partitioner.metrics.limits import Limits
from partitioner.metrics.measuring import measure
from partitioner.runtime.backend import BackendChoice
from verifier.running.job import Job
from verifier.running.samples import Sample

Floors = dict[BackendChoice, dict[str, float | None]]  # the largest error in each tensor


class NoiseMeter:
    def __init__(self, job: Job) -> None:
        choices = dict.fromkeys(map(job.choice, job.parts))
        others = [choice for choice in choices if choice != job.setup.backends.baseline]
        self._runners = {choice: job.source_runner(choice) for choice in others}

    def measure(self, sample: Sample, is_last: bool) -> tuple[Floors, list[str]]:
        """Return the floors, and a warning for each backend that gave none."""
        floors: Floors = {}
        warnings = []
        for choice, runner in list(self._runners.items()):
            if choice == sample.baseline:
                continue
            try:
                outputs = runner.run(sample.feeds, sample.seed)
            except (LoadError, RunError) as error:
                warnings.append(
                    f"there is no noise floor for {choice}, which cannot run the whole source: {error.cause}"
                )
                if isinstance(error, LoadError):
                    del self._runners[choice]
            else:
                floors[choice] = {
                    name: measure(value, sample.ref[name], Limits()).max_abs_error
                    for name, value in outputs.items()
                }
            if is_last:
                runner.release()
        return floors, warnings
