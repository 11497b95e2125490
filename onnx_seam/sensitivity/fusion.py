"""Find the few layers that a backend gets wrong only together, as when it fuses them."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from onnx_seam.compare.numerics import decibels, power_of
from onnx_seam.compare.thresholds import (
    EXPLAINS_LITTLE_DB,
    EXPLAINS_MOST_DB,
    FUSION_ERROR_FACTOR,
    FUSION_SUSPECTED_DB,
)
from onnx_seam.graph.tensors import Values, dtype_of
from onnx_seam.sensitivity.delta_debug import failing_group, first_failure, minimized
from onnx_seam.sensitivity.layers import Layer, LayerEnd
from onnx_seam.sensitivity.pairing import Pairing
from onnx_seam.util.errors import LoadError, RunError
from onnx_seam.util.progress import step_counter

logger = logging.getLogger(__name__)

_MAX_GROUP = 16  # layers; an attention block, with the sizes that it computes, fits
_GROWTH = 8  # a fusion's layers are mostly within this many places of each other


class LayerOutline(NamedTuple):
    """A layer without its values, so that all of a part's can be held. The fields are those of `Layer`."""

    end: LayerEnd
    tensor: str
    main_node: int
    part_nodes: list[int]
    part_inputs: dict[str, str]
    source_inputs: list[str]
    own_db: float

    @classmethod
    def of(cls, layer: Layer) -> LayerOutline:
        own_db = math.inf if layer.failure else layer.own_error.db
        inputs = layer.part_inputs, layer.source_inputs
        return cls(layer.end, layer.tensor, layer.main_node, layer.part_nodes, *inputs, own_db)


class LayerGroup(NamedTuple):
    """Some layers of a part as one subgraph, with its edges in the part and in the source."""

    layers: Sequence[LayerOutline]
    results: dict[str, str]  # the part's tensors that leave it, each with the source's name
    part_inputs: dict[str, str]  # and those that it starts from
    source_inputs: list[str]

    @classmethod
    def of_one(cls, layer: Layer) -> LayerGroup:
        results = {layer.end.result: layer.tensor}
        return cls([LayerOutline.of(layer)], results, layer.part_inputs, layer.source_inputs)


class FaultyFusion(NamedTuple):
    """Layers that err only together, and the one whose result shows that best."""

    group: LayerGroup
    layer: LayerOutline
    values: Values  # what the backend made of the group's results, by the source's names


class _Trial(NamedTuple):
    """The SQNRs when only some layers run on the backend, as one model."""

    own_db: float  # of their worst result
    effect_db: float
    will_not_run: bool = False


def combined_db(dbs: Iterable[float]) -> float:
    """Return the SQNR that independent errors add up to."""
    return decibels(1, sum(10 ** min(-db / 10, 300) if db > -math.inf else math.inf for db in dbs))


class GroupTrials:
    """Runs some of a part's layers as one model, on the source's values of one sample."""

    def __init__(
        self, pairing: Pairing, layers: Sequence[LayerOutline], effect_db: Callable[[Values], float]
    ) -> None:
        """`layers` are all of the part's, in run order. `effect_db` says what wrong results cost later."""
        self._pairing, self._layers, self._effect_db = pairing, layers, effect_db
        self.known: dict[tuple[str, ...], _Trial] = {}
        self.count: Callable[[], None] = lambda: None  # is called for each new trial

    def trial(self, layers: Sequence[LayerOutline]) -> _Trial:
        """Measure some layers, once. Those that will not run apart from the others show no error."""
        key = tuple(layer.tensor for layer in layers)
        if key not in self.known:
            self.count()
            try:
                values = self.run(self.group(layers)) if layers else {}
                trial = _Trial(min(self.own_dbs(values).values(), default=math.inf), self._effect_db(values))
            except (LoadError, RunError):
                trial = _Trial(math.inf, math.inf, will_not_run=True)
            logger.info(
                "%d layers together: %.3g dB at their results, and an effect of %.3g dB", len(key), *trial[:2]
            )
            self.known[key] = trial
        return self.known[key]

    def group(self, layers: Sequence[LayerOutline]) -> LayerGroup:
        """Join layers. Only the results that others read come out, since an output is not fused away."""
        graph, inside = self._pairing.part.graph, {layer.tensor for layer in layers}
        made = {name for layer in layers for at in layer.part_nodes for name in graph.writes[at]}
        read = {own: name for layer in layers for own, name in layer.part_inputs.items()}
        others = (layer for layer in self._layers if layer.tensor not in inside)
        inner = set(read.values()).difference(*(layer.part_inputs.values() for layer in others))
        return LayerGroup(
            layers,
            {
                layer.end.result: layer.tensor
                for layer in layers
                if layer.tensor not in inner or layer.end.result in graph.outputs
            },
            {own: name for own, name in read.items() if name not in inside and own not in made},
            [name for layer in layers for name in layer.source_inputs if name not in inside],
        )

    def run(self, group: LayerGroup) -> Values:
        """Run a group on the source's values, and return its results as the source names and stores them."""
        pairing = self._pairing
        nodes, read = pairing.part.nodes_making(group.results, group.part_inputs)
        made = pairing.part.run(nodes, pairing.feeds(read), group.results, pairing.source.seed)
        ref = pairing.source.get(group.results.values())
        return {
            name: pairing.decoded(own, made[own], dtype_of(ref[name])) for own, name in group.results.items()
        }

    def own_dbs(self, values: Values) -> dict[str, float]:
        return {
            name: power_of(values[name], ref).db for name, ref in self._pairing.source.get(values).items()
        }


class FusionSearch:
    """Delta-debugs some layers of one part."""

    def __init__(self, trials: GroupTrials, layers: list[LayerOutline]) -> None:
        self._trials, self._layers = trials, layers

    def find(self, total_db: float, layers_db: float) -> FaultyFusion | None:
        """Return a group that causes an error of `total_db`, where the single layers add up to `layers_db`.

        Return None if the error is spread: it then grows a little with each layer, and not in one step.
        """
        if len(self._layers) < 2 or not layers_db > total_db + FUSION_SUSPECTED_DB:
            return None
        # A model may repeat the faulty pattern, so one group need not explain most of the error.
        bound = total_db + min((layers_db - total_db) / 2, EXPLAINS_LITTLE_DB)

        def errs(layers: Sequence[LayerOutline]) -> bool:
            return self._trials.trial(layers).effect_db <= bound

        with step_counter("Looking for nodes that are wrong only together") as self._trials.count:
            if not errs(self._layers):
                return None
            prefix = self._layers[: first_failure(self._layers, errs, growth=_GROWTH)]
            if (
                self._trials.trial(prefix[:-1]).effect_db
                < self._trials.trial(prefix).effect_db + EXPLAINS_MOST_DB
            ):
                return None
            needed = failing_group(prefix, errs, _MAX_GROUP, _GROWTH)
            return self._confirmed(needed) if needed else None

    def _confirmed(self, layers: list[LayerOutline]) -> FaultyFusion | None:
        """Drop the layers that only pass on or repeat the error. The rest must err far more than alone."""
        bound = self._trials.trial(layers).own_db + EXPLAINS_LITTLE_DB

        def errs_only_together(some: Sequence[LayerOutline]) -> bool:
            own_db, alone_db = self._trials.trial(some).own_db, combined_db(layer.own_db for layer in some)
            return own_db <= bound and alone_db > own_db + decibels(FUSION_ERROR_FACTOR, 1)

        layers = minimized(layers, errs_only_together, layers[::-1])
        if len(layers) < 2 or not errs_only_together(layers):
            return None
        group = self._trials.group(layers)
        values = self._trials.run(group)
        own_dbs = self._trials.own_dbs(values)
        worst = min(reversed(layers), key=lambda layer: own_dbs.get(layer.tensor, math.inf))
        return FaultyFusion(group, worst, values)
