"""Go through a part layer by layer, running each on the source's own values of what it reads.

Where the manifest records a rewrite, all the nodes that it added are one layer.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from onnx import TensorProto

from onnx_seam.backends.base import BackendNote
from onnx_seam.chain.subgraphs import ActivationCache, SubgraphRunner
from onnx_seam.compare.numerics import INCOMPARABLE, Power, power_of
from onnx_seam.compare.thresholds import NO_ACTIVATION
from onnx_seam.graph.encoding import Encoding, Permutation, quant_params_of
from onnx_seam.graph.ops import CONVERTERS, SCALE_PRESERVING
from onnx_seam.graph.quantization import QUANTIZING_OPS, QuantParams
from onnx_seam.graph.tensors import Value, Values, cast_if_compatible, dtype_of, is_float
from onnx_seam.sensitivity.layer_ends import LayerEnd, is_accumulator, layer_ends, main_node, requantized
from onnx_seam.sensitivity.matching import TensorMatcher
from onnx_seam.util.errors import LoadError, RunError

_MOST_LOOSE = 12


@dataclass
class Layer:
    """The nodes between paired tensors, on both sides. Its values are those of the sample in hand."""

    end: LayerEnd
    tensor: str  # the source's name for its result
    ours: list[int]  # nodes of the part
    theirs: list[int]  # nodes of the source
    node: int  # the one of `theirs` that it is named after
    reads: dict[str, str]  # the source's name for each of the part's tensors that it starts from
    starts: list[str]  # the tensors that the source's nodes start from
    is_quantized: bool
    half: int  # the half type that it computes in, or 0
    ref: Value = field(repr=False)
    got: Value = field(repr=False)  # real values, in the source's dtype; None if it would not run
    own: Power = INCOMPARABLE
    failure: str | None = None
    fell_back: bool = False  # alone, its provider left it to the CPU
    # Its inputs, once quantised, may have other readers too: the source's name for each, and its value.
    shared: dict[str, str] = field(default_factory=dict)
    shared_values: Values = field(default_factory=dict, repr=False)

    @property
    def results(self) -> Values:
        """All that it changes, by the source's names."""
        return self.shared_values | {self.tensor: self.got}


class Pairing:
    """One part on one sample. `pairs` maps the part's names to the source's, and grows on the way."""

    def __init__(
        self,
        source: ActivationCache,
        part: SubgraphRunner,
        inputs: Values,
        pairs: dict[str, str],
        orders: dict[str, Permutation],
        rewritten: Container[str],
        quantized: Container[str],
        scales: Mapping[str, QuantParams],
    ) -> None:
        """`inputs` are the part's, free of error; `pairs` says which are the source's under another name.

        `orders` has those of its inputs and outputs whose axes a compiler has moved.
        `rewritten` has the labels of the nodes that `--rewrite` added.
        `quantized` has the outputs of quantised ops, and `scales` what earlier parts' integers stand for.
        """
        self.source, self.part, self._inputs, self._orders = source, part, inputs, orders
        self._rewritten, self._quantized, self._scales = rewritten, quantized, scales
        self._theirs, self._ours = source.subgraphs.graph, part.graph
        self.pairs = {
            name: pairs.get(name, name) for name in inputs if self._theirs.has_tensor(pairs.get(name, name))
        }
        self._live = set(self._ours.live)
        self._claimed = set(self.pairs.values())
        self._counterparts = TensorMatcher(source, part.graph, self._claimed)
        self._dtypes: dict[str, int] = {}  # in which the part's ops make their results
        self._restored: set[str] = set()  # paired tensors that a layer has quantised and turned back
        self._loose: Values = {}  # the part's own values of tensors that have no counterpart
        for name in list(self.pairs):
            self._pair_requantized(name)

    def layers(
        self, changed: Container[str] | None = None, plan: Mapping[str, str] | None = None
    ) -> Iterator[Layer]:
        """With `changed`, a node is taken to be the source's own unless its output or a weight is in it.

        With a `plan`, from an earlier walk, the pairs are those and are not looked for again.
        """
        stale = self._stale_constants(changed or ())
        for end in layer_ends(self._ours, self._theirs, self.part.halves, self._quantized):
            if self._is_midway(end) and self._ours.outputs.keys().isdisjoint(end.names):
                continue
            if changed is not None and self._is_untouched(end, changed, stale):
                self._pair(end, end.made)
            elif (plan is None or end.made in plan) and (layer := self._run(end, (plan or {}).get(end.made))):
                yield layer

    def feeds(self, names: list[str], values: Values | None = None) -> Values:
        """Return the part's tensors as they would be without error, or as `values` has the source's."""
        wanted = [self.pairs[name] for name in names if name in self.pairs and name not in self._inputs]
        known = self.source.get(wanted) if values is None else values
        feeds = {}
        for name in names:
            if name in self._loose or (name in self._inputs and values is None):
                feeds[name] = self._loose.get(name, self._inputs.get(name))
            else:
                feeds[name] = self._stored(name, known[self.pairs[name]])
        return feeds

    def handed_on(self, name: str) -> tuple[str, Value] | None:
        """For an output that is a paired tensor in another form, return the source's name and its value."""
        paired = name
        while paired not in self.pairs:
            step = self._ours.producer_node(paired)
            if step is None or step.op_type not in CONVERTERS:
                return None
            paired = step.input[0]
        return self.pairs[paired], self.from_clean_values(name)

    def from_clean_values(self, name: str) -> Value:
        """Return one of the part's tensors without the error of the layers that end before it."""
        if name in self:
            return self.feeds([name])[name]
        if name in self._ours.weights:
            return self._ours.array(name)
        nodes, read = self.part.nodes_making([name], self)
        return self._computed(name, nodes, self.feeds(read))

    def real(self, name: str, value: Value, dtype: int) -> Value:
        """Return one of the part's values as the real numbers that it stands for, if `dtype` is a float."""
        if is_float(dtype) and dtype_of(value) not in (0, dtype):
            value = Encoding(self.quantization(name, dtype_of(value))).decoded(value)
        return cast_if_compatible(
            Encoding(order=self._orders[name]).decoded(value) if name in self._orders else value, dtype
        )

    def quantization(self, name: str, dtype: int) -> QuantParams | None:
        """A part that only moves integers has no scale of its own for them."""
        own = quant_params_of(self._ours, name, dtype, lambda _: None)
        return own or self._scales.get(self._ours.origin(name, SCALE_PRESERVING))

    def _computed(self, name: str, nodes: list[int], feeds: Values) -> Value:
        return self.part.runner(nodes, feeds, [name]).run(feeds, self.source.seed)[name]

    def _stored(self, name: str, ref: Value) -> Value:
        ref = Encoding(order=self._orders[name]).encoded(ref, 0) if name in self._orders else ref
        spec = (self._ours.inputs | self._ours.defaults).get(name)
        dtype = self._dtypes.get(name, spec.dtype if spec else 0)
        if not is_float(dtype_of(ref)) or dtype in (0, dtype_of(ref)):
            return cast_if_compatible(ref, dtype)
        quantization = self.quantization(name, dtype)
        return (
            cast_if_compatible(_clipped(ref, dtype), dtype)
            if quantization is None
            else quantization.stored(ref, dtype)
        )

    def __contains__(self, name: object) -> bool:
        return name in self.pairs or name in self._loose or name in self._inputs

    def _is_midway(self, end: LayerEnd) -> bool:
        """A rewrite's inner tensors have no counterpart, however much a shard or a view looks like one."""
        is_added = self._ours.label(self._ours.producer[end.made]) in self._rewritten
        return is_added and not any(map(self._theirs.has_tensor, end.names))

    def _stale_constants(self, changed: Container[str]) -> set[str]:
        graph = self._ours
        stale = {name for name in graph.weights if name in changed}
        for index in sorted(graph.constant):
            if not stale.isdisjoint(graph.reads[index]) or any(
                name in changed for name in graph.writes[index]
            ):
                stale.update(graph.writes[index])
        return stale

    def _is_untouched(self, end: LayerEnd, changed: Container[str], stale: set[str]) -> bool:
        graph = self._ours
        index = graph.producer[end.made]
        if (
            len(end.names) > 1
            or end.made in self._claimed
            or any(name in changed for name in graph.writes[index])
        ):
            return False
        fixed = [name for name in graph.reads[index] if name not in self and graph.is_constant(name)]
        flowing = [name for name in graph.reads[index] if name not in fixed and name not in graph.defaults]
        are_the_sources = all(self.pairs.get(name) == name and name not in self._dtypes for name in flowing)
        return are_the_sources and stale.isdisjoint(graph.reads[index])

    def _pair(self, end: LayerEnd, tensor: str) -> None:
        self.pairs[end.made] = tensor
        self._claimed.add(tensor)
        self._pair_requantized(end.made)

    def _pair_requantized(self, name: str) -> None:
        for other in requantized(self._ours, name, self._quantized):
            if not self._theirs.has_tensor(other):
                self.pairs[other] = self.pairs[name]
                self._restored.add(other)

    def _run(self, end: LayerEnd, planned: str | None) -> Layer | None:
        # Quantising its inputs is a quantised layer's doing. Any other gets them as clean as they can be.
        hidden = self._restored if end.is_quantized else set()
        nodes, read = self.part.nodes_making([end.made, end.last], _Without(self, hidden))
        if any(name not in self for name in read):
            return None  # it reads a boundary tensor that nothing could supply
        inner = (name for at in nodes for name in self._ours.writes[at] if name in hidden)
        shared = {name: self.pairs[name] for name in inner if len(self._ours.readers[name]) > 1}
        feeds, made, failure, fell_back = self.feeds(read), Values(), None, False
        try:
            runner = self.part.runner(nodes, feeds, [end.made, end.last, *shared])
            made = runner.run(feeds, self.source.seed)
            fell_back = any(note.kind is BackendNote.FELL_BACK for note in runner.notes)
        except (LoadError, RunError) as error:
            failure = error.cause
        ours, from_pairs = self.part.nodes_making([end.made, end.last], _Without(self.pairs, hidden))
        starts = {name: self.pairs[name] for name in from_pairs if name in self.pairs}
        is_quantized = any(self._ours.nodes[at].op_type in QUANTIZING_OPS for at in ours)
        half = max((self.part.halves.get(n, 0) for at in ours for n in self._ours.writes[at]), default=0)

        @cache
        def likeness(tensor: str) -> Power:
            ref = self.source[tensor]
            return power_of(self.real(end.last, made[end.last], dtype_of(ref)), ref)

        tensor = planned
        if tensor is None and not self._is_midway(end):
            is_lowered = is_quantized or bool(half)
            tensor = self._counterparts.find(end, ours, made.get(end.last), likeness, starts, is_lowered)
            tensor = None if tensor and made and self._awaits_scale(end, made[end.last], tensor) else tensor
        if tensor is None or (made and not planned and self._is_made_later(tensor, end, likeness)):
            self._loose.update({name: made[name] for name in (end.made, end.last) if made})
            self._forget_loose()
            return None
        theirs, their_starts = self.source.subgraphs.nodes_making([tensor], self._claimed)
        ref = self.source[tensor]
        self._pair(end, tensor)
        made_as = dtype_of(made[end.made]) if made else self.part.types[end.made].dtype
        if made_as != dtype_of(ref):
            self._dtypes[end.made] = made_as
        if end.last != end.made and made and dtype_of(made[end.last]) == dtype_of(ref):
            self.pairs[end.last] = tensor
            self._restored.add(end.last)
        got = self.real(end.last, made[end.last], dtype_of(ref)) if made else None
        node = main_node(self._theirs, theirs, self._ours, ours)
        own = INCOMPARABLE if failure else likeness(tensor)
        return Layer(
            end,
            tensor,
            ours,
            theirs,
            node,
            starts,
            their_starts,
            is_quantized,
            half,
            ref,
            got,
            own,
            failure,
            fell_back,
            shared,
            {tensor: made[name] for name, tensor in shared.items() if made},
        )

    def _awaits_scale(self, end: LayerEnd, value: Value, tensor: str) -> bool:
        """Tell whether only a later node, or a later part, turns the result into the source's floats."""
        if tensor in end.names or not is_float(dtype_of(self.source[tensor])):
            return False
        is_unscaled = not is_float(dtype_of(value)) and self.quantization(end.last, dtype_of(value)) is None
        return is_unscaled or is_accumulator(self._ours, end.last)

    def _is_made_later(self, tensor: str, end: LayerEnd, likeness: Callable[[str], Power]) -> bool:
        """Tell whether the part goes on to make the tensor, by name and no worse, as it does from a shard."""
        graph = self._ours
        if graph.producer.get(tensor) not in self._live or any(map(self._theirs.has_tensor, end.names)):
            return False
        nodes, read = self.part.nodes_making([tensor], self)
        if graph.producer[end.made] not in nodes:
            return tensor in graph.outputs  # what it gives out is judged, however right this one is
        if any(name not in self for name in read):
            return False
        feeds, ref = self.feeds(read), self.source[tensor]
        try:
            later = self._computed(tensor, nodes, feeds)
        except (LoadError, RunError):
            return False
        return power_of(self.real(tensor, later, dtype_of(ref)), ref).db >= likeness(tensor).db

    def _forget_loose(self) -> None:
        """Keep memory flat. Whatever is dropped too early is merely computed again."""
        while len(self._loose) > _MOST_LOOSE:
            del self._loose[next(iter(self._loose))]


@dataclass(frozen=True)
class _Without:
    names: Container[str]
    hidden: Container[str]

    def __contains__(self, name: object) -> bool:
        return name in self.names and name not in self.hidden


def _clipped(ref: Value, dtype: int) -> Value:
    """A mask's filler goes into float16 as its lowest number, as converters put it, and not as -Inf."""
    if dtype != TensorProto.FLOAT16:
        return ref
    return np.where(np.isfinite(ref) & (ref < -NO_ACTIVATION), np.finfo(np.float16).min, ref).astype(
        ref.dtype
    )
