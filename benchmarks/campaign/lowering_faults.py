"""Faults from lowering a graph for a device: in fusing, tiling, packing and compressing its layers."""

from functools import partial

import numpy as np
from onnx import TensorProto, helper

from benchmarks.campaign.convention_faults import float_type
from benchmarks.campaign.dataflow_faults import indices, insert, with_inserted, working
from benchmarks.campaign.faults import PRODUCTS, flowing, on_matrix, readers, setting

CURVES = ("Sigmoid", "Tanh", "Softmax", "LeakyRelu", "HardSigmoid", "HardSwish", "Gelu")
LAYERS = {*PRODUCTS, "DynamicQuantizeLinear"} - {"MatMulInteger"}
TILE, FIXED_POINT_STEPS, DROPPED_SHARE, PRUNED_PERCENT = 8, 16, 0.1, 30


def copy_before(graph, node):
    attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
    return insert(graph, node, node.op_type, *node.input, **attributes)


def activation_repeated(graph, rng, samples):
    """An activation is fused into the layer before it, and its own node is left in place."""
    node = rng.choice(working(graph, CURVES))
    node.input[0] = copy_before(graph, node)
    return with_inserted(graph, node)


def bias_after_activation(graph, rng, samples):
    """A fused kernel applies its two last steps in the wrong order."""
    convs = [node for node in working(graph, ("Conv",)) if any(node.input[2:])]
    pairs = [(conv, node) for conv in convs for node in readers(graph, conv.output[0])]
    conv, node = rng.choice([pair for pair in pairs if pair[1].op_type in ("Relu", *CURVES)])
    shape = indices(-1, *[1] * len(setting(conv, "kernel_shape", (1, 1))))
    bias = insert(graph, node, "Reshape", conv.input.pop(), shape)
    activated = copy_before(graph, node)
    node.CopyFrom(helper.make_node("Add", [activated, bias], node.output, node.name))
    return [conv, *with_inserted(graph, node)]


def on_layer_input(change):
    """`change` takes a function that adds a node, the input's name and its type, and returns a new name."""

    def plant(graph, rng, samples):
        live = flowing(graph)
        node = rng.choice([node for node in working(graph, LAYERS) if node.input[0] in live])
        add = partial(insert, graph, node)
        node.input[0] = change(add, node.input[0], float_type(graph, node.input[0]))
        products = [] if node.op_type in PRODUCTS else readers(graph, node.output[0])
        return [*with_inserted(graph, node), *products]

    return plant


def masked(add, name, dtype, kept):
    return add("Mul", name, add("Cast", kept, to=helper.np_dtype_to_tensor_dtype(dtype)))


def dropout_on(add, name, dtype):
    """The model was exported in training mode."""
    draws = add("RandomUniformLike", name, dtype=TensorProto.FLOAT, seed=0.0)
    kept = masked(add, name, dtype, add("Greater", draws, np.array(DROPPED_SHARE, np.float32)))
    return add("Div", kept, np.array(1 - DROPPED_SHARE, dtype))


def last_tile_lost(add, name, dtype):
    """Rows are loaded in whole tiles, and what is left over after the first tile reads as zeros."""
    rows, tile = add("Gather", add("Shape", name), np.array(-2)), np.array(TILE)
    numbers = add("Reshape", add("Range", np.array(0), rows, np.array(1)), indices(-1, 1))
    loaded = add("Less", numbers, add("Mul", add("Div", rows, tile), tile))
    return masked(add, name, dtype, add("Or", loaded, add("Less", numbers, tile)))


def first_item_repeated(add, name, dtype):
    """The first axis has a stride of zero, which is harmless for a batch of one."""
    return add("Expand", add("Gather", name, indices(0)), add("Shape", name))


def truncated(add, name, dtype):
    """Fixed point with four bits after the point, by a shift that rounds down. Small values suffer most."""
    steps = np.array(FIXED_POINT_STEPS, dtype)
    return add("Div", add("Floor", add("Mul", name, steps)), steps)


def pairs_swapped(weight):
    """Two values are packed in each word, and unpacked with the other one first."""
    return weight.reshape(-1, 2)[:, ::-1].reshape(weight.shape)


def pruned(weight):
    return np.where(np.abs(weight) <= np.percentile(np.abs(weight), PRUNED_PERCENT), 0, weight)


def half_smoothed(weight):
    """Smoothing scales a weight's input channels, and the inverse never reaches the layer before."""
    shape = [1] * weight.ndim
    axis = 1 if weight.ndim > 2 else 0
    shape[axis] = weight.shape[axis]
    return weight * np.random.default_rng(0).uniform(0.75, 1.25, shape)


LOWERING_FAULTS = {
    "a fused activation applied again": activation_repeated,
    "a bias added after its activation": bias_after_activation,
    "dropout left on": on_layer_input(dropout_on),
    "rows after the last whole tile lost": on_layer_input(last_tile_lost),
    "a batch's first item read for all": on_layer_input(first_item_repeated),
    "a layer's input cut to fixed point": on_layer_input(truncated),
    "packed weights unpacked in the wrong order": on_matrix(pairs_swapped, lambda w: w.size % 2 == 0),
    "a weight's smallest values pruned": on_matrix(pruned),
    "smoothing applied to the weight alone": on_matrix(half_smoothed),
}
