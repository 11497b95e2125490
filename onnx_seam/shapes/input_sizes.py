"""Make the dynamic sizes of a model's inputs static: by `--shape` and `--dim`, or to match other shapes.

To narrow a shape is to give some of its dynamic sizes a value. Its static sizes never change.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from onnx_seam.graph.tensors import Dim, Shape, Specs, TensorSpec, may_be_same_shape
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import did_you_mean, quoted
from onnx_seam.util.notation import Settings, format_shape, parse_settings, parse_shape, whole_number
from onnx_seam.util.option_groups import SizeOptions


def fix_sizes(inputs: Specs, sizes: SizeOptions) -> dict[str, TensorSpec]:
    """Apply `--shape` and `--dim` to the inputs. A symbol that one input fixes is fixed in every input."""
    symbols = {size for spec in inputs.values() for size in spec.leaf.shape or () if isinstance(size, str)}
    bound: dict[Dim, int] = {}
    for given, size in parse_settings(sizes.dim, "--dim").items():
        if given.strip() not in symbols:
            raise SeamError(
                f"--dim names {given!r}, which is not a dimension of any input",
                f"{did_you_mean(given, symbols)}Named dimensions: {quoted(sorted(symbols), 20)}. "
                "For others, use --shape.",
            )
        bound[given.strip()] = whole_number(size, f"--dim {given}")
    texts = input_settings(sizes.shape, "--shape", inputs)
    shapes = {name: parse_shape(text) for name, text in texts.items()}  # type: ignore[arg-type]
    return with_shapes(inputs, shapes, bound)


def with_shapes(
    inputs: Specs, shapes: Mapping[str, Shape], symbols: Mapping[Dim, int] | None = None
) -> dict[str, TensorSpec]:
    """Narrow some inputs to `shapes`, and bind the symbols that this fixes, and `symbols`, in all of them."""
    bound, narrowed = dict(symbols or {}), dict(inputs)
    for name, shape in shapes.items():
        declared = inputs[name].leaf.shape
        if not may_be_same_shape(declared, shape):
            raise SeamError(
                f"--shape gives {name!r} the shape {format_shape(shape)}, but it is {format_shape(declared)}",
                "Keep the rank and the fixed sizes; only dynamic ones can be chosen.",
            )
        narrowed[name] = _with_leaf_shape(inputs[name], narrow_shape(declared, shape))
        # No conflict is an error: some exporters use one symbol for sizes that differ.
        bound = symbol_sizes(declared, shape) | bound
    return {name: spec.map_dims(lambda size: bound.get(size, size)) for name, spec in narrowed.items()}


def narrow_inputs(inputs: Specs, shapes: Mapping[str, Shape]) -> dict[str, TensorSpec]:
    """Return the inputs that `shapes` names, each narrowed to the static sizes of its own shape alone.

    One that is unknown, or that its shape contradicts, is left out.
    """
    return {
        name: with_shapes({name: inputs[name]}, {name: without_symbols(shape)})[name]
        for name, shape in shapes.items()
        if name in inputs and may_be_same_shape(inputs[name].leaf.shape, shape)
    }


def narrow_shape(declared: Shape | None, other: Shape) -> Shape:
    """Merge two shapes of one rank: a number beats a symbol, which beats an unknown. `declared` wins ties."""
    if declared is None:
        return other
    pairs = zip(declared, other, strict=True)
    return tuple(max(pair, key=lambda size: (isinstance(size, int), size is not None)) for pair in pairs)


def symbol_sizes(declared: Shape | None, actual: Shape) -> dict[Dim, int]:
    """Return the size that `actual` gives each symbol of `declared`; the first, where a symbol repeats."""
    sizes: dict[Dim, int] = {}
    for symbol, size in zip(declared or (), actual, strict=False):
        if isinstance(symbol, str) and isinstance(size, int):
            sizes.setdefault(symbol, size)
    return sizes


def without_symbols(shape: Shape) -> Shape:
    """Make each symbolic size unknown."""
    return tuple(size if isinstance(size, int) else None for size in shape)


def has_static_size(shape: Shape) -> bool:
    return any(isinstance(size, int) for size in shape)


def shape_flag(name: str, spec: TensorSpec, dynamic: str = "N") -> list[str]:
    """Spell the `--shape` for an input, with `dynamic` for each size that the user has to fill in."""
    sizes = (str(size) if isinstance(size, int) else dynamic for size in spec.shape or [None])
    return ["--shape", f"{name}={','.join(sizes)}"]


def input_settings(settings: Settings, flag: str, inputs: Collection[str]) -> dict[str, object]:
    """Parse settings whose names must be inputs."""
    parsed = {}
    for given, value in parse_settings(settings, flag).items():
        name = given if given in inputs else given.strip()
        if name not in inputs:
            raise SeamError(
                f"{flag} names {given!r}, which is not an input",
                f"{did_you_mean(given, inputs)}The inputs are {quoted(inputs, 20)}.",
            )
        parsed[name] = value
    return parsed


def _with_leaf_shape(spec: TensorSpec, shape: Shape) -> TensorSpec:
    """Set the shape of a tensor, or of the tensors in a sequence, an optional or a map."""
    if spec.inner is None:
        return spec._replace(shape=shape)
    return spec._replace(inner=_with_leaf_shape(spec.inner, shape))
