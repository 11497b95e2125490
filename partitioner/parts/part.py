"""One model in a chain, whether it is yet to be written or was read from a folder."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from partitioner.model import protos
from partitioner.model.graph import Graph, Interface, interface_of, weights_of
from partitioner.model.storage.hashing import Hashes
from partitioner.model.storage.sharing import most_when_shared
from partitioner.model.storage.stored import Model
from partitioner.model.storage.writing import Layout, lay_out
from partitioner.model.tensors import TensorSpec
from partitioner.options.splitting import INSIDE, SHARED
from partitioner.parts.manifest import Optimization


@dataclass(frozen=True)
class Part:
    file: str
    device: str
    model: Model
    optimization: Optimization | None = None
    renamed: Mapping[str, str] = field(default_factory=dict)  # in memory, from the names in its file
    weights: str | None = None  # where to write them; by default, as the source has them

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.model)

    @cached_property
    def _interface(self) -> Interface:
        """Apart from `graph`, since writing a part needs no index of its nodes."""
        return interface_of(self.model.proto, weights_of(self.model.proto.graph))

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        return self._interface.inputs

    @property
    def defaults(self) -> dict[str, TensorSpec]:
        return self._interface.defaults

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return self._interface.outputs

    @cached_property
    def hashes(self) -> list[str | None]:
        """The SHA-256 of each file that it was read from."""
        with Hashes(self.model.files) as hashes:
            return list(map(hashes.get, self.model.files))

    def with_names(self, renamed: Mapping[str, str]) -> Part:
        """Rename its tensors, once. Any other that has one of the new names is moved aside."""
        graph = self.graph
        own = {old: new for old, new in renamed.items() if graph.has_tensor(old) and old != new}
        taken = {*graph.producer, *graph.weights, *graph.inputs, *own.values()}
        for name in set(own.values()) - own.keys():
            if graph.has_tensor(name):
                own[name] = protos.unused_name(f"{name}/own", taken)
        if not own:
            return self
        proto = protos.copied(self.model.proto)
        protos.rename_tensors(proto.graph, own)
        return replace(self, model=self.model.with_proto(proto), renamed=own)

    def layout(self) -> Layout:
        """Its files, if it shares none."""
        external = bool(self.model.data_files) if self.weights is None else self.weights != INSIDE
        return lay_out(self.model, self.file, external=external)

    @property
    def size(self) -> int:
        """What a size cap applies to: its bytes, with those of every file that it reads."""
        return most_when_shared(self.model, self.file) if self.weights == SHARED else self.layout().size
