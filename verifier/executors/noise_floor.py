"""The noise floor: how far the unsplit source differs from itself on a backend that some parts use.

A device may crash or hang on nodes that its parts were spared, so the source runs in a worker, under a time
limit, and only to explain a failure.
"""

from __future__ import annotations

import logging
import weakref
from dataclasses import replace

from onnx_seam.backends.adapter import FileSession
from onnx_seam.backends.base import BackendChoice
from onnx_seam.backends.isolation import Isolated
from onnx_seam.backends.runner import Runner
from onnx_seam.compare.comparator import TensorComparator
from onnx_seam.compare.runs import Runtime, Sample
from onnx_seam.compare.tolerances import Limits
from onnx_seam.graph.storage.model import Model
from onnx_seam.util.errors import LoadError, RunError, SeamError
from verifier.job.job import Job

logger = logging.getLogger(__name__)


class NoiseFloor:
    """Measures the noise floor on one backend. After the source has failed there once, it tries no more."""

    def __init__(self, job: Job, choice: BackendChoice) -> None:
        self.failure: str | None = None  # why the backend cannot run the source
        self._job, self._choice, isolated = job, choice, Isolated(choice)
        if not choice.python:  # whose host the parts share
            weakref.finalize(self, isolated.stop)
        self._runner: Runner | None = None
        self._backend = _InWorker(isolated)
        self._is_unavailable = False

    def errors(self, sample: Sample) -> dict[str, float | None]:
        """Return each tensor's largest error on a sample, or nothing if there is no floor."""
        if self.failure or self._is_unavailable:
            return {}
        logger.info("Running the unsplit source on %s, for the noise floor", self._choice)
        if self._runner is None:
            runtime = Runtime(self._choice, self._backend)
            self._runner = replace(self._job.reference_on(self._choice), runtime=runtime).new_runner()
        try:
            outputs = self._runner.run(sample.feeds, sample.seed)
        except (LoadError, RunError) as error:
            self.failure = error.cause
            return {}
        except SeamError as error:  # as for a backend that only this process can import
            logger.info("There is no noise floor: %s", error.cause)
            self._is_unavailable = True
            return {}
        if self._backend.took_nothing:
            return {}  # it would be the CPU's floor, which is 0
        if self._runner.is_random and not self._choice.has_same_random_stream(sample.baseline):
            return {}  # other random numbers would pass for the backend's error
        comparator = TensorComparator(self._job.source, sample.fetch, sample.baseline.custom_ops)
        return {
            name: comparator.measure(name, value, sample.ref[name], Limits()).max_abs_error
            for name, value in outputs.items()
        }


class _InWorker:
    """A backend whose sessions live in a worker."""

    def __init__(self, isolated: Isolated) -> None:
        self._isolated, self.took_nothing = isolated, False

    def load(self, model: Model) -> FileSession:
        session = self._isolated.backend().load(model)
        self.took_nothing = {placement.is_on_device for placement in session.placements or ()} == {False}
        return session
