"""Set a job up to be run a layer at a time."""

from __future__ import annotations

from collections.abc import Container

from onnx_seam.chain.parts import Finding, Part
from onnx_seam.compare.runs import Sample
from onnx_seam.sensitivity.layer_runner import LayeredChain
from verifier.job.job import Job
from verifier.verdict.structure import Change


def layered_chain(job: Job, sample: Sample) -> LayeredChain:
    """Return the job's parts beside its source, on the backend that ran the source for this sample."""
    return LayeredChain(job.reference_on(sample.baseline), job.candidate, job.setup.rewritten)


def changed_names(part: Part, changes: list[Finding]) -> Container[str] | None:
    """Return the part's tensors and weights that differ from the source's, or None if any of them may."""
    own = [change for change in changes if change.part == part.file]
    if any(change.reason.kind in (Change.OPSET, Change.FUNCTION, Change.BOUNDARY) for change in own):
        return None
    return {change.tensor for change in own}
