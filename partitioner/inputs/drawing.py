"""A few realistic samples, for the partitioner's own checks."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping

from partitioner.common.errors import LoadError, RunError, SeamError
from partitioner.inputs.dimensions import VARIANTS
from partitioner.inputs.generated import InputGenerator
from partitioner.inputs.given import GivenSamples
from partitioner.model.graph import Graph
from partitioner.model.tensors import TensorSpec, Values
from partitioner.options.shared import Inputs
from partitioner.runtime.backend import Backend
from partitioner.runtime.runner import Runner

MOST_GIVEN = 8


def draw_samples(
    graph: Graph,
    backend: Backend,
    specs: Mapping[str, TensorSpec],
    given: Inputs | None,
    exposed: Iterable[str] = (),
) -> list[Values]:
    """Run the model, and return for each sample its inputs, its outputs and the exposed tensors."""
    runner = Runner(graph, backend, [name for name in exposed if name in graph.producer])
    try:
        if given is None:
            generator = InputGenerator(graph, specs)
            drawn = [generator.draw(index, lambda _, feeds: runner.run(feeds)) for index in range(VARIANTS)]
        else:
            samples = GivenSamples(given, {name: specs[name] for name in graph.inputs}, graph.defaults)
            drawn = [(feeds, runner.run(feeds)) for feeds in itertools.islice(samples, MOST_GIVEN)]
    except (LoadError, RunError) as error:
        raise SeamError(
            f"this needs real values from {graph.model.name}, which will not run: {error.cause}",
            "Give any custom ops with --custom-ops, and check any inputs that you gave.",
        ) from error
    return [feeds | outputs for feeds, outputs in drawn]
