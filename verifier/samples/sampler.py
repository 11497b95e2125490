"""Turn a task into a sample: generate its inputs if need be, and run the source on them."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from onnx_seam.backends.runner import Runner
from onnx_seam.compare.numerics import is_identical
from onnx_seam.compare.runs import ChainState, Sample
from onnx_seam.data.generator import EdgeCase, InputGenerator, NoRunnableInputsError
from onnx_seam.graph.encoding import order_on_entering
from onnx_seam.graph.tensors import Value, Values, dtype_of, is_float
from onnx_seam.loop.uncached import WholeText
from onnx_seam.util.errors import LoadError, RunError, SeamError, UnsupportedError
from onnx_seam.util.notation import format_shape
from verifier.job.fixed_values import OriginalSourceRunner
from verifier.job.job import Job
from verifier.samples.reference_loop import ReferenceLoop
from verifier.samples.tasks import Task

logger = logging.getLogger(__name__)


class Sampler:
    """Runs the source, keeping its session from one sample to the next."""

    def __init__(self, job: Job) -> None:
        self._job, self._baseline = job, job.setup.backends.baseline
        self._runners: dict[bool, Runner] = {}  # by whether they have the generator's monitors
        self._can_generate = True
        self._original_source = OriginalSourceRunner(job.source, job.setup.fixed_inputs)

    @cached_property
    def _generator(self) -> InputGenerator:
        return self._job.new_input_generator()

    @cached_property
    def _reference_loop(self) -> ReferenceLoop:
        assert self._job.setup.loop is not None
        return ReferenceLoop(self._job, self._job.setup.loop)

    @cached_property
    def text(self) -> WholeText:
        """What the side without a cache has been fed in the latest loop."""
        setup = self._job.setup
        assert setup.loop is not None and setup.uncached is not None
        return WholeText(setup.loop, self._reference_loop.inputs, setup.uncached)

    def sample(self, task: Task) -> Sample:
        """Return a task's sample; in a loop, that of its last step."""
        return deque(self.steps(task), maxlen=1)[0]

    def steps(self, task: Task) -> Iterator[Sample]:
        """Yield a task's sample, or in a loop one for each step. They share the parts' state."""
        name, default = self._job.source.model.name, self._job.setup.backends.default
        try:
            yield from self._steps(task)
        except LoadError as error:
            if self._baseline != default:  # the user's choice may have what is lacking
                self._baseline, self._runners = default, {}
                yield from self.steps(task)
                return
            remedy = "Give its custom ops with --custom-ops, or try --backend reference."
            raise SeamError(
                f"the source {name} will not load in {self._baseline.name}: {error.cause}",
                remedy if isinstance(error, UnsupportedError) else "Repair it, or export it again.",
            ) from error
        except RunError as error:
            which = f"{task.number} ({task.file})" if task.file else task.number
            raise SeamError(
                f"the source {name} will not run on sample {which}: {error.cause}",
                "Check the sizes and values given with --inputs. If they are images, --shape resizes them.",
            ) from error

    def _steps(self, task: Task) -> Iterator[Sample]:
        """Run the source on a task: one sample, or one for each step of a loop."""
        number = task.number
        if task.step is not None:
            yield from self._loop(task)
        elif task.feeds is None:
            yield self._as_sample(number, *self._generator.draw(number, self._run_generated))
        else:
            yield self._as_sample(number, task.feeds, self._run(number, task.feeds, is_generated=False))

    def _loop(self, task: Task) -> Iterator[Sample]:
        """Yield the sample of each step. If only one side has a cache, the other gets the whole text."""
        number, uncached, state = task.number, self._job.setup.uncached, ChainState()
        is_generated, whole = task.feeds is None and uncached is None, dict[str, Value]()

        def run(feeds: Values, step: int) -> Values:
            if uncached is None:
                return self._run(number, feeds, is_generated, step)
            whole.update(self.text.feeds(step, feeds))
            made = self._run(number, whole if uncached.is_source else feeds, is_generated, step)
            if not uncached.is_source:
                return made
            return {name: self.text.new_rows(made[name]) for name in self._job.outputs}

        for step in self._reference_loop.steps(task, run):
            state.pairs, state.renew = step.pairs, step.renew
            sample = self._as_sample(number, step.feeds, step.results, step.number)
            if uncached is not None:
                if uncached.is_source:
                    sample = self._as_sample(number, dict(whole), {}, step.number)
                feeds, state.pairs = (step.feeds, step.pairs) if uncached.is_source else (dict(whole), {})
                ref = {name: step.results[name] for name in self._job.outputs}
                sample = replace(sample, feeds=feeds, ref=ref, align=self.text.aligned)
            yield replace(
                sample, step=step.number, state=state, tokens=self._reference_loop.token_picker(step)
            )

    def depends_on_state(self, sample: Sample) -> bool:
        """Tell whether the source, at a step of its loop, gives other outputs once its state is wiped."""
        job, loop = self._job, self._job.setup.loop
        assert loop is not None
        if job.setup.uncached:  # the other side has the whole text, so a dead cache fails
            return True
        # Lengths and token ids are carried too, and wiping those would show nothing of the caches.
        wiped = {
            name: np.zeros_like(sample.feeds[name])
            for name in loop.carried.values()
            if _holds_data(sample.feeds.get(name))
        }
        try:
            made = self._run(sample.number, sample.feeds | wiped, False, sample.step or 0) if wiped else {}
        except RunError:
            return True
        return not made or not all(
            is_identical(made[name], sample.ref[name]) for name in job.reference.predictions
        )

    def edge_case(self, number: int, case: EdgeCase) -> Sample | None:
        """Return a sample of this edge case, or None if the source does not run on one."""
        if not self._can_generate:
            return None
        try:
            drawn = self._generator.draw_edge_case(number, case, self._run_generated)
        except SeamError as error:  # the user's own inputs may be the only ones that can be had
            logger.info("Cannot generate inputs: %s", error.cause)
            self._can_generate = not isinstance(error, NoRunnableInputsError)  # the search is slow to fail
            return None
        return None if drawn is None else replace(self._as_sample(number, *drawn), is_edge_case=True)

    def _as_sample(self, number: int, feeds: Values, outputs: Values, step: int = 0) -> Sample:
        seed = self._job.setup.seed_of(number, step)
        return self._job.reference_on(self._baseline).sample(number, seed, feeds, outputs)

    def _run_generated(self, number: int, feeds: Values) -> Values:
        return self._run(number, feeds, is_generated=True)

    def _run(self, number: int, feeds: Values, is_generated: bool, step: int = 0) -> Values:
        """Run the source, and return every tensor to compare."""
        seed = self._job.setup.seed_of(number, step)
        monitors = self._generator.monitors if is_generated else []
        if bool(monitors) not in self._runners:
            self._runners[bool(monitors)] = self._job.reference_on(self._baseline).new_runner(monitors)
        outputs = self._runners[bool(monitors)].run(feeds, seed)
        self._require_accepted_shapes(outputs)
        backend = self._job.backends[self._baseline]
        return outputs | self._original_source.outputs(backend, feeds, outputs, seed)

    def _require_accepted_shapes(self, outputs: Values) -> None:
        """Raise RunError unless the source's inner tensors have the sizes at which a piece was cut out."""
        inner_inputs = self._job.reference.inner_inputs
        for part in self._job.parts if inner_inputs else ():
            for name, spec in part.inputs.items():
                if name not in inner_inputs or spec.inner is not None:
                    continue
                shape = np.shape(outputs[name])
                if not spec.accepts(shape) and order_on_entering(part.graph, name) is None:
                    raise RunError(
                        f"it gives {name!r} as {format_shape(shape)}, and {part.file} takes {spec}"
                    )

    def release(self) -> None:
        self._original_source.release()
        self._job.reference_on(self._baseline).release()
        for runner in self._runners.values():
            runner.release()


def _holds_data(value: Value) -> bool:
    """Tell whether a value holds floats, or integers that may stand for them."""
    return isinstance(value, np.ndarray) and (is_float(dtype_of(value)) or value.dtype.itemsize <= 2)
