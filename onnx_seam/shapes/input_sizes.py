"""Apply `--shape` and `--dim` to a model's inputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from onnx_seam.graph.tensors import Dim, Shape, TensorSpec
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import did_you_mean, quoted
from onnx_seam.util.notation import Settings, format_shape, parse_settings, parse_shape, whole_number
from onnx_seam.util.option_groups import SizeOptions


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


def fix_sizes(inputs: Mapping[str, TensorSpec], sizes: SizeOptions) -> dict[str, TensorSpec]:
    """Fix dynamic sizes. A symbol that one input fixes is fixed in every input."""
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
    inputs: Mapping[str, TensorSpec], shapes: Mapping[str, Shape], symbols: Mapping[Dim, int] | None = None
) -> dict[str, TensorSpec]:
    """The same for shapes that need no reading. A model's own symbols may be any text, such as `n / 2`."""
    bound, fixed = dict(symbols or {}), dict(inputs)
    for name, shape in shapes.items():
        fixed[name] = _with_shape(name, inputs[name], shape, bound)
    return {name: spec.map_dims(lambda size: bound.get(size, size)) for name, spec in fixed.items()}


def shape_flag(name: str, spec: TensorSpec) -> list[str]:
    """Spell a `--shape` for the user to fill in, with N for each size that is open."""
    sizes = (str(size) if isinstance(size, int) else "N" for size in spec.shape or [None])
    return ["--shape", f"{name}={','.join(sizes)}"]


def _with_shape(name: str, spec: TensorSpec, shape: Shape, bound: dict[Dim, int]) -> TensorSpec:
    if spec.inner is not None:
        return spec._replace(inner=_with_shape(name, spec.inner, shape, bound))
    if spec.shape is None:
        return spec._replace(shape=shape)
    if len(shape) == len(spec.shape):
        shape = tuple(
            new if isinstance(new, int) else old or new for old, new in zip(spec.shape, shape, strict=True)
        )
    if not spec.accepts(shape):
        raise SeamError(
            f"--shape gives {name!r} the shape {format_shape(shape)}, but it is {format_shape(spec.shape)}",
            "Keep the rank and the fixed sizes; only dynamic ones can be chosen.",
        )
    for old, new in zip(spec.shape, shape, strict=True):
        if isinstance(old, str) and isinstance(new, int):
            # No conflict is an error: some exporters use one symbol for sizes that differ.
            bound.setdefault(old, new)
    return spec._replace(shape=shape)
