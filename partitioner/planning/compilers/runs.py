"""Run subgraphs on a device, to find the nodes that it compiles and then fails to run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from onnx_seam.backends.compiler import CompileResult
from onnx_seam.backends.runner import Runner
from onnx_seam.chain.subgraphs import ActivationCache
from onnx_seam.graph.index import Graph
from onnx_seam.util.errors import LoadError, RunError
from partitioner.planning.compilers.query import CapabilityQuery
from partitioner.planning.devices.profile import Rejection
from partitioner.planning.devices.support import OperatorSupport


class RunQuery(CapabilityQuery):
    """A query in which a failure is that of a run, on the values that the CPU gives for one sample."""

    action, failure_kind = "run", Rejection.RUN_FAILURE

    def __init__(
        self, support: OperatorSupport, device: str, activations: ActivationCache, is_optimized: bool
    ) -> None:
        super().__init__(support, device, is_optimized)
        self._activations = activations
        self._errors: dict[tuple[tuple[int, str | None], ...], LoadError | RunError | None] = {}

    def compile(self, nodes: Iterable[int], *, keep: bool = False) -> CompileResult:
        """Compile the nodes and run them. Those that compile only among others do not count as failing."""
        error = self._error_of(nodes)
        return CompileResult(error.cause if isinstance(error, RunError) else None)

    def runs_nothing(self, groups: Iterable[Sequence[int]]) -> bool:
        """Tell whether the device, given one group of each op alone, runs none of those that it compiles."""
        has_failed = False
        for group in {self.support.graph.op_types[group[0]]: group for group in groups}.values():
            if (error := self._error_of(self.subgraphs.with_qdq_and_constants(group))) is None:
                return False
            has_failed |= isinstance(error, RunError)
        return has_failed

    def _error_of(self, nodes: Iterable[int]) -> LoadError | RunError | None:
        order = sorted(nodes)
        if (key := tuple((at, self.support.precision(self.device, at)) for at in order)) not in self._errors:
            subgraph, activations = Graph(self.model(order)), self._activations
            overridden = [name for name in subgraph.defaults if name in activations]
            feeds = activations.get([*subgraph.inputs, *overridden])
            try:
                Runner(subgraph, self.compiler.backend(self._is_optimized)).run(feeds, activations.seed)
                self._errors[key] = None
            except (LoadError, RunError) as error:
                self._errors[key] = error
        return self._errors[key]
