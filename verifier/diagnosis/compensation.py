"""Find the changed layers that make up for each other, as when a converter has moved a factor."""

from __future__ import annotations

from collections.abc import Iterable

from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import SHAPE_OPS
from onnx_seam.sensitivity.layers import Layer
from verifier.diagnosis.layer_check import LayerCheck

_MAX_UNDONE = 64  # layers that one may make up for; with more, all of a model has been changed


class Compensation:
    """Tracks, in run order, which layers differ and which later ones undo that. Each goes by its result."""

    def __init__(self, source: Graph, outputs: list[str]) -> None:
        self._source, self._outputs = source, outputs
        self._differing: dict[str, list[str]] = {}  # each with its inputs
        self._undone: set[str] = set()  # those that some later layer makes up for
        self._undoing: set[str] = set()  # those later layers

    def add_differing(self, layer: Layer) -> None:
        """Record a layer that differs by more than rounding, and that a later one may undo."""
        self._differing[layer.tensor] = layer.source_inputs

    def add_undoing(self, tensors: Iterable[str]) -> None:
        """Record layers past which no earlier error is taken to go."""
        self._undoing.update(tensors)

    def add_if_undoing(self, check: LayerCheck, layer: Layer, *, is_in_doubt: bool) -> bool:
        """Tell whether a layer makes up for some that differ, and record that. The nearest come first."""
        reaching = self._values_reaching([layer.tensor]) if self._differing else set()
        earlier = [name for name in self._differing if name in reaching]
        for count in sorted({1, 2, len(earlier)}) if len(earlier) <= _MAX_UNDONE else ():
            together = earlier[-count:] if 0 < count <= len(earlier) else []
            for name in together:  # a product and its bias are rescaled as one
                together += (
                    each for each in self._differing[name] if each in earlier and each not in together
                )
            if together and check.undoes(together, is_in_doubt=is_in_doubt):
                self._undone.update(together)
                self._undoing.add(layer.tensor)
                return True
        return False

    def shares_an_output_with_a_change(self, tensor: str) -> bool:
        """Tell whether another layer that differs feeds an output that this one does."""
        source = self._source
        outputs = source.downstream_tensors([tensor], source.live).intersection(self._outputs)
        changed = self._differing.keys() - {tensor}
        return not outputs.isdisjoint(source.downstream_tensors(changed, source.live))

    def canceled(self, compensated: set[str]) -> set[str]:
        """Return the layers, of the `compensated` and the undone, whose errors reach no output.

        One that also reaches an output past the layers that undo it, as by a skip connection, still counts.
        """
        return (compensated | self._undone) - self._values_reaching(self._outputs)

    def _values_reaching(self, tensors: list[str]) -> set[str]:
        """Return the source's tensors whose values reach these other than through a layer that undoes."""
        pending, reached = list(tensors), set[str]()
        for name in pending:
            if name not in reached and name not in self._undoing:
                reached.add(name)
                node = self._source.producer_node(name)
                pending += protos.reads(node) if node is not None and node.op_type not in SHAPE_OPS else ()
        return reached
