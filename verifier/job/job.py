"""What is being verified, and how."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx import TensorProto

from onnx_seam.backends.base import Backend, BackendChoice
from onnx_seam.backends.registry import Backends, quirks_of
from onnx_seam.backends.runner import Monitor, Runner
from onnx_seam.chain.parts import Part
from onnx_seam.compare.half_precision import HalfPrecision
from onnx_seam.compare.tolerances import Limits, Tolerances
from onnx_seam.data.generator import InputGenerator
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.slicing import Slicer
from onnx_seam.graph.tensors import TensorSpec
from verifier.job import board
from verifier.job.fixed_values import FixedInputs
from verifier.job.memory import Spill

if TYPE_CHECKING:
    from onnx_seam.loop.roles import Loop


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
    is_partial: bool = False  # the parts are a piece of the source
    fixing: FixedInputs = field(default_factory=FixedInputs)  # what has been done to the job's source
    rewritten: dict[str, str] = field(default_factory=dict)  # the rule that added each node, by its label
    loop: Loop | None = None

    def seed_of(self, index: int, step: int) -> int:
        """Return the seed of the random ops in one sample and step. A recording keeps that of its export."""
        stored = board.exported_seed(self.recorded[index]) if self.recorded else None
        return (self.seed << 32 | index) + (step << 96) if stored is None else stored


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

    @cached_property
    def _halves(self) -> HalfPrecision:
        return HalfPrecision(self.source, self.setup.backends.baseline)

    @cached_property
    def lowered(self) -> dict[str, dict[str, int]]:
        """By part, the dtype of each tensor that it makes in half precision and the source does not."""
        return {part.file: self._halves.lowered(part.graph) for part in self.parts}

    @cached_property
    def borrowed(self) -> list[str]:
        """The source's inner tensors on which a piece of it starts."""
        made = {name for part in self.parts for name in part.outputs if name not in part.inputs}
        read = (name for part in self.parts for name in part.inputs if self.setup.is_partial)
        inner = (name for name in read if name in self.source.producer or name in self.source.weights)
        return [name for name in dict.fromkeys(inner) if name not in made]

    @cached_property
    def outputs(self) -> list[str]:
        """The source's outputs; or for a piece of it, where that ends."""
        if not self.setup.is_partial:
            return list(self.source.outputs)
        read = {name for part in self.parts for name in part.inputs} - self.source.outputs.keys()
        made = dict.fromkeys(name for part in self.parts for name in part.outputs)
        return [name for name in made if name not in read and self.source.has_tensor(name)]

    @cached_property
    def state(self) -> set[str]:
        """The outputs that a loop feeds back."""
        return set(self.setup.loop.carried if self.setup.loop else ())

    @cached_property
    def answers(self) -> set[str]:
        """The outputs that are judged as such. State is judged as a boundary, unless it is all there is."""
        return set(self.outputs) - self.state or set(self.outputs)

    @property
    def scores(self) -> str | None:
        """The output from which a decoder's loop picks its tokens."""
        decoding = self.setup.loop.decoding if self.setup.loop else None
        return decoding.scores if decoding else None

    @cached_property
    def _spill(self) -> Spill:
        """The model's own outputs stay in memory, as they would in any run."""
        source, made = self.source, (item for part in self.parts for item in part.outputs.items())
        boundaries = {
            name: spec
            for name, spec in made
            if name in source.producer and not source.is_constant(name) and name not in source.outputs
        }
        return Spill(source, boundaries, self.setup.backends.baseline)

    def input_generator(self) -> InputGenerator:
        setup = self.setup
        return InputGenerator(
            self.source, setup.specs, seed=setup.seed, ranges=setup.ranges, values=setup.values
        )

    def choice(self, part: Part) -> BackendChoice:
        return self.setup.backends.of(part.device)

    def limits(self, tensor: str, part: Part) -> Limits:
        return self.setup.tolerances.of(tensor, part.file, part.device)

    def source_runner(self, choice: BackendChoice, gauges: Iterable[Monitor] = ()) -> Runner:
        """Return a runner of the whole source that also gives out every boundary tensor."""
        source = self._at_the_parts_sizes() if choice.provider else self.source
        crossing = [*self.borrowed, *(name for part in self.parts for name in part.outputs)]
        exposed = [name for name in crossing if name in source.producer or name in source.weights]
        return Runner(
            source,
            self.backends[choice],
            exposed,
            self._rounded,
            gauges=gauges,
            prune=True,
            room_for=self._spill.room_for,
        )

    def _at_the_parts_sizes(self) -> Graph:
        """Fix the source's inputs as the parts do, since a provider may take no dynamic shape."""
        fixed = {
            (name, spec.shape) for part in self.parts for name, spec in part.inputs.items() if spec.is_static
        }
        proto = protos.copied(self.source.model.proto)
        for value in proto.graph.input:
            spec = self.setup.specs.get(value.name)
            if spec and (value.name, spec.shape) in fixed:
                value.type.CopyFrom(spec.to_proto())
        return Graph(self.source.model.with_proto(proto))

    def inner_runner(self, choice: BackendChoice, tensor: str) -> Runner:
        """Return a runner of as much of the source as one tensor needs."""
        source = self.source
        model = Slicer(source, source.inputs | source.defaults).slice(
            source.model.name, source.ancestors([tensor]), list(source.inputs), {tensor: TensorSpec()}
        )
        return Runner(Graph(model), self.backends[choice], (), self._rounded)

    def rounded_in(self, part: Part, choice: BackendChoice) -> dict[str, int]:
        """Return the lowered tensors that this backend has to be made to round."""
        return self.lowered[part.file] if quirks_of(choice).keeps_float32 else {}

    def peak_gauges(self, part: Part, choice: BackendChoice) -> list[Monitor]:
        """Watch each float16 result of the part, in run order, for an overflow."""
        graph, rounded = part.graph, self.rounded_in(part, choice)
        made = (name for index in graph.live for name in graph.writes[index]) if rounded else ()
        watched = (name for name in made if rounded.get(name) == TensorProto.FLOAT16)
        return [Monitor(name, "ReduceMax") for name in watched if not graph.is_constant(name)]

    def part_runner(self, part: Part, choice: BackendChoice) -> Runner:
        lowered = self.rounded_in(part, choice)
        rounded = self._rounded.union(lowered) if lowered else self._rounded
        gauges = self.peak_gauges(part, choice)
        return Runner(part.graph, self.backends[choice], (), rounded, gauges=gauges, tests_a_part=True)
