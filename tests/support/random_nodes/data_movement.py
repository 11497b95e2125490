"""Families of ops that select, join and reshape."""

import numpy as np
from onnx import TensorProto, helper

from tests.support.random_nodes.generator import Fed, family, fed, floats

_EXTREME_INDICES = (2**63 - 1, -(2**63), 2**31 - 1, -(2**31), 10**6)


@family()
def unsqueeze(d):
    shape, added = d.shape(0, 3), d.randint(1, 2)
    axes = d.axes(len(shape) + added, added)[:added]
    return d.node("Unsqueeze", fed(shape), axes=axes, moved=(13, "axes"))


@family()
def squeeze(d):
    shape = [d.choice((1, 1, 3)) for _ in range(d.randint(1, 4))]
    axes = [axis for axis in d.axes(len(shape), 0) if shape[axis] == 1]
    return d.node("Squeeze", fed(shape), axes=d.maybe(axes, 0.8), moved=(13, "axes"))


@family()
def reduce(d):
    shape, op = d.shape(0), d.choice(("ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2", "ReduceProd"))
    moved = 13 if op == "ReduceSum" else 18
    options = {"keepdims": d.maybe(0), "noop_with_empty_axes": d.since(moved, 1)}
    return d.node(op, fed(shape), axes=d.maybe(d.axes(len(shape), 0), 0.8), moved=(moved, "axes"), **options)


@family()
def along_an_axis(d):
    shape = d.shape()
    axis, x = d.axis(len(shape)), fed(shape)
    flags = np.array(d.ints(shape[axis], 0, 1), bool)
    return d.choice(
        [
            d.node(d.choice(("ArgMax", "ArgMin")), x, axis=d.maybe(axis, 0.8), keepdims=d.maybe(0)),
            d.node("Flatten", x, axis=d.maybe(d.randint(-len(shape), len(shape)), 0.8)),
            d.node("Gather", x, fed(d.shape(0, 2), np.int64), axis=axis),
            d.node("GatherElements", x, np.zeros([min(size, 2) for size in shape], np.int64), axis=axis),
            d.node(
                "TopK", x, outputs=2, axis=axis, k=[d.randint(0, 2)] if d.opset > 9 else 1, moved=(10, "k")
            ),
            d.node("OneHot", fed(shape, np.int64), d.choice((3, [3], np.float32(3.7))), floats(2), axis=axis),
            d.node("Compress", x, d.choice((flags, Fed(flags))), axis=d.maybe(axis)),
            d.node("Unique", x, outputs=4, axis=d.maybe(axis)),
            d.node("Shape", x, start=d.since(15, d.randint(-6, 6)), end=d.since(15, d.randint(-6, 6))),
            d.node("Transpose", x, perm=d.maybe(d.sample(range(len(shape)), len(shape)))),
        ]
    )


@family()
def concat(d):
    shape = d.shape(1, 3)
    axis, operands = d.axis(len(shape)), []
    for _ in range(d.randint(1, 3)):
        is_empty = d.random() < 0.3
        own = [d.choice((size, 1, 0)) if is_empty else size for size in shape]
        own[axis] = 0 if is_empty else d.randint(1, 3)
        operands.append(d.choice((fed(own), fed(own), floats(*own))))
    return d.node("Concat", *operands, axis=axis)


@family()
def split(d):
    shape, count = d.shape(), d.randint(1, 3)
    axis, sizes = d.axis(len(shape)), d.maybe(d.ints(count, 0, 3))
    shape[axis] = sum(sizes) if sizes else d.randint(1, 8)
    number = count if d.opset >= 18 and not sizes else None
    return d.node(
        "Split", fed(shape), outputs=count, axis=axis, split=sizes, num_outputs=number, moved=(13, "split")
    )


@family(11)
def split_to_sequence(d):
    shape, sizes = d.shape(), d.ints(d.randint(1, 3), 1, 3)
    axis = d.axis(len(shape))
    shape[axis] = sum(sizes)
    pieces = d.choice((None, sizes, d.randint(1, 4), Fed(np.array(sizes)), Fed(np.array(2))))
    return d.node("SplitToSequence", fed(shape), pieces, axis=axis, keepdims=d.maybe(0))


@family()
def slices(d):
    shape = d.shape(1, 3)
    axes = d.axes(len(shape))
    starts, ends = ([d.choice((*_EXTREME_INDICES, 0, 0, *range(-7, 8))) for _ in axes] for _ in range(2))
    settings = {"starts": starts, "ends": ends, "axes": d.maybe(axes, 0.8)}
    steps = d.since(10, [d.choice((1, 2, 3, -1, -1, -2)) for _ in axes])
    if d.opset >= 10 and d.random() < 0.3:
        name = d.choice(("starts", "ends"))
        settings[name] = Fed(np.array(settings[name]))
    return d.node("Slice", fed(shape), steps=steps, **settings, moved=(10, *settings, "steps"))


@family()
def pad(d):
    shape = d.shape(1, 3)
    axes = d.since(18, d.axes(len(shape)))
    pads = d.ints(2 * len(axes or shape), -1, 2)
    return d.node("Pad", fed(shape), pads=pads, value=None, axes=axes, moved=(11, "pads", "value", "axes"))


@family(8)
def reshaping(d):
    shape = d.shape(0, 3)
    target = [d.choice((size, size, 0)) for size in d.sample([*shape, 1], len(shape) + 1)]
    target[d.axis(len(target))] = d.choice((-1, -1, target[0]))
    wider = [d.choice((1, size, 3)) for size in [2, *shape]][d.randint(0, len(shape)) :]
    return d.choice(
        [
            d.node(
                "Reshape",
                fed(shape),
                d.choice((target, target, Fed(np.array(target)))),
                allowzero=d.since(14, 1),
            ),
            d.node("Expand", fed(shape), d.choice((wider, Fed(np.array(wider))))),
            d.node("Tile", fed(shape), d.ints(len(shape), 0, 2)),
            d.node(d.choice(("Add", "Max", "Pow", "Less", "Mean", "PRelu")), fed(shape), fed(wider)),
            d.node(d.choice(("DepthToSpace", "SpaceToDepth")), fed([1, 4, 2, 6]), blocksize=2),
            d.node(
                "GatherND", fed([2, *shape]), fed([2, d.randint(1, 2)], np.int64), batch_dims=d.since(12, 1)
            ),
            d.node("NonZero", fed(shape)),
        ]
    )


@family(11)
def ranges(d):
    dtype = d.choice((np.float32, np.float32, np.float64, np.int64, np.int32))
    steps = (1, 2, 3, -1, -2, 10**7) if np.issubdtype(dtype, np.integer) else (0.1, 0.3, 1, 2, -0.1, -1)
    start, step = d.choice((0, 0, 0.1, 0.3, -0.7, 1.1, 2**24)), d.choice(steps)
    limit = start + step * d.randint(-1, 12) + d.choice((0, 0, 0, 1))
    return d.node("Range", *(np.array(value).astype(dtype) for value in (start, limit, step)))


@family(9)
def scan(d):
    shape = d.ints(d.randint(1, 3), 1, 4)  # an empty one crashes onnxruntime
    row, out = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * (len(shape) - 1))
        for name in ("row", "out")
    )
    body = helper.make_graph([helper.make_node("Neg", ["row"], ["out"])], "body", [row], [out])
    axes = {name: d.maybe([d.axis(len(shape))]) for name in ("scan_input_axes", "scan_output_axes")}
    return d.node("Scan", fed(shape), body=body, num_scan_inputs=1, **axes)
