"""Faults from conventions on which tools differ: for channels, scales, kernels, norms and gates."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from benchmarks.campaign.faults import (
    PRODUCTS,
    become,
    flowing,
    on_matrix,
    on_node,
    on_weight,
    operands,
    readers,
    set_to,
    setting,
    stored,
)

HEADS = {120: 8, 384: 12, 512: 8}  # by the width of the model
RELATIVES = {
    "Relu": "LeakyRelu",
    "PRelu": "Relu",
    "Erf": "Tanh",
    "Sigmoid": "HardSigmoid",
    "HardSigmoid": "Sigmoid",
}


def is_matrix(values):
    return values.ndim > 1 and values.size > 64


def store(tensor, values):
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if dtype.kind in "iu":
        values = np.clip(np.rint(values), np.iinfo(dtype).min, np.iinfo(dtype).max)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(values).astype(dtype), tensor.name))


def channel_axis(node):
    if node.op_type == "Conv" or setting(node, "transB"):
        return 0
    return 1 if node.op_type == "ConvTranspose" else -1


def on_channels(change, is_wanted=lambda values: True):
    """`change` edits a copy of the weight that has a row for each output channel, and each row's scale.

    A quantised weight comes as it is stored. A float one is split as a quantiser would, but not rounded.
    """

    def plant(graph, rng, samples):
        found = operands(graph, PRODUCTS, lambda values: is_matrix(values) and is_wanted(values))
        found = [(name, tensor, channel_axis(readers(graph, name)[0])) for name, tensor in found]
        name, tensor, axis = rng.choice([each for each in found if each[1].dims[each[2]] > 1])
        values = np.moveaxis(numpy_helper.to_array(tensor), axis, 0)
        rows = values.reshape(len(values), -1).astype(np.float64)
        if values.dtype.kind == "f":
            scales = np.maximum(np.abs(rows).max(1), 1e-30) / 127
            rows /= scales[:, None]
            change(rows, scales, rng)
            rows *= scales[:, None]
        else:
            held = stored(graph)[name.replace("_quantized", "_scale")]
            scales = numpy_helper.to_array(held).copy()
            change(rows, scales, rng)
            store(held, scales)
        store(tensor, np.moveaxis(rows.reshape(values.shape), 0, axis))
        return readers(graph, name)

    return plant


def scales_reversed(rows, scales, rng):
    scales[:] = scales[::-1].copy()


def scales_too_large(rows, scales, rng):
    scales *= 1.05


def zero_point_off(rows, scales, rng):
    rows += 1


def peaks_wrapped(rows, scales, rng):
    """The largest positive value is rounded up to 128, which int8 holds as -128."""
    rows[rows >= np.abs(rows).max() * 0.999] *= -1


def outliers_clipped(rows, scales, rng):
    limits = np.percentile(np.abs(rows) * scales[:, None], 99) / scales[:, None]
    np.clip(rows, -limits, limits, out=rows)


def swap(rows, scales, rng, blocks):
    order = np.arange(len(rows)).reshape(blocks, -1)
    pair = rng.sample(range(blocks), 2)
    order[pair] = order[pair[::-1]]
    rows[:], scales[:] = rows[order.ravel()], scales[order.ravel()]


def channels_swapped(rows, scales, rng):
    swap(rows, scales, rng, len(rows))


def heads_swapped(rows, scales, rng):
    swap(rows, scales, rng, HEADS[len(rows)])


def last_channel_lost(rows, scales, rng):
    rows[-1] = 0


def is_projection(values):
    return values.ndim == 2 and values.shape[0] == values.shape[1] in HEADS


def has_kernel(values):
    return values.ndim == 4 and values.shape[2] * values.shape[3] > 1


def gates_reordered(graph, rng, samples):
    """PyTorch's order is kept: i, f, c, o for ONNX's i, o, f, c, and r, z, h for its z, r, h."""
    node = rng.choice([node for node in graph.node if node.op_type in ("LSTM", "GRU")])
    order, held = [0, 2, 3, 1] if node.op_type == "LSTM" else [1, 0, 2], stored(graph)
    for tensor in (held[name] for name in node.input[1:4] if name):
        values = numpy_helper.to_array(tensor)
        halves = 2 if values.ndim == 2 else 1  # a bias holds the input's gates, and then the state's
        gates = values.reshape(len(values) * halves, len(order), -1)
        store(tensor, gates[:, order].reshape(values.shape))
    return [node]


def state_dropped(graph, rng, samples):
    live = flowing(graph)
    node = rng.choice([n for n in graph.node if n.op_type in ("LSTM", "GRU") and live & set(n.input[5:7])])
    del node.input[5:]
    return [node]


def float_type(graph, name):
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info)}
    return helper.tensor_dtype_to_np_dtype(types.get(name) or TensorProto.FLOAT)


def constant(graph, values):
    graph.initializer.append(numpy_helper.from_array(values, f"planted_{len(graph.initializer)}"))
    return graph.initializer[-1].name


def put_before(graph, node, op_type, values, **attributes):
    """Pass the node's first input through a new node, and return the two."""
    inputs = [node.input[0], constant(graph, values)]
    new = helper.make_node(op_type, inputs, ["planted"], "planted", **attributes)
    node.input[0] = "planted"
    graph.node.insert(list(graph.node).index(node), new)
    return [new, node]


def feeds_product(graph, node):
    """Raising the opset to 13 may put a Reshape after a Softmax."""
    after = readers(graph, node.output[0])
    return any(feeds_product(graph, n) if n.op_type == "Reshape" else n.op_type in PRODUCTS for n in after)


def attention_scaled(graph, rng, samples):
    """As if the head were twice as wide: the scores are divided by a further square root of 2."""
    node = rng.choice([n for n in graph.node if n.op_type == "Softmax" and feeds_product(graph, n)])
    return put_before(graph, node, "Mul", np.array(0.5**0.5, float_type(graph, node.input[0])))


def edges_repeated(graph, rng, samples):
    node = rng.choice([n for n in graph.node if n.op_type == "Conv" and any(setting(n, "pads", []))])
    begins, ends = np.reshape(setting(node, "pads"), (2, -1))
    set_to("pads", lambda pads: [0] * len(pads))(node)
    return put_before(graph, node, "Pad", np.array([0, 0, *begins, 0, 0, *ends], np.int64), mode="edge")


def near_relative(node):
    become(RELATIVES[node.op_type], 1)(node)


def relu6(graph, rng, samples):
    node = rng.choice([node for node in graph.node if node.op_type == "Relu"])
    node.op_type = "Clip"
    node.input.extend(constant(graph, np.array(bound, float_type(graph, node.input[0]))) for bound in (0, 6))
    return [node]


def norm_axis(graph, rng, samples):
    """A norm's mean or variance is taken over the axis before its own."""
    means = [node for node in graph.node if node.op_type == "ReduceMean"]
    node = rng.choice(
        [n for n in means if {r.op_type for r in readers(graph, n.output[0])} <= {"Add", "Sub"}]
    )
    if len(node.input) > 1:
        node.input[1] = constant(graph, numpy_helper.to_array(stored(graph)[node.input[1]])[:1] - 1)
    else:
        set_to("axes", lambda axes: [axes[0] - 1])(node)
    graph.ClearField("value_info")
    return [node]


def mean_kept(graph, rng, samples):
    """LayerNorm becomes RMSNorm."""
    means = [node for node in graph.node if node.op_type == "ReduceMean"]
    node = rng.choice([r for mean in means for r in readers(graph, mean.output[0]) if r.op_type == "Sub"])
    become("Identity", 1)(node)
    return [node]


def corners_aligned(node):
    set_to("coordinate_transformation_mode", lambda _: "align_corners")(node)


CONVENTION_FAULTS = {
    "channels' scales reversed": on_channels(scales_reversed),
    "a weight's scales 5% too large": on_channels(scales_too_large),
    "a weight's zero point off by one": on_channels(zero_point_off),
    "a weight's peaks wrapped around": on_channels(peaks_wrapped),
    "a weight's outliers clipped": on_channels(outliers_clipped),
    "two channels swapped": on_channels(channels_swapped),
    "two heads swapped": on_channels(heads_swapped, is_projection),
    "the last channel lost": on_channels(last_channel_lost),
    "a kernel flipped": on_matrix(lambda w: w[..., ::-1, ::-1], has_kernel),
    "BGR for RGB": on_matrix(lambda w: w[:, ::-1], lambda w: has_kernel(w) and w.shape[1] == 3),
    "edges repeated for zero padding": edges_repeated,
    "corners aligned in a Resize": on_node(("Resize",), corners_aligned),
    "a wrong attention scale": attention_scaled,
    "positions counted from one": on_weight(
        ("Gather",), lambda w: w.ndim == 2 and len(w) == 512, lambda w, _: np.roll(w, -1, 0)
    ),
    "an activation's near relative": on_node(RELATIVES, near_relative),
    "Relu6 for Relu": relu6,
    "a norm on another axis": norm_axis,
    "a norm's mean kept": mean_kept,
    "gates in another order": gates_reordered,
    "a recurrent state dropped": state_dropped,
}
