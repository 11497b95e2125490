"""Optimise parts, and keep each result only if it fits its device and computes what the part did."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version

from partitioner.common.errors import SeamError, quoted
from partitioner.common.progress import tracked
from partitioner.metrics.closeness import is_close, is_identical
from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.model.slicing import Slicer
from partitioner.model.tensors import Value, Values
from partitioner.parts.building import Piece
from partitioner.parts.manifest import Optimization
from partitioner.planning.devices.profile import Profile
from partitioner.planning.devices.support import Support
from partitioner.rewrite.optimize.options import Optimizer
from partitioner.rewrite.optimize.process import OptimizerProcess, Refused
from partitioner.runtime.backend import BackendChoice
from partitioner.runtime.registry import create_backend
from partitioner.runtime.runner import Runner
from partitioner.shapes.inference import infer_types

_METADATA = ("doc_string", "domain", "model_version", "producer_name", "producer_version", "metadata_props")


class Tidier:
    """Use as a context: the weights of optimised parts last until it ends."""

    def __init__(self, optimizer: Optimizer, choice: BackendChoice) -> None:
        self.choice, self.backend = choice, create_backend(choice)
        self._tool = optimizer.tool
        self._process = OptimizerProcess(optimizer)

    def __enter__(self) -> Tidier:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.stop()

    def tidy(
        self,
        pieces: list[Piece],
        samples: list[Values],
        profile: Profile | None = None,
        max_size: int | None = None,
    ) -> list[Piece]:
        """Step two chains through the samples: the plain one, and the one that will be written."""
        last_use = {name: position for position, piece in enumerate(pieces) for name in piece.inputs}
        plain, mixed = samples, samples
        result: list[Piece] = []
        inexact: list[int] = []
        for position, piece in tracked(enumerate(pieces), "Optimising parts", len(pieces)):
            expected = self.run(piece, plain)
            try:
                candidate = self._optimised(piece)
                self._check_limits(candidate, profile, max_size)
                own = self._run_candidate(candidate, plain)
                if changed := differing(own, expected, is_close):
                    raise Refused(f"it changed the values of {quoted(changed)}")
                if differing(own, expected, is_identical):
                    inexact.append(position)
                result.append(replace(candidate, optimization=self._record(piece, candidate, None)))
            except Refused as reason:
                result.append(self._kept(piece, str(reason)))
            got = self._run_chained(result[-1], mixed) if inexact else expected
            drifted = list(piece.outputs) if got is None else differing(got, expected, is_close)
            if drifted:
                for earlier in inexact:
                    result[earlier] = self._kept(
                        pieces[earlier], f"its rounding grows too large by {quoted(drifted)}"
                    )
                inexact, mixed = [], plain
            plain, mixed = (
                [
                    {
                        n: v
                        for n, v in (old | new).items()
                        if last_use.get(n, math.inf if n not in new else 0) > position
                    }
                    for old, new in zip(before, made, strict=True)
                ]
                for before, made in ((plain, expected), (mixed, expected if drifted or got is None else got))
            )
        return result

    def run(self, piece: Piece, samples: list[Values]) -> list[Values]:
        runner = Runner(Graph(piece.model), self.backend)
        return [runner.run(sample) for sample in samples]

    def _run_candidate(self, piece: Piece, samples: list[Values]) -> list[Values]:
        try:
            return self.run(piece, samples)
        except SeamError as error:
            raise Refused(f"the result will not run: {error.cause}") from error

    def _run_chained(self, piece: Piece, samples: list[Values]) -> list[Values] | None:
        try:
            return self._run_candidate(piece, samples)
        except Refused:
            return None

    def _optimised(self, piece: Piece) -> Piece:
        """Optimise, then give the result the part's own interface and metadata back."""
        original = piece.model.proto
        defaults = Graph(piece.model).defaults
        model = self._process.optimise(piece.model)
        for name in _METADATA:
            model.proto.ClearField(name)
        model.proto.MergeFrom(
            type(original)(**{f.name: v for f, v in original.ListFields() if f.name in _METADATA})
        )
        if original.ir_version < 4:  # the tools add initializers without listing them as inputs
            model.proto.ir_version = original.ir_version
        try:
            graph = Graph(model)
        except SeamError as error:
            raise Refused(f"the result is broken: {error.cause}") from error
        lost = [name for name in piece.outputs if not graph.has_tensor(name)]
        lost += [name for name in defaults if name not in graph.defaults] + [
            n for n in graph.inputs if n not in piece.inputs
        ]
        if lost:
            raise Refused(f"it changed the inputs or outputs {quoted(lost)}")
        nodes = graph.ancestors(piece.outputs)
        tidied = Slicer(graph, piece.inputs).slice(piece.model.name, nodes, list(piece.inputs), piece.outputs)
        protos.make_node_names_unique(tidied.proto)
        # Whether parts get a data file goes by the source, not by how the tool saved its result.
        return replace(piece, model=replace(tidied, data_files=piece.model.data_files))

    def _check_limits(self, piece: Piece, profile: Profile | None, max_size: int | None) -> None:
        caps = [max_size, profile[piece.device].max_size if profile else None]
        if (size := piece.layout().size) > (cap := min(filter(None, caps), default=math.inf)):
            raise Refused(f"it grew to {size:,} bytes, over the cap of {cap:,}")
        if profile:
            graph = Graph(piece.model)
            support = Support(graph, infer_types(graph, choice=self.choice), profile)
            for index in range(len(graph.nodes)):
                if reason := support.rejection(piece.device, index):
                    raise Refused(f"{piece.device} rejects the result: {reason}")

    def _kept(self, piece: Piece, reason: str) -> Piece:
        return replace(piece, optimization=self._record(piece, piece, reason))

    def _record(self, before: Piece, after: Piece, reason: str | None) -> Optimization:
        nodes = [sum(1 for _ in protos.all_nodes(piece.model.proto)) for piece in (before, after)]
        sizes = [piece.layout().size for piece in (before, after)]
        return Optimization(self._tool, version(self._tool), reason is None, reason, *nodes, *sizes)


def differing(got: list[Values], expected: list[Values], agree: Callable[[Value, Value], bool]) -> list[str]:
    pairs = list(zip(got, expected, strict=True))
    return [
        name for name in expected[0] if not all(agree(ours[name], theirs[name]) for ours, theirs in pairs)
    ]
