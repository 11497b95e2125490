"""What is being verified, and how."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from onnx import TensorProto

from partitioner.metrics.limits import Limits, Tolerances
from partitioner.model.graph import Graph
from partitioner.model.tensors import TensorSpec
from partitioner.parts.part import Part
from partitioner.runtime.backend import Backend, BackendChoice
from partitioner.runtime.choosing import Backends
from partitioner.runtime.runner import Runner
from verifier.running import board


@dataclass(frozen=True)
class Setup:
    """How to compare. It holds no model, so it can be sent to another process."""

    backends: Backends
    tolerances: Tolerances
    seed: int
    specs: dict[str, TensorSpec]
    ranges: dict[str, Any]
    values: dict[str, Any]
    export: Path | None = None
    recorded: list[Path] = field(default_factory=list)  # a folder for each sample

    def seed_of(self, index: int) -> int:
        stored = board.exported_seed(self.recorded[index]) if self.recorded else None
        return self.seed << 32 | index if stored is None else stored


@dataclass(frozen=True)
class Job:
    """The models and their setup. It holds no session and no sample."""

    source: Graph
    parts: list[Part]
    setup: Setup

    @cached_property
    def backends(self) -> dict[BackendChoice, Backend]:
        return self.setup.backends.create()

    @cached_property
    def _rounded(self) -> set[str]:
        """The float16 boundaries, where the source must round as the parts do."""
        declared = (item for part in self.parts for item in (*part.inputs.items(), *part.outputs.items()))
        return {name for name, spec in declared if spec.dtype == TensorProto.FLOAT16}

    def choice(self, part: Part) -> BackendChoice:
        return self.setup.backends.of(part.device)

    def limits(self, tensor: str, part: Part) -> Limits:
        return self.setup.tolerances.of(tensor, part.file, part.device)

    def source_runner(self, choice: BackendChoice) -> Runner:
        """Return a runner of the whole source that also gives out every boundary tensor."""
        source = self.source
        crossing = (name for part in self.parts for name in part.outputs)
        exposed = [name for name in crossing if name in source.producer or name in source.weights]
        return Runner(source, self.backends[choice], exposed, self._rounded, prune=True)

    def part_runner(self, part: Part) -> Runner:
        return Runner(part.graph, self.backends[self.choice(part)], (), self._rounded, tests_a_part=True)
