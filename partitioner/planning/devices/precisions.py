"""Each node's precision on each device: the cheapest that it has a form in, and that is not ruled out."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

from onnx_seam.backends.precision import Precision
from onnx_seam.compare.thresholds import MIN_STEPS_IN_CONCAT
from onnx_seam.graph.storage.model import Model
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Kind, Message
from partitioner.planning.devices.profile import Device, Profile
from partitioner.precision.formats import FP16, FP32, INTEGER_TYPES, is_wider
from partitioner.precision.lowering import Target, lower_precision
from partitioner.precision.recipe import Recipe


class Unsuited(Kind):
    """Why a node never was in a precision."""

    NO_FORM = "{op} has no form in {precision}"
    NO_FORM_IN_UNIT = "it is part of an activation whose {op} has no form in {precision}"
    NOT_FINITE = "calibration found no finite range for its values"
    UNLIKE_RANGES = "it joins tensors of very different ranges, of which the smaller would round to nothing"
    TINY_CONSTANT = "it depends on a constant, such as an epsilon, that is too small for float16"
    PINNED = "the profile pins it"


class Precisions:
    """The precisions of one graph's nodes. Those of a unit, such as a SiLU's two, are always alike."""

    def __init__(
        self,
        recipe: Recipe,
        profile: Profile,
        matching: Callable[[str, str], set[int]],
        keeps_its_op: Callable[[str, int], bool],
    ) -> None:
        """`matching` finds a device's pin. `keeps_its_op` tells if a node is whole in a device's opset."""
        self.recipe, self._profile, self._keeps_its_op = recipe, profile, keeps_its_op
        self.units, self._graph = recipe.operators.units, recipe.typed.graph
        devices = [device for device in profile.devices if device.precisions]
        self.asked = {device.name: device.precisions for device in devices}
        self.targets = {device.name: _target_of(device, profile) for device in devices}
        # By device and unit, the precisions that compiling or running plans has ruled out, and why.
        self._ruled_out: dict[tuple[str, int], dict[str, Message]] = {}
        self._pins = {device.name: self._pinned(device, matching) for device in devices}
        self._obstacles: dict[tuple[str, int], dict[str, Message | None]] = {}

    def of(self, device: str, index: int) -> str | None:
        """Return a node's precision on a device. None if it computes no floats, or has none there."""
        return next(iter(self._remaining(device, index)), None)

    def wider(self, device: str, index: int, than: str | None = None) -> list[str]:
        """Return the precisions that a node can still be raised to, the cheapest first."""
        own = than or self.of(device, index)
        return [each for each in self._remaining(device, index) if is_wider(each, own)] if own else []

    def rule_out(self, device: str, index: int, precision: str, reason: Message) -> None:
        """Keep a node's unit out of one precision, unless it has no wider one."""
        if self.wider(device, index, precision):
            self._ruled_out.setdefault((device, self.units[index][0]), {}).setdefault(precision, reason)

    def raise_to(self, device: str, index: int, precision: str, reason: Message) -> None:
        """Rule out every cheaper precision."""
        for cheaper in (each for each in self._remaining(device, index) if is_wider(precision, each)):
            self.rule_out(device, index, cheaper, reason)

    def reason(self, device: str, index: int) -> Message | None:
        """Return why a node is not in the precision before its own, or in any. None if it is in the first."""
        reasons = itertools.takewhile(bool, self._reasons(device, index).values())
        return [None, *reasons][-1]

    def rejection(self, device: str, index: int) -> Message | None:
        """Return why a node has none of a device's precisions, if it needs one."""
        return None if self.of(device, index) else self.reason(device, index)

    def assignment(self, device: str, nodes: Iterable[int]) -> tuple[tuple[int, str], ...]:
        """Return the present precision of each of these nodes that has one."""
        return tuple((index, precision) for index in nodes if (precision := self.of(device, index)))

    def lower(self, device: str, assignment: Mapping[int, str], model: Model) -> Model:
        """Write a slice of the graph in these precisions."""
        return (
            lower_precision(model, self.recipe, assignment.get, self.targets[device]) if assignment else model
        )

    def _remaining(self, device: str, index: int) -> list[str]:
        """Return the precisions that a node can still have. On the last device it can stay as it is."""
        reasons = self._reasons(device, index)
        found = [precision for precision, reason in reasons.items() if reason is None]
        return [FP32] if reasons and not found and device == self._profile.fallback.name else found

    def _reasons(self, device: str, index: int) -> dict[str, Message | None]:
        """Return each of a device's precisions, with why a node's unit cannot have it."""
        if device not in self.targets or index not in self.units:
            return {}
        unit = self.units[index]
        if (key := (device, unit[0])) not in self._obstacles:
            pin = self._pins[device].get(unit[0])
            self._obstacles[key] = {
                each: self._obstacle(device, unit, each, is_pinned=bool(pin))
                if pin in (None, each)
                else Unsuited.PINNED()
                for each in self.asked[device]
            }
        return self._obstacles[key] | self._ruled_out.get(key, {})

    def _obstacle(
        self, device: str, unit: Sequence[int], precision: str, *, is_pinned: bool
    ) -> Message | None:
        recipe, graph, target = self.recipe, self._graph, self.targets[device]
        if precision == FP32 or (precision == FP16 and not target.casts):
            return None
        for index in unit:
            node = graph.nodes[index]
            has_form = recipe.operators.has_form(index, precision, is_on_cpu=target.is_cpu)
            if not (has_form and self._keeps_its_op(device, index)):
                kind = Unsuited.NO_FORM_IN_UNIT if len(unit) > 1 else Unsuited.NO_FORM
                return kind(op=node.op_type, precision=precision)
            if precision not in INTEGER_TYPES:
                if not is_pinned and index in recipe.operators.with_tiny_constant:
                    return Unsuited.TINY_CONSTANT()
                continue
            operands = [node.input[at] for at in recipe.operators.operands(node, precision)]
            if not all(map(recipe.has_range, (*operands, *graph.writes[index]))):
                return Unsuited.NOT_FINITE()
            if node.op_type == "Concat" and not is_pinned and self._loses_an_operand(index, precision):
                return Unsuited.UNLIKE_RANGES()
        return None

    def _loses_an_operand(self, index: int, precision: str) -> bool:
        """Tell whether a Concat's quantiser leaves some input only a few steps, as boxes do to scores."""
        recipe, graph = self.recipe, self._graph
        if recipe.calibration is None:
            return False
        step = recipe.quantizer(graph.writes[index][0], precision).scale
        widths = (
            recipe.range_of(name, precision).width
            for name in graph.reads[index]
            if name in recipe.calibration
        )
        return any(0 < width < MIN_STEPS_IN_CONCAT * step for width in widths)

    def _pinned(self, device: Device, matching: Callable[[str, str], set[int]]) -> dict[int, str]:
        """Return the precision of each pinned unit, by its first node."""
        pinned: dict[int, str] = {}
        for precision, patterns in device.precision_pins.items():
            for pattern in patterns:
                units = {self.units[index] for index in matching(device.name, pattern) if index in self.units}
                obstacles = {
                    unit: self._obstacle(device.name, unit, precision, is_pinned=True) for unit in units
                }
                if all(obstacles.values()):
                    why = next(iter(obstacles.values()), "none of them computes in floats")
                    raise SeamError(
                        f"no node that the pin {pattern!r} of {device.name} matches "
                        f"can be in {precision}: {why}",
                        "Pin it to another precision, or delete the pin.",
                    )
                for first, *_ in sorted(unit for unit in units if obstacles[unit] is None):
                    if pinned.setdefault(first, precision) != precision:
                        raise SeamError(
                            f"{self._graph.label(first)!r} is pinned to both {pinned[first]} and {precision}",
                            "Narrow one of the pins. The nodes of an activation such as SiLU go together.",
                        )
        return pinned


def _target_of(device: Device, profile: Profile) -> Target:
    compiler = device.compiler
    is_cpu = compiler.is_cpu if compiler else device is profile.fallback
    rounds_by_itself = bool(
        compiler and FP16 in device.precisions and compiler.precision is Precision.FLOAT16
    )
    return Target(is_cpu, casts=not rounds_by_itself, scales=device.lists("Mul"))
