"""Checks that generated sizes are large enough to exercise a model's pools and strided ops."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from onnx import NodeProto

from onnx_seam.backends.base import BackendChoice
from onnx_seam.backends.runner import Monitor
from onnx_seam.data.dimensions import Shapes
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import Dim, TensorSpec, Values
from onnx_seam.shapes.inference import infer_types


class PoolingCheck:
    """Checks that generated sizes leave the input of each pooling op at least as large as its kernel."""

    def __init__(self, graph: Graph) -> None:
        is_dynamic = not all(spec.is_static for spec in graph.inputs.values())
        nodes = (graph.nodes[index] for index in graph.live) if is_dynamic else ()
        pools = [node for node in nodes if protos.is_op(node, "MaxPool", "AveragePool", "LpPool")]
        self._smallest = [(Monitor(node.input[0], "Shape"), _smallest_input(node)) for node in pools]
        self.monitors = [monitor for monitor, _ in self._smallest]

    def passes(self, outputs: Values) -> bool:
        """Tell from a run's outputs, which include the monitors', whether every kernel fits."""
        return all(
            side >= smallest
            for monitor, smallest_sides in self._smallest
            for side, smallest in zip(outputs.get(monitor.name, ())[2:], smallest_sides, strict=False)
        )


class FrameCheck:
    """Checks that a generated signal is long enough to leave strided ops and outputs more than one frame.

    With a single frame, attention and positions do nothing, so no fault in them shows.
    """

    def __init__(
        self,
        graph: Graph,
        specs: Mapping[str, TensorSpec],
        typing: BackendChoice | None,
        *,
        has_a_signal: bool,
    ) -> None:
        self._graph, self._specs, self._typing = graph, specs, typing
        self._known: dict[tuple[tuple[int, ...], ...], bool] = {}  # by the inputs' shapes
        axes = []
        if has_a_signal:
            nodes = (graph.nodes[index] for index in graph.live)
            axes += [(node.output[0], axis) for node in nodes for axis in _strided_axes(node)]
            axes += [
                (name, at) for name, spec in graph.outputs.items() for at in range(1, len(spec.shape or ()))
            ]
        self._open_axes = [each for each, size in self._sizes(axes, specs) if not isinstance(size, int)]

    def passes(self, shapes: Shapes) -> bool:
        key = tuple(shapes.values())
        if key not in self._known:
            specs = {name: self._specs[name]._replace(shape=shape) for name, shape in shapes.items()}
            self._known[key] = all(size != 1 for _, size in self._sizes(self._open_axes, specs))
        return self._known[key]

    def _sizes(
        self, axes: list[tuple[str, int]], specs: Mapping[str, TensorSpec]
    ) -> Iterator[tuple[tuple[str, int], Dim]]:
        types = infer_types(self._graph, specs, self._typing) if axes else {}
        shapes = ((name, axis, types[name].shape or ()) for name, axis in axes)
        return (((name, axis), shape[axis]) for name, axis, shape in shapes if axis < len(shape))


def _strided_axes(node: NodeProto) -> list[int]:
    """Return the axes of a node's result that count frames, each made of several steps of its input."""
    if protos.is_op(node, "STFT"):
        return [1]
    strides = (
        protos.attribute(node, "strides", []) if protos.is_op(node, "Conv", "MaxPool", "AveragePool") else []
    )
    return [axis for axis, stride in enumerate(strides, 2) if stride > 1]


def _smallest_input(pool: NodeProto) -> list[int]:
    """Return the smallest size, on each spatial axis, that holds a pooling op's kernel."""
    kernel = protos.attribute(pool, "kernel_shape", [])
    if protos.attribute(pool, "auto_pad", b"").startswith(b"SAME"):
        return []
    dilations = protos.attribute(pool, "dilations", [1] * len(kernel))
    pads = protos.attribute(pool, "pads", [0] * 2 * len(kernel))
    return [
        dilation * (size - 1) + 1 - sum(pads[axis :: len(kernel)])
        for axis, (size, dilation) in enumerate(zip(kernel, dilations, strict=False))
    ]
