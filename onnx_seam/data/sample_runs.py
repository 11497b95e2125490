"""Run a model on a few samples, the user's or generated ones, for the partitioner's own checks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from functools import cache

import numpy as np

from onnx_seam.backends.base import BackendChoice
from onnx_seam.backends.registry import create_backend
from onnx_seam.backends.runner import Runner
from onnx_seam.data.dimensions import VARIANTS
from onnx_seam.data.generator import TEXT_LIKE_IMAGE, InputGenerator, size_edge_cases
from onnx_seam.data.loader import DataLoader
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import TensorSpec, Value, Values
from onnx_seam.util.errors import LoadError, RunError, SeamError


def run_on_samples(
    graph: Graph,
    choice: BackendChoice,
    specs: Mapping[str, TensorSpec],
    given: DataLoader | None,
    exposed: Iterable[str] = (),
) -> list[Values]:
    """Run the model, and return for each sample its inputs, its outputs and the exposed tensors."""
    runner = Runner(graph, create_backend(choice), [name for name in exposed if name in graph.producer])
    return draw_samples(runner, choice, specs, given)


def draw_samples(
    runner: Runner,
    typing: BackendChoice,
    specs: Mapping[str, TensorSpec],
    given: DataLoader | None,
    *,
    with_edge_cases: bool = False,
) -> list[Values]:
    """Return the inputs and results of a few runs, on the user's first samples or else on generated ones.

    The edge cases, which come last, have the sizes that `verify` adds for parts that were changed.
    """
    graph = runner.graph

    def run(_: int, feeds: Values) -> Values:
        return runner.run(feeds)

    generator = cache(lambda: InputGenerator(graph, specs, typing=typing))
    with _needing_to_run(graph):
        if given is None:
            drawn = [generator().draw(index, run) for index in range(VARIANTS)]
        else:
            drawn = [(feeds, runner.run(feeds)) for feeds in given.first_few]
        real = {} if given is None else drawn[0][0]
        with contextlib.suppress(SeamError):  # the user's own inputs may be the only ones that can be had
            for case in size_edge_cases(graph) if with_edge_cases else ():
                drawn += filter(None, [generator().draw_edge_case(len(drawn), case._replace(real=real), run)])
    return [feeds | outputs for feeds, outputs in drawn]


def default_samples(
    graph: Graph, choice: BackendChoice, specs: Mapping[str, TensorSpec], idle_below: float
) -> list[Values]:
    """Return the inputs that `verify` generates for this model when it is given no flag.

    If they keep an output under `idle_below`, as noise does a detector's, an edge case follows them.
    """
    generator = InputGenerator(graph, specs, typing=choice)
    runner = Runner(graph, create_backend(choice), monitors=generator.monitors)

    def run(index: int, feeds: Values) -> Values:
        return runner.run(feeds, index)

    def is_idle(value: Value) -> bool:
        is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
        return is_float and bool(np.all(np.abs(value) < idle_below))

    with _needing_to_run(graph):
        drawn = [generator.draw(index, run) for index in range(VARIANTS)]
        if any(all(is_idle(outputs[name]) for _, outputs in drawn) for name in graph.outputs):
            drawn += filter(None, [generator.draw_edge_case(VARIANTS, TEXT_LIKE_IMAGE, run)])
    return [feeds for feeds, _ in drawn]


@contextlib.contextmanager
def _needing_to_run(graph: Graph) -> Iterator[None]:
    """Explain a model's failure to load or to run."""
    try:
        yield
    except (LoadError, RunError) as error:
        raise SeamError(
            f"this needs real values from {graph.model.name}, which will not run: {error.cause}",
            "Give any custom ops with --custom-ops, and check any inputs that you gave.",
        ) from error
