"""One model in a chain, whether it is yet to be written or was read from a folder."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from partitioner.model.graph import Graph, Interface, interface_of, weights_of
from partitioner.model.storage.stored import Model
from partitioner.model.storage.writing import Layout, lay_out
from partitioner.model.tensors import TensorSpec
from partitioner.parts.manifest import Optimization

FALLBACK_DEVICE = "cpu"


@dataclass(frozen=True)
class Part:
    file: str
    device: str
    model: Model
    optimization: Optimization | None = None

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

    def layout(self) -> Layout:
        return lay_out(self.model, self.file, external=bool(self.model.data_files))
