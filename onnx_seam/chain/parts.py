"""A chain of parts: one part, how parts connect, and stepping a sample along them."""

from __future__ import annotations

import copy
import heapq
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from onnx_seam.backends.runner import Runner
from onnx_seam.chain.manifest import CompiledFor, Optimization
from onnx_seam.graph import protos
from onnx_seam.graph.editing import rename_tensors, unused_name
from onnx_seam.graph.index import Graph, Interface, interface_of, weights_of
from onnx_seam.graph.storage.hashing import FileHasher
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.storage.writer import Layout, lay_out, lay_out_copies, max_bytes_when_shared
from onnx_seam.graph.tensors import TensorSpec, Values, cast_feeds
from onnx_seam.util.messages import Kind, Message
from onnx_seam.util.option_groups import INSIDE, SHARED


@dataclass(frozen=True)
class Part:
    """One model of a chain, with its file name and the device that runs it."""

    file: str
    device: str
    model: Model
    optimization: Optimization | None = None
    renamed: Mapping[str, str] = field(default_factory=dict)  # in memory, from the names in its file
    weights: str | None = None  # where to write them; by default, as the source has them
    compiled: tuple[Path, ...] = ()  # the files to run in its place on its device, the one to load first
    compiled_for: CompiledFor | None = None  # of one that is to be written

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.model)

    @cached_property
    def _interface(self) -> Interface:
        """Its inputs and outputs, read apart from `graph`, since writing a part needs no index."""
        return interface_of(self.model.proto, weights_of(self.model.proto.graph))

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        return self._interface.inputs

    @property
    def defaults(self) -> dict[str, TensorSpec]:
        return self._interface.defaults

    @property
    def all_inputs(self) -> dict[str, TensorSpec]:
        """The inputs that must be fed, and the defaults that may be."""
        return self.inputs | self.defaults

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return self._interface.outputs

    @cached_property
    def hashes(self) -> list[str | None]:
        """The SHA-256 of each file that it was read from."""
        with FileHasher(self.model.files) as hashes:
            return list(map(hashes.get, self.model.files))

    def with_names(self, renamed: Mapping[str, str]) -> Part:
        """Rename its tensors, once. Any other that has one of the new names is moved aside."""
        graph = self.graph
        own = {old: new for old, new in renamed.items() if graph.has_tensor(old) and old != new}
        taken = {*graph.producer, *graph.weights, *graph.inputs, *own.values()}
        for name in set(own.values()) - own.keys():
            if graph.has_tensor(name):
                own[name] = unused_name(f"{name}/own", taken)
        if not own:
            return self
        proto = protos.copied(self.model.proto)
        rename_tensors(proto.graph, own)
        return replace(self, model=self.model.with_proto(proto), renamed=own)

    def layout(self) -> Layout:
        """Return the files that it would be written as, if it shared none with other parts."""
        external = bool(self.model.data_files) if self.weights is None else self.weights != INSIDE
        return lay_out(self.model, self.file, external=external)

    @property
    def size(self) -> int:
        """What a size cap applies to: its bytes, with those of every file that it reads or is compiled to."""
        own = max_bytes_when_shared(self.model, self.file) if self.weights == SHARED else self.layout().size
        return own + lay_out_copies(self.compiled).size


@dataclass(frozen=True)
class Finding:
    """Something wrong with a part, or changed in it."""

    part: str
    tensor: str
    reason: Message
    node: str | None = None


class Problem(Kind):
    """Why a chain is broken."""

    UNREADABLE = "{cause}"
    UNREADABLE_MAKER = "{cause}, so nothing makes {tensor!r}"
    UNFED = "it reads {tensor!r}, which is not a model input and which no earlier part makes"
    UNMADE = "no part makes the output {tensor!r}"
    WILL_NOT_LOAD = "it will not load: {cause}"
    WILL_NOT_RUN = "it will not run on sample {sample}: {cause}"
    DISAGREEMENT = "it makes {tensor!r}, and so does an earlier part, but they disagree: {difference}"


def made_by(parts: list[Part]) -> set[str]:
    """Return the outputs that some part computes, and does not just pass on."""
    return {name for part in parts for name in part.outputs if name not in part.inputs}


def in_run_order(parts: list[Part], inputs: Collection[str]) -> list[Part]:
    """Sort parts so that each comes after those that feed it, and otherwise as they were."""
    made = made_by(parts)
    waiting = [{name for name in part.all_inputs if name in made and name not in inputs} for part in parts]
    readers: dict[str, list[int]] = {}
    for position, names in enumerate(waiting):
        for name in names:
            readers.setdefault(name, []).append(position)
    ready = [position for position, names in enumerate(waiting) if not names]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for name in parts[order[-1]].graph.outputs:
            for reader in readers.pop(name, ()):
                waiting[reader].remove(name)
                if not waiting[reader]:
                    heapq.heappush(ready, reader)
    # Parts in a cycle go last, where the wiring check names what they wait for.
    return [parts[position] for position in order] + [
        p for p, names in zip(parts, waiting, strict=True) if names
    ]


def wiring_problems(parts: list[Part], inputs: Collection[str], outputs: Collection[str]) -> list[Finding]:
    """Find the parts' inputs that nothing feeds, and the model's outputs that no part makes."""
    problems = []
    available = set(inputs)
    for part in parts:
        for name in part.inputs:
            if name not in available:
                problems.append(Finding(part.file, name, Problem.UNFED(tensor=name)))
        available.update(part.outputs)
    missing = [name for name in outputs if name not in available]
    return problems + [Finding(parts[-1].file, name, Problem.UNMADE(tensor=name)) for name in missing]


class Stepper:
    """Holds a sample's tensors, and drops each after the last part that reads it, unless it is in `keep`.

    For each part in turn, the caller runs it as often as it likes, and then advances with one result.
    """

    def __init__(self, parts: Sequence[Part], feeds: Values, keep: Container[str] = ()) -> None:
        self.values = dict(feeds)
        last_use = {
            name: position
            for position, part in enumerate(parts)
            for name in (*part.outputs, *part.all_inputs)
        }
        self._last_used: list[list[str]] = [[] for _ in parts]
        for name, position in last_use.items():
            if name not in keep:
                self._last_used[position].append(name)
        self._position = 0

    def run(self, runner: Runner, seed: int | None = 0, instead: Values | None = None) -> Values:
        """Run the next part on the chain's tensors, but on those of `instead` wherever it has them."""
        specs, instead = runner.graph.all_inputs, instead or {}
        feeds = {name: instead.get(name, self.values[name]) for name in specs if name in self.values}
        return runner.run(cast_feeds(feeds, specs), seed)

    def advance(self, made: Values) -> list[str]:
        """Take `made` as the next part's outputs. Return the names that no later part reads."""
        self.values |= made
        last_used = self._last_used[self._position]
        for name in last_used:
            self.values.pop(name, None)
        self._position += 1
        return last_used

    def fork(self) -> Stepper:
        """Return a stepper at the same place, which can go on with other results."""
        other = copy.copy(self)
        other.values = dict(self.values)
        return other
