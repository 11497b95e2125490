"""Rockchip's NPUs. The "provider" is the chip.

rknn-toolkit2 compiles for it, and simulates it. On a board, rknn-toolkit-lite2 runs the compiled files.
"""

from __future__ import annotations

import ast
import contextlib
import json
import os
import re
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnx_seam.util.errors import LoadError, RunError, SeamError
from onnx_seam.util.messages import counted, one_line, quoted
from onnx_seam.util.processes import printed_by

_INTEGER_CHIPS = ("rv1103", "rv1103b", "rv1106", "rv1106b")
_MAX_IR_VERSION = 9  # that of opset 19
_LAYER = re.compile(
    r"\] \d+ +(\S+) +(\S+) +(CPU|NPU|GPU) .* \d+/\d+/(\d+) +(?:\S+/\S+ +)*\d+(?: +(.*?))? *$", re.MULTILINE
)
_LAYER_TABLE = re.compile(r"Network Layer Information Table(.*?)(?:Information Table|\Z)", re.DOTALL)
_CONSTANT_OUTPUTS = re.compile(r"These outputs (\[.*\]) of model are constants")
_ERROR = re.compile(
    r"^E (?!RKNN: \[[\d:.]+\] Unkown op target|rknn-toolkit2 version)(?:\w+: )?(.+)", re.MULTILINE
)
_ENDS = ("InputOperator", "OutputOperator")
# It gives every tensor four axes, and changes back on its CPU. Cutting there would only move the problem.
_LAYOUT_OPS = ("Reshape", "Transpose")


class Layer(NamedTuple):
    """A row of the compiler's table."""

    op: str
    dtype: str
    target: str
    cycles: int
    name: str  # it starts with that of a node, or of a tensor


class Tensor(NamedTuple):
    """An input or output, as the part declares it."""

    name: str
    dtype: str
    shape: Sequence[int] | None


class Rockchip:
    """Builds parts for one chip, and simulates them; or on a board, runs those that were built."""

    max_opset = 19
    static_shapes = True

    def __init__(self, provider: str = "", *, settings: object = None, **options: str) -> None:
        if not provider or options:
            cause = (
                f"rknn has no option {next(iter(options))!r}" if options else "rknn needs to know the chip"
            )
            raise SeamError(cause, "Name the chip, as in --provider npu=rk3588.")
        self._chip = provider.lower()
        self.precisions = ("w8a8",) if self._chip in _INTEGER_CHIPS else ("w8a8", "fp16")
        self._builds: weakref.WeakValueDictionary[str, _Build] = weakref.WeakValueDictionary()
        if find_spec("rknn"):
            self.version = _version_of("rknn-toolkit2")
            self.notes = ["Rockchip's simulator rounds each tensor, but is not the chip: a board may differ"]
            self.compile = self._compile
            try:
                _call(_configured(self._chip).release)
            except LoadError as error:
                remedy = "Name a chip such as rk3588, and check the toolkit's install."
                raise SeamError(f"rknn-toolkit2 cannot be used: {error.cause}", remedy) from None
        elif find_spec("rknnlite"):
            self.version = _version_of("rknn-toolkit-lite2")
            self.load_compiled = _OnBoard
        else:
            raise SeamError(
                "this Python has neither rknn-toolkit2 nor rknn-toolkit-lite2",
                "The toolkit needs an environment of its own. In a clone of onnx-seam, run make rknn, "
                "and add --python npu=.venv-rknn/bin/python.",
            )

    def load(self, path: str) -> _Build:
        if not hasattr(self, "compile"):
            raise LoadError("rknn-toolkit-lite2 runs only compiled files, which partition --compile writes")
        build = self._builds[path] = _Build(path, self._chip)
        return build

    def _compile(self, path: str, prefix: str) -> str:
        return (self._builds.get(path) or self.load(path)).export(prefix)


class _Build:
    """A model that the toolkit has built."""

    def __init__(self, path: str, chip: str) -> None:
        self._toolkit, self._has_floats = _configured(chip), chip not in _INTEGER_CHIPS
        self._is_started = False
        self._layers: list[Layer] = []
        self._dropped: list[str] = []
        with _in_temporary_folder():
            self._inputs, self._outputs, self._nodes = _prepare(path, "prepared.onnx")
            # It fails on constants alone, which says nothing against them beside a reader.
            if not self._inputs:
                return
            _call(lambda: self._toolkit.load_onnx("prepared.onnx"))
            log = _call(lambda: self._toolkit.build(do_quantization=False))
        layers = read_layers(log)
        if not layers:
            raise LoadError("the build printed no table of layers, so it is not known what the NPU runs")
        found = _CONSTANT_OUTPUTS.search(log)
        self._dropped = ast.literal_eval(found[1]) if found else []
        self._layers = [layer for layer in layers if layer.op not in _ENDS]
        self.notes = [f"Rockchip's compiler estimates {sum(layer.cycles for layer in layers):,} cycles"]
        if moving := sum(layer.op in _LAYOUT_OPS and layer.target != "NPU" for layer in layers):
            self.notes[0] += f", besides {counted(moving, 'change')} of layout on the chip's CPU"

    def placements(self) -> list[tuple[str, str, bool]]:
        """Say where each layer runs. A constant output counts as refused, as the compiled model lacks it."""
        rows = [(each.name, each.op, self._is_taken(each)) for each in self._layers]
        rows += [(name, "constant output", False) for name in self._dropped]
        return [(self._node_of(name), op, is_on_npu) for name, op, is_on_npu in rows]

    def run(self, names: Sequence[str], feeds: Mapping[str, Any]) -> dict[str, Any]:
        if self._dropped or not self._inputs:
            raise RunError(f"the build dropped the constant outputs {quoted(self._dropped or names)}")
        with _in_temporary_folder():
            if not self._is_started:
                # Any other target would have the toolkit look for a board.
                _call(lambda: self._toolkit.init_runtime(target=None), RunError)
                self._is_started = True
            arrays = [np.atleast_1d(feeds[each.name]) for each in self._inputs]
            return _infer(self._toolkit, arrays, "nchw", self._outputs)

    def export(self, prefix: str) -> str:
        """Write the .rknn file, and the order and types of its inputs and outputs, which have no names."""
        target = os.path.abspath(f"{prefix}.rknn")
        ends = {"inputs": self._inputs, "outputs": self._outputs}
        record = {key: [each._asdict() for each in tensors] for key, tensors in ends.items()}
        Path(f"{prefix}.json").write_text(json.dumps(record, indent=1))
        with _in_temporary_folder():
            _call(lambda: self._toolkit.export_rknn(target))
        return target

    def _is_taken(self, layer: Layer) -> bool:
        """Tell whether the NPU takes a layer. The table may put floats on one that has none."""
        is_possible = self._has_floats or not layer.dtype.startswith("FLOAT")
        return is_possible if layer.target == "NPU" else layer.op in _LAYOUT_OPS

    def _node_of(self, name: str) -> str:
        """Return the node that a layer is named after, or that makes the tensor that it is named after."""
        starts = (name[:end] for end in range(len(name), 0, -1) if not name[end : end + 1].isalnum())
        return next((self._nodes[start] for start in starts if start in self._nodes), name)


class _OnBoard:
    """A compiled file on a board's NPU."""

    def __init__(self, path: str) -> None:
        record = json.loads(Path(path).with_suffix(".json").read_text())
        self._inputs, self._outputs = (
            [Tensor(**each) for each in record[key]] for key in ("inputs", "outputs")
        )
        self._runtime = import_module("rknnlite.api").RKNNLite()
        weakref.finalize(self, self._runtime.release)
        _call(lambda: self._runtime.load_rknn(path))
        _call(self._runtime.init_runtime)

    def run(self, names: Sequence[str], feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Return the outputs. Channels go last, the one layout that all releases of the runtime take."""
        arrays = [np.atleast_1d(feeds[each.name]) for each in self._inputs]
        arrays = [
            np.ascontiguousarray(np.moveaxis(each, 1, -1) if each.ndim == 4 else each) for each in arrays
        ]
        return _infer(self._runtime, arrays, "nhwc", self._outputs)


def read_layers(log: str) -> list[Layer]:
    """Return the rows of the last table of layers in a build's log."""
    rows = _LAYER.findall(["", *_LAYER_TABLE.findall(log)][-1])
    return [
        Layer(op, dtype, target, int(cycles), name.removeprefix(f"{op}:"))
        for op, dtype, target, cycles, name in rows
    ]


def _configured(chip: str) -> Any:
    made = []
    _call(lambda: made.append(import_module("rknn.api").RKNN(verbose=True)))
    _call(lambda: made[0].config(target_platform=chip))
    return made[0]


def _prepare(path: str, target: str) -> tuple[list[Tensor], list[Tensor], dict[str, str]]:
    """Write a model in the form that the toolkit takes.

    Return its inputs and outputs, and each node's name by that name and by its outputs'.
    """
    onnx = import_module("onnx")  # the toolkit's own
    model = onnx.load(path)
    graph, model.ir_version = model.graph, min(model.ir_version, _MAX_IR_VERSION)
    nodes = {name: node.name or node.output[0] for node in graph.node for name in (*node.output, node.name)}
    read = {name for node in graph.node for name in node.input} | {value.name for value in graph.output}
    has_bodies = any(item.HasField("g") for node in graph.node for item in node.attribute)
    weights = {weight.name for weight in graph.initializer}
    for value in list(graph.input):
        if value.name in weights or not (value.name in read or has_bodies):
            graph.input.remove(value)

    def tensor(value: Any) -> Tensor:
        declared = value.type.tensor_type
        is_fixed = declared.HasField("shape") and all(dim.HasField("dim_value") for dim in declared.shape.dim)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type).name if declared.elem_type else ""
        return Tensor(value.name, dtype, [dim.dim_value for dim in declared.shape.dim] if is_fixed else None)

    inputs, outputs = list(map(tensor, graph.input)), list(map(tensor, graph.output))
    for value, own in zip(graph.input, inputs):
        if own.shape == []:  # a scalar input breaks the simulator
            value.name = f"{own.name}_as_vector"
            value.type.tensor_type.shape.dim.add(dim_value=1)
            graph.node.insert(0, onnx.helper.make_node("Squeeze", [value.name], [own.name]))
    onnx.save(model, target)
    return inputs, outputs, nodes


def _infer(runtime: Any, arrays: list[Any], layout: str, outputs: Sequence[Tensor]) -> dict[str, Any]:
    """Run, and restore what the runtime loses: the outputs' names, float16, and the shape of a scalar."""
    made: list[Any] = []
    _call(lambda: made.extend(runtime.inference(arrays, data_format=[layout] * len(arrays)) or ()), RunError)
    if len(made) != len(outputs):
        raise RunError(f"it gave {counted(len(made), 'output')}, and not {len(outputs)}")

    def restored(value: Any, declared: Tensor) -> Any:
        value = np.asarray(value, declared.dtype or None)
        sizes = [[size for size in shape if size != 1] for shape in (value.shape, declared.shape or ())]
        return value.reshape(declared.shape) if declared.shape is not None and sizes[0] == sizes[1] else value

    return {declared.name: restored(value, declared) for value, declared in zip(made, outputs)}


def _call(action: Callable[[], object], kind: type[SeamError] = LoadError) -> str:
    """Return what a call prints. It fails by raising, or by returning -1 with its reason only in the log."""
    failures = []

    def attempt() -> None:
        try:
            if action() not in (None, 0):
                failures.append("")
        except (Exception, SystemExit) as error:
            failures.append(re.split(r"^\w+(?:Error|Exception): ", str(error), flags=re.MULTILINE)[-1])

    log = printed_by(attempt)
    if failures:
        raise kind(one_line(failures[0] or next(iter(_ERROR.findall(log)), "it failed, and gave no reason")))
    return log


@contextlib.contextmanager
def _in_temporary_folder() -> Iterator[None]:
    """Work in a temporary folder, since the toolkit writes copies of the model into the current one."""
    before = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(before)


def _version_of(package: str) -> str:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return f"{package} {metadata.version(package)}"
    return package
