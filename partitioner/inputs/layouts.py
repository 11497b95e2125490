"""Tell whether an input is a picture, and which of its axes is which."""

from __future__ import annotations

from typing import Any, NamedTuple

from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.model.tensors import Dim, TensorSpec, is_float, is_integer

_CHANNELS = (1, 3, 4)
_LEAST_SIDE = 5  # a fixed size below this is taken for channels


class Layout(NamedTuple):
    axes: str  # such as NCHW
    sizes: dict[str, Dim]

    @property
    def channels(self) -> int:
        size = self.sizes.get("C", 1)
        return size if isinstance(size, int) else 3

    def fixed(self, axis: str) -> int | None:
        size = self.sizes.get(axis)
        return size if isinstance(size, int) else None


def picture_layout(graph: Graph, name: str, spec: TensorSpec) -> Layout | None:
    shape = spec.shape or ()
    if spec.inner is not None or not (is_float(spec.dtype) or is_integer(spec.dtype)):
        return None
    if spec.shape is None and _convolved_channels(graph, name):
        shape = (None,) * 4
    candidates = {4: ("NCHW", "NHWC"), 3: ("CHW", "HWC", "NHW"), 2: ("HW",)}.get(len(shape), ())
    fitting = []
    for layout in (Layout(axes, dict(zip(axes, shape, strict=True))) for axes in candidates):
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
