"""Faults from exporting and editing a graph: wrong layouts and indices, and shortcuts that do not hold."""

import numpy as np

from benchmarks.campaign.convention_faults import has_kernel
from benchmarks.campaign.dataflow_faults import indices, working
from benchmarks.campaign.faults import on_matrix, on_weight, set_to, setting
from benchmarks.campaign.lowering_faults import masked, on_layer_input

RANK_SHARE, SPARSE_BELOW = 0.75, 0.05


def channels_last(weight):
    """A kernel is stored as height, width, channels, and is read as channels, height, width."""
    return weight.transpose(0, 2, 3, 1).reshape(weight.shape)


def low_rank(weight):
    """A layer is factorised, and a quarter of its singular values are dropped."""
    left, values, right = np.linalg.svd(weight.reshape(len(weight), -1), full_matrices=False)
    values[int(len(values) * RANK_SHARE) :] = 0
    return (left * values @ right).reshape(weight.shape)


def is_bias(values):
    return 8 < values.size == max(values.shape) and np.ptp(values) > 0


def bias_from_first(bias, samples):
    """A constant is taken for a splat, and is folded to its first value."""
    return np.full_like(bias, bias.flat[0])


def dilation_changed(graph, rng, samples):
    """A Conv's dilation is lost, or is set to 2 if it had none. Its padding is made to fit."""
    convs = [node for node in working(graph, ("Conv",)) if any(setting(node, "pads", []))]
    node = rng.choice([node for node in convs if setting(node, "dilations")])
    old = np.array(setting(node, "dilations"))
    new = np.full_like(old, 1 if old.max() > 1 else 2)
    growth = (new - old) * (np.array(setting(node, "kernel_shape") or []) - 1)
    pads = np.add(setting(node, "pads"), [*growth // 2, *(growth - growth // 2)])
    set_to("dilations", lambda _: new.tolist())(node)
    set_to("pads", lambda _: pads.tolist())(node)
    return [node]


def mean_removed(add, name, dtype):
    """As with a norm left in training mode, the mean of the data at hand is taken away."""
    flat = add("Reshape", name, indices(1, 1, -1))
    return add("Sub", name, add("Reshape", add("GlobalAveragePool", flat), indices(1)))


def small_values_skipped(add, name, dtype):
    """A sparse kernel takes small inputs for zeros, which matters most where the signal is weak."""
    return masked(add, name, dtype, add("Greater", add("Abs", name), np.array(SPARSE_BELOW, dtype)))


def last_column_stale(add, name, dtype):
    """An index is clamped one place too early, so the last column repeats the one before it."""
    width, one = add("Gather", add("Shape", name), np.array(-1)), np.array(1)
    last = add("Max", add("Sub", width, np.array(2)), np.array(0))
    return add("Gather", name, add("Min", add("Range", np.array(0), width, one), last), axis=-1)


def wrapped_around(add, name, dtype):
    """Fixed point that ends at 16 does not saturate: what lies beyond comes back with the other sign."""
    span = np.array(32, dtype)
    return add("Sub", name, add("Mul", add("Round", add("Div", name, span)), span))


EXPORT_FAULTS = {
    "a kernel read in another layout": on_matrix(channels_last, lambda w: has_kernel(w) and w.shape[1] > 1),
    "a weight's rank cut by a quarter": on_matrix(low_rank, lambda w: 4 <= len(w) <= w.size / 4),
    "a bias folded to its first value": on_weight(("Add", "Conv", "Gemm"), is_bias, bias_from_first),
    "another dilation": dilation_changed,
    "a layer's input centred on its own mean": on_layer_input(mean_removed),
    "small inputs taken for zeros": on_layer_input(small_values_skipped),
    "the last column read from the one before": on_layer_input(last_column_stale),
    "a layer's input wrapped around at 16": on_layer_input(wrapped_around),
}
