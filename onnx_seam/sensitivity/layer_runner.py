"""Run a chain of parts a layer at a time, beside its reference. Blame, probes and ranking all start here.

`Pairing` does that within one part. This module carries the pairs, and the values, from part to part.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnx_seam.backends.base import BackendChoice
from onnx_seam.chain.parts import Part
from onnx_seam.chain.subgraphs import CACHE_BYTES, ActivationCache, SubgraphRunner
from onnx_seam.compare.boundaries import BoundaryEncodings, error_free_boundaries
from onnx_seam.compare.numerics import Power, power_of
from onnx_seam.compare.runs import Candidate, Reference, Runtime, Sample
from onnx_seam.compare.tasks.base import ModelTask
from onnx_seam.compare.thresholds import BEYOND_ROUNDING_DB, COMPENSATED_BY_DB
from onnx_seam.graph.encoding import Permutation, order_on_entering, order_on_leaving
from onnx_seam.graph.index import Graph
from onnx_seam.graph.qdq import quantized_op_outputs
from onnx_seam.graph.quantization import QuantParams
from onnx_seam.graph.tensors import Value, Values, cast_feeds, dtype_of
from onnx_seam.sensitivity.layers import Layer
from onnx_seam.sensitivity.pairing import Pairing
from onnx_seam.util.errors import LoadError, RunError
from onnx_seam.util.progress import with_progress

logger = logging.getLogger(__name__)
_NOT_COMPUTABLE = (LoadError, RunError, KeyError)  # the last, for want of an earlier part's output


class LayeredChain:
    """A candidate and its reference, ready to be run in layers. Samples that share one share its sessions."""

    def __init__(
        self,
        reference: Reference,
        candidate: Candidate,
        rewritten_nodes: Container[str] = (),
        tasks: Sequence[ModelTask] = (),
    ) -> None:
        """`rewritten_nodes` are the labels of those that `--rewrite` added. Effects follow any `tasks`."""
        self.tasks = tasks
        self.reference, self.candidate, self.rewritten_nodes = reference, candidate, rewritten_nodes
        self.quantized_outputs = quantized_op_outputs(part.graph for part in candidate.parts)
        self._latest: tuple[str, BackendChoice, SubgraphRunner] | None = None

    def subgraphs(self, part: Part, runtime: Runtime) -> SubgraphRunner:
        """Return the runner of a part's subgraphs. Only the latest part's is kept."""
        choice, typing = runtime.choice, self.reference.runtime.choice
        if self._latest is None or self._latest[:2] != (part.file, choice):
            subgraphs = SubgraphRunner(part.graph, runtime.backend, choice, typing, tests_a_part=True)
            self._latest = part.file, choice, subgraphs
        return self._latest[2]


class LayerRunner:
    """Runs the layers of a chain on one sample.

    Take the parts in run order: a part that reads a tensor which the source lacks needs its maker run first.
    """

    pairing: Pairing  # of the current part
    _in_chain: ActivationCache  # the current part's tensors, with all the errors before them

    def __init__(self, chain: LayeredChain, sample: Sample, cache_bytes: int = CACHE_BYTES) -> None:
        self._chain, self._ref, self._cache_bytes = chain, sample.ref, cache_bytes
        source, parts = chain.reference.graph, chain.candidate.parts
        self._source_graph = source
        self.source = ActivationCache(chain.reference.subgraphs, sample.ref, sample.seed, cache_bytes)
        self.compensated = CompensatedErrors(source, self.accumulated_error)
        self._encodings = BoundaryEncodings(source, parts, sample.fetch)
        self._error_free = {
            each.part.file: each for each in error_free_boundaries(parts, sample.ref, self._encodings)
        }
        # The boundary tensors whose names the source lacks: error-free values, matches and scales.
        self._part_only_values: Values = {}
        self._source_names: dict[str, str] = {}
        self._scales: dict[str, QuantParams] = {}
        self._chained: Values = {}  # what the parts so far really gave out, if `planned_layers` ran them
        self._not_chained: set[str] = set()  # the outputs of any that would not run

    def layers(
        self,
        part: Part,
        *,
        subgraphs: SubgraphRunner | None = None,
        changed: Container[str] | None = None,
        known_pairs: Mapping[str, str] | None = None,
        keep_going: bool = False,
    ) -> Iterator[Layer]:
        """Yield a part's layers, run by `subgraphs` or else on its device. See also `Pairing.layers`."""
        chain, specs = self._chain, part.all_inputs
        subgraphs = subgraphs or chain.subgraphs(part, chain.candidate.runtime(part))
        inputs = cast_feeds(self._part_only_values | self._error_free[part.file].inputs, specs)
        self.pairing = pairing = Pairing(
            source=self.source,
            part=subgraphs,
            inputs=inputs,
            renamed_inputs=self._source_names,
            input_scales=self._scales,
            axis_orders=self._axis_orders(part),
            rewritten_nodes=chain.rewritten_nodes,
            quantized_outputs=chain.quantized_outputs,
        )
        # An error-free value in place of one that the chain could not make would hide all earlier errors.
        chained = {name: value for name, value in inputs.items() if name not in self._not_chained}
        chained |= cast_feeds(self._encodings.converted_inputs(part, self._chained), specs)
        self._in_chain = ActivationCache(subgraphs, chained, self.source.seed, self._cache_bytes)
        yield from pairing.layers(changed=changed, known_pairs=known_pairs, keep_going=keep_going)
        self._keep_part_only_outputs(part, pairing)

    def planned_layers(self, plan: LayerPlan) -> Iterator[tuple[Part, Layer]]:
        """Yield each layer of the whole chain. Errors accumulate from part to part."""
        for part in self._chain.candidate.parts:
            for layer in self.layers(part, known_pairs=plan.pairs[part.file]):
                yield part, layer
            try:
                self._chained |= self._in_chain.get(part.outputs)
            except _NOT_COMPUTABLE as error:
                logger.info("The chain stops at %s, so later errors cannot accumulate: %s", part.file, error)
                self._not_chained.update(part.outputs)

    def accumulated_error(self, layer: Layer) -> Power | None:
        """Return a layer's error in the real chain, or None if the layers before it do not run."""
        value = self.chained_value(layer)
        return None if value is None else power_of(value, layer.source_value)

    def chained_value(self, layer: Layer) -> Value:
        """Return a layer's result with all the errors before it, or None if those layers do not run."""
        name = layer.end.result
        try:
            got = self.pairing.decoded(name, self._in_chain[name], dtype_of(layer.source_value))
            return layer.kept.clipped(got)
        except _NOT_COMPUTABLE:
            return None

    def _keep_part_only_outputs(self, part: Part, pairing: Pairing) -> None:
        """Keep for later parts those outputs whose names the source lacks.

        Where one cannot be computed, the layers that read it are in their pairing's `skipped`.
        """
        for name in [name for name in part.outputs if not self._source_graph.has_tensor(name)]:
            try:
                self._part_only_values[name] = pairing.error_free_value(name)
            except _NOT_COMPUTABLE as error:
                logger.info("Cannot compute %r of %s from the source's values: %s", name, part.file, error)
                continue
            if (source_name := pairing.source_name(name)) is not None:
                self._source_names[name] = source_name
                scale = pairing.quantization(name, part.outputs[name].dtype)
                if scale and scale.axis is None:
                    self._scales[name] = scale

    def _axis_orders(self, part: Part) -> dict[str, Permutation]:
        """Return the order of the axes in each input and output that has another than the source's."""
        _, inputs, outputs = self._error_free[part.file]
        orders = {}
        for values, find_order in ((inputs, order_on_entering), (outputs, order_on_leaving)):
            for name, value in values.items():
                order, ref = find_order(part.graph, name), self._ref[name]
                if not order or value is ref or order == find_order(self._source_graph, name):
                    continue
                if len(order) == np.ndim(ref) and np.shape(value) == tuple(np.shape(ref)[at] for at in order):
                    orders[name] = order
        return orders


class LayerPlan(NamedTuple):
    """A chain's layers as they were paired on one sample, so that every other sample gets the same ones."""

    pairs: dict[str, dict[str, str]]  # by part: the source's name for the output of each layer's op
    last_readers: dict[str, str]  # for a tensor of the source, the last layer that starts from it

    @property
    def size(self) -> int:
        return sum(map(len, self.pairs.values()))

    def dead_after(self, layer: Layer) -> list[str]:
        """Return the tensors that a layer reads or makes, and that no later one reads."""
        names = (*_read_by(layer), layer.tensor)
        return [name for name in names if self.last_readers.get(name, layer.tensor) == layer.tensor]


def plan_layers(chain: LayeredChain, sample: Sample) -> LayerPlan:
    """Pair all of a chain's layers. Those whose errors cancel each other are merged into one."""
    runner, plan = LayerRunner(chain, sample), LayerPlan({}, {})
    for part in chain.candidate.parts:
        pairs = plan.pairs[part.file] = {}
        for layer in with_progress(runner.layers(part), f"Pairing the layers of {part.file}", 0):
            pairs[layer.end.op_output] = layer.tensor
            plan.last_readers.update(dict.fromkeys(_read_by(layer), layer.tensor))
            runner.compensated.add_if_beyond_rounding(layer)
        logger.info("Paired %d layers of %s on sample %d", len(pairs), part.file, sample.number)
    if rescaled := runner.compensated.rescaled:
        kept = {
            file: {own: name for own, name in pairs.items() if name not in rescaled}
            for file, pairs in plan.pairs.items()
        }
        # Layers that have been merged start further back.
        merged = LayerRunner(chain, sample).planned_layers(LayerPlan(kept, {}))
        return LayerPlan(kept, {name: layer.tensor for _, layer in merged for name in _read_by(layer)})
    return plan


def _read_by(layer: Layer) -> tuple[str, ...]:
    return *layer.source_inputs, *layer.part_inputs.values()


class CompensatedErrors:
    """Takes the layers that differ, in run order, and finds those whose errors cancel in the chain.

    A converter may scale one layer up and a later one down, and keep every name. Both then look wrong on the
    source's values. The later one is right in the chain, though, which shows that neither is at fault.
    """

    def __init__(self, source: Graph, accumulated_error: Callable[[Layer], Power | None]) -> None:
        """`accumulated_error` runs the chain up to a layer, so it is called as seldom as possible."""
        self.layers: set[str] = set()  # the results of the layers whose errors cancel
        self.rescaled: set[str] = set()  # the tensors from the first of such layers to just before the last
        self._source, self._accumulated_error = source, accumulated_error
        self._own_db: dict[str, float] = {}  # of each layer added so far

    def add_if_beyond_rounding(self, layer: Layer) -> None:
        if layer.own_error.db < BEYOND_ROUNDING_DB and layer.failure is None:
            self.add(layer)

    def add(self, layer: Layer) -> None:
        """Take the next layer that differs, and see whether it undoes the errors of earlier ones."""
        source, own_db = self._source, self._own_db
        ancestors = set(source.ancestors([layer.tensor])) if own_db else set()
        earlier = [name for name in own_db if source.producer[name] in ancestors and name not in self.layers]
        own_db[layer.tensor] = layer.own_error.db
        in_chain = self._accumulated_error(layer) if earlier else None
        if in_chain is not None and in_chain.db >= max(layer.own_error.db, 0) + COMPENSATED_BY_DB:
            undone = {name for name in earlier if in_chain.db >= own_db[name] + COMPENSATED_BY_DB}
            self.layers |= undone and {layer.tensor, *undone}
            undone = source.downstream_tensors(undone, sorted(ancestors - {source.producer[layer.tensor]}))
            self.rescaled |= undone
