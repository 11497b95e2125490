"""Pair each layer of a part with the source's nodes that do the same, and run it on the source's values.

The part is taken in run order. A layer starts from tensors that are paired already, and its result is paired
next. A result that matches nothing in the source stays inside the following layer, as do the inner tensors of
a rewrite that the manifest records.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnx_seam.backends.base import BackendNote
from onnx_seam.chain.subgraphs import ActivationCache, SubgraphRunner
from onnx_seam.compare.numerics import INCOMPARABLE, Power, magnitude_of, power_of
from onnx_seam.compare.thresholds import ALWAYS_FILLER, CLIPPED_FILLER_ABOVE
from onnx_seam.graph.clipping import KeptRange, kept_range
from onnx_seam.graph.encoding import Encoding, Permutation, quant_params_of
from onnx_seam.graph.ops import CONVERTERS, SCALE_PRESERVING
from onnx_seam.graph.qdq import has_quantizer, is_accumulator, round_trips
from onnx_seam.graph.quantization import QuantParams, tensor_quantized_by
from onnx_seam.graph.storage.contexts import is_context
from onnx_seam.graph.tensors import (
    FLOAT16_MAX,
    Value,
    Values,
    cast_if_compatible,
    dtype_of,
    is_float,
    is_integer,
)
from onnx_seam.sensitivity.layers import Layer, LayerEnd, layer_ends
from onnx_seam.sensitivity.matching import TensorMatcher, main_node
from onnx_seam.util.errors import LoadError, RunError

OPAQUE_CONTEXT = "a compiled context cannot be taken apart"  # a layer's failure that is no fault of its own
_MAX_UNMATCHED = 12  # values kept, so that memory stays flat; one that is dropped is computed again


class _IsolatedRun(NamedTuple):
    """What came of running some of a part's nodes alone."""

    values: Values  # empty if they would not run
    failure: str | None = None
    fell_back: bool = False


@dataclass(kw_only=True, eq=False)
class Pairing:
    """The layers of one part on one sample. `name in pairing` says that a part's tensor is at hand."""

    source: ActivationCache
    part: SubgraphRunner
    inputs: Values  # the part's, free of error
    renamed_inputs: Mapping[str, str]  # the source's name for each input that has another
    input_scales: Mapping[str, QuantParams]  # of the integers that earlier parts gave out
    axis_orders: Mapping[str, Permutation]  # of the inputs and outputs whose axes a compiler has moved
    rewritten_nodes: Container[str]  # the labels of the nodes that `--rewrite` added
    quantized_outputs: Container[str]  # the outputs of the chain's quantised ops

    def __post_init__(self) -> None:
        self._source_graph, self._part_graph = self.source.subgraphs.graph, self.part.graph
        names = {name: self.renamed_inputs.get(name, name) for name in self.inputs}
        # The source's name for each of the part's tensors that is paired so far.
        self.pairs = {own: name for own, name in names.items() if self._source_graph.has_tensor(name)}
        self.skipped: dict[str, str] = {}  # why a layer could not be paired, by its op's output
        self._live = set(self._part_graph.live)
        self._matched = set(self.pairs.values())
        self._matcher = TensorMatcher(self.source, self._part_graph, self._matched)
        self._dtypes: dict[str, int] = {}  # of the paired tensors whose dtype is not the source's
        self._round_trips: set[str] = set()  # paired tensors that have been quantised, or cast, and back
        self._unmatched: Values = {}  # the part's latest values that match nothing in the source
        for name in list(self.pairs):
            self._pair_round_trips(name)

    def __contains__(self, name: object) -> bool:
        return name in self.pairs or name in self._unmatched or name in self.inputs

    def layers(
        self,
        *,
        changed: Container[str] | None = None,
        known_pairs: Mapping[str, str] | None = None,
        keep_going: bool = False,
    ) -> Iterator[Layer]:
        """Pair and run the part's layers, and yield them in run order.

        With `changed`, a node is taken to be the source's own unless its output or a weight is named there.
        `known_pairs`, from another sample, has the source's name for each layer's op output.
        If a tensor of the source cannot be computed, this raises LoadError or RunError. With `keep_going`,
        it adds that layer to `skipped` instead.
        """
        graph = self._part_graph
        changed_constants = self._changed_constants(changed or ())
        for end in layer_ends(graph, self._source_graph, self.part.half_tensors, self.quantized_outputs):
            if self._is_inside_rewrite(end) and graph.outputs.keys().isdisjoint(end.names):
                continue
            if changed is not None and self._is_unchanged(end, changed, changed_constants):
                self._pair(end, end.op_output)
            elif known_pairs is None or end.op_output in known_pairs:
                try:
                    if layer := self._layer(end, (known_pairs or {}).get(end.op_output)):
                        yield layer
                except (LoadError, RunError) as error:
                    if not keep_going:
                        raise
                    self.skipped[end.op_output] = error.cause

    # Values, between the source's encoding and the part's

    def feeds(self, names: list[str], source_values: Values | None = None) -> Values:
        """Return the part's tensors as they would be without error, or as made from `source_values`."""
        wanted = [self.pairs[name] for name in names if name in self.pairs and name not in self.inputs]
        known = self.source.get(wanted) if source_values is None else source_values
        feeds = {}
        for name in names:
            if name in self._unmatched or (name in self.inputs and source_values is None):
                feeds[name] = self._unmatched.get(name, self.inputs.get(name))
            else:
                feeds[name] = self._encoded(name, known[self.pairs[name]])
        return feeds

    def error_free_value(self, name: str) -> Value:
        """Return one of the part's tensors without the error of the layers that end before it."""
        if name in self:
            return self.feeds([name])[name]
        if name in self._part_graph.weights:
            return self._part_graph.array(name)
        nodes, read = self.part.nodes_making([name], self)
        return self.part.run(nodes, self.feeds(read), [name], self.source.seed)[name]

    def source_name(self, name: str) -> str | None:
        """Return the source's name for a tensor of the part that is a paired one, perhaps converted."""
        while name not in self.pairs:
            converter = self._part_graph.producer_node(name)
            if converter is None or converter.op_type not in CONVERTERS:
                return None
            name = converter.input[0]
        return self.pairs[name]

    def decoded(self, name: str, value: Value, dtype: int) -> Value:
        """Return a value of the part in the source's order of axes and `dtype`, dequantised if need be."""
        if is_float(dtype) and dtype_of(value) not in (0, dtype):
            value = Encoding(self.quantization(name, dtype_of(value))).decoded(value)
        if name in self.axis_orders:
            value = Encoding(order=self.axis_orders[name]).decoded(value)
        return cast_if_compatible(value, dtype)

    def quantization(self, name: str, dtype: int) -> QuantParams | None:
        """Return the scale and zero point of a tensor. A part that only moves integers inherits them."""
        own = quant_params_of(self._part_graph, name, dtype)
        return own or self.input_scales.get(self._part_graph.origin(name, SCALE_PRESERVING))

    def clipped_share(self, layer: Layer) -> float | None:
        """Return the largest share of the source's values that a fixed quantiser of the layer would clip.

        What a Relu or a Clip drops next does not count, and nor does a mask's filler.
        """
        shares = (
            each.clipped_share(np.where(np.abs(values) < magnitude_of(values).masked_from, values, 0), dtype)
            for _, values, each, dtype in self._quantizers(layer)
        )
        return max(shares, default=None)

    def quantized_filler(self, layer: Layer) -> str | None:
        """Return a tensor whose quantiser spans a mask's filler, so that one step exceeds the rest."""
        for name, values, quantization, _ in self._quantizers(layer):
            magnitude, masked_from = magnitude_of(values)
            is_filler = np.abs(values) >= min(masked_from, ALWAYS_FILLER)
            if is_filler.any() and quantization.scale.min() > magnitude:
                return name
        return None

    def _quantizers(self, layer: Layer) -> Iterator[tuple[str, Value, QuantParams, int]]:
        """Yield each fixed quantiser of a layer: the source's tensor, its values, the scale and the dtype."""
        source_names = layer.part_inputs | {layer.end.op_output: layer.tensor}
        for node in (self._part_graph.nodes[at] for at in layer.part_nodes):
            if (name := tensor_quantized_by(node)) in source_names:
                tensor, dtype = source_names[name], self.part.types[node.output[0]].dtype
                if quantization := quant_params_of(self._part_graph, node.output[0], dtype):
                    values = self._kept_range(tensor, node.output[0]).clipped(self.source[tensor])
                    yield tensor, values, quantization, dtype

    def _kept_range(self, tensor: str, in_part: str) -> KeptRange:
        """Only the part may have an activation as one op. If it is not the source's, its layer fails."""
        in_source, own = kept_range(self._source_graph, tensor), kept_range(self._part_graph, in_part)
        return KeptRange(max(in_source.low, own.low), min(in_source.high, own.high))

    def _encoded(self, name: str, ref: Value) -> Value:
        """Return a value of the source as the part stores its tensor `name`."""
        if name in self.axis_orders:
            ref = Encoding(order=self.axis_orders[name]).encoded(ref, 0)
        spec = self._part_graph.all_inputs.get(name)
        dtype = self._dtypes.get(name, spec.dtype if spec else 0)
        if not is_float(dtype_of(ref)) or dtype in (0, dtype_of(ref)):
            return cast_if_compatible(ref, dtype)
        if quantization := self.quantization(name, dtype):
            return quantization.stored(ref, dtype)
        return cast_if_compatible(_with_finite_filler(ref, dtype), dtype)

    # One layer

    def _layer(self, end: LayerEnd, known_tensor: str | None) -> Layer | None:
        """Run the nodes up to `end`, and pair their result. Return None if the source has no match for it."""
        graph, outputs = self._part_graph, [end.op_output, end.result]
        # Quantising its inputs is a quantised layer's doing. Any other gets them as clean as they can be.
        recomputed = self._round_trips if end.is_quantized else set()
        nodes, read = self.part.nodes_making(outputs, _Difference(self, recomputed))
        if missing := [name for name in read if name not in self]:
            self.skipped[end.op_output] = (
                f"no earlier part could compute {missing[0]!r} from the source's values"
            )
            return None
        inner = (name for at in nodes for name in graph.writes[at] if name in recomputed)
        shared = {name: self.pairs[name] for name in inner if len(graph.readers[name]) > 1}
        made, failure, fell_back = self._run_isolated(nodes, self.feeds(read), [*outputs, *shared])
        # The layer also has the nodes that made any unmatched values which that run started from.
        part_nodes, read = self.part.nodes_making(outputs, _Difference(self.pairs, recomputed))
        part_inputs = {name: self.pairs[name] for name in read if name in self.pairs}
        is_quantized = has_quantizer(graph, part_nodes)
        written = (name for at in part_nodes for name in graph.writes[at])
        half_dtype = max((self.part.half_tensors.get(name, 0) for name in written), default=0)

        @cache
        def similarity(tensor: str) -> Power:
            ref = self.source[tensor]
            return power_of(self.decoded(end.result, made[end.result], dtype_of(ref)), ref)

        tensor = known_tensor
        if tensor is None and not self._is_inside_rewrite(end):
            tensor = self._matcher.find(
                end,
                nodes=part_nodes,
                inputs=part_inputs,
                value=made.get(end.result),
                similarity=similarity,
                is_low_precision=is_quantized or bool(half_dtype),
            )
            if (
                tensor
                and made
                and (
                    self._lacks_scale(end, made[end.result], tensor)
                    or self._is_made_later(tensor, end, similarity)
                )
            ):
                tensor = None
        if tensor is None:
            self._keep_unmatched({name: made[name] for name in outputs if made})
            return None
        source_nodes, source_inputs = self.source.subgraphs.nodes_making([tensor], self._matched)
        # So is an op that only moves the integers which stand for the source's floats.
        holds_integers = bool(made) and is_integer(dtype_of(made[end.result]))
        is_quantized |= holds_integers and is_float(dtype_of(self.source[tensor]))
        kept = self._kept_range(tensor, end.result) if is_quantized else KeptRange()
        ref = kept.clipped(self.source[tensor])
        got = kept.clipped(self.decoded(end.result, made[end.result], dtype_of(ref))) if made else None
        self._pair_result(end, tensor, made, dtype_of(ref))
        return Layer(
            end=end,
            tensor=tensor,
            part_nodes=part_nodes,
            source_nodes=source_nodes,
            main_node=main_node(self._source_graph, source_nodes, graph, part_nodes),
            part_inputs=part_inputs,
            source_inputs=source_inputs,
            is_quantized=is_quantized,
            half_dtype=half_dtype,
            kept=kept,
            source_value=ref,
            part_value=got,
            own_error=INCOMPARABLE if failure else power_of(got, ref),
            failure=failure,
            fell_back=fell_back,
            shared_inputs=shared,
            shared_values={name: made[own] for own, name in shared.items() if made},
        )

    def _run_isolated(self, nodes: list[int], feeds: Values, outputs: list[str]) -> _IsolatedRun:
        if any(is_context(self._part_graph.nodes[at]) for at in nodes):
            return _IsolatedRun({}, failure=OPAQUE_CONTEXT)
        try:
            runner = self.part.runner(nodes, feeds, outputs)
            made = runner.run(feeds, self.source.seed)
        except (LoadError, RunError) as error:
            return _IsolatedRun({}, failure=error.cause)
        return _IsolatedRun(made, fell_back=any(note.kind is BackendNote.FELL_BACK for note in runner.notes))

    def _lacks_scale(self, end: LayerEnd, value: Value, tensor: str) -> bool:
        """Tell whether only a later node, or a later part, turns the result into the source's floats."""
        if tensor in end.names or not is_float(dtype_of(self.source[tensor])):
            return False
        is_unscaled = not is_float(dtype_of(value)) and self.quantization(end.result, dtype_of(value)) is None
        return is_unscaled or is_accumulator(self._part_graph, end.result)

    def _is_made_later(self, tensor: str, end: LayerEnd, similarity: Callable[[str], Power]) -> bool:
        """Tell whether the part goes on to make the tensor, by name and no worse, as it does from a shard."""
        graph = self._part_graph
        if graph.producer.get(tensor) not in self._live or any(map(self._source_graph.has_tensor, end.names)):
            return False
        nodes, read = self.part.nodes_making([tensor], self)
        if graph.producer[end.op_output] not in nodes:
            return tensor in graph.outputs  # its output is what counts, however right this one is
        if any(name not in self for name in read):
            return False
        feeds, ref = self.feeds(read), self.source[tensor]
        later = self._run_isolated(nodes, feeds, [tensor]).values
        if not later:
            return False
        return power_of(self.decoded(tensor, later[tensor], dtype_of(ref)), ref).db >= similarity(tensor).db

    # Which nodes need no layer of their own

    def _is_inside_rewrite(self, end: LayerEnd) -> bool:
        """Tell whether it is a rewrite's inner tensor, which must match nothing, however similar it is."""
        graph = self._part_graph
        is_added = graph.label(graph.producer[end.op_output]) in self.rewritten_nodes
        return is_added and not any(map(self._source_graph.has_tensor, end.names))

    def _changed_constants(self, changed: Container[str]) -> set[str]:
        """Return the changed weights, and the constants that are changed or are computed from those."""
        graph = self._part_graph
        found = {name for name in graph.weights if name in changed}
        for index in sorted(graph.constant):
            if not found.isdisjoint(graph.reads[index]) or any(n in changed for n in graph.writes[index]):
                found.update(graph.writes[index])
        return found

    def _is_unchanged(self, end: LayerEnd, changed: Container[str], changed_constants: set[str]) -> bool:
        """Tell whether a node is the source's own and reads the source's own tensors, so cannot differ."""
        graph = self._part_graph
        index = graph.producer[end.op_output]
        if (
            len(end.names) > 1
            or end.op_output in self._matched
            or any(n in changed for n in graph.writes[index])
        ):
            return False
        constants = [name for name in graph.reads[index] if name not in self and graph.is_constant(name)]
        activations = [
            name for name in graph.reads[index] if name not in constants and name not in graph.defaults
        ]
        are_the_sources = all(
            self.pairs.get(name) == name and name not in self._dtypes for name in activations
        )
        return are_the_sources and changed_constants.isdisjoint(graph.reads[index])

    # Recording the pairs

    def _pair_result(self, end: LayerEnd, tensor: str, made: Values, source_dtype: int) -> None:
        """Pair a layer that has been run, and record the dtypes in which later layers must be fed it."""
        self._pair(end, tensor)
        dtype = dtype_of(made[end.op_output]) if made else self.part.types[end.op_output].dtype
        if dtype != source_dtype:
            self._dtypes[end.op_output] = dtype
        if end.result != end.op_output and made and dtype_of(made[end.result]) == source_dtype:
            self.pairs[end.result] = tensor
            self._round_trips.add(end.result)

    def _pair(self, end: LayerEnd, tensor: str) -> None:
        self.pairs[end.op_output] = tensor
        self._matched.add(tensor)
        self._pair_round_trips(end.op_output)

    def _pair_round_trips(self, name: str) -> None:
        """Give a paired tensor's match also to what it becomes through a Q and a DQ."""
        for other in round_trips(self._part_graph, name, self.quantized_outputs):
            if not self._source_graph.has_tensor(other):
                self.pairs[other] = self.pairs[name]
                self._round_trips.add(other)

    def _keep_unmatched(self, values: Values) -> None:
        self._unmatched.update(values)
        while len(self._unmatched) > _MAX_UNMATCHED:
            del self._unmatched[next(iter(self._unmatched))]


@dataclass(frozen=True)
class _Difference:
    """The names in one container and not in another, without a copy of either."""

    names: Container[str]
    excluded: Container[str]

    def __contains__(self, name: object) -> bool:
        return name in self.names and name not in self.excluded


def _with_finite_filler(ref: Value, dtype: int) -> Value:
    """Prepare a mask for float16: its filler becomes the lowest number, as converters put it, not -Inf."""
    if dtype != TensorProto.FLOAT16:
        return ref
    is_filler = np.isfinite(ref) & (ref < -CLIPPED_FILLER_ABOVE)
    return np.where(is_filler, -FLOAT16_MAX, ref).astype(ref.dtype)
