"""Narrow a device's gross error down to a few layers, in blocks, since each load on a device is slow."""

from __future__ import annotations

import copy
import logging
import math
from collections.abc import Callable, Iterable, Sequence

from onnx_seam.backends.runner import Runner
from onnx_seam.chain.parts import Part
from onnx_seam.chain.subgraphs import SubgraphRunner
from onnx_seam.compare.runs import Runtime
from onnx_seam.compare.thresholds import (
    EXPLAINS_LITTLE_DB,
    EXPLAINS_MOST_DB,
    FUSION_SUSPECTED_DB,
    HARMLESS_DB,
    SUSPECT_BLOCK_DB,
)
from onnx_seam.graph.ops import PRODUCTS
from onnx_seam.graph.tensors import Values
from onnx_seam.sensitivity.fusion import FusionSearch, GroupTrials, LayerOutline, combined_db
from onnx_seam.sensitivity.layer_runner import LayeredChain, LayerRunner
from onnx_seam.sensitivity.pairing import Pairing
from onnx_seam.util.progress import with_progress

logger = logging.getLogger(__name__)

_MIN_NODES = 48  # of a part that is worth screening
_WAYS = 4
_FEW = 12  # layers, which are as quick to run one by one


class Screening:
    """Spares most of a chain's layers their device, in the search for one failure's cause."""

    def __init__(self, chain: LayeredChain, total_db: float, effect_db: Callable[[Values], float]) -> None:
        """The failure has an SQNR of `total_db`. `effect_db` says what wrong results cost later."""
        self._chain, self._total_db, self._effect_db = chain, total_db, effect_db
        self._is_on = -math.inf < total_db < HARMLESS_DB  # only a gross error stands out in a block
        self._has_skipped_layers = False
        # By part, what has been tried on its device, and the layers that are left in doubt.
        self._screened: dict[str, tuple[GroupTrials, set[str]]] = {}

    def subgraphs(self, runner: LayerRunner, part: Part) -> SubgraphRunner | None:
        """Return what runs only a part's suspect layers on its device, or None if all are to run there."""
        if not self._is_on or len(part.graph.nodes) < _MIN_NODES:
            return None
        chain = self._chain
        on_device = chain.subgraphs(part, chain.candidate.runtime(part))
        subgraphs, layers = _PartlyOnDevice(on_device, chain.reference.runtime), []
        for layer in with_progress(runner.layers(part, subgraphs=subgraphs), f"Pairing {part.file}", 0):
            if layer.failure is not None:
                return None
            layers.append(LayerOutline.of(layer))
        search = _BlockSearch(runner.pairing, on_device, layers, self._effect_db)
        suspects = search.suspects(self._total_db)
        logger.info("%d of %d layers may be wrong on the device", len(suspects), len(layers))
        self._screened[part.file] = search.on_device, {layer.tensor for layer in suspects}
        if len(suspects) == len(layers):
            return None
        self._has_skipped_layers = True
        subgraphs.suspects = {part.graph.producer[layer.end.op_output] for layer in suspects}
        return subgraphs

    def fusion_search(self, part: Part, pairing: Pairing, layers: list[LayerOutline]) -> FusionSearch:
        """Return a search among a part's suspect layers, which repeats none of the trials so far."""
        trials = GroupTrials(pairing, layers, self._effect_db)
        if part.file in self._screened:
            earlier, suspects = self._screened[part.file]
            trials.known, layers = earlier.known, [each for each in layers if each.tensor in suspects]
        return FusionSearch(trials, layers)

    def stop_if_unexplained(self, effects: Iterable[float]) -> bool:
        """Stop screening if layers were skipped, and none of the others' `effects` explains the failure.

        Return whether it has stopped, in which case the layers have to be run again.
        """
        is_explained = min(effects, default=math.inf) <= self._total_db + FUSION_SUSPECTED_DB
        if is_explained or not self._has_skipped_layers:
            return False
        logger.info("The layers that were screened out may matter after all")
        self._is_on, self._has_skipped_layers, self._screened = False, False, {}
        return True


class _PartlyOnDevice(SubgraphRunner):
    """Runs the subgraphs that hold any of the `suspects` on a device, and all others on the CPU."""

    def __init__(self, on_device: SubgraphRunner, cpu: Runtime) -> None:
        super().__init__(on_device.graph, cpu.backend, cpu.choice, cpu.choice, tests_a_part=True)
        self.on_device, self.suspects = on_device, set[int]()

    def runner(self, nodes: list[int], feeds: Values, outputs: Iterable[str]) -> Runner:
        if self.suspects.intersection(nodes):
            return self.on_device.runner(nodes, feeds, outputs)
        return super().runner(nodes, feeds, outputs)


class _BlockSearch:
    """Finds the layers of a part in which a device adds an error that the CPU does not."""

    def __init__(
        self,
        on_cpu: Pairing,
        on_device: SubgraphRunner,
        layers: list[LayerOutline],
        effect_db: Callable[[Values], float],
    ) -> None:
        """`layers` are all of the part's, as `on_cpu` has paired them."""
        self._layers, self._op_types = layers, on_cpu.source.subgraphs.graph.op_types
        pairing = copy.copy(on_cpu)
        pairing.part = on_device
        self._on_cpu, self.on_device = (GroupTrials(each, layers, effect_db) for each in (on_cpu, pairing))

    def suspects(self, total_db: float) -> list[LayerOutline]:
        """Return neighbouring layers in which the device causes an error of `total_db`; all, if in doubt."""
        return list(self._narrowed(self._layers, total_db))

    def _narrowed(self, layers: Sequence[LayerOutline], total_db: float) -> Sequence[LayerOutline]:
        if len(layers) <= _FEW:
            return layers
        blocks, effects = self._blocks(layers), list[float]()
        for block in blocks:
            effects.append(self.on_device.trial(block).effect_db)
            are_alike = len(effects) == 2 and abs(effects[0] - effects[1]) < EXPLAINS_MOST_DB
            if are_alike and all(self._errs(each, total_db + EXPLAINS_LITTLE_DB) for each in blocks[:2]):
                return layers  # the error is spread
        unexplained = combined_db(effects) - FUSION_SUSPECTED_DB
        if total_db < unexplained and self.on_device.trial(layers).effect_db < unexplained:
            return layers  # it takes several blocks together
        if any(self.on_device.trial(block).will_not_run for block in blocks):
            return layers
        # Blame names one culprit, so where there are several faults the first will do.
        bound = max(total_db, min(effects)) + SUSPECT_BLOCK_DB
        erring = (block for block in blocks if self._errs(block, min(bound, total_db + EXPLAINS_LITTLE_DB)))
        return self._narrowed(next(erring, []), total_db)

    def _errs(self, block: Sequence[LayerOutline], bound: float) -> bool:
        """Tell whether a block's effect is under the bound, and is the device's doing."""
        effect = self.on_device.trial(block).effect_db
        return effect <= bound and effect < self._on_cpu.trial(block).effect_db - EXPLAINS_MOST_DB

    def _blocks(self, layers: Sequence[LayerOutline]) -> list[Sequence[LayerOutline]]:
        """Divide layers about evenly. A fusion mostly starts at a product, so a block does if it can."""
        size = len(layers) / _WAYS
        products = [at for at, layer in enumerate(layers) if self._op_types[layer.main_node] in PRODUCTS]
        starts = [0]
        for even in (round(size * number) for number in range(1, _WAYS)):
            near = (at for at in products if abs(at - even) < size / 2)
            starts.append(min(near, key=lambda at: abs(at - even), default=even))
        return [layers[start:end] for start, end in zip(starts, [*starts[1:], len(layers)], strict=True)]
