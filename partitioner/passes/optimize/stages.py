"""The two places in a split where `--optimize` acts. What does the work is imported only on use."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from onnx_seam.backends.registry import create_backend
from onnx_seam.chain.manifest import Optimization
from onnx_seam.chain.parts import Part
from onnx_seam.graph.tensors import Values
from onnx_seam.shapes.typed_graph import TypedGraph
from partitioner.passes.optimize.optimizer import Optimizer
from partitioner.planning.planner import named_tensors
from partitioner.planning.request import Request

if TYPE_CHECKING:
    from onnx_seam.data.loader import DataLoader
    from partitioner.planning.accuracy.target import AccuracyTarget


class OptimizeStages:
    """Applies `--optimize` before the split, after it, or both, on the same samples.

    A stage that the user did not ask for hands back what it was given.
    """

    def __init__(
        self, optimizer: Optimizer | None, source: TypedGraph, request: Request, inputs: DataLoader | None
    ) -> None:
        self._optimizer, self._source, self._request, self._inputs = optimizer, source, request, inputs

    @cached_property
    def _samples(self) -> list[Values]:
        from onnx_seam.backends.runner import Runner
        from onnx_seam.data.sample_runs import draw_samples

        source = self._source
        runner = Runner(source.graph, create_backend(source.choice), [])
        return draw_samples(runner, source.choice, source.input_types, self._inputs, with_edge_cases=True)

    def before_split(self, typed: TypedGraph) -> tuple[TypedGraph, Optimization | None]:
        """Return the graph to split, with the record of optimising it."""
        optimizer, profile = self._optimizer, self._request.profile
        if optimizer is None or optimizer.when == "after":
            return typed, None
        from partitioner.passes.optimize.apply import optimize_whole

        if profile is not None and not all(device.lists("Gemm") for device in profile.devices):
            optimizer = optimizer.without_gemm()
        return optimize_whole(typed, named_tensors(typed, self._request), optimizer, self._samples)

    def after_split(self, typed: TypedGraph, parts: list[Part], target: AccuracyTarget | None) -> list[Part]:
        """Return the parts to write. If the optimised ones miss the accuracy target, all stay plain."""
        if self._optimizer is None or self._optimizer.when == "before":
            return parts
        from partitioner.passes.optimize.apply import optimize_parts, unoptimized

        optimized = optimize_parts(typed, parts, self._optimizer, self._samples, self._request)
        if target is None or target.holds_for(optimized):
            return optimized
        reason = "the optimised parts miss the accuracy limit on their devices"
        return [unoptimized(part, self._optimizer.tool, reason) for part in parts]
