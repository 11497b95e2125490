"""Keep the inputs to the sizes that the parts were made for, since any other size is no fault of theirs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onnx_seam.chain.loader import PartSet
from onnx_seam.chain.parts import Part
from onnx_seam.data.adapter import InputAdapter
from onnx_seam.data.loader import DataLoader
from onnx_seam.graph.encoding import inverse, moves_channels, order_on_entering
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import Shape, Specs, TensorSpec, Values, may_be_same_shape
from onnx_seam.shapes.input_sizes import (
    fix_sizes,
    has_static_size,
    narrow_inputs,
    narrow_shape,
    shape_flag,
    with_shapes,
    without_symbols,
)
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Diagnostics, Kind, Message, command_line
from onnx_seam.util.notation import format_shape
from onnx_seam.util.option_groups import ImageOptions, SizeOptions
from verifier.job.fixed_values import FixedInputs


class SizeWarning(Kind):
    """The sizes that were tested are not those that the user or the source might lead one to expect."""

    FLAGS_OVERRULED = "--shape and --dim apply to generated inputs, and {name!r} was given at other sizes"
    PARTS_NARROWER = (
        "the parts take {name!r} only as {shape}, where the source takes {declared}, so only that was tested"
    )


class _RequiredShape(NamedTuple):
    """The shape in which a part takes a model input."""

    file: str
    shape: Shape


class InputSizes:
    """Refuses flags and samples whose sizes the parts were not made for.

    `chosen` is the source's inputs, narrowed by the user's flags and by the sizes that decided an If.
    """

    def __init__(self, source: Graph, parts: list[Part], options: SizeOptions, fixed: FixedInputs) -> None:
        self._declared, self._fixed_values = source.all_inputs, fixed.values
        self._requested = fix_sizes(self._declared, options)
        self._diagnostics = Diagnostics()
        self._required: dict[str, list[_RequiredShape]] = {}
        for part in parts:
            for name, spec in part.all_inputs.items():
                shape, declared = spec.leaf.shape, self._declared.get(name)
                # A part that contradicts the source is at fault. One that only narrows it was made that way.
                if declared and shape is not None and may_be_same_shape(shape, declared.leaf.shape):
                    self._required.setdefault(name, []).append(_RequiredShape(part.file, shape))
        for name, shape in fixed.shapes.items():
            self._required.setdefault(name, []).append(_RequiredShape("the split", shape))
        for name, spec in self._requested.items():
            if conflict := self._conflict(name, spec.leaf.shape):
                raise SeamError(
                    f"--shape or --dim makes {name!r} {format_shape(spec.leaf.shape)}, "
                    f"but {conflict.file} was made for {format_shape(conflict.shape)}",
                    "Leave the flag out to test the parts' own sizes, or partition again with it.",
                )
        # The sizes that decided a branch hold even where no part reads that input.
        self.chosen = self._requested | narrow_inputs(self._requested, fixed.shapes)

    def adapter(self, graph: Graph, likely: Specs, images: ImageOptions) -> InputAdapter:
        """Make the adapter for the user's samples.

        A size that the user chose and a part fixes counts as the model's own, so that a stack can be read.
        """
        agreed = {
            name: self._requested[name]
            for name, required in self._required.items()
            if any(self._requested[name].leaf.accepts(each.shape) for each in required)
        }
        return InputAdapter(graph, self._declared | agreed, likely, images, self._fixed_values)

    def checked(self, samples: DataLoader) -> Iterator[tuple[str, Values]]:
        """Yield each sample with its origin, and raise at one whose sizes the parts cannot take."""
        for where, sample in samples.with_origins():
            for name, value in sample.items():
                for item in value if isinstance(value, list) else [value]:
                    if isinstance(item, np.ndarray):
                        self._check_shape(where, name, item.shape)
            yield where, sample

    @property
    def warnings(self) -> list[Message]:
        return self._diagnostics.warnings

    def _check_shape(self, where: str, name: str, given: Shape) -> None:
        """Refuse a given input whose shape a part was not made for, and warn if it overrules a flag."""
        if not self.chosen[name].leaf.accepts(given):
            self._diagnostics.warn(SizeWarning.FLAGS_OVERRULED(name=name))
        if conflict := self._conflict(name, given):
            file, shape = conflict
            remedy = "Give samples of that shape, or partition again for these sizes."
            if shape[:1] == (1,) and may_be_same_shape(shape[1:], given[1:]):
                flag = command_line(*shape_flag(name, TensorSpec(shape=shape), dynamic="-1"))
                remedy += f"\nIf it is a stack of samples, add: {flag}"
            raise SeamError(
                f"{where}: input {name!r} is {format_shape(given)}, "
                f"but {file} was made for {format_shape(shape)}",
                remedy,
            )

    def _conflict(self, name: str, given: Shape | None) -> _RequiredShape | None:
        """Return the first requirement that rules out this shape for an input."""
        required = self._required.get(name, ())
        return next((each for each in required if not may_be_same_shape(each.shape, given)), None)


def sizes_fixed_by_parts(
    specs: dict[str, TensorSpec], found: PartSet
) -> tuple[dict[str, TensorSpec], list[Message]]:
    """Narrow the source's inputs to the parts' static sizes, and warn of any that no manifest has."""
    shapes = _narrower_in_parts(specs, found.parts)
    recorded = (
        {tensor.name: tuple(tensor.shape or ()) for tensor in found.manifest.inputs} if found.manifest else {}
    )
    # Where shape arithmetic was folded, an input that gave only its size is read by no part.
    read = {name for part in found.parts for name in part.inputs}
    for name in recorded.keys() & specs.keys() - read:
        if has_static_size(recorded[name]) and specs[name].accepts(recorded[name]):
            shapes[name] = recorded[name]
    return with_shapes(specs, shapes), [
        SizeWarning.PARTS_NARROWER(
            name=name, shape=format_shape(shape), declared=format_shape(specs[name].shape)
        )
        for name, shape in shapes.items()
        if recorded.get(name) != shape
    ]


def _narrower_in_parts(specs: Specs, parts: list[Part]) -> dict[str, Shape]:
    """Return the shape of each input of which the parts fix a size that the source leaves dynamic."""
    shapes: dict[str, Shape] = {}
    for part in parts:
        for name, spec in part.inputs.items():
            declared = specs[name].shape if name in specs else ()
            if spec.shape and (declared is None or len(declared) == len(spec.shape)):
                taken = _in_source_order(part, name, specs[name])
                shape = narrow_shape(shapes.get(name, declared or taken), without_symbols(taken))
                if shape != declared and has_static_size(shape):
                    shapes[name] = shape
    return shapes


def _in_source_order(part: Part, name: str, declared: TensorSpec) -> Shape:
    """Return the shape in which a part takes a model input, with the channels where the source has them."""
    shape, order = part.inputs[name].shape or (), order_on_entering(part.graph, name)
    if order is None or len(order) != len(shape) or not moves_channels(order) or declared.shape is None:
        return shape

    def mismatches(candidate: Shape) -> int:
        """Count the sizes that the source fixes and this shape does not repeat."""
        return sum(
            isinstance(old, int) and old != new
            for old, new in zip(declared.shape or (), candidate, strict=True)
        )

    return min(shape, tuple(shape[axis] for axis in inverse(order)), key=mismatches)
