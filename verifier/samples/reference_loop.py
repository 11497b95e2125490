"""Run the source's loop, for --steps. No part's result enters it, so any step can be reached again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, partial

import numpy as np

from onnx_seam.compare.runs import TokenPicker
from onnx_seam.data.generator import InputGenerator
from onnx_seam.graph.tensors import Values
from onnx_seam.loop.feeds import LoopInputs, LoopStep
from onnx_seam.loop.roles import Loop
from onnx_seam.util.errors import RunError, SeamError
from onnx_seam.util.notation import format_shape
from verifier.job.job import Job
from verifier.samples.tasks import Task

_RunStep = Callable[[Values, int], Values]  # takes the inputs and the step


class ReferenceLoop:
    """Runs the source step by step, on its own state and its own tokens."""

    def __init__(self, job: Job, loop: Loop) -> None:
        self._job, self._loop = job, loop
        self._declared = job.fed_graph.all_inputs
        self.inputs = LoopInputs(loop, job.setup.specs, self._declared)

    @cached_property
    def _generator(self) -> InputGenerator:
        """A generator apart from the sampler's, since sizes that start a loop may not suit a past."""
        return self._job.new_input_generator(later_tokens=self._loop.steps - 1)

    def steps(self, task: Task, run: _RunStep) -> Iterator[LoopStep]:
        """Yield the inputs of each step, and what the source makes of them."""
        given = iter(task.chunks)

        def chunks_after(step: LoopStep) -> Values:
            return next(given, None) or self._drawn_chunks(task.number, step.number + 1, step.feeds)

        def run_after(last: LoopStep, feeds: Values) -> Values:
            step = last.number + 1
            self._require_accepted_shapes(last.feeds, feeds, step)
            try:
                return run(feeds, step)
            except RunError as error:
                raise SeamError(
                    f"the source {self._job.source.model.name} will not run on sample {task.number} "
                    f"at step {step}: {error.cause}",
                    f"If it has reached its longest length, give --steps {step} or a shorter prompt. "
                    "Otherwise check that all its state is paired, with --carry OUTPUT=INPUT.",
                ) from error

        for step in self.inputs.steps(*self._first_step(task, run), run_after, chunks_after):
            yield step
            is_full = self.inputs.is_full_after(step)
            if step.number == task.step or (is_full and not self._job.setup.is_loop_requested):
                return
            if is_full:
                raise SeamError(
                    f"after step {step.number} of sample {task.number}, the cache is full, "
                    f"at {step.past + step.new} tokens",
                    f"Give --steps {step.number + 1}, a shorter prompt, or a larger cache with --dim.",
                )

    def token_picker(self, step: LoopStep) -> TokenPicker | None:
        decoding = self._loop.decoding
        return decoding and TokenPicker(decoding.scores, partial(self.inputs.next_tokens, step.feeds))

    def _first_step(self, task: Task, run: _RunStep) -> tuple[Values, Values]:
        """Return the first step's inputs and results. Its caches are empty if the source allows that."""
        setup, state = self._job.setup, set(self._loop.carried.values())
        overridden = {*setup.values, *(state.intersection(setup.ranges) - self._loop.caches.keys())}
        chosen = overridden.union(task.feeds or ())

        def attempt(_: int, drawn: Values) -> Values:
            feeds = self.inputs.first_inputs(drawn, chosen, has_a_past=False)
            try:
                return run(feeds, 0) | feeds
            except RunError as first:
                # A decoder that was exported for the later steps alone needs a past.
                feeds = self.inputs.first_inputs(drawn, chosen, has_a_past=True)
                try:
                    return run(feeds, 0) | feeds
                except RunError:
                    raise first from None

        if task.feeds is None:
            drawn, made = self._generator.draw(task.number, attempt)
        else:
            drawn, made = self._generator.complete_sample(task.feeds, attempt)
        return {name: made[name] for name in self._declared if name in drawn}, made

    def _drawn_chunks(self, number: int, step: int, feeds: Values) -> Values:
        """Generate a step's new inputs, such as the next chunk of audio."""
        chunks = self._generator.redraw(number, step, feeds, self._loop.chunks)
        if self._loop.takes_single_rows and self._loop.sequence:  # a prompt's worth comes only once
            first, axis = self._loop.sequence
            length = (self._declared[first].shape or ())[axis]
            for name, chunk in chunks.items():
                for at in (at for at, size in enumerate(self._declared[name].shape or ()) if size == length):
                    chunks[name] = chunk.take([0], at) if length or at == axis else chunks[name]
        return chunks

    def _require_accepted_shapes(self, earlier: Values, feeds: Values, step: int) -> None:
        """Refuse to go on once an input outgrows a size that a model fixes, which is no part's fault."""
        job, uncached = self._job, self._job.setup.uncached
        parts = job.parts if uncached is None or uncached.is_source else []
        models = [(job.fed_graph.model.name, self._declared), *((part.file, part.inputs) for part in parts)]
        for file, specs in models:
            for name in filter(feeds.__contains__, specs):
                if not isinstance(feeds[name], np.ndarray) or not isinstance(earlier.get(name), np.ndarray):
                    continue
                spec, shape = specs[name], feeds[name].shape
                if spec.accepts(earlier[name].shape) and not spec.accepts(shape):
                    raise SeamError(
                        f"at step {step}, {name!r} is {format_shape(shape)}, "
                        f"but {file} was made for {format_shape(spec.shape)}",
                        "Leave that size open when you export and partition the model, or leave out --steps.",
                    )
