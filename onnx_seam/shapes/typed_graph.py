"""A graph with its types: the one object that passes from stage to stage of a split."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from onnx_seam.backends.base import BackendChoice
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.tensors import Array, TensorSpec, fill_unknown_dims
from onnx_seam.shapes.costs import Costs
from onnx_seam.shapes.inference import InferredTypes, Types, infer_types
from onnx_seam.shapes.input_sizes import fix_sizes
from onnx_seam.util.option_groups import SizeOptions


@dataclass(frozen=True)
class TypedGraph:
    """A graph with the type of every tensor, and the record of how it came from the source."""

    graph: Graph
    types: InferredTypes
    choice: BackendChoice  # what types, loads and runs it
    input_types: Types  # with the sizes that the user fixed
    source: Graph
    # The new names of the source's tensors; None for one that was removed.
    renames: Mapping[str, str | None] = field(default_factory=dict)
    fixed: Mapping[str, Array] = field(default_factory=dict)  # the source's inputs that are now weights
    inlined: Sequence[str] = ()  # the labels of the Ifs that gave way to a branch
    # For each name that a live branch gave an output, the outputs of Ifs that took its place.
    branch_outputs: Mapping[str, Sequence[str]] = field(default_factory=dict)
    has_given_sizes: bool = False  # even if they only repeat the model's own

    @classmethod
    def of(cls, graph: Graph, sizes: SizeOptions, choice: BackendChoice) -> TypedGraph:
        """Type a source graph, at the input sizes that the user fixed."""
        input_types = fix_sizes(graph.all_inputs, sizes)
        types, is_given = infer_types(graph, input_types, choice), bool(sizes.shape or sizes.dim)
        return cls(graph, types, choice, input_types, source=graph, has_given_sizes=is_given)

    def rewritten(self, model: Model, renamed: Mapping[str, str] | None = None) -> TypedGraph:
        """Return the typed graph of a pass's result, tracking the source's tensors through `renamed`.

        A tensor that keeps its name there must keep its value too.
        """
        graph, renamed = Graph(model), renamed or {}
        renames: dict[str, str | None] = {}
        for name in (*self.source.producer, *self.source.weights, *self.source.inputs):
            before = self.current_name(name)
            after = None if before is None else renamed.get(before, before)
            if after is None or not graph.has_tensor(after):
                renames[name] = None
            elif after != name:
                renames[name] = after
        return replace(
            self, graph=graph, types=infer_types(graph, self.input_types, self.choice), renames=renames
        )

    @cached_property
    def costs(self) -> Costs:
        return Costs(self.graph, self.types, self.choice)

    @property
    def given_types(self) -> Types:
        """The types of what a sample may give: every input of the source, the fixed ones too."""
        return self.source.all_inputs | self.input_types

    def current_name(self, source_name: str) -> str | None:
        """Return the tensor that holds the value of one of the source's, or None if a rewrite removed it."""
        return self.renames.get(source_name, source_name)

    def output_type(self, name: str) -> TensorSpec:
        """Return the type with which a part declares this tensor as an output."""
        return as_output(self.types[name], self.graph.outputs.get(name))


def as_output(inferred: TensorSpec, declared: TensorSpec | None) -> TensorSpec:
    """Type an output. For the model's own, its declaration fills any gaps, as runtimes do not enforce it."""
    if declared is None:
        return inferred
    return (
        declared
        if inferred.leaf.shape is None and declared.is_typed
        else fill_unknown_dims(inferred, declared)
    )
