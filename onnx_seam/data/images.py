"""Image inputs: which axis is which, and how pixels are normalised."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import Array, Dim, TensorSpec, dtype_name, is_float, is_integer, numpy_dtype
from onnx_seam.util.errors import SeamError
from onnx_seam.util.notation import split_list
from onnx_seam.util.option_groups import IMAGE_ORDERS, ImageOptions, Numbers

_CHANNELS = (1, 3, 4)
_LEAST_SIDE = 5  # a fixed size below this is taken for channels


class ImageLayout(NamedTuple):
    axes: str  # such as NCHW
    sizes: dict[str, Dim]

    @property
    def channels(self) -> int:
        size = self.sizes.get("C", 1)
        return size if isinstance(size, int) else 3

    def fixed(self, axis: str) -> int | None:
        size = self.sizes.get(axis)
        return size if isinstance(size, int) else None


def image_layout(graph: Graph, name: str, spec: TensorSpec) -> ImageLayout | None:
    shape = spec.shape or ()
    if spec.inner is not None or not (is_float(spec.dtype) or is_integer(spec.dtype)):
        return None
    if spec.shape is None and _convolved_channels(graph, name):
        shape = (None,) * 4
    candidates = {4: ("NCHW", "NHWC"), 3: ("CHW", "HWC", "NHW"), 2: ("HW",)}.get(len(shape), ())
    fitting = []
    for layout in (ImageLayout(axes, dict(zip(axes, shape, strict=True))) for axes in candidates):
        sides = [layout.fixed(axis) for axis in "HW"]
        has_channels = layout.fixed("C") in (None, *_CHANNELS) if "C" in layout.axes else None not in sides
        least = 1 if layout.fixed("C") and len(shape) == 4 else _LEAST_SIDE
        if has_channels and all(side is None or side >= least for side in sides):
            fitting.append(layout)
    stated = [each for each in fitting if each.fixed("C") or "C" not in each.axes]
    if stated or not fitting:
        return next(iter(stated), None)
    # Nothing in the shape says where the channels are, so go by what reads it.
    if (channels := _convolved_channels(graph, name)) in _CHANNELS:
        return fitting[0]._replace(sizes=fitting[0].sizes | {"C": channels})
    is_transposed = any(graph.nodes[index].op_type == "Transpose" for index in graph.readers.get(name, ()))
    return (fitting[-1] if is_transposed else fitting[0]) if len(shape) == 4 else None


def _convolved_channels(graph: Graph, name: str) -> int | None:
    for node in (graph.nodes[index] for index in graph.readers.get(name, ())):
        dims: Any = getattr(graph.stored(node.input[1]), "dims", ()) if node.op_type == "Conv" else ()
        if len(dims) == 4:
            return int(dims[1] * protos.attribute(node, "group", 1))
    return None


class Scaling(NamedTuple):
    """An empty mean or std takes the default for the input's type."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    order: str

    @classmethod
    def read(cls, options: ImageOptions) -> Scaling:
        order = str(options.image_order).lower()
        if order not in IMAGE_ORDERS:
            raise SeamError(f"--image-order is {options.image_order!r}", "Choose rgb or bgr.")
        std = _numbers(options.image_std, "--image-std")
        if 0 in std:
            raise SeamError(
                "--image-std holds a 0, and pixels are divided by it", "Give 1 to leave them as they are."
            )
        return cls(_numbers(options.image_mean, "--image-mean"), std, order)

    @property
    def warnings(self) -> list[str]:
        if not (self.std and max(map(abs, (*self.mean, *self.std))) < 1):
            return []
        return ["--image-mean and --image-std apply to pixels from 0 to 255; these look 255 times too small"]

    def formula(self, dtype: int) -> str:
        mean, std = (",".join(f"{number:g}" for number in side) for side in self._for(dtype))
        return "raw bytes" if (mean, std) == ("0", "1") else f"(pixel - {mean}) / {std}"

    def apply(self, pixels: Array, dtype: int) -> Array:
        """`pixels` has its channels last, in the order that the model takes."""
        mean, std = self._for(dtype)
        for flag, numbers in (("--image-mean", mean), ("--image-std", std)):
            if len(numbers) not in (1, pixels.shape[-1]):
                raise SeamError(
                    f"{flag} has {len(numbers)} numbers, for {pixels.shape[-1]}-channel pictures",
                    "Give one for each channel, or one for all.",
                )
        values: Array = (pixels.astype(np.float32) - np.array(mean, np.float32)) / np.array(std, np.float32)
        if is_float(dtype):
            return values.astype(numpy_dtype(dtype))
        values = np.rint(values)
        if not np.array_equal(values.astype(numpy_dtype(dtype)), values):
            raise SeamError(
                f"{self.formula(dtype)} gives values that do not fit the input's {dtype_name(dtype)}",
                "Correct --image-mean and --image-std, or leave them out.",
            )
        return values.astype(numpy_dtype(dtype))

    def _for(self, dtype: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return self.mean or (128 if dtype_name(dtype) == "int8" else 0,), self.std or (
            255 if is_float(dtype) else 1,
        )


def _numbers(given: Numbers, flag: str) -> tuple[float, ...]:
    if given is None:
        return ()
    try:
        numbers = np.array(
            split_list(given.strip("[]() ")) if isinstance(given, str) else given, float
        ).ravel()
    except (TypeError, ValueError):
        numbers = np.array([])
    if not numbers.size or not np.isfinite(numbers).all():
        raise SeamError(f"{flag} is {given!r}", "Give one number, or one for each channel: 123.7,116.3,103.5")
    return tuple(numbers.tolist())
