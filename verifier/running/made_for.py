"""Find the sizes to which the parts narrow the source's inputs."""

from __future__ import annotations

from partitioner.common.notation import format_shape
from partitioner.metrics.forms import inverse, moves_channels, order_on_entering
from partitioner.model.sizes import with_shapes
from partitioner.model.tensors import Shape, TensorSpec
from partitioner.parts.loading import PartSet
from partitioner.parts.part import Part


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
