"""Open up the Ifs that a sample's flags decide, so that blame and --layers can name the nodes inside.

The verdict never rests on this: it comes from the parts as they are.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnx_seam.backends.base import BackendChoice
from onnx_seam.chain.specialization import with_fixed
from onnx_seam.compare.runs import Sample, without_inner_shapes
from onnx_seam.data.overrides import FixedValues
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import dtype_of, is_float
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.option_groups import SizeOptions
from verifier.job.job import Job


def deciding_values(job: Job, sample: Sample) -> FixedValues:
    """Return the sample's flags and other single integers that the source's or a part's Ifs depend on."""
    names = (name for graph in (job.source, *(part.graph for part in job.parts)) for name in _deciding(graph))
    values = ((name, sample.ref.get(name)) for name in names)
    return {
        name: value
        for name, value in values
        if isinstance(value, np.ndarray) and value.size == 1 and not is_float(dtype_of(value))
    }


def with_live_branches(job: Job, values: FixedValues) -> Job:
    """Return the job with each If that these values decide replaced by its live branch, on both sides."""
    key = repr(sorted((name, value.item()) for name, value in values.items()))
    if values and key not in job.by_branch:
        choice = job.setup.backends.baseline
        parts = [
            replace(part, model=_inlined(part.graph, values, choice).model, compiled=()) for part in job.parts
        ]
        job.by_branch[key] = Job(_inlined(job.source, values, choice), parts, job.setup)
    return job.by_branch.get(key, job)


def sample_for(job: Job, sample: Sample) -> Sample:
    """Return the same sample for a job with live branches, whose source has more tensors to fetch."""
    again = job.reference_on(sample.baseline).sample(sample.number, sample.seed, sample.feeds, sample.ref)
    return replace(sample, fetch=again.fetch)


def _deciding(graph: Graph) -> set[str]:
    """Return the inputs whose values reach the condition of an If in the main graph."""
    ifs = (node for node in graph.nodes if protos.is_op(node, "If")) if "If" in graph.op_types else ()
    reached = (graph.upstream_tensors(node.input[0], values_only=True) for node in ifs)
    return set[str]().union(*reached) & graph.inputs.keys()


def _inlined(graph: Graph, values: FixedValues, choice: BackendChoice) -> Graph:
    own = {name: values[name] for name in _deciding(graph) & values.keys()}
    if not own:
        return graph
    typed = with_fixed(TypedGraph.of(graph, SizeOptions(), choice), own, lambda *_: True)
    return without_inner_shapes(typed.graph.model)
