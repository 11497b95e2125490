"""Each part's inputs and outputs on one sample, if no part made any error."""

from __future__ import annotations

from collections.abc import Iterator

from partitioner.model.tensors import Values
from partitioner.parts.part import Part
from verifier.running.crossings import Crossings
from verifier.running.job import Job
from verifier.running.samples import Sample


def ideal_steps(
    job: Job, sample: Sample, crossings: Crossings | None = None
) -> Iterator[tuple[Part, Values, Values]]:
    """Tensors that the source lacks are left out."""
    crossings, values = crossings or Crossings(job.source, job.parts, sample.fetch, []), dict(sample.ref)
    for part in job.parts:
        inputs, outputs = crossings.fitted(part, values), crossings.ideals(part, sample.ref, {})
        values |= outputs
        yield part, inputs, outputs
