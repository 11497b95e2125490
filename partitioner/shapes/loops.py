"""The types that go into and come out of the body of a Loop, a Scan or a SequenceMap."""

from __future__ import annotations

from collections.abc import Sequence

from partitioner.model.tensors import TensorSpec, common_spec
from partitioner.shapes.site import Fact, Site
from partitioner.shapes.symbols import public


class Nest:
    """What a Loop and all those inside it carry. Each pass over them meets them in the same order.

    They are widened together. To settle an inner one anew for each round of an outer one would take
    twice as long with each level.
    """

    def __init__(self) -> None:
        self.is_settled = False
        self._carried: list[list[TensorSpec]] = []
        self._met = 0

    def start_pass(self) -> None:
        self.is_settled, self._met = True, 0

    def enter(self, initial: Sequence[TensorSpec]) -> tuple[int, list[TensorSpec]]:
        """Return the next Loop's number, and types that cover all that its body has been given so far."""
        number, self._met = self._met, self._met + 1
        if number == len(self._carried):
            self._carried.append(list(map(_present, initial)))
        return number, list(map(_optional_like, self._widen(number, initial), initial))

    def leave(self, number: int, results: Sequence[TensorSpec]) -> list[TensorSpec]:
        given = self._carried[number]
        self.is_settled &= self._widen(number, results) == given
        return list(map(_optional_like, self._carried[number], results))

    def _widen(self, number: int, specs: Sequence[TensorSpec]) -> list[TensorSpec]:
        self._carried[number] = list(map(common_spec, self._carried[number], map(_present, specs)))
        return self._carried[number]


def _present(spec: TensorSpec) -> TensorSpec:
    return spec.inner if spec.kind == "optional" and spec.inner else spec


def _optional_like(spec: TensorSpec, other: TensorSpec) -> TensorSpec:
    """A body may take an optional and give a plain value back. The Loop's output is then plain too."""
    return other._replace(inner=spec) if other.kind == "optional" else spec


def loop_outputs(site: Site, carried: list[TensorSpec], scanned: list[TensorSpec]) -> list[TensorSpec]:
    # After no rounds at all, onnxruntime makes up a scan output's other sizes, so only its rank holds.
    runs_once = _is_positive(site.operands[0]) and (not site.has(1) or _is_positive(site.operands[1]))
    rows = scanned if runs_once else [spec.map_dims(lambda _: None) for spec in scanned]
    return carried + [row if row.shape is None else row._replace(shape=(None, *row.shape)) for row in rows]


def _is_positive(fact: Fact) -> bool:
    return fact.value is not None and fact.is_concrete and bool((fact.value > 0).all())


def body_inputs(site: Site) -> list[TensorSpec]:
    """A Scan's body gets a slice of each scanned input, and a SequenceMap's an element of each sequence."""
    specs = [fact.spec.inner or fact.spec for fact in site.operands]
    scanned = site.attribute("num_scan_inputs", 0)
    axes = site.attribute("scan_input_axes", [0] * scanned)
    for position, axis in enumerate(axes[: len(specs)], max(0, len(specs) - scanned)):
        if shape := specs[position].shape:
            kept = (size for at, size in enumerate(shape) if at != axis % len(shape))
            specs[position] = specs[position]._replace(shape=tuple(kept))
    return specs


def mapped(result: Fact) -> Fact:
    """Type an output of a SequenceMap. A size with no name may differ from one element to the next."""
    return Fact(TensorSpec(kind="sequence", inner=result.spec.map_dims(public)))
