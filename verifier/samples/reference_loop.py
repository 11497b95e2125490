"""Run the source's loop, for --steps. No part's result enters it, so any step can be reached again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from onnx_seam.compare.runs import TokenPicker
from onnx_seam.data.generator import InputGenerator
from onnx_seam.graph.tensors import Values
from onnx_seam.loop.feeds import LoopInputs
from onnx_seam.loop.roles import Loop
from onnx_seam.util.errors import RunError, SeamError
from onnx_seam.util.notation import format_shape
from verifier.job.job import Job
from verifier.samples.tasks import Task

Run = Callable[[Values, int], Values]  # takes the inputs and the step


class LoopStep(NamedTuple):
    """One step of the source's loop."""

    number: int
    feeds: Values
    results: Values
    pairs: dict[str, str]  # the input that each output goes to at the next
    tokens: TokenPicker | None


class ReferenceLoop:
    """Runs the source step by step, on its own state and its own tokens."""

    def __init__(self, job: Job, loop: Loop) -> None:
        self._job, self._loop = job, loop
        self._declared = job.source.inputs | job.source.defaults
        self._loop_inputs = LoopInputs(loop, job.setup.specs, self._declared)

    @cached_property
    def _generator(self) -> InputGenerator:
        """A generator apart from the sampler's, since sizes that start a loop may not suit a past."""
        return self._job.new_input_generator()

    def steps(self, task: Task, run: Run) -> Iterator[LoopStep]:
        """Yield the inputs of each step, and what the source makes of them."""
        loop, loop_inputs, given = self._loop, self._loop_inputs, iter(task.chunks)
        feeds, made = self._first_step(task, run)
        for step in range((task.step or 0) + 1):
            pairs = loop_inputs.pairs_after(step, made)
            tokens = (
                TokenPicker(loop.decoding.scores, partial(loop_inputs.next_tokens, feeds))
                if loop.decoding
                else None
            )
            yield LoopStep(step, feeds, made, pairs, tokens)
            if step == task.step:
                return
            chunks = next(given, None) or self._drawn_chunks(task.number, step + 1, feeds)
            next_feeds = loop_inputs.next_inputs(feeds, made, pairs, chunks)
            self._require_accepted_shapes(feeds, next_feeds, step + 1)
            feeds = next_feeds
            try:
                made = run(feeds, step + 1)
            except RunError as error:
                raise SeamError(
                    f"the source {self._job.source.model.name} will not run on sample {task.number} "
                    f"at step {step + 1}: {error.cause}",
                    f"If it has reached its longest length, give --steps {step + 1} or a shorter prompt. "
                    "Otherwise check that all its state is paired, with --carry OUTPUT=INPUT.",
                ) from error

    def _first_step(self, task: Task, run: Run) -> tuple[Values, Values]:
        """Return the first step's inputs and results. Its caches are empty if the source allows that."""
        setup, state = self._job.setup, set(self._loop.carried.values())
        overridden = {*setup.values, *(state.intersection(setup.ranges) - self._loop.past_axes.keys())}
        chosen = overridden.union(task.feeds or ())

        def attempt(_: int, drawn: Values) -> Values:
            feeds = self._loop_inputs.first_inputs(drawn, chosen, has_a_past=False)
            try:
                return run(feeds, 0) | feeds
            except RunError as first:
                # A decoder that was exported for the later steps alone needs a past.
                feeds = self._loop_inputs.first_inputs(drawn, chosen, has_a_past=True)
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
        for name, chunk in chunks.items():
            # A decoder that takes embeddings gets a prompt's worth only once.
            shape = self._declared[name].shape or ()
            if self._loop.past_axes and "embed" in name and len(shape) == 3 and not isinstance(shape[1], int):
                chunks[name] = chunk[:, :1].copy()
        return chunks

    def _require_accepted_shapes(self, earlier: Values, feeds: Values, step: int) -> None:
        """Refuse to go on once an input outgrows a size that a model fixes, which is no part's fault."""
        models = [
            (self._job.source.model.name, self._declared),
            *((p.file, p.inputs) for p in self._job.parts),
        ]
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
