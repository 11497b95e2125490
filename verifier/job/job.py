"""A verification's job: the source, its parts, and the settings for comparing them."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx_seam.backends.base import BackendChoice, Toolchain
from onnx_seam.backends.registry import Backends
from onnx_seam.chain.parts import Part
from onnx_seam.compare.runs import Candidate, Reference, Runtime, Sample
from onnx_seam.compare.tolerances import Limits, Tolerances
from onnx_seam.data.generator import InputGenerator
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import TensorSpec
from onnx_seam.sensitivity.layer_runner import LayeredChain
from verifier.job import board
from verifier.job.fixed_values import FixedInputs
from verifier.job.joined_parts import joined

if TYPE_CHECKING:
    from onnx_seam.loop.roles import Loop
    from onnx_seam.loop.uncached import UncachedForm


@dataclass(frozen=True, kw_only=True)
class Setup:
    """How to compare. It holds no model, so it can be sent to another process."""

    backends: Backends
    default_session: Backends | None = None  # on which each sample runs a second time
    tolerances: Tolerances
    seed: int
    specs: dict[str, TensorSpec]  # of the inputs to generate
    ranges: dict[str, Any]  # by input, as --range gives them
    values: dict[str, Any]  # by input, as --value gives them
    export: Path | None = None
    recorded: list[list[Path]] = field(default_factory=list)  # for each sample, a folder for each step
    is_partial: bool = False  # the parts are a piece of the source
    fixed_inputs: FixedInputs = field(default_factory=FixedInputs)  # already applied to the job's source
    rewritten: dict[str, str] = field(default_factory=dict)  # the rule that added each node, by its label
    loop: Loop | None = None
    is_loop_requested: bool = False  # by --steps
    uncached: UncachedForm | None = None  # if one side has no cache; `loop` and `specs` are then the other's
    has_own_limits: bool = False  # the user chose them, and not only a preset
    has_given_inputs: bool = False

    def seed_of(self, index: int, step: int) -> int:
        """Return the seed of the random ops in one sample and step. A recording keeps that of its export."""
        stored = board.exported_seed(self.recorded[index][step]) if self.recorded else None
        return (self.seed << 32 | index) + (step << 96) if stored is None else stored


@dataclass(frozen=True)
class Job:
    """The source, its parts and their setup. It holds no sample."""

    source: Graph
    parts: list[Part]
    setup: Setup
    _references: dict[BackendChoice, Reference] = field(default_factory=dict, init=False)
    by_branch: dict[str, Job] = field(default_factory=dict, init=False)  # the same, with some Ifs opened up

    @cached_property
    def fed_graph(self) -> Graph:
        """The model for which inputs are made: the source, unless only the parts have a cache."""
        return joined(self.parts) if self.setup.uncached and self.setup.uncached.is_source else self.source

    @cached_property
    def backends(self) -> dict[BackendChoice, Toolchain]:
        return self.setup.backends.create(part.device for part in self.parts)

    @property
    def reference(self) -> Reference:
        return self.reference_on(self.setup.backends.baseline)

    @property
    def outputs(self) -> list[str]:
        return self.reference.outputs

    @property
    def needed_nodes(self) -> list[int]:
        """The source's nodes that the parts should hold between them."""
        return self.source.ancestors(self.outputs, self.reference.inner_inputs)

    @cached_property
    def parts_by_file(self) -> dict[str, Part]:
        return {part.file: part for part in self.parts}

    @property
    def is_all_on_baseline(self) -> bool:
        """Whether every part runs on the source's backend, with the source's settings."""
        return all(self.choice(part) == self.setup.backends.baseline for part in self.parts)

    @cached_property
    def candidate(self) -> Candidate:
        """The parts, for facts about how they run. Whoever runs them makes another, to own its sessions."""
        return self.new_candidate()

    @cached_property
    def in_default_session(self) -> Job | None:
        """The same job with its parts loaded as onnxruntime does by default, if it is to be run so too."""
        if (backends := self.setup.default_session) is None:
            return None
        return replace(self, setup=replace(self.setup, backends=backends, default_session=None, export=None))

    def reference_on(self, choice: BackendChoice) -> Reference:
        """Return the source as a reference that this backend runs."""
        if choice not in self._references:
            setup = self.setup
            self._references[choice] = Reference(
                self._source_at_the_parts_sizes() if choice.provider else self.source,
                Runtime(choice, self.backends[choice]),
                self.parts,
                is_partial=setup.is_partial,
                state=set(setup.loop.carried if setup.loop else ()),
                compares_boundaries=setup.uncached is None,
                compares_state=setup.uncached is None,
                typing=setup.backends.baseline,
            )
        return self._references[choice]

    def new_candidate(self) -> Candidate:
        """Return the parts, each on its device's backend, with sessions of their own."""
        choices = {part.device: self.choice(part) for part in self.parts}
        runtimes = {device: Runtime(choice, self.backends[choice]) for device, choice in choices.items()}
        return Candidate(self.reference, self.parts, runtimes, is_user_supplied=True)

    def new_input_generator(self, later_tokens: int = 0) -> InputGenerator:
        setup = self.setup
        return InputGenerator(
            self.fed_graph,
            setup.specs,
            seed=setup.seed,
            ranges=setup.ranges,
            values=setup.values,
            later_tokens=later_tokens,
            is_for_fused_attention="GroupQueryAttention" not in self.fed_graph.op_types
            and any("GroupQueryAttention" in part.graph.op_types for part in self.parts),
            typing=setup.backends.baseline,
        )

    def choice(self, part: Part) -> BackendChoice:
        """Return the backend, with its settings, that runs this part."""
        return self.setup.backends.of(part.device)

    def limits(self, tensor: str, part: Part) -> Limits:
        return self.setup.tolerances.of(tensor, part.file, part.device)

    def nodes_feeding_outputs(self, *, other_than: Container[str]) -> set[int]:
        """Return the source's nodes whose errors can show in some output other than these."""
        return set(self.source.ancestors([name for name in self.outputs if name not in other_than]))

    def _source_at_the_parts_sizes(self) -> Graph:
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


def layered_chain(job: Job, sample: Sample) -> LayeredChain:
    """Return the job's parts beside its source, on the backend that ran the source for this sample."""
    return LayeredChain(
        job.reference_on(sample.baseline), job.candidate, job.setup.rewritten, job.setup.tolerances.tasks
    )
