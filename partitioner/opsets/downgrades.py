"""The conversions from one version of an op to the one before it, where a node must change.

Where an op has none, it only loses the attributes that the older version lacks, if they have their defaults.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from onnx_seam.graph import protos
from onnx_seam.graph.ops import DEQUANTIZE, QUANTIZE
from onnx_seam.graph.tensors import is_float, is_integer, numpy_dtype
from onnx_seam.shapes.context import MIN_OPEN_END
from partitioner.opsets.rewriter import NodeRewriter, Size
from partitioner.opsets.steps import AXES_AS_INPUT, SOFTMAXES

Downgrade = Callable[[NodeRewriter], None]
WIDER_INTEGERS: dict[int, int] = {
    **dict.fromkeys(
        (TensorProto.BOOL, TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16), TensorProto.INT32
    ),
    **dict.fromkeys((TensorProto.UINT16, TensorProto.UINT32), TensorProto.INT64),
}
"""For each dtype that older ops may lack, one that they have and that holds all its values."""


def _axes_as_attribute(step: NodeRewriter) -> None:
    axes = step.values(1)
    del step.node.input[1:]
    if step.pop("noop_with_empty_axes") and not axes:
        is_plain = step.node.op_type.removeprefix("Reduce") in ("Max", "Mean", "Min", "Prod", "Sum")
        step.require(is_plain, "it reduces no axis")
        step.replace(step.input(0))
    elif axes:
        step.set(axes=axes)
    else:
        step.require(step.node.op_type != "Unsqueeze", "it adds no axis")


def _softmax(step: NodeRewriter) -> None:
    """Move `axis` last, as the older op spans all the axes from there on."""
    x, axis = step.input(0), step.get("axis", -1)
    rank = 1 if axis == -1 else len(step.shape(x))
    if axis % rank == rank - 1:
        step.set(axis=axis)
        return
    order = list(range(rank))
    order[axis], order[-1] = order[-1], order[axis]
    last = step.add(step.node.op_type, step.add("Transpose", x, perm=order), axis=rank - 1)
    step.replace(step.add("Transpose", last, perm=order))


def _shape(step: NodeRewriter) -> None:
    start, end = step.pop("start", 0), step.pop("end", MIN_OPEN_END)
    if (start, end) != (0, MIN_OPEN_END):
        step.replace(step.slice(step.add("Shape", step.input(0)), 0, start, end))


def _reshape(step: NodeRewriter) -> None:
    """Drop allowzero. A 0 in the shape then stands for the operand's size there, which must be 0 too."""
    if not step.pop("allowzero"):
        return
    x, shape = step.node.input
    value, before, after = step.array(shape), step.spec(x).shape, step.spec(step.node.output[0]).shape
    if (value is not None and value.all()) or (step.spec(x).is_static and all(before or ())):
        return
    step.require(after is not None, "it has allowzero, and the rank of its result is not known")
    may_be_zero = {at: size for at, size in enumerate(after or ()) if not (isinstance(size, int) and size)}
    if all(size is not None and (before or ())[at : at + 1] == (size,) for at, size in may_be_zero.items()):
        return
    # A column has all the values along its first axis. Its other axes are cut to 0 where the shape says so.
    column = step.reshape(x, [-1, *[1] * (len(after or ()) - 1)])
    if axes := [axis for axis in may_be_zero if axis]:
        ends = step.add("Abs", step.add("Gather", shape, step.constant(axes)))
        column = step.add("Slice", column, step.constant([0] * len(axes)), ends, step.constant(axes))
    step.set_input(0, column)


def _split_evenly(step: NodeRewriter) -> None:
    """Replace num_outputs by the sizes, if the last piece may be smaller than the others."""
    if not (count := step.pop("num_outputs")):
        return
    size = step.size(step.input(0), step.get("axis", 0))
    if isinstance(size, str):
        chunk = step.add("Div", step.add("Add", size, step.vector(count - 1)), step.vector(count))
        last = step.add("Sub", size, step.add("Mul", chunk, step.vector(count - 1)))
        step.set_input(1, step.vector(*[chunk] * (count - 1), last))
    elif size % count:
        most = size // count + 1
        step.set_input(1, step.vector(*[most] * (count - 1), size - most * (count - 1)))


def _split(step: NodeRewriter) -> None:
    x, sizes = step.input(0), step.input(1)
    if not sizes or step.array(sizes) is not None:
        if values := step.values(1):
            step.set(split=values)
        del step.node.input[1:]
        return
    lengths = (step.slice(sizes, 0, at, at + 1) for at in range(len(step.node.output)))
    bounds: list[Size] = [0, *itertools.accumulate(lengths, partial(step.add, "Add"))]
    step.replace(*(step.slice(x, step.get("axis", 0), *span) for span in itertools.pairwise(bounds)))


def _for_all_axes(step: NodeRewriter, name: str, axes: list[int], others: Any, rows: int = 1) -> str:
    """Widen `rows` runs of one value for each of `axes` to all the axes. The new ones get `others`."""
    rank, dtype = len(step.shape(step.input(0))), numpy_dtype(step.dtype(name))
    filler = np.broadcast_to(np.array(others, dtype), (rows, rank)).ravel()
    picks = np.arange(filler.size).reshape(rows, rank)
    picks[:, axes] = filler.size + np.arange(rows * len(axes)).reshape(rows, -1)
    if (value := step.array(name)) is not None:
        return step.constant(np.concatenate([filler, value])[picks.ravel()], dtype)
    joined = step.add("Concat", step.constant(filler, dtype), name, axis=0)
    return step.add("Gather", joined, step.constant(picks.ravel()))


def _pad_axes(step: NodeRewriter) -> None:
    if axes := step.values(3):
        step.set_input(1, _for_all_axes(step, step.input(1), axes, 0, rows=2))
    del step.node.input[3:]


def _resize_axes(step: NodeRewriter) -> None:
    x, roi, scales, sizes = map(step.input, range(4))
    if not (axes := step.pop("axes")):
        return
    if step.get("coordinate_transformation_mode") == b"tf_crop_and_resize":
        step.set_input(1, _for_all_axes(step, roi, axes, [[0], [1]], rows=2))
    else:
        step.set_input(1, "")
    if not sizes:
        step.set_input(2, _for_all_axes(step, scales, axes, 1))
        return
    rank, given = len(step.shape(x)), step.array(sizes)
    wanted = {
        axis % rank: step.slice(sizes, 0, at, at + 1) if given is None else int(given[at])
        for at, axis in enumerate(axes)
    }
    step.set_input(3, step.vector(*(wanted.get(axis, step.size(x, axis)) for axis in range(rank))))


def _resize_operands(step: NodeRewriter) -> None:
    """Give an empty region and empty scales, as the older op lets neither be left out."""
    for position in (1, 2):
        step.set_input(position, step.input(position) or step.constant([], np.float32))


def _pool_windows(step: NodeRewriter) -> None:
    """Refuse a last window that may start in the padding, which only the older op counts with ceil_mode."""
    kernel = step.get("kernel_shape")
    rank = len(kernel)
    strides, pads = step.get("strides", [1] * rank), step.get("pads", [0] * 2 * rank)
    for axis, dilation in enumerate(step.get("dilations", [1] * rank) if step.get("ceil_mode") else ()):
        reach, size = dilation * (kernel[axis] - 1) + 1, step.shape(step.input(0))[2 + axis]
        # How far past the last whole window another one may start.
        rounding = strides[axis] - 1
        if isinstance(size, int):
            rounding = (reach - size - pads[axis] - pads[rank + axis]) % strides[axis]
        step.require(pads[rank + axis] + rounding < reach, "its last window may start in the padding")


def _no_dilations(step: NodeRewriter) -> None:
    step.require(set(step.pop("dilations", [1])) == {1}, "it has dilations")


def _average_pool(step: NodeRewriter) -> None:
    """Refuse what the older op lacks or computes otherwise, such as SAME with strides past the kernel."""
    _no_dilations(step)
    pairs = zip(step.get("strides", ()), step.get("kernel_shape"), strict=False)
    is_same = step.get("auto_pad", b"").startswith(b"SAME")
    step.require(not (is_same and any(a > b for a, b in pairs)), "its strides pass its kernel under auto_pad")
    if is_same or not step.get("count_include_pad"):
        return
    # onnxruntime pools an input that is a little smaller than the window, and used to count what is missing.
    kernel, pads = step.get("kernel_shape"), step.get("pads", ())
    if not any(pads):
        step.pop("count_include_pad")
    for axis, size in enumerate(step.shape(step.input(0))[2:] if any(pads) else ()):
        least = (size if isinstance(size, int) else 1) + pads[axis] + pads[len(kernel) + axis]
        step.require(least >= kernel[axis], "it counts its padding, and its input may not fill its window")


def _new_values(step: NodeRewriter, attribute: str, *values: bytes) -> None:
    """Refuse those values of an attribute that came with this version."""
    value = step.get(attribute, b"")
    step.require(value not in values, f"its {attribute} {value.decode()} needs opset {step.version}")


def _grid_sample(step: NodeRewriter) -> None:
    step.require(len(step.shape(step.input(0))) == 4, "its input is not an image of rank 4")
    if (mode := step.get("mode")) in (b"linear", b"cubic"):
        step.set(mode=b"bi" + mode)


def _roi_align(step: NodeRewriter) -> None:
    mode = step.pop("coordinate_transformation_mode")
    step.require(mode == b"output_half_pixel", "it shifts its boxes by half a pixel")


def _dft(step: NodeRewriter) -> None:
    (axis,) = step.values(2) or [-2]
    step.set(axis=axis % len(step.shape(step.input(0))))
    del step.node.input[2:]


def _dropout(step: NodeRewriter) -> None:
    step.require(not any(step.values(2)), "it is in training mode")
    is_mask_used = any(name in step.scope.used for name in step.node.output[1:])
    step.require(not is_mask_used, "its mask would get other values")
    step.pop("seed")
    del step.node.input[1:]


def _batch_norm(step: NodeRewriter) -> None:
    step.require(not step.pop("training_mode"), "it is in training mode")
    del step.node.output[1:]


def _constant(step: NodeRewriter) -> None:
    if (tensor := protos.constant_tensor(step.node)) is not None and step.node.attribute[0].name != "value":
        del step.node.attribute[:]
        step.set(value=tensor)


def _mod(step: NodeRewriter) -> None:
    step.require(step.get("fmod") or not is_float(step.dtype(step.input(0))), "it takes floats without fmod")


def _attention_mask(step: NodeRewriter) -> None:
    """Refuse a mask that the older op would read differently.

    onnxruntime has a kernel for the older versions, and runs this one as the standard spells it out.
    Only the kernel takes a mask's lowest finite value for -inf, and only the standard pads a short mask.
    """
    if mask := step.input(3):
        step.require(step.dtype(mask) == TensorProto.BOOL, "an older version reads a float mask differently")
        total = step.shape(step.input(1))[-2]
        if step.input(4):
            past = step.shape(step.input(4))[-2]
            total = total + past if isinstance(total, int) and isinstance(past, int) else None
        step.require(total and step.shape(mask)[-1] == total, "its mask may be shorter than its keys")


# Ops that took only floats


def _extreme(step: NodeRewriter) -> None:
    """Pick the largest or the least of some integers with comparisons."""
    dtype, comparison = step.spec(step.input(0)).dtype, "Greater" if step.node.op_type == "Max" else "Less"
    if is_integer(dtype):
        step.require(dtype != TensorProto.UINT64, "no wider dtype holds uint64")
        operands = [step.cast(name, WIDER_INTEGERS.get(dtype, dtype)) for name in step.node.input]
        picked = reduce(lambda a, b: step.add("Where", step.add(comparison, a, b), a, b), operands)
        step.replace(step.cast(picked, dtype))


def _clip(step: NodeRewriter) -> None:
    """Use Max and Min for integers, and for float64, which onnxruntime's older kernel lacks too."""
    y, dtype = step.input(0), step.spec(step.input(0)).dtype
    if is_integer(dtype) or dtype == TensorProto.DOUBLE:
        for op_type, bound in zip(("Max", "Min"), step.node.input[1:], strict=False):
            y = step.add(op_type, y, bound) if bound else y
        step.replace(y)


def _relu(step: NodeRewriter) -> None:
    if is_integer(step.spec(x := step.input(0)).dtype):
        step.replace(step.add("Max", x, step.scalar(0, x)))


def _pow(step: NodeRewriter) -> None:
    """Cast the base and the exponent to one dtype, as the older op demands."""
    dtypes = [step.spec(name).dtype for name in step.node.input]
    if is_float(dtypes[0]) and dtypes[1] and dtypes[0] != dtypes[1]:
        common = TensorProto.DOUBLE if TensorProto.DOUBLE in dtypes else TensorProto.FLOAT
        power = step.add("Pow", *(step.cast(name, common) for name in step.node.input))
        step.replace(step.cast(power, dtypes[0]))


# Quantisation


def _scale_dtype(name: str, step: NodeRewriter) -> None:
    """Drop an attribute that names a dtype, which used to be the scale's."""
    dtype = step.pop(name)
    step.require(not dtype or dtype == step.dtype(step.input(1)), f"its {name} is not its scale's dtype")


def _output_dtype(step: NodeRewriter) -> None:
    """Replace output_dtype by a zero point, which is how the older op knows which integers to make."""
    if (dtype := step.pop("output_dtype")) and not step.input(2):
        step.require(step.spec(step.input(1)).is_static, "the size of its scale is not fixed")
        step.set_input(2, step.constant(np.zeros(step.spec(step.input(1)).shape), numpy_dtype(dtype)))


def _per_axis(step: NodeRewriter) -> None:
    """Apply a scale for each channel by plain arithmetic, as the older op has one for a whole tensor."""
    x, scale, zero = map(step.input, range(3))
    axis = step.pop("axis", 1)
    if step.shape(scale) in ((), (1,)):
        return
    rank = len(step.shape(x))

    def along_axis(name: str) -> str:
        return step.reshape(step.cast(name, TensorProto.FLOAT), [-1, *[1] * (rank - 1 - axis % rank)])

    y = step.cast(x, TensorProto.FLOAT)
    if step.node.op_type == DEQUANTIZE:
        step.replace(step.add("Mul", step.add("Sub", y, along_axis(zero)) if zero else y, along_axis(scale)))
        return
    dtype = step.dtype(zero) if zero else TensorProto.UINT8
    y = step.add("Round", step.add("Div", y, along_axis(scale)))
    y, limits = step.add("Add", y, along_axis(zero)) if zero else y, np.iinfo(numpy_dtype(dtype))
    step.replace(
        step.cast(step.add("Clip", y, step.scalar(limits.min, y), step.scalar(limits.max, y)), dtype)
    )


DOWNGRADES: dict[tuple[str, int], Downgrade] = {
    **dict.fromkeys(AXES_AS_INPUT, _axes_as_attribute),
    **{(op_type, 13): _softmax for op_type in SOFTMAXES},
    **{(op_type, 22): _pool_windows for op_type in ("AveragePool", "LpPool", "MaxPool")},
    **{
        (op_type, 18): lambda step: _new_values(step, "reduction", b"max", b"min")
        for op_type in ("ScatterElements", "ScatterND")
    },
    ("Attention", 25): _attention_mask,
    ("AveragePool", 19): _average_pool,
    ("BatchNormalization", 14): _batch_norm,
    ("Clip", 12): _clip,
    ("Constant", 12): _constant,
    ("DFT", 20): _dft,
    (DEQUANTIZE, 13): _per_axis,
    (DEQUANTIZE, 23): partial(_scale_dtype, "output_dtype"),
    ("Dropout", 12): _dropout,
    ("GridSample", 20): _grid_sample,
    ("LpPool", 18): _no_dilations,
    ("Max", 12): _extreme,
    ("Min", 12): _extreme,
    ("Mod", 28): _mod,
    ("Pad", 18): _pad_axes,
    ("Pad", 19): lambda step: _new_values(step, "mode", b"wrap"),
    ("Pow", 12): _pow,
    (QUANTIZE, 13): _per_axis,
    (QUANTIZE, 21): _output_dtype,
    (QUANTIZE, 23): partial(_scale_dtype, "precision"),
    ("Relu", 14): _relu,
    ("Reshape", 14): _reshape,
    ("Resize", 13): _resize_operands,
    ("Resize", 18): _resize_axes,
    ("Resize", 19): lambda step: _new_values(step, "coordinate_transformation_mode", b"half_pixel_symmetric"),
    ("RoiAlign", 16): _roi_align,
    ("Shape", 15): _shape,
    ("Split", 13): _split,
    ("Split", 18): _split_evenly,
}
"""By the op, and the version that it is taken down from."""
