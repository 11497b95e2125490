"""Choose the samples to run."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from partitioner.common.notation import whole_number
from partitioner.inputs.dimensions import VARIANTS
from partitioner.inputs.given import GivenSamples
from partitioner.inputs.intake import Intake
from partitioner.model.graph import Graph
from partitioner.options.shared import InputOptions
from verifier.running.sizes import InputSizes
from verifier.running.tasks import Task, Tasks

if TYPE_CHECKING:
    from verifier.running.loop.roles import Loop


def choose_tasks(
    source: Graph,
    options: InputOptions,
    recordings: list[Path],
    sizes: InputSizes,
    intake: Intake,
    loop: Loop | None,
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
        last = loop.steps - 1 if loop else None
        return Tasks((Task(number, None, last) for number in range(total)), total, are_given=False)
    given = GivenSamples(inputs, intake)
    total = given.count or 0
    samples = sizes.checked(given)
    if loop is None:
        tasks: Iterator[Task] = (
            Task(number, feeds, origin=where) for number, (where, feeds) in enumerate(samples)
        )
    else:
        from verifier.running.loop.stream import looped_tasks

        tasks = looped_tasks(loop, (feeds for _, feeds in samples), intake.remarks)
        total = math.ceil(total / loop.steps) if loop.chunks else total
    return Tasks(itertools.islice(tasks, count), min(filter(None, (total, count)), default=0), are_given=True)
