"""Faults in fused and integer layers, whose kernels assume what does not hold for the layer at hand."""

import numpy as np
from onnx import helper, numpy_helper

from benchmarks.campaign.convention_faults import feeds_product, float_type, on_channels
from benchmarks.campaign.dataflow_faults import indices, insert, with_inserted, working
from benchmarks.campaign.faults import on_node, set_to, setting
from benchmarks.campaign.lowering_faults import copy_before

GROUP, LANES = 32, 8


def scales_as_shifts(rows, scales, rng):
    """A device rescales by a shift alone, and the weights were not quantised again to suit."""
    scales[:] = 2 ** np.round(np.log2(scales))


def next_groups_scale(rows, scales, rng):
    """Each group of 32 values in a row has its own scale, and is unpacked with the next group's."""
    groups = np.split(rows, range(GROUP, rows.shape[1], GROUP), axis=1)
    peaks = [np.abs(group).max(1, keepdims=True) for group in groups]
    for group, own, following in zip(groups, peaks, [*peaks[1:], peaks[-1]], strict=True):
        group *= following / np.maximum(own, 1e-30)


def has_groups(values):
    return (values[0].size if values.ndim > 2 else min(values.shape)) > GROUP


def padded_with_lowest(graph, rng, samples):
    """Padding holds the integer 0 and not the zero point, so it stands for the bottom of the range."""
    node = rng.choice([node for node in working(graph, ("Conv",)) if any(setting(node, "pads", []))])
    begins, ends = np.reshape(setting(node, "pads"), (2, -1))
    set_to("pads", lambda pads: [0] * len(pads))(node)
    lowest = insert(graph, node, "ReduceMin", node.input[0], keepdims=0)
    node.input[0] = insert(graph, node, "Pad", node.input[0], indices(0, 0, *begins, 0, 0, *ends), lowest)
    return with_inserted(graph, node)


def spare_lanes_summed(graph, rng, samples):
    """A Softmax's row ends in a spare vector of zeros, which take their share unless scores are high."""
    node = rng.choice(working(graph, ("Softmax",)))
    scores, axis = node.input[0], setting(node, "axis", -1)
    shape = insert(
        graph, node, "Shape", insert(graph, node, "Gather", scores, indices(*[0] * LANES), axis=axis)
    )
    zero = numpy_helper.from_array(np.zeros(1, float_type(graph, scores)))
    spare = insert(graph, node, "ConstantOfShape", shape, value=zero)
    node.input[0] = insert(graph, node, "Concat", scores, spare, axis=axis)
    shares = insert(
        graph, node, "Slice", copy_before(graph, node), indices(0), indices(-LANES), indices(axis)
    )
    node.CopyFrom(helper.make_node("Identity", [shares], node.output, node.name))
    return with_inserted(graph, node)


def attention_made_causal(graph, rng, samples):
    """An encoder's attention is matched to a decoder's kernel, in which no query sees a later key."""
    node = rng.choice([node for node in working(graph, ("Softmax",)) if feeds_product(graph, node)])
    scores, dtype = node.input[0], float_type(graph, node.input[0])
    sizes = [
        insert(graph, node, "Gather", insert(graph, node, "Shape", scores), np.array(at)) for at in (-2, -1)
    ]
    queries, keys = (insert(graph, node, "Range", np.array(0), size, np.array(1)) for size in sizes)
    later = insert(graph, node, "Greater", keys, insert(graph, node, "Reshape", queries, indices(-1, 1)))
    node.input[0] = insert(graph, node, "Where", later, np.array(-1e4, dtype), scores)
    return with_inserted(graph, node)


def gain_offset(graph, rng, samples):
    """A norm's kernel expects its gain to be stored less one, and so adds the one back."""
    norms = ("LayerNormalization", "BatchNormalization", "InstanceNormalization")
    node = rng.choice(working(graph, norms))
    node.input[1] = insert(graph, node, "Add", node.input[1], np.array(1, float_type(graph, node.input[0])))
    return with_inserted(graph, node)


FUSION_FAULTS = {
    "scales rounded to powers of two": on_channels(scales_as_shifts),
    "a group unpacked with the next one's scale": on_channels(next_groups_scale, has_groups),
    "padding filled with the lowest value": padded_with_lowest,
    "spare lanes counted in a Softmax": spare_lanes_summed,
    "attention made causal": attention_made_causal,
    "one added to a norm's gain": gain_offset,
    "a GRU's reset gate on the other side of its product": on_node(
        ("GRU",), set_to("linear_before_reset", lambda old: int(not old))
    ),
}
