"""Keep the inputs to the sizes that the parts were made for. Any other size is no fault of theirs."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnx_seam.chain.loader import PartSet
from onnx_seam.chain.parts import Part
from onnx_seam.data.adapter import InputAdapter
from onnx_seam.data.loader import DataLoader
from onnx_seam.graph.encoding import inverse, moves_channels, order_on_entering
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import Shape, Specs, TensorSpec, Values, may_be_same_shape
from onnx_seam.shapes.input_sizes import fix_sizes, with_shapes
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import command_line
from onnx_seam.util.notation import format_shape
from onnx_seam.util.option_groups import ImageOptions, SizeOptions
from verifier.job.fixed_values import FixedInputs


class InputSizes:
    """`chosen` is the source's inputs with the user's sizes. Raises if the parts cannot take those."""

    def __init__(self, source: Graph, parts: list[Part], options: SizeOptions, fixing: FixedInputs) -> None:
        self._declared, self._fixed = source.inputs | source.defaults, fixing.values
        self._asked = fix_sizes(self._declared, options)
        self._ignored: dict[str, None] = {}  # inputs that were given at other sizes than the chosen ones
        # A part that contradicts the source is at fault. One that only narrows it was made that way.
        self._made_for: dict[str, list[tuple[str, Shape]]] = {}
        for part in parts:
            for name, spec in (part.inputs | part.defaults).items():
                shape = spec.leaf.shape
                declared = self._declared.get(name)
                if declared and shape is not None and may_be_same_shape(shape, declared.leaf.shape):
                    self._made_for.setdefault(name, []).append((part.file, shape))
        for name, shape in fixing.shapes.items():
            self._made_for.setdefault(name, []).append(("the split", shape))
        for name, spec in self._asked.items():
            for file, shape in self._refusals(name, spec.leaf.shape):
                raise SeamError(
                    f"--shape or --dim makes {name!r} {format_shape(spec.leaf.shape)}, "
                    f"but {file} was made for {format_shape(shape)}",
                    "Leave the flag out to test the parts' own sizes, or partition again with it.",
                )
        self.chosen = self._asked | fixing.narrowed(self._asked)

    def adapter(self, graph: Graph, likely: Specs, images: ImageOptions) -> InputAdapter:
        """A size that the user chose and a part fixes counts as the model's own, so a stack can be read."""
        fixed = {
            name: self._asked[name]
            for name, shapes in self._made_for.items()
            if any(self._asked[name].leaf.accepts(shape) for _, shape in shapes)
        }
        return InputAdapter(graph, self._declared | fixed, likely, images, self._fixed)

    def checked(self, samples: DataLoader) -> Iterator[tuple[str, Values]]:
        """Yield each sample with its origin."""
        for where, sample in samples.with_origins():
            for name, value in sample.items():
                for item in value if isinstance(value, list) else [value]:
                    if isinstance(item, np.ndarray):
                        self._check(where, name, item.shape)
            yield where, sample

    @property
    def warnings(self) -> list[str]:
        return [
            f"--shape and --dim steer generated inputs, and {name!r} was given at other sizes"
            for name in self._ignored
        ]

    def _check(self, where: str, name: str, given: Shape) -> None:
        if not self.chosen[name].leaf.accepts(given):
            self._ignored[name] = None
        for file, shape in self._refusals(name, given):
            remedy = "Give samples of that shape, or partition again for these sizes."
            if shape[:1] == (1,) and may_be_same_shape(shape[1:], given[1:]):
                sizes = ",".join(str(size if isinstance(size, int) else -1) for size in shape)
                remedy += f"\nIf it is a stack of samples, add: {command_line('--shape', f'{name}={sizes}')}"
            raise SeamError(
                f"{where}: input {name!r} is {format_shape(given)}, "
                f"but {file} was made for {format_shape(shape)}",
                remedy,
            )

    def _refusals(self, name: str, given: Shape | None) -> Iterator[tuple[str, Shape]]:
        return (
            (file, shape)
            for file, shape in self._made_for.get(name, ())
            if not may_be_same_shape(shape, given)
        )


def sizes_fixed_by_parts(
    specs: dict[str, TensorSpec], found: PartSet
) -> tuple[dict[str, TensorSpec], list[str]]:
    """Parts that were made for fixed sizes are tested at those. Unless the manifest asked for that, warn."""
    shapes: dict[str, Shape] = {}
    for part in found.parts:
        for name, spec in part.inputs.items():
            open_shape = specs[name].shape if name in specs else ()
            if spec.shape and (open_shape is None or len(open_shape) == len(spec.shape)):
                taken = _in_source_order(part, name, specs[name])
                pairs = zip(shapes.get(name, open_shape or taken), taken, strict=True)
                shape = tuple(
                    new if isinstance(new, int) and not isinstance(old, int) else old for old, new in pairs
                )
                if shape != open_shape and any(isinstance(size, int) for size in shape):
                    shapes[name] = shape
    intended = (
        {tensor.name: tuple(tensor.shape or ()) for tensor in found.manifest.inputs} if found.manifest else {}
    )
    # Where shape arithmetic was folded, an input that gave only its size is read by no part.
    read = {name for part in found.parts for name in part.inputs}
    for name in intended.keys() & specs.keys() - read:
        if any(isinstance(size, int) for size in intended[name]) and specs[name].accepts(intended[name]):
            shapes[name] = intended[name]
    warnings = [
        f"the parts take {name!r} only as {format_shape(shape)}, where the source takes "
        f"{format_shape(specs[name].shape)}, so only that was tested"
        for name, shape in shapes.items()
        if intended.get(name) != shape
    ]
    return with_shapes(specs, shapes), warnings


def _in_source_order(part: Part, name: str, own: TensorSpec) -> Shape:
    """Return the shape in which a part takes a model input, with the channels where the source has them."""
    shape, order = part.inputs[name].shape or (), order_on_entering(part.graph, name)
    if order is None or len(order) != len(shape) or not moves_channels(order) or own.shape is None:
        return shape

    def clashes(candidate: Shape) -> int:
        """Count the sizes that the source fixes and this shape does not repeat."""
        return sum(
            isinstance(old, int) and old != new for old, new in zip(own.shape or (), candidate, strict=True)
        )

    return min(shape, tuple(shape[axis] for axis in inverse(order)), key=clashes)
