"""Choose what to run, and get the source's values for it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from partitioner.common.errors import LoadError, RunError, SeamError, UnsupportedError
from partitioner.common.notation import whole_number
from partitioner.inputs.dimensions import VARIANTS
from partitioner.inputs.generated import InputGenerator
from partitioner.inputs.given import GivenSamples
from partitioner.inputs.intake import Intake
from partitioner.model.graph import Graph
from partitioner.model.tensors import Values
from partitioner.options.shared import InputOptions
from partitioner.runtime.backend import BackendChoice
from verifier.running.job import Job
from verifier.running.sizes import InputSizes


class Task(NamedTuple):
    """A sample that is yet to be run."""

    number: int
    feeds: Values | None  # None: generate them


class Tasks(NamedTuple):
    items: Iterable[Task]
    total: int  # 0 if it is not known in advance
    are_given: bool


class Sample(NamedTuple):
    number: int
    seed: int  # of random ops
    feeds: Values
    ref: Values  # the source's inputs, outputs and boundary tensors
    baseline: BackendChoice  # what ran the source
    is_generated: bool


def choose_tasks(
    source: Graph, options: InputOptions, recordings: list[Path], sizes: InputSizes, intake: Intake
) -> Tasks:
    """Take the user's samples, or else those that a board was given, or else generate some."""
    count = None if options.samples is None else whole_number(options.samples, "--samples", 1)
    inputs = options.inputs
    if recordings:
        count = min(count or len(recordings), len(recordings))
        if inputs is None and source.inputs:
            inputs = recordings
    if inputs is None:
        total = count or VARIANTS
        return Tasks((Task(number, None) for number in range(total)), total, are_given=False)
    given = GivenSamples(inputs, intake)
    total = min(filter(None, (given.count, count)), default=0)
    feeds = itertools.islice(sizes.checked(given), count)
    return Tasks(itertools.starmap(Task, enumerate(feeds)), total, are_given=True)


class Sampler:
    """Runs the source, keeping its session from one sample to the next."""

    def __init__(self, job: Job) -> None:
        self._job, self._baseline = job, job.setup.backends.baseline
        self._runner = job.source_runner(self._baseline)

    @cached_property
    def _generator(self) -> InputGenerator:
        source, setup = self._job.source, self._job.setup
        return InputGenerator(source, setup.specs, seed=setup.seed, ranges=setup.ranges, values=setup.values)

    def sample(self, task: Task) -> Sample:
        name, general = self._job.source.model.name, self._job.setup.backends.general
        try:
            if task.feeds is None:
                feeds, outputs = self._generator.draw(task.number, self._run)
            else:
                feeds, outputs = task.feeds, self._run(task.number, task.feeds)
        except LoadError as error:
            if self._baseline != general:  # the user's choice may have what is lacking
                self._baseline, self._runner = general, self._job.source_runner(general)
                return self.sample(task)
            remedy = "Give its custom ops with --custom-ops, or try --backend reference."
            raise SeamError(
                f"the source {name} will not load in {self._baseline.name}: {error.cause}",
                remedy if isinstance(error, UnsupportedError) else "Repair it, or export it again.",
            ) from error
        except RunError as error:
            raise SeamError(
                f"the source {name} will not run on sample {task.number}: {error.cause}",
                "Check the sizes and values given with --inputs.",
            ) from error
        seed = self._job.setup.seed_of(task.number)
        return Sample(task.number, seed, feeds, feeds | outputs, self._baseline, task.feeds is None)

    def _run(self, number: int, feeds: Values) -> Values:
        return self._runner.run(feeds, self._job.setup.seed_of(number))

    def release(self) -> None:
        self._runner.release()
