"""The runs of a verification: the parts as they are, and then in other ways that an application runs them."""

from __future__ import annotations

import logging
from dataclasses import replace

from onnx_seam.loop.samples import default_loop, later_chunks
from onnx_seam.util.errors import SeamError, SetupError
from onnx_seam.util.messages import Kind, Message, quoted
from verifier.diagnosis.blame import FaultTracker
from verifier.executors.executor import SerialExecutor
from verifier.executors.sample_result import SampleResult
from verifier.job.job import Job
from verifier.samples.sampler import Sampler
from verifier.samples.tasks import Task
from verifier.verdict.decision import idle_loop
from verifier.verdict.run_results import RunResults

logger = logging.getLogger(__name__)


class RunNote(Kind):
    """Another way in which the parts were run."""

    DEFAULT_SESSION = "the parts also ran as a default onnxruntime session does, with graph optimisation"
    FAILS_IN_DEFAULT_SESSION = (
        "the parts pass as they are, and fail as a default onnxruntime session runs them, with fused integer "
        "kernels. Those can saturate on x86 without VNNI: quantise with reduce_range=True, or, "
        "if you do not deploy there, add --graph-optimization off"
    )
    LOOPED = "the state ({listed}) was also fed back for {steps} steps"
    FAILS_IN_LOOP = (
        "the parts pass one step, and fail once the state ({listed}) is fed back for {steps} steps"
    )
    IDLE_LOOP = "feeding the state ({listed}) back showed little. {cause}"
    NOT_LOOPED = "the state ({listed}) could not be fed back: {cause}"


class Run:
    """One way of running a job's parts, with what the samples showed."""

    def __init__(self, job: Job, notes: tuple[Message, ...] = ()) -> None:
        """`notes` tell the user of this run: the first if it passes, and the second if it fails."""
        self.job, self.notes, self.sampler = job, notes, Sampler(job)
        self.results, self.faults = RunResults(job), FaultTracker(job.parts)

    def add(self, task: Task, result: SampleResult) -> Task:
        """Take a sample's result, and return the task that shows it. Of a loop, that is one step."""
        for metric in result.evaluation.metrics.values():
            metric.worst = [each._replace(file=task.file) for each in metric.worst]
        self.results.add(result)
        if result.worst_step is not None:
            task, result = task._replace(step=result.worst_step.step), result.worst_step
        self.faults.add(task, result.evaluation)
        return task


def default_session_run(job: Job) -> Run | None:
    """Return an empty run of the parts as a default session runs them, if the job asks for that."""
    notes = RunNote.DEFAULT_SESSION(), RunNote.FAILS_IN_DEFAULT_SESSION()
    return Run(job.in_default_session, notes) if job.in_default_session else None


class StateLoop:
    """Feeds a model's state back for some steps, where the user did not ask for a loop."""

    def __init__(self, job: Job) -> None:
        setup, self._job = job.setup, job
        self._tasks: list[Task] = []
        self._loop = (
            None
            if setup.loop or setup.recorded or setup.is_partial
            else default_loop(job.source, setup.backends.baseline)
        )

    def offer(self, task: Task) -> None:
        """Keep the first sample to start from, and the next few for their new inputs."""
        if self._loop and len(self._tasks) < (self._loop.steps if self._loop.chunks else 1):
            self._tasks.append(task)

    def run(self) -> Run | Message | None:
        """Return the loop's run, or why there is none, or None if the model has no state."""
        if (loop := self._loop) is None:
            return None
        facts = {"listed": quoted(loop.carried, 2), "steps": loop.steps}
        logger.info("Feeding %s back for %d steps", facts["listed"], loop.steps)
        setup = replace(self._job.setup, loop=loop, export=None, default_session=None)
        run = Run(replace(self._job, setup=setup), (RunNote.LOOPED(**facts), RunNote.FAILS_IN_LOOP(**facts)))
        sampler = Sampler(self._job)
        samples = [each.feeds or sampler.sample(each).feeds for each in self._tasks]
        task = Task(0, samples[0], loop.steps - 1, later_chunks(loop, samples))
        try:
            run.add(task, SerialExecutor(run.job, run.sampler).run_one(task))
        except SetupError:
            raise
        except SeamError as error:  # of the source, or of sizes that the user fixed
            return RunNote.NOT_LOOPED(**facts, cause=error.cause)
        run.results.fail_rows_of_missed_metrics(over="steps")
        if run.results.verdict != "fail" and (cause := next(idle_loop(run.job, run.results), None)):
            return RunNote.IDLE_LOOP(**facts, cause=cause)
        return run
