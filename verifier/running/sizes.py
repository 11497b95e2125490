"""Keep the inputs to the sizes that the parts were made for. Any other size is no fault of theirs."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from partitioner.common.errors import SeamError
from partitioner.common.notation import format_shape
from partitioner.common.quoting import command_line
from partitioner.inputs.given import GivenSamples
from partitioner.inputs.intake import Intake
from partitioner.model.graph import Graph
from partitioner.model.sizes import fix_sizes
from partitioner.model.tensors import Shape, Specs, Values, may_be_same_shape
from partitioner.options.shared import ImageOptions, SizeOptions
from partitioner.parts.part import Part
from verifier.running.fixing import Fixing


class InputSizes:
    """`chosen` is the source's inputs with the user's sizes. Raises if the parts cannot take those."""

    def __init__(self, source: Graph, parts: list[Part], options: SizeOptions, fixing: Fixing) -> None:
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

    def intake(self, graph: Graph, likely: Specs, images: ImageOptions) -> Intake:
        """A size that the user chose and a part fixes counts as the model's own, so a stack can be read."""
        fixed = {
            name: self._asked[name]
            for name, shapes in self._made_for.items()
            if any(self._asked[name].leaf.accepts(shape) for _, shape in shapes)
        }
        return Intake(graph, self._declared | fixed, likely, images, self._fixed)

    def checked(self, samples: GivenSamples) -> Iterator[tuple[str, Values]]:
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
