"""Run samples one after another in this process, which is also what each worker does."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from verifier.running.board import export_inputs, export_part
from verifier.running.comparing import Comparer
from verifier.running.ideal import ideal_steps
from verifier.running.job import Job
from verifier.running.outcome import Outcome
from verifier.running.samples import Sampler
from verifier.running.tasks import Task

T = TypeVar("T")
Work = Callable[[Job, Sampler], T]


class Serial:
    workers = 1

    def __init__(self, job: Job, sampler: Sampler) -> None:
        self._job, self._sampler, self._comparer = job, sampler, Comparer(job)

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Outcome]]:
        for task, following in itertools.pairwise(itertools.chain(tasks, [None])):
            assert task is not None
            yield task, self.run_one(task, is_last=following is None)

    def each(self, works: Sequence[Work[T]]) -> Iterator[T]:
        return map(self.do, works)

    def do(self, work: Work[T]) -> T:
        return work(self._job, self._sampler)

    def run_one(self, task: Task, is_last: bool = False) -> Outcome:
        """After the last task, sessions are let go as soon as they have run."""
        if task.step is not None:
            from verifier.running.loop.course import run_loop

            return run_loop(self._job, self._sampler, self._comparer, task)
        sample = self._sampler.sample(task)
        if is_last:
            self._sampler.release()
        if root := self._job.setup.export:
            folder = export_inputs(root, sample.number, sample.seed, self._job.source, sample.feeds)
            for step in ideal_steps(self._job, sample):
                export_part(folder, *step)
        return self._comparer.compare(sample, is_last)
