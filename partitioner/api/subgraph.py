"""Build and type the subgraph that `extract` writes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path

from onnx import TensorProto

from partitioner.api.boundary import Wanted, parse_boundary
from partitioner.common.errors import SeamError
from partitioner.common.notation import Settings
from partitioner.inputs.drawing import draw_samples
from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.model.sizes import fix_sizes
from partitioner.model.slicing import Slicer
from partitioner.model.storage.stored import Model
from partitioner.model.tensors import TensorSpec, Values, dtype_name
from partitioner.options.shared import Inputs, SizeOptions
from partitioner.parts.building import Piece, output_type
from partitioner.planning.plan import FALLBACK_DEVICE
from partitioner.runtime.backend import BackendChoice
from partitioner.runtime.registry import create_backend
from partitioner.shapes.inference import Types, filled_from, infer_types
from partitioner.shapes.observed import observed_type

_COUNTERS = (TensorProto.INT64, TensorProto.BOOL)


class SubgraphBuilder:
    """Types a boundary from the user's word, then from inference, then from real runs."""

    def __init__(
        self, graph: Graph, specs: Types, model_inputs: Inputs | Settings, choice: BackendChoice
    ) -> None:
        self.notes: list[str] = []
        self._graph, self._choice = graph, choice
        self._types = infer_types(graph, specs, choice)
        self._specs, self._data = specs, model_inputs
        self._sized: Types | None = None
        # Polygraphy's --model-inputs gives shapes to run at; here it may give data instead.
        items = [model_inputs] if isinstance(model_inputs, str) else model_inputs
        if (
            isinstance(items, list | tuple)
            and items
            and all(isinstance(i, str) and not Path(i).exists() for i in items)
        ):
            shapes = {
                name: w.shape for name, w in parse_boundary(items, graph).items() if w.shape is not None
            }
            self._sized, self._data = fix_sizes(specs, SizeOptions(shapes)), None

    def piece(self, name: str, starts: dict[str, Wanted], ends: dict[str, Wanted]) -> Piece:
        graph, types = self._graph, self._types
        for tensor, wanted in (*starts.items(), *ends.items()):
            known = types[tensor].leaf.dtype
            if wanted.dtype and known and wanted.dtype != known:
                raise SeamError(
                    f"{tensor!r} is {dtype_name(known)}, not {dtype_name(wanted.dtype)}",
                    "Extracting converts nothing. Give that dtype, or auto.",
                )
        inputs = {tensor: wanted.over(types[tensor]) for tensor, wanted in starts.items()}
        inputs |= self._observe(inputs, self._run_source, self._specs)
        is_reshaped = any(
            wanted.shape not in (None, types[tensor].shape) for tensor, wanted in starts.items()
        )
        nodes = graph.ancestors(ends, starts)
        bare = Slicer(graph, types | inputs).slice(
            name, nodes, list(inputs), {t: types[t].without_shape() for t in ends}
        )
        if is_reshaped:
            _forget_shapes(bare)
        inner = Graph(bare)
        found = infer_types(inner, choice=self._choice)
        if not is_reshaped:  # what was inferred with the whole model in view still holds
            found |= {
                t: filled_from(s, types[t]) if s.shape is not None else types[t]
                for t, s in found.items()
                if t in types
            }
        outputs = {
            t: w.over(found[t] if is_reshaped else output_type(graph, found, t)) for t, w in ends.items()
        }
        for tensor, spec in outputs.items():
            if (
                ends[tensor].shape is not None
                and found[tensor].is_static
                and not spec.accepts(found[tensor].shape or ())
            ):
                raise SeamError(
                    f"the output {tensor!r} is {found[tensor]}, not {spec}", "Give that shape, or auto."
                )
        rough = Piece(bare, FALLBACK_DEVICE, inputs, outputs)
        if is_reshaped:
            outputs |= self._observe(outputs, lambda _: self._run_alone(rough), inputs)
        else:
            outputs |= self._observe(outputs, self._run_source, self._specs)
        model = Slicer(inner, found | inputs).slice(name, range(len(inner.nodes)), list(inputs), outputs)
        protos.make_node_names_unique(model.proto)
        return Piece(model, FALLBACK_DEVICE, inputs, outputs)

    def samples(self, piece: Piece) -> list[Values]:
        """Return realistic values for the piece's inputs, or generated ones where the source's do not fit."""
        if all(name in self._graph.producer or name in self._graph.inputs for name in piece.inputs):
            samples = self._run_source(list(piece.inputs))
            specs = [(name, spec) for name, spec in piece.inputs.items() if spec.inner is None]
            if fitting := [
                each for each in samples if all(spec.accepts(each[name].shape) for name, spec in specs)
            ]:
                return fitting
        return self._run_alone(piece)

    def _observe(self, specs: Types, run: Callable[[list[str]], list[Values]], driven_by: Types) -> Types:
        unknown = [
            name
            for name, spec in specs.items()
            if spec.kind == "tensor" and not (spec.dtype and spec.shape is not None)
        ]
        unknown = [name for name in unknown if name in self._graph.producer]
        # What varies or sticks in the last tensors of known rank says which observed sizes to distrust.
        graph = self._graph
        ranked = {name for name, spec in self._types.items() if spec.shape is not None}
        nearest = [
            name
            for index in graph.ancestors(unknown, ranked)
            for name in graph.reads[index]
            if name in ranked
        ]
        samples = run(unknown + nearest) if unknown else []
        driven_by = driven_by | {name: self._types[name] for name in nearest if name not in driven_by}
        observed = {}
        for name in unknown:
            seen = observed_type(name, samples, {n: s for n, s in driven_by.items() if n in samples[0]})
            if seen is not None:
                observed[name] = seen if specs[name].shape is None else seen._replace(shape=specs[name].shape)
                self.notes.append(
                    f"{name!r} is {observed[name]}: observed in {len(samples)} runs, not inferred."
                )
        return observed

    def _run_source(self, exposed: list[str]) -> list[Values]:
        """Run on what the user gave, and at other sizes too, so that what varies shows."""
        graph, backend = self._graph, create_backend(self._choice)
        samples = []
        if self._data is not None or self._sized:
            samples = draw_samples(graph, backend, self._sized or self._specs, self._data, exposed)
        else:
            # A size of 1 can change a rank, as it does for a Squeeze without axes.
            ones = {
                name: spec.map_dims(lambda s: s if isinstance(s, int) else 1)
                for name, spec in self._specs.items()
            }
            with contextlib.suppress(SeamError):
                samples = draw_samples(graph, backend, ones, None, exposed)[:1] if ones != self._specs else []
        try:
            return samples + draw_samples(graph, backend, self._specs, None, exposed)
        except SeamError as error:
            if samples:
                return samples
            raise SeamError(
                error.cause, "Give shapes or data with --model-inputs, or spell out name:shape:dtype."
            ) from error

    def _run_alone(self, piece: Piece) -> list[Values]:
        return draw_samples(Graph(piece.model), create_backend(self._choice), piece.inputs, None)


def _forget_shapes(model: Model) -> None:
    """Drop every declared inner shape, in bodies too, as any of them may contradict the new inputs."""
    main, *bodies = protos.all_graphs(model.proto)
    protos.forget_shapes(main.value_info)
    for body in bodies:
        # Runtimes want a loop's counter and condition declared, as a scalar or as [1].
        values = (*body.value_info, *body.input, *body.output)
        specs = ((value, TensorSpec.from_proto(value.type)) for value in values)
        protos.forget_shapes(
            value for value, spec in specs if spec.dtype not in _COUNTERS or spec.shape not in ((), (1,))
        )
    for function in model.proto.functions:
        del function.value_info[:]
