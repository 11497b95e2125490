"""A few realistic samples, for the partitioner's own checks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from partitioner.common.errors import LoadError, RunError, SeamError
from partitioner.inputs.dimensions import VARIANTS
from partitioner.inputs.generated import InputGenerator
from partitioner.inputs.given import GivenSamples
from partitioner.model.graph import Graph
from partitioner.model.tensors import TensorSpec, Values
from partitioner.runtime.backend import Backend
from partitioner.runtime.runner import Runner


def draw_samples(
    graph: Graph,
    backend: Backend,
    specs: Mapping[str, TensorSpec],
    given: GivenSamples | None,
    exposed: Iterable[str] = (),
) -> list[Values]:
    """Run the model, and return for each sample its inputs, its outputs and the exposed tensors."""
    runner = Runner(graph, backend, [name for name in exposed if name in graph.producer])
    try:
        if given is None:
            generator = InputGenerator(graph, specs)
            drawn = [generator.draw(index, lambda _, feeds: runner.run(feeds)) for index in range(VARIANTS)]
        else:
            drawn = [(feeds, runner.run(feeds)) for feeds in given.first_few]
    except (LoadError, RunError) as error:
        raise SeamError(
            f"this needs real values from {graph.model.name}, which will not run: {error.cause}",
            "Give any custom ops with --custom-ops, and check any inputs that you gave.",
        ) from error
    return [feeds | outputs for feeds, outputs in drawn]
